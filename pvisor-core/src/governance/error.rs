//! What can go wrong in governance. A denial is an answer, and has a type of its own.

use super::Denial;

/// The result of an operation of governance.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation of governance failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes its fields")]
pub enum Error {
    #[error("the rule `{rule}` is not valid: {cause}")]
    InvalidRule { rule: String, cause: String },
    #[error("{what} is not valid: {cause}")]
    Invalid { what: &'static str, cause: String },
    #[error("the governor is unreachable: {cause}")]
    Unreachable { cause: String },
    #[error("the governance database failed: {cause}")]
    Storage { cause: String },
    #[error("a record in the governance database is damaged: {cause}")]
    Damaged { cause: String },
    #[error("the governance schema has version {found}, and this release reads up to {supported}; upgrade to open it")]
    NewerSchema { found: i64, supported: i64 },
    #[error("{cause}, so tenants would see each other; connect as a role without SUPERUSER and BYPASSRLS")]
    BypassesRowSecurity { cause: String },
    #[error("this tenant has no {what} {name:?}")]
    NotFound { what: &'static str, name: String },
    #[error("the {what} is {state}, and can no longer be decided")]
    AlreadyDecided { what: &'static str, state: String },
    #[error("the policy demands an approver other than the requester, {requester:?}")]
    SameApprover { requester: String },
    #[error("the Attempt belongs to another runner")]
    OtherRunner,
    #[error("the idempotency key {key:?} was used for a different action")]
    KeyReused { key: String },
    #[error(transparent)]
    Denied(#[from] Denial),
}

impl Error {
    /// For a [`Governor`](super::Governor) that cannot answer.
    pub fn unreachable(cause: impl ToString) -> Self {
        Self::Unreachable { cause: cause.to_string() }
    }

    pub(crate) fn invalid(what: &'static str, cause: impl ToString) -> Self {
        Self::Invalid { what, cause: cause.to_string() }
    }
}
