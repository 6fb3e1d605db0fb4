//! Keeps the rest of a repository from looking deleted to a Run that has only some folders of its work tree.
//!
//! The Run gets an index in which every entry outside its roots has git's `skip-worktree` bit, as in a sparse checkout.
//! The bits are taken off again before the index is stored, so no stage and no host ever has them.

use std::{collections::HashSet, io::Write, path::Path};

use super::index::{self, Layout};
use crate::{
    Result,
    contents::{Contents, read_up_to},
    error::During,
    history::Changes,
    node::{Blob, Meta, Node, Stamp},
    path::{Key, RelPath},
    record::Setup,
    tree::{self, Tree},
};

/// The index of a work tree whose top is above the workspace.
pub(crate) struct SparseIndex<'a> {
    key: &'a Key,
    /// The staged folders of the work tree, each with a `/` at its end.
    present: Vec<Vec<u8>>,
}

impl<'a> SparseIndex<'a> {
    /// If that index lies in the root with this number.
    pub(crate) fn in_root(setup: &'a Setup, root: usize) -> Option<Self> {
        let work_tree =
            setup.work_tree.as_ref().filter(|it| it.index.root == root && it.top.as_path() != setup.root(0))?;
        let below = setup.roots.iter().filter_map(|root| RelPath::below(work_tree.top.as_path(), root.path.as_path()));
        Some(Self { key: &work_tree.index, present: below.map(|folder| [folder.bytes(), b"/"].concat()).collect() })
    }

    pub(crate) fn is_at(&self, key: &Key) -> bool {
        self.key == key
    }

    fn is_absent(&self, path: &[u8]) -> bool {
        !self.present.iter().any(|folder| path.starts_with(folder))
    }

    /// Puts the index with the bits into a new layer. It is the one among `changes`, or else the host's, and then
    /// the copy's stamp is returned.
    pub(crate) fn mark(&self, layer: &Path, host: &Path, changes: &Changes) -> Result<Option<Stamp>> {
        let (path, mut layer, mut host) = (&self.key.path, Tree::open(layer)?, Tree::observe(host)?);
        let source = if changes.contains_key(self.key) { &mut layer } else { &mut host };
        let Some(file) = source.open_file(path)? else { return Ok(None) };
        let read = tree::meta(&file).and_then(|meta| Ok((meta, read_up_to(&file, index::LIMIT)?)));
        let (meta, bytes) = read.during("reading", || source.at(path))?;
        let Some(marked) =
            bytes.and_then(|bytes| index::with_skips(&bytes, |path, skips| skips || self.is_absent(path)))
        else {
            return Ok(None);
        };
        let mut folders: Vec<_> = std::iter::successors(path.parent(), RelPath::parent).collect();
        while let Some(folder) = folders.pop() {
            if layer.stat(&folder)?.is_none() {
                let mode = host.stat(&folder)?.map_or(0o755, |meta| meta.mode);
                layer.create(&folder, &Node::Folder { mode })?;
                layer.set_folder_mode(&folder, mode)?;
            }
        }
        if layer.stat(path)?.is_some() {
            layer.remove(path)?;
        }
        // Git holds the index's time against its entries', to tell which of them it must look at again.
        let node = Node::file(Blob::of(&[]), &meta);
        if let (Some(mut file), Node::File { mode, mtime, .. }) = (layer.create(path, &node)?, node) {
            let written = file.write_all(&marked).and_then(|()| tree::finish_file(&file, mode, mtime));
            written.during("writing", || layer.at(path))?;
        }
        Ok(layer.stat(path)?.filter(|_| !changes.contains_key(self.key)).map(|meta| meta.stamp))
    }

    /// Stores the layer's index with only the bits that the host's has. `None` if it is no index.
    pub(crate) fn store(
        &self,
        layer: &mut Tree,
        meta: &Meta,
        host: &mut Tree,
        contents: &mut Contents,
    ) -> Result<Option<Node>> {
        let Some(marked) = layer.read(&self.key.path, index::LIMIT)? else { return Ok(None) };
        let mut skipped = HashSet::new();
        if let Some(original) = host.read(&self.key.path, index::LIMIT)? {
            Layout::of(&original, |entry| skipped.extend(entry.skips_worktree().then(|| entry.path.to_vec())));
        }
        let plain =
            index::with_skips(&marked, |path, skips| skips && (!self.is_absent(path) || skipped.contains(path)));
        plain.map(|plain| Ok(Node::file(contents.put_bytes(&plain)?, meta))).transpose()
    }
}
