//! A Dataset. `dataset-rows.json` has what each of its tables gave when it was written.

use std::{path::Path, time::Duration};

use arrow::json::{WriterBuilder, writer::JsonArray};
use bundle::Bundle;
use pchronicle_core::{Dataset, Label, Recipe, RunFilter, Snapshot, SnapshotRetention, SourceId, Tables};
use serde_json::{Map, Value, json};

use super::{Set, assert_holds, holds};

const TABLES: [&str; 8] = ["sources", "diagnostics", "runs", "steps", "tool_calls", "events", "effects", "labels"];

pub(super) async fn open_or_create(path: &Path) -> Dataset {
    Dataset::open_or_create(path).await.unwrap().with_formats(pchronicle_formats::registry())
}

async fn open(set: &Set) -> Dataset {
    let dataset = Dataset::open(set.at("dataset")).await.unwrap().with_formats(pchronicle_formats::registry());
    assert_intact(&dataset).await;
    dataset
}

async fn assert_intact(dataset: &Dataset) {
    let damage = dataset.verify().await.unwrap();
    assert!(damage.is_empty(), "{damage:?}");
}

fn atif(session: &str, child: Option<&str>) -> String {
    let mut result = json!({"source_call_id": "c1", "content": "a.txt"});
    if let Some(child) = child {
        result["subagent_trajectory_ref"] = json!([{"session_id": child, "trajectory_path": format!("{child}.json")}]);
    }
    let steps = json!([
        {"step_id": 1, "source": "user", "timestamp": "2026-01-01T20:00:00Z", "message": format!("Ask {session} for hunter2.")},
        {
            "step_id": 2, "source": "agent", "timestamp": "2026-01-01T20:00:05Z", "message": "Looking.",
            "reasoning_content": "A list will do.", "extra": {"mood": "calm"},
            "tool_calls": [{"tool_call_id": "c1", "function_name": "bash", "arguments": {"command": "ls"}}],
            "observation": {"results": [result]},
            "metrics": {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 40, "cost_usd": 0.5},
        },
    ]);
    let agent = json!({"name": session, "version": "1", "model_name": "small"});
    json!({"schema_version": "ATIF-v1.7", "session_id": session, "agent": agent, "steps": steps}).to_string()
}

async fn source(snapshot: &Snapshot, name: &str) -> SourceId {
    snapshot.sources().await.unwrap().iter().find(|source| source.path.ends_with(name)).unwrap().id
}

pub(super) async fn write(site: &Set, dataset: &Dataset) {
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]});
    site.write("set/inputs/lead.json", atif("lead", Some("helper")));
    site.write("set/inputs/helper.json", atif("helper", None));
    site.write("set/inputs/chats.jsonl", format!("{chat}\n{{broken\n{chat}\n"));
    site.write("set/inputs/other.json", r#"{"no": "trajectory"}"#);
    site.write("private.json", atif("private", None));
    let first = dataset.ingest().paths([site.at("set/inputs"), site.at("private.json")]).await.unwrap().snapshot;
    dataset.keep("baseline", first.id()).await.unwrap();
    dataset.erase_source(source(&first, "private.json").await, "on request").await.unwrap();
    let latest = dataset.ingest().paths([site.at("set/finished"), site.at("set/replay")]).await.unwrap().snapshot;

    let lead = latest.runs(RunFilter::new().session("lead")).await.unwrap().remove(0).run_key;
    let edited = Label::new(&lead, "model").edited("Found it.").note("Shorter.");
    latest.label([Label::new(&lead, "scorer").accepted().score(0.5).tag("good"), edited]).await.unwrap();
    let recipe = Recipe::new().filter("session_id IN ('lead', 'helper')").drop_copied_steps().drop_empty_runs();
    let recipe = recipe.redact("password", "hunter[0-9]").redact_secrets();
    let revision = latest.revise(recipe.augment("steps", "SELECT run_key, step_count FROM runs")).await.unwrap();
    revision.revise(Recipe::new().drop_duplicate_runs()).await.unwrap();
    dataset.collect_garbage(SnapshotRetention::new().last(2).grace(Duration::ZERO)).await.unwrap();

    let mut lines = Vec::new();
    for (name, rows) in contents(dataset).await {
        lines.push(format!("{}: {rows}", json!(name)));
    }
    site.write("set/dataset-rows.json", format!("{{\n{}\n}}\n", lines.join(",\n")));
}

pub(super) async fn rows(tables: &Tables, sql: &str) -> Value {
    let mut writer = WriterBuilder::new().with_explicit_nulls(true).build::<_, JsonArray>(Vec::new());
    tables.sql(sql).collect().await.unwrap().iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
    serde_json::from_slice(&writer.into_inner()).unwrap()
}

/// Lists of rows: each table of each Snapshot and Revision, and what the Dataset says of those.
async fn contents(dataset: &Dataset) -> Map<String, Value> {
    let mut all = Map::new();
    let mut add = async |id: String, tables: &Tables, about: Value| {
        for table in TABLES {
            all.insert(format!("{id} {table}"), rows(tables, &format!("SELECT * FROM {table}")).await);
        }
        all.insert(id, json!([about]));
    };
    for info in dataset.history().await.unwrap() {
        let about = json!({"created_at": info.created_at, "kind": format!("{:?}", info.kind), "names": info.names});
        add(format!("snapshot {}", info.id), &dataset.snapshot_at(info.id).await.unwrap(), about).await;
    }
    for info in dataset.revisions().await.unwrap() {
        add(format!("revision {}", info.id), &dataset.revision(info.id).await.unwrap(), json!(info)).await;
    }
    all.insert("tombstones".into(), json!(dataset.tombstones().await.unwrap()));
    all.insert("labels".into(), json!(dataset.labels().await.unwrap()));
    all
}

