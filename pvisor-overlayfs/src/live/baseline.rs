//! Working out, after the fact, what the host had at a path when the Attempt began.
//!
//! The host's folder is no snapshot, so what is there counts as the base only if it shows no sign of a change.

use std::{collections::HashMap, fs::File};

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
    /// It is git's index or one of its reftables, which are read though they are no text.
    Index,
}

/// One root of the host.
pub(super) struct Baseline<'a> {
    pub(super) host: Tree,
    pub(super) since: Nanos,
    pub(super) witness: &'a dyn Witness,
    /// Files that were opened at the start, and stay readable after the host has replaced them.
    pub(super) pinned: &'a [(RelPath, File)],
    /// For each folder that was looked at, whether it may have come from elsewhere.
    pub(super) moved: HashMap<RelPath, bool>,
}

impl Baseline<'_> {
    /// `staged_mode` is that of the Attempt's folder at `path`, if it has one.
    pub(super) fn base(
        &mut self,
        path: &RelPath,
        staged_mode: Option<u32>,
        keep: Keep,
        contents: &mut Contents,
    ) -> Result<Base> {
        match self.examine(path, staged_mode, keep, contents) {
            Err(cause) if cause.is_permission_denied() => Ok(Base::Lost),
            other => other,
        }
    }

    fn examine(
        &mut self,
        path: &RelPath,
        staged_mode: Option<u32>,
        keep: Keep,
        contents: &mut Contents,
    ) -> Result<Base> {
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
                None => !self.was_never_there(path)?,
            };
            return Ok(if deleted { Base::Lost } else { Base::Absent });
        };
        if meta.is_folder() {
            if staged_mode.is_none() && self.was_moved_here(path)? {
                return Ok(Base::Lost);
            }
            return Ok(self.folder(path, &meta, had, staged_mode));
        }
        if !meta.stamp.predates(self.since)
            || had == Some(false)
            || self.was_moved_here(&path.parent().unwrap_or_default())?
        {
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
        let folder = self.host.deepest_folder(&path.parent().unwrap_or_default())?;
        let next = folder
            .join(path.after(&folder).and_then(|rest| std::path::Path::new(rest).iter().next()).unwrap_or_default());
        if self.witness.had(&next) == Some(false) {
            return Ok(true);
        }
        // Either a file is in the way, or the folder lacks the name.
        let last = if self.host.stat(&next)?.is_some() { &next } else { &folder };
        if self.is_untouched(last)? && !self.was_moved_here(&folder)? {
            return Ok(true);
        }
        Ok(std::iter::successors(Some(folder), RelPath::parent).any(|above| self.witness.had(&above) == Some(false)))
    }

    fn is_untouched(&mut self, path: &RelPath) -> Result<bool> {
        let began = self.witness.began().unwrap_or(self.since);
        Ok(self.host.stat(path)?.is_some_and(|meta| meta.stamp.predates(began)))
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

    /// Whether this folder, or one above it, may have been elsewhere. That leaves the change times of its files alone.
    fn was_moved_here(&mut self, folder: &RelPath) -> Result<bool> {
        let (mut asked, mut is_moved) = (Vec::new(), false);
        for folder in std::iter::successors(Some(folder.clone()), RelPath::parent) {
            let verdict = match (self.moved.get(&folder).copied(), self.witness.folder(&folder), folder.parent()) {
                (Some(known), ..) => Some(known),
                (_, Some(seen), _) => Some(self.host.stat(&folder)?.is_none_or(|now| now.stamp.inode != seen.inode)),
                _ if self.witness.had(&folder) == Some(false) => Some(true),
                // A move touches both the folder and the one that it comes into. Nothing tells that from other changes.
                (.., Some(parent)) => (!self.is_untouched(&folder)? && !self.is_untouched(&parent)?).then_some(true),
                _ => None,
            };
            asked.push(folder);
            if let Some(verdict) = verdict {
                is_moved = verdict;
                break;
            }
        }
        self.moved.extend(asked.into_iter().map(|folder| (folder, is_moved)));
        Ok(is_moved)
    }

    fn save(&self, file: &File, path: &RelPath, keep: Keep, contents: &mut Contents) -> Result<Blob> {
        let limit = if keep == Keep::Index { git::index::LIMIT } else { TEXT_LIMIT };
        match contents::read_up_to(file, limit).during("reading", || self.host.at(path))? {
            // On a full disk the Attempt's work comes first. Without its base a file is still applied, though not merged.
            Some(bytes)
                if (keep == Keep::Index || (keep == Keep::Text && contents::is_text(&bytes)))
                    && contents.has_room(bytes.len() as u64) =>
            {
                contents.put_bytes(&bytes)
            }
            Some(bytes) => Ok(Blob::of(&bytes)),
            None => contents::hash_file(file).during("reading", || self.host.at(path)),
        }
    }
}
