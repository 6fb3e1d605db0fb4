//! Making the tables afresh from what is pinned.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};

use super::refresh::{merge, total_bytes};
use super::worker::{Settings, Task};
use super::{default_threads, pool};
use crate::dataset::background::lock;
use crate::dataset::catalog::{Catalog, EVENTS, Entry};
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::log::SnapshotKind;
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
    let manifest = &base.snapshot.tables;
    let pins = Pins { shared, manifest, catalog: shared.catalog(manifest)?, failure: Mutex::default() };
    let task = |entry: &Arc<Entry>| {
        let item = SourceItem { path: entry.info.path.clone(), version: Some(String::new()), bytes: entry.info.bytes };
        Task { source: &pins, item, id: entry.info.id, role: None, prior: Some(Arc::clone(entry)) }
    };
    let mut tasks: Vec<_> = pins.catalog.iter().filter(|entry| entry.is_pinned()).map(task).collect();
    tasks.sort_unstable_by(|a, b| a.item.path.cmp(&b.item.path));
    let formats = if tasks.is_empty() { &dataset.formats } else { dataset.registry()? };
    let options = crate::dataset::load::pinned_options().lossless(false);
    let settings = Settings { writer: &writer, formats, options, attempt: String::new(), rebuilding: true, meter };
    meter.start(Phase::Reading, total_bytes(&tasks));
    let read = pool::read_all(&settings, &tasks, default_threads());
    let (files, outcomes) = read.map_err(|error| lock(&pins.failure).take().unwrap_or(error))?;

    let head = writer.commit(|head, next| {
        let catalog = shared.catalog(&head.snapshot.tables)?;
        let captured: Vec<_> = catalog.iter().filter(|entry| entry.is(EVENTS)).cloned().collect();
        // Files whose every row is made afresh are dropped unopened, so that damage to them is repaired.
        if head.snapshot.tables.files(Table::Sources) == manifest.files(Table::Sources) {
            for table in [Table::Runs, Table::Steps, Table::ToolCalls] {
                next.snapshot.tables.files_mut(table).clear();
            }
        }
        writer.reproject(&mut next.snapshot.tables, &captured, meter)?;
        let merged = merge(&settings, head, next, &files, &tasks, &outcomes, &mut BTreeSet::new())?;
        writer.tidy(&mut next.snapshot.tables, u64::MAX)?;
        shared.identify(&mut next.snapshot, SnapshotKind::Rebuild)?;
        Ok(merged || !captured.is_empty())
    })?;
    Ok(Snapshot::new(dataset, &head, head.snapshot.clone()))
}

/// A Snapshot's pinned bytes, as a Source.
struct Pins<'a> {
    shared: &'a Shared,
    manifest: &'a Manifest,
    catalog: Catalog,
    failure: Mutex<Option<Error>>,
}

struct PinReader<'a>(Pinned, &'a Mutex<Option<Error>>);

impl Read for PinReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect_err(|_| *lock(self.1) = self.0.failure())
    }
}

impl Source for Pins<'_> {
    fn name(&self) -> String {
        self.shared.store.location.to_string()
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        Ok(self
            .catalog
            .iter()
            .filter(|entry| entry.is_pinned())
            .map(|entry| SourceItem::new(&entry.info.path))
            .collect())
    }

    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        let entry = self.catalog.get(SourceId::of_path(&item.path)).ok_or(io::ErrorKind::NotFound)?;
        let pinned = Pinned::open(self.shared, self.manifest, entry.info.id, entry.info.digest);
        let pinned = pinned.inspect_err(|error| *lock(&self.failure) = Some(error.clone()));
        Ok(Box::new(PinReader(pinned.map_err(io::Error::other)?, &self.failure)))
    }

    fn version(&self, _: &SourceItem) -> io::Result<Option<String>> {
        Ok(Some(String::new()))
    }
}
