//! Replays, and a client that keeps a conversation in any of the four APIs.

mod denials;
mod matching;
mod preparing;
mod real_model;
mod serving;
mod subagents;
mod volatile;

use bundle::{
    Bundle,
    transcript::{Message, Part, Role, ToolCall},
};
use pvisor_gateway::{
    Api, Fold, Gateway, GatewayBuilder, Scripted,
    replay::{Observation, Original, Prefix, Replay},
};
use serde_json::{Value, json};

use crate::harness::*;

fn call(id: &str, command: &str) -> Message {
    Message::new(Role::Assistant, vec![Part::tool_call(id, "shell", json!({"command": command}))])
}

fn result(id: &str, text: &str) -> Message {
    Message::new(Role::Tool, vec![Part::tool_result(id, text)])
}

fn user(text: &str) -> Message {
    Message::text(Role::User, text)
}

fn model(text: &str) -> Message {
    Message::text(Role::Assistant, text)
}

fn script() -> [Message; 3] {
    [call("a", "one"), call("b", "two"), model("Done.")]
}

/// What [`script`] comes to with the tool [`echo`].
fn conversation() -> Vec<Message> {
    let [first, second, last] = script();
    vec![user("Work."), first, result("a", "ran one"), second, result("b", "ran two"), last]
}

/// What a replay of this prefix records of itself.
async fn identity(prefix: &Prefix) -> bundle::Identity {
    let folder = tempfile::tempdir().unwrap();
    let attempt = prefix.run(folder.path().join("bundle")).start().await.unwrap();
    attempt.finish(bundle::Outcome::Succeeded).await.unwrap().manifest().identity.clone()
}

fn echo(command: &str) -> String {
    format!("ran {command}")
}

/// The path and body of a request for the next message.
fn request(api: Api, stream: bool, history: &[Message]) -> (&'static str, Value) {
    let (path, mut body) = call_of(api, stream);
    let replies = history.iter().filter(|said| said.role == Role::Assistant).count() as u64;
    let original = Original::from_transcript(history.iter().cloned().chain([model("")])).unwrap();
    let Value::Object(members) = original.prefix(replies).unwrap().messages(api).unwrap() else { panic!() };
    body.as_object_mut().unwrap().extend(members);
    (path, body)
}

/// The reply's message, unless it is an error, and the reply as it came.
async fn ask(rig: &Rig, (api, stream): (Api, bool), history: &[Message]) -> (Option<Message>, Answer) {
    let (path, body) = request(api, stream, history);
    let answer = rig.post(path, body).await;
    let mut fold = if stream { Fold::events(api) } else { Fold::json(api) };
    fold.push(answer.text.as_bytes()).unwrap();
    (fold.finish().messages.pop().filter(|_| answer.status == 200), answer)
}

/// An agent that runs each call with `tool`, until a reply has none or is an error.
async fn agent(rig: &Rig, form: (Api, bool), prompt: &str, tool: impl Fn(&str) -> String) -> Vec<Answer> {
    let (mut history, mut answers) = (vec![user(prompt)], Vec::new());
    loop {
        let (reply, answer) = ask(rig, form, &history).await;
        answers.push(answer);
        let Some(reply) = reply.filter(|reply| reply.has_tool_calls()) else { return answers };
        let run = |ToolCall { id, arguments, .. }| {
            Part::tool_result(id, tool(serde_json::from_str::<Value>(arguments).unwrap()["command"].as_str().unwrap()))
        };
        let results = Message::new(Role::Tool, reply.tool_calls().map(run).collect());
        history.extend([reply, results]);
    }
}

const PLAIN: (Api, bool) = (Api::Chat, false);

/// The Rig keeps the Bundle's folder.
async fn record(builder: GatewayBuilder, form: (Api, bool)) -> (Rig, Bundle, Vec<Answer>) {
    let rig = Rig::new(builder.upstream(Scripted::new(script()))).await;
    let answers = agent(&rig, form, "Work.", echo).await;
    let bundle = rig.seal();
    (rig, bundle, answers)
}

async fn recorded(step: u64) -> Prefix {
    let (_rig, bundle, _) = record(Gateway::builder(), PLAIN).await;
    Original::from_bundle(&bundle).unwrap().prefix(step).unwrap()
}

async fn serving(replay: &Replay) -> Rig {
    Rig::new(Gateway::builder().replay(replay)).await
}

fn observations(replay: &Replay) -> Vec<Observation> {
    replay.fidelity().steps.into_iter().map(|step| step.observation).collect()
}
