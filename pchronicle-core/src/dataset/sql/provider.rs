//! One table of a Snapshot, as DataFusion scans it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{DataFusionError, Result, Statistics, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{ParquetFileReaderFactory, ParquetRowSelection};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{ExecutionPlan, project_schema};
use parquet::arrow::async_reader::AsyncFileReader;
use tokio::sync::OnceCell;

use crate::dataset::id::SourceId;
use crate::dataset::manifest::Manifest;
use crate::dataset::shared::Shared;
use crate::dataset::store::file::{DataFile, Reader};
use crate::dataset::table::Table;

pub(super) struct Provider {
    pub(super) shared: Arc<Shared>,
    pub(super) manifest: Arc<Manifest>,
    pub(super) table: Table,
    pub(super) schema: SchemaRef,
    pub(super) open: OnceCell<Vec<Arc<DataFile>>>,
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.fmt(f)
    }
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let files = self.manifest.files(self.table);
        let open = self.open.get_or_try_init(|| self.shared.files.open_all(&self.shared.store, files));
        let open = open.await.map_err(|error| DataFusionError::External(Box::new(error)))?;
        let only = filters.iter().filter_map(|filter| sources_in(self.table, filter)).reduce(|a, b| &a & &b);

        let mut scans = Vec::new();
        for (file, open) in files.iter().zip(open) {
            let selection = open.select(&file.superseded, only.as_ref());
            let rows = selection.row_count();
            let scan = PartitionedFile::new(&file.path, file.bytes).with_extension(Arc::clone(open));
            match rows as u64 {
                0 => {}
                all if all == file.rows => scans.push((rows, scan)),
                _ => scans.push((rows, scan.with_extension(ParquetRowSelection::new(selection)))),
            }
        }
        if scans.is_empty() {
            return Ok(Arc::new(EmptyExec::new(project_schema(&self.schema, projection)?)));
        }
        let rows = scans.iter().map(|(rows, _)| rows).sum();
        let statistics = Statistics::new_unknown(&self.schema).with_num_rows(Precision::Exact(rows));
        let source = ParquetSource::new(self.schema()).with_parquet_file_reader_factory(Arc::new(Readers));
        // The URL only has to be one that every runtime knows: all reads go through `Readers`.
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
            .with_file_groups(balance(scans, state.config().target_partitions()))
            .with_statistics(statistics)
            .with_projection_indices(projection.cloned())?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

/// Deals files into at most `count` groups with about as many rows each.
fn balance(mut scans: Vec<(usize, PartitionedFile)>, count: usize) -> Vec<FileGroup> {
    scans.sort_by_key(|(rows, _)| std::cmp::Reverse(*rows));
    let mut groups = vec![(0, Vec::new()); count.clamp(1, scans.len())];
    for (rows, scan) in scans {
        if let Some((total, group)) = groups.iter_mut().min_by_key(|(total, _)| *total) {
            *total += rows;
            group.push(scan);
        }
    }
    groups.into_iter().map(|(_, group)| FileGroup::new(group)).collect()
}

/// The only Sources whose rows can pass `filter`, if it tells. The seal then says which rows to read.
fn sources_in(table: Table, filter: &Expr) -> Option<BTreeSet<SourceId>> {
    let among = |column: &Expr, values: &[&Expr]| {
        let source_of: fn(&str) -> Option<SourceId> = match (column.try_as_col()?.name(), table) {
            ("source_id", _) => |id| id.parse().ok(),
            ("run_key", _) => SourceId::of_run_key,
            ("run_id", Table::Events) => |id| id.parse().ok().map(SourceId::of_run),
            _ => return None,
        };
        let texts = values.iter().map(|value| value.as_literal()?.try_as_str());
        Some(texts.collect::<Option<Vec<_>>>()?.into_iter().flatten().filter_map(source_of).collect())
    };
    let passing = |test: &Expr| -> Option<BTreeSet<SourceId>> {
        match test {
            Expr::InList(list) if !list.negated => among(&list.expr, &list.list.iter().collect::<Vec<_>>()),
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
                among(left, &[right]).or_else(|| among(right, &[left]))
            }
            _ => None,
        }
    };
    let (mut alternatives, mut sources) = (vec![filter], BTreeSet::new());
    while let Some(alternative) = alternatives.pop() {
        match alternative {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => alternatives.extend([&**left, &**right]),
            test => sources.extend(passing(test)?),
        }
    }
    Some(sources)
}

#[derive(Debug)]
struct Readers;

impl ParquetFileReaderFactory for Readers {
    fn create_reader(
        &self,
        _partition: usize,
        file: PartitionedFile,
        _footer_size: Option<usize>,
        _metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let open = file.extension::<Arc<DataFile>>();
        let open = open.ok_or_else(|| internal_datafusion_err!("{} was not opened", file.path()))?;
        Ok(Box::new(Reader(Arc::clone(open))))
    }
}
