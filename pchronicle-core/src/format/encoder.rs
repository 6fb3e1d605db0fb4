use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt;

use crate::json::Json;
use crate::model::{LinkedRun, Parent, Resolution, Run, Trajectory, resolve};

/// A kind of fact that the output does not carry as the runs had it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loss {
    /// What was dropped, changed or made up.
    pub what: String,
    /// How often.
    pub count: u64,
    /// The [`index`](Run::index) of the first run that it happened to, within that run's Source.
    pub first_run_index: usize,
    /// That run's `run_key`, in an export from a Dataset.
    pub first_run_key: Option<String>,
}

impl Loss {
    pub(super) fn note(losses: &mut Vec<Self>, run: &Run, what: &str) {
        match losses.iter_mut().find(|loss| loss.what == what) {
            Some(loss) => loss.count += 1,
            None => {
                losses.push(Self { what: what.to_owned(), count: 1, first_run_index: run.index, first_run_key: None })
            }
        }
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let run = self.first_run_key.as_ref().map_or_else(|| self.first_run_index.to_string(), ToString::to_string);
        let (what, run) = (bundle::text::line(self.what.as_bytes()), bundle::text::line(run));
        match self.count {
            1 => write!(f, "{what} (in run {run})"),
            count => write!(f, "{what} ({count} times, first in run {run})"),
        }
    }
}

/// Where a [`SourceFormat`](super::SourceFormat) puts the records that it encodes, and what they cannot carry.
pub struct Encoder<'a> {
    sink: &'a mut dyn FnMut(Json),
    losses: &'a mut Vec<Loss>,
    ids: &'a mut UniqueIds,
    runs: &'a [Trajectory],
    resolved: OnceCell<Vec<Resolution>>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(
        runs: &'a [Trajectory],
        sink: &'a mut dyn FnMut(Json),
        losses: &'a mut Vec<Loss>,
        ids: &'a mut UniqueIds,
    ) -> Self {
        Self { sink, losses, ids, runs, resolved: OnceCell::new() }
    }

    /// Adds a record to the file.
    pub fn record(&mut self, record: impl Into<Json>) {
        (self.sink)(record.into());
    }

    /// Notes a loss. Equal descriptions are counted together, so leave values out of them.
    pub fn lose(&mut self, run: &Run, what: &str) {
        Loss::note(self.losses, run, what);
    }

    /// `id` the first time that this file asks for it, then `id#2`, `id#3` and so on.
    pub fn unique_id(&mut self, id: &str) -> String {
        self.ids.claim(id)
    }

    /// The parent of the run at this position among those being written, if the parent is among them too.
    ///
    /// Either of the two may have stated the link, by index or by name. A parent in another Source is not found:
    /// the run's own [`links`](Run::links) then hold all that is known of it.
    pub fn parent_of(&self, position: usize) -> Option<Parent> {
        let resolved = self.resolved.get_or_init(|| {
            let linked = self.runs.iter().map(|Trajectory { run, .. }| LinkedRun::new("", run.index, &run.links));
            resolve(&linked.collect::<Vec<_>>())
        });
        let mut parent = resolved.get(position)?.parent.clone()?;
        if let (None, Some(id)) = (parent.step_id, &parent.tool_call_id) {
            let mut steps = self.runs[parent.run].steps.iter();
            let caller = steps.find(|step| step.tool_calls.iter().any(|call| call.tool_call_id == *id));
            parent.step_id = caller.map(|step| step.step_id);
        }
        Some(parent)
    }
}

/// Ids that must not repeat.
#[derive(Debug, Default)]
pub struct UniqueIds(HashMap<String, u64>);

impl UniqueIds {
    /// `id` the first time that it is asked for, then `id#2`, `id#3` and so on.
    pub fn claim(&mut self, id: &str) -> String {
        let mut unique = id.to_owned();
        while self.0.contains_key(&unique) {
            let uses = self.0.entry(id.to_owned()).or_default();
            *uses += 1;
            unique = format!("{id}#{uses}");
        }
        self.0.insert(unique.clone(), 1);
        unique
    }
}
