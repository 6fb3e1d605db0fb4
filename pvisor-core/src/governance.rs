//! What is allowed, who must approve, how to stop everything, and what happened.
//!
//! A [`Policy`](crate::policy::Policy) holds rules that give *allow*, *ask* or *never*. A [`Gate`] holds
//! each [`Action`] against them and puts it to a [`Governor`]. A Run has a gate only if it has rules or a
//! governor, and then asks before every command, connection, model call and tool call.
//!
//! With the `governance` feature, `Authority` is a governor that keeps approvals, the breaker, receipts
//! and the audit chain in SQLite, or with the `postgres` feature in Postgres.
//!
//! ```
//! use pvisor_core::{Error, Run, governance::{Action, Kind}, policy::{ActionRule, Policy}};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! let policy = Policy::new()
//!     .rule(ActionRule::never(ActionKind::Command, "git push*"))
//!     .rule(ActionRule::allow(ActionKind::Tool, "mail").argument("to", ["*@example.com"]));
//! let attempt = Run::builder(bundle_dir).policy(policy).start().await?;
//!
//! assert!(matches!(attempt.command("git").arg("push").status().await, Err(Error::Denied(_))));
//! attempt.gate().check(Action::tool("mail", serde_json::json!({"to": "ops@example.com"}))).await?;
//! # Ok(()) }
//! ```

mod action;
#[cfg(feature = "governance")]
mod authority;
mod breaker;
pub mod conformance;
mod decision;
mod error;
mod gate;
mod mandate;
mod oversight;
mod precedent;
mod refusals;
#[cfg(feature = "governance")]
mod store;

use std::sync::Arc;

use async_trait::async_trait;

pub(crate) use action::canonical_digest;
pub use action::{Action, ActionKind};
#[cfg(feature = "governance")]
pub use authority::{
    Approval, ApprovalState, AuditEntry, AuditEvent, AuditFault, AuditHead, AuditVerification, Authority, Completion,
    Holder, LiveRun, Receipt, ReceiptState, TokenRole,
};
pub use breaker::{Pulse, RunState, Trip, TripMode, TripScope, Tripwire};
pub use decision::{Answer, Cause, Decision, Denial, Request};
pub use error::{Error, Result};
pub use gate::Gate;
pub(crate) use mandate::Mandate;
pub(crate) use oversight::Oversight;
pub use precedent::Precedent;

/// Decides actions, and says when Runs must stop. [`conformance`] checks an implementation.
///
/// An error from either method means that the governor is unreachable, and the action is denied.
#[async_trait]
pub trait Governor: Send + Sync + 'static {
    /// Decides one action, without waiting for anybody.
    ///
    /// The answer is no milder than the request's own [`ruling`](Request::ruling). One that is
    /// [`Answer::Pending`] names an approval, and the caller asks again with that name until it is decided.
    async fn decide(&self, request: &Request) -> Result<Decision>;

    /// Hears from a live Attempt, about five times a second, and returns the trip that covers it, if any.
    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>>;
}

#[async_trait]
impl<G: Governor + ?Sized> Governor for Arc<G> {
    async fn decide(&self, request: &Request) -> Result<Decision> {
        G::decide(self, request).await
    }

    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>> {
        G::pulse(self, pulse).await
    }
}

use bundle::internal::lock;
