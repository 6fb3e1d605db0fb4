//! The DataFusion session in which the tables are queried.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::array::timezone::Tz;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DataFusionError;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};

use super::failure::classify;
use super::provider::Provider;
use crate::dataset::background;
use crate::dataset::error::{Error, Result};
use crate::dataset::label;
use crate::dataset::table::{LABELS, REVISIONS, Table, schema_of};
use crate::dataset::tables::Tables;

pub(super) const UTC: &str = "UTC";

/// A runtime that never spills to disk: a query writes nothing, anywhere.
pub(super) fn runtime() -> RuntimeEnvBuilder {
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    RuntimeEnvBuilder::new().with_disk_manager_builder(no_disk)
}

/// Adds this crate's settings to a session's.
pub(super) fn configure(config: SessionConfig, zone: &str) -> Result<SessionConfig> {
    zone.parse::<Tz>()
        .map_err(|_| Error::invalid("time zone", format!("{zone:?} is not like Asia/Tokyo or +09:00")))?;
    let mut config = config.with_information_schema(true);
    config.options_mut().execution.time_zone = Some(zone.to_owned());
    Ok(config)
}

/// The schema with its times shown in `zone`. The instants stay the same.
pub(super) fn in_zone(schema: SchemaRef, zone: &str) -> SchemaRef {
    let shift = |field: &Arc<Field>| match field.data_type() {
        DataType::Timestamp(unit, _) => {
            Field::clone(field).with_data_type(DataType::Timestamp(*unit, Some(zone.into())))
        }
        _ => Field::clone(field),
    };
    Arc::new(Schema::new(schema.fields().iter().map(shift).collect::<Vec<_>>()))
}

impl Tables {
    /// Registers the tables in a DataFusion context of the host's, with `prefix` before each name,
    /// and the JSON functions with them.
    ///
    /// The prefix lets one query span two Snapshots. The host's context keeps its own rules:
    /// nothing there makes SQL read-only, though these tables can never be written.
    pub fn register(&self, context: &SessionContext, prefix: &str) -> Result<()> {
        self.register_in_zone(context, prefix, UTC).map_err(classify)
    }

    fn register_in_zone(&self, context: &SessionContext, prefix: &str, zone: &str) -> Result<(), DataFusionError> {
        for table in Table::public() {
            let provider = Provider {
                shared: Arc::clone(&self.dataset.shared),
                manifest: Arc::clone(&self.manifest),
                table,
                schema: in_zone(table.sql_schema(), zone),
                open: Default::default(),
            };
            context.register_table(format!("{prefix}{table}"), Arc::new(provider))?;
        }
        for listing in Listing::ALL {
            // A copy without the session, which would otherwise hold itself.
            let tables = Self { session: Arc::default(), ..self.clone() };
            let listed = Listed { listing, tables, schema: in_zone(listing.schema(), zone) };
            context.register_table(format!("{prefix}{}", listing.name()), Arc::new(listed))?;
        }
        datafusion_functions_json::register_all(&mut *context.state_ref().write())
    }

    pub(super) fn session(&self, zone: &str) -> Result<SessionState> {
        let kept = self.session.get().filter(|_| zone == UTC);
        let mut state = match kept {
            Some(state) => state.clone(),
            None => {
                let state = SessionStateBuilder::new_with_default_features()
                    .with_config(configure(SessionConfig::new(), zone)?)
                    .with_runtime_env(runtime().build_arc().map_err(classify)?);
                let context = SessionContext::new_with_state(state.build());
                self.register_in_zone(&context, "", zone).map_err(classify)?;
                match zone {
                    UTC => self.session.get_or_init(|| context.state()).clone(),
                    _ => context.state(),
                }
            }
        };
        state.mark_start_execution();
        Ok(state)
    }
}

/// A table that is made from JSON files, and not stored as Parquet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Listing {
    Revisions,
    Labels,
}

impl Listing {
    pub(super) const ALL: [Self; 2] = [Self::Revisions, Self::Labels];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Revisions => "revisions",
            Self::Labels => "labels",
        }
    }

    pub(super) fn schema(self) -> SchemaRef {
        schema_of(match self {
            Self::Revisions => REVISIONS,
            Self::Labels => LABELS,
        })
    }

    /// The rows, with the types of `schema`.
    pub(super) async fn rows(self, tables: &Tables, schema: &SchemaRef) -> Result<RecordBatch> {
        let (shared, head) = (Arc::clone(&tables.dataset.shared), Arc::clone(&tables.head));
        let batch = match self {
            Self::Revisions => background::run(move || shared.revision_rows(&head)).await?,
            Self::Labels => label::rows(&tables.labels().await?)?,
        };
        super::stream::cast_batch(&batch, schema)
    }
}

/// A [`Listing`], which is read only when a query asks for it.
#[derive(Debug)]
struct Listed {
    listing: Listing,
    tables: Tables,
    schema: SchemaRef,
}

#[async_trait]
impl TableProvider for Listed {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let rows = self.listing.rows(&self.tables, &self.schema).await;
        let rows = rows.map_err(|error| DataFusionError::External(Box::new(error)))?;
        Ok(MemorySourceConfig::try_new_exec(&[vec![rows]], self.schema(), projection.cloned())?)
    }
}
