//! Reaching a path of the workspace from outside the boundary, and holding the policy on the way.
//!
//! The kernel holds commands to the mounts. The host may be root, and is in another mount namespace, so it is not.

use std::{
    ffi::{OsStr, OsString},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, File, Metadata, MetadataExt, OpenOptions};

use super::{FileInfo, FileKind};
use crate::executor::Access;

pub(crate) struct Workspace {
    pub(super) dir: Dir,
    /// The absolute paths by which commands and the host know it.
    names: Vec<PathBuf>,
    /// The paths in it that the policy treats differently, relative to it and in order.
    guards: Vec<(PathBuf, Access)>,
}

/// A name in an open folder.
pub(super) struct Place {
    pub(super) folder: Dir,
    pub(super) name: OsString,
    /// Its path in the workspace, without links.
    real: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
enum Walk {
    /// To the last name, even if that is a link.
    ToName,
    ToTarget,
    CreatingFolders,
}

fn denied(why: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, why)
}

fn outside() -> io::Error {
    denied("it leads out of the workspace")
}

fn describe(name: OsString, found: &Metadata) -> FileInfo {
    let kind = match found.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::Special,
    };
    FileInfo { name, kind, bytes: found.len(), mode: found.mode() & 0o7777 }
}

/// Removes a folder with its contents, or a link. cap-std's own recurses as deep as a command chose to nest.
pub(super) fn remove_tree(folder: &Dir, name: OsString) -> io::Result<()> {
    if folder.symlink_metadata(&name)?.is_symlink() {
        folder.remove_file(name)
    } else {
        remove_folder(folder, &name, 0)
    }
}

fn remove_folder(parent: &Dir, name: &OsStr, depth: usize) -> io::Result<()> {
    const DEEPEST: usize = 128;
    if depth > DEEPEST {
        return Err(io::Error::other(format!("its folders are nested more than {DEEPEST} deep; use `rm -r`")));
    }
    let folder = parent.open_dir_nofollow(name)?;
    // Listed first, so that each level holds only one descriptor.
    let names = folder.entries()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for name in names {
        if folder.symlink_metadata(&name)?.is_dir() {
            remove_folder(&folder, &name, depth + 1)?;
        } else {
            folder.remove_file(name)?;
        }
    }
    parent.remove_dir(name)
}

impl Place {
    fn open(&self, options: &mut OpenOptions) -> io::Result<File> {
        // Opening a FIFO would otherwise wait for a command to open its other end.
        let file = self.folder.open_with(&self.name, options.follow(FollowSymlinks::No).nonblock(true))?;
        match file.metadata()? {
            found if found.is_file() => Ok(file),
            found if found.is_dir() => Err(ErrorKind::IsADirectory.into()),
            _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
        }
    }
}

impl Workspace {
    pub(crate) fn new(dir: Dir, names: Vec<PathBuf>, guards: Vec<(PathBuf, Access)>) -> Self {
        Self { dir, names, guards }
    }

    fn access(&self, real: &Path) -> Option<Access> {
        self.guards.iter().rev().find(|(guarded, _)| real.starts_with(guarded)).map(|(_, access)| *access)
    }

    fn is_hidden(&self, real: &Path) -> bool {
        self.access(real).is_some_and(Access::hides)
    }

    fn check_writable(&self, real: &Path) -> io::Result<()> {
        if self.access(real).is_some_and(Access::guards) {
            Err(denied("the policy makes it read-only"))
        } else {
            Ok(())
        }
    }

    /// The steps of a path, last first.
    fn steps(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let within = self.names.iter().find_map(|name| path.strip_prefix(name).ok());
        let path = if path.is_absolute() { within.ok_or_else(outside)? } else { path };
        Ok(path.iter().rev().filter(|step| *step != ".").map(OsString::from).collect())
    }

