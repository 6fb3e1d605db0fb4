//! System calls, without libc. A negative result is an error number.

use core::arch::asm;

macro_rules! numbers {
    ($($name:ident: $x86_64:literal, $aarch64:literal;)*) => {
        $(pub(crate) const $name: usize = if cfg!(target_arch = "x86_64") { $x86_64 } else { $aarch64 };)*
    };
}

numbers! {
    READ: 0, 63;
    WRITE: 1, 64;
    CLOSE: 3, 57;
    MMAP: 9, 222;
    MUNMAP: 11, 215;
    SIGACTION: 13, 134;
    SIGPROCMASK: 14, 135;
    IOCTL: 16, 29;
    PREAD: 17, 67;
    SENDMSG: 46, 211;
    RECVMSG: 47, 212;
    CLONE: 56, 220;
    EXECVE: 59, 221;
    WAIT4: 61, 260;
    KILL: 62, 129;
    CHDIR: 80, 49;
    SETPGID: 109, 154;
    GETPID: 39, 172;
    SETSID: 112, 157;
    PRCTL: 157, 167;
    EXIT_GROUP: 231, 94;
    WAITID: 247, 95;
    OPENAT: 257, 56;
    PPOLL: 271, 73;
    TIMERFD_CREATE: 283, 85;
    TIMERFD_SETTIME: 286, 86;
    SIGNALFD: 289, 74;
    DUP3: 292, 24;
}
const CLOSE_RANGE: usize = 436;

pub(crate) const SIGKILL: usize = 9;
const SIGCHLD: usize = 17;
pub(crate) const SIGCONT: usize = 18;
pub(crate) const SIGSTOP: usize = 19;
pub(crate) const POLLIN: u16 = 1;
pub(crate) const POLLRDHUP: u16 = 0x2000;
pub(crate) const CLONE_VFORK: usize = 0x4000;
const CLOEXEC: usize = 0o2000000;
const NONBLOCK: usize = 0o4000;

/// # Safety
///
/// The arguments must be what the call expects, and any addresses among them valid for it.
pub(crate) unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> isize {
    let argument = |index: usize| given.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: this is the kernel's calling convention, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall", inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0", in("x8") number, inlateout("x0") argument(0) => result,
            in("x1") argument(1), in("x2") argument(2), in("x3") argument(3),
            in("x4") argument(4), in("x5") argument(5), options(nostack),
        );
    }
    result
}

/// Wraps calls whose arguments are all plain numbers.
macro_rules! plain {
    ($($name:ident($($argument:ident: $type:ty),*) = $number:ident $arguments:expr;)*) => {$(
        pub(crate) fn $name($($argument: $type),*) {
            // SAFETY: the call takes no address, and changes no memory of this process.
            unsafe { call($number, $arguments) };
        }
    )*};
}

const TIOCSCTTY: usize = 0x540E;
const PR_SET_PDEATHSIG: usize = 1;
const PR_SET_CHILD_SUBREAPER: usize = 36;

plain! {
    close(fd: usize) = CLOSE [fd];
    close_from(fd: usize) = CLOSE_RANGE [fd, u32::MAX as usize];
    duplicate(from: usize, to: usize) = DUP3 [from, to];
    kill(pid: isize, signal: usize) = KILL [pid as usize, signal];
    new_session() = SETSID [];
    take_terminal(fd: usize) = IOCTL [fd, TIOCSCTTY];
    die_with_parent() = PRCTL [PR_SET_PDEATHSIG, SIGKILL];
    adopt_orphans() = PRCTL [PR_SET_CHILD_SUBREAPER, 1];
}

pub(crate) fn exit(status: usize) -> ! {
    loop {
        // SAFETY: the call takes no address.
        unsafe { call(EXIT_GROUP, [status]) };
    }
}

pub(crate) fn fork(flags: usize) -> isize {
    // SAFETY: this process has one thread, and the child gets its own copy of the memory.
    unsafe { call(CLONE, [flags | SIGCHLD]) }
}

