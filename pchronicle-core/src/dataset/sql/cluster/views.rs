//! The tables as plans that can be sent to a scheduler: plain scans of files, with filters for
//! their superseded rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::prelude::{SessionContext, col, lit};

use crate::dataset::error::Error;
use crate::dataset::manifest::TableFile;
use crate::dataset::sql::failure::classify;
use crate::dataset::sql::session::{Listing, in_zone};
use crate::dataset::sql::stream::plain;
use crate::dataset::table::{Table, schema_of};
use crate::dataset::tables::Tables;

pub(super) async fn register(context: &SessionContext, tables: &Tables, zone: &str) -> Result<(), Error> {
    // Ballista ships views badly: each batch would carry the whole pages that it points into.
    let shipped = |schema| {
        let fields: Vec<_> = in_zone(schema, zone).fields().iter().map(|field| plain(field)).collect();
        Arc::new(Schema::new(fields))
    };
    let add = |name: &str, plan: Result<LogicalPlan>| {
        let view = plan.map(|plan| Arc::new(ViewTable::new(plan, None)));
        view.and_then(|view| context.register_table(name, view)).map(drop).map_err(classify)
    };
    let root = super::store::url(&tables.dataset.shared.store);
    for table in Table::public() {
        add(table.name(), scan(&root, table, tables.manifest.files(table), shipped(schema_of(table.columns()))))?;
    }
    for listing in Listing::ALL {
        add(listing.name(), values(&listing.rows(tables, &shipped(listing.schema())).await?))?;
    }
    Ok(())
}

fn scan(root: &str, table: Table, files: &[TableFile], schema: SchemaRef) -> Result<LogicalPlan> {
    let shown: Vec<_> = table.sql_schema().fields().iter().map(|field| col(field.name())).collect();
    let listing = |files: &[&TableFile]| {
        let urls = files.iter().map(|file| ListingTableUrl::parse(format!("{root}/{}", file.path)));
        let options = ListingOptions::new(Arc::new(ParquetFormat::new().with_force_view_types(false)));
        let config = ListingTableConfig::new_with_multi_paths(urls.collect::<Result<_>>()?);
        let provider = ListingTable::try_new(config.with_listing_options(options).with_schema(Arc::clone(&schema)))?;
        LogicalPlanBuilder::scan(table.name(), provider_as_source(Arc::new(provider)), None)
    };
    let (whole, filtered): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.superseded.is_empty());
    let mut parts = Vec::new();
    if !whole.is_empty() {
        parts.push(listing(&whole)?.project(shown.clone())?.build()?);
    }
    for file in filtered {
        let superseded = file.superseded.iter().map(|source| lit(source.to_string())).collect();
        parts.push(
            listing(&[file])?.filter(col("source_id").in_list(superseded, true))?.project(shown.clone())?.build()?,
        );
    }
    match parts.len() {
        0 => values(&RecordBatch::new_empty(schema).project(&Vec::from_iter(0..shown.len()))?),
        1 => Ok(parts.remove(0)),
        _ => datafusion::logical_expr::Union::try_new_with_loose_types(parts.into_iter().map(Arc::new).collect())
            .map(LogicalPlan::Union),
    }
}

/// A batch as literals. An empty relation loses its columns on the way to the scheduler, so there
/// is always one more row, which a filter takes out.
fn values(batch: &RecordBatch) -> Result<LogicalPlan> {
    let row = |at: Option<usize>| {
        let value = |column| match at {
            Some(at) => ScalarValue::try_from_array(column, at),
            None => ScalarValue::try_from(arrow::array::Array::data_type(column)),
        };
        batch.columns().iter().map(|column| value(column).map(lit)).chain([Ok(lit(at.is_some()))]).collect()
    };
    let rows: Vec<Vec<Expr>> = (0..batch.num_rows()).map(Some).chain([None]).map(row).collect::<Result<_>>()?;
    let column = |at: usize| col(format!("column{}", at + 1));
    let named = batch.schema_ref().fields().iter().enumerate().map(|(at, field)| column(at).alias(field.name()));
    LogicalPlanBuilder::values(rows)?.filter(column(batch.num_columns()))?.project(named)?.build()
}
