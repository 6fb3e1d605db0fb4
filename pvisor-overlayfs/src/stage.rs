//! The stage of a finished Attempt.

use std::{
    fmt,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use bundle::{Attachment, Bundle, Effect, EffectState};
use cap_fs_ext::DirExt;
use pvisor_core::{Run, driver::CheckpointId};

use crate::{
    Backend, Error, Recovery, Result,
    apply::Ledger,
    contents::Contents,
    error::{During, found},
    flags, git,
    history::{Base, LOG, Log, State},
    live::{Capture, Inheritance},
    lock::Lock,
    moves,
    node::{self, Blob},
    path::RelPath,
    record::{Journal, Parent, STAGE, Setup},
    review::Sources,
    survey::{Hosts, Item, Survey},
    tree::{self, Tree},
};

/// The file changes that an Attempt left in its Bundle.
///
/// Every method looks at the Bundle and the workspace afresh, so several processes can have one stage
/// open. The methods block on file I/O. A clone is cheap, so async code can hand one to `spawn_blocking`:
///
/// ```
/// # async fn show(stage: &pvisor_overlayfs::Stage) -> Result<(), pvisor_overlayfs::bundle::BoxError> {
/// let stage = stage.clone();
/// let review = tokio::task::spawn_blocking(move || stage.review()).await??;
/// # Ok(()) }
/// ```
///
/// Besides the errors that it lists, any method can fail with [`Error::Io`], [`Error::Damaged`],
/// [`Error::NewerVersion`] or [`Error::Bundle`].
#[derive(Clone)]
pub struct Stage {
    pub(crate) bundle: Bundle,
    pub(crate) setup: Arc<Setup>,
    pub(crate) roots: Arc<[Root]>,
    pub(crate) connections: Arc<[Effect]>,
    pub(crate) external: Arc<[Effect]>,
    pub(crate) state: Arc<State>,
    pub(crate) contents: Arc<Contents>,
    pub(crate) log: Arc<Log>,
    /// The folders that the caller put in the place of the recorded roots.
    named: Vec<PathBuf>,
    recovery: Option<Recovery>,
}

/// A folder that an Attempt staged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Root {
    /// Where it was while the Attempt ran.
    pub path: PathBuf,
    /// What held its changes, unless the Attempt never started.
    pub backend: Option<Backend>,
    /// Why that was not the overlay.
    pub backend_reason: Option<String>,
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").field("bundle", &self.bundle.path()).field("roots", &self.roots).finish_non_exhaustive()
    }
}

impl Stage {
    /// Opens the stage of a Bundle, against the workspace that its Attempt ran on.
    ///
    /// This is also the recovery. If the host died during the Attempt, what the Attempt had changed is
    /// gathered now. If an apply or an undo was cut short, it is taken back or finished: see
    /// [`recovery`](Self::recovery).
    ///
    /// # Errors
    /// [`Error::NoStage`] if the Run staged nothing.
    pub fn open(bundle: &Bundle) -> Result<Self> {
        Self::open_at(bundle, std::iter::empty::<PathBuf>())
    }

    /// Opens the stage against other folders, one for each root in its order, with the workspace first.
    ///
    /// This is how an imported Bundle is applied, and one whose workspace has moved. A file that does not
    /// have the digest of its base is a conflict. Roots beyond those that are given stay where they were.
    ///
    /// # Errors
    /// [`Error::InvalidRoot`], and those of [`open`](Self::open).
    pub fn open_at(bundle: &Bundle, roots: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let journal = Journal::read(bundle)?;
        let named = check_roots(bundle, &journal.setup, roots)?;
        let _lock = Lock::exclusive(bundle.path())?;
        let dropped = bundle.is_released(STAGE)?;
        if !journal.sealed && !dropped && bundle.late_attachments()?.is_none() {
            Capture::recover(bundle, &journal, &named)?;
        }
        let Journal { mut setup, layers, mut attachments, connections, external, sealed } = journal;
        // Review folds a git folder's files into a line, so a Bundle from elsewhere is not believed on this.
        for (root, folder) in setup.roots.iter_mut().zip(&named) {
            root.git = git::is_git_folder(folder);
        }
        if !sealed {
            attachments.extend(bundle.late_attachments()?.unwrap_or_default());
        }
        let path = bundle.path().join(STAGE);
        let dir = found(bundle.dir().open_dir_nofollow(STAGE)).during("opening", || &path)?;
        if let Some(Err(cause)) = dir.as_ref().map(|dir| Capture::remove_layers(dir, None)) {
            tracing::warn!(%cause, "the layers of a finished Attempt could not be removed");
        }
        // A stage without changes has no folder, and the Bundle's own has none of its files.
        let dir = dir.as_ref().unwrap_or(bundle.dir());
        let log = Log::new(dir, &path, setup.roots.len())?;
        let root = |root: usize| {
            let choice = layers.as_ref().map(|layers| &layers.choices[root]);
            Root {
                path: setup.root(root).to_owned(),
                backend: choice.map(|choice| choice.backend),
                backend_reason: choice.and_then(|choice| choice.reason.clone()),
            }
        };
        let mut stage = Self {
            state: Arc::new(if dropped { State::default() } else { load(&log, &attachments, &path)? }),
            contents: Arc::new(Contents::open(dir, path)?),
            roots: (0..setup.roots.len()).map(root).collect(),
            bundle: bundle.clone(),
            recovery: None,
            setup: Arc::new(setup),
            connections: connections.into(),
            external: external.into(),
            log: Arc::new(log),
            named,
        };
        if !dropped {
            stage.recovery = stage.recover()?;
        } else if let Err(cause) = stage.free() {
            tracing::warn!(%cause, "an interrupted drop could not be finished");
        }
        Ok(stage)
    }

