//! The official Python SDKs, inside a real boundary.

use std::sync::atomic::{AtomicUsize, Ordering};

use bundle::{
    Dimension, Level, Outcome,
    exchange::{Decoder, Ending, Exchange},
    transcript::{Message, Part, Role},
};
use futures::StreamExt;
use pvisor_core::Run;
use pvisor_gateway::{
    Api, Body, BoxError, Budget, Call, Gateway, HttpUpstream, Scripted, Upstream, async_trait, conformance,
};
use serde_json::{Value, json};

use crate::harness::*;

/// What the client printed for each API, and the exchanges.
async fn run_client(gateway: Gateway, apis: &[Api]) -> (Vec<Value>, Vec<Exchange>) {
    let folder = tempfile::tempdir().unwrap();
    let attempt = Run::builder(folder.path().join("bundle")).model(gateway).host_toolchains().start().await.unwrap();
    let mut python = attempt.command("python3");
    let output = python
        .args(["-c", include_str!("sdks/client.py")])
        .args(apis.iter().map(Api::to_string))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    drop(python);
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.evidence().level(Dimension::Model), Some(Level::Enforced));
    let printed = serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect();
    (printed, bundle.records().unwrap())
}

/// The journal must hold the calls that each SDK saw, after the history that it sent.
fn assert_recorded(printed: &[Value], exchanges: Vec<Exchange>) {
    assert_eq!(printed.len(), exchanges.len(), "{printed:?}");
    let mut decoder = Decoder::new();
    for (printed, exchange) in printed.iter().zip(exchanges) {
        assert_eq!(printed["calls"][0][0], "weather", "{}: {printed}", exchange.api);
        assert!(exchange.stream && exchange.ending == Ending::Complete, "{exchange:?}");
        assert!(exchange.usage.is_some_and(|usage| usage.prompt_tokens.min(usage.completion_tokens) > Some(0)));
        let messages = decoder.decode(exchange.dialogue.unwrap().messages).unwrap();
        let roles: Vec<_> = messages.iter().map(|message| message.role).collect();
        assert_eq!(roles, [Role::User, Role::Assistant, Role::Tool, Role::User, Role::Assistant]);
        assert!(matches!(&messages[2].parts[0], Part::ToolResult { content, .. } if content == "Sunny"));
        let calls = messages[4].tool_calls().map(|call| json!([call.name, call.parse_arguments::<Value>().unwrap()]));
        assert_eq!(calls.collect::<Value>(), printed["calls"]);
    }
}

fn two_calls() -> Scripted {
    let call = |id, city| Part::tool_call(id, "weather", json!({"city": city}));
    Scripted::from_fn(move |_| Some(Message::new(Role::Assistant, vec![call("a", "Rome"), call("b", "Paris")])))
}

/// Gives the first four replies whole, and ends later ones cleanly before their last three events.
struct Tiring(Scripted, AtomicUsize);

#[async_trait]
impl Upstream for Tiring {
    async fn send(&self, call: Call) -> Result<http::Response<Body>, BoxError> {
        let (head, body) = self.0.send(call).await?.into_parts();
        let mut events: Vec<_> = http_body_util::BodyDataStream::new(body).collect().await;
        if self.1.fetch_add(1, Ordering::Relaxed) >= 4 {
            events.truncate(events.len().saturating_sub(3).max(1));
        }
        Ok(http::Response::from_parts(head, Body::from_stream(futures::stream::iter(events))))
    }
}

#[tokio::test]
#[ignore = "needs the openai, anthropic and google-genai packages"]
async fn each_sdk_streams_tool_calls_raises_on_a_cut_stream_and_does_not_retry_a_spent_budget() {
    let builder = Gateway::builder().upstream(Tiring(two_calls(), 0.into())).budget(Budget::new().calls(8));
    let (printed, mut exchanges) = run_client(builder.build().unwrap(), &APIS.repeat(3)).await;
    assert_eq!(exchanges.len(), 12, "{printed:?}");
    let later = exchanges.split_off(4);
    assert_recorded(&printed[..4], exchanges);
    assert!(printed[..4].iter().all(|printed| printed["calls"][1] == json!(["weather", {"city": "Paris"}])));
    for (at, (printed, exchange)) in printed[4..].iter().zip(later).enumerate() {
        let (saying, ending) =
            if at < 4 { ("cut off", Ending::Incomplete) } else { ("8 calls is spent", Ending::Refused) };
        let (package, error) = (["openai", "openai", "anthropic", "google"][at % 4], printed["error"].as_str());
        assert!(error.is_some_and(|error| error.starts_with(package) && error.contains(saying)), "{printed}");
        assert_eq!(exchange.ending, ending);
    }
}

#[tokio::test]
async fn the_boundary_holds_the_token_and_never_the_key() {
    let (folder, provider) = (tempfile::tempdir().unwrap(), Provider::new().await);
    let gateway = Gateway::new(provider.upstream());
    let attempt = Run::builder(folder.path().join("bundle")).model(gateway.clone()).start().await.unwrap();
    let env = String::from_utf8(attempt.command("env").output().await.unwrap().stdout).unwrap();
    assert!(env.contains(&format!("ANTHROPIC_API_KEY={}", gateway.token())) && !env.contains(KEY));
    attempt.finish(Outcome::Succeeded).await.unwrap();
}

#[tokio::test]
async fn the_gateway_is_a_conforming_model_driver() {
    pvisor_core::conformance::model_driver(|| Gateway::new(always("x"))).await;
}

#[tokio::test]
#[ignore = "needs the real model at PERSISTING_TEST_MODEL_URL, and the openai and anthropic packages"]
async fn slow_the_openai_and_anthropic_sdks_stream_tool_calls_from_a_real_model() {
    let url = std::env::var("PERSISTING_TEST_MODEL_URL").expect("PERSISTING_TEST_MODEL_URL is not set");
    let (upstream, apis) = (HttpUpstream::new(&url).unwrap().key("test-key"), &APIS[..3]);
    let (printed, exchanges) = run_client(Gateway::new(upstream.clone()), apis).await;
    assert_recorded(&printed, exchanges);
    conformance::upstream(&upstream, Api::Chat, "smol").await;
}
