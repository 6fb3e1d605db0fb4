//! Turning rows into sealed Parquet files.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, new_null_array};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::background;
use super::batch::Rows;
use super::error::{Error, Result};
use super::id::SourceId;
use super::manifest::{Manifest, TableFile};
use super::store::seal::{self, Span};
use super::table::{Kind, Table};
use super::writer::Writer;

/// A file is built in memory, so this bounds what an ingest thread holds for each table.
pub(crate) const FILE_BYTES: u64 = 8 << 20;
/// Rows are encoded while they are still in the processor's cache.
const BATCH_BYTES: usize = 512 << 10;
const ROW_GROUP_BYTES: usize = 3 << 20;
/// glibc gives a buffer of this size its own mapping, of which only the written pages count. Smaller
/// ones come from the heap, where one file after another leaves holes that double the peak memory.
const MAPPED_BYTES: usize = 33 << 20;

fn properties(table: Table) -> WriterProperties {
    // A page is the least that a reader decompresses, and larger pages compress better.
    let page_bytes = if table == Table::Originals { 1 << 20 } else { 512 << 10 };
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_data_page_size_limit(page_bytes)
        .set_max_row_group_row_count(None)
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for (name, kind) in table.columns() {
        let column = || ColumnPath::from(*name);
        properties = match kind {
            Kind::Name => properties.set_column_dictionary_enabled(column(), true),
            Kind::Count | Kind::Time => properties.set_column_encoding(column(), Encoding::DELTA_BINARY_PACKED),
            Kind::Text | Kind::Bytes => properties.set_column_statistics_enabled(column(), EnabledStatistics::None),
            Kind::Number | Kind::Flag => properties,
        };
    }
    properties.build()
}

/// Writes one table's rows into as many files as they need.
pub(crate) struct TableEncoder<'a> {
    writer: &'a Writer,
    table: Table,
    rows: Rows,
    file: Option<ArrowWriter<Vec<u8>>>,
    /// What to reserve for a file: nothing, until a batch has filled.
    capacity: usize,
    spans: Vec<Span>,
    finished: Vec<TableFile>,
}

impl<'a> TableEncoder<'a> {
    pub(crate) fn new(writer: &'a Writer, table: Table) -> Self {
        let rows = Rows::new(table.columns());
        Self { writer, table, rows, file: None, capacity: 0, spans: Vec::new(), finished: Vec::new() }
    }

    fn count_row(&mut self, source: SourceId) {
        match self.spans.last_mut() {
            Some(span) if span.source == source => span.rows += 1,
            _ => self.spans.push(Span { source, rows: 1 }),
        }
    }

    /// Starts a row. The caller gives it all its values.
    pub(crate) fn row(&mut self, source: SourceId) -> Result<&mut Rows> {
        if self.rows.bytes_held() >= BATCH_BYTES {
            self.capacity = MAPPED_BYTES;
            self.encode_rows()?;
        }
        self.count_row(source);
        Ok(&mut self.rows)
    }

    /// Appends rows that were read from another file of the table.
    pub(crate) fn append(&mut self, batch: &RecordBatch) -> Result<()> {
        self.encode_rows()?;
        let ids = batch.column_by_name("source_id").and_then(|ids| ids.as_string_view_opt());
        let mut last = None;
        for id in ids.into_iter().flatten().map(Option::unwrap_or_default) {
            let source = match last {
                Some((text, source)) if text == id => source,
                _ => id.parse()?,
            };
            last = Some((id, source));
            self.count_row(source);
        }
        // A file of an earlier version lacks the columns that were added since.
        let (schema, mut columns) = (self.rows.schema(), batch.columns().to_vec());
        let added = schema.fields().iter().skip(columns.len());
        columns.extend(added.map(|field| new_null_array(field.data_type(), batch.num_rows())));
        let batch = RecordBatch::try_new(Arc::clone(schema), columns);
        self.encode(&batch.map_err(Error::internal)?)
    }

    fn encode_rows(&mut self) -> Result<()> {
        if self.rows.bytes_held() == 0 {
            return Ok(());
        }
        let batch = self.rows.take()?;
        self.encode(&batch)
    }

    fn encode(&mut self, batch: &RecordBatch) -> Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            empty => {
                // Without Arrow's metadata, other readers see plain strings and not views.
                let options = ArrowWriterOptions::new().with_skip_arrow_metadata(true);
                let options = options.with_properties(properties(self.table));
                let file =
                    ArrowWriter::try_new_with_options(Vec::with_capacity(self.capacity), batch.schema(), options);
                empty.insert(file.map_err(Error::internal)?)
            }
        };
        file.write(batch).map_err(Error::internal)?;
        if file.in_progress_size() >= ROW_GROUP_BYTES {
            file.flush().map_err(Error::internal)?;
        }
        if file.bytes_written() as u64 >= FILE_BYTES {
            self.close_file()?;
        }
        Ok(())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some(file) = self.file.take() else { return Ok(()) };
        let mut bytes = file.into_inner().map_err(Error::internal)?;
        let hash = seal::seal(&mut bytes, &self.spans);
        let (size, rows) = (bytes.len() as u64, self.spans.drain(..).map(|span| span.rows).sum());
        let path = self.writer.put(self.table.name(), &hash, "parquet", bytes.into())?;
        self.finished.push(TableFile { path, bytes: size, rows, superseded: Default::default(), live_rows: rows });
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Vec<TableFile>> {
        self.encode_rows()?;
        self.close_file()?;
        Ok(self.finished)
    }
}

/// Writes rows into any of the tables.
pub(crate) struct Encoder<'a> {
    writer: &'a Writer,
    tables: [Option<TableEncoder<'a>>; Table::ALL.len()],
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(writer: &'a Writer) -> Self {
        Self { writer, tables: Default::default() }
    }

    pub(crate) fn table(&mut self, table: Table) -> &mut TableEncoder<'a> {
        self.tables[table as usize].get_or_insert_with(|| TableEncoder::new(self.writer, table))
    }

    /// Stores the last files side by side, since each one waits for the disk or the network.
    pub(crate) fn finish(self) -> Result<Manifest> {
        let finish = |encoder: TableEncoder<'_>| Ok((encoder.table, encoder.finish()?));
        let mut manifest = Manifest::default();
        for (table, files) in background::each(self.tables.into_iter().flatten(), finish)? {
            *manifest.files_mut(table) = files;
        }
        Ok(manifest)
    }
}
