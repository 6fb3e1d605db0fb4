//! Reads how a tool call of Gemini CLI ended.

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Content, ToolCall, ToolResult};

/// The result in an entry of `toolCalls`, or `None` while the call is under way.
pub(super) fn result_of_entry(call: &ToolCall, entry: Node<'_>) -> Option<ToolResult> {
    let [status, parts, display] = entry.pick(["status", "result", "resultDisplay"]);
    let failed = matches!(status.as_str(), Some("error" | "cancelled"));
    // An entry may hold the responses to all the calls of its reply.
    let is_own =
        |response: &Node<'_>| response.exists() && response.get("id").scalar().is_none_or(|id| id == call.tool_call_id);
    let mut result = match parts.items().map(|part| part.get("functionResponse")).find(is_own) {
        Some(response) => result_of_response(call, response),
        None if failed || status.as_str() == Some("success") => {
            with_status(call, if parts.is_blank() { display } else { parts }.into())
        }
        None => return None,
    };
    if failed {
        result.is_error = Some(true);
    }
    let media: Vec<_> = parts.items().filter(|part| is_media(*part)).map(Node::to_json).collect();
    if !media.is_empty() {
        result.extra.keep("media", Json::array(media));
    }
    Some(result)
}

/// The result in a `functionResponse`.
pub(super) fn result_of_response(call: &ToolCall, response: Node<'_>) -> ToolResult {
    let body = response.get("response");
    let [output, error] = body.pick(["output", "error"]);
    let mut result = with_status(call, if body.len() == 1 { output.or(error).or(body) } else { body }.into());
    if !error.is_blank() {
        result.is_error = Some(true);
    }
    result
}

fn with_status(call: &ToolCall, content: Content) -> ToolResult {
    let mut result = ToolResult::new(content);
    result.is_error = Harness::GeminiCli.tool_status(&call.function_name, &result.content.text).is_error;
    result.tool_call_id = Some(call.tool_call_id.clone());
    result
}

pub(super) fn is_media(part: Node<'_>) -> bool {
    part.pick(["inlineData", "fileData"]).iter().any(|data| data.exists())
}
