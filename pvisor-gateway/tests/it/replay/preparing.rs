//! Prefixes as messages, and what is wrong with a record.

use std::fs;

use bundle::{
    Identity, Outcome, Recorder, Relation,
    lifecycle::{ImportedParent, Step},
};
use pvisor_core::driver::{AtCheckpoint, CheckpointId};
use pvisor_gateway::{
    Recording,
    replay::{Conversation, ReplayError, Warning},
};

use super::*;

#[test]
fn a_prefix_ends_on_its_whole_batch_in_each_apis_shape() {
    let calls = vec![Part::text("Both."), Part::tool_call("a", "f", "{}"), Part::tool_call("b", "g", r#"{"x":1}"#)];
    let said = [Message::text(Role::System, "Be brief."), user("Go."), Message::new(Role::Assistant, calls)];
    let said = said.into_iter().chain([result("a", "one"), result("b", "two"), model("Done.")]);
    let prefix = Original::from_transcript(said).unwrap().prefix(1).unwrap();
    let function =
        |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let expected = [
        json!({"messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "Both.", "tool_calls": [function("a", "f", "{}"), function("b", "g", "{\"x\":1}")]},
            {"role": "tool", "tool_call_id": "a", "content": "one"},
            {"role": "tool", "tool_call_id": "b", "content": "two"},
        ]}),
        json!({"instructions": "Be brief.", "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Go."}]},
            {"role": "assistant", "content": "Both."},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call", "call_id": "b", "name": "g", "arguments": "{\"x\":1}"},
            {"type": "function_call_output", "call_id": "a", "output": "one"},
            {"type": "function_call_output", "call_id": "b", "output": "two"},
        ]}),
        json!({"system": "Be brief.", "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Go."}]},
            {"role": "assistant", "content": [
                {"type": "text", "text": "Both."},
                {"type": "tool_use", "id": "a", "name": "f", "input": {}},
                {"type": "tool_use", "id": "b", "name": "g", "input": {"x": 1}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "one"},
                {"type": "tool_result", "tool_use_id": "b", "content": "two"},
            ]},
        ]}),
        json!({"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [
            {"role": "user", "parts": [{"text": "Go."}]},
            {"role": "model", "parts": [
                {"text": "Both."},
                {"functionCall": {"id": "a", "name": "f", "args": {}}},
                {"functionCall": {"id": "b", "name": "g", "args": {"x": 1}}},
            ]},
            {"role": "user", "parts": [
                {"functionResponse": {"id": "a", "name": "f", "response": {"output": "one"}}},
                {"functionResponse": {"id": "b", "name": "g", "response": {"output": "two"}}},
            ]},
        ]}),
    ];
    assert_eq!(APIS.map(|api| prefix.messages(api).unwrap()), expected);
}

#[tokio::test]
async fn in_its_own_api_a_prefix_is_what_the_agent_sent_next() {
    let thought = [Part::reasoning("Hm."), Part::signature("signed")];
    let reply = Message::new(Role::Assistant, [&thought[..], &call("a", "one").parts].concat());
    let rig = Rig::new(Gateway::builder().upstream(Scripted::new([reply, model("Done.")]))).await;
    let mut request = call_of(Api::Anthropic, false).1;
    let reply = rig.gateway.post("/v1/messages", &request).await.unwrap();
    let result =
        json!({"type": "tool_result", "tool_use_id": "a", "content": "ok", "cache_control": {"type": "ephemeral"}});
    let more =
        [json!({"role": "assistant", "content": reply["content"]}), json!({"role": "user", "content": [result]})];
    request["messages"].as_array_mut().unwrap().extend(more);
    rig.gateway.post("/v1/messages", &request).await.unwrap();

    let bundle = rig.seal();
    let prefix = Original::from_bundle(&bundle).unwrap().prefix(1).unwrap();
    assert_eq!(prefix.messages(Api::Anthropic).unwrap(), json!({"messages": request["messages"]}));
    assert!(!prefix.messages(Api::Gemini).unwrap().to_string().contains("signed"));
    assert_eq!(prefix.warnings(), [Warning::ProviderParts(1)]);
    let parent = identity(&prefix).await.parent.unwrap();
    assert_eq!((parent.run_id, parent.relation, parent.step), (bundle.run_id(), Relation::Replay, Some(1)));
}

#[test]
fn calls_without_ids_are_paired_and_a_call_without_a_result_is_an_error() {
    let said = [user("Go."), call("", "one"), result("shell", "ok"), call("b", "two")];
    let original = Original::from_transcript(said).unwrap();
    let messages = &original.prefix(1).unwrap().messages(Api::Chat).unwrap()["messages"];
    assert!(messages[2]["tool_call_id"] != "" && messages[2]["tool_call_id"] == messages[1]["tool_calls"][0]["id"]);
    let error = original.whole().messages(Api::Chat).unwrap_err();
    assert!(
        matches!(&error, ReplayError::IncompleteBatch { step: 2, tool_call_id, .. } if tool_call_id == "b"),
        "{error}"
    );
    assert_eq!(original.prefix(0).unwrap().transcript().unwrap(), [user("Go.")]);
}

