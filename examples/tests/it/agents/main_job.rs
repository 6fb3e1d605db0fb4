//! Each real agent fixes a bug through its profile, and the Run is reviewed, queried, replayed, forked and applied.

use serde_json::json;

use super::desk::{Agent, Desk, KEY, TASK, TEST, WithAgent};
use crate::programs::stdout;

fn main_job(agent: Agent) {
    let desk = Desk::new();
    let said = desk.work(agent, "first", TASK).stdout;
    assert!(String::from_utf8_lossy(&said).contains("Finished fix"));
    assert_eq!(desk.connections("first"), [""; 0], "its telemetry and downloads are off");
    assert!(desk.events("first", "model.exchange").iter().all(|exchange| exchange["ending"] == "complete"));
    let has_key = |value: &axum::http::HeaderValue| value.to_str().is_ok_and(|value| value.ends_with(KEY));
    assert!(desk.model.ledger().iter().all(|entry| entry.headers.values().any(has_key)));

    let changes = desk.changes("first");
    assert_eq!(changes.iter().map(|change| &change["path"]).collect::<Vec<_>>(), ["calc.py"]);
    assert_eq!(desk.host("git status --short"), "", "nothing is applied yet");

    assert_eq!(desk.totals(), desk.model.totals());
    let runs = desk.query("SELECT agent_name, task, outcome FROM runs WHERE tool_call_count > 0");
    assert_eq!(runs, [json!({"agent_name": agent.name(), "task": TASK, "outcome": "succeeded"})]);
    let calls = desk.query("SELECT tool_call_id, result FROM tool_calls ORDER BY step_id");
    assert_eq!(calls.len(), 3);
    assert_eq!(changes[0]["tool_call_id"], calls[1]["tool_call_id"]);
    assert!(calls[2]["result"].as_str().unwrap().contains("passed"));

    let billed = desk.model.totals();
    stdout(desk.replay("again", "first").arg("--strict").agent(agent, TASK));
    assert_eq!((desk.model.totals(), &desk.changes("again")[0]["path"]), (billed, &json!("calc.py")));
    stdout(
        desk.replay("what-if", "first").args(["--after-step", "2", "--upstream", &desk.model.url()]).agent(agent, TASK),
    );
    assert_eq!(desk.changes("what-if")[0]["path"], "calc.py");

    let more = desk.model.play("more", vec![vec![super::play::shell(&format!("{TEST} > result.txt"))]]);
    stdout(desk.live("fork").arg("--from").arg(desk.at("first")).agent(agent, &more));
    assert!(stdout(desk.review("fork").arg("--patch")).contains("+passed"));

    stdout(desk.review("first").arg("apply"));
    assert_eq!(desk.host(TEST), "passed\n");
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn claude_code() {
    main_job(Agent::ClaudeCode);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn codex() {
    main_job(Agent::Codex);
    main_job(Agent::CodexWithTools);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn gemini_cli() {
    main_job(Agent::GeminiCli);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn opencode() {
    main_job(Agent::Opencode);
}
