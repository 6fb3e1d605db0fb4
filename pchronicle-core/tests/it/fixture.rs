//! A Dataset on some kind of storage, a folder of inputs, and small trajectories to put there.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use bundle::lifecycle::{Finished, Step};
use bundle::transcript::{Message, Role};
use bundle::{AttemptId, Event, Identity, Outcome, RunId};
use futures::TryStreamExt;
use pchronicle_core::arrow::array::RecordBatch;
use pchronicle_core::arrow::json::{WriterBuilder, writer::JsonArray};
use pchronicle_core::object_store::{ObjectStore, ObjectStoreExt, local::LocalFileSystem, memory::InMemory};
use pchronicle_core::{Dataset, IngestReport, Location, SnapshotRetention, Tables};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Makes a test of each `async fn(Fixture)` for a folder, an object store in memory, and S3.
macro_rules! on_every_store {
    ($($name:ident),* $(,)?) => {
        mod in_folder {
            $(#[tokio::test] async fn $name() { super::$name(super::Fixture::folder().await).await })*
        }
        mod in_memory {
            $(#[tokio::test] async fn $name() { super::$name(super::Fixture::memory().await).await })*
        }
        #[cfg(feature = "s3")]
        mod in_s3 {
            $(#[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs SeaweedFS"]
            async fn $name() { super::$name(super::Fixture::s3().await).await })*
        }
    };
}

pub(crate) struct Fixture {
    pub(crate) dataset: Dataset,
    pub(crate) inputs: PathBuf,
    /// The Dataset's files, behind its back.
    pub(crate) raw: Arc<dyn ObjectStore>,
    /// How another process finds the Dataset.
    pub(crate) address: String,
    pub(crate) scratch: TempDir,
}

pub(crate) async fn open(location: Location) -> Dataset {
    Dataset::open_or_create(location).await.unwrap().with_formats(pchronicle_formats::registry())
}

impl Fixture {
    async fn new(scratch: TempDir, location: Location, raw: Arc<dyn ObjectStore>, address: String) -> Self {
        let inputs = scratch.path().canonicalize().unwrap().join("inputs");
        std::fs::create_dir(&inputs).unwrap();
        Self { dataset: open(location).await, inputs, raw, address, scratch }
    }

    pub(crate) async fn folder() -> Self {
        let scratch = TempDir::new().unwrap();
        let folder = scratch.path().join("dataset");
        std::fs::create_dir(&folder).unwrap();
        let raw = Arc::new(LocalFileSystem::new_with_prefix(&folder).unwrap());
        Self::new(scratch, (&folder).into(), raw, folder.display().to_string()).await
    }

    pub(crate) async fn memory() -> Self {
        let raw = Arc::new(InMemory::new());
        let location = Location::object_store("memory://test", raw.clone(), "");
        Self::new(TempDir::new().unwrap(), location, raw, String::new()).await
    }

    #[cfg(feature = "s3")]
    pub(crate) async fn s3() -> Self {
        let (address, raw) = crate::seaweed::new_prefix();
        Self::new(TempDir::new().unwrap(), locate(&address), raw, address).await
    }

    /// A handle that shares nothing with the first, as another process's would not.
    pub(crate) async fn reopen(&self) -> Dataset {
        open(self.dataset.location().clone()).await
    }

    pub(crate) fn write(&self, name: &str, contents: impl ToString) -> PathBuf {
        let path = self.inputs.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents.to_string()).unwrap();
        path
    }

    pub(crate) async fn ingest(&self) -> IngestReport {
        self.dataset.ingest().path(&self.inputs).await.unwrap()
    }

    pub(crate) async fn rows(&self, sql: &str) -> Value {
        rows(&self.dataset.snapshot().await.unwrap(), sql).await
    }

    /// The paths of the Dataset's files, sorted.
    pub(crate) async fn files(&self) -> Vec<String> {
        let mut files: Vec<_> =
            self.raw.list(None).map_ok(|file| file.location.to_string()).try_collect().await.unwrap();
        files.sort();
        files
    }

    pub(crate) async fn read_file(&self, path: &str) -> Vec<u8> {
        self.raw.get(&path.into()).await.unwrap().bytes().await.unwrap().to_vec()
    }

    pub(crate) async fn replace_file(&self, path: &str, bytes: Vec<u8>) {
        self.raw.put(&path.into(), bytes.into()).await.unwrap();
    }

    /// Starts the present test again in a new process, where `child` gives this Dataset and `job`.
    pub(crate) fn spawn(&self, job: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--include-ignored", "--nocapture", std::thread::current().name().unwrap()]);
        command.env(CHILD, json!([self.address, job]).to_string()).stdout(std::process::Stdio::null());
        command
    }
}

const CHILD: &str = "PCHRONICLE_TEST_CHILD";

/// In a process from [`Fixture::spawn`], where the Dataset is and what to do.
pub(crate) fn child() -> Option<(Location, String)> {
    let (address, job): (String, String) = serde_json::from_str(&std::env::var(CHILD).ok()?).unwrap();
    Some((locate(&address), job))
}

fn locate(address: &str) -> Location {
    #[cfg(feature = "s3")]
    if let Some((endpoint, url)) = address.split_once(' ').filter(|_| address.starts_with("http://")) {
        return Location::s3(url, &crate::seaweed::access(endpoint)).unwrap();
    }
    address.into()
}

/// Spares nothing that need not be.
pub(crate) fn ruthless() -> SnapshotRetention {
    SnapshotRetention::new().grace(Duration::ZERO)
}

/// A result, as an array with an array for each row.
pub(crate) fn table(batches: &[RecordBatch]) -> Value {
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
    let rows: Vec<Value> = serde_json::from_slice(&writer.into_inner()).unwrap();
    let columns = batches[0].schema();
    rows.iter().map(|row| columns.fields().iter().map(|field| row[field.name()].clone()).collect::<Value>()).collect()
}

pub(crate) async fn rows(tables: &Tables, sql: &str) -> Value {
    table(&tables.sql(sql).collect().await.unwrap_or_else(|error| panic!("{sql}: {error}")))
}

/// An ATIF run: a prompt, then a reply that spends `tokens` and makes one call.
pub(crate) fn atif(session: &str, tokens: u64) -> Value {
    json!({
        "schema_version": "ATIF-v1.7",
        "session_id": session,
        "agent": {"name": "tester", "version": "1", "model_name": "small"},
        "steps": [
            {"step_id": 1, "source": "user", "timestamp": "2026-01-01T20:00:00Z", "message": format!("Task of {session}")},
            {
                "step_id": 2, "source": "agent", "timestamp": "2026-01-01T20:00:05Z", "message": "Looking.",
                "tool_calls": [{"tool_call_id": "c1", "function_name": "bash", "arguments": {"command": format!("ls {session}")}}],
                "observation": {"results": [{"source_call_id": "c1", "content": format!("files of {session}")}]},
                "metrics": {"prompt_tokens": tokens, "completion_tokens": 1},
            },
        ],
    })
}

/// Text that does not compress, so that its file is too large to be rewritten in passing.
pub(crate) fn noise(seed: &str, bytes: usize) -> String {
    (0..bytes / 64).map(|at| bundle::Digest::of(format!("{seed} {at}").as_bytes()).to_string()).collect()
}

/// As [`atif`], with `bytes` of noise in its first message and in its call's result.
pub(crate) fn heavy(session: &str, tokens: u64, bytes: usize) -> Value {
    let mut run = atif(session, tokens);
    run["steps"][1]["message"] = noise(session, bytes).into();
    run["steps"][1]["observation"]["results"][0]["content"] = noise(&format!("{session} result"), bytes).into();
    run
}

/// Makes one Attempt's events.
#[derive(Clone, Copy)]
pub(crate) struct Script {
    pub(crate) run: RunId,
    pub(crate) attempt: AttemptId,
}

impl Script {
    pub(crate) fn new() -> Self {
        Self { run: RunId::generate(), attempt: AttemptId::generate() }
    }

    pub(crate) fn created(self, task: &str) -> Event {
        Event::new(self.run, self.attempt, 1, &Identity::new().task(task)).unwrap()
    }

    pub(crate) fn said(self, seq: u64, text: &str) -> Event {
        Event::new(self.run, self.attempt, seq, &Step::from(Message::text(Role::Assistant, text))).unwrap()
    }

    pub(crate) fn finished(self, seq: u64, outcome: Outcome) -> Event {
        Event::new(self.run, self.attempt, seq, &Finished::new(outcome, outcome.is_terminal())).unwrap()
    }

    pub(crate) fn whole(self, task: &str) -> [Event; 3] {
        [self.created(task), self.said(2, &format!("Doing {task}")), self.finished(3, Outcome::Succeeded)]
    }
}
