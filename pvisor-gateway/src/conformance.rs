//! Checks for your own [`Upstream`] and [`Tools`]. Each panics with a description of the breach.
//!
//! ```
//! use pvisor_gateway::{Api, Message, Role, Scripted, conformance};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let upstream = Scripted::from_fn(|_| Some(Message::text(Role::Assistant, "Hello.")));
//! conformance::upstream(&upstream, Api::Anthropic, "any-model").await;
//! # }
//! ```

use bundle::{
    exchange::{Api, Operation},
    transcript::{Message, Part, Role},
};
use http::{Request, Response, header};
use serde_json::json;

use crate::{Body, Call, Fold, Upstream, error::explain, mask::Mask, replay::Tools};

/// Makes seven small calls to `model` in one API: whole, streamed, abandoned, three at once, and malformed.
///
/// # Panics
///
/// At the first breach. The upstream's keys are masked in the message.
pub async fn upstream(upstream: &(impl Upstream + ?Sized), api: Api, model: &str) {
    let probe = Probe { upstream, api, model };
    let expect = |case: &str, result: Result<(), String>| {
        if let Err(mut problem) = result {
            Mask::new(&upstream.secrets(), 1).text(&mut problem);
            panic!("the upstream fails at {case}: {problem}");
        }
    };
    expect("a whole reply", probe.generate(false).await);
    expect("a streamed reply", probe.generate(true).await);
    expect("a reply that is abandoned", probe.send(true, None).await.map(drop));
    let together = futures::future::try_join_all([false, true, false].map(|stream| probe.generate(stream)));
    expect("calls at once, after one was abandoned", together.await.map(drop));
    let refused = probe.send(false, Some("{")).await.and_then(|reply| match reply.status() {
        status if status.is_success() => Err(format!("the status is {status}")),
        _ => Ok(()),
    });
    expect("a malformed request, which should get an error reply", refused);
}

/// Calls a tool that does not exist, with valid and with broken arguments. A record can hold such calls, and each
/// must get a result.
///
/// # Panics
///
/// If either is an `Err`, which would end a replay.
pub async fn tools(tools: &mut (impl Tools + ?Sized)) {
    let calls = [("call_1", "{}"), ("call_2", "{")].map(|(id, text)| Part::tool_call(id, "no_such_tool", text));
    for call in Message::new(Role::Assistant, calls.into()).tool_calls() {
        if let Err(cause) = tools.call(1, call).await {
            panic!("an unknown tool with the arguments `{}` gets no result: {}", call.arguments, explain(&*cause));
        }
    }
}

struct Probe<'a, U: ?Sized> {
    upstream: &'a U,
    api: Api,
    model: &'a str,
}

impl<U: Upstream + ?Sized> Probe<'_, U> {
    async fn send(&self, stream: bool, body: Option<&str>) -> Result<Response<Body>, String> {
        let (api, model, prompt) = (self.api, self.model, "Say hello.");
        let messages = json!([{"role": "user", "content": prompt}]);
        let (path, valid) = match api {
            Api::Gemini => (
                format!(
                    "/v1beta/models/{model}:{}",
                    if stream { "streamGenerateContent?alt=sse" } else { "generateContent" }
                ),
                json!({"contents": [{"role": "user", "parts": [{"text": prompt}]}], "generationConfig": {"maxOutputTokens": 16}}),
            ),
            Api::Responses => (
                "/v1/responses".into(),
                json!({"model": model, "input": prompt, "max_output_tokens": 16, "stream": stream}),
            ),
            Api::Anthropic => (
                "/v1/messages".into(),
                json!({"model": model, "messages": messages, "max_tokens": 16, "stream": stream}),
            ),
            _ => (
                "/v1/chat/completions".into(),
                json!({"model": model, "messages": messages, "max_completion_tokens": 16, "stream": stream}),
            ),
        };
        let mut request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        if api == Api::Anthropic {
            request = request.header("anthropic-version", "2023-06-01");
        }
        let body = body.map_or_else(|| valid.to_string(), str::to_owned);
        let request = request.body(body.into()).map_err(|cause| cause.to_string())?;
        let call = Call { api, operation: Operation::Generate, model: Some(model.to_owned()), stream, request };
        self.upstream.send(call).await.map_err(|cause| explain(&*cause))
    }

    async fn generate(&self, stream: bool) -> Result<(), String> {
        let (head, body) = self.send(stream, None).await?.into_parts();
        let body = body.bytes().await.map_err(|cause| explain(&*cause))?;
        let due = if stream { "text/event-stream" } else { "application/json" };
        let mut fold = if stream { Fold::events(self.api) } else { Fold::json(self.api) };
        fold.push(&body).map_err(|cause| cause.to_string())?;
        let reply = fold.finish();
        let is_typed =
            head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(due.as_bytes()));
        Err(match () {
            () if !head.status.is_success() => {
                format!("status {}: {:.200}", head.status, String::from_utf8_lossy(&body))
            }
            () if !is_typed => format!("the content type is not {due}"),
            () if !reply.complete || reply.unreadable > 0 => {
                format!("it is not a complete reply of the {} API", self.api)
            }
            () if reply.messages.is_empty() => "it holds no message".to_owned(),
            () if !stream && reply.usage.is_none() => "it reports no usage, so budgets could only estimate".to_owned(),
            () => return Ok(()),
        })
    }
}
