//! A query, with its parameters and limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::ExecutionPlan;
use datafusion_functions_json::JSON_UNION_DATA_TYPE;
use datafusion_functions_json::udfs::json_union_to_text_udf;
use futures::TryStreamExt;
use serde::de::DeserializeOwned;

use super::budget::{Budget, DEFAULT_MEMORY};
use super::failure::classify;
use super::stream::{Limits, QueryStream};
use super::{Param, checkpoint, dates, functions, guard, rows, session, threads};
use crate::dataset::error::{Error, Result};
use crate::dataset::progress::Cancel;
use crate::dataset::tables::Tables;

/// One read-only SQL statement, made by [`Tables::sql`]. Nothing happens until
/// [`rows`](Self::rows), [`collect`](Self::collect) or [`stream`](Self::stream) is awaited.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    tables: Tables,
    sql: String,
    parameters: HashMap<String, ScalarValue>,
    positions: usize,
    zone: String,
    timeout: Option<Duration>,
    memory: usize,
    cancel: Cancel,
    #[cfg(feature = "cluster")]
    pub(super) cluster: Option<super::cluster::Cluster>,
}

impl Tables {
    /// Prepares a query. [`schema`](crate::schema) has the tables, their columns and the dialect.
    pub fn sql(&self, sql: impl Into<String>) -> Query {
        Query {
            tables: self.clone(),
            sql: sql.into(),
            parameters: HashMap::new(),
            positions: 0,
            zone: session::UTC.into(),
            timeout: None,
            memory: DEFAULT_MEMORY,
            cancel: Cancel::new(),
            #[cfg(feature = "cluster")]
            cluster: None,
        }
    }
}

impl Query {
    /// Gives the next of `$1`, `$2` and so on its value.
    pub fn bind(mut self, value: impl Into<Param>) -> Self {
        self.positions += 1;
        let name = self.positions.to_string();
        self.bind_named(name, value)
    }

    /// Gives `$name` its value.
    pub fn bind_named(mut self, name: impl Into<String>, value: impl Into<Param>) -> Self {
        self.parameters.insert(name.into(), value.into().0);
        self
    }

