//! The lifecycle records of an Attempt. Each is the payload of a canonical event.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Error, Evidence, Record, RunId,
    transcript::{Message, Usage},
};

/// How a Run descends from its parent: in a Dataset, the `parent_relation` column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Relation {
    /// It branches off the parent's files or history.
    Fork,
    /// It is served the parent's recorded replies.
    Replay,
    /// The parent delegated a task to it.
    Subagent,
    /// The parent's work goes on in it, as after a summary of a long history.
    Continuation,
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Relation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let expected = "`fork`, `replay`, `subagent` or `continuation`";
        let known = [Self::Fork, Self::Replay, Self::Subagent, Self::Continuation];
        let found = known.into_iter().find(|relation| relation.as_str() == text);
        found.ok_or_else(|| Error::Unparsable { expected, text: text.to_owned() })
    }
}

impl Relation {
    /// Its stored name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Fork => "fork",
            Self::Replay => "replay",
            Self::Subagent => "subagent",
            Self::Continuation => "continuation",
        }
    }
}

/// The Run that this one descends from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lineage {
    /// The parent.
    pub run_id: RunId,
    /// The parent's Attempt.
    pub attempt_id: AttemptId,
    /// How they are related.
    pub relation: Relation,
    /// How many of the parent's model replies come before the branch, where that is known.
    pub step: Option<u64>,
}

impl Lineage {
    /// A link to a parent, at no particular step.
    pub fn new(run_id: RunId, attempt_id: AttemptId, relation: Relation) -> Self {
        Self { run_id, attempt_id, relation, step: None }
    }
}

/// A trajectory that a Run replays, and that was no Run itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImportedParent {
    /// The file that it was read from.
    pub path: String,
    /// Which of that file's runs it is, from 0.
    pub index: usize,
    /// The id by which the trajectory calls itself.
    pub name: Option<String>,
    /// How many of its model replies come before the branch.
    pub step: u64,
    /// Its own number for the last of those replies.
    pub step_id: Option<i64>,
}

impl ImportedParent {
    /// The run at `index` of the file at `path`.
    pub fn new(path: impl Into<String>, index: usize, name: Option<String>) -> Self {
        Self { path: path.into(), index, name, step: 0, step_id: None }
    }
}

/// What a Run is. It is the first event of every journal, `attempt.created`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Identity {
    /// The task, in the host's words.
    pub task: Option<String>,
    /// The task's name in a set of tasks, by which a comparison pairs Runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_id: Option<String>,
    /// Whatever else the host wants to find the Run by. Capture sends it.
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    pub metadata: serde_json::Map<String, serde_json::Value>,
    /// The agent's name.
    pub agent: Option<String>,
    /// The Run's parent.
    pub parent: Option<Lineage>,
    /// The Run's parent, if that is an imported trajectory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported_parent: Option<ImportedParent>,
    /// The Attempt that this one retries.
    pub retry_of: Option<AttemptId>,
}

impl Identity {
    /// A Run of which nothing is said yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the task.
    #[must_use]
    pub fn task(mut self, task: impl Into<String>) -> Self {
        self.task = Some(task.into());
        self
    }

    /// Sets [`task_id`](#structfield.task_id).
    #[must_use]
    pub fn task_id(mut self, task_id: impl Into<String>) -> Self {
        self.task_id = Some(task_id.into());
        self
    }

    /// Sets one entry of [`metadata`](#structfield.metadata).
    #[must_use]
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Names the agent.
    #[must_use]
    pub fn agent(mut self, agent: impl Into<String>) -> Self {
        self.agent = Some(agent.into());
        self
    }

    /// Names the parent.
    #[must_use]
    pub fn parent(mut self, parent: Lineage) -> Self {
        (self.parent, self.imported_parent) = (Some(parent), None);
        self
    }
}

impl Record for Identity {
    const KIND: &'static str = "attempt.created";
}

/// The boundary is up, and the Attempt was admitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Started {
    /// Levels and mechanisms. The notes stay in the Bundle.
    pub evidence: Evidence,
}

