//! The contract of whoever decides actions.

use std::sync::Arc;

use async_trait::async_trait;
use bundle::BoxError;

use super::{ActionRequest, Decision, Pulse, Trip};

/// Decides actions, and says when Runs must stop.
///
/// To put each *ask* to a person, [`ask_with`](super::ask_with) is enough. Implement this for rules or a breaker of
/// your own, and check it with [`conformance::governor`](crate::conformance::governor).
///
/// An error from either method, or silence for 15 seconds, means that the governor is unreachable: the action is
/// denied, and no Run starts.
///
/// ```
/// use pvisor_core::{
///     bundle::BoxError,
///     driver::async_trait,
///     governance::{Action, ActionRequest, Decision, Gate, Governor},
/// };
///
/// struct Freeze;
///
/// #[async_trait]
/// impl Governor for Freeze {
///     async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError> {
///         Ok(match request.action.name.as_str() {
///             "deploy" => Decision::deny("there is a change freeze"),
///             _ => Decision::allow("it is no deploy"),
///         })
///     }
/// }
///
/// # #[tokio::main] async fn main() {
/// let gate = Gate::default().governor(Freeze);
/// assert!(gate.check(Action::tool("deploy", serde_json::json!({}))).await.is_err());
/// # }
/// ```
#[async_trait]
pub trait Governor: Send + Sync + 'static {
    /// Decides one action, without waiting for anybody.
    ///
    /// The request's [`verdict`](ActionRequest::verdict) says which answers the gate accepts. It turns any other into
    /// a denial.
    ///
    /// | Verdict | Answers |
    /// |---|---|
    /// | *allow* | Any |
    /// | *ask* | [`Decision::pending`] until an approver has spoken, then [`Decision::approved`] or [`Decision::declined`]; or [`Decision::deny`] |
    /// | *never* | [`Decision::deny`] |
    ///
    /// After a pending answer the gate asks again, with its id in [`approval_id`](ActionRequest::approval_id), about
    /// five times a second. When the request's time has run out, the gate denies the action by itself.
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError>;

    /// Hears from a live Attempt, about five times a second, and returns the trip that covers it, if any.
    ///
    /// The default keeps no breaker. So it refuses a Run whose policy has a tripwire.
    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
        without_breaker(pulse)
    }
}

pub(super) fn without_breaker(pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
    if pulse.tripwires.is_empty() { Ok(None) } else { Err("it keeps no breaker for the policy's tripwires".into()) }
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<G: Governor + ?Sized> Governor for $pointer<G> {
            async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError> {
                G::decide(self, request).await
            }

            async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
                G::pulse(self, pulse).await
            }
        }
    )*};
}

forward!(Arc, Box);
