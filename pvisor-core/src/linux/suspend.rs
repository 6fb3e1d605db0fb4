//! Stopping the host as its terminal would, so that the shell which started it takes over.

use std::{mem::MaybeUninit, ptr};

use rustix::process::{Signal, kill_current_process_group};

/// Sends a stop signal to the host's process group, and returns when the host is continued.
///
/// It returns at once if the host handles or ignores the signal, or if no shell is there to continue it.
pub(crate) fn stop_host(signal: Signal) {
    let (mut set, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // Another thread may take the group's signal, and this one would run on meanwhile. So it gets one of its own,
    // which stops it when unblocked, and which `SIGCONT` discards if the stop came first.
    // SAFETY: both sets are filled in before they are read, and the thread's mask is put back.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), signal.as_raw());
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), before.as_mut_ptr());
        libc::raise(signal.as_raw());
        let _ = kill_current_process_group(signal);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
}