    /// Shows times, cuts days and reads time literals in this zone, such as `Asia/Tokyo` or
    /// `+09:00`. The default is UTC.
    pub fn time_zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = zone.into();
        self
    }

    /// Fails with [`Error::Timeout`] if the last row has not been delivered by then.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Fails with [`Error::MemoryLimit`] if sorts, joins, groups and windows together need more than
    /// this many bytes, or if one batch of rows, one function call or a gathered result does. The default is 2 GiB.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// Stops when `cancel` is set. Dropping the future or the stream stops the query too.
    pub fn cancel(mut self, cancel: &Cancel) -> Self {
        self.cancel = cancel.clone();
        self
    }

    /// Runs the query, and reads each row into a `T`.
    ///
    /// A struct or a map takes the columns by name, and a tuple or a `Vec` in order. Any other type
    /// takes the only column. A column that may be null needs an `Option`. Times with a zone are RFC 3339 text,
    /// which [`Timestamp`](bundle::Timestamp) reads. JSON columns stay text, and a float that is not
    /// finite is null.
    ///
    /// As with any input of serde's, an `Option` field that no column is named for is `None`. To catch a misspelt one,
    /// put `#[serde(deny_unknown_fields)]` on the struct.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> pchronicle_core::Result<()> {
    /// # use pchronicle_core::{Dataset, Location};
    /// # let snapshot = Dataset::open_or_create(Location::memory()).await?.snapshot().await?;
    /// #[derive(serde::Deserialize)]
    /// struct Spend {
    ///     runs: u64,
    ///     cost_usd: Option<f64>,
    /// }
    ///
    /// let query = snapshot.sql("SELECT count(*) AS runs, sum(cost_usd) AS cost_usd FROM runs");
    /// let spend: Vec<Spend> = query.clone().rows().await?;
    /// assert_eq!((spend[0].runs, spend[0].cost_usd), (0, None));
    /// assert_eq!(query.rows::<(u64, Option<f64>)>().await?, [(0, None)]);
    /// # Ok(()) }
    /// ```
    pub async fn rows<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let batches = self.collect().await?;
        let mut all = Vec::new();
        batches.into_iter().try_for_each(|batch| rows::read(&batch, &mut all))?;
        Ok(all)
    }

    /// Runs the query and gathers its rows as Arrow batches. There is always at least one batch, which may be empty.
    pub async fn collect(self) -> Result<Vec<RecordBatch>> {
        let limit = self.memory;
        let mut stream = self.stream().await?;
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = stream.try_next().await? {
            // Batches may be slices of one buffer, which must not count once for each.
            let used = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
            bytes += used.flatten().sum::<usize>();
            if bytes > limit {
                return Err(Error::MemoryLimit { limit });
            }
            batches.push(batch);
        }
        if batches.is_empty() {
            batches.push(RecordBatch::new_empty(stream.schema()));
        }
        Ok(batches)
    }

    /// Starts the query, and yields its rows as they are found.
    pub async fn stream(self) -> Result<QueryStream> {
        let budget = Arc::new(Budget::new(self.memory));
        let mut limits = Limits::start(self.timeout, &budget, &self.cancel);
        let start = threads::start(async move { self.prepare(&budget).await });
        let batches = limits.guard(Box::pin(start)).await?;
        Ok(QueryStream::new(batches, limits))
    }

    async fn prepare(&self, budget: &Arc<Budget>) -> Result<(Arc<dyn ExecutionPlan>, TaskContext)> {
        let failed = |error| budget.classify(error);
        #[cfg(feature = "cluster")]
        if let Some(cluster) = &self.cluster {
            let state = cluster.session(&self.tables, &self.zone).await?;
            let plan = state.create_physical_plan(&self.plan(&state).await?).await.map_err(failed)?;
            return Ok((plan, TaskContext::from(&state)));
        }
        let mut state = self.tables.session(&self.zone)?;
        let config = state.config_mut();
        *config = config.clone().with_batch_size(budget.batch_rows());
        // Nothing is spilled, so a sort need not set memory aside for that.
        config.options_mut().execution.sort_spill_reservation_bytes = 0;
        functions::bound_scalars(&mut state, budget).map_err(failed)?;
        let plan = self.plan(&state).await?;
        let plan = state.optimize(&plan).and_then(|plan| functions::bound_operators(plan, budget)).map_err(failed)?;
        let plan = state.query_planner().create_physical_plan(&plan, &state).await;
        let plan = plan.and_then(|plan| checkpoint::insert(plan, budget)).map_err(failed)?;
        let runtime = session::runtime().with_memory_pool(Arc::clone(budget) as _).build_arc().map_err(failed)?;
        Ok((plan, TaskContext::from(&state).with_runtime(runtime)))
    }

    async fn plan(&self, state: &SessionState) -> Result<LogicalPlan> {
        let mut plan = guard::plan(state, &self.sql).await?;
        let wanted = plan.get_parameter_names().map_err(classify)?;
        let is_bound = |name: &&String| self.parameters.contains_key(name.trim_start_matches('$'));
        if let Some(name) = wanted.iter().filter(|name| !is_bound(name)).min() {
            return Err(Error::invalid("parameters", format!("{name} has no value")));
        }
        if let Some(name) = self.parameters.keys().filter(|name| !wanted.contains(&format!("${name}"))).min() {
            return Err(Error::invalid("parameters", format!("the query has no ${name}")));
        }
        if !wanted.is_empty() {
            let mut values = self.parameters.clone();
            for value in values.values_mut() {
                // As the columns are, so that both are cut into the same days.
                if let ScalarValue::TimestampMicrosecond(_, Some(zone)) = value {
                    *zone = self.zone.as_str().into();
                }
            }
            plan = plan.with_param_values(values).map_err(classify)?;
        }
        if self.zone != session::UTC {
            plan = dates::in_zone(plan, state.config_options()).map_err(classify)?;
        }
        spell_json(plan)
    }
}

/// `->` gives an Arrow union, which few consumers can read. In a result it becomes JSON text.
fn spell_json(plan: LogicalPlan) -> Result<LogicalPlan> {
    if !plan.schema().fields().iter().any(|field| field.data_type() == &*JSON_UNION_DATA_TYPE) {
        return Ok(plan);
    }
    let columns = plan.schema().iter().map(|(table, field)| {
        let column = Expr::from((table, field));
        match field.data_type() == &*JSON_UNION_DATA_TYPE {
            true => json_union_to_text_udf().call(vec![column]).alias(field.name()),
            false => column,
        }
    });
    let columns: Vec<_> = columns.collect();
    LogicalPlanBuilder::from(plan).project(columns).and_then(LogicalPlanBuilder::build).map_err(classify)
}
