//! Old Snapshots, several writers, and garbage collection.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pchronicle_core::{Error, Progress, Recipe, SnapshotKind, SnapshotRetention};
use serde_json::json;

use crate::fixture::{Fixture, atif, heavy, rows, ruthless};

on_every_store!(
    old_snapshots_stay_and_can_be_compared,
    collection_spares_what_is_kept_or_revised,
    two_ingests_of_one_folder_count_it_once,
    upkeep_runs_beside_writers_and_readers,
);

async fn old_snapshots_stay_and_can_be_compared(it: Fixture) {
    ["same", "edited"].iter().for_each(|name| drop(it.write(&format!("{name}.json"), atif(name, 1))));
    let first = it.ingest().await.snapshot.id();
    it.write("edited.json", atif("edited", 2));
    it.write("new.json", atif("new", 4));
    let later = it.ingest().await.snapshot;
    it.dataset.compact().await.unwrap();

    let dataset = it.reopen().await;
    let history: Vec<_> = dataset.history().await.unwrap().iter().map(|it| (it.kind, it.runs)).collect();
    assert_eq!(history, [(SnapshotKind::Create, 0), (SnapshotKind::Ingest, 2), (SnapshotKind::Ingest, 3)]);
    let earlier = dataset.snapshot_at(first.to_string().parse().unwrap()).await.unwrap();
    assert_eq!(rows(&earlier, "SELECT sum(prompt_tokens) FROM steps").await, json!([[2]]));

    let change = earlier.diff(&later).await.unwrap();
    assert!(matches!(&change.sources.added[..], [new] if new.path.ends_with("new.json")));
    assert!(matches!(&change.sources.changed[..], [one] if one.before.digest != one.after.digest));
    assert!(
        matches!(&change.runs.changed[..], [one] if (one.before.usage.prompt_tokens, one.after.usage.prompt_tokens) == (Some(1), Some(2)))
    );
    assert_eq!((change.runs.added.len(), change.runs.removed.len()), (1, 0));
    assert_eq!(later.diff(&earlier).await.unwrap().runs.removed, change.runs.added);
    assert!(later.diff(&dataset.snapshot().await.unwrap()).await.unwrap().runs.is_empty());
}

async fn collection_spares_what_is_kept_or_revised(it: Fixture) {
    let mut snapshots = Vec::new();
    for tokens in 0..5 {
        it.write("a.json", atif("a", tokens));
        snapshots.push(it.ingest().await.snapshot);
    }
    it.dataset.keep("release", snapshots[0].id()).await.unwrap();
    let revision = snapshots[1].revise(Recipe::new()).await.unwrap();
    it.replace_file("data/notes.txt", b"not ours".to_vec()).await;
    assert_eq!(it.dataset.collect_garbage(SnapshotRetention::new()).await.unwrap().snapshots, 0, "all are recent");
    assert_eq!(it.dataset.collect_garbage(ruthless().last(2)).await.unwrap().snapshots, 2);

    let dataset = it.reopen().await;
    assert!(matches!(dataset.snapshot_at(snapshots[2].id()).await, Err(Error::NotFound { .. })));
    for tokens in [0, 1, 3, 4] {
        let snapshot = dataset.snapshot_at(snapshots[tokens].id()).await.unwrap();
        assert_eq!(rows(&snapshot, "SELECT sum(prompt_tokens) FROM steps").await, json!([[tokens]]));
    }
    assert_eq!(dataset.snapshot_named("release").await.unwrap().id(), snapshots[0].id());
    assert_eq!(
        rows(&dataset.revision(revision.id()).await.unwrap(), "SELECT prompt_tokens FROM runs").await,
        json!([[1]])
    );
    assert!(dataset.verify().await.unwrap().is_empty());

    dataset.release("release").await.unwrap();
    dataset.remove_revision(revision.id()).await.unwrap();
    dataset.collect_garbage(ruthless()).await.unwrap();
    let files = it.files().await;
    assert_eq!(files.iter().filter(|file| file.ends_with(".parquet")).count(), 6, "{files:?}");
    assert!(files.iter().filter(|file| file.starts_with("log/")).count() <= 2, "{files:?}");
    assert!(files.contains(&"data/notes.txt".to_owned()));

    // This handle last saw a commit that has been deleted since.
    it.write("b.json", atif("b", 10));
    it.ingest().await;
    assert_eq!(rows(&dataset.snapshot().await.unwrap(), "SELECT sum(prompt_tokens) FROM runs").await, json!([[14]]));
}

