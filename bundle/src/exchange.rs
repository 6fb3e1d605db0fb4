//! The Gateway's record of one call: the payload of the canonical event `model.exchange`.
//!
//! Agents resend their whole history with every call, so an exchange holds only what is new, and
//! refers to earlier exchanges of its Attempt for the rest. A [`Decoder`] puts it together again:
//!
//! ```
//! use bundle::exchange::{Decoder, Exchange};
//!
//! # let folder = tempfile::tempdir()?;
//! # let recorder = bundle::Recorder::create(folder.path().join("bundle"), bundle::Identity::new())?;
//! # let bundle = recorder.seal(bundle::Outcome::Succeeded)?;
//! let mut messages = Decoder::new();
//! for exchange in bundle.records::<Exchange>()? {
//!     if let Some(dialogue) = exchange.dialogue {
//!         let all = messages.decode(dialogue.messages)?;
//!         println!("{} messages, of which the last {} are replies", all.len(), dialogue.replies);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod sequence;

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use sequence::{Decoder, Sequence};
#[doc(hidden)]
pub use sequence::{Encoder, Outline};

use crate::{
    Record, Timestamp,
    transcript::{Message, Usage},
};

/// A model API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Api {
    /// OpenAI Chat Completions, and OpenAI's side endpoints.
    Chat,
    /// OpenAI Responses.
    Responses,
    /// Anthropic Messages.
    Anthropic,
    /// Google Gemini.
    Gemini,
}

/// What a call asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// The model's next message.
    Generate,
    /// A shorter form of a history.
    Compact,
    /// Embeddings.
    Embed,
    /// The size of a prompt.
    CountTokens,
    /// The list of models, or one entry of it.
    Models,
    /// The state of a reply that the provider keeps, or its cancellation.
    Retrieve,
    /// A path that the Gateway does not serve.
    #[serde(other)]
    Unknown,
}

/// How an exchange ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    /// The whole reply arrived.
    Complete,
    /// The client left, the provider broke off, or the Attempt ended first.
    Incomplete,
    /// The provider answered with an error, or could not be reached.
    Failed,
    /// The Gateway did not send the call on.
    Refused,
}

macro_rules! display_as_stored {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_stored!(Api, Operation, Ending);

/// One request to the Gateway, and what became of it. `None` means unknown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Exchange {
    /// The API that the client spoke.
    pub api: Api,
    /// What it asked for.
    pub operation: Operation,
    /// The method, path and query, without credentials.
    pub request: String,
    /// When the request arrived.
    pub started_at: Timestamp,
    /// How it ended.
    pub ending: Ending,
    /// Whether the client asked for a stream.
    pub stream: bool,
    /// Microseconds from the request's arrival to the end.
    pub duration_us: u64,
    /// Microseconds from the request's arrival to the first byte of the reply's body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_byte_us: Option<u64>,
    /// The HTTP status that the client was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Why it did not complete, or why its reply could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The model that the client named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The model that the provider was asked for, if the client named an alias.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream_model: Option<String>,
    /// The model that the reply names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_model: Option<String>,
    /// The provider's id of the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_id: Option<String>,
    /// The provider's id of the request, which its support asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The id of the reply or conversation, kept by the provider, that this call continues.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<String>,
    /// Why the model stopped, in the provider's word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<String>,
    /// The tokens that the provider reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// What they cost, as the provider states it or else by the host's prices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// What the budget was charged, if the provider's report was missing or partial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_tokens: Option<u64>,
    /// The cost that the budget was charged, where that is more than is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_cost_usd: Option<f64>,
    /// The output cap that the Gateway put into the request to keep its budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imposed_cap: Option<u64>,
    /// The client's `User-Agent` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_agent: Option<String>,
    /// The client's name for its session.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// The client's name for the subagent that called.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// The client's name for the subagent that started that one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_agent: Option<String>,
    /// Which retry the client says this is, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<u32>,
    /// Set if a replay answered from its record: the step that it served, or 0 for a call that is no step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replayed: Option<u64>,
    /// The number of a complete reply within an Attempt that takes checkpoints at turns, from 1. File changes name it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<u64>,
    /// The checkpoint that holds the files as they were when the request came, if no tool call was running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<u64>,
    /// What was said, unless only metadata is recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dialogue: Option<Dialogue>,
    /// The bytes, if everything is recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wire: Option<Wire>,
}

impl Exchange {
    /// A complete exchange that begins now, of which nothing more is known yet.
    pub fn new(api: Api, operation: Operation, request: impl Into<String>) -> Self {
        Self {
            api,
            operation,
            request: request.into(),
            started_at: Timestamp::now(),
            ending: Ending::Complete,
            stream: false,
            duration_us: 0,
            first_byte_us: None,
            status: None,
            error: None,
            model: None,
            upstream_model: None,
            reply_model: None,
            reply_id: None,
            request_id: None,
            continues: None,
            stop_reason: None,
            usage: None,
            cost_usd: None,
            estimated_tokens: None,
            estimated_cost_usd: None,
            imposed_cap: None,
            user_agent: None,
            session: None,
            agent: None,
            parent_agent: None,
            retry: None,
            replayed: None,
            turn: None,
            checkpoint: None,
            dialogue: None,
            wire: None,
        }
    }

    /// The id of the reply's tool call at this position, where the API gives none. File changes and Datasets share it.
    pub fn tool_call_id(&self, index: usize) -> Option<String> {
        Some(format!("turn-{}-call-{index}-{:06x}", self.turn?, self.started_at.unix_micros() & 0xff_ffff))
    }
}

impl Record for Exchange {
    const KIND: &'static str = "model.exchange";
}

/// An exchange in no provider's shape. Each of its sequences needs a [`Decoder`] of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dialogue {
    /// The request's messages, then the replies.
    pub messages: Sequence<Message>,
    /// How many of the messages are replies: none after an error, several if alternatives were asked for.
    pub replies: usize,
    /// The request's tool definitions, as one piece of the provider's JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Sequence<String>>,
}

impl Dialogue {
    /// A dialogue without tool definitions.
    #[doc(hidden)]
    pub fn new(messages: Sequence<Message>, replies: usize) -> Self {
        Self { messages, replies, tools: None }
    }
}

/// An exchange's bodies as the client sent and received them, uncompressed and with real keys masked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wire {
    /// The request's body, in pieces that are to be joined.
    pub request: Sequence<String>,
    /// The reply's content type.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// The reply's body.
    #[serde(serialize_with = "write_body", deserialize_with = "read_body")]
    pub reply: Vec<u8>,
}

impl Wire {
    /// The two bodies.
    #[doc(hidden)]
    pub fn new(request: Sequence<String>, content_type: Option<String>, reply: Vec<u8>) -> Self {
        Self { request, content_type, reply }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredBody<T> {
    Text(T),
    Base64(String),
}

fn write_body<S: Serializer>(body: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    let stored =
        str::from_utf8(body).map_or_else(|_| StoredBody::Base64(BASE64_STANDARD.encode(body)), StoredBody::Text);
    stored.serialize(serializer)
}

fn read_body<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    match StoredBody::<String>::deserialize(deserializer)? {
        StoredBody::Text(text) => Ok(text.into_bytes()),
        StoredBody::Base64(text) => BASE64_STANDARD.decode(text).map_err(de::Error::custom),
    }
}
