//! The database behind an [`Authority`](super::authority::Authority).
//!
//! Both backends run the same statements. One thread writes and one reads, each on a connection of its own,
//! and all the jobs of a tenant that wait together share one transaction, and so one flush to disk.

#[cfg(feature = "postgres")]
mod postgres;
mod schema;
mod sqlite;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
};

use bundle::Timestamp;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::{GovernanceError, Result, authority::AuditHead};

/// The most jobs in one round of transactions.
const BATCH: usize = 256;

/// A parameter or a column. None is ever null.
#[derive(Clone, Debug)]
pub(super) enum Cell {
    Text(String),
    Integer(i64),
}

impl Cell {
    pub(super) fn json(value: &impl Serialize) -> Result<Self> {
        serde_json::to_string(value).map(Self::Text).map_err(|cause| GovernanceError::invalid("a record", cause))
    }

    pub(super) fn text(value: impl ToString) -> Self {
        Self::Text(value.to_string())
    }

    pub(super) fn count(value: u64) -> Self {
        Self::Integer(value.try_into().unwrap_or(i64::MAX))
    }

    pub(super) fn time(value: Timestamp) -> Self {
        Self::Integer(value.unix_micros())
    }
}

trait Connection {
    /// Begins a transaction that sees one tenant. One that writes excludes all others that write for that tenant.
    fn begin(&mut self, tenant: &str, writes: bool) -> Result<()>;

    /// Runs a statement whose parameters are `$1`, `$2` and so on.
    fn query(&mut self, statement: &'static str, parameters: &[Cell]) -> Result<Vec<Vec<Cell>>>;

    fn commit(&mut self) -> Result<()>;
}

#[derive(Clone)]
pub(super) enum Location {
    Sqlite(PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(Box<postgres::Settings>),
}

impl Location {
    pub(super) fn sqlite(path: &Path) -> Result<Self> {
        let invalid = |cause: &dyn ToString| GovernanceError::invalid("the database's path", cause.to_string());
        let text = path.to_str().unwrap_or_default();
        // Taken for a file, a connection string would give this process a breaker of its own.
        let is_key = |key: &str| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
        if text.contains("://") || text.split_once('=').is_some_and(|(first, _)| is_key(first.trim())) {
            return Err(invalid(&"it looks like a connection string; for Postgres, use `Authority::connect`"));
        }
        std::path::absolute(path).map(Self::Sqlite).map_err(|cause| invalid(&cause))
    }

    #[cfg(feature = "postgres")]
    pub(super) fn postgres(text: &str) -> Result<Self> {
        postgres::Settings::parse(text).map(|settings| Self::Postgres(Box::new(settings)))
    }

    fn connect(&self) -> Result<Box<dyn Connection>> {
        Ok(match self {
            Self::Sqlite(path) => Box::new(sqlite::Sqlite::open(path)?),
            #[cfg(feature = "postgres")]
            Self::Postgres(settings) => Box::new(postgres::Postgres::connect(settings)?),
        })
    }
}

fn storage(cause: impl ToString) -> GovernanceError {
    GovernanceError::Storage { cause: cause.to_string() }
}

/// One tenant's view of the database, within a transaction.
pub(super) struct Transaction<'a> {
    connection: &'a mut dyn Connection,
    pub(super) tenant: &'a str,
    /// When the current job began.
    pub(super) now: Timestamp,
    /// The end of the audit chain, once it has been read.
    pub(super) head: Option<AuditHead>,
}

impl Transaction<'_> {
    /// Runs a statement in which `$1` is the tenant, and `parameters` begin at `$2`.
    pub(super) fn rows(&mut self, statement: &'static str, parameters: &[Cell]) -> Result<Vec<Vec<Cell>>> {
        self.connection.query(statement, &[&[Cell::text(self.tenant)], parameters].concat())
    }

    pub(super) fn execute(&mut self, statement: &'static str, parameters: &[Cell]) -> Result<()> {
        self.rows(statement, parameters).map(drop)
    }

    /// The JSON in the one column of each row.
    pub(super) fn all<T: DeserializeOwned>(&mut self, statement: &'static str, parameters: &[Cell]) -> Result<Vec<T>> {
        let parse = |row: Vec<Cell>| match &row[..] {
            [Cell::Text(body)] => serde_json::from_str(body).map_err(damaged),
            _ => Err(damaged("it is not text")),
        };
        self.rows(statement, parameters)?.into_iter().map(parse).collect()
    }

    pub(super) fn one<T: DeserializeOwned>(
        &mut self,
        statement: &'static str,
        parameters: &[Cell],
    ) -> Result<Option<T>> {
        Ok(self.all(statement, parameters)?.pop())
    }
}

