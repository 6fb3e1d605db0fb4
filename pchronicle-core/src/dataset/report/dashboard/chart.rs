//! Figures over time, as bars.

use std::collections::BTreeMap;

use askama::Template;
use chrono::{Datelike, Days, Months, NaiveDate};

use super::Figures;
use crate::dataset::report::cell::Cell;
use crate::dataset::report::page::counted;

/// More bars than this could not be told apart.
const BARS: usize = 120;

/// The time that one bar stands for.
#[derive(Clone, Copy)]
enum Unit {
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    fn name(self) -> &'static str {
        ["day", "week", "month", "year"][self as usize]
    }

    fn start(self, day: NaiveDate) -> NaiveDate {
        let past = [0, day.weekday().num_days_from_monday(), day.day0(), day.ordinal0()][self as usize];
        day.checked_sub_days(Days::new(past.into())).unwrap_or(day)
    }

    fn next(self, start: NaiveDate) -> Option<NaiveDate> {
        let (days, months) = [(1, 0), (7, 0), (0, 1), (0, 12)][self as usize];
        start.checked_add_days(Days::new(days))?.checked_add_months(Months::new(months))
    }

    /// The start of each bar from `first` to `last`, unless there are too many.
    fn starts(self, first: NaiveDate, last: NaiveDate) -> Option<Vec<NaiveDate>> {
        let starts = std::iter::successors(Some(self.start(first)), |start| self.next(*start));
        Some(starts.take_while(|start| *start <= last).take(BARS + 1).collect::<Vec<_>>())
            .filter(|all| all.len() <= BARS)
    }

    fn label(self, start: NaiveDate) -> String {
        start.format(["%b %-d", "%b %-d", "%b %Y", "%Y"][self as usize]).to_string()
    }
}

#[derive(Template)]
#[template(path = "chart.html")]
pub(super) struct Chart {
    key: &'static str,
    title: String,
    /// The name of each part of a bar, from the bottom up, and its class in the style sheet.
    legend: &'static [(&'static str, &'static str)],
    /// From the top down.
    axis: [String; 3],
    bars: Vec<Bar>,
}

struct Bar {
    start: NaiveDate,
    /// Under the axis.
    label: Option<String>,
    description: String,
    /// `missing`, `partial` or nothing.
    gap: &'static str,
    /// Each part's class, value and height in percent.
    parts: Vec<(&'static str, f64, f64)>,
}

/// What a chart makes of one bar's figures.
struct Reading {
    /// In the order of the legend. Empty if the figure is unknown.
    values: Vec<f64>,
    words: String,
    /// For how many the figure is known, of how many, and of what.
    coverage: (u64, u64, &'static str),
}

impl Chart {
    fn has(&self, gap: &str) -> bool {
        self.bars.iter().any(|bar| bar.gap == gap)
    }

    fn is_blank(&self) -> bool {
        self.bars.iter().all(|bar| bar.parts.is_empty())
    }
}

struct Timeline(Unit, BTreeMap<NaiveDate, Figures>);

impl Timeline {
    fn new(days: &BTreeMap<NaiveDate, Figures>, first: NaiveDate, last: NaiveDate) -> Self {
        let units = [Unit::Day, Unit::Week, Unit::Month, Unit::Year];
        let fitting = units.into_iter().find_map(|unit| Some((unit, unit.starts(first, last)?)));
        // A wrong clock may be centuries off. Only the years with anything in them are drawn then.
        let (unit, starts) = fitting.unwrap_or((Unit::Year, Vec::new()));
        let mut bars: BTreeMap<_, _> = starts.into_iter().map(|start| (start, Figures::default())).collect();
        days.iter().for_each(|(day, figures)| bars.entry(unit.start(*day)).or_default().add(figures));
        Self(unit, bars)
    }

