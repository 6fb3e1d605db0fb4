//! Exports of training data.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use pchronicle_core::training::TrainingSet;
use pchronicle_core::{Label, Recipe, RunFilter, Snapshot};
use serde_json::{Value, json};

use crate::fixture::{Fixture, atif, rows};
use crate::labels::key;
use crate::links::turn;

/// A run that ends in an answer.
fn answered(session: &str, answer: &str) -> Value {
    let mut run = atif(session, 10);
    run["trajectory_id"] = session.into();
    run["steps"].as_array_mut().unwrap().push(json!({"step_id": 3, "source": "agent", "message": answer}));
    run
}

/// A later try that went just the same way.
fn retried(mut run: Value) -> Value {
    run["steps"][1]["timestamp"] = "2026-01-01T20:00:09Z".into();
    run
}

fn lines(folder: &Path, name: &str) -> Vec<Value> {
    fs::read_to_string(folder.join(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn all_text(folder: &Path) -> String {
    let read = |path: PathBuf| if path.is_dir() { all_text(&path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| read(entry.unwrap().path())).collect()
}

async fn export(it: &Fixture, snapshot: &Snapshot) -> (TrainingSet, PathBuf) {
    let folder = it.scratch.path().join(format!("set-{}", it.dataset.revisions().await.unwrap().len()));
    (snapshot.export_training().validation(0.0).write_to(&folder).await.unwrap(), folder)
}

/// The rules of OpenAI's chat fine-tuning format.
fn check_chat(example: &Value) {
    let (messages, mut open) = (example["messages"].as_array().unwrap(), BTreeSet::new());
    let tools: Vec<_> =
        example["tools"].as_array().into_iter().flatten().map(|tool| &tool["function"]["name"]).collect();
    for message in messages {
        let role = message["role"].as_str().unwrap();
        assert!(
            ["system", "user", "assistant", "tool"].contains(&role)
                && message["weight"].is_u64() == (role == "assistant")
        );
        assert!(message["content"].is_string() || message["tool_calls"].is_array(), "{message}");
        assert!(
            if role == "tool" { open.remove(message["tool_call_id"].as_str().unwrap()) } else { open.is_empty() },
            "{message}"
        );
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            assert!(open.insert(call["id"].as_str().unwrap()) && tools.contains(&&call["function"]["name"]), "{call}");
            assert!(
                serde_json::from_str::<Value>(call["function"]["arguments"].as_str().unwrap()).unwrap().is_object()
            );
        }
    }
    assert_eq!(messages.last().unwrap()["weight"], 1);
}

#[tokio::test]
async fn accepting_a_copy_does_not_undo_a_rejection() {
    let it = Fixture::folder().await;
    it.write("b.json", retried(answered("x", "Yes.")));
    for (file, run) in [("a", "x"), ("c", "y")] {
        it.write(&format!("{file}.json"), answered(run, "Yes."));
    }
    let snapshot = it.ingest().await.snapshot;
    let twins = snapshot.runs(RunFilter::new().session("x")).await.unwrap();
    let label = |run_key: &str| Label::new(run_key, "lead");
    let other = label(&key(&snapshot, "y").await).accepted();
    snapshot.label([label(&twins[0].run_key).rejected(), label(&twins[1].run_key).accepted(), other]).await.unwrap();
    let (set, folder) = export(&it, &snapshot).await;
    assert_eq!(set.revision.info().changes["dropped.disputed"], 2);
    assert!(!all_text(&folder).contains("Task of x"));
}

#[tokio::test]
async fn only_accepted_runs_go_out_redacted_and_as_a_revision() {
    let it = Fixture::folder().await;
    for name in ["good", "edited", "rejected", "disputed", "unlabelled", "changed", "regretted"] {
        it.write(
            &format!("{name}.json"),
            answered(name, &format!("Ask sam@example.org in /home/sam/src about CUST-42, {name}.")),
        );
    }
    it.write("good-copy.json", retried(answered("good", "Ask sam@example.org in /home/sam/src about CUST-42, good.")));
    let snapshot = it.ingest().await.snapshot;
    let label = async |session, author| Label::new(key(&snapshot, session).await, author);
    let mut labels = vec![
        label("edited", "sam@example.org")
            .await
            .edited("Ask [nobody]; DB_PASSWORD=hunter22")
            .tag("domain:../Ops")
            .tag("rule:No <b>guessing</b>"),
        label("rejected", "lead").await.rejected(),
        label("disputed", "lead").await.accepted(),
        label("disputed", "scorer").await.rejected(),
        label("changed", "lead").await.accepted(),
        label("regretted", "lead").await.accepted(),
        label("regretted", "lead").await.rejected(),
        label("unlabelled", "scorer").await.score(1.0),
    ];
    let good = snapshot.runs(RunFilter::new().session("good")).await.unwrap();
    labels.extend(good.iter().map(|run| Label::new(&run.run_key, "lead").accepted().score(0.5)));
    snapshot.label(labels).await.unwrap();
    it.write("changed.json", answered("changed", "Something that nobody reviewed."));
    let (snapshot, folder) = (it.ingest().await.snapshot, it.scratch.path().join("set"));
    let export = snapshot
        .export_training()
        .recipe(Recipe::new().redact("customer", r"CUST-\d+"))
        .validation(0.0)
        .project("demo");
    let set = export.clone().write_to(&folder).await.unwrap();

    let removed = json!({
        "dropped.changed_since_label": 1, "dropped.disputed": 1, "dropped.duplicate_runs": 1, "dropped.no_verdict": 1, "dropped.rejected": 2,
        "redacted.customer": 1, "redacted.email": 2, "redacted.password": 1, "redacted.user": 1,
    });
    let manifest: Value = serde_json::from_slice(&fs::read(folder.join("manifest.json")).unwrap()).unwrap();
    assert_eq!(
        json!([set.revision.info().changes, manifest["changes"], manifest["revision_id"]]),
        json!([removed, removed, set.revision.id()])
    );
    assert_eq!(it.rows("SELECT run_count FROM revisions").await, json!([[2]]));
    let text = all_text(&folder) + &set.revision.info().recipe;
    assert!(
        ["sam", "CUST-42", "hunter22", "Task of rejected", "Task of disputed", "nobody reviewed"]
            .iter()
            .all(|it| !text.contains(it)),
        "{text}"
    );

    let chats = lines(&folder, "chat-train.jsonl");
    let call = json!({"id": "call_1", "type": "function", "function": {"name": "bash", "arguments": r#"{"command":"ls good"}"#}});
    let expected = json!({
        "messages": [
            {"role": "user", "content": "Task of good"},
            {"role": "assistant", "content": "Looking.", "tool_calls": [call], "weight": 1},
            {"role": "tool", "content": "files of good", "tool_call_id": "call_1"},
            {"role": "assistant", "content": "Ask [email-1] in /home/[user-1]/src about [customer-1], good.", "weight": 1},
        ],
        "tools": [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}}],
    });
    assert_eq!((chats.len(), &chats[1]), (2, &expected));
    assert_eq!(chats[0]["messages"][3]["content"], "Ask [nobody]; DB_PASSWORD=[password-1]");

    let card = set.records.keys().find(|name| name.starts_with("context-cards/---ops_")).unwrap();
    let fields = [
        (
            "trace-records.jsonl",
            "id created_at project domain workflow skill host model_used input_summary input_hash raw_input_stored pii_level redaction_status context_tokens_before context_tokens_after output_summary human_review eval_tags failure_modes trainable target_use model_target source_run_id_hash split",
        ),
        (
            "eval-cases.jsonl",
            "id domain workflow input_redacted expected_behavior forbidden_behavior rubric tags source_trace_ids split",
        ),
        ("training-examples.jsonl", "instruction context input output metadata"),
        (
            card,
            "id domain workflow goal stable_rules tool_contracts human_approval_required_for source_trace_count token_budget eval_refs version",
        ),
    ];
    let [trace, eval, row, card_record] = fields.map(|(name, fields)| {
        let text = fs::read_to_string(folder.join(name)).unwrap();
        let record = serde_json::Deserializer::from_str(&text).into_iter::<Value>().next().unwrap().unwrap();
        assert_eq!(
            record.as_object().unwrap().keys().map(String::as_str).collect::<BTreeSet<_>>(),
            fields.split(' ').collect()
        );
        record
    });
    assert_eq!(
        json!([trace["human_review"]["status"], trace["human_review"]["authors"], row["input"]]),
        json!(["edited", ["[email-1]"], "Task of edited"])
    );
    assert_eq!(json!([eval["source_trace_ids"], card_record["eval_refs"]]), json!([[trace["id"]], [eval["id"]]]));
    assert!(fs::read_to_string(folder.join(card).with_extension("md")).unwrap().contains(r"- No \<b\>guessing\</b\>"));

    assert!(export.clone().write_to(&folder).await.unwrap_err().to_string().contains("is not empty"));
    let again = it.scratch.path().join("again");
    assert!(export.clone().validation(1.5).write_to(&again).await.unwrap_err().to_string().contains("between 0 and 1"));
    assert!(
        export
            .clone()
            .author("scorer")
            .write_to(&again)
            .await
            .unwrap_err()
            .to_string()
            .contains("no run of this Snapshot is accepted")
    );
    assert!(!again.exists());
    assert_eq!(export.write_to(&again).await.unwrap().revision.id(), set.revision.id());
}

#[tokio::test]
async fn forks_of_one_step_make_a_pair_and_their_shared_history_is_learnt_once() {
    let it = Fixture::folder().await;
    it.write("a-parent.json", answered("parent", "The first answer."));
    for (name, answer) in [("better", "A better answer."), ("worse", "A worse answer.")] {
        // One fork repeats its history, and the other only points to it.
        let mut fork = answered("parent", answer);
        if name == "worse" {
            fork["steps"].as_array_mut().unwrap().drain(..2);
        }
        (fork["session_id"], fork["trajectory_id"]) = (name.into(), name.into());
        fork["extra"] = json!({"parent_trajectory": {"id": "parent", "relation": "fork", "step_id": 2}});
        it.write(&format!("{name}.json"), fork);
    }
    let snapshot = it.ingest().await.snapshot;
    let label = async |session| Label::new(key(&snapshot, session).await, "lead");
    snapshot
        .label([label("parent").await.accepted(), label("better").await.accepted(), label("worse").await.rejected()])
        .await
        .unwrap();
    let (_, folder) = export(&it, &snapshot).await;

    let weights = |chat: &Value| {
        chat["messages"].as_array().unwrap().iter().filter_map(|it| it["weight"].as_u64()).collect::<Vec<_>>()
    };
    assert_eq!(lines(&folder, "chat-train.jsonl").iter().map(weights).collect::<Vec<_>>(), [[1, 1], [0, 1]]);
    let pairs = lines(&folder, "preference-train.jsonl");
    assert_eq!(pairs.len(), 2);
    for (pair, preferred) in pairs.iter().zip(["The first answer.", "A better answer."]) {
        let roles: Vec<_> = pair["input"]["messages"].as_array().unwrap().iter().map(|it| &it["role"]).collect();
        assert_eq!(
            json!([roles, pair["input"]["tools"][0]["function"]["name"]]),
            json!([["user", "assistant", "tool"], "bash"])
        );
        assert_eq!(pair["preferred_output"], json!([{"role": "assistant", "content": preferred}]));
        assert_eq!(pair["non_preferred_output"], json!([{"role": "assistant", "content": "A worse answer."}]));
    }
    fs::remove_file(folder.join("preference-train.jsonl")).unwrap();
    assert!(!all_text(&folder).contains("A worse answer."));
}

#[tokio::test]
async fn forks_that_say_the_same_after_different_histories_are_different_runs() {
    let it = Fixture::folder().await;
    for (name, parent) in [("a1", "a"), ("a2", "a"), ("b1", "b"), ("c1", "c")] {
        let mut fork = answered(name, "Done.");
        fork["steps"].as_array_mut().unwrap().drain(..2);
        fork["extra"] = json!({"parent_trajectory": {"id": parent, "relation": "fork", "step_id": 2}});
        it.write(&format!("{name}.json"), fork);
        it.write(&format!("{parent}.json"), answered(parent, "The first answer."));
    }
    let (snapshot, mut labels) = (it.ingest().await.snapshot, Vec::new());
    for session in ["a", "a1", "a2", "b", "b1", "c", "c1"] {
        let label = Label::new(key(&snapshot, session).await, "lead");
        labels.push(if session == "c1" { label.rejected() } else { label.accepted() });
    }
    snapshot.label(labels).await.unwrap();
    let (set, folder) = export(&it, &snapshot).await;
    assert_eq!(json!(set.revision.info().changes), json!({"dropped.duplicate_runs": 1}));
    let chats = lines(&folder, "chat-train.jsonl");
    let done = chats.iter().map(|chat| &chat["messages"]).filter(|said| said[3]["content"] == "Done.");
    let mut tasks: Vec<_> = done.filter_map(|said| said[0]["content"].as_str()).collect();
    tasks.sort_unstable();
    assert_eq!(tasks, ["Task of a", "Task of b"]);
    assert_eq!(set.records["preference-train.jsonl"], 1);
}

#[tokio::test]
async fn an_erasure_names_the_exports_that_may_keep_what_its_labels_said() {
    let it = Fixture::folder().await;
    it.write("a.json", answered("x", "Yes."));
    it.write("b.json", retried(answered("x", "Yes.")).to_string());
    let snapshot = it.ingest().await.snapshot;
    let twins = snapshot.runs(RunFilter::new()).await.unwrap();
    snapshot
        .label(twins.iter().map(|run| Label::new(&run.run_key, "lead").accepted().note(&run.run_key)))
        .await
        .unwrap();
    let (set, _) = export(&it, &snapshot).await;
    let plain = snapshot.revise(Recipe::new()).await.unwrap();
    // The second is dropped as a duplicate, and its note goes with the first.
    let second = snapshot.sources().await.unwrap()[1].id;
    let erasure = it.dataset.erase_source(second, "").await.unwrap();
    assert!(erasure.revisions.contains_key(&plain.id()));
    assert_eq!(erasure.augmented, [erasure.revisions[&set.revision.id()]]);
    let successor = it.dataset.revision(erasure.augmented[0]).await.unwrap();
    assert!(rows(&successor, "SELECT extra FROM runs").await.to_string().contains(&second.to_string()));
}

#[tokio::test]
async fn a_turn_copied_from_a_run_that_nobody_accepted_is_not_learnt() {
    let it = Fixture::folder().await;
    let first = |session| turn(session, "1", None, 1, 70, &Value::Null);
    it.write("parent.jsonl", first("parent"));
    it.write("fork.jsonl", first("fork") + &turn("fork", "2", Some("1"), 2, 30, &Value::Null));
    let snapshot = it.ingest().await.snapshot;
    snapshot.label([Label::new(key(&snapshot, "fork").await, "lead").accepted()]).await.unwrap();
    let (set, folder) = export(&it, &snapshot).await;
    let chat = lines(&folder, "chat-train.jsonl").remove(0);
    assert_eq!(json!([chat["messages"][1]["weight"], chat["messages"][3]["weight"]]), json!([0, 1]));
    assert_eq!(json!(set.adjustments), json!({"replies_copied": 1, "runs_without_eval_case": 1}));
}

#[tokio::test]
async fn the_split_keeps_a_task_and_its_forks_on_one_side_as_the_dataset_grows() {
    let (it, mut before) = (Fixture::folder().await, BTreeMap::new());
    for (round, tasks) in [0..30, 30..40].into_iter().enumerate() {
        let runs = tasks.flat_map(|task| {
            ["first", "second", "fork"].map(|kind| {
                let mut run = answered(&format!("{task} {kind}"), &task.to_string());
                run["extra"] = match kind {
                    "fork" => json!({"parent_trajectory": {"id": format!("{task} first"), "relation": "fork"}}),
                    _ => json!({"task_id": format!("task-{task}")}),
                };
                format!("{run}\n")
            })
        });
        it.write(&format!("{round}.jsonl"), runs.collect::<String>());
        let (snapshot, folder) = (it.ingest().await.snapshot, it.scratch.path().join(round.to_string()));
        let runs = snapshot.runs(RunFilter::new()).await.unwrap();
        snapshot.label(runs.iter().map(|run| Label::new(&run.run_key, "lead").accepted())).await.unwrap();
        let set = snapshot.export_training().validation(0.4).write_to(&folder).await.unwrap();
        assert_eq!(set.records["chat-train.jsonl"] + set.records["chat-validation.jsonl"], runs.len() as u64);
        for side in ["train", "validation"] {
            let chats = lines(&folder, &format!("chat-{side}.jsonl"));
            assert!(chats.len() > runs.len() / 5);
            for chat in chats {
                assert_eq!(*before.entry(chat["messages"][3]["content"].to_string()).or_insert(side), side);
            }
        }
    }
    assert_eq!(before.len(), 40);
}

#[tokio::test]
#[ignore = "needs the samples"]
async fn every_sample_gives_examples_that_keep_the_formats_rules() {
    let it = Fixture::folder().await;
    let snapshot = crate::redaction::ingest_samples(&it).await;
    let runs = snapshot.runs(RunFilter::new()).await.unwrap();
    snapshot.label(runs.iter().map(|run| Label::new(&run.run_key, "test").accepted())).await.unwrap();
    let (set, folder) = export(&it, &snapshot).await;
    let chats = lines(&folder, "chat-train.jsonl");
    chats.iter().for_each(check_chat);
    assert!(chats.len() > 50, "{:?}", set.adjustments);
    // Every run is in the file, or is counted under a cause.
    let dropped =
        set.revision.info().changes.iter().filter(|(name, _)| name.starts_with("dropped.")).map(|(_, count)| count);
    assert_eq!(
        chats.len() as u64 + set.adjustments["runs_with_nothing_to_learn"] + dropped.sum::<u64>(),
        runs.len() as u64
    );
}
