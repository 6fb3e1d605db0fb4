//! A copy of a root, for where the overlay cannot work.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::{
    layer::{Modes, Source, Touched},
    listing::{Seen, Witness},
};
use crate::{
    Result, clock, contents,
    error::During,
    node::{Blob, Meta, Nanos, Node},
    path::RelPath,
    record::{self, VERSION},
    tree::{self, Tree},
};

/// What was copied.
#[derive(Debug)]
pub(super) struct Index {
    /// Whatever has an earlier change time is as it was copied.
    copied_at: Nanos,
    entries: BTreeMap<RelPath, Entry>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Entry {
    /// Of the copy.
    inode: u64,
    /// The inode and the mode of the host's folder, if it is one.
    folder: Option<(u64, u32)>,
}

#[derive(Serialize, Deserialize)]
struct Stored<E> {
    version: u64,
    copied_at: Nanos,
    entries: Vec<E>,
}

fn index_file(copy: &Path) -> PathBuf {
    copy.with_extension("index")
}

pub(super) fn build(copy: &Path, source: &Source<'_>) -> Result<Index> {
    let (mut layer, mut modes) = (Tree::open(copy)?, Modes::default());
    let entries = duplicate(&mut Tree::observe(source.host)?, &mut layer, &mut modes)?;
    let top = layer.parent(&RelPath::default())?;
    let index = Index { copied_at: clock::fence(&top).during("touching", || copy)?, entries };
    for (path, node) in source.changes() {
        if let Some(node) = node {
            source.create_parents(&mut layer, path, &mut modes)?;
            if let Node::Folder { mode } = node
                && modes.0.insert(path.clone(), *mode).is_some()
            {
                continue;
            }
        }
        layer.remove(path)?;
        if let Some(node) = node {
            source.create(&mut layer, path, node)?;
        }
    }
    modes.set(&mut layer)?;
    let stored = Stored { version: VERSION, copied_at: index.copied_at, entries: index.entries.iter().collect() };
    let written = serde_json::to_vec(&stored).map_err(io::Error::from);
    written.and_then(|bytes| std::fs::write(index_file(copy), bytes)).during("writing", || index_file(copy))?;
    Ok(index)
}

fn duplicate(host: &mut Tree, layer: &mut Tree, modes: &mut Modes) -> Result<BTreeMap<RelPath, Entry>> {
    let mut entries = BTreeMap::new();
    let mut paths = vec![RelPath::default()];
    while let Some(path) = paths.pop() {
        let copied = host.stat(&path).and_then(|meta| {
            let Some(meta) = meta else { return Ok(()) };
            if !path.is_root() && !duplicate_one(host, layer, &path, &meta)? {
                return Ok(());
            }
            let inode = layer.stat(&path)?.map_or(0, |copy| copy.stamp.inode);
            let folder = meta.is_folder().then_some((meta.stamp.inode, meta.mode));
            entries.insert(path.clone(), Entry { inode, folder });
            if meta.is_folder() {
                modes.0.insert(path.clone(), meta.mode);
                paths.extend(host.list(&path)?.into_iter().map(|name| path.join(name)));
            }
            Ok(())
        });
        match copied {
            // The Attempt could not have read it either. Not being in the index, it never counts as deleted.
            Err(cause) if cause.is_permission_denied() => {
                tracing::warn!(%cause, "an unreadable path is left out of the copy")
            }
            other => other?,
        }
    }
    Ok(entries)
}

/// Returns whether there was something to copy.
fn duplicate_one(host: &mut Tree, layer: &mut Tree, path: &RelPath, meta: &Meta) -> Result<bool> {
    if meta.kind != FileType::RegularFile {
        let node = host.node(path, meta)?.filter(|node| *node != Node::Device);
        return node.map_or(Ok(false), |node| layer.create(path, &node).map(|_| true));
    }
    let Some(original) = host.open_file(path)? else { return Ok(false) };
    if let Some(copy) = layer.create(path, &Node::file(Blob::of(b""), meta))? {
        let copied = clone(&original, &copy, meta).and_then(|()| tree::finish_file(&copy, meta.mode, meta.stamp.mtime));
        copied.during("copying", || host.at(path))?;
    }
    Ok(true)
}

fn clone(mut original: &File, mut copy: &File, meta: &Meta) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(copy, original).is_ok() {
        Ok(())
    } else if meta.allocated < meta.stamp.size {
        contents::copy_sparsely(original, copy)
    } else {
        io::copy(&mut original, &mut copy).map(drop)
    }
}

impl Index {
    pub(super) fn load(copy: &Path) -> Result<Self> {
        let path = index_file(copy);
        let stored: Stored<(RelPath, Entry)> =
            record::parse(&std::fs::read(&path).during("reading", || &path)?, &path)?;
        Ok(Self { copied_at: stored.copied_at, entries: stored.entries.into_iter().collect() })
    }

    pub(super) fn touched(&self, copy: &mut Tree) -> Result<Touched> {
        let top = RelPath::default();
        let mut touched = Touched::from([(top.clone(), copy.stat(&top)?)]);
        let mut unseen: std::collections::HashSet<&RelPath> = self.entries.keys().collect();
        unseen.remove(&top);
        copy.walk(&top, |_, path, meta| {
            unseen.remove(&path);
            let untouched = self.entries.get(&path).is_some_and(|entry| match entry.folder {
                Some((_, mode)) => meta.is_folder() && meta.mode == mode,
                None => entry.inode == meta.stamp.inode && meta.stamp.predates(self.copied_at),
            });
            if !untouched {
                touched.insert(path, Some(meta));
            }
            Ok(())
        })?;
        touched.extend(unseen.into_iter().map(|path| (path.clone(), None)));
        Ok(touched)
    }
}

impl Witness for Index {
    fn had(&self, path: &RelPath) -> Option<bool> {
        Some(self.entries.contains_key(path))
    }

    fn folder(&self, path: &RelPath) -> Option<Seen> {
        self.entries.get(path)?.folder.map(|(inode, mode)| Seen { inode, mode })
    }

    fn began(&self) -> Option<Nanos> {
        None
    }
}
