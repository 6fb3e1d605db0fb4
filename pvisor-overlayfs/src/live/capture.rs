//! Turning what lies in the layers into lines of the log, and contents.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    path::PathBuf,
    sync::Arc,
};

use bundle::{Attachment, Bundle};
use cap_std::fs::Dir;
use pvisor_core::driver::{Attribution, Attributions};

use super::{
    baseline::{Baseline, Keep},
    layer::{self, Layer},
    listing::{self, Listing, Witness},
    unchanged::{Scan, Unchanged},
};
use crate::{
    Result, clock,
    contents::{self, Contents, PACKED},
    error::During,
    git,
    history::{Base, Changes, LOG, Line, Log, Occasion, Staged, State},
    node::{self, Blob, Meta, Nanos, Node, Stamp},
    path::{Key, RelPath},
    record::{Journal, STAGE, Setup},
    tree::{self, Tree},
};

/// A path of a layer that differs from its base.
struct Difference {
    key: Key,
    node: Option<Node>,
    /// The earlier path of which it is a hard link.
    link_of: Option<RelPath>,
    /// It changed after the checkpoint began, so nobody knows who changed it.
    is_late: bool,
}

/// A stage that is not final yet.
#[derive(Debug)]
pub(crate) struct Capture {
    pub(super) setup: Setup,
    /// Where the first roots are now, if they have moved.
    moved: Vec<PathBuf>,
    pub(super) dir: Dir,
    pub(super) path: PathBuf,
    pub(super) contents: Contents,
    pub(super) log: Log,
    pub(super) state: State,
    pub(super) layers: Vec<Layer>,
    pub(super) listings: Vec<Arc<Listing>>,
    pub(super) pinned: Vec<Vec<(RelPath, File)>>,
    /// Files of the layers that need not be read again while their stamp stands.
    pub(super) known: HashMap<Key, (Stamp, Node)>,
    /// The layers as they were last read into the state, if that went well.
    pub(super) scans: Vec<Scan>,
    /// The size of the contents that only checkpoints hold, since the files have changed again.
    pub(super) superseded_bytes: u64,
    /// The marked copies of the host's indexes that layers began with. One is no change while its stamp stands.
    pub(super) lent_indexes: Vec<Stamp>,
    indexes: git::index::Comparer,
}

impl Capture {
    pub(super) fn open(bundle_dir: &Dir, bundle_path: &std::path::Path, setup: Setup) -> Result<Self> {
        let path = bundle_path.join(STAGE);
        let dir = tree::subfolder(bundle_dir, STAGE).during("creating", || &path)?;
        Ok(Self {
            contents: Contents::open(&dir, path.clone())?,
            log: Log::new(&dir, &path, setup.roots.len())?,
            moved: Vec::new(),
            state: State::default(),
            layers: Vec::new(),
            listings: setup.roots.iter().map(|_| Arc::default()).collect(),
            pinned: setup.roots.iter().map(|_| Vec::new()).collect(),
            known: HashMap::new(),
            scans: Vec::new(),
            superseded_bytes: 0,
            lent_indexes: Vec::new(),
            indexes: git::index::Comparer::default(),
            setup,
            dir,
            path,
        })
    }

    /// Makes final the stage of an Attempt that never finished it. It can be interrupted and run again.
    pub(crate) fn recover(bundle: &Bundle, journal: &Journal, roots: &[PathBuf]) -> Result<()> {
        let mut capture =
            Self { moved: roots.to_vec(), ..Self::open(bundle.dir(), bundle.path(), journal.setup.clone())? };
        let ended;
        (capture.state, ended) = capture.log.resume()?;
        if !ended {
            capture.contents.forget_damaged()?;
            // The layers of a Bundle from elsewhere never came with it.
            if let Some(layers) = journal.layers.as_ref().filter(|_| !bundle.is_imported()) {
                for (root, choice) in layers.choices.iter().enumerate() {
                    capture.layers.push(Layer::reopen(&capture.path, layers.generation, root, choice.backend)?);
                    capture.listings[root] = Arc::new(Listing::load(&capture.path, root));
                }
            }
            capture.take(Occasion::End, &Attributions::default())?;
        }
        bundle.attach(capture.attachments()?)?;
        Self::remove_layers(&capture.dir, None).during("tidying", || &capture.path)
    }

