//! The habits of real coding agents.

use bundle::{
    Digest, Identity, RunId,
    exchange::{Encoder, Exchange},
    transcript::{Message, Part, Role},
};
use serde_json::json;

use super::{Journal, message};
use crate::{
    model::{Speaker, Trajectory},
    projection::{harness, project},
};

const CLAUDE: &str = "claude-cli/2.1.358 (external, cli)";
const CODEX: &str = "codex_exec/0.177.4 (Debian)";
const OPENCODE: &str = "opencode/1.19.5 runtime/bun";

/// A client that offers tools unless its system prompt is `Title`. `labels` is its session, and after `/` its subagent.
struct Client(Journal, Encoder, Option<&'static str>);

impl Client {
    fn new(user_agent: impl Into<Option<&'static str>>) -> Self {
        Self(Journal::new(), Encoder::new(), user_agent.into())
    }

    fn call(&mut self, labels: &str, history: &str, reply: &str) -> &mut Self {
        let Self(journal, tools, user_agent) = self;
        journal.call_with(history, (!reply.is_empty()).then(|| message(reply)), |exchange: &mut Exchange| {
            let mut labels = labels.split('/').map(str::to_owned);
            (exchange.session, exchange.agent) = (labels.next(), labels.next());
            exchange.user_agent = user_agent.map(Into::into);
            let offered = !history.starts_with("s:Title");
            exchange.dialogue.as_mut().unwrap().tools =
                offered.then(|| tools.encode(&[Digest::of(b"f")], |_| r#"[{"name":"f"}]"#.to_owned()));
        });
        self
    }

    fn runs(&self) -> Vec<Trajectory> {
        project(&self.0.events).trajectories
    }
}

fn typed(run: &Trajectory) -> Vec<&str> {
    run.steps.iter().filter(|step| step.source == Speaker::User).map(|step| step.message.text.as_str()).collect()
}

#[test]
fn the_task_is_the_prompt_and_the_preamble_is_the_harnesss() {
    let history = "u:<environment_context>/a</environment_context>|u:Fix it";
    let [main] = &Client::new(CODEX).call("s", history, "a:Done").runs()[..] else { panic!() };
    let agent = &main.run.agent;
    assert_eq!((agent.name.as_deref(), agent.version.as_deref()), (Some("codex"), Some("0.177.4")));
    assert_eq!((main.run.task.as_deref(), typed(main)), (Some("Fix it"), vec!["Fix it"]));
    assert_eq!(main.transcript()[0].role, Role::User, "the model is still shown it in the user's name");

    // Labels hold a digest of the steps, so a Run that was recorded without the header keeps its own.
    let [earlier] = &Client::new(None).call("s", history, "a:Done").runs()[..] else { panic!() };
    assert_eq!((earlier.run.task.as_deref(), typed(earlier).len()), (Some("Fix it"), 2));
}

#[test]
fn the_hosts_name_for_the_agent_stands_in_all_its_runs() {
    let mut client =
        Client(Journal::of(RunId::generate(), &Identity::new().agent("mine")), Encoder::new(), Some(CLAUDE));
    client.call("s", "u:Go", "c:1:Look").call("s/a", "u:Look", "a:Seen");
    let names: Vec<_> = client.runs().into_iter().map(|it| it.run.agent.name.unwrap()).collect();
    assert_eq!(names, ["mine", "mine"]);
}

#[test]
fn a_side_call_is_neither_the_main_run_nor_a_part_of_it_nor_a_subagent() {
    let mut client = Client::new(OPENCODE);
    client.call("s", "s:Title|u:Fix it", "a:A title").call("s", "u:\"Fix it\"", "");
    assert_eq!(client.runs()[0].run.task.as_deref(), Some("Fix it"), "although only the title was answered");
    client.call("s", "u:\"Fix it\"", "c:1:Look").call("s", "s:Title|u:Look", "a:Easy");
    client.call("s", "u:\"Fix it\"|c:1:Look|r:1:ok", "a:Done");
    client.call("s", "s:Title|u:\"Fix it\"|c:1:Look|r:1:ok|a:Done|u:Who is next?", "a:The user");
    let runs = client.runs();
    assert_eq!((runs.len(), typed(&runs[0]).len()), (4, 1));
    for Trajectory { run, .. } in &runs[1..] {
        assert!(run.extra.get("side_call").is_some() && run.task.is_none() && run.links.parent.is_none(), "{run:?}");
    }
}

#[test]
fn a_call_for_a_title_is_a_side_call_although_it_offers_tools() {
    let title = "u:Generate a concise, single-line task title of at most 36 characters. Fix it";
    let runs = Client::new(CODEX).call("t", title, "a:A title").call("s", "u:Fix it", "a:Done").runs();
    let tasks: Vec<_> =
        runs.iter().map(|it| (it.run.task.as_deref(), it.run.extra.get("side_call").is_some())).collect();
    assert_eq!(tasks, [(Some("Fix it"), false), (None, true)]);
}

#[test]
fn a_subagent_names_the_call_that_started_it() {
    let mut codex = Client::new(CODEX);
    codex.call("s", "u:Go", "c:1:Look").call("s/a", "u:Go|c:1:Look|r:1:aborted|u:Look", "a:Seen");
    assert_eq!(codex.0.outline(), ["Go 1=", "(subagent of Index(0) at 2 1) Look Seen"]);

    let mut without_ids = Client::new("GeminiCLI/0.72.0");
    without_ids.call("s", "u:Go", "c::Look").call("s", "u:Look", "a:Seen");
    assert_eq!(without_ids.0.outline()[1], "(subagent of Index(0) at 2 step-2-tool-0) Look Seen");

    let mut opencode = Client::new(OPENCODE);
    opencode.call("s", "u:Go", "c:1:Look").call("s/a", "u:Look", "c:2:Deeper").call("a/b", "u:Deeper", "a:Seen");
    assert_eq!(opencode.0.outline()[2], "(subagent of Index(1) at 2 2) Deeper Seen");
    assert!(opencode.runs().iter().all(|it| it.run.session_id.as_deref() == Some("s")));
}

#[test]
fn a_prompt_typed_in_mid_turn_is_a_step_of_the_user() {
    let note = "The user sent a new message while you were working:\nStop\n\nThis is how Claude Code surfaces it.";
    let reminder = format!("<system-reminder>\n{note}\n</system-reminder>");
    for tail in [format!("|u:{note}"), format!("|u:{reminder}"), format!("|s:{note}"), format!("\n\n{reminder}")] {
        let mut client = Client::new(CLAUDE);
        client.call("s", "u:Go", "c:1:").call("s", &format!("u:Go|c:1:|r:1:ok{tail}"), "a:Stopped");
        assert_eq!(typed(&client.runs()[0]), ["Go", "Stop"], "{tail}");
    }
}

#[test]
fn a_result_gives_its_call_a_verdict_and_a_time_only_for_a_known_agent() {
    let history = "u:Go|c:1:|r:1:Wall time: 2 seconds\nProcess exited with code 3\nOutput:";
    for (user_agent, expected) in [(CODEX, (Some(true), Some(2000.0))), ("curl/8", (None, None))] {
        let runs = Client::new(user_agent).call("s", "u:Go", "c:1:").call("s", history, "a:Done").runs();
        let call = &runs[0].steps[1].tool_calls[0];
        assert_eq!((call.is_error(), call.duration_ms), expected);
    }
}

#[test]
fn tools_are_gathered_from_a_message_and_from_later_calls() {
    let item = json!({"type": "additional_tools", "tools": [{"name": "exec"}]});
    let listed = Message::new(Role::System, vec![Part::other(item)]);
    assert_eq!(harness::defined_tools(&listed), Some(&json!([{"name": "exec"}])));
    let lists = [r#"[{"name":"a"}]"#, r#"[{"name":"b"},{"name":"a","strict":true}]"#].map(|it| it.to_owned().into());
    assert_eq!(harness::all_tools(lists.iter()).unwrap().as_json_text(), r#"[{"name":"a"},{"name":"b"}]"#);
}
