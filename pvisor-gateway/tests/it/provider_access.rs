//! What a request in a Run may have the provider reach for, and what it may tell the provider.

use std::{fs, sync::Arc};

use bundle::{
    Bundle, Effect, EffectState,
    exchange::{Ending, Exchange},
};
use pvisor_core::{
    driver::{Attached, Context, HostLoopback, ModelDriver},
    policy::NetworkPolicy,
};
use pvisor_gateway::{
    Gateway, GatewayBuilder,
    replay::{Original, Replay},
};
use serde_json::{Value, json};
use tokio::join;

use crate::harness::*;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const GEMINI: &str = "/v1beta/models/m:generateContent";
const URL: &str = "https://a.test/x";

async fn in_run(builder: GatewayBuilder) -> (Rig, Context, Attached) {
    let mut rig = Rig::new(builder.clone()).await;
    let (gateway, context) = (builder.build().unwrap(), Context::new(rig.recorder.clone()));
    let attached = gateway.attach(context.clone(), Arc::new(HostLoopback::new())).await.unwrap();
    (rig.server, rig.gateway) = (gateway.listen().await.unwrap(), gateway);
    (rig, context, attached)
}

fn scripted() -> GatewayBuilder {
    Gateway::builder().upstream(always("x"))
}

/// The members of a request with this part in a message.
fn saying(path: &'static str, part: Value) -> (&'static str, Value) {
    let message = json!([{"role": "user", if path == GEMINI { "parts" } else { "content" }: [part]}]);
    let key = [(RESPONSES, "input"), (GEMINI, "contents")].iter().find(|it| it.0 == path).map_or("messages", |it| it.1);
    (path, json!({key: message}))
}

fn offering(path: &'static str, tool: Value) -> (&'static str, Value) {
    (path, json!({"tools": [tool]}))
}

fn link(url: &str) -> (&'static str, Value) {
    saying(CHAT, json!({"type": "image_url", "image_url": {"url": url}}))
}

async fn is_served(rig: &Rig, (path, mut body): (&str, Value)) -> bool {
    body.as_object_mut().unwrap().entry("model").or_insert("m".into());
    let answer = rig.post(path, &body).await;
    if answer.status != 200 {
        answer.assert_refused(400, "self-contained");
    }
    answer.status == 200
}

#[tokio::test]
async fn with_no_network_the_provider_is_asked_to_reach_for_nothing() {
    let (rig, _context, _attached) = in_run(scripted()).await;
    let (open, _context, _attached) = in_run(scripted().allow_at_provider(["*"])).await;
    let mcp = json!({"type": "mcp", "server_url": URL});
    let image = json!({"type": "image", "source": {"type": "url", "url": URL}});
    for request in [
        link(URL),
        link("a.test/x"),
        saying(CHAT, json!({"type": "file", "file": {"file_data": URL}})),
        saying(CHAT, json!({"type": "hologram", "Where": " gs://bucket/x"})),
        saying(RESPONSES, json!({"type": "input_file", "file_id": "file-1"})),
        saying(RESPONSES, json!({"type": "input_file", "File_URL": URL})),
        saying(MESSAGES, json!({"type": "tool_result", "content": [image]})),
        saying(MESSAGES, json!({"type": "tool_addition", "tool": {"definition": {"type": "web_fetch_20250910"}}})),
        saying(GEMINI, json!({"functionResponse": {"parts": [{"fileData": {"fileUri": "files/1"}}]}})),
        offering(RESPONSES, mcp.clone()),
        offering(RESPONSES, json!({"type": "web_search"})),
        offering(RESPONSES, json!({"type": "made_up_next_year"})),
        offering(RESPONSES, json!({"type": "shell", "environment": {"type": "container_auto"}})),
        offering(RESPONSES, json!({"type": "namespace", "tools": [mcp]})),
        offering(MESSAGES, json!({"type": "bash_code_execution_20250825"})),
        offering(GEMINI, json!({"functionDeclarations": [], "urlContext": {}})),
        (RESPONSES, json!({"input": [{"type": "additional_tools", "tools": [mcp]}]})),
        (RESPONSES, json!({"input": [{"id": "msg_of_another"}]})),
        (RESPONSES, json!({"input": [{"type": "reasoning", "id": "rs_of_another", "summary": []}]})),
        (RESPONSES, json!({"conversation": {"id": "conv_1"}})),
        (RESPONSES, json!({"prompt": {"id": "pmpt_1"}})),
        (MESSAGES, json!({"container": "container_1"})),
        (MESSAGES, json!({"mcp_servers": [{"url": URL}]})),
        (CHAT, json!({"web_search_options": {}})),
        (CHAT, json!({"plugins": [{"id": "web"}]})),
        (CHAT, json!({"model": "gpt-4o-search-preview"})),
        (GEMINI, json!({"cachedContent": "cachedContents/1"})),
        ("/v1beta/models/m:countTokens", json!({"generateContentRequest": {"tools": [{"googleSearch": {}}]}})),
    ] {
        // The second time, the Gateway has seen the history before.
        assert!(!is_served(&rig, request.clone()).await && !is_served(&rig, request.clone()).await, "{request:?}");
        assert!(is_served(&open, request.clone()).await, "{request:?}");
    }
    assert_eq!(rig.gateway.spent().calls, 0);
}

