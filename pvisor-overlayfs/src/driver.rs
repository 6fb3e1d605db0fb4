//! The driver that a host hands to a Run.

use std::{ffi::OsStr, path::PathBuf};

use async_trait::async_trait;
use bundle::{AttemptId, Bundle};
use pvisor_core::driver::{
    BoxError, CheckpointId, Context, EnclosingRepository, FsDriver, StageRequest, Staging, Survey,
};

use crate::{
    Backend, Result, Stage,
    git::{exposure, survey, tracked::Tracked, worktree::Checkout},
    live::Session,
};

/// Stages a workspace, so that what an Attempt does to it waits in the Bundle for review.
///
/// It uses the kernel overlay where that works, and else a copy. If the workspace is a linked git worktree, a submodule
/// or a folder within a repository, the git folder is staged with it.
#[derive(Clone, Debug)]
#[must_use]
pub struct OverlayFs {
    origin: Origin,
    further_roots: Vec<PathBuf>,
    backend: Option<Backend>,
    git_folder: bool,
    detached: bool,
    turn_checkpoint_bytes: u64,
}

#[derive(Clone, Debug)]
enum Origin {
    Workspace(PathBuf),
    Fork(Box<Bundle>, Option<CheckpointId>),
}

impl OverlayFs {
    /// Stages this folder, which becomes the directory of the Run's commands.
    pub fn new(workspace: impl Into<PathBuf>) -> Self {
        Self::with_origin(Origin::Workspace(workspace.into()))
    }

    /// Stages the roots of `parent`, starting from the changes that it ended with.
    ///
    /// Give it to a Run that descends from `parent`, such as that of [`Run::fork`](pvisor_core::Run::fork), which
    /// carries the policy and the need for a governor. Any other Run is refused, unless this is
    /// [`detached`](Self::detached).
    ///
    /// The fork keeps the parent's conflict baseline, and has its own copy of the data, so it outlives
    /// the parent. Changes of the parent that have been applied are part of the workspace, not of the fork.
    ///
    /// ```
    /// use pvisor_overlayfs::OverlayFs;
    /// use pvisor_overlayfs::pvisor_core::{Outcome, Run};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), bundle::BoxError> {
    /// # let folder = tempfile::tempdir()?;
    /// # let [workspace, parent_dir, fork_dir] = ["project", "parent", "fork"].map(|name| folder.path().join(name));
    /// # std::fs::create_dir(&workspace)?;
    /// let attempt = Run::builder(parent_dir).filesystem(OverlayFs::new(workspace)).start().await?;
    /// attempt.command("touch").arg("draft").output().await?;
    /// let parent = attempt.finish(Outcome::Succeeded).await?;
    ///
    /// let fork = Run::fork(&parent, fork_dir)?.filesystem(OverlayFs::fork(&parent)).start().await?;
    /// assert_eq!(fork.command("ls").output().await?.stdout, b"draft\n");
    /// # fork.finish(Outcome::Succeeded).await?; Ok(()) }
    /// ```
    pub fn fork(parent: &Bundle) -> Self {
        Self::with_origin(Origin::Fork(Box::new(parent.clone()), None))
    }

    /// Like [`fork`](Self::fork), from the changes that `parent` had at a checkpoint.
    pub fn fork_at(parent: &Bundle, checkpoint: CheckpointId) -> Self {
        Self::with_origin(Origin::Fork(Box::new(parent.clone()), Some(checkpoint)))
    }

    fn with_origin(origin: Origin) -> Self {
        Self {
            origin,
            further_roots: Vec::new(),
            backend: None,
            git_folder: true,
            detached: false,
            turn_checkpoint_bytes: 4 << 30,
        }
    }

    /// Stages a further folder. Its changes are reviewed and applied with the workspace's.
    pub fn root(mut self, folder: impl Into<PathBuf>) -> Self {
        self.further_roots.push(folder.into());
        self
    }

    /// Uses this backend or fails, where the driver would choose.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Whether to stage a git folder that lies outside the workspace, as by default. Without it, git does not work inside the boundary.
    pub fn git_folder(mut self, stage: bool) -> Self {
        self.git_folder = stage;
        self
    }

    /// Whether a [`fork`](Self::fork) may go into a Run that does not descend from its parent.
    ///
    /// Such a Run has neither the parent's policy nor its governor: it can read what the parent could not, and
    /// a plain [`Stage::apply`] writes the parent's changes. Paths that the parent protected are still never applied.
    pub fn detached(mut self, detached: bool) -> Self {
        self.detached = detached;
        self
    }

