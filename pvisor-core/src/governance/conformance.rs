//! Checks that a [`Governor`] keeps its contract. Call [`governor`] from your own tests.

use std::time::Duration;

use async_trait::async_trait;
use bundle::{AttemptId, RunId};
use serde_json::json;

use super::{Action, ActionKind, Answer, Cause, Decision, Governor, Pulse, Request, TripMode, TripScope};
use crate::policy::{ActionRule, Policy, Rulebook};

/// The human side of the governor under test.
#[async_trait]
pub trait Operator: Send + Sync {
    /// Approves or denies a pending request, as someone other than the requester.
    async fn rule_on(&self, approval: &str, approve: bool);

    /// Trips the breaker, or with `None` resets it.
    async fn set_breaker(&self, scope: TripScope, mode: Option<TripMode>);
}

#[cfg(feature = "governance")]
#[async_trait]
impl Operator for super::Authority {
    async fn rule_on(&self, approval: &str, approve: bool) {
        let ruled = if approve { self.approve(approval, "").await } else { self.deny(approval, "").await };
        ruled.expect("deciding a request");
    }

    async fn set_breaker(&self, scope: TripScope, mode: Option<TripMode>) {
        match mode {
            Some(mode) => drop(self.trip(scope, mode, "a check").await.expect("tripping the breaker")),
            None => drop(self.reset(scope, "a check").await.expect("resetting the breaker")),
        }
    }
}

/// Checks a governor whose own policy allows every tool. It panics with a description of the first breach.
pub async fn governor(governor: &dyn Governor, operator: &dyn Operator) {
    let run = RunId::generate();
    let policy =
        Policy::new().rule(ActionRule::ask(ActionKind::Tool, "ask")).rule(ActionRule::never(ActionKind::Tool, "never"));
    let under = |policy: &Policy, tool: &str, amount: u32| {
        let action = Action::tool(tool, json!({"amount": amount}));
        let ruling = Rulebook::new(policy).expect("compiling the rules").decide(&action);
        Request { run: Some(run), ruling: Some(ruling), ..Request::new(action) }
    };
    let request = |tool, amount| under(&policy, tool, amount);
    let expect = async |request: &Request, answer: Answer, cause: Cause, when: &str| -> Decision {
        let decision = governor.decide(request).await.expect("deciding an action");
        assert_eq!((decision.answer, decision.cause), (answer, cause), "{when}: {}", decision.reason);
        decision
    };
    let open = async |request: Request| {
        let approval =
            expect(&request, Answer::Pending, Cause::Approval, "an action that needs approval").await.approval;
        (approval.clone().expect("a pending answer must name its approval"), Request { approval, ..request })
    };

    expect(&request("plain", 1), Answer::Allow, Cause::Rule, "an action that no rule is about").await;
    expect(&request("never", 1), Answer::Deny, Cause::Rule, "an action that the Run's policy forbids").await;

    let (id, waiting) = open(request("ask", 1)).await;
    let again = expect(&waiting, Answer::Pending, Cause::Approval, "an undecided request").await;
    assert_eq!(again.approval.as_ref(), Some(&id), "asking again must not open another request");
    expect(&request("plain", 1), Answer::Allow, Cause::Rule, "another action while one waits").await;
    operator.rule_on(&id, true).await;
    let other = Request { approval: Some(id), ..request("ask", 2) };
    let decision = governor.decide(&other).await.expect("deciding an action");
    assert_ne!(decision.answer, Answer::Allow, "an approval must hold for its exact action only");
    expect(&waiting, Answer::Allow, Cause::Approval, "an approved request").await;
    let decision = governor.decide(&waiting).await.expect("deciding an action");
    assert_ne!(decision.answer, Answer::Allow, "an approval must hold once only");

    let (id, waiting) = open(request("ask", 3)).await;
    operator.rule_on(&id, false).await;
    expect(&waiting, Answer::Deny, Cause::Approval, "a denied request").await;

    let (_, waiting) = open(under(&policy.clone().approval_time(Duration::from_millis(50)), "ask", 4)).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    expect(&waiting, Answer::Deny, Cause::Expired, "a request that nobody decided in time").await;

    let tripped = async |pulse: &Pulse| governor.pulse(pulse).await.expect("a pulse").map(|trip| trip.mode);
    let [own, stranger] = [run, RunId::generate()].map(|run| Pulse::new(run, AttemptId::generate()));
    let delegate = Pulse { parents: vec![run], ..Pulse::new(RunId::generate(), AttemptId::generate()) };
    for (scope, mode, cause) in
        [(TripScope::Run(run), TripMode::Pause, Cause::Paused), (TripScope::Tenant, TripMode::End, Cause::Stopped)]
    {
        assert_eq!(tripped(&own).await, None, "no trip covers the Run yet");
        operator.set_breaker(scope, Some(mode)).await;
        assert_eq!(tripped(&own).await, Some(mode), "a trip of {scope} must reach the Run");
        assert_eq!(tripped(&delegate).await, Some(mode), "a trip of {scope} must reach the Run's delegates");
        assert_eq!(
            tripped(&stranger).await.is_some(),
            scope == TripScope::Tenant,
            "what a trip of {scope} does to another Run"
        );
        expect(&request("plain", 1), Answer::Deny, cause, "an action under a tripped breaker").await;
        operator.set_breaker(scope, None).await;
        expect(&request("plain", 1), Answer::Allow, Cause::Rule, "an action after a reset").await;
    }
}