    /// What opening did about an apply or an undo that had been cut short.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.recovery.as_ref()
    }

    /// The folders that the Attempt staged, with the workspace first.
    pub fn roots(&self) -> &[Root] {
        &self.roots
    }

    /// Throws away the changes that are not applied, and frees their space. This is final: nothing can
    /// be applied, undone or forked afterwards. The Bundle's record stays, and still verifies.
    ///
    /// This is not `drop(stage)`, which only closes the stage, and keeps every change.
    pub fn drop(self) -> Result<()> {
        let _lock = Lock::exclusive(self.bundle.path())?;
        if !self.bundle.is_released(STAGE)? {
            self.recover()?;
            release(&self.bundle)?;
        }
        self.free()
    }

    /// As [`drop`](Self::drop), for the Bundle in this folder, whatever state it was left in.
    ///
    /// Where the Attempt never finished its stage, nothing is gathered first, so this works on a disk too full to
    /// [`open`](Self::open) it.
    ///
    /// # Errors
    /// [`Error::NoStage`], or [`Error::Bundle`] if the Attempt is still running.
    pub fn discard(bundle_dir: impl AsRef<Path>) -> Result<()> {
        let path = bundle_dir.as_ref();
        let is_full = |cause: &io::Error| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let bundle = match Bundle::recover(path) {
            Err(bundle::Error::Io { cause, .. }) if is_full(&cause) => {
                Tree::open(path)?.remove(&RelPath::default().join(STAGE))?;
                Bundle::recover(path)?
            }
            other => other?,
        };
        if let Err(cause) = Run::recover(path) {
            tracing::warn!(%cause, "what the boundary left could not be cleared");
        }
        let (sealed, lock) = (Journal::read(&bundle)?.sealed, Lock::exclusive(path)?);
        if !sealed && !bundle.is_released(STAGE)? && bundle.late_attachments()?.is_none() {
            release(&bundle)?;
        }
        drop(lock);
        Self::open(&bundle)?.drop()
    }

    fn free(&self) -> Result<()> {
        tree::remove_all(self.bundle.dir(), STAGE).during("removing", || self.bundle.path().join(STAGE))?;
        Ledger::remove(&self.bundle)?;
        let staged = self.bundle.effects()?.into_iter().filter(|effect| effect.state == EffectState::Staged);
        let targets: Vec<_> = staged.map(|effect| effect.target).collect();
        if !targets.is_empty() {
            self.bundle.settle(EffectState::Dropped, targets)?;
        }
        Ok(())
    }

    pub(crate) fn refuse_if_dropped(&self) -> Result<()> {
        if self.bundle.is_released(STAGE)? {
            Err(Error::Dropped { path: self.bundle.path().to_owned() })
        } else {
            Ok(())
        }
    }

    pub(crate) fn named_root(&self, root: usize) -> Option<&Path> {
        self.named.get(root).map(PathBuf::as_path)
    }

    /// The folder to which a root's changes go. An imported Bundle does not get to say that itself.
    pub(crate) fn workspace(&self, root: usize) -> Result<PathBuf> {
        match self.named_root(root) {
            None if self.bundle.is_imported() => Err(Error::WorkspaceUnnamed { path: self.setup.root(root).into() }),
            named => still_there(named.unwrap_or(self.setup.root(root))),
        }
    }

    pub(crate) fn workspaces(&self) -> Result<Vec<PathBuf>> {
        (0..self.setup.roots.len()).map(|root| self.workspace(root)).collect()
    }

    /// Each root's folder, if it is to be had.
    pub(crate) fn folders(&self) -> Vec<Option<PathBuf>> {
        (0..self.setup.roots.len()).map(|root| self.workspace(root).ok()).collect()
    }

    /// The changes that have not been applied to `folders`, and how they stand there.
    pub(crate) fn survey(&self, ledger: &Ledger, folders: &[Option<PathBuf>]) -> Result<(Survey, Hosts)> {
        let mut hosts = open_hosts(folders)?;
        let applied = ledger.applied(folders);
        let wanted = Item::all_of(&self.state).filter(|item| !applied.contains_key(&item.key));
        let mut survey = Survey::take(self, &self.state.bases, wanted, &mut hosts)?;
        flags::raise(&self.setup, &self.state, &mut hosts, &mut survey.items);
        let mut sources = Sources { stage: self, hosts };
        git::stand_ins::guard(&mut survey, &mut sources)?;
        moves::flag(&self.setup, &mut survey.items, &self.contents)?;
        Ok((survey, sources.hosts))
    }

    /// What a fork with these roots starts from.
    pub(crate) fn bequeath(self, checkpoint: Option<CheckpointId>, roots: &[PathBuf]) -> Result<Inheritance> {
        let _lock = Lock::shared(self.bundle.path())?;
        self.refuse_if_dropped()?;
        if let Some(root) = self.workspaces()?.into_iter().enumerate().find(|(at, root)| roots.get(*at) != Some(root)) {
            return Err(Error::InvalidRoot { path: root.1, cause: "a fork must stage the roots of its parent".into() });
        }
        let mut state = State::clone(&self.state);
        if let Some(checkpoint) = checkpoint {
            state.changes = self.log.changes_at(checkpoint)?;
        }
        let ledger = Ledger::open(&self.bundle)?;
        for (key, written) in ledger.applied(&self.folders()) {
            let [last, forked] =
                [&*self.state, &state].map(|state| state.changes.get(key).map(|staged| staged.node.as_ref()));
            if last.zip(forked).is_some_and(|(last, forked)| node::same(last, forked)) {
                state.changes.remove(key);
                state.bases.insert(key.clone(), Base::of(written.cloned()));
            }
        }
        for blob in state.changes.values().filter_map(|staged| staged.node.as_ref()?.blob()) {
            self.contents.require(blob)?;
        }
        let stores = [self.contents].into_iter().chain(ledger.contents()?.map(Arc::new)).collect();
        let parent = Parent {
            run_id: self.bundle.run_id(),
            attempt_id: self.bundle.manifest().attempt_id,
            checkpoint,
            changes: state.changes.len(),
        };
        Ok(Inheritance { parent, since: self.setup.since, protected: self.setup.protected.clone(), state, stores })
    }
}

