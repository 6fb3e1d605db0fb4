//! The Runs that leave a set's Bundles.

use std::{fs, path::Path, process::Command, time::Duration};

use bundle::{
    BoxError, Bundle, BundleCodec, Event, EventSink, Identity, Limit, Outcome, Recorder, Rejection,
    archive::TarZstd,
    async_trait,
    lifecycle::{ImportedParent, Step},
    transcript::{Message, Part, Role, ToolCall, Usage},
};
use pchronicle_core::Dataset;
use pvisor_core::{
    Attempt, Run,
    governance::{
        Action, ActionKind, TripMode, TripScope, Tripwire,
        authority::{Authority, Completion},
    },
    policy::{ActionRule, Limits, Policy},
};
use pvisor_gateway::{
    Gateway, Price, Scripted, Tool,
    replay::{Fidelity, Original, Replay, ToolOutput, Tools},
};
use pvisor_overlayfs::{OverlayFs, Selection, Stage};
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Set, copy};
use crate::programs::stdout;

pub(super) const TASK: &str = "Tidy the project.";
const WORKSPACE: &str = r"seq 3 > notes; echo old > gone; seq 50 > before; printf 'a\0' > image; echo : > tool";
/// The agent's two tool calls.
pub(super) const SCRIPTS: [&str; 2] = [
    r"echo 4 >> notes; printf 'b\0' > image; rm gone; cat notes",
    "mkdir src; echo new > src/added; mv before after; chmod +x tool; ln -s notes link; echo moved",
];
/// The changes that the set's Bundle has had applied.
pub(super) const APPLIED: [&str; 2] = ["gone", "image"];

pub(super) fn shell(folder: &Path, script: &str) -> String {
    stdout(Command::new("sh").args(["-ec", &format!("umask 022; {script}")]).current_dir(folder))
}

/// The workspace as the Run found it, and then after `scripts`.
pub(super) fn workspace(set: &Set, name: &str, scripts: &[&str]) -> std::path::PathBuf {
    let folder = set.at(name);
    fs::create_dir(&folder).unwrap();
    [WORKSPACE].iter().chain(scripts).for_each(|script| drop(shell(&folder, script)));
    folder
}

pub(super) async fn governor(set: &Set) -> Authority {
    Authority::open(set.at("governor.db")).await.unwrap()
}

/// A sink whose name does not depend on where the set lies. It rejects the first event.
pub(super) struct Picky;

#[async_trait]
impl EventSink for Picky {
    fn name(&self) -> String {
        "picky".into()
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        Ok(events.iter().filter(|event| event.seq == 1).map(|_| Rejection::new(1, "not wanted")).collect())
    }
}

struct Shell<'a>(&'a Attempt);

#[async_trait]
impl Tools for Shell<'_> {
    async fn call(&mut self, _step: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        let script = format!("umask 022; {}", call.parse_arguments::<Value>()?["script"].as_str().unwrap());
        let output = self.0.command("sh").args(["-ec", &script]).tool_call(call.id).output().await?;
        Ok(ToolOutput::new(String::from_utf8(output.stdout)?))
    }
}

