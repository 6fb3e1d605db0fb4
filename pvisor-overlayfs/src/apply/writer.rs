//! The writes of a batch.
//!
//! New files are made under scratch names beside their places, and then swapped in. What they displace
//! keeps a scratch name until the batch is committed, so taking a batch back is renaming. No folder of
//! the host's is ever renamed, because inside a container that fails.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Gid, RenameFlags, Uid},
    io::Errno,
};

use super::{
    Ledger,
    batch::{Batch, Move},
    group::Group,
    plan::host,
    step,
};
use crate::{
    Conflict, ConflictKind, Error, Result,
    contents::Contents,
    error::During,
    node::{self, Node},
    path::{Key, RelPath},
    record::Setup,
    survey::Hosts,
    tree::{self, Tree},
};

/// A link at the top of a root, to the Bundle whose batch is being written there.
const MARKER: &str = ".pvisor-apply";
/// A batch of more moves than this syncs the whole filesystem once, and not each of its files.
const FEW: usize = 24;

/// Refuses a folder in which another Bundle's batch was cut short.
pub(super) fn check_marker(folder: &Path) -> Result<()> {
    match std::fs::read_link(folder.join(MARKER)) {
        Ok(path) if Ledger::is_unfinished(&path) => Err(Error::InterruptedApply { path }),
        _ => Ok(()),
    }
}

pub(super) struct Writer<'a> {
    batch: &'a Batch,
    pub(super) groups: Vec<Group<'a>>,
    pub(super) setup: &'a Setup,
    pub(super) hosts: &'a mut Hosts,
}

impl<'a> Writer<'a> {
    pub(super) fn new(batch: &'a Batch, setup: &'a Setup, hosts: &'a mut Hosts) -> Self {
        Self { batch, groups: Group::all_of(batch), setup, hosts }
    }

    /// Writes all that is new under scratch names, durably.
    pub(super) fn prepare(&mut self, bundle: &Path, stores: [&Contents; 2]) -> Result<()> {
        for host in written(self.batch, self.hosts) {
            let top = host.parent(&RelPath::default())?;
            // A root that cannot be written in goes without.
            let _ = remove_marker(host).and_then(|()| fs::symlinkat(bundle, &top, MARKER).during("marking", || bundle));
        }
        for mode in &self.batch.modes {
            if let Some(before) = mode.before {
                set_mode(host(self.hosts, self.setup, &mode.key)?, &mode.key, mode.after.unwrap_or(before) | 0o700)?;
            }
        }
        let few = self.batch.moves.len() <= FEW;
        let linked: HashSet<&RelPath> = self.batch.moves.iter().filter_map(|one| one.link_of.as_ref()).collect();
        let mut firsts: HashMap<_, (RelPath, &Node)> = HashMap::new();
        for group in &self.groups {
            let host = host(self.hosts, self.setup, &group.top().key)?;
            for (path, one, node) in group.created(&group.fresh()) {
                let name = one.link_of.as_ref().unwrap_or(&one.key.path);
                let first = firsts.get(&(one.key.root, name)).filter(|(_, first)| node::same(Some(first), Some(node)));
                // Where a link cannot be made, the file is a copy.
                if first.is_none_or(|(first, _)| host.link(first, &path).is_err()) {
                    create(host, &path, one, node, stores, few)?;
                }
                if linked.contains(name) {
                    firsts.entry((one.key.root, name)).or_insert((path, node));
                }
            }
        }
        self.sync(true)
    }

