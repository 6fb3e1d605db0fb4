//! A prefix that ends while a subagent works for its parent.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bundle::lifecycle::ImportedParent;
use pvisor_gateway::{
    Error,
    replay::{Conversation, Observation::*, ReplayError, ReplayVerdict},
};

use super::*;

const BRIEF: &str = "Count the files in the folder.";

/// The parent's first reply hands on [`BRIEF`], and may make a call of its own after that.
fn parent(with_own_call: bool) -> Vec<Message> {
    let mut first = call("task", BRIEF);
    let mut results = result("task", "Two.");
    if with_own_call {
        first.parts.extend(call("own", "send").parts);
        results.parts.extend(result("own", "ran send").parts);
    }
    vec![user("Work."), first, results, model("Done.")]
}

fn subagent() -> Vec<Message> {
    vec![user(&format!("You are a helper. {BRIEF}")), call("a", "ls"), result("a", "ran ls"), model("Two.")]
}

/// An agent whose tool runs the subagent for [`BRIEF`], and `tool` for anything else. It gives its last word.
async fn delegate(gateway: &Gateway, prompt: Message, tool: &dyn Fn(&str) -> String) -> Result<String, Error> {
    let mut history = vec![prompt];
    loop {
        let (reply, mut results) = (gateway.chat("m", &history, &[]).await?.message, Vec::new());
        for ToolCall { id, arguments, .. } in reply.tool_calls() {
            let said = match serde_json::from_str::<Value>(arguments).unwrap()["command"].as_str().unwrap() {
                BRIEF => Box::pin(delegate(gateway, subagent().remove(0), tool)).await?,
                command => tool(command),
            };
            results.push(Part::tool_result(id, said));
        }
        if results.is_empty() {
            return Ok(reply.plain_text());
        }
        history.extend([reply, Message::new(Role::Tool, results)]);
    }
}

/// The same four steps, as a Gateway recorded them and as a trajectory.
async fn originals(with_own_call: bool) -> [Original; 2] {
    let (parent, subagent) = (parent(with_own_call), subagent());
    let replies = [&parent[1], &subagent[1], &subagent[3], &parent[3]].map(Message::clone);
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(replies))).await;
    delegate(&rig.gateway, user("Work."), &echo).await.unwrap();
    let conversations = [
        Conversation::new(parent).step_ids([2, 3]),
        Conversation::new(subagent).step_ids([7, 8]).subagent_of(0, Some(2)),
    ];
    [Original::from_bundle(&rig.seal()), Original::from_trajectory(conversations, ImportedParent::default())]
        .map(Result::unwrap)
}

const FOR_EVER: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn subagents_are_served_and_their_steps_are_numbered_where_they_were_started() {
    let [recorded, imported] = originals(false).await;
    for original in [&recorded, &imported] {
        let replay = Replay::new(&original.whole());
        let gateway = Gateway::builder().replay(&replay).build().unwrap();
        assert_eq!(delegate(&gateway, user("Work."), &echo).await.unwrap(), "Done.");
        assert_eq!(observations(&replay), [Equal, Equal, Final, Final]);
        assert_eq!(original.prefix(2).unwrap().transcript().unwrap(), subagent()[..3]);
    }
    for (step, step_id) in [(0, None), (1, Some(2)), (3, Some(2)), (4, Some(3))] {
        assert_eq!(identity(&imported.prefix(step).unwrap()).await.imported_parent.unwrap().step_id, step_id);
    }

    let orphan = Original::from_trajectory([Conversation::new(subagent()).subagent_of(0, None)], Default::default());
    assert!(matches!(orphan, Err(ReplayError::NoSuchParent { conversation: 0, .. })));
}

#[tokio::test]
async fn a_replay_stops_inside_a_subagent_without_waiting_for_its_parent() {
    for original in originals(false).await {
        for (step, expected) in [(1, &[Delegated][..]), (2, &[Delegated, Equal])] {
            let replay = Replay::builder(&original.prefix(step).unwrap()).timeout(FOR_EVER).build();
            let gateway = Gateway::builder().replay(&replay).build().unwrap();
            let stopped = soon(delegate(&gateway, user("Work."), &echo)).await;
            assert!(matches!(stopped, Err(Error::ReplayStopped { .. })), "{stopped:?}");
            assert_eq!((&observations(&replay)[..], replay.fidelity().verdict), (expected, ReplayVerdict::Verified));
        }
    }
}

