//! Which recorded reply a request gets.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use pvisor_gateway::{Tool, replay::Observation::*};

use super::*;

const AGENTS: usize = 3;
const TURNS: usize = 4;

/// Subagents whose calls and results are all alike, so that only their openings tell them apart.
fn subagents() -> Scripted {
    Scripted::from_fn(|history| {
        let name = history[0].plain_text().split(' ').next()?.to_owned();
        Some(if history.len() < 2 * TURNS - 1 { call("call_0", "ls") } else { model(&format!("{name} is done")) })
    })
}

/// Each move is a subagent, and whether it loses the reply and asks again. It gives their last words.
async fn interleave(gateway: &Gateway, day: &str, moves: &[(usize, bool)]) -> Vec<String> {
    let mut histories: Vec<_> = (0..AGENTS).map(|at| vec![user(&format!("agent-{at} works on {day}"))]).collect();
    let the_rest = (0..AGENTS * TURNS).map(|at| (at % AGENTS, false));
    for (at, retries) in moves.iter().copied().chain(the_rest) {
        let history = &mut histories[at];
        if history.len() < 2 * TURNS {
            for _ in 0..u8::from(retries) {
                gateway.chat("m", history, &[]).await.unwrap();
            }
            let reply = gateway.chat("m", history, &[]).await.unwrap().message;
            history.extend([reply, result("call_0", "ok")]);
        }
    }
    histories.iter().map(|history| history[2 * TURNS - 1].plain_text()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default()
    })]
    #[test]
    fn subagents_may_interleave_in_any_other_order_and_retry(
        then in vec((0..AGENTS, Just(false)), 0..12),
        now in vec((0..AGENTS, any::<bool>()), 0..12),
    ) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let rig = Rig::new(Gateway::builder().upstream(subagents())).await;
            let said = interleave(&rig.gateway, "Monday", &then).await;
            let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
            let gateway = Gateway::builder().replay(&replay).build().unwrap();
            assert_eq!(interleave(&gateway, "Friday", &now).await, said);
            assert!(replay.fidelity().is_verified(), "{}", replay.fidelity());
        });
    }
}

#[tokio::test]
async fn a_subagent_that_is_ahead_waits_for_the_prefix_before_the_network_opens() {
    let rig = Rig::new(Gateway::builder().upstream(subagents())).await;
    interleave(&rig.gateway, "Monday", &[]).await;
    let prefix = Original::from_bundle(&rig.seal()).unwrap().prefix(2).unwrap();
    for timeout in [Duration::from_secs(3600), Duration::ZERO] {
        let opened = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&opened);
        let hook = move || std::future::ready(Ok(_ = flag.swap(true, Ordering::SeqCst)));
        let replay = Replay::builder(&prefix).timeout(timeout).after_prefix(hook).build();
        let gateway = Gateway::builder().replay(&replay).upstream(always("live")).build().unwrap();
        let two_turns = async |name: &str| {
            let mut history = vec![user(&format!("{name} works on Friday"))];
            history.extend([gateway.chat("m", &history, &[]).await.unwrap().message, result("call_0", "ok")]);
            assert!(history[1].tool_calls().count() == 1 && !opened.load(Ordering::SeqCst));
            gateway.chat("m", &history, &[]).await.unwrap().message.plain_text()
        };
        let ahead_first = async {
            until(|| observations(&replay)[0] == Equal).await;
            until(|| !timeout.is_zero() || gateway.spent().calls == 1).await;
            assert_eq!(gateway.spent().calls, u64::from(timeout.is_zero()));
            two_turns("agent-1").await
        };
        assert_eq!(tokio::join!(two_turns("agent-0"), ahead_first), ("live".into(), "live".into()));
        assert!(opened.load(Ordering::SeqCst) && replay.fidelity().is_verified());
    }
}

#[tokio::test]
async fn calls_that_failed_in_the_original_are_no_steps() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    tokio::join!(rig.post(CHAT, hi()), async { provider.next().await.reply(529, "", b"{}").await });
    tokio::join!(rig.post(CHAT, hi()), provider.answer(chat_reply("Hello", 1, 1)));
    let original = Original::from_bundle(&rig.seal()).unwrap();
    assert_eq!(original.steps(), 1);
    assert_eq!(serving(&Replay::new(&original.whole())).await.post(CHAT, hi()).await.json(), chat_reply("Hello", 1, 1));
}

#[tokio::test]
async fn equal_requests_get_their_replies_in_turn_unless_the_client_says_that_it_retries() {
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(["first", "second", "third"].map(model)))).await;
    for _ in 0..3 {
        rig.post(CHAT, hi()).await;
    }
    let rig = serving(&Replay::new(&Original::from_bundle(&rig.seal()).unwrap().prefix(2).unwrap())).await;
    for (retry, said) in [("0", "first"), ("1", "first"), ("0", "second"), ("1", "second"), ("0", "ends after step 2")]
    {
        let answer =
            rig.send(rig.request("POST", CHAT).header("x-stainless-retry-count", retry), hi().to_string()).await;
        assert!(answer.text.contains(said), "{said}: {answer:?}");
    }
}

#[tokio::test]
async fn a_call_for_a_title_does_not_cost_an_imported_conversation_its_first_step() {
    let replay = Replay::new(&Original::from_transcript(conversation()).unwrap().whole());
    let (gateway, tools) = (Gateway::builder().replay(&replay).build().unwrap(), [Tool::new("shell", "", json!({}))]);
    gateway.chat("small", &[user("Give this a title: Work.")], &[]).await.unwrap();
    for end in [1, 3, 5] {
        assert_eq!(gateway.chat("m", &conversation()[..end], &tools).await.unwrap().message, conversation()[end]);
    }
}

