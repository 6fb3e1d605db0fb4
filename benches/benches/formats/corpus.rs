//! Made-up files of each format.

use std::io::Write;

use benches::Result;
use serde_json::{Value, json};

const TURNS: u64 = 24;

pub(crate) const GENERATORS: [(&str, Generator); 8] = [
    ("atif", atif),
    ("actf", actf),
    ("storyline", storyline),
    ("openai chats", chats),
    ("openai rows", rows),
    ("claude-code", claude_code),
    ("codex", codex),
    ("agent-episodic", episodic),
];

/// Deterministic text with the escapes and the sizes of a coding agent's run.
pub(crate) struct Text(u64);

impl Text {
    fn next(&mut self, below: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % below
    }

    fn id(&mut self) -> String {
        format!("{:08x}-{:04x}-4000-8000-{:012x}", self.next(1 << 31), self.next(1 << 16), self.next(1 << 31))
    }

    fn prose(&mut self) -> String {
        let words = [
            "the", "test", "fails", "because", "parser", "returns", "an", "empty", "buffer", "let", "me", "check",
            "naïve",
        ];
        (0..5 + self.next(30)).map(|_| words[self.next(13) as usize]).collect::<Vec<_>>().join(" ")
    }

    fn code(&mut self) -> String {
        let lines = [
            "    def parse_record(self, stream, timeout=None):",
            "        raise ValueError(f\"invalid token: {value!r}\")",
            "src/query/table.py:812:\treturn cache_index",
            "tests/test_decode.py::test_retry \u{1b}[32mPASSED\u{1b}[0m",
            "-rw-r--r-- 1 dev dev 4096 handler.py",
        ];
        let most = 2 << self.next(7);
        (0..=self.next(most)).map(|_| lines[self.next(5) as usize]).collect::<Vec<_>>().join("\n")
    }
}

fn time(turn: u64) -> String {
    format!("2026-01-31T15:{turn:02}:05.123Z")
}

fn arguments() -> Value {
    json!({"command": "cd /app && pytest -k \"parse\" 2>&1 | tail", "timeout": 120})
}

/// A generator gives the records of one run, each of whose turns has one tool call.
pub(crate) type Generator = fn(&mut Text) -> Vec<Value>;

pub(crate) fn atif(text: &mut Text) -> Vec<Value> {
    let steps = (1..=TURNS).map(|turn| {
        let id = text.id();
        json!({"step_id": turn, "timestamp": time(turn), "source": "agent", "message": text.prose(), "model_name": "model-a",
            "tool_calls": [{"tool_call_id": id, "function_name": "bash", "arguments": arguments()}],
            "observation": {"results": [{"source_call_id": id, "content": text.code()}]},
            "metrics": {"prompt_tokens": 15000, "completion_tokens": 120, "cached_tokens": 12000, "cost_usd": 0.0123}})
    });
    let steps: Vec<_> = steps.collect();
    vec![
        json!({"schema_version": "ATIF-v1.7", "session_id": text.id(), "agent": {"name": "a", "version": "1"}, "steps": steps,
        "extra": {"task": "task-1", "reward": 1.0}}),
    ]
}

fn actf(text: &mut Text) -> Vec<Value> {
    let steps = (1..=TURNS).map(|turn| {
        let id = text.id();
        let calls = json!([{"type": "tool_use", "id": id, "name": "bash", "input": arguments()}]);
        json!({"step_id": turn, "assistant_content": {"content": text.prose(), "reasoning_content": text.prose(), "tool_calls": calls},
            "metric": {"prompt_tokens_len": 15000, "completion_tokens_len": 120, "llm_infer_ms": 812.5, "env_action_ms": 40, "stop_reason": "tool_use"},
            "system_prompt": "", "user_content": "Fix the bug.", "tools": calls, "started_at": time(turn), "finished_at": time(turn + 1),
            "observation": [{"type": "tool_result", "tool_use_id": id, "content": text.code(), "is_error": false}]})
    });
    let trajectory = json!({"schema_version": "ACTF_v1.0", "steps": steps.collect::<Vec<_>>(), "started_at": time(0), "finished_at": time(59)});
    vec![
        json!({"task_id": text.id(), "category": "code", "k": 1, "correct": true, "attempts_tried": 1, "solved_at": null,
        "attempts": {"1": {"correct": true, "status": "completed", "score": 1, "trajectory": trajectory}}}),
    ]
}

fn storyline(text: &mut Text) -> Vec<Value> {
    let turns = (1..=TURNS).map(|turn| {
        let id = text.id();
        json!({"id": turn, "ts": time(turn), "src": "agent", "kind": "autonomous", "msg": text.prose(), "model": "model-a",
            "tool_calls": [{"tcid": id, "fn": "bash", "args": arguments()}], "observation": {"results": [{"source_call_id": id, "content": text.code()}]},
            "metrics": {"prompt_tokens": 15000, "completion_tokens": 120}})
    });
    let turns: Vec<_> = turns.collect();
    vec![json!({"schema_version": "storyline/v1", "session": text.id(), "agent": {"id": "a"}, "turns": turns})]
}

