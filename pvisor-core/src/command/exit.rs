//! How a command ended.

use std::{fmt, os::unix::process::ExitStatusExt, process::ExitStatus};

use bundle::{Effect, Limit};

use crate::driver::CheckpointId;

/// How a command ended, and what it did on the network.
#[derive(Clone, Debug)]
pub struct Exit {
    pub(super) status: ExitStatus,
    pub(super) timed_out: bool,
    pub(super) limit: Option<Limit>,
    pub(super) effects: Vec<Effect>,
    pub(super) checkpoint: Option<CheckpointId>,
}

impl Exit {
    /// Whether it exited with status 0, and no limit ended the Run.
    pub fn success(&self) -> bool {
        self.status.success() && self.limit.is_none()
    }

    /// Its exit status, unless a signal ended it.
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    /// The signal that ended it.
    pub fn signal(&self) -> Option<i32> {
        self.status.signal()
    }

    /// Whether its own timeout ended it.
    pub fn timed_out(&self) -> bool {
        self.timed_out
    }

    /// The limit that has ended the whole Run.
    pub fn limit(&self) -> Option<Limit> {
        self.limit
    }

    /// The Effects that drivers reported while it ran, such as denied connections. Where other commands
    /// had processes at the time, an Effect may be theirs, and then names no command.
    pub fn effects(&self) -> &[Effect] {
        &self.effects
    }

    /// The checkpoint after it, under [`Run::checkpoint_tool_calls`](crate::Run::checkpoint_tool_calls).
    pub fn checkpoint(&self) -> Option<CheckpointId> {
        self.checkpoint
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit {
            Some(limit) => write!(f, "ended by the Run's {limit} limit"),
            None if self.timed_out => f.write_str("timed out"),
            None => self.status.fmt(f),
        }
    }
}

/// A finished command with its output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: Exit,
    /// The start of its output, up to the output limit.
    pub stdout: Vec<u8>,
    /// The start of its error output, up to the output limit.
    pub stderr: Vec<u8>,
    /// The end of its output beyond that limit, under [`Command::output_tail`](crate::Command::output_tail).
    pub stdout_tail: Vec<u8>,
    /// The same for its error output.
    pub stderr_tail: Vec<u8>,
    /// How many bytes of its output lay between the start and the tail.
    pub stdout_omitted: u64,
    /// The same for its error output.
    pub stderr_omitted: u64,
}
