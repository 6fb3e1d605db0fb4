//! Pipes for moving bytes between sockets without copying them.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, LazyLock, Mutex, Weak},
};

use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::lock;

/// Together these stay well under the 64 MiB of pipes that a user gets by default.
pub(crate) const MOST_PIPES: usize = 16;
pub(super) const PIPE_BYTES: usize = 1 << 20;

/// `splice` has no `MSG_NOSIGNAL`, so it would kill a host that does not ignore SIGPIPE as Rust programs do.
static SIGPIPE_IS_IGNORED: LazyLock<bool> = LazyLock::new(|| {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|signals| signals >> (rustix::process::Signal::PIPE.as_raw() - 1) & 1 == 1)
});

/// A connection borrows a pipe only while bytes are in it, so idle connections cost none.
#[derive(Debug)]
pub(crate) struct Pipes {
    idle: Mutex<Vec<(OwnedFd, OwnedFd)>>,
    room: Semaphore,
}

/// Dropping it closes the pipe, with whatever is left inside.
pub(super) struct Pipe<'a> {
    pub(super) output: OwnedFd,
    pub(super) input: OwnedFd,
    _room: SemaphorePermit<'a>,
}

impl Pipes {
    /// All boundaries of this process share one set, which is closed with the last of them.
    pub(crate) fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Pipes>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        let fresh = || Arc::new(Self { idle: Mutex::default(), room: Semaphore::new(MOST_PIPES) });
        let pipes = shared.upgrade().unwrap_or_else(fresh);
        *shared = Arc::downgrade(&pipes);
        pipes
    }

    pub(super) fn borrow(&self) -> Option<Pipe<'_>> {
        let room = self.room.try_acquire().ok().filter(|_| *SIGPIPE_IS_IGNORED)?;
        let idle = lock(&self.idle).pop();
        let (output, input) = idle.or_else(|| {
            let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // A smaller pipe is only slower.
            let _ = fcntl_setpipe_size(&input, PIPE_BYTES);
            Some((output, input))
        })?;
        Some(Pipe { output, input, _room: room })
    }

    pub(super) fn give_back(&self, empty: Pipe<'_>) {
        lock(&self.idle).push((empty.output, empty.input));
    }
}
