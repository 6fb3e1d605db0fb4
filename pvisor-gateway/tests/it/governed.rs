//! Model calls and the tool calls in their replies, under rules and a governor.

use std::time::Duration;

use bundle::{
    Dimension, EffectState, Outcome,
    exchange::Ending,
    transcript::{Message, Part, Role},
};
use pvisor_core::{
    Attempt, Run,
    governance::{
        Action, ActionKind, Gate, TripMode, Tripwire,
        authority::{Approval, AuditEvent, Authority},
    },
    policy::{ActionRule, Policy},
};
use pvisor_gateway::{Api, Error, Fold, Gateway, GatewayBuilder, Scripted};
use serde_json::json;
use tokio::join;

use crate::{harness::*, routes::Office};

const ARGUMENTS: &str = r#"{"target":"production"}"#;

/// Says a word, and then calls these tools.
fn calling(tools: &'static [&'static str]) -> Scripted {
    let calls = || tools.iter().map(|tool| Part::tool_call(format!("call_{tool}"), *tool, ARGUMENTS));
    Scripted::from_fn(move |_| {
        Some(Message::new(Role::Assistant, [Part::text("Ready")].into_iter().chain(calls()).collect()))
    })
}

fn call_delta(name: &str, arguments: &str) -> String {
    let call = json!({"index": 0, "function": {"name": name, "arguments": arguments}});
    format!("data: {}\n\n", json!({"choices": [{"delta": {"tool_calls": [call]}}]}))
}

#[tokio::test]
async fn a_breaker_on_cost_denies_a_model_without_a_price() {
    for is_the_governors in [false, true] {
        let (office, wired) = (Office::new().await, Policy::new().tripwire(Tripwire::cost_usd(100.0)));
        let price = pvisor_gateway::Price::per_million(1.0, 1.0);
        let gateway = Gateway::builder().upstream(always("x")).price("priced", price).build().unwrap();
        office.authority.set_policy(&if is_the_governors { wired.clone() } else { Policy::new() }).unwrap();
        let _attempt = office.start(if is_the_governors { Policy::new() } else { wired }, &gateway).await;
        gateway.chat("priced", &[], &[]).await.unwrap();
        assert!(gateway.chat("other", &[], &[]).await.unwrap_err().to_string().contains("has no price"));
    }
}

