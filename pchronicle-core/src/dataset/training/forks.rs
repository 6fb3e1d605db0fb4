//! Runs that branch off one another.

use crate::dataset::browse::RunInfo;
use crate::dataset::revision::content::{Joint, Outline, forks};
use crate::model::Trajectory;

/// Gives each fork the history that it went on from, marked as copied, where its Source does not.
pub(super) fn inherit(family: &mut [(Trajectory, RunInfo)]) {
    for (fork, parent) in forks(&family.iter().map(|(_, row)| row).collect::<Vec<_>>()) {
        let [theirs, own] = [parent, fork].map(|at| Outline::of(&family[at].0.steps));
        if let Some(Joint { history, repeated }) = Joint::of(&theirs, family[fork].1.parent_step, &own) {
            let mut history = family[parent].0.steps[..history].to_vec();
            history.iter_mut().for_each(|step| step.is_copied = true);
            family[fork].0.steps.splice(..repeated, history);
        }
    }
}
