//! One thread's share of an ingest: items in, files out.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bundle::Digest;

use super::fetch::{Fetched, Steadiness, Tee, fetch, steadiness};
use super::report::{Failure, Obstacle};
use super::staged::Staged;
use crate::dataset::catalog::{Entry, SourceStatus, reader_of};
use crate::dataset::encode::{Encoder, TableEncoder};
use crate::dataset::error::{Error, Missing, Result};
use crate::dataset::id::SourceId;
use crate::dataset::manifest::Manifest;
use crate::dataset::pin::pin;
use crate::dataset::progress::Meter;
use crate::dataset::source::{Source, SourceItem};
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;
use crate::format::{FileRole, ReadOptions, ReadReport, Registry};

/// How often an item that changes under the reader is read.
const TRIES: usize = 3;

/// An item that has to be read.
pub(super) struct Task<'a> {
    pub(super) source: &'a dyn Source,
    pub(super) item: SourceItem,
    pub(super) id: SourceId,
    /// What its place says of it, unless it was named outright.
    pub(super) role: Option<FileRole>,
    /// What the Dataset held for it when the ingest began.
    pub(super) prior: Option<Arc<Entry>>,
}

pub(super) enum Outcome {
    /// It has new rows, which replace all its old ones.
    Read(Entry),
    /// It keeps the rows that it has, and only its entry is new.
    Noted(Entry),
    /// Its entry stands.
    Same,
    /// It turned out to be a side file, and gets no entry.
    Side,
}

pub(super) struct Settings<'a> {
    pub(super) writer: &'a Writer,
    pub(super) formats: &'a Registry,
    pub(super) options: ReadOptions,
    /// Names the formats and options, so that a Source that was set aside gets another chance with others.
    pub(super) attempt: String,
    /// Whether the items are pinned bytes that are read again.
    pub(super) rebuilding: bool,
    /// The number of the commit after the one that the work began on.
    pub(super) sequence: u64,
    pub(super) meter: &'a Meter,
}

pub(super) struct Worker<'a> {
    settings: &'a Settings<'a>,
    encoder: Encoder<'a>,
    /// The files of the items that were too large to share any.
    large: Manifest,
}

type Attempt<T> = Result<Result<T, Failure>>;

/// Hands a Source's failure to the caller, as `?` does the Dataset's.
macro_rules! attempt {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(failure) => return Ok(Err(failure.into())),
        }
    };
}

fn torn() -> Failure {
    Failure::new(Obstacle::Unsteady, "it kept changing while it was read")
}

impl<'a> Worker<'a> {
    pub(super) fn new(settings: &'a Settings<'a>) -> Self {
        Self { settings, encoder: Encoder::new(settings.writer), large: Manifest::default() }
    }

    pub(super) fn finish(mut self) -> Result<Manifest> {
        self.large.append(self.encoder.finish()?);
        Ok(self.large)
    }

