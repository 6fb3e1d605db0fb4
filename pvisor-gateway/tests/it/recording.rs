//! What the journal holds.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering},
};

use bundle::{
    BoxError, Dimension, Effect, EffectState, Event, EventSink, Outcome, Rejection,
    exchange::{Decoder, Exchange},
    transcript::{Message, Part, Role},
};
use futures::future::join_all;
use pvisor_gateway::{Error, Gateway, Recording, Scripted, Tool, async_trait};
use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn every_api_records_the_same_message_and_its_exact_bytes() {
    let said = Message::new(
        Role::Assistant,
        vec![
            Part::reasoning("Two things: é and 🦀."),
            Part::text("Let me look."),
            Part::tool_call("call_1", "read", json!({"path": "a b"})),
            Part::tool_call("call_2", "list", json!({})),
        ],
    );
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(vec![said.clone(); 8]))).await;
    let mut bodies = Vec::new();
    for (path, body) in APIS.into_iter().flat_map(|api| [call_of(api, false), call_of(api, true)]) {
        bodies.push((format!("{body:#}"), rig.post(path, format!("{body:#}")).await.text));
    }
    let (exchanges, mut messages, mut pieces) = (rig.exchanges(), Decoder::new(), Decoder::new());
    assert_eq!(exchanges.len(), 8);
    for (exchange, (request, reply)) in exchanges.into_iter().zip(bodies) {
        assert!(exchange.usage.unwrap().completion_tokens > Some(5), "{exchange:?}");
        let (dialogue, wire) = (exchange.dialogue.unwrap(), exchange.wire.unwrap());
        let all = messages.decode(dialogue.messages).unwrap();
        assert_eq!((&*all[0], &*all[1], dialogue.replies), (&Message::text(Role::User, "Hi"), &said, 1));
        assert_eq!(
            pieces.decode(wire.request).unwrap().iter().map(|piece| piece.as_str()).collect::<String>(),
            request
        );
        assert_eq!(wire.reply, reply.as_bytes());
    }
}

#[tokio::test]
async fn each_level_keeps_what_it_says_and_no_more() {
    for (level, copies) in [(Recording::Metadata, 0), (Recording::Dialogue, 1), (Recording::Full, 2)] {
        let rig = Rig::new(Gateway::builder().upstream(always("the-reply")).recording(level)).await;
        let tools = [Tool::new("the-tool", "", json!({}))];
        rig.gateway.chat("m", &[Message::text(Role::User, "the-prompt")], &tools).await.unwrap();
        assert!(rig.exchanges()[0].usage.is_some());
        assert_eq!(
            ["the-prompt", "the-reply", "the-tool"].map(|text| rig.journal().matches(text).count()),
            [copies; 3]
        );
    }
}

