//! From the transcript to each API's shape.

use bundle::{
    exchange::Api,
    transcript::{Message, Part, Role, ToolCall},
};
use serde_json::{Value, json};

use crate::sse;

/// A reply to be written, whole or as the events of a stream.
pub(crate) struct Answer<'a> {
    pub(crate) number: u64,
    pub(crate) model: &'a str,
    pub(crate) message: &'a Message,
    pub(crate) input_tokens: u64,
    pub(crate) output_tokens: u64,
}

/// A message as Chat has it. Each tool result is a message of its own there.
pub(crate) fn chat_messages(message: &Message) -> Vec<Value> {
    let (mut messages, mut content, mut reasoning) = (Vec::new(), Vec::new(), String::new());
    for part in &message.parts {
        match part {
            Part::ToolResult { tool_call_id: call_id, content, .. } => {
                messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": content}));
            }
            Part::Text { text, .. } => content.push(json!({"type": "text", "text": text})),
            Part::Reasoning { text, .. } => reasoning.push_str(text),
            Part::Other { data, .. } => content.push(data.clone()),
            _ => {}
        }
    }
    let call = |ToolCall { id, name, arguments, .. }| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls: Vec<_> = message.tool_calls().map(call).collect();
    if !messages.is_empty() && content.is_empty() && calls.is_empty() {
        return messages;
    }
    let content = match () {
        () if content.is_empty() && !calls.is_empty() => Value::Null,
        () if content.iter().all(|part| part["type"] == "text") => message.plain_text().into(),
        () => content.into(),
    };
    let role = if message.role == Role::Tool { Role::User } else { message.role };
    let mut own = json!({"role": role, "content": content});
    if !reasoning.is_empty() {
        own["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        own["tool_calls"] = calls.into();
    }
    messages.push(own);
    messages
}

/// Text in pieces of about a word, as a model would stream it.
fn words(text: &Value) -> impl Iterator<Item = &str> {
    text.as_str().unwrap_or_default().split_inclusive([' ', ':'])
}

/// Arguments for an API that wants an object.
fn object(arguments: &str) -> Value {
    serde_json::from_str(arguments).ok().filter(Value::is_object).unwrap_or_else(|| json!({"input": arguments}))
}

fn named(mut event: Value, kind: &str) -> String {
    event["type"] = kind.into();
    sse::event(Some(kind), event)
}

impl Answer<'_> {
    pub(crate) fn whole(&self, api: Api) -> Value {
        let Self { number, model, input_tokens: input, output_tokens: output, .. } = *self;
        let calls = self.message.has_tool_calls();
        match api {
            Api::Responses => json!({
                "id": format!("resp_{number}"), "object": "response", "created_at": 0, "model": model,
                "status": "completed", "output": self.items(), "error": null, "tools": [],
                "usage": {
                    "input_tokens": input, "output_tokens": output, "total_tokens": input + output,
                    "input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0},
                },
            }),
            Api::Anthropic => json!({
                "id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": model,
                "content": self.blocks(), "stop_reason": if calls { "tool_use" } else { "end_turn" },
                "stop_sequence": null, "usage": {"input_tokens": input, "output_tokens": output},
            }),
            Api::Gemini => json!({
                "responseId": format!("reply-{number}"), "modelVersion": model,
                "candidates": [{"index": 0, "finishReason": "STOP", "content": {"role": "model", "parts": self.parts()}}],
                "usageMetadata": {"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": input + output},
            }),
            _ => json!({
                "id": format!("chatcmpl-{number}"), "object": "chat.completion", "created": 0, "model": model,
                "choices": [{
                    "index": 0, "message": chat_messages(self.message).pop(),
                    "finish_reason": if calls { "tool_calls" } else { "stop" },
                }],
                "usage": {"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output},
            }),
        }
    }

    /// `with_usage` matters to Chat alone.
    pub(crate) fn events(&self, api: Api, with_usage: bool) -> Vec<String> {
        let whole = self.whole(api);
        match api {
            Api::Responses => responses_events(&whole),
            Api::Anthropic => anthropic_events(&whole),
            Api::Gemini => {
                let mut chunk = whole.clone();
                let (mut parts, mut events) = (self.parts(), Vec::new());
                let last = parts.pop();
                for part in parts {
                    chunk["candidates"] = json!([{"index": 0, "content": {"role": "model", "parts": [part]}}]);
                    events.push(sse::event(None, &chunk));
                }
                chunk = whole;
                chunk["candidates"][0]["content"]["parts"] = last.into_iter().collect();
                events.push(sse::event(None, chunk));
                events
            }
            _ => chat_events(&whole, with_usage),
        }
    }

    /// Each part but the signatures, which go into the part before under `signature_key`.
    fn each(&self, signature_key: &str, render: impl Fn(usize, &Part) -> Option<Value>) -> Vec<Value> {
        let mut all: Vec<Value> = Vec::new();
        for part in &self.message.parts {
            match (part, all.last_mut()) {
                (Part::Signature { value, .. }, Some(Value::Object(last))) => {
                    drop(last.insert(signature_key.into(), json!(value)))
                }
                (Part::Other { data, .. }, _) => all.push(data.clone()),
                _ => all.extend(render(all.len(), part)),
            }
        }
        all
    }

    fn items(&self) -> Vec<Value> {
        self.each("encrypted_content", |at, part| {
            let id = |prefix: &str| format!("{prefix}_{}_{at}", self.number);
            Some(match part {
                Part::Text { text, .. } => json!({
                    "type": "message", "id": id("msg"), "role": "assistant", "status": "completed",
                    "content": [{"type": "output_text", "text": text, "annotations": []}],
                }),
                Part::Reasoning { text, .. } => {
                    json!({"type": "reasoning", "id": id("rs"), "summary": [{"type": "summary_text", "text": text}]})
                }
                Part::ToolCall { id: call_id, name, arguments, namespace, .. } => {
                    let mut item = json!({
                        "type": "function_call", "id": id("fc"), "status": "completed",
                        "call_id": call_id, "name": name, "arguments": arguments,
                    });
                    if let Some(namespace) = namespace {
                        item["namespace"] = namespace.as_str().into();
                    }
                    item
                }
                _ => return None,
            })
        })
    }

    fn blocks(&self) -> Vec<Value> {
        self.each("signature", |_, part| match part {
            Part::Text { text, .. } => Some(json!({"type": "text", "text": text})),
            Part::Reasoning { text, .. } => Some(json!({"type": "thinking", "thinking": text, "signature": ""})),
            Part::ToolCall { id, name, arguments, .. } => {
                Some(json!({"type": "tool_use", "id": id, "name": name, "input": object(arguments)}))
            }
            _ => None,
        })
    }

    fn parts(&self) -> Vec<Value> {
        self.each("thoughtSignature", |_, part| match part {
            Part::Text { text, .. } => Some(json!({"text": text})),
            Part::Reasoning { text, .. } => Some(json!({"text": text, "thought": true})),
            Part::ToolCall { id, name, arguments, .. } => {
                Some(json!({"functionCall": {"id": id, "name": name, "args": object(arguments)}}))
            }
            _ => None,
        })
    }
}

fn list(value: &Value) -> impl Iterator<Item = (usize, &Value)> {
    value.as_array().into_iter().flatten().enumerate()
}

fn chat_events(whole: &Value, with_usage: bool) -> Vec<String> {
    let choice = &whole["choices"][0];
    let mut deltas = vec![json!({"role": "assistant"})];
    for key in ["reasoning_content", "content"] {
        deltas.extend(words(&choice["message"][key]).map(|word| json!({key: word})));
    }
    for (index, call) in list(&choice["message"]["tool_calls"]) {
        let function = json!({"name": call["function"]["name"], "arguments": ""});
        deltas.push(
            json!({"tool_calls": [{"index": index, "id": call["id"], "type": "function", "function": function}]}),
        );
        let more = |word| json!({"tool_calls": [{"index": index, "function": {"arguments": word}}]});
        deltas.extend(words(&call["function"]["arguments"]).map(more));
    }
    let chunk = |choices: Value| json!({"id": whole["id"], "object": "chat.completion.chunk", "created": 0, "model": whole["model"], "choices": choices});
    let mut chunks: Vec<_> =
        deltas.into_iter().map(|delta| chunk(json!([{"index": 0, "delta": delta, "finish_reason": null}]))).collect();
    chunks.push(chunk(json!([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}])));
    if with_usage {
        let mut last = chunk(json!([]));
        last["usage"] = whole["usage"].clone();
        chunks.push(last);
    }
    chunks.iter().map(|chunk| sse::event(None, chunk)).chain([sse::event(None, "[DONE]")]).collect()
}

