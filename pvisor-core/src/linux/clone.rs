//! Starting the init from a host of any size, with any number of threads.
//!
//! A fork copies the host's page tables, which takes tens of milliseconds once gigabytes are
//! resident. This child shares the host's memory until it executes the init, so until then it makes
//! only raw system calls on data that is already there.

use std::{
    ffi::{CStr, c_int, c_void},
    fs::File,
    io::{self, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
    path::Path,
    ptr,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::Errno,
    process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid},
};

use super::id_maps;
use crate::{Error, Result};

const INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

const NAMESPACES: c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS;

pub(super) const NO_NAMESPACES: &str = "this machine does not give the host user namespaces with capabilities. In a \
    container, allow them in its seccomp and AppArmor profiles; on Ubuntu 24.04, give the host an AppArmor profile with \
    `userns,` or set kernel.apparmor_restrict_unprivileged_userns=0; elsewhere raise user.max_user_namespaces. Or opt \
    into the weaker `Landlocked` executor";

/// What the child needs, and where it says what failed.
struct Start<'a> {
    program: c_int,
    socket: c_int,
    in_namespaces: bool,
    /// The files that set up a new user namespace, with their contents.
    id_maps: &'a [(&'a CStr, String)],
    failure: Option<(&'static str, i32)>,
}

/// Starts the init with `socket` as its stdin, and returns its pid and a pidfd.
pub(super) fn start(socket: BorrowedFd<'_>, in_namespaces: bool, scratch: &Path) -> Result<(u32, OwnedFd)> {
    let program = program(scratch).map_err(|cause| Error::Boundary {
        step: "loading the boundary's init".to_owned(),
        cause,
        remedy: Some(
            "set vm.memfd_noexec below 2, or keep the Bundle on a filesystem that allows execution".to_owned(),
        ),
    })?;
    // Neither may be stdin already, which the child replaces.
    let above_stdio = |fd: BorrowedFd<'_>| fd.try_clone_to_owned().map_err(Error::during("starting the boundary"));
    let (program, socket) = (above_stdio(program.as_fd())?, above_stdio(socket)?);
    let maps_everyone = in_namespaces && id_maps::can_map_everyone();
    let id_maps = &if in_namespaces && !maps_everyone { id_maps::own() } else { Vec::new() };

    let mut retries = 0;
    loop {
        let mut start =
            Start { program: program.as_raw_fd(), socket: socket.as_raw_fd(), in_namespaces, id_maps, failure: None };
        let (pid, pidfd) = clone(&mut start, if in_namespaces { NAMESPACES } else { 0 }).map_err(|cause| {
            let step = if in_namespaces { "creating the boundary's namespaces" } else { "starting the boundary" };
            let remedy =
                in_namespaces && !matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE));
            Error::boundary(step, cause, remedy.then_some(NO_NAMESPACES))
        })?;
        let Some((step, errno)) = start.failure else {
            // The init waits for its first script meanwhile.
            if maps_everyone && let Err(cause) = id_maps::map_everyone(pid) {
                let _ = pidfd_send_signal(&pidfd, Signal::KILL);
                let _ = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
                return Err(Error::boundary("mapping the user and group ids", cause, Some(NO_NAMESPACES)));
            }
            return Ok((pid, pidfd));
        };
        let _ = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED);
        // Another thread's child may hold a copy of the descriptor that wrote the file, until it executes.
        if errno == libc::ETXTBSY && retries < 100 {
            retries += 1;
            std::thread::sleep(std::time::Duration::from_millis(2));
            continue;
        }
        let undumpable = rustix::process::dumpable_behavior() != Ok(rustix::process::DumpableBehavior::Dumpable);
        let remedy = match (in_namespaces, undumpable) {
            (false, _) => None,
            (true, true) => {
                Some("the host is not dumpable, as after changing its user id; call prctl(PR_SET_DUMPABLE, 1)")
            }
            (true, false) => Some(NO_NAMESPACES),
        };
        return Err(Error::boundary(step, io::Error::from_raw_os_error(errno), remedy));
    }
}

