//! Checks that an [`Upstream`] keeps its side of the contract.
//!
//! ```
//! use pvisor_gateway::bundle::transcript::{Message, Role};
//! use pvisor_gateway::{Api, Scripted, conformance};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), conformance::Violation> {
//! let upstream = Scripted::from_fn(|_| Some(Message::text(Role::Assistant, "Hello.")));
//! conformance::check(&upstream, Api::Anthropic, "any-model").await
//! # }
//! ```

use bundle::exchange::{Api, Operation};
use http::{Request, Response, header};
use serde_json::json;

use crate::{Body, Call, Fold, Upstream, error::explain, mask::Mask};

/// The first way in which an upstream broke the contract.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{case}: {problem}")]
#[non_exhaustive]
pub struct Violation {
    /// What was being tried.
    pub case: &'static str,
    /// What went wrong.
    pub problem: String,
}

/// Makes seven small calls to `model` in one API: whole, streamed, abandoned, three at once, and malformed.
pub async fn check(upstream: &dyn Upstream, api: Api, model: &str) -> Result<(), Violation> {
    let probe = Probe { upstream, api, model };
    let during = |case: &'static str| {
        move |mut problem: String| {
            Mask::new(&upstream.secrets(), 1).text(&mut problem);
            Violation { case, problem }
        }
    };
    probe.generate(false).await.map_err(during("a whole reply"))?;
    probe.generate(true).await.map_err(during("a streamed reply"))?;
    drop(probe.send(true, None).await.map_err(during("a reply that is abandoned"))?);
    let together = futures::future::try_join_all([false, true, false].map(|stream| probe.generate(stream)));
    together.await.map_err(during("calls at once, after one was abandoned"))?;
    let malformed = during("a malformed request, which should get an error reply");
    match probe.send(false, Some("{")).await.map_err(malformed)?.status() {
        status if status.is_success() => Err(malformed(format!("the status is {status}"))),
        _ => Ok(()),
    }
}

struct Probe<'a> {
    upstream: &'a dyn Upstream,
    api: Api,
    model: &'a str,
}

impl Probe<'_> {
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
