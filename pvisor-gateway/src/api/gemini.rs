//! Google Gemini. Requests may spell each field in camel case or in snake case.

use bundle::transcript::{Message, Part, Role};
use serde_json::Value;

use super::{Draft, draft::Choice, other, role, signature};
use crate::json::Json;

/// The key in [`Choice::calls`] of the call whose arguments are still arriving.
const OPEN_CALL: u64 = 0;

pub(super) fn message(item: Json<'_>) -> Message {
    let mut choice = Choice::default();
    add(&mut choice, item, false);
    let parts = choice.into_message().parts;
    let only_results = !parts.is_empty() && parts.iter().all(|part| matches!(part, Part::ToolResult { .. }));
    Message::new(if only_results { Role::Tool } else { role(item.get("role")) }, parts)
}

/// Adds a chunk, or a whole reply: they have one shape.
pub(super) fn chunk(draft: &mut Draft, chunk: Json<'_>) -> serde_json::Result<()> {
    let [id, model, candidates, counts, feedback, error] =
        chunk.try_pick(["responseId", "modelVersion", "candidates", "usageMetadata", "promptFeedback", "error"])?;
    draft.identify(id, model);
    draft.fail(error);
    for candidate in candidates.items() {
        let [index, content, reason] = candidate.pick(["index", "content", "finishReason"]);
        let choice = draft.choice(index.count().unwrap_or(0));
        add(choice, content, true);
        choice.stop_reason = reason.name().or(choice.stop_reason.take());
    }
    if let Some(reason) = feedback.get("blockReason").name() {
        draft.choice(0).stop_reason = Some(reason);
    }
    draft.bill.report.update(counts);
    Ok(())
}

fn add(choice: &mut Choice, content: Json<'_>, join: bool) {
    let parts = content.get("parts");
    for part in if parts.is_object() { vec![parts] } else { parts.items() } {
        let [text, thought, call, call_, result, result_, signed, signed_] = part.pick([
            "text",
            "thought",
            "functionCall",
            "function_call",
            "functionResponse",
            "function_response",
            "thoughtSignature",
            "thought_signature",
        ]);
        let (call, result, signed) = (call.or(call_), result.or(result_), signed.or(signed_));
        if let Some(text) = text.str() {
            let slot = match choice.parts.last_key_value() {
                Some((slot, Part::Text { .. })) if join && !thought.is_true() => *slot,
                Some((slot, Part::Reasoning { .. })) if join && thought.is_true() => *slot,
                _ => choice.next_slot(0),
            };
            if thought.is_true() { choice.append_reasoning(slot, &text) } else { choice.append_text(slot, &text) }
        } else if call.exists() {
            add_call(choice, call);
        } else if result.exists() {
            let [id, name, response] = result.pick(["id", "name", "response"]);
            let (call_id, is_error) = (id.or(name).text(), response.get("error").exists().then_some(true));
            choice.push(0, Part::tool_result_with_status(call_id, result_text(response), is_error));
        } else if !signed.exists() || part.value().as_object().is_none_or(|members| members.len() > 1) {
            choice.push(0, other(part));
            continue;
        }
        if let Some(signature) = signature(signed) {
            choice.push(0, signature);
        }
    }
}

/// A result has to be an object, so clients wrap plain text in one with a single key.
fn result_text(response: Json<'_>) -> String {
    let mut members = Vec::new();
    let _ = response.members(|key, value| members.push((key, value)));
    match members.as_slice() {
        [(key, value)] if matches!(&**key, b"output" | b"result" | b"content" | b"error") => value.spelling().into(),
        _ => response.spelling().into(),
    }
}

fn add_call(choice: &mut Choice, call: Json<'_>) {
    let [id, name, arguments, pieces, continues] = call.pick(["id", "name", "args", "partialArgs", "willContinue"]);
    let slot = choice.calls.remove(&OPEN_CALL).filter(|_| name.name().is_none()).unwrap_or_else(|| {
        choice.push(0, Part::tool_call(id.text(), name.text(), arguments.or(Json::new("{}")).raw()))
    });
    if continues.is_true() {
        choice.calls.insert(OPEN_CALL, slot);
    }
    if let (true, Some(Part::ToolCall { arguments, .. })) = (pieces.exists(), choice.parts.get_mut(&slot)) {
        let mut whole = Json::new(arguments).value();
        for piece in pieces.items() {
            add_piece(&mut whole, piece);
        }
        *arguments = whole.to_string();
    }
}

/// Puts a value at a path such as `$.files[0].name`. A string goes on from the one that is there.
fn add_piece(whole: &mut Value, piece: Json<'_>) -> Option<()> {
    let [path, string, number, boolean] = piece.pick(["jsonPath", "stringValue", "numberValue", "boolValue"]);
    let (path, mut place) = (path.str()?, whole);
    for step in path.trim_start_matches('$').split(['.', '[']).filter(|step| !step.is_empty()).take(32) {
        place = match step.strip_suffix(']').and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => {
                if place.is_null() {
                    *place = Value::Array(Vec::new());
                }
                let items = place.as_array_mut()?;
                if index == items.len() {
                    items.push(Value::Null);
                }
                items.get_mut(index)?
            }
            None => {
                if place.is_null() {
                    *place = Value::Object(serde_json::Map::new());
                }
                place.as_object_mut()?.entry(step.trim_matches([']', '\'', '"'])).or_insert(Value::Null)
            }
        };
    }
    match (place, string.str()) {
        (Value::String(held), Some(more)) => held.push_str(&more),
        (place, _) => *place = string.or(number).or(boolean).or(Json::new("null")).value(),
    }
    Some(())
}
