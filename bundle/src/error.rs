//! What can go wrong with a Bundle.

use std::{io, path::PathBuf};

use crate::Outcome;

/// Any error. Your implementations of our traits return it, and the caller can downcast it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The result of an operation on a Bundle.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a Bundle failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A live Attempt is writing there. Try again once it has finished.
    #[error("{path} is in use by a live Attempt")]
    #[non_exhaustive]
    InUse {
        /// The folder.
        path: PathBuf,
    },
    /// A new Bundle was to go where there are files already.
    #[error("{path} already holds files; a Bundle needs a new or empty folder")]
    #[non_exhaustive]
    NotEmpty {
        /// The folder.
        path: PathBuf,
    },
    /// The folder is missing, or holds something else.
    #[error("{path} is not a Run Bundle")]
    #[non_exhaustive]
    NotABundle {
        /// The folder.
        path: PathBuf,
    },
    /// The Attempt's host died. [`Bundle::recover`](crate::Bundle::recover) seals it.
    #[error("the Attempt in {path} was interrupted before its Bundle was sealed; recover it first")]
    #[non_exhaustive]
    Unsealed {
        /// The folder.
        path: PathBuf,
    },
    /// A [`Recorder`](crate::Recorder) was used after its Attempt had ended.
    #[error("the Bundle in {path} is sealed, and takes no more records")]
    Sealed {
        /// The folder.
        path: PathBuf,
    },
    /// A later release wrote it.
    #[error("{path} has format version {found}, and this release reads up to {supported}; upgrade to open it")]
    #[non_exhaustive]
    NewerVersion {
        /// The file.
        path: PathBuf,
        /// The version that it states.
        found: u64,
        /// The newest version that this release reads.
        supported: u64,
    },
    /// A file is not as it was written. [`Bundle::verify`](crate::Bundle::verify) lists all that differs.
    #[error("{path} is damaged: {cause}")]
    #[non_exhaustive]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: String,
    },
    /// A Run that has its result takes no further Attempt.
    #[error("the Run already has its result: another Attempt ended it as {outcome}")]
    AlreadyDecided {
        /// The Run's result.
        outcome: Outcome,
    },
    /// A record cannot be written, or does not read as its kind.
    #[error("a `{kind}` record is not valid: {cause}")]
    #[non_exhaustive]
    InvalidRecord {
        /// The record's kind.
        kind: String,
        /// What is wrong.
        cause: String,
    },
    /// Text was to become an id, a digest, a time or the like, and is none.
    #[error("{text:?} is not {expected}")]
    Unparsable {
        /// What was wanted.
        expected: &'static str,
        /// What was given.
        text: String,
    },
    /// An [`EventSink`](crate::EventSink) failed. Deliver again later.
    #[error("the capture sink failed, and the events stay pending in the journal: {cause}")]
    #[non_exhaustive]
    Sink {
        /// The sink's error.
        cause: BoxError,
    },
    /// The filesystem failed.
    #[error("{action} {path} failed: {cause}")]
    #[non_exhaustive]
    Io {
        /// The step, such as `reading`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
}

/// Names the step and the file in an I/O error.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: impl Into<PathBuf>) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str, path: impl Into<PathBuf>) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.into(), cause })
    }
}
