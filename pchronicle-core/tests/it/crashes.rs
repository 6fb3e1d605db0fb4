//! Other processes: writing at the same time, failing, and being killed.
//!
//! Each test starts itself again as the other process, because fail points are global to one.

use std::process::Command;
use std::time::Duration;

use bundle::EventSink;
use pchronicle_core::{Dataset, Error, Location};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Script, atif, child, open, rows, ruthless};

macro_rules! with_processes {
    ($($name:ident),* $(,)?) => {
        mod in_folder {
            $(#[tokio::test] async fn $name() {
                if !super::serve().await { super::$name(super::Fixture::folder).await }
            })*
        }
        #[cfg(feature = "s3")]
        mod in_s3 {
            $(#[tokio::test] #[ignore = "needs SeaweedFS"] async fn $name() {
                if !super::serve().await { super::$name(super::Fixture::s3).await }
            })*
        }
    };
}

with_processes!(
    an_ingest_that_dies_at_any_step_is_whole_or_absent,
    a_capture_that_dies_at_any_step_is_whole_or_absent,
    upkeep_that_dies_at_any_step_loses_nothing,
    an_erasure_that_dies_at_any_step_is_finished_by_the_next,
    writers_in_several_processes_lose_no_commit,
);

/// The steps of a commit, in order. The two about drafts are reached in a folder only.
const COMMIT: [&str; 7] =
    ["leased", "file-written", "commit-ready", "commit-drafted", "commit-linked", "committed", "releasing"];

/// Does the job of a child process, if this is one.
async fn serve() -> bool {
    let Some((location, job)) = child() else { return false };
    let job: Value = serde_json::from_str(&job).unwrap();
    let dataset = open(location).await;
    match (job["point"].as_str(), job["fate"].as_str()) {
        (Some(point), Some("killed")) => fail::cfg_callback(point, || {
            Command::new("sh").args(["-c", &format!("kill -9 {}", std::process::id())]).status().unwrap();
            std::thread::sleep(Duration::from_secs(60));
        })
        .unwrap(),
        (Some(point), _) => fail::cfg(point, "return").unwrap(),
        _ => {}
    }
    let result = work(&dataset, &job["work"]).await;
    std::process::exit(if result.is_ok() { 0 } else { 7 });
}

async fn work(dataset: &Dataset, work: &Value) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let argument = work[1].as_str().unwrap_or_default();
    match work[0].as_str().unwrap() {
        "ingest" => drop(dataset.ingest().path(argument).await?),
        "capture" => drop(dataset.event_sink().append(&serde_json::from_str::<Vec<_>>(argument)?).await?),
        "erase" => drop(dataset.erase_source(argument.parse()?, "").await?),
        "upkeep" => {
            dataset.compact().await?;
            dataset.collect_garbage(ruthless()).await?;
        }
        _ => {
            for file in std::fs::read_dir(argument)? {
                dataset.ingest().path(file?.path()).await?;
                dataset.event_sink().append(&Script::new().whole("live")).await?;
            }
        }
    }
    Ok(())
}

/// Has another process do `work`, and meet its fate at `point`. Says whether it believed that it succeeded.
fn interrupt(it: &Fixture, work: &Value, point: &str, fate: &str) -> bool {
    let status = it.spawn(&json!({"work": work, "point": point, "fate": fate}).to_string()).status().unwrap();
    let is_reached = !it.address.starts_with("http") || !["commit-drafted", "commit-linked"].contains(&point);
    let expected = match fate {
        _ if !is_reached => Some(0),
        "killed" => None,
        _ if point == "releasing" => Some(0),
        _ => Some(7),
    };
    assert_eq!(status.code(), expected, "{point} {fate}");
    status.success()
}

fn trials<'a>(points: &'a [&'a str]) -> impl Iterator<Item = (&'a str, &'static str)> {
    points.iter().flat_map(|point| [(*point, "killed"), (*point, "failed")])
}

