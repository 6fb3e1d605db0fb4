//! The governor that is one closure.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use bundle::{BoxError, Digest, RunId, Timestamp};
use tokio::task::JoinSet;

use super::{ActionRequest, Answer, Decision, Governor, Pulse, RunState, Trip, governor::without_breaker, lock};
use crate::policy::Verdict;

/// A governor that puts each action whose rule says *ask* to a closure, and leaves the others to the Run's rules.
///
/// The closure is called once for each such action, on a task of its own, and may wait for a person. Its
/// [`Decision::allow`] lets the action through once. Any other answer denies it, with the reason given. Its future is
/// dropped when the policy's [`approval_timeout`](crate::policy::Policy::approval_timeout) runs out, and when the Run's
/// Attempt ends.
///
/// It stores nothing and keeps no breaker. It knows no names either, so where the request's
/// [`ruling`](ActionRequest::ruling) demands another approver, the closure has to see to that.
///
/// ```
/// use pvisor_core::{
///     governance::{Action, ActionKind, Decision, Gate, ask_with},
///     policy::{ActionRule, Policy},
/// };
///
/// # async fn confirm(_: &str) -> bool { true }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let governor = ask_with(async |request| match confirm(&format!("Allow {}?", request.action)).await {
///     true => Decision::allow("the user agreed"),
///     false => Decision::deny("the user declined"),
/// });
/// let gate = Gate::new(&Policy::new().rule(ActionRule::ask(ActionKind::Tool, "deploy")))?.governor(governor);
/// gate.check(Action::tool("deploy", serde_json::json!({}))).await?;
/// # Ok(()) }
/// ```
///
/// An `async` closure cannot lend what it captures to its task. To pass questions to a user interface, clone the
/// channel into each future:
///
/// ```
/// use pvisor_core::governance::{ActionRequest, Decision, ask_with};
/// use tokio::sync::{mpsc, oneshot};
///
/// let (questions, for_the_interface) = mpsc::unbounded_channel::<(ActionRequest, oneshot::Sender<Decision>)>();
/// let governor = ask_with(move |request| {
///     let questions = questions.clone();
///     async move {
///         let (reply, answer) = oneshot::channel();
///         questions.send((request, reply)).ok();
///         answer.await.unwrap_or_else(|_| Decision::deny("nobody answered"))
///     }
/// });
/// ```
pub fn ask_with<F, A>(ask: F) -> impl Governor
where
    F: Fn(ActionRequest) -> A + Send + Sync + 'static,
    A: Future<Output = Decision> + Send + 'static,
{
    Asking { ask, asked: AtomicU64::new(0), open: Mutex::default() }
}

struct Asking<F> {
    ask: F,
    asked: AtomicU64,
    open: Mutex<HashMap<String, Question>>,
}

struct Question {
    about: (Digest, Option<RunId>),
    /// One task, which ends with the set. It gives nothing if the time runs out.
    answer: JoinSet<Option<Decision>>,
    forget_at: Timestamp,
}

impl<F> Asking<F> {
    /// The state of the question that the request names, if that is open and about this very action.
    fn follow_up(&self, request: &ActionRequest) -> Option<Result<Decision, BoxError>> {
        let (id, mut open) = (request.approval_id.as_ref()?, lock(&self.open));
        let question = open.get_mut(id).filter(|open| open.about == (request.action.digest(), request.run_id))?;
        let Some(answer) = question.answer.try_join_next() else {
            return Some(Ok(Decision::pending(id, request.rule())));
        };
        open.remove(id);
        let decision = answer.map(|answer| match answer {
            Some(Decision { answer: Answer::Allow, reason, .. }) => Decision::approved(reason),
            Some(Decision { reason, .. }) => Decision::declined(reason),
            None => Decision::expired(request.rule()),
        });
        Some(decision.map(|decision| decision.approval_id(id)).map_err(Into::into))
    }
}

#[async_trait]
impl<F, A> Governor for Asking<F>
where
    F: Fn(ActionRequest) -> A + Send + Sync + 'static,
    A: Future<Output = Decision> + Send + 'static,
{
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError> {
        match request.verdict() {
            Verdict::Allow => return Ok(Decision::allow(request.rule())),
            Verdict::Never => return Ok(Decision::deny(request.rule())),
            Verdict::Ask => {}
        }
        if let Some(decision) = self.follow_up(request) {
            return decision;
        }
        let id = self.asked.fetch_add(1, Ordering::Relaxed).to_string();
        let (now, time, mut answer) = (Timestamp::now(), request.approval_timeout(), JoinSet::new());
        let asked = (self.ask)(ActionRequest { approval_id: Some(id.clone()), ..request.clone() });
        answer.spawn(async move { tokio::time::timeout(time, asked).await.ok() });

        let mut open = lock(&self.open);
        // Nobody comes back for the answer to a check that was dropped.
        open.retain(|_, question| question.forget_at > now);
        let forget_at = now + time + Duration::from_mins(1);
        open.insert(id.clone(), Question { about: (request.action.digest(), request.run_id), answer, forget_at });
        Ok(Decision::pending(id, request.rule()))
    }

    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
        if pulse.state == RunState::Ended {
            lock(&self.open).retain(|_, question| question.about.1 != Some(pulse.run_id));
        }
        without_breaker(pulse)
    }
}
