//! Erasing Sources and captured Runs.

use bundle::{EventSink, Outcome};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use pchronicle_core::arrow::array::{Array, AsArray};
use pchronicle_core::{Error, Recipe, SourceId};
use serde_json::json;

use crate::fixture::{Fixture, Script, atif, heavy, rows};

on_every_store!(an_erased_source_is_gone_from_all_of_history, an_erased_run_takes_its_bundle_and_stays_away);

/// The stored files in which `text` can be found, with Parquet decoded by a reader that is not ours.
pub(crate) async fn files_with(it: &Fixture, text: &str) -> Vec<String> {
    let holds = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(text);
    let mut found = Vec::new();
    for file in it.files().await {
        let bytes = bytes::Bytes::from(it.read_file(&file).await);
        let mut is_found = holds(&bytes);
        if file.ends_with(".parquet") {
            for batch in ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap() {
                is_found |= batch.unwrap().columns().iter().any(|column| {
                    let values = column.as_string_opt::<i32>().map(|texts| texts.value_data());
                    values.or(column.as_binary_opt::<i32>().map(|chunks| chunks.value_data())).is_some_and(holds)
                        && !column.is_empty()
                });
            }
        }
        found.extend(is_found.then_some(file));
    }
    found
}

async fn source(it: &Fixture, name: &str) -> SourceId {
    let sources = it.dataset.snapshot().await.unwrap().sources().await.unwrap();
    sources.iter().find(|source| source.path.ends_with(name)).unwrap().id
}

async fn an_erased_source_is_gone_from_all_of_history(it: Fixture) {
    it.write("early.json", atif("early", 1));
    let untouched = it.ingest().await.snapshot.id();
    it.write("patient-zero.json", atif("patient-zero", 10));
    (0..8).for_each(|n| drop(it.write(&format!("{n}.json"), heavy(&n.to_string(), 1, 100_000))));
    let first = it.ingest().await.snapshot;
    let revision = first.revise(Recipe::new().filter("prompt_tokens > 0")).await.unwrap();
    let without = revision.revise(Recipe::new().filter("prompt_tokens = 1")).await.unwrap();
    it.dataset.keep("first", first.id()).await.unwrap();
    // The large files now hold superseded rows, of this Source and of another.
    it.write("patient-zero.json", atif("patient-zero", 20));
    it.write("0.json", atif("0", 1000));
    let second = it.ingest().await.snapshot;
    assert!(!files_with(&it, "patient-zero").await.is_empty());

    let erasure = it.dataset.erase_source(source(&it, "patient-zero.json").await, "asked to").await.unwrap();
    assert_eq!(files_with(&it, "patient-zero").await, [""; 0]);
    assert_eq!((erasure.snapshots.len(), erasure.revisions.len(), erasure.tombstone.digests.len()), (2, 2, 2));

    let dataset = it.reopen().await;
    let total = "SELECT sum(prompt_tokens) FROM steps";
    for (old, tokens) in [(first.id(), 9), (second.id(), 1008)] {
        let successor = erasure.snapshots[&old];
        assert!(
            matches!(dataset.snapshot_at(old).await, Err(Error::RetiredSnapshot { successor: named, .. }) if named == successor)
        );
        assert_eq!(rows(&dataset.snapshot_at(successor).await.unwrap(), total).await, json!([[tokens]]));
    }
    assert_eq!(rows(&dataset.snapshot_at(untouched).await.unwrap(), total).await, json!([[1]]));
    assert_eq!(dataset.snapshot_named("first").await.unwrap().id(), erasure.snapshots[&first.id()]);
    assert!(matches!(dataset.revision(revision.id()).await, Err(Error::RetiredRevision { .. })));
    let lineage = dataset.revision(erasure.revisions[&without.id()]).await.unwrap().lineage().await.unwrap();
    assert_eq!((lineage.revisions[1].id, lineage.revisions[1].runs), (erasure.revisions[&revision.id()], 9));
    assert_eq!(lineage.snapshot_id, erasure.snapshots[&first.id()]);
    assert!(first.revise(Recipe::new()).await.is_err(), "an old handle must not bring it back");

    // Neither its path, nor its bytes under another, come back.
    it.write("patient-zero.json", atif("patient-zero", 30));
    it.write("renamed.json", atif("patient-zero", 10));
    it.write("later.json", atif("later", 1));
    let report = it.ingest().await;
    assert_eq!((report.added, report.erased.len()), (1, 2));
    assert_eq!(files_with(&it, "patient-zero").await, [""; 0]);
    assert!(dataset.verify().await.unwrap().is_empty());
    assert_eq!(dataset.tombstones().await.unwrap(), std::slice::from_ref(&erasure.tombstone));
    assert_eq!(dataset.check_erasure(&erasure.tombstone).await.unwrap(), [""; 0]);
}

