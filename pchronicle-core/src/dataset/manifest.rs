//! Which files make up the tables of a Snapshot or a Revision.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::id::SourceId;
use super::table::Table;

/// One Parquet file of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TableFile {
    pub(crate) path: String,
    pub(crate) bytes: u64,
    pub(crate) rows: u64,
    /// Sources whose rows in this file no longer count. Noting them lets a refresh leave a large
    /// file alone when a few of its Sources change.
    #[serde(default)]
    pub(crate) superseded: BTreeSet<SourceId>,
    /// The rows that still count.
    pub(crate) live_rows: u64,
}

impl TableFile {
    pub(crate) fn live_bytes(&self) -> u64 {
        (self.bytes as f64 * self.live_rows as f64 / self.rows.max(1) as f64) as u64
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Manifest(BTreeMap<Table, Vec<TableFile>>);

impl Manifest {
    /// A manifest that names every table, so that outside readers always find their key.
    pub(crate) fn empty() -> Self {
        Self(Table::ALL.into_iter().map(|table| (table, Vec::new())).collect())
    }

    pub(crate) fn files(&self, table: Table) -> &[TableFile] {
        self.0.get(&table).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn files_mut(&mut self, table: Table) -> &mut Vec<TableFile> {
        self.0.entry(table).or_default()
    }

    pub(crate) fn all_files(&self) -> impl Iterator<Item = &TableFile> {
        self.0.values().flatten()
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = String> + '_ {
        self.all_files().map(|file| file.path.clone())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.all_files().map(|file| file.bytes).sum()
    }

    pub(crate) fn rows(&self, table: Table) -> u64 {
        self.files(table).iter().map(|file| file.live_rows).sum()
    }

    pub(crate) fn append(&mut self, other: Self) {
        for (table, files) in other.0 {
            self.files_mut(table).extend(files);
        }
    }
}