/// What must be so whatever the ids and times are, and also after a rebuild.
async fn assert_facts(snapshot: &Snapshot) {
    let links =
        "SELECT p.agent_name, c.parent_relation FROM runs c JOIN runs p ON c.parent_run_key = p.run_key ORDER BY 1";
    let expected = json!([
        {"agent_name": "lead", "parent_relation": "subagent"},
        {"agent_name": "tidier", "parent_relation": "replay"},
    ]);
    assert_holds(&rows(snapshot, links).await, &expected);
    let scored = "SELECT task_id, outcome, tool_call_count FROM runs WHERE reward = 0.75";
    let expected = json!([{"task_id": "tidy", "outcome": "succeeded", "tool_call_count": 2}]);
    assert_holds(&rows(snapshot, scored).await, &expected);
    let applied = rows(snapshot, "SELECT target FROM effects WHERE state = 'applied' ORDER BY 1").await;
    assert_holds(&applied, &json!([{"target": "gone"}, {"target": "image"}]));
    let labels = "SELECT session_id, verdict, cost_usd FROM labels JOIN runs USING (run_key) ORDER BY seq";
    let label = |verdict| json!({"session_id": "lead", "verdict": verdict, "cost_usd": 0.5});
    assert_holds(&rows(snapshot, labels).await, &json!([label("accepted"), label("edited")]));
}

pub(super) async fn every_snapshot_and_revision_has_its_rows(set: Set) {
    let dataset = open(&set).await;
    let (found, expected) = (contents(&dataset).await, set.json("dataset-rows.json"));
    assert_eq!(found.len(), expected.as_object().unwrap().len());
    for (name, expected) in expected.as_object().unwrap() {
        let mut found = found[name].as_array().unwrap().clone();
        for row in expected.as_array().unwrap() {
            let at = found.iter().position(|found| holds(found, row));
            found.remove(at.unwrap_or_else(|| panic!("{name} lacks {row}")));
        }
        assert!(found.is_empty(), "{name} has gained {found:?}");
    }

    let (baseline, latest) = (dataset.snapshot_named("baseline").await.unwrap(), dataset.snapshot().await.unwrap());
    assert_facts(&latest).await;
    assert_eq!(baseline.diff(&latest).await.unwrap().runs.added.len(), 1);
    let statuses = rows(&latest, "SELECT DISTINCT status FROM sources ORDER BY 1").await;
    assert_eq!(statuses, json!(["in_progress", "ok", "partial", "set_aside"].map(|status| json!({"status": status}))));
    for name in ["lead.json", "helper.json", "chats.jsonl"] {
        let original = baseline.original(source(&baseline, name).await, Vec::new()).await.unwrap();
        assert_eq!(original, set.read(&format!("inputs/{name}")).as_bytes());
    }
    let last = dataset.revisions().await.unwrap().into_iter().find(|info| !info.parents.is_empty()).unwrap();
    let revision = dataset.revision(last.id).await.unwrap();
    assert_eq!(revision.lineage().await.unwrap().snapshot_id, latest.id());
    let exported = String::from_utf8(revision.export("atif").write_to(Vec::new()).await.unwrap().out).unwrap();
    for text in ["Ask lead for [password-1].", "Ask helper for", "A list will do.", "calm", "a.txt"] {
        assert!(exported.contains(text), "{text} is not in {exported}");
    }
}

pub(super) async fn a_dataset_takes_more_and_is_rebuilt(set: Set) {
    let dataset = open(&set).await;
    // The logs now lie elsewhere than when they were stored.
    let labelled =
        "SELECT run_key, task, prompt_tokens, verdict FROM runs LEFT JOIN labels USING (run_key) ORDER BY 1, 4";
    let before = rows(&dataset.snapshot().await.unwrap(), labelled).await;
    let moved = dataset.ingest().path(set.at("inputs")).await.unwrap();
    assert!(moved.added > 0);
    assert_eq!(rows(&moved.snapshot, labelled).await, before);

    set.write("more/new.json", atif("new", None));
    set.write("more/erased.json", atif("private", None));
    let report = dataset.ingest().path(set.at("more")).path(set.at("finished")).await.unwrap();
    assert_eq!((report.added, report.erased.len(), report.set_aside.len()), (1, 1, 0));
    // Its first events are stored already, and must be known again.
    let delivery = Bundle::recover(set.at("unsealed")).unwrap().deliver(&dataset.event_sink()).await.unwrap();
    assert_eq!((delivery.pending, delivery.rejected), (0, vec![]));

    let totals = "SELECT count(*) runs, sum(step_count) steps, sum(prompt_tokens) tokens FROM runs";
    let before = rows(&dataset.snapshot().await.unwrap(), totals).await;
    dataset.rebuild().await.unwrap();
    dataset.compact().await.unwrap();
    dataset.collect_garbage(SnapshotRetention::new().grace(Duration::ZERO)).await.unwrap();
    let rebuilt = dataset.snapshot().await.unwrap();
    assert_eq!(rows(&rebuilt, totals).await, before);
    assert_facts(&rebuilt).await;
    assert_eq!(dataset.snapshot_named("baseline").await.unwrap().info().runs, 6);
    assert_intact(&dataset).await;
}
