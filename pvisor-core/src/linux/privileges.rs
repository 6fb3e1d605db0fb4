//! Giving up the init's privileges, so that no command can inherit any.

use std::os::fd::BorrowedFd;

use super::{
    renames,
    script::{Arg, Call, Script, call},
};

/// Adds the calls that drop every capability for good, and then install Landlock and seccomp.
///
/// With `listen`, the result of the returned call is seccomp's listener. That call may fail, as where the
/// host is itself under a listener, and `filter` is then installed without one.
pub(super) fn drop_all<'fd>(
    script: &mut Script<'fd>,
    landlock: Option<BorrowedFd<'fd>>,
    filter: Arg,
    listen: Option<Arg>,
) -> Option<Call> {
    const CAPABILITY_VERSION: u64 = 0x2008_0522;
    const LAST_CAPABILITY: u32 = 40;
    script.step("dropping capabilities", None);
    call!(script, SYS_prctl, libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    call!(script, SYS_prctl, libc::PR_SET_NAME, "pvisor-init");
    // An ordinary user outside a namespace has no right to these, and no need: nothing can be gained any more.
    script.lenient = true;
    for capability in 0..=LAST_CAPABILITY {
        call!(script, SYS_prctl, libc::PR_CAPBSET_DROP, capability);
    }
    script.lenient = false;
    call!(script, SYS_capset, &[CAPABILITY_VERSION][..], &[0u64; 3][..]);
    // Commands have the init's user id, and must not trace it or take its socket to the host.
    call!(script, SYS_prctl, libc::PR_SET_DUMPABLE, 0);

    if let Some(ruleset) = landlock {
        script.step("installing Landlock", None);
        let ruleset = script.attach(ruleset);
        call!(script, SYS_landlock_restrict_self, ruleset, 0);
    }
    script.step("installing seccomp", Some("the kernel needs CONFIG_SECCOMP_FILTER"));
    let listener = listen.map(|filter| {
        let listener = call!(script, SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, renames::listener_flags(), filter);
        script.optional(listener);
        script.send_back(listener)
    });
    let start = script.len();
    call!(script, SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, filter);
    if let Some(listener) = listener {
        script.all_instead_of(listener, start);
    }
    listener
}
