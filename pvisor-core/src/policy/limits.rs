//! What a Run may consume.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// What a Run may consume. Reaching a limit ends the Run, and its outcome names the limit.
///
/// A cgroup holds a limit where the host can make one. Elsewhere usage is sampled, with an rlimit on
/// each process as a backstop. The Evidence says which it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub(crate) time: Option<Duration>,
    pub(crate) memory: Option<u64>,
    pub(crate) processes: Option<u64>,
    pub(crate) cpu_time: Option<Duration>,
    pub(crate) cpus: Option<f64>,
    pub(crate) staged_bytes: Option<u64>,
    pub(crate) cgroup: Option<PathBuf>,
}

impl Limits {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Wall-clock time, from the Attempt's start.
    #[must_use]
    pub fn time(self, most: Duration) -> Self {
        Self { time: Some(most), ..self }
    }

    /// Bytes of memory, for all processes together.
    #[must_use]
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Processes and threads at one time. Each command after the first that runs at once costs one more.
    #[must_use]
    pub fn processes(self, most: u64) -> Self {
        Self { processes: Some(most), ..self }
    }

    /// Processor time, for all processes together.
    #[must_use]
    pub fn cpu_time(self, most: Duration) -> Self {
        Self { cpu_time: Some(most), ..self }
    }

    /// How many processors' worth of time the Run gets. It is slowed down, not ended. This needs a cgroup.
    #[must_use]
    pub fn cpus(self, share: f64) -> Self {
        Self { cpus: Some(share), ..self }
    }

    /// The size of the staged changes. It is sampled, and checked after every command.
    #[must_use]
    pub fn staged_bytes(self, bytes: u64) -> Self {
        Self { staged_bytes: Some(bytes), ..self }
    }

    /// A delegated cgroup v2 folder in which to make the Run's own. The default is the host's cgroup.
    #[must_use]
    pub fn cgroup(self, folder: impl Into<PathBuf>) -> Self {
        Self { cgroup: Some(folder.into()), ..self }
    }

    /// What [`time`](Self::time) set.
    pub fn get_time(&self) -> Option<Duration> {
        self.time
    }

    /// What [`memory`](Self::memory) set.
    pub fn get_memory(&self) -> Option<u64> {
        self.memory
    }

    /// What [`processes`](Self::processes) set.
    pub fn get_processes(&self) -> Option<u64> {
        self.processes
    }

    /// What [`cpu_time`](Self::cpu_time) set.
    pub fn get_cpu_time(&self) -> Option<Duration> {
        self.cpu_time
    }

    /// What [`cpus`](Self::cpus) set.
    pub fn get_cpus(&self) -> Option<f64> {
        self.cpus
    }

    /// What [`staged_bytes`](Self::staged_bytes) set.
    pub fn get_staged_bytes(&self) -> Option<u64> {
        self.staged_bytes
    }

    /// What [`cgroup`](Self::cgroup) set.
    pub fn get_cgroup(&self) -> Option<&Path> {
        self.cgroup.as_deref()
    }

    /// These limits, and those of `earlier` that they leave unset.
    pub(super) fn or(self, earlier: Self) -> Self {
        Self {
            time: self.time.or(earlier.time),
            memory: self.memory.or(earlier.memory),
            processes: self.processes.or(earlier.processes),
            cpu_time: self.cpu_time.or(earlier.cpu_time),
            cpus: self.cpus.or(earlier.cpus),
            staged_bytes: self.staged_bytes.or(earlier.staged_bytes),
            cgroup: self.cgroup.or(earlier.cgroup),
        }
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
