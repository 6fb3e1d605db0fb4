//! Opening pseudo-terminals.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use rustix::{
    fs::{Mode, OFlags, openat},
    pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt},
};

/// Opens a terminal through the multiplexer at `path`, and returns its controlling side and the command's.
pub(super) fn open(root: impl AsFd, path: &str) -> io::Result<(OwnedFd, OwnedFd)> {
    let controller = openat(root, path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    unlockpt(&controller)?;
    let device = ioctl_tiocgptpeer(&controller, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    Ok((controller, device))
}
