//! What all handles of one open Dataset share, and the reads and edits that they all need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;

use super::background::wait;
use super::error::Result;
use super::events::Queue;
use super::id::SourceId;
use super::log::{Commit, Erasures};
use super::manifest::{Manifest, TableFile};
use super::store::Store;
use super::store::file::{DataFile, FileCache};
use super::table::Table;

pub(crate) struct Shared {
    pub(crate) store: Store,
    pub(crate) files: FileCache,
    pub(crate) head: Mutex<Option<Arc<Commit>>>,
    pub(crate) erasures: Mutex<Option<(String, Arc<Erasures>)>>,
    /// Writers in one process take turns, instead of racing each other.
    pub(crate) committing: Mutex<()>,
    pub(crate) queue: Mutex<Queue>,
}

impl Shared {
    pub(crate) fn new(store: Store) -> Self {
        Self {
            store,
            files: FileCache::default(),
            head: Mutex::default(),
            erasures: Mutex::default(),
            committing: Mutex::default(),
            queue: Mutex::default(),
        }
    }

    pub(crate) fn open(&self, files: &[TableFile]) -> Result<Vec<Arc<DataFile>>> {
        wait(self.files.open_all(&self.store, files))
    }

    /// The live rows of `files`: of the Sources in `only` or else all, with `columns` or else all.
    pub(crate) fn read(
        &self,
        table: Table,
        files: &[TableFile],
        only: Option<&BTreeSet<SourceId>>,
        columns: Option<&'static [&'static str]>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let select = |(open, file): (Arc<DataFile>, &TableFile)| {
            let rows = open.select(&file.superseded, only);
            rows.selects_any().then_some((open, rows))
        };
        let selections: Vec<_> = self.open(files)?.into_iter().zip(files).filter_map(select).collect();
        let selections = selections.into_iter().map(move |(open, rows)| open.batches(table, rows, columns));
        Ok(selections.flat_map(|batches| {
            let (batches, error) = batches.map_or_else(|error| (None, Some(Err(error))), |ok| (Some(ok), None));
            batches.into_iter().flatten().chain(error)
        }))
    }

    /// How many live rows each Source has in `tables`. Only the seals are read.
    pub(crate) fn rows_by_source(&self, manifest: &Manifest, tables: &[Table]) -> Result<BTreeMap<SourceId, usize>> {
        let mut rows = BTreeMap::new();
        for files in tables.iter().map(|table| manifest.files(*table)) {
            for (open, file) in self.open(files)?.iter().zip(files) {
                for source in open.sources().collect::<BTreeSet<_>>().difference(&file.superseded) {
                    *rows.entry(*source).or_default() += open.count(*source);
                }
            }
        }
        Ok(rows)
    }

    /// Makes the rows that `sources` have in `tables` no longer count.
    pub(crate) fn supersede(
        &self,
        manifest: &mut Manifest,
        tables: &[Table],
        sources: &BTreeSet<SourceId>,
    ) -> Result<()> {
        for table in tables.iter().filter(|_| !sources.is_empty()) {
            let files = manifest.files_mut(*table);
            for (open, file) in self.open(files)?.iter().zip(files.iter_mut()) {
                let mut retire = |source| {
                    let rows = open.count(source) as u64;
                    if rows > 0 && file.superseded.insert(source) {
                        file.live_rows -= rows;
                    }
                };
                match sources.len() < 64 {
                    true => sources.iter().copied().for_each(&mut retire),
                    false => open.sources().filter(|source| sources.contains(source)).for_each(&mut retire),
                }
            }
            files.retain(|file| file.live_rows > 0);
        }
        Ok(())
    }
}
