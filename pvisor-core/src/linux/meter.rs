//! Holding a boundary to its limits on memory, processes and processor time.

use std::{io, os::fd::OwnedFd, time::Duration};

use bundle::Limit;

use super::{
    cgroup::{Group, Groups},
    memory, procfs,
    script::{Script, call},
};
use crate::{
    Error, Result,
    executor::{Plan, ResourceUsage},
    policy::Limits,
};

/// The init, one keeper and, without namespaces, the watcher are not the agent's.
const OWN_PROCESSES: u64 = 2;

#[derive(Debug)]
pub(super) struct Meter {
    limits: Limits,
    init: u32,
    own_processes: u64,
    groups: Option<Groups>,
    /// For each limit that a cgroup holds, that group's index.
    memory: Option<usize>,
    processes: Option<usize>,
    cpu_time: Option<usize>,
    /// Filesystems whose contents count as memory.
    pub(super) in_memory: Vec<OwnedFd>,
    /// How each limit is held, for the Evidence.
    pub(super) notes: Vec<String>,
}

/// What the boundary's processes use, as far as /proc shows.
#[derive(Default)]
struct Sample {
    /// Each with its parent.
    processes: Vec<(i32, i32)>,
    tasks: u64,
    cpu_time: Duration,
}

impl Meter {
    /// Puts the init into cgroups, and adds an rlimit to `script` for each limit that gets none.
    pub(super) fn install(plan: &Plan, init: u32, in_namespaces: bool, script: &mut Script<'_>) -> Result<Self> {
        let limits = &plan.limits;
        let own_processes = OWN_PROCESSES + u64::from(!in_namespaces);
        let (memory, processes, cpu_time, notes) = (None, None, None, Vec::new());
        let mut meter = Self {
            limits: limits.clone(),
            init,
            own_processes,
            groups: None,
            in_memory: Vec::new(),
            memory,
            processes,
            cpu_time,
            notes,
        };
        if limits.memory.or(limits.processes).is_none() && limits.cpu_time.is_none() && limits.cpus.is_none() {
            return Ok(meter);
        }
        let mut groups = Groups::new(&plan.scratch, limits.cgroup.as_deref());
        script.step("setting the limits", None);
        let mut rlimit = |resource: u32, most: u64| {
            // A hard limit cannot be raised, and one that is lower already is tighter than ours.
            let set = call!(script, SYS_prlimit64, 0, resource, &[most, most][..], 0);
            script.optional(set);
        };

        if let Some(bytes) = limits.memory {
            let joined = groups.join("memory", init, |group| limit_memory(group, bytes));
            meter.memory =
                meter.note(format!("memory of {bytes} bytes"), joined, "sampled, with RLIMIT_DATA on each process");
            if meter.memory.is_none() {
                rlimit(libc::RLIMIT_DATA as _, bytes);
            }
        }
        if let Some(most) = limits.processes {
            const MOST_PIDS: u64 = 1 << 22;
            let with_ours = most.saturating_add(own_processes).min(MOST_PIDS);
            let joined = groups.join("pids", init, |group| group.write("pids.max", with_ours));
            // RLIMIT_NPROC does not bind root, and outside a user namespace it counts the host's processes too.
            let backstop = in_namespaces && !rustix::process::getuid().is_root();
            let fallback = if backstop { "sampled, with RLIMIT_NPROC" } else { "sampled only" };
            meter.processes = meter.note(format!("{most} processes"), joined, fallback);
            if meter.processes.is_none() && backstop {
                // One over, so that a sample can see that the limit was passed.
                rlimit(libc::RLIMIT_NPROC as _, with_ours + 1);
            }
        }
        if let Some(most) = limits.cpu_time {
            let joined = groups.join("cpuacct", init, |group| time_used(group).map(drop));
            meter.cpu_time =
                meter.note(format!("processor time of {most:?}"), joined, "sampled, with RLIMIT_CPU on each process");
            if meter.cpu_time.is_none() {
                rlimit(libc::RLIMIT_CPU as _, most.as_secs().saturating_add(2));
            }
        }
        if let Some(cpus) = limits.cpus {
            let group = groups.join("cpu", init, |group| limit_cpus(group, cpus)).map_err(|cause| {
                Error::refused(
                    format!("a share of {cpus} processors needs a cgroup, and making one failed: {cause}"),
                    "name a delegated one with `Limits::cgroup`, or limit `cpu_time` instead",
                )
            })?;
            meter.note(format!("{cpus} processors"), Ok(group), "");
        }
        meter.groups = Some(groups);
        Ok(meter)
    }

