//! The governance routes, mounted in a server of the test's own.

mod access;
mod events;
mod remote;

use std::net::SocketAddr;

use http::{Request, Response};
use pvisor_core::{
    governance::{
        ActionKind,
        authority::{Authority, TokenRole},
    },
    policy::{ActionRule, Policy},
};
use pvisor_gateway::{
    Body,
    governance::{Routes, axum},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Answer, send};

/// An authority that asks about the tool `ask` and forbids the tool `never`, with its routes under `/pvisor`.
pub(crate) struct Office {
    /// The tenant `acme`.
    pub(crate) authority: Authority,
    address: SocketAddr,
    server: tokio::task::JoinHandle<std::io::Result<()>>,
    pub(crate) folder: TempDir,
}

impl Office {
    pub(crate) async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::open(folder.path().join("governance.db")).await.unwrap();
        let ask = ActionRule::ask(ActionKind::Tool, "ask").other_approver();
        authority.set_policy(&Policy::new().rule(ask).rule(ActionRule::never(ActionKind::Tool, "never"))).unwrap();
        let app = axum::Router::new().nest("/pvisor", Routes::new(authority.clone()).operator("ops").into_router());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let server = tokio::spawn(axum::serve(listener, app).into_future());
        Self { authority: authority.tenant("acme").unwrap(), address, server, folder }
    }

    fn url(&self) -> String {
        format!("http://{}/pvisor", self.address)
    }

    /// Its holder is named for its role.
    async fn token(&self, tenant: &str, role: TokenRole) -> String {
        self.authority.tenant(tenant).unwrap().issue_token(&format!("{role:?}").to_lowercase(), role).await.unwrap()
    }

    /// `route` is a method and a path.
    async fn open(&self, route: &str, headers: &[(&str, &str)], body: String) -> Response<Body> {
        let (method, path) = route.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("/pvisor{path}"));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        send(self.address, request.body(body.into()).unwrap()).await
    }

    async fn call(&self, token: &str, route: &str, body: impl ToString) -> Answer {
        Answer::of(self.open(route, &[("authorization", &format!("Bearer {token}"))], body.to_string()).await).await
    }

    async fn ok(&self, token: &str, route: &str, body: impl ToString) -> Value {
        let answer = self.call(token, route, body).await;
        assert_eq!(answer.status, 200, "{route}: {}", answer.text);
        answer.json()
    }
}

fn tool(name: &str) -> Value {
    json!({"action": {"kind": "tool", "name": name, "arguments": {"amount": 1}, "tool_call_id": "call_1"}})
}

#[tokio::test]
async fn another_process_asks_waits_and_is_let_through_once() {
    let office = Office::new().await;
    let (runner, approver) =
        (office.token("acme", TokenRole::Runner).await, office.token("acme", TokenRole::Approver).await);
    let govern = async |request: &Value| office.ok(&runner, "POST /govern", request).await;
    assert_eq!(
        govern(&tool("plain")).await,
        json!({"answer": "allow", "cause": "rule", "reason": "default allow tool"})
    );
    assert_eq!(govern(&tool("never")).await, json!({"answer": "deny", "cause": "rule", "reason": "never tool never"}));

    let mut request = tool("ask");
    request["approval_id"] = govern(&request).await["approval_id"].clone();
    assert_eq!(govern(&request).await["answer"], "pending");
    let listed = &office.ok(&approver, "GET /approvals", "").await["approvals"][0];
    assert_eq!((&listed["id"], &listed["action"]), (&request["approval_id"], &request["action"]));
    let id = listed["id"].as_str().unwrap();
    office.ok(&approver, &format!("POST /approvals/{id}/approve"), json!({"note": "fine"})).await;
    assert_eq!(govern(&request).await["reason"], "approver approved it: fine");
    assert_eq!(govern(&request).await["answer"], "pending");

    let head = office.ok(&approver, "POST /audit/verify", "").await["head"].clone();
    assert_eq!(office.ok(&approver, "POST /audit/verify", json!({ "head": head })).await["fault"], Value::Null);
    let beyond = json!({"head": {"seq": 99, "hash": head["hash"]}});
    assert_eq!(office.ok(&approver, "POST /audit/verify", beyond).await["fault"]["type"], "cut");
}

#[tokio::test]
async fn of_two_approvers_who_race_one_gets_a_conflict() {
    let office = Office::new().await;
    let runner = office.token("acme", TokenRole::Runner).await;
    let (approver, admin) =
        (office.token("acme", TokenRole::Approver).await, office.token("acme", TokenRole::Admin).await);
    for _ in 0..10 {
        let mut request = tool("ask");
        request["approval_id"] = office.ok(&runner, "POST /govern", &request).await["approval_id"].clone();
        let [approve, deny] = ["approve", "deny"]
            .map(|verb| format!("POST /approvals/{}/{verb}", request["approval_id"].as_str().unwrap()));
        let (approved, denied) = tokio::join!(office.call(&approver, &approve, ""), office.call(&admin, &deny, ""));
        let answer = office.ok(&runner, "POST /govern", &request).await["answer"].clone();
        let outcome = (approved.status, denied.status, answer.as_str().unwrap());
        assert!(matches!(outcome, (200, 409, "allow") | (409, 200, "deny")), "{outcome:?}");
    }
}

#[tokio::test]
async fn a_bad_request_gets_an_error_that_names_its_cause_and_leaves_no_entry() {
    let office = Office::new().await;
    let (runner, admin) = (office.token("acme", TokenRole::Runner).await, office.token("acme", TokenRole::Admin).await);
    let with = |key: &str, value: Value| {
        let mut request = tool("plain");
        request[key] = value;
        request.to_string()
    };
    let tenant_wide = json!([{"threshold": {"denials": 1}, "within": null, "mode": "end", "whole_tenant": true}]);
    let before = office.authority.head().await.unwrap();
    for (token, route, body, status, cause) in [
        (&runner, "POST /govern", "{".to_owned(), 400, "EOF"),
        (&runner, "POST /govern", String::new(), 400, "missing field `action`"),
        (
            &runner,
            "POST /govern",
            with("action", json!({"kind": "spell", "name": "x"})),
            400,
            "unknown variant `spell`",
        ),
        (&runner, "POST /govern", with("tenant", json!("other")), 400, "unknown field `tenant`"),
        (&runner, "POST /govern", with("times", json!(5)), 400, "only a refusal"),
        (&runner, "POST /govern", with("tripwires", tenant_wide), 400, "for itself alone"),
        (&runner, "POST /govern", " ".repeat((16 << 20) + 1), 413, "the body is over"),
        (&admin, "POST /breaker/trip", json!({"scope": "tenant"}).to_string(), 400, "missing field `mode`"),
        (&admin, "POST /approvals/nothing/deny", String::new(), 404, "no request"),
        (&admin, "GET /approvals/a%00b", String::new(), 400, "control characters"),
    ] {
        let answer = office.call(token, route, body).await;
        assert!(
            answer.status == status && answer.json()["error"]["message"].as_str().unwrap().contains(cause),
            "{answer:?}"
        );
    }
    assert_eq!(office.authority.head().await.unwrap(), before);
}
