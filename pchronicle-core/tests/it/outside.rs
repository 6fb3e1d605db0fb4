//! Real files from other producers, and other programs reading ours.

use std::path::{Path, PathBuf};
use std::process::Command;

use pchronicle_core::Recipe;
use serde_json::{Value, json};

use crate::fixture::{Fixture, atif, heavy, rows};

pub(crate) fn samples() -> PathBuf {
    let folder = std::env::var_os("PERSISTING_SAMPLES").expect("PERSISTING_SAMPLES must name the samples' folder");
    Path::new(&folder).canonicalize().expect("the samples are missing")
}

#[tokio::test]
#[ignore = "needs the samples"]
async fn the_samples_have_their_expected_totals() {
    let expected: serde_json::Map<_, _> =
        serde_json::from_slice(&std::fs::read(samples().join("expected.json")).unwrap()).unwrap();
    // The Storyline files are conversions of the others, and beside them would count as copies.
    let (converted, others): (Vec<_>, _) = expected.iter().partition(|(name, _)| name.starts_with("storyline/"));
    for expected in [converted, others] {
        assert!(!expected.is_empty());
        assert_totals(expected).await;
    }
}

async fn assert_totals(expected: Vec<(&String, &Value)>) {
    let (it, samples) = (Fixture::folder().await, samples());
    let report = it.dataset.ingest().paths(expected.iter().map(|(name, _)| samples.join(name))).await.unwrap();
    assert_eq!((report.added as usize, &report.set_aside[..]), (expected.len(), &[][..]));
    // A Revision stores runs in a way of its own, which must lose nothing either.
    let copy = report.snapshot.revise(Recipe::new()).await.unwrap().revise(Recipe::new()).await.unwrap();
    let sql = "SELECT path, format, runs, coalesce(steps, 0), coalesce(calls, 0), prompt, completion FROM sources \
        JOIN (SELECT source_id, count(*) AS runs FROM runs GROUP BY 1) r ON r.source_id = sources.source_id \
        LEFT JOIN (SELECT source_id, count(*) AS steps, sum(steps.prompt_tokens) AS prompt, sum(steps.completion_tokens) AS completion FROM steps JOIN runs USING (run_key) GROUP BY 1) s ON s.source_id = r.source_id \
        LEFT JOIN (SELECT source_id, count(*) AS calls FROM tool_calls JOIN runs USING (run_key) GROUP BY 1) c ON c.source_id = r.source_id ORDER BY path";
    let found = rows(&report.snapshot, sql).await;
    assert_eq!(rows(&copy, sql).await, found);
    for (name, totals) in expected {
        let row = found.as_array().unwrap().iter().find(|row| row[0] == json!(samples.join(name))).unwrap();
        let wanted = ["format", "runs", "steps", "tool_calls", "prompt_tokens", "completion_tokens"]
            .map(|key| totals[key].clone());
        assert_eq!(row.as_array().unwrap()[1..], wanted, "{name}");
    }
}

#[tokio::test]
#[ignore = "needs Python with duckdb and pyarrow"]
async fn duckdb_and_pyarrow_read_a_snapshot_as_the_manual_says() {
    let it = Fixture::folder().await;
    (0..20).for_each(|n| drop(it.write(&format!("{n}.json"), heavy(&n.to_string(), 1, 40_000))));
    it.ingest().await;
    it.write("7.json", atif("7", 100));
    let snapshot = it.ingest().await.snapshot;
    assert!(snapshot.files(pchronicle_core::Table::Steps).iter().any(|file| !file.superseded.is_empty()));

    let manual = include_str!("../../src/dataset/other_tools.md");
    let recipes: Vec<_> = manual.split("```python\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    let check = r#"
import pyarrow.compute
print(json.dumps([
    db.execute("SELECT count(*), sum(prompt_tokens), epoch(min(timestamp))::BIGINT FROM steps").fetchall()[0],
    [steps.num_rows, pyarrow.compute.sum(steps["prompt_tokens"]).as_py(), str(steps.schema.field("message").type)],
]))"#;
    let script = recipes.concat().replace("\"history\"", &json!(it.address).to_string()) + check;
    let output = Command::new("python3").args(["-c", &script]).output().expect("python3 must be on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let answers: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(answers, json!([[40, 119, 1_767_297_600], [40, 119, "string"]]));
}
