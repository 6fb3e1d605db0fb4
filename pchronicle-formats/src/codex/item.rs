//! Calls, outputs and the events that add detail to them.

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node, Tree};
use pchronicle_core::model::{ToolCall, ToolResult};

use crate::calls::{arguments, failure, made_up_id};

pub(super) fn call(kind: &str, item: Node<'_>, step_id: i64, index: usize, out: &mut Output<'_>) -> ToolCall {
    let [call_id, id, name, given, input, action, prompt] =
        item.pick(["call_id", "id", "name", "arguments", "input", "action", "revised_prompt"]);
    let id = out.text(call_id.or(id)).unwrap_or_else(|| made_up_id(step_id, index));
    let name = out.text(name).unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
    let free = input.or(action).or(item.get("actions")).or(prompt);
    let mut call = ToolCall::new(id, name, if free.is_null() { arguments(given) } else { free.to_json() });
    if kind != "function_call" {
        call.extra.keep("type", Json::of(kind));
        if out.is_lossless() {
            call.extra.keep_node("result", item.get("result"));
        }
    }
    call.extra.keep_node("namespace", item.get("namespace"));
    call
}

/// A result, and how long its call took. There is no error flag, so the exit code serves.
pub(super) fn result(item: Node<'_>, out: &mut Output<'_>) -> (ToolResult, Option<f64>) {
    let [id, output, tools] = item.pick(["call_id", "output", "tools"]);
    let text = output.as_str().unwrap_or_default();
    let decoded = (text.starts_with("{\"output\"") || text.starts_with("{\"metadata\""))
        .then(|| Tree::parse(text).ok())
        .flatten();
    let wrapper = decoded.as_ref().map_or(output, Tree::root);
    let [inner, metadata, content, success] = wrapper.pick(["output", "metadata", "content", "success"]);
    let mut result;
    let mut millis = None;
    if inner.kind() == Kind::String && metadata.exists() && wrapper.len() == 2 {
        result = ToolResult::new(inner);
        result.is_error = failure(metadata);
        result.extra.keep_node("metadata", metadata);
        millis = metadata.get("duration_seconds").as_f64().map(|seconds| seconds * 1e3);
    } else if content.exists() && success.exists() {
        result = ToolResult::new(content);
        result.is_error = success.as_bool().map(|success| !success);
    } else {
        result = ToolResult::new(output.or(tools));
        let status = Harness::Codex.tool_status("", &result.content.text);
        (result.is_error, millis) = (status.is_error, status.duration_ms);
    }
    result.tool_call_id = out.text(id);
    (result, millis.filter(|time| time.is_finite()))
}

/// How a call ended, by an `..._end` event or a completed item.
#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub(super) is_error: Option<bool>,
    pub(super) exit_code: Option<i64>,
    pub(super) duration_ms: Option<f64>,
}

impl Ending {
    /// `details` is the event itself, or its item.
    pub(super) fn of(event: Node<'_>, details: Node<'_>) -> Self {
        let [success, result, duration, status, code] =
            details.pick(["success", "result", "duration", "status", "exit_code"]);
        let answered = result.get("Ok").exists().then(|| failure(result.get("Ok")).unwrap_or(false));
        let is_error = success
            .as_bool()
            .map(|success| !success)
            .or(failure(details))
            .or(answered)
            .or(result.get("Err").exists().then_some(true))
            .or(match status.as_str() {
                Some("completed") => Some(failure(result).unwrap_or(false)),
                Some("declined") => Some(true),
                _ => None,
            });
        let [seconds, nanos] = duration.pick(["secs", "nanos"]).map(Node::as_f64);
        let [start, end] = event.pick(["started_at_ms", "completed_at_ms"]).map(Node::as_f64);
        let stated = seconds.map(|seconds| seconds * 1e3 + nanos.unwrap_or(0.0) / 1e6);
        let duration_ms = stated.or(start.zip(end).map(|(start, end)| end - start));
        Self {
            is_error,
            exit_code: code.as_i64(),
            duration_ms: duration_ms.filter(|time| time.is_finite() && *time >= 0.0),
        }
    }
}
