//! A run counts once wherever its log lies, and is kept when its log is overwritten.

use std::io::Write;

use pchronicle_core::{Label, SourceId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::erasure::files_with;
use crate::fixture::{Fixture, atif, rows, ruthless};
use crate::links::turn;

on_every_store!(an_overwritten_log_keeps_its_run_and_its_label, an_erasure_takes_the_copies_and_keeps_them_out);

const COUNTS: &str = "SELECT count(*), sum(prompt_tokens) FROM runs";
const TOTALS: &str = "SELECT count(*), sum(prompt_tokens), count(parent_run_key), (SELECT count(*) AS steps FROM steps), \
                      (SELECT count(*) AS calls FROM tool_calls) FROM runs";
const LABELLED: &str = "SELECT session_id, step_count FROM runs JOIN labels USING (run_key)";

/// A run with no id and no time.
fn chat(answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": "Add 2 and 2"}, {"role": "assistant", "content": answer}]})
}

fn lines(runs: &[Value]) -> String {
    runs.iter().map(|run| format!("{run}\n")).collect()
}

/// These turns of a Claude Code session, of 10 tokens each.
fn session(name: &str, turns: std::ops::Range<u32>) -> String {
    let id = |at: u32| format!("{name}{at}");
    turns.map(|at| turn(name, &id(at), at.checked_sub(1).map(id).as_deref(), at, 10, &Value::Null)).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

async fn accept_all(it: &Fixture) {
    let keys = it.rows("SELECT run_key FROM runs").await;
    let labels = keys.as_array().unwrap().iter().map(|key| Label::new(key[0].as_str().unwrap(), "lead").accepted());
    it.dataset.snapshot().await.unwrap().label(labels).await.unwrap();
}

async fn source(it: &Fixture, condition: &str) -> SourceId {
    it.rows(&format!("SELECT source_id FROM sources WHERE {condition}")).await[0][0].as_str().unwrap().parse().unwrap()
}

async fn an_overwritten_log_keeps_its_run_and_its_label(it: Fixture) {
    it.write("log.json", atif("monday", 1));
    it.ingest().await;
    accept_all(&it).await;
    for (day, tokens) in [("tuesday", 10), ("friday", 100)] {
        it.write("log.json", atif(day, tokens));
        let report = it.ingest().await;
        assert_eq!((report.added, report.updated, report.overwritten.len()), (1, 0, 1));
    }
    assert_eq!(it.ingest().await.unchanged, 1);
    it.dataset.rebuild().await.unwrap();
    it.dataset.collect_garbage(ruthless()).await.unwrap();
    let statuses = "SELECT session_id, status FROM runs JOIN sources USING (source_id) ORDER BY prompt_tokens";
    assert_eq!(it.rows(statuses).await, json!([["monday", "replaced"], ["tuesday", "replaced"], ["friday", "ok"]]));
    assert_eq!(it.rows(LABELLED).await, json!([["monday", 2]]));

    // Erasing an earlier run neither takes the later ones nor shuts the path.
    let tuesday = source(&it, "source_id IN (SELECT source_id FROM runs WHERE session_id = 'tuesday')").await;
    let bytes = it.dataset.snapshot().await.unwrap().original(tuesday, Vec::new()).await.unwrap();
    assert_eq!(bytes, atif("tuesday", 10).to_string().as_bytes());
    it.dataset.erase_source(tuesday, "").await.unwrap();
    it.write("log.json", atif("sunday", 1000));
    it.ingest().await;
    assert_eq!(it.rows(COUNTS).await, json!([[3, 1101]]));
}

#[tokio::test]
async fn a_changed_file_keeps_every_run_once() {
    let (a, b, c) = (atif("a", 1), atif("b", 10), atif("c", 100));
    let mut untimed = [atif("same", 1), atif("same", 10)];
    untimed.iter_mut().for_each(|run| (0..2).for_each(|at| run["steps"][at]["timestamp"] = Value::Null));
    let mut longer = chat("4");
    longer["messages"].as_array_mut().unwrap().push(json!({"role": "user", "content": "Thanks"}));
    let (mut edited, chats) = (a.clone(), ["4", "5", "6"].map(chat));
    edited["steps"][1]["observation"]["results"][0]["content"] = "[shortened]".into();
    for (what, before, after, expected) in [
        ("grown", session("s", 0..1), session("s", 0..3), json!([1, 30])),
        ("truncated", session("s", 0..3), session("s", 0..1), json!([1, 30])),
        ("rotated", session("s", 0..2), session("s", 2..3), json!([2, 30])),
        ("laid out anew", a.to_string(), format!("{a:#}"), json!([1, 1])),
        ("edited by its agent", a.to_string(), edited.to_string(), json!([1, 1])),
        ("a chat that went on", chat("4").to_string(), longer.to_string(), json!([1, null])),
        ("another try at the chat", chat("4").to_string(), chat("5").to_string(), json!([2, null])),
        ("another try under one id", untimed[0].to_string(), untimed[1].to_string(), json!([2, 11])),
        ("a window of runs", lines(&[a.clone(), b.clone()]), lines(&[b.clone(), c]), json!([3, 111])),
        ("a window of chats", lines(&chats[..2]), lines(&chats[1..]), json!([3, null])),
        ("reordered", lines(&[a.clone(), b.clone()]), lines(&[b, a.clone()]), json!([2, 11])),
    ] {
        let it = Fixture::memory().await;
        it.write("log.jsonl", before);
        it.ingest().await;
        let first = it.rows("SELECT run_key, session_id FROM runs ORDER BY 1").await;
        it.write("log.jsonl", after);
        it.ingest().await;
        assert_eq!(it.rows(COUNTS).await[0], expected, "{what}");
        let now = it.rows("SELECT run_key, session_id FROM runs").await;
        assert!(first.as_array().unwrap().iter().all(|run| now.as_array().unwrap().contains(run)), "{what}: {now}");
    }
}

#[tokio::test]
async fn the_fullest_copy_counts_and_has_the_labels() {
    let it = Fixture::memory().await;
    it.write("s.jsonl", session("s", 0..1));
    it.ingest().await;
    accept_all(&it).await;
    let key = it.rows("SELECT run_key FROM runs").await;
    it.write("backup/s.jsonl", session("s", 0..1));
    assert!(it.ingest().await.to_string().ends_with("not counting 1 copies"));
    it.dataset.rebuild().await.unwrap();
    assert_eq!(it.rows("SELECT run_key FROM runs").await, key);
    for (path, turns) in [("backup/s.jsonl", 2), ("s.jsonl", 3)] {
        it.write(path, session("s", 0..turns));
        let snapshot = it.ingest().await.snapshot;
        assert_eq!(it.rows(TOTALS).await, json!([[1, 10 * turns, 0, 2 * turns, 0]]));
        assert_eq!(it.rows(LABELLED).await, json!([["s", 2 * turns]]));
        assert_eq!(snapshot.export("atif").write_to(Vec::new()).await.unwrap().runs, 1);
    }
}

#[tokio::test]
async fn a_copy_that_was_taken_at_any_moment_of_a_reply_is_the_same_run() {
    let (it, mut early) = (Fixture::memory().await, atif("a", 5));
    early["steps"][1].as_object_mut().unwrap().remove("observation");
    it.write("calling.json", &early);
    early["steps"][1] = json!({"step_id": 2, "source": "agent", "timestamp": "2026-01-01T20:00:05Z", "message": "", "reasoning_content": "Hm"});
    it.write("thinking.json", &early);
    early["steps"] = json!([]);
    it.write("empty.json", early);
    it.write("late.json", atif("a", 5));
    it.ingest().await;
    assert_eq!(it.rows(COUNTS).await, json!([[1, 5]]));
    assert_eq!(it.rows("SELECT result FROM tool_calls").await, json!([["files of a"]]));
}

#[tokio::test]
async fn separate_tries_with_the_same_text_stay_separate() {
    let with = |key: &str, value: Value| {
        let mut run = atif("a", 1);
        *run.pointer_mut(key).unwrap() = value;
        run.to_string()
    };
    let run = || atif("a", 1).to_string();
    for (files, runs) in [
        ([run(), with("/session_id", "b".into())], 2),
        ([run(), with("/steps/1/timestamp", "2026-01-01T20:00:06Z".into())], 2),
        ([run(), with("/steps/1/metrics/prompt_tokens", 2.into())], 2),
        ([run(), with("/agent/model_name", "large".into())], 2),
        ([lines(&["4", "4", "4"].map(chat)), lines(&["5"].map(chat))], 4),
        ([lines(&["4", "5"].map(chat)), lines(&["4", "6"].map(chat))], 4),
        ([lines(&["4", "5"].map(chat)), lines(&["5", "6"].map(chat))], 4),
        ([lines(&["4", "5", "6"].map(chat)), lines(&["4", "5", "7"].map(chat))], 6),
    ] {
        let it = Fixture::memory().await;
        for folder in ["first", "copied"] {
            files.iter().zip(0..).for_each(|(text, n)| drop(it.write(&format!("{folder}/{n}.jsonl"), text)));
            assert_eq!(it.ingest().await.snapshot.info().runs, runs, "{files:?}");
        }
    }
}

#[tokio::test]
async fn chat_files_that_overlap_count_each_run_once() {
    let chats = ["0", "1", "2", "3", "4", "5"].map(chat);
    for names in [["a.jsonl", "b.jsonl"], ["b.jsonl", "a.jsonl"]] {
        let it = Fixture::memory().await;
        it.write(names[0], lines(&chats[..4]));
        it.write(names[1], lines(&chats[2..]));
        assert_eq!(it.ingest().await.snapshot.info().runs, 6);
    }
}

#[tokio::test]
async fn a_run_and_its_conversion_count_once() {
    let mut untimed = atif("b", 10);
    (0..2).for_each(|at| untimed["steps"][at]["timestamp"] = Value::Null);
    for (original, tokens) in [(atif("a", 1).to_string(), 1), (untimed.to_string(), 10), (session("s", 0..2), 20)] {
        let it = Fixture::memory().await;
        it.write("original.json", original);
        let snapshot = it.ingest().await.snapshot;
        accept_all(&it).await;
        let labelled = it.rows(LABELLED).await;
        for format in ["storyline", "atif"] {
            let file = std::fs::File::create(it.inputs.join(format!("{format}.json"))).unwrap();
            snapshot.export(format).write_to(file).await.unwrap();
            it.ingest().await;
            assert_eq!(it.rows(COUNTS).await, json!([[1, tokens]]), "{format}");
            assert_eq!(it.rows(LABELLED).await, labelled);
        }
    }
}

#[tokio::test]
async fn a_subagent_that_starts_after_a_move_finds_the_parent_that_counts() {
    let it = Fixture::memory().await;
    it.write("old/s.jsonl", session("s", 0..1));
    it.ingest().await;
    std::fs::rename(it.inputs.join("old"), it.inputs.join("new")).unwrap();
    let helper = turn("s", "x", None, 2, 90, &json!({"isSidechain": true, "agentId": "x"}));
    it.write("new/s/subagents/agent-x.jsonl", helper);
    it.ingest().await;
    let family = "SELECT run.prompt_tokens, up.prompt_tokens AS up FROM runs run JOIN runs up ON up.run_key = run.parent_run_key";
    assert_eq!(it.rows(family).await, json!([[90, 10]]));
}

async fn an_erasure_takes_the_copies_and_keeps_them_out(it: Fixture) {
    it.write("first.jsonl", session("secret", 0..2));
    it.write("other.json", atif("other", 1));
    it.ingest().await;
    for (name, turns) in [("same", 2), ("shorter", 1), ("longer", 3)] {
        it.write(&format!("{name}.jsonl"), session("secret", 0..turns));
    }
    it.ingest().await;
    let erasure = it.dataset.erase_source(source(&it, "path LIKE '%first.jsonl'").await, "").await.unwrap();
    assert_eq!((erasure.tombstone.sources.len(), erasure.copies.len()), (4, 0));
    std::fs::write(it.inputs.join("packed.jsonl.gz"), gzip(&session("secret", 0..4))).unwrap();
    assert_eq!(it.ingest().await.erased.len(), 5);
    assert_eq!(files_with(&it, "secret").await, [""; 0]);
    assert_eq!(it.rows(COUNTS).await, json!([[1, 1]]));
}

#[tokio::test]
async fn an_erasure_names_a_copy_that_lies_among_other_runs() {
    let it = Fixture::memory().await;
    it.write("one.json", atif("secret", 1));
    it.write("all.jsonl", lines(&[atif("secret", 1), atif("other", 1)]));
    it.ingest().await;
    let erased = source(&it, "path LIKE '%one.json'").await;
    for _ in 0..2 {
        let erasure = it.dataset.erase_source(erased, "").await.unwrap();
        assert!(matches!(&erasure.copies[..], [copy] if copy.path.ends_with("all.jsonl")));
    }
}

#[tokio::test]
async fn an_erasure_names_a_fork_that_has_some_of_the_turns() {
    let it = Fixture::memory().await;
    logs().iter().zip(0..).for_each(|((_, text), n)| drop(it.write(&format!("{n}.jsonl"), text)));
    it.ingest().await;
    let erasure = it.dataset.erase_source(source(&it, "path LIKE '%/4.jsonl'").await, "").await.unwrap();
    assert!(matches!(&erasure.copies[..], [fork] if fork.path.ends_with("/5.jsonl")));
}

/// The logs that [`shuffle`] begins with, by the kind of their lines. Only files of one kind are joined.
fn logs() -> Vec<(u8, String)> {
    let fork = session("s", 0..1).replace(r#""sessionId":"s""#, r#""sessionId":"fork""#)
        + &turn("fork", "f", Some("s0"), 9, 1000, &Value::Null);
    vec![
        (0, lines(&[atif("a", 1), atif("b", 2), atif("c", 4)])),
        (0, lines(&[atif("d", 8)])),
        (1, lines(&["4", "4", "5"].map(chat))),
        (1, lines(&["4", "6"].map(chat))),
        (2, session("s", 0..3)),
        (2, fork),
    ]
}

async fn shuffle(moves: Vec<(u8, usize, usize, bool)>) {
    let it = Fixture::memory().await;
    let mut files: Vec<_> =
        logs().into_iter().zip(0..).map(|((kind, text), n)| (kind, format!("{n}.jsonl"), text)).collect();
    files.iter().for_each(|(_, name, text)| drop(it.write(name, text)));
    let expected = rows(&it.ingest().await.snapshot, TOTALS).await;
    assert_eq!(expected, json!([[11, 1045, 1, 28, 4]]));
    for ((action, one, other, ingests), n) in moves.into_iter().zip(0..) {
        let (kind, name, text) = files[one % files.len()].clone();
        let records: Vec<_> = text.split_inclusive('\n').collect();
        let (start, end) = records.split_at(other % records.len());
        let mut add = |name: String, text: String| {
            it.write(&name, &text);
            files.push((kind, name, text));
        };
        match action {
            0 => add(format!("copy{n}/{name}"), text),
            1 => {
                std::fs::remove_file(it.inputs.join(&name)).ok();
                add(format!("+moved{n}.jsonl"), text);
            }
            2 => std::fs::write(it.inputs.join(format!("{n}.jsonl.gz")), gzip(&text)).unwrap(),
            3 if !start.is_empty() => {
                add(format!("start{n}.jsonl"), start.concat());
                add(format!("end{n}.jsonl"), end.concat());
            }
            4 if !start.is_empty() => drop(it.write(&name, start.concat())),
            5 if kind < 2 => {
                add(format!("+all{n}.jsonl"), logs().into_iter().filter(|log| log.0 == kind).map(|log| log.1).collect())
            }
            6 => drop(it.dataset.rebuild().await.unwrap()),
            _ => drop(it.write(&name, text)),
        }
        if ingests {
            assert_eq!(rows(&it.ingest().await.snapshot, TOTALS).await, expected, "after move {n}");
        }
    }
    assert_eq!(rows(&it.ingest().await.snapshot, TOTALS).await, expected);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        max_shrink_iters: 16,
        rng_seed: RngSeed::Fixed(18),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_mix_of_moving_copying_splitting_and_joining_leaves_the_totals(
        moves in prop::collection::vec((0..8u8, 0..64usize, 0..64usize, prop::bool::weighted(0.4)), 1..10),
    ) {
        tokio::runtime::Runtime::new().unwrap().block_on(shuffle(moves));
    }
}
