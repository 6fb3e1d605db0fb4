//! Means over tasks, with 95% confidence intervals. The task is the unit, since its tries are not independent.

use serde::Serialize;

use super::Measure;

/// The 97.5th percentile of the normal distribution.
const Z: f64 = 1.959_963_984_540_054;

/// A figure, and how far off it may be.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The figure.
    pub value: f64,
    /// The lower end of its 95% confidence interval. A cost or tokens over one task have no interval.
    pub low: Option<f64>,
    /// The upper end.
    pub high: Option<f64>,
}

impl Estimate {
    fn within(value: f64, low: f64, high: f64) -> Self {
        Self { value, low: Some(low), high: Some(high) }
    }

    pub(super) fn interval(self) -> Option<(f64, f64)> {
        self.low.zip(self.high)
    }
}

/// The chance that `k` of the tries, drawn without replacement, include one that passed.
pub(super) fn pass_at(k: usize, passed: usize, tries: usize) -> f64 {
    1.0 - (0..k).map(|drawn| (tries - passed).saturating_sub(drawn) as f64 / (tries - drawn) as f64).product::<f64>()
}

fn measure(pairs: &[[f64; 2]], side: impl Fn(&[f64]) -> Estimate, paired: fn(&[f64]) -> Estimate) -> Option<Measure> {
    let each = |figure: fn(&[f64; 2]) -> f64| pairs.iter().map(figure).collect::<Vec<_>>();
    (!pairs.is_empty()).then(|| Measure {
        tasks: pairs.len() as u64,
        baseline: side(&each(|pair| pair[0])),
        candidate: side(&each(|pair| pair[1])),
        difference: paired(&each(|[old, new]| new - old)),
    })
}

/// For figures from 0 to 1.
pub(super) fn shares(pairs: &[[f64; 2]]) -> Option<Measure> {
    measure(pairs, wilson, bonett_price)
}

