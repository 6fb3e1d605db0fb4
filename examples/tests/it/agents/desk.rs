//! A user's desk for tests of real agents: a repository with a bug, a fresh home and a scripted model.
//!
//! The agents come from the npm prefix that `PERSISTING_AGENTS` names, and start only inside a boundary. Nothing of the
//! caller's environment gets in. `PERSISTING_KEEP` names a folder that keeps each desk.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

use super::{
    model::Model,
    play::{edit, read, shell},
};
use crate::programs::{example, exits, query, stdout};

pub(crate) const KEY: &str = "made-up-upstream-key-0123456789";
/// The prompt for the play that reads `calc.py`, fixes it and runs [`TEST`].
pub(crate) const TASK: &str = "Fix the failing test. [play fix]";
pub(crate) const TEST: &str = "python3 -B test_calc.py";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Agent {
    ClaudeCode,
    /// With its default model, for which all work is JavaScript given to the one tool `exec`.
    Codex,
    /// With a model that gets `exec_command` and `apply_patch`.
    CodexWithTools,
    GeminiCli,
    Opencode,
}

impl Agent {
    pub(crate) const ALL: [Self; 5] =
        [Self::ClaudeCode, Self::Codex, Self::CodexWithTools, Self::GeminiCli, Self::Opencode];

    /// The name of its profile.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::ClaudeCode => "claude-code",
            Self::Codex | Self::CodexWithTools => "codex",
            Self::GeminiCli => "gemini-cli",
            Self::Opencode => "opencode",
        }
    }

    /// What follows `run`'s other options, up to the prompt.
    fn arguments(self) -> Vec<&'static str> {
        let command = match self {
            Self::ClaudeCode => "claude -p",
            Self::Codex => "codex exec",
            Self::CodexWithTools => "codex exec -m gpt-5.5",
            Self::GeminiCli => "gemini -p",
            Self::Opencode => "opencode run -m anthropic/claude-sonnet-4-5",
        };
        ["--agent", self.name(), "--"].into_iter().chain(command.split(' ')).collect()
    }
}

fn modules() -> PathBuf {
    Path::new(&env::var_os("PERSISTING_AGENTS").expect("PERSISTING_AGENTS is not set")).join("node_modules")
}

pub(crate) struct Desk {
    top: TempDir,
    pub(crate) repository: PathBuf,
    pub(crate) home: PathBuf,
    pub(crate) model: Model,
}

impl Desk {
    pub(crate) fn new() -> Self {
        let keep = env::var_os("PERSISTING_KEEP").map(PathBuf::from);
        let mut builder = tempfile::Builder::new();
        let top =
            builder.prefix("desk-").disable_cleanup(keep.is_some()).tempdir_in(keep.unwrap_or_else(env::temp_dir));
        let top = top.unwrap();
        let (repository, home) = (top.path().join("repository"), top.path().join("home"));
        let files = [
            (home.join(".gitconfig"), "[user]\nname = t\nemail = t@example.com\n"),
            (repository.join("calc.py"), "def add(a, b):\n    return a - b\n"),
            (repository.join("test_calc.py"), "from calc import add\nassert add(2, 3) == 5\nprint('passed')\n"),
        ];
        for (path, text) in files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let desk = Self { top, model: Model::start(&repository), repository, home };
        desk.host("git init -qb main && git add -A && git commit -qm Start");
        let fix = edit("calc.py", "    return a - b", "    return a + b");
        desk.model.play("fix", vec![vec![read("calc.py")], vec![fix], vec![shell(TEST)]]);
        desk
    }