    pub(super) fn process(&mut self, task: &Task<'a>, fetched: io::Result<Fetched<'a>>) -> Result<Outcome> {
        let mut result = self.try_once(task, fetched)?;
        for _ in 1..TRIES {
            if result.as_ref().is_err_and(|failure| failure.obstacle == Obstacle::Unsteady) {
                result = self.try_once(task, fetch(task.source, &task.item))?;
            }
        }
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(failure)
                if task.role.is_some_and(|role| failure.is_expected_of(role))
                    && task.prior.as_ref().is_none_or(|prior| prior.info.status == SourceStatus::SetAside) =>
            {
                Outcome::Side
            }
            Err(failure) => self.set_aside(task, failure)?,
        };
        match outcome {
            Outcome::Noted(entry) if task.prior.as_deref() == Some(&entry) => Ok(Outcome::Same),
            Outcome::Read(ref entry) | Outcome::Noted(ref entry) => entry.write(&mut self.encoder).map(|()| outcome),
            Outcome::Same | Outcome::Side => Ok(outcome),
        }
    }

    /// The prior entry under a new version, if it is of these very bytes.
    fn unchanged(&self, task: &Task<'_>, digest: Digest, version: &Option<String>) -> Option<Outcome> {
        let prior =
            task.prior.as_deref().filter(|prior| !self.settings.rebuilding && self.settings.would_agree(prior))?;
        let same = prior.info.digest == Some(digest) && prior.info.status != SourceStatus::Stale;
        same.then(|| Outcome::Noted(Entry { version: version.clone(), ..prior.clone() }))
    }

    fn try_once(&mut self, task: &Task<'a>, fetched: io::Result<Fetched<'a>>) -> Attempt<Outcome> {
        match attempt!(fetched) {
            Fetched::Whole(_, _, Steadiness::Torn) => Ok(Err(torn())),
            Fetched::Whole(bytes, digest, Steadiness::Steady(version)) => {
                self.settings.meter.advance(task.item.bytes.unwrap_or(1))?;
                if let Some(outcome) = self.unchanged(task, digest, &version) {
                    return Ok(Ok(outcome));
                }
                let (report, rows) = attempt!(self.parse(task, &bytes[..])?);
                pin(self.encoder.table(Table::Originals), task.id, 0, &bytes)?;
                self.accept(task, &report, rows, bytes.len() as u64, digest, version).map(Ok)
            }
            Fetched::Stream(reader) => self.try_stream(task, reader),
        }
    }

    fn try_stream(&mut self, task: &Task<'a>, mut reader: Box<dyn Read + Send + 'a>) -> Attempt<Outcome> {
        let Settings { writer, meter, rebuilding, .. } = *self.settings;
        // Hashing is ten times faster than parsing, so it pays to look whether it was only touched.
        let same_size =
            task.prior.as_ref().and_then(|prior| prior.info.bytes).filter(|size| task.item.bytes == Some(*size));
        if let Some(size) = same_size.filter(|_| !rebuilding) {
            let digest = attempt!(Digest::of_reader(reader));
            if let Steadiness::Steady(version) = attempt!(steadiness(task.source, &task.item, size, digest))
                && let Some(outcome) = self.unchanged(task, digest, &version)
            {
                return meter.advance(size).map(|()| Ok(outcome));
            }
            reader = attempt!(task.source.open(&task.item));
        }
        let mut tee = Tee::new(reader, task.id, TableEncoder::new(writer, Table::Originals), meter);
        let parsed =
            self.parse(task, &mut tee)?.and_then(|parsed| Ok(io::copy(&mut tee, &mut io::sink()).map(|_| parsed)?));
        if let Some(failure) = tee.failure {
            return Err(failure);
        }
        let (size, digest) = (tee.hasher.count(), Digest::from_bytes(tee.hasher.finalize().into()));
        let Steadiness::Steady(version) = attempt!(steadiness(task.source, &task.item, size, digest)) else {
            return Ok(Err(torn()));
        };
        let (report, rows) = attempt!(parsed);
        if let Some(outcome) = self.unchanged(task, digest, &version) {
            return Ok(Ok(outcome));
        }
        self.large.files_mut(Table::Originals).extend(tee.originals.finish()?);
        self.accept(task, &report, rows, size, digest, version).map(Ok)
    }

    fn parse(&self, task: &Task<'_>, reader: impl Read) -> Attempt<(ReadReport, Staged<'a>)> {
        let Settings { writer, formats, options, rebuilding, .. } = self.settings;
        let earlier = task.prior.as_ref().and_then(|prior| prior.info.format.as_ref());
        let forced = earlier.filter(|name| *rebuilding && formats.get(name).is_some());
        let forced = forced.map(|name| options.clone().format(name));
        let mut rows = Staged::new(writer, task.id);
        let mut failure = None;
        let sink = |item| match rows.push(item) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => {
                failure = Some(error);
                ControlFlow::Break(())
            }
        };
        // A host's format that panics on one file must not cost the others.
        let read = || formats.read(&task.item.path, reader, forced.as_ref().unwrap_or(options), sink);
        let report = catch_unwind(AssertUnwindSafe(read));
        if let Some(failure) = failure {
            return Err(failure);
        }
        let report = attempt!(report.map_err(|_| Failure::new(Obstacle::Malformed, "its format's reader panicked")));
        Ok(Ok((attempt!(report), rows)))
    }

    fn accept(
        &mut self,
        task: &Task<'_>,
        report: &ReadReport,
        rows: Staged<'a>,
        bytes: u64,
        digest: Digest,
        version: Option<String>,
    ) -> Result<Outcome> {
        let status = if report.errors > 0 { SourceStatus::Partial } else { SourceStatus::Ok };
        let mut entry = Entry::new(task.id, task.item.path.clone(), status);
        (entry.info.format, entry.info.digest, entry.info.bytes) =
            (Some(report.format.into()), Some(digest), Some(bytes));
        let reader = self.settings.formats.get(report.format).map(reader_of).unwrap_or_default();
        rows.release(&mut self.encoder, &mut self.large, &reader)?;
        (entry.reader, entry.version) = (Some(reader.clone()), version);
        let prior = task.prior.as_ref().filter(|prior| prior.info.status != SourceStatus::SetAside);
        entry.arrived = prior.map_or(Some(self.settings.sequence), |prior| prior.arrived);
        if let Some(prior) = task.prior.as_ref().filter(|_| self.settings.rebuilding) {
            (entry.reader, entry.version) = (Some(prior.next_reader(&reader)), prior.version.clone());
            if matches!(prior.info.status, SourceStatus::Stale | SourceStatus::Replaced) {
                (entry.info.status, entry.info.reason) = (prior.info.status, prior.info.reason.clone());
            }
        }
        Ok(Outcome::Read(entry))
    }

    fn set_aside(&mut self, task: &Task<'_>, failure: Failure) -> Result<Outcome> {
        if self.settings.rebuilding {
            let format = task.prior.as_ref().and_then(|prior| prior.info.format.as_ref());
            if let Some(name) = format.filter(|name| self.settings.formats.get(name).is_none()) {
                return Err(Error::not_found(Missing::Format, name));
            }
            let reason = format!("{} cannot be rebuilt: {}", task.item.path, failure.reason());
            return Err(Error::invalid("formats", reason));
        }
        let version = task.item.version.as_ref().filter(|_| !failure.obstacle.is_transient());
        let version = version.map(|version| self.settings.failed_version(version));
        // The rows of the last good version outlive a file that breaks, as they do one that is deleted.
        if let Some(prior) = task.prior.as_deref().filter(|prior| prior.info.status != SourceStatus::SetAside) {
            let mut entry = Entry { version, ..prior.clone() };
            (entry.info.status, entry.info.reason) = (SourceStatus::Stale, Some(failure.reason()));
            return Ok(Outcome::Noted(entry));
        }
        let entry = Entry { version, ..failure.entry(task.id, &task.item.path) };
        if task.prior.as_deref() == Some(&entry) {
            return Ok(Outcome::Same);
        }
        self.encoder.diagnostic(task.id, &failure.diagnostic(&task.item.path))?;
        Ok(Outcome::Read(entry))
    }
}

impl Settings<'_> {
    /// Whether the same bytes would again be read in the format that `prior` has, and by the same version of it.
    pub(super) fn would_agree(&self, prior: &Entry) -> bool {
        let format = prior.info.format.as_ref().and_then(|name| self.formats.get(name));
        (self.options.format.is_none() || self.options.format == prior.info.format)
            && format.is_none_or(|format| prior.was_read_by(&reader_of(format)))
    }

    /// The version that is noted for bytes that could not be read.
    pub(super) fn failed_version(&self, version: &str) -> String {
        format!("{version} {}", self.attempt)
    }
}
