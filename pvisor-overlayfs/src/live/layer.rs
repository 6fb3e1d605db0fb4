//! What the two backends have in common.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{copy, overlay, unchanged::Unchanged};
use crate::{
    Backend, Result,
    contents::Contents,
    error::During,
    history::State,
    node::{Meta, Node},
    path::{Key, RelPath},
    tree::{self, Tree},
};

/// The paths of a layer that may differ from the host's, with `None` for a deletion.
pub(super) type Touched = BTreeMap<RelPath, Option<Meta>>;

/// Every folder of a layer has this in front of its name.
pub(super) const PREFIX: &str = "live-";

/// Where one root's changes are made.
#[derive(Debug)]
pub(super) struct Layer {
    /// The upper layer, or the copy.
    pub(super) path: PathBuf,
    /// What was copied, on the copy backend.
    pub(super) index: Option<copy::Index>,
}

impl Layer {
    fn place(stage: &Path, generation: u64, root: usize) -> PathBuf {
        stage.join(format!("{PREFIX}{generation}-{root}"))
    }

    /// Makes a layer that shows the host's folder with the changes of `source`.
    pub(super) fn build(stage: &Path, generation: u64, backend: Backend, source: &Source<'_>) -> Result<Self> {
        let path = Self::place(stage, generation, source.root);
        std::fs::create_dir(&path).during("creating", || &path)?;
        let index = match backend {
            Backend::Overlay => overlay::build(&path, source).map(|()| None)?,
            Backend::Copy => Some(copy::build(&path, source)?),
        };
        Ok(Self { path, index })
    }

    /// Finds a layer that an interrupted Attempt left.
    pub(super) fn reopen(stage: &Path, generation: u64, root: usize, backend: Backend) -> Result<Self> {
        let path = Self::place(stage, generation, root);
        let index = (backend == Backend::Copy).then(|| copy::Index::load(&path)).transpose()?;
        Ok(Self { path, index })
    }

    /// It leaves out what is `unchanged`.
    pub(super) fn touched(&self, layer: &mut Tree, host: &mut Tree, unchanged: &Unchanged) -> Result<Touched> {
        let mut touched = match &self.index {
            Some(index) => index.touched(layer)?,
            None => overlay::touched(layer, host, unchanged)?,
        };
        touched.retain(|path, _| !unchanged.holds(path));
        Ok(touched)
    }
}

/// What a layer is built from.
pub(super) struct Source<'a> {
    pub(super) root: usize,
    pub(super) host: &'a Path,
    pub(super) state: &'a State,
    pub(super) contents: &'a Contents,
}

impl Source<'_> {
    /// This root's changes, parents first.
    pub(super) fn changes(&self) -> impl Iterator<Item = (&RelPath, Option<&Node>)> {
        let ours = self.state.changes.iter().filter(|(key, _)| key.root == self.root);
        ours.map(|(key, staged)| (&key.path, staged.node.as_ref()))
    }

    pub(super) fn create(&self, layer: &mut Tree, path: &RelPath, node: &Node) -> Result<()> {
        let staged = |path: &RelPath| self.state.changes.get(&Key::new(self.root, path.clone()));
        let is_twin =
            |first: &&RelPath| *first < path && staged(first).is_some_and(|first| first.node.as_ref() == Some(node));
        if let Some(first) = staged(path).and_then(|staged| staged.link_of.as_ref()).filter(is_twin) {
            return layer.link(first, path);
        }
        if let (Some(file), Node::File { blob, mode, mtime }) = (layer.create(path, node)?, node) {
            self.contents.fill(*blob, &file, || layer.at(path))?;
            tree::finish_file(&file, *mode, *mtime).during("writing", || layer.at(path))?;
        }
        Ok(())
    }

    /// Makes the folders above `path` that `modes` does not have yet, as the host has them or had them.
    pub(super) fn create_parents(&self, layer: &mut Tree, path: &RelPath, modes: &mut Modes) -> Result<()> {
        let missing = std::iter::successors(path.parent(), RelPath::parent);
        let missing: Vec<_> = missing.take_while(|folder| !modes.0.contains_key(folder)).collect();
        for folder in missing.into_iter().rev() {
            let key = Key::new(self.root, folder);
            let mode = self.state.base(&key).node().filter(|node| node.is_folder()).and_then(Node::mode);
            let mode = match mode {
                Some(mode) => mode,
                None => Tree::open(self.host)?.stat(&key.path)?.filter(Meta::is_folder).map_or(0o755, |meta| meta.mode),
            };
            layer.remove(&key.path)?;
            layer.create(&key.path, &Node::Folder { mode })?;
            modes.0.insert(key.path, mode);
        }
        Ok(())
    }
}

/// The folders of a layer that is being built, with the modes that they get once they are filled.
#[derive(Default)]
pub(super) struct Modes(pub(super) BTreeMap<RelPath, u32>);

impl Modes {
    pub(super) fn set(self, layer: &mut Tree) -> Result<()> {
        self.0.iter().rev().try_for_each(|(path, mode)| layer.set_folder_mode(path, *mode))
    }
}