async fn next_request(authority: &Authority) -> Approval {
    soon(async {
        loop {
            match authority.pending_approvals().await.unwrap().pop() {
                Some(request) => return request,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    })
    .await
}

impl Office {
    fn gateway(&self) -> GatewayBuilder {
        Gateway::builder().gate(self.authority.actor("agent").unwrap().gate())
    }

    async fn start(&self, policy: Policy, gateway: &Gateway) -> Attempt {
        let run = Run::builder(self.folder.path().join("bundle")).policy(policy).model(gateway.clone());
        run.governor(self.authority.actor("agent").unwrap()).host_toolchains().start().await.unwrap()
    }
}

#[tokio::test]
async fn in_every_api_a_tool_call_reaches_the_client_only_once_it_is_approved() {
    let office = Office::new().await;
    for (api, stream) in APIS.into_iter().flat_map(|api| [(api, false), (api, true)]) {
        let (path, body) = call_of(api, stream);
        let direct = Rig::new(Gateway::builder().upstream(calling(&["plain", "ask"]))).await.post(path, &body).await;
        let rig = Rig::new(office.gateway().upstream(calling(&["plain", "ask"]))).await;
        let decide = async |approve| {
            let request = next_request(&office.authority).await;
            assert_eq!(request.action, Action::tool_text("ask", ARGUMENTS).tool_call("call_ask"), "{api}");
            if approve {
                office.authority.approve(&request.id, "").await
            } else {
                office.authority.deny(&request.id, "no").await
            }
        };
        let (approved, _) = join!(rig.post(path, &body), decide(true));
        let read = |text: &str| {
            let mut fold = if stream { Fold::events(api) } else { Fold::json(api) };
            fold.push(text.as_bytes()).unwrap();
            fold.finish()
        };
        assert_eq!((read(&approved.text), approved.text.len()), (read(&direct.text), direct.text.len()), "{api}");

        let (denied, _) = join!(rig.post(path, &body), decide(false));
        assert!(denied.status == 200 && read(&denied.text).complete, "{api}: {}", denied.text);
        let given = read(&denied.text).messages.remove(0);
        let calls: Vec<_> = given.tool_calls().map(|call| (format!("{:.13}", call.name), call.arguments)).collect();
        let reason = r#"{"reason":"the tool `ask` was denied: host denied it: no"}"#;
        assert_eq!(calls, [("plain".to_owned(), ARGUMENTS), ("pvisor_denied".to_owned(), reason)], "{api}");

        let bundle = rig.seal();
        let effects = bundle.effects().unwrap().into_iter().filter(|effect| effect.state == EffectState::Denied);
        assert_eq!(effects.map(|effect| effect.action + " " + &effect.target).collect::<Vec<_>>(), ["tool_call ask"]);
    }
}

#[tokio::test]
async fn text_flows_at_once_and_other_calls_go_on_while_a_tool_call_is_held() {
    let office = Office::new().await;
    let (rig, provider) = Rig::steered(office.gateway()).await;
    let (reply, mut asked) = join!(rig.open(CHAT, call_of(Api::Chat, true).1), async {
        let mut asked = provider.next().await;
        asked.begin_stream().await;
        asked.chunk(&delta("Ready")).await;
        asked
    });
    let mut reply = reply.into_body();
    assert_eq!(soon(reply.next()).await.unwrap().unwrap(), delta("Ready"));
    let rest = call_delta("as", r#"{"n":"#) + &call_delta("k", "1}") + &delta("After") + "data: [DONE]\n\n";
    for piece in rest.as_bytes().chunks(7).chain([&b""[..]]) {
        asked.chunk(str::from_utf8(piece).unwrap()).await;
    }
    let request = tokio::select! {
        early = reply.next() => panic!("{early:?} was not held"),
        request = next_request(&office.authority) => request,
    };
    assert_eq!(request.action, Action::tool("ask", json!({"n": 1})));
    assert_eq!(join!(rig.post(CHAT, hi()), provider.answer(chat_reply("x", 1, 1))).0.status, 200);
    office.authority.approve(&request.id, "").await.unwrap();
    assert_eq!(soon(reply.bytes()).await.unwrap(), rest);
}

#[tokio::test]
async fn a_tool_call_that_cannot_be_read_whole_is_withheld() {
    let office = Office::new().await;
    let (rig, provider) = Rig::steered(office.gateway()).await;
    let (cut, garbled) = (call_delta("plain", r#"{"target":"production"#), "data: {\"tool_calls\": production\n\n");
    for (reads, cause) in [(&[&*cut][..], "unfinished reply"), (&[garbled, "data: [DONE]\n\n"], "cannot be read")] {
        let (answer, _) = join!(rig.post(CHAT, call_of(Api::Chat, true).1), provider.stream(reads));
        assert!(answer.text.contains(cause) && !answer.text.contains("production"), "{}", answer.text);
    }
    let (answer, _) = join!(rig.post(CHAT, hi()), provider.answer("{\"choices\": production"));
    answer.assert_refused(400, "cannot be read");
    let failing = async { provider.next().await.reply(429, "", b"slow down").await };
    let (answer, ()) = join!(rig.post(CHAT, hi()), failing);
    assert_eq!((answer.status, &*answer.text), (429, "slow down"));
}

#[tokio::test]
async fn a_reply_that_is_fetched_later_is_held_too() {
    let office = Office::new().await;
    let (rig, provider) = Rig::steered(office.gateway()).await;
    let queued = json!({"id": "resp_1", "status": "queued", "output": []});
    join!(rig.post("/v1/responses", json!({"model": "m", "input": "Hi", "background": true})), provider.answer(queued));
    let call = json!({"type": "function_call", "call_id": "c", "name": "never", "arguments": "{}"});
    let done = json!({"id": "resp_1", "status": "completed", "output": [call]});
    let (fetched, _) = join!(rig.send(rig.request("GET", "/v1/responses/resp_1"), ""), provider.answer(done));
    let given = &fetched.json()["output"][0];
    assert!(given["name"] != "never" && given["arguments"].to_string().contains("never tool never"), "{given}");
}

#[tokio::test]
async fn a_denied_model_is_never_called_under_any_name() {
    let (upstream, policy) = (always("x"), Policy::new().rule(ActionRule::allow(ActionKind::Model, "small")));
    let builder =
        Gateway::builder().upstream(upstream.clone()).alias("cheap", "large").gate(Gate::new(&policy).unwrap());
    let rig = Rig::new(builder).await;
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (path, body) in [
        (CHAT, json!({"model": "large", "messages": messages})),
        (CHAT, json!({"model": "cheap", "messages": messages})),
        (CHAT, json!({"model": "small", "models": ["large"], "messages": messages})),
        ("/v1/messages/count_tokens", json!({"model": "large", "messages": messages})),
    ] {
        rig.post(path, body).await.assert_refused(400, "the model `large` was denied: default never model");
    }
    assert!(matches!(rig.gateway.chat("large", &[], &[]).await, Err(Error::Denied(_))));
    rig.gateway.chat("small", &[], &[]).await.unwrap();
    assert_eq!(upstream.replies_given(), 1);
    assert_eq!(rig.exchanges().iter().filter(|exchange| exchange.ending == Ending::Refused).count(), 5);
}

#[tokio::test]
async fn a_runs_spend_trips_the_breaker_and_the_gateways_own_refusals_are_audited() {
    let (office, upstream) = (Office::new().await, always("a reply of some tokens"));
    let gateway = Gateway::builder().upstream(upstream.clone()).allow_models(["m"]).build().unwrap();
    let attempt = office.start(Policy::new().tripwire(Tripwire::tokens(1).mode(TripMode::End)), &gateway).await;
    gateway.chat("unlisted", &[], &[]).await.unwrap_err();
    gateway.chat("m", &[], &[]).await.unwrap();
    assert!(matches!(gateway.chat("m", &[], &[]).await, Err(Error::Ended { .. })));
    assert_eq!(upstream.replies_given(), 1);
    let mechanism = attempt.evidence().get(Dimension::Model).unwrap().mechanism.clone();
    assert!(mechanism.contains("held until decided, which is mediation, not enforcement"), "{mechanism}");
    attempt.finish(Outcome::Failed).await.unwrap();

    let entries = office.authority.audit(0, 99).await.unwrap();
    assert!(
        entries
            .iter()
            .any(|entry| matches!(&entry.event, AuditEvent::Decision { action, .. } if action.name == "unlisted"))
    );
    assert_eq!(office.authority.trips().await.unwrap()[0].reason, "it reached 1 tokens");
}

#[tokio::test]
async fn a_host_that_checks_its_own_tools_switches_holding_off_and_the_evidence_says_so() {
    let office = Office::new().await;
    let gateway = Gateway::builder().upstream(calling(&["never"])).hold_tool_calls(false).build().unwrap();
    let attempt = office.start(Policy::new(), &gateway).await;
    let reply = gateway.chat("m", &[], &[]).await.unwrap().message;
    let call = reply.tool_calls().next().unwrap();
    attempt.gate().check(Action::tool_text(call.name, call.arguments)).await.unwrap_err();
    assert!(attempt.evidence().get(Dimension::Model).unwrap().mechanism.contains("puts no tool to the governor"));

    let with_a_gate = office.gateway().upstream(always("x")).build().unwrap();
    let refusal = Run::builder(office.folder.path().join("other")).model(with_a_gate).start().await.unwrap_err();
    assert!(refusal.to_string().contains("a Run has its own"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs the Python SDKs of OpenAI, Anthropic and Google"]
async fn the_official_sdks_wait_for_an_approval_and_read_a_stand_in_after_a_denial() {
    let office = Office::new().await;
    let gateway = Gateway::new(calling(&["ask"]));
    let attempt = office.start(Policy::new(), &gateway).await;
    let mut python = attempt.command("python3");
    python.args(["-c", include_str!("sdks/client.py")]).args([APIS, APIS].concat().iter().map(Api::to_string));
    let (output, ()) = join!(python.output(), async {
        for at in 0..8 {
            let id = next_request(&office.authority).await.id;
            if at < 4 { office.authority.approve(&id, "").await } else { office.authority.deny(&id, "").await }
                .unwrap();
        }
    });
    let printed = String::from_utf8(output.unwrap().stdout).unwrap();
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines[..4], [r#"{"calls": [["ask", {"target": "production"}]]}"#; 4]);
    assert!(lines.len() == 8 && lines[4..].iter().all(|line| line.contains("`ask` was denied")), "{printed}");
    assert!(lines[4..].iter().all(|line| line.starts_with(r#"{"calls": [["pvisor_denied_"#)), "{printed}");
}
