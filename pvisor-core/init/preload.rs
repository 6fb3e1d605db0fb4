//! The C library's rename functions, for the programs of a boundary that has an overlay.
//!
//! Seccomp stops each rename until the host has looked at it, and a signal can end that wait with `EINTR`, which
//! no program expects of a rename. These functions ask the host only after the overlay has refused, and wait again
//! after a signal. Nothing is enforced here: a program that does without them always asks the host.

#![no_std]

mod mark;
#[allow(dead_code, reason = "it is the init's, and only a little of it is needed here")]
mod sys;

use core::ffi::{c_char, c_int, c_uint};

const RENAMEAT2: usize = if cfg!(target_arch = "x86_64") { 316 } else { 276 };
const AT_FDCWD: c_int = -100;
const EINTR: isize = -4;
const EXDEV: isize = -18;

unsafe extern "C" {
    fn __errno_location() -> *mut c_int;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::exit(101)
}

#[unsafe(no_mangle)]
extern "C" fn renameat2(from: c_int, old: *const c_char, to: c_int, new: *const c_char, flags: c_uint) -> c_int {
    // Copying a file into the upper layer can be interrupted too.
    let attempt = |mark: u32| loop {
        // SAFETY: the kernel checks both addresses, and only reads there.
        let result = unsafe {
            sys::call(
                RENAMEAT2,
                [from as usize, old as usize, to as usize, new as usize, flags as usize, mark as usize],
            )
        };
        if result != EINTR {
            break result;
        }
    };
    let mut result = attempt(mark::UNASKED_RENAME);
    if result == EXDEV {
        result = attempt(0);
    }
    if result < 0 {
        // SAFETY: the C library gives the address of this thread's `errno`.
        unsafe { *__errno_location() = -result as c_int };
        return -1;
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn renameat(from: c_int, old: *const c_char, to: c_int, new: *const c_char) -> c_int {
    renameat2(from, old, to, new, 0)
}

#[unsafe(no_mangle)]
extern "C" fn rename(old: *const c_char, new: *const c_char) -> c_int {
    renameat2(AT_FDCWD, old, AT_FDCWD, new, 0)
}
