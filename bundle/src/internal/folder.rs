//! Careful file operations in a Bundle's folder.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    path::Path,
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, OpenOptions};

/// The file with which a driver keeps disk space free while an Attempt runs. Recovery removes it first.
pub const RESERVE: &str = "reserve";

/// Opens a regular file for reading. A link, FIFO or device in a foreign Bundle is an error, not a hang.
pub fn open_regular(dir: &Dir, path: impl AsRef<Path>) -> io::Result<File> {
    let file = dir.open_with(path, OpenOptions::new().read(true).follow(FollowSymlinks::No).nonblock(true))?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "not a regular file"));
    }
    Ok(file.into_std())
}

/// Replaces the file `name` of `dir`, durably. After a crash it has the old contents or the new.
pub fn write_atomically(dir: &Dir, name: &str, contents: &[u8]) -> io::Result<()> {
    let scratch = scratch_name();
    let written = dir.create(&scratch).and_then(|mut file| {
        file.write_all(contents)?;
        file.sync_all()?;
        dir.rename(&scratch, dir, name)
    });
    if written.is_err() {
        let _ = dir.remove_file(&scratch);
    }
    written.and_then(|()| sync(dir))
}

/// Makes a folder's entries durable.
pub fn sync(dir: &Dir) -> io::Result<()> {
    // A `Dir` may be a path-only descriptor, which cannot be synced.
    if cfg!(unix) { dir.open(".")?.sync_all() } else { Ok(()) }
}

/// Removes everything in a folder, however deep it goes and whatever modes an agent gave it. Links are not followed.
pub fn clear(dir: &Dir) -> io::Result<()> {
    while clear_below(dir, dir, 0)? {}
    Ok(())
}

/// Returns whether something too deep to recurse into was moved up to `top`, for another pass.
fn clear_below(top: &Dir, dir: &Dir, depth: usize) -> io::Result<bool> {
    const DEEPEST: usize = 32;
    let entries: Vec<(OsString, bool)> = dir
        .entries()?
        .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?.is_dir()))))
        .collect::<io::Result<_>>()?;
    let mut moved = false;
    for (name, is_dir) in entries {
        if !is_dir {
            dir.remove_file(&name)?;
            continue;
        }
        #[cfg(unix)]
        dir.set_permissions(&name, cap_std::fs::PermissionsExt::from_mode(0o700))?;
        if depth == DEEPEST {
            dir.rename(&name, top, scratch_name())?;
            moved = true;
        } else {
            moved |= clear_below(top, &dir.open_dir_nofollow(&name)?, depth + 1)?;
            dir.remove_dir(&name)?;
        }
    }
    Ok(moved)
}

pub(crate) const SCRATCH_PREFIX: &str = ".scratch-";

pub(crate) fn scratch_name() -> String {
    format!("{SCRATCH_PREFIX}{}", uuid::Uuid::now_v7().simple())
}
