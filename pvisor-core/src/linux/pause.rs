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

use super::procfs::{children, stat};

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

impl Identity {
    /// A process that has ended needs no signal, and its successor gets none.
    fn signal(self, signal: Signal) -> io::Result<()> {
        let Some(pid) = Pid::from_raw(self.pid) else { return Ok(()) };
        let sent = pidfd_open(pid, PidfdFlags::empty()).and_then(|pidfd| match stat(self.pid) {
            Some(now) if now.started == self.started => pidfd_send_signal(pidfd, signal),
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
    /// The keepers that lead a terminal's session, and so are not in the init's.
    keepers: HashSet<Identity>,
}

impl Pause {
    pub(super) fn spare(&mut self, keeper: i32) {
        self.keepers.retain(|keeper| stat(keeper.pid).is_some());
        self.keepers.extend(stat(keeper).map(|found| Identity { pid: keeper, started: found.started }));
    }

    /// Whether a child of this keeper is stopped, and not by a pause.
    pub(super) fn has_stopped_child(&self, keeper: i32) -> bool {
        children(keeper).into_iter().any(|pid| {
            stat(pid)
                .is_some_and(|found| found.is_stopped && !self.held.contains(&Identity { pid, started: found.started }))
        })
    }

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
                let Some(found) = stat(pid).filter(|found| found.parent == parent) else {
                    changed = true;
                    continue;
                };
                parents.push(pid);
                let process = Identity { pid, started: found.started };
                // No command is in the init's session, and no process can return to it.
                if found.session == init || self.keepers.contains(&process) || found.is_stopped {
                    continue;
                }
                process.signal(Signal::STOP)?;
                if self.held.insert(process) {
                    self.order.push(process);
                    changed = true;
                    settle(pid, settled);
                }
            }
        }
        Ok(changed)
    }

    /// Children go on first, so that no shell ever sees its job stopped.
    pub(super) fn release(&mut self) -> io::Result<()> {
        self.held.clear();
        std::mem::take(&mut self.order).into_iter().rev().try_for_each(|process| process.signal(Signal::CONT))
    }
}

/// A shell that is still on its way to stopping would see its job stop, and put it in the background.
fn settle(pid: i32, deadline: Instant) {
    while Instant::now() < deadline && !children(pid).is_empty() && stat(pid).is_some_and(|now| !now.is_stopped) {
        std::thread::sleep(Duration::from_micros(200));
    }
}
