//! Making the rename of a folder work on an overlay.
//!
//! An unprivileged overlay answers EXDEV for a folder of its lower layer, which breaks `git mv` and
//! `os.rename`. Seccomp stops each rename until the host has rebuilt such a folder in the upper layer,
//! and then lets the call go on unchanged. Nothing is decided here: the kernel still checks the call,
//! and a command that fools this code only has a folder of its own stage rebuilt.

use std::{
    ffi::{CString, OsStr},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{
        AtFlags, Dir, Mode, OFlags, RenameFlags, ResolveFlags, Timespec, Timestamps, fchmod, fstat, futimens, mkdirat,
        openat, openat2, renameat, renameat_with, unlinkat,
    },
    io::Errno,
};

use super::seccomp::RENAME;

/// One staged overlay.
#[derive(Debug)]
pub(super) struct Overlay {
    pub(super) path: PathBuf,
    pub(super) lower: Vec<PathBuf>,
    /// The paths in it that have a mount on them.
    pub(super) mounts: Vec<PathBuf>,
}

/// The flags that make a listener. From Linux 5.19 on, a rename that is being served can be deaf to signals.
pub(super) fn listener_flags() -> libc::c_ulong {
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: without a filter the call installs nothing. It fails on the flags if it does not know them.
    unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, 0usize) };
    let is_known = io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL);
    if is_known { flags } else { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER }
}

/// Serves a boundary's renames until it has no process left.
pub(super) fn serve(listener: &OwnedFd, root: &OwnedFd, overlays: &[Overlay]) {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: the request takes a number. It only spares a change of processor, so a kernel may refuse it.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    loop {
        let mut polled = [PollFd::new(listener, PollFlags::IN)];
        if let Err(cause) = rustix::io::retry_on_intr(|| poll(&mut polled, None)) {
            return tracing::warn!(%cause, "a boundary's renames are no longer served, and will fail");
        }
        if polled[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: the structure is plain numbers, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request fills in one such structure. It fails if the caller was killed meanwhile.
        if unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } < 0 {
            continue;
        }
        for (from, address) in sources(&call.data) {
            if let Err(cause) = prepare(root, overlays, call.pid, from, address) {
                tracing::trace!(%cause, "a rename goes on unprepared");
            }
        }
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: the request reads one such structure.
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply) };
    }
}

/// What a call moves: a folder's descriptor and the address of a path, or two of them for an exchange.
fn sources(call: &libc::seccomp_data) -> Vec<(i32, u64)> {
    let [first, second, third, fourth, flags, _] = call.args;
    match i64::from(call.nr) {
        number if Some(number) == RENAME => vec![(libc::AT_FDCWD, first)],
        libc::SYS_renameat2 if flags as u32 & libc::RENAME_EXCHANGE != 0 => {
            vec![(first as i32, second), (third as i32, fourth)]
        }
        _ => vec![(first as i32, second)],
    }
}

fn read_path(pid: u32, address: u64) -> io::Result<PathBuf> {
    const PAGE: usize = 4096;
    let mut buffer = [0u8; PAGE];
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: PAGE };
    // In two parts, since the page after the path's first may not be mapped.
    let (address, first) = (address as usize, PAGE - address as usize % PAGE);
    let remote = [(address, first), (address.wrapping_add(first), PAGE - first)]
        .map(|(address, iov_len)| libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len });
    // SAFETY: the call writes at most `PAGE` bytes to the buffer. The other addresses are the command's.
    if unsafe { libc::process_vm_readv(pid.cast_signed(), &local, 1, remote.as_ptr(), 2, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(OsStr::from_bytes(buffer.split(|&byte| byte == 0).next().unwrap_or_default()).into())
}

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

fn prepare(root: &OwnedFd, overlays: &[Overlay], pid: u32, from: i32, address: u64) -> io::Result<()> {
    let mut path = read_path(pid, address)?;
    if path.is_relative() {
        let base = if from == libc::AT_FDCWD { format!("/proc/{pid}/cwd") } else { format!("/proc/{pid}/fd/{from}") };
        path = std::fs::read_link(base)?.join(path);
    }
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let folder = match openat2(root, path.components().as_path(), FOLDER | OFlags::PATH, Mode::empty(), resolve) {
        Err(Errno::NOTDIR | Errno::NOENT) => return Ok(()),
        other => other?,
    };
    let real = std::fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd()))?;
    let Some((overlay, within)) =
        overlays.iter().find_map(|overlay| Some((overlay, real.strip_prefix(&overlay.path).ok()?)))
    else {
        return Ok(());
    };
    let (Some(parent), Some(name)) = (within.parent(), within.file_name()) else { return Ok(()) };
    // The host is in another mount namespace, so the kernel would let it move a hidden file out from under its cover.
    let holds_a_mount = overlay.mounts.iter().any(|mount| mount.starts_with(&real));
    if holds_a_mount || !overlay.lower.iter().any(|layer| layer.join(within).is_dir()) {
        return Ok(());
    }
    // From the overlay's own root and never across a mount, so that nothing but the stage is touched.
    let top = openat2(root, &overlay.path, FOLDER | OFlags::PATH, Mode::empty(), resolve | ResolveFlags::NO_SYMLINKS)?;
    let stay = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let parent = openat2(&top, Path::new(".").join(parent), FOLDER | OFlags::PATH, Mode::empty(), stay)?;
    Ok(lift(parent.as_fd(), &CString::new(name.as_bytes())?, 0)?)
}