    /// Bounds what the checkpoints at model turns cost, by which a change names its tool call. Zero takes none.
    ///
    /// They stop once checkpoints keep so many bytes that later changes have replaced, as a build's output is again and
    /// again. The default is 4 GiB.
    pub fn turn_checkpoint_bytes(mut self, bytes: u64) -> Self {
        self.turn_checkpoint_bytes = bytes;
        self
    }

    fn all_roots(&self) -> Result<Vec<PathBuf>> {
        let mut roots = match &self.origin {
            Origin::Workspace(workspace) => vec![workspace.clone()],
            Origin::Fork(parent, _) => Stage::open(parent)?.workspaces()?,
        };
        // A fork's roots were settled before its parent ran. What the parent wrote adds none.
        let settled = if matches!(self.origin, Origin::Fork(..)) { roots.len() } else { 0 };
        roots.extend(self.further_roots.iter().cloned());
        let mut real: Vec<PathBuf> = roots.iter().filter_map(|root| root.canonicalize().ok()).collect();
        for root in real.clone().iter().skip(settled).filter(|_| self.git_folder) {
            let Some(Checkout { common: folder, .. }) = Checkout::at(root)? else { continue };
            if real.iter().any(|root| root.starts_with(&folder) && *root != folder) {
                tracing::warn!(?folder, "a git folder that holds a root cannot be staged too, so git will not work");
            } else if !real.iter().any(|root| folder.starts_with(root)) {
                real.push(folder.clone());
                roots.push(folder);
            }
        }
        Ok(roots)
    }

    fn start(&self, context: Context, request: &StageRequest) -> Result<Session> {
        let inheritance = match &self.origin {
            Origin::Workspace(_) => None,
            Origin::Fork(parent, checkpoint) => Some(Stage::open(parent)?.bequeath(*checkpoint, &request.roots)?),
        };
        Session::start(context, request, self.backend, self.turn_checkpoint_bytes, inheritance)
    }
}

#[async_trait]
impl FsDriver for OverlayFs {
    fn roots(&self) -> Result<Vec<PathBuf>, BoxError> {
        Ok(self.all_roots()?)
    }

    fn enclosing_repository(&self, roots: &[PathBuf], hidden: &[PathBuf]) -> Option<EnclosingRepository> {
        let workspace = roots.first()?.canonicalize().ok()?;
        let checkout = Checkout::around(&workspace).filter(|checkout| checkout.top != workspace)?;
        let real: Vec<PathBuf> = roots.iter().filter_map(|root| root.canonicalize().ok()).collect();
        let can_be_added = || {
            let is_apart = |root: &PathBuf| !root.starts_with(&checkout.common) && !checkout.common.starts_with(root);
            let is_new = matches!(self.origin, Origin::Workspace(_));
            self.git_folder && is_new && real.iter().all(is_apart) && checkout.can_stage_part(&workspace, hidden)
        };
        (real.contains(&checkout.common) || can_be_added())
            .then(|| EnclosingRepository::new(checkout.top, checkout.common))
    }

    fn survey(&self, roots: &[PathBuf], global_ignores: &[u8], is_wanted: &dyn Fn(&OsStr) -> bool) -> Option<Survey> {
        Some(survey::survey(roots, global_ignores, is_wanted))
    }

    fn tracked(&self, files: &[PathBuf]) -> Vec<PathBuf> {
        let mut tracked = Tracked::default();
        files.iter().filter(|file| tracked.may_hold(file)).cloned().collect()
    }

    fn in_git_history(&self, roots: &[PathBuf], paths: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
        exposure::shown(roots, paths)
    }

    fn contents_in_git(&self, roots: &[PathBuf], files: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
        exposure::stored(roots, files)
    }

    fn parent(&self) -> Option<AttemptId> {
        match &self.origin {
            Origin::Fork(parent, _) if !self.detached => Some(parent.manifest().attempt_id),
            _ => None,
        }
    }

    async fn prepare(&self, context: Context, request: StageRequest) -> Result<Box<dyn Staging>, BoxError> {
        let driver = self.clone();
        Ok(Box::new(tokio::task::spawn_blocking(move || driver.start(context, &request)).await??))
    }
}
