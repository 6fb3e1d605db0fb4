//! Every route against every role, against no token, and against another tenant.

use bundle::{AttemptId, RunId};
use pvisor_core::governance::{
    Action, ActionRequest, Pulse, TripMode, TripScope,
    authority::{
        ApprovalState, Completion,
        TokenRole::{self, Admin, Approver, Runner, Viewer},
    },
};
use serde_json::{Value, json};

use super::{Office, tool};
use crate::harness::Answer;

const ROLES: [TokenRole; 4] = [Viewer, Runner, Approver, Admin];
const READERS: &[TokenRole] = &[Viewer, Approver, Admin];

/// Each route with a valid body, and who may call it. `{id}` is a pending request.
fn routes(run: RunId, attempt: AttemptId) -> [(&'static str, Value, &'static [TokenRole]); 13] {
    let scope = json!({ "run": run });
    [
        ("POST /govern", tool("plain"), &[Runner]),
        ("POST /runs", json!({"run_id": run, "attempt_id": attempt, "state": "ended"}), &[Runner]),
        ("GET /runs", json!({}), READERS),
        ("GET /approvals", json!({}), READERS),
        ("GET /approvals/{id}", json!({}), READERS),
        ("POST /approvals/{id}/approve", json!({}), &[Approver, Admin]),
        ("POST /approvals/{id}/deny", json!({}), &[Approver, Admin]),
        ("GET /breaker", json!({}), READERS),
        ("POST /breaker/trip", json!({"scope": scope, "mode": "end"}), &[Approver, Admin]),
        ("POST /breaker/reset", json!({ "scope": scope }), &[Admin]),
        ("GET /receipts", json!({}), READERS),
        ("POST /audit/verify", json!({}), READERS),
        ("GET /events", json!({}), READERS),
    ]
}

impl Office {
    async fn pending(&self) -> String {
        let fresh = ActionRequest::new(Action::tool("ask", json!({"nonce": RunId::generate()})));
        self.authority.decide(&fresh).await.unwrap().approval_id.unwrap()
    }

    async fn status(&self, headers: &[(&str, &str)], route: &str, body: &Value) -> u16 {
        self.open(route, headers, body.to_string()).await.status().as_u16()
    }
}

