//! An unchanged Run of a real agent replays as verified, and a changed one does not.

use std::fs;

use serde_json::{Value, json};

use crate::agents::{
    desk::{Agent, Desk, TASK, WithAgent},
    play::{Action, Play, delegate, shell, tool},
};
use crate::programs::exits;

/// The word that follows the last `marker` in a request.
fn after(request: &Value, marker: &str) -> String {
    let text = request.to_string();
    let rest = text.rsplit_once(marker).unwrap_or_else(|| panic!("no {marker:?} in {text}")).1;
    rest.chars()
        .take_while(|c| c.is_alphanumeric() || "._-/".contains(*c))
        .collect::<String>()
        .trim_end_matches('.')
        .into()
}

/// Records the agent's own turns between some that all agents have, and replays them.
fn replays(agent: Agent, own: Play) {
    let desk = Desk::new();
    let mut turns = vec![
        vec![shell("echo out; echo err >&2; exit 3")],
        vec![shell("echo 1 > a"), shell("echo 2 > b")],
        vec![shell("seq 9000")],
        vec![shell("file=$(mktemp); echo kept > $file; echo made $file; time sleep 0.0$((RANDOM % 9))")],
        vec![Action::Computed(|request| shell(&format!("cat /tmp/tmp.{}", after(request, "made /tmp/tmp."))))],
    ];
    turns.extend(own);
    turns.push(vec![shell("cat test_calc.py")]);
    let (last, task) = (turns.len() - 1, desk.model.play("all", turns));
    desk.work(agent, "first", &task);
    assert_eq!(desk.model.calls("all", last).len(), 1);
    exits(0, desk.replay("again", "first").arg("--strict").agent(agent, &task));

    let test = desk.repository.join("test_calc.py");
    fs::write(&test, fs::read_to_string(&test).unwrap() + "# Wall time: 1 seconds\n").unwrap();
    let said = exits(3, desk.replay("changed", "first").arg("--strict").agent(agent, &task)).stderr;
    assert!(String::from_utf8_lossy(&said).contains("+# Wall time: 1 seconds"), "{}", String::from_utf8_lossy(&said));
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn claude_code_replays_with_a_subagent_and_a_background_command() {
    let background = json!({"command": "echo started", "run_in_background": true});
    let read_output = |request: &Value| shell(&format!("sleep 2; cat {}", after(request, "being written to: ")));
    replays(
        Agent::ClaudeCode,
        vec![vec![delegate(TASK)], vec![tool("Bash", background)], vec![Action::Computed(read_output)]],
    );
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn codex_replays_with_a_subagent_and_a_long_command() {
    let start = r#"text(await tools.exec_command({cmd: "read a; echo got $a", tty: true, yield_time_ms: 250}))"#;
    let answer = |request: &Value| {
        let session = after(request, r#"\"session_id\":"#);
        let script =
            format!(r#"text(await tools.write_stdin({{session_id: {session}, chars: "it\n", yield_time_ms: 9000}}))"#);
        tool("exec", script.into())
    };
    let turns = vec![
        vec![delegate(TASK)],
        vec![tool("wait_agent", json!({"timeout_ms": 120_000}))],
        vec![tool("exec", start.into())],
        vec![Action::Computed(answer)],
    ];
    replays(Agent::Codex, turns);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn codex_with_its_own_tools_replays_with_a_long_command() {
    let start = json!({"cmd": "read a; echo got $a", "tty": true, "yield_time_ms": 250});
    let answer = |request: &Value| {
        let session: u64 = after(request, "running with session ID ").parse().unwrap();
        tool("write_stdin", json!({"session_id": session, "chars": "it\n", "yield_time_ms": 9000}))
    };
    replays(Agent::CodexWithTools, vec![vec![tool("exec_command", start)], vec![Action::Computed(answer)]]);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn gemini_cli_replays_with_a_subagent_and_a_background_command() {
    let stop = |request: &Value| shell(&format!("kill {} && echo stopped", after(request, "background (PID: ")));
    let background = tool("run_shell_command", json!({"command": "sleep 300", "is_background": true}));
    replays(Agent::GeminiCli, vec![vec![delegate(TASK)], vec![background], vec![Action::Computed(stop)]]);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn opencode_replays_with_a_subagent_and_a_saved_output() {
    let count = |request: &Value| shell(&format!("wc -l {}", after(request, "Full output saved to: ")));
    replays(Agent::Opencode, vec![vec![delegate(TASK)], vec![Action::Computed(count)]]);
}