/// Replays a Bundle in `workspace`, and gives the fidelity report.
pub(super) async fn replay(original: &Bundle, workspace: &Path, bundle: &Path, governor: Authority) -> Value {
    let prefix = Original::from_bundle(original).unwrap().whole();
    let replay = Replay::new(&prefix);
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    let run = prefix.run(bundle).filesystem(OverlayFs::new(workspace)).model(gateway.clone());
    let attempt = run.governor(governor).start().await.unwrap();
    replay.re_execute(&gateway, &mut Shell(&attempt)).await.unwrap();
    json!(Fidelity::from_bundle(&replay, &attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap())
}

pub(super) async fn write(site: &Set, dataset: &Dataset) {
    let (project, governor) = (workspace(site, "project", &[]), governor(site).await);
    let finished = finished(site, &project, &governor, dataset).await;
    let fidelity = replay(&finished, &project, &site.at("set/replay"), governor.clone()).await;
    site.write("set/fidelity.json", format!("{fidelity:#}\n"));
    fork(site, &finished, &governor).await;
    unsealed(site, dataset).await;
    Stage::open(&finished).unwrap().apply_governed(Selection::paths(APPLIED), governor).await.unwrap();
    TarZstd::new().export(&finished, fs::File::create(site.at("set/finished.tar.zst")).unwrap()).unwrap();
}

async fn finished(site: &Set, project: &Path, governor: &Authority, dataset: &Dataset) -> Bundle {
    let call = |(at, script): (usize, &&str)| {
        let call = Part::tool_call(format!("call_{}", at + 1), "shell", json!({ "script": script }));
        Message::new(Role::Assistant, vec![Part::text("Next."), call])
    };
    let replies = SCRIPTS.iter().enumerate().map(call).chain([Message::text(Role::Assistant, "Done.")]);
    let gateway = Gateway::builder().upstream(Scripted::new(replies)).alias("small", "small-1");
    let gateway = gateway.price("*", Price::per_million(1.0, 2.0)).build().unwrap();
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = server.local_addr().unwrap().port();
    tokio::spawn(async move { drop(server.accept().await) });
    let network = NetworkPolicy::deny_all().forward(port).unwrap().deny("blocked.test").unwrap();
    let network = OverlayNet::new(network.resolve("blocked.test", [127, 0, 0, 1].into()).unwrap());
    let control = network.control();
    let policy = Policy::new()
        .hide(".env")
        .limits(Limits::new().staged_bytes(1 << 30))
        .rule(ActionRule::never(ActionKind::Command, "git push*"))
        .rule(ActionRule::never(ActionKind::Tool, "erase").id("no erasing"))
        .rule(ActionRule::ask(ActionKind::Tool, "pay").argument_above("amount", 100.0))
        .rule(ActionRule::never(ActionKind::Apply, ".github/**"))
        .tripwire(Tripwire::denials(50));
    let run = Run::builder(site.at("set/finished")).task(TASK).task_id("tidy").agent("tidier").metadata("seed", 7);
    let run = run.policy(policy).governor(governor.clone()).checkpoint_tool_calls();
    let run = run.filesystem(OverlayFs::new(project)).network(network).model(gateway.clone());
    let attempt = run.capture(dataset.event_sink()).capture(Picky).start().await.unwrap();

    let connect = format!("exec 3<>/dev/tcp/127.0.0.1/{port}; cat <&3; exec 4<>/dev/tcp/blocked.test/{port}");
    attempt.command("bash").args(["-c", &connect]).output().await.unwrap();
    control.update(|policy| policy.deny("*.internal.test")).await.unwrap();
    attempt.command("git").arg("push").output().await.unwrap_err();
    govern(&attempt, governor).await;

    let tools = [Tool::new("shell", "Runs a script.", json!({"type": "object"}))];
    let mut history = vec![Message::text(Role::System, "Be brief."), Message::text(Role::User, TASK)];
    loop {
        let reply = gateway.chat("small", &history, &tools).await.unwrap().message;
        let Some(call) = reply.tool_calls().next() else { break };
        let id = call.id;
        let result = Shell(&attempt).call(0, call).await.unwrap().into_part(id);
        history.extend([reply, Message::new(Role::Tool, vec![result])]);
    }
    attempt.add_artifact("test.log", Some("call_2"), &b"2 passed\n"[..]).unwrap();
    attempt.record_reward(0.75).unwrap();
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    bundle.deliver(&Picky).await.unwrap();
    bundle.deliver(&dataset.event_sink()).await.unwrap();
    bundle
}

/// A denial, an approved payment, and a pause.
async fn govern(attempt: &Attempt, governor: &Authority) {
    attempt.gate().check(Action::tool("erase", json!({"all": true}))).await.unwrap_err();
    let pay = Action::tool("pay", json!({"amount": 250})).tool_call("call_0");
    let paying = governor.perform(attempt.gate(), "invoice-17", pay, async || Completion::Committed("tx-1".into()));
    let approving = until(async || match governor.pending_approvals().await.unwrap().pop() {
        Some(request) => governor.actor("on-call").unwrap().approve(&request.id, "fine").await.is_ok(),
        None => false,
    });
    tokio::join!(paying, approving).0.unwrap();

    let scope = TripScope::Run(attempt.run_id());
    let journal = attempt.bundle_dir().join("events.jsonl");
    let changes = || String::from_utf8_lossy(&fs::read(&journal).unwrap()).matches(r#""kind":"breaker""#).count();
    governor.trip(scope, TripMode::Pause, "a drill").await.unwrap();
    until(async || changes() == 1).await;
    governor.reset(scope, "over").await.unwrap();
    until(async || changes() == 2).await;
}

pub(super) async fn until(is_so: impl AsyncFn() -> bool) {
    let waiting = async {
        while !is_so().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), waiting).await.expect("it never happened");
}

/// Goes on from the finished Run's files, takes one change back, and runs out of time.
async fn fork(site: &Set, parent: &Bundle, governor: &Authority) {
    let run = Run::fork(parent, site.at("set/fork")).unwrap().filesystem(OverlayFs::fork(parent));
    let run = run.narrow(|policy| policy.rule(ActionRule::never(ActionKind::Model, "large-*")));
    let mut attempt = run.governor(governor.clone()).start().await.unwrap();
    let checkpoint = attempt.checkpoint().await.unwrap();
    attempt.files().unwrap().write("mistake", "oops\n").await.unwrap();
    attempt.checkpoint().await.unwrap();
    attempt.rewind(checkpoint).await.unwrap();
    attempt.files().unwrap().write("src/added", "newer\n").await.unwrap();
    attempt.finish(Outcome::LimitExceeded(Limit::Time)).await.unwrap();
}

/// A second Attempt, as a host that died in the middle of a line leaves it.
async fn unsealed(site: &Set, dataset: &Dataset) {
    let mut identity = Identity::new().task("Go on.").agent("crasher");
    identity.imported_parent = Some(ImportedParent::new("/elsewhere/run.json", 0, Some("elsewhere".into())));
    let first = Recorder::create(site.at("first"), identity).unwrap().seal(Outcome::Interrupted).unwrap();
    let recorder = Recorder::retry(site.at("second"), &first).unwrap();
    let mut step = Step::from(Message::text(Role::Assistant, "Halfway."));
    (step.model, step.usage) = (Some("small".into()), Some(Usage::new(11, 3)));
    recorder.record(&step).unwrap();
    recorder.deliver(&dataset.event_sink()).await.unwrap();
    copy(&site.at("second"), &site.at("set/unsealed"));
    site.write("set/unsealed/events.jsonl", site.read("second/events.jsonl") + TORN);
}

pub(super) const TORN: &str = r#"{"version":1,"run_id":"01"#;
