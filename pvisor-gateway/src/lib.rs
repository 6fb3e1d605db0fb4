//! A model gateway that holds the key, keeps the budget and loses no event.
//!
//! A [`Gateway`] speaks OpenAI Chat, OpenAI Responses, Anthropic Messages and Gemini. It passes each
//! call to an [`Upstream`] with the real key, relays the reply as it comes, and records the exchange.
//! There are four ways in:
//!
//! - give it to a Run as its `ModelDriver`, and commands find it through the usual variables;
//! - call [`Gateway::chat`] or [`Gateway::post`] from a loop outside the boundary;
//! - [`Gateway::listen`] on a loopback port;
//! - mount it as a [`tower_service::Service`].
//!
//! ```
//! use pvisor_gateway::bundle::transcript::{Message, Role};
//! use pvisor_gateway::{Budget, Gateway, Scripted};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), pvisor_gateway::Error> {
//! // For a real provider: HttpUpstream::new("https://api.openai.com")?.key(key)
//! let upstream = Scripted::new([Message::text(Role::Assistant, "Hello.")]);
//! let gateway = Gateway::builder().upstream(upstream).budget(Budget::new().tokens(10_000)).build()?;
//!
//! let reply = gateway.chat("any-model", &[Message::text(Role::User, "Say hello.")], &[]).await?;
//! assert_eq!(reply.plain_text(), "Hello.");
//! assert_eq!(gateway.spent().calls, 1);
//! # Ok(()) }
//! ```

mod api;
mod body;
mod budget;
mod builder;
mod capture;
mod client;
mod coding;
pub mod conformance;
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
mod proxy;
mod refusal;
mod relay;
pub mod replay;
mod routing;
mod server;
mod sse;
mod upstream;

pub use bundle;
pub use bundle::exchange::{Api, Operation};
pub use bundle::{BoxError, async_trait};
pub use bytes::Bytes;
pub use http;
pub use secrecy;
pub use tower_service;

pub use body::Body;
pub use budget::{Budget, Spent};
pub use builder::{GatewayBuilder, GatewayLimits};
pub use capture::Recording;
pub use client::Tool;
pub use error::{Error, Result};
pub use fold::{Fold, Reply};
pub use gateway::Gateway;
pub use price::Price;
pub use server::Server;
pub use upstream::{Call, HttpUpstream, Scripted, Upstream};

use bundle::internal::lock;
