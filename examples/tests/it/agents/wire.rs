//! Writes a scripted reply as each provider would. It shares no code with the Gateway, so that it cannot share a mistake.

use std::time::Duration;

use serde_json::{Value, json};

pub(crate) const CACHED_TOKENS: u64 = 40;
pub(crate) const COMPLETION_TOKENS: u64 = 25;
/// Part of the completion tokens, in the APIs that count them.
const REASONING_TOKENS: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Wire {
    Anthropic,
    Responses,
    Chat,
    Gemini,
}

#[derive(Clone, Debug)]
pub(crate) struct Reply {
    pub(crate) id: String,
    pub(crate) model: String,
    /// The cached ones included.
    pub(crate) prompt_tokens: u64,
    pub(crate) text: String,
    pub(crate) calls: Vec<Call>,
}

#[derive(Clone, Debug)]
pub(crate) struct Call {
    /// As it is sent. Gemini sends none.
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) arguments: Value,
    /// How long a stream stops after this call.
    pub(crate) pause: Duration,
}

/// The events of a stream, each with the pause that follows it.
#[derive(Default)]
pub(super) struct Events(pub(super) Vec<(String, Duration)>);

impl Events {
    fn push(&mut self, event: Value) {
        let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        self.0.push((format!("{name}data: {event}\n\n"), Duration::ZERO));
    }

    fn pause_after(&mut self, call: Option<&Call>) {
        self.0.last_mut().unwrap().1 = call.map_or(Duration::ZERO, |call| call.pause);
    }
}

/// `object`, with the members of `more` added or replaced.
fn with(object: &Value, more: Value) -> Value {
    Value::Object(object.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect())
}

impl Wire {
    pub(super) fn of(path: &str) -> Option<Self> {
        let endings = [
            ("/messages", Self::Anthropic),
            ("/responses", Self::Responses),
            ("/chat/completions", Self::Chat),
            (":generateContent", Self::Gemini),
            (":streamGenerateContent", Self::Gemini),
        ];
        endings.into_iter().find(|(ending, _)| path.ends_with(ending)).map(|(_, wire)| wire)
    }

    /// The reply as one body, and as a stream.
    pub(super) fn write(self, reply: &Reply) -> (Value, Events) {
        let mut events = Events::default();
        let whole = match self {
            Self::Anthropic => anthropic(reply, &mut events),
            Self::Responses => responses(reply, &mut events),
            Self::Chat => chat(reply, &mut events),
            Self::Gemini => gemini(reply, &mut events),
        };
        (whole, events)
    }
}

fn anthropic(reply: &Reply, events: &mut Events) -> Value {
    let usage = json!({
        "input_tokens": reply.prompt_tokens - CACHED_TOKENS,
        "cache_read_input_tokens": CACHED_TOKENS,
        "cache_creation_input_tokens": 0,
        "output_tokens": COMPLETION_TOKENS,
    });
    let stop =
        json!({"stop_reason": if reply.calls.is_empty() { "end_turn" } else { "tool_use" }, "stop_sequence": null});
    let head = json!({"id": format!("msg_{}", reply.id), "type": "message", "role": "assistant", "model": reply.model});
    let opening = with(&head, json!({"content": [], "usage": with(&usage, json!({"output_tokens": 1}))}));
    events.push(json!({"type": "message_start", "message": opening}));
    let mut blocks = Vec::new();
    for (index, call) in [None].into_iter().chain(reply.calls.iter().map(Some)).enumerate() {
        let (block, empty, delta) = match call {
            None => (
                json!({"type": "text", "text": reply.text}),
                json!({"text": ""}),
                json!({"type": "text_delta", "text": reply.text}),
            ),
            Some(call) => (
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}),
                json!({"input": {}}),
                json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()}),
            ),
        };
        events.push(json!({"type": "content_block_start", "index": index, "content_block": with(&block, empty)}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
        events.pause_after(call);
        blocks.push(block);
    }
    events.push(json!({"type": "message_delta", "delta": stop, "usage": {"output_tokens": COMPLETION_TOKENS}}));
    events.push(json!({"type": "message_stop"}));
    with(&with(&head, stop), json!({"content": blocks, "usage": usage}))
}

