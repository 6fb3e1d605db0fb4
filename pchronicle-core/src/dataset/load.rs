//! Whole trajectories, read again from what is pinned. The tables keep less than a writer needs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bundle::{Digest, Event, RunId};

use super::background;
use super::batch;
use super::browse::RunInfo;
use super::catalog::{Catalog, EVENTS, Entry};
use super::error::{Error, Missing, Result};
use super::id::SourceId;
use super::links::copied_steps;
use super::normalize::split_run_key;
use super::pin::{Chunks, Pinned};
use super::table::Table;
use super::tables::Tables;
use crate::format::{Collector, ReadLimits, ReadOptions};
use crate::model::{Resolution, Trajectory};

/// How many Sources' rows of `runs` are fetched at once.
const SOURCES_AT_ONCE: usize = 1024;
/// How many bytes of small Sources are fetched at once.
const BYTES_AT_ONCE: usize = 16 << 20;

/// The Sources that were fetched before their turn.
#[derive(Default)]
struct Ahead {
    chunks: BTreeMap<SourceId, Chunks>,
    events: BTreeMap<RunId, Vec<Event>>,
    /// The position of the first Source after them.
    end: usize,
}

/// Pinned bytes passed the host's limits once, whatever those were.
pub(crate) fn pinned_options() -> ReadOptions {
    let limits = ReadLimits::default().record_bytes(usize::MAX).depth(usize::MAX).decompressed_bytes(u64::MAX);
    ReadOptions::default().limits(limits)
}

/// Some runs, by Source and position.
#[derive(Default)]
pub(crate) struct Selection(BTreeMap<SourceId, BTreeSet<usize>>);

impl Selection {
    /// The runs in a result's `run_key` column.
    pub(crate) fn of(batches: &[RecordBatch]) -> Result<Self> {
        let mut selection = Self::default();
        for batch in batches {
            if batch.column_by_name("run_key").is_none_or(|column| !column.data_type().is_string()) {
                return Err(Error::invalid("selection", "the query must give a text column named run_key"));
            }
            batch::rows(batch).filter_map(|row| row.text("run_key")).try_for_each(|key| selection.add(key))?;
        }
        Ok(selection)
    }

    pub(crate) fn add(&mut self, run_key: &str) -> Result<()> {
        let (source, index) = split_run_key(run_key).ok_or_else(|| Error::not_found(Missing::Run, run_key))?;
        self.0.entry(source).or_default().insert(index);
        Ok(())
    }

    #[cfg(feature = "training")]
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.0.retain(|source, runs| {
            runs.retain(|index| keep(&super::normalize::run_key(*source, *index)));
            !runs.is_empty()
        });
    }

    pub(crate) fn sources(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.values().map(|runs| runs.len() as u64).sum()
    }
}

/// Related runs of one Source, each with its row of `runs`.
pub(crate) type Group = Vec<(Trajectory, RunInfo)>;

impl Tables {
    /// One run with all its steps, calls and results.
    ///
    /// It is read from the pinned Source, so it lacks nothing that the Source has. That needs the
    /// Source's [format](crate::Dataset::with_formats).
    pub async fn trajectory(&self, run_key: &str) -> Result<Trajectory> {
        let (tables, run_key) = (self.clone(), run_key.to_owned());
        background::run(move || {
            let (mut selection, mut found) = (Selection::default(), None);
            selection.add(&run_key)?;
            tables.load(&selection, |_, group| {
                found = group.into_iter().next();
                Ok(())
            })?;
            Ok(found.ok_or_else(|| Error::not_found(Missing::Run, run_key))?.0)
        })
        .await
    }

