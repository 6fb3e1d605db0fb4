//! Real agents go on after a denied tool call, and stop once, with the reason, when they must.

use std::{fs, io, path::PathBuf, process::Output};

use axum::{
    Router,
    body::Body,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::{
    desk::{Agent, Desk, TASK, WithAgent},
    play::shell,
};
use crate::programs::{exits, stdout};

const DENIED: &str = "touch forbidden";

fn policy(desk: &Desk) -> PathBuf {
    let named = [("Bash", "command"), ("bash", "command"), ("run_shell_command", "command"), ("exec_command", "cmd")];
    let rules =
        named.map(|(tool, key)| format!("[[tool]]\nnever = \"{tool}\"\narguments = {{ {key} = \"{DENIED}*\" }}\n"));
    fs::write(desk.at("policy.toml"), rules.concat()).unwrap();
    desk.at("policy.toml")
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn each_agent_runs_the_allowed_call_beside_a_denied_one_and_the_model_is_told_and_goes_on() {
    for agent in Agent::ALL {
        let desk = Desk::new();
        let turns = vec![vec![shell(DENIED), shell("touch beside")], vec![shell("touch after")]];
        let task = desk.model.play("deny", turns);
        let said = stdout(desk.live("bundle").arg("--policy").arg(policy(&desk)).agent(agent, &task));
        assert!(said.contains("Finished deny"), "{agent:?}: {said}");
        let paths: Vec<_> = desk.changes("bundle").iter().map(|change| change["path"].clone()).collect();
        assert_eq!(paths, ["after", "beside"], "{agent:?}");

        let last = desk.model.ledger().into_iter().rfind(|entry| entry.turn.is_some()).unwrap().body.to_string();
        assert!(last.contains(DENIED) && last.contains("was denied: never"), "{agent:?}");
        assert!(!last.contains("pvisor_denied"), "{agent:?}");
        assert_eq!(desk.totals(), desk.model.totals(), "{agent:?}");
        let denied = desk.query("SELECT is_error, arguments FROM tool_calls WHERE result LIKE '%was denied: never%'");
        assert!(denied.len() == 1 && denied[0]["is_error"] == true, "{agent:?}: {denied:?}");
        assert!(denied[0]["arguments"].to_string().contains(DENIED), "{agent:?}: {denied:?}");
        exits(0, desk.replay("again", "bundle").arg("--strict").agent(agent, &task));
    }
}

/// The agent and `run` each show the reason, and the review and the Dataset name the cause.
fn assert_stopped(desk: &Desk, (agent, output): (Agent, Output), cause: &str, reason: &str) {
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let (its_own, ours) = said.rsplit_once("the Run was cut short").unwrap_or_else(|| panic!("{agent:?}: {said}"));
    // A reply that is no stream has no place for an error, so its connection is broken.
    let is_shown =
        its_own.contains(reason) || (cause == "stream_cut" && its_own.contains("Connection to the API was lost"));
    assert!(is_shown && ours.contains(cause) && ours.contains(reason), "{agent:?}: {said}");
    assert!(stdout(&mut desk.review("bundle")).contains(&format!("cut short: {cause} (")), "{agent:?}");
    let review: Value = serde_json::from_str(&stdout(desk.review("bundle").arg("--json"))).unwrap();
    assert_eq!([&review["outcome"], &review["stop"]["cause"]], [cause, cause], "{agent:?}");
    stdout(desk.review("bundle").arg("--html").arg(desk.at("review.html")));
    assert!(fs::read_to_string(desk.at("review.html")).unwrap().contains(cause), "{agent:?}");
    assert_eq!(desk.query("SELECT outcome FROM runs WHERE outcome IS NOT NULL"), [json!({"outcome": cause})]);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn each_agent_is_stopped_with_the_reason_when_its_model_keeps_to_a_denied_call() {
    for agent in Agent::ALL {
        let desk = Desk::new();
        let task = desk.model.play("insist", vec![vec![shell(DENIED)]; 99]);
        let output = exits(1, desk.live("bundle").arg("--policy").arg(policy(&desk)).agent(agent, &task));
        assert_stopped(&desk, (agent, output), "tool_denied", "each of the last 10 replies");
        assert_eq!(desk.model.ledger().iter().filter(|entry| entry.turn.is_some()).count(), 10, "{agent:?}");
        assert!(desk.changes("bundle").is_empty(), "{agent:?}");
    }
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn each_agent_is_stopped_with_the_reason_when_its_budget_is_spent() {
    for agent in Agent::ALL {
        let desk = Desk::new();
        let output = exits(1, desk.live("bundle").args(["--budget-tokens", "3000"]).agent(agent, TASK));
        assert_stopped(&desk, (agent, output), "budget_spent", "the budget of 3000 tokens");
        let refused = desk.events("bundle", "model.exchange").into_iter().filter(|call| call["ending"] == "refused");
        // One of them may be for a title or a route.
        assert!(refused.count() <= 2, "{agent:?}");
    }
}

/// A provider whose every reply breaks off. Claude Code tries again without a stream, and Gemini CLI needs no router.
async fn cut(uri: Uri, request: String) -> Response {
    if request.contains(r#""stream":true"#) || uri.path().contains(":stream") {
        return ([("content-type", "text/event-stream")], "").into_response();
    }
    if uri.path().contains(":generate") {
        return StatusCode::BAD_REQUEST.into_response();
    }
    let rest = async {
        // The head has to go out first.
        tokio::task::yield_now().await;
        Err(io::Error::other("cut"))
    };
    Body::from_stream(stream::iter([Ok("{")]).chain(stream::once(rest))).into_response()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
async fn each_agent_is_stopped_with_the_reason_when_every_stream_is_cut() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(cut)).into_future());
    for agent in Agent::ALL {
        let desk = Desk::new();
        let mut run = desk.run("bundle");
        let output = exits(1, run.args(["--upstream", &url, "--capture"]).arg(desk.at("dataset")).agent(agent, TASK));
        assert_stopped(&desk, (agent, output), "stream_cut", "the reply was cut off");
        let exchanges = desk.events("bundle", "model.exchange");
        let paid = exchanges.iter().filter(|call| call["model"] == exchanges.last().unwrap()["model"]);
        assert!(paid.filter(|call| call["ending"] != "refused").count() <= 3, "{agent:?}");
    }
}
