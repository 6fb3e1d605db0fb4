//! What stands in the way of a staged change.

use std::{fmt, path::PathBuf};

use serde::Serialize;

use crate::printable;

/// How a change of the host's stands in the way of a staged one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ConflictKind {
    /// The host has changed the path.
    Modified,
    /// The host has deleted it.
    Deleted,
    /// The host has made something else there.
    Added,
    /// The host changed it during the Attempt, before its base was saved, so it cannot be merged.
    BaseLost,
    /// The folder is to go, and holds something that the host added.
    AddedBelow,
    /// The folder that should hold it is gone, or is now a link or a file.
    ParentGone,
    /// It cannot be read, so nobody can tell.
    Unreadable,
    /// A merge was tried, and both sides changed the same lines.
    Overlapping,
    /// The Attempt moved what it saw of a masked file here, and the real file would stay behind.
    MaskMoved,
    /// The Attempt put a masked file into git's index or a commit, from where git would overwrite the real one.
    MaskInGit,
}

impl fmt::Display for ConflictKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Modified => "changed on the host",
            Self::Deleted => "deleted on the host",
            Self::Added => "also created on the host",
            Self::BaseLost => "changed on the host while the Attempt ran",
            Self::AddedBelow => "the host added files in this folder",
            Self::ParentGone => "its folder on the host is gone, or is no folder any more",
            Self::Unreadable => "cannot be read on the host",
            Self::Overlapping => "both sides changed the same lines",
            Self::MaskMoved => "the Run moved a masked file here without its secrets; move the real one here first",
            Self::MaskInGit => {
                "the Run added a masked file to git, which would overwrite the real one; leave the git folder out"
            }
        })
    }
}

/// A path that kept a batch from being written.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// Relative in the workspace, and absolute in any other root.
    pub path: PathBuf,
    /// What is wrong.
    pub kind: ConflictKind,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", printable::path(&self.path), self.kind)
    }
}