    /// Reads each link itself and opens nothing through one, so that a command cannot swap one in after a check.
    fn walk(&self, path: &Path, how: Walk) -> io::Result<Place> {
        const MOST_LINKS: u32 = 40;
        let (mut pending, mut folders, mut real, mut links) = (self.steps(path)?, Vec::new(), PathBuf::new(), 0);
        while let Some(name) = pending.pop() {
            if name == ".." {
                folders.pop().ok_or_else(outside)?;
                real.pop();
                continue;
            }
            let (here, is_last): (&Dir, _) = (folders.last().unwrap_or(&self.dir), pending.is_empty());
            real.push(&name);
            if self.is_hidden(&real) {
                return Err(denied("the policy hides it"));
            }
            if !(is_last && how == Walk::ToName)
                && let Ok(target) = here.read_link_contents(&name)
            {
                links += 1;
                if links > MOST_LINKS {
                    return Err(rustix::io::Errno::LOOP.into());
                }
                real.pop();
                if target.is_absolute() {
                    (folders, real) = Default::default();
                }
                pending.extend(self.steps(&target)?);
                continue;
            }
            if how == Walk::CreatingFolders && !here.exists(&name) {
                self.check_writable(&real)?;
                here.create_dir(&name).or_else(|cause| if here.exists(&name) { Ok(()) } else { Err(cause) })?;
            }
            if is_last && how != Walk::CreatingFolders {
                return Ok(Place { folder: here.try_clone()?, name, real });
            }
            folders.push(here.open_dir_nofollow(&name)?);
        }
        Ok(Place { folder: folders.last().unwrap_or(&self.dir).try_clone()?, name: ".".into(), real })
    }

    pub(super) fn read(&self, path: &Path, offset: u64, bytes: u64) -> io::Result<Vec<u8>> {
        let mut file = self.walk(path, Walk::ToTarget)?.open(OpenOptions::new().read(true))?;
        file.seek(SeekFrom::Start(offset))?;
        let mut contents = Vec::new();
        contents.try_reserve_exact(file.metadata()?.len().saturating_sub(offset).min(bytes) as usize)?;
        file.take(bytes).read_to_end(&mut contents)?;
        Ok(contents)
    }

    pub(super) fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let place = self.walk(path, Walk::ToTarget)?;
        self.check_writable(&place.real)?;
        place.open(OpenOptions::new().write(true).create(true).truncate(true))?.write_all(contents)
    }

    pub(super) fn metadata(&self, path: &Path) -> io::Result<FileInfo> {
        let Place { folder, name, real } = self.walk(path, Walk::ToTarget)?;
        Ok(describe(real.file_name().unwrap_or(&name).to_owned(), &folder.symlink_metadata(&name)?))
    }

    pub(super) fn read_dir(&self, path: &Path) -> io::Result<Vec<FileInfo>> {
        let place = self.walk(path, Walk::ToTarget)?;
        let (folder, mut entries) = (place.folder.open_dir_nofollow(&place.name)?, Vec::new());
        for entry in folder.entries()? {
            let name = entry?.file_name();
            let mut info = match folder.symlink_metadata(&name) {
                // A command has removed it meanwhile.
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                found => describe(name, &found?),
            };
            if self.is_hidden(&place.real.join(&info.name)) {
                (info.bytes, info.mode) = (0, 0);
            }
            entries.push(info);
        }
        entries.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(entries)
    }

    pub(super) fn create_dir_all(&self, path: &Path) -> io::Result<()> {
        self.walk(path, Walk::CreatingFolders).map(drop)
    }

    /// A name that may be removed, renamed or replaced.
    pub(super) fn movable(&self, path: &Path) -> io::Result<Place> {
        let place = self.walk(path, Walk::ToName)?;
        if place.name == "." {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it does not end in a name"));
        }
        self.check_writable(&place.real)?;
        if self.guards.iter().any(|(guarded, _)| guarded.starts_with(&place.real)) {
            return Err(denied("it is or holds a path that the policy guards"));
        }
        Ok(place)
    }
}
