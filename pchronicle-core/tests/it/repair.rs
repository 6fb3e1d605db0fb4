//! Lost commits, repair, and collecting garbage on a full disk.

use bundle::Outcome;
use pchronicle_core::object_store::ObjectStoreExt;
use pchronicle_core::{Dataset, Error, Label, Lost, Recipe, Repair};
use serde_json::json;

use crate::fixture::{Fixture, atif, ruthless};

on_every_store!(a_lost_latest_commit_is_noticed_and_put_back, a_damaged_old_commit_blocks_nothing);

const COUNTS: &str = "SELECT count(*), sum(prompt_tokens), (SELECT count(*) AS calls FROM tool_calls), \
                      (SELECT count(*) AS effects FROM effects) FROM runs";

async fn repair(it: &Fixture) -> Repair {
    let done = Dataset::repair(it.dataset.location().clone(), pchronicle_formats::registry()).await.unwrap();
    let damage = it.dataset.verify().await.unwrap();
    assert!(damage.is_empty(), "{damage:?} after {done}");
    done
}

fn commit(sequence: u64) -> String {
    format!("log/{sequence:020}.json")
}

async fn ingest_each(it: &Fixture, names: &[&str]) {
    for name in names {
        let path = it.write("log/run.json", atif(name, 1));
        it.reopen().await.ingest().path(&path).await.unwrap();
        std::fs::remove_file(path).unwrap();
    }
}

async fn a_lost_latest_commit_is_noticed_and_put_back(it: Fixture) {
    ingest_each(&it, &["a", "b", "c"]).await;
    it.raw.delete(&commit(3).into()).await.unwrap();
    let before = it.files().await;
    // This handle has never seen the lost commit.
    let errors = [
        Dataset::open(it.dataset.location().clone()).await.unwrap_err(),
        it.dataset.snapshot().await.unwrap_err(),
        it.dataset.ingest().path(&it.inputs).await.unwrap_err(),
        it.dataset.collect_garbage(ruthless()).await.unwrap_err(),
        it.dataset.verify().await.unwrap().remove(0),
    ];
    for error in errors {
        assert!(matches!(&error, Error::Damaged { path, .. } if *path == commit(3)), "{error}");
    }
    assert_eq!(it.files().await, before);

    let done = repair(&it).await;
    assert_eq!((done.damage.len(), done.lost), (1, vec![]));
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    assert_eq!(it.rows(COUNTS).await, json!([[3, 3, 3, 0]]));
    let before = it.files().await;
    assert_eq!((repair(&it).await.to_string(), it.files().await), ("nothing is damaged".into(), before));
}

#[tokio::test]
async fn a_latest_commit_that_has_no_copy_is_named_as_lost() {
    let it = Fixture::folder().await;
    ingest_each(&it, &["a", "b"]).await;
    for file in [commit(2), "latest.json".into()] {
        it.replace_file(&file, Vec::new()).await;
    }
    assert!(matches!(repair(&it).await.lost[..], [Lost::Changes { .. }]));
    assert_eq!(it.rows(COUNTS).await, json!([[1, 1, 1, 0]]));
}

async fn a_damaged_old_commit_blocks_nothing(it: Fixture) {
    ingest_each(&it, &["a", "b", "c"]).await;
    it.replace_file(&commit(1), Vec::new()).await;
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    ingest_each(&it, &["d", "e"]).await;
    let files = it.files().await;
    it.replace_file(files.iter().rev().filter(|file| file.starts_with("log/")).nth(1).unwrap(), Vec::new()).await;
    let source = it.dataset.snapshot().await.unwrap().sources().await.unwrap()[0].id;
    it.dataset.erase_source(source, "").await.unwrap();
    assert!(it.dataset.verify().await.unwrap().is_empty());

    // A Snapshot that was kept by name is given up only by a repair.
    ingest_each(&it, &["f"]).await;
    let (kept, file) = (it.dataset.snapshot().await.unwrap().id(), it.files().await.pop().unwrap());
    ingest_each(&it, &["g"]).await;
    it.dataset.keep("release", kept).await.unwrap();
    it.replace_file(&file, Vec::new()).await;
    assert!(matches!(it.dataset.collect_garbage(ruthless()).await, Err(Error::Damaged { .. })));
    assert_eq!(repair(&it).await.lost, [Lost::History { file }, Lost::Name { name: "release".into() }]);
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    assert_eq!(it.rows(COUNTS).await, json!([[6, 6, 6, 0]]));
}

