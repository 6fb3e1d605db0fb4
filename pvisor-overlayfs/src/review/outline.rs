//! Which changes a reader is shown one by one, and where their contents come from.

use std::{
    collections::{BTreeMap, HashSet},
    io::Read,
};

use crate::{
    ChangeKind, ConflictKind, Flag, Result, Stage,
    contents::{self, Contents},
    error::During,
    git::Place,
    history::Base,
    node::{self, Blob, Node},
    path::Key,
    record::Setup,
    renames,
    survey::{Hosts, Item, Survey},
};

/// One change as a reader sees it.
pub(crate) struct Row<'a> {
    pub(crate) item: &'a Item,
    /// The old place of a renamed file.
    pub(crate) from: Option<&'a Item>,
}

impl<'a> Row<'a> {
    /// The item that has the old side.
    pub(crate) fn old(&self) -> &'a Item {
        self.from.unwrap_or(self.item)
    }

    pub(crate) fn kind(&self) -> ChangeKind {
        match (self.from, &self.item.base, &self.item.after) {
            (Some(_), ..) => ChangeKind::Renamed,
            (None, _, None) => ChangeKind::Deleted,
            (None, Base::Absent, _) => ChangeKind::Added,
            (None, ..) => ChangeKind::Modified,
        }
    }

    pub(crate) fn conflict(&self) -> Option<ConflictKind> {
        self.item.conflict.or(self.old().conflict)
    }
}

pub(crate) struct Outline<'a> {
    pub(crate) rows: Vec<Row<'a>>,
    /// The changes to git's own files, by git folder.
    pub(crate) repositories: BTreeMap<Key, Vec<&'a Item>>,
}

impl<'a> Outline<'a> {
    pub(crate) fn of(setup: &Setup, survey: &'a Survey, contents: &Contents) -> Result<Self> {
        let items = &survey.items;
        let renames = renames::find(setup, items, contents)?;
        let left: HashSet<usize> = renames.values().copied().collect();
        let mut outline = Self { rows: Vec::new(), repositories: BTreeMap::new() };
        for (at, item) in items.iter().enumerate().filter(|(at, _)| !left.contains(at)) {
            let mut implied = item.flag.is_none()
                && items.get(at + 1).is_some_and(|next| next.key.is_within(&item.key))
                && match item.before() {
                    None => node::is_folder(item.after.as_ref()),
                    Some(before) => before.is_folder() && item.after.is_none(),
                };
            let flagged = |place: &Place<'_>| {
                item.flag.is_some()
                    || item.after.as_ref().or(item.before()).is_some_and(|node| place.flag(node).is_some())
            };
            if let Some(place) = Place::of(setup, &item.key).filter(|place| !flagged(place)) {
                outline.repositories.entry(place.repository).or_default().push(item);
                implied = true;
            }
            if !implied || item.conflict.is_some() {
                outline.rows.push(Row { item, from: renames.get(&at).map(|&old| &items[old]) });
            }
        }
        Ok(outline)
    }
}

/// Finds contents in the stage, or else on the host.
pub(crate) struct Sources<'a> {
    pub(crate) stage: &'a Stage,
    pub(crate) hosts: Hosts,
}

impl Sources<'_> {
    /// What the host has at `key`, unless the policy hides it or it cannot be read.
    fn on_host(&mut self, key: &Key) -> Result<Option<std::fs::File>> {
        let host = self.hosts[key.root].as_mut().filter(|_| !self.stage.setup.protects(key));
        match host.map(|host| host.open_file(&key.path)) {
            Some(Err(cause)) if cause.is_permission_denied() => Ok(None),
            other => other.unwrap_or(Ok(None)),
        }
    }

    pub(crate) fn read_host(&mut self, key: &Key, limit: u64) -> Result<Option<Vec<u8>>> {
        let read = self.on_host(key)?.map(|file| contents::read_up_to(&file, limit)).transpose();
        Ok(read.during("reading", || self.stage.setup.shown(key))?.flatten())
    }

    /// The checked contents of a file of at most `limit` bytes, or the target of a link.
    pub(crate) fn read(&mut self, key: &Key, node: Option<&Node>, limit: u64) -> Result<Option<Vec<u8>>> {
        match node {
            Some(Node::Link { target }) => Ok(Some(target.0.clone())),
            Some(Node::File { blob, .. }) if blob.size <= limit => match self.stage.contents.read(*blob, limit)? {
                None => Ok(self.read_host(key, limit)?.filter(|bytes| Blob::of(bytes) == *blob)),
                stored => Ok(stored),
            },
            _ => Ok(None),
        }
    }

    /// The unchecked contents of a file of any size.
    pub(crate) fn stream(&mut self, item: &Item, blob: Blob) -> Result<Option<Box<dyn Read>>> {
        if self.stage.contents.has(blob) {
            return self.stage.contents.reader(blob).map(Some);
        }
        if item.now.as_ref().and_then(Node::blob) != Some(blob) || item.flag == Some(Flag::Protected) {
            return Ok(None);
        }
        Ok(self.on_host(&item.key)?.map(|file| Box::new(file) as _))
    }
}