/// Asserts that the Dataset is sound, and holds no file that a sweep would delete.
async fn assert_tidy(it: &Fixture, trial: (&str, &str)) {
    let sweep = pchronicle_core::SnapshotRetention::new().abandon_writers_after(Duration::ZERO);
    // Only in a folder can the next writer know at once that another is dead.
    if it.address.starts_with("http") {
        it.dataset.collect_garbage(sweep).await.unwrap();
    }
    let data = async || {
        it.files()
            .await
            .into_iter()
            .filter(|file| !file.starts_with("log/") && !file.contains("history"))
            .collect::<Vec<_>>()
    };
    let before = data().await;
    assert!(!before.iter().any(|file| file.starts_with("leases/") || file.contains("draft")), "{trial:?}: {before:?}");
    it.dataset.collect_garbage(sweep).await.unwrap();
    assert_eq!(data().await, before, "{trial:?}");
    assert!(it.dataset.verify().await.unwrap().is_empty(), "{trial:?}");
}

const COUNTS: &str =
    "SELECT count(*), (SELECT count(*) AS n FROM steps), (SELECT count(*) AS m FROM sources) FROM runs";

async fn an_ingest_that_dies_at_any_step_is_whole_or_absent(fixture: impl AsyncFn() -> Fixture) {
    let it = fixture().await;
    for (trial, n) in trials(&COMMIT).zip(0..) {
        ["a", "b"].iter().for_each(|name| drop(it.write(&format!("{n}{name}.json"), atif(name, n))));
        let (before, after) = (json!([[2 * n, 4 * n, 2 * n]]), json!([[2 * n + 2, 4 * n + 4, 2 * n + 2]]));
        let succeeded = interrupt(&it, &json!(["ingest", it.inputs]), trial.0, trial.1);
        let found = it.rows(COUNTS).await;
        assert!(found == after || (found == before && !succeeded), "{trial:?}: {found}");
        assert_eq!(rows(&it.ingest().await.snapshot, COUNTS).await, after, "{trial:?}");
        assert_tidy(&it, trial).await;
    }
}

async fn a_capture_that_dies_at_any_step_is_whole_or_absent(fixture: impl AsyncFn() -> Fixture) {
    let it = fixture().await;
    for (trial, n) in trials(&COMMIT).zip(1..) {
        let capture = json!(["capture", serde_json::to_string(&Script::new().whole("task")).unwrap()]);
        let succeeded = interrupt(&it, &capture, trial.0, trial.1);
        let found = it.rows(COUNTS).await;
        assert!(
            found == json!([[n, n, n]]) || (found == json!([[n - 1, n - 1, n - 1]]) && !succeeded),
            "{trial:?}: {found}"
        );
        work(&it.dataset, &capture).await.unwrap();
        assert_eq!(it.rows("SELECT count(*) FROM events").await, json!([[3 * n]]), "{trial:?}");
        assert_tidy(&it, trial).await;
    }
}

async fn upkeep_that_dies_at_any_step_loses_nothing(fixture: impl AsyncFn() -> Fixture) {
    let it = fixture().await;
    it.write("first.json", atif("first", 1));
    let kept = it.ingest().await.snapshot.id();
    it.dataset.keep("first", kept).await.unwrap();
    for (trial, n) in trials(&[&COMMIT[..], &["sweeping", "log-trimmed"]].concat()).zip(2..) {
        it.write(&format!("{n}.json"), atif("a", n));
        let id = it.ingest().await.snapshot.id();
        interrupt(&it, &json!(["upkeep"]), trial.0, trial.1);
        let dataset = it.reopen().await;
        assert_eq!(dataset.snapshot().await.unwrap().id(), id, "{trial:?}");
        assert_eq!(it.rows(COUNTS).await, json!([[n, 2 * n, n]]), "{trial:?}");
        assert_eq!(rows(&dataset.snapshot_at(kept).await.unwrap(), COUNTS).await, json!([[1, 2, 1]]), "{trial:?}");
        dataset.collect_garbage(ruthless().abandon_writers_after(Duration::ZERO)).await.unwrap();
        assert_tidy(&it, trial).await;
    }
}

