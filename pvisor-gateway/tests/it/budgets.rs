//! Budgets and prices.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use futures::future::join_all;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use pvisor_gateway::{Api, Body, BoxError, Budget, Call, Error, Gateway, Price, Upstream, async_trait};
use serde_json::{Value, json};
use tokio::join;

use crate::harness::*;

/// Takes its time, writes as much as the cap allows, and counts what it would bill.
#[derive(Default)]
struct Greedy {
    billed: AtomicU64,
    /// In place of a token for every three bytes.
    prompt_tokens: Option<u64>,
}

#[async_trait]
impl Upstream for Greedy {
    async fn send(&self, call: Call) -> Result<http::Response<Body>, BoxError> {
        let body: Value = serde_json::from_slice(call.request.body())?;
        let cap = body["max_tokens"].as_u64().or(body["max_completion_tokens"].as_u64()).unwrap_or(100_000);
        let prompt = self.prompt_tokens.unwrap_or(body["messages"].to_string().len() as u64 / 3);
        let output = cap * body["n"].as_u64().unwrap_or(1);
        self.billed.fetch_add(prompt + output, Ordering::Relaxed);
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        Ok(http::Response::new(chat_reply("x", prompt, output).to_string().into()))
    }
}

#[tokio::test]
async fn of_twenty_calls_at_once_only_the_three_that_fit_are_sent() {
    for budget in [Budget::new().calls(3), Budget::new().tokens(3350), Budget::new().cost_usd(0.00335)] {
        let upstream = Arc::new(Greedy { prompt_tokens: Some(100), ..Greedy::default() });
        let builder = Gateway::builder().upstream(Arc::clone(&upstream)).price("m", Price::per_million(1.0, 1.0));
        let rig = Rig::new(builder.budget(budget)).await;
        let body = json!({"model": "m", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hi"}]});
        let answers = join_all((0..20).map(|_| rig.post(CHAT, &body))).await;
        let refused: Vec<_> = answers.iter().filter(|answer| answer.status != 200).collect();
        assert_eq!(
            (refused.len(), upstream.billed.load(Ordering::Relaxed), rig.gateway.spent().tokens),
            (17, 3300, 3300)
        );
        for answer in refused {
            answer.assert_refused(400, "budget");
            assert_eq!(answer.json()["error"]["code"], "insufficient_quota");
        }
        assert_eq!(rig.exchanges().len(), 20);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]
    #[test]
    fn no_mix_of_parallel_calls_overshoots(
        limit in 0..60_000u64,
        calls in vec((0..3000usize, proptest::option::of(1..40_000u64), 1..4u64), 1..20),
    ) {
        let upstream = Arc::new(Greedy::default());
        let gateway = Gateway::builder().upstream(Arc::clone(&upstream)).budget(Budget::new().tokens(limit)).build().unwrap();
        let bodies: Vec<_> = calls.iter().map(|(size, cap, n)| {
            json!({"model": "m", "n": n, "max_tokens": cap, "messages": [{"role": "user", "content": "a ".repeat(*size)}]})
        }).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let results = runtime.block_on(join_all(bodies.iter().map(|body| gateway.post(CHAT, body))));
        let answered_or_refused = results.iter().all(|result| matches!(result, Ok(_) | Err(Error::BudgetSpent { .. })));
        prop_assert!(answered_or_refused);
        prop_assert!(upstream.billed.load(Ordering::Relaxed) <= limit);
        prop_assert_eq!(upstream.billed.load(Ordering::Relaxed), gateway.spent().tokens);
        prop_assert!(limit < 3000 || results[0].is_ok());
    }
}

#[tokio::test]
async fn a_large_or_missing_cap_leaves_a_modest_budget_usable() {
    let rig = Rig::new(Gateway::builder().upstream(always("A short reply.")).budget(Budget::new().tokens(2000))).await;
    let calls =
        APIS.into_iter().cycle().take(20).map(|api| call_of(api, true)).map(|(path, body)| rig.post(path, body));
    assert!(join_all(calls).await.iter().all(|answer| answer.status == 200));
    assert!(rig.exchanges().iter().all(|exchange| exchange.imposed_cap.is_some_and(|cap| (1000..2000).contains(&cap))));
}

#[tokio::test]
async fn the_cap_is_lowered_in_each_apis_own_field_and_only_when_it_must_be() {
    let gemini = "/v1beta/models/m:generateContent";
    let thinking = json!({"model": "m", "max_tokens": 32_000, "thinking": {"budget_tokens": 31_999}});
    for (path, body, field) in [
        (CHAT, hi(), "/max_completion_tokens"),
        (CHAT, json!({"model": "m", "max_tokens": -1}), "/max_tokens"),
        ("/v1/responses", json!({"model": "m", "max_output_tokens": null}), "/max_output_tokens"),
        ("/v1/messages", thinking, "/max_tokens"),
        (
            "/v1/messages",
            json!({"model": "m", "max_tokens": 9, "fallbacks": [{"model": "n", "max_tokens": 9000}]}),
            "/fallbacks/0/max_tokens",
        ),
        (gemini, json!({}), "/generationConfig/maxOutputTokens"),
        (gemini, json!({"generationConfig": {"topK": 1}}), "/generationConfig/maxOutputTokens"),
        (gemini, json!({"generation_config": {"max_output_tokens": "9000"}}), "/generation_config/max_output_tokens"),
    ] {
        let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(5000))).await;
        let sent = join!(rig.post(path, &body), provider.answer("{}")).1.json();
        let cap = sent.pointer(field).and_then(Value::as_u64).unwrap();
        assert!((2000..5000).contains(&cap) && sent["thinking"]["budget_tokens"].as_u64().unwrap_or(0) < cap, "{sent}");

        let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(1_000_000))).await;
        assert_eq!(join!(rig.post(path, &body), provider.answer("{}")).1.json(), body);
    }
}

