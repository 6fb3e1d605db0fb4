//! Why an operation on a Dataset failed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bundle::RunId;

use super::id::{RevisionId, SnapshotId};
use super::ingest::SetAside;

/// The result of an operation on a Dataset.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Shared and not boxed, since all the batches of one commit get its error.
type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Why an operation on a Dataset failed. Each message includes its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no Dataset at the location, or none can be made there.
    #[error("{location} is not a Dataset: {reason}")]
    #[non_exhaustive]
    NotADataset {
        /// The folder or URL.
        location: String,
        /// What is there instead.
        reason: String,
    },
    /// A later release wrote this file.
    #[error("{path} has format version {found}, and this release reads up to {supported}")]
    #[non_exhaustive]
    NewerVersion {
        /// The file.
        path: String,
        /// Its version.
        found: u64,
        /// The latest that this release reads.
        supported: u64,
    },
    /// A stored file is missing, or is not what was written.
    #[error("{path} is damaged: {reason}")]
    #[non_exhaustive]
    Damaged {
        /// The file, or the part of the Dataset.
        path: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The disk or the object store failed.
    #[error("storage failed at {path}: {cause}")]
    #[non_exhaustive]
    Storage {
        /// What was being read or written.
        path: String,
        /// The failure.
        cause: Cause,
    },
    /// A path or a [`Source`](crate::source::Source) that was given to an ingest could not be listed.
    #[error("cannot read {name}: {cause}")]
    #[non_exhaustive]
    Unlistable {
        /// The path, or the Source's name.
        name: String,
        /// The failure.
        cause: Cause,
    },
    /// A Source could not be ingested, and the ingest was [strict](crate::Ingest::strict).
    #[error(transparent)]
    Unreadable(SetAside),
    /// Nothing has this id or name.
    #[error("there is no {kind} {name}{}", kind.advice(name))]
    #[non_exhaustive]
    NotFound {
        /// What was looked for.
        kind: Missing,
        /// The id or name.
        name: String,
    },
    /// The Snapshot held something that was erased.
    #[error("Snapshot {id} was retired by an erasure; its successor is {successor}")]
    #[non_exhaustive]
    RetiredSnapshot {
        /// The id that was asked for.
        id: SnapshotId,
        /// The Snapshot that holds the rest.
        successor: SnapshotId,
    },
    /// The Revision held something that was erased.
    #[error("Revision {id} was retired by an erasure; its successor is {successor}")]
    #[non_exhaustive]
    RetiredRevision {
        /// The id that was asked for.
        id: RevisionId,
        /// The Revision that holds the rest.
        successor: RevisionId,
    },
    /// An argument makes no sense. Trying again will not help.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// Which argument, in words for a person. They may change, so do not match on them.
        what: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// Another writer's change overtook this one. It is safe to try again.
    #[error("the change was not confirmed, and can be tried again: {reason}")]
    #[non_exhaustive]
    Overtaken {
        /// What the other writer did.
        reason: String,
    },
    /// The SQL would change something.
    #[error("SQL is read-only here: {statement} is not allowed")]
    #[non_exhaustive]
    NotReadOnly {
        /// The kind of statement, such as `DELETE`.
        statement: String,
    },
    /// The SQL names a file or a URL.
    #[error("SQL cannot read files, only the Dataset's tables: {name} is not allowed")]
    #[non_exhaustive]
    ReadsFiles {
        /// The file, or the function that would read one.
        name: String,
    },
    /// The SQL names a column that does not exist.
    #[error("there is no column {name}{}", hint(suggestion, known))]
    #[non_exhaustive]
    UnknownColumn {
        /// The name in the SQL.
        name: String,
        /// The one that was most likely meant.
        suggestion: Option<String>,
        /// The columns that could stand there.
        known: Vec<String>,
    },
    /// The SQL names a table that does not exist.
    #[error("there is no table {name}{}", hint(suggestion, known))]
    #[non_exhaustive]
    UnknownTable {
        /// The name in the SQL.
        name: String,
        /// The one that was most likely meant.
        suggestion: Option<String>,
        /// All the tables.
        known: Vec<String>,
    },
    /// The SQL could not be parsed, planned or evaluated.
    #[error("{cause}")]
    #[non_exhaustive]
    Sql {
        /// DataFusion's error.
        cause: Cause,
    },
    /// A row does not fit the type that [`Query::rows`](crate::Query::rows) was asked for.
    #[error("row {index} of the result does not fit {type_name}: {cause}")]
    #[non_exhaustive]
    Row {
        /// The row's place in the result, from 0.
        index: u64,
        /// The type.
        type_name: &'static str,
        /// What does not fit, with its column.
        cause: Cause,
    },
    /// The query ran past its [time limit](crate::Query::timeout).
    #[error("the query ran past its limit of {timeout:?}")]
    #[non_exhaustive]
    Timeout {
        /// The limit.
        timeout: Duration,
    },
    /// The query needs more memory than its [limit](crate::Query::memory_limit).
    #[error("the query needs more than its limit of {limit} bytes of memory")]
    #[non_exhaustive]
    MemoryLimit {
        /// The limit, in bytes.
        limit: usize,
    },
    /// The host [cancelled](crate::Cancel) the query.
    #[error("cancelled")]
    Cancelled,
    /// A format could not write a run, or the output refused it.
    #[error("cannot export as {format}: {cause}")]
    #[non_exhaustive]
    Export {
        /// The format's name.
        format: String,
        /// The failure.
        cause: Cause,
    },
    /// A step of a Revision's recipe failed.
    #[error("the recipe failed on run {run_key}: {cause}")]
    #[non_exhaustive]
    Recipe {
        /// The run that it was given.
        run_key: String,
        /// The step's error.
        cause: Cause,
    },
    /// A scheduler or an executor of a cluster could not start, or stopped. It needs the feature `cluster`.
    #[error("the cluster node failed: {cause}")]
    #[non_exhaustive]
    Node {
        /// Ballista's message.
        cause: Cause,
    },
    /// A failure of this library, or of the process that it runs in.
    #[error("internal error: {cause}")]
    #[non_exhaustive]
    Internal {
        /// The failure.
        cause: Cause,
    },
}

/// What an [`Error::NotFound`] did not find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// A row of `runs`, by its `run_key`.
    Run,
    /// A captured Run, by its id. It never arrived, or was erased.
    CapturedRun,
    /// A Source, by its id.
    Source,
    /// The pinned bytes of a Source. Only a Snapshot's files have them.
    Original,
    /// A Snapshot, by its id or by the name that it is kept under.
    Snapshot,
    /// A Revision.
    Revision,
    /// A format, among the Dataset's [formats](crate::Dataset::with_formats).
    Format,
}

impl Missing {
    fn advice(self, name: &str) -> &'static str {
        match self {
            Self::Run if name.parse::<RunId>().is_ok() => {
                ": that is a Run id and no run_key, which `Tables::main_run` finds for it"
            }
            Self::Format => "; pass it to `Dataset::with_formats`",
            _ => "",
        }
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Run => "run",
            Self::CapturedRun => "captured Run",
            Self::Source => "Source",
            Self::Original => "pinned Source",
            Self::Snapshot => "Snapshot",
            Self::Revision => "Revision",
            Self::Format => "registered format",
        })
    }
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

    pub(crate) fn not_found(kind: Missing, name: impl ToString) -> Self {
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
