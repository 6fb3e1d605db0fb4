//! Anthropic Messages.

use bundle::transcript::{Message, Part, Role};

use super::{Draft, content, draft::special_tier, other, role, signature, tool_result};
use crate::json::Json;

pub(super) fn message(item: Json<'_>) -> Message {
    let [from, body] = item.pick(["role", "content"]);
    let parts = if body.is_array() { body.items().into_iter().flat_map(block).collect() } else { content(body) };
    let only_results = matches!(parts.first(), Some(Part::ToolResult { .. }))
        && !parts.iter().any(|part| matches!(part, Part::Text { .. }));
    Message::new(if only_results { Role::Tool } else { role(from) }, parts)
}

fn block(block: Json<'_>) -> Vec<Part> {
    let [kind, text, citations, thinking, signed, id, name, input, call_id, output, is_error] = block.pick([
        "type",
        "text",
        "citations",
        "thinking",
        "signature",
        "id",
        "name",
        "input",
        "tool_use_id",
        "content",
        "is_error",
    ]);
    match &*kind.text() {
        "text" => [Part::text(text.text())].into_iter().chain(citations.items().into_iter().map(other)).collect(),
        "thinking" => [Part::reasoning(thinking.text())].into_iter().chain(signature(signed)).collect(),
        "tool_use" => vec![Part::tool_call(id.text(), name.text(), input.or(Json::new("{}")).raw())],
        "tool_result" => tool_result(call_id, output, is_error.exists().then(|| is_error.is_true())),
        _ => vec![other(block)],
    }
}

pub(super) fn reply(draft: &mut Draft, message: Json<'_>) -> serde_json::Result<()> {
    let [id, model, blocks, reason, counts, error] =
        message.try_pick(["id", "model", "content", "stop_reason", "usage", "error"])?;
    draft.identify(id, model);
    draft.fail(error);
    usage(draft, counts);
    if blocks.exists() {
        let choice = draft.choice(0);
        choice.stop_reason = reason.name();
        (0..).zip(blocks.items()).for_each(|(index, whole)| choice.replace(index, block(whole)));
    }
    Ok(())
}

pub(super) fn event(draft: &mut Draft, name: &[u8], event: Json<'_>) -> serde_json::Result<()> {
    let [kind, index, delta, opened, message, counts] =
        event.try_pick(["type", "index", "delta", "content_block", "message", "usage"])?;
    let index = index.count().unwrap_or(0);
    match &*kind.str().unwrap_or_else(|| String::from_utf8_lossy(name)) {
        "content_block_delta" => {
            let [text, thinking, input, signed, citation, summary] =
                delta.pick(["text", "thinking", "partial_json", "signature", "citation", "content"]);
            let choice = draft.choice(0);
            choice.append_text((index, 0), &text.text());
            choice.append_reasoning((index, 0), &thinking.text());
            if input.exists() {
                choice.append_input((index, 0), &input.text());
            }
            choice.parts.extend(signature(signed).map(|part| ((index, 1), part)));
            if citation.exists() {
                choice.push(index, other(citation));
            }
            if let Some(summary) = summary.name()
                && let Some(Part::Other { data: serde_json::Value::Object(block), .. }) =
                    choice.parts.get_mut(&(index, 0))
            {
                block.insert("content".to_owned(), summary.into());
            }
        }
        "content_block_start" => draft.choice(0).replace(index, block(opened)),
        "message_start" => {
            draft.bill.has_opening_count = true;
            reply(draft, message)?;
        }
        "message_delta" => {
            let choice = draft.choice(0);
            choice.stop_reason = delta.get("stop_reason").name().or(choice.stop_reason.take());
            draft.bill.has_opening_count &= !counts.get("output_tokens").exists();
            usage(draft, counts);
        }
        "message_stop" => draft.ended = true,
        "error" => draft.fail(event),
        _ => {}
    }
    Ok(())
}

fn usage(draft: &mut Draft, usage: Json<'_>) {
    let bill = &mut draft.bill;
    bill.report.update(usage);
    let [tier, speed, uses] = usage.pick(["service_tier", "speed", "server_tool_use"]);
    bill.tier = special_tier(speed).or_else(|| special_tier(tier)).or(bill.tier.take());
    bill.tier_is_stated |= speed.or(tier).exists();
    if uses.is_object() {
        let _ = uses.members(|name, count| {
            bill.uses.extend(count.count().map(|count| (String::from_utf8_lossy(&name).into(), count)));
        });
    }
}
