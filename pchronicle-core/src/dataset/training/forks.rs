//! Runs that branch off one another.

use std::collections::HashMap;

use crate::dataset::browse::RunInfo;
use crate::model::{Relation, Speaker, Step, Trajectory};

/// Gives each fork the history that it went on from, marked as copied, where its Source does not.
pub(super) fn inherit(family: &mut [(Trajectory, RunInfo)]) {
    let positions: HashMap<_, _> = family.iter().enumerate().map(|(at, (_, row))| (&row.run_key, at)).collect();
    let parent = |(_, row): &(Trajectory, RunInfo)| {
        let is_fork = matches!(row.parent_relation, Some(Relation::Fork | Relation::Replay));
        positions.get(row.parent_run_key.as_ref().filter(|_| is_fork)?).copied()
    };
    let parents: Vec<_> = family.iter().map(parent).collect();
    let mut order: Vec<_> = (0..family.len()).collect();
    order.sort_by_cached_key(|at| std::iter::successors(Some(*at), |at| parents[*at]).take(parents.len()).count());
    for (child, parent) in order.into_iter().filter_map(|child| Some((child, parents[child]?))) {
        let steps = &family[parent].0.steps;
        if let Some(last) = steps.iter().rposition(|step| Some(step.step_id) == family[child].1.parent_step) {
            let history = steps[..=last].to_vec();
            prepend(history, &mut family[child].0.steps);
        }
    }
}

fn prepend(mut history: Vec<Step>, steps: &mut Vec<Step>) {
    if steps.iter().any(|step| step.is_copied) {
        return;
    }
    let shared = history.iter().zip(&*steps).take_while(|(one, other)| says_the_same(one, other)).count();
    let is_reply = |step: Option<&Step>| step.is_some_and(|step| step.source == Speaker::Agent);
    let has_history = steps[..shared].iter().any(|step| step.source == Speaker::Agent)
        // The link may name the very reply that the fork gave differently.
        || (shared > 0 && shared + 1 == history.len() && is_reply(history.last()) && is_reply(steps.get(shared)));
    if has_history {
        history.truncate(shared);
    }
    history.iter_mut().for_each(|step| step.is_copied = true);
    steps.splice(..shared, history);
}

fn says_the_same(one: &Step, other: &Step) -> bool {
    let calls = one.tool_calls.iter().zip(&other.tool_calls);
    (one.source, &one.message, one.tool_calls.len()) == (other.source, &other.message, other.tool_calls.len())
        && calls.into_iter().all(|(a, b)| (&a.function_name, &a.arguments) == (&b.function_name, &b.arguments))
}
