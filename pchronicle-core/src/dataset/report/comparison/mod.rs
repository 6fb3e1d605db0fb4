//! Two models, agents or Snapshots, task by task.

mod pairing;
mod statistics;
mod view;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

pub use statistics::Estimate;

use super::PageOptions;
use crate::dataset::progress::Job;
use crate::dataset::tables::Tables;

/// The runs on one side of a comparison. The name is only for people: choose the runs with
/// [`model`](Self::model), [`agent`](Self::agent) or [`filter`](Self::filter).
#[derive(Clone, Debug)]
#[must_use]
pub struct Side {
    name: String,
    tables: Tables,
    model: Option<String>,
    agent: Option<String>,
    filters: Vec<String>,
    /// How its runs are judged, and shown on their pages.
    view: PageOptions,
    pages: Option<String>,
}

impl Side {
    /// All the runs of a Snapshot or a Revision, under a name for people.
    pub fn new(name: impl Into<String>, tables: &Tables) -> Self {
        let (model, agent, filters, view, pages) = Default::default();
        Self { name: name.into(), tables: tables.clone(), model, agent, filters, view, pages }
    }

    /// Only the runs of this model. Their subagents go with them, whatever models those used.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// Only the runs of this agent.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: Some(name.into()), ..self }
    }

    /// Only the runs for which this SQL condition on `runs` holds.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filters.push(condition.into());
        self
    }

    /// Says which runs succeeded, as an SQL condition on `runs`, in place of the [usual rule](super#verdicts).
    /// Where it is null, a run has no verdict.
    pub fn success(self, condition: impl Into<String>) -> Self {
        Self { view: self.view.success(condition), ..self }
    }

    /// Links the tries of changed tasks to trajectory pages in this folder, which is relative to the report.
    /// [`Report::write_html`](super::Report::write_html) writes them.
    pub fn pages(self, folder: impl Into<String>) -> Self {
        Self { pages: Some(folder.into()), ..self }
    }

    /// Shows the times on those pages in this zone, such as `Asia/Tokyo` or `+09:00`. The default is UTC.
    pub fn time_zone(self, zone: impl Into<String>) -> Self {
        Self { view: self.view.time_zone(zone), ..self }
    }

    /// Shows keys, tokens and passwords as they are in those pages and, if both sides do, in the tasks' names.
    pub fn show_secrets(self) -> Self {
        Self { view: self.view.show_secrets(), ..self }
    }

    /// Compares a candidate with this side, the baseline. Tasks are matched by `task_id`, or else by `task`.
    ///
    /// It fails if a side has no run, if both hold the same runs, or if no task has a verdict on both sides.
    pub fn compare(self, candidate: Self) -> Job<Comparison> {
        Job::new(move |meter| pairing::compare([self, candidate], meter))
    }
}

/// How a task fared with the candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TaskChange {
    /// Every try passed before, and none does now.
    Broke,
    /// A smaller share of its tries passes.
    Worse,
    /// No try passed before, and every one does now.
    Fixed,
    /// A larger share of its tries passes.
    Better,
    /// The same share passes.
    Same,
    /// A side has no try with a verdict. The task is in no measure.
    Unpaired,
}

impl fmt::Display for TaskChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One side's tries at a task. A try is a run, with its subagents, continuations and retries.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Tries {
    /// The `run_key` of each that passed.
    pub passed: Vec<String>,
    /// That of each that failed.
    pub failed: Vec<String>,
    /// That of each with no verdict. These are in no measure.
    pub unjudged: Vec<String>,
    /// The mean cost of the tries with a verdict, of those that state one.
    pub cost_usd: Option<f64>,
    /// Their mean tokens, likewise.
    pub tokens: Option<f64>,
    /// Their mean reward, likewise.
    pub reward: Option<f64>,
}

impl Tries {
    fn judged(&self) -> usize {
        self.passed.len() + self.failed.len()
    }
}

/// One task, on both sides.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Task {
    /// Its `task_id`, or else its `task`.
    pub name: String,
    /// What became of it.
    pub change: TaskChange,
    /// The baseline's tries.
    pub baseline: Tries,
    /// The candidate's.
    pub candidate: Tries,
}

/// A mean over the tasks that have the figure on both sides. Each task weighs the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Measure {
    /// How many tasks those are.
    pub tasks: u64,
    /// The baseline's mean.
    pub baseline: Estimate,
    /// The candidate's.
    pub candidate: Estimate,
    /// The candidate's less the baseline's, with an interval that uses the pairing.
    pub difference: Estimate,
}

/// What got fixed and what broke. Write it through [`Report`](super::Report).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Every task of either side, in the order of [`TaskChange`], then the largest changes first, then by name.
    pub tasks: Vec<Task>,
    /// pass@k by k: the chance that at least one of k tries passes. There is always one for 1.
    pub pass_at: BTreeMap<u64, Measure>,
    /// The cost of a try, if both sides state any.
    pub cost_usd: Option<Measure>,
    /// The tokens of a try, likewise.
    pub tokens: Option<Measure>,
    /// The reward of a try, likewise. It ranks sides that a pass or a failure does not.
    pub reward: Option<Measure>,
    /// For people: what was left out or is in doubt, and why.
    #[serde(skip)]
    notes: Vec<String>,
    #[serde(skip)]
    sides: [Side; 2],
}
