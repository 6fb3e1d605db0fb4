//! What a governor is asked, and what it answers.

use std::time::Duration;

use bundle::{Record, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Action, Trip, TripMode, Tripwire};
use crate::policy::{Ruling, Verdict};

/// One action, put to a governor. It is also the body of `POST /govern`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ActionRequest {
    /// The action.
    pub action: Action,
    /// The Run that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_id: Option<RunId>,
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
    pub approval_id: Option<String>,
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

impl ActionRequest {
    /// A request that belongs to no Run.
    pub fn new(action: Action) -> Self {
        Self {
            action,
            run_id: None,
            parents: Vec::new(),
            ruling: None,
            tripwires: Vec::new(),
            approval_id: None,
            times: 1,
        }
    }

    /// What the Run's own policy gives. Without one, that is *allow*.
    pub fn verdict(&self) -> Verdict {
        self.ruling.as_ref().map_or(Verdict::Allow, |ruling| ruling.verdict)
    }

    /// How long the Run's own policy lets a request for approval stay open.
    pub fn approval_timeout(&self) -> Duration {
        self.ruling.as_ref().and_then(|ruling| ruling.approval_timeout).unwrap_or(Ruling::APPROVAL_TIMEOUT)
    }

    pub(super) fn rule(&self) -> &str {
        self.ruling.as_ref().map_or("no rule is about it", |ruling| &ruling.rule)
    }
}

/// Whether an action goes ahead. There will be no further answers.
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
    /// The Attempt has ended, by a limit or by its host.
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
    pub approval_id: Option<String>,
    /// When a pending request expires, if the governor says. It takes the place of the gate's default of 15 minutes,
    /// and cannot lengthen a time that the Run's policy states.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
}

impl Decision {
    /// Any decision.
    pub fn new(answer: Answer, cause: Cause, reason: impl Into<String>) -> Self {
        Self { answer, cause, reason: reason.into(), approval_id: None, expires_at: None }
    }

    /// A rule allows the action. That is not enough where the Run's own rule says *ask*.
    pub fn allow(reason: impl Into<String>) -> Self {
        Self::new(Answer::Allow, Cause::Rule, reason)
    }

    /// A rule forbids the action.
    pub fn deny(reason: impl Into<String>) -> Self {
        Self::new(Answer::Deny, Cause::Rule, reason)
    }

    /// An approver has yet to decide the request with this id.
    pub fn pending(approval_id: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::new(Answer::Pending, Cause::Approval, reason).approval_id(approval_id)
    }

    /// An approver has allowed the action.
    pub fn approved(reason: impl Into<String>) -> Self {
        Self::new(Answer::Allow, Cause::Approval, reason)
    }

    /// An approver has denied the action.
    pub fn declined(reason: impl Into<String>) -> Self {
        Self::new(Answer::Deny, Cause::Approval, reason)
    }

    pub(super) fn expired(rule: &str) -> Self {
        Self::new(Answer::Deny, Cause::Expired, format!("{rule}, and the request expired"))
    }

    /// Names the request for approval.
    #[must_use]
    pub fn approval_id(self, id: impl Into<String>) -> Self {
        Self { approval_id: Some(id.into()), ..self }
    }

    /// Says when a pending request expires.
    #[must_use]
    pub fn expires_at(self, at: Timestamp) -> Self {
        Self { expires_at: Some(at), ..self }
    }
}

/// The journal's record of any decision but an allow by rule. [`Bundle::records`](bundle::Bundle::records) reads them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decided {
    /// The action. Arguments over 8 KiB are left out.
    pub action: Action,
    /// The decision.
    #[serde(flatten)]
    pub decision: Decision,
}

impl Record for Decided {
    const KIND: &'static str = "decision";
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
#[error("{subject} was denied: {}", bundle::text::line(reason.replace('\n', " ")))]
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

    /// Whether the Attempt is over, so that a loop should stop. After any other denial it can tell the model, and go on.
    pub fn ends_attempt(&self) -> bool {
        matches!(self.cause, Cause::Stopped | Cause::Abandoned)
    }
}
