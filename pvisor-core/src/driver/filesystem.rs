//! The contract of a driver that stages files.

use std::{ffi::OsStr, fmt, path::PathBuf};

use async_trait::async_trait;
use bundle::AttemptId;
use serde::{Deserialize, Serialize};

use super::{Abilities, Attributions, BoxError, Context};
use crate::view::Mask;

/// Stages folders of the host, so that an Attempt's changes to them wait for review.
///
/// [`conformance::fs_driver`](crate::conformance::fs_driver) checks an implementation. The least that one does is to
/// copy each root into the Bundle's `stage` folder, and to name the copy as a [`Backing::Folder`].
#[async_trait]
pub trait FsDriver: Send + Sync + 'static {
    /// The folders to stage, as the host spelt them, with the workspace first. This changes nothing.
    fn roots(&self) -> Result<Vec<PathBuf>, BoxError>;

    /// The git repository whose work tree has the first of its `roots` as a subfolder, if it can stage the git folder.
    /// It must offer none that tracks a file at or below one of the real paths in `hidden`, which git would show.
    ///
    /// The Run adds that folder to the roots unless it would show too much, as when the work tree is the home. Once it
    /// is among them, commands also see the `.gitignore` and `.gitattributes` files above the workspace.
    fn enclosing_repository(&self, roots: &[PathBuf], hidden: &[PathBuf]) -> Option<EnclosingRepository> {
        let _ = (roots, hidden);
        None
    }

    /// Looks through the real `roots` for repositories, and for files that git ignores and whose name `is_wanted`.
    ///
    /// A driver that answers must show the [masked](StageRequest::masked) files as it is asked to. With any other,
    /// no ignored file is hidden.
    fn survey(&self, roots: &[PathBuf], global_ignores: &[u8], is_wanted: &dyn Fn(&OsStr) -> bool) -> Option<Survey> {
        let _ = (roots, global_ignores, is_wanted);
        None
    }

    /// Those of the real `paths` at or below which a git folder in the `roots` has a file, each with that git folder.
    fn in_git_history(&self, roots: &[PathBuf], paths: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
        let _ = (roots, paths);
        Vec::new()
    }

    /// Those of the real `files` whose present contents a git folder in the `roots` has, each with that git folder.
    /// The contents of a tracked file do not count.
    fn contents_in_git(&self, roots: &[PathBuf], files: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
        let _ = (roots, files);
        Vec::new()
    }

    /// Those of these real `files` that git tracks. Commands see the agents' tracked instruction files above the workspace.
    fn tracked(&self, files: &[PathBuf]) -> Vec<PathBuf> {
        let _ = files;
        Vec::new()
    }

    /// The Attempt whose staged changes it starts from, if any.
    ///
    /// Those changes were made under that Attempt's policy and governor. So admission refuses a Run that neither
    /// descends from that very Attempt nor retries it.
    fn parent(&self) -> Option<AttemptId> {
        None
    }

    /// Sets up the stage of one Attempt, in the folder `stage` of its Bundle.
    async fn prepare(&self, context: Context, request: StageRequest) -> Result<Box<dyn Staging>, BoxError>;
}

/// A git repository of whose work tree a workspace is only a part. Its paths are absolute and have no links in them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EnclosingRepository {
    /// The top of the work tree.
    pub work_tree: PathBuf,
    /// The folder with its objects and refs.
    pub git_folder: PathBuf,
}

impl EnclosingRepository {
    /// The repository with these folders.
    pub fn new(work_tree: impl Into<PathBuf>, git_folder: impl Into<PathBuf>) -> Self {
        Self { work_tree: work_tree.into(), git_folder: git_folder.into() }
    }
}

/// What [`FsDriver::survey`] found, as absolute paths.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The wanted files that git ignores and does not track.
    pub ignored: Vec<PathBuf>,
    /// The `.git` folders.
    pub git_folders: Vec<PathBuf>,
    /// Roots that are no repository, and too large to look through for one.
    pub skipped: Vec<PathBuf>,
}

/// What a Run asks its [`FsDriver`] to stage.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StageRequest {
    /// The driver's roots in their order, and then any git folder that the Run took on, as absolute paths without
    /// links. Each is a folder, and none holds another or the Bundle.
    pub roots: Vec<PathBuf>,
    /// Absolute paths within the roots that the policy hides or makes read-only. The executor guards
    /// them; a change that gets there all the same, by a rename of a parent, must never be applied. They need not exist.
    pub protected: Vec<PathBuf>,
    /// Files within the roots that the stage shows through a mask, which is no change. If the Attempt changes one, its
    /// secrets are [restored](Mask::restore).
    pub masked: Vec<(PathBuf, Mask)>,
    /// Paths within the roots that are hidden or masked. Git must not take them for changed, or try to add them.
    pub concealed: Vec<PathBuf>,
    /// The contents of the user's global ignore file, which git obeys in the workspace.
    pub global_ignores: Vec<u8>,
    /// Each `core.hooksPath` in the user's own git settings. A relative one starts at the top of a work tree.
    pub hook_folders: Vec<PathBuf>,
}

