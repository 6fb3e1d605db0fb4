use pchronicle_core::format::ReadOptions;
use pchronicle_core::model::{LinkedRun, Trajectory, resolve};
use serde_json::{Value, json};

use crate::harness::*;

/// Reads records of one session, a second apart, as a Dataset does.
fn session(records: &[Value]) -> Trajectory {
    let line = |(second, record): (usize, &Value)| {
        let mut record = record.clone();
        (record["sessionId"], record["timestamp"]) = (json!("s"), json!(format!("2026-01-31T15:00:{second:02}Z")));
        format!("{record}\n")
    };
    let text: String = records.iter().enumerate().map(line).collect();
    let options = ReadOptions::new().lossless(false);
    let mut read = pchronicle_formats::registry().read_all("file", text.as_bytes(), &options).unwrap();
    assert_eq!((read.trajectories.len(), read.diagnostics), (1, Vec::new()));
    read.trajectories.remove(0)
}

fn user(content: Value) -> Value {
    json!({"type": "user", "message": {"content": content}})
}

fn call(id: &str, name: &str, input: Value) -> Value {
    json!({"type": "assistant", "message": {"id": id, "content": [{"type": "tool_use", "id": id, "name": name, "input": input}]}})
}

#[test]
fn what_is_typed_during_a_turn_is_a_user_step_and_a_notice_is_not() {
    let queued = |mode: &str, prompt: Value| json!({"type": "attachment", "attachment": {"type": "queued_command", "commandMode": mode, "prompt": prompt}});
    let run = session(&[
        user(json!("Build.")),
        call("c1", "Bash", json!({})),
        json!({"type": "queue-operation", "operation": "enqueue", "content": "Then tidy."}),
        queued("prompt", json!("Then tidy.")),
        queued("prompt", json!([{"type": "text", "text": "And push."}])),
        queued("task-notification", json!("Job 1 is done.")),
    ]);
    assert_eq!(dialogue(&run), ["user: Build.", "agent: ", "user: Then tidy.", "user: And push."]);
}

#[test]
fn a_call_lasts_from_its_start_to_its_result() {
    let result = |id: &str, failed: Option<bool>| {
        user(json!([{"type": "tool_result", "tool_use_id": id, "content": "", "is_error": failed}]))
    };
    let run = session(&[
        user(json!("Build.")),
        json!({"type": "call-started", "toolUseId": "c1"}),
        call("c1", "Bash", json!({})),
        call("c2", "Read", json!({})),
        result("c2", None),
        result("c1", Some(true)),
    ]);
    assert_eq!(endings(&run.steps), [("c1", Some(true), Some(4000.0)), ("c2", Some(false), Some(1000.0))]);
}

#[test]
fn the_requests_shape_gives_the_tools_once_and_the_cost_state_the_sessions_price() {
    let tool = |name: &str| json!({"name": name, "input_schema": {"type": "object"}});
    let shape = |tools: Value| json!({"type": "api-request-shape", "shape": {"system": "Be kind.", "tools": tools}});
    let cost = |usd: f64| json!({"type": "cost-state", "totalCostUSD": usd, "modelUsage": {}});
    let Trajectory { run, .. } = session(&[
        shape(json!([tool("Bash")])),
        user(json!("Hi")),
        cost(0.25),
        shape(json!([tool("Bash"), tool("Read")])),
        cost(0.5),
    ]);
    let function =
        |name: &str| json!({"type": "function", "function": {"name": name, "parameters": {"type": "object"}}});
    assert_eq!(values(run.agent.tools.unwrap().as_json_text()), [json!([function("Bash"), function("Read")])]);
    assert_eq!((run.extra.get("totalCostUSD").unwrap().as_json_text(), run.extra.get("events")), ("0.5", None));
}

#[test]
fn billed_iterations_that_the_top_level_leaves_out_are_added_once() {
    let billed = |iterations: &[(&str, u64, u64)]| {
        let iterations = iterations
            .iter()
            .map(|(kind, input, output)| json!({"type": kind, "input_tokens": input, "output_tokens": output}));
        let usage = json!({"input_tokens": 10, "output_tokens": 1, "iterations": iterations.collect::<Value>()});
        let line = json!({"type": "assistant", "message": {"id": "m", "content": [], "usage": usage}});
        let used = session(&[line.clone(), line]).run.totals.usage;
        (used.prompt_tokens.unwrap(), used.completion_tokens.unwrap())
    };
    assert_eq!(billed(&[("message", 10, 1)]), (10, 1));
    assert_eq!(billed(&[("message", 4, 1), ("advisor_message", 100, 20), ("message", 6, 0)]), (110, 21));
    assert_eq!(billed(&[("message", 9, 0), ("fallback_message", 10, 1)]), (10, 1));
    assert_eq!(billed(&[("message", 9, 3), ("fallback_message", 10, 1)]), (19, 4));
}

#[test]
fn a_subagent_that_never_answered_has_its_type_and_its_call() {
    let parent = session(&[
        user(json!("Go.")),
        call("c1", "Agent", json!({"prompt": "One."})),
        call("c2", "Agent", json!({"prompt": "Two."})),
    ]);
    let mut lines = [user(json!("Two.")), call("c3", "Bash", json!({}))];
    for line in &mut lines {
        (line["agentId"], line["attributionAgent"]) = (json!("a1"), json!("Explore"));
    }
    let child = session(&lines);
    let found =
        resolve(&[LinkedRun::new("s.jsonl", 0, &parent.run.links), LinkedRun::new("s/a1.jsonl", 0, &child.run.links)]);
    let found = found[1].parent.as_ref().unwrap();
    assert_eq!((found.step_id, found.tool_call_id.as_deref()), (Some(3), Some("c2")));
    assert_eq!(child.run.extra.get("agent_type").unwrap().as_json_text(), "\"Explore\"");
}

#[test]
fn a_queued_prompt_alone_takes_no_runs_position() {
    let queued =
        json!({"type": "attachment", "sessionId": "x", "attachment": {"type": "queued_command", "prompt": "Hi"}});
    let read = read(format!("{}{queued}\n{}", claude_reply("a", "m1", 0, 1, ""), claude_reply("b", "m2", 1, 1, "")));
    let runs: Vec<_> =
        read.trajectories.iter().map(|it| (it.run.index, it.run.session_id.as_deref().unwrap())).collect();
    assert_eq!(runs, [(0, "a"), (1, "b")]);
}
