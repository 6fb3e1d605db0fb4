//! How the staged changes stand against the host's folders, now.

use std::collections::{BTreeMap, HashSet};

use crate::{
    ConflictKind, Flag, Result, Stage,
    git::{
        Place,
        upkeep::{self, Verdict},
    },
    history::{Base, State},
    node::{self, Meta, Node},
    path::{Key, RelPath},
    record::Setup,
    tree::Tree,
};

/// The host's folders, by root. One that is not to be had is `None`.
pub(crate) type Hosts = Vec<Option<Tree>>;

pub(crate) type Bases = BTreeMap<Key, Base>;

/// One change that is still to be made.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub(crate) key: Key,
    pub(crate) base: Base,
    pub(crate) after: Option<Node>,
    pub(crate) tool_call_id: Option<String>,
    pub(crate) turn: Option<u64>,
    /// What the host has there, or the base if nobody has looked.
    pub(crate) now: Option<Node>,
    pub(crate) meta: Option<Meta>,
    pub(crate) conflict: Option<ConflictKind>,
    /// The masked files that its conflict is about, if it is about others than its own.
    pub(crate) endangers: Vec<Key>,
    pub(crate) flag: Option<Flag>,
    /// With [`Flag::Moved`], the position of the flagged item on which it waits.
    pub(crate) moved_to: Option<usize>,
    /// The earlier change of which this file is a hard link.
    pub(crate) link_of: Option<RelPath>,
    /// What is written in the place of `after`, to keep the host's lines of a reflog.
    pub(crate) joined: Option<Vec<u8>>,
}

impl Item {
    pub(crate) fn new(key: Key, base: Base, after: Option<Node>) -> Self {
        let now = base.node().cloned();
        Self {
            key,
            base,
            after,
            now,
            tool_call_id: None,
            turn: None,
            meta: None,
            conflict: None,
            endangers: Vec::new(),
            flag: None,
            moved_to: None,
            link_of: None,
            joined: None,
        }
    }

    pub(crate) fn all_of(state: &State) -> impl Iterator<Item = Self> {
        state.changes.iter().map(|(key, staged)| Self {
            tool_call_id: staged.tool_call_id.clone(),
            turn: staged.turn,
            link_of: staged.link_of.clone(),
            ..Self::new(key.clone(), state.base(key).clone(), staged.node.clone())
        })
    }

    /// The old side of its diff: the base, or where that is lost, what the host has.
    pub(crate) fn before(&self) -> Option<&Node> {
        if self.base == Base::Lost { self.now.as_ref() } else { self.base.node() }
    }

    /// Another checkout has the permissions for group and others that its umask gave. They stay,
    /// unless the Attempt changed the mode.
    fn adopt_umask(&mut self) {
        let (Base::Known { node: base, .. }, Some(now)) = (&mut self.base, self.now.as_ref().and_then(Node::mode))
        else {
            return;
        };
        let Some(mode) = base.mode_mut().filter(|mode| (**mode ^ now) & !0o077 == 0) else { return };
        let old = std::mem::replace(mode, now);
        if let Some(after) = self.after.as_mut().and_then(Node::mode_mut).filter(|after| **after == old) {
            *after = now;
        }
    }

    pub(crate) fn creates_folder(&self) -> bool {
        node::is_folder(self.after.as_ref()) && !node::is_folder(self.now.as_ref())
    }

    pub(crate) fn removes_folder(&self) -> bool {
        node::is_folder(self.now.as_ref()) && !node::is_folder(self.after.as_ref())
    }
}

/// Changes in path order.
#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) items: Vec<Item>,
    /// The changes that the host's folders have already, or can do without.
    pub(crate) done: Vec<Key>,
}

impl Survey {
    /// Holds `wanted`, which is in path order, against the hosts. `bases` has that of each `packed-refs`.
    pub(crate) fn take(
        stage: &Stage,
        bases: &Bases,
        wanted: impl Iterator<Item = Item>,
        hosts: &mut Hosts,
    ) -> Result<Self> {
        let (setup, mut survey) = (&stage.setup, Self::default());
        let is_imported = stage.bundle.is_imported();
        for mut item in wanted {
            let pending =
                match hosts[item.key.root].as_mut().map(|host| compare(stage, bases, is_imported, &mut item, host)) {
                    Some(Err(cause)) if cause.is_permission_denied() => {
                        item.conflict = Some(ConflictKind::Unreadable);
                        true
                    }
                    other => other.transpose()?.unwrap_or(true),
                };
            if pending { survey.items.push(item) } else { survey.done.push(item.key) }
        }
        survey.check_parents(setup, hosts)?;
        survey.check_removed_folders(setup, hosts)?;
        Ok(survey)
    }