#[tokio::test]
async fn an_inline_image_is_not_taken_for_a_million_tokens() {
    let rig = Rig::new(Gateway::builder().upstream(always("A cat.")).budget(Budget::new().tokens(10_000))).await;
    let asking = |content: Value| json!({"model": "m", "messages": [{"role": "user", "content": content}]});
    rig.post(CHAT, asking("word ".repeat(20_000).into())).await.assert_refused(400, "10000 tokens has 10000 left");
    let url = format!("data:image/png;base64,{}", "iVBO".repeat(50_000));
    let image = json!([{"type": "image_url", "image_url": {"url": url}}]);
    rig.post(CHAT, asking(image.to_string().into())).await.assert_refused(400, "10000 tokens has 10000 left");
    assert_eq!(rig.post(CHAT, asking(image)).await.status, 200);
}

#[tokio::test]
async fn a_file_that_was_larger_than_guessed_does_not_shut_out_plain_calls() {
    let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(200_000))).await;
    let asking = |content: Value| json!({"model": "m", "messages": [{"role": "user", "content": content}]});
    let file = json!([{"type": "file", "file": {"file_data": "JVBE".repeat(5000)}}]);
    join!(rig.post(CHAT, asking(file)), provider.answer(chat_reply("Read.", 150_000, 1)));
    let plain = asking("word ".repeat(1200).into());
    assert_eq!(join!(rig.post(CHAT, plain), provider.answer(chat_reply("Yes.", 1200, 1))).0.status, 200);
}

#[tokio::test]
async fn a_dated_name_in_the_reply_keeps_the_price_of_the_model_that_was_called() {
    let builder =
        Gateway::builder().price("m-pro", Price::per_million(10.0, 0.0)).price("m*", Price::per_million(1.0, 0.0));
    let (rig, provider) = Rig::steered(builder).await;
    for model in ["m-pro-2026", "m-fallback"] {
        let mut reply = chat_reply("x", 1_000_000, 0);
        reply["model"] = model.into();
        join!(rig.post(CHAT, json!({"model": "m-pro"})), provider.answer(reply));
    }
    assert_eq!(rig.exchanges().iter().map(|exchange| exchange.cost_usd).collect::<Vec<_>>(), [Some(10.0), Some(1.0)]);
}

#[tokio::test]
async fn a_request_that_the_provider_got_is_charged_though_no_reply_came() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (answer, ()) = join!(rig.post(CHAT, hi()), async { drop(provider.next().await) });
    assert!(answer.status == 502 && rig.gateway.spent().tokens > 1024);
    let spent = rig.gateway.spent().tokens;
    drop(provider);
    assert_eq!((rig.post(CHAT, hi()).await.status, rig.gateway.spent().tokens), (502, spent));
}

#[tokio::test]
async fn a_cost_budget_refuses_a_providers_tool_that_has_no_price() {
    let price = Price::per_million(1.0, 1.0).per_use("web_search_call", 0.01);
    let rig =
        Rig::new(Gateway::builder().upstream(always("x")).price("m", price).budget(Budget::new().cost_usd(5.0))).await;
    let offering = |tool: &str| json!({"model": "m", "input": "Hi", "tools": [{"type": tool}]});
    assert_eq!(rig.post("/v1/responses", offering("web_search_preview")).await.status, 200);
    rig.post("/v1/responses", offering("image_generation"))
        .await
        .assert_refused(400, "`image_generation_call` has no price");
}

