//! What is allowed, who must approve, how to stop everything, and what happened.
//!
//! A [`Policy`](crate::policy::Policy) holds rules that give *allow*, *ask* or *never*. A [`Gate`] holds each
//! [`Action`] against them and puts it to a [`Governor`]. A Run with rules or a governor asks its gate before every
//! command, connection and model call. The host asks it about its own tools.
//!
//! | Governor | Answers an *ask* | Feature |
//! |---|---|---|
//! | None | With a denial | |
//! | [`ask_with`] | With a closure of the host's | |
//! | `authority::Authority` | From a database, which also has a breaker, receipts and an audit chain | `governance` |
//!
//! ```
//! use pvisor_core::{
//!     Error, Run,
//!     governance::{Action, ActionKind, Decision, ask_with},
//!     policy::{ActionRule, Policy},
//! };
//! use serde_json::json;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let bundle_dir = folder.path().join("bundle");
//! let policy = Policy::new()
//!     .rule(ActionRule::never(ActionKind::Command, "git push*"))
//!     .rule(ActionRule::ask(ActionKind::Tool, "deploy"));
//! let governor = ask_with(async |_request| Decision::deny("not on a Friday"));
//! let attempt = Run::builder(bundle_dir).policy(policy).governor(governor).start().await?;
//!
//! assert!(matches!(attempt.command("git").arg("push").status().await, Err(Error::Denied(_))));
//! let deploy = Action::tool("deploy", json!({"to": "production"})).tool_call("call_7");
//! let denial = attempt.gate().check(deploy).await.unwrap_err();
//! assert_eq!(denial.to_string(), "the tool `deploy` was denied: not on a Friday");
//! # Ok(()) }
//! ```

mod action;
mod asking;
mod attendance;
#[cfg(feature = "governance")]
pub mod authority;
mod breaker;
pub(crate) mod conformance;
mod decision;
mod error;
mod gate;
mod governor;
mod mandate;
mod oversight;
mod precedent;
mod refusals;
#[cfg(feature = "governance")]
mod store;

use bundle::internal::lock;

pub(crate) use action::canonical_digest;
pub use action::{Action, ActionKind};
pub use asking::ask_with;
pub use breaker::{Pulse, RunState, Trip, TripMode, TripScope, TripThreshold, Tripwire};
pub use decision::{ActionRequest, Answer, Cause, Decided, Decision, Denial};
pub use error::GovernanceError;
pub(crate) use error::Result;
pub use gate::Gate;
pub use governor::Governor;
pub(crate) use mandate::Mandate;
pub(crate) use oversight::Oversight;
#[doc(hidden)]
pub use precedent::Precedent;
