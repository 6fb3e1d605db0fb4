use pchronicle_core::model::{Target, Trajectory};
use serde_json::{Value, json};

use crate::harness::*;

/// The Unix time of a thread's first line, in milliseconds.
const START: u64 = 1_769_871_600_000;

/// Reads payloads of one thread, a second apart.
fn thread(lines: &[(&str, Value)]) -> Trajectory {
    let line = |(second, (kind, payload)): (usize, &(&str, Value))| {
        format!(
            "{}\n",
            json!({"timestamp": format!("2026-01-31T15:00:{second:02}Z"), "type": kind, "payload": payload})
        )
    };
    let mut read = read(lines.iter().enumerate().map(line).collect::<String>());
    assert_eq!((read.trajectories.len(), read.diagnostics), (1, Vec::new()));
    read.trajectories.remove(0)
}

fn script(id: &str, code: &str) -> (&'static str, Value) {
    ("response_item", json!({"type": "custom_tool_call", "call_id": id, "name": "exec", "input": code}))
}

fn answer(id: &str, status: &str) -> (&'static str, Value) {
    let output = format!("Script {status}\nWall time 0.5 seconds\nOutput:\n");
    ("response_item", json!({"type": "custom_tool_call_output", "call_id": id, "output": output}))
}

/// A command that began just after the line with this number.
fn ran(id: &str, command: &str, code: i32, after_line: u64) -> (&'static str, Value) {
    let item = json!({"type": "CommandExecution", "id": id, "command": ["/bin/sh", "-lc", command], "exit_code": code, "duration": {"secs": 2, "nanos": 0}});
    ("event_msg", json!({"type": "item_completed", "item": item, "started_at_ms": START + after_line * 1000 + 1}))
}

/// For each script, the commands that it lists and their exit codes.
fn commands(run: &Trajectory) -> Value {
    let inner = run.steps.iter().flat_map(|step| &step.tool_calls).filter_map(|call| call.extra.get("inner_calls"));
    let listed = |calls: Vec<Value>| {
        calls.iter().map(|call| json!([call["arguments"]["cmd"], call["exit_code"]])).collect::<Value>()
    };
    inner.map(|calls| listed(calls.deserialize_as().unwrap())).collect()
}

#[test]
fn each_script_of_a_reply_gets_the_commands_that_it_ran() {
    let run = thread(&[
        script("a", "for (const cmd of ['ls', 'pwd']) await tools.exec_command({cmd});"),
        script("b", "await tools.exec_command({cmd: 'make'}); if (false) await tools.exec_command({cmd: 'rm x'});"),
        ran("exec-1", "ls", 0, 1),
        ran("exec-2", "pwd", 0, 2),
        answer("a", "completed"),
        ran("exec-3", "make", 2, 4),
        answer("b", "completed"),
    ]);
    assert_eq!(commands(&run), json!([[["ls", 0], ["pwd", 0]], [["make", 2], ["rm x", null]]]));
    assert_eq!(endings(&run.steps), [("a", Some(false), Some(500.0)), ("b", Some(true), Some(500.0))]);
}

#[test]
fn a_command_that_outlives_its_script_is_not_given_to_the_next() {
    let run = thread(&[
        script("a", "await tools.exec_command({cmd: load('server')});"),
        answer("a", "completed"),
        script("b", "await tools.exec_command({cmd: load('client')});"),
        ran("exec-1", "serve", 1, 0),
        ran("exec-2", "fetch", 0, 2),
        answer("b", "running with cell ID 1"),
        ran("exec-3", "later", 0, 5),
    ]);
    assert_eq!(commands(&run), json!([[["serve", 1]], [["fetch", 0], ["later", 0]]]));
    assert_eq!(endings(&run.steps), [("a", Some(true), Some(500.0)), ("b", Some(false), None)]);
}

#[test]
fn a_completed_item_gives_a_plain_call_its_exit_code_and_time() {
    let run = thread(&[
        ("response_item", json!({"type": "function_call", "call_id": "a", "name": "exec_command", "arguments": "{}"})),
        ("token_usage_record", json!({"response_id": "resp_1", "usage": {"input_tokens": 5, "output_tokens": 1}})),
        (
            "response_item",
            json!({"type": "function_call_output", "call_id": "a", "output": "Process running with session ID 1"}),
        ),
        ran("a", "make", 2, 1),
        ("event_msg", json!({"type": "task_complete", "error": {"message": "Out of credit."}})),
    ]);
    assert_eq!(endings(&run.steps), [("a", Some(true), Some(2000.0))]);
    assert_eq!(run.steps[0].extra.get("response_id").unwrap().as_json_text(), "\"resp_1\"");
    assert_eq!(run.run.outcome.as_deref(), Some("error"));
}

#[test]
fn a_spawn_is_linked_to_its_thread_and_its_tool_keeps_its_namespace() {
    let spawn = json!({"type": "function", "name": "spawn_agent", "parameters": {}});
    let started = json!({"type": "SubAgentActivity", "id": "a", "kind": "started", "agent_thread_id": "th-2"});
    let Trajectory { run, steps, .. } = thread(&[
        (
            "response_item",
            json!({"type": "additional_tools", "tools": [{"type": "namespace", "name": "team", "tools": [spawn]}]}),
        ),
        ("world_state", json!({"full": true})),
        ("response_item", json!({"type": "function_call", "call_id": "a", "name": "spawn_agent", "namespace": "team"})),
        ("event_msg", json!({"type": "item_completed", "item": started})),
    ]);
    let [child] = &run.links.children[..] else { panic!("{run:?}") };
    assert_eq!((&child.target, child.tool_call_id.as_deref()), (&Target::Name("th-2".into()), Some("a")));
    let defined =
        json!({"type": "function", "function": {"name": "spawn_agent", "parameters": {}}, "namespace": "team"});
    assert_eq!(values(run.agent.tools.unwrap().as_json_text()), [json!([defined])]);
    assert_eq!(steps[0].tool_calls[0].extra.get("namespace").unwrap().as_json_text(), "\"team\"");
}

#[test]
fn a_subagents_task_is_its_payload_or_if_that_is_encrypted_its_name() {
    for (payload, task) in [("Run the tests.", "Run the tests."), ("gAAAAABo_x9=", "/root/helper")] {
        let heading = json!({"type": "input_text", "text": "Message Type: NEW_TASK\nSender: /root\nPayload:\n"});
        let content = json!([heading, {"type": "encrypted_content", "encrypted_content": payload}]);
        let run = thread(&[(
            "response_item",
            json!({"type": "agent_message", "recipient": "/root/helper", "content": content}),
        )]);
        assert_eq!(run.run.task.as_deref(), Some(task));
    }
}

#[test]
fn what_a_subagent_reports_is_no_prompt() {
    let message = |author: &str, text: &str| {
        ("response_item", json!({"type": "agent_message", "author": author, "recipient": "/root/a", "content": text}))
    };
    assert_eq!(
        dialogue(&thread(&[message("/root", "Go on."), message("/root/a/b", "Done.")])),
        ["user: Go on.", "system: Done."]
    );
}
