//! Recipes, lineage and exports.

use bundle::EventSink;
use pchronicle_core::format::ReadOptions;
use pchronicle_core::{Error, Recipe, Tables};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Script, atif, rows};

on_every_store!(a_recipe_is_applied_recorded_and_traced, redaction_reaches_every_table_and_export);

async fn export(tables: &Tables, format: &str) -> String {
    String::from_utf8(tables.export(format).write_to(Vec::new()).await.unwrap().out).unwrap()
}

async fn a_recipe_is_applied_recorded_and_traced(it: Fixture) {
    let mut idle = atif("idle", 5);
    idle["steps"].as_array_mut().unwrap().pop();
    for (name, run) in
        [("a", atif("a", 1)), ("again", atif("a", 2)), ("b", atif("b", 3)), ("costly", atif("c", 99)), ("idle", idle)]
    {
        it.write(&format!("{name}.json"), run);
    }
    let snapshot = it.ingest().await.snapshot;
    let recipe = Recipe::new()
        .filter("prompt_tokens IS DISTINCT FROM 99 -- too dear")
        .drop_empty_runs()
        .drop_duplicate_runs()
        .augment("tools", "SELECT run_key, array_agg(function_name) FROM tool_calls GROUP BY 1");
    let revision = snapshot.revise(recipe.clone()).await.unwrap();
    let changes =
        json!({"augmented.tools": 2, "dropped.duplicate_runs": 1, "dropped.empty_runs": 1, "dropped.filtered": 1});
    assert_eq!(json!(revision.info().changes), changes);
    let view = "SELECT session_id, prompt_tokens, extra->'tools'->>0 FROM runs ORDER BY 1";
    assert_eq!(rows(&revision, view).await, json!([["a", 1, "bash"], ["b", 3, "bash"]]));
    assert_eq!(snapshot.revise(recipe).await.unwrap().id(), revision.id());

    let child = revision.revise(Recipe::new().edit("only-b", json!({"session": "b"}), |it| {
        it.steps.truncate(1);
        Ok(it.run.session_id.as_deref() == Some("b"))
    }));
    let child = it.reopen().await.revision(child.await.unwrap().id()).await.unwrap();
    assert_eq!(rows(&child, view).await, json!([["b", null, "bash"]]));
    let lineage = child.lineage().await.unwrap();
    assert_eq!(lineage.revisions.iter().map(|info| info.id).collect::<Vec<_>>(), [child.id(), revision.id()]);
    let original =
        it.dataset.snapshot_at(lineage.snapshot_id).await.unwrap().original(lineage.sources[0].id, Vec::new()).await;
    assert_eq!(original.unwrap(), atif("b", 3).to_string().as_bytes());

    assert_eq!(
        it.rows("SELECT revision_id, parents, snapshot_id, kind, recipe->0->>'step' FROM revisions ORDER BY kind DESC")
            .await,
        json!([
            [revision.id(), "[]", snapshot.id(), "filter,clean,augment", "filter"],
            [child.id(), format!("[\"{}\"]", revision.id()), snapshot.id(), "edit", "edit"],
        ])
    );
    assert!(matches!(it.dataset.remove_revision(revision.id()).await, Err(Error::Invalid { .. })));
    assert_eq!(it.dataset.snapshot().await.unwrap().id(), snapshot.id());
}