    /// Puts the new in the place of the old, durably.
    pub(super) fn swap(&mut self) -> Result<()> {
        for group in &self.groups {
            let (top, setup) = (group.top(), self.setup);
            let host = host(self.hosts, setup, &top.key)?;
            let conflict =
                |one: &Move, kind| Err(Error::Conflicts(vec![Conflict { path: setup.shown(&one.key), kind }]));
            if top.displaces() && top.to.is_some() {
                match rename(host, &group.fresh(), &top.key.path, RenameFlags::EXCHANGE)? {
                    Ok(()) if is_unchanged(host, &group.fresh(), top)? => continue,
                    Ok(()) => return conflict(top, ConflictKind::Modified),
                    Err(Errno::NOENT) => return conflict(top, ConflictKind::Deleted),
                    // The filesystem cannot exchange, so it takes two steps.
                    Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
                    Err(cause) => return Err(cause).during("replacing", || host.at(&top.key.path)),
                }
            }
            for (at, one) in group.moves().rev().filter(|(_, one)| one.from.is_some()) {
                let path = &one.key.path;
                let removed = if one.displaces() {
                    rename(host, path, &group.displaced(at), RenameFlags::NOREPLACE)?
                } else {
                    step().during("removing", || host.at(path))?;
                    fs::unlinkat(host.parent(path)?, path.name(), AtFlags::REMOVEDIR)
                };
                match removed {
                    Ok(()) if !one.displaces() || is_unchanged(host, &group.displaced(at), one)? => {}
                    Ok(()) | Err(Errno::NOTDIR) => return conflict(one, ConflictKind::Modified),
                    Err(Errno::NOENT) => return conflict(one, ConflictKind::Deleted),
                    Err(Errno::NOTEMPTY) => return conflict(one, ConflictKind::AddedBelow),
                    Err(cause) => return Err(cause).during("removing", || host.at(path)),
                }
            }
            if top.to.is_some() {
                match rename(host, &group.fresh(), &top.key.path, RenameFlags::NOREPLACE)? {
                    Err(Errno::EXIST) => return conflict(top, ConflictKind::Added),
                    Err(Errno::NOENT) => return conflict(top, ConflictKind::ParentGone),
                    placed => placed.during("creating", || host.at(&top.key.path))?,
                }
            }
        }
        self.sync(false)
    }

    /// Removes what a batch prepared, once none of it is swapped in.
    pub(super) fn abandon(&mut self) -> Result<()> {
        for group in self.groups.iter().filter(|group| group.top().to.is_some()) {
            remove(host(self.hosts, self.setup, &group.top().key)?, &group.fresh())?;
        }
        self.close(|mode| mode.before)
    }

    /// Removes what a committed batch displaced.
    pub(super) fn tidy(&mut self) -> Result<()> {
        for group in &self.groups {
            let host = host(self.hosts, self.setup, &group.top().key)?;
            if group.top().displaces() && group.top().to.is_some() {
                remove(host, &group.fresh())?;
            }
            for (at, _) in group.moves().filter(|(_, one)| one.displaces()) {
                remove(host, &group.displaced(at))?;
            }
        }
        self.close(|mode| mode.after)
    }

    fn close(&mut self, pick: fn(&super::batch::FolderMode) -> Option<u32>) -> Result<()> {
        written(self.batch, self.hosts).try_for_each(remove_marker)?;
        for (key, mode) in self.batch.modes.iter().rev().filter_map(|mode| Some((&mode.key, pick(mode)?))) {
            set_mode(host(self.hosts, self.setup, key)?, key, mode)?;
        }
        Ok(())
    }

    /// Makes the entries of the touched folders durable, and for a large batch the files too.
    pub(super) fn sync(&mut self, with_fresh: bool) -> Result<()> {
        let few = self.batch.moves.len() <= FEW;
        let mut folders: BTreeSet<Key> = self.groups.iter().filter_map(|group| group.top().key.parent()).collect();
        for group in self.groups.iter().filter(|_| few && with_fresh) {
            let fresh = group.fresh();
            let made = group.created(&fresh).filter(|(.., node)| node.is_folder());
            folders.extend(made.map(|(path, one, _)| Key::new(one.key.root, path)));
        }
        let whole = folders.len() > FEW || (with_fresh && !few);
        let mut devices = HashSet::new();
        for key in folders {
            let host = host(self.hosts, self.setup, &key)?;
            let Some(folder) = host.read_folder(&key.path)? else { continue };
            let synced = step().and_then(|()| match whole {
                true if devices.insert(tree::meta(&folder)?.device) => Ok(fs::syncfs(&folder)?),
                true => Ok(()),
                false => folder.sync_all(),
            });
            synced.during("syncing", || host.at(&key.path))?;
        }
        Ok(())
    }
}

fn written<'a>(batch: &'a Batch, hosts: &'a mut Hosts) -> impl Iterator<Item = &'a mut Tree> {
    hosts.iter_mut().zip(&batch.roots).filter_map(|(host, root)| host.as_mut().filter(|_| root.is_some()))
}

fn remove_marker(host: &mut Tree) -> Result<()> {
    let marker = RelPath::default().join(MARKER);
    if host.stat(&marker)?.is_some_and(|meta| meta.kind == fs::FileType::Symlink) {
        host.remove(&marker)
    } else {
        Ok(())
    }
}