fn exchange(text: &mut Text) -> [Value; 2] {
    let id = text.id();
    let call =
        json!({"id": id, "type": "function", "function": {"name": "bash", "arguments": arguments().to_string()}});
    [
        json!({"role": "assistant", "content": text.prose(), "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": id, "content": text.code()}),
    ]
}

fn chats(text: &mut Text) -> Vec<Value> {
    let mut messages = vec![json!({"role": "user", "content": text.prose()})];
    messages.extend((0..TURNS).flat_map(|_| exchange(text)));
    vec![json!({"model": "model-a", "messages": messages})]
}

fn rows(text: &mut Text) -> Vec<Value> {
    let (session, mut history) = (text.id(), vec![json!({"role": "user", "content": text.prose()})]);
    let row = |turn| {
        let [reply, result] = exchange(text);
        let state = json!({"env_state": {"prompt_tokens": 15000, "completion_tokens": 120}}).to_string();
        let row = json!({"session_id": session, "step_id": turn, "created_at": 1_785_578_400, "messages": history, "response": reply, "meta_json": state});
        history.extend([reply, result]);
        row
    };
    (1..=TURNS).map(row).collect()
}

/// The logs are one session, however long.
fn claude_code(text: &mut Text) -> Vec<Value> {
    let turn = |turn| {
        let (id, call, output) = (text.id(), text.id(), text.code());
        let usage = json!({"input_tokens": 4, "cache_creation_input_tokens": 300, "cache_read_input_tokens": 15000, "output_tokens": 120, "service_tier": "standard"});
        let reply = |block| json!({"id": id, "type": "message", "role": "assistant", "model": "model-a", "content": [block], "stop_reason": null, "usage": usage});
        let messages = [
            ("assistant", reply(json!({"type": "text", "text": text.prose()}))),
            ("assistant", reply(json!({"type": "tool_use", "id": call, "name": "Bash", "input": arguments()}))),
            (
                "user",
                json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": output}]}),
            ),
        ];
        messages.map(|(kind, message)| {
            let mut line = json!({"type": kind, "uuid": text.id(), "parentUuid": text.id(), "sessionId": "s", "isSidechain": false, "userType": "external",
                "cwd": "/app", "version": "2.0.9", "gitBranch": "main", "timestamp": time(turn), "message": message});
            match kind {
                "user" => line["toolUseResult"] = json!({"stdout": output, "stderr": "", "interrupted": false}),
                _ => line["requestId"] = json!(id),
            }
            line
        })
    };
    (1..=TURNS).flat_map(turn).collect()
}

fn codex(text: &mut Text) -> Vec<Value> {
    let mut lines = vec![("turn_context", json!({"turn_id": text.id(), "model": "model-a", "cwd": "/app"}))];
    for _ in 0..TURNS {
        let (call, said) = (text.id(), text.prose());
        let usage = |input: u64| json!({"input_tokens": input, "cached_input_tokens": 9, "output_tokens": 120, "reasoning_output_tokens": 20, "total_tokens": input + 120});
        let count = json!({"type": "token_count", "info": {"last_token_usage": usage(15000), "total_token_usage": usage(text.next(1 << 31))}});
        lines.extend([
            ("event_msg", json!({"type": "agent_message", "message": said})),
            ("response_item", json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]})),
            ("response_item", json!({"type": "function_call", "name": "shell", "call_id": call, "arguments": arguments().to_string()})),
            ("event_msg", count.clone()),
            ("response_item", json!({"type": "function_call_output", "call_id": call, "output": format!("Exit code: 0\nOutput:\n{}", text.code())})),
            ("event_msg", count),
        ]);
    }
    lines.into_iter().map(|(kind, payload)| json!({"timestamp": time(1), "type": kind, "payload": payload})).collect()
}

fn episodic(text: &mut Text) -> Vec<Value> {
    let line = |turn| {
        json!({"timestamp": time(turn), "skill": "shell", "action": text.prose(), "result": "success", "detail": text.prose(), "pain_score": 2,
            "importance": 5, "reflection": text.prose(), "confidence": 0.7, "evidence_ids": [],
            "source": {"skill": "shell", "profile": "default", "run_id": format!("pid-{}", text.next(9999)), "commit_sha": text.id()}})
    };
    (1..=TURNS).map(line).collect()
}

/// Writes about `size` bytes, as JSONL or as one array, and returns the number of turns.
pub(crate) fn generate(generator: Generator, size: usize, array: bool, mut out: impl Write) -> Result<u64> {
    let (mut text, mut written, mut turns) = (Text(1), 0, 0);
    while written < size {
        for record in generator(&mut text) {
            let opening = if !array {
                ""
            } else if written == 0 {
                "["
            } else {
                ","
            };
            let line = format!("{opening}{record}{}", if array { "" } else { "\n" });
            out.write_all(line.as_bytes())?;
            written += line.len();
        }
        turns += TURNS;
    }
    out.write_all(if array { b"]" } else { b"" })?;
    out.flush()?;
    Ok(turns)
}
