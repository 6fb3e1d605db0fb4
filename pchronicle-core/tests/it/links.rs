//! Parents and copied context, as the tables show them.

use pchronicle_core::RunFilter;
use pchronicle_core::model::Relation;
use serde_json::{Value, json};

use crate::fixture::{Fixture, atif};

/// A turn of a Claude Code session: a prompt, and a reply that spends `tokens`.
pub(crate) fn turn(session: &str, id: &str, after: Option<&str>, minute: u32, tokens: u64, more: &Value) -> String {
    let mut prompt = json!({"type": "user", "uuid": format!("u-{id}"), "parentUuid": after.map(|id| format!("a-{id}")),
        "message": {"role": "user", "content": format!("Prompt {id}")}});
    let mut reply = json!({"type": "assistant", "uuid": format!("a-{id}"), "parentUuid": format!("u-{id}"), "requestId": format!("req_{id}"),
        "message": {"id": format!("msg_{id}"), "role": "assistant", "model": "m", "content": [{"type": "text", "text": "Done"}],
            "usage": {"input_tokens": tokens, "output_tokens": 0}}});
    for record in [&mut prompt, &mut reply].map(|record| record.as_object_mut().unwrap()) {
        record.insert("sessionId".into(), session.into());
        record.insert("timestamp".into(), format!("2026-01-01T00:{minute:02}:00Z").into());
        record.extend(more.as_object().cloned().unwrap_or_default());
    }
    format!("{prompt}\n{reply}\n")
}

const FAMILY: &str = "SELECT run.session_id, parent.session_id AS parent, run.parent_relation, run.prompt_tokens \
                      FROM runs run LEFT JOIN runs parent ON parent.run_key = run.parent_run_key ORDER BY 4";

#[tokio::test]
async fn a_forks_copied_turn_counts_once_in_either_order() {
    for order in [[0, 1], [1, 0]] {
        let it = Fixture::folder().await;
        let first = |session| turn(session, "1", None, 1, 70, &Value::Null);
        let paths = [
            it.write("parent.jsonl", first("parent")),
            it.write("fork.jsonl", first("fork") + &turn("fork", "2", Some("1"), 2, 30, &Value::Null)),
        ];
        for at in order {
            it.reopen().await.ingest().path(&paths[at]).await.unwrap();
        }
        assert_eq!(it.rows(FAMILY).await, json!([["fork", "parent", "fork", 30], ["parent", null, null, 70]]));
        let by_flag = "SELECT is_copied, sum(prompt_tokens) FROM steps GROUP BY 1 ORDER BY 1";
        assert_eq!(it.rows(by_flag).await, json!([[false, 100], [true, 70]]));

        let snapshot = it.dataset.snapshot().await.unwrap();
        let fork = snapshot.runs(RunFilter::new().session("fork")).await.unwrap().remove(0);
        let loaded = snapshot.trajectory(&fork.run_key).await.unwrap();
        assert_eq!(loaded.run.totals.usage.prompt_tokens, Some(30));

        // With its parent gone, the fork owns the turn.
        let parent = snapshot.runs(RunFilter::new().roots()).await.unwrap().remove(0);
        it.dataset.erase_source(parent.source_id().unwrap(), "").await.unwrap();
        assert_eq!(it.rows(FAMILY).await, json!([["fork", null, null, 100]]));
        assert_eq!(it.rows(by_flag).await, json!([[false, 100]]));
    }
}

#[tokio::test]
async fn a_subagent_is_a_child_and_counts_in_its_parents_family_total() {
    let it = Fixture::folder().await;
    it.write("s.jsonl", turn("s", "1", None, 1, 10, &Value::Null));
    it.write("s/subagents/agent-x.jsonl", turn("s", "2", None, 2, 90, &json!({"isSidechain": true, "agentId": "x"})));
    let snapshot = it.ingest().await.snapshot;
    let [root] = &snapshot.runs(RunFilter::new().roots()).await.unwrap()[..] else { panic!("not one root") };
    let children = snapshot.runs(RunFilter::new().children_of(&root.run_key)).await.unwrap();
    assert_eq!(children[0].parent_relation, Some(Relation::Subagent));
    let totals = snapshot.totals(&root.run_key).await.unwrap();
    assert_eq!(
        (totals.own.prompt_tokens, totals.with_children.prompt_tokens, totals.descendants),
        (Some(10), Some(100), 1)
    );
    assert!(snapshot.files(pchronicle_core::Table::Runs).iter().all(|file| file.superseded.is_empty()));
}

#[tokio::test]
async fn context_that_a_source_flags_as_copied_is_kept_and_not_counted() {
    let it = Fixture::folder().await;
    let mut run = atif("a", 20);
    run["steps"][0] = json!({"step_id": 1, "source": "agent", "message": "Earlier", "is_copied_context": true, "metrics": {"prompt_tokens": 100}});
    it.write("a.json", run);
    it.ingest().await;
    assert_eq!(it.rows("SELECT prompt_tokens, step_count FROM runs").await, json!([[20, 2]]));
    assert_eq!(
        it.rows("SELECT is_copied, prompt_tokens FROM steps ORDER BY step_id").await,
        json!([[true, 100], [false, 20]])
    );
}