impl StageRequest {
    /// A request with nothing protected.
    pub fn new(roots: Vec<PathBuf>) -> Self {
        Self {
            roots,
            protected: Vec::new(),
            masked: Vec::new(),
            concealed: Vec::new(),
            global_ignores: Vec::new(),
            hook_folders: Vec::new(),
        }
    }
}

/// The stage of one live Attempt.
#[async_trait]
pub trait Staging: Send + Sync {
    /// What to put at each root, in the order of the request.
    ///
    /// It is asked before each start of a boundary, while none is running: at first, again without
    /// [`Ability::Overlay`](super::Ability::Overlay) if the kernel refused the overlay, and after each [`rewind`](Self::rewind).
    async fn layers(&self, abilities: Abilities) -> Result<Vec<StagedRoot>, BoxError>;

    /// Saves the staged state while the boundary runs. What changed since the last checkpoint is the
    /// work of `tool_call_id`, if that is given.
    async fn checkpoint(&self, tool_call_id: Option<&str>) -> Result<CheckpointId, BoxError>;

    /// A [`checkpoint`](Self::checkpoint) with all that is known of the changes' causes. A Run calls this one.
    async fn checkpoint_with(&self, attributions: Attributions) -> Result<CheckpointId, BoxError> {
        self.checkpoint(attributions.default.tool_call_id.as_deref()).await
    }

    /// Whether it wants a checkpoint at every model turn. The default is no, since that needs cheap ones.
    ///
    /// It is asked at the start, and after a yes before each turn.
    fn checkpoints_turns(&self) -> bool {
        false
    }

    /// Goes back to a checkpoint of this Attempt. The boundary has ended, and a new one follows,
    /// also after an error, which must leave the stage as it was.
    async fn rewind(&self, checkpoint: CheckpointId) -> Result<(), BoxError>;

    /// The size of the staged changes. It is polled only if the Run limits it.
    async fn staged_bytes(&self) -> Result<u64, BoxError>;

    /// Records the final changes as Effects and makes them durable, after the boundary has ended.
    /// `tool_call_id` is as for a checkpoint.
    async fn finish(&self, tool_call_id: Option<&str>) -> Result<(), BoxError>;

    /// A [`finish`](Self::finish) with all that is known of the changes' causes. A Run calls this one.
    async fn finish_with(&self, attributions: Attributions) -> Result<(), BoxError> {
        self.finish(attributions.default.tool_call_id.as_deref()).await
    }
}

/// One folder of the host, and what stands in for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagedRoot {
    /// The folder's real path.
    pub path: PathBuf,
    /// What the Attempt sees and changes in its place.
    pub backing: Backing,
}

impl StagedRoot {
    /// Puts `backing` at `path`.
    pub fn new(path: impl Into<PathBuf>, backing: Backing) -> Self {
        Self { path: path.into(), backing }
    }
}

/// The storage behind a staged root. All paths are absolute paths of the host.
///
/// No variant will get a further field, which an executor could overlook: a new need is a new variant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// A kernel overlay, mounted with `userxattr` and `volatile`. The executor makes renaming a
    /// folder of a lower layer work, by first moving its contents into the upper one.
    Overlay {
        /// The read-only layers, topmost first.
        lower: Vec<PathBuf>,
        /// The layer that takes the changes.
        upper: PathBuf,
        /// An empty folder on the filesystem of `upper`.
        work: PathBuf,
    },
    /// A folder that the Attempt changes directly, such as a copy.
    Folder(PathBuf),
}

/// Names a saved state of the stage within its Attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct CheckpointId(u64);

impl CheckpointId {
    /// The checkpoint with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// Its number.
    pub const fn number(self) -> u64 {
        self.0
    }
}

/// The journal's record of the checkpoint that holds the files as they are, until the next such record.
///
/// A checkpoint that is taken while a command or a file tool is active gets none.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AtCheckpoint {
    /// `None` once a command or a file tool has begun.
    pub id: Option<CheckpointId>,
}

impl bundle::Record for AtCheckpoint {
    const KIND: &'static str = "checkpoint";
}

impl fmt::Display for CheckpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
