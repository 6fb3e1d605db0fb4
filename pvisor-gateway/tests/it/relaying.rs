//! Bytes, headers, errors and limits.

use std::{io::Write, time::Duration};

use bundle::exchange::{Api, Ending};
use futures::StreamExt;
use pvisor_gateway::{
    Body, BoxError, Budget, Bytes, Call, Fold, Gateway, GatewayLimits, Upstream, async_trait, tower_service::Service,
};
use serde_json::json;
use tokio::join;

use crate::harness::*;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn bodies_and_unknown_fields_pass_byte_for_byte() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let request = "{ \"future\" : 1.50e0,\n\"model\":\"m\", \"max_tokens\":9, \"messages\":[ {\"role\":\"user\",\"content\":\"\\u00e9 \\ud83e\"} ] }\n";
    let reply = "{\"content\": [ {\"type\":\"novel\"} ],  \"unheard_of\":1.0 }";
    let head = rig
        .request("POST", "/v1/messages?beta=true")
        .header("anthropic-beta", "a,b")
        .header("anthropic-version", "2026-10-21");
    let head = head.header("connection", "x-private").header("x-private", "1").header("accept-encoding", "gzip");
    let (answer, asked) = join!(rig.send(head, request), provider.answer(reply));
    assert_eq!((asked.body.as_str(), answer.text.as_str()), (request, reply));
    for line in [
        "POST /v1/messages?beta=true ",
        "anthropic-beta: a,b",
        "anthropic-version: 2026-10-21",
        "accept-encoding: identity",
    ] {
        assert!(asked.head.contains(line), "{}", asked.head);
    }
    assert!(!asked.head.contains("x-private") && !answer.headers.contains_key("connection"));
}

#[tokio::test]
async fn each_read_goes_out_before_the_next_has_come() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (path, body) = call_of(Api::Anthropic, true);
    let (reply, mut asked) = join!(rig.open(path, body), async {
        let mut asked = provider.next().await;
        asked.begin_stream().await;
        asked
    });
    let mut reply = reply.into_body();
    for read in [": ping\n", "event: messa", "ge_stop\r", "\ndata: {\"type\":\"message_stop\"}"] {
        asked.chunk(read).await;
        assert_eq!(soon(reply.next()).await.unwrap().unwrap(), read);
    }
    asked.chunk("").await;
    assert!(soon(reply.next()).await.is_none());
    assert_eq!(rig.exchanges()[0].ending, Ending::Complete);
}

#[tokio::test]
async fn the_usage_chunk_is_hidden_only_from_a_client_that_did_not_ask() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let filter = "data: {\"choices\":[],\"prompt_filter_results\":[]}\n\n";
    let usage = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":3,\"completion_tokens\":4}}\n\n";
    let reads = [filter, &delta("a"), &usage[..20], &usage[20..], "data: [DONE]"];
    for options in [json!(null), json!({}), json!({"include_usage": false, "other": 1}), json!({"include_usage": true})]
    {
        let body = json!({"model": "m", "messages": [], "stream": true, "stream_options": options});
        let (answer, asked) = join!(rig.post(CHAT, body), provider.stream(&reads));
        assert_eq!(asked.json()["stream_options"]["include_usage"], true);
        assert_eq!(asked.json()["stream_options"]["other"], options["other"]);
        let hidden = if options["include_usage"] == true { "\0" } else { usage };
        assert_eq!(answer.text, reads.concat().replace(hidden, ""));
    }
    assert_eq!(rig.gateway.spent().tokens, 4 * 7);
}

#[tokio::test]
async fn a_providers_error_is_relayed_unchanged_and_costs_no_tokens() {
    let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(1000))).await;
    for (status, body) in [(429, r#"{"error":{"message":"Slow down"}}"#), (502, "<html>Bad gateway</html>"), (500, "")]
    {
        let headers = "retry-after: 7\r\nretry-after-ms: 7000\r\nx-request-id: req_1\r\n";
        let (answer, ()) =
            join!(rig.post(CHAT, hi()), async { provider.next().await.reply(status, headers, body.as_bytes()).await });
        assert_eq!((answer.status, answer.text.as_str()), (status, body));
        assert_eq!((&answer.headers["retry-after"], &answer.headers["retry-after-ms"]), (&7.into(), &7000.into()));
    }
    let exchanges = rig.exchanges();
    assert!(exchanges.iter().all(|exchange| exchange.ending == Ending::Failed && exchange.usage.is_none()));
    assert_eq!((exchanges[0].error.as_deref(), exchanges[0].request_id.as_deref()), (Some("Slow down"), Some("req_1")));
    assert_eq!((rig.gateway.spent().tokens, rig.gateway.spent().calls), (0, 3));
}

#[tokio::test]
async fn a_provider_that_hangs_up_gives_an_error_that_may_be_retried() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (answer, ()) = join!(rig.post(CHAT, hi()), async { drop(provider.next().await) });
    assert_eq!((answer.status, answer.headers.get("x-should-retry")), (502, None));
    assert_eq!(rig.exchanges()[0].ending, Ending::Failed);
}

