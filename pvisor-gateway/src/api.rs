//! The four APIs: their endpoints, their requests, and one module each for their messages.

mod anthropic;
mod chat;
mod draft;
mod endpoint;
mod gemini;
mod known_forms;
mod object;
pub(crate) mod reach;
pub(crate) mod render;
mod request;
mod responses;
pub(crate) mod shape;
mod unseen;

use bundle::{
    exchange::Api,
    transcript::{Message, Part, Role},
};
use bytes::Bytes;

pub(crate) use draft::{Bill, Draft};
pub(crate) use endpoint::Endpoint;
pub(crate) use request::{Edit, Holds, Piece, Request, ToolFailures};

use crate::json::Json;

/// Every byte outside the edits stays as the client wrote it.
pub(crate) fn edit(body: Bytes, mut edits: Vec<Edit>) -> Bytes {
    if edits.is_empty() {
        return body;
    }
    edits.sort_by_key(|(range, _)| range.start);
    let (mut edited, mut done) = (Vec::with_capacity(body.len() + 128), 0);
    for (range, text) in edits {
        edited.extend_from_slice(&body[done..range.start]);
        edited.extend_from_slice(text.as_bytes());
        done = range.end;
    }
    edited.extend_from_slice(&body[done..]);
    edited.into()
}

/// One item of a request's history.
fn message(api: Api, item: Json<'_>) -> Message {
    match api {
        _ if !item.is_object() => Message::new(Role::User, content(item)),
        Api::Responses => responses::message(item),
        Api::Anthropic => anthropic::message(item),
        Api::Gemini => gemini::message(item),
        _ => chat::message(item),
    }
}

/// Instructions that a request gives outside its history.
fn system(api: Api, value: Json<'_>) -> Message {
    let parts = if api == Api::Gemini && value.is_object() { gemini::message(value).parts } else { content(value) };
    Message::new(Role::System, parts)
}

/// Adds a whole reply to a draft.
pub(crate) fn reply(api: Api, draft: &mut Draft, body: Json<'_>) -> serde_json::Result<()> {
    match api {
        Api::Responses => responses::reply(draft, body),
        Api::Anthropic => anthropic::reply(draft, body),
        Api::Gemini => gemini::chunk(draft, body),
        _ => chat::chunk(draft, body).map(drop),
    }
}

/// Adds one event of a stream to a draft. Returns whether it held usage and nothing else.
pub(crate) fn event(api: Api, draft: &mut Draft, name: &[u8], data: Json<'_>) -> serde_json::Result<bool> {
    match api {
        _ if data.raw().is_empty() => {}
        Api::Chat if data.raw() == "[DONE]" => draft.ended = true,
        _ if data.raw() == "[DONE]" => {}
        Api::Responses => responses::event(draft, name, data)?,
        Api::Anthropic => anthropic::event(draft, name, data)?,
        Api::Gemini => gemini::chunk(draft, data)?,
        _ => return chat::chunk(draft, data),
    }
    Ok(false)
}

fn role(name: Json<'_>) -> Role {
    match &*name.text() {
        "system" | "developer" => Role::System,
        "assistant" | "model" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => Role::User,
    }
}

fn other(value: Json<'_>) -> Part {
    Part::other(value.value())
}

fn signature(value: Json<'_>) -> Option<Part> {
    value.name().map(Part::signature)
}

/// A string, or a list of typed parts.
fn content(value: Json<'_>) -> Vec<Part> {
    let part = |part: Json<'_>| {
        let [kind, text, refusal] = part.pick(["type", "text", "refusal"]);
        match (part.or(text).str().or(text.or(refusal).str()), &*kind.text()) {
            (Some(text), "reasoning_text" | "summary_text") => Part::reasoning(text),
            (Some(text), _) => Part::text(text),
            (None, _) => other(part),
        }
    };
    match value {
        _ if value.is_array() => value.items().into_iter().map(part).collect(),
        _ if value.exists() && value.raw() != "\"\"" => vec![part(value)],
        _ => Vec::new(),
    }
}

/// A tool's result, followed by those of its parts that are not text.
fn tool_result(call_id: Json<'_>, output: Json<'_>, is_error: Option<bool>) -> Vec<Part> {
    let (mut texts, mut parts) = (Vec::new(), Vec::new());
    for part in if output.is_object() { vec![Part::text(output.raw())] } else { content(output) } {
        match part {
            Part::Text { text, .. } => texts.push(text),
            other => parts.push(other),
        }
    }
    parts.insert(0, Part::tool_result_with_status(call_id.text(), texts.join("\n"), is_error));
    parts
}

fn error_object(body: Json<'_>) -> Json<'_> {
    let body = body.items().first().copied().unwrap_or(body);
    body.get("error").or(body)
}

/// The word by which an error in any API's shape names its kind.
pub(crate) fn error_code(error: Json<'_>) -> Option<String> {
    error_object(error).pick(["code", "type", "status"]).into_iter().find_map(Json::name)
}

/// The message of an error in any API's shape.
pub(crate) fn error_message(error: Json<'_>) -> String {
    let error = error_object(error);
    let message = error.get("message").or(error).spelling();
    message[..message.floor_char_boundary(2000)].to_owned()
}