#[tokio::test]
async fn a_history_may_be_cut_short_or_reworded() {
    let said = conversation();
    let reworded = [user("Work."), model("I ran it."), user("ran one")];
    let shortened = [user("A summary."), said[3].clone(), said[4].clone()];
    let replay = Replay::new(&recorded(3).await);
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    for (history, reply) in [(&said[..1], &said[1]), (&reworded, &said[3]), (&shortened, &said[5])] {
        assert_eq!(gateway.chat("m", history, &[]).await.unwrap().message, *reply);
    }
    assert_eq!(observations(&replay), [Equal, Equal, Final]);
}

#[tokio::test]
async fn a_history_that_the_provider_keeps_is_followed_by_its_ids() {
    let talk = async |gateway: &Gateway| {
        let mut request = json!({"model": "m", "input": "Work."});
        for (id, output) in [("a", "ran one"), ("b", "ran two")] {
            let reply = gateway.post("/v1/responses", &request).await.unwrap();
            assert_eq!(reply["output"][0]["call_id"], id);
            request["previous_response_id"] = reply["id"].clone();
            request["input"] = json!([{"type": "function_call_output", "call_id": id, "output": output}]);
        }
        gateway.post("/v1/responses", &request).await.unwrap();
    };
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(script()))).await;
    talk(&rig.gateway).await;
    for original in [Original::from_bundle(&rig.seal()).unwrap(), Original::from_transcript(conversation()).unwrap()] {
        assert_eq!(original.whole().transcript().unwrap(), conversation());
        let replay = Replay::new(&original.whole());
        talk(&Gateway::builder().replay(&replay).build().unwrap()).await;
        assert_eq!(observations(&replay), [Equal, Equal, Final]);
    }
}

#[tokio::test]
async fn a_reply_that_the_original_lost_and_asked_for_again_is_no_step() {
    let replies = [call("lost", "never run")].into_iter().chain(script());
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(replies))).await;
    for (retry, end) in [("0", 1), ("1", 1), ("0", 3), ("0", 5)] {
        let body = request(Api::Chat, false, &conversation()[..end]).1.to_string();
        rig.send(rig.request("POST", CHAT).header("x-stainless-retry-count", retry), body).await;
    }
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
    agent(&serving(&replay).await, PLAIN, "Work.", echo).await;
    assert_eq!(observations(&replay), [Equal, Equal, Final]);
}

#[tokio::test]
async fn an_agent_that_repeats_itself_word_for_word_gets_each_step_once() {
    let mut said = vec![user("Work.")];
    (0..100).for_each(|_| said.extend([model("ls"), user("nothing")]));
    said.push(model("Done."));
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(said.iter().skip(1).step_by(2).cloned()))).await;
    let talk = async |gateway: &Gateway| {
        for end in (1..said.len()).step_by(2) {
            assert_eq!(gateway.chat("m", &said[..end], &[]).await.unwrap().message, said[end]);
        }
    };
    talk(&rig.gateway).await;
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
    talk(&Gateway::builder().replay(&replay).build().unwrap()).await;
    assert!(replay.fidelity().is_verified() && replay.fidelity().steps.len() == 101, "{}", replay.fidelity());
}

#[tokio::test]
async fn an_agent_that_sends_no_history_is_verified_only_if_its_prompts_are_the_same() {
    let talk = async |gateway: &Gateway, tool: fn(&str) -> String| {
        let (mut prompt, mut said) = ("Work.".to_owned(), Vec::new());
        for _ in 0..3 {
            said.push(gateway.chat("m", &[user(&prompt)], &[]).await.unwrap().message.plain_text());
            prompt += &format!("\n{}", tool(&said[said.len() - 1]));
        }
        said
    };
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new(["one", "two", "three"].map(model)))).await;
    talk(&rig.gateway, echo).await;
    let prefix = Original::from_bundle(&rig.seal()).unwrap().prefix(2).unwrap();
    for (tool, is_verified) in [(echo as fn(&str) -> String, true), (|said| echo(said) + " and failed", false)] {
        let replay = Replay::builder(&prefix).timeout(Duration::from_secs(3600)).build();
        let gateway = Gateway::builder().replay(&replay).upstream(always("live")).build().unwrap();
        assert_eq!(soon(talk(&gateway, tool)).await, ["one", "two", "live"]);
        let fidelity = replay.fidelity();
        assert!(fidelity.is_verified() == is_verified && fidelity.first_divergence.is_none(), "{fidelity}");
        assert_eq!(fidelity.to_string().contains("+ran one and failed"), !is_verified, "{fidelity}");
    }
}

#[tokio::test]
async fn single_calls_may_come_in_any_order() {
    let echoing = Scripted::from_fn(|history| Some(model(&echo(&history[0].plain_text()))));
    let rig = Rig::new(Gateway::builder().upstream(echoing)).await;
    for topic in ["ants", "bees", "cats"] {
        rig.gateway.chat("m", &[user(topic)], &[]).await.unwrap();
    }
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().whole());
    let gateway = Gateway::builder().replay(&replay).build().unwrap();
    for topic in ["cats", "ants", "bees"] {
        assert!(!replay.fidelity().is_verified());
        assert_eq!(gateway.chat("m", &[user(topic)], &[]).await.unwrap().message.plain_text(), echo(topic));
    }
    assert_eq!(observations(&replay), [Equal, Equal, Final]);
}
