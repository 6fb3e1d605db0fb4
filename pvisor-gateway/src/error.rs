//! What can go wrong for the host. Clients get errors in their own API's shape instead.

use bundle::{AttemptId, RunId};

/// The result of anything that the host asks of a Gateway.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a Gateway could not be made, started or called. No variant holds a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An upstream's URL cannot be used. It is not repeated, since it may hold a key.
    #[error("the upstream's URL is not usable: {cause}")]
    InvalidUrl {
        /// What is wrong with it.
        cause: String,
    },
    /// A pattern, a price, a header or a certificate is not valid.
    #[error("{what} is not valid: {cause}")]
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
    #[error("the Gateway cannot listen: {0}")]
    Listen(#[source] std::io::Error),
    /// A Gateway's token and record belong to one Run.
    #[error("this Gateway belongs to Run {run}; build one for each Run, from clones of one builder")]
    OtherRun {
        /// The Run that it was given to first.
        run: RunId,
    },
    /// An earlier Attempt of the Run still uses the Gateway.
    #[error("this Gateway is still serving Attempt {attempt}")]
    InUse {
        /// That Attempt.
        attempt: AttemptId,
    },
    /// Exchanges could not be written to the journal.
    #[error("{exchanges} model exchanges could not be recorded: {cause}")]
    Unrecorded {
        /// How many.
        exchanges: usize,
        /// The journal's last error.
        #[source]
        cause: bundle::Error,
    },
    /// The budget does not cover the host's own call.
    #[error("{message}")]
    BudgetSpent {
        /// Which limit, and how much of it is left.
        message: String,
    },
    /// The host's own call, or a tool call in its reply, was denied by a rule, an approver or the breaker.
    #[error("{message}")]
    Denied {
        /// What was denied, and why.
        message: String,
    },
    /// A replay has stopped, at its last step or at a divergence.
    #[error("{message}")]
    ReplayStopped {
        /// Where, and why.
        message: String,
    },
    /// The host's own call was answered with an error, by the Gateway or by the provider.
    #[error("the model call failed with status {status}: {message}")]
    Status {
        /// The HTTP status.
        status: u16,
        /// The error's message.
        message: String,
    },
    /// A reply broke off, went over a limit, or is not what its API prescribes.
    #[error("the reply cannot be read: {cause}")]
    Reply {
        /// Why.
        cause: String,
    },
}

impl Error {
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
