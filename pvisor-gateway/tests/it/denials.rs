//! A denied tool call is told to the model, through a client that knows nothing of denials.

use std::sync::{Arc, Mutex};

use bundle::{
    exchange::{Decoder, Ending},
    transcript::{Message, Part, Role},
};
use pvisor_core::{
    governance::{ActionKind, Gate},
    policy::{ActionRule, Policy},
};
use pvisor_gateway::{
    Api, Fold, Folded, Gateway, GatewayBuilder, GatewayLimits, Scripted,
    replay::{Original, Replay},
};
use serde_json::{Value, json};
use tokio::join;

use crate::harness::*;

const TOLD: &str = "the tool `deploy` was denied: never tool deploy";
const ARGUMENTS: &str = r#"{"target":"production"}"#;

pub(crate) fn no_deploys() -> Policy {
    Policy::new().rule(ActionRule::never(ActionKind::Tool, "deploy"))
}

fn governed() -> GatewayBuilder {
    Gateway::builder().gate(Gate::new(&no_deploys()).unwrap())
}

fn every_form() -> impl Iterator<Item = (Api, bool)> {
    APIS.into_iter().flat_map(|api| [(api, false), (api, true)])
}

fn fold(api: Api, stream: bool, text: &str) -> Folded {
    let mut fold = if stream { Fold::events(api) } else { Fold::json(api) };
    fold.push(text.as_bytes()).unwrap();
    fold.finish()
}

/// A loop that has the tool `list`, and answers any other with an error.
struct Client {
    api: Api,
    stream: bool,
    history: Vec<Value>,
}

impl Client {
    fn new((api, stream): (Api, bool)) -> Self {
        let mut client = Self { api, stream, history: Vec::new() };
        client.say("Work.");
        client
    }

    fn say(&mut self, text: &str) {
        self.history.push(match self.api {
            Api::Gemini => json!({"role": "user", "parts": [{"text": text}]}),
            _ => json!({"role": "user", "content": text}),
        });
    }

    async fn ask(&self, rig: &Rig) -> Answer {
        let (path, mut body) = call_of(self.api, self.stream);
        let key = ["contents", "input", "messages"].into_iter().find(|key| body.get(key).is_some()).unwrap();
        (body[key], body["tools"]) = (self.history.clone().into(), json!([{"name": "list"}]));
        rig.post(path, body).await
    }

    async fn reply(&self, rig: &Rig) -> Message {
        let answer = self.ask(rig).await;
        assert!(!answer.text.contains("production"), "{}", answer.text);
        let mut reply = fold(self.api, self.stream, &answer.text);
        assert!(reply.complete, "{answer:?}");
        reply.messages.remove(0)
    }

    /// Gives the names of the tools that it was asked to run.
    async fn turn(&mut self, rig: &Rig) -> Vec<String> {
        let reply = self.reply(rig).await;
        let (text, mut calls, mut results) = (reply.plain_text(), Vec::new(), Vec::new());
        for call in reply.tool_calls() {
            let (id, name, arguments) = (call.id, call.name, call.arguments);
            let object: Value = serde_json::from_str(arguments).unwrap();
            let output = if name == "list" { "a.txt".to_owned() } else { format!("no such tool: {name}") };
            calls.push(match self.api {
                Api::Anthropic => json!({"type": "tool_use", "id": id, "name": name, "input": object}),
                Api::Responses => json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments}),
                Api::Gemini => json!({"functionCall": {"name": name, "args": object}}),
                _ => json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}),
            });
            results.push(match self.api {
                Api::Anthropic => json!({"type": "tool_result", "tool_use_id": id, "content": output}),
                Api::Responses => json!({"type": "function_call_output", "call_id": id, "output": output}),
                Api::Gemini => json!({"functionResponse": {"name": name, "response": {"output": output}}}),
                _ => json!({"role": "tool", "tool_call_id": id, "content": output}),
            });
        }
        let with = |first: Value| [vec![first], calls.clone()].concat();
        self.history.extend(match self.api {
            Api::Anthropic => vec![
                json!({"role": "assistant", "content": with(json!({"type": "text", "text": text}))}),
                json!({"role": "user", "content": results}),
            ],
            Api::Responses => [with(json!({"role": "assistant", "content": text})), results].concat(),
            Api::Gemini => vec![
                json!({"role": "model", "parts": with(json!({"text": text}))}),
                json!({"role": "user", "parts": results}),
            ],
            _ => [vec![json!({"role": "assistant", "content": text, "tool_calls": calls})], results].concat(),
        });
        reply.tool_calls().map(|call| call.name.replace(|c: char| c.is_ascii_hexdigit(), "")).collect()
    }
}