impl Record for Started {
    const KIND: &'static str = "attempt.started";
}

/// A step that the host recorded itself, because it did not pass through the Gateway.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// What was said, called or returned.
    pub message: Message,
    /// The model that wrote it.
    pub model: Option<String>,
    /// What it cost.
    pub usage: Option<Usage>,
}

impl From<Message> for Step {
    fn from(message: Message) -> Self {
        Self { message, model: None, usage: None }
    }
}

impl Record for Step {
    const KIND: &'static str = "attempt.step";
}

/// The host's score for the Run. The last one stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scored {
    /// The score.
    pub reward: f64,
}

impl Scored {
    /// A score, or `None` for a number that JSON cannot hold.
    pub fn new(reward: f64) -> Option<Self> {
        reward.is_finite().then_some(Self { reward })
    }
}

impl Record for Scored {
    const KIND: &'static str = "attempt.scored";
}

/// What kept the agent from going on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopCause {
    /// The budget did not cover its next model call, or cut its last reply short.
    BudgetSpent,
    /// It may not call the model that it asked for.
    ModelDenied,
    /// Its tool calls were denied too often, or it did not go on after a denial.
    ToolDenied,
    /// A reply broke off, and no retry got a whole one.
    StreamCut,
    /// Its last model call ended in an error, as for a wrong key.
    ModelFailed,
    /// It ended in the middle of a model call or of its tool calls, as on Ctrl-C.
    Abandoned,
    /// The breaker ended the Run.
    Breaker,
    /// A cause that a later release recorded.
    #[serde(other)]
    Unknown,
}

impl fmt::Display for StopCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why the agent was stopped before it had finished. The Attempt is then `failed`, or `cancelled` by the breaker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stop {
    /// The kind of cause.
    pub cause: StopCause,
    /// The budget, the rule or the error, in words. It may quote the agent or the provider.
    pub reason: String,
}

impl Stop {
    /// A stop for this reason, of which the first 1,000 characters are kept.
    pub fn new(cause: StopCause, reason: &str) -> Self {
        Self { cause, reason: format!("{reason:.1000}") }
    }
}

impl Record for Stop {
    const KIND: &'static str = "attempt.stopped";
}

/// The last event of every sealed journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finished {
    /// How the Attempt ended.
    pub outcome: Outcome,
    /// Whether this is the Run's result. That is so for at most one of its Attempts.
    pub terminal: bool,
    /// How many records could not be written, as on a full disk.
    pub unrecorded: u64,
}

impl Finished {
    /// An ending with every record written.
    pub fn new(outcome: Outcome, terminal: bool) -> Self {
        Self { outcome, terminal, unrecorded: 0 }
    }
}

impl Record for Finished {
    const KIND: &'static str = "attempt.finished";
}

/// A resource that a Run can exhaust.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Limit {
    /// Wall-clock time.
    Time,
    /// Memory.
    Memory,
    /// Processes and threads.
    Processes,
    /// Processor time.
    CpuTime,
    /// The size of the staged changes.
    StagedBytes,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How an Attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The agent did its task.
    Succeeded,
    /// The agent did not.
    Failed,
    /// The host gave the Run up.
    Cancelled,
    /// A limit ended it.
    LimitExceeded(Limit),
    /// The host died, or something other than the agent broke. The Run can be retried.
    Interrupted,
}

impl Outcome {
    /// Whether this outcome ends the Run, and not only the Attempt.
    pub fn is_terminal(self) -> bool {
        self != Self::Interrupted
    }

    /// Its name in a review and in a Dataset, where a failure goes by the cause of its stop, if it has one.
    pub fn name(self, stop: Option<&Stop>) -> String {
        match stop {
            Some(Stop { cause, .. }) if self == Self::Failed && *cause != StopCause::Unknown => cause.to_string(),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LimitExceeded(limit) => write!(f, "{limit}_limit_exceeded"),
            plain => plain.serialize(f),
        }
    }
}