    /// A path on the desk, such as a Bundle's. The Dataset is `dataset`.
    pub(crate) fn at(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    fn seated(&self, mut command: Command) -> Command {
        let agents = env::var_os("PERSISTING_AGENTS").map(|_| modules().join(".bin"));
        let node =
            env::split_paths(&env::var_os("PATH").unwrap_or_default()).find(|folder| folder.join("node").exists());
        let path = env::join_paths(agents.into_iter().chain(["/usr/bin".into(), "/bin".into()]).chain(node)).unwrap();
        command.env_clear().env("HOME", &self.home).env("PATH", path).env("PVISOR_UPSTREAM_KEY", KEY);
        command.current_dir(&self.repository).stdin(Stdio::null());
        command
    }

    /// An example program, in the repository and with the desk's environment.
    pub(crate) fn example(&self, name: &str) -> Command {
        self.seated(example(name))
    }

    /// The output of a script that must succeed in the repository, outside any boundary.
    pub(crate) fn host(&self, script: &str) -> String {
        stdout(self.seated(Command::new("sh")).args(["-ec", script]))
    }

    /// `run` on the repository, ready for options and a command.
    pub(crate) fn run(&self, bundle: &str) -> Command {
        let mut command = self.example("run");
        command
            .arg("--workspace")
            .arg(&self.repository)
            .arg("--bundle")
            .arg(self.at(bundle))
            .args(["--timeout", "300"]);
        command
    }

    /// `run` with the scripted model upstream, capturing into the Dataset.
    pub(crate) fn live(&self, bundle: &str) -> Command {
        let mut command = self.run(bundle);
        command.args(["--upstream", &self.model.url(), "--capture"]).arg(self.at("dataset"));
        command
    }

    /// `run` that replays the Bundle `original`.
    pub(crate) fn replay(&self, bundle: &str, original: &str) -> Command {
        let mut command = self.run(bundle);
        command.arg("--replay").arg(self.at(original));
        command
    }

    /// Has the agent do a task with the scripted model. It must exit with 0.
    pub(crate) fn work(&self, agent: Agent, bundle: &str, task: &str) -> Output {
        exits(0, self.live(bundle).agent(agent, task))
    }

    /// `review` on a Bundle, ready for a subcommand.
    pub(crate) fn review(&self, bundle: &str) -> Command {
        let mut command = self.example("review");
        command.arg(self.at(bundle));
        command
    }

    /// The `changes` of `review --json`.
    pub(crate) fn changes(&self, bundle: &str) -> Vec<Value> {
        let review: Value = serde_json::from_str(&stdout(self.review(bundle).arg("--json"))).unwrap();
        review["changes"].as_array().unwrap().clone()
    }

    /// The payloads of a Bundle's events of one kind, such as `model.exchange`.
    pub(crate) fn events(&self, bundle: &str, kind: &str) -> Vec<Value> {
        let journal = fs::read_to_string(self.at(bundle).join("events.jsonl")).unwrap();
        let events = journal.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["kind"] == kind).map(|mut event| event["payload"].take()).collect()
    }

    /// The hosts that a Run reached or tried to reach.
    pub(crate) fn connections(&self, bundle: &str) -> Vec<String> {
        let effects = self.events(bundle, "effect").into_iter().filter(|effect| effect["dimension"] == "network");
        effects.map(|effect| effect["target"].as_str().unwrap().to_owned()).collect()
    }

    pub(crate) fn query(&self, sql: &str) -> Vec<Value> {
        query(&self.at("dataset"), sql)
    }

    /// The Dataset's sums, which should equal [`Model::totals`].
    pub(crate) fn totals(&self) -> Value {
        let sums = "SELECT sum(prompt_tokens) prompt_tokens, sum(completion_tokens) completion_tokens,
            sum(cached_tokens) cached_tokens, sum(tool_call_count) tool_calls FROM runs";
        self.query(sums).remove(0)
    }
}

/// Ends a `run` command line with an agent and its task.
pub(crate) trait WithAgent {
    fn agent(&mut self, agent: Agent, task: &str) -> &mut Self;
}

impl WithAgent for Command {
    fn agent(&mut self, agent: Agent, task: &str) -> &mut Self {
        self.args(agent.arguments()).arg(task)
    }
}
