//! Making a boundary's processes stand still, with signals, since few hosts may use the cgroup freezer.

use std::{
    collections::HashSet,
    fs, io,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

/// Processes that still appear after this many walks are getting away.
const WALKS: usize = 64;
/// How long one pause waits, in all, for parents to stop before their children.
const SETTLING: Duration = Duration::from_millis(100);

/// A process, told from a later one with its number by when it started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Identity {
    pid: i32,
    started: u64,
}

struct Status {
    identity: Identity,
    parent: i32,
    session: i32,
    is_stopped: bool,
}

fn status(pid: i32) -> Option<Status> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?.split_whitespace().collect();
    Some(Status {
        identity: Identity { pid, started: fields.get(19)?.parse().ok()? },
        parent: fields[1].parse().ok()?,
        session: fields[3].parse().ok()?,
        is_stopped: fields[0] == "T",
    })
}

fn children(pid: i32) -> Vec<i32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok()).collect()
}

impl Identity {
    /// A process that has ended needs no signal, and its successor gets none.
    fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = Pid::from_raw(self.pid) else { return Ok(()) };
        let sent = pidfd_open(pid, PidfdFlags::empty()).and_then(|pidfd| match status(self.pid) {
            Some(now) if now.identity == self => pidfd_send_signal(pidfd, signal),
            _ => Ok(()),
        });
        match sent {
            Ok(()) | Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }
}

/// The processes that a pause has stopped. Those that the agent stopped itself are not among them, and stay so.
#[derive(Debug, Default)]
pub(super) struct Pause {
    /// Parents come before their children.
    order: Vec<Identity>,
    held: HashSet<Identity>,
}

impl Pause {
    /// Stops all that descends from the init, but for the keepers, which must still be able to kill.
    pub(super) fn hold(&mut self, init: i32) -> io::Result<()> {
        fs::read(format!("/proc/{init}/task/{init}/children"))?;
        let settled = Instant::now() + SETTLING;
        for _ in 0..WALKS {
            if !self.walk(init, settled)? {
                return Ok(());
            }
        }
        Err(io::Error::other("new ones keep appearing"))
    }

    /// Returns whether anything changed, and so whether a process may have been missed.
    fn walk(&mut self, init: i32, settled: Instant) -> io::Result<bool> {
        let (mut parents, mut changed) = (vec![init], false);
        while let Some(parent) = parents.pop() {
            for pid in children(parent) {
                let Some(found) = status(pid).filter(|found| found.parent == parent) else {
                    changed = true;
                    continue;
                };
                parents.push(pid);
                // Each command starts a session, and no process can return to the init's.
                if found.session == init || found.is_stopped {
                    continue;
                }
                found.identity.signal(Signal::STOP)?;
                if self.held.insert(found.identity) {
                    self.order.push(found.identity);
                    changed = true;
                    settle(pid, settled);
                }
            }
        }
        Ok(changed)
    }

    /// Children go on first, so that no shell ever sees its job stopped.
    pub(super) fn release(&mut self) -> io::Result<()> {
        let Self { order, .. } = std::mem::take(self);
        order.into_iter().rev().try_for_each(|process| process.signal(Signal::CONT))
    }
}

/// A shell that is still on its way to stopping would see its job stop, and put it in the background.
fn settle(pid: i32, deadline: Instant) {
    while Instant::now() < deadline && !children(pid).is_empty() && status(pid).is_some_and(|now| !now.is_stopped) {
        std::thread::sleep(Duration::from_micros(200));
    }
}