#[test]
fn the_table_has_every_route() {
    let source = include_str!("../../../src/governance/routes.rs");
    let mut served = Vec::new();
    for line in source.lines().filter_map(|line| line.trim().strip_prefix(".route(\"")) {
        let (path, handlers) = line.split_once('"').unwrap();
        let methods =
            ["get", "post", "put", "delete", "patch"].into_iter().filter(|verb| handlers.contains(&format!("{verb}(")));
        served.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    let mut listed = routes(RunId::generate(), AttemptId::generate()).map(|(route, ..)| route);
    served.sort();
    listed.sort();
    assert_eq!(served, listed);
}

#[tokio::test]
async fn each_route_serves_its_roles_and_does_nothing_for_the_others() {
    let office = Office::new().await;
    for role in ROLES {
        let bearer = format!("Bearer {}", office.token("acme", role).await);
        for (route, body, roles) in routes(RunId::generate(), AttemptId::generate()) {
            let route = route.replace("{id}", &office.pending().await);
            let before = office.authority.head().await.unwrap();
            let status = office.status(&[("authorization", &bearer)], &route, &body).await;
            assert_eq!(status, if roles.contains(&role) { 200 } else { 403 }, "{route} as {role:?}");
            assert!(status == 200 || office.authority.head().await.unwrap() == before, "{route} as {role:?}");
        }
    }
}

#[tokio::test]
async fn nothing_is_served_without_a_valid_token() {
    let office = Office::new().await;
    let (revoked, valid) = (office.token("acme", Admin).await, office.token("acme", Approver).await);
    office.authority.revoke_tokens("admin").await.unwrap();
    let gateway = pvisor_gateway::Gateway::new(crate::harness::always("x"));
    let values = [&revoked, &valid.replace("acme", "ops"), &valid[1..], gateway.token(), ""]
        .map(|token| format!("Bearer {token}"));
    let (id, basic) = (office.pending().await, format!("Basic {valid}"));
    let before = office.authority.head().await.unwrap();
    for (route, body, _) in routes(RunId::generate(), AttemptId::generate()) {
        let route = route.replace("{id}", &id);
        for value in values.iter().chain([&basic]) {
            assert_eq!(office.status(&[("authorization", value)], &route, &body).await, 401, "{route} with {value}");
        }
        let bare = Answer::of(office.open(&format!("{route}?token={valid}"), &[], body.to_string()).await).await;
        assert_eq!((bare.status, bare.headers["www-authenticate"].as_bytes()), (401, &b"Bearer"[..]), "{route}");
    }
    assert_eq!(office.authority.head().await.unwrap(), before);
}

#[tokio::test]
async fn no_role_of_another_tenant_sees_or_changes_anything() {
    let office = Office::new().await;
    let (acme, mut pulse) = (&office.authority, Pulse::new(RunId::generate(), AttemptId::generate()));
    pulse.task = Some("acme-secret".to_owned());
    acme.pulse(&pulse).await.unwrap();
    let id = office.pending().await;
    let unsure = async || Completion::Unknown(json!(1));
    acme.perform(&acme.gate(), "acme-secret", Action::tool("pay", json!({})), unsure).await.unwrap();
    acme.trip(TripScope::Run(pulse.run_id), TripMode::Pause, "acme-secret").await.unwrap();
    let viewer = office.token("acme", Viewer).await;
    let before = acme.head().await.unwrap();
    let reveals =
        |text: &str| ["acme-secret", &id, &before.hash.to_string()].iter().any(|secret| text.contains(secret));

    for (tenant, role) in ["other", "ops"].into_iter().flat_map(|tenant| ROLES.map(|role| (tenant, role))) {
        let token = office.token(tenant, role).await;
        for (route, body, roles) in routes(pulse.run_id, pulse.attempt_id) {
            let path = route.replace("{id}", &id);
            if route == "GET /events" && roles.contains(&role) {
                let own = acme.tenant(tenant).unwrap().audit(0, 999).await.unwrap();
                let mut events = office.follow(&token, Some(0)).await;
                for entry in own {
                    assert_eq!(events.next().await, Some(entry));
                }
                continue;
            }
            let answer = office.call(&token, &path, &body).await;
            let expected = if !roles.contains(&role) {
                403
            } else if route.contains("{id}") {
                404
            } else {
                200
            };
            assert_eq!(answer.status, expected, "{route} as {role:?} of {tenant}");
            assert!(expected == 404 || !reveals(&answer.text), "{route}: {}", answer.text);
            if roles == READERS && route != "GET /events" {
                assert!(
                    reveals(&office.call(&viewer, &path, &body).await.text),
                    "{route} shows its own tenant nothing"
                );
            }
        }
    }
    assert_eq!(acme.head().await.unwrap(), before);
    assert_eq!(acme.approval(&id).await.unwrap().state, ApprovalState::Pending);
    assert_eq!(acme.pulse(&pulse).await.unwrap().map(|trip| trip.mode), Some(TripMode::Pause));
    assert_eq!(acme.live_runs().await.unwrap().len(), 1);
}

#[tokio::test]
async fn an_agents_token_asks_for_its_own_run_and_can_do_nothing_else() {
    let (office, run) = (Office::new().await, RunId::generate());
    let agent = office.authority.issue_run_token("agent", run).await.unwrap();
    let id = office.ok(&agent, "POST /govern", tool("ask")).await["approval_id"].as_str().unwrap().to_owned();
    assert_eq!(office.authority.approval(&id).await.unwrap().run_id, Some(run));
    for (route, body, _) in &routes(run, AttemptId::generate())[1..] {
        assert_eq!(office.call(&agent, &route.replace("{id}", &id), body).await.status, 403, "{route}");
    }
    let mut request = tool("plain");
    request["run_id"] = json!(RunId::generate());
    assert_eq!(office.call(&agent, "POST /govern", request).await.status, 403);

    let mut request = tool("never");
    request["ruling"] = json!({"verdict": "allow", "rule": "my own", "policy": bundle::Digest::of(b"")});
    assert_eq!(office.ok(&agent, "POST /govern", request).await["answer"], "deny");
    let mut request = tool("never");
    request["times"] = json!(1000);
    assert_eq!(office.call(&agent, "POST /govern", &request).await.status, 403);
    office.ok(&office.token("acme", Runner).await, "POST /govern", request).await;
    office.authority.trip(TripScope::Run(run), TripMode::End, "").await.unwrap();
    assert_eq!(office.ok(&agent, "POST /govern", tool("plain")).await["cause"], "stopped");
}

#[tokio::test]
async fn a_requester_with_a_second_token_is_still_the_requester() {
    let office = Office::new().await;
    let issue = async |role| office.authority.issue_token("dana", role).await.unwrap();
    let id = office.ok(&issue(Runner).await, "POST /govern", tool("ask")).await["approval_id"].clone();
    let refusal =
        office.call(&issue(Admin).await, &format!("POST /approvals/{}/approve", id.as_str().unwrap()), "").await;
    assert_eq!((refusal.status, &refusal.json()["error"]["code"]), (403, &json!("same_approver")));
}

#[tokio::test]
async fn only_the_operators_admins_reach_everyone() {
    let office = Office::new().await;
    let (trip, reset) = (json!({"scope": "everyone", "mode": "pause"}), json!({"scope": "everyone"}));
    let (runner, operator) = (office.token("acme", Runner).await, office.token("ops", Admin).await);
    for (route, body, answer) in [("POST /breaker/trip", trip, "deny"), ("POST /breaker/reset", reset, "allow")] {
        for (tenant, role) in [("acme", Admin), ("ops", Approver)] {
            assert_eq!(office.call(&office.token(tenant, role).await, route, &body).await.status, 403);
        }
        assert_ne!(office.ok(&runner, "POST /govern", tool("plain")).await["answer"], answer);
        office.ok(&operator, route, &body).await;
        assert_eq!(office.ok(&runner, "POST /govern", tool("plain")).await["answer"], answer);
    }
}
