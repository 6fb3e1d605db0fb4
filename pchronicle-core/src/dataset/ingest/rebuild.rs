//! Making the tables afresh from what is pinned.

use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use super::refresh::{merge, total_bytes};
use super::worker::{Outcome, Settings, Task};
use super::{default_threads, pool};
use crate::dataset::background::lock;
use crate::dataset::catalog::{EVENTS, Entry};
use crate::dataset::error::{Error, Result};
use crate::dataset::log::{Commit, SnapshotKind};
use crate::dataset::manifest::Manifest;
use crate::dataset::open::Dataset;
use crate::dataset::pin::Pinned;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::shared::Shared;
use crate::dataset::snapshot::Snapshot;
use crate::dataset::source::{Source, SourceItem};
use crate::dataset::table::Table;
use crate::dataset::writer::Writer;

impl Dataset {
    /// Publishes a Snapshot whose runs, steps and calls are made afresh from the pinned bytes and
    /// the canonical events, with today's formats. No Source is needed, and damage to the files
    /// of those three tables is repaired.
    pub fn rebuild(&self) -> Job<Snapshot> {
        let dataset = self.clone();
        Job::new(move |meter| rebuild(&dataset, meter))
    }
}

fn rebuild(dataset: &Dataset, meter: &Meter) -> Result<Snapshot> {
    let shared = &dataset.shared;
    let writer = Writer::begin(shared)?;
    let base = shared.head()?;
    let head = Reread::with(&writer, dataset, &base.snapshot.tables, meter, |reread| {
        writer.commit(|head, next| {
            let changed = reread.apply(head, next)?;
            shared.identify(&mut next.snapshot, SnapshotKind::Rebuild).map(|()| changed)
        })
    })?;
    Ok(Snapshot::new(dataset, &head, head.snapshot.clone()))
}

/// The rows that a Snapshot's pinned bytes give today.
pub(crate) struct Reread<'a> {
    settings: &'a Settings<'a>,
    base: &'a Manifest,
    tasks: &'a [Task<'a>],
    files: Manifest,
    outcomes: Vec<Outcome>,
}

impl Reread<'_> {
    /// The tables that are made afresh.
    pub(crate) const TABLES: [Table; 7] = [
        Table::Runs,
        Table::Steps,
        Table::ToolCalls,
        Table::Fingerprints,
        Table::RunCopies,
        Table::StepCopies,
        Table::ToolCallCopies,
    ];

    /// Reads the pinned Sources of `base`, and hands their rows to `then`.
    pub(crate) fn with<T>(
        writer: &Writer,
        dataset: &Dataset,
        base: &Manifest,
        meter: &Meter,
        then: impl FnOnce(&Reread<'_>) -> Result<T>,
    ) -> Result<T> {
        let (shared, failure) = (&*writer.shared, Mutex::default());
        let catalog = shared.catalog(base)?;
        let pinned = catalog.iter().filter(|entry| entry.is_pinned());
        let pins: Vec<_> = pinned.map(|entry| Pin { shared, manifest: base, entry, failure: &failure }).collect();
        let mut tasks: Vec<_> = pins.iter().map(Pin::task).collect();
        tasks.sort_unstable_by(|a, b| (&a.item.path, a.id).cmp(&(&b.item.path, b.id)));
        let formats = if tasks.is_empty() { &dataset.formats } else { dataset.registry()? };
        let options = crate::dataset::load::pinned_options().lossless(false);
        let settings =
            Settings { writer, formats, options, attempt: String::new(), rebuilding: true, sequence: 0, meter };
        meter.start(Phase::Reading, total_bytes(&tasks));
        let read = pool::read_all(&settings, &tasks, default_threads());
        let (files, outcomes) = read.map_err(|error| lock(&failure).take().unwrap_or(error))?;
        then(&Reread { settings: &settings, base, tasks: &tasks, files, outcomes })
    }

    /// Puts the rows in `next`, with a new projection of its captured Runs. Says whether there were any.
    pub(crate) fn apply(&self, head: &Commit, next: &mut Commit) -> Result<bool> {
        let Settings { writer, meter, .. } = *self.settings;
        let tables = &mut next.snapshot.tables;
        let catalog = writer.shared.catalog(tables)?;
        let captured: Vec<_> = catalog.iter().filter(|entry| entry.is(EVENTS)).cloned().collect();
        // Files whose every row is made afresh are dropped unopened, so that damage to them is repaired.
        let is_all_afresh = !catalog.iter().any(|entry| entry.has_lost_its_bytes());
        if is_all_afresh && tables.files(Table::Sources) == self.base.files(Table::Sources) {
            Self::TABLES.into_iter().for_each(|table| tables.files_mut(table).clear());
        }
        writer.reproject(tables, &captured, meter)?;
        let merged = merge(self.settings, head, next, &self.files, self.tasks, &self.outcomes)?;
        writer.tidy(&mut next.snapshot.tables, u64::MAX)?;
        Ok(merged.any || !captured.is_empty())
    }
}

/// One Source's pinned bytes, as a place to read from.
struct Pin<'a> {
    shared: &'a Shared,
    manifest: &'a Manifest,
    entry: &'a Arc<Entry>,
    failure: &'a Mutex<Option<Error>>,
}

impl Pin<'_> {
    fn task(&self) -> Task<'_> {
        let info = &self.entry.info;
        let item = SourceItem { path: info.path.clone(), version: Some(String::new()), bytes: info.bytes };
        Task { source: self, item, id: info.id, role: None, prior: Some(Arc::clone(self.entry)) }
    }
}

struct PinReader<'a>(Pinned, &'a Mutex<Option<Error>>);

impl Read for PinReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect_err(|_| *lock(self.1) = self.0.failure())
    }
}

impl Source for Pin<'_> {
    fn name(&self) -> String {
        self.shared.store.location.to_string()
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        Ok(vec![self.task().item])
    }

    fn open(&self, _: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        let pinned = Pinned::open(self.shared, self.manifest, self.entry.info.id, self.entry.info.digest);
        let pinned = pinned.inspect_err(|error| *lock(self.failure) = Some(error.clone()));
        Ok(Box::new(PinReader(pinned.map_err(io::Error::other)?, self.failure)))
    }

    fn version(&self, _: &SourceItem) -> io::Result<Option<String>> {
        Ok(Some(String::new()))
    }
}
