//! A loop outside the boundary.

use std::time::Duration;

use bundle::{
    Limit, Outcome,
    exchange::{Decoder, Ending, Exchange},
};
use pvisor_core::{
    Run,
    governance::{ActionKind, Cause, Gate},
    policy::{ActionRule, Limits, Policy},
};
use pvisor_gateway::{Error, Gateway, Message, Part, Role, Scripted, Usage};
use serde_json::json;
use tokio::join;

use crate::harness::*;

#[tokio::test]
async fn a_call_takes_parameters_and_its_reply_says_why_it_ends_and_what_it_used() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let mut cut = chat_reply("Half a", 3, 2);
    cut["choices"][0]["finish_reason"] = "length".into();
    let call = rig.gateway.chat("m", &[], &[]).max_output_tokens(2).temperature(0.5).parameter("seed", 7);
    let (reply, asked) = join!(call, provider.answer(cut));
    let sent = json!({"model": "m", "messages": [], "max_completion_tokens": 2, "temperature": 0.5, "seed": 7});
    assert_eq!(asked.json(), sent);
    let reply = reply.unwrap();
    assert_eq!((reply.is_cut(), reply.usage), (true, Some(Usage::new(3, 2))));
    assert!(!join!(rig.gateway.chat("m", &[], &[]), provider.answer(chat_reply("All.", 3, 2))).0.unwrap().is_cut());

    let streamed = rig.gateway.chat("m", &[], &[]).parameter("stream", true).await;
    assert!(matches!(streamed, Err(Error::InvalidSetting { .. })));
}

#[tokio::test]
async fn errors_say_whether_to_ask_again_and_when() {
    let (rig, provider) = Rig::steered(Gateway::builder().allow_models(["m"])).await;
    for (status, headers, code, is_retryable, wait) in [
        (429, "retry-after: 7\r\n", "rate_limit_exceeded", true, Some(7000)),
        (503, "retry-after: 1\r\nretry-after-ms: 500\r\n", "overloaded", true, Some(500)),
        (429, "retry-after: -1\r\n", "insufficient_quota", false, None),
        (400, "x-pvisor-refusal: denied_by_policy\r\n", "context_length_exceeded", false, None),
    ] {
        let body = json!({"error": {"message": "No.", "type": "any", "code": code}}).to_string();
        let failing = async { provider.next().await.reply(status, headers, body.as_bytes()).await };
        let error = join!(rig.gateway.chat("m", &[], &[]), failing).0.unwrap_err();
        assert!(matches!(&error, Error::Status { code: Some(own), .. } if own == code), "{error:?}");
        assert_eq!((error.is_retryable(), error.retry_after()), (is_retryable, wait.map(Duration::from_millis)));
    }
    let error = join!(rig.gateway.chat("m", &[], &[]), async { drop(provider.next().await) }).0.unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }) && error.is_retryable());
    assert!(matches!(rig.gateway.chat("other", &[], &[]).await, Err(Error::ModelNotAllowed { .. })));
    assert!(matches!(rig.gateway.post("/v1/files", &hi()).await, Err(Error::Refused { code: "unknown_url", .. })));
    rig.gateway.close().unwrap();
    assert!(matches!(rig.gateway.chat("m", &[], &[]).await, Err(Error::Ended { .. })));
}

#[tokio::test]
async fn a_denied_tool_call_comes_with_the_messages_that_tell_the_model() {
    let said =
        Message::new(Role::Assistant, vec![Part::tool_call("a", "read", "{}"), Part::tool_call("b", "pay", "{}")]);
    let gate = Gate::new(&Policy::new().rule(ActionRule::never(ActionKind::Tool, "pay"))).unwrap();
    let gateway = Gateway::builder().upstream(Scripted::new([said.clone()])).gate(gate).build().unwrap();
    let error = gateway.chat("m", &[], &[]).await.unwrap_err();
    let Error::ToolDenied { tool_call_id, denial: Some(denial), messages, .. } = error else { panic!("{error}") };
    assert_eq!((tool_call_id.as_str(), denial.cause()), ("b", Cause::Rule));
    let results = vec![
        Part::tool_result_with_status("a", "not run, because another tool call of the same reply was denied", true),
        Part::tool_result_with_status("b", denial.to_string(), true),
    ];
    assert_eq!(messages, [said, Message::new(Role::Tool, results)]);
}

#[tokio::test]
async fn whether_a_tool_failed_is_recorded_even_for_results_that_are_otherwise_alike() {
    let rig = Rig::new(Gateway::builder().upstream(always("x"))).await;
    let mut history = vec![Message::text(Role::System, "Work.")];
    for failed in [Some(true), None, Some(false)] {
        history.push(Message::new(Role::Assistant, vec![Part::tool_call("call_0", "shell", "{}")]));
        history.push(Message::new(Role::Tool, vec![Part::tool_result_with_status("call_0", "", failed)]));
        rig.gateway.chat("m", &history, &[]).await.unwrap();
    }
    let mut decoder = Decoder::new();
    let lists: Vec<_> = rig
        .exchanges()
        .into_iter()
        .map(|exchange| decoder.decode(exchange.dialogue.unwrap().messages).unwrap())
        .collect();
    assert!(lists[2][..7].iter().map(|said| &**said).eq(&history), "{lists:?}");
}

#[tokio::test]
async fn a_run_that_reaches_its_time_limit_cancels_its_model_calls_and_refuses_later_ones() {
    let (folder, provider) = (tempfile::tempdir().unwrap(), Provider::new().await);
    let (gateway, limits) = (Gateway::new(provider.upstream()), Limits::new().time(Duration::from_secs(600)));
    let run = Run::builder(folder.path().join("bundle")).policy(Policy::new().limits(limits));
    let attempt = run.model(gateway.clone()).start().await.unwrap();
    let (waiting, mut asked) = join!(gateway.chat("m", &[], &[]), async {
        let asked = provider.next().await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(601)).await;
        tokio::time::resume();
        asked
    });
    asked.assert_hung_up().await;
    for error in [waiting.unwrap_err(), gateway.chat("m", &[], &[]).await.unwrap_err()] {
        assert!(matches!(&error, Error::Ended { message, .. } if message.contains("time_limit")), "{error}");
    }
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.outcome(), Outcome::LimitExceeded(Limit::Time));
    assert!(bundle.records::<Exchange>().unwrap().iter().map(|exchange| exchange.ending).eq([Ending::Incomplete]));
}

#[tokio::test]
async fn a_loop_whose_calls_never_wait_leaves_other_tasks_their_turn() {
    let gateway = Gateway::new(always("Again."));
    let other = tokio::spawn(async {});
    gateway.chat("m", &[], &[]).await.unwrap();
    assert!(other.is_finished());
}

#[tokio::test]
async fn a_post_whose_reply_could_not_be_read_is_not_sent() {
    let gateway = Gateway::new(always("x"));
    for (path, request, why) in [
        (CHAT, json!({"model": "m", "stream": true}), "for a stream"),
        ("/v1beta/models/m:streamGenerateContent?alt=sse", json!({}), "for a stream"),
        ("v1/messages", json!({"model": "m"}), "must start with `/`"),
    ] {
        let error = gateway.post(path, &request).await.unwrap_err();
        assert!(matches!(error, Error::InvalidSetting { .. }) && error.to_string().contains(why), "{error}");
    }
    assert_eq!(gateway.spent().calls, 0);
}
