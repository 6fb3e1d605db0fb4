//! The routes' own client.

use pvisor_core::{
    Error, Outcome, Run, conformance,
    governance::{Action, Cause, Gate, Governor, Pulse, authority::TokenRole},
    policy::Policy,
};
use pvisor_gateway::governance::RemoteGovernor;
use serde_json::json;

use super::Office;
use crate::harness::{Provider, soon};

impl Office {
    async fn remote(&self, role: TokenRole) -> RemoteGovernor {
        RemoteGovernor::new(&self.url(), self.token("acme", role).await).unwrap()
    }
}

#[tokio::test]
async fn it_conforms() {
    let office = Office::new().await;
    office.authority.set_policy(&Policy::new()).unwrap();
    conformance::governor(&office.remote(TokenRole::Runner).await, &office.authority).await;
}

#[tokio::test]
async fn a_run_is_listed_and_ended_through_the_routes() {
    let office = Office::new().await;
    let approver = office.token("acme", TokenRole::Approver).await;
    let run = Run::builder(office.folder.path().join("bundle")).governor(office.remote(TokenRole::Runner).await);
    let attempt = run.start().await.unwrap();
    let mut sleeper = attempt.command("sleep").arg("1000").spawn().await.unwrap();
    let run = office.ok(&approver, "GET /runs", "").await["runs"][0]["run_id"].clone();
    office.ok(&approver, "POST /breaker/trip", json!({"scope": {"run": run}, "mode": "end"})).await;
    assert!(!soon(sleeper.wait()).await.unwrap().success());
    assert!(matches!(attempt.command("true").status().await, Err(Error::Denied(_))));
    assert_eq!(attempt.finish(Outcome::Succeeded).await.unwrap().outcome(), Outcome::Cancelled);
    assert_eq!(office.ok(&approver, "GET /runs", "").await, json!({"runs": []}));
}

#[tokio::test]
async fn whatever_is_not_a_decision_is_a_denial() {
    let check = async |governor| {
        let denial = Gate::default().governor(governor).check(Action::tool("plain", json!({}))).await.unwrap_err();
        assert_eq!(denial.cause(), Cause::Unreachable, "{denial}");
        denial.to_string()
    };
    let mut office = Office::new().await;
    assert!(check(office.remote(TokenRole::Viewer).await).await.contains("403"));
    assert!(check(RemoteGovernor::new(&office.url(), "wrong").unwrap()).await.contains("401"));
    let runner = office.remote(TokenRole::Runner).await;
    office.server.abort();
    (&mut office.server).await.unwrap_err();
    check(runner).await;

    let server = Provider::new().await;
    let allow = r#"{"answer": "allow", "cause": "rule", "reason": ""}"#;
    for (status, body) in [(200, "<html>"), (200, r#"{"answer": "sure"}"#), (500, allow), (302, allow)] {
        let answering = async { server.next().await.reply(status, "", body.as_bytes()).await };
        tokio::join!(check(RemoteGovernor::new(&server.url(), "token").unwrap()), answering);
    }
}

#[tokio::test]
async fn a_reply_that_says_nothing_of_the_breaker_is_no_answer_to_a_pulse() {
    let (server, pulse) = (Provider::new().await, Pulse::new(bundle::RunId::generate(), bundle::AttemptId::generate()));
    for (body, is_answer) in [(r#"{"trip": null}"#, true), ("{}", false), ("null", false)] {
        let governor = RemoteGovernor::new(&server.url(), "token").unwrap();
        let answering = async { server.next().await.reply(200, "", body.as_bytes()).await };
        assert_eq!(tokio::join!(governor.pulse(&pulse), answering).0.is_ok(), is_answer, "{body}");
    }
}
