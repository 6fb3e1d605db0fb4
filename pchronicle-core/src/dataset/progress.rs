//! Watching and stopping long work.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use tokio::sync::watch;

use super::background::{self, lock};
use super::error::{Error, Result};

/// The part of a long operation that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Sources are being read. The unit is bytes.
    Reading,
    /// Runs are being edited or exported. The unit is runs.
    Writing,
    /// Stored files are being merged or rewritten. The unit is bytes.
    Rewriting,
    /// Successors are being made. The unit is Snapshots and Revisions.
    Erasing,
    /// Stored files are being checked. The unit is bytes, or files in checking a tombstone.
    Verifying,
    /// Stored files are being deleted. The unit is files.
    Deleting,
}

/// How far a long operation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub phase: Phase,
    /// How much of it is done. It only grows within a phase.
    pub done: u64,
    /// How much there is.
    pub total: u64,
}

/// A switch that stops the queries that were [given it](crate::Query::cancel), from any thread.
/// Clones share the switch. Other work stops when its [`Job`] is dropped.
#[derive(Clone, Debug, Default)]
pub struct Cancel(watch::Sender<bool>);

impl Cancel {
    /// A switch that is not set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the switch. The queries end with [`Error::Cancelled`].
    pub fn cancel(&self) {
        self.0.send_replace(true);
    }

    pub(crate) async fn cancelled(self) {
        // This holds a sender, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|set| *set).await;
    }
}

pub(crate) type Observer = Arc<dyn Fn(Progress) + Send + Sync>;

type Work<T> = Box<dyn FnOnce(&Meter) -> Result<T> + Send>;

/// A long operation: a future, which starts its work when it is first polled.
///
/// Dropping it stops the work at its next step, and leaves nothing half done.
#[must_use = "nothing happens until it is awaited"]
pub struct Job<T> {
    /// Taken when it starts.
    work: Option<Work<T>>,
    running: Option<BoxFuture<'static, Result<T>>>,
    pub(crate) observer: Option<Observer>,
}

impl<T> Job<T> {
    pub(crate) fn new(work: impl FnOnce(&Meter) -> Result<T> + Send + 'static) -> Self {
        Self { work: Some(Box::new(work)), running: None, observer: None }
    }

    /// Does the work here, as a part of another job.
    #[cfg(feature = "training")]
    pub(crate) fn run(self, meter: &Meter) -> Result<T> {
        self.work.ok_or_else(|| Error::internal("a job was started twice"))?(meter)
    }

    /// Calls `observer` as the work advances, from the threads that do it. Set it before the job starts.
    pub fn on_progress(mut self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.observer = Some(Arc::new(observer));
        self
    }
}

impl<T: Send + 'static> Future for Job<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(work) = self.work.take() {
            let meter = Meter::new(self.observer.take());
            self.running = Some(Box::pin(async move {
                let _attendance = Attendance(meter.abandoned.clone());
                background::run(move || work(&meter)).await
            }));
        }
        self.running.as_mut().map_or(Poll::Pending, |running| running.as_mut().poll(context))
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").finish_non_exhaustive()
    }
}

/// Tells the host how one operation goes, and tells the operation when nobody waits for it.
pub(crate) struct Meter {
    observer: Option<Observer>,
    progress: Mutex<Progress>,
    abandoned: Cancel,
}

/// Stops an operation when the future that waits for it is dropped.
struct Attendance(Cancel);

impl Drop for Attendance {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Meter {
    pub(crate) fn new(observer: Option<Observer>) -> Self {
        let progress = Mutex::new(Progress { phase: Phase::Reading, done: 0, total: 0 });
        Self { observer, progress, abandoned: Cancel::new() }
    }

    pub(crate) fn start(&self, phase: Phase, total: u64) {
        self.report(|progress| *progress = Progress { phase, done: 0, total });
    }

    /// Counts work done. This is where an abandoned operation ends.
    pub(crate) fn advance(&self, amount: u64) -> Result<()> {
        self.report(|progress| progress.done = progress.done.saturating_add(amount).min(progress.total));
        match *self.abandoned.0.borrow() {
            true => Err(Error::Cancelled),
            false => Ok(()),
        }
    }

    fn report(&self, change: impl FnOnce(&mut Progress)) {
        if let Some(observer) = &self.observer {
            let mut progress = lock(&self.progress);
            change(&mut progress);
            observer(*progress);
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
