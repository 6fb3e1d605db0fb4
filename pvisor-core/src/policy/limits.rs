//! What a Run may consume.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

/// What a Run may consume. Reaching a limit ends the Run, and its outcome names the limit.
///
/// A cgroup holds a limit where the host can make one. Elsewhere usage is sampled, with an rlimit on
/// each process as a backstop. The Evidence says which it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Wall-clock time, from the Attempt's start.
    pub time: Option<Duration>,
    /// Bytes of memory, for all processes together.
    pub memory: Option<u64>,
    /// Processes and threads at one time. Each command after the first that runs at once costs one more.
    pub processes: Option<u64>,
    /// Processor time, for all processes together.
    pub cpu_time: Option<Duration>,
    /// How many processors' worth of time the Run gets. It is slowed down, not ended. This needs a cgroup.
    pub cpus: Option<f64>,
    /// The size of the staged changes. It is sampled, and checked after every command.
    pub staged_bytes: Option<u64>,
    /// A delegated cgroup v2 folder in which to make the Run's own. The default is the host's cgroup.
    pub cgroup: Option<PathBuf>,
}

impl Limits {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`time`](Self#structfield.time).
    #[must_use]
    pub fn time(self, most: Duration) -> Self {
        Self { time: Some(most), ..self }
    }

    /// Sets [`memory`](Self#structfield.memory).
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Sets [`processes`](Self#structfield.processes).
    #[must_use]
    pub fn processes(self, most: u64) -> Self {
        Self { processes: Some(most), ..self }
    }

    /// Sets [`cpu_time`](Self#structfield.cpu_time).
    #[must_use]
    pub fn cpu_time(self, most: Duration) -> Self {
        Self { cpu_time: Some(most), ..self }
    }

    /// Sets [`cpus`](Self#structfield.cpus).
    #[must_use]
    pub fn cpus(self, share: f64) -> Self {
        Self { cpus: Some(share), ..self }
    }

    /// Sets [`staged_bytes`](Self#structfield.staged_bytes).
    #[must_use]
    pub fn staged_bytes(self, bytes: u64) -> Self {
        Self { staged_bytes: Some(bytes), ..self }
    }

    /// Sets [`cgroup`](Self#structfield.cgroup).
    #[must_use]
    pub fn cgroup(self, folder: impl Into<PathBuf>) -> Self {
        Self { cgroup: Some(folder.into()), ..self }
    }

    /// The name of a limit that is higher here than in `other`.
    pub(crate) fn higher_than(&self, other: &Self) -> Option<&'static str> {
        fn higher<T: PartialOrd>(ours: Option<T>, theirs: Option<T>) -> bool {
            theirs.is_some_and(|theirs| ours.is_none_or(|ours| ours > theirs))
        }
        [
            ("time", higher(self.time, other.time)),
            ("memory", higher(self.memory, other.memory)),
            ("processes", higher(self.processes, other.processes)),
            ("cpu_time", higher(self.cpu_time, other.cpu_time)),
            ("cpus", higher(self.cpus, other.cpus)),
            ("staged_bytes", higher(self.staged_bytes, other.staged_bytes)),
        ]
        .into_iter()
        .find_map(|(name, higher)| higher.then_some(name))
    }
}