async fn an_erased_run_takes_its_bundle_and_stays_away(it: Fixture) {
    let sink = it.dataset.event_sink();
    sink.append(&Script::new().whole("harmless")).await.unwrap();
    let bundle = crate::capture::record(&it, "embarrassing").seal(Outcome::Failed).unwrap();
    it.ingest().await;
    let holders = files_with(&it, "embarrassing").await;
    let backup = it.read_file(&holders[0]).await;

    let tombstone = it.dataset.erase_run(bundle.run_id(), "").await.unwrap().tombstone;
    let delivery = bundle.deliver(&sink).await.unwrap();
    assert_eq!((delivery.delivered, delivery.rejected.len(), it.ingest().await.erased.len()), (0, 4, 1));
    assert_eq!(files_with(&it, "embarrassing").await, [""; 0]);
    let left = "SELECT task, (SELECT count(*) AS n FROM events), (SELECT count(*) AS m FROM effects) FROM runs";
    assert_eq!(it.rows(left).await, json!([["harmless", 3, 0]]));

    // The check looks at the storage, and so finds a file that someone restored.
    it.replace_file(&holders[0], backup).await;
    assert!(matches!(&it.dataset.check_erasure(&tombstone).await.unwrap()[..], [url] if url.ends_with(&holders[0])));
    assert!(matches!(it.dataset.erase_run(Script::new().run, "").await, Err(Error::NotFound { .. })));
}

#[tokio::test]
async fn a_source_that_once_had_the_same_bytes_is_pointed_out() {
    let it = Fixture::folder().await;
    ["a.json", "copy.json"].iter().for_each(|name| drop(it.write(name, atif("a", 1))));
    it.ingest().await;
    // Only an older Snapshot now has the copy's bytes.
    it.write("copy.json", atif("a", 2));
    it.ingest().await;
    let erased = source(&it, "/a.json").await;
    for _ in 0..2 {
        let erasure = it.dataset.erase_source(erased, "").await.unwrap();
        assert!(matches!(&erasure.copies[..], [copy] if copy.path.ends_with("copy.json")));
    }
}

#[tokio::test]
async fn a_revision_that_may_quote_the_source_is_pointed_out() {
    let it = Fixture::folder().await;
    ["a", "b"].iter().for_each(|name| drop(it.write(&format!("{name}.json"), atif(name, 1))));
    let snapshot = it.ingest().await.snapshot;
    snapshot.revise(Recipe::new().drop_empty_runs()).await.unwrap();
    let quoting = Recipe::new().augment("first", "SELECT run_key, min(task) OVER () FROM runs");
    let parent = snapshot.revise(quoting).await.unwrap();
    let child = parent.revise(Recipe::new()).await.unwrap();
    let erasure = it.dataset.erase_source(source(&it, "/a.json").await, "").await.unwrap();
    assert_eq!(erasure.augmented, [parent.id(), child.id()].map(|id| erasure.revisions[&id]));
}