#[tokio::test]
async fn a_record_that_cannot_serve_says_why() {
    let (_rig, metadata, _) = record(Gateway::builder().recording(Recording::Metadata), PLAIN).await;
    assert!(matches!(Original::from_bundle(&metadata), Err(ReplayError::NoDialogue)));
    assert!(matches!(Original::from_transcript([user("Hi")]), Err(ReplayError::NoReplies)));

    let (_rig, bundle, _) = record(Gateway::builder(), PLAIN).await;
    let original = Original::from_bundle(&bundle).unwrap();
    for step in [4, u64::MAX] {
        assert!(matches!(original.prefix(step), Err(ReplayError::StepOutOfRange { steps: 3, .. })));
    }
    let fork = Replay::builder(&original.whole()).build_from_checkpoint();
    assert!(matches!(fork, Err(ReplayError::NoCheckpoint { step: 3, .. })));
    let journal = bundle.path().join("events.jsonl");
    let altered = fs::read_to_string(&journal).unwrap().replace("Done.", "Gone.");
    fs::remove_file(&journal).and_then(|()| fs::write(&journal, altered)).unwrap();
    assert!(matches!(Original::from_bundle(&bundle), Err(ReplayError::Damaged(_))));
}

#[test]
fn steps_that_a_host_recorded_are_replayed_and_a_missing_blob_is_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path().join("bundle"), Identity::new()).unwrap();
    conversation().into_iter().for_each(|said| _ = recorder.record(&Step::from(said)).unwrap());
    let artifact = recorder.add_artifact("output", None, &b"text"[..]).unwrap();
    let bundle = recorder.seal(Outcome::Succeeded).unwrap();
    fs::remove_file(bundle.path().join("blobs").join(artifact.digest.to_string())).unwrap();
    let prefix = Original::from_bundle(&bundle).unwrap().whole();
    assert_eq!(prefix.transcript().unwrap(), conversation());
    assert!(matches!(&prefix.warnings()[..], [blob @ Warning::Blob(_)] if blob.to_string().contains("\"output\"")));
}

#[tokio::test]
async fn a_checkpoint_from_after_the_next_reply_began_may_hold_that_replys_work() {
    for is_late in [false, true] {
        let (rig, provider) = Rig::steered(Gateway::builder()).await;
        let record: AtCheckpoint = serde_json::from_value(json!({"id": 1})).unwrap();
        let checkpoint = |now: bool| now.then(|| rig.recorder.record(&record).unwrap());
        tokio::join!(rig.post(CHAT, hi()), provider.answer(chat_reply("ls", 1, 1)));
        checkpoint(!is_late);
        let (path, body) = request(Api::Chat, true, &[user("Hi"), model("ls"), user("a")]);
        let (mut reply, mut asked) = tokio::join!(rig.open(path, body), async {
            let mut asked = provider.next().await;
            asked.begin_stream().await;
            asked.chunk(&delta("rm a")).await;
            asked
        });
        reply.body_mut().next().await.unwrap().unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        checkpoint(is_late);
        asked.chunk("data: [DONE]\n\n").await;
        asked.chunk("").await;
        Answer::of(reply).await;
        let found = Original::from_bundle(&rig.seal()).unwrap().prefix(1).unwrap().checkpoint();
        assert_eq!(found.ok(), (!is_late).then_some(CheckpointId::new(1)));
    }
}

#[tokio::test]
async fn words_that_lead_up_to_a_call_are_one_reply_with_it() {
    let thought = Message::new(Role::Assistant, vec![Part::reasoning("Hm.")]);
    let said = [user("Go."), model("Let me look."), call("a", "one"), result("a", "ran one"), thought, model("Done.")];
    let conversation = Conversation::new(said).step_ids([2, 3, 4, 5]);
    let original = Original::from_trajectory([conversation], ImportedParent::new("file", 0, None)).unwrap();
    let step_id = async |step| identity(&original.prefix(step).unwrap()).await.imported_parent.unwrap().step_id;
    assert_eq!((original.steps(), [step_id(1).await, step_id(2).await]), (2, [Some(3), Some(5)]));
    let replay = Replay::new(&original.whole());
    let answers = agent(&serving(&replay).await, (Api::Anthropic, true), "Go.", echo).await;
    assert!(answers[0].text.contains("look") && answers[1].text.contains("Done."), "{answers:?}");
    assert_eq!(observations(&replay), [Observation::Equal, Observation::Final]);
}