    /// Logs the state of the layers. With [`Occasion::End`] nothing may write to them any more.
    pub(super) fn take(&mut self, occasion: Occasion, attributions: &Attributions) -> Result<()> {
        let is_end = occasion == Occasion::End;
        let began = if is_end { 0 } else { clock::fence(&self.dir).during("touching", || &self.path)? };
        if is_end {
            self.contents.spare_the_disk();
        }
        let last = std::mem::take(&mut self.scans);
        let scan = |(root, layer): (usize, &Layer)| Scan::take(&layer.path, began, last.get(root));
        let (scans, mut unchanged): (Vec<_>, Vec<_>) =
            self.layers.iter().enumerate().filter(|_| !is_end).map(scan).unzip();
        if !unchanged.is_empty() && unchanged.iter().all(Unchanged::is_everything) {
            self.record(Line::unchanged(occasion, &attributions.default))?;
            self.scans = scans;
            return Ok(());
        }
        unchanged.resize_with(self.layers.len(), Unchanged::default);
        let (mut bases, mut changes, unknown) = (BTreeMap::new(), Changes::new(), Attribution::default());
        if self.layers.is_empty() {
            changes = self.state.changes.clone();
        }
        let by_key: HashMap<_, _> =
            attributions.by_path.iter().filter_map(|(path, named)| Some((self.locate(path)?, named))).collect();
        for (root, unchanged) in unchanged.iter().enumerate().filter(|(_, unchanged)| !unchanged.is_everything()) {
            for Difference { key, node, link_of, is_late } in
                self.read_layer(root, unchanged, began, is_end, &mut bases)?
            {
                let earlier = self.state.changes.get(&key).filter(|was| node::same(was.node.as_ref(), node.as_ref()));
                let now = if is_late { &unknown } else { by_key.get(&key).copied().unwrap_or(&attributions.default) };
                let (tool_call_id, turn) =
                    earlier.map_or((&now.tool_call_id, now.turn), |was| (&was.tool_call_id, was.turn));
                changes.insert(key, Staged { node, tool_call_id: tool_call_id.clone(), turn, link_of });
            }
        }
        let mut line = Line::new(occasion, &attributions.default, &self.state, bases, changes);
        line.keep(|key| unchanged.get(key.root).is_some_and(|unchanged| unchanged.holds(&key.path)));
        self.record(line)?;
        self.scans = scans;
        Ok(())
    }

    /// The key of a path as a command would spell it, which may know a root by the path of its copy.
    fn locate(&self, path: &std::path::Path) -> Option<Key> {
        let path = self.setup.root(0).join(path);
        self.layers.iter().enumerate().find_map(|(root, layer)| {
            let inside = RelPath::below(&layer.path, &path).or_else(|| RelPath::below(self.setup.root(root), &path));
            Some(Key::new(root, inside?))
        })
    }

    pub(super) fn record(&mut self, mut line: Line) -> Result<()> {
        line.set_version(|blob| self.contents.is_unpacked(blob));
        if line.occasion == Occasion::End {
            if self.log.is_empty() && line.is_empty() {
                return Ok(());
            }
            self.contents.sync()?;
        }
        self.log.append(&line)?;
        let superseded = line.keys().filter_map(|key| self.state.changes.get(key)?.node.as_ref()?.blob());
        self.superseded_bytes = superseded.fold(self.superseded_bytes, |bytes, blob| bytes.saturating_add(blob.size));
        line.advance(&mut self.state);
        Ok(())
    }

