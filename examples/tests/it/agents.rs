//! Agents that we did not write, from `run --upstream --capture` to `query`.

mod denials;
pub(crate) mod desk;
mod leaks;
mod logs;
mod main_job;
pub(crate) mod model;
pub(crate) mod play;
mod profiles;
mod record;
pub(crate) mod wire;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use pvisor_gateway::{Gateway, Message, Part, Role, Scripted};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::programs::{example, query, run, stdout};

struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir(site.at("project")).unwrap();
        site
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, upstream: &str, key: &str) -> Command {
        let mut command = run(&self.at("project"), &self.at("bundle"));
        command.args(["--upstream", upstream, "--timeout", "600", "--capture"]).arg(self.at("dataset"));
        command.env("PVISOR_UPSTREAM_KEY", key);
        command
    }

    fn query(&self, sql: &str) -> Value {
        query(&self.at("dataset"), sql).into()
    }

    fn journal(&self) -> String {
        fs::read_to_string(self.at("bundle/events.jsonl")).unwrap()
    }
}

const MINI_COMMANDS: [&str; 3] = [
    "cat add.py",
    "sed -i 's/a - b/a + b/' add.py && python3 -Bc 'import add; print(add.add(20, 22))' | tee answer.txt",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
];

/// Puts a bug into the project, and gives the replies with which mini-swe-agent fixes it.
pub(crate) fn bug_for_mini(project: &Path) -> Vec<Message> {
    fs::write(project.join("add.py"), "def add(a, b):\n    return a - b\n").unwrap();
    let replies = MINI_COMMANDS.iter().enumerate().map(|(at, command)| {
        let call = Part::tool_call(format!("call_{at}"), "bash", json!({"command": command}));
        Message::new(Role::Assistant, vec![Part::text(format!("Step {at}.")), call])
    });
    replies.collect()
}

/// Has `run` start mini-swe-agent, which must succeed.
pub(crate) fn mini(run: &mut Command) {
    stdout(run.args(["--agent", "mini-swe-agent", "--", "mini", "-m", "openai/scripted", "-t", "Fix add"]));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mini-swe-agent"]
async fn mini_swe_agent_fixes_a_bug_and_its_trajectory_comes_out_of_query() {
    let site = Site::new();
    let provider = Gateway::new(Scripted::new(bug_for_mini(&site.at("project"))));
    let server = provider.listen().await.unwrap();

    mini(&mut site.run(&server.url(), provider.token()));

    assert!(stdout(example("review").arg(site.at("bundle")).arg("--patch")).contains("+    return a + b"));
    assert!(!site.journal().contains(provider.token()));
    assert_eq!(
        site.query("SELECT model_name, outcome, step_count, prompt_tokens + completion_tokens AS tokens FROM runs"),
        json!([{"model_name": "scripted", "outcome": "succeeded", "step_count": 5, "tokens": provider.spent().tokens}]),
    );
    let steps = site.query("SELECT source, message FROM steps ORDER BY step_id");
    assert!(steps[0]["source"] == "system" && steps[1]["message"].as_str().unwrap().contains("Fix add"));
    assert_eq!(steps[4], json!({"source": "agent", "message": "Step 2."}));
    let calls = site.query("SELECT arguments, result FROM tool_calls ORDER BY step_id");
    for (at, result) in [Some("a - b"), Some("42"), None].into_iter().enumerate() {
        assert_eq!(calls[at]["arguments"], json!({"command": MINI_COMMANDS[at]}).to_string());
        assert_eq!(calls[at]["result"].as_str().map(|text| text.contains(result.unwrap())), result.map(|_| true));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs aider"]
async fn aider_fixes_a_bug_and_commits_it() {
    let desk = desk::Desk::new();
    let edit =
        "calc.py\n```python\n<<<<<<< SEARCH\n    return a - b\n=======\n    return a + b\n>>>>>>> REPLACE\n```\n";
    let provider = Gateway::new(Scripted::new(
        [edit, "fix: Add, and do not subtract"].map(|text| Message::new(Role::Assistant, vec![Part::text(text)])),
    ));
    let server = provider.listen().await.unwrap();
    let mut run = desk.run("bundle");
    run.env("PATH", std::env::var_os("PATH").unwrap()).env("PVISOR_UPSTREAM_KEY", provider.token());
    run.args(["--upstream", &server.url(), "--capture"]).arg(desk.at("dataset"));
    stdout(run.args(["--agent", "aider", "--", "aider", "--model", "gpt-4o", "--message", "Fix add", "calc.py"]));

    assert_eq!(desk.connections("bundle"), [""; 0]);
    let main = desk.query("SELECT agent_name, task FROM runs WHERE outcome = 'succeeded'");
    assert_eq!(main, [json!({"agent_name": "aider", "task": "Fix add"})]);
    stdout(desk.review("bundle").arg("apply"));
    assert_eq!(desk.host(desk::TEST), "passed\n");
    assert_eq!(desk.host("git log -1 --format=%s"), "fix: Add, and do not subtract\n");
}

const TWO_TURNS: &str = r#"
import json, openai
client, history = openai.OpenAI(), [{"role": "user", "content": "Name a colour."}]
ask = lambda stream: client.chat.completions.create(model="smol", messages=history, max_tokens=12, temperature=0, stream=stream)
first = ask(False).choices[0].message.content
history += [{"role": "assistant", "content": first}, {"role": "user", "content": "And another?"}]
print(json.dumps([first, "".join(chunk.choices[0].delta.content or "" for chunk in ask(True))]))
"#;

#[test]
#[ignore = "needs the real model at PERSISTING_TEST_MODEL_URL, and the openai package"]
fn slow_the_openai_sdks_conversation_with_a_real_model_comes_out_of_query() {
    let (site, url) =
        (Site::new(), std::env::var("PERSISTING_TEST_MODEL_URL").expect("PERSISTING_TEST_MODEL_URL is not set"));
    let printed = stdout(site.run(&url, "test-key").args(["--", "python3", "-c", TWO_TURNS]));
    let [first, second]: [String; 2] = serde_json::from_str(&printed).unwrap();
    assert!(!first.is_empty() && !second.is_empty() && !site.journal().contains("test-key"));
    assert_eq!(
        site.query("SELECT source, message, completion_tokens > 0 AS counted FROM steps ORDER BY step_id"),
        json!([
            {"source": "user", "message": "Name a colour.", "counted": null},
            {"source": "agent", "message": first, "counted": true},
            {"source": "user", "message": "And another?", "counted": null},
            {"source": "agent", "message": second, "counted": true},
        ]),
    );
}
