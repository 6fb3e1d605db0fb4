//! An open Parquet file of a Dataset, and the cache that keeps it open.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, RowSelection};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask, parquet_to_arrow_schema};
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use tokio::sync::OnceCell;

use super::seal::Span;
use super::verified::VerifiedFile;
use super::{REQUESTS, Store};
use crate::dataset::background::{lock, wait};
use crate::dataset::batch::{self, Row};
use crate::dataset::catalog::Entry;
use crate::dataset::copies::RunPrint;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::links::Linked;
use crate::dataset::manifest::TableFile;
use crate::dataset::table::Table;

const CACHED_FILES: usize = 1024;

#[derive(Debug)]
pub(crate) struct DataFile {
    file: VerifiedFile,
    /// Which rows each Source has, sorted by Source.
    spans: Vec<(SourceId, Range<usize>)>,
    rows: usize,
    metadata: OnceCell<Arc<ParquetMetaData>>,
    /// The decoded rows of a file of `sources`.
    pub(crate) entries: OnceLock<Vec<Arc<Entry>>>,
    /// The decoded links of a file of `runs`.
    pub(crate) links: OnceLock<Vec<Arc<Linked>>>,
    /// The decoded rows of a file of `fingerprints`.
    pub(crate) prints: OnceLock<Vec<Arc<RunPrint>>>,
}

impl DataFile {
    fn new(file: VerifiedFile) -> Self {
        let mut rows = 0usize;
        let place = |span: Span| {
            let start = rows;
            rows = rows.saturating_add(span.rows as usize);
            (span.source, start..rows)
        };
        let mut spans: Vec<_> = file.seal().spans().map(place).collect();
        spans.sort_unstable_by_key(|(source, rows)| (*source, rows.start));
        let (entries, links, prints) = Default::default();
        Self { file, spans, rows, metadata: OnceCell::new(), entries, links, prints }
    }

    pub(crate) fn path(&self) -> &str {
        self.file.path().as_ref()
    }

    pub(crate) fn size(&self) -> u64 {
        self.file.seal().size()
    }

    pub(crate) fn sources(&self) -> impl Iterator<Item = SourceId> + '_ {
        self.spans.iter().map(|(source, _)| *source)
    }

    fn rows_of(&self, source: SourceId) -> impl Iterator<Item = Range<usize>> + '_ {
        let first = self.spans.partition_point(|(other, _)| *other < source);
        let spans = self.spans[first..].iter().take_while(move |(other, _)| *other == source);
        spans.map(|(_, rows)| rows.clone())
    }

    pub(crate) fn count(&self, source: SourceId) -> usize {
        self.rows_of(source).map(|rows| rows.len()).sum()
    }

    /// The rows that are not superseded, of the Sources in `only` or else of all.
    pub(crate) fn select(&self, superseded: &BTreeSet<SourceId>, only: Option<&BTreeSet<SourceId>>) -> RowSelection {
        let mut ranges: Vec<Range<usize>> = match only {
            None if superseded.is_empty() => std::iter::once(0..self.rows).collect(),
            Some(only) if only.len() < self.spans.len() => {
                only.difference(superseded).flat_map(|source| self.rows_of(*source)).collect()
            }
            _ => {
                let wanted = |source| !superseded.contains(source) && only.is_none_or(|only| only.contains(source));
                let spans = self.spans.iter().filter(|(source, _)| wanted(source));
                spans.map(|(_, rows)| rows.clone()).collect()
            }
        };
        ranges.sort_unstable_by_key(|rows| rows.start);
        RowSelection::from_consecutive_ranges(ranges.into_iter(), self.rows)
    }

    async fn metadata(self: &Arc<Self>) -> Result<Arc<ParquetMetaData>, ParquetError> {
        let load = || {
            let reader = ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional);
            async move {
                let mut file = Reader(Arc::clone(self));
                reader.load_and_finish(&mut file, self.size()).await.map(Arc::new)
            }
        };
        self.metadata.get_or_try_init(load).await.cloned()
    }

    fn failed(&self, error: ParquetError) -> Error {
        Error::within(&error).unwrap_or_else(|| Error::damaged(self.path(), error))
    }

    /// Reads the selected rows, with the named columns or else all. It blocks.
    pub(crate) fn batches(
        self: &Arc<Self>,
        table: Table,
        rows: RowSelection,
        columns: Option<&[&str]>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let start = || {
            let metadata = wait(self.metadata())?;
            let stored = metadata.file_metadata().schema_descr_ptr();
            let fields = parquet_to_arrow_schema(&stored, None)?.fields;
            let schema = Schema::new(fields.iter().map(|field| as_view(field)).collect::<Vec<_>>());
            let options = ArrowReaderOptions::new().with_schema(Arc::new(schema));
            let metadata = ArrowReaderMetadata::try_new(metadata, options)?;
            let projection = columns
                .map_or(ProjectionMask::all(), |columns| ProjectionMask::columns(&stored, columns.iter().copied()));
            ParquetRecordBatchStreamBuilder::new_with_metadata(Reader(Arc::clone(self)), metadata)
                .with_projection(projection)
                .with_row_selection(rows)
                .with_batch_size(table.batch_rows())
                .build()
        };
        let mut batches = start().map_err(|error| self.failed(error))?;
        let file = Arc::clone(self);
        Ok(std::iter::from_fn(move || Some(wait(batches.next())?.map_err(|error| file.failed(error)))))
    }

    /// Every row, superseded or not, decoded once and kept in `cell`. It blocks.
    pub(crate) fn decoded<'a, T>(
        self: &Arc<Self>,
        cell: &'a OnceLock<Vec<Arc<T>>>,
        table: Table,
        columns: Option<&[&str]>,
        decode: impl Fn(Row<'_>) -> Result<T>,
    ) -> Result<&'a [Arc<T>]> {
        if let Some(decoded) = cell.get() {
            return Ok(decoded);
        }
        let mut decoded = Vec::with_capacity(self.rows);
        for batch in self.batches(table, self.select(&BTreeSet::new(), None), columns)? {
            for row in batch::rows(&batch?) {
                decoded.push(Arc::new(decode(row)?));
            }
        }
        Ok(cell.get_or_init(|| decoded))
    }

    /// Checks every byte of the file. It blocks.
    pub(crate) fn verify(&self) -> Result<()> {
        const STEP: u64 = 8 << 20;
        let mut starts = (0..self.size()).step_by(STEP as usize);
        starts.try_for_each(|at| wait(self.file.read_one(at..self.size().min(at + STEP))).map(drop))
    }
}