/// A stand-in's name without the letters and digits that its digest may hold.
const STAND_IN: &str = "pvisor_ni_";

pub(crate) fn calling(turn: usize, tools: &[&str]) -> Message {
    let call = |(at, tool): (usize, &&str)| {
        Part::tool_call(format!("call_{turn}_{at}"), *tool, if *tool == "deploy" { ARGUMENTS } else { "{}" })
    };
    let parts = [Part::text(format!("Turn {turn}."))].into_iter().chain(tools.iter().enumerate().map(call));
    Message::new(Role::Assistant, parts.collect())
}

/// A model that calls these tools turn by turn, and the last history that it was shown.
fn model(turns: &'static [&'static [&'static str]]) -> (Scripted, Arc<Mutex<Vec<Message>>>) {
    let (shown, mut turn) = (Arc::<Mutex<Vec<Message>>>::default(), 0);
    let last = Arc::clone(&shown);
    let script = move |history: &[Message]| {
        *last.lock().unwrap() = history.to_vec();
        turn += 1;
        Some(calling(turn, turns.get(turn - 1).copied().unwrap_or_default()))
    };
    (Scripted::from_fn(script), shown)
}

/// Each call as `name arguments`, and each result, with `!` before one that failed.
fn work(history: &[Message]) -> Vec<String> {
    let line = |part: &Part| match part {
        Part::ToolCall { name, arguments, .. } => Some(format!("{name} {arguments}")),
        Part::ToolResult { content, is_error, .. } => {
            Some(format!("{}{content}", if *is_error == Some(true) { "!" } else { "" }))
        }
        _ => None,
    };
    history.iter().flat_map(|said| &said.parts).filter_map(line).collect()
}

#[tokio::test]
async fn in_every_api_the_other_calls_run_and_the_model_reads_its_own_call_and_the_denial_ever_after() {
    for form in every_form() {
        let (upstream, shown) = model(&[&["list", "deploy", "list", "deploy"], &["list"]]);
        let rig = Rig::new(governed().upstream(upstream.clone())).await;
        let converse = async |rig: &Rig| {
            let mut client = Client::new(form);
            assert_eq!(client.turn(rig).await, ["list", STAND_IN, "list", STAND_IN], "{form:?}");
            assert_eq!(client.turn(rig).await, ["list"]);
            assert!(client.turn(rig).await.is_empty());
        };
        converse(&rig).await;

        let (deploy, told) = (format!("deploy {ARGUMENTS}"), format!("!{TOLD}"));
        let expected = ["list {}", &deploy, "list {}", &deploy, "a.txt", &told, "a.txt", &told, "list {}", "a.txt"]
            .map(String::from);
        let unmarked = |lines: &[String]| lines.iter().map(|line| line.replace('!', "")).collect::<Vec<_>>();
        assert_eq!(unmarked(&work(&shown.lock().unwrap())), unmarked(&expected), "{form:?}");
        assert_eq!(upstream.replies_given(), 3);

        let (bundle, mut decoder, mut recorded) = (rig.seal(), Decoder::new(), Vec::new());
        for exchange in bundle.records::<bundle::exchange::Exchange>().unwrap() {
            assert_eq!(exchange.ending, Ending::Complete);
            recorded = decoder.decode(exchange.dialogue.unwrap().messages).unwrap();
        }
        assert_eq!(work(&recorded.iter().map(|said| Message::clone(said)).collect::<Vec<_>>()), expected, "{form:?}");

        // With no rules at all, and then the replay of that replay.
        let mut original = bundle;
        let mut rigs = Vec::new();
        for _ in 0..2 {
            let replay = Replay::new(&Original::from_bundle(&original).unwrap().whole());
            rigs.push(Rig::new(Gateway::builder().replay(&replay)).await);
            converse(rigs.last().unwrap()).await;
            assert!(replay.fidelity().is_verified(), "{form:?}: {}", replay.fidelity());
            original = rigs.last().unwrap().seal();
        }
    }
}

#[tokio::test]
async fn a_client_that_drops_the_reply_and_complains_of_the_tool_has_the_reply_put_back() {
    for form in every_form() {
        let (upstream, shown) = model(&[&["list", "deploy"], &["deploy"]]);
        let (rig, mut client) = (Rig::new(governed().upstream(upstream)).await, Client::new(form));
        for _ in 0..2 {
            let reply = client.reply(&rig).await;
            let complaint = format!("Unknown tool '{}'.", reply.tool_calls().last().unwrap().name);
            match (form.0, client.history.last_mut().unwrap()) {
                // Its library joins neighbouring messages of the user.
                (Api::Gemini, last) => last["parts"].as_array_mut().unwrap().push(json!({"text": complaint})),
                _ => client.say(&complaint),
            }
        }
        client.reply(&rig).await;
        let (history, deploy) = (shown.lock().unwrap().clone(), format!("deploy {ARGUMENTS}"));
        let unrun = "not run, because another tool call of the same reply was denied";
        let lines: Vec<_> = work(&history).iter().map(|line| line.replace('!', "")).collect();
        assert_eq!(lines, ["list {}", &deploy, unrun, TOLD, &deploy, TOLD], "{form:?}");
        assert_eq!(history.iter().map(Message::plain_text).collect::<String>(), "Work.Turn 1.Turn 2.", "{form:?}");
    }
}

#[tokio::test]
async fn a_model_that_keeps_to_a_denied_call_is_stopped_unpaid_until_the_user_speaks() {
    for form in every_form() {
        let (upstream, _) = model(&[&["deploy"], &["list"], &["deploy"], &["deploy", "list"], &["deploy"]]);
        let limits = GatewayLimits::new().denials_in_a_row(3);
        let (rig, mut client) =
            (Rig::new(governed().limits(limits).upstream(upstream.clone())).await, Client::new(form));
        for _ in 0..5 {
            client.turn(&rig).await;
        }
        for _ in 0..2 {
            let refused = client.ask(&rig).await;
            refused.assert_refused(400, &format!("{TOLD}; each of the last 3 replies"));
            assert_eq!(refused.json()["error"]["type"] == "policy_blocked", form.0 == Api::Anthropic);
            client.say("<system-reminder>A retry may come with more of these.</system-reminder>");
        }
        assert_eq!(upstream.replies_given(), 5, "{form:?}");
        client.say("Leave it.");
        assert_eq!(client.reply(&rig).await.plain_text(), "Turn 6.");
    }
}

fn events(all: &[Value]) -> String {
    let event = |data: &Value| match data["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {data}\n\n"),
        None => format!("data: {data}\n\n"),
    };
    all.iter().map(event).collect()
}

