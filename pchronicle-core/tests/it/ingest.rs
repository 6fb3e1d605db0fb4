//! Files in, rows out, and refreshing.

use std::io::Write;
use std::sync::{Arc, Mutex};

use pchronicle_core::format::{ReadLimits, ReadOptions};
use pchronicle_core::{Dataset, Error, Location, Obstacle, SnapshotKind, SourceStatus, Table};
use serde_json::json;

use crate::fixture::{Fixture, atif, heavy, open, rows};

on_every_store!(
    a_file_fills_the_tables_and_never_becomes_events,
    what_a_source_does_not_say_is_null,
    rows_are_added_once_and_outlive_their_file,
    bad_files_are_named_and_the_good_ones_go_in,
    a_broken_line_is_reported_and_a_half_written_one_waits,
    a_file_that_breaks_keeps_its_earlier_rows,
    a_refresh_leaves_large_files_alone,
    a_large_log_is_pinned_byte_for_byte,
    a_rebuild_needs_no_source,
);

async fn a_file_fills_the_tables_and_never_becomes_events(it: Fixture) {
    let path = it.write("a.json", atif("a", 10));
    let report = it.ingest().await;
    assert_eq!((report.added, report.snapshot.info().runs, report.snapshot.info().kind), (1, 1, SnapshotKind::Ingest));
    let bytes = std::fs::read(&path).unwrap();
    assert_eq!(
        it.rows("SELECT path, format, digest, bytes, status FROM sources").await,
        json!([[path, "atif", bundle::Digest::of(&bytes), bytes.len(), "ok"]])
    );
    assert_eq!(
        it.rows("SELECT session_id, agent_name, model_name, task, started_at, step_count, prompt_tokens FROM runs")
            .await,
        json!([["a", "tester", "small", "Task of a", "2026-01-01T20:00:00Z", 2, 10]])
    );
    let calls = "SELECT source, message, call_index, function_name, arguments, result FROM runs \
                 JOIN steps USING (run_key) JOIN tool_calls USING (run_key, step_id)";
    assert_eq!(it.rows(calls).await, json!([["agent", "Looking.", 0, "bash", r#"{"command":"ls a"}"#, "files of a"]]));
    assert_eq!(
        it.rows("SELECT (SELECT count(*) FROM events), (SELECT count(*) AS n FROM effects)").await,
        json!([[0, 0]])
    );
}

async fn what_a_source_does_not_say_is_null(it: Fixture) {
    let steps = json!([{"step_id": 1, "source": "agent", "message": "Hi", "tool_calls": [{"tool_call_id": "c", "function_name": "f", "arguments": {}}]}]);
    it.write(
        "bare.json",
        json!({"schema_version": "ATIF-v1.7", "agent": {"name": "x", "version": "1"}, "steps": steps}),
    );
    it.ingest().await;
    for (table, columns) in [
        (
            "runs",
            "run_id session_id model_name outcome reward started_at finished_at prompt_tokens completion_tokens cached_tokens cost_usd evidence parent_run_key",
        ),
        ("steps", "timestamp model_name reasoning prompt_tokens completion_tokens cached_tokens cost_usd"),
        ("tool_calls", "result is_error duration_ms"),
    ] {
        let nulls = vec![(); columns.split(' ').count()];
        assert_eq!(
            it.rows(&format!("SELECT {} FROM {table}", columns.replace(' ', ","))).await,
            json!([nulls]),
            "{table}"
        );
    }
}

async fn rows_are_added_once_and_outlive_their_file(it: Fixture) {
    let log = it.write("log.jsonl", format!("{}\n", atif("a", 1)));
    let first = it.ingest().await;
    let key = it.rows("SELECT run_key FROM runs").await;

    let again = it.dataset.ingest().paths([&it.inputs, &log]).await.unwrap();
    assert_eq!((again.added, again.updated, again.unchanged), (0, 0, 1));
    assert_eq!(again.snapshot.id(), first.snapshot.id());
    it.write("log.jsonl", format!("{}\n", atif("a", 1)));
    assert_eq!(it.ingest().await.snapshot.id(), first.snapshot.id(), "the same bytes, written anew");

    writeln!(std::fs::File::options().append(true).open(&log).unwrap(), "{}", atif("b", 2)).unwrap();
    assert_eq!(it.ingest().await.updated, 1);
    assert_eq!(it.rows("SELECT run_key FROM runs WHERE session_id = 'a'").await, key);
    std::fs::remove_file(log).unwrap();
    it.ingest().await;
    assert_eq!(it.rows("SELECT session_id FROM runs ORDER BY 1").await, json!([["a"], ["b"]]));
    assert_eq!(it.rows("SELECT count(*), sum(prompt_tokens) FROM steps").await, json!([[4, 3]]));
}

async fn bad_files_are_named_and_the_good_ones_go_in(it: Fixture) {
    it.write("good.json", atif("good", 1));
    it.write("empty.json", "");
    it.write("other.json", json!({"name": "a package"}));
    it.write("truncated.json", &atif("cut", 1).to_string()[..200]);
    let notes = it.write("notes.md", "# Notes");
    let expected = [
        ("empty.json", Obstacle::Empty),
        ("other.json", Obstacle::Unrecognized),
        ("truncated.json", Obstacle::Malformed),
    ];

    let refused =
        it.dataset.ingest().path(it.inputs.join("truncated.json")).path(it.inputs.join("good.json")).strict().await;
    assert!(matches!(refused, Err(Error::Unreadable(source)) if source.obstacle == Obstacle::Malformed));
    assert_eq!(it.files().await, ["dataset.json", "log/00000000000000000000.json"]);

    // The second time, nothing is read, and the caller is told all the same.
    for added in [1, 0] {
        let report = it.ingest().await;
        let found: Vec<_> =
            report.set_aside.iter().map(|source| (source.path.rsplit('/').next().unwrap(), source.obstacle)).collect();
        assert_eq!((report.added, &found[..]), (added, &expected[..]));
        assert_eq!(report.ignored, [notes.to_str().unwrap()]);
        assert!(report.to_string().contains("3 set aside, 1 not opened; "), "{report}");
    }
    let named = "SELECT count(*) FROM sources JOIN diagnostics USING (source_id) WHERE status = 'set_aside' AND severity = 'error'";
    assert_eq!(it.rows(named).await, json!([[3]]));

    it.write("truncated.json", atif("mended", 1));
    assert_eq!(it.ingest().await.added, 1);
    assert_eq!(it.rows("SELECT session_id FROM runs ORDER BY 1").await, json!([["good"], ["mended"]]));
    assert_eq!(it.rows("SELECT count(*) FROM diagnostics").await, json!([[2]]));
}

async fn a_broken_line_is_reported_and_a_half_written_one_waits(it: Fixture) {
    let (start, last) = (format!("{}\n{{\"broken\": ]\n{}\n", atif("a", 1), atif("b", 1)), atif("c", 1).to_string());
    it.write("log.jsonl", format!("{start}{}", &last[..100]));
    let report = it.ingest().await;
    assert!(report.partial.len() == 1 && report.to_string().contains(", 1 read in part; "), "{report}");
    assert_eq!(it.rows("SELECT session_id FROM runs ORDER BY 1").await, json!([["a"], ["b"]]));
    it.write("log.jsonl", format!("{start}{last}\n"));
    it.ingest().await;
    assert_eq!(it.rows("SELECT session_id FROM runs ORDER BY 1").await, json!([["a"], ["b"], ["c"]]));
    assert_eq!(it.rows("SELECT line, severity FROM diagnostics").await, json!([[2, "error"]]));
}

async fn a_file_that_breaks_keeps_its_earlier_rows(it: Fixture) {
    it.write("a.json", atif("a", 5));
    let good = it.ingest().await.snapshot;
    it.write("a.json", "{\"schema_version\": ");
    let report = it.ingest().await;
    assert!(report.set_aside[0].is_stale);
    assert_eq!(
        it.rows("SELECT status, prompt_tokens FROM sources JOIN runs USING (source_id)").await,
        json!([["stale", 5]])
    );
    it.write("a.json", atif("a", 5));
    assert_eq!(it.ingest().await.snapshot.id(), good.id());
}

async fn a_refresh_leaves_large_files_alone(it: Fixture) {
    (0..20).for_each(|n| drop(it.write(&format!("{n}.json"), heavy(&format!("s{n}"), 1, 40_000))));
    let before = it.ingest().await.snapshot;
    it.write("7.json", atif("s7", 100));
    let after = it.ingest().await.snapshot;

    let kept = after.files(Table::Steps).into_iter().find(|file| !file.superseded.is_empty()).unwrap();
    assert!(before.files(Table::Steps).iter().any(|file| file.url == kept.url));
    let checks = [
        ("SELECT count(*) FROM steps", json!([[40]])),
        ("SELECT sum(prompt_tokens), count(DISTINCT run_key) FROM steps", json!([[119, 20]])),
        ("SELECT count(*) FROM (SELECT * FROM steps WHERE step_id > 0 LIMIT 40)", json!([[40]])),
        ("SELECT prompt_tokens FROM steps ORDER BY prompt_tokens DESC NULLS LAST LIMIT 2", json!([[100], [1]])),
        ("SELECT result FROM tool_calls WHERE arguments LIKE '%s7%'", json!([["files of s7"]])),
    ];
    for (sql, expected) in &checks {
        assert_eq!(rows(&after, sql).await, *expected, "{sql}");
    }
    assert_eq!(rows(&before, "SELECT sum(prompt_tokens) FROM steps").await, json!([[20]]));

    it.dataset.compact().await.unwrap();
    let compacted = it.dataset.snapshot().await.unwrap();
    assert_eq!(compacted.id(), after.id());
    assert!(matches!(&compacted.files(Table::Steps)[..], [only] if only.superseded.is_empty()));
    for (sql, expected) in &checks {
        assert_eq!(rows(&compacted, sql).await, *expected, "{sql}");
    }
}

async fn a_large_log_is_pinned_byte_for_byte(it: Fixture) {
    let log: String =
        (0..12).map(|n| format!("{}\n", heavy(&format!("s{n}"), 1, if n == 5 { 4 << 20 } else { 1 << 19 }))).collect();
    it.write("log.jsonl", &log);
    it.write("small.json", atif("small", 1));
    let first = it.ingest().await.snapshot;
    it.dataset.compact().await.unwrap();
    let snapshot = it.dataset.snapshot().await.unwrap();
    assert!(snapshot.files(Table::Originals).len() > 1, "the test should span files");
    assert_eq!(rows(&snapshot, "SELECT count(*), max(length(result)) FROM tool_calls").await, json!([[13, 4 << 20]]));
    let source = &snapshot.sources().await.unwrap()[0];
    assert!(snapshot.original(source.id, Vec::new()).await.unwrap() == log.as_bytes());

    it.write("log.jsonl", &log);
    let touched = it.ingest().await;
    assert_eq!((touched.unchanged, touched.snapshot.id()), (2, first.id()));
}

async fn a_rebuild_needs_no_source(it: Fixture) {
    it.write("a.json", atif("a", 3));
    it.write("bad.json", "{");
    let before = it.ingest().await.snapshot;
    std::fs::remove_dir_all(&it.inputs).unwrap();
    let after = it.dataset.rebuild().await.unwrap();
    assert_ne!(before.id(), after.id());
    for table in ["sources", "runs", "steps", "tool_calls", "diagnostics"] {
        let sql = format!("SELECT * FROM {table} ORDER BY 1, 2");
        assert_eq!(rows(&before, &sql).await, rows(&after, &sql).await);
    }
}

#[tokio::test]
async fn a_source_that_fails_halfway_leaves_no_rows_and_gets_another_chance() {
    let it = Fixture::folder().await;
    it.write("log.jsonl", format!("{}\n{}\n", atif("a", 1), heavy("b", 1, 1 << 20)));
    let tight = ReadOptions::default().limits(ReadLimits::default().record_bytes(100_000));
    let report = it.dataset.ingest().path(&it.inputs).read_options(tight).await.unwrap();
    assert_eq!(report.set_aside[0].obstacle, Obstacle::OverLimit);
    assert_eq!(it.rows("SELECT count(*) FROM steps").await, json!([[0]]));
    assert_eq!(it.ingest().await.snapshot.info().runs, 2);
}

#[tokio::test]
async fn the_same_sources_give_the_same_snapshot_in_any_order_and_place() {
    let (one, other) = (Fixture::folder().await, Fixture::memory().await);
    let paths = ["a", "b"].map(|name| one.write(&format!("{name}.json"), atif(name, 1)));
    other.dataset.ingest().path(&paths[1]).await.unwrap();
    let piecemeal = other.dataset.ingest().path(&paths[0]).await.unwrap();
    assert_eq!(one.ingest().await.snapshot.id(), piecemeal.snapshot.id());
}

#[tokio::test]
async fn a_folder_is_queried_without_a_dataset() {
    let it = Fixture::folder().await;
    it.write("deep/down/a.json", atif("a", 4));
    let report = open(Location::memory()).await.ingest().path(&it.inputs).await.unwrap();
    assert_eq!(rows(&report.snapshot, "SELECT prompt_tokens FROM runs").await, json!([[4]]));
    assert_eq!(std::fs::read_dir(&it.inputs).unwrap().count(), 1);
}

#[cfg(unix)]
#[tokio::test]
async fn a_walk_survives_links_odd_names_and_the_dataset_itself() {
    use std::os::unix::{ffi::OsStrExt, fs::symlink};
    let it = Fixture::folder().await;
    let real = it.write("a.json", atif("a", 1));
    symlink(&real, it.inputs.join("alias.json")).unwrap();
    symlink(&it.inputs, it.inputs.join("loop")).unwrap();
    symlink("nowhere", it.inputs.join("dangling.json")).unwrap();
    for name in [b"\xfe.json", b"\xff.json"] {
        std::fs::write(it.inputs.join(std::ffi::OsStr::from_bytes(name)), atif("odd", 1).to_string()).unwrap();
    }
    let report = it.dataset.ingest().path(it.scratch.path()).await.unwrap();
    assert_eq!((report.added, report.set_aside.len()), (3, 1));
    assert_eq!(report.set_aside[0].obstacle, Obstacle::Unreadable);
}

#[tokio::test]
async fn mistakes_get_typed_errors_and_change_nothing() {
    let it = Fixture::folder().await;
    let file = it.write("a.json", atif("a", 1));
    let before = it.files().await;
    let missing = it.dataset.ingest().path(&file).path(it.inputs.join("typo")).await.unwrap_err();
    assert!(matches!(&missing, Error::Unlistable { name, .. } if name.ends_with("typo")), "{missing}");
    let bare = Dataset::open(it.dataset.location().clone()).await.unwrap();
    assert!(matches!(bare.ingest().path(&file).await, Err(Error::Invalid { what: "formats", .. })));
    assert_eq!(it.files().await, before);

    let absent = it.inputs.join("absent");
    assert!(matches!(Dataset::open(&absent).await, Err(Error::NotADataset { .. })));
    it.write("project/data/mine.txt", "mine");
    for occupied in [&it.inputs, &file, &it.inputs.join("project"), &"s3://bucket/prefix".into()] {
        assert!(matches!(Dataset::open_or_create(occupied).await, Err(Error::NotADataset { .. })), "{occupied:?}");
    }
    assert_eq!(std::fs::read_dir(&it.inputs).unwrap().count(), 2);
}

#[tokio::test]
async fn progress_grows_to_the_total() {
    let it = Fixture::folder().await;
    let total: u64 = (0..5).map(|n| it.write(&format!("{n}.json"), atif("a", n)).metadata().unwrap().len()).sum();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let ingest = it.dataset.ingest().path(&it.inputs);
    let report =
        ingest.on_progress(move |progress| log.lock().unwrap().push((progress.done, progress.total))).await.unwrap();
    assert!(report.snapshot.sources().await.unwrap().iter().all(|source| source.status == SourceStatus::Ok));
    let seen = seen.lock().unwrap();
    assert!(seen.is_sorted() && seen.len() > 5, "{seen:?}");
    assert_eq!((seen[0], seen[seen.len() - 1]), ((0, total), (total, total)));
}

#[tokio::test]
async fn a_folder_that_only_looks_like_a_dataset_is_read() {
    let it = Fixture::folder().await;
    ["own/dataset.json", "own/log/1.json"].iter().for_each(|name| drop(it.write(name, atif(name, 1))));
    assert_eq!(it.ingest().await.added, 2);
}

#[tokio::test]
async fn a_bad_file_that_is_deleted_leaves_no_row() {
    let it = Fixture::folder().await;
    let (gone, _) = (it.write("a/gone.json", "{"), it.write("ab/still.json", "{"));
    it.ingest().await;
    std::fs::remove_file(gone).unwrap();
    it.dataset.ingest().path(it.inputs.join("a")).await.unwrap();
    let left = "SELECT path LIKE '%still.json' FROM sources FULL JOIN diagnostics USING (source_id)";
    assert_eq!(it.rows(left).await, json!([[true]]));
}

#[tokio::test]
async fn naming_another_format_reads_an_unchanged_file_again() {
    let it = Fixture::folder().await;
    let mut both = atif("a", 1);
    both["messages"] = json!([{"role": "user", "content": "Hello"}]);
    it.write("a.json", both);
    for format in ["atif", "openai-messages"] {
        it.dataset.ingest().path(&it.inputs).read_options(ReadOptions::default().format(format)).await.unwrap();
        assert_eq!(it.rows("SELECT format FROM sources").await, json!([[format]]));
    }
}
