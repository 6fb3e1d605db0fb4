//! `run --replay` and `best_of_n`, with real boundaries, stages and networks.

mod agents;
mod governed;
mod harness;
mod samples;

use std::{
    fs,
    io::Write,
    net::TcpListener,
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bundle::{Bundle, Relation};
use pvisor_gateway::{Gateway, Message, Part, Role, Scripted, Server};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    agents::{bug_for_mini, mini},
    programs::{example, exits, query, run, stdout},
};

/// An agent program: it runs the text of each reply as a command, and ends at `done` or an error.
const AGENT: &str = r#"
history='{"role":"user","content":"Work. The time is '$(date +%FT%T.%N)'."}'
port=${OPENAI_BASE_URL##*:}
while true; do
    body='{"model":"m","messages":['$history']}'
    exec 3<>/dev/tcp/127.0.0.1/${port%/v1}
    printf 'POST /v1/chat/completions HTTP/1.0\r\nauthorization: Bearer %s\r\ncontent-length: %s\r\n\r\n%s' \
        "$OPENAI_API_KEY" ${#body} "$body" >&3
    [[ $(cat <&3) =~ \"content\":\"([^\"]*)\" ]] || exit 9
    reply=${BASH_REMATCH[1]}
    [ "$reply" = done ] && exit
    history+=',{"role":"assistant","content":"'$reply'"},{"role":"user","content":"<'$(bash -c "$reply" 2>/dev/null)'>"}'
done
"#;

const COMMANDS: [&str; 4] = ["cat seed", "cp seed copy", "echo more >> copy", "done"];

struct Site(TempDir);

struct Provider(Gateway, Server);

impl Provider {
    async fn new(replies: impl IntoIterator<Item = Message>) -> Self {
        let gateway = Gateway::new(Scripted::new(replies));
        let server = gateway.listen().await.unwrap();
        Self(gateway, server)
    }

    async fn saying(texts: &[&str]) -> Self {
        Self::new(texts.iter().map(|text| Message::text(Role::Assistant, *text))).await
    }

    fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args(["--upstream", &self.1.url()]).env("PVISOR_UPSTREAM_KEY", self.0.token())
    }
}

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        fs::create_dir(site.at("project")).unwrap();
        fs::write(site.at("project/seed"), "first\n").unwrap();
        site
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, bundle: &str) -> Command {
        let mut command = run(&self.at("project"), &self.at(bundle));
        command.args(["--timeout", "600"]);
        command
    }

    fn replay(&self, original: &str, bundle: &str) -> Command {
        let mut command = self.run(bundle);
        command.arg("--replay").arg(self.at(original)).arg("--fidelity").arg(self.at("fidelity.json"));
        command
    }

    async fn recorded() -> Self {
        let site = Self::new();
        agent(0, Provider::saying(&COMMANDS).await.serve(&mut site.run("original")));
        site
    }

    fn fidelity(&self) -> Value {
        serde_json::from_slice(&fs::read(self.at("fidelity.json")).unwrap()).unwrap()
    }

    fn patch(&self, bundle: &str) -> String {
        stdout(example("review").arg(self.at(bundle)).arg("--patch"))
    }

    fn query(&self, sources: [&str; 2], sql: &str) -> Value {
        stdout(example("ingest").arg(self.at("dataset")).args(sources.map(|source| self.at(source))));
        query(&self.at("dataset"), sql).into()
    }
}

/// Runs the agent, and gives what was said on stderr.
fn agent(status: i32, command: &mut Command) -> String {
    String::from_utf8(exits(status, command.args(["--", "bash", "-c", AGENT])).stderr).unwrap()
}

const LINEAGE: &str = "SELECT c.parent_relation, s.message AS branch, c.prompt_tokens + c.completion_tokens AS tokens
    FROM runs c JOIN steps s ON s.run_key = c.parent_run_key AND s.step_id = c.parent_step";

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_with_no_upstream_leaves_the_same_files_or_stops_at_its_step() {
    let site = Site::recorded().await;
    let said = agent(0, &mut site.replay("original", "whole"));
    assert!(said.contains("4 steps: verified") && !said.contains("warning"), "{said}");
    assert!(site.patch("whole") == site.patch("original") && site.patch("whole").contains("+more"));
    assert_eq!(site.fidelity()["files"], json!([]));

    agent(9, site.replay("original", "part").args(["--after-step", "2"]));
    assert!(site.patch("part").contains("+first") && !site.patch("part").contains("+more"));
    assert!(site.fidelity()["verdict"] == "verified" && !site.at("project/copy").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_continued_replay_is_a_child_whose_copied_steps_cost_nothing() {
    let (site, live) = (Site::recorded().await, Provider::saying(&["echo other >> copy", "done"]).await);
    agent(0, live.serve(site.replay("original", "child").args(["--after-step", "2"])));
    assert!(site.patch("child").contains("+first\n+other"));
    assert!(site.fidelity()["first_live_reply"]["diff"].as_str().unwrap().contains("+echo other"));
    let [original, child] = ["original", "child"].map(|name| Bundle::open(site.at(name)).unwrap());
    let parent = child.manifest().identity.parent.clone().unwrap();
    assert_eq!((parent.run_id, parent.relation, parent.step), (original.run_id(), Relation::Replay, Some(2)));
    assert_eq!(
        site.query(["child", "original"], LINEAGE),
        json!([{"parent_relation": "replay", "branch": COMMANDS[1], "tokens": live.0.spent().tokens}]),
    );
    let copied = "SELECT is_copied FROM steps JOIN runs USING (run_key)
        WHERE parent_relation = 'replay' AND source = 'agent' ORDER BY step_id";
    assert_eq!(query(&site.at("dataset"), copied), [true, true, false, false].map(|is| json!({"is_copied": is})));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_imported_trajectory_is_replayed_and_becomes_the_parent() {
    let site = Site::new();
    let steps = [("user", "Work."), ("agent", "cp seed copy"), ("user", "<>"), ("agent", "done")];
    let steps: Vec<_> = (1..)
        .zip(steps)
        .map(|(id, (source, text))| json!({"step_id": id, "source": source, "message": text}))
        .collect();
    let atif = json!({"schema_version": "ATIF-v1.4", "session_id": "s", "agent": {"name": "a", "version": "1"}, "steps": steps});
    fs::write(site.at("earlier.json"), atif.to_string()).unwrap();
    agent(0, site.replay("earlier.json", "child").arg("--strict"));
    assert!(site.patch("child").contains("+first"));
    assert_eq!(
        site.query(["child", "earlier.json"], LINEAGE),
        json!([{"parent_relation": "replay", "branch": "done", "tokens": null}]),
    );

    // The file may come later, and from another folder. With a namesake beside it, the parent is unknown.
    let dataset = site.at("later");
    let parents_after = |source: &str| {
        stdout(example("ingest").arg(&dataset).arg(site.at(source)));
        query(&dataset, "SELECT parent_step FROM runs WHERE parent_run_key IS NOT NULL")
    };
    for folder in ["moved", "namesake"] {
        fs::create_dir(site.at(folder)).unwrap();
        fs::write(site.at(folder).join("earlier.json"), atif.to_string().replace("Work.", folder)).unwrap();
    }
    assert_eq!(["child", "moved", "namesake"].map(parents_after), [vec![], vec![json!({"parent_step": 4})], vec![]]);
}

#[test]
fn the_parent_of_a_replay_is_the_chosen_run_of_its_file() {
    let site = Site::new();
    let line = |reply: &str| {
        json!({"messages": [{"role": "user", "content": "Work."}, {"role": "assistant", "content": reply}]}).to_string()
    };
    fs::write(site.at("chats.jsonl"), [line("other"), line("done")].join("\n")).unwrap();
    assert!(agent(9, &mut site.replay("chats.jsonl", "first")).contains("1 further runs"));
    agent(0, site.replay("chats.jsonl", "second").args(["--replay-run", "1", "--strict"]));
    assert_eq!(site.query(["chats.jsonl", "second"], LINEAGE)[0]["branch"], "done");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prefix_is_prepared_with_no_workspace_and_no_command() {
    let site = Site::recorded().await;
    let prepare = |api: &str| {
        let mut command = example("run");
        command.arg("--replay").arg(site.at("original")).args(["--after-step", "1", "--prepare", api]);
        command
    };
    let prepared: Value = serde_json::from_str(&stdout(&mut prepare("gemini"))).unwrap();
    let turn = |role: &str, text: &str| json!({"role": role, "parts": [{"text": text}]});
    assert_eq!(prepared["contents"].as_array().unwrap()[1..], [turn("model", COMMANDS[0]), turn("user", "<first>")]);
    assert!(String::from_utf8(exits(2, &mut prepare("other")).stderr).unwrap().contains("`anthropic`"));
    exits(2, prepare("chat").args(["--", "true"]));
}

#[test]
fn a_subagent_in_another_file_is_replayed_with_its_parent() {
    let site = Site::new();
    let write = |name: &str, steps: Value| {
        let agent = json!({"name": "a", "version": "1"});
        let atif = json!({"schema_version": "ATIF-v1.4", "session_id": name, "agent": agent, "steps": steps});
        fs::write(site.at(name), atif.to_string()).unwrap();
    };
    let link =
        json!({"results": [{"subagent_trajectory_ref": [{"session_id": "helper", "trajectory_path": "helper"}]}]});
    let said = |id: u8, source: &str, text: &str| json!({"step_id": id, "source": source, "message": text});
    let mut delegating = said(2, "agent", "Delegating.");
    delegating["observation"] = link;
    write("main", json!([said(1, "user", "Work."), delegating, said(3, "user", "Go on."), said(4, "agent", "Done.")]));
    write("helper", json!([said(1, "user", "Help."), said(2, "agent", "Helped.")]));
    let mut command = example("run");
    command.arg("--replay").arg(site.at("main")).args(["--after-step", "2", "--prepare", "chat"]);
    assert!(!stdout(&mut command).contains("Helped."));
    assert!(stdout(command.arg("--replay-with").arg(site.at("helper"))).contains("Helped."));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_wrong_is_said_before_anything_runs() {
    let site = Site::recorded().await;
    assert!(agent(125, site.replay("original", "none").args(["--after-step", "5"])).contains("step 5 is out of range"));
    assert!(agent(125, &mut site.replay("absent", "none")).contains("absent") && !site.at("none").exists());

    assert!(agent(125, site.replay("original", "none").args(["--replay-run", "1"])).contains("trajectory files"));
    let mut unwritable = site.run("none");
    unwritable.arg("--replay").arg(site.at("original")).arg("--fidelity").arg(site.at("absent/report"));
    assert!(agent(125, &mut unwritable).contains("absent/report") && !site.at("none").exists());

    fs::write(site.at("project/seed"), "second\n").unwrap();
    let said = agent(3, site.replay("original", "changed").arg("--strict"));
    assert!(said.starts_with("warning: the workspace is not the recorded one: seed changed"), "{said}");
    assert!(
        said.contains("diverged, first at step 1") && said.contains("+<second>") && site.patch("changed").is_empty()
    );

    fs::create_dir(site.at("other")).unwrap();
    let said = agent(0, run(&site.at("other"), &site.at("moved")).arg("--replay").arg(site.at("original")));
    assert!(said.starts_with("warning: the workspace is not the recorded one: that was"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fork_is_replayed_on_its_parents_files() {
    let (site, live) = (Site::recorded().await, Provider::saying(&["wc -l < copy", "done"]).await);
    agent(0, live.serve(site.run("fork").arg("--from").arg(site.at("original"))));
    let said = agent(0, site.replay("fork", "again").args(["--strict", "--from"]).arg(site.at("original")));
    assert!(!said.contains("warning"), "{said}");
    assert!(agent(3, site.replay("fork", "bare").arg("--strict")).contains("the recorded Run was a fork"));
    let said = agent(125, site.replay("original", "refused").arg("--from").arg(site.at("fork")));
    assert!(said.contains("whose policy it would not inherit"), "{said}");
    let said = agent(0, site.replay("original", "stacked").args(["--detached", "--from"]).arg(site.at("fork")));
    assert!(said.contains("no fork of the one in --from"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_network_is_closed_during_the_prefix_unless_the_host_opens_it() {
    let (site, server, sent) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (port, count) = (server.local_addr().unwrap().port().to_string(), Arc::clone(&sent));
    std::thread::spawn(move || {
        for client in server.incoming() {
            count.fetch_add(1, Ordering::SeqCst);
            let _ = client.unwrap().write_all(b"sent");
        }
    });
    let send = format!("cat < /dev/tcp/127.0.0.1/{port}");
    let script = [send.as_str(), "done"];
    agent(0, Provider::saying(&script).await.serve(site.run("original").args(["--forward", &port])));
    assert_eq!(sent.swap(0, Ordering::SeqCst), 1);

    let said = agent(0, site.replay("original", "closed").args(["--forward", &port]));
    assert!(sent.load(Ordering::SeqCst) == 0 && said.contains("1 connection,") && said.contains("diverged"), "{said}");
    let live = Provider::saying(&script).await;
    agent(0, live.serve(site.replay("original", "continued").args(["--forward", &port, "--after-step", "1"])));
    assert_eq!(sent.swap(0, Ordering::SeqCst), 1, "only the live step connects");
    agent(0, site.replay("original", "open").args(["--forward", &port, "--open-network", "--strict"]));
    assert_eq!(sent.load(Ordering::SeqCst), 1);
}

#[test]
fn best_of_n_applies_the_fork_that_passes_most_tests_from_a_checkpoint_or_without() {
    for options in [&[][..], &["--re-execute"]] {
        let printed = stdout(example("best_of_n").args(options));
        let lines = ["original: 3 of 4", "fork 3: 4 of 4 tests, 2 live calls", "fork 4: 0 of 4", "Applying fork 3"];
        assert!(lines.iter().all(|line| printed.contains(line)), "{printed}");
        let applied = printed.lines().last().unwrap();
        assert!(applied.matches("# Prints").count() == 1 && applied.contains("sort -n | tail"), "{printed}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mini-swe-agent"]
async fn mini_swe_agent_is_recorded_and_replayed_with_no_upstream_and_leaves_the_same_files() {
    let site = Site::new();
    let replies = bug_for_mini(&site.at("project"));
    mini(Provider::new(replies).await.serve(&mut site.run("original")));
    mini(site.replay("original", "again").arg("--strict"));
    assert!(site.patch("again") == site.patch("original") && site.patch("again").contains("+42"));
    assert!(site.fidelity()["verdict"] == "verified" && site.fidelity()["files"] == json!([]));

    // It retries a refused call for minutes, so `run` has to end it.
    mini(site.replay("original", "part").args(["--strict", "--after-step", "1"]));
    assert_eq!(site.patch("part"), "");
}