/// Rebuilds a folder in the upper layer. If that fails, the folder has all its entries as before.
fn lift(parent: BorrowedFd<'_>, name: &CString, depth: usize) -> rustix::io::Result<()> {
    const DEEPEST: usize = 128;
    let spare = format!(".pvisor-{}", bundle::RunId::generate());
    match renameat_with(parent, name, parent, &spare, RenameFlags::NOREPLACE) {
        Ok(()) => return renameat(parent, &spare, parent, name),
        Err(Errno::XDEV) if depth < DEEPEST => {}
        Err(cause) => return Err(cause),
    }
    let old = openat(parent, name, FOLDER, Mode::empty())?;
    let before = fstat(&old)?;
    let mode = Mode::from_raw_mode(before.st_mode);
    let mut entries = Vec::new();
    for entry in Dir::read_from(&old)? {
        entries
            .extend(Some(entry?.file_name().to_owned()).filter(|name| ![&b"."[..], b".."].contains(&name.as_bytes())));
    }
    fchmod(&old, mode | Mode::RWXU)?;
    let rebuilt = mkdirat(parent, &spare, Mode::RWXU).and_then(|()| {
        let new = openat(parent, &spare, FOLDER, Mode::empty())?;
        let moved = entries.iter().try_for_each(|entry| carry(old.as_fd(), new.as_fd(), entry, depth));
        if let Err(cause) = moved.and_then(|()| renameat(parent, &spare, parent, name)) {
            for entry in &entries {
                let _ = carry(new.as_fd(), old.as_fd(), entry, depth);
            }
            let _ = unlinkat(parent, &spare, AtFlags::REMOVEDIR);
            return Err(cause);
        }
        Ok(new)
    });
    let folder = rebuilt.as_ref().unwrap_or(&old);
    fchmod(folder, mode)?;
    let time = |tv_sec, nanoseconds| Timespec { tv_sec, tv_nsec: nanoseconds as i64 };
    let last_access = time(before.st_atime, before.st_atime_nsec);
    futimens(folder, &Timestamps { last_access, last_modification: time(before.st_mtime, before.st_mtime_nsec) })?;
    rebuilt.map(drop)
}

/// Moves one entry between folders of the overlay.
fn carry(from: BorrowedFd<'_>, to: BorrowedFd<'_>, name: &CString, depth: usize) -> rustix::io::Result<()> {
    let rename = || renameat_with(from, name, to, name, RenameFlags::NOREPLACE);
    match rename() {
        Err(Errno::XDEV | Errno::ACCESS) => lift(from, name, depth + 1)?,
        other => return other,
    }
    // A folder changes its parent only if it is writable itself.
    let folder = openat(from, name, FOLDER, Mode::empty())?;
    let mode = Mode::from_raw_mode(fstat(&folder)?.st_mode);
    fchmod(&folder, mode | Mode::WUSR)?;
    let renamed = rename();
    fchmod(&folder, mode)?;
    renamed
}
