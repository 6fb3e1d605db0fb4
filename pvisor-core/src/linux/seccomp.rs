//! The system calls that commands may not make.
//!
//! The filter is assembled here, because it needs several verdicts in one program, one of them a
//! notification, which the crates that compile filters cannot express.

use std::ffi::c_long;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W};

use rustix::process::{getegid, geteuid, getgroups};

use super::{mark::UNASKED_RENAME, script::Arg};

const ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };

/// Ways to reach the host's keys or the kernel's riskier parts.
const FORBIDDEN: &[c_long] = &[
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_fsopen,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_perf_event_open,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
];

/// Calls that hide their arguments from a filter. Programs fall back on older ones when these seem absent.
const ABSENT: &[c_long] = &[libc::SYS_clone3, libc::SYS_io_uring_setup];

/// Without an IPC namespace, these reach the host's queues and shared memory.
const HOST_IPC: &[c_long] = &[
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_msgctl,
    libc::SYS_msgget,
    libc::SYS_msgrcv,
    libc::SYS_msgsnd,
    libc::SYS_semctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_shmget,
];

#[cfg(target_arch = "x86_64")]
pub(super) const RENAME: Option<c_long> = Some(libc::SYS_rename);
#[cfg(not(target_arch = "x86_64"))]
pub(super) const RENAME: Option<c_long> = None;
pub(super) const RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

/// The calls that change an owner, each with the place of the user among its arguments. The group follows it.
const CHOWN: &[(c_long, u32)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, 1),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, 1),
    (libc::SYS_fchown, 1),
    (libc::SYS_fchownat, 2),
];

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;

const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.cast_unsigned()
}

/// One instruction: its code, how far it jumps if true and if false, and its operand.
type Instruction = (u32, u8, u8, u32);

const fn load(offset: u32) -> Instruction {
    (BPF_LD | BPF_W | BPF_ABS, 0, 0, offset)
}

/// Loads the lower half of an argument, which is all that the kernel reads of an `int`.
const fn argument(index: u32) -> Instruction {
    load(16 + 8 * index)
}

const fn verdict(action: u32) -> Instruction {
    (BPF_RET, 0, 0, action)
}

/// Runs `then`, which must end in a verdict, if the loaded value passes `test`.
fn when(test: u32, value: u32, then: &[Instruction]) -> Vec<Instruction> {
    [&[(BPF_JMP | test, 0, then.len() as u8, value)], then].concat()
}

fn when_equal(value: i32, action: u32) -> Vec<Instruction> {
    when(BPF_JEQ, value.cast_unsigned(), &[verdict(action)])
}

/// A filter under construction. The number of the call is loaded between its rules.
#[derive(Clone)]
pub(super) struct Filter(Vec<Instruction>);