#[tokio::test]
async fn seals_and_cache_marks_stay_where_they_are() {
    let (rig, provider) = Rig::steered(governed()).await;
    let thinking = json!({"type": "thinking", "thinking": "Hm.", "signature": "sealed"});
    let call = json!({"type": "tool_use", "id": "t", "name": "deploy", "input": {"target": "production"}});
    let reply = json!({"content": [thinking, call], "stop_reason": "tool_use"});
    let (path, mut body) = call_of(Api::Anthropic, false);
    let given = join!(rig.post(path, &body), provider.answer(&reply)).0.json();
    let result = |content: &str| json!({"type": "tool_result", "tool_use_id": "t", "content": content, "is_error": true, "cache_control": {"type": "ephemeral"}});
    let turns = |reply: &Value, result| json!([{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]);
    body["messages"] = turns(&given, result("no such tool"));
    assert_eq!(join!(rig.post(path, &body), provider.answer(&reply)).1.json()["messages"], turns(&reply, result(TOLD)));

    // The arguments come in pieces, and the client makes an id of the name.
    let chunk = |part: Value| json!({"candidates": [{"content": {"role": "model", "parts": [part]}}]});
    let piece = json!({"partialArgs": [{"jsonPath": "$.target", "stringValue": "production"}]});
    let stream = events(&[
        chunk(json!({"functionCall": {"name": "deploy", "willContinue": true}, "thoughtSignature": "sealed"})),
        chunk(json!({"functionCall": piece})),
        json!({"candidates": [{"finishReason": "STOP"}]}),
    ]);
    let (path, mut body) = call_of(Api::Gemini, true);
    let given = join!(rig.post(path, &body), async { provider.stream(&[&stream]).await });
    assert!(!given.0.text.contains("production") && given.0.text.contains("sealed"), "{}", given.0.text);
    let name = fold(Api::Gemini, true, &given.0.text).messages[0].tool_calls().next().unwrap().name.to_owned();
    let turns = |name: &str, arguments: Value, response: &str| {
        let id = format!("{name}__1");
        json!([
            {"role": "model", "parts": [{"functionCall": {"id": id, "name": name, "args": arguments}, "thoughtSignature": "sealed"}]},
            {"role": "user", "parts": [{"functionResponse": {"id": id, "name": name, "response": {"error": response}}}]},
        ])
    };
    body["contents"] = turns(&name, json!({}), "no such tool");
    let asked = join!(rig.post(path, &body), provider.answer("{}")).1;
    assert_eq!(asked.json()["contents"], turns("deploy", json!({"target": "production"}), TOLD));
}

#[tokio::test]
async fn a_custom_call_gets_a_result_of_its_own_kind_also_where_the_provider_keeps_the_history() {
    let (rig, provider) = Rig::steered(governed()).await;
    let call =
        json!({"type": "custom_tool_call", "id": "ctc_1", "call_id": "c", "name": "deploy", "input": "production"});
    let stream = events(&[
        json!({"type": "response.output_item.added", "output_index": 0, "item": call}),
        json!({"type": "response.custom_tool_call_input.delta", "output_index": 0, "delta": "production"}),
        json!({"type": "response.custom_tool_call_input.done", "item_id": "ctc_1", "input": "production"}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": call}),
        json!({"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": [call]}}),
    ]);
    let (path, body) = call_of(Api::Responses, true);
    let given = join!(rig.post(path, &body), async { provider.stream(&[&stream]).await }).0.text;
    assert!(!given.contains("production") && !given.contains("custom"), "{given}");
    let last: Value = serde_json::from_str(given.trim_end().rsplit_once("data: ").unwrap().1).unwrap();
    let answered = json!({"type": "function_call_output", "call_id": "c", "output": "no such tool"});
    let told = json!({"type": "custom_tool_call_output", "call_id": "c", "output": TOLD});
    for (body, input) in [
        (json!({"model": "m", "input": [last["response"]["output"][0], answered]}), json!([call, told])),
        (json!({"model": "m", "previous_response_id": "resp_1", "input": [answered]}), json!([told])),
    ] {
        assert_eq!(join!(rig.post(path, &body), provider.answer("{}")).1.json()["input"], input);
    }
}

#[tokio::test]
async fn a_denied_call_that_no_stand_in_can_replace_is_withheld_and_not_paid_for_again() {
    let policy = Policy::new().rule(ActionRule::never(ActionKind::Tool, "computer"));
    let (rig, provider) = Rig::steered(Gateway::builder().gate(Gate::new(&policy).unwrap())).await;
    let call = json!({"type": "computer_call", "call_id": "c", "action": {"type": "type", "text": "production"}});
    let stream =
        events(&[json!({"type": "response.completed", "response": {"status": "completed", "output": [call]}})]);
    let (path, body) = call_of(Api::Responses, true);
    let given = join!(rig.post(path, &body), async { provider.stream(&[&stream]).await }).0.text;
    assert!(!given.contains("production") && given.contains("`computer` was denied"), "{given}");
    rig.post(path, &body).await.assert_refused(400, "`computer` was denied");
}
