//! A Bundle with a streamed call in each API, and the calls that gave no reply.

use axum::body::{Body, to_bytes};
use bundle::{
    Identity, Outcome, Recorder,
    exchange::{Api, Ending, Exchange, Operation},
};
use pvisor_gateway::{Gateway, Message, Part, Role, Scripted, http::Request, replay::Original, tower_service::Service};
use serde_json::{Value, json};

use super::{Set, assert_holds, bundles::open, dataset};

const APIS: [Api; 4] = [Api::Chat, Api::Responses, Api::Anthropic, Api::Gemini];

/// Gives the reply's bytes as the client got them.
async fn send(gateway: &Gateway, path: &str, body: Value) -> String {
    let request = Request::post(path).header("authorization", format!("Bearer {}", gateway.token()));
    let request = request.header("content-type", "application/json").body(Body::from(body.to_string()));
    let response = gateway.clone().call(request.unwrap()).await.unwrap();
    String::from_utf8(to_bytes(Body::new(response.into_body()), 1 << 20).await.unwrap().into()).unwrap()
}

pub(super) async fn write(site: &Set) {
    let reply = |api: Api| {
        let call = Part::tool_call(format!("call_{api}"), "look", json!({"at": api}));
        Message::new(Role::Assistant, vec![Part::reasoning("Hm."), Part::text(format!("I speak {api}.")), call])
    };
    let recorder = Recorder::create(site.at("set/exchanges"), Identity::new().agent("polyglot")).unwrap();
    let gateway = Gateway::builder().upstream(Scripted::new(APIS.map(reply))).allow_models(["small"]);
    let gateway = gateway.recorder(recorder.clone()).build().unwrap();
    let ask = |text: &str| json!([{"role": "user", "content": text}]);
    let calls = [
        ("/v1/chat/completions", json!({"model": "small", "stream": true, "messages": ask("One?")})),
        ("/v1/responses", json!({"model": "small", "stream": true, "input": ask("Two?")})),
        ("/v1/messages", json!({"model": "small", "stream": true, "max_tokens": 99, "messages": ask("Three?")})),
        (
            "/v1beta/models/small:streamGenerateContent?alt=sse",
            json!({"contents": [{"role": "user", "parts": [{"text": "Four?"}]}]}),
        ),
        ("/v1/messages/count_tokens", json!({"model": "small", "messages": ask("How long?")})),
        ("/v1/chat/completions", json!({"model": "small", "messages": ask("Past the script's end?")})),
        ("/v1/chat/completions", json!({"model": "large", "messages": ask("Not allowed?")})),
    ];
    let mut replies = Vec::new();
    for (path, body) in calls {
        replies.push(send(&gateway, path, body).await);
    }
    gateway.close().unwrap();
    recorder.seal(Outcome::Succeeded).unwrap();
    site.write("set/streams.json", format!("{:#}\n", json!(replies[..APIS.len()])));
}

pub(super) async fn every_api_keeps_its_stream_and_its_steps(set: Set) {
    let bundle = open(&set, "exchanges");
    let exchanges = bundle.records::<Exchange>().unwrap();
    let (streamed, others) = exchanges.split_at(APIS.len());
    for (at, (exchange, api)) in streamed.iter().zip(APIS).enumerate() {
        assert_eq!((exchange.api, exchange.stream, exchange.ending), (api, true, Ending::Complete));
        assert_eq!(json!(exchange.wire)["reply"]["text"], set.json("streams.json")[at]);
    }
    let others: Vec<_> = others.iter().map(|exchange| (exchange.operation, exchange.ending)).collect();
    let unanswered = [Ending::Failed, Ending::Refused].map(|ending| (Operation::Generate, ending));
    assert_eq!(others, [(Operation::CountTokens, Ending::Complete), unanswered[0], unanswered[1]]);
    assert_eq!(Original::from_bundle(&bundle).unwrap().steps(), 4);

    let dataset = dataset::open_or_create(&set.at("new")).await;
    let snapshot = dataset.ingest().path(bundle.path()).await.unwrap().snapshot;
    let sql = "SELECT message, reasoning, function_name FROM steps JOIN tool_calls USING (run_key, step_id) \
               ORDER BY 1";
    let step = |api| json!({"message": format!("I speak {api}."), "reasoning": "Hm.", "function_name": "look"});
    let expected = ["anthropic", "chat", "gemini", "responses"].map(step);
    assert_holds(&dataset::rows(&snapshot, sql).await, &json!(expected));
}
