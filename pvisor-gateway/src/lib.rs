//! A model gateway that holds the key, keeps the budget and loses no event.
//!
//! A [`Gateway`] speaks OpenAI Chat, OpenAI Responses, Anthropic Messages and Gemini. It passes each
//! call to an [`Upstream`] with the real key, relays the reply as it comes, and records the exchange.
//! There are four ways in:
//!
//! - give it to a Run as its model driver, and commands find it through the usual variables;
//! - call [`Gateway::chat`] or [`Gateway::post`] from a loop outside the boundary;
//! - [`Gateway::listen`] on a loopback port;
//! - mount it as a [`tower_service::Service`].
//!
//! This is an agent's loop outside the boundary, whose tool runs inside:
//!
//! ```
//! use pvisor_gateway::pvisor_core::{Outcome, Run};
//! use pvisor_gateway::serde_json::{Value, json};
//! use pvisor_gateway::{Budget, Gateway, Message, Part, Role, Scripted, Tool};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! // For a real provider: HttpUpstream::new("https://api.openai.com")?.key(key)
//! let upstream = Scripted::new([
//!     Message::new(Role::Assistant, vec![Part::tool_call("call_1", "shell", json!({"command": "echo 42"}))]),
//!     Message::text(Role::Assistant, "It is 42."),
//! ]);
//! let gateway = Gateway::builder().upstream(upstream).budget(Budget::new().tokens(10_000)).build()?;
//! let attempt = Run::builder(bundle_dir).model(gateway.clone()).start().await?;
//!
//! let schema = json!({"type": "object", "properties": {"command": {"type": "string"}}});
//! let tools = [Tool::new("shell", "Runs a shell command.", schema)];
//! let mut history = vec![Message::text(Role::User, "What is the answer?")];
//! let answer = loop {
//!     let reply = gateway.chat("any-model", &history, &tools).max_output_tokens(1000).await?;
//!     if reply.is_cut() || !reply.message.has_tool_calls() {
//!         break reply.message.plain_text();
//!     }
//!     let mut results = Vec::new();
//!     for call in reply.message.tool_calls() {
//!         let arguments: Value = call.parse_arguments()?;
//!         let command = arguments["command"].as_str().unwrap_or_default();
//!         let output = attempt.command("sh").args(["-c", command]).tool_call(call.id).output().await?;
//!         let text = String::from_utf8_lossy(&output.stdout);
//!         results.push(Part::tool_result_with_status(call.id, text, !output.status.success()));
//!     }
//!     history.extend([reply.message, Message::new(Role::Tool, results)]);
//! };
//! attempt.finish(Outcome::Succeeded).await?;
//! assert_eq!((answer.as_str(), gateway.spent().calls), ("It is 42.", 2));
//! # Ok(()) }
//! ```
//!
//! [`replay`] runs an agent again on its recorded replies. The feature `governance` adds the module of that
//! name, which serves and reaches a governor over HTTP.

mod api;
mod body;
mod budget;
mod builder;
mod capture;
mod chat;
mod client;
mod coding;
pub mod conformance;
mod content_type;
mod effects;
mod error;
mod flight;
mod fold;
mod gates;
mod gateway;
#[cfg(feature = "governance")]
pub mod governance;
mod headers;
mod hold;
mod json;
mod listing;
mod mask;
mod price;
mod provider_access;
mod proxy;
mod refusal;
mod relay;
pub mod replay;
mod routing;
mod server;
mod sse;
mod stand_in;
mod stops;
mod stream_options;
mod turns;
mod upstream;

pub use bundle;
#[doc(no_inline)]
pub use bundle::{
    BoxError, async_trait,
    exchange::{Api, Operation},
    transcript::{Message, Part, Role, ToolCall, Usage},
};
#[doc(no_inline)]
pub use bytes::Bytes;
#[doc(no_inline)]
pub use futures::Stream;
pub use http;
pub use http_body;
pub use pvisor_core;
pub use serde_json;
pub use tower_service;

pub use body::Body;
pub use budget::{Budget, Spent};
pub use builder::{GatewayBuilder, GatewayLimits};
pub use capture::Recording;
pub use chat::{Chat, Reply, Tool};
pub use error::{Error, Result};
#[doc(hidden)]
pub use fold::{Fold, Folded};
pub use gateway::Gateway;
pub use price::Price;
pub use server::Server;
pub use upstream::{Call, HttpUpstream, Scripted, Upstream};

use bundle::internal::lock;
