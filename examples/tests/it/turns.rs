//! Checkpoints at model turns, and whom they name, for loops outside and inside the boundary.

mod agents;

use std::{fs, path::Path};

use pvisor_core::{Attempt, Bundle, Outcome, Run, driver::CheckpointId};
use pvisor_gateway::{Gateway, Message, Part, Role, Scripted, replay::Original};
use pvisor_overlayfs::{Backend, OverlayFs, Stage};
use serde_json::{Value, json};

use crate::programs::workspace;

fn calling(calls: &[(&str, &str)]) -> Message {
    let call = |(id, command): &(&str, &str)| Part::tool_call(*id, "sh", json!({"command": command}));
    Message::new(Role::Assistant, calls.iter().map(call).collect())
}

fn text(words: &str) -> Message {
    Message::text(Role::Assistant, words)
}

async fn start(top: &Path, files: OverlayFs, replies: Vec<Message>) -> (Attempt, Gateway) {
    let gateway = Gateway::new(Scripted::new(replies));
    (Run::builder(top.join("bundle")).filesystem(files).model(gateway.clone()).start().await.unwrap(), gateway)
}

/// A loop outside, which tags each command with its call.
async fn work(attempt: &Attempt, gateway: &Gateway) {
    let mut history = vec![Message::text(Role::User, "Work.")];
    loop {
        let reply = gateway.chat("m", &history, &[]).await.unwrap().message;
        history.push(reply.clone());
        for call in reply.tool_calls() {
            let arguments: Value = call.parse_arguments().unwrap();
            let mut command = attempt.command("sh");
            command.args(["-c", arguments["command"].as_str().unwrap()]).tool_call(call.id).output().await.unwrap();
            history.push(Message::tool_result(call.id, "done"));
        }
        if !reply.has_tool_calls() {
            return;
        }
    }
}

