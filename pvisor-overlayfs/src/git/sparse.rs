//! Keeps hidden files, and the rest of a work tree that a Run has only a part of, from looking changed or deleted.
//!
//! The Run gets an index in which each such entry has git's `skip-worktree` bit, as in a sparse checkout.
//! The bits are taken off again before the index is stored, so no stage and no host ever has them.

use std::{collections::HashSet, path::Path};

use super::{
    exposure::is_within,
    index::{self, Layout},
    masks,
};
use crate::{
    Result,
    contents::{Contents, read_up_to},
    error::During,
    history::Changes,
    node::{Meta, Node, Stamp},
    path::{Key, RelPath},
    record::Setup,
    tree::{self, Tree},
};

/// The index of a work tree whose top is above the workspace, or that tracks a hidden file.
pub(crate) struct SparseIndex<'a> {
    key: &'a Key,
    /// The staged folders of the work tree, each with a `/` at its end unless it is the top.
    present: Vec<Vec<u8>>,
    hidden: &'a [RelPath],
}

impl<'a> SparseIndex<'a> {
    /// Those that lie in the root with this number.
    pub(crate) fn in_root(setup: &'a Setup, root: usize) -> Vec<Self> {
        let whole = setup.masks.skipped.iter().map(|(key, hidden)| Self { key, present: vec![Vec::new()], hidden });
        let mut all: Vec<Self> = whole.collect();
        if let Some(work_tree) = setup.work_tree.as_ref().filter(|it| it.top.as_path() != setup.root(0)) {
            let below =
                setup.roots.iter().filter_map(|root| RelPath::below(work_tree.top.as_path(), root.path.as_path()));
            let present = below.map(|folder| [folder.bytes(), b"/"].concat()).collect();
            match all.iter_mut().find(|index| index.is_at(&work_tree.index)) {
                Some(index) => index.present = present,
                None => all.push(Self { key: &work_tree.index, present, hidden: &[] }),
            }
        }
        all.retain(|index| index.key.root == root);
        all
    }

    pub(crate) fn is_at(&self, key: &Key) -> bool {
        self.key == key
    }

    fn is_absent(&self, path: &[u8]) -> bool {
        !self.present.iter().any(|folder| path.starts_with(folder))
            || self.hidden.iter().any(|hidden| is_within(path, hidden.bytes()))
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
        // Git holds the index's time against its entries', to tell which of them it must look at again.
        masks::put(&mut layer, &mut host, path, &marked, meta.mode, meta.stamp.mtime)?;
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
