//! Finds the folders of a layer in which nothing has changed since the last checkpoint, with one `stat` for each path.
//! The next checkpoint passes over them, so that a large folder such as `node_modules` is read once.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::{CStr, OsStr},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    rc::Rc,
};

use cap_std::{ambient_authority, fs::Dir};
use rustix::fs::{self, AtFlags, Mode, OFlags};

use crate::{
    node::{Meta, Nanos},
    path::RelPath,
};

/// A layer as a checkpoint found it.
#[derive(Debug)]
pub(super) struct Scan {
    began: Nanos,
    /// Of each folder. Moving a folder does not touch what is in it, so a path alone does not say that it is the same.
    inodes: HashMap<RelPath, u64>,
}

/// Folders with all below them. None holds another.
#[derive(Debug, Default)]
pub(super) struct Unchanged(BTreeSet<RelPath>);

impl Unchanged {
    pub(super) fn holds(&self, path: &RelPath) -> bool {
        self.0.range(..=path).next_back().is_some_and(|folder| path.after(folder).is_some())
    }

    pub(super) fn is_everything(&self) -> bool {
        self.holds(&RelPath::default())
    }
}

struct Folder {
    path: RelPath,
    inode: u64,
    parent: usize,
    has_changed: bool,
    /// A file's other name may be in a folder that is read, and the two must be seen together.
    has_hard_links: bool,
}

impl Scan {
    /// Scans a layer at `began`, and compares it with the `last` scan. What cannot be read counts as changed.
    pub(super) fn take(layer: &Path, began: Nanos, last: Option<&Self>) -> (Self, Unchanged) {
        let mut folders = walk(layer, last.map_or(Nanos::MIN, |last| last.began)).unwrap_or_default();
        for at in (0..folders.len()).rev() {
            let Folder { ref path, inode, parent, has_changed, has_hard_links } = folders[at];
            let has_changed = has_changed || last.and_then(|last| last.inodes.get(path)) != Some(&inode);
            folders[at].has_changed = has_changed;
            folders[parent].has_changed |= has_changed;
            folders[parent].has_hard_links |= has_hard_links;
        }
        let mut unchanged = Unchanged::default();
        for folder in folders.iter().filter(|folder| !folder.has_changed) {
            if (folder.path.is_root() || !folder.has_hard_links) && !unchanged.holds(&folder.path) {
                unchanged.0.insert(folder.path.clone());
            }
        }
        (Self { began, inodes: folders.into_iter().map(|folder| (folder.path, folder.inode)).collect() }, unchanged)
    }
}

fn open(parent: impl AsFd, name: &CStr) -> io::Result<Rc<OwnedFd>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(Rc::new(fs::openat(parent, name, flags, Mode::empty())?))
}

/// The folders, parents first, with what their own entries show. A name that comes or goes moves its folder's change time.
fn walk(layer: &Path, since: Nanos) -> io::Result<Vec<Folder>> {
    let top = open(Dir::open_ambient_dir(layer, ambient_authority())?, c".")?;
    let found = |path, parent, meta: Meta| Folder {
        path,
        inode: meta.stamp.inode,
        parent,
        has_changed: !meta.stamp.predates(since),
        has_hard_links: false,
    };
    let mut folders = vec![found(RelPath::default(), 0, fs::fstat(&top)?.into())];
    let (mut waiting, mut buffer) = (vec![(0, top, c".".to_owned())], [MaybeUninit::uninit(); 16 << 10]);
    while let Some((at, parent, name)) = waiting.pop() {
        let folder = open(&parent, &name)?;
        let mut entries = fs::RawDir::new(&folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let meta = Meta::from(fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?);
            if meta.is_folder() {
                waiting.push((folders.len(), Rc::clone(&folder), name.to_owned()));
                folders.push(found(folders[at].path.join(OsStr::from_bytes(name.to_bytes())), at, meta));
            } else {
                folders[at].has_changed |= !meta.stamp.predates(since);
                folders[at].has_hard_links |= meta.is_file() && meta.links > 1;
            }
        }
    }
    Ok(folders)
}
