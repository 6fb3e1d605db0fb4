//! One Attempt's stage, from its start to its seal.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use async_trait::async_trait;
use pvisor_core::driver::{
    Abilities, Ability, Attribution, Attributions, Backing, BoxError, CheckpointId, Context, StageRequest, StagedRoot,
    Staging,
};

use super::{
    Capture,
    layer::{Layer, Source},
    listing::{self, Scanner},
    overlay, owners,
    reserve::Reserve,
    unchanged::Unchanged,
};
use crate::{
    Backend, Error, Result, clock,
    contents::Contents,
    effects,
    error::During,
    git,
    history::{Changes, Line, Occasion, State},
    node::{Nanos, Node},
    path::{Key, RelPath},
    record::{Choice, Layers, Parent, STAGE, Sealed, Setup, StagedFolder, VERSION},
    tree::{self, Tree},
};

/// What a fork takes over from its parent.
pub(crate) struct Inheritance {
    pub(crate) parent: Parent,
    pub(crate) since: Nanos,
    pub(crate) protected: Vec<Key>,
    pub(crate) state: State,
    pub(crate) stores: Vec<Arc<Contents>>,
}

/// The [`Staging`] of an [`OverlayFs`](crate::OverlayFs).
pub(crate) struct Session {
    inner: Arc<Mutex<Inner>>,
    /// Turns get checkpoints until these have kept so many bytes that later changes replaced.
    turn_bytes: u64,
    superseded_bytes: AtomicU64,
}

struct Inner {
    context: Context,
    capture: Capture,
    required: Option<Backend>,
    /// When this Attempt began, which for a fork is later than its baseline.
    began: Nanos,
    layers: Option<Layers>,
    scanners: Vec<Scanner>,
    reserve: Option<Reserve>,
    checkpoints: u64,
    finished: bool,
}

impl Session {
    pub(crate) fn start(
        context: Context,
        request: &StageRequest,
        required: Option<Backend>,
        turn_bytes: u64,
        inheritance: Option<Inheritance>,
    ) -> Result<Self> {
        let recorder = context.recorder();
        let began = clock::fence(recorder.dir()).during("touching", || recorder.path())?;
        let roots = request
            .roots
            .iter()
            .map(|path| StagedFolder { path: path.as_path().into(), git: git::is_git_folder(path) });
        let locate = |path: &PathBuf| {
            let mut roots = request.roots.iter().enumerate();
            roots.find_map(|(root, folder)| Some(Key::new(root, RelPath::below(folder, path)?)))
        };
        let inherited = inheritance.iter().flat_map(|inheritance| inheritance.protected.iter().cloned());
        let protected: BTreeSet<Key> = request.protected.iter().filter_map(locate).chain(inherited).collect();
        let (work_tree, ignores) = git::surroundings(request);
        let setup = Setup {
            work_tree,
            ignores,
            masks: git::masks::Masks::new(request)?,
            hook_folders: request.hook_folders.iter().map(|folder| folder.as_path().into()).collect(),
            version: VERSION,
            roots: roots.collect(),
            protected: protected.into_iter().collect(),
            since: inheritance.as_ref().map_or(began, |inheritance| inheritance.since),
            parent: inheritance.as_ref().map(|inheritance| inheritance.parent),
        };
        recorder.record(&setup)?;
        let mut capture = Capture::open(recorder.dir(), recorder.path(), setup)?;
        for (root, pinned) in capture.setup.roots.iter().zip(&mut capture.pinned) {
            *pinned = git::pin(root, &request.roots)?;
        }
        if let Some(Inheritance { mut state, stores, .. }) = inheritance {
            // The fork numbers turns of its own.
            state.changes.values_mut().for_each(|staged| staged.turn = None);
            let staged = state.changes.values().filter_map(|staged| staged.node.as_ref());
            for blob in staged.chain(state.bases.values().filter_map(|base| base.node())).filter_map(Node::blob) {
                stores.iter().try_for_each(|store| capture.contents.share(store, blob))?;
            }
            capture.record(Line::new(
                Occasion::Fork,
                &Attribution::default(),
                &State::default(),
                state.bases,
                state.changes,
            ))?;
        }
        let (layers, scanners, reserve) = (None, Vec::new(), Reserve::take(recorder.dir()));
        let inner =
            Inner { context, capture, required, began, layers, scanners, reserve, checkpoints: 0, finished: false };
        Ok(Self { inner: Arc::new(Mutex::new(inner)), turn_bytes, superseded_bytes: AtomicU64::new(0) })
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Inner) -> Result<T> + Send + 'static,
    ) -> Result<T, BoxError> {
        let inner = Arc::clone(&self.inner);
        let done = tokio::task::spawn_blocking(move || {
            let mut inner = inner.lock().unwrap_or_else(PoisonError::into_inner);
            if inner.finished {
                return Err(bundle::Error::Sealed { path: inner.capture.path.clone() }.into());
            }
            work(&mut inner)
        });
        Ok(done.await??)
    }
}

