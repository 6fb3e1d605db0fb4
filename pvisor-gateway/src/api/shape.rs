//! A transcript as a request of each API.

use std::collections::HashMap;

use bundle::{
    exchange::Api,
    transcript::{Message, Part, Role},
};
use serde_json::{Map, Value, json};

use super::render::{Answer, chat_messages};

/// The members of a request that hold its instructions and its history.
pub(crate) fn members(api: Api) -> (&'static [&'static str], &'static str) {
    match api {
        Api::Responses => (&["instructions"], "input"),
        Api::Anthropic => (&["system"], "messages"),
        Api::Gemini => (&["systemInstruction", "system_instruction"], "contents"),
        _ => (&[], "messages"),
    }
}

/// Those members of a recorded request.
pub(crate) fn conversation_in(api: Api, body: &str) -> Option<Value> {
    let ((system, history), mut body) = (members(api), serde_json::from_str::<Map<String, Value>>(body).ok()?);
    body.retain(|key, _| key == history || system.contains(&key.as_str()));
    Some(body.into())
}

/// Leaves out what only the API that a message came from can carry. Providers refuse reasoning that they have not signed.
pub(crate) fn portable(mut message: Message, from: Option<Api>, to: Api) -> Message {
    if from != Some(to) {
        message.parts.retain(|part| match part {
            Part::Other { .. } | Part::Signature { .. } => false,
            Part::Reasoning { .. } => to == Api::Chat,
            Part::Text { text, .. } => !text.is_empty(),
            _ => true,
        });
    }
    message
}

pub(crate) fn request(api: Api, transcript: Vec<Message>, from: Option<Api>) -> Value {
    let mut messages: Vec<_> = transcript.into_iter().map(|message| portable(message, from, api)).collect();
    let (system_keys, history_key) = members(api);
    let mut request = Map::new();
    if let Some(&key) = system_keys.first() {
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let text = messages.drain(..leading).map(|message| message.plain_text()).collect::<Vec<_>>().join("\n\n");
        if !text.is_empty() {
            request
                .insert(key.into(), if api == Api::Gemini { json!({"parts": [{"text": text}]}) } else { text.into() });
        }
    }
    let history = match api {
        Api::Responses => messages.iter().flat_map(items).collect(),
        Api::Anthropic | Api::Gemini => turns(api, messages),
        _ => joined(messages).iter().flat_map(chat_messages).collect(),
    };
    request.insert(history_key.into(), history.into());
    request.into()
}

/// Neighbouring messages of the model as one, since Responses gives each call a message of its own.
fn joined(messages: Vec<Message>) -> Vec<Message> {
    let mut all = Vec::<Message>::new();
    for message in messages {
        match all.last_mut() {
            Some(last) if last.role == Role::Assistant && message.role == last.role => last.parts.extend(message.parts),
            _ => all.push(message),
        }
    }
    all
}

/// A message's parts but its tool results, as a reply of this API would hold them.
fn as_reply(api: Api, message: &Message) -> Vec<Value> {
    let mut whole = Answer { number: 0, model: "", message, input_tokens: 0, output_tokens: 0 }.whole(api);
    let pointer = match api {
        Api::Responses => "/output",
        Api::Anthropic => "/content",
        _ => "/candidates/0/content/parts",
    };
    whole.pointer_mut(pointer).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default()
}

fn items(message: &Message) -> Vec<Value> {
    if message.role == Role::Assistant {
        let item = |mut item: Value| match item["type"].as_str() {
            Some("message") => json!({"role": "assistant", "content": item["content"][0]["text"]}),
            Some("function_call") => {
                item.as_object_mut()
                    .into_iter()
                    .for_each(|members| members.retain(|key, _| key != "id" && key != "status"));
                item
            }
            _ => item,
        };
        return as_reply(Api::Responses, message).into_iter().map(item).collect();
    }
    let (mut items, mut content) = (Vec::new(), Vec::new());
    for part in &message.parts {
        match part {
            Part::ToolResult { tool_call_id: call_id, content, .. } => {
                items.push(json!({"type": "function_call_output", "call_id": call_id, "output": content}));
            }
            Part::Text { text, .. } => content.push(json!({"type": "input_text", "text": text})),
            Part::Other { data, .. } => content.push(data.clone()),
            _ => {}
        }
    }
    let role = if message.role == Role::System { "system" } else { "user" };
    items.extend((!content.is_empty()).then(|| json!({"role": role, "content": content})));
    items
}

/// These APIs want turns that alternate, and the results of a batch together at the start of one.
fn turns(api: Api, messages: Vec<Message>) -> Vec<Value> {
    let (mut turns, mut names) = (Vec::<(bool, Vec<Value>, Vec<Value>)>::new(), HashMap::new());
    for mut message in messages {
        let mut results = Vec::new();
        for part in &mut message.parts {
            if let (Api::Anthropic, Part::ToolCall { id, .. } | Part::ToolResult { tool_call_id: id, .. }) =
                (api, &mut *part)
            {
                *id = id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
            }
            match part {
                Part::ToolCall { id, name, .. } => drop(names.insert(id.clone(), name.clone())),
                Part::ToolResult { tool_call_id: call_id, content, is_error, .. } if api == Api::Anthropic => {
                    let mut result = json!({"type": "tool_result", "tool_use_id": call_id, "content": content});
                    is_error.inspect(|&is_error| result["is_error"] = is_error.into());
                    results.push(result);
                }
                Part::ToolResult { tool_call_id: call_id, content, is_error, .. } => {
                    let key = if *is_error == Some(true) { "error" } else { "output" };
                    let name = names.get(call_id).unwrap_or(call_id);
                    results
                        .push(json!({"functionResponse": {"id": call_id, "name": name, "response": {key: content}}}));
                }
                _ => {}
            }
        }
        let (is_model, rest) = (message.role == Role::Assistant, as_reply(api, &message));
        match turns.last_mut() {
            _ if results.is_empty() && rest.is_empty() => {}
            Some((was_model, earlier_results, earlier)) if *was_model == is_model => {
                earlier_results.extend(results);
                earlier.extend(rest);
            }
            _ => turns.push((is_model, results, rest)),
        }
    }
    let (model, key) = if api == Api::Gemini { ("model", "parts") } else { ("assistant", "content") };
    let turn = |(is_model, mut parts, rest): (bool, Vec<Value>, Vec<Value>)| {
        parts.extend(rest);
        json!({"role": if is_model { model } else { "user" }, key: parts})
    };
    turns.into_iter().map(turn).collect()
}