#[tokio::test]
async fn a_stream_that_breaks_off_ends_in_an_error_event() {
    for (api, clean) in APIS.into_iter().flat_map(|api| [(api, true), (api, false)]) {
        let (rig, provider) = Rig::steered(Gateway::builder()).await;
        let (path, body) = call_of(api, true);
        let (answer, ()) = join!(rig.post(path, body), async {
            let mut asked = provider.next().await;
            asked.begin_stream().await;
            asked.chunk("data: {}\n\ndata: {\"cut").await;
            if clean {
                asked.chunk("").await;
            }
        });
        let mut fold = Fold::events(api);
        fold.push(answer.text.as_bytes()).unwrap();
        assert!(fold.finish().error.unwrap().contains("cut off"), "{api}: {}", answer.text);
        assert_eq!(answer.text.contains("event: error\n"), matches!(api, Api::Responses | Api::Anthropic));
        assert_eq!(rig.exchanges()[0].ending, Ending::Incomplete);
    }
}

#[tokio::test]
async fn a_document_that_breaks_off_breaks_the_connection() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (reply, asked) = join!(rig.open(CHAT, hi()), async {
        let mut asked = provider.next().await;
        asked.write("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n").await;
        asked
    });
    drop(asked);
    assert!(soon(reply.into_body().bytes()).await.is_err());
    assert_eq!(rig.exchanges()[0].ending, Ending::Incomplete);
}

