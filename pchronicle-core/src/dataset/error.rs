//! Why an operation on a Dataset failed.

use std::sync::Arc;
use std::time::Duration;

use super::ingest::SetAside;

/// The result of an operation on a Dataset.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The underlying failure of a [`Error`].
type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Why an operation on a Dataset failed. Each message includes its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields hold")]
pub enum Error {
    /// There is no Dataset at the location, or none can be made there.
    #[error("{location} is not a Dataset: {reason}")]
    NotADataset { location: String, reason: String },
    /// A later release wrote this file.
    #[error("{path} has format version {found}, and this release reads up to {supported}")]
    NewerFormat { path: String, found: u64, supported: u64 },
    /// A stored file is missing, or is not what was written.
    #[error("{path} is damaged: {reason}")]
    Damaged { path: String, reason: String },
    /// The disk or the object store failed.
    #[error("storage failed at {path}: {cause}")]
    Storage { path: String, cause: Cause },
    /// A [`Source`](crate::Source) could not be listed.
    #[error("cannot read {name}: {cause}")]
    Source { name: String, cause: Cause },
    /// A Source could not be ingested, and the ingest was [strict](crate::Ingest::strict).
    #[error(transparent)]
    Unreadable(SetAside),
    /// Nothing has this id or name.
    #[error("there is no {kind} {name}")]
    NotFound { kind: &'static str, name: String },
    /// The Snapshot or Revision held something that was erased.
    #[error("{id} was retired by an erasure; its successor is {successor}")]
    Retired { id: String, successor: String },
    /// An argument makes no sense.
    #[error("invalid {what}: {reason}")]
    Invalid { what: &'static str, reason: String },
    /// Another writer's change overtook this one. It is safe to try again.
    #[error("the change was not confirmed, and can be tried again: {reason}")]
    Overtaken { reason: String },
    /// The SQL would change something.
    #[error("SQL is read-only here: {statement} is not allowed")]
    NotReadOnly { statement: String },
    /// The SQL names a file or a URL.
    #[error("SQL cannot read files, only the Dataset's tables: {name} is not allowed")]
    ReadsFiles { name: String },
    /// The SQL names a column that does not exist.
    #[error("there is no column {name}{}", hint(suggestion, known))]
    UnknownColumn { name: String, suggestion: Option<String>, known: Vec<String> },
    /// The SQL names a table that does not exist.
    #[error("there is no table {name}{}", hint(suggestion, known))]
    UnknownTable { name: String, suggestion: Option<String>, known: Vec<String> },
    /// The SQL could not be parsed, planned or evaluated.
    #[error("{cause}")]
    Sql { cause: Cause },
    /// The query ran past its time limit.
    #[error("the query ran past its limit of {limit:?}")]
    Timeout { limit: Duration },
    /// The query needs more memory than its limit.
    #[error("the query needs more than its limit of {limit} bytes of memory")]
    MemoryLimit { limit: usize },
    /// The host cancelled the operation.
    #[error("cancelled")]
    Cancelled,
    /// A format could not write a run, or the output refused it.
    #[error("cannot export as {format}: {cause}")]
    Export { format: String, cause: Cause },
    /// A step of a Revision's recipe failed.
    #[error("the recipe failed on run {run_key}: {cause}")]
    Recipe { run_key: String, cause: Cause },
    /// A failure of this library, or of the process that it runs in.
    #[error("internal error: {cause}")]
    Internal { cause: Cause },
}

fn hint(suggestion: &Option<String>, known: &[String]) -> String {
    match suggestion {
        Some(name) => format!("; did you mean {name}?"),
        None if known.is_empty() => String::new(),
        None => format!("; there are {}", known.join(", ")),
    }
}

pub(crate) fn cause(error: impl Into<bundle::BoxError>) -> Cause {
    error.into().into()
}

impl Error {
    pub(crate) fn internal(error: impl Into<bundle::BoxError>) -> Self {
        Self::Internal { cause: cause(error) }
    }

    pub(crate) fn storage(path: impl ToString, error: impl Into<bundle::BoxError>) -> Self {
        Self::Storage { path: path.to_string(), cause: cause(error) }
    }

    pub(crate) fn damaged(path: impl ToString, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_string(), reason: reason.to_string() }
    }

    pub(crate) fn invalid(what: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { what, reason: reason.to_string() }
    }

    pub(crate) fn not_found(kind: &'static str, name: impl ToString) -> Self {
        Self::NotFound { kind, name: name.to_string() }
    }

    pub(crate) fn overtaken(reason: impl ToString) -> Self {
        Self::Overtaken { reason: reason.to_string() }
    }

    pub(crate) fn missing(path: impl ToString) -> Self {
        Self::damaged(path, "it is missing (or its Snapshot was collected or erased)")
    }

    /// A failure to read a file that a commit promised.
    pub(crate) fn reading(path: &str, error: object_store::Error) -> Self {
        match error {
            object_store::Error::NotFound { .. } => Self::missing(path),
            other => Self::storage(path, other),
        }
    }

    /// The error of ours that another library wrapped, if there is one.
    pub(crate) fn within(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        std::iter::successors(Some(error), |&error| error.source())
            .find_map(|error| error.downcast_ref::<Self>().cloned())
    }
}
