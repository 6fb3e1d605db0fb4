//! Routes, aliases, the allow-list and the side endpoints.

use bundle::exchange::{Api, Operation};
use pvisor_gateway::{Budget, Error, Gateway, Price};
use serde_json::json;
use tokio::join;

use crate::harness::*;

#[tokio::test]
async fn the_first_route_that_matches_serves_a_model() {
    let builder = Gateway::builder().route("claude-*", always("first")).route("{claude,gpt}-*", always("second"));
    let only_routes = builder.clone().build().unwrap();
    let gateway = builder.upstream(always("rest")).alias("fast", "gpt-mini").build().unwrap();
    for (model, reply) in [("claude-x", "first"), ("gpt-5", "second"), ("fast", "second"), ("org/model", "rest")] {
        assert_eq!(gateway.chat(model, &[], &[]).await.unwrap().message.plain_text(), reply);
    }
    assert!(
        only_routes
            .chat("other", &[], &[])
            .await
            .unwrap_err()
            .to_string()
            .contains("no route serves the model `other`")
    );
}

#[tokio::test]
async fn an_alias_changes_the_name_and_nothing_else() {
    let (rig, provider) = Rig::steered(Gateway::builder().alias("m", "real-model").allow_models(["real-*"])).await;
    let (_, asked) = join!(rig.post(CHAT, r#"{ "x": 1.0, "model" : "m" }"#), provider.answer("{}"));
    assert_eq!(asked.body, r#"{ "x": 1.0, "model" : "real-model" }"#);
    let (_, asked) =
        join!(rig.post("/v1beta/models/m:generateContent?a=b", r#"{"model":"models/m"}"#), provider.answer("{}"));
    assert!(asked.head.starts_with("POST /v1beta/models/real-model:generateContent?a=b "), "{}", asked.head);
    assert_eq!(asked.body, r#"{"model":"models/real-model"}"#);
    let exchange = &rig.exchanges()[0];
    assert_eq!((exchange.model.as_deref(), exchange.upstream_model.as_deref()), (Some("m"), Some("real-model")));
}

#[tokio::test]
async fn the_allow_list_covers_every_model_that_a_request_names() {
    let rig = Rig::new(Gateway::builder().upstream(always("yes")).allow_models(["ok-*"])).await;
    for api in APIS {
        let (path, body) = call_of(api, false);
        rig.post(path, body).await.assert_refused(400, "the model `m` is not allowed (allowed: ok-*)");
    }
    for (path, body) in [
        ("/v1/messages", json!({"model": "ok-1", "fallbacks": [{"model": "ok-2"}, {"model": "dear"}]})),
        (CHAT, json!({"model": "ok-1", "models": ["dear"]})),
        ("/v1/messages/count_tokens", json!({"model": "dear"})),
        ("/v1/embeddings", json!({"model": "dear"})),
        ("/v1/models/ok-1:countTokens", json!({"generateContentRequest": {"model": "models/dear"}})),
    ] {
        rig.post(path, body).await.assert_refused(400, "`dear`");
    }
    rig.post("/v1/messages", json!({"model": "ok-1", "fallbacks": "default"})).await.assert_refused(400, "must name");
    assert_eq!(rig.post("/v1/messages", json!({"model": "ok-1", "fallbacks": [{"model": "ok-2"}]})).await.status, 200);
}

#[tokio::test]
async fn the_list_of_models_shows_what_can_be_called() {
    let (first, second) = (Provider::new().await, Provider::new().await);
    let builder = Gateway::builder().route("a-*", first.upstream()).upstream(second.upstream());
    let rig = Rig::new(builder.alias("fast", "b-1").allow_models(["*-1"])).await;
    let list = |names: &[&str]| json!({"object": "list", "data": names.iter().map(|id| json!({"id": id})).collect::<Vec<_>>()});
    let (answer, ..) = join!(
        rig.send(rig.request("GET", "/v1/models"), ""),
        first.answer(list(&["a-1", "a-2", "c-1"])),
        second.answer(list(&["a-1", "b-1", "b-2"])),
    );
    assert_eq!(answer.json(), list(&["a-1", "b-1", "fast"]));

    let (answer, (), asked) = join!(
        rig.send(rig.request("GET", "/v1/models").header("x-goog-api-key", "x"), ""),
        async { first.next().await.reply(404, "", b"").await },
        second.answer(json!({"models": [{"name": "models/c-1"}, {"name": "models/c-2"}]})),
    );
    assert_eq!(answer.json(), json!({"models": [{"name": "models/c-1"}]}));
    assert!(asked.head.contains("x-goog-api-key: sk-real"));
}

#[tokio::test]
async fn counting_and_listing_are_free_and_the_other_side_endpoints_are_metered() {
    let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().calls(2))).await;
    let embedded = json!({"data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}});
    join!(rig.post("/v1/embeddings", json!({"model": "m", "input": "Hi"})), provider.answer(embedded));
    let compacted = json!({"output": [{"type": "compaction"}], "usage": {"input_tokens": 30, "output_tokens": 4}});
    join!(rig.post("/v1/responses/compact", call_of(Api::Responses, false).1), provider.answer(compacted));
    for path in ["/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1beta/models/m:countTokens"] {
        let (answer, _) = join!(rig.post(path, json!({"model": "m"})), provider.answer(r#"{"input_tokens":42}"#));
        assert_eq!(answer.text, r#"{"input_tokens":42}"#);
    }
    for path in ["/v1/models", "/v1/models/m"] {
        assert_eq!(join!(rig.send(rig.request("GET", path), ""), provider.answer("{ }")).0.text, "{ }");
    }
    rig.post("/v1/embeddings", json!({"model": "m"})).await.assert_refused(400, "2 calls");
    assert_eq!(rig.gateway.spent().tokens, 42);
    assert_eq!(rig.exchanges().iter().filter(|exchange| exchange.operation == Operation::CountTokens).count(), 3);
}

#[tokio::test]
async fn a_background_reply_can_be_polled_and_its_usage_is_recorded_once() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let body = json!({"model": "m", "input": "Hi", "background": true});
    join!(rig.post("/v1/responses", &body), provider.answer(json!({"id": "resp_1", "status": "queued"})));
    let done = json!({"id": "resp_1", "status": "completed", "usage": {"input_tokens": 5, "output_tokens": 6}});
    for _ in 0..2 {
        assert_eq!(
            join!(rig.send(rig.request("GET", "/v1/responses/resp_1"), ""), provider.answer(&done)).0.json(),
            done
        );
    }
    assert_eq!(
        rig.exchanges().iter().map(|exchange| exchange.usage.is_some()).collect::<Vec<_>>(),
        [false, true, false]
    );

    let metered = Rig::new(Gateway::builder().upstream(always("no")).budget(Budget::new().tokens(1000))).await;
    metered.post("/v1/responses", body).await.assert_refused(400, "`background`");
}

#[test]
fn bad_settings_are_named() {
    assert!(matches!(Gateway::builder().build(), Err(Error::NoUpstream)));
    let builder = || Gateway::builder().upstream(always("no"));
    for (builder, what) in [
        (builder().allow_models(["gpt-[4"]), "`gpt-[4`"),
        (builder().price("m", Price::per_million(f64::NAN, 1.0)), "price of `m`"),
        (builder().budget(Budget::new().cost_usd(-1.0)), "cost budget"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(what));
    }
}

#[tokio::test]
async fn the_allow_list_covers_a_model_that_a_tool_names() {
    let rig = Rig::new(Gateway::builder().upstream(always("x")).allow_models(["m"])).await;
    let painting = json!({"model": "m", "input": "Hi", "tools": [{"type": "image_generation", "model": "painter"}]});
    rig.post("/v1/responses", painting).await.assert_refused(400, "`painter` is not allowed");
}

#[tokio::test]
async fn a_self_contained_gateway_refuses_what_would_make_the_provider_reach_out() {
    let builder = Gateway::builder().upstream(always("x"));
    let (open, closed) = (Rig::new(builder.clone()).await, Rig::new(builder.self_contained()).await);
    let linked = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.test/"}}]}]);
    for (path, body) in [
        (CHAT, json!({"model": "m", "messages": linked})),
        ("/v1/messages", json!({"model": "m", "tools": [{"type": "web_fetch_20250910"}]})),
        ("/v1/messages", json!({"model": "m", "mcp_servers": [{}]})),
        ("/v1/responses", json!({"model": "m", "previous_response_id": "resp_foreign"})),
        ("/v1/responses", json!({"model": "m", "input": [{"type": "item_reference", "id": "msg_1"}]})),
        ("/v1/models/m:generateContent", json!({"tools": [{"functionDeclarations": [], "googleSearch": {}}]})),
    ] {
        assert_eq!(open.post(path, &body).await.status, 200);
        closed.post(path, &body).await.assert_refused(400, "self-contained");
    }
    let own_tool =
        json!([{"role": "assistant", "content": [{"type": "tool_use", "input": {"url": "https://a.test/"}}]}]);
    assert_eq!(closed.post("/v1/messages", json!({"model": "m", "messages": own_tool})).await.status, 200);
    for (path, body) in APIS.map(|api| call_of(api, false)) {
        assert_eq!(closed.post(path, body).await.status, 200);
    }
}

#[tokio::test]
async fn a_body_of_very_many_values_is_refused_and_as_many_commas_in_a_text_are_not() {
    let rig = Rig::new(Gateway::builder().upstream(always("x"))).await;
    let values = format!("[{}0]", "0,".repeat(500_000));
    rig.post(CHAT, format!(r#"{{"model":"m","messages":{values}}}"#)).await.assert_refused(413, "500000 JSON values");
    let text = json!({"model": "m", "messages": [{"role": "user", "content": format!("\"{values}")}]});
    assert_eq!(rig.post(CHAT, text).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_never_shows_the_token_is_closed() {
    use tokio::io::AsyncReadExt;
    let server = Gateway::new(always("x")).listen().await.unwrap();
    let mut idle = tokio::net::TcpStream::connect(server.address()).await.unwrap();
    assert_eq!(idle.read(&mut [0]).await.unwrap(), 0);
}
