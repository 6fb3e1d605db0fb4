//! Counts the figures of `final_metrics` that no step states.
//!
//! Tables and reports sum over steps, so such a figure goes to the run's last reply. Figures that the steps do state
//! win, because a total may also cover subagents and earlier segments, which are counted where they are.

use pchronicle_core::format::Output;
use pchronicle_core::json::Node;
use pchronicle_core::model::{Speaker, Step, Trajectory, Usage};

/// A figure's key in `final_metrics`, and how to read and set it. Counts are exact as floats far beyond any bill.
type Figure = (&'static str, fn(&Usage) -> Option<f64>, fn(&mut Usage, f64));

const COST: &str = "total_cost_usd";
const FIGURES: [Figure; 4] = [
    ("total_prompt_tokens", |it| Some(it.prompt_tokens? as f64), |it, sum| it.prompt_tokens = Some(sum as u64)),
    (
        "total_completion_tokens",
        |it| Some(it.completion_tokens? as f64),
        |it, sum| it.completion_tokens = Some(sum as u64),
    ),
    ("total_cached_tokens", |it| Some(it.cached_tokens? as f64), |it, sum| it.cached_tokens = Some(sum as u64)),
    (COST, |it| it.cost_usd, |it, sum| it.cost_usd = Some(sum)),
];

/// `subagents` are the run's descendants in the same document, whose figures its totals include.
pub(crate) fn apply(totals: Node<'_>, own: &mut Trajectory, subagents: &[Trajectory], out: &mut Output<'_>) {
    let Trajectory { run, steps, .. } = own;
    let is_reply = |step: &Step| step.source == Speaker::Agent;
    let last = steps.iter().enumerate().filter(|(_, step)| !step.is_copied).max_by_key(|(_, step)| is_reply(step));
    let (last, has_copies) = (last.map(|(at, _)| at), steps.iter().any(|step| step.is_copied));
    let mut taken = Vec::new();
    for (key, get, set) in FIGURES {
        let node = totals.get(key);
        let stated = if key == COST { out.number(node) } else { out.count(node).map(|count| count as f64) };
        // Exporters that know no figure write 0.
        let Some(stated) = stated.filter(|stated| *stated > 0.0) else { continue };
        let sum = |steps: &[Step]| steps.iter().filter_map(|step| get(&step.usage)).sum::<f64>();
        let (in_steps, below) = (sum(steps), subagents.iter().map(|run| sum(&run.steps)).sum::<f64>());
        // A total that is less than the subagents' cannot include them.
        let rest = if below <= stated * (1.0 + 1e-9) { stated - below } else { stated };
        if rest - in_steps <= stated * 1e-6 {
            continue;
        }
        match last {
            Some(last) if in_steps == 0.0 => {
                set(&mut steps[last].usage, rest);
                taken.push(key);
            }
            _ if has_copies || !run.links.children.is_empty() => {}
            _ => out.info(node, format_args!("the steps sum to {in_steps}, which is counted in place of {node}")),
        }
    }
    if let Some(last) = last.filter(|_| !taken.is_empty()) {
        steps[last].extra.keep_some("usage_from_final_metrics", Some(taken));
        if has_copies || !run.links.children.is_empty() {
            out.warn(totals, "these totals are counted, since no step has its own; they may include linked files' too");
        }
    }
}
