//! The same SQL on an Apache DataFusion Ballista cluster. It needs the feature `cluster`.
//!
//! The host runs the scheduler and the executors, with [`run_scheduler`] and [`run_executor`],
//! each on the configuration that [`Nodes`] gives. The two configuration types are Ballista's own,
//! so its crates are re-exported here, and their major version is part of this module's API.
//! The nodes read the Dataset's files themselves, with their own credentials: a query carries only the
//! names of its Snapshot's files. `examples/cluster_node.rs` in this crate is such a host.
//!
//! ```no_run
//! # async fn example(snapshot: pchronicle_core::Snapshot) -> Result<(), pchronicle_core::Error> {
//! let cluster = pchronicle_core::cluster::Cluster::new("http://scheduler.internal:50050")?;
//! let rows = snapshot.sql("SELECT model_name, sum(prompt_tokens) FROM steps GROUP BY 1").on(&cluster).collect().await?;
//! # Ok(()) }
//! ```

mod store;
mod views;

use std::net::SocketAddr;
use std::sync::Arc;

use ballista_core::extension::{SessionConfigExt, SessionStateExt};
use ballista_core::registry::BallistaFunctionRegistry;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::start_server;
use datafusion::common::DataFusionError;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::{SessionConfig, SessionContext};

pub use {ballista_executor, ballista_scheduler};

use self::store::CheckedStore;
use super::failure::classify;
use super::{Query, session};
use crate::dataset::error::{Error, Result, cause};
use crate::dataset::open::Dataset;
use crate::dataset::tables::Tables;

/// The address of a cluster, for [`Query::on`].
#[derive(Clone, Debug)]
pub struct Cluster {
    scheduler: String,
    partitions: Option<usize>,
}

impl Cluster {
    /// The cluster whose scheduler is at a URL such as `http://host:50050`. No connection is made yet.
    pub fn new(scheduler: &str) -> Result<Self> {
        match url::Url::parse(scheduler) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => {
                Ok(Self { scheduler: scheduler.into(), partitions: None })
            }
            _ => Err(Error::invalid("scheduler", format!("{scheduler:?} is not like http://host:50050"))),
        }
    }

    /// Splits each stage of a query into this many tasks. The cluster's number of cores is a good choice.
    #[must_use]
    pub fn partitions(self, partitions: std::num::NonZero<usize>) -> Self {
        Self { partitions: Some(partitions.get()), ..self }
    }

    pub(super) async fn session(&self, tables: &Tables, zone: &str) -> Result<SessionState> {
        let mut config = session::configure(SessionConfig::new_with_ballista(), zone)?;
        if let Some(partitions) = self.partitions {
            config = config.with_target_partitions(partitions);
        }
        let state = SessionStateBuilder::new_with_default_features().with_config(config).build();
        let mut state = state.upgrade_for_ballista(self.scheduler.clone()).map_err(classify)?;
        datafusion_functions_json::register_all(&mut state).map_err(classify)?;
        let context = SessionContext::new_with_state(state);
        views::register(&context, tables, zone).await?;
        Ok(context.state())
    }
}

impl Query {
    /// Runs the query on a cluster, which needs the feature `cluster`. Its [memory limit](Self::memory_limit)
    /// then bounds only the collected result: each executor has a limit of its own.
    pub fn on(mut self, cluster: &Cluster) -> Self {
        self.cluster = Some(cluster.clone());
        self
    }
}

/// Runs a scheduler that listens at `address`, until it fails or this future is dropped.
pub async fn run_scheduler(config: SchedulerConfig, address: SocketAddr) -> Result<()> {
    let cluster = BallistaCluster::new_from_config(&config).await.map_err(node_failed)?;
    start_server(cluster, address, Arc::new(config)).await.map_err(node_failed)
}

/// Runs an executor until it is told to stop. Ballista listens for `SIGINT` and `SIGTERM` to do so,
/// so give it a process of its own.
pub async fn run_executor(config: ExecutorProcessConfig) -> Result<()> {
    start_executor_process(Arc::new(config)).await.map_err(node_failed)
}

fn node_failed(error: impl ToString) -> Error {
    Error::Node { cause: cause(error.to_string()) }
}

/// Configures the scheduler and the executors of a cluster that serves some Datasets.
///
/// Ballista has no authentication, and runs any plan that it is sent: keep it on a private network.
#[derive(Clone, Debug)]
pub struct Nodes(Vec<Arc<CheckedStore>>);

impl Nodes {
    /// Nodes that can read these Datasets. Each must be opened at the same location as by the clients.
    pub fn serving<'a>(datasets: impl IntoIterator<Item = &'a Dataset>) -> Self {
        Self(datasets.into_iter().map(|dataset| Arc::new(CheckedStore::new(&dataset.shared.store))).collect())
    }

    /// The configuration for [`run_scheduler`], with its default addresses on loopback.
    pub fn scheduler(&self) -> SchedulerConfig {
        let nodes = self.clone();
        let builder = Arc::new(move |config| nodes.state(config));
        SchedulerConfig { override_session_builder: Some(builder), ..SchedulerConfig::default() }
    }

    /// The configuration for [`run_executor`], with its default addresses on loopback.
    pub fn executor(&self) -> Result<ExecutorProcessConfig> {
        let (state, nodes) = (self.state(SessionConfig::new_with_ballista()).map_err(classify)?, self.clone());
        Ok(ExecutorProcessConfig {
            override_function_registry: Some(Arc::new(BallistaFunctionRegistry::from(&state))),
            override_runtime_producer: Some(Arc::new(move |_| Ok(nodes.runtime()))),
            ..ExecutorProcessConfig::default()
        })
    }

    fn runtime(&self) -> Arc<RuntimeEnv> {
        let runtime = RuntimeEnv::default();
        // A node reads the Datasets that it serves, and no other file of its machine.
        let local = datafusion::execution::object_store::ObjectStoreUrl::local_filesystem();
        runtime.register_object_store(local.as_ref(), Arc::new(object_store::memory::InMemory::new()));
        for store in &self.0 {
            if let Ok(url) = url::Url::parse(&store.url) {
                runtime.register_object_store(&url, Arc::clone(store) as _);
            }
        }
        Arc::new(runtime)
    }

    fn state(&self, config: SessionConfig) -> Result<SessionState, DataFusionError> {
        let state = ballista_core::utils::default_session_builder(config)?;
        let mut state = SessionStateBuilder::new_from_existing(state).with_runtime_env(self.runtime()).build();
        datafusion_functions_json::register_all(&mut state).map(|()| state)
    }
}
