//! Sorting runs into groups that belong together.

use std::collections::HashMap;
use std::hash::Hash;

use super::browse::RunInfo;
use crate::model::Relation;

/// Groups of runs, each known by its first run's position.
pub(crate) struct Kin<'a> {
    runs: &'a [RunInfo],
    /// Some earlier run of each run's group, or the run itself.
    up: Vec<usize>,
}

impl<'a> Kin<'a> {
    /// Each run alone.
    pub(crate) fn new(runs: &'a [RunInfo]) -> Self {
        Self { runs, up: (0..runs.len()).collect() }
    }

    /// Joins each run with its parent, if their relation passes `test`.
    pub(crate) fn with_parents(mut self, test: impl Fn(Relation) -> bool) -> Self {
        let runs = self.runs;
        let positions: HashMap<_, _> = runs.iter().enumerate().map(|(at, run)| (run.run_key.as_str(), at)).collect();
        for (at, run) in runs.iter().enumerate().filter(|(_, run)| run.parent_relation.is_some_and(&test)) {
            if let Some(parent) = run.parent_run_key.as_deref().and_then(|key| positions.get(key)) {
                self.join(at, *parent);
            }
        }
        self
    }

    /// Joins the runs that have the same `key`.
    pub(crate) fn with_same<K: Eq + Hash>(mut self, key: impl Fn(&'a RunInfo) -> Option<K>) -> Self {
        let mut firsts = HashMap::new();
        for (at, run) in self.runs.iter().enumerate() {
            if let Some(key) = key(run) {
                self.join(at, *firsts.entry(key).or_insert(at));
            }
        }
        self
    }

    /// The groups, in the order of their first runs.
    pub(crate) fn groups(mut self) -> Vec<Vec<&'a RunInfo>> {
        let mut groups = vec![Vec::new(); self.runs.len()];
        for (at, run) in self.runs.iter().enumerate() {
            groups[self.first(at)].push(run);
        }
        groups.retain(|group| !group.is_empty());
        groups
    }

    fn first(&mut self, mut at: usize) -> usize {
        while self.up[at] != at {
            self.up[at] = self.up[self.up[at]];
            at = self.up[at];
        }
        at
    }

    fn join(&mut self, one: usize, other: usize) {
        let (one, other) = (self.first(one), self.first(other));
        self.up[one.max(other)] = one.min(other);
    }
}
