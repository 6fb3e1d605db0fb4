//! The next message of a conversation, for a loop outside the boundary.

use std::pin::Pin;

use bundle::{
    exchange::Api,
    transcript::{Message, Part, Usage},
};
use serde_json::{Map, Value, json};

use crate::{
    Error, Fold, Gateway, Result,
    api::{ToolFailures, render::chat_messages},
};

/// A tool that the model may call in [`Gateway::chat`].
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    name: String,
    description: String,
    parameters: Value,
}

impl Tool {
    /// `parameters` is the JSON Schema of its arguments.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Self {
        Self { name: name.into(), description: description.into(), parameters }
    }

    fn definition(&self) -> Value {
        let Self { name, description, parameters } = self;
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
    }
}

/// A call that [`Gateway::chat`] has begun to set up. Await it to send it.
#[derive(Clone, Debug)]
#[must_use = "a call is sent only when it is awaited"]
pub struct Chat<'a> {
    gateway: &'a Gateway,
    model: &'a str,
    history: &'a [Message],
    tools: &'a [Tool],
    parameters: Map<String, Value>,
}

/// What the model answered in [`Gateway::chat`]. `None` means that the provider did not say.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The model's message, to be added to the history.
    pub message: Message,
    /// Further messages, if the parameter `n` asked for more than one.
    pub alternatives: Vec<Message>,
    /// Why the message ends, in the provider's word, such as `stop`, `tool_calls` or `length`.
    pub stop_reason: Option<String>,
    /// The tokens of this call.
    pub usage: Option<Usage>,
    /// The provider's id of the reply.
    pub id: Option<String>,
    /// The model that answered.
    pub model: Option<String>,
}

impl Reply {
    /// Whether an output cap, the context window or a content filter ended the message before the model did.
    /// Its last tool call may then lack some of its arguments. A [`Budget`](crate::Budget) can set a cap too.
    pub fn is_cut(&self) -> bool {
        matches!(self.stop_reason.as_deref(), Some("length" | "max_tokens" | "model_length" | "content_filter"))
    }
}

impl Gateway {
    /// Asks for the next message of a conversation, through the OpenAI Chat API. Await the result, with or
    /// without [options](Chat). For any other API there is [`post`](Self::post).
    ///
    /// The Run's rules and governor decide the reply's tool calls before it is returned, so the loop need not put
    /// them to the gate itself. If it does, switch off [`hold_tool_calls`](crate::GatewayBuilder::hold_tool_calls),
    /// or each approval is asked for twice.
    ///
    /// The `is_error` of a tool's result is recorded. This API cannot tell it to the model, so say it in the text too.
    ///
    /// # Errors
    ///
    /// Nothing is retried. After [`Error::ToolDenied`] the loop can go on, and after an error that
    /// [is retryable](Error::is_retryable) it can ask again. [`Error::Ended`], [`Error::BudgetSpent`] and
    /// [`Error::ReplayStopped`] mean that it should stop.
    ///
    /// ```
    /// use std::time::Duration;
    /// use pvisor_gateway::{Error, Gateway, Message, Role, Scripted};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
    /// let gateway = Gateway::new(Scripted::new([Message::text(Role::Assistant, "Hello.")]));
    /// let mut history = vec![Message::text(Role::User, "Say hello.")];
    /// for _ in 0..5 {
    ///     match gateway.chat("any-model", &history, &[]).temperature(0.0).await {
    ///         Ok(reply) => {
    ///             history.push(reply.message);
    ///             break;
    ///         }
    ///         Err(Error::ToolDenied { messages, .. }) => history.extend(messages),
    ///         Err(error) if error.is_retryable() => {
    ///             tokio::time::sleep(error.retry_after().unwrap_or(Duration::from_secs(1))).await;
    ///         }
    ///         Err(error) => return Err(error),
    ///     }
    /// }
    /// assert_eq!(history[1].plain_text(), "Hello.");
    /// # Ok(()) }
    /// ```
    pub fn chat<'a>(&'a self, model: &'a str, history: &'a [Message], tools: &'a [Tool]) -> Chat<'a> {
        Chat { gateway: self, model, history, tools, parameters: Map::new() }
    }
}

impl Chat<'_> {
    /// Caps the reply, reasoning included. It is sent as `max_completion_tokens`; for a server that knows only
    /// `max_tokens`, set that [`parameter`](Self::parameter).
    pub fn max_output_tokens(self, tokens: u64) -> Self {
        self.parameter("max_completion_tokens", tokens)
    }

    /// How much the model's choice of words is left to chance.
    pub fn temperature(self, temperature: f64) -> Self {
        self.parameter("temperature", temperature)
    }

    /// Sets any other member of the request, such as `tool_choice`, `reasoning_effort` or `response_format`.
    /// With `model`, `messages`, `tools` or `stream`, the call fails as an [`Error::InvalidSetting`].
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    async fn send(self) -> Result<Reply> {
        let Self { gateway, model, history, tools, parameters: mut request } = self;
        if let Some(name) = ["model", "messages", "tools", "stream"].iter().find(|name| request.contains_key(**name)) {
            return Err(Error::setting(format!("the parameter `{name}`"), "`chat` decides it"));
        }
        let messages: Vec<_> = history.iter().flat_map(chat_messages).collect();
        let failures = tool_failures(history, &messages);
        request.extend([("model".to_owned(), model.into()), ("messages".to_owned(), messages.into())]);
        if !tools.is_empty() {
            request.insert("tools".to_owned(), tools.iter().map(Tool::definition).collect());
        }
        let mut fold = Fold::json(Api::Chat);
        fold.push(&gateway.call_path("/v1/chat/completions", &request.into(), failures).await?)?;
        let folded = fold.finish();
        if let Some(cause) = folded.error {
            return Err(Error::Reply { cause });
        }
        let mut messages = folded.messages.into_iter();
        Ok(Reply {
            message: messages.next().ok_or_else(|| Error::reply("it holds no message"))?,
            alternatives: messages.collect(),
            stop_reason: folded.stop_reason,
            usage: folded.usage,
            id: folded.id,
            model: folded.model,
        })
    }
}

impl<'a> IntoFuture for Chat<'a> {
    type Output = Result<Reply>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Reply>> + Send + 'a>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

/// Each result of the history has become a message of the role `tool`, in the same order.
fn tool_failures(history: &[Message], sent: &[Value]) -> ToolFailures {
    let mut flags = history.iter().flat_map(|message| &message.parts).filter_map(|part| match part {
        Part::ToolResult { is_error, .. } => Some(*is_error),
        _ => None,
    });
    ToolFailures(sent.iter().map(|message| if message["role"] == "tool" { flags.next()? } else { None }).collect())
}
