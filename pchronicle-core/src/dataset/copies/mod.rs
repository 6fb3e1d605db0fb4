//! Counts a run once, however many Sources hold it.
//!
//! The rows of a run that another Source holds too are moved out of `runs`, `steps` and `tool_calls`, into tables of the
//! same columns that SQL does not show. They move back if the run stops being a copy, and no Source is read for that.

mod matching;
mod prints;

use std::collections::{BTreeSet, HashMap, HashSet};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;

pub(crate) use self::prints::{Prints, RunPrint};

use self::matching::{Held, originals};
use super::batch::{self, Row, Rows, replace};
use super::catalog::Catalog;
use super::encode::Encoder;
use super::error::{Error, Result};
use super::fingerprint::{Fingerprint, Proof};
use super::id::SourceId;
use super::manifest::Manifest;
use super::normalize::{run_key, split_run_key};
use super::shared::Shared;
use super::table::{Kind, Table};
use super::writer::Writer;

/// A run's Source, and its position there.
pub(crate) type Place = (SourceId, usize);
/// For each run that is a copy, the run that counts for it.
pub(crate) type Copies = HashMap<Place, Place>;

const TABLES: [(Table, Table); 3] =
    [(Table::Runs, Table::RunCopies), (Table::Steps, Table::StepCopies), (Table::ToolCalls, Table::ToolCallCopies)];

fn held<'a>(catalog: &'a Catalog, prints: &'a Prints) -> Vec<Held<'a>> {
    let sources = prints.iter().filter_map(|(source, runs)| Some((catalog.get(*source)?, runs)));
    let runs = sources.flat_map(|(entry, runs)| {
        let (path, arrived) = (&*entry.info.path, entry.arrived.unwrap_or_default());
        runs.iter().map(move |run| Held { print: &run.print, source: run.source, index: run.index, path, arrived })
    });
    runs.collect()
}

/// The Sources that hold some runs, or an earlier or later state of them.
#[derive(Default)]
pub(crate) struct Holders {
    /// Those that hold no other run.
    pub(crate) only: BTreeSet<SourceId>,
    pub(crate) among_others: BTreeSet<SourceId>,
}

impl Holders {
    /// `runs` are those of each of some Sources that need not be in `catalog`.
    pub(crate) fn of(runs: &[Vec<Fingerprint>], catalog: &Catalog, prints: &Prints) -> Self {
        let mut all = held(catalog, prints);
        let stored = all.len();
        all.iter_mut().for_each(|run| run.arrived += 1);
        for (runs, source) in runs.iter().zip((0..).map(SourceId::from_number)) {
            all.extend(runs.iter().zip(0..).map(|(print, index)| Held { print, source, index, path: "", arrived: 0 }));
        }
        let originals = originals(&all);
        let wanted: HashSet<_> = originals[stored..].iter().collect();
        let (mut with, mut without) = (BTreeSet::new(), BTreeSet::new());
        for (run, original) in all[..stored].iter().zip(&originals) {
            if wanted.contains(original) { &mut with } else { &mut without }.insert(run.source);
        }
        Self { only: &with - &without, among_others: &with & &without }
    }
}

/// The Sources that have a step of `runs` under its own id and time, as their forks do.
pub(crate) fn with_steps_of(runs: &[Vec<Fingerprint>], prints: &Prints) -> BTreeSet<SourceId> {
    let identified = runs.iter().flatten().filter(|run| run.proof == Proof::StepIds);
    let marks: HashSet<_> = identified.flat_map(|run| &run.marks).collect();
    let holders = prints.values().flatten().filter(|run| run.print.marks.iter().any(|mark| marks.contains(mark)));
    holders.map(|run| run.source).collect()
}

fn place(row: Row<'_>, column: &str) -> Option<Place> {
    row.text(column).and_then(split_run_key)
}

impl Shared {
    /// The copies, as they are stored.
    pub(crate) fn copies(&self, manifest: &Manifest) -> Result<Copies> {
        let (mut copies, columns): (_, &[&str]) = (Copies::new(), &["run_key", "parent_run_key"]);
        for batch in self.read(Table::RunCopies, manifest.files(Table::RunCopies), None, Some(columns))? {
            copies
                .extend(batch::rows(&batch?).filter_map(|row| place(row, "run_key").zip(place(row, "parent_run_key"))));
        }
        Ok(copies)
    }
}

impl Writer {
    /// Finds the copies afresh, and rewrites the rows of the Sources for which the answer has changed.
    pub(crate) fn set_copies_apart(&self, manifest: &mut Manifest) -> Result<()> {
        let shared = &self.shared;
        let (catalog, prints, before) = (shared.catalog(manifest)?, shared.prints(manifest)?, shared.copies(manifest)?);
        let runs = held(&catalog, &prints);
        let at = |at: usize| (runs[at].source, runs[at].index);
        let found = originals(&runs).into_iter().enumerate().filter(|(run, original)| run != original);
        let now: Copies = found.map(|(run, original)| (at(run), at(original))).collect();
        let changed = before.keys().chain(now.keys()).filter(|run| before.get(run) != now.get(run));
        let changed: BTreeSet<_> = changed.map(|(source, _)| *source).collect();
        if changed.is_empty() {
            return Ok(());
        }
        let mut encoder = Encoder::new(self);
        for (counted, copied) in TABLES {
            let files = [manifest.files(counted), manifest.files(copied)].concat();
            for batch in shared.read(counted, &files, Some(&changed), None)? {
                let batch = batch?;
                let original = |row| place(row, "run_key").and_then(|run| now.get(&run));
                let originals: Vec<_> = batch::rows(&batch).map(original).collect();
                if let Some(rows) = select(&batch, originals.iter().map(Option::is_none))? {
                    encoder.table(counted).append(&rows)?;
                }
                let Some(mut rows) = select(&batch, originals.iter().map(Option::is_some))? else { continue };
                if counted == Table::Runs {
                    let mut patch = Rows::new(&[("parent_run_key", Kind::Text)]);
                    for (source, index) in originals.into_iter().flatten() {
                        patch.text(&*run_key(*source, *index));
                    }
                    rows = replace(&rows, &patch.take()?)?;
                }
                encoder.table(copied).append(&rows)?;
            }
            shared.supersede(manifest, &[counted, copied], &changed)?;
        }
        manifest.append(encoder.finish()?);
        Ok(())
    }
}

/// The chosen rows, if there are any.
fn select(batch: &RecordBatch, chosen: impl Iterator<Item = bool>) -> Result<Option<RecordBatch>> {
    let rows = filter_record_batch(batch, &BooleanArray::from(chosen.collect::<Vec<_>>())).map_err(Error::internal)?;
    Ok((rows.num_rows() > 0).then_some(rows))
}