async fn an_erasure_that_dies_at_any_step_is_finished_by_the_next(fixture: impl AsyncFn() -> Fixture) {
    let it = fixture().await;
    for (trial, n) in trials(&[&COMMIT[..], &["erased", "sweeping"]].concat()).zip(1..) {
        it.write(&format!("{n}.json"), atif("stays", n));
        let path = it.write(&format!("secret{n}.json"), atif("secret", n));
        let sources = it.ingest().await.snapshot.sources().await.unwrap();
        let secret = sources.iter().find(|source| source.path == path.to_str().unwrap()).unwrap().id;
        interrupt(&it, &json!(["erase", secret]), trial.0, trial.1);
        let tombstone = it.dataset.erase_source(secret, "").await.unwrap().tombstone;
        assert_eq!(it.rows(COUNTS).await, json!([[n, 2 * n, n]]), "{trial:?}");
        assert_eq!(it.dataset.check_erasure(&tombstone).await.unwrap(), [""; 0], "{trial:?}");
        it.dataset.collect_garbage(ruthless().abandon_writers_after(Duration::ZERO)).await.unwrap();
        assert_tidy(&it, trial).await;
    }
}

async fn writers_in_several_processes_lose_no_commit(fixture: impl AsyncFn() -> Fixture) {
    let it = fixture().await;
    let start = |writer| {
        (0..6).for_each(|n| drop(it.write(&format!("{writer}/{n}.json"), atif(&format!("{writer}"), n))));
        it.spawn(&json!({"work": ["one by one", it.inputs.join(format!("{writer}"))]}).to_string()).spawn().unwrap()
    };
    let mut writers: Vec<_> = (0..4).map(start).collect();
    while writers.iter_mut().any(|writer| writer.try_wait().unwrap().is_none()) {
        let whole = "SELECT coalesce(sum(step_count), 0) = (SELECT count(*) FROM steps) FROM runs";
        assert_eq!(it.rows(whole).await, json!([[true]]));
    }
    assert!(writers.iter_mut().all(|writer| writer.wait().unwrap().success()));
    assert_eq!(
        it.rows("SELECT format, count(*) FROM sources GROUP BY 1 ORDER BY 1").await,
        json!([["atif", 24], ["events", 24]])
    );
    assert_eq!(it.dataset.history().await.unwrap().len(), 49);
}

#[tokio::test(flavor = "multi_thread")]
async fn several_writers_can_create_one_dataset_at_once() {
    let folder = tempfile::tempdir().unwrap();
    for location in [folder.path().join("new/dataset").into(), Location::memory()] {
        let opens = (0..8)
            .map(async |_| open(location.clone()).await.event_sink().append(&Script::new().whole("a")).await.unwrap());
        futures::future::join_all(opens).await;
        assert_eq!(open(location).await.snapshot().await.unwrap().info().runs, 8);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_that_was_taken_for_dead_cannot_commit() {
    let it = Fixture::memory().await;
    it.write("a.json", atif("a", 1));
    let (collector, runtime) = (it.reopen().await, tokio::runtime::Handle::current());
    let stall = move |progress: pchronicle_core::Progress| {
        if progress.done == 0 {
            runtime.block_on(collector.collect_garbage(ruthless().abandon_writers_after(Duration::ZERO))).unwrap();
        }
    };
    let result = it.dataset.ingest().path(&it.inputs).on_progress(stall).await;
    assert!(matches!(result, Err(Error::Overtaken { .. })), "{result:?}");
    assert_eq!(it.rows(COUNTS).await, json!([[0, 0, 0]]));
    assert_eq!(it.ingest().await.added, 1);
}
