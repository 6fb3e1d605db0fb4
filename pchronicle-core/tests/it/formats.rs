//! A host's own format, through ingests, rebuilds and exports.

use pchronicle_core::format::{Detection, Input, Output, ReadError, Record, Registry, SourceFormat};
use pchronicle_core::model::{Run, Speaker, Step, Trajectory};
use pchronicle_core::{Error, Missing};
use serde_json::{Value, json};

use crate::fixture::Fixture;

/// Reads any file as one run, whose message is this version. Version 0 reads nothing.
struct Versioned(u32);

impl SourceFormat for Versioned {
    fn name(&self) -> &'static str {
        "versioned"
    }

    fn version(&self) -> u32 {
        self.0
    }

    fn detect(&self, _: &Record<'_>) -> Detection {
        (self.0 > 0).into()
    }

    fn read(&self, _: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let mut trajectory = Trajectory::new(Run::default());
        trajectory.push(Step::new(Speaker::User, self.0.to_string()));
        out.trajectory(trajectory);
        Ok(())
    }
}

#[tokio::test]
async fn another_version_of_a_format_reads_unchanged_files_again() {
    let it = Fixture::memory().await;
    it.write("a.json", json!({"mine": true}));
    let dataset = |version| it.dataset.clone().with_formats(Registry::new().with(Versioned(version)));
    let ingest = async |version| dataset(version).ingest().path(&it.inputs).await.unwrap();
    assert_eq!(ingest(0).await.set_aside.len(), 1);
    let (first, same, second) = (ingest(1).await, ingest(1).await, ingest(2).await);
    assert_eq!((first.added, same.unchanged, second.updated), (1, 1, 1));
    assert!(first.snapshot.id() == same.snapshot.id() && first.snapshot.id() != second.snapshot.id());
    assert_eq!(it.rows("SELECT message FROM steps").await, json!([["2"]]));

    let key = first.snapshot.sql("SELECT run_key FROM runs").rows::<String>().await.unwrap().remove(0);
    let load = async |version| dataset(version).snapshot_at(first.snapshot.id()).await.unwrap().trajectory(&key).await;
    assert_eq!(load(1).await.unwrap().steps[0].message.text, "1");
    assert!(load(2).await.unwrap_err().to_string().contains("another version of its format"));

    tokio::spawn(dataset(3).rebuild()).await.unwrap().unwrap();
    assert_eq!(ingest(3).await.unchanged, 1);
    let without = it.dataset.rebuild().await.unwrap_err();
    assert!(
        matches!(&without, Error::NotFound { kind: Missing::Format, name, .. } if name == "versioned"),
        "{without}"
    );
}

#[tokio::test]
async fn a_log_that_is_exported_alone_comes_back_as_it_came() {
    let it = Fixture::memory().await;
    let log = |session: &str| {
        let row = json!({"session_id": session, "step_id": 1, "messages": [{"role": "user", "content": "Hi"}],
            "response": {"role": "assistant", "content": "Hello"}});
        json!({"mine": 7, "session_steps": [row]})
    };
    it.write("a.json", log("a"));
    let snapshot = it.ingest().await.snapshot;
    let format = snapshot.sources().await.unwrap().remove(0).format.unwrap();
    let alone = snapshot.export(&format).write_to(Vec::new()).await.unwrap();
    assert_eq!((serde_json::from_slice::<Value>(&alone.out).unwrap(), alone.losses), (log("a"), Vec::new()));

    it.write("b.json", log("b"));
    let snapshot = it.ingest().await.snapshot;
    let losses = snapshot.export(&format).write_to(Vec::new()).await.unwrap().losses;
    let first = snapshot.sql("SELECT run_key FROM runs WHERE session_id = 'a'").rows::<String>().await.unwrap().pop();
    assert!(!losses.is_empty() && losses.iter().all(|loss| loss.first_run_key == first), "{losses:?}");
}