fn set_mode(host: &mut Tree, key: &Key, mode: u32) -> Result<()> {
    step().during("setting the mode of", || host.at(&key.path))?;
    host.set_folder_mode(&key.path, mode)
}

pub(super) fn remove(host: &mut Tree, path: &RelPath) -> Result<()> {
    step().during("removing", || host.at(path))?;
    host.remove(path)
}

pub(super) fn create(
    host: &mut Tree,
    path: &RelPath,
    one: &Move,
    node: &Node,
    stores: [&Contents; 2],
    sync: bool,
) -> Result<()> {
    step().during("creating", || host.at(&one.key.path))?;
    let file = host.create(path, node)?;
    set_owner(host, path, one)?;
    let (Some(file), Node::File { blob, mode, mtime }) = (file, node) else { return Ok(()) };
    step().during("writing", || host.at(&one.key.path))?;
    let store = if stores[0].has(*blob) || !stores[1].has(*blob) { stores[0] } else { stores[1] };
    store.fill(*blob, &file, || host.at(&one.key.path))?;
    if let Some(Node::File { .. }) = one.from
        && let Some(old) = host.open_file(&one.key.path)?
    {
        copy_attributes(&old, &file);
    }
    let finished = tree::finish_file(&file, *mode, *mtime).and_then(|()| if sync { file.sync_all() } else { Ok(()) });
    finished.during("writing", || host.at(&one.key.path))
}

/// What replaces a file belongs to the same user and group, as far as this process may arrange that.
pub(super) fn set_owner(host: &mut Tree, path: &RelPath, one: &Move) -> Result<()> {
    if let Some((user, group)) = one.owner {
        let (dir, group) = (host.parent(path)?, Some(Gid::from_raw_unchecked(group)));
        let chown = |user| fs::chownat(&dir, path.name(), user, group, AtFlags::SYMLINK_NOFOLLOW);
        if let Err(cause) = chown(Some(Uid::from_raw_unchecked(user))).or_else(|_| chown(None)) {
            tracing::warn!(path = ?host.at(&one.key.path), %cause, "a replaced file does not keep its owner");
        }
    }
    Ok(())
}

/// Carries ACLs, labels and user attributes over, as writing in place would. That drops capabilities.
fn copy_attributes(old: &File, new: &File) {
    let Some(size) = fs::flistxattr(old, &mut [0u8; 0]).ok().filter(|&size| size > 0) else { return };
    let (mut names, mut value) = (vec![0; size], vec![0; 64 << 10]);
    let size = fs::flistxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..size].split(|&byte| byte == 0).filter(|name| !matches!(*name, b"" | b"security.capability")) {
        let read = fs::fgetxattr(old, name, &mut value[..]);
        if let Err(cause) = read.and_then(|size| fs::fsetxattr(new, name, &value[..size], fs::XattrFlags::empty())) {
            tracing::warn!(name = %name.escape_ascii(), %cause, "a replaced file does not keep an attribute");
        }
    }
}

/// The inner result is the kernel's answer, for the caller to read.
pub(super) fn rename(host: &mut Tree, from: &RelPath, to: &RelPath, flags: RenameFlags) -> Result<Result<(), Errno>> {
    step().during("renaming", || host.at(to))?;
    let [source, target] = [from, to].map(|path| host.folder(&path.parent().unwrap_or_default()));
    let (Some(source), Some(target)) = (source?, target?) else { return Ok(Err(Errno::NOENT)) };
    Ok(match fs::renameat_with(&source, from.name(), &target, to.name(), flags) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) if flags == RenameFlags::NOREPLACE => match host.stat(to)? {
            Some(_) => Err(Errno::EXIST),
            None => fs::renameat(&source, from.name(), &target, to.name()),
        },
        other => other,
    })
}

/// Whether what was taken away is what had been checked. If not, the host wrote in between.
fn is_unchanged(host: &mut Tree, displaced: &RelPath, one: &Move) -> Result<bool> {
    let Some(meta) = host.stat(displaced)? else { return Ok(false) };
    // Renaming has moved the change time.
    let steady = one.stamp.is_some_and(|stamp| node::Stamp { ctime: meta.stamp.ctime, ..stamp } == meta.stamp)
        && one.from.as_ref().and_then(Node::mode).is_none_or(|mode| mode == meta.mode);
    Ok(steady || node::same(host.node_like(displaced, &meta, one.from.as_ref())?.as_ref(), one.from.as_ref()))
}