fn responses_events(whole: &Value) -> Vec<String> {
    let mut opened = whole.clone();
    (opened["status"], opened["output"], opened["usage"]) = (json!("in_progress"), json!([]), Value::Null);
    let mut events = vec![("response.created", json!({"response": opened}))];
    for (index, item) in list(&whole["output"]) {
        let about = |key: &str, value: Value| json!({"output_index": index, "item_id": item["id"], "content_index": 0, key: value});
        let (mut empty, mut inner) = (item.clone(), Vec::new());
        if item["type"] == "message" {
            empty["content"] = json!([]);
            let part = json!({"type": "output_text", "text": "", "annotations": []});
            inner.push(("response.content_part.added", about("part", part)));
            let text = words(&item["content"][0]["text"]);
            inner.extend(text.map(|word| ("response.output_text.delta", about("delta", word.into()))));
        } else if item["type"] == "function_call" {
            empty["arguments"] = json!("");
            let arguments = words(&item["arguments"]);
            inner.extend(arguments.map(|word| ("response.function_call_arguments.delta", about("delta", word.into()))));
        }
        events.push(("response.output_item.added", json!({"output_index": index, "item": empty})));
        events.extend(inner);
        events.push(("response.output_item.done", json!({"output_index": index, "item": item})));
    }
    events.push(("response.completed", json!({"response": whole})));
    let numbered = events.into_iter().enumerate().map(|(number, (kind, mut event))| {
        event["sequence_number"] = number.into();
        named(event, kind)
    });
    numbered.collect()
}

