//! Calls, outputs and the events that add detail to them.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node, Tree};
use pchronicle_core::model::{ToolCall, ToolResult};

use crate::calls::{arguments, failure, made_up_id};

pub(super) fn call(kind: &str, item: Node<'_>, step_id: i64, index: usize, out: &mut Output<'_>) -> ToolCall {
    let [call_id, id, name, given, input, action, prompt] =
        item.pick(["call_id", "id", "name", "arguments", "input", "action", "revised_prompt"]);
    let id = out.text(call_id.or(id)).unwrap_or_else(|| made_up_id(step_id, index));
    let name = out.text(name).unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
    let free = input.or(action).or(prompt);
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
    let mut seconds = None;
    if inner.kind() == Kind::String && metadata.exists() && wrapper.len() == 2 {
        result = ToolResult::new(inner);
        result.is_error = failure(metadata);
        result.extra.keep_node("metadata", metadata);
        seconds = metadata.get("duration_seconds").as_f64();
    } else if content.exists() && success.exists() {
        result = ToolResult::new(content);
        result.is_error = success.as_bool().map(|success| !success);
    } else {
        result = ToolResult::new(output.or(tools));
        for line in result.content.text.lines().take(6).take_while(|line| *line != "Output:") {
            if let Some(code) =
                line.strip_prefix("Exit code: ").or_else(|| line.strip_prefix("Process exited with code "))
            {
                result.is_error = code.trim().parse::<i64>().ok().map(|code| code != 0);
            } else if let Some(time) = line.strip_prefix("Wall time: ") {
                seconds = time.trim_end_matches(" seconds").parse::<f64>().ok();
            }
        }
    }
    result.tool_call_id = out.text(id);
    (result, seconds.map(|seconds| seconds * 1e3).filter(|time| time.is_finite()))
}

/// What an `..._end` event says of its call: whether it failed, and how long it took.
pub(super) fn detail(event: Node<'_>) -> (Option<bool>, Option<f64>) {
    let [success, result, duration] = event.pick(["success", "result", "duration"]);
    let answered = result.get("Ok").exists().then(|| failure(result.get("Ok")).unwrap_or(false));
    let failed = success
        .as_bool()
        .map(|success| !success)
        .or(failure(event))
        .or(answered)
        .or(result.get("Err").exists().then_some(true));
    let [seconds, nanos] = duration.pick(["secs", "nanos"]).map(Node::as_f64);
    (failed, seconds.map(|seconds| seconds * 1e3 + nanos.unwrap_or(0.0) / 1e6).filter(|time| time.is_finite()))
}
