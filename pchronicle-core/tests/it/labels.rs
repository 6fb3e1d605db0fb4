//! Labels.

use bundle::Timestamp;
use pchronicle_core::{Error, Label, LabelVerdict, Recipe, RunFilter, Snapshot, SourceId};
use serde_json::json;

use crate::erasure::files_with;
use crate::fixture::{Fixture, atif, rows, ruthless};

on_every_store!(labels_record_their_author_and_time_and_change_no_fact, erasure_takes_a_runs_labels_with_it);

pub(crate) async fn key(snapshot: &Snapshot, session: &str) -> String {
    snapshot.runs(RunFilter::new().session(session)).await.unwrap().remove(0).run_key
}

async fn two_runs(it: &Fixture) -> (Snapshot, String, String) {
    it.write("a.json", atif("a", 1));
    it.write("b.json", atif("b", 1));
    let snapshot = it.ingest().await.snapshot;
    let (a, b) = (key(&snapshot, "a").await, key(&snapshot, "b").await);
    (snapshot, a, b)
}

async fn labels_record_their_author_and_time_and_change_no_fact(it: Fixture) {
    let ((snapshot, a, b), start) = (two_runs(&it).await, Timestamp::now() - std::time::Duration::from_secs(1));
    let facts = it.rows("SELECT * FROM runs ORDER BY 1").await;
    snapshot
        .label([Label::new(&a, "scorer").score(0.25).tag("x").tag("y"), Label::new(&b, "lead").rejected()])
        .await
        .unwrap();
    snapshot.label([Label::new(&b, "lead").edited("Better.").note("It was close.")]).await.unwrap();

    let sql = "SELECT session_id, author, verdict, score, tags, note, output FROM labels JOIN runs USING (run_key) ORDER BY seq";
    let expected = json!([
        ["a", "scorer", null, 0.25, r#"["x","y"]"#, null, null],
        ["b", "lead", "rejected", null, "[]", null, null],
        ["b", "lead", "edited", null, "[]", "It was close.", "Better."],
    ]);
    assert_eq!(rows(&snapshot, sql).await, expected);
    assert_eq!(it.rows("SELECT * FROM runs ORDER BY 1").await, facts);
    assert_eq!(it.dataset.snapshot().await.unwrap().id(), snapshot.id());

    it.write("c.json", atif("c", 1));
    it.ingest().await;
    it.dataset.rebuild().await.unwrap();
    it.dataset.compact().await.unwrap();
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    let later = it.reopen().await.snapshot().await.unwrap();
    assert_eq!(rows(&later, sql).await, expected);
    let labels = it.dataset.labels().await.unwrap();
    assert!(labels.iter().all(|label| (start..=Timestamp::now()).contains(&label.created_at)));
    assert_eq!(labels[2].verdict, Some(LabelVerdict::Edited));
    let chosen =
        later.revise(Recipe::new().filter("run_key IN (SELECT run_key FROM labels WHERE score > 0)")).await.unwrap();
    assert_eq!((chosen.info().runs, chosen.info().labels), (1, 3));
    assert_eq!(rows(&chosen, "SELECT count(*) FROM labels").await, json!([[0]]));
}

async fn erasure_takes_a_runs_labels_with_it(it: Fixture) {
    let (snapshot, a, b) = two_runs(&it).await;
    snapshot.label([Label::new(&a, "lead").note("quotes the secret")]).await.unwrap();
    snapshot.label([Label::new(&b, "lead").accepted()]).await.unwrap();
    assert!(!files_with(&it, "quotes the secret").await.is_empty());
    let erasure = it.dataset.erase_source(a[..16].parse::<SourceId>().unwrap(), "").await.unwrap();
    assert_eq!(files_with(&it, "quotes the secret").await, [""; 0]);
    assert_eq!(it.dataset.check_erasure(&erasure.tombstone).await.unwrap(), [""; 0]);
    assert!(snapshot.label([Label::new(&a, "late").accepted()]).await.is_err());
    assert_eq!(it.rows("SELECT run_key FROM labels").await, json!([[b]]));
}

#[tokio::test]
async fn one_bad_label_is_named_and_none_is_stored() {
    let it = Fixture::memory().await;
    let (snapshot, a, _) = two_runs(&it).await;
    for (label, complaint) in [
        (Label::new(&a, " ").accepted(), "has no author"),
        (Label::new(&a, "x"), "has no verdict, score, tag or note"),
        (Label::new(&a, "x").score(f64::NAN), "not a finite number"),
        (Label::new(&a, "x").edited(""), "empty edited answer"),
        (Label::new(format!("{a}7"), "x").accepted(), "there is no run"),
        (Label::new(format!("{}:7", &a[..16]), "x").accepted(), "there is no run"),
    ] {
        let error = snapshot.label([Label::new(&a, "x").accepted(), label]).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
    assert_eq!(it.dataset.labels().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_authors_lose_nothing_and_leave_few_files_which_are_verified() {
    let it = Fixture::folder().await;
    let (_, a, _) = two_runs(&it).await;
    let author = async |name: &str| {
        let snapshot = it.reopen().await.snapshot().await.unwrap();
        for score in 0..8 {
            snapshot.label([Label::new(&a, name).score(score.into())]).await.unwrap();
        }
    };
    tokio::join!(author("x"), author("y"), author("z"));
    assert_eq!(it.rows("SELECT count(*), sum(score) FROM labels").await, json!([[24, 84.0]]));
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    let files: Vec<_> = it.files().await.into_iter().filter(|file| file.contains("labels-")).collect();
    assert!((1..=5).contains(&files.len()), "{files:?}");

    let text = String::from_utf8(it.read_file(&files[0]).await).unwrap();
    it.replace_file(&files[0], text.replace("\"x\"", "\"w\"").replace("\"y\"", "\"w\"").into_bytes()).await;
    let dataset = it.reopen().await;
    assert!(matches!(dataset.labels().await, Err(Error::Damaged { .. })));
    assert!(format!("{:?}", dataset.verify().await).contains(&files[0]));
}
