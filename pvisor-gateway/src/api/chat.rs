//! OpenAI Chat Completions.

use bundle::transcript::{Message, Part, Role};

use super::{Draft, content, draft::Choice, other, role, signature, tool_result};
use crate::json::Json;

// The order of a message's parts.
const REASONING: u64 = 0;
const TEXT: u64 = 1;
const REFUSAL: u64 = 2;
const OTHER: u64 = 3;
const CALLS: u64 = 4;

pub(super) fn message(item: Json<'_>) -> Message {
    let [from, body, call_id, name] = item.pick(["role", "content", "tool_call_id", "name"]);
    match role(from) {
        Role::Tool => Message::new(Role::Tool, tool_result(call_id.or(name), body, None)),
        Role::Assistant => {
            let mut choice = Choice::default();
            add(&mut choice, item, true);
            choice.into_message()
        }
        role => Message::new(role, content(body)),
    }
}

/// Adds a chunk, or a whole reply. Returns whether it held usage and no choice.
pub(super) fn chunk(draft: &mut Draft, chunk: Json<'_>) -> serde_json::Result<bool> {
    let [id, model, choices, usage, tier, error, groq] =
        chunk.try_pick(["id", "model", "choices", "usage", "service_tier", "error", "x_groq"])?;
    draft.identify(id, model);
    draft.fail(error);
    draft.served_at(tier);
    // Groq has a member of its own for it, and Moonshot puts it in a choice.
    draft.bill.report.update(usage.or(groq.get("usage")));
    let choices = choices.items();
    for (position, entry) in (0..).zip(&choices) {
        let [index, delta, whole, reason, own] = entry.pick(["index", "delta", "message", "finish_reason", "usage"]);
        if !usage.exists() {
            draft.bill.report.update(own);
        }
        let choice = draft.choice(index.count().unwrap_or(position));
        add(choice, delta.or(whole), !delta.exists());
        choice.stop_reason = reason.name().or(choice.stop_reason.take());
    }
    Ok(usage.exists() && choices.is_empty() && !error.exists())
}

fn add(choice: &mut Choice, delta: Json<'_>, whole: bool) {
    let [body, refusal, thought, reasoning, details, signed, calls, old_call, audio] = delta.pick([
        "content",
        "refusal",
        "reasoning_content",
        "reasoning",
        "reasoning_details",
        "reasoning_signature",
        "tool_calls",
        "function_call",
        "audio",
    ]);
    let mut thought = thought.or(reasoning).text();
    let details = details.items();
    if thought.is_empty() && !details.is_empty() {
        thought =
            details.iter().map(|detail| detail.get("text").or(detail.get("summary")).text()).collect::<String>().into();
    }
    choice.append_reasoning((REASONING, 0), &thought);
    choice.parts.extend(signature(signed).map(|part| ((REASONING, 1), part)));
    match body.str() {
        Some(text) => choice.append_text((TEXT, 0), &text),
        None => content(body).into_iter().for_each(|part| match part {
            Part::Text { text, .. } if !whole => choice.append_text((TEXT, 0), &text),
            part => drop(choice.push(OTHER, part)),
        }),
    }
    choice.append_text((REFUSAL, 0), &refusal.text());
    if audio.exists() && whole {
        choice.push(OTHER, other(audio));
    }
    for call in calls.items() {
        let [index, id, function, custom] = call.pick(["index", "id", "function", "custom"]);
        add_call(choice, index.count().unwrap_or(0), &id.text(), function.or(custom), whole);
    }
    if old_call.exists() {
        add_call(choice, 0, "", old_call, whole);
    }
}

fn add_call(choice: &mut Choice, index: u64, id: &str, function: Json<'_>, whole: bool) {
    let [name, arguments, input] = function.pick(["name", "arguments", "input"]);
    // Some servers label every call 0, so an id that differs means another call, perhaps an earlier one.
    let has_id = |part: &Part| matches!(part, Part::ToolCall { id: own, .. } if own == id);
    let fits =
        |part: &Part| id.is_empty() || has_id(part) || matches!(part, Part::ToolCall { id, .. } if id.is_empty());
    let slot = match choice.calls.get(&index).copied().filter(|_| !whole) {
        Some(slot) if choice.parts.get(&slot).is_some_and(fits) => Some(slot),
        Some(_) => choice.parts.iter().rev().take(256).find(|(_, part)| has_id(part)).map(|(slot, _)| *slot),
        None => None,
    };
    let slot = slot.unwrap_or_else(|| choice.push(CALLS.saturating_add(index), Part::tool_call("", "", "")));
    choice.calls.insert(index, slot);
    if let Some(Part::ToolCall { id: own_id, name: own_name, arguments: own_arguments, .. }) =
        choice.parts.get_mut(&slot)
    {
        if own_id.is_empty() {
            id.clone_into(own_id);
        }
        if *own_name != name.text() {
            own_name.push_str(&name.text());
        }
        own_arguments.push_str(&arguments.or(input).spelling());
    }
}
