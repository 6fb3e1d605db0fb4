//! With real agents, each changed file names the tool call or the turn that changed it.

use std::time::Duration;

use serde_json::{Value, json};

use crate::agents::{
    desk::{Agent, Desk, TASK},
    play::{Action, delegate, edit, read, shell, tool},
};
use crate::programs::{exits, stdout};

/// The arguments of the call that the Dataset joins to the change of a file, which must be the one that the review names.
fn cause(desk: &Desk, path: &str) -> Option<String> {
    let change = desk.changes("bundle").into_iter().find(|change| change["path"] == path).expect(path);
    let sql = format!(
        "SELECT tool_call_id, arguments FROM effects JOIN tool_calls USING (attempt_id, tool_call_id)
        WHERE target = '{path}' AND dimension = 'file_write'"
    );
    let row = desk.query(&sql).pop().unwrap_or_default();
    assert_eq!(row["tool_call_id"], change["tool_call_id"], "{path}");
    row["arguments"].as_str().map(str::to_owned)
}

fn is_by(desk: &Desk, path: &str, words: &str) -> bool {
    cause(desk, path).is_some_and(|arguments| arguments.contains(words))
}

fn names_its_calls(agent: Agent) {
    let desk = Desk::new();
    let server = "setsid sh -c 'while sleep 0.05; do date +%N >> log; done' >/dev/null 2>&1 </dev/null & sleep 0.3";
    let mut turns = vec![
        vec![shell("echo 1 > twice; touch once")],
        vec![shell("touch left"), shell("touch right")],
        // The stream goes on long after this call, which some agents start at once.
        vec![shell("sed -i s/1/2/ twice"), Action::Pause(Duration::from_millis(700))],
    ];
    let has_subagents = agent != Agent::CodexWithTools;
    desk.model.play("help", vec![vec![shell("touch helped")]]);
    turns.extend(has_subagents.then(|| vec![delegate("Make the file, please. [play help]")]));
    turns.extend((agent == Agent::Codex).then(|| vec![tool("wait_agent", json!({"timeout_ms": 120_000}))]));
    turns.extend([
        vec![shell("setsid sleep 300 >/dev/null 2>&1 </dev/null & sleep 0.3")],
        vec![shell("touch beside-idle")],
        vec![shell(server)],
        vec![read("calc.py")],
        vec![edit("calc.py", "    return a - b", "    return a + b")],
        vec![shell("sleep 0.3; wc -l log")],
    ]);
    desk.work(agent, "bundle", &desk.model.play("all", turns));
    stdout(desk.example("ingest").arg(desk.at("dataset")).arg(desk.at("bundle")));

    let review = stdout(&mut desk.review("bundle"));
    for (path, words) in
        [("once", "touch once"), ("twice", "sed -i"), ("beside-idle", "touch beside"), ("calc.py", "a + b")]
    {
        assert!(is_by(&desk, path, words), "{path}\n{review}");
    }
    assert!(!has_subagents || is_by(&desk, "helped", "touch helped"), "{review}");
    assert!(cause(&desk, "log").is_none_or(|arguments| arguments.contains("while sleep")), "{review}");
    let changes = desk.changes("bundle");
    let of = |path: &str| changes.iter().find(|change| change["path"] == path).unwrap();
    let together = of("once")["turn"].as_u64().unwrap() + 1;
    for path in ["left", "right"] {
        assert_eq!((&of(path)["tool_call_id"], &of(path)["turn"]), (&Value::Null, &json!(together)), "{review}");
    }

    let listed: Value = serde_json::from_str(&stdout(desk.review("bundle").arg("checkpoints"))).unwrap();
    let checkpoint = listed["checkpoints"].as_array().unwrap().iter().find(|checkpoint| checkpoint["turn"] == together);
    assert_eq!(checkpoint.unwrap()["changed"], json!(["left", "right"]));
    let mut fork = desk.run("fork");
    fork.arg("--from").arg(desk.at("bundle")).args(["--checkpoint", &checkpoint.unwrap()["id"].to_string()]);
    assert_eq!(exits(0, fork.args(["--", "sh", "-c", "cat twice right; ! test -e log"])).stdout, b"1\n");
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn each_agents_changes_name_their_calls() {
    std::thread::scope(|scope| {
        for agent in Agent::ALL {
            let thread = std::thread::Builder::new().name(format!("{agent:?}"));
            thread.spawn_scoped(scope, move || names_its_calls(agent)).unwrap();
        }
    });
}

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn subagents_that_work_side_by_side_are_never_taken_for_each_other() {
    let desk = Desk::new();
    let slow = desk.model.play("slow", vec![vec![shell("touch early; sleep 3; touch late")]]);
    let task = desk.model.play("both", vec![vec![delegate(&slow), delegate(TASK)]]);
    desk.work(Agent::ClaudeCode, "bundle", &task);
    let (changes, slow) = (desk.changes("bundle"), desk.model.calls("slow", 0).remove(0).id);
    assert_eq!(changes[0]["tool_call_id"], desk.model.calls("fix", 1)[0].id, "{changes:#?}");
    for change in &changes[1..] {
        let is_turns =
            change["tool_call_id"].is_null() && change["turn"].is_u64() && change["turn"] != changes[0]["turn"];
        assert!(is_turns || change["tool_call_id"] == slow, "{changes:#?}");
    }
    assert!(desk.events("bundle", "model.exchange").iter().all(|exchange| exchange["turn"].is_u64()));
}