    /// Notes how a limit is held, and returns its group if it got one.
    fn note(&mut self, limit: String, group: io::Result<usize>, otherwise: &str) -> Option<usize> {
        self.notes.push(match &group {
            Ok(_) => format!("limit on {limit}: held by a cgroup"),
            Err(cause) => format!("limit on {limit}: {otherwise} (no cgroup: {cause})"),
        });
        group.ok()
    }

    pub(super) fn samples_memory(&self) -> bool {
        self.limits.memory.is_some() && self.memory.is_none()
    }

    pub(super) fn usage(&self) -> ResourceUsage {
        let Some(groups) = &self.groups else { return ResourceUsage::new() };
        let sample = std::cell::LazyCell::new(|| sample(self.init));
        let counted = |index: usize, v1: &str, v2: &str, key: &str| {
            let group = groups.get(index);
            group.read(if group.is_v2 { v2 } else { v1 }, key).is_ok_and(|times| times > 0)
        };
        let memory = self.limits.memory.is_some_and(|most| match self.memory {
            Some(group) => counted(group, "memory.oom_control", "memory.events", "oom_kill "),
            None => memory::exceeds(most, &sample.processes, &self.in_memory),
        });
        let processes = self.limits.processes.is_some_and(|most| match self.processes {
            Some(group) => counted(group, "pids.events", "pids.events", "max "),
            None => sample.tasks.saturating_sub(self.own_processes) > most,
        });
        let cpu_time = self.limits.cpu_time.map(|_| {
            self.cpu_time.and_then(|group| time_used(groups.get(group)).ok()).unwrap_or_else(|| sample.cpu_time)
        });
        let time = cpu_time > self.limits.cpu_time;
        let limits = [(memory, Limit::Memory), (processes, Limit::Processes), (time, Limit::CpuTime)];
        ResourceUsage { exceeded: limits.into_iter().find_map(|(exceeded, limit)| exceeded.then_some(limit)), cpu_time }
    }
}

fn limit_memory(group: &Group, bytes: u64) -> io::Result<()> {
    let (memory, swap) = if group.is_v2 {
        ("memory.max", ("memory.swap.max", 0))
    } else {
        ("memory.limit_in_bytes", ("memory.memsw.limit_in_bytes", bytes))
    };
    group.write(memory, bytes)?;
    match group.write(swap.0, swap.1) {
        // Swap is not accounted there.
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::Unsupported) => Ok(()),
        written => written,
    }
}

fn limit_cpus(group: &Group, cpus: f64) -> io::Result<()> {
    const PERIOD_MICROS: f64 = 100_000.0;
    let quota = (cpus * PERIOD_MICROS) as u64;
    if group.is_v2 {
        group.write("cpu.max", format!("{quota} {PERIOD_MICROS}"))
    } else {
        group.write("cpu.cfs_quota_us", quota)
    }
}

fn time_used(group: &Group) -> io::Result<Duration> {
    if group.is_v2 {
        group.read("cpu.stat", "usage_usec ").map(Duration::from_micros)
    } else {
        group.read("cpuacct.usage", "").map(Duration::from_nanos)
    }
}

/// Sums over a process and its descendants. Those that have ended count in their parents' times.
fn sample(top: u32) -> Sample {
    let (mut usage, mut ticks) = (Sample::default(), 0);
    let mut pending = vec![top.cast_signed()];
    while let Some(pid) = pending.pop() {
        let Some(stat) = procfs::stat(pid) else { continue };
        ticks += stat.ticks;
        usage.tasks += stat.threads;
        usage.processes.push((pid, stat.parent));
        pending.extend(procfs::children(pid));
    }
    usage.cpu_time = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    usage
}
