//! Calls from a loop outside the boundary. They are checked, charged and recorded like any other.

use bundle::{exchange::Api, transcript::Message};
use bytes::Bytes;
use http::{Request, header};
use serde_json::{Value, json};

use crate::{
    Error, Fold, Gateway, Result, api,
    error::explain,
    json::Json,
    proxy::Caller,
    refusal::{REASON_HEADER, Reason},
};

/// A tool that the model may call in [`Gateway::chat`].
#[derive(Clone, Debug, PartialEq)]
pub struct Tool(Value);

impl Tool {
    /// `parameters` is the JSON Schema of its arguments.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        Self(
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}),
        )
    }
}

impl Gateway {
    /// Asks for the next message of a conversation, through the OpenAI Chat API. Nothing is retried.
    pub async fn chat(&self, model: &str, history: &[Message], tools: &[Tool]) -> Result<Message> {
        let messages: Vec<_> = history.iter().flat_map(api::render::chat_messages).collect();
        let mut request = json!({"model": model, "messages": messages});
        if !tools.is_empty() {
            request["tools"] = tools.iter().map(|tool| tool.0.clone()).collect();
        }
        let mut fold = Fold::json(Api::Chat);
        fold.push(&self.call_path("/v1/chat/completions", &request).await?)?;
        let reply = fold.finish();
        let cause = reply.error.unwrap_or_else(|| "it holds no message".to_owned());
        reply.messages.into_iter().next().ok_or(Error::Reply { cause })
    }

    /// Sends any request that is not streamed, such as one to `/v1/messages`, and gives the reply's JSON.
    pub async fn post(&self, path: &str, request: &Value) -> Result<Value> {
        serde_json::from_slice(&self.call_path(path, request).await?).map_err(Error::reply)
    }

    async fn call_path(&self, path: &str, body: &Value) -> Result<Bytes> {
        let mut request = Request::post(path)
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token()))
            .header(header::CONTENT_TYPE, "application/json");
        if path.starts_with("/v1/messages") {
            request = request.header("anthropic-version", "2023-06-01");
        }
        let request = request.body(body.to_string().into()).map_err(|cause| Error::setting("the path", cause))?;
        let (head, body) = self.handle(request, Caller::Host).await.into_parts();
        let body = body.bytes().await.map_err(|cause| Error::reply(explain(&*cause)))?;
        if head.status.is_success() {
            return Ok(body);
        }
        let message = api::error_message(Json::new(&String::from_utf8_lossy(&body)));
        Err(match head.headers.get(REASON_HEADER) {
            Some(code) if code == Reason::Budget.describe().1 => Error::BudgetSpent { message },
            Some(code) if code == Reason::Denied.describe().1 => Error::Denied { message },
            Some(code) if code == Reason::Replay.describe().1 => Error::ReplayStopped { message },
            _ => Error::Status { status: head.status.as_u16(), message },
        })
    }
}