/// Notes that the stage is dropped. On a full disk there is no room to note anything, and this is how a user makes room.
fn release(bundle: &Bundle) -> Result<()> {
    let Err(cause) = bundle.release(STAGE) else { return Ok(()) };
    tracing::warn!(%cause, "freeing the stage before noting that it is dropped");
    tree::remove_all(bundle.dir(), STAGE).during("removing", || bundle.path().join(STAGE))?;
    Ledger::remove(bundle)?;
    Ok(bundle.release(STAGE)?)
}

/// A root that is now reached through a link is somewhere else.
pub(crate) fn still_there(root: &Path) -> Result<PathBuf> {
    let real = root.canonicalize().ok().filter(|real| real == root && real.is_dir());
    real.ok_or_else(|| Error::WorkspaceMissing { path: root.to_owned() })
}

pub(crate) fn open_hosts(folders: &[Option<PathBuf>]) -> Result<Hosts> {
    folders.iter().map(|folder| folder.as_deref().map(Tree::open).transpose()).collect()
}

fn check_roots(
    bundle: &Bundle,
    setup: &Setup,
    roots: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<Vec<PathBuf>> {
    let mut named: Vec<PathBuf> = Vec::new();
    for root in roots {
        let path = root.as_ref().canonicalize().during("finding", || root.as_ref())?;
        let overlaps = |other: &Path| other.starts_with(&path) || path.starts_with(other);
        let cause = match () {
            () if !path.is_dir() => "it is not a folder",
            () if named.len() == setup.roots.len() => "the Attempt staged fewer roots",
            () if overlaps(bundle.path()) => "it overlaps the Bundle",
            () if named.iter().any(|other| overlaps(other)) => "it overlaps another root",
            () => {
                named.push(path);
                continue;
            }
        };
        return Err(Error::InvalidRoot { path, cause: cause.into() });
    }
    Ok(named)
}

/// The final state, from a log that is checked against the seal.
fn load(log: &Log, attachments: &[Attachment], stage: &Path) -> Result<State> {
    let mut state = State::default();
    let Some(sealed) = attachments.iter().find(|attachment| attachment.path == format!("{STAGE}/{LOG}")) else {
        return Ok(state);
    };
    let bytes = log.bytes()?;
    if Blob::of(&bytes).digest != sealed.digest {
        return Err(Error::damaged(stage.join(LOG), "it is not the file that was sealed"));
    }
    for line in log.lines(&bytes) {
        line?.advance(&mut state);
    }
    Ok(state)
}
