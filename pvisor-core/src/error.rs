//! What can go wrong with a Run.

use std::{
    ffi::{OsStr, OsString},
    io,
    path::PathBuf,
};

use bundle::{BoxError, Bundle, Limit};

use crate::governance::Denial;

/// The result of an operation on a Run.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a Run failed. A Run that fails to start leaves nothing behind.
///
/// In a loop, stop at an error that [ends the Attempt](Self::ends_attempt). An executor makes its errors with
/// the functions below.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A folder to stage is missing, unreadable, or overlaps another.
    #[error("the workspace {path} cannot be staged: {cause}")]
    #[non_exhaustive]
    Workspace {
        /// The folder, as the host spelt it.
        path: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },
    /// The Run could change its own record.
    #[error("the Bundle folder {bundle} lies inside {root}, which the Run stages; put it elsewhere")]
    #[non_exhaustive]
    BundleInsideWorkspace {
        /// The Bundle's folder.
        bundle: PathBuf,
        /// The staged folder that holds it.
        root: PathBuf,
    },
    /// A path in the policy cannot be shown or guarded.
    #[error("the policy names {path}, which cannot be used: {cause}")]
    #[non_exhaustive]
    PolicyPath {
        /// The path.
        path: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },
    /// One of the user's instructions or settings for an agent cannot be copied.
    #[error("the user's {path} cannot come along: {cause}")]
    #[non_exhaustive]
    UserSettings {
        /// The file or folder.
        path: PathBuf,
        /// Its kind is [`io::ErrorKind::InvalidData`] for a settings file that cannot be parsed.
        cause: io::Error,
    },
    /// Admission refused the Run.
    #[error("the Run is refused: {cause}; {remedy}")]
    #[non_exhaustive]
    Refused {
        /// What cannot be held.
        cause: String,
        /// What would get it admitted.
        remedy: String,
    },
    /// A step in building, running or ending the boundary failed.
    #[error("{step} failed: {cause}{}", remedy.as_ref().map(|remedy| format!("; {remedy}")).unwrap_or_default())]
    #[non_exhaustive]
    Boundary {
        /// The step, such as "mounting /proc".
        step: String,
        /// The system's error.
        cause: io::Error,
        /// What to do about it, if that is known.
        remedy: Option<String>,
    },
    /// An overlay could not be mounted. A Run then asks its filesystem driver for another backing.
    #[error("the kernel refused an overlay on {path}: {cause}")]
    #[non_exhaustive]
    Overlay {
        /// The staged root.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The executor lacks something optional, such as terminals.
    #[error("the executor does not offer {what}")]
    #[non_exhaustive]
    Unsupported {
        /// What was asked for.
        what: String,
    },
    /// A command's program does not exist.
    #[error(
        "the command {program:?} does not exist inside the boundary, whose PATH is {path:?}; \
         {}",
        why_not_found(program)
    )]
    #[non_exhaustive]
    CommandNotFound {
        /// The program.
        program: OsString,
        /// The `PATH` that was searched.
        path: OsString,
    },
    /// A command's directory cannot be entered.
    #[error("the directory {path} cannot be entered inside the boundary: {cause}")]
    #[non_exhaustive]
    Directory {
        /// The directory.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// A command did not start, for another reason.
    #[error("the command {program:?} cannot be started: {cause}")]
    #[non_exhaustive]
    Spawn {
        /// The program.
        program: OsString,
        /// The system's error.
        cause: io::Error,
    },
    /// An operation of [`Files`](crate::Files) failed. The message is fit to be given to the model.
    #[error("{path}: {cause}")]
    #[non_exhaustive]
    File {
        /// The path, as it was given.
        path: PathBuf,
        /// Its kind is [`io::ErrorKind::PermissionDenied`] for what the policy guards or lies outside.
        cause: io::Error,
    },
    /// A limit has ended the Run.
    #[error("the Run was ended by its {0} limit")]
    LimitExceeded(Limit),
    /// The boundary is gone, and takes no more commands.
    #[error("the Attempt's boundary has ended")]
    Ended,
    /// Checkpoints need a filesystem driver, and the Run has none.
    #[error("the Run stages no files")]
    NoStage,
    /// A driver failed.
    #[error("the {driver} driver failed: {cause}")]
    #[non_exhaustive]
    Driver {
        /// `filesystem`, `network`, `model`, or the name of a further driver.
        driver: String,
        /// The driver's own error.
        cause: BoxError,
    },
    /// [`Attempt::finish`](crate::Attempt::finish) sealed the Bundle, though something went wrong.
    #[error("{cause}; the Bundle was sealed as {}", bundle.outcome())]
    #[non_exhaustive]
    Finish {
        /// The Bundle, with all that was recorded.
        bundle: Box<Bundle>,
        /// A failure of a driver or the executor, or [`bundle::Error::AlreadyDecided`].
        cause: Box<Error>,
    },
    /// A rule or the governor denied one command, or with [`Cause::Stopped`](crate::governance::Cause::Stopped) the breaker has ended the Run.
    #[error(transparent)]
    Denied(#[from] Denial),
    /// The policy's rules are invalid, or the governor failed.
    #[error(transparent)]
    Governance(#[from] crate::governance::GovernanceError),
    /// The Bundle could not be created, read or written.
    #[error(transparent)]
    Bundle(#[from] bundle::Error),
}

impl Error {
    /// Whether it says that the Attempt has ended, so that only [`finish`](crate::Attempt::finish) is left to do.
    pub fn ends_attempt(&self) -> bool {
        match self {
            Self::LimitExceeded(_) | Self::Ended | Self::Finish { .. } => true,
            Self::Denied(denial) => denial.ends_attempt(),
            _ => false,
        }
    }

    /// Makes [`Error::Refused`].
    pub fn refused(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Refused { cause: cause.into(), remedy: remedy.into() }
    }

    /// Makes [`Error::Boundary`].
    pub fn boundary(step: impl Into<String>, cause: impl Into<io::Error>, remedy: Option<&str>) -> Self {
        Self::Boundary { step: step.into(), cause: cause.into(), remedy: remedy.map(str::to_owned) }
    }

    /// Makes [`Error::Overlay`].
    pub fn overlay(path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Self {
        Self::Overlay { path: path.into(), cause: cause.into() }
    }

    /// Makes [`Error::Unsupported`].
    pub fn unsupported(what: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into() }
    }

    /// Makes [`Error::CommandNotFound`].
    pub fn command_not_found(program: impl Into<OsString>, path: impl Into<OsString>) -> Self {
        Self::CommandNotFound { program: program.into(), path: path.into() }
    }

    /// Makes [`Error::Directory`].
    pub fn directory(path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Self {
        Self::Directory { path: path.into(), cause: cause.into() }
    }

    /// Makes [`Error::Spawn`].
    pub fn spawn(program: impl Into<OsString>, cause: impl Into<io::Error>) -> Self {
        Self::Spawn { program: program.into(), cause: cause.into() }
    }

    pub(crate) fn driver(driver: &str) -> impl FnOnce(BoxError) -> Self {
        move |cause| Self::Driver { driver: driver.to_owned(), cause }
    }

    /// Names the step in which the boundary failed.
    pub(crate) fn during<E: Into<io::Error>>(step: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::boundary(step, cause, None)
    }
}

fn why_not_found(program: &OsStr) -> &'static str {
    match program.as_encoded_bytes().contains(&b' ') {
        true => "it is taken as one name, so give arguments with `arg`, or a whole line to `sh -c`",
        false => "a program outside the system's folders needs `host_toolchains`, an agent `profile` or `Policy::read`",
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
