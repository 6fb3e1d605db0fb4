//! The host's descriptors, of which all boundaries of a process share one allowance.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

use crate::relay::MOST_PIPES;

static TAKEN: AtomicU64 = AtomicU64::new(0);

/// How many connections fit. Each takes two descriptors, and the host keeps a quarter of its own.
pub(crate) fn room() -> u64 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 4 * 3 / 2).saturating_sub(MOST_PIPES as u64).max(1)
}

/// The descriptors of one connection.
pub(crate) struct Seat(());

impl Seat {
    pub(crate) fn take(room: u64) -> Result<Self, String> {
        match TAKEN.fetch_update(Relaxed, Relaxed, |taken| (taken < room).then_some(taken + 1)) {
            Ok(_) => Ok(Self(())),
            Err(_) => Err(format!("the host's RLIMIT_NOFILE leaves room for only {room} open connections")),
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        TAKEN.fetch_sub(1, Relaxed);
    }
}
