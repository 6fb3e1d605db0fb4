//! A coding agent's log has the same totals however it is cut, joined or exported.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::fixture::Fixture;

const TOKENS: &str = "SELECT sum(prompt_tokens), sum(completion_tokens) FROM runs";

fn time(second: usize) -> String {
    format!("2026-01-01T10:00:{second:02}.000Z")
}

/// Two turns of two replies. As in a real rollout, counts are repeated, and so is the turn's context.
fn codex(id: &str) -> Vec<Value> {
    let mut lines = vec![("session_meta", json!({"id": id}))];
    let (mut total, mut count) = (0, json!({"type": "token_count", "info": null}));
    for turn in 0..2 {
        let turn_id = format!("{id}{turn:036}");
        lines.push(("event_msg", json!({"type": "task_started", "turn_id": turn_id})));
        lines.push(("response_item", json!({"type": "message", "role": "user", "content": "Go on."})));
        for reply in 1..3 {
            let (call, input) = (format!("{id}{turn}{reply}"), 1000 * turn + 100 * reply);
            total += input;
            lines.push(("turn_context", json!({"turn_id": turn_id, "model": "m"})));
            lines.push(("event_msg", count));
            lines.push(("response_item", json!({"type": "reasoning", "summary": []})));
            lines.push((
                "response_item",
                json!({"type": "function_call", "call_id": call, "name": "ls", "arguments": "{}"}),
            ));
            let last = json!({"input_tokens": input, "output_tokens": 1});
            let sum = json!({"input_tokens": total, "output_tokens": 2 * turn + reply});
            count = json!({"type": "token_count", "info": {"last_token_usage": last, "total_token_usage": sum}});
            lines.push(("event_msg", count.clone()));
            lines.push(("response_item", json!({"type": "function_call_output", "call_id": call, "output": "a"})));
        }
    }
    let line = |(at, (kind, payload))| json!({"timestamp": time(at), "type": kind, "payload": payload});
    lines.into_iter().enumerate().map(line).collect()
}

/// Each reply has a line for its text and one for its call.
fn claude_code(id: &str) -> Vec<Value> {
    let mut lines = vec![json!({"role": "user", "content": "Go on."})];
    for (reply, input) in [100, 200, 1100, 1200].into_iter().enumerate() {
        let (call, usage) = (format!("{id}{reply}"), json!({"input_tokens": input, "output_tokens": 1}));
        let blocks = [
            json!({"type": "text", "text": "Look."}),
            json!({"type": "tool_use", "id": call, "name": "ls", "input": {}}),
        ];
        lines.extend(blocks.map(|block| json!({"id": call, "role": "assistant", "content": [block], "usage": usage})));
        lines.push(json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": "a"}]}));
    }
    let line = |(at, message): (usize, Value)| {
        let (uuid, parent) = (format!("{id}-{at}"), at.checked_sub(1).map(|at| format!("{id}-{at}")));
        json!({"type": message["role"], "uuid": uuid, "parentUuid": parent, "sessionId": id, "timestamp": time(at), "message": message})
    };
    lines.into_iter().enumerate().map(line).collect()
}

/// Each reply is written again once it has its tokens.
fn gemini_cli(id: &str) -> Vec<Value> {
    let mut lines = vec![json!({"sessionId": id, "projectHash": "p", "startTime": time(0)})];
    for (at, input) in [100, 200, 1100, 1200].into_iter().enumerate() {
        lines.push(json!({"id": format!("{id}u{at}"), "timestamp": time(2 * at), "type": "user", "content": "Go on."}));
        for tokens in [Value::Null, json!({"input": input, "output": 1})] {
            let (id, time) = (format!("{id}a{at}"), time(2 * at + 1));
            lines.push(json!({"id": id, "timestamp": time, "type": "gemini", "content": "Yes.", "model": "m", "tokens": tokens}));
        }
    }
    lines
}

const LOGS: [fn(&str) -> Vec<Value>; 3] = [codex, claude_code, gemini_cli];

fn text(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

async fn tokens_of(files: &[String]) -> Value {
    let it = Fixture::memory().await;
    files.iter().zip(0..).for_each(|(text, n)| drop(it.write(&format!("{n}.jsonl"), text)));
    it.ingest().await;
    it.rows(TOKENS).await
}

#[tokio::test]
async fn a_log_that_is_cut_at_any_line_keeps_its_tokens() {
    let mut wrong = Vec::new();
    for (format, lines) in LOGS.map(|log| log("s")).iter().enumerate() {
        for cut in 1..lines.len() {
            let (start, end) = (text(&lines[..cut]), text(&lines[cut..]));
            for files in [vec![start.clone(), end.clone()], vec![start, end, text(lines)]] {
                let found = tokens_of(&files).await;
                if found != json!([[2600, 4]]) {
                    wrong.push(format!("log {format}, line {cut}, {} files: {found}", files.len()));
                }
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[tokio::test]
async fn sessions_with_equal_times_and_tokens_both_count() {
    for log in LOGS {
        assert_eq!(tokens_of(&[text(&log("s")), text(&log("t"))]).await, json!([[5200, 8]]));
    }
}

#[tokio::test]
async fn a_log_and_another_tools_export_of_it_count_once() {
    let export = |session: &str| {
        let step = |(at, input): (usize, u32)| {
            let metrics = json!({"prompt_tokens": input, "completion_tokens": 1, "cost_usd": 0.5});
            json!({"step_id": at + 2, "source": "agent", "timestamp": time(3 * at + 2), "message": "", "metrics": metrics})
        };
        let mut steps = vec![json!({"step_id": 1, "source": "user", "timestamp": time(0), "message": "Go on."})];
        steps.extend([100, 200, 1100, 1200].into_iter().enumerate().map(step));
        let agent = json!({"name": "claude-code", "version": "2"});
        json!({"schema_version": "ATIF-v1.7", "session_id": session, "agent": agent, "steps": steps})
    };
    for (session, tokens) in [("s", 2600), ("t", 5200)] {
        let it = Fixture::memory().await;
        it.write("s.jsonl", text(&claude_code("s")));
        it.write("trajectory.json", export(session));
        it.ingest().await;
        assert_eq!(it.rows("SELECT sum(prompt_tokens), sum(cost_usd) FROM runs").await, json!([[tokens, 2.0]]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        max_shrink_iters: 16,
        rng_seed: RngSeed::Fixed(18),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_cuts_and_joins_leave_the_tokens(format in 0..3usize, one in 0..64usize, other in 0..64usize, shape in 0..7u8) {
        let lines = LOGS[format]("s");
        let (one, other) = (1 + one % (lines.len() - 1), 1 + other % (lines.len() - 1));
        let (first, second) = (one.min(other), one.max(other));
        let (whole, start, middle, end) = (text(&lines), text(&lines[..first]), text(&lines[first..second]), text(&lines[second..]));
        let files = match shape {
            0 => vec![start, middle, end],
            1 => vec![whole, start, middle, end],
            2 => vec![start + &middle, middle + &end],
            3 => vec![whole.repeat(2)],
            4 => vec![start + &middle + &whole],
            5 => vec![end + &start + &middle],
            _ => vec![whole + &middle + &end],
        };
        let found = tokio::runtime::Runtime::new().unwrap().block_on(tokens_of(&files));
        prop_assert_eq!(found, json!([[2600, 4]]));
    }
}
