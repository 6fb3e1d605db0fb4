use bundle::harness::{self, Harness};
use serde::{Deserialize, Serialize};

use super::calls::Gatherer;
use super::link::StepMark;
use super::{Links, Speaker, Step, Timestamp, Usage};
use crate::format::Original;
use crate::json::{Fields, Json};

/// The program that did the work.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Agent {
    /// Its name.
    pub name: Option<String>,
    /// Its version.
    pub version: Option<String>,
    /// The run's model: the stated default, else that of the first agent step.
    pub model_name: Option<String>,
    /// Tool definitions, normally an array in OpenAI's style.
    pub tools: Option<Json>,
    /// The producer's own data, and keys that have no place above.
    pub extra: Fields,
}

/// Sums over a run's steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Totals {
    /// All steps, copied ones too.
    pub steps: u64,
    /// All tool calls, copied ones too.
    pub tool_calls: u64,
    /// Those of them that are in copied steps, unless a replay ran them again.
    pub copied_tool_calls: u64,
    /// Tokens and cost of the steps that are not copied.
    pub usage: Usage,
}

/// One task given to one agent: everything but its steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Run {
    /// The position in its Source, from 0. Ids in files collide, so this is what tells runs apart.
    /// It does not change when a log grows.
    pub index: usize,
    /// The name of the format that it was read from.
    pub format: Option<String>,
    /// The pVisor Run id.
    pub run_id: Option<String>,
    /// The session. Related and even unrelated runs may share it.
    pub session_id: Option<String>,
    /// The Source's id for this one trajectory.
    pub trajectory_id: Option<String>,
    /// Which attempt at the task this is.
    pub attempt_id: Option<String>,
    /// The agent and its model.
    pub agent: Agent,
    /// The name under which the Source groups attempts at one task.
    pub task_id: Option<String>,
    /// The task: as the Source states it, else `task_id`, else the first user prompt without a harness's context.
    pub task: Option<String>,
    /// `succeeded` or `failed` where the Source gives a verdict, else its own word for the ending.
    pub outcome: Option<String>,
    /// The score.
    pub reward: Option<f64>,
    /// The stated start, else the earliest time of a step.
    pub started_at: Option<Timestamp>,
    /// The stated end, else the latest time of a step.
    pub finished_at: Option<Timestamp>,
    /// Free text.
    pub notes: Option<String>,
    /// The Evidence that the Source carries.
    pub evidence: Option<Json>,
    /// The producer's own data, and keys that have no place above.
    pub extra: Fields,
    /// What ties this run to others, in this Source or another.
    pub links: Links,
    /// Sums over the steps. [`Output`](crate::format::Output) and [`Trajectory::summarize`] fill them in.
    pub totals: Totals,
    #[serde(skip)]
    pub(crate) original: Original,
}

impl Run {
    /// The `extra` column: [`extra`](Self::extra), and the small facts that have no column in `runs`.
    #[doc(hidden)]
    pub fn extra_json(&self) -> Option<Json> {
        let mut all = self.extra.clone();
        all.keep_some("trajectory_id", self.trajectory_id.as_ref());
        all.keep_some("attempt_id", self.attempt_id.as_ref());
        all.keep_some("agent_version", self.agent.version.as_ref());
        all.keep_some("agent_extra", self.agent.extra.non_empty());
        all.keep_some("notes", self.notes.as_ref());
        all.non_empty().map(Fields::to_json)
    }
}

/// A run with all its steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Trajectory {
    /// What is known about the run as a whole.
    pub run: Run,
    /// The steps, in order of occurrence.
    pub steps: Vec<Step>,
}

impl Trajectory {
    /// A trajectory with no steps yet.
    pub fn new(run: Run) -> Self {
        Self { run, steps: Vec::new() }
    }

    /// Appends a step. One whose id is 0 gets the id after the last step's.
    pub fn push(&mut self, mut step: Step) {
        if step.step_id == 0 {
            step.step_id = self.steps.last().map_or(1, |last| last.step_id.saturating_add(1));
        }
        self.steps.push(step);
    }

    /// Computes the run's totals, and takes its times, model and task from the steps where unset.
    pub fn summarize(&mut self) {
        let mut summary = Summary::default();
        self.steps.iter().for_each(|step| summary.add(step));
        summary.apply(&mut self.run);
    }
}

/// What a run learns from its steps, gathered as they pass.
#[derive(Default)]
pub(crate) struct Summary {
    totals: Totals,
    span: Option<(Timestamp, Timestamp)>,
    model: Option<String>,
    prompt: Option<String>,
    prompt_is_copied: bool,
    marks: Vec<StepMark>,
    calls: Gatherer,
}

impl Summary {
    pub(crate) fn steps(&self) -> u64 {
        self.totals.steps
    }

    pub(crate) fn add(&mut self, step: &Step) {
        self.totals.steps += 1;
        self.totals.tool_calls += step.tool_calls.len() as u64;
        if !step.is_copied {
            self.totals.usage.add(&step.usage);
            self.marks.extend(StepMark::of(step));
        } else if !step.is_replayed() {
            self.totals.copied_tool_calls += step.tool_calls.len() as u64;
        }
        self.calls.add(step);
        for time in step.timestamp.into_iter().chain(step.finished_at) {
            let (first, last) = self.span.unwrap_or((time, time));
            self.span = Some((first.min(time), last.max(time)));
        }
        if self.model.is_none() && step.source == Speaker::Agent {
            self.model.clone_from(&step.model_name);
        }
        if self.prompt.is_none() || (self.prompt_is_copied && !step.is_copied) {
            let typed = (step.source == Speaker::User).then_some(&step.message);
            if let Some(prompt) = typed.or(step.user_prompt.as_ref()).and_then(|p| harness::prompt(&p.text)) {
                self.prompt = Some(prompt.to_owned());
                self.prompt_is_copied = step.is_copied;
            }
        }
    }

    pub(crate) fn apply(self, run: &mut Run) {
        run.totals = self.totals;
        run.started_at = run.started_at.or(self.span.map(|span| span.0));
        run.finished_at = run.finished_at.or(self.span.map(|span| span.1));
        run.agent.model_name = run.agent.model_name.take().or(self.model);
        let harness = run.agent.name.as_deref().and_then(Harness::from_name);
        let prompt = self.prompt.map(|text| match harness {
            Some(harness) => harness.unquote(&text).into_owned(),
            None => text,
        });
        run.task = run.task.take().or_else(|| run.task_id.clone()).or(prompt);
        run.links.steps = self.marks;
        let scopes = harness.into_iter().flat_map(|it| [it.name()].into_iter().chain(run.session_id.as_deref()));
        run.links.calls = self.calls.finish(scopes, None);
    }
}
