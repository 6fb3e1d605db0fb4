//! What the benchmarks share: samples taken in turn with a peer's, and a line per ratio.

use std::{
    future::Future,
    path::PathBuf,
    time::{Duration, Instant},
};

/// The result of anything that a benchmark does.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Timings of one contender. Take them in turn with the peer's, so that noise hits both.
#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<Duration>);

impl Samples {
    /// Adds one timing.
    pub fn push(&mut self, sample: Duration) {
        self.0.push(sample);
    }

    /// Runs `work` and adds its time.
    pub async fn time<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let start = Instant::now();
        let value = work.await?;
        self.push(start.elapsed());
        Ok(value)
    }

    /// The median in milliseconds, or NaN without samples.
    pub fn median_ms(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_unstable();
        sorted.get(sorted.len() / 2).map_or(f64::NAN, |median| median.as_secs_f64() * 1e3)
    }
}

/// What the ratio of our figure to the peer's should be.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// No more than this.
    AtMost(f64),
    /// No less than this.
    AtLeast(f64),
    /// The figure is only reported.
    None,
}

/// Prints our figure, the peer's, their ratio and whether it meets the target.
pub fn report(case: &str, unit: &str, ours: f64, (peer, theirs): (&str, f64), target: Target) {
    let ratio = ours / theirs;
    let verdict = |met: bool, bound: &str, limit: f64| {
        format!(" (target: {bound} {limit:.2}, {})", if met { "met" } else { "MISSED" })
    };
    let verdict = match target {
        Target::AtMost(limit) => verdict(ratio <= limit, "at most", limit),
        Target::AtLeast(limit) => verdict(ratio >= limit, "at least", limit),
        Target::None => String::new(),
    };
    println!("{case}: {ours:.3} {unit}; {peer}: {theirs:.3} {unit}; ratio {ratio:.3}{verdict}");
}

/// Whether the command line selects this case. With no names, all are selected.
pub fn selected(case: &str) -> bool {
    let names: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    names.is_empty() || names.iter().any(|name| case.contains(name.as_str()))
}

/// Finds a peer's program on `PATH`. A benchmark without its peer fails, and does not skip.
pub fn peer(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file());
    found.ok_or_else(|| format!("`{program}` is not on PATH; docs/benchmarks.md says how to install the peers").into())
}

/// A `kB` figure of this process's status, such as `VmRSS` or `VmHWM`, in MiB.
pub fn memory_mib(field: &str) -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib: f64 = line.ok_or("no such field")?.trim().trim_end_matches("kB").trim().parse()?;
    Ok(kib / 1024.0)
}