pub(crate) fn read(fd: usize, buffer: &mut [u8]) -> isize {
    // SAFETY: the buffer is writable for its length.
    unsafe { call(READ, [fd, buffer.as_mut_ptr() as usize, buffer.len()]) }
}

pub(crate) fn read_start(fd: usize, buffer: &mut [u8]) {
    // SAFETY: the buffer is writable for its length.
    unsafe { call(PREAD, [fd, buffer.as_mut_ptr() as usize, buffer.len(), 0]) };
}

/// Starts a process group, and makes it the foreground job of a terminal.
pub(crate) fn enter_foreground(terminal: usize) {
    const TIOCSPGRP: usize = 0x5410;
    // SAFETY: the only address is that of the group's number, which is read.
    unsafe {
        call(SETPGID, [0, 0]);
        let group = call(GETPID, []) as i32;
        call(IOCTL, [terminal, TIOCSPGRP, &raw const group as usize]);
    }
}

/// Whether a child has stopped or gone on, if it has done either since the last call.
pub(crate) fn has_stopped(child: isize) -> Option<bool> {
    const BY_PID: usize = 1;
    const NOHANG_STOPPED_CONTINUED: usize = 1 | 2 | 8;
    const CLD_STOPPED: i32 = 5;
    let mut info = [0i32; 32];
    // SAFETY: the buffer is as large as a `siginfo_t`.
    unsafe { call(WAITID, [BY_PID, child as usize, info.as_mut_ptr() as usize, NOHANG_STOPPED_CONTINUED]) };
    let [signal, _, code, ..] = info;
    (signal != 0).then_some(code == CLD_STOPPED)
}

fn timespec(millis: usize) -> [usize; 2] {
    [millis / 1000, millis % 1000 * 1_000_000]
}

/// A descriptor that becomes readable after this long.
pub(crate) fn timer(millis: usize) -> Option<usize> {
    const MONOTONIC: usize = 1;
    let setting = [[0; 2], timespec(millis)];
    // SAFETY: the setting is laid out as an `itimerspec`.
    unsafe {
        let timer = usize::try_from(call(TIMERFD_CREATE, [MONOTONIC, CLOEXEC])).ok()?;
        call(TIMERFD_SETTIME, [timer, 0, setting.as_ptr() as usize]);
        Some(timer)
    }
}

pub(crate) fn write<T: Copy>(fd: usize, values: &[T]) -> isize {
    // SAFETY: the slice is readable for its size.
    unsafe { call(WRITE, [fd, values.as_ptr() as usize, size_of_val(values)]) }
}

pub(crate) fn mask_signals(mask: u64) {
    const SIG_SETMASK: usize = 2;
    // SAFETY: the mask is 8 readable bytes.
    unsafe { call(SIGPROCMASK, [SIG_SETMASK, &raw const mask as usize, 0, 8]) };
}

/// Blocks every signal, and forgets which ones the host ignored, since commands would inherit that.
pub(crate) fn reset_signals() {
    mask_signals(u64::MAX);
    let default = [0u64; 4];
    for signal in 1..=64 {
        // SAFETY: the action is as large as the kernel's structure.
        unsafe { call(SIGACTION, [signal, default.as_ptr() as usize, 0, 8]) };
    }
}

/// Zeroed memory of its own mapping.
pub(crate) struct Memory {
    address: usize,
    words: usize,
}

