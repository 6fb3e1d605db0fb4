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
        assert_eq!(gateway.chat(model, &[], &[]).await.unwrap().plain_text(), reply);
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
        (builder().budget(Budget::new().usd(-1.0)), "cost budget"),
    ] {
        assert!(builder.build().unwrap_err().to_string().contains(what));
    }
}
