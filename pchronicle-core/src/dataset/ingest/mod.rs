//! Adding Sources to a Dataset, and refreshing them.

mod bundles;
mod fetch;
mod overwrite;
mod pool;
mod rebuild;
mod refresh;
mod report;
mod staged;
mod survey;
mod worker;

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) use rebuild::Reread;
pub use report::{IngestReport, Obstacle, SetAside};

use super::error::Result;
use super::open::Dataset;
use super::progress::{Job, Observer, Progress};
use super::source::Source;
use crate::format::ReadOptions;

/// Each thread holds a few tens of MiB, so more than this must be asked for.
const DEFAULT_THREADS: usize = 4;

fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get).min(DEFAULT_THREADS)
}

/// An ingest, made by [`Dataset::ingest`]. Await it to run it, or spawn its `into_future()`.
///
/// Only new, changed and grown Sources are read, and those whose format has another
/// [version](crate::format::SourceFormat::version). One that has gone keeps its rows. One that
/// cannot be read is set aside and named in the [`IngestReport`], and the others go in.
/// Dropping the future stops the work, and leaves nothing half done.
#[must_use = "nothing happens until it is awaited"]
pub struct Ingest {
    dataset: Dataset,
    paths: Vec<PathBuf>,
    sources: Vec<Box<dyn Source>>,
    options: ReadOptions,
    threads: usize,
    strict: bool,
    observer: Option<Observer>,
}

impl Dataset {
    /// Prepares to add Sources, or to refresh those that have changed.
    pub fn ingest(&self) -> Ingest {
        Ingest {
            dataset: self.clone(),
            paths: Vec::new(),
            sources: Vec::new(),
            options: ReadOptions::default(),
            threads: default_threads(),
            strict: false,
            observer: None,
        }
    }
}

impl Ingest {
    /// Adds a file, a Run Bundle, or a folder that holds any number of either.
    ///
    /// In an agent's own folder, such as `~/.codex`, its settings and credentials are not opened.
    /// A Bundle brings its canonical events and its Effects. A Run that was also captured counts once.
    pub fn path(self, path: impl Into<PathBuf>) -> Self {
        self.paths([path])
    }

    /// Adds several [paths](Self::path).
    pub fn paths(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.paths.extend(paths.into_iter().map(Into::into));
        self
    }

    /// Adds any other Source, such as an [`ObjectSource`](crate::source::ObjectSource) or one of the host's.
    pub fn source(mut self, source: impl Source + 'static) -> Self {
        self.sources.push(Box::new(source));
        self
    }

    /// Sets the readers' limits, or a format to use without detection.
    pub fn read_options(mut self, options: ReadOptions) -> Self {
        self.options = options;
        self
    }

    /// Sets how many threads parse. The default is one for each core, up to four.
    pub fn threads(mut self, threads: NonZero<usize>) -> Self {
        self.threads = threads.get();
        self
    }

    /// Fails with [`Error::Unreadable`](crate::Error::Unreadable), and changes nothing,
    /// in place of setting a Source aside.
    pub fn strict(mut self) -> Self {
        self.strict = true;
        self
    }

    /// Calls `observer` as the work advances, from the threads that do it.
    pub fn on_progress(mut self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.observer = Some(Arc::new(observer));
        self
    }
}

impl IntoFuture for Ingest {
    type Output = Result<IngestReport>;
    type IntoFuture = Job<IngestReport>;

    fn into_future(mut self) -> Self::IntoFuture {
        let observer = self.observer.take();
        let mut job = Job::new(move |meter| refresh::run(&self, meter));
        job.observer = observer;
        job
    }
}

impl fmt::Debug for Ingest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources: Vec<_> = self.sources.iter().map(|source| source.name()).collect();
        f.debug_struct("Ingest").field("paths", &self.paths).field("sources", &sources).finish_non_exhaustive()
    }
}
