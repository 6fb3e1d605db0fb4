//! What can go wrong for the host. Clients get errors in their own API's shape instead.

use std::time::Duration;

use bundle::{AttemptId, RunId, transcript::Message};
use pvisor_core::governance::Denial;

/// The result of anything that the host asks of a Gateway.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a Gateway could not be made, started or called. No variant holds a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An upstream's URL cannot be used. It is not repeated, since it may hold a key.
    #[error("the upstream's URL is not usable: {cause}")]
    #[non_exhaustive]
    InvalidUrl {
        /// What is wrong with it.
        cause: String,
    },
    /// A pattern, a price, a header, a certificate or a parameter is not valid.
    #[error("{what} is not valid: {cause}")]
    #[non_exhaustive]
    InvalidSetting {
        /// The setting.
        what: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The builder was given no upstream.
    #[error("the Gateway has no upstream; give it one with `upstream` or `route`")]
    NoUpstream,
    /// No port could be opened.
    #[error("the Gateway cannot listen: {cause}")]
    #[non_exhaustive]
    Listen {
        /// The system's error.
        #[source]
        cause: std::io::Error,
    },
    /// A Gateway's token and record belong to one Run.
    #[error("this Gateway belongs to Run {run_id}; build one for each Run, from clones of one builder")]
    #[non_exhaustive]
    OtherRun {
        /// The Run that it was given to first.
        run_id: RunId,
    },
    /// An earlier Attempt of the Run still uses the Gateway.
    #[error("this Gateway is still serving Attempt {attempt_id}")]
    #[non_exhaustive]
    InUse {
        /// That Attempt.
        attempt_id: AttemptId,
    },
    /// Exchanges could not be written to the journal.
    #[error("{exchanges} model exchanges could not be recorded: {cause}")]
    #[non_exhaustive]
    Unrecorded {
        /// How many.
        exchanges: usize,
        /// The journal's last error.
        #[source]
        cause: bundle::Error,
    },
    /// The Attempt has ended: by a limit, by the breaker, or because the host finished or closed it.
    #[error("{message}")]
    #[non_exhaustive]
    Ended {
        /// What ended it, where that is known.
        message: String,
    },
    /// The budget does not cover the call, or limits cost and has no price for it.
    #[error("{message}")]
    #[non_exhaustive]
    BudgetSpent {
        /// Which limit, and how much of it is left.
        message: String,
    },
    /// The model is not on the allow-list, or no route serves it.
    #[error("{message}")]
    #[non_exhaustive]
    ModelNotAllowed {
        /// The model, and those that are allowed.
        message: String,
    },
    /// The Run's rules or its governor denied the model call.
    #[error(transparent)]
    Denied(Denial),
    /// The model answered with a tool call that was denied. None of the reply's calls may be run.
    #[error("{message}")]
    #[non_exhaustive]
    ToolDenied {
        /// The call that was denied.
        tool_call_id: String,
        /// Which tool, and why.
        message: String,
        /// The denial, unless a replay repeats one of its original.
        denial: Option<Box<Denial>>,
        /// The reply, and then a failed result for each of its calls. Add them to the history to tell the model.
        messages: Vec<Message>,
    },
    /// A replay has stopped, at its last step or at a divergence.
    #[error("{message}")]
    #[non_exhaustive]
    ReplayStopped {
        /// Where, and why.
        message: String,
    },
    /// The Gateway refused the request for another reason, and would again.
    #[error("the Gateway refused the call: {message}")]
    #[non_exhaustive]
    Refused {
        /// As in the header `x-pvisor-refusal`: `invalid_request`, `request_too_large`, `unknown_url` or
        /// `journal_unwritable`.
        code: &'static str,
        /// What is wrong.
        message: String,
    },
    /// The provider could not be reached or gave no reply, or calls in flight hold all of the budget.
    #[error("{message}")]
    #[non_exhaustive]
    Unavailable {
        /// Which of these it is.
        message: String,
    },
    /// The provider answered with an error.
    #[error("the model call failed with status {status}: {message}")]
    #[non_exhaustive]
    Status {
        /// The HTTP status.
        status: u16,
        /// The provider's word for it, such as `context_length_exceeded`.
        code: Option<String>,
        /// The error's message.
        message: String,
        /// How long the provider asks the client to wait.
        retry_after: Option<Duration>,
    },
    /// A reply broke off, went over a limit, or is not what its API prescribes.
    #[error("the reply cannot be read: {cause}")]
    #[non_exhaustive]
    Reply {
        /// Why.
        cause: String,
    },
}

impl Error {
    /// Whether the same call may succeed a little later.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Unavailable { .. } | Self::Reply { .. } => true,
            // OpenAI gives an empty account the status of a rate limit.
            Self::Status { code: Some(code), .. } if code == "insufficient_quota" => false,
            Self::Status { status, .. } => matches!(status, 408 | 409 | 429 | 500..),
            _ => false,
        }
    }

    /// How long the provider asks the client to wait before it tries again.
    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Status { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    pub(crate) fn setting(what: impl Into<String>, cause: impl ToString) -> Self {
        Self::InvalidSetting { what: what.into(), cause: cause.to_string() }
    }

    pub(crate) fn reply(cause: impl ToString) -> Self {
        Self::Reply { cause: cause.to_string() }
    }
}

/// An error with its causes, which is where hyper keeps the useful part.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(|e| e.to_string()).collect();
    causes.dedup_by(|cause, before| before.contains(cause.as_str()));
    causes.join(": ")
}
