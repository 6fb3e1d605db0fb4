//! What /proc says of a process. One that has ended has nothing.

use std::fs;

pub(super) struct Stat {
    pub(super) is_stopped: bool,
    pub(super) is_zombie: bool,
    pub(super) parent: i32,
    pub(super) session: i32,
    /// Its processor time, with that of the children that it has waited for.
    pub(super) ticks: u64,
    /// The minor page faults of the children that it has waited for.
    pub(super) child_faults: u64,
    pub(super) threads: u64,
    pub(super) started: u64,
}

pub(super) fn stat(pid: i32) -> Option<Stat> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process chooses its name, which comes before these in parentheses.
    let fields: Vec<_> = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace().collect();
    Some(Stat {
        started: fields.get(19)?.parse().ok()?,
        is_stopped: fields[0] == "T",
        is_zombie: fields[0] == "Z",
        parent: fields[1].parse().ok()?,
        session: fields[3].parse().ok()?,
        ticks: fields[11..15].iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
        child_faults: fields[8].parse().ok()?,
        threads: fields[17].parse().ok()?,
    })
}

pub(super) fn children(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok()).collect()
}