fn anthropic_events(whole: &Value) -> Vec<String> {
    let mut opened = whole.clone();
    (opened["content"], opened["stop_reason"]) = (json!([]), Value::Null);
    opened["usage"]["output_tokens"] = 1.into();
    let mut events = vec![named(json!({"message": opened}), "message_start")];
    for (index, block) in list(&whole["content"]) {
        let (mut empty, mut deltas) = (block.clone(), Vec::new());
        let mut stream = |key: &str, blank: Value, kind: &str, field: &str, text: &Value| {
            empty[key] = blank;
            deltas.extend(words(text).map(|word| json!({"type": kind, field: word})));
        };
        match block["type"].as_str() {
            Some("text") => stream("text", json!(""), "text_delta", "text", &block["text"]),
            Some("thinking") => {
                stream("thinking", json!(""), "thinking_delta", "thinking", &block["thinking"]);
                empty["signature"] = json!("");
                deltas.push(json!({"type": "signature_delta", "signature": block["signature"]}));
            }
            Some("tool_use") => {
                stream("input", json!({}), "input_json_delta", "partial_json", &block["input"].to_string().into());
            }
            _ => {}
        }
        events.push(named(json!({"index": index, "content_block": empty}), "content_block_start"));
        events.extend(deltas.iter().map(|delta| named(json!({"index": index, "delta": delta}), "content_block_delta")));
        events.push(named(json!({"index": index}), "content_block_stop"));
    }
    let delta = json!({"stop_reason": whole["stop_reason"], "stop_sequence": null});
    events.push(named(
        json!({"delta": delta, "usage": {"output_tokens": whole["usage"]["output_tokens"]}}),
        "message_delta",
    ));
    events.push(named(json!({}), "message_stop"));
    events
}
