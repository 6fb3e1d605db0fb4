//! Lists the processes of a boundary's commands, with how much each has written.

use std::fs;

use super::procfs::{children, stat};
use crate::driver::ProcessActivity;

/// Process numbers stay below 2 to this power.
const PID_BITS: u32 = 22;

/// The names of an agent program and of a child that is part of it, and no command that a tool call left running.
/// Codex runs its scripts in one, and the others look at the repository between calls.
const HELPERS: [(&str, &str); 5] =
    [("codex", "codex-code-mode"), ("opencode", "opencode"), ("opencode", "git"), ("claude", "git"), ("claude", "rg")];

/// The descendants of the init's keepers, parents first.
pub(super) fn list(init: i32) -> Vec<ProcessActivity> {
    let id = |pid: i32| {
        let stat = stat(pid).filter(|stat| !stat.is_zombie || stat.threads > 1)?;
        Some(stat.started << PID_BITS | u64::from(pid.cast_unsigned()))
    };
    let mut found = Vec::new();
    for (keeper, command) in children(init).into_iter().filter_map(|keeper| Some((keeper, id(keeper)?))) {
        let mut parents = vec![(keeper, None)];
        while let Some((parent, parent_id)) = parents.pop() {
            let others = children(parent).into_iter().filter(|&pid| !is_helper(parent, pid));
            for (pid, id) in others.filter_map(|pid| Some((pid, id(pid)?))) {
                found.push(ProcessActivity::new(id, parent_id, command, work(pid)));
                parents.push((pid, Some(id)));
            }
        }
    }
    found
}

fn is_helper(parent: i32, pid: i32) -> bool {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let parent = name(parent);
    HELPERS.iter().any(|(agent, helper)| parent.trim_end() == *agent && name(pid).trim_end() == *helper)
}

/// Its calls that wrote, and the page faults of the children that it has waited for, which rise with each program run.
fn work(pid: i32) -> Option<u64> {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    let writes: u64 = io.lines().find_map(|line| line.strip_prefix("syscw:"))?.trim().parse().ok()?;
    Some(writes.wrapping_add(stat(pid)?.child_faults))
}
