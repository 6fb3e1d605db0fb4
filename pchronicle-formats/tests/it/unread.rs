//! What a reader passes over is reported.

use pchronicle_core::format::{ReadOptions, Severity};
use serde_json::{Value, json};

use crate::harness::*;

/// The path of each warning that something was passed over.
fn unread(text: impl ToString) -> Vec<String> {
    let all = read(text.to_string()).diagnostics.into_iter();
    let found = all.filter(|it| it.severity == Severity::Warning && it.message.starts_with("this looks like"));
    found.map(|it| it.path.unwrap()).collect()
}

fn chat(mut root: Value, mut reply: Value) -> Value {
    reply["role"] = "assistant".into();
    root["messages"] = json!([{"role": "user", "content": "q"}, reply]);
    root
}

#[test]
fn a_system_prompt_beside_the_messages_is_read() {
    for system in [json!("Be terse."), json!([{"type": "text", "text": "Be terse."}])] {
        let text = chat(json!({"system": system}), json!({"content": "a"})).to_string();
        assert!(read(&text).diagnostics.is_empty());
        assert_eq!(
            dialogue(&read(convert(&text, "atif")).trajectories[0]),
            ["system: Be terse.", "user: q", "agent: a"]
        );
    }
}

#[test]
fn what_a_chat_has_in_other_places_is_reported() {
    for (root, path) in [
        (json!({"usage": {"prompt_tokens": 9}}), "$.usage"),
        (json!({"info": {"stats": {"instance_cost": 0.1}}}), "$.info.stats.instance_cost"),
        (json!({"instructions": "Be terse."}), "$.instructions"),
        (json!({"choices": [{"message": {"role": "assistant", "content": "b"}}]}), "$.choices[0].message"),
        (json!({"metadata": {"judge_score": 0.5}}), "$.metadata.judge_score"),
    ] {
        assert_eq!(unread(chat(root, json!({"content": "a"}))), [path]);
    }
    for (reply, path) in [
        (json!({"content": "a", "toolCalls": [{"name": "f"}]}), "toolCalls"),
        (json!({"content": "a", "extra": {"response": {"usage": {"input_tokens": 9}}}}), "extra.response.usage"),
        (json!({"content": [{"type": "tool-call", "toolName": "f"}]}), "content[0]"),
        (json!({"text": "a"}), "text"),
    ] {
        assert_eq!(unread(chat(json!({}), reply)), [format!("$.messages[1].{path}")]);
    }
}

#[test]
fn other_formats_report_what_they_pass_over() {
    let step = r#"{"step_id":1,"source":"agent","message":"a","metrics":{"input_tokens":9}}"#;
    assert_eq!(unread(atif(step)), ["$.steps[0].metrics.input_tokens"]);
    let response =
        json!({"choices": [{"message": {"role": "assistant", "content": "a"}}], "usage": {"total_tokens": 9}});
    assert_eq!(unread(json!({"session_id": "s", "step_id": 1, "response": response})), ["$.response.usage"]);
    let line = claude_reply("s", "m", 0, 9, "");
    assert_eq!(unread(line.replace("input_tokens", "read_tokens").replace("output", "written")), ["$.message.usage"]);
    assert_eq!(unread(line.replace(r#""type":"text""#, r#""type":"speech""#)), ["$.message.content[0]"]);
}

#[test]
fn settings_and_healthy_logs_are_not_reported() {
    let settings =
        json!({"max_output_tokens": 9, "function_call": {"name": "f"}, "tool_choice": "auto", "temperature": 1});
    let request = chat(settings, json!({"content": [{"type": "image_url", "image_url": {"url": "u"}}], "weight": 1}));
    for text in [&request.to_string(), CLAUDE, CODEX, GEMINI, OPENCODE, EPISODIC, ROWS] {
        assert_eq!(unread(text), [""; 0]);
    }
}

#[test]
fn parts_with_values_are_refused_unless_the_format_is_named() {
    let text = chat(json!({}), json!({"content": [{"type": "tool_call", "value": "{}"}]})).to_string();
    assert!(refusal(&text).contains("LlamaFactory"));
    let named = ReadOptions::new().format("openai-messages");
    assert_eq!(pchronicle_formats::registry().read_all("file", text.as_bytes(), &named).unwrap().report.warnings, 1);
}
