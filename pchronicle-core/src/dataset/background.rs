//! Runs storage work on threads of its own.
//!
//! Parsing, encoding and committing are written as blocking code. On its own thread such work
//! never stalls the host's runtime, cannot starve the runtime's blocking pool (which its own reads
//! need), and is not torn in mid-commit when the caller drops a future.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread::{self, Scope, ScopedJoinHandle};

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::error::{Error, Result};

/// Starts `work` on a new thread from which [`wait`] may be called.
pub(crate) fn detach(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let runtime = Handle::try_current().map_err(Error::internal)?;
    let thread = thread::Builder::new().name("pchronicle".into());
    let started = thread.spawn(move || {
        let _context = runtime.enter();
        work();
    });
    started.map(drop).map_err(Error::internal)
}

/// Runs `work` on a new thread and resolves to its result.
pub(crate) async fn run<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, result) = oneshot::channel();
    detach(move || drop(done.send(catch_unwind(AssertUnwindSafe(work)))))?;
    let result = result.await.map_err(Error::internal)?;
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Blocks a background thread on a future.
pub(crate) fn wait<F: Future>(future: F) -> F::Output {
    Handle::current().block_on(future)
}

/// Starts a helper of a background thread.
pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    let runtime = Handle::current();
    scope.spawn(move || {
        let _context = runtime.enter();
        work()
    })
}

/// Applies `work` to each item on a thread of its own. For a handful of items.
pub(crate) fn each<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    thread::scope(|scope| {
        let start = |item| spawn(scope, move || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let join = |thread: ScopedJoinHandle<'_, _>| thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        threads.into_iter().map(join).collect()
    })
}

pub(crate) use bundle::internal::lock;
