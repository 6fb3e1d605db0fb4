//! The tables at one point in a Dataset's history.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use datafusion::execution::SessionState;

use super::background;
use super::catalog::SourceInfo;
use super::error::{Error, Missing, Result};
use super::id::SourceId;
use super::log::Commit;
use super::manifest::Manifest;
use super::open::Dataset;
use super::pin::Pinned;
use super::table::Table;

/// What a [`Snapshot`](crate::Snapshot) or a [`Revision`](crate::Revision) holds: [`sql`](Self::sql) queries it.
///
/// It never changes, but for two tables that belong to the Dataset: `labels` is as it is when a query
/// runs, and `revisions` as it was when this was opened.
#[derive(Clone)]
pub struct Tables {
    pub(crate) dataset: Dataset,
    /// The latest commit when this was opened. It gives the `revisions` table.
    pub(crate) head: Arc<Commit>,
    pub(crate) manifest: Arc<Manifest>,
    /// Whether `originals` holds edited runs, and not the Sources' bytes.
    pub(crate) is_revision: bool,
    pub(crate) session: Arc<OnceLock<SessionState>>,
}

/// A Parquet file of a table, for another program to read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParquetFile {
    /// Its absolute path, or its URL.
    pub url: String,
    /// Its size.
    pub bytes: u64,
    /// Rows with these values of `source_id` were replaced by a refresh, and must be left out.
    /// After [`Dataset::compact`] there are none.
    pub superseded: Vec<SourceId>,
}

impl Tables {
    pub(crate) fn new(dataset: &Dataset, head: &Arc<Commit>, manifest: Manifest, is_revision: bool) -> Self {
        let (dataset, head) = (dataset.clone(), Arc::clone(head));
        Self { dataset, head, manifest: Arc::new(manifest), is_revision, session: Arc::default() }
    }

    #[doc = include_str!("other_tools.md")]
    pub fn files(&self, table: Table) -> Vec<ParquetFile> {
        let files = self.manifest.files(table).iter().map(|file| ParquetFile {
            url: self.dataset.shared.store.url(&file.path),
            bytes: file.bytes,
            superseded: file.superseded.iter().copied().collect(),
        });
        files.collect()
    }

    /// The Sources, sorted by path. Those of one path come oldest first.
    pub async fn sources(&self) -> Result<Vec<SourceInfo>> {
        let tables = self.clone();
        background::run(move || {
            let catalog = tables.dataset.shared.catalog(&tables.manifest)?;
            let mut entries: Vec<_> = catalog.iter().collect();
            entries.sort_unstable_by_key(|entry| (&entry.info.path, entry.arrived));
            Ok(entries.into_iter().map(|entry| entry.info.clone()).collect())
        })
        .await
    }

    /// Writes a Source's pinned bytes to `out`, checked against its digest, and gives `out` back.
    ///
    /// Only a Snapshot's files have such bytes: a Revision must not give away what it redacted.
    pub async fn original<W: Write + Send + 'static>(&self, source: SourceId, mut out: W) -> Result<W> {
        let tables = self.clone();
        background::run(move || {
            let shared = &tables.dataset.shared;
            let catalog = shared.catalog(&tables.manifest)?;
            let entry = catalog.get(source).filter(|entry| entry.is_pinned() && !tables.is_revision);
            let entry = entry.ok_or_else(|| Error::not_found(Missing::Original, source))?;
            let mut pinned = Pinned::open(shared, &tables.manifest, source, entry.info.digest)?;
            std::io::copy(&mut pinned, &mut out)
                .and_then(|_| out.flush())
                .map_err(|error| pinned.failure().unwrap_or_else(|| Error::storage("the output", error)))?;
            Ok(out)
        })
        .await
    }
}

impl fmt::Debug for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tables").field("location", self.dataset.location()).finish_non_exhaustive()
    }
}
