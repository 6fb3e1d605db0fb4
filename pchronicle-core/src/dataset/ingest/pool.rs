//! Spreading an ingest's items over threads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread;

use super::fetch::fetch;
use super::worker::{Outcome, Settings, Task, Worker};
use crate::dataset::background::{self, lock};
use crate::dataset::error::Result;
use crate::dataset::manifest::Manifest;

/// Less work than this is not worth a thread's own set of files.
const BYTES_PER_THREAD: u64 = 2 << 20;
const MOST_READ_AHEAD: usize = 32;

/// Reads every task. Returns their files, and their outcomes in the order of the tasks.
pub(super) fn read_all(
    settings: &Settings<'_>,
    tasks: &[Task<'_>],
    threads: usize,
) -> Result<(Manifest, Vec<Outcome>)> {
    let bytes = tasks.iter().map(|task| task.item.bytes.unwrap_or(64 << 10)).fold(0, u64::saturating_add);
    let threads = threads.min(tasks.len()).min(1 + (bytes / BYTES_PER_THREAD) as usize);
    let ahead = tasks.iter().map(|task| task.source.read_ahead()).max().unwrap_or_default();
    let (next, failed) = (AtomicUsize::new(0), AtomicBool::new(false));
    let fetch_next = || {
        let at = next.fetch_add(1, Ordering::Relaxed);
        let task = tasks.get(at).filter(|_| !failed.load(Ordering::Relaxed))?;
        Some((at, fetch(task.source, &task.item)))
    };
    let shares = thread::scope(|scope| {
        let (sender, receiver) = sync_channel(0);
        for _ in 0..ahead.min(MOST_READ_AHEAD).min(tasks.len()) {
            let sender = sender.clone();
            background::spawn(scope, move || {
                std::iter::from_fn(fetch_next).all(|fetched| sender.send(fetched).is_ok())
            });
        }
        drop(sender);
        let receiver = Mutex::new(receiver);
        let take = || if ahead > 0 { lock(&receiver).recv().ok() } else { fetch_next() };
        background::each(0..threads, |_| {
            let mut worker = Worker::new(settings);
            let outcomes = std::iter::from_fn(take).map(|(at, fetched)| Ok((at, worker.process(&tasks[at], fetched)?)));
            let outcomes =
                outcomes.collect::<Result<Vec<_>>>().inspect_err(|_| failed.store(true, Ordering::Relaxed))?;
            Ok((worker.finish()?, outcomes))
        })
    })?;
    let (mut files, mut outcomes) = (Manifest::default(), Vec::new());
    for (manifest, share) in shares {
        files.append(manifest);
        outcomes.extend(share);
    }
    outcomes.sort_unstable_by_key(|(at, _)| *at);
    Ok((files, outcomes.into_iter().map(|(_, outcome)| outcome).collect()))
}