    pub(crate) fn position(&self, key: &Key) -> Option<usize> {
        self.items.binary_search_by(|item| item.key.cmp(key)).ok()
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Item> {
        self.position(key).map(|at| &self.items[at])
    }

    /// The positions of the items at and below `key`.
    pub(crate) fn within(&self, key: &Key) -> std::ops::Range<usize> {
        let start = self.items.partition_point(|item| item.key < *key);
        start..start + self.items[start..].partition_point(|item| item.key.is_within(key))
    }

    fn check_parents(&mut self, setup: &Setup, hosts: &mut Hosts) -> Result<()> {
        let mut needed = BTreeMap::new();
        for at in 0..self.items.len() {
            let item = &self.items[at];
            let Some(host) = hosts[item.key.root].as_mut().filter(|_| item.after.is_some() && item.conflict.is_none())
            else {
                continue;
            };
            let mut sound = true;
            for parent in item.key.ancestors() {
                if let Some(staged) = self.get(&parent) {
                    sound = node::is_folder(staged.after.as_ref());
                } else if host.folder(&parent.path)?.is_none() {
                    // Git prunes its empty folders, and makes them again as it needs them.
                    sound = Place::of(setup, &parent).is_some_and(|place| !place.names.is_empty())
                        && host.stat(&parent.path)?.is_none();
                    if sound {
                        needed.insert(
                            parent.clone(),
                            Item::new(parent, Base::Absent, Some(Node::Folder { mode: 0o755 })),
                        );
                        continue;
                    }
                }
                break;
            }
            if !sound {
                self.items[at].conflict = Some(ConflictKind::ParentGone);
            }
        }
        if !needed.is_empty() {
            self.items.extend(needed.into_values());
            self.items.sort_by(|one, other| one.key.cmp(&other.key));
        }
        Ok(())
    }

    fn check_removed_folders(&mut self, setup: &Setup, hosts: &mut Hosts) -> Result<()> {
        let mut staying = HashSet::new();
        for at in (0..self.items.len()).rev() {
            let item = &self.items[at];
            let Some(host) = hosts[item.key.root].as_mut().filter(|_| item.removes_folder() && item.conflict.is_none())
            else {
                continue;
            };
            let goes =
                |child: &Key| self.get(child).is_some_and(|child| child.after.is_none()) && !staying.contains(child);
            match host.list(&item.key.path) {
                Ok(names) if names.iter().all(|name| goes(&item.key.join(name))) => {}
                Ok(_) if self.is_spare_git_folder(setup, item) => drop(staying.insert(item.key.clone())),
                Ok(_) => self.items[at].conflict = Some(ConflictKind::AddedBelow),
                Err(cause) if cause.is_permission_denied() => self.items[at].conflict = Some(ConflictKind::Unreadable),
                Err(cause) => return Err(cause),
            }
        }
        self.items.retain(|item| !staying.contains(&item.key));
        self.done.extend(staying);
        Ok(())
    }

    /// Whether git only pruned this folder for being empty, in a repository that stays.
    fn is_spare_git_folder(&self, setup: &Setup, item: &Item) -> bool {
        item.after.is_none()
            && Place::of(setup, &item.key).is_some_and(|place| {
                place.is_object() && self.get(&place.repository).is_none_or(|top| top.after.is_some())
            })
    }
}

/// Fills in what the host has. Returns whether the change is still to be made.
fn compare(stage: &Stage, bases: &Bases, is_imported: bool, item: &mut Item, host: &mut Tree) -> Result<bool> {
    let (setup, contents, path) = (&stage.setup, &stage.contents, &item.key.path);
    item.meta = host.stat(path)?;
    item.now = match (&item.meta, &item.base) {
        (Some(meta), Base::Known { node, stamp: Some(stamp) }) if meta.stamp == *stamp => Some(node.clone()),
        (Some(meta), base) => host.node_like(path, meta, base.node().into_iter().chain(&item.after))?,
        (None, _) => None,
    };
    if is_imported {
        item.adopt_umask();
    }
    if node::same(item.now.as_ref(), item.after.as_ref()) {
        return Ok(false);
    }
    if item.base.is(item.now.as_ref()) {
        if let Some(place) = Place::of(setup, &item.key).filter(|_| item.now.is_none())
            && upkeep::moved_while_packed(&place, bases, host, contents)?
        {
            item.conflict = Some(ConflictKind::Modified);
        }
        return Ok(true);
    }
    if item.base == Base::Absent && node::is_folder(item.now.as_ref()) && node::is_folder(item.after.as_ref()) {
        // Both made the folder, and the host's mode stands.
        return Ok(false);
    }
    match Place::of(setup, &item.key).map(|place| upkeep::judge(&place, item, host, contents)).transpose()? {
        None | Some(Verdict::Conflict) => {}
        Some(Verdict::Write) => return Ok(true),
        Some(Verdict::Leave) => return Ok(false),
        Some(Verdict::Join(text)) => {
            item.joined = Some(text);
            return Ok(true);
        }
    }
    item.conflict = Some(match (&item.base, &item.now) {
        (_, None) => ConflictKind::Deleted,
        (Base::Absent, _) => ConflictKind::Added,
        (Base::Lost, _) => ConflictKind::BaseLost,
        (Base::Known { .. }, _) => ConflictKind::Modified,
    });
    Ok(true)
}
