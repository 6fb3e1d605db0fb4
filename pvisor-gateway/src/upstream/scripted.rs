//! Replies that are given in advance.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use bundle::{
    exchange::{Api, Operation},
    transcript::{Message, Part},
};
use http::{Response, header};
use serde_json::json;

use super::{Call, Upstream};
use crate::{
    Body, BoxError,
    api::{Endpoint, Request, render::Answer},
    lock,
    refusal::Reason,
};

type Script = Box<dyn FnMut(&[Message]) -> Option<Message> + Send>;

/// An [`Upstream`] with no model behind it, for testing a harness. It answers in whichever API the client
/// speaks, streamed or not, and reports a token for every four bytes. Clones share their place in the script.
///
/// ```
/// use pvisor_gateway::{Message, Part, Role, Scripted};
///
/// let upstream = Scripted::new([
///     Message::new(Role::Assistant, vec![Part::tool_call("call_1", "shell", r#"{"command":"ls"}"#)]),
///     Message::text(Role::Assistant, "Done."),
/// ]);
/// ```
#[derive(Clone)]
pub struct Scripted(Arc<Mutex<(Script, u64)>>);

impl Scripted {
    /// Gives these replies in order, and then an error that clients do not retry.
    pub fn new(replies: impl IntoIterator<Item = Message>) -> Self {
        let mut replies: VecDeque<_> = replies.into_iter().collect();
        Self::from_fn(move |_| replies.pop_front())
    }

    /// Chooses each reply from the request's messages. `None` gives that error.
    pub fn from_fn(script: impl FnMut(&[Message]) -> Option<Message> + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new((Box::new(script), 0))))
    }

    /// How many replies it has given.
    pub fn replies_given(&self) -> u64 {
        lock(&self.0).1
    }

    fn generate(&self, call: &Call, input_tokens: u64) -> Result<Response<Body>, BoxError> {
        let endpoint = Endpoint { api: call.api, operation: call.operation, name: None, stream: call.stream };
        let request = match Request::parse(&endpoint, String::from_utf8_lossy(call.request.body()).into()) {
            Ok(request) => request,
            Err(cause) => return Ok(Reason::Invalid.because(cause).response(call.api)),
        };
        let history: Vec<_> = request.history().map(|(_, piece)| request.message(piece)).collect();
        let (script, number) = &mut *lock(&self.0);
        let Some(mut message) = script(&history) else {
            return Ok(Reason::Invalid.because(format!("the script has no reply after {number}")).response(call.api));
        };
        *number += 1;
        message.role = bundle::transcript::Role::Assistant;
        let sizes = message.parts.iter().map(|part| match part {
            Part::Text { text, .. } | Part::Reasoning { text, .. } | Part::ToolCall { arguments: text, .. } => {
                text.len() as u64
            }
            _ => 0,
        });
        let (model, output_tokens) = (call.model.as_deref().unwrap_or_default(), sizes.sum::<u64>().div_ceil(4));
        let answer = Answer { number: *number, model, message: &message, input_tokens, output_tokens };
        respond(&answer, &request, call.stream, &call.request.uri().to_string())
    }
}

/// A reply in the form that the request asks for. `target` ends in its query.
pub(crate) fn respond(
    answer: &Answer<'_>,
    request: &Request,
    stream: bool,
    target: &str,
) -> Result<Response<Body>, BoxError> {
    let api = request.api;
    match (stream, api != Api::Gemini || target.contains("alt=sse")) {
        (false, _) => document(answer.whole(api)),
        (true, false) => document(json!([answer.whole(api)])),
        (true, true) => {
            let events = answer.events(api, request.ask_for_usage.is_none());
            let body = Body::from_stream(futures::stream::iter(events.into_iter().map(|event| Ok(event.into()))));
            Ok(Response::builder().header(header::CONTENT_TYPE, "text/event-stream").body(body)?)
        }
    }
}

fn document(value: serde_json::Value) -> Result<Response<Body>, BoxError> {
    Ok(Response::builder().header(header::CONTENT_TYPE, "application/json").body(value.to_string().into())?)
}

#[async_trait]
impl Upstream for Scripted {
    async fn send(&self, call: Call) -> Result<Response<Body>, BoxError> {
        let tokens = call.request.body().len().div_ceil(4) as u64;
        match (call.operation, call.api) {
            (Operation::Generate, _) => self.generate(&call, tokens),
            (Operation::CountTokens, Api::Gemini) => document(json!({"totalTokens": tokens})),
            (Operation::CountTokens, _) => document(json!({"input_tokens": tokens})),
            (Operation::Models, api) => {
                let name = call.model.as_deref().unwrap_or("scripted");
                let entry = json!({"id": name, "name": format!("models/{name}"), "object": "model", "type": "model"});
                document(match api {
                    _ if call.model.is_some() => entry,
                    Api::Gemini => json!({"models": [entry]}),
                    _ => json!({"object": "list", "data": [entry], "has_more": false}),
                })
            }
            (operation, api) => Ok(Reason::Path.because(format!("a script cannot answer `{operation}`")).response(api)),
        }
    }
}

impl fmt::Debug for Scripted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scripted").finish_non_exhaustive()
    }
}