    fn chart(
        &self,
        (key, title): (&'static str, &str),
        legend: &'static [(&'static str, &'static str)],
        scale: fn(f64) -> Cell,
        read: impl Fn(&Figures) -> Reading,
    ) -> Chart {
        let Self(unit, bars) = self;
        let readings: Vec<_> = bars.values().map(read).collect();
        let most = readings.iter().map(|reading| reading.values.iter().sum()).fold(0.0, f64::max);
        let top = match scale(0.0) {
            Cell::Share(_) => 1.0,
            Cell::Dollars(_) => round_up(most.max(0.001)),
            _ => round_up(most.max(2.0)),
        };
        let every = bars.len().div_ceil(7);
        let bars = bars.keys().zip(readings).enumerate().map(|(at, (start, Reading { values, words, coverage }))| {
            let (gap, words) = match coverage {
                (_, 0, _) if values.is_empty() => ("", "nothing".to_owned()),
                _ if values.is_empty() => ("missing", "unknown".to_owned()),
                (known, all, noun) if known < all => {
                    ("partial", format!("{words}; known for {} of {}", Cell::Count(known), counted(all, noun)))
                }
                _ => ("", words),
            };
            let parts = legend.iter().zip(values).map(|((_, class), value)| (*class, value, 100.0 * value / top));
            let from = if matches!(unit, Unit::Day) { String::new() } else { format!("The {} from ", unit.name()) };
            Bar {
                start: *start,
                label: (at % every == 0).then(|| unit.label(*start)),
                description: format!("{from}{start}: {words}"),
                gap,
                parts: parts.collect(),
            }
        });
        let axis = [top, top / 2.0, 0.0].map(|value| scale(value).brief().replace(".0%", "%"));
        Chart { key, title: format!("{title} by {}", unit.name()), legend, axis, bars: bars.collect() }
    }
}

/// A round number that is no less, and whose half is round too.
fn round_up(number: f64) -> f64 {
    let power = 10f64.powf(number.log10().floor());
    let steps = [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0].into_iter().map(|step| step * power);
    steps.into_iter().find(|top| *top >= number && (power != 1.0 || top % 2.0 == 0.0)).unwrap_or(number)
}

pub(super) fn charts(days: &BTreeMap<NaiveDate, Figures>, first: NaiveDate, last: NaiveDate) -> Vec<Chart> {
    let timeline = Timeline::new(days, first, last);
    let legend = &[("succeeded", "good"), ("failed", "bad"), ("no verdict", "plain")];
    let runs = timeline.chart(("runs", "Runs"), legend, Cell::Number, |it| {
        let counts = [it.succeeded, it.failed, it.runs - it.succeeded - it.failed];
        let [succeeded, failed, rest] = counts.map(Cell::Count);
        let words =
            format!("{}; {succeeded} succeeded, {failed} failed, {rest} with no verdict", counted(it.runs, "run"));
        Reading { values: counts.map(|count| count as f64).into(), words, coverage: (0, 0, "") }
    });
    let rate = timeline.chart(("success_rate", "Success rate"), &[("", "good")], Cell::Share, |it| Reading {
        values: it.success_rate().into_iter().collect(),
        words: Cell::from(it.success_rate().map(Cell::Share)).to_string(),
        coverage: (it.succeeded + it.failed, it.runs, "run"),
    });
    let legend = &[("cached prompt", "pale"), ("other prompt", "main"), ("completion", "accent")];
    let tokens = timeline.chart(("tokens", "Tokens"), legend, Cell::Number, |it| {
        let stated = [it.usage.prompt_tokens, it.usage.cached_tokens, it.usage.completion_tokens];
        let [prompt, cached, completion] = stated.map(|tokens| tokens.unwrap_or_default() as f64);
        let values = vec![cached.min(prompt), (prompt - cached).max(0.0), completion];
        let [prompt, cached, completion] = stated.map(|tokens| Cell::from(tokens).brief());
        Reading {
            values: if stated[0].or(stated[2]).is_some() { values } else { Vec::new() },
            words: format!("prompt {prompt}, cached {cached}, completion {completion}"),
            coverage: (it.replies_with_tokens, it.replies, "reply"),
        }
    });
    let cost = timeline.chart(("cost", "Cost"), &[("", "main")], Cell::Dollars, |it| Reading {
        values: it.usage.cost_usd.into_iter().collect(),
        words: Cell::from(it.usage.cost_usd.map(Cell::Dollars)).to_string(),
        coverage: (it.replies_with_cost, it.replies, "reply"),
    });
    vec![runs, rate, tokens, cost]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_has_few_bars_and_loses_no_run() {
        let day = |text: &str| text.parse::<NaiveDate>().unwrap();
        for (first, title, bars) in [
            ("2026-03-01", "Runs by day", 31),
            ("2025-03-31", "Runs by week", 53),
            ("2020-01-31", "Runs by month", 75),
            ("1970-01-01", "Runs by year", 57),
            ("0001-01-01", "Runs by year", 2),
        ] {
            let (first, last) = (day(first), day("2026-03-31"));
            let days = [first, last].map(|day| (day, Figures { runs: 7, ..Figures::default() })).into();
            let chart = charts(&days, first, last).remove(0);
            let runs: f64 = chart.bars.iter().flat_map(|bar| &bar.parts).map(|(_, value, _)| value).sum();
            assert_eq!((chart.title.as_str(), chart.bars.len(), runs), (title, bars, 14.0));
            assert_eq!(chart.axis, ["8", "4", "0"]);
        }
    }
}
