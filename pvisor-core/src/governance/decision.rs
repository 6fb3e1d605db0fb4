//! What a governor is asked, and what it answers.

use bundle::RunId;
use serde::{Deserialize, Serialize};

use super::{Action, Trip, TripMode, Tripwire};
use crate::policy::Ruling;

/// One action, put to a governor. It is also the body of `POST /govern`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Request {
    /// The action.
    pub action: Action,
    /// The Run that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<RunId>,
    /// The Runs that delegated to that one. A trip of any of them stops it too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<RunId>,
    /// What the Run's own policy says. It can only make the answer stricter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ruling: Option<Ruling>,
    /// The tripwires of the Run's own policy. They count and stop that Run alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tripwires: Vec<Tripwire>,
    /// The approval that an earlier answer to this request named.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    /// How many attempts it stands for. It is above 1 only where a driver reports what it has already refused.
    #[serde(default = "once", skip_serializing_if = "is_once")]
    pub times: u64,
}

pub(super) fn once() -> u64 {
    1
}

pub(super) fn is_once(times: &u64) -> bool {
    *times == 1
}

impl Request {
    /// A request that belongs to no Run.
    pub fn new(action: Action) -> Self {
        Self { action, run: None, parents: Vec::new(), ruling: None, tripwires: Vec::new(), approval: None, times: 1 }
    }
}

/// Whether an action goes ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// It may happen, once.
    Allow,
    /// An approver has yet to decide.
    Pending,
    /// It must not happen.
    Deny,
}

/// What an answer rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A rule, or the default for its kind.
    Rule,
    /// An approver, who has decided or has yet to.
    Approval,
    /// No approver decided in time.
    Expired,
    /// The breaker has paused the Run.
    Paused,
    /// The breaker has ended the Run.
    Stopped,
    /// The governor did not answer, or there is none to ask.
    Unreachable,
    /// The Attempt ended first.
    Abandoned,
}

/// A governor's answer, and its reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    /// Whether the action goes ahead.
    pub answer: Answer,
    /// What that rests on.
    pub cause: Cause,
    /// The rule, the approver or the trip, in words.
    pub reason: String,
    /// The request for approval, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
}

impl Decision {
    /// A decision without an approval.
    pub fn new(answer: Answer, cause: Cause, reason: impl Into<String>) -> Self {
        Self { answer, cause, reason: reason.into(), approval: None }
    }

    /// Names the request for approval.
    #[must_use]
    pub fn approval(self, id: impl Into<String>) -> Self {
        Self { approval: Some(id.into()), ..self }
    }
}

/// The denial of anything that a trip covers.
impl From<&Trip> for Decision {
    fn from(trip: &Trip) -> Self {
        Self::new(
            Answer::Deny,
            if trip.mode == TripMode::End { Cause::Stopped } else { Cause::Paused },
            trip.to_string(),
        )
    }
}

/// An action that must not happen. Its message is fit to be given to the model.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject} was denied: {}", reason.replace(char::is_control, " "))]
pub struct Denial {
    subject: String,
    cause: Cause,
    reason: String,
}

impl Denial {
    pub(super) fn new(subject: impl ToString, decision: Decision) -> Self {
        Self { subject: subject.to_string(), cause: decision.cause, reason: decision.reason }
    }

    /// What it rests on.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The rule, the approver or the trip, in words.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
