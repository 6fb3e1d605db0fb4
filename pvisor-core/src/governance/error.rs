//! What can go wrong in governance. A denial is an answer, and has a type of its own.

use super::Denial;

pub(crate) type Result<T, E = GovernanceError> = std::result::Result<T, E>;

/// Why an operation of governance failed.
///
/// Compiling a policy gives [`InvalidRule`](Self::InvalidRule) or [`Invalid`](Self::Invalid). The others come from
/// an `Authority`.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GovernanceError {
    /// A rule or a tripwire could never work.
    #[error("the rule `{rule}` is not valid: {cause}")]
    #[non_exhaustive]
    InvalidRule {
        /// Its id or its text.
        rule: String,
        /// What is wrong with it.
        cause: String,
    },
    /// An argument was refused, and nothing was done.
    #[error("{what} is not valid: {cause}")]
    #[non_exhaustive]
    Invalid {
        /// The argument, in words.
        what: &'static str,
        /// What is wrong with it.
        cause: String,
    },
    /// The database cannot be reached, read or written. The next call connects again.
    #[error("the governance database failed: {cause}")]
    #[non_exhaustive]
    Storage {
        /// What it said.
        cause: String,
    },
    /// A stored record cannot be read.
    #[error("a record in the governance database is damaged: {cause}")]
    #[non_exhaustive]
    Damaged {
        /// What is wrong with it.
        cause: String,
    },
    /// A later release wrote the database, or an entry of its audit chain.
    #[error(
        "the governance database has version {found}, and this release reads up to {supported}; upgrade to open it"
    )]
    #[non_exhaustive]
    NewerVersion {
        /// The version that it states.
        found: u64,
        /// The newest that this release reads.
        supported: u64,
    },
    /// Postgres would not keep the tenants apart.
    #[error("{cause}, so tenants would see each other; connect as a role without SUPERUSER and BYPASSRLS")]
    #[non_exhaustive]
    BypassesRowSecurity {
        /// The role or the table that is at fault.
        cause: String,
    },
    /// The tenant has no such request for approval, or no such receipt.
    #[error("this tenant has no {what} {name:?}")]
    #[non_exhaustive]
    NotFound {
        /// `request` or `receipt`.
        what: &'static str,
        /// The id or the key.
        name: String,
    },
    /// The request is not pending, or the receipt is not unknown.
    #[error("the {what} is {state}, and can no longer be decided")]
    #[non_exhaustive]
    AlreadyDecided {
        /// `request` or `receipt`.
        what: &'static str,
        /// Where it stands.
        state: String,
    },
    /// The requester tried to approve a request that needs another approver. It stays pending.
    #[error("the policy demands an approver other than the requester, {requester:?}")]
    #[non_exhaustive]
    SameApprover {
        /// The actor that asked.
        requester: String,
    },
    /// A pulse came from another actor, or named another Run, than the Attempt's first did.
    #[error("the Attempt belongs to another runner")]
    OtherRunner,
    /// The key has a receipt for a different action, so this one was not performed.
    #[error("the idempotency key {key:?} was used for a different action")]
    #[non_exhaustive]
    KeyReused {
        /// The key.
        key: String,
    },
    /// An external action was denied, and its key is still unused.
    #[error(transparent)]
    Denied(#[from] Denial),
}

impl GovernanceError {
    pub(crate) fn invalid(what: &'static str, cause: impl ToString) -> Self {
        Self::Invalid { what, cause: cause.to_string() }
    }

    #[cfg(feature = "governance")]
    pub(super) fn check_version(found: u64, supported: u64) -> Result<()> {
        if found > supported { Err(Self::NewerVersion { found, supported }) } else { Ok(()) }
    }
}
