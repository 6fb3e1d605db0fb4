//! Decides which users and groups a boundary's user namespace knows.
//!
//! An overlay cannot copy up a file whose owner the namespace does not know. An ordinary user can map only itself. Root
//! can map everyone, which gives a command no right, since it has no capability.

use std::{ffi::CStr, fs, io};

use rustix::{
    process::{getegid, geteuid},
    thread::{CapabilitySet, capabilities},
};

/// Whether the host may call [`map_everyone`].
pub(super) fn can_map_everyone() -> bool {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::SETFCAP;
    geteuid().is_root() && capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}

/// Whether an init can give up its groups and act as the user and the group with this id.
pub(super) fn can_act_as(id: u32) -> bool {
    let knows = |name: &str| {
        let holds = |line: &str| match line.split_whitespace().flat_map(str::parse).collect::<Vec<u64>>()[..] {
            [first, _, count] => (first..first + count).contains(&id.into()),
            _ => false,
        };
        fs::read_to_string(format!("/proc/self/{name}")).is_ok_and(|known| known.lines().any(holds))
    };
    let sets_groups = || fs::read("/proc/self/setgroups").is_ok_and(|state| state.starts_with(b"allow"));
    can_map_everyone() && knows("uid_map") && knows("gid_map") && sets_groups()
}

/// The files with which a process in a new namespace maps the host's own ids, with their contents.
pub(super) fn own() -> Vec<(&'static CStr, String)> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    vec![
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("{uid} {uid} 1")),
        (c"/proc/self/gid_map", format!("{gid} {gid} 1")),
    ]
}

/// Maps each id that the host knows to itself, in the namespace of `pid`. Only a process outside it may.
pub(super) fn map_everyone(pid: u32) -> io::Result<()> {
    for name in ["uid_map", "gid_map"] {
        let known = fs::read_to_string(format!("/proc/self/{name}"))?;
        let ranges = known.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [first, _, count] => Some(format!("{first} {first} {count}\n")),
            _ => None,
        });
        fs::write(format!("/proc/{pid}/{name}"), ranges.collect::<String>())?;
    }
    Ok(())
}
