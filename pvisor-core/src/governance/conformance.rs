//! The check of a [`Governor`], which the crate's `conformance` module exports.

use std::time::Duration;

use async_trait::async_trait;
use bundle::{AttemptId, RunId};
use serde_json::json;

use super::{
    Action, ActionKind, ActionRequest, Answer, Cause, Decision, Governor, Pulse, TripMode, TripScope, Tripwire,
};
use crate::policy::{ActionRule, Policy, Rulebook};

/// The human side of the governor that [`governor`] checks. An `Authority` is its own.
#[async_trait]
pub trait Operator: Send + Sync {
    /// Approves or denies a pending request, as someone other than the requester.
    async fn rule_on(&self, approval_id: &str, approve: bool);

    /// Trips the breaker, or with `None` resets it, and returns `true`.
    ///
    /// The default returns `false`, for a governor that keeps no breaker.
    async fn set_breaker(&self, _scope: TripScope, _mode: Option<TripMode>) -> bool {
        false
    }
}

#[cfg(feature = "governance")]
#[async_trait]
impl Operator for super::authority::Authority {
    async fn rule_on(&self, approval_id: &str, approve: bool) {
        let ruled = if approve { self.approve(approval_id, "").await } else { self.deny(approval_id, "").await };
        ruled.expect("deciding a request");
    }

    async fn set_breaker(&self, scope: TripScope, mode: Option<TripMode>) -> bool {
        match mode {
            Some(mode) => drop(self.trip(scope, mode, "a check").await.expect("tripping the breaker")),
            None => drop(self.reset(scope, "a check").await.expect("resetting the breaker")),
        }
        true
    }
}

/// Checks a [`Governor`] whose own policy allows every tool. It panics with a description of the first breach.
pub async fn governor(governor: &dyn Governor, operator: &dyn Operator) {
    let run_id = RunId::generate();
    let policy =
        Policy::new().rule(ActionRule::ask(ActionKind::Tool, "ask")).rule(ActionRule::never(ActionKind::Tool, "never"));
    let under = |policy: &Policy, tool: &str, amount: u32| {
        let action = Action::tool(tool, json!({"amount": amount}));
        let ruling = Rulebook::new(policy).expect("compiling the rules").decide(&action);
        ActionRequest { run_id: Some(run_id), ruling: Some(ruling), ..ActionRequest::new(action) }
    };
    let request = |tool, amount| under(&policy, tool, amount);
    let expect = async |request: &ActionRequest, answer: Answer, cause: Cause, when: &str| -> Decision {
        let decision = governor.decide(request).await.expect("deciding an action");
        assert_eq!((decision.answer, decision.cause), (answer, cause), "{when}: {}", decision.reason);
        decision
    };
    // An approver's word may take a moment to reach the governor.
    let settled = async |request: &ActionRequest, answer: Answer, when: &str| {
        for _ in 0..3000 {
            let decision = governor.decide(request).await.expect("deciding an action");
            if decision.answer != Answer::Pending {
                return assert_eq!(
                    (decision.answer, decision.cause),
                    (answer, Cause::Approval),
                    "{when}: {}",
                    decision.reason
                );
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{when} is still pending");
    };
    let open = async |request: ActionRequest| {
        let approval_id =
            expect(&request, Answer::Pending, Cause::Approval, "an action that needs approval").await.approval_id;
        (
            approval_id.clone().expect("a pending answer must name its approval"),
            ActionRequest { approval_id, ..request },
        )
    };

    expect(&request("plain", 1), Answer::Allow, Cause::Rule, "an action that no rule is about").await;
    expect(&request("never", 1), Answer::Deny, Cause::Rule, "an action that the Run's policy forbids").await;

    let (id, waiting) = open(request("ask", 1)).await;
    let again = expect(&waiting, Answer::Pending, Cause::Approval, "an undecided request").await;
    assert_eq!(again.approval_id.as_ref(), Some(&id), "asking again must not open another request");
    expect(&request("plain", 1), Answer::Allow, Cause::Rule, "another action while one waits").await;
    operator.rule_on(&id, true).await;
    let other = ActionRequest { approval_id: Some(id), ..request("ask", 2) };
    let decision = governor.decide(&other).await.expect("deciding an action");
    assert_ne!(decision.answer, Answer::Allow, "an approval must hold for its exact action only");
    settled(&waiting, Answer::Allow, "an approved request").await;
    let decision = governor.decide(&waiting).await.expect("deciding an action");
    assert_ne!(decision.answer, Answer::Allow, "an approval must hold once only");

    let (id, waiting) = open(request("ask", 3)).await;
    operator.rule_on(&id, false).await;
    settled(&waiting, Answer::Deny, "a denied request").await;

    let (_, waiting) = open(under(&policy.clone().approval_timeout(Duration::from_millis(50)), "ask", 4)).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    // It may stay pending, since the gate holds the time too.
    let decision = governor.decide(&waiting).await.expect("deciding an action");
    assert_ne!(decision.answer, Answer::Allow, "a request that nobody decided in time");

    let tripped = async |pulse: &Pulse| governor.pulse(pulse).await.expect("a pulse").map(|trip| trip.mode);
    let [own, stranger] = [run_id, RunId::generate()].map(|run_id| Pulse::new(run_id, AttemptId::generate()));
    let delegate = Pulse { parents: vec![run_id], ..Pulse::new(RunId::generate(), AttemptId::generate()) };
    for (scope, mode, cause) in
        [(TripScope::Run(run_id), TripMode::Pause, Cause::Paused), (TripScope::Tenant, TripMode::End, Cause::Stopped)]
    {
        assert_eq!(tripped(&own).await, None, "no trip covers the Run yet");
        if !operator.set_breaker(scope, Some(mode)).await {
            let wired = Pulse { tripwires: vec![Tripwire::tokens(1)], ..own };
            return assert!(
                governor.pulse(&wired).await.is_err(),
                "a governor without a breaker must refuse tripwires"
            );
        }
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