    /// Hands the selected runs to `take`, group by group, in the order of their Sources' paths.
    pub(crate) fn load(&self, selection: &Selection, mut take: impl FnMut(&Entry, Group) -> Result<()>) -> Result<()> {
        let shared = &self.dataset.shared;
        let catalog: Catalog = shared.catalog(&self.manifest)?;
        let missing = |source: SourceId, runs: &BTreeSet<usize>| {
            Error::not_found(Missing::Run, super::normalize::run_key(source, runs.first().copied().unwrap_or_default()))
        };
        let entries =
            selection.0.iter().map(|(source, runs)| catalog.get(*source).ok_or_else(|| missing(*source, runs)));
        let mut entries = entries.collect::<Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| a.info.path.cmp(&b.info.path));
        for entries in entries.chunks(SOURCES_AT_ONCE) {
            let sources = entries.iter().map(|entry| entry.info.id).collect();
            let mut rows = BTreeMap::new();
            for batch in shared.read(Table::Runs, self.manifest.files(Table::Runs), Some(&sources), None)? {
                for row in batch::rows(&batch?) {
                    let place = row.text("run_key").and_then(split_run_key);
                    if let Some(place) = place.filter(|(source, index)| selection.0[source].contains(index)) {
                        rows.insert(place, (RunInfo::read(row), copied_steps(row)?));
                    }
                }
            }
            let mut ahead = Ahead::default();
            for (at, entry) in entries.iter().enumerate() {
                if at == ahead.end {
                    ahead = self.read_ahead(entries, at)?;
                }
                let (source, mut wanted) = (entry.info.id, selection.0[&entry.info.id].clone());
                if wanted.iter().all(|index| rows.contains_key(&(source, *index))) {
                    let is_reread = self.has_another_reader(entry);
                    self.read_source(entry, &mut ahead, |trajectories| {
                        let mut group = Group::new();
                        for mut trajectory in trajectories {
                            let Some((row, copied_steps)) = rows.remove(&(source, trajectory.run.index)) else {
                                continue;
                            };
                            if is_reread && !is_same_run(&trajectory, &row) {
                                let cause = format!(
                                    "another version of its format read {}, and this one gives another run in the \
                                     place of {}; `rebuild` the Dataset, or register the earlier version",
                                    entry.info.path, row.run_key
                                );
                                return Err(Error::invalid("formats", cause));
                            }
                            if !copied_steps.is_empty() {
                                Resolution { copied_steps, ..Resolution::default() }.apply(&mut trajectory);
                            }
                            wanted.remove(&trajectory.run.index);
                            group.push((trajectory, row));
                        }
                        if !group.is_empty() {
                            take(entry, group)?;
                        }
                        Ok(!wanted.is_empty())
                    })?;
                } else {
                    wanted.retain(|index| !rows.contains_key(&(source, *index)));
                }
                if !wanted.is_empty() {
                    return Err(missing(source, &wanted));
                }
            }
        }
        Ok(())
    }

    /// Fetches the Sources from `start` on, for as long as they are small. Each would otherwise cost the
    /// decoding of a whole page of Parquet.
    fn read_ahead(&self, entries: &[&Arc<Entry>], start: usize) -> Result<Ahead> {
        let (shared, mut bytes) = (&self.dataset.shared, 0u64);
        let small = entries[start..].iter().take_while(|entry| {
            bytes = bytes.saturating_add(entry.info.bytes.unwrap_or_default());
            bytes <= BYTES_AT_ONCE as u64
        });
        let small: Vec<_> = small.collect();
        let mut ahead = Ahead { end: start + small.len().max(1), ..Ahead::default() };
        if small.len() > 1 {
            let (captured, pinned): (Vec<_>, _) = small.into_iter().partition(|it| it.is(EVENTS) && !self.is_revision);
            let ids = |entries: Vec<&&Arc<Entry>>| entries.iter().map(|entry| entry.info.id).collect();
            // A Revision's runs are not the size of their Sources.
            ahead.chunks = Pinned::chunks(shared, &self.manifest, &ids(pinned), 4 * BYTES_AT_ONCE)?;
            if !captured.is_empty() {
                ahead.events = shared.events(self.manifest.files(Table::Events), &ids(captured))?;
            }
        }
        Ok(ahead)
    }

    fn pinned(&self, source: SourceId, digest: Option<Digest>, ahead: &mut Ahead) -> Result<Pinned> {
        match ahead.chunks.remove(&source) {
            Some(chunks) => Ok(Pinned::of(source, chunks, digest)),
            None => Pinned::open(&self.dataset.shared, &self.manifest, source, digest),
        }
    }

    /// Whether a file's rows were made by another version of its format than the one that would read it now.
    fn has_another_reader(&self, entry: &Entry) -> bool {
        let format = self.dataset.registry().ok().zip(entry.info.format.as_deref());
        let format = format.and_then(|(formats, name)| formats.get(name));
        !self.is_revision && format.is_some_and(|format| !entry.was_read_by(&super::catalog::reader_of(format)))
    }

    /// Hands a Source's runs to `take`, group by group, for as long as it asks for more.
    fn read_source(
        &self,
        entry: &Entry,
        ahead: &mut Ahead,
        mut take: impl FnMut(Vec<Trajectory>) -> Result<bool>,
    ) -> Result<()> {
        let (shared, info) = (&self.dataset.shared, &entry.info);
        if self.is_revision {
            return self.read_edited(entry, ahead, take);
        }
        if entry.is(EVENTS) {
            let events = match info.run_id.and_then(|run| ahead.events.remove_entry(&run)) {
                Some(events) => BTreeMap::from([events]),
                None => shared.events(self.manifest.files(Table::Events), &BTreeSet::from([info.id]))?,
            };
            return take(shared.project(&self.manifest, events.values().flatten())?.trajectories).map(drop);
        }
        let (formats, format) = (self.dataset.registry()?, info.format.as_deref().unwrap_or_default());
        formats.get(format).ok_or_else(|| Error::not_found(Missing::Format, format))?;
        let mut pinned = self.pinned(info.id, info.digest, ahead)?;
        let (mut collector, mut stopped) = (Collector::default(), None);
        let read = formats.read(&info.path, &mut pinned, &pinned_options().format(format), |item| {
            match collector.push(item).map_or(Ok(true), &mut take) {
                Ok(true) => return ControlFlow::Continue(()),
                enough => stopped = Some(enough.map(drop)),
            }
            ControlFlow::Break(())
        });
        stopped.unwrap_or_else(|| {
            read.map(drop).map_err(|error| pinned.failure().unwrap_or_else(|| Error::invalid("formats", error)))
        })
    }

    /// A Revision keeps its runs as JSON, one group to a line.
    fn read_edited(
        &self,
        entry: &Entry,
        ahead: &mut Ahead,
        mut take: impl FnMut(Vec<Trajectory>) -> Result<bool>,
    ) -> Result<()> {
        let digest = entry.version.as_ref().and_then(|digest| digest.parse().ok());
        let mut reader = BufReader::new(self.pinned(entry.info.id, digest, ahead)?);
        let damaged = |reason: String| Error::damaged(format!("the Revision's runs of {}", entry.info.path), reason);
        loop {
            let mut line = Vec::new();
            let read = reader.read_until(b'\n', &mut line);
            read.map_err(|error| reader.get_ref().failure().unwrap_or_else(|| damaged(error.to_string())))?;
            if line.is_empty() || !take(serde_json::from_slice(&line).map_err(|error| damaged(error.to_string()))?)? {
                return Ok(());
            }
        }
    }
}

/// Whether a run is the one that a row was made from. A better reader may add steps and times to it, and
/// so only the session and the task can tell.
fn is_same_run(Trajectory { run, steps }: &Trajectory, row: &RunInfo) -> bool {
    let agrees = |now: &Option<String>, then: &Option<String>| then.is_none() || now == then;
    // An earlier reader may have taken a harness's context for the task, or for a part of it.
    let typed = |task: &Option<String>| task.as_deref().and_then(bundle::harness::prompt).map(str::to_owned);
    // Or it may have missed the first prompt, and taken a later one.
    let was_said = || steps.iter().any(|step| Some(&step.message.text) == row.task.as_ref());
    // Or it may have kept the spelling `7.0` of task 7.
    let number = |task: &Option<String>| task.as_ref()?.parse::<f64>().ok();
    let is_respelt = || number(&row.task).is_some_and(|then| number(&run.task) == Some(then));
    agrees(&run.session_id, &row.session_id)
        && (agrees(&typed(&run.task), &typed(&row.task)) || was_said() || is_respelt())
}