impl Memory {
    /// Shared memory stays shared with a forked child.
    pub(crate) fn new(words: usize, shared: bool) -> Self {
        const READ_WRITE: usize = 3;
        const MAP_SHARED: usize = 1;
        const MAP_PRIVATE: usize = 2;
        const MAP_ANONYMOUS: usize = 0x20;
        let flags = MAP_ANONYMOUS | if shared { MAP_SHARED } else { MAP_PRIVATE };
        // SAFETY: a new anonymous mapping disturbs no other.
        let address = unsafe { call(MMAP, [0, words * 8, READ_WRITE, flags, usize::MAX, 0]) };
        if address < 0 {
            exit(1);
        }
        Self { address: address as usize, words }
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn words(&mut self) -> &mut [usize] {
        // SAFETY: the mapping is aligned, this long, and borrowed exclusively.
        unsafe { core::slice::from_raw_parts_mut(self.address as *mut usize, self.words) }
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: as for `words`.
        unsafe { core::slice::from_raw_parts_mut(self.address as *mut u8, self.words * 8) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { call(MUNMAP, [self.address, self.words * 8]) };
    }
}

/// What ended a wait, if it was not a child.
pub(crate) struct Woken {
    pub(crate) is_ready: bool,
    pub(crate) has_expired: bool,
}

/// Tells when a child of the calling process has ended. It still does after a fork.
pub(crate) struct Children(usize);

impl Children {
    pub(crate) fn watch() -> Self {
        let mask = 1u64 << (SIGCHLD - 1);
        // SAFETY: the mask is 8 readable bytes.
        match unsafe { call(SIGNALFD, [usize::MAX, &raw const mask as usize, 8, CLOEXEC | NONBLOCK]) } {
            ..0 => exit(1),
            fd => Self(fd as usize),
        }
    }

    pub(crate) fn fd(&self) -> usize {
        self.0
    }

    /// Waits for a child, for `events` on `fd` or for a timer, and at most `millis`.
    pub(crate) fn poll(&self, fd: usize, events: u16, timer: Option<usize>, millis: Option<usize>) -> Woken {
        #[repr(C)]
        struct Poll(u32, u16, u16);
        let timer = timer.map_or(u32::MAX, |timer| timer as u32);
        let mut polls = [Poll(fd as u32, events, 0), Poll(self.0 as u32, POLLIN, 0), Poll(timer, POLLIN, 0)];
        let mut most = millis.map(timespec);
        let most = most.as_mut().map_or(0, |most| most.as_mut_ptr() as usize);
        // SAFETY: these are three `pollfd` structures, and a writable `timespec` or none.
        unsafe { call(PPOLL, [polls.as_mut_ptr() as usize, 3, most]) };
        if polls[1].2 != 0 {
            read(self.0, &mut [0; 128]);
        }
        Woken { is_ready: polls[0].2 != 0, has_expired: polls[2].2 != 0 }
    }

    fn wait(&self, flags: usize, ended: &mut impl FnMut(isize, i32)) -> isize {
        const ANY_KIND: usize = 0x4000_0000;
        let mut status = 0i32;
        // SAFETY: the status is writable.
        let pid = unsafe { call(WAIT4, [usize::MAX, &raw mut status as usize, flags | ANY_KIND]) };
        if pid > 0 {
            ended(pid, status);
        }
        pid
    }

    /// Collects the children that have ended, and returns whether any are left.
    pub(crate) fn reap(&self, mut ended: impl FnMut(isize, i32)) -> bool {
        const WNOHANG: usize = 1;
        loop {
            match self.wait(WNOHANG, &mut ended) {
                0 => return true,
                ..0 => return false,
                _ => {}
            }
        }
    }

    /// Kills every descendant. Each generation is adopted when its parents die, and is killed in turn.
    pub(crate) fn kill_all(&self, mut ended: impl FnMut(isize, i32)) {
        while self.reap(&mut ended) {
            let path = c"/proc/thread-self/children";
            // SAFETY: the path is a C string.
            let list = unsafe { call(OPENAT, [0, path.as_ptr() as usize, CLOEXEC]) };
            if list < 0 {
                return;
            }
            let mut buffer = [0; 4096];
            let length = read(list as usize, &mut buffer).max(0) as usize;
            close(list as usize);
            let (mut pid, mut killed) = (0, false);
            for &byte in buffer.iter().take(length) {
                if byte.is_ascii_digit() {
                    pid = pid * 10 + isize::from(byte - b'0');
                } else if pid > 0 {
                    kill(pid, SIGKILL);
                    (pid, killed) = (0, true);
                }
            }
            if killed {
                self.wait(0, &mut ended);
            }
        }
    }
}