/// For figures that are never negative.
pub(super) fn amounts(pairs: &[[f64; 2]]) -> Option<Measure> {
    let side = |values: &[f64]| {
        let estimate = student(values);
        // Only a reward can be below zero.
        let floor = if values.iter().all(|value| *value >= 0.0) { 0.0 } else { f64::NEG_INFINITY };
        Estimate { low: estimate.low.map(|low| low.max(floor)), ..estimate }
    };
    measure(pairs, side, student)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Wilson's score interval. No figure from 0 to 1 varies more than a coin with its mean, so with
/// several tries a task it errs on the wide side. Unlike a bootstrap, it has a width when all tasks pass.
fn wilson(values: &[f64]) -> Estimate {
    let (count, value) = (values.len() as f64, mean(values));
    let centre = (value * count + Z * Z / 2.0) / (count + Z * Z);
    let reach = Z * (value * (1.0 - value) * count + Z * Z / 4.0).sqrt() / (count + Z * Z);
    Estimate::within(value, (centre - reach).clamp(0.0, value), (centre + reach).clamp(value, 1.0))
}

/// Bonett and Price's interval for paired shares: Wald's, after adding one task that got fixed and one that broke.
fn bonett_price(differences: &[f64]) -> Estimate {
    let (value, padded) = (mean(differences), [differences, &[1.0, -1.0]].concat());
    let centre = mean(&padded);
    let reach = Z * padded.iter().map(|it| (it - centre).powi(2)).sum::<f64>().sqrt() / padded.len() as f64;
    Estimate::within(value, (centre - reach).max(-1.0).min(value), (centre + reach).min(1.0).max(value))
}

fn student(values: &[f64]) -> Estimate {
    let (count, value) = (values.len() as f64, mean(values));
    let reach = (values.len() > 1).then(|| {
        let variance = values.iter().map(|it| (it - value).powi(2)).sum::<f64>() / (count - 1.0);
        t_quantile(values.len() - 1) * (variance / count).sqrt()
    });
    Estimate { value, low: reach.map(|reach| value - reach), high: reach.map(|reach| value + reach) }
}

/// The 97.5th percentile of Student's distribution: from a table, and then by Fisher's expansion.
fn t_quantile(freedom: usize) -> f64 {
    let terms = [
        Z,
        (Z.powi(3) + Z) / 4.0,
        (5.0 * Z.powi(5) + 16.0 * Z.powi(3) + 3.0 * Z) / 96.0,
        (3.0 * Z.powi(7) + 19.0 * Z.powi(5) + 17.0 * Z.powi(3) - 15.0 * Z) / 384.0,
    ];
    let expanded = || terms.iter().rev().fold(0.0, |sum, term| sum / freedom as f64 + term);
    [12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646].get(freedom - 1).copied().unwrap_or_else(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn near(estimate: Estimate, expected: [f64; 3]) {
        let (low, high) = estimate.interval().unwrap();
        assert!([estimate.value, low, high].iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-3), "{estimate:?}");
    }

    #[test]
    fn pass_at_k_is_the_share_of_all_draws_that_hold_a_pass() {
        for (tries, passed, k) in (1..8).flat_map(|n| (0..=n).flat_map(move |c| (1..=n).map(move |k| (n, c, k)))) {
            let draws: Vec<_> = (0u32..1 << tries).filter(|draw| draw.count_ones() as usize == k).collect();
            let good = draws.iter().filter(|draw| *draw & ((1 << passed) - 1) != 0).count();
            assert!((pass_at(k, passed, tries) - good as f64 / draws.len() as f64).abs() < 1e-12);
        }
    }

    #[test]
    fn the_intervals_have_their_known_values() {
        near(wilson(&[[1.0; 8].as_slice(), &[0.0; 2]].concat()), [0.8, 0.4902, 0.9433]);
        near(wilson(&[1.0; 10]), [1.0, 0.7225, 1.0]);
        // (9 - 3) / 52 ± 1.96 √((12/52 - (6/52)²) / 52)
        near(bonett_price(&[[1.0; 8].as_slice(), &[-1.0; 2], &[0.0; 40]].concat()), [0.12, -0.0114, 0.2421]);
        near(student(&[1.0, 2.0, 3.0, 4.0, 5.0]), [3.0, 1.0368, 4.9632]);
        for (freedom, expected) in [(8, 2.3060), (10, 2.2281), (30, 2.0423), (1000, 1.9623)] {
            assert!((t_quantile(freedom) - expected).abs() < 1e-3);
        }
        assert_eq!(student(&[2.0]).interval(), None);
    }

    #[test]
    fn the_intervals_hold_the_truth_about_nineteen_times_in_twenty_or_more() {
        let mut bytes = blake3::Hasher::new().update(b"coverage").finalize_xof();
        let mut uniform = || {
            let mut word = [0; 4];
            bytes.fill(&mut word);
            f64::from(u32::from_le_bytes(word)) / 2f64.powi(32)
        };
        for (tasks, tries) in [(10, 1), (40, 1), (20, 5)] {
            let mut held = [0; 2];
            for _ in 0..1000 {
                // A task is as easy as its draw for the baseline, and as its root for the candidate.
                let task = |_| {
                    let ease = uniform();
                    [ease, ease.sqrt()]
                        .map(|chance| pass_at(1, (0..tries).filter(|_| uniform() < chance).count(), tries))
                };
                let measure = shares(&(0..tasks).map(task).collect::<Vec<_>>()).unwrap();
                for (held, (estimate, truth)) in
                    held.iter_mut().zip([(measure.baseline, 0.5), (measure.difference, 1.0 / 6.0)])
                {
                    *held += usize::from(estimate.interval().is_some_and(|(low, high)| (low..=high).contains(&truth)));
                }
            }
            assert!(held.iter().all(|held| *held >= 935), "{tasks} tasks of {tries} tries: {held:?}");
        }
    }
}
