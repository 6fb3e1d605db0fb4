//! OpenAI Responses.

use bundle::transcript::{Message, Part, Role};

use super::{Draft, content, other, role, signature, tool_result};
use crate::json::Json;

/// Where an unfinished item's content goes: after its summaries.
const CONTENT: u64 = 1 << 32;

/// Items that stand for a use of a tool that the provider runs and charges for.
pub(super) const CHARGED: &[&str] =
    &["web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"];

pub(super) fn message(item: Json<'_>) -> Message {
    let [kind, from, body, call_id, name, arguments, input, action, operation, output, summary, sealed] = item.pick([
        "type",
        "role",
        "content",
        "call_id",
        "name",
        "arguments",
        "input",
        "action",
        "operation",
        "output",
        "summary",
        "encrypted_content",
    ]);
    let parts = match &*kind.text() {
        "" | "message" if body.exists() || from.exists() => return Message::new(role(from), content(body)),
        "reasoning" => {
            let thought = |part| if let Part::Text { text, .. } = part { Part::reasoning(text) } else { part };
            content(summary).into_iter().chain(content(body)).map(thought).chain(signature(sealed)).collect()
        }
        // Codex lists its tools here for some models, and not in `tools`.
        "additional_tools" => return Message::new(Role::System, vec![other(item)]),
        "agent_message" => return Message::new(Role::User, content(body).into_iter().map(unsealed).collect()),
        "tool_search_output" if call_id.exists() => {
            return Message::new(Role::Tool, vec![Part::tool_result(call_id.text(), item.get("tools").raw())]);
        }
        kind if kind.ends_with("_call_output") => {
            return Message::new(Role::Tool, tool_result(call_id.or(item.get("id")), output, None));
        }
        // Whatever has a `call_id` is for the client to run: functions, custom tools, shells, patches.
        kind if kind.ends_with("_call") && call_id.exists() => {
            let name = name.name().unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
            let [namespace, actions] = item.pick(["namespace", "actions"]);
            let arguments = match actions.items().is_empty() {
                true => arguments.or(input).or(action).or(operation).spelling(),
                // An object, so that a rule can name what is in the list.
                false if action.exists() => {
                    format!(r#"{{"actions":[{},{}}}"#, action.raw(), &actions.raw()[1..]).into()
                }
                false => format!(r#"{{"actions":{}}}"#, actions.raw()).into(),
            };
            vec![Part::tool_call(call_id.text(), name, arguments).in_namespace(namespace.name())]
        }
        kind if kind.ends_with("_response") => return Message::new(Role::User, vec![other(item)]),
        _ => vec![other(item)],
    };
    Message::new(Role::Assistant, parts)
}

/// One agent's message to another is called encrypted also where the provider has left it as plain words.
fn unsealed(part: Part) -> Part {
    let Part::Other { data, .. } = &part else { return part };
    data["encrypted_content"].as_str().filter(|text| text.contains(' ')).map(Part::text).unwrap_or(part)
}

pub(super) fn reply(draft: &mut Draft, response: Json<'_>) -> serde_json::Result<()> {
    let [id, model, status, details, output, usage, tier, error] = response.try_pick([
        "id",
        "model",
        "status",
        "incomplete_details",
        "output",
        "usage",
        "service_tier",
        "error",
    ])?;
    draft.identify(id, model);
    draft.fail(error);
    draft.served_at(tier);
    draft.bill.report.update(usage);
    let items = output.items();
    if !items.is_empty() {
        draft.choices.clear();
        draft.bill.uses.clear();
    }
    for (index, item) in (0..).zip(items) {
        finish_item(draft, index, item);
    }
    if let Some(reason) = details.get("reason").or(status).name() {
        draft.choice(0).stop_reason = Some(reason);
    }
    Ok(())
}

fn finish_item(draft: &mut Draft, index: u64, item: Json<'_>) {
    let [kind, from, id] = item.pick(["type", "role", "id"]);
    draft.item_ids.extend(id.name());
    if CHARGED.contains(&&*kind.text()) {
        *draft.bill.uses.entry(kind.text().into()).or_default() += 1;
    }
    // A compaction gives the user's own messages back.
    if !from.exists() || role(from) == Role::Assistant {
        draft.choice(0).replace(index, message(item).parts);
    }
}

pub(super) fn event(draft: &mut Draft, name: &[u8], event: Json<'_>) -> serde_json::Result<()> {
    let [kind, index, content_index, summary_index, delta, item, response, error] = event.try_pick([
        "type",
        "output_index",
        "content_index",
        "summary_index",
        "delta",
        "item",
        "response",
        "error",
    ])?;
    let (numbered, index) = (index.exists(), index.count().unwrap_or(0));
    let in_content = (index, CONTENT.saturating_add(content_index.count().unwrap_or(0)));
    draft.fail(error);
    match &*kind.str().unwrap_or_else(|| String::from_utf8_lossy(name)) {
        "response.output_text.delta" | "response.refusal.delta" => {
            draft.choice(0).append_text(in_content, &delta.text())
        }
        "response.reasoning_text.delta" => draft.choice(0).append_reasoning(in_content, &delta.text()),
        "response.reasoning_summary_text.delta" => {
            draft.choice(0).append_reasoning((index, summary_index.count().unwrap_or(0)), &delta.text());
        }
        "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta" => {
            draft.choice(0).append_input((index, 0), &delta.text());
        }
        // Servers that number no items send them one after another.
        "response.output_item.added" if !numbered => {}
        "response.output_item.done" if !numbered => {
            let choice = draft.choice(0);
            choice.replace(0, Vec::new());
            let next = choice.parts.last_key_value().map_or(1, |(slot, _)| slot.0.saturating_add(1));
            finish_item(draft, next, item);
        }
        "response.output_item.added" => draft.choice(0).replace(index, message(item).parts),
        "response.output_item.done" => finish_item(draft, index, item),
        "response.created" => draft.identify(response.get("id"), response.get("model")),
        kind @ ("response.completed" | "response.incomplete" | "response.failed") => {
            draft.ended = true;
            reply(draft, response)?;
            if kind == "response.failed" {
                draft.error.get_or_insert_with(|| "the response failed".to_owned());
            }
        }
        "error" => draft.fail(event),
        _ => {}
    }
    Ok(())
}
