//! Opening pseudo-terminals.

use std::{io, os::fd::AsFd};

use rustix::{
    fs::{Mode, OFlags, openat},
    pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt},
};

use crate::executor::Terminal;

/// Opens a terminal through the multiplexer at `path`.
pub(super) fn open(root: impl AsFd, path: &str) -> io::Result<Terminal> {
    let controller = openat(root, path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    unlockpt(&controller)?;
    let device = ioctl_tiocgptpeer(&controller, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    Ok(Terminal::new(controller, device))
}
