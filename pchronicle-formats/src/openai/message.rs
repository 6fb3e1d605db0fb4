//! The message object that chats and rows share.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::{Speaker, Step, ToolCall, ToolResult};

use crate::calls::{arguments, list, made_up_id, room_for};
use crate::unread::{self, Lacking};

pub(super) const RESPONSES: &str = "Responses API items, which are not Chat Completions messages";

/// The role that a usual name for a speaker stands for.
pub(crate) fn role_named(name: Node<'_>) -> Option<Speaker> {
    let name = name.as_str()?.trim();
    let any = |names: &[&str]| names.iter().any(|known| name.eq_ignore_ascii_case(known));
    if any(&["agent", "assistant"]) {
        Some(Speaker::Agent)
    } else if any(&["user", "human"]) {
        Some(Speaker::User)
    } else {
        any(&["system", "developer", "tool", "function", "environment"]).then_some(Speaker::System)
    }
}

/// What a message is, if it belongs to a format that only looks like this one.
pub(super) fn foreign(message: Node<'_>) -> Option<&'static str> {
    let [role, content, kind, parts] = message.pick(["role", "content", "type", "parts"]);
    if role.kind() == Kind::Object {
        return Some("messages whose `role` is an object, which are not OpenAI's");
    }
    if role.exists() && !content.exists() && parts.kind() == Kind::Array {
        return Some("Gemini messages (`parts`), which are not OpenAI's");
    }
    if matches!(kind.as_str(), Some("function_call" | "function_call_output" | "reasoning" | "custom_tool_call"))
        && !role.exists()
    {
        return Some(RESPONSES);
    }
    content.items().find_map(|part| match part.get("type").as_str() {
        Some("tool_use" | "tool_result") => {
            Some("Anthropic messages (`tool_use` or `tool_result` blocks), which are not OpenAI's")
        }
        Some("input_text" | "output_text") => Some(RESPONSES),
        None if part.get("toolUse").or(part.get("toolResult")).exists() => {
            Some("Bedrock messages (`toolUse` blocks), which are not OpenAI's")
        }
        _ => None,
    })
}

/// Whether a message has LlamaFactory's parts, whose text and calls are under `value`.
pub(super) fn has_value_parts(message: Node<'_>) -> bool {
    message.get("content").items().any(|part| {
        let [kind, value, text] = part.pick(["type", "value", "text"]);
        kind.exists() && value.exists() && !text.exists()
    })
}

pub(super) fn says_something(message: Node<'_>) -> bool {
    message.pick(["content", "tool_calls", "function_call", "refusal"]).iter().any(|value| value.exists())
}

/// Whether a reply has text, a refusal or a call.
pub(super) fn has_output(message: Node<'_>) -> bool {
    let [content, refusal, calls, call] = message.pick(["content", "refusal", "tool_calls", "function_call"]);
    let empty_text =
        |part: Node<'_>| part.is_blank() || (part.get("type").as_str() == Some("text") && part.get("text").is_blank());
    let said = if content.kind() == Kind::Array { !content.items().all(empty_text) } else { !content.is_blank() };
    said || !refusal.is_blank() || !calls.is_blank() || !call.is_blank()
}

pub(super) fn is_result(role: Node<'_>) -> bool {
    role.as_str().is_some_and(|role| role.eq_ignore_ascii_case("tool") || role.eq_ignore_ascii_case("function"))
}

/// The step that a message other than a result makes.
pub(super) fn step(message: Node<'_>, step_id: i64, out: &mut Output<'_>) -> Step {
    let mut step = Step::default();
    let keys = ["role", "content", "tool_calls", "function_call", "reasoning_content", "reasoning"];
    let [role, content, calls, old_call, reasoning, reasoning_alias] =
        message.split(keys, |key, value| step.extra.keep_node(key, value));
    step.step_id = step_id;
    step.source = match role.as_str() {
        Some("assistant") => Speaker::Agent,
        Some("user") => Speaker::User,
        Some("system") => Speaker::System,
        other => {
            let known = role_named(role);
            if other != Some("developer") {
                out.warn(
                    role.or(message),
                    format_args!("the role {role} is not known; read as {}", known.unwrap_or_default().as_str()),
                );
            }
            step.extra.keep_node("role", role);
            known.unwrap_or_default()
        }
    };
    step.message = content.into();
    if step.message.is_empty() && !step.extra.is_empty() {
        step.message = message.get("refusal").into();
    }
    step.reasoning = out.text(reasoning.or(reasoning_alias));
    if !reasoning.is_null() && !reasoning.same_as(reasoning_alias) {
        step.extra.keep_node("reasoning", reasoning_alias);
    }
    if calls.is_blank() {
        step.tool_calls.extend((!old_call.is_blank()).then(|| call(old_call, step_id, 0, out)));
    } else {
        step.extra.keep_node("function_call", old_call);
        step.tool_calls.reserve_exact(room_for(calls));
        for (index, node) in list(calls, out).enumerate() {
            step.tool_calls.push(call(node, step_id, index, out));
        }
    }
    if !step.extra.is_empty() {
        Lacking::in_step(&step).report(message.entries().filter(|(key, _)| !keys.contains(key)), out);
    }
    let is_text = |part: &Node<'_>| part.as_str().or(part.get("text").as_str()).is_some();
    content.items().filter(|part| !is_text(part)).for_each(|part| unread::report_part(part, out));
    step
}

fn call(node: Node<'_>, step_id: i64, index: usize, out: &mut Output<'_>) -> ToolCall {
    let mut call = ToolCall::default();
    let keys = ["id", "type", "function", "custom", "name", "arguments"];
    let [id, kind, function, custom, own_name, own_arguments] =
        node.split(keys, |key, value| call.extra.keep_node(key, value));
    let [name, given, input] =
        function.or(custom).split(["name", "arguments", "input"], |key, value| call.extra.keep_node(key, value));
    call.tool_call_id = out.text(id).unwrap_or_else(|| made_up_id(step_id, index));
    call.function_name = out.text(name.or(own_name)).unwrap_or_else(|| {
        out.warn(node, "a call has no name");
        String::new()
    });
    call.arguments = match node.kind() {
        Kind::Object if input.exists() => input.to_json(),
        Kind::Object if given.or(own_arguments).is_null() => Json::EMPTY_OBJECT,
        Kind::Object => arguments(given.or(own_arguments)),
        _ => node.to_json(),
    };
    if kind.as_str() != Some("function") {
        call.extra.keep_node("type", kind);
    }
    call
}

/// The result that a `tool` or `function` message makes.
pub(super) fn result(message: Node<'_>, out: &mut Output<'_>) -> ToolResult {
    let mut result = ToolResult::default();
    let [_, content, id] =
        message.split(["role", "content", "tool_call_id"], |key, value| result.extra.keep_node(key, value));
    (result.tool_call_id, result.content) = (out.text(id), content.into());
    if !result.extra.is_empty() {
        result.is_error = crate::calls::failure(message);
    }
    result
}
