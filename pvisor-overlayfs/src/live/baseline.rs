//! Working out, after the fact, what the host had at a path when the Attempt began.
//!
//! The host's folder is no snapshot, so what is there counts as the base only if it shows no sign of a change.

use std::{fs::File, io::Seek};

use super::listing::Witness;
use crate::{
    Result,
    contents::{self, Contents, TEXT_LIMIT},
    error::During,
    git,
    history::Base,
    node::{Blob, Meta, Nanos, Node},
    path::RelPath,
    tree::{self, Tree},
};

/// What is done with a base's contents.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keep {
    Nothing,
    Text,
    /// It is git's index, which is compared by its entries.
    Index,
}

/// One root of the host.
pub(super) struct Baseline<'a> {
    pub(super) host: Tree,
    pub(super) since: Nanos,
    pub(super) witness: &'a dyn Witness,
    /// Files that were opened at the start, and stay readable after the host has replaced them.
    pub(super) pinned: &'a [(RelPath, File)],
}

/// What the Attempt has at a path, as far as the base depends on it.
pub(super) struct Hint<'a> {
    pub(super) folder_mode: Option<u32>,
    /// Tells whether the kernel copied it up, from this path or another.
    pub(super) copied_up: &'a mut dyn FnMut() -> Result<bool>,
}

impl Baseline<'_> {
    pub(super) fn base(&mut self, path: &RelPath, hint: Hint<'_>, keep: Keep, contents: &mut Contents) -> Result<Base> {
        match self.examine(path, hint, keep, contents) {
            Err(cause) if cause.is_permission_denied() => Ok(Base::Lost),
            other => other,
        }
    }

    fn examine(&mut self, path: &RelPath, hint: Hint<'_>, keep: Keep, contents: &mut Contents) -> Result<Base> {
        if let Some((_, file)) = self.pinned.iter().find(|(pinned, _)| pinned == path) {
            let meta = tree::meta(file).during("examining", || self.host.at(path))?;
            if meta.stamp.mtime < self.since {
                let blob = self.save(file, path, keep, contents)?;
                return Ok(Base::Known { node: Node::file(blob, &meta), stamp: None });
            }
        }
        let had = self.witness.had(path);
        let Some(meta) = self.host.stat(path)? else {
            let deleted = match had {
                Some(had) => had,
                None => !self.was_never_there(path)? && (hint.copied_up)()?,
            };
            return Ok(if deleted { Base::Lost } else { Base::Absent });
        };
        if meta.is_folder() {
            return Ok(self.folder(path, &meta, had, hint.folder_mode));
        }
        if !meta.stamp.predates(self.since) || had == Some(false) || self.was_moved_here(path)? {
            return Ok(Base::Lost);
        }
        let node = if meta.is_file() {
            let Some(file) = self.host.open_file(path)? else { return Ok(Base::Lost) };
            let blob = self.save(&file, path, keep, contents)?;
            let after = tree::meta(&file).during("examining", || self.host.at(path))?;
            // Opening a file that its mode keeps from its owner moves the change time.
            let steady = after.stamp == meta.stamp || (meta.mode & 0o400 == 0 && after.stamp.mtime == meta.stamp.mtime);
            steady.then(|| Node::file(blob, &meta))
        } else {
            self.host.node(path, &meta)?
        };
        Ok(node.map_or(Base::Lost, |node| Base::Known { node, stamp: Some(meta.stamp) }))
    }

    /// Whether a path that is missing now was surely missing at the start.
    fn was_never_there(&mut self, path: &RelPath) -> Result<bool> {
        for folder in std::iter::successors(path.parent(), RelPath::parent) {
            if self.witness.had(&folder) == Some(false) {
                return Ok(true);
            }
            if let Some(meta) = self.host.stat(&folder)? {
                return Ok(meta.stamp.predates(self.since));
            }
        }
        Ok(false)
    }

    /// A folder's change time also moves with its entries, which are no change to the folder itself.
    fn folder(&self, path: &RelPath, meta: &Meta, had: Option<bool>, staged_mode: Option<u32>) -> Base {
        let known = |mode| Base::of(Some(Node::Folder { mode }));
        match (self.witness.folder(path), staged_mode) {
            (Some(seen), _) => known(seen.mode),
            (None, Some(mode)) if mode == meta.mode || meta.stamp.predates(self.since) => known(meta.mode),
            (None, None) if had != Some(false) => known(meta.mode),
            (None, _) => Base::Lost,
        }
    }

    /// Moving a folder leaves the change times of the files in it alone.
    fn was_moved_here(&mut self, path: &RelPath) -> Result<bool> {
        for folder in std::iter::successors(path.parent(), RelPath::parent) {
            if let Some(seen) = self.witness.folder(&folder) {
                return Ok(self.host.stat(&folder)?.is_none_or(|now| now.stamp.inode != seen.inode));
            }
            if self.witness.had(&folder) == Some(false) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn save(&self, mut file: &File, path: &RelPath, keep: Keep, contents: &mut Contents) -> Result<Blob> {
        let limit = if keep == Keep::Index { git::index::LIMIT } else { TEXT_LIMIT };
        match contents::read_up_to(file, limit).during("reading", || self.host.at(path))? {
            Some(bytes) if keep == Keep::Index || (keep == Keep::Text && contents::is_text(&bytes)) => {
                contents.put_bytes(&bytes)
            }
            Some(bytes) => Ok(Blob::of(&bytes)),
            None => file.rewind().and_then(|()| contents::hash(file)).during("reading", || self.host.at(path)),
        }
    }
}