#[tokio::test]
async fn whichever_file_is_damaged_a_repair_names_the_loss_and_work_goes_on() {
    type Expected = fn(&Lost) -> bool;
    let losses: [(&str, Option<Expected>, u64); 14] = [
        ("dataset.json", None, 3),
        ("data/runs-", None, 3),
        ("data/steps-", None, 3),
        ("data/fingerprints-", None, 3),
        ("data/run_copies-", None, 3),
        ("data/step_copies-", None, 3),
        ("data/originals-", Some(|lost| matches!(lost, Lost::Bytes { has_rows: true, .. })), 3),
        ("data/sources-", Some(|lost| matches!(lost, Lost::Path { .. })), 3),
        ("data/events-", Some(|lost| matches!(lost, Lost::Events { .. })), 2),
        ("data/effects-", Some(|lost| matches!(lost, Lost::Rows { .. })), 3),
        ("data/labels-", Some(|lost| *lost == Lost::Labels { count: 1 }), 3),
        ("data/revision-", Some(|lost| matches!(lost, Lost::Revision { .. })), 3),
        ("data/erasures-", Some(|lost| *lost == Lost::Tombstones), 3),
        ("data/history-", Some(|lost| matches!(lost, Lost::History { .. })), 3),
    ];
    for (kind, expected, runs) in losses {
        let it = Fixture::memory().await;
        ingest_each(&it, &["erased"]).await;
        let erased = it.dataset.snapshot().await.unwrap().sources().await.unwrap()[0].id;
        it.dataset.erase_source(erased, "").await.unwrap();
        for (name, session) in [("a", "a"), ("copy", "a"), ("b", "b")] {
            it.write(&format!("{name}.json"), atif(session, 1));
        }
        crate::capture::record(&it, "bundle").seal(Outcome::Succeeded).unwrap();
        let snapshot = it.ingest().await.snapshot;
        let (whole, key) = (it.rows(COUNTS).await, it.rows("SELECT run_key FROM runs WHERE session_id = 'b'").await);
        snapshot.label([Label::new(key[0][0].as_str().unwrap(), "lead").accepted()]).await.unwrap();
        if kind == "data/revision-" {
            snapshot.revise(Recipe::new()).await.unwrap().revise(Recipe::new()).await.unwrap();
        }
        it.dataset.collect_garbage(ruthless()).await.unwrap();
        for file in it.files().await.iter().filter(|file| file.starts_with(kind)) {
            it.replace_file(file, b"damaged".to_vec()).await;
        }

        let done = repair(&it).await;
        assert!(!done.damage.is_empty(), "{kind}");
        assert!(expected.map_or(done.lost.is_empty(), |expected| done.lost.iter().any(expected)), "{kind}: {done}");
        let dataset = it.reopen().await;
        assert_eq!(dataset.rebuild().await.unwrap().info().runs, runs, "{kind}");
        dataset.ingest().path(&it.inputs).await.unwrap();
        assert_eq!(it.rows(COUNTS).await, whole, "{kind}");
        let labelled = it.rows("SELECT count(*) FROM runs JOIN labels USING (run_key) WHERE session_id = 'b'").await;
        assert_eq!(labelled[0][0], u64::from(kind != "data/labels-"), "{kind}");
        assert_eq!(dataset.snapshot().await.unwrap().export("atif").write_to(Vec::new()).await.unwrap().runs, 3);
        dataset.erase_source(key[0][0].as_str().unwrap()[..16].parse().unwrap(), "").await.unwrap();
        dataset.collect_garbage(ruthless()).await.unwrap();
        assert!(dataset.verify().await.unwrap().is_empty(), "{kind}");
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs user namespaces, for a small disk"]
async fn garbage_is_collected_on_a_full_disk() {
    use std::process::Command;
    const DISK: &str = "PCHRONICLE_TEST_DISK";

    let Some(disk) = std::env::var_os(DISK).map(std::path::PathBuf::from) else {
        let disk = tempfile::tempdir().unwrap();
        let mut child = Command::new("unshare");
        child.args(["-rm", "sh", "-c", &format!(r#"mount -t tmpfs -o size=2m none "${DISK}" && exec "$@""#), "sh"]);
        child.arg(std::env::current_exe().unwrap()).args([
            "--exact",
            "--ignored",
            std::thread::current().name().unwrap(),
        ]);
        let output = child.env(DISK, disk.path()).output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    };
    let (it, dataset) = (Fixture::memory().await, crate::fixture::open(disk.join("dataset").into()).await);
    let fill = |name| std::fs::write(disk.join(name), vec![1; 4 << 20]).unwrap_err();
    for n in 1..4 {
        it.write("log.jsonl", (0..n).map(|at| format!("{}\n", atif(&at.to_string(), 1))).collect::<String>());
        dataset.ingest().path(&it.inputs).await.unwrap();
    }
    fill("first");
    let nothing = dataset.collect_garbage(Default::default()).await.unwrap();
    assert_eq!((nothing.snapshots, nothing.files), (0, 0));
    assert_eq!(dataset.collect_garbage(ruthless()).await.unwrap().snapshots, 3);
    std::fs::write(disk.join("room"), vec![1; 32 << 10]).unwrap();
    assert!(dataset.verify().await.unwrap().is_empty());
    assert_eq!(dataset.snapshot().await.unwrap().info().runs, 3);
}
