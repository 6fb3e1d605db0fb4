//! Governance over HTTP: the [`Routes`] that a host mounts in its axum server, and their client, [`RemoteGovernor`].
//!
//! It needs the feature `governance`.
//!
//! ```
//! use pvisor_core::governance::{Action, Gate, authority::{Authority, TokenRole}};
//! use pvisor_gateway::governance::{RemoteGovernor, Routes, axum};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let authority = Authority::open(folder.path().join("governance.db")).await?;
//! let token = authority.tenant("acme")?.issue_token("build-bot", TokenRole::Runner).await?;
//! let app = axum::Router::new().nest("/pvisor", Routes::new(authority).into_router());
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! let url = format!("http://{}/pvisor", listener.local_addr()?);
//! tokio::spawn(axum::serve(listener, app).into_future());
//!
//! // In any process. `Run::governor` takes it too.
//! let gate = Gate::default().governor(RemoteGovernor::new(&url, token)?);
//! gate.check(Action::tool("search", serde_json::json!({"query": "rust"}))).await?;
//! # Ok(()) }
//! ```

mod access;
mod events;
mod problem;
mod remote;
mod routes;

#[doc(no_inline)]
pub use axum;

pub use remote::RemoteGovernor;
pub use routes::Routes;
