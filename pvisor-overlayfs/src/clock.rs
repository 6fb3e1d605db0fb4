//! The clock that stamps files.

use std::{io, time::Duration};

use cap_std::fs::Dir;
use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_NOW};

use crate::{node::Nanos, tree};

/// A moment after the change time of every earlier change, and not after that of any later one.
///
/// Files are stamped by a coarse clock, so the system's time will not do. `dir` is touched until its
/// time moves on, which is at once from Linux 6.13, and within a tick before that.
pub(crate) fn fence(dir: &Dir) -> io::Result<Nanos> {
    let touch = || {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        rustix::fs::utimensat(dir, ".", &Timestamps { last_access: now, last_modification: now }, AtFlags::empty())?;
        Ok::<_, io::Error>(tree::meta(dir)?.stamp.ctime)
    };
    let first = touch()?;
    for _ in 0..40 {
        let next = touch()?;
        if next > first {
            return Ok(next);
        }
        std::thread::sleep(Duration::from_micros(500));
    }
    // Too early a moment errs towards a conflict.
    Ok(first)
}
