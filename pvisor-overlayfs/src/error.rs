//! What can go wrong with a stage.

use std::{io, path::PathBuf};

use crate::{Conflict, printable};

/// The result of an operation on a stage.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a stage failed. No message holds a raw control character.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes its fields")]
pub enum Error {
    #[error("nothing was written, because the workspace has changed:{}", list(.0))]
    Conflicts(Vec<Conflict>),
    #[error("the Run in {} staged no folder", printable::path(path))]
    NoStage { path: PathBuf },
    #[error("the stage in {} was dropped", printable::path(path))]
    Dropped { path: PathBuf },
    #[error("{}", printable::text(&.0.to_string()))]
    Denied(#[from] pvisor_core::governance::Denial),
    #[error("no apply to this workspace is left to undo")]
    NothingToUndo,
    #[error("`{}` matches no change of this Run", printable::text(pattern))]
    NoMatch { pattern: String },
    #[error("`{}` is not a valid glob: {}", printable::text(pattern), printable::text(cause))]
    InvalidGlob { pattern: String, cause: String },
    #[error("{} is protected by the Run's policy, and is never applied", printable::path(path))]
    Protected { path: PathBuf },
    #[error(
        "the workspace {} is gone, or is now reached through a link; name the folder to use",
        printable::path(path)
    )]
    WorkspaceMissing { path: PathBuf },
    #[error("this Bundle was imported; name the checkout that stands for {}", printable::path(path))]
    WorkspaceUnnamed { path: PathBuf },
    #[error("{} cannot be a root of this stage: {cause}", printable::path(path))]
    InvalidRoot { path: PathBuf, cause: &'static str },
    #[error("an apply to this workspace was interrupted; open the stage of {} to recover it", printable::path(bundle))]
    InterruptedApply { bundle: PathBuf },
    #[error("the whole batch took effect, but tidying up did not; opening the stage again finishes it: {cause}")]
    Untidy { cause: Box<Error> },
    #[error("the stage has no checkpoint {number}")]
    NoCheckpoint { number: u64 },
    #[error("the kernel overlay was required, and cannot be used: {cause}")]
    OverlayUnavailable { cause: String },
    #[error("{} does not lead to this worktree's git folder: {cause}", printable::path(path))]
    Worktree { path: PathBuf, cause: &'static str },
    #[error(
        "{} has stage version {found}, and this release reads up to {supported}; upgrade to open it",
        printable::path(path)
    )]
    NewerVersion { path: PathBuf, found: u64, supported: u64 },
    #[error("{} is damaged: {}", printable::path(path), printable::text(cause))]
    Damaged { path: PathBuf, cause: String },
    #[error("{action} {} failed: {cause}", printable::path(path))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}", printable::text(&.0.to_string()))]
    Bundle(#[from] bundle::Error),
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

    pub(crate) fn is_denied(&self) -> bool {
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