/// The init as a file that can be executed, and that has no name.
fn program(scratch: &Path) -> io::Result<File> {
    let memory = match memfd_create("pvisor-init", MemfdFlags::CLOEXEC | MemfdFlags::EXEC) {
        // Kernels before 6.3 do not know the flag.
        Err(Errno::INVAL) => memfd_create("pvisor-init", MemfdFlags::CLOEXEC),
        other => other,
    };
    if let Ok(memory) = memory {
        let mut file = File::from(memory);
        file.write_all(INIT)?;
        return Ok(file);
    }
    let path = scratch.with_extension("init");
    File::options().write(true).create_new(true).mode(0o500).open(&path)?.write_all(INIT)?;
    let file = File::open(&path);
    std::fs::remove_file(&path)?;
    file
}

fn clone(start: &mut Start<'_>, namespaces: c_int) -> io::Result<(u32, OwnedFd)> {
    let mut stack = Box::<[u128]>::new_uninit_slice(4096);
    let top = stack.as_mut_ptr_range().end.cast::<c_void>();
    let flags = namespaces | libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD;
    let mut pidfd: c_int = -1;
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the child runs on a stack of its own with every signal blocked, so no handler of the host
    // runs in it. CLONE_VFORK holds this thread, and with it `start` and the stack, until the child has
    // executed or exited.
    let (pid, error) = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let pid = libc::clone(child, top, flags, ptr::from_mut(start).cast(), &raw mut pidfd);
        let error = io::Error::last_os_error();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        (pid, error)
    };
    let pid = u32::try_from(pid).map_err(|_| error)?;
    // SAFETY: a successful clone put a new descriptor there, which nothing else owns.
    Ok((pid, unsafe { OwnedFd::from_raw_fd(pidfd) }))
}

extern "C" fn child(start: *mut c_void) -> c_int {
    // SAFETY: `clone` passes its exclusive reference, and its thread is held meanwhile.
    let start = unsafe { &mut *start.cast::<Start<'_>>() };
    let step = execute(start);
    start.failure = Some((step, io::Error::last_os_error().raw_os_error().unwrap_or(0)));
    1
}

/// Returns only if a step fails, with its name. It must not allocate, lock or panic.
fn execute(start: &Start<'_>) -> &'static str {
    const CAPABILITY_VERSION: u32 = 0x2008_0522;
    // SAFETY: these are plain system calls, whose pointers are to C strings and to buffers of the stated sizes.
    unsafe {
        for (path, contents) in start.id_maps {
            let file = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
            if file < 0 || libc::syscall(libc::SYS_write, file, contents.as_ptr(), contents.len()) < 0 {
                return "mapping the user and group ids";
            }
        }
        if start.in_namespaces {
            // Unless the user is root, and mapped already, only ambient capabilities survive an exec.
            let mut header = [CAPABILITY_VERSION, 0];
            let mut sets = [[0u32; 3]; 2];
            libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr());
            for [_, permitted, inheritable] in &mut sets {
                *inheritable = *permitted;
            }
            if libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) < 0 {
                return "keeping the new namespace's capabilities";
            }
            for capability in 0..32usize {
                let raise = libc::PR_CAP_AMBIENT_RAISE as usize;
                libc::syscall(libc::SYS_prctl, libc::PR_CAP_AMBIENT, raise, capability, 0usize, 0usize);
            }
        }
        // Out of the host's session, a Ctrl-C or Ctrl-Z at its terminal does not reach the init.
        libc::syscall(libc::SYS_setsid);
        if libc::syscall(libc::SYS_dup3, start.socket, 0, 0) == 0 {
            let argv = [c"pvisor-init".as_ptr(), ptr::null()];
            libc::syscall(
                libc::SYS_execveat,
                start.program,
                c"".as_ptr(),
                argv.as_ptr(),
                argv[1..].as_ptr(),
                libc::AT_EMPTY_PATH,
            );
        }
    }
    "executing the boundary's init"
}
