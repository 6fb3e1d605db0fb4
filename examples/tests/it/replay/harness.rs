//! A harness that keeps its loop outside the boundary, and replays through the libraries.

use pvisor_core::{
    Attempt, Dimension, Level, Outcome, Run,
    policy::{Limits, Policy},
};
use pvisor_gateway::{
    BoxError, ToolCall, async_trait,
    replay::{Fidelity, Original, Replay, ReplayError, ReplayVerdict, ToolOutput, Tools, Warning},
};
use pvisor_overlayfs::OverlayFs;

use super::*;

/// Its tools' arguments are shell scripts.
struct Shell<'a>(&'a Attempt);

#[async_trait]
impl Tools for Shell<'_> {
    async fn call(&mut self, _step: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
        Ok(ToolOutput::new(sh(self.0, call.arguments).await))
    }
}

async fn sh(attempt: &Attempt, script: &str) -> String {
    String::from_utf8(attempt.command("sh").args(["-c", script]).output().await.unwrap().stdout).unwrap()
}

fn calling(scripts: &[&str]) -> Scripted {
    let call = |(at, script)| Message::new(Role::Assistant, vec![Part::tool_call(format!("call_{at}"), "sh", script)]);
    Scripted::new(scripts.iter().enumerate().map(call).chain([Message::text(Role::Assistant, "Done.")]))
}

/// Runs the loop to its end. `after` is given each step's number once its tool has run.
async fn work(attempt: &Attempt, gateway: &Gateway, mut history: Vec<Message>, after: impl AsyncFn(usize)) {
    for step in 1.. {
        let reply = gateway.chat("m", &history, &[]).await.unwrap().message;
        let Some(call) = reply.tool_calls().next() else { return };
        let result = Message::tool_result(call.id, sh(attempt, call.arguments).await);
        history.extend([reply, result]);
        after(step).await;
    }
}

fn task() -> Vec<Message> {
    vec![Message::text(Role::User, "Work.")]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_is_forked_only_from_a_checkpoint_that_holds_all_of_its_work() {
    let (site, gateway) =
        (Site::new(), Gateway::new(calling(&["echo 1 > a", "echo 2 > a", "echo 3 > a", "echo 4 > a"])));
    let files = OverlayFs::new(site.at("project")).turn_checkpoint_bytes(0);
    let run = Run::builder(site.at("original")).filesystem(files);
    let attempt = run.model(gateway.clone()).start().await.unwrap();
    work(&attempt, &gateway, task(), async |step| {
        let open = (step == 1).then(|| attempt.files().unwrap()).inspect(|files| assert!(files.dir().is_ok()));
        attempt.checkpoint().await.unwrap();
        drop(open);
        match step {
            3 => attempt.files().unwrap().write("a", "late").await.unwrap(),
            4 => drop(sh(&attempt, "echo late > a").await),
            _ => {}
        }
    })
    .await;
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    let original = Original::from_bundle(&bundle).unwrap();
    for step in [1, 3, 4] {
        let missing = original.prefix(step).unwrap().checkpoint();
        assert!(matches!(missing, Err(ReplayError::NoCheckpoint { .. })), "step {step}: {missing:?}");
    }

    let prefix = original.prefix(2).unwrap();
    let replay = Replay::builder(&prefix).build_from_checkpoint().unwrap();
    let live = Scripted::new([Message::text(Role::Assistant, "Enough.")]);
    let gateway = Gateway::builder().replay(&replay).upstream(live).build().unwrap();
    let run = prefix.run(site.at("fork")).filesystem(OverlayFs::fork_at(&bundle, prefix.checkpoint().unwrap()));
    let attempt = run.model(gateway.clone()).start().await.unwrap();
    assert_eq!(sh(&attempt, "cat a").await, "2\n");
    work(&attempt, &gateway, prefix.transcript().unwrap(), async |_| {}).await;
    let fidelity = Fidelity::from_bundle(&replay, &attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap();
    assert_eq!((fidelity.verdict, fidelity.first_live_reply.unwrap().step), (ReplayVerdict::Unverified, 3));
    let lineage = "SELECT s.step_id, call.tool_call_id FROM runs c
        JOIN steps s ON s.run_key = c.parent_run_key AND s.step_id = c.parent_step
        JOIN tool_calls call ON call.run_key = s.run_key AND call.step_id = s.step_id WHERE parent_relation = 'replay'";
    assert_eq!(site.query(["fork", "original"], lineage), json!([{"step_id": 3, "tool_call_id": "call_1"}]));
}

#[tokio::test(flavor = "multi_thread")]
async fn files_that_differ_in_a_link_or_an_executable_bit_are_a_divergence() {
    let script = "cp seed copy; chmod $MODE copy; ln -s $TARGET link";
    let (site, gateway) = (Site::new(), Gateway::new(calling(&[script])));
    let start = async |run: Run, gateway: &Gateway, (mode, target): (&str, &str)| {
        let run = run.filesystem(OverlayFs::new(site.at("project"))).model(gateway.clone());
        run.env("MODE", mode).env("TARGET", target).start().await.unwrap()
    };
    let limits = Limits::new().staged_bytes(1 << 20);
    let policy = Policy::new().hide("secret").limits(limits).require(Dimension::Model, Level::Mediated);
    fs::create_dir(site.at("outside")).unwrap();
    let run = Run::builder(site.at("original")).policy(policy.clone().write_through(site.at("outside")));
    let attempt = start(run, &gateway, ("644", "seed")).await;
    work(&attempt, &gateway, task(), async |_| {}).await;
    let prefix = Original::from_bundle(&attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap().whole();
    assert_eq!(prefix.warnings(), [Warning::WrittenThrough(site.at("outside"))]);
    assert_eq!(prefix.policy(), policy, "it keeps what was forbidden, and opens nothing");

    for (name, variables, differing) in
        [("same", ("644", "seed"), &[][..]), ("mode", ("755", "seed"), &["copy"]), ("link", ("644", "copy"), &["link"])]
    {
        let replay = Replay::new(&prefix);
        let gateway = Gateway::builder().replay(&replay).build().unwrap();
        let attempt = start(prefix.run(site.at(name)), &gateway, variables).await;
        replay.re_execute(&gateway, &mut Shell(&attempt)).await.unwrap();
        let fidelity = Fidelity::from_bundle(&replay, &attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap();
        assert_eq!(
            fidelity.verdict,
            if differing.is_empty() { ReplayVerdict::Verified } else { ReplayVerdict::Diverged }
        );
        assert_eq!(fidelity.files.unwrap().iter().map(|file| &file.path).collect::<Vec<_>>(), differing);
    }
}
