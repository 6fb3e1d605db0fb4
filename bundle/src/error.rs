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
#[allow(missing_docs, reason = "each variant's message describes its fields")]
pub enum Error {
    #[error("{path} is in use by a live Attempt")]
    InUse { path: PathBuf },
    #[error("{path} already holds files; a Bundle needs a new or empty folder")]
    NotEmpty { path: PathBuf },
    #[error("{path} is not a Run Bundle")]
    NotABundle { path: PathBuf },
    #[error("the Attempt in {path} was interrupted before its Bundle was sealed; recover it first")]
    Unsealed { path: PathBuf },
    #[error("the Bundle in {path} is sealed, and takes no more records")]
    Sealed { path: PathBuf },
    #[error("{path} has format version {found}, and this release reads up to {supported}; upgrade to open it")]
    NewerVersion { path: PathBuf, found: u64, supported: u64 },
    #[error("{path} is damaged: {cause}")]
    Damaged { path: PathBuf, cause: String },
    #[error("the Run already has its result: another Attempt ended it as {outcome}")]
    AlreadyDecided { outcome: Outcome },
    #[error("a `{kind}` record is not valid: {cause}")]
    InvalidRecord { kind: String, cause: String },
    #[error("{text:?} is not {expected}")]
    Unparsable { expected: &'static str, text: String },
    #[error("the capture sink failed, and the events stay pending in the journal: {cause}")]
    Sink { cause: BoxError },
    #[error("{action} {path} failed: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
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
