//! What real agents send: their paths, their headers and their own kinds of items.

use bundle::{
    exchange::{Api, Decoder},
    transcript::Role,
};
use pvisor_gateway::{Fold, Gateway};
use serde_json::json;

use crate::harness::{APIS, CHAT, Rig, always, call_of, hi};

#[tokio::test]
async fn a_path_is_served_with_no_version_or_with_two() {
    let rig = Rig::new(Gateway::builder().upstream(always("Hello"))).await;
    let mut expected = Vec::new();
    for (path, body) in APIS.map(|api| call_of(api, true)) {
        for given in [format!("/{}", path[1..].split_once('/').unwrap().1), format!("/v1{path}")] {
            assert_eq!(rig.post(&given, &body).await.status, 200, "{given}");
            expected.push(format!("POST {path}"));
        }
    }
    for path in ["/files", "/messages/batches", "/v1/v1/files"] {
        assert_eq!(rig.post(path, hi()).await.status, 404, "{path}");
    }
    let recorded: Vec<_> = rig.exchanges().into_iter().map(|exchange| exchange.request).collect();
    assert_eq!(recorded[..expected.len()], expected);
}

#[tokio::test]
async fn each_agents_headers_label_its_session_and_subagents() {
    let rig = Rig::new(Gateway::builder().upstream(always("Hello"))).await;
    let cases = [
        ("x-claude-code-session-id=s x-claude-code-agent-id=b x-claude-code-parent-agent-id=a", "s b a"),
        ("session-id=s thread-id=s", "s - -"),
        ("session-id=s thread-id=a x-openai-subagent=collab_spawn x-codex-parent-thread-id=s", "s a -"),
        ("session-id=s thread-id=b x-openai-subagent=collab_spawn x-codex-parent-thread-id=a", "s b a"),
        ("x-session-id=s", "s - -"),
        ("x-session-id=a x-parent-session-id=s", "s a -"),
        ("x-session-id=a x-pvisor-session=mine", "mine - -"),
    ];
    for (headers, _) in cases {
        let pairs = headers.split(' ').filter_map(|pair| pair.split_once('='));
        let request = rig.request("POST", CHAT).header("user-agent", "opencode/1.19.5");
        rig.send(pairs.fold(request, |request, (name, value)| request.header(name, value)), hi().to_string()).await;
    }
    let labels = rig.exchanges().into_iter().map(|exchange| {
        assert_eq!(exchange.user_agent.as_deref(), Some("opencode/1.19.5"));
        [exchange.session, exchange.agent, exchange.parent_agent].map(|it| it.unwrap_or("-".into())).join(" ")
    });
    assert_eq!(labels.collect::<Vec<_>>(), cases.map(|(_, expected)| expected));
}

#[tokio::test]
async fn what_codex_puts_among_its_messages_is_not_taken_for_the_models() {
    let rig = Rig::new(Gateway::builder().upstream(always("Hello"))).await;
    let input = json!([
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "exec"}]},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Look at it."}]},
        {"type": "tool_search_output", "call_id": "call_1", "tools": []},
    ]);
    rig.post("/v1/responses", json!({"model": "m", "input": input})).await;
    let messages = Decoder::new().decode(rig.exchanges().remove(0).dialogue.unwrap().messages).unwrap();
    let roles: Vec<_> = messages.iter().map(|message| message.role).collect();
    assert_eq!(roles, [Role::System, Role::User, Role::Tool, Role::Assistant]);
    assert_eq!(messages[1].plain_text(), "Look at it.");
}

#[test]
fn a_call_keeps_its_namespace_and_all_its_actions() {
    let (click, keys) = (json!({"type": "click"}), json!({"type": "type", "text": "a"}));
    let output = json!([
        {"type": "function_call", "call_id": "a", "name": "spawn_agent", "namespace": "team", "arguments": "{}"},
        {"type": "computer_call", "call_id": "b", "actions": [click, keys]},
        {"type": "computer_call", "call_id": "c", "action": click, "actions": []},
        {"type": "computer_call", "call_id": "d", "action": click, "actions": [keys]},
    ]);
    let mut fold = Fold::json(Api::Responses);
    fold.push(json!({"output": output}).to_string().as_bytes()).unwrap();
    let reply = fold.finish().messages.remove(0);
    let calls = reply.tool_calls().map(|call| (call.namespace, call.name, call.parse_arguments().unwrap()));
    let both = (None, "computer", json!({"actions": [click, keys]}));
    let expected = [(Some("team"), "spawn_agent", json!({})), both.clone(), (None, "computer", click), both];
    assert_eq!(calls.collect::<Vec<(_, _, serde_json::Value)>>(), expected);
}
