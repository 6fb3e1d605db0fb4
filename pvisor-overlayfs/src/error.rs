//! What can go wrong with a stage.

use std::{io, path::PathBuf};

use pvisor_core::{driver::CheckpointId, governance::Denial};

use crate::{Conflict, printable};

/// The result of an operation on a stage.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a stage failed. No message holds a raw control character.
///
/// While a Run starts or runs, these reach the host as the cause of a [`pvisor_core::Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has changed these paths of the batch, so nothing was written. [Merge](crate::Selection::merge)
    /// them, or [leave them out](crate::Selection::except).
    #[error("nothing was written, because the workspace has changed:{}", list(.0))]
    Conflicts(Vec<Conflict>),
    /// The Run had no [`OverlayFs`](crate::OverlayFs), or ended before that was set up.
    #[error("the Run in {} staged no folder", printable::path(path))]
    #[non_exhaustive]
    NoStage {
        /// The Bundle.
        path: PathBuf,
    },
    /// After [`Stage::drop`](crate::Stage::drop), nothing can be applied, undone or forked.
    #[error("the stage in {} was dropped", printable::path(path))]
    #[non_exhaustive]
    Dropped {
        /// The Bundle.
        path: PathBuf,
    },
    /// The Run's rules or a governor refused the apply, or it needs a governor and was given none.
    #[error("{}", printable::text(.0.to_string()))]
    Denied(Denial),
    /// No apply of this stage is in effect in these folders.
    #[error("no apply to this workspace is left to undo")]
    NothingToUndo,
    /// A path or a glob of a [`Selection`](crate::Selection) matches nothing that the Attempt changed.
    #[error("`{}` matches no change of this Run", printable::text(pattern))]
    #[non_exhaustive]
    NoMatch {
        /// The path or the glob.
        pattern: String,
    },
    /// A pattern of a [`Selection`](crate::Selection) is neither a changed path nor a glob.
    #[error("`{}` is not a valid glob: {}", printable::text(pattern), printable::text(cause))]
    #[non_exhaustive]
    InvalidGlob {
        /// The pattern.
        pattern: String,
        /// What is wrong with it.
        cause: String,
    },
    /// A selection names a path that the Run's policy hides or makes read-only.
    #[error("{} is protected by the Run's policy, and is never applied", printable::path(path))]
    #[non_exhaustive]
    Protected {
        /// That path.
        path: PathBuf,
    },
    /// A root is not where it was. [`Stage::open_at`](crate::Stage::open_at) takes its new place.
    #[error(
        "the workspace {} is gone, or is now reached through a link; name the folder to use",
        printable::path(path)
    )]
    #[non_exhaustive]
    WorkspaceMissing {
        /// Where it was.
        path: PathBuf,
    },
    /// An imported Bundle does not choose where it is applied. Use [`Stage::open_at`](crate::Stage::open_at).
    #[error("this Bundle was imported; name the checkout that stands for {}", printable::path(path))]
    #[non_exhaustive]
    WorkspaceUnnamed {
        /// The root, as the other machine had it.
        path: PathBuf,
    },
    /// A folder cannot stand for a root of the stage.
    #[error("{} cannot be a root of this stage: {cause}", printable::path(path))]
    #[non_exhaustive]
    InvalidRoot {
        /// The folder.
        path: PathBuf,
        /// Why not.
        cause: String,
    },
    /// Another Bundle's batch was cut short in this workspace. Opening that Bundle's stage clears the way.
    #[error("an apply to this workspace was interrupted; open the stage of {} to recover it", printable::path(path))]
    #[non_exhaustive]
    InterruptedApply {
        /// The other Bundle.
        path: PathBuf,
    },
    /// The batch **is** in effect, but scratch files remain. Opening the stage again removes them.
    #[error("the whole batch took effect, but tidying up did not; opening the stage again finishes it: {cause}")]
    #[non_exhaustive]
    Untidy {
        /// What went wrong afterwards.
        cause: Box<Error>,
    },
    /// A rewind or a fork names a checkpoint that the Attempt never took.
    #[error("the stage has no checkpoint {id}")]
    #[non_exhaustive]
    NoCheckpoint {
        /// That checkpoint.
        id: CheckpointId,
    },
    /// [`Backend::Overlay`](crate::Backend::Overlay) was asked for, and the executor cannot mount one.
    #[error("the kernel overlay was required, and cannot be used: {cause}")]
    #[non_exhaustive]
    OverlayUnavailable {
        /// Why not.
        cause: String,
    },
    /// A root claims to be a linked git worktree, and its repository does not agree. Repair it, or do without
    /// its [git folder](crate::OverlayFs::git_folder).
    #[error("{} does not lead to this worktree's git folder: {cause}", printable::path(path))]
    #[non_exhaustive]
    Worktree {
        /// The root's `.git` file.
        path: PathBuf,
        /// What does not match.
        cause: String,
    },
    /// Git tracks a hidden file in a split index, where it cannot be marked as unchanged.
    #[error("{} is hidden, and git's index is split; run `git update-index --no-split-index`", printable::path(path))]
    #[non_exhaustive]
    SplitIndex {
        /// The hidden file.
        path: PathBuf,
    },
    /// A later release wrote the stage.
    #[error(
        "{} has stage version {found}, and this release reads up to {supported}; upgrade to open it",
        printable::path(path)
    )]
    #[non_exhaustive]
    NewerVersion {
        /// The file, or the Bundle.
        path: PathBuf,
        /// The version that it states.
        found: u64,
        /// The newest version that this release reads.
        supported: u64,
    },
    /// A file of the stage is not as it was written. Damaged contents are never applied.
    #[error("{} is damaged: {}", printable::path(path), printable::text(cause))]
    #[non_exhaustive]
    Damaged {
        /// The file, or its folder.
        path: PathBuf,
        /// What is wrong.
        cause: String,
    },
    /// The filesystem failed. A batch that was under way is taken back, at the latest when the stage is next opened.
    #[error("{action} {} failed: {cause}", printable::path(path))]
    #[non_exhaustive]
    Io {
        /// The step, such as `reading`.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The destination of a patch or a page failed.
    #[error("writing the review failed: {cause}")]
    #[non_exhaustive]
    Write {
        /// Its error.
        cause: io::Error,
    },
    /// The Bundle's own record could not be read or written.
    #[error("{}", printable::text(.0.to_string()))]
    Bundle(bundle::Error),
}