impl Inner {
    fn choose(&self, root: usize, abilities: &Abilities) -> Result<Choice> {
        let reason = match self.required {
            Some(Backend::Copy) => Some("the host asked for a copy".to_owned()),
            _ if !abilities.has(Ability::Overlay) => Some("the executor cannot mount an overlay here".to_owned()),
            Some(Backend::Overlay) => None,
            None => owners::obstacle(self.capture.setup.root(root))?,
        };
        match reason {
            Some(cause) if self.required == Some(Backend::Overlay) => Err(Error::OverlayUnavailable { cause }),
            Some(_) => Ok(Choice { backend: Backend::Copy, reason }),
            None => Ok(Choice { backend: Backend::Overlay, reason }),
        }
    }

    fn layers(&mut self, abilities: Abilities) -> Result<Vec<StagedRoot>> {
        let usable = |choice: &Choice| abilities.has(Ability::Overlay) || choice.backend == Backend::Copy;
        if !self.layers.as_ref().is_some_and(|layers| layers.choices.iter().all(usable)) {
            let roots = 0..self.capture.setup.roots.len();
            let choices = roots.map(|root| self.choose(root, &abilities)).collect::<Result<_>>()?;
            if self.layers.is_some() {
                self.capture.take(Occasion::Switch, &Attributions::default())?;
            }
            self.rebuild(choices, self.capture.state.changes.clone(), None)?;
        }
        let mut staged = Vec::new();
        for (root, layer) in self.capture.layers.iter().enumerate() {
            let path = self.capture.setup.root(root);
            if layer.index.is_some() {
                staged.push(StagedRoot::new(path, Backing::Folder(layer.path.clone())));
                continue;
            }
            // A volatile overlay refuses a scratch folder that has been used.
            let work = overlay::work(&layer.path);
            let cleared = tree::remove_all(&self.capture.dir, work.file_name().unwrap_or_default());
            cleared.and_then(|()| std::fs::create_dir(&work)).during("creating", || &work)?;
            let (lower, upper) = (vec![path.to_owned()], layer.path.clone());
            staged.push(StagedRoot::new(path, Backing::Overlay { lower, upper, work }));
        }
        Ok(staged)
    }

    /// Puts new layers with `changes` in the place of the old ones. After an error the old ones stand.
    fn rebuild(&mut self, choices: Vec<Choice>, changes: Changes, occasion: Option<Occasion>) -> Result<()> {
        let old = self.layers.as_ref().map(|layers| layers.generation);
        let record = Layers { generation: old.map_or(0, |old| old + 1), choices };
        let built = self.build(&record, changes, occasion);
        let keep = if built.is_ok() { Some(record.generation) } else { old };
        if (old.is_some() || built.is_err())
            && let Err(cause) = Capture::remove_layers(&self.capture.dir, keep)
        {
            tracing::warn!(%cause, "unused layers stay until the Attempt ends");
        }
        self.capture.layers = built?;
        self.capture.known.clear();
        self.capture.scans.clear();
        self.layers = Some(record);
        Ok(())
    }

    fn build(&mut self, record: &Layers, changes: Changes, occasion: Option<Occasion>) -> Result<Vec<Layer>> {
        let capture = &mut self.capture;
        let state = State { bases: capture.state.bases.clone(), changes };
        let mut layers = Vec::new();
        for (root, choice) in record.choices.iter().enumerate() {
            let host = capture.setup.root(root);
            if choice.backend == Backend::Overlay && self.layers.is_none() {
                let (listing, file) = (Arc::clone(&capture.listings[root]), listing::file(&capture.path, root));
                self.scanners.push(Scanner::start(host.to_owned(), self.began, listing, file)?);
            }
            let source = Source { root, host, state: &state, contents: &capture.contents };
            let layer = Layer::build(&capture.path, record.generation, choice.backend, &source)?;
            for index in git::sparse::SparseIndex::in_root(&capture.setup, root) {
                capture.lent_indexes.extend(index.mark(&layer.path, host, &state.changes)?);
            }
            capture.setup.masks.place(root, &layer.path, host, &state)?;
            layers.push(layer);
        }
        if let Some(occasion) = occasion {
            capture.record(Line::new(
                occasion,
                &Attribution::default(),
                &capture.state,
                BTreeMap::new(),
                state.changes,
            ))?;
        }
        self.context.recorder().record(record)?;
        Ok(layers)
    }

