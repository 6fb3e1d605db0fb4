//! A run with its subagents, as a page needs them.

use std::collections::HashSet;

use bundle::Digest;

use super::effects::Effects;
use crate::dataset::browse::RunInfo;
use crate::dataset::error::Result;
use crate::dataset::load::{Group, Selection};
use crate::dataset::progress::Meter;
use crate::dataset::report::{each_row, runs};
use crate::dataset::revision::content::gist;
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;
use crate::model::{Relation, Trajectory};

/// Subagents beyond these are listed, and not shown.
const SUBAGENTS: usize = 200;
const DEPTH: usize = 8;

pub(super) struct Family {
    /// The run, and then its subagents at any depth, in the order in which they started.
    pub(super) runs: Group,
    /// Their other children.
    pub(super) others: Vec<RunInfo>,
    pub(super) effects: Effects,
    /// The digest of the run's steps before they were masked, as its labels have it.
    pub(super) gist: Digest,
}

impl Family {
    pub(super) fn load(tables: &Tables, run_key: &str, mask: &mut Mask, meter: &Meter) -> Result<Self> {
        let (mut selection, mut others) = (Selection::default(), Vec::new());
        selection.add(run_key)?;
        let (mut seen, mut parents) = (HashSet::from([run_key.to_owned()]), vec![run_key.to_owned()]);
        for depth in 0..=DEPTH {
            let places: Vec<_> = (1..=parents.len()).map(|at| format!("${at}")).collect();
            let sql = format!(
                "SELECT * FROM runs WHERE parent_run_key IN ({}) ORDER BY started_at, run_key",
                places.join(", ")
            );
            let query = parents.drain(..).fold(tables.sql(sql), |query, key| query.bind(key));
            each_row(query, meter, |row| {
                let child = RunInfo::read(row);
                if child.parent_relation != Some(Relation::Subagent) || depth == DEPTH || seen.len() > SUBAGENTS {
                    others.push(child);
                } else if seen.insert(child.run_key.clone()) {
                    parents.push(child.run_key);
                }
            })?;
            parents.iter().try_for_each(|key| selection.add(key))?;
            if parents.is_empty() {
                break;
            }
        }
        let mut runs = Group::new();
        tables.load(&selection, |_, group| {
            runs.extend(group);
            meter.advance(0)
        })?;
        runs.sort_by_key(|(_, row)| (row.run_key != run_key, row.started_at));
        let gist = gist(&runs[0].0.steps);
        mask.runs(runs.iter_mut().map(|(trajectory, _)| trajectory).collect())?;
        runs.iter_mut().for_each(|(_, row)| runs::mask(row, mask));
        let effects = Effects::read(tables, &runs, mask, meter)?;
        Ok(Self { runs, others, effects, gist })
    }

    pub(super) fn root(&self) -> (&Trajectory, &RunInfo) {
        let (trajectory, row) = &self.runs[0];
        (trajectory, row)
    }

    pub(super) fn children<'a>(&'a self, parent: &'a RunInfo) -> impl Iterator<Item = &'a (Trajectory, RunInfo)> {
        self.runs[1..].iter().filter(|(_, row)| row.parent_run_key.as_ref() == Some(&parent.run_key))
    }
}