/// Each change as `PATH CALL TURN`.
fn named(bundle: &Bundle) -> Vec<String> {
    let changes = Stage::open(bundle).unwrap().review().unwrap().changes.into_iter();
    let line = |path: &Path, call: Option<String>, turn: Option<u64>| {
        format!(
            "{} {} {}",
            path.display(),
            call.unwrap_or("-".into()),
            turn.map_or("-".into(), |turn| turn.to_string())
        )
    };
    changes.map(|change| line(&change.path, change.tool_call_id, change.turn)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_loop_outside_gets_a_checkpoint_at_each_turn_to_fork_from_and_rewind_to() {
    for backend in [Backend::Overlay, Backend::Copy] {
        let (top, project) = workspace();
        let replies = vec![
            calling(&[("a", "echo 1 > one; mkdir -p deep/er; echo 1 > deep/er/two")]),
            calling(&[("b", "cat one")]),
            calling(&[("c", "echo 2 > deep/er/two")]),
            calling(&[("d", "touch left"), ("e", "rm file")]),
            calling(&[("f", "touch undone")]),
            text("Done."),
        ];
        let (mut attempt, gateway) = start(top.path(), OverlayFs::new(&project).backend(backend), replies).await;
        work(&attempt, &gateway).await;
        attempt.rewind(CheckpointId::new(5)).await.unwrap();
        let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
        assert_eq!(named(&bundle), ["deep/er/two c 3", "file - 4", "left - 4", "one a 1"]);

        let stage = Stage::open(&bundle).unwrap();
        let listed = stage.checkpoints().unwrap().into_iter().map(|saved| json!([saved.turn, saved.changed]));
        let expected = json!([
            [null, []],
            [1, ["deep", "one"]],
            [2, []],
            [3, ["deep/er/two"]],
            [4, ["file", "left"]],
            [5, ["undone"]]
        ]);
        assert_eq!(listed.collect::<Value>(), expected);
        let mut page = Vec::new();
        stage.write_html(&mut page).unwrap();
        for view in [stage.review().unwrap().to_string(), String::from_utf8(page).unwrap()] {
            assert!(view.contains("by c in turn 3") && view.contains("in turn 4"), "{view}");
        }

        let second = Original::from_bundle(&bundle).unwrap().prefix(2).unwrap().checkpoint().unwrap();
        let fork = Run::fork(&bundle, top.path().join("fork")).unwrap().filesystem(OverlayFs::fork_at(&bundle, second));
        let fork = fork.start().await.unwrap();
        assert_eq!(fork.command("cat").arg("deep/er/two").output().await.unwrap().stdout, b"1\n");
        assert_eq!(named(&fork.finish(Outcome::Succeeded).await.unwrap()), ["deep/er/two a -", "one a -"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_is_named_beside_a_server_but_never_for_what_the_server_wrote() {
    let (top, project) = workspace();
    // It appends a line for each line that it is sent, and says when it waits again.
    let server = "mkfifo /tmp/in /tmp/out; (while read a; do echo $a >> log; echo >&3; done <>/tmp/in 3<>/tmp/out) >/dev/null 2>&1 &";
    let replies = vec![
        calling(&[("serve", &format!("{server} echo 0 >/tmp/in; read a </tmp/out; sleep 0.3"))]),
        calling(&[("quiet", "touch unsaid")]),
        calling(&[("busy", "echo 1 >/tmp/in; read a </tmp/out; cat log; echo 1 > said; touch doubtful")]),
        text("Done."),
    ];
    let (attempt, gateway) = start(top.path(), OverlayFs::new(&project), replies).await;
    work(&attempt, &gateway).await;
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(named(&bundle), ["doubtful - 3", "log - 3", "said busy 3", "unsaid quiet 2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn turn_checkpoints_stop_at_their_limit_and_later_changes_are_not_credited_to_the_last_turn() {
    for (limit, first, checkpoints) in [(0, "one - -", 0), (5, "one a 1", 3)] {
        let (top, project) = workspace();
        let work_of = [("a", "touch one; echo 12345 > built"), ("b", "rm built"), ("c", "touch two"), ("d", "true")];
        let replies = work_of.iter().map(|call| calling(&[*call])).chain([text("Done.")]).collect();
        let (attempt, gateway) =
            start(top.path(), OverlayFs::new(&project).turn_checkpoint_bytes(limit), replies).await;
        work(&attempt, &gateway).await;
        let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
        assert_eq!(named(&bundle), [first, "two - -"]);
        assert_eq!(Stage::open(&bundle).unwrap().checkpoints().unwrap().len(), checkpoints);
    }
}

/// A line of bash that sends a request in the Chat API: a prompt, then each of these calls with a result.
fn ask(prompt: &str, offers_tools: bool, answered: &[(&str, &str)]) -> String {
    let mut messages = vec![json!({"role": "user", "content": prompt})];
    for (id, command) in answered {
        let function = json!({"name": "sh", "arguments": json!({"command": command}).to_string()});
        messages
            .push(json!({"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}));
        messages.push(json!({"role": "tool", "tool_call_id": id, "content": "done"}));
    }
    let tools = offers_tools.then(|| json!({"type": "function", "function": {"name": "sh"}}));
    format!("ask '{}'", json!({"model": "m", "messages": messages, "tools": Vec::from_iter(tools)}))
}

const ASK: &str = r#"ask() {
    port=${ANTHROPIC_BASE_URL##*:}; exec 3<>/dev/tcp/127.0.0.1/$port
    printf 'POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\n' >&3
    printf 'Authorization: Bearer %s\r\nContent-Length: %s\r\n\r\n%s' "$OPENAI_API_KEY" ${#1} "$1" >&3
    while read -r line; do :; done <&3
}"#;

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_inside_is_followed_through_asides_retries_and_nested_subagents_to_its_last_turn() {
    let (top, project) = workspace();
    let (outer, inner) = (("outer", "Look into the parser, please."), ("inner", "Look into the lexer, please."));
    let (first, again, deep) = (("first", "make"), ("again", "make"), ("deep", "make"));
    let steps = [
        (ask("Work.", true, &[]), calling(&[first]), "touch before-title"),
        (ask("Give a title.", false, &[]), text("A title"), "touch after-title"),
        (ask("Work.", true, &[first]), calling(&[("lost", "make")]), ""),
        (ask("Work.", true, &[first]), calling(&[again]), "touch retried"),
        (ask("Work.", true, &[first, again]), calling(&[outer]), ""),
        (ask(outer.1, true, &[]), calling(&[inner]), ""),
        (ask(inner.1, true, &[]), calling(&[deep]), "touch nested"),
        (ask(inner.1, true, &[deep]), text("Lexed."), ""),
        (ask(outer.1, true, &[inner]), text("Parsed."), ""),
        (ask("Work.", true, &[first, again, outer]), calling(&[("last", "make")]), "touch unanswered"),
    ];
    let script: String = steps.iter().map(|(request, _, work)| format!("{request}\n{work}\n")).collect();
    let (attempt, _) = start(top.path(), OverlayFs::new(&project), steps.map(|(_, reply, _)| reply).into()).await;
    let agent =
        attempt.command("bash").args(["-ec", &format!("{ASK}\ntouch at-start\n{script}")]).output().await.unwrap();
    assert_eq!(String::from_utf8_lossy(&agent.stderr), "");
    attempt.command("touch").arg("by-host").output().await.unwrap();
    let expected = [
        "after-title first 1",
        "at-start - -",
        "before-title first 1",
        "by-host - -",
        "nested deep 7",
        "retried again 4",
        "unanswered last 10",
    ];
    assert_eq!(named(&attempt.finish(Outcome::Succeeded).await.unwrap()), expected);
    assert_eq!(fs::read_dir(project).unwrap().count(), 1);
}
