//! Nothing leaves a Run through its model, its record or its replay that the host has not let out.

use std::{
    fs,
    io::Read,
    net::TcpListener,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    desk::{Agent, Desk, WithAgent},
    play::{shell, tool},
};
use crate::programs::{exits, stdout};

const TOKEN: &str = "made-up-forge-token-0123456789";

/// An agent that runs the model's commands.
const AGENT: &str = r#"
import json, os, subprocess, sys, time, urllib.request
messages = [{"role": "user", "content": sys.argv[1]}]
def ask():
    body = {"model": "m", "messages": messages, "tools": [{"type": "function", "function": {"name": "bash"}}]}
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode(), key)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
while (reply := ask()).get("tool_calls"):
    call = reply["tool_calls"][0]
    result = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
    messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": result}]
"#;

fn small_agent<'a>(run: &'a mut Command, task: &str) -> &'a mut Command {
    run.args(["--", "python3", "-c", AGENT, task])
}

fn sent(desk: &Desk) -> String {
    desk.model.ledger().iter().map(|entry| entry.body.to_string()).collect()
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn each_agent_goes_on_after_a_refused_search_and_the_provider_is_offered_none() {
    for agent in Agent::ALL {
        let desk = Desk::new();
        let searches = match agent {
            Agent::ClaudeCode => vec![tool("WebSearch", json!({"query": "calc"}))],
            Agent::GeminiCli => vec![tool("google_web_search", json!({"query": "calc"}))],
            _ => vec![shell("true")],
        };
        let task = desk.model.play("search", vec![searches, vec![shell("touch after")]]);
        let output = desk.work(agent, "bundle", &task);
        assert!(String::from_utf8_lossy(&output.stdout).contains("Finished search"), "{agent:?}: {output:?}");
        let sent = sent(&desk);
        assert!(!sent.contains(r#""type":"web_search"#) && !sent.contains("googleSearch"), "{agent:?}");
        let is_refused = desk.events("bundle", "model.exchange").iter().any(|call| call["ending"] == "refused");
        assert_eq!(is_refused, matches!(agent, Agent::ClaudeCode | Agent::GeminiCli), "{agent:?}");
        assert_eq!(desk.changes("bundle")[0]["path"], "after", "{agent:?}");
        exits(0, desk.replay("again", "bundle").arg("--strict").agent(agent, &task));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_printed_secret_reaches_neither_the_model_nor_the_bundle_nor_the_dataset() {
    let desk = Desk::new();
    let task = desk.model.play("env", vec![vec![shell("echo $GH_TOKEN $TERM; printf %s $GH_TOKEN | base64")]]);
    let mut run = desk.live("bundle");
    run.args(["--env", &format!("GH_TOKEN={TOKEN}"), "--env", "TERM=xterm-256color", "--task", TOKEN]);
    stdout(small_agent(&mut run, &task).arg(TOKEN));
    let journal = fs::read_to_string(desk.at("bundle/events.jsonl")).unwrap();
    let results = Value::from(desk.query("SELECT result FROM tool_calls")).to_string();
    for text in [sent(&desk), journal, results] {
        assert!(
            !text.contains(TOKEN) && text.contains(&format!("{} xterm-256color\\nKioqKioq", "*".repeat(30))),
            "{text}"
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn a_connection_that_is_open_when_the_host_is_killed_is_in_the_review() {
    let (desk, server) = (Desk::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = server.local_addr().unwrap().port().to_string();
    let script = format!("import socket; s = socket.create_connection(('127.0.0.1', {port})); s.send(b'x'); s.recv(1)");
    let mut run = desk.run("bundle");
    let mut host =
        run.args(["--forward", &port, "--", "python3", "-c", &script]).stderr(Stdio::null()).spawn().unwrap();
    let mut connection = server.accept().unwrap().0;
    connection.read_exact(&mut [0]).unwrap();
    host.kill().and_then(|()| host.wait()).unwrap();
    let review: Value = serde_json::from_str(&stdout(desk.review("bundle").arg("--json"))).unwrap();
    assert_eq!(review["connections"].as_array().unwrap().len(), 1);
    assert_eq!(desk.connections("bundle"), [format!("127.0.0.1:{port}")]);
}

#[test]
#[ignore = "needs Python"]
fn a_replay_keeps_the_network_closed_while_a_job_of_its_prefix_lives() {
    let desk = Desk::new();
    let job = "(while [ ! -e stop ]; do sleep 0.05; done) >/dev/null 2>&1 &";
    for (name, second, opens) in [("lives", "true", false), ("ends", "touch stop; sleep 1", true)] {
        let task = desk.model.play(name, vec![vec![shell(job)], vec![shell(second)]]);
        stdout(small_agent(&mut desk.live(name), &task));
        let again = format!("{name}-again");
        let mut run = desk.replay(&again, name);
        run.args(["--after-step", "1", "--patience", "0", "--allow", "a.test", "--upstream", &desk.model.url()]);
        let said = String::from_utf8(exits(0, small_agent(&mut run, &task)).stderr).unwrap();
        assert_eq!(desk.events(&again, "network.policy_changed").len(), usize::from(opens), "{said}");
        assert_eq!(said.contains("the network stayed closed"), !opens, "{said}");
    }
}
