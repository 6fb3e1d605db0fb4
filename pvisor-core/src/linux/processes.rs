//! Lists the processes of a boundary's commands, with how much each has written.

use std::fs;

use super::procfs::{children, stat};
use crate::driver::ProcessActivity;

/// Process numbers stay below 2 to this power.
const PID_BITS: u32 = 22;

/// The descendants of the init's keepers, parents first.
pub(super) fn list(init: i32) -> Vec<ProcessActivity> {
    let id = |pid: i32| Some(stat(pid)?.started << PID_BITS | u64::from(pid.cast_unsigned()));
    let mut found = Vec::new();
    for (keeper, command) in children(init).into_iter().filter_map(|keeper| Some((keeper, id(keeper)?))) {
        let mut parents = vec![(keeper, None)];
        while let Some((parent, parent_id)) = parents.pop() {
            for (pid, id) in children(parent).into_iter().filter_map(|pid| Some((pid, id(pid)?))) {
                found.push(ProcessActivity::new(id, parent_id, command, work(pid)));
                parents.push((pid, Some(id)));
            }
        }
    }
    found
}

/// Its calls that wrote, and the page faults of the children that it has waited for, which rise with each program run.
fn work(pid: i32) -> Option<u64> {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    let writes: u64 = io.lines().find_map(|line| line.strip_prefix("syscw:"))?.trim().parse().ok()?;
    Some(writes.wrapping_add(stat(pid)?.child_faults))
}