fn responses(reply: &Reply, events: &mut Events) -> Value {
    let push = |events: &mut Events, event| events.push(with(&event, json!({"sequence_number": events.0.len()})));
    let head = json!({"id": format!("resp_{}", reply.id), "object": "response", "created_at": 1, "model": reply.model});
    push(
        events,
        json!({"type": "response.created", "response": with(&head, json!({"status": "in_progress", "output": []}))}),
    );
    let mut items = Vec::new();
    for (index, call) in [None].into_iter().chain(reply.calls.iter().map(Some)).enumerate() {
        let (mut item, empty, kind, delta) = match call.map(|call| &call.arguments) {
            None => {
                let text = json!({"type": "output_text", "text": reply.text, "annotations": []});
                let item = json!({"type": "message", "role": "assistant", "content": [text]});
                (item, json!({"content": []}), "output_text", reply.text.clone())
            }
            Some(Value::String(input)) => {
                let item = json!({"type": "custom_tool_call", "input": input});
                (item, json!({"input": ""}), "custom_tool_call_input", input.clone())
            }
            Some(arguments) => {
                let item = json!({"type": "function_call", "arguments": arguments.to_string()});
                (item, json!({"arguments": ""}), "function_call_arguments", arguments.to_string())
            }
        };
        let id = format!("{}_{}x{index}", if call.is_some() { "fc" } else { "msg" }, reply.id);
        item = with(&item, json!({"id": id, "status": "completed"}));
        if let Some(call) = call {
            item = with(&item, json!({"call_id": call.id, "name": call.name}));
            call.namespace.iter().for_each(|namespace| item["namespace"] = json!(namespace));
        }
        let kind = format!("response.{kind}.delta");
        push(events, json!({"type": "response.output_item.added", "output_index": index, "item": with(&item, empty)}));
        push(events, json!({"type": kind, "output_index": index, "content_index": 0, "item_id": id, "delta": delta}));
        push(events, json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        events.pause_after(call);
        items.push(item);
    }
    let usage = json!({
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "output_tokens": COMPLETION_TOKENS,
        "output_tokens_details": {"reasoning_tokens": REASONING_TOKENS},
        "total_tokens": reply.prompt_tokens + COMPLETION_TOKENS,
    });
    let whole = with(&head, json!({"status": "completed", "output": items, "usage": usage}));
    push(events, json!({"type": "response.completed", "response": whole}));
    whole
}

fn chat(reply: &Reply, events: &mut Events) -> Value {
    let head = json!({"id": format!("chatcmpl-{}", reply.id), "created": 1, "model": reply.model});
    let chunk = |more| with(&with(&head, json!({"object": "chat.completion.chunk"})), more);
    let delta = |delta, finish| chunk(json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}));
    let mut message = json!({"role": "assistant", "content": reply.text});
    events.push(delta(message.clone(), None));
    let mut calls = Vec::new();
    for (index, call) in reply.calls.iter().enumerate() {
        let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
        calls.push(json!({"id": call.id, "type": "function", "function": function}));
        events.push(delta(json!({"tool_calls": [with(&calls[index], json!({"index": index}))]}), None));
        events.pause_after(Some(call));
    }
    let finish = if calls.is_empty() { "stop" } else { "tool_calls" };
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    let usage = json!({
        "prompt_tokens": reply.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        "completion_tokens": COMPLETION_TOKENS,
        "total_tokens": reply.prompt_tokens + COMPLETION_TOKENS,
    });
    events.push(delta(json!({}), Some(finish)));
    events.push(chunk(json!({"choices": [], "usage": usage})));
    events.0.push(("data: [DONE]\n\n".into(), Duration::ZERO));
    let choice = json!({"index": 0, "finish_reason": finish, "message": message});
    with(&head, json!({"object": "chat.completion", "choices": [choice], "usage": usage}))
}

fn gemini(reply: &Reply, events: &mut Events) -> Value {
    let chunk = |parts: &[Value]| {
        let candidate = json!({"index": 0, "content": {"role": "model", "parts": parts}});
        json!({"responseId": reply.id, "modelVersion": reply.model, "candidates": [candidate]})
    };
    let last = |parts: &[Value]| {
        let mut chunk = chunk(parts);
        chunk["candidates"][0]["finishReason"] = "STOP".into();
        chunk["usageMetadata"] = json!({
            "promptTokenCount": reply.prompt_tokens,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": COMPLETION_TOKENS - REASONING_TOKENS,
            "thoughtsTokenCount": REASONING_TOKENS,
            "totalTokenCount": reply.prompt_tokens + COMPLETION_TOKENS,
        });
        chunk
    };
    let mut parts = vec![json!({"text": reply.text})];
    events.push(chunk(&parts));
    for call in &reply.calls {
        parts.push(json!({"functionCall": {"name": call.name, "args": call.arguments}, "thoughtSignature": "c2ln"}));
        events.push(chunk(&parts[parts.len() - 1..]));
        events.pause_after(Some(call));
    }
    events.push(last(&[json!({"text": ""})]));
    last(&parts)
}