// By hand, because `#[from]` would make a source of what the message already says.
impl From<Denial> for Error {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl From<bundle::Error> for Error {
    fn from(cause: bundle::Error) -> Self {
        Self::Bundle(cause)
    }
}

fn list(conflicts: &[Conflict]) -> String {
    const SHOWN: usize = 50;
    let mut text: String = conflicts.iter().take(SHOWN).map(|conflict| format!("\n  {conflict}")).collect();
    if conflicts.len() > SHOWN {
        text += &format!("\n  and {} more", conflicts.len() - SHOWN);
    }
    text
}

impl Error {
    pub(crate) fn damaged(path: impl Into<PathBuf>, cause: impl ToString) -> Self {
        Self::Damaged { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn write(cause: io::Error) -> Self {
        Self::Write { cause }
    }

    pub(crate) fn is_permission_denied(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::PermissionDenied)
    }
}

/// Names the step and the file in an I/O error. The path is built only on failure.
pub(crate) trait During<T> {
    fn during<P: Into<PathBuf>>(self, action: &'static str, path: impl FnOnce() -> P) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during<P: Into<PathBuf>>(self, action: &'static str, path: impl FnOnce() -> P) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path().into(), cause: cause.into() })
    }
}

/// Turns "not found" into `None`.
pub(crate) fn found<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
