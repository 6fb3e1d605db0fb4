//! Requests for approval.

use std::time::Duration;

use bundle::RunId;
use pvisor_core::{
    governance::{
        Action, ActionKind, ActionRequest, Answer, Cause, Gate, GovernanceError,
        authority::{ApprovalState, AuditEvent, Authority},
    },
    policy::{ActionRule, Policy},
};
use serde_json::json;

use super::{events, found, next_request, policy, request, tool};

/// Opens a request, and gives its id and the request that asks after it.
async fn open(authority: &Authority, mut request: ActionRequest) -> (String, ActionRequest) {
    request.approval_id = authority.decide(&request).await.unwrap().approval_id;
    (request.approval_id.clone().unwrap(), request)
}

on_both_stores! {
    async fn only_the_action_that_asks_waits_and_it_hears_the_approvers_words(database) {
        let (host, approver) = (database.open().await, database.open().await.actor("on-call").unwrap());
        let gate = host.gate();
        let (denied, ()) = tokio::join!(gate.check(tool("ask")), async {
            let request = next_request(&approver).await;
            assert_eq!((&request.action, &*request.requester, &*request.rule), (&tool("ask"), "host", "ask tool ask"));
            gate.check(tool("plain")).await.unwrap();
            approver.deny(&request.id, "not on a Friday").await.unwrap();
        });
        assert_eq!(denied.unwrap_err().to_string(), "the tool `ask` was denied: on-call denied it: not on a Friday");
        let (allowed, _) =
            tokio::join!(gate.check(tool("ask")), async { approver.approve(&next_request(&approver).await.id, "").await });
        allowed.unwrap();
    }

    async fn a_request_outlives_every_process_that_knew_of_it(database) {
        let (id, _) = open(&database.open().await, request("ask")).await;
        assert_eq!(open(&database.open().await, request("ask")).await.0, id);
        database.open().await.approve(&id, "").await.unwrap();
        database.open().await.gate().check(tool("ask")).await.unwrap();
        assert_eq!(database.open().await.approval(&id).await.unwrap().state, ApprovalState::Used);
    }

    async fn an_approval_holds_for_one_action_requester_run_and_policy(database) {
        let authority = database.open().await;
        let (id, approved) = open(&authority, ActionRequest::new(Action::tool("ask", json!({"amount": 1})))).await;
        authority.approve(&id, "").await.unwrap();
        let (mut other_amount, mut other_run) = (approved.clone(), approved.clone());
        other_amount.action.arguments["amount"] = 1000.into();
        other_run.run_id = Some(RunId::generate());
        let other_policy = database.open().await;
        other_policy.set_policy(&policy().rule(ActionRule::never(ActionKind::Tool, "more"))).unwrap();
        for (asker, request) in [
            (&authority, &other_amount),
            (&authority, &other_run),
            (&authority.actor("another").unwrap(), &approved),
            (&authority.tenant("another").unwrap(), &approved),
            (&other_policy, &approved),
        ] {
            let decision = asker.decide(request).await.unwrap();
            assert!(decision.answer == Answer::Pending && decision.approval_id != approved.approval_id, "{request:?}");
        }
        assert_eq!(authority.decide(&approved).await.unwrap().answer, Answer::Allow);
    }

    async fn of_two_approvers_who_race_exactly_one_decides(database) {
        let host = database.open().await;
        let (one, other) = (database.open().await.actor("one").unwrap(), database.open().await.actor("other").unwrap());
        for round in 0..20 {
            let (id, waiting) = open(&host, request("ask")).await;
            let (approved, denied) = match round % 2 {
                0 => tokio::join!(one.approve(&id, ""), other.deny(&id, "")),
                _ => {
                    let (denied, approved) = tokio::join!(other.deny(&id, ""), one.approve(&id, ""));
                    (approved, denied)
                }
            };
            let expected = match (approved, denied) {
                (Ok(_), Err(GovernanceError::AlreadyDecided { .. })) => Answer::Allow,
                (Err(GovernanceError::AlreadyDecided { .. }), Ok(_)) => Answer::Deny,
                both => panic!("{both:?}"),
            };
            assert_eq!(host.decide(&waiting).await.unwrap().answer, expected);
        }
        assert_eq!(events(&host).await.iter().filter(|event| matches!(event, AuditEvent::Approval { .. })).count(), 20);
    }

    async fn of_two_hosts_that_race_for_one_approval_exactly_one_goes_ahead(database) {
        let (one, other) = (database.open().await, database.open().await);
        for _ in 0..10 {
            let (id, waiting) = open(&one, request("ask")).await;
            one.approve(&id, "").await.unwrap();
            let (first, second) = tokio::join!(one.decide(&waiting), other.decide(&waiting));
            let answers = [first.unwrap().answer, second.unwrap().answer];
            assert!(answers.contains(&Answer::Allow) && answers.contains(&Answer::Pending), "{answers:?}");
        }
    }

    async fn a_request_expires_into_a_denial_that_nobody_can_approve(database) {
        let authority = database.open().await;
        authority.set_policy(&policy().approval_timeout(Duration::from_millis(30))).unwrap();
        assert_eq!(authority.gate().check(tool("ask")).await.unwrap_err().cause(), Cause::Expired);
        let (id, waiting) = open(&authority, request("ask")).await;
        tokio::time::sleep(Duration::from_millis(40)).await;
        assert!(matches!(authority.approve(&id, "").await, Err(GovernanceError::AlreadyDecided { state, .. }) if state == "expired"));
        assert_eq!(authority.decide(&waiting).await.unwrap().cause, Cause::Expired);
        assert!(authority.pending_approvals().await.unwrap().is_empty());
    }

    async fn a_run_that_floods_its_approvers_is_denied_and_no_other_is(database) {
        let (authority, flooder) = (database.open().await, RunId::generate());
        let ask = async |run, number: u32| {
            let mut request = ActionRequest::new(Action::tool("ask", json!({ "number": number })));
            request.run_id = Some(run);
            authority.decide(&request).await.unwrap()
        };
        let opened = futures::future::join_all((0..100).map(|number| ask(flooder, number))).await;
        assert!(opened.iter().all(|decision| decision.answer == Answer::Pending));
        let refused = ask(flooder, 100).await;
        assert!(refused.answer == Answer::Deny && refused.reason.contains("100 open requests"), "{refused:?}");
        assert_eq!(ask(flooder, 0).await, opened[0]);
        assert_eq!(ask(RunId::generate(), 100).await.answer, Answer::Pending);
        authority.deny(opened[0].approval_id.as_ref().unwrap(), "").await.unwrap();
        assert_eq!(ask(flooder, 100).await.answer, Answer::Pending);
    }

    async fn a_grant_that_expires_while_its_action_waits_denies_it(database) {
        let authority = database.open().await;
        let rule = ActionRule::ask(ActionKind::Tool, "brief").expires(bundle::Timestamp::now() + Duration::from_millis(300));
        let gate = Gate::new(&Policy::new().rule(rule)).unwrap().governor(authority);
        let denial = found(async || gate.check(tool("brief")).await.err()).await;
        assert_eq!(denial.reason(), "expired: ask tool brief");
    }

    async fn either_policy_can_demand_an_approver_other_than_the_requester(database) {
        let requester = database.open().await.actor("dana").unwrap();
        let (plain, _) = open(&requester, request("ask")).await;
        requester.approve(&plain, "").await.unwrap();

        let strict = Policy::new().rule(ActionRule::ask(ActionKind::Tool, "pay").other_approver());
        for (governors, runs) in [(&strict, &Policy::new()), (&Policy::new(), &strict)] {
            requester.set_policy(governors).unwrap();
            let gate = Gate::new(runs).unwrap().governor(requester.clone());
            let (allowed, ()) = tokio::join!(gate.check(tool("pay")), async {
                let id = next_request(&requester).await.id;
                assert!(matches!(requester.approve(&id, "").await, Err(GovernanceError::SameApprover { .. })));
                requester.actor("sam").unwrap().approve(&id, "").await.unwrap();
            });
            allowed.unwrap();
        }
    }

    async fn a_requester_cannot_lengthen_the_time_of_a_request_that_the_governor_demands(database) {
        let authority = database.open().await;
        let patient = Policy::new().rule(ActionRule::ask(ActionKind::Tool, "own")).approval_timeout(Duration::from_secs(86_400));
        for (name, seconds) in [("ask", 900), ("own", 86_400)] {
            let mut request = request(name);
            request.ruling = Some(pvisor_core::policy::Rulebook::new(&patient).unwrap().decide(&request.action));
            let opened = authority.approval(&open(&authority, request).await.0).await.unwrap();
            assert_eq!(opened.expires_at, opened.requested_at + Duration::from_secs(seconds), "{name}");
        }
    }
}