#[tokio::test]
async fn history_that_the_provider_keeps_counts_towards_the_next_call() {
    let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(10_000))).await;
    let reply = json!({"id": "resp_1", "status": "completed", "usage": {"input_tokens": 20, "output_tokens": 6000}});
    join!(rig.post("/v1/responses", call_of(Api::Responses, false).1), provider.answer(reply));
    let next = json!({"model": "m", "input": "Go on", "previous_response_id": "resp_1"});
    rig.post("/v1/responses", next).await.assert_refused(400, "3980 left");
}

#[tokio::test]
async fn an_unknown_price_is_a_null_cost_and_a_cost_budget_refuses_it_by_name() {
    let builder = Gateway::builder().upstream(always("x")).price("known", Price::per_million(1.0, 2.0));
    let rig = Rig::new(builder.clone()).await;
    for model in ["known", "mystery"] {
        rig.gateway.chat(model, &[], &[]).await.unwrap();
    }
    assert_eq!(rig.exchanges().iter().map(|exchange| exchange.cost_usd.is_some()).collect::<Vec<_>>(), [true, false]);

    let rig = Rig::new(builder.budget(Budget::new().cost_usd(5.0))).await;
    rig.post(CHAT, json!({"model": "mystery"})).await.assert_refused(400, "`mystery` has no price");
    rig.post(CHAT, json!({"model": "known", "service_tier": "priority"})).await.assert_refused(400, "tier `priority`");
    assert_eq!(rig.post(CHAT, json!({"model": "known", "service_tier": "auto"})).await.status, 200);
}

#[tokio::test]
async fn cost_follows_caches_tiers_long_prompts_and_tool_uses() {
    let price = Price::per_million(10.0, 100.0).cache_read(1.0).cache_write(20.0).cache_write_hour(40.0);
    let price = price.above(5000, Price::per_million(30.0, 0.0)).tier("fast", Price::per_million(50.0, 0.0));
    let (rig, provider) = Rig::steered(Gateway::builder().price("m", price.per_use("web_search_requests", 0.5))).await;
    let cached = json!({
        "input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_1h_input_tokens": 10},
    });
    let cases = [
        (cached, Some(1000 + 1000 + 1000 + 400 + 400)),
        (json!({"input_tokens": 6000, "output_tokens": 0}), Some(180_000)),
        (json!({"input_tokens": 2, "output_tokens": 0, "speed": "fast"}), Some(100)),
        (
            json!({"input_tokens": 1, "output_tokens": 0, "server_tool_use": {"web_search_requests": 2}}),
            Some(1_000_010),
        ),
        (json!({"input_tokens": 2, "output_tokens": 0, "service_tier": "priority"}), None),
        (json!({"input_tokens": 2, "output_tokens": 0, "server_tool_use": {"unpriced": 1}}), None),
        (json!(null), None),
    ];
    for (usage, _) in &cases {
        join!(rig.post("/v1/messages", json!({"model": "m"})), provider.answer(json!({"content": [], "usage": usage})));
    }
    let costs = rig.exchanges().into_iter().map(|exchange| exchange.cost_usd.map(|usd| (usd * 1e6).round() as u64));
    assert_eq!(costs.collect::<Vec<_>>(), cases.map(|(_, millionths)| millionths));
}

#[tokio::test]
async fn clones_of_a_budget_cover_several_gateways() {
    let builder = Gateway::builder().upstream(always("x")).budget(Budget::new().calls(1));
    builder.clone().build().unwrap().chat("m", &[], &[]).await.unwrap();
    assert!(matches!(builder.build().unwrap().chat("m", &[], &[]).await, Err(Error::BudgetSpent { .. })));
}

#[tokio::test]
async fn a_running_total_of_a_cut_stream_is_not_taken_for_its_usage() {
    let (rig, provider) = Rig::steered(Gateway::builder().price("m", Price::per_million(1.0, 1.0))).await;
    let message = json!({"content": [], "usage": {"input_tokens": 500, "output_tokens": 1}});
    let start = format!("data: {}\n\n", json!({"type": "message_start", "message": message}));
    let ((path, body), reads) = (call_of(Api::Anthropic, true), [start.as_str()]);
    join!(rig.post(path, body), provider.stream(&reads));
    let exchange = rig.exchanges().remove(0);
    let usage = exchange.usage.unwrap();
    assert_eq!((usage.prompt_tokens, usage.completion_tokens, exchange.cost_usd), (Some(500), None, None));
    assert_eq!((exchange.estimated_tokens, rig.gateway.spent().tokens), (Some(1524), 1524));
    assert!(rig.gateway.spent().cost_usd > 0.0015);
}
