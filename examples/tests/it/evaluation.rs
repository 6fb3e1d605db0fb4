//! The `eval_pipeline` program.

use std::{fs, net::TcpListener};

use serde_json::{Value, json};

use crate::programs::{example, exits, query, stdout};

#[test]
fn tasks_run_in_parallel_boundaries_and_are_scored_captured_and_compared() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, dataset) = (scratch.path().join("out"), scratch.path().join("out/dataset"));
    let markdown = stdout(example("eval_pipeline").arg(&folder).args(["--tries", "2"]));
    assert!(markdown.contains("Fixed: 2. Better: 2. Unchanged: 3. Worse: 0. Broke: 1."), "{markdown}");
    assert!(markdown.contains("| broke | leaf | 2 of 2 |"), "{markdown}");
    // 4 of 8 tasks, and then 6.
    assert!(markdown.contains("| pass\\@1 | 8 | 50.0% (21.5% to 78.5%) | 75.0% (40.9% to 92.9%) |"), "{markdown}");
    assert_eq!(fs::read_to_string(folder.join("comparison.md")).unwrap(), markdown);
    assert_eq!(fs::read_to_string(folder.join("tasks/count/count.sh")).unwrap(), "echo $(($# + 1))\n");

    let scored = "SELECT count(*) AS runs, sum(reward) AS passed, sum(score) AS scores, count(cost_usd) AS priced, \
                  min(evidence->'file_write'->>'level') AS level FROM runs JOIN labels USING (run_key)";
    assert_eq!(
        query(&dataset, scored),
        [json!({"runs": 32, "passed": 20.0, "scores": 20.0, "priced": 32, "level": "enforced"})]
    );
    let overlaps = "SELECT 1 FROM runs a, runs b WHERE a.started_at < b.started_at AND b.started_at < a.finished_at";
    assert!(!query(&dataset, overlaps).is_empty());

    // The captured conversations do not say which calls failed. The Bundles' commands do.
    let figures = stdout(example("report").arg(&dataset).args(["--jsonl", "/dev/stdout"]));
    let rows: Vec<Value> = figures.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of = |section: &str, names: &[&str]| -> Vec<Value> {
        rows.iter()
            .filter(|row| row["section"] == section)
            .map(|row| names.iter().map(|name| row[name].clone()).collect())
            .collect()
    };
    assert_eq!(
        of("tool", &["calls", "calls_with_status", "timed_calls", "failed_calls"]),
        [json!([112, 112, 112, 28])]
    );
    assert_eq!(
        of("failure", &["error", "failed_calls"]),
        [json!(["cat: <path>: No such file or directory", 16]), json!(["FAILED: expected <text>, got <text>", 12])]
    );
    let redacted = stdout(example("training").arg(&dataset).arg("redact"));
    let revision = ["--revision", redacted.split_whitespace().nth(1).unwrap()];
    let shared = stdout(example("report").arg(&dataset).args(revision).args(["--jsonl", "/dev/stdout"]));
    let tools = |figures: &str| figures.lines().find(|line| line.contains(r#""section":"tool""#)).unwrap().to_owned();
    assert_eq!(tools(&shared), tools(&figures));

    let link = markdown.split("](").nth(1).unwrap().split(')').next().unwrap();
    assert!(fs::read_to_string(folder.join(link)).unwrap().contains("staged</span> modified <code>leaf.sh</code>"));
    exits(1, example("eval_pipeline").arg(&folder));
}

#[test]
fn a_provider_that_is_down_fails_no_task() {
    let (scratch, server) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (folder, url) = (scratch.path().join("out"), format!("http://{}", server.local_addr().unwrap()));
    std::thread::spawn(move || server.incoming().for_each(drop));
    let mut command = example("eval_pipeline");
    command.arg(&folder).args(["--tries", "1", "--upstream", &url, "--baseline", "a", "--candidate", "b"]);
    let output = exits(1, command.env_remove("PVISOR_UPSTREAM_KEY"));
    assert!(String::from_utf8_lossy(&output.stderr).contains("no task has a verdict on both sides"), "{output:?}");
    let outcomes = query(
        &folder.join("dataset"),
        "SELECT outcome, count(*) AS runs, count(reward) AS scored FROM runs GROUP BY 1",
    );
    assert_eq!(outcomes, [json!({"outcome": "interrupted", "runs": 16, "scored": 0})]);
}
