//! Operations on one open file, or on one name in an open folder.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Timespec, Timestamps},
    io::Errno,
};

use crate::{
    error::found,
    node::{Meta, Nanos, SECOND},
};

pub(crate) fn meta(file: &impl AsFd) -> io::Result<Meta> {
    Ok(fs::fstat(file)?.into())
}

/// Pins whatever has this name, without opening it. A link is refused.
pub(super) fn handle(dir: &Dir, name: &OsStr) -> io::Result<OwnedFd> {
    let handle = fs::openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if meta(&handle)?.kind == FileType::Symlink { Err(Errno::LOOP.into()) } else { Ok(handle) }
}

/// `fchmod` refuses a path-only descriptor, and `fchmodat` follows links.
pub(super) fn chmod(handle: &impl AsFd, mode: u32) -> io::Result<()> {
    Ok(fs::chmod(format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd()), Mode::from_raw_mode(mode))?)
}

/// Gives a new file its mode and its time.
pub(crate) fn finish_file(file: &File, mode: u32, mtime: Nanos) -> io::Result<()> {
    fs::fchmod(file, Mode::from_raw_mode(mode))?;
    let last_modification = Timespec { tv_sec: mtime.div_euclid(SECOND), tv_nsec: mtime.rem_euclid(SECOND) };
    let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    Ok(fs::futimens(file, &Timestamps { last_access, last_modification })?)
}

/// Removes a name and all below it, whatever the modes. A name that is not there is no error.
pub(crate) fn remove_all(dir: &Dir, name: impl AsRef<OsStr>) -> io::Result<()> {
    let name = name.as_ref();
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        other => return found(other).map(drop),
    }
    if fs::unlinkat(dir, name, AtFlags::REMOVEDIR).is_ok() {
        return Ok(());
    }
    let folder = dir.open_dir_nofollow(name)?;
    chmod(&folder, 0o700)?;
    bundle::internal::folder::clear(&folder)?;
    dir.remove_dir(name)
}

/// Opens a subfolder of the Bundle, and makes it first if need be.
pub(crate) fn subfolder(dir: &Dir, name: &str) -> io::Result<Dir> {
    match dir.create_dir(name) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
        _ => dir.open_dir_nofollow(name),
    }
}

/// What an ordinary user may still write on the filesystem of `file`. One that does not say has no limit.
pub(crate) fn free_bytes(file: &impl AsFd) -> u64 {
    let found = fs::fstatvfs(file).ok().filter(|found| found.f_blocks > 0);
    found.map_or(u64::MAX, |found| found.f_bavail.saturating_mul(found.f_frsize))
}
