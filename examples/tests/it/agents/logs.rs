//! Each real agent writes its own logs, and `ingest` reads the whole folder that they are in.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    desk::{Agent, Desk, TEST, WithAgent},
    play::{delegate, read, shell, tool},
};
use crate::programs::exits;

/// The folder in which the agent keeps its state.
fn state(desk: &Desk, agent: Agent) -> PathBuf {
    let folder = desk.home.join(match agent {
        Agent::ClaudeCode => ".claude",
        Agent::Codex | Agent::CodexWithTools => ".codex",
        Agent::GeminiCli => ".gemini",
        Agent::Opencode => ".local/share/opencode",
    });
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// `run` that keeps the agent's state and captures nothing, so that the Dataset has only what the logs hold.
fn uncaptured(desk: &Desk, agent: Agent, bundle: &str) -> Command {
    let mut command = desk.run(bundle);
    command.args(["--upstream", &desk.model.url(), "--write-through"]).arg(state(desk, agent));
    command
}

/// Ingests the state folder, and checks the tokens against the model's. No log has the calls of titles and routers.
fn ingest(desk: &Desk, agent: Agent) {
    exits(0, desk.example("ingest").arg(desk.at("dataset")).arg(state(desk, agent)));
    assert_eq!(desk.query("SELECT message FROM diagnostics"), [] as [Value; 0]);
    let ledger = desk.model.ledger();
    let replies: Vec<_> = ledger.iter().filter(|entry| entry.turn.is_some()).flat_map(|entry| &entry.reply).collect();
    let (all, totals) = (ledger.iter().flat_map(|entry| &entry.reply).count() as u64, desk.model.totals());
    let share = |key: &str| totals[key].as_u64().unwrap() / all * replies.len() as u64;
    let billed = json!({
        "prompt": replies.iter().map(|reply| reply.prompt_tokens).sum::<u64>(),
        "completion": share("completion_tokens"),
        "cached": share("cached_tokens"),
        "calls": totals["tool_calls"],
    });
    let sums = "SELECT sum(prompt_tokens) prompt, sum(completion_tokens) completion, sum(cached_tokens) cached,
        (SELECT count(*) FROM tool_calls JOIN steps USING (run_key, step_id) WHERE NOT is_copied) calls FROM runs";
    assert_eq!(desk.query(sums), [billed]);
}

fn prompts(desk: &Desk) -> Vec<String> {
    let typed = "SELECT message FROM steps JOIN runs USING (run_key) WHERE source = 'user' AND parent_run_key IS NULL ORDER BY step_id";
    desk.query(typed).iter().map(|row| row["message"].as_str().unwrap().trim_matches('"').to_owned()).collect()
}

fn a_session_with_a_failure_a_subagent_and_a_resume_is_read(agent: Agent) {
    let desk = Desk::new();
    let helper = desk.model.play("helper", vec![vec![shell(TEST)]]);
    let mut turns = vec![vec![read("calc.py"), shell("echo oops; exit 3")], vec![delegate(&helper)]];
    turns.extend((agent == Agent::Codex).then(|| vec![tool("wait_agent", json!({"timeout_ms": 120_000}))]));
    let task = desk.model.play("main", turns);
    exits(0, uncaptured(&desk, agent, "first").agent(agent, &task));
    ingest(&desk, agent);

    let runs = desk.query("SELECT run_key, agent_name, task FROM runs ORDER BY parent_run_key NULLS FIRST");
    let named: Vec<_> = runs.iter().map(|run| json!([run["agent_name"], run["task"]])).collect();
    assert_eq!(named, [json!([agent.name(), task]), json!([agent.name(), helper])]);
    let spawn = "SELECT arguments FROM runs r JOIN tool_calls c ON c.run_key = r.parent_run_key
        AND c.step_id = r.parent_step AND c.tool_call_id = r.parent_tool_call_id WHERE parent_relation = 'subagent'";
    assert!(desk.query(spawn)[0]["arguments"].as_str().unwrap().contains(&helper));
    let calls = desk.query(
        "SELECT tool_call_id, is_error, duration_ms, call_extra FROM tool_calls JOIN runs USING (run_key)
        WHERE parent_run_key IS NULL ORDER BY step_id, call_index LIMIT 2",
    );
    assert_eq!([&calls[0]["is_error"], &calls[1]["is_error"]], [false, true]);
    assert!(calls.iter().all(|call| call["duration_ms"].is_number()), "{calls:?}");
    if agent != Agent::GeminiCli {
        assert_eq!(calls[1]["tool_call_id"], desk.model.calls("main", 0)[1].id);
    }
    if agent == Agent::Codex {
        let extra: Value = serde_json::from_str(calls[1]["call_extra"].as_str().unwrap()).unwrap();
        let command = &extra["inner_calls"][0];
        assert_eq!(json!([command["arguments"]["cmd"], command["exit_code"]]), json!(["echo oops; exit 3", 3]));
    }

    let again = desk.model.play("again", vec![vec![shell("echo again")]]);
    let resume: &[&str] = match agent {
        Agent::Codex | Agent::CodexWithTools => &["resume", "--last", &again],
        Agent::GeminiCli => &[&again, "--resume", "latest"],
        Agent::ClaudeCode | Agent::Opencode => &[&again, "--continue"],
    };
    exits(0, uncaptured(&desk, agent, "second").agent(agent, resume[0]).args(&resume[1..]));
    ingest(&desk, agent);
    assert_eq!(desk.query("SELECT run_key, agent_name, task FROM runs ORDER BY parent_run_key NULLS FIRST"), runs);
    assert_eq!(prompts(&desk), [task, again]);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_logs_of_claude_code_are_read() {
    a_session_with_a_failure_a_subagent_and_a_resume_is_read(Agent::ClaudeCode);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_logs_of_codex_are_read() {
    a_session_with_a_failure_a_subagent_and_a_resume_is_read(Agent::Codex);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_logs_of_gemini_cli_are_read() {
    a_session_with_a_failure_a_subagent_and_a_resume_is_read(Agent::GeminiCli);
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_database_of_opencode_is_read() {
    a_session_with_a_failure_a_subagent_and_a_resume_is_read(Agent::Opencode);
}

/// Whether a file under `path` holds the text.
fn holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), text)),
        Err(_) => fs::read_to_string(path).is_ok_and(|contents| contents.contains(text)),
    }
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn what_is_typed_while_claude_code_runs_a_command_is_a_user_step() {
    let (desk, agent) = (Desk::new(), Agent::ClaudeCode);
    let (logs, gate) = (state(&desk, agent).join("projects"), state(&desk, agent).join("gate"));
    let task =
        desk.model.play("slow", vec![vec![shell(&format!("until [ -e {} ]; do sleep 0.1; done", gate.display()))]]);
    let mut command = uncaptured(&desk, agent, "bundle");
    command.agent(agent, "--input-format=stream-json").args(["--output-format=stream-json", "--verbose"]);
    let mut run = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut keyboard = run.stdin.take().unwrap();
    for (typed, logged) in [(&*task, "until [ -e"), ("Also tidy up.", "Also tidy up.")] {
        writeln!(keyboard, "{}", json!({"type": "user", "message": {"role": "user", "content": typed}})).unwrap();
        while !holds(&logs, logged) {
            assert!(run.try_wait().unwrap().is_none(), "the agent has ended early");
            thread::sleep(Duration::from_millis(100));
        }
    }
    fs::write(gate, "").unwrap();
    drop(keyboard);
    assert!(run.wait().unwrap().success());
    ingest(&desk, agent);
    let speakers = desk.query("SELECT source FROM steps ORDER BY step_id");
    assert_eq!(speakers, ["user", "agent", "user", "agent"].map(|source| json!({"source": source})));
    assert_eq!(prompts(&desk), [&*task, "Also tidy up."]);
}