pub(super) fn damaged(cause: impl ToString) -> GovernanceError {
    GovernanceError::Damaged { cause: cause.to_string() }
}

trait Job: Send {
    /// An error means that the transaction is lost. Any other is the job's own result.
    fn run(&mut self, transaction: &mut Transaction<'_>) -> Result<()>;

    fn answer(self: Box<Self>, committed: Result<()>);
}

struct Errand<T, F> {
    work: Option<F>,
    result: Result<T>,
    sender: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnOnce(&mut Transaction<'_>) -> Result<T> + Send> Job for Errand<T, F> {
    fn run(&mut self, transaction: &mut Transaction<'_>) -> Result<()> {
        if let Some(work) = self.work.take() {
            self.result = work(transaction);
        }
        match &self.result {
            Err(cause @ GovernanceError::Storage { .. }) => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    fn answer(self: Box<Self>, committed: Result<()>) {
        // The caller may have stopped waiting.
        let _ = self.sender.send(committed.and(self.result));
    }
}

type Queue = mpsc::Sender<(Arc<str>, Box<dyn Job>)>;

/// The queues of the two threads, which end when it is dropped.
pub(super) struct Store {
    writer: Queue,
    reader: Queue,
}

impl Store {
    pub(super) async fn open(location: Location) -> Result<Self> {
        Ok(Self { writer: Worker::start(location.clone(), true).await?, reader: Worker::start(location, false).await? })
    }

    /// Returns once what `work` wrote is durable. That is kept also if `work` then refuses with an error of its own.
    pub(super) async fn write<T, F>(&self, tenant: &Arc<str>, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    {
        submit(&self.writer, tenant, work).await
    }

    /// Reads without waiting for any writer.
    pub(super) async fn read<T, F>(&self, tenant: &Arc<str>, work: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
    {
        submit(&self.reader, tenant, work).await
    }
}

fn gone() -> GovernanceError {
    storage("its thread has ended")
}

async fn submit<T, F>(queue: &Queue, tenant: &Arc<str>, work: F) -> Result<T>
where
    T: Send + 'static,
    F: FnOnce(&mut Transaction<'_>) -> Result<T> + Send + 'static,
{
    let (sender, receiver) = oneshot::channel();
    let errand = Errand { work: Some(work), result: Err(gone()), sender };
    queue.send((Arc::clone(tenant), Box::new(errand))).map_err(|_| gone())?;
    receiver.await.map_err(|_| gone())?
}

struct Worker {
    location: Location,
    writes: bool,
    /// Dropped after a failure, which also rolls back.
    connection: Option<Box<dyn Connection>>,
}

impl Worker {
    async fn start(location: Location, writes: bool) -> Result<Queue> {
        let (queue, jobs): (Queue, _) = mpsc::channel();
        let (ready, started) = oneshot::channel();
        let serve = move || {
            let connection = match location.connect() {
                Ok(connection) => Some(connection),
                Err(cause) => return drop(ready.send(Err(cause))),
            };
            let _ = ready.send(Ok(()));
            let mut worker = Self { location, writes, connection };
            while let Ok(first) = jobs.recv() {
                let mut tenants = BTreeMap::<_, Vec<_>>::new();
                for (tenant, job) in std::iter::once(first).chain(jobs.try_iter().take(BATCH - 1)) {
                    tenants.entry(tenant).or_default().push(job);
                }
                for (tenant, mut batch) in tenants {
                    let committed = worker.transact(&tenant, &mut batch);
                    batch.into_iter().for_each(|job| job.answer(committed.clone()));
                }
            }
        };
        std::thread::Builder::new().name("pvisor-governance".to_owned()).spawn(serve).map_err(storage)?;
        started.await.map_err(|_| gone())?.map(|()| queue)
    }

    fn transact(&mut self, tenant: &str, batch: &mut [Box<dyn Job>]) -> Result<()> {
        let begin = |mut connection: Box<dyn Connection>| connection.begin(tenant, self.writes).map(|()| connection);
        // A connection that the server closed while it was idle fails here, before any job has run.
        let mut connection = match self.connection.take().map(begin) {
            Some(Ok(connection)) => connection,
            _ => begin(self.location.connect()?)?,
        };
        let mut transaction = Transaction { connection: &mut *connection, tenant, now: Timestamp::now(), head: None };
        for job in batch {
            transaction.now = Timestamp::now();
            job.run(&mut transaction)?;
        }
        connection.commit()?;
        self.connection = Some(connection);
        Ok(())
    }
}