async fn redaction_reaches_every_table_and_export(it: Fixture) {
    let mut run = atif("sk-live-1", 1);
    run["extra"] = json!({"deep": [{"sk-live-2": "x"}], "pin": 4_111_111, "inner": r#"{"key": "sk\u002dlive-1"}"#});
    run["steps"][1]["reasoning_content"] = "hunter2 is the password".into();
    run["steps"][0]["message"] = json!([{"type": "text", "text": "Use sk-live-2"}, {"type": "image", "source": {"media_type": "image/png", "path": "sk-live-1.png"}}]);
    it.write("a.json", run);
    let captured = it.dataset.event_sink().append(&Script::new().whole("sk-live-1")).await;
    assert_eq!(captured.unwrap(), []);
    let recipe =
        Recipe::new().redact("key", r"sk-live-\d").redact_texts("password", ["hunter2"]).redact("pin", "4111111");
    let revision = it.ingest().await.snapshot.revise(recipe).await.unwrap();

    let mut all = Vec::new();
    for table in ["sources", "runs", "steps", "tool_calls", "events", "revisions"] {
        all.push(
            rows(&revision, &format!("SELECT * FROM {table}"))
                .await
                .to_string()
                .replace(r#"sk-live-\\\\d"#, "")
                .replace(r#"\"pattern\":\"4111111"#, ""),
        );
    }
    for format in ["atif", "actf", "openai-messages", "storyline"] {
        all.push(export(&revision, format).await);
    }
    for text in all {
        assert!(["live-", "hunter2", "4111111"].iter().all(|secret| !text.contains(secret)), "{text}");
    }
    let same = "SELECT session_id, arguments->>'command' AS command FROM runs JOIN tool_calls USING (run_key)";
    assert_eq!(rows(&revision, same).await, json!([["[key-1]", "ls [key-1]"]]));
    let source = revision.sources().await.unwrap()[0].id;
    assert!(matches!(revision.original(source, Vec::new()).await, Err(Error::NotFound { .. })));
}

#[tokio::test]
async fn a_recipe_that_fails_records_nothing() {
    let it = Fixture::folder().await;
    it.write("a.json", atif("a", 1));
    let (snapshot, before) = (it.ingest().await.snapshot, it.files().await);
    let error = async |recipe| snapshot.revise(recipe).await.unwrap_err();
    assert!(matches!(error(Recipe::new().filter("rewad > 0")).await, Error::UnknownColumn { .. }));
    assert!(matches!(error(Recipe::new().redact("x", "(")).await, Error::Invalid { .. }));
    assert!(matches!(
        error(Recipe::new().augment("x", "SELECT run_key, step_id FROM steps")).await,
        Error::Invalid { .. }
    ));
    assert!(matches!(error(Recipe::new().edit("x", json!(null), |_| Err("no".into()))).await, Error::Recipe { .. }));
    let swapped = error(Recipe::new().redact_texts("CUST-123456", ["customer"])).await;
    assert!(matches!(swapped, Error::Invalid { .. }) && !swapped.to_string().contains("CUST"));
    assert_eq!(it.files().await, before);
}

#[tokio::test]
async fn a_recipe_is_recorded_without_its_secrets_and_a_rule_that_never_matched_counts_zero() {
    let it = Fixture::memory().await;
    it.write("a.json", atif("a", 1));
    let recipe = Recipe::new().filter("true").drop_copied_steps().drop_empty_runs().drop_duplicate_runs();
    let recipe =
        recipe.redact("word", "Looking").redact_texts("pin", ["4711"]).keyed_placeholders("k").redact_secrets();
    let recipe = recipe.augment("n", "SELECT run_key, 1 FROM runs").edit("own", json!([1]), |_| Ok(true));
    let info = it.ingest().await.snapshot.revise(recipe).await.unwrap().info().clone();
    let recorded = json!([
        {"step": "filter", "condition": "true"}, {"step": "drop_copied_steps"}, {"step": "drop_empty_runs"},
        {"step": "drop_duplicate_runs"}, {"step": "redact", "name": "word", "pattern": "Looking"},
        {"step": "redact_texts", "name": "pin"}, {"step": "keyed_placeholders"}, {"step": "redact_secrets", "version": 2},
        {"step": "augment", "key": "n", "sql": "SELECT run_key, 1 FROM runs"}, {"step": "edit", "name": "own", "parameters": [1]},
    ]);
    assert_eq!(serde_json::from_str::<Value>(&info.recipe).unwrap(), recorded);
    assert_eq!(json!(info.changes), json!({"augmented.n": 1, "redacted.pin": 0, "redacted.word": 1}));
}

#[tokio::test]
async fn runs_whose_dropped_histories_differ_are_no_duplicates() {
    let it = Fixture::memory().await;
    for (file, task) in [("a", "one"), ("b", "another"), ("c", "one")] {
        let mut run = atif(file, 1);
        run["steps"] = json!([
            {"step_id": 1, "source": "user", "message": task, "is_copied_context": true},
            {"step_id": 2, "source": "agent", "message": "Done."},
        ]);
        it.write(&format!("{file}.json"), run);
    }
    let recipe = Recipe::new().drop_copied_steps().drop_duplicate_runs();
    let info = it.ingest().await.snapshot.revise(recipe).await.unwrap().info().clone();
    assert_eq!((info.runs, info.changes["dropped.copied_steps"]), (2, 3));
}

#[tokio::test]
async fn any_selection_is_exported_in_any_writable_format() {
    let it = Fixture::folder().await;
    let mut odd = atif("b", 2);
    odd["vendor"] = json!({"kept": 1.50});
    it.write("log.jsonl", format!("{}\n{odd}\n{}\n", atif("a", 1), atif("c", 3)));
    it.dataset.event_sink().append(&Script::new().whole("live")).await.unwrap();
    let (snapshot, formats) = (it.ingest().await.snapshot, pchronicle_formats::registry());

    let one = snapshot.export("atif").runs(snapshot.sql("SELECT run_key FROM steps WHERE message LIKE $1").bind("% b"));
    let one = one.write_to(Vec::new()).await.unwrap();
    assert_eq!((one.runs, serde_json::from_slice::<Value>(&one.out).unwrap()), (1, odd));
    for format in formats.formats().filter(|format| format.layout().is_some()) {
        let text = export(&snapshot, format.name()).await;
        let read = formats.read_all("export", text.as_bytes(), &ReadOptions::default()).unwrap();
        assert_eq!(read.trajectories.len(), 4, "{}", format.name());
    }
    assert!(matches!(snapshot.export("codex").write_to(Vec::new()).await, Err(Error::Export { .. })));
    let keyless = snapshot.export("atif").runs(snapshot.sql("SELECT task FROM runs"));
    assert!(matches!(keyless.write_to(Vec::new()).await, Err(Error::Invalid { .. })));
}