#[tokio::test]
async fn a_client_that_leaves_cancels_the_call_and_is_still_charged() {
    let (rig, provider) = Rig::steered(Gateway::builder().budget(Budget::new().tokens(100_000))).await;
    let (reply, mut asked) = join!(rig.open(CHAT, call_of(Api::Chat, true).1), async {
        let mut asked = provider.next().await;
        asked.begin_stream().await;
        asked.chunk(&delta("Half a tho")).await;
        asked
    });
    let mut reply = reply.into_body();
    soon(reply.next()).await.unwrap().unwrap();
    drop(reply);
    asked.assert_hung_up().await;

    // And one that leaves before the reply has begun.
    let mut asked = tokio::select! { _ = rig.open(CHAT, hi()) => unreachable!(), asked = provider.next() => asked };
    asked.assert_hung_up().await;
    until(|| rig.journal().matches("the client left").count() >= 3).await;

    let exchanges = rig.exchanges();
    assert!(exchanges.iter().all(|exchange| exchange.ending == Ending::Incomplete && exchange.usage.is_none()));
    let estimates: Vec<_> = exchanges.iter().map(|exchange| exchange.estimated_tokens.unwrap()).collect();
    assert!(estimates.len() == 2 && estimates.iter().all(|&tokens| tokens > 1024));
    assert_eq!(rig.gateway.spent().tokens, estimates.iter().sum::<u64>());
    assert!(rig.journal().contains(r#"{"type":"text","text":"Half a tho"}"#));
}

#[tokio::test]
async fn a_client_that_leaves_after_the_end_marker_has_had_a_complete_reply() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let (reply, mut asked) = join!(rig.open(CHAT, call_of(Api::Chat, true).1), async {
        let mut asked = provider.next().await;
        asked.begin_stream().await;
        asked.chunk(&(delta("a") + "data: [DONE]\n\n")).await;
        asked
    });
    soon(reply.into_body().next()).await.unwrap().unwrap();
    asked.assert_hung_up().await;
    assert_eq!(rig.exchanges()[0].ending, Ending::Complete);
}

#[tokio::test]
async fn compressed_requests_are_decoded_before_policy_applies() {
    let (rig, provider) = Rig::steered(Gateway::builder().allow_models(["m"])).await;
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    for (coding, encode) in [("gzip", gzip as fn(&[u8]) -> Vec<u8>), ("zstd", zstd)] {
        let head = || rig.request("POST", CHAT).header("content-encoding", coding);
        let encoded = encode(hi().to_string().as_bytes());
        let (answer, asked) = join!(rig.send(head(), encoded.clone()), provider.answer("{}"));
        assert_eq!((answer.status, asked.json()), (200, hi()));
        assert!(!asked.head.contains("content-encoding"));
        rig.send(head(), encode(br#"{"model":"other"}"#)).await.assert_refused(400, "`other` is not allowed");
        rig.send(head(), encoded[..encoded.len() - 3].to_vec()).await.assert_refused(400, "cannot be decompressed");
    }
    rig.send(rig.request("POST", CHAT).header("content-encoding", "br"), "x").await.assert_refused(415, "`br`");
}

#[tokio::test]
async fn a_reply_that_is_compressed_unasked_is_decoded_and_masked() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let reply = gzip(chat_reply(KEY, 1, 2).to_string().as_bytes());
    let (answer, ()) = join!(rig.post(CHAT, hi()), async {
        provider.next().await.reply(200, "content-encoding: gzip\r\n", &reply).await
    });
    assert_eq!(answer.json(), chat_reply(&"*".repeat(KEY.len()), 1, 2));
    assert_eq!((answer.headers.get("content-encoding"), rig.gateway.spent().tokens), (None, 3));
}

#[tokio::test]
async fn each_limit_refuses_in_the_callers_own_shape() {
    let limits = GatewayLimits::new().body_bytes(10_000).decompressed_bytes(20_000).event_bytes(1000).reply_bytes(5000);
    let (rig, provider) = Rig::steered(Gateway::builder().limits(limits)).await;
    for (api, pointer, value) in [
        (Api::Chat, "/error/code", "request_too_large"),
        (Api::Anthropic, "/error/type", "request_too_large"),
        (Api::Gemini, "/error/status", "INVALID_ARGUMENT"),
    ] {
        let answer = rig.post(call_of(api, false).0, " ".repeat(8 << 20)).await;
        answer.assert_refused(413, "10000 bytes");
        assert_eq!(answer.json().pointer(pointer).unwrap(), value);
    }
    let endless = Body::from_stream(futures::stream::repeat_with(|| Ok(Bytes::from_static(&[b' '; 100]))).take(1000));
    let reply = rig.gateway.clone().call(rig.request("POST", CHAT).body(endless).unwrap()).await.unwrap();
    Answer::of(reply).await.assert_refused(413, "10000 bytes");
    for (coding, bomb) in
        [("gzip", gzip(&vec![b' '; 500_000])), ("zstd", zstd::encode_all(&vec![b' '; 50 << 20][..], 1).unwrap())]
    {
        rig.send(rig.request("POST", CHAT).header("content-encoding", coding), bomb)
            .await
            .assert_refused(413, "20000 bytes");
    }
    for (read, limit) in [(delta(&"x".repeat(1000)), "1000 bytes"), (delta("x").repeat(200), "5000 bytes")] {
        let reads = [read.as_str()];
        let (answer, _) = join!(rig.post(CHAT, call_of(Api::Chat, true).1), provider.stream(&reads));
        assert!(answer.text.contains("\"error\"") && answer.text.contains(limit), "{}", answer.text);
    }
}

#[tokio::test]
async fn websockets_unknown_paths_and_bad_bodies_are_refused_and_recorded() {
    let rig = Rig::new(Gateway::builder().upstream(always("no"))).await;
    let upgrade = rig.request("GET", "/v1/responses").header("connection", "Upgrade").header("upgrade", "websocket");
    rig.send(upgrade, "").await.assert_refused(426, "websocket");
    let paths = [
        "/v1/files",
        "/v1/batches",
        "/v1/messages/batches",
        "/v1/images/generations",
        "/v1/chat/completions/../../files",
    ];
    for path in paths.into_iter().chain(["/v1beta/models/a%2F..%2Fb:generateContent", "/v1beta/interactions", "/"]) {
        rig.post(path, hi()).await.assert_refused(404, "is not served");
    }
    rig.send(rig.request("GET", "/v1/responses/resp_of_another"), "").await.assert_refused(404, "not made through");
    for (body, saying) in [
        ("", "not a JSON object"),
        ("{\"model\":\"m\"", "not a JSON object"),
        ("[]", "not a JSON object"),
        ("{}", "names no `model`"),
        (r#"{"model":7}"#, "must be a string"),
        (r#"{"model":"m","mod\u0065l":"x"}"#, "`model` twice"),
        (r#"{"model":"m","Stream":true}"#, "as `Stream`"),
    ] {
        rig.post(CHAT, body).await.assert_refused(400, saying);
    }
    rig.send(rig.request("POST", CHAT), &b"{\"model\":\"\xff\"}"[..]).await.assert_refused(400, "UTF-8");
    assert_eq!(rig.exchanges().iter().filter(|exchange| exchange.ending == Ending::Refused).count(), 18);
    assert_eq!(rig.gateway.spent().calls, 0);
}

/// Thinks before its reply's head, and again before its only event.
struct Thinking(Duration);

#[async_trait]
impl Upstream for Thinking {
    async fn send(&self, _: Call) -> Result<http::Response<Body>, BoxError> {
        tokio::time::sleep(Duration::from_secs(700)).await;
        let event = futures::stream::once(tokio::time::sleep(self.0)).map(|()| Ok(Bytes::from("data: [DONE]\n\n")));
        Ok(http::Response::builder().header("content-type", "text/event-stream").body(Body::from_stream(event))?)
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_may_be_silent_for_minutes_but_not_for_ever() {
    for (seconds, ending) in [(1500, "data: [DONE]\n\n"), (5000, "sent nothing for 1800s")] {
        let mut gateway = Gateway::new(Thinking(Duration::from_secs(seconds)));
        let request = http::Request::post(CHAT).header("x-api-key", gateway.token());
        let reply = gateway.call(request.body(call_of(Api::Chat, true).1.to_string()).unwrap()).await.unwrap();
        let text = String::from_utf8(reply.into_body().bytes().await.unwrap().into()).unwrap();
        assert!(text.starts_with("data: ") && text.contains(ending), "{text}");
    }
}