#[tokio::test]
async fn inline_media_own_tools_and_links_that_are_only_text_pass() {
    let (rig, _context, _attached) = in_run(scripted()).await;
    let schema = json!({"$schema": URL, "properties": {"url": {"default": URL}, "file_id": {"type": "string"}}});
    for request in [
        link("data:image/png;base64,iVBO"),
        saying(CHAT, json!({"type": "text", "text": URL})),
        saying(MESSAGES, json!({"type": "image", "source": {"type": "base64", "data": "iVBO"}})),
        saying(MESSAGES, json!({"type": "tool_use", "input": {"url": URL, "file_id": "1"}})),
        saying(MESSAGES, json!({"type": "tool_result", "content": URL})),
        saying(
            MESSAGES,
            json!({"type": "web_search_tool_result", "content": [{"type": "web_search_result", "url": URL}]}),
        ),
        saying(GEMINI, json!({"functionResponse": {"response": {"url": URL}}})),
        offering(CHAT, json!({"type": "function", "function": {"name": "web_search", "parameters": schema}})),
        offering(MESSAGES, json!({"name": "WebFetch", "input_schema": schema})),
        offering(MESSAGES, json!({"type": "text_editor_20250728"})),
        offering(RESPONSES, json!({"type": "tool_search", "execution": "client"})),
        (RESPONSES, json!({"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "abc"}]})),
        (CHAT, json!({"top_k": 4, "enable_search": false, "response_format": {"json_schema": schema}})),
    ] {
        assert!(is_served(&rig, request.clone()).await, "{request:?}");
    }
    let reply = rig.post(RESPONSES, json!({"model": "m", "input": "Hi"})).await.json();
    let item = json!({"type": "item_reference", "id": reply["output"][0]["id"].as_str().unwrap()});
    assert!(is_served(&rig, (RESPONSES, json!({"previous_response_id": reply["id"], "input": [item]}))).await);
}

#[tokio::test]
async fn the_provider_may_go_where_the_network_policy_lets_the_run_go() {
    let (rig, context, _attached) = in_run(scripted()).await;
    let search = offering(RESPONSES, json!({"type": "web_search"}));
    context.set_network(NetworkPolicy::deny_all().allow("a.test:443").unwrap());
    assert!(is_served(&rig, link(URL)).await);
    assert!(is_served(&rig, offering(RESPONSES, json!({"type": "mcp", "server_url": URL}))).await);
    for url in ["http://a.test/", "https://b.test/", "https://b.test@a.test/", r"https://a.test\.b.test/"] {
        assert!(!is_served(&rig, link(url)).await, "{url}");
    }
    assert!(!is_served(&rig, search.clone()).await);
    let open = NetworkPolicy::deny_all().allow("*").unwrap();
    context.set_network(open.clone());
    assert!(is_served(&rig, search.clone()).await);
    assert!(!is_served(&rig, (RESPONSES, json!({"previous_response_id": "resp_of_another"}))).await);
    context.set_network(open.deny("b.test").unwrap());
    assert!(!is_served(&rig, search).await);
}

#[tokio::test]
async fn a_search_that_is_offered_beside_the_agents_own_tools_is_taken_out() {
    let provider = Provider::new().await;
    let (rig, _context, _attached) = in_run(Gateway::builder().upstream(provider.upstream())).await;
    let (search, own) = (json!({"type": "web_search"}), json!({"type": "function", "name": "ls"}));
    for tools in [json!([search, search, own, search, search, own]), json!([own, own, search])] {
        let body = json!({"model": "m", "input": "Hi", "tools": tools});
        let (_, asked) = join!(rig.post(RESPONSES, body), provider.answer("{}"));
        assert_eq!(asked.json()["tools"], json!([own, own]));
    }
    let effects = rig.seal().records::<Effect>().unwrap();
    let denied: Vec<_> = effects.iter().filter(|effect| effect.state == EffectState::Denied).collect();
    assert!(denied.len() == 1 && denied[0].target == "web_search", "{denied:?}");
}

#[tokio::test]
async fn a_call_in_flight_outlives_the_host_and_neither_has_the_runs_secret() {
    let provider = Provider::new().await;
    let (rig, _context, _attached) = in_run(Gateway::builder().upstream(provider.upstream())).await;
    rig.recorder.add_secret("made-up-secret");
    let (_, body) = saying(CHAT, json!({"type": "text", "text": "It is made-up-secret."}));
    let copy = tempfile::tempdir().unwrap();
    join!(rig.post(CHAT, json!({"model": "m", "messages": body["messages"]})), async {
        let mut asked = provider.next().await;
        assert!(asked.body.contains("It is **************."));
        for file in ["events.jsonl", "run.jsonl", "unsealed"] {
            fs::copy(rig.recorder.path().join(file), copy.path().join(file)).unwrap();
        }
        asked.reply(200, "", chat_reply("x", 1, 1).to_string().as_bytes()).await;
    });
    let endings = |all: Vec<Exchange>| all.iter().map(|exchange| exchange.ending).collect::<Vec<_>>();
    let killed = Bundle::recover(copy.path()).unwrap();
    assert_eq!(endings(killed.records().unwrap()), [Ending::Incomplete]);
    let prompt = copy.path().join("blobs").join(killed.artifacts().unwrap()[0].digest.to_string());
    assert!(fs::read_to_string(prompt).unwrap().contains("It is **************."));
    assert!(!rig.journal().contains("made-up-secret"));
    assert_eq!(endings(rig.exchanges()), [Ending::Complete]);
}

#[tokio::test]
async fn a_replay_refuses_in_the_same_words_what_the_original_refused() {
    let search = json!({"model": "m", "input": "Hi", "tools": [{"type": "web_search"}]});
    let (rig, _context, _attached) = in_run(scripted()).await;
    let refusal = rig.post(RESPONSES, &search).await.text;
    rig.post(CHAT, hi()).await;
    let replay = Replay::new(&Original::from_bundle(&rig.seal()).unwrap().prefix(1).unwrap());

    let mut rig = Rig::new(scripted()).await;
    rig.gateway = Gateway::builder().replay(&replay).build().unwrap();
    let _attached =
        rig.gateway.attach(Context::new(rig.recorder.clone()), Arc::new(HostLoopback::new())).await.unwrap();
    rig.server = rig.gateway.listen().await.unwrap();
    assert_eq!(rig.post(RESPONSES, &search).await.text, refusal);
    assert_eq!(rig.post(CHAT, hi()).await.status, 200);
    assert!(replay.fidelity().is_verified());
}