impl Filter {
    fn base() -> Self {
        const X32: u32 = 0x4000_0000;
        let foreign = verdict(fail(libc::ENOSYS));
        let mut filter = Self(vec![load(4), (BPF_JMP | BPF_JEQ, 1, 0, ARCH), foreign, load(0)]);
        filter.0.extend(when(BPF_JGE, X32, &[foreign]));
        // Pushing keys into a terminal that the host passed through would type them into its shell.
        let typing = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| when_equal(request as i32, fail(libc::EPERM)));
        filter.rule(libc::SYS_ioctl, &[&[argument(1)], &typing.concat()[..], &[verdict(ALLOW)]].concat());
        // A nested user namespace would bring the capabilities back.
        let nesting = when(BPF_JSET, libc::CLONE_NEWUSER.cast_unsigned(), &[verdict(fail(libc::EPERM))]);
        for call in [libc::SYS_clone, libc::SYS_unshare] {
            filter.rule(call, &[&[argument(0)], &nesting[..], &[verdict(ALLOW)]].concat());
        }
        filter.all(FORBIDDEN, fail(libc::EPERM));
        filter.all(ABSENT, fail(libc::ENOSYS));
        filter
    }

    fn rule(&mut self, call: c_long, body: &[Instruction]) {
        self.0.extend(when(BPF_JEQ, call as u32, body));
    }

    fn all(&mut self, calls: &[c_long], action: u32) {
        calls.iter().for_each(|&call| self.rule(call, &[verdict(action)]));
    }

    /// Lets a change of owner that the host's user could make succeed, without making it.
    ///
    /// Commands have one user, one group and no capabilities, and owners are not staged. But `tar`, `cp -a` and
    /// `rsync -a` restore owners wherever they expect to be allowed to, and fail if they are not.
    fn skip_chown(&mut self) {
        const SKIP: u32 = fail(0);
        const UNCHANGED: u32 = u32::MAX;
        /// How a group appears that the boundary does not know.
        const NOGROUP: u32 = 65534;
        /// A jump reaches no further.
        const MOST_GROUPS: usize = 100;
        let foreign = verdict(if geteuid().is_root() { SKIP } else { fail(libc::EPERM) });
        let mut groups: Vec<u32> = getgroups().unwrap_or_default().iter().map(|group| group.as_raw()).collect();
        groups.retain(|group| *group != getegid().as_raw());
        groups.truncate(MOST_GROUPS);
        groups.extend((!groups.is_empty()).then_some(NOGROUP));
        let verdicts = [(getegid().as_raw(), ALLOW), (UNCHANGED, ALLOW)]
            .into_iter()
            .chain(groups.into_iter().map(|group| (group, SKIP)));
        let by_group: Vec<_> = verdicts.flat_map(|(group, action)| when_equal(group.cast_signed(), action)).collect();
        for &(call, user) in CHOWN {
            let is_ours =
                [(BPF_JMP | BPF_JEQ, 2, 0, geteuid().as_raw()), (BPF_JMP | BPF_JEQ, 1, 0, UNCHANGED), foreign];
            self.rule(call, &[&[argument(user)], &is_ours[..], &[argument(user + 1)], &by_group, &[foreign]].concat());
        }
    }

    /// For a boundary with namespaces. Other socket families, such as vsock, are not confined by them.
    pub(super) fn namespaced() -> Self {
        let mut filter = Self::base();
        filter.skip_chown();
        let families =
            [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|family| when_equal(family, ALLOW));
        filter.rule(
            libc::SYS_socket,
            &[&[argument(0)], &families.concat()[..], &[verdict(fail(libc::EAFNOSUPPORT))]].concat(),
        );
        filter
    }

    /// For a boundary that shares the host's namespaces. It allows the kinds of socket that Landlock confines.
    pub(super) fn shared(unix: bool, tcp: bool) -> Self {
        const TYPE_MASK: u32 = 0xf;
        let mut filter = Self::base();
        // Without namespaces an ordinary user's groups are still there.
        if geteuid().is_root() {
            filter.skip_chown();
        }
        let refuse = verdict(fail(libc::EACCES));
        let only_streams = |then: &[Instruction]| {
            let stream = when(BPF_JEQ, libc::SOCK_STREAM.cast_unsigned(), then);
            let packets = when(BPF_JEQ, libc::SOCK_SEQPACKET.cast_unsigned(), then);
            [&[argument(1), (BPF_ALU | BPF_AND, 0, 0, TYPE_MASK)], &stream[..], &packets[..], &[refuse]].concat()
        };
        let mut socket = vec![argument(0)];
        if unix {
            socket.extend(when_equal(libc::AF_UNIX, ALLOW));
        } else {
            // Half of a datagram pair can still send to any path.
            filter.rule(libc::SYS_socketpair, &only_streams(&[verdict(ALLOW)]));
        }
        if tcp {
            let plain =
                [&[argument(2)], &when_equal(0, ALLOW)[..], &when_equal(libc::IPPROTO_TCP, ALLOW), &[refuse]].concat();
            for family in [libc::AF_INET, libc::AF_INET6] {
                socket.extend(when(BPF_JEQ, family.cast_unsigned(), &only_streams(&plain)));
            }
        }
        socket.push(refuse);
        filter.rule(libc::SYS_socket, &socket);
        filter.all(HOST_IPC, fail(libc::EPERM));
        // Lowering the limits of a host process would be a way to kill it.
        filter.rule(
            libc::SYS_prlimit64,
            &[&[argument(0)], &when_equal(0, ALLOW)[..], &[verdict(fail(libc::EPERM))]].concat(),
        );
        filter
    }

    /// Also stops each rename until the host has looked at it, but for the preloaded library's first try.
    pub(super) fn notifying_renames(mut self) -> Self {
        let calls: Vec<c_long> = RENAME.into_iter().chain([RENAMEAT]).collect();
        self.all(&calls, libc::SECCOMP_RET_USER_NOTIF);
        let unasked = when_equal(UNASKED_RENAME.cast_signed(), ALLOW);
        self.rule(
            libc::SYS_renameat2,
            &[&[argument(5)], &unasked[..], &[verdict(libc::SECCOMP_RET_USER_NOTIF)]].concat(),
        );
        self
    }
}

impl From<Filter> for Arg {
    fn from(Filter(mut program): Filter) -> Self {
        program.push(verdict(ALLOW));
        let bytes = program.iter().flat_map(|&(code, yes, no, operand)| {
            (code as u16).to_ne_bytes().into_iter().chain([yes, no]).chain(operand.to_ne_bytes())
        });
        Self::Counted(program.len() as u64, bytes.collect())
    }
}
