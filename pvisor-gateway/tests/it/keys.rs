//! The real key goes to the provider and nowhere else.

use pvisor_gateway::{Api, Error, Gateway, HttpUpstream};
use serde_json::json;
use tokio::join;

use crate::harness::*;

#[tokio::test]
async fn the_token_works_in_every_form_and_is_swapped_for_the_key() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let token = rig.gateway.token();
    for (api, given, sent) in [
        (Api::Chat, "authorization", "authorization: Bearer "),
        (Api::Responses, "api-key", "authorization: Bearer "),
        (Api::Anthropic, "x-api-key", "x-api-key: "),
        (Api::Anthropic, "authorization", "x-api-key: "),
        (Api::Gemini, "x-goog-api-key", "x-goog-api-key: "),
        (Api::Gemini, "?", "x-goog-api-key: "),
    ] {
        let (path, body) = call_of(api, false);
        let request = match given {
            "?" => http::Request::post(format!("{path}?key={token}&alt=json")),
            "authorization" => rig.request("POST", path),
            header => http::Request::post(path).header(header, token),
        };
        let request = request.header("api-key", "the-agents-own").header("cookie", "the-agents-own");
        let (answer, asked) = join!(rig.send(request, body.to_string()), provider.answer("{}"));
        assert_eq!(answer.status, 200);
        assert!(asked.head.contains(&format!("\n{sent}{KEY}\r")), "{}", asked.head);
        assert!(!asked.head.contains(token) && !asked.head.contains("the-agents-own"), "{}", asked.head);
    }
    let journal = rig.journal();
    assert!(journal.contains("generateContent?alt=json") && !journal.contains(token) && !journal.contains(KEY));
}

#[tokio::test]
async fn without_the_token_nothing_is_served() {
    let rig = Rig::new(Gateway::builder().upstream(always("no"))).await;
    let other = Gateway::new(always("no"));
    for key in [None, Some(""), Some(other.token()), Some(&rig.gateway.token()[..20])] {
        let request = key.into_iter().fold(http::Request::post(CHAT), |request, key| request.header("x-api-key", key));
        rig.send(request, hi().to_string()).await.assert_refused(401, "token");
    }
    assert_eq!((rig.gateway.spent().calls, rig.exchanges().len()), (0, 0));
}

#[tokio::test]
async fn an_echoed_key_is_masked_in_errors_and_headers_however_it_is_spelt() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let encoded = KEY.replace('/', "%2F").replace('+', "%2B");
    let body = format!(r#"{{"error":{{"message":"Wrong key {KEY}, or {} or {encoded}"}}}}"#, KEY.replace('/', "\\/"));
    let header = format!("x-request-id: {KEY}\r\nset-cookie: session=1\r\n");
    let (answer, ()) =
        join!(rig.post(CHAT, hi()), async { provider.next().await.reply(401, &header, body.as_bytes()).await });
    assert_eq!((answer.status, answer.text.len(), answer.headers.get("set-cookie")), (401, body.len(), None));
    rig.seal();
    for seen in [format!("{answer:?}"), rig.journal()] {
        assert!(seen.contains("Wrong key ****") && !seen.contains("0123456789abcdef"), "{seen}");
    }
}

#[tokio::test]
async fn an_echoed_key_is_masked_wherever_a_read_ends() {
    let (rig, provider) = Rig::steered(Gateway::builder().ask_for_usage(false)).await;
    let stream = delta(KEY) + "data: [DONE]\n\n: sk-re";
    let start = stream.find(KEY).unwrap();
    for split in start..=start + KEY.len() {
        let (reply, mut asked) = join!(rig.open(CHAT, call_of(Api::Chat, true).1), async {
            let mut asked = provider.next().await;
            asked.begin_stream().await;
            asked.chunk(&stream[..split]).await;
            asked
        });
        let mut reply = reply.into_body();
        let first = soon(reply.next()).await.unwrap().unwrap();
        asked.chunk(&stream[split..]).await;
        asked.chunk("").await;
        let all = [first, soon(reply.bytes()).await.unwrap()].concat();
        assert_eq!(str::from_utf8(&all).unwrap(), stream.replace(KEY, &"*".repeat(KEY.len())));
    }
    assert!(!rig.journal().contains("0123456789abcdef"));
}

#[tokio::test]
async fn a_key_in_a_prompt_or_spread_over_events_stays_out_of_the_journal() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let body = json!({"model": "m", "stream": true, "messages": [{"role": "user", "content": KEY}]});
    let reads = [&*delta(&KEY[..12]), &delta(&KEY[12..]), "data: [DONE]\n\n"];
    join!(rig.post(CHAT, body), provider.stream(&reads));
    assert!(rig.exchanges()[0].error.as_ref().unwrap().contains("in pieces"));
    assert!(!rig.journal().contains(&KEY[12..]));
}

#[tokio::test]
async fn errors_and_debug_output_hold_no_key() {
    for url in [
        format!("https://user:{KEY}@host"),
        format!("https://host/?key={KEY}"),
        KEY.to_owned(),
        "http://host:99999".into(),
    ] {
        let error = HttpUpstream::new(&url).unwrap_err();
        assert!(matches!(error, Error::InvalidUrl { .. }) && !format!("{error} {error:?}").contains(KEY));
    }
    let provider = Provider::new().await;
    let upstream = provider.upstream().key(format!("{KEY}\0"));
    let gateway = Gateway::new(upstream.clone());
    let error = gateway.post(CHAT, &hi()).await.unwrap_err();
    assert!(error.to_string().contains("no header can hold"));
    assert!(!format!("{upstream:?} {gateway:?} {error:?}").contains(KEY));
}