async fn two_ingests_of_one_folder_count_it_once(it: Fixture) {
    (0..30).for_each(|n| drop(it.write(&format!("{n}.json"), atif(&n.to_string(), 1))));
    let ingests = (0..4).map(async |_| it.reopen().await.ingest().path(&it.inputs).await.unwrap().snapshot.id());
    let ids = futures::future::join_all(ingests).await;
    assert!(ids.iter().all(|id| *id == ids[0]));
    assert_eq!(it.rows("SELECT count(*) FROM steps").await, json!([[60]]));
}

async fn upkeep_runs_beside_writers_and_readers(it: Fixture) {
    let done = AtomicBool::new(false);
    let writers = (0..2).map(async |writer| {
        let dataset = it.reopen().await;
        for round in 1..=10 {
            let name = format!("{writer}-{}", round % 5);
            let path = it.write(&format!("{name}.json"), heavy(&name, round, 20_000));
            dataset.ingest().path(path).await.unwrap();
        }
    });
    let upkeep = async {
        let dataset = it.reopen().await;
        while !done.load(Ordering::Relaxed) {
            assert!(matches!(dataset.compact().await, Ok(_) | Err(Error::Overtaken { .. })));
            dataset.collect_garbage(ruthless()).await.unwrap();
            let whole = "SELECT count(*) = (SELECT count(*) FROM tool_calls) FROM runs";
            assert_eq!(rows(&dataset.snapshot().await.unwrap(), whole).await, json!([[true]]));
        }
    };
    let writers = async {
        futures::future::join_all(writers).await;
        done.store(true, Ordering::Relaxed);
    };
    tokio::join!(writers, upkeep);
    assert_eq!(
        it.rows("SELECT count(*), sum(prompt_tokens) FROM steps").await,
        json!([[20, 2 * (6 + 7 + 8 + 9 + 10)]])
    );
    assert!(it.dataset.verify().await.unwrap().is_empty());
}

/// An observer that has another handle do `rival` just before the first commit is tried.
fn interrupting<F: Future<Output = ()>>(
    rival: impl Fn() -> F + Send + Sync + 'static,
) -> impl Fn(Progress) + Send + Sync + 'static {
    let once = AtomicBool::new(false);
    move |progress| {
        if progress.done > 0 && !once.swap(true, Ordering::SeqCst) {
            tokio::runtime::Handle::current().block_on(rival());
        }
    }
}

#[tokio::test]
async fn a_slow_ingest_does_not_undo_a_later_one() {
    let it = Fixture::memory().await;
    let (log, other) = (it.write("log.jsonl", format!("{}\n", atif("a", 1))), it.reopen().await);
    let rival = interrupting(move || {
        let (log, other) = (log.clone(), other.clone());
        async move {
            std::fs::write(&log, format!("{}\n{}\n", atif("a", 1), atif("b", 1))).unwrap();
            other.ingest().path(&log).await.unwrap();
            std::fs::remove_file(log).unwrap();
        }
    });
    it.dataset.ingest().path(&it.inputs).on_progress(rival).await.unwrap();
    assert_eq!(it.rows("SELECT count(*) FROM runs").await, json!([[2]]));
}

#[tokio::test]
async fn an_erasure_that_loses_a_race_handles_only_the_commits_since() {
    let it = Fixture::memory().await;
    for n in 0..10 {
        it.write(&format!("{n}.json"), atif("a", n));
        it.ingest().await;
    }
    let first = it.dataset.snapshot().await.unwrap().sources().await.unwrap()[0].id;
    let (late, other) = (it.write("late.json", atif("late", 100)), it.reopen().await);
    let rival = interrupting(move || {
        let (late, other) = (late.clone(), other.clone());
        async move { drop(other.ingest().path(late).await.unwrap()) }
    });
    let totals = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&totals);
    let erasure = it.dataset.erase_source(first, "").on_progress(move |progress| {
        seen.lock().unwrap().push(progress.total);
        rival(progress);
    });
    assert_eq!(erasure.await.unwrap().snapshots.len(), 11);
    assert_eq!(totals.lock().unwrap().last(), Some(&1));
    assert_eq!(it.rows("SELECT count(*), sum(prompt_tokens) FROM runs").await, json!([[10, 145]]));
    assert!(it.dataset.verify().await.unwrap().is_empty());
}

#[tokio::test]
async fn collecting_often_does_not_keep_a_snapshot_young() {
    let it = Fixture::folder().await;
    it.write("a.json", atif("a", 1));
    it.ingest().await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert_eq!(it.dataset.collect_garbage(SnapshotRetention::new()).await.unwrap().snapshots, 0);
    let short = SnapshotRetention::new().grace(Duration::from_millis(300));
    assert_eq!(it.dataset.collect_garbage(short).await.unwrap().snapshots, 1);
}