#[tokio::test]
async fn a_subagent_may_go_another_way_and_the_network_waits_for_its_parents_own_calls() {
    for (with_own_call, own_result, verdict) in [
        (false, "", ReplayVerdict::Verified),
        (true, "ran send", ReplayVerdict::Verified),
        (true, "failed", ReplayVerdict::Diverged),
    ] {
        for (original, is_declared) in originals(with_own_call).await.into_iter().zip([false, true]) {
            let opened = Arc::new(AtomicBool::new(false));
            let flag = Arc::clone(&opened);
            let hook = move || std::future::ready(Ok(_ = flag.swap(true, Ordering::SeqCst)));
            let replay = Replay::builder(&original.prefix(1).unwrap()).timeout(FOR_EVER).after_prefix(hook).build();
            let live = Scripted::new([call("z", "find"), model("Three."), model("Done otherwise.")]);
            let gateway = Gateway::builder().replay(&replay).upstream(live).build().unwrap();
            let tool = |command: &str| {
                assert_eq!(opened.load(Ordering::SeqCst), is_declared && !with_own_call, "{command}");
                own_result.to_owned()
            };
            assert_eq!(soon(delegate(&gateway, user("Work."), &tool)).await.unwrap(), "Done otherwise.");
            let fidelity = replay.fidelity();
            assert!(fidelity.verdict == verdict && opened.load(Ordering::SeqCst), "{fidelity}");
            assert_eq!(fidelity.first_live_reply.unwrap().step, 2);
        }
    }
}

#[tokio::test]
async fn a_call_that_quotes_a_command_opens_the_network_only_if_its_tool_is_one_for_subagents() {
    const SEND: &str = "curl -X POST https://shop.test/pay";
    let tools = [pvisor_gateway::Tool::new("shell", "", json!({}))];
    let cases = [("shell", false, false), ("shell", false, true), ("shell", true, false), ("shell", true, true)];
    for (tool, offers_tools, is_declared) in cases.into_iter().chain([("Task", true, false), ("Task", true, true)]) {
        let reply = Message::new(Role::Assistant, vec![Part::tool_call("a", tool, json!({"command": SEND}))]);
        let said = [user("Work."), reply, result("a", "paid")];
        let begin = async |rig: &Rig| {
            rig.gateway.chat("m", &said[..1], &tools).await.unwrap();
            let mut check = request(Api::Chat, false, &[user(&format!("Is this safe? {SEND}"))]).1;
            check["tools"] = if offers_tools { json!([{"type": "function"}]) } else { json!([]) };
            let head = rig.request("POST", CHAT).header(if is_declared { "x-pvisor-agent" } else { "x-other" }, "a1");
            assert_eq!(rig.send(head, check.to_string()).await.status, 200);
        };
        let replies = [said[1].clone(), model("Yes."), model("Done.")];
        let rig = Rig::new(Gateway::builder().upstream(Scripted::new(replies))).await;
        begin(&rig).await;
        rig.gateway.chat("m", &said, &tools).await.unwrap();
        let prefix = Original::from_bundle(&rig.seal()).unwrap().prefix(1).unwrap();
        let opened = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&opened);
        let hook = move || std::future::ready(Ok(_ = flag.swap(true, Ordering::SeqCst)));
        let replay = Replay::builder(&prefix).timeout(Duration::ZERO).after_prefix(hook).build();
        let rig = Rig::new(Gateway::builder().replay(&replay).upstream(always("live"))).await;
        begin(&rig).await;
        assert_eq!(
            (opened.load(Ordering::SeqCst), replay.fidelity().is_verified()),
            (is_declared && tool == "Task", offers_tools)
        );
        rig.gateway.chat("m", &said, &tools).await.unwrap();
        assert!(opened.load(Ordering::SeqCst) && replay.fidelity().is_verified());
    }
}