    /// What one layer has that differs from its base. Bases that are new go to `bases`.
    fn read_layer(
        &mut self,
        root: usize,
        unchanged: &Unchanged,
        began: Nanos,
        is_end: bool,
        bases: &mut BTreeMap<Key, Base>,
    ) -> Result<Vec<Difference>> {
        let layer = &self.layers[root];
        let mut tree = Tree::open(&layer.path)?;
        let witness: &dyn Witness = match &layer.index {
            Some(index) => index,
            None => &*self.listings[root],
        };
        // If the host's folder is gone, the Attempt's work is still worth keeping.
        let nowhere = self.path.join(format!("{}nothing", layer::PREFIX));
        let host = Tree::open(self.moved.get(root).map_or(self.setup.root(root), PathBuf::as_path));
        let is_gone = host.is_err();
        let host = host.or_else(|_| {
            std::fs::create_dir_all(&nowhere).during("creating", || &nowhere).and_then(|()| Tree::open(&nowhere))
        })?;
        let mut baseline =
            Baseline { host, since: self.setup.since, witness, pinned: &self.pinned[root], moved: HashMap::new() };
        // The outermost folder above the present path that was gone at the last checkpoint.
        let mut removed: Option<Key> = None;
        let (mut differing, mut linked) = (Vec::new(), HashMap::new());
        let sparse = git::sparse::SparseIndex::in_root(&self.setup, root);
        for (path, meta) in layer.touched(&mut tree, &mut baseline.host, unchanged)? {
            let key = Key::new(root, path);
            let was_removed = removed.as_ref().is_some_and(|folder| key.is_within(folder));
            if !was_removed && self.state.changes.get(&key).is_some_and(|was| !node::is_folder(was.node.as_ref())) {
                removed = Some(key.clone());
            }
            let marked = sparse.iter().find(|index| index.is_at(&key));
            let is_lent = |meta: Meta| marked.is_some() && self.lent_indexes.contains(&meta.stamp);
            if meta.is_some_and(|meta| is_lent(meta) || self.setup.masks.is_untouched(&key, &meta)) {
                continue;
            }
            let place = git::Place::of(&self.setup, &key);
            let is_index = place.as_ref().is_some_and(git::Place::is_index);
            let is_reftable = place.as_ref().is_some_and(git::Place::is_reftable);
            // Where a ref has no file of its own, its base is a line of this one.
            if let Some(packed) = place.and_then(|place| place.packed_refs())
                && !self.state.bases.contains_key(&packed)
                && !bases.contains_key(&packed)
            {
                let base = baseline.base(&packed.path, None, Keep::Text, &mut self.contents)?;
                bases.insert(packed, base);
            }
            let base = match self.state.bases.get(&key).or(bases.get(&key)) {
                Some(base) => base,
                None => {
                    let staged_mode = meta.filter(Meta::is_folder).map(|meta| meta.mode);
                    let keep = match () {
                        () if self.setup.protects(&key) => Keep::Nothing,
                        () if is_index || is_reftable => Keep::Index,
                        () => Keep::Text,
                    };
                    let base = match baseline.base(&key.path, staged_mode, keep, &mut self.contents)? {
                        // A deletion must not pass for no change.
                        Base::Absent if is_gone && meta.is_none() => Base::Lost,
                        // All that the folder held when it was removed has a base by now, so the host added this.
                        Base::Known { .. } if was_removed => Base::Lost,
                        base => base,
                    };
                    bases.entry(key.clone()).or_insert(base)
                }
            };
            let node = match meta {
                None => None,
                Some(meta) => {
                    // A write through a shared mapping need not move the stamp, so the end trusts none.
                    let known = self.known.get(&key).filter(|(stamp, _)| *stamp == meta.stamp && !is_end);
                    let node = match (known, marked) {
                        (Some((_, node)), _) => Some(node.clone()),
                        (None, Some(index))
                            if let Some(node) =
                                index.store(&mut tree, &meta, &mut baseline.host, &mut self.contents)? =>
                        {
                            Some(node)
                        }
                        _ if let Some(node) = self.setup.masks.store(
                            (&key, &meta),
                            [&mut tree, &mut baseline.host],
                            &self.state,
                            &mut self.contents,
                        )? =>
                        {
                            Some(node)
                        }
                        _ => store(&mut tree, &key.path, &meta, base, is_end, &mut self.contents)?,
                    };
                    // It went away while it was being read.
                    let Some(mut node) = node else { continue };
                    // Where commands work in the copy itself, that is the path by which they know the root.
                    if let Node::Link { target } = &mut node
                        && let Ok(inside) = target.as_path().strip_prefix(&layer.path)
                    {
                        *target = self.setup.root(root).join(inside).as_path().into();
                    }
                    if known.is_none() && meta.is_file() && meta.stamp.predates(began) {
                        self.known.insert(key.clone(), (meta.stamp, node.clone()));
                    }
                    Some(node)
                }
            };
            let refreshed = is_index
                && self.indexes.agree([base.node(), node.as_ref()], &self.contents, &mut baseline.host, &key.path)?;
            if !base.is(node.as_ref()) && !refreshed {
                let shared = meta.filter(|meta| meta.is_file() && meta.links > 1);
                let first =
                    shared.map(|meta| linked.entry(meta.stamp.inode).or_insert_with(|| key.path.clone()).clone());
                let link_of = first.filter(|first| *first != key.path);
                let is_late = !is_end && meta.is_some_and(|meta| meta.stamp.ctime > began);
                differing.push(Difference { key, node, link_of, is_late });
            }
        }
        Ok(differing)
    }

    /// The files of the final stage. One that never had a change or a checkpoint has none.
    pub(super) fn attachments(&self) -> Result<Vec<Attachment>> {
        if self.log.is_empty() {
            return Ok(Vec::new());
        }
        let mut attachments = self.contents.attachments(STAGE)?;
        let log = Blob::of(&self.log.bytes()?);
        attachments.push(Attachment::new(format!("{STAGE}/{LOG}"), log.digest, log.size));
        Ok(attachments)
    }

    /// Removes the layers of all generations but `keep`.
    pub(crate) fn remove_layers(dir: &Dir, keep: Option<u64>) -> std::io::Result<()> {
        let kept = keep.map(|generation| format!("{}{generation}-", layer::PREFIX));
        for entry in dir.entries()? {
            let name = entry?.file_name();
            let text = name.to_string_lossy();
            let is_kept = kept.as_ref().is_some_and(|kept| text.starts_with(kept) || text.starts_with(listing::FILE));
            if text.starts_with(layer::PREFIX) && !is_kept {
                tree::remove_all(dir, &name)?;
            }
        }
        Ok(())
    }
}

/// What is at `path` of a layer. A file's contents are stored, unless it is just as its base.
fn store(
    layer: &mut Tree,
    path: &RelPath,
    meta: &Meta,
    base: &Base,
    is_end: bool,
    contents: &mut Contents,
) -> Result<Option<Node>> {
    if !meta.is_file() {
        return layer.node(path, meta);
    }
    let Some(file) = layer.open_file(path)? else { return Ok(None) };
    if meta.stamp.size > PACKED || !contents.has_room(meta.stamp.size) {
        let blob = contents::hash_file(&file).during("reading", || layer.at(path))?;
        let node = Node::file(blob, meta);
        if base.is(Some(&node))
            || contents.has(blob)
            || (is_end && meta.is_linkable() && contents.link(blob, &*layer.parent(path)?, path.name()))
        {
            return Ok(Some(node));
        }
    }
    Ok(Some(Node::file(contents.put_file(&file)?, meta)))
}
