//! What can go wrong with a Run.

use std::{ffi::OsString, io, path::PathBuf};

use bundle::Limit;

use crate::driver::BoxError;

/// The result of an operation on a Run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a Run failed. A Run that fails to start leaves nothing behind.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes its fields")]
pub enum Error {
    #[error("the workspace {path} cannot be staged: {cause}")]
    Workspace { path: PathBuf, cause: io::Error },
    #[error("the Bundle folder {bundle} lies inside {root}, which the Run stages; put it elsewhere")]
    BundleInsideWorkspace { bundle: PathBuf, root: PathBuf },
    #[error("the policy names {path}, which cannot be used: {cause}")]
    PolicyPath { path: PathBuf, cause: io::Error },
    #[error("the Run is refused: {cause}; {remedy}")]
    Refused { cause: String, remedy: String },
    #[error("{step} failed: {cause}{}", remedy.map(|remedy| format!("; {remedy}")).unwrap_or_default())]
    Boundary { step: String, cause: io::Error, remedy: Option<&'static str> },
    #[error("the kernel refused an overlay on {path}: {cause}")]
    Overlay { path: PathBuf, cause: io::Error },
    #[error(
        "the command {program:?} does not exist inside the boundary, whose PATH is {path:?}; \
         a program outside the system's folders needs `host_toolchains` or `Policy::read`"
    )]
    CommandNotFound { program: OsString, path: OsString },
    #[error("the directory {path} cannot be entered inside the boundary: {cause}")]
    Directory { path: PathBuf, cause: io::Error },
    #[error("the command {program:?} cannot be started: {cause}")]
    Spawn { program: OsString, cause: io::Error },
    #[error("the Run was ended by its {0} limit")]
    LimitExceeded(Limit),
    #[error("the Attempt's boundary has ended")]
    Ended,
    #[error("the Run stages no files")]
    NoStage,
    #[error("the {driver} driver failed: {cause}")]
    Driver { driver: &'static str, cause: BoxError },
    #[error(transparent)]
    Denied(#[from] crate::governance::Denial),
    #[error(transparent)]
    Governance(#[from] crate::governance::Error),
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
}

impl Error {
    pub(crate) fn refused(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Refused { cause: cause.into(), remedy: remedy.into() }
    }

    pub(crate) fn driver(driver: &'static str) -> impl FnOnce(BoxError) -> Self {
        move |cause| Self::Driver { driver, cause }
    }

    /// Names the step in which the boundary failed.
    pub(crate) fn during<E: Into<io::Error>>(step: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Boundary { step: step.to_owned(), cause: cause.into(), remedy: None }
    }
}

/// Runs blocking work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(Error::Ended),
    }
}