fn as_view(field: &Field) -> Field {
    match field.data_type() {
        DataType::Utf8 => field.clone().with_data_type(DataType::Utf8View),
        DataType::Binary => field.clone().with_data_type(DataType::BinaryView),
        _ => field.clone(),
    }
}

/// Serves a Parquet decoder with checked bytes and cached metadata.
pub(crate) struct Reader(pub(crate) Arc<DataFile>);

fn external(error: Error) -> ParquetError {
    ParquetError::External(Box::new(error))
}

impl AsyncFileReader for Reader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        self.0.file.read_one(range).map_err(external).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        async move { self.0.file.read(&ranges).await.map_err(external) }.boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        self.0.metadata().boxed()
    }
}

/// Files never change, so one that was opened stays valid. The least used are closed.
#[derive(Debug, Default)]
pub(crate) struct FileCache(Mutex<Cached>);

#[derive(Debug, Default)]
struct Cached {
    files: HashMap<String, (u64, Arc<DataFile>)>,
    clock: u64,
}

impl Cached {
    fn get(&mut self, path: &str) -> Option<Arc<DataFile>> {
        self.clock += 1;
        let (used, file) = self.files.get_mut(path)?;
        *used = self.clock;
        Some(Arc::clone(file))
    }

    fn insert(&mut self, file: Arc<DataFile>) {
        if self.files.len() >= CACHED_FILES {
            let mut uses: Vec<_> = self.files.values().map(|(used, _)| *used).collect();
            let median = *uses.select_nth_unstable(CACHED_FILES / 2).1;
            self.files.retain(|_, (used, _)| *used > median);
        }
        self.files.insert(file.path().to_owned(), (self.clock, file));
    }
}

impl FileCache {
    pub(crate) async fn open(&self, store: &Store, file: &TableFile) -> Result<Arc<DataFile>> {
        if let Some(open) = lock(&self.0).get(&file.path) {
            return Ok(open);
        }
        let opened = VerifiedFile::open(Arc::clone(&store.objects), file.path.as_str().into()).await;
        let open = Arc::new(DataFile::new(opened?));
        if open.rows as u64 != file.rows {
            return Err(Error::damaged(&file.path, "it does not have the rows that its commit lists"));
        }
        lock(&self.0).insert(Arc::clone(&open));
        Ok(open)
    }

    pub(crate) async fn open_all(&self, store: &Store, files: &[TableFile]) -> Result<Vec<Arc<DataFile>>> {
        let opens: Vec<_> = files.iter().map(|file| self.open(store, file)).collect();
        stream::iter(opens).buffered(REQUESTS).try_collect().await
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).files.clear();
    }
}