    fn checkpoint(&mut self, attributions: &Attributions) -> Result<CheckpointId> {
        self.capture.take(Occasion::Checkpoint(self.checkpoints + 1), attributions)?;
        self.checkpoints += 1;
        Ok(CheckpointId::new(self.checkpoints))
    }

    fn rewind(&mut self, id: CheckpointId) -> Result<()> {
        let changes = self.capture.log.changes_at(id)?;
        let choices = self.layers.as_ref().ok_or(Error::NoCheckpoint { id })?.choices.clone();
        self.rebuild(choices, changes, Some(Occasion::Rewind(id.number())))
    }

    fn staged_bytes(&self) -> Result<u64> {
        let mut bytes = 0u64;
        for (root, layer) in self.capture.layers.iter().enumerate() {
            let touched = layer.touched(
                &mut Tree::open(&layer.path)?,
                &mut Tree::observe(self.capture.setup.root(root))?,
                &Unchanged::default(),
            )?;
            let files = touched.values().flatten().filter(|meta| !meta.is_folder());
            bytes = files.fold(bytes, |bytes, meta| bytes.saturating_add(meta.stamp.size));
        }
        Ok(bytes)
    }

    fn finish(&mut self, attributions: &Attributions) -> Result<()> {
        self.scanners.clear();
        self.reserve = None;
        self.capture.take(Occasion::End, attributions)?;
        self.finished = true;
        self.capture.pinned.clear();
        let (capture, recorder) = (&self.capture, self.context.recorder());
        for attachment in capture.attachments()? {
            recorder.record(&attachment)?;
        }
        for effect in effects::staged(&capture.setup, &capture.state, &capture.contents)? {
            // Each Effect has its own tool call, whoever is acting now.
            self.context.report(effect, &Default::default())?;
        }
        recorder.record(&Sealed {})?;
        if capture.log.is_empty() {
            tree::remove_all(recorder.dir(), STAGE)
        } else {
            Capture::remove_layers(&capture.dir, None)
        }
        .during("tidying", || &capture.path)
    }
}

#[async_trait]
impl Staging for Session {
    async fn layers(&self, abilities: Abilities) -> Result<Vec<StagedRoot>, BoxError> {
        self.with(move |inner| inner.layers(abilities)).await
    }

    async fn checkpoint(&self, tool_call_id: Option<&str>) -> Result<CheckpointId, BoxError> {
        self.checkpoint_with(Attributions::of_call(tool_call_id)).await
    }

    async fn checkpoint_with(&self, attributions: Attributions) -> Result<CheckpointId, BoxError> {
        let taken = self.with(move |inner| Ok((inner.checkpoint(&attributions)?, inner.capture.superseded_bytes)));
        let (id, bytes) = taken.await?;
        if self.superseded_bytes.swap(bytes, Ordering::Relaxed) < self.turn_bytes && self.turn_bytes <= bytes {
            tracing::warn!(bytes, "turns get no more checkpoints, since these keep too much that was replaced");
        }
        Ok(id)
    }

    fn checkpoints_turns(&self) -> bool {
        self.superseded_bytes.load(Ordering::Relaxed) < self.turn_bytes
    }

    async fn rewind(&self, checkpoint: CheckpointId) -> Result<(), BoxError> {
        self.with(move |inner| inner.rewind(checkpoint)).await
    }

    async fn staged_bytes(&self) -> Result<u64, BoxError> {
        self.with(|inner| inner.staged_bytes()).await
    }

    async fn finish(&self, tool_call_id: Option<&str>) -> Result<(), BoxError> {
        self.finish_with(Attributions::of_call(tool_call_id)).await
    }

    async fn finish_with(&self, attributions: Attributions) -> Result<(), BoxError> {
        self.with(move |inner| inner.finish(&attributions)).await
    }
}