#[tokio::test]
async fn a_conversation_of_500_turns_takes_space_in_proportion_to_its_length() {
    let reply = |turn: usize| format!("reply-{turn}.");
    let rig = Rig::new(Gateway::builder().upstream(Canned)).await;
    let (mut history, mut sizes) = (String::from(r#"{"role":"user","content":"Begin"}"#), Vec::new());
    for turn in 0..500 {
        // The opening changes with every call, as one with the time in it does.
        let body = format!(r#"{{"model":"m","messages":[{{"role":"system","content":"It is {turn}"}},{history}]}}"#);
        assert_eq!(rig.post(CHAT, body).await.status, 200);
        history +=
            &format!(r#",{{"role":"assistant","content":"{}"}},{{"role":"user","content":"Go on"}}"#, reply(turn));
        sizes.push(rig.recorder.dir().metadata("events.jsonl").unwrap().len());
    }
    let (early, late) = (sizes[150] - sizes[50], sizes[499] - sizes[399]);
    assert!(late < early + early / 4, "100 early turns took {early} bytes, and 100 late ones {late}");
    assert_eq!(rig.journal().matches(&reply(7)).count(), 2, "once as a message, and once as bytes");
    let mut messages = Decoder::new();
    let lengths =
        rig.exchanges().into_iter().map(|exchange| messages.decode(exchange.dialogue.unwrap().messages).unwrap().len());
    assert!(lengths.eq((0..500).map(|turn| 3 + 2 * turn)));
}

/// Answers without reading the request.
struct Canned;

#[async_trait]
impl pvisor_gateway::Upstream for Canned {
    async fn send(&self, _: pvisor_gateway::Call) -> Result<http::Response<pvisor_gateway::Body>, BoxError> {
        Ok(http::Response::new(chat_reply("x", 1, 1).to_string().into()))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn under_load_every_call_is_an_event_and_is_counted_in_an_effect() {
    let rig = Rig::new(Gateway::builder().upstream(Canned)).await;
    let callers = (0..16).map(|caller| {
        let gateway = rig.gateway.clone();
        tokio::spawn(async move {
            for call in 0..250 {
                let history =
                    [Message::text(Role::System, "Shared"), Message::text(Role::User, format!("{caller} {call}"))];
                gateway.chat("m", &history, &[]).await.unwrap();
            }
        })
    });
    assert!(join_all(callers).await.iter().all(Result::is_ok));
    let (bundle, mut messages) = (rig.seal(), Decoder::new());
    let exchanges = bundle.records::<Exchange>().unwrap().into_iter();
    let prompts =
        exchanges.map(|exchange| messages.decode(exchange.dialogue.unwrap().messages).unwrap()[1].plain_text());
    assert_eq!(prompts.collect::<std::collections::HashSet<_>>().len(), 4000);
    let effects = bundle.records::<Effect>().unwrap();
    assert!(
        effects.iter().all(|effect| (effect.dimension, effect.state) == (Dimension::Model, EffectState::Performed))
    );
    assert_eq!(effects.iter().map(|effect| effect.detail["count"].as_u64().unwrap()).sum::<u64>(), 4000);
}

#[derive(Default)]
struct Flaky {
    mended: AtomicBool,
    stored: Mutex<Vec<u64>>,
}

#[async_trait]
impl EventSink for Flaky {
    fn name(&self) -> String {
        "flaky".into()
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        if !self.mended.load(Ordering::Relaxed) {
            return Err("down".into());
        }
        self.stored
            .lock()
            .unwrap()
            .extend(events.iter().filter(|event| event.kind == "model.exchange").map(|event| event.seq));
        Ok(Vec::new())
    }
}

#[tokio::test]
async fn a_broken_sink_stops_no_call_and_gets_every_exchange_later() {
    let (rig, sink) = (Rig::new(Gateway::builder().upstream(Canned)).await, Flaky::default());
    for _ in 0..3 {
        assert_eq!(rig.post(CHAT, hi()).await.status, 200);
        rig.recorder.deliver(&sink).await.unwrap_err();
    }
    let bundle = rig.seal();
    assert_eq!(bundle.delivery(&sink).unwrap().pending, 5);
    sink.mended.store(true, Ordering::Relaxed);
    assert_eq!(bundle.deliver(&sink).await.unwrap().pending, 0);
    assert_eq!(sink.stored.lock().unwrap().len(), 3);
}

#[tokio::test]
async fn once_the_journal_fails_no_further_call_is_made() {
    let rig = Rig::new(Gateway::builder().upstream(Canned)).await;
    rig.recorder.clone().seal(Outcome::Succeeded).unwrap();
    assert_eq!(rig.post(CHAT, hi()).await.status, 200);
    rig.post(CHAT, hi()).await.assert_refused(400, "could not be recorded");
    assert_eq!(rig.gateway.spent().calls, 1);
    assert!(matches!(rig.gateway.close(), Err(Error::Unrecorded { exchanges: 1, .. })));
}

#[tokio::test]
async fn odd_messages_are_recorded_in_a_form_that_can_be_read_back() {
    let rig = Rig::new(Gateway::builder().upstream(Canned)).await;
    let deep = "[".repeat(125) + &"]".repeat(125);
    let body = format!(
        r#"{{"model":"m","messages":[{{"role":"user","content":"ok \ud83e"}},{{"content":[{{"x":{deep}}}]}},7]}}"#
    );
    let labelled =
        rig.request("POST", CHAT).header("x-claude-code-agent-id", "a1").header("x-stainless-retry-count", "2");
    assert_eq!(rig.send(labelled, body).await.status, 200);
    let exchange = rig.exchanges().remove(0);
    assert_eq!((exchange.agent.as_deref(), exchange.retry), (Some("a1"), Some(2)));
    let messages = Decoder::new().decode(exchange.dialogue.unwrap().messages).unwrap();
    assert_eq!((messages[0].plain_text().as_str(), messages.len()), ("ok \u{fffd}", 4));
}
