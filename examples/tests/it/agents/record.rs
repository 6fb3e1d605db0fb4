//! What the Dataset holds of each real agent's work, by the Gateway and from the agent's own log.

use std::fs;

use serde_json::{Value, json};

use super::{
    desk::{Agent, Desk, TEST, WithAgent},
    play::{delegate, read, shell, tool},
};
use crate::programs::exits;

fn column(desk: &Desk, sql: &str) -> Vec<Value> {
    desk.query(sql).into_iter().map(|mut row| row["it"].take()).collect()
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn a_run_has_its_prompt_its_failures_and_its_subagent_and_counts_once_beside_its_log() {
    for (agent, name, state, exit_3) in [
        (Agent::ClaudeCode, "claude-code", ".claude", json!(true)),
        (Agent::Codex, "codex", ".codex", Value::Null),
        (Agent::CodexWithTools, "codex", ".codex", json!(true)),
        (Agent::GeminiCli, "gemini-cli", ".gemini", json!(true)),
        (Agent::Opencode, "opencode", ".local/share/opencode", Value::Null),
    ] {
        let desk = Desk::new();
        let help = desk.model.play("help", vec![vec![shell("echo helping")]]);
        let mut turns = vec![vec![read("calc.py")], vec![shell("exit 3")], vec![delegate(&help)]];
        // Codex offers that model no subagents, and does not wait for one with the other.
        turns.truncate(if agent == Agent::CodexWithTools { 2 } else { 3 });
        turns.push(vec![shell(&format!("sleep 3; {TEST}"))]);
        let (task, state) = (desk.model.play("work", turns), desk.home.join(state));
        fs::create_dir_all(&state).unwrap();
        exits(0, desk.live("bundle").arg("--write-through").arg(&state).agent(agent, &task));

        let named = "SELECT DISTINCT agent_name it FROM runs WHERE extra->>'agent_version' IS NOT NULL";
        assert_eq!(column(&desk, named), [name], "{agent:?}");
        let tasks = "SELECT task it FROM runs WHERE task IS NOT NULL AND parent_run_key IS NULL";
        assert_eq!(column(&desk, tasks), [task], "{agent:?}");
        let helpers = "SELECT task it FROM runs WHERE parent_relation = 'subagent' AND parent_tool_call_id IS NOT NULL";
        assert_eq!(column(&desk, helpers), Vec::from_iter((agent != Agent::CodexWithTools).then_some(help)));
        let failed = "SELECT is_error it FROM tool_calls WHERE arguments LIKE '%exit 3%'";
        assert_eq!(column(&desk, failed), [exit_3], "{agent:?}");
        assert_eq!(desk.totals(), desk.model.totals(), "{agent:?}");

        exits(0, desk.example("ingest").arg(desk.at("dataset")).arg(desk.at("bundle")).arg(&state));
        let logged = "SELECT DISTINCT agent_name it FROM runs WHERE run_id IS NULL";
        assert_eq!(column(&desk, logged), [name], "{agent:?}");
        assert_eq!(desk.totals(), desk.model.totals(), "{agent:?}, with its log");
    }
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn a_rule_sees_the_commands_inside_codexs_scripts() {
    let desk = Desk::new();
    let hidden = "const run = tools['exec' + '_command']; await run({cmd: 'touch forbidden-too'})";
    let turns = [shell("touch forbidden"), tool("exec", hidden.into()), shell("touch allowed")];
    let (task, policy) = (desk.model.play("work", turns.map(|action| vec![action]).into()), desk.at("policy.toml"));
    fs::write(&policy, "[[tool]]\nnever = 'exec_command'\narguments = { cmd = '*forbidden*' }\n").unwrap();
    let state = desk.home.join(".codex");
    fs::create_dir(&state).unwrap();
    let mut run = desk.live("bundle");
    exits(0, run.arg("--policy").arg(policy).arg("--write-through").arg(&state).agent(Agent::Codex, &task));
    assert_eq!(Vec::from_iter(desk.changes("bundle").iter().map(|change| &change["path"])), ["allowed"]);
    assert!(desk.model.ledger().last().unwrap().body.to_string().contains("literal arguments"));
    exits(0, desk.example("ingest").arg(desk.at("dataset")).arg(&state));
    assert_eq!(desk.totals(), desk.model.totals());
}
