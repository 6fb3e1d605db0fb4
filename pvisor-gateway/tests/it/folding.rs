//! The traps of each API's streams and usage.

use bundle::transcript::{Message, Part, Role};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use pvisor_gateway::{Api, Fold, Folded, Gateway, Scripted, tower_service::Service};
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn fold_split(mut fold: Fold, bytes: &[u8], splits: &[Index]) -> Folded {
    let mut ends: Vec<_> = splits.iter().map(|split| split.index(bytes.len() + 1)).chain([0, bytes.len()]).collect();
    ends.sort_unstable();
    ends.windows(2).for_each(|ends| fold.push(&bytes[ends[0]..ends[1]]).unwrap());
    fold.finish()
}

/// Folds the events whole and byte by byte, which must agree.
fn fold(api: Api, events: &[Value]) -> Folded {
    let stream: String = events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect();
    let mut bytewise = Fold::events(api);
    stream.bytes().for_each(|byte| bytewise.push(&[byte]).unwrap());
    let reply = fold_split(Fold::events(api), stream.as_bytes(), &[]);
    assert_eq!(reply, bytewise.finish());
    reply
}

pub(crate) fn counts(reply: &Folded) -> [Option<u64>; 3] {
    let usage = reply.usage.unwrap_or_default();
    [usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens]
}

fn call(index: Value, id: Value, name: Value, arguments: &str) -> Value {
    let call = json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    json!({"choices": [{"index": 0, "delta": {"content": "", "tool_calls": [call]}}]})
}

#[test]
fn interleaved_calls_each_keep_their_own_arguments() {
    let null = || Value::Null;
    let expected = [Part::tool_call("a", "read", "{\"x\":1}"), Part::tool_call("b", "list", "{\"y\":2}")];
    let opening = |first: Value, second: Value| {
        vec![call(first, json!("a"), json!("read"), "{\"x\""), call(second, json!("b"), json!("list"), "{\"y\"")]
    };
    let by_index = [call(json!(0), null(), null(), ":1}"), call(json!(1), json!(""), null(), ":2}")];
    assert_eq!(fold(Api::Chat, &[opening(json!(0), json!(1)), by_index.into()].concat()).messages[0].parts, expected);
    for index in [json!(0), null()] {
        let by_id = [call(index.clone(), null(), null(), ":2}"), call(index.clone(), json!("a"), json!("read"), ":1}")];
        assert_eq!(
            fold(Api::Chat, &[opening(index.clone(), index), by_id.into()].concat()).messages[0].parts,
            expected
        );
    }

    let added = |at, id, name| json!({"type": "response.output_item.added", "output_index": at, "item": {"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": ""}});
    let more =
        |at, delta| json!({"type": "response.function_call_arguments.delta", "output_index": at, "delta": delta});
    let events =
        [added(0, "a", "read"), added(1, "b", "list"), more(1, "{\"y\""), more(0, "{\"x\":1}"), more(1, ":2}")];
    assert_eq!(fold(Api::Responses, &events).messages[0].parts, expected);

    let start = |at, id, name| json!({"type": "content_block_start", "index": at, "content_block": {"type": "tool_use", "id": id, "name": name, "input": {}}});
    let more = |at, delta| json!({"type": "content_block_delta", "index": at, "delta": {"type": "input_json_delta", "partial_json": delta}});
    let events =
        [start(0, "a", "read"), start(1, "b", "list"), more(1, "{\"y\""), more(0, "{\"x\":1}"), more(1, ":2}")];
    assert_eq!(fold(Api::Anthropic, &events).messages[0].parts, expected);
    assert_eq!(
        fold(Api::Anthropic, &[start(0, "a", "f"), more(0, "")]).messages[0].parts,
        [Part::tool_call("a", "f", "{}")]
    );
}

#[test]
fn framing_allows_every_line_end_comments_joined_data_and_a_missing_last_line() {
    let stream = "\u{feff}data:{\"choices\":[{\"delta\":\rdata: {\"content\":\"é\"}}]}  \r\r: ping\nid: 7\n: in between\ndata: junk\n\ndata: [DONE]";
    let reply = fold_split(Fold::events(Api::Chat), stream.as_bytes(), &[]);
    assert_eq!((reply.messages[0].plain_text().as_str(), reply.complete, reply.unreadable), ("é", true, 1));
}

#[test]
fn each_chat_choice_has_its_own_state() {
    let chunk = |index, delta| json!({"choices": [{"index": index, "delta": delta}]});
    let events =
        [chunk(1, json!({"refusal": "No"})), chunk(0, json!({"reasoning": "Hm"})), chunk(0, json!({"content": "Yes"}))];
    let reply = fold(Api::Chat, &events);
    assert_eq!(reply.messages[0].parts, [Part::reasoning("Hm"), Part::text("Yes")]);
    assert_eq!((reply.messages[1].plain_text().as_str(), reply.complete, reply.usage), ("No", false, None));
}

#[test]
fn finished_items_override_deltas_and_stand_in_for_an_empty_output() {
    let item = json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Whole"}]});
    let events = [
        json!({"type": "response.reasoning_summary_text.delta", "output_index": 0, "summary_index": 0, "delta": "Hm"}),
        json!({"type": "response.output_text.delta", "output_index": 1, "content_index": 0, "delta": "Wh"}),
        json!({"type": "keepalive"}),
        json!({"type": "response.output_item.done", "output_index": 1, "item": item}),
        json!({"type": "response.incomplete", "response": {"output": null, "incomplete_details": {"reason": "max_output_tokens"}}}),
    ];
    assert_eq!(fold(Api::Responses, &events[..2]).messages[0].plain_text(), "Wh");
    let reply = fold(Api::Responses, &events);
    assert_eq!(reply.messages[0].parts, [Part::reasoning("Hm"), Part::text("Whole")]);
    assert_eq!((reply.complete, reply.stop_reason.as_deref()), (true, Some("max_output_tokens")));
}

#[test]
fn anthropics_counts_replace_each_other_and_compaction_comes_on_top() {
    let usage = json!({"input_tokens": 25, "cache_read_input_tokens": 80, "output_tokens": 9});
    let start = json!({"type": "message_start", "message": {"content": [], "usage": usage}});
    let later = |usage| json!({"type": "message_delta", "delta": {}, "usage": usage});
    let lower = later(json!({"input_tokens": 20, "cache_read_input_tokens": null, "output_tokens": 7}));
    assert_eq!(counts(&fold(Api::Anthropic, &[start.clone(), lower])), [Some(100), Some(7), Some(80)]);
    let iterations = json!([{"type": "compaction", "input_tokens": 1000, "output_tokens": 50}, {"type": "message", "input_tokens": 25}]);
    let compacted = later(json!({"iterations": iterations}));
    assert_eq!(counts(&fold(Api::Anthropic, &[start, compacted.clone(), compacted])), [Some(1105), Some(59), Some(80)]);
}

#[test]
fn gemini_joins_text_keeps_signatures_and_assembles_partial_arguments() {
    let chunk =
        |part| json!({"candidates": [{"content": {"parts": [part]}}], "usageMetadata": {"promptTokenCount": 1}});
    let piece = |path, text| json!({"functionCall": {"partialArgs": [{"jsonPath": path, "stringValue": text}], "willContinue": true}});
    let usage = json!({"promptTokenCount": 10, "toolUsePromptTokenCount": 1, "candidatesTokenCount": 3, "thoughtsTokenCount": 4});
    let events = [
        chunk(json!({"text": "Hm", "thought": true})),
        chunk(json!({"text": "One "})),
        chunk(json!({"text": "two"})),
        chunk(json!({"functionCall": {"name": "f", "willContinue": true}, "thoughtSignature": "c2ln"})),
        chunk(piece("$.a[0].b", "x")),
        chunk(piece("$.a[0].b", "y")),
        chunk(json!({"functionCall": {}})),
        json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}),
    ];
    let reply = fold(Api::Gemini, &events);
    let (thought, signature) = (Part::reasoning("Hm"), Part::signature("c2ln"));
    assert_eq!(
        reply.messages[0].parts,
        [thought, Part::text("One two"), Part::tool_call("", "f", r#"{"a":[{"b":"xy"}]}"#), signature]
    );
    assert_eq!((counts(&reply), reply.complete), ([Some(11), Some(7), None], true));

    let array = json!(events).to_string();
    assert_eq!(fold_split(Fold::json(Api::Gemini), array.as_bytes(), &[]), reply);
    let cut = fold_split(Fold::json(Api::Gemini), &array.as_bytes()[..array.len() / 2], &[]);
    assert_eq!((cut.messages[0].plain_text().as_str(), cut.complete), ("One two", false));
}

#[test]
fn an_error_in_mid_stream_is_seen_in_every_shape() {
    for (api, event) in [
        (Api::Chat, json!({"error": {"message": "Oops"}})),
        (Api::Gemini, json!({"error": {"code": 500, "message": "Oops"}})),
        (Api::Anthropic, json!({"type": "error", "error": {"type": "overloaded_error", "message": "Oops"}})),
        (Api::Responses, json!({"type": "error", "code": "x", "message": "Oops"})),
        (Api::Responses, json!({"type": "response.failed", "response": {"error": {"message": "Oops"}}})),
    ] {
        let reply = fold(api, &[event]);
        assert_eq!((reply.error.as_deref(), reply.complete), (Some("Oops"), false));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() })]
    #[test]
    fn any_message_survives_any_api_line_end_and_split(
        api in prop::sample::select(&APIS[..]),
        (thought, text) in ("(?s).{1,20}", "(?s).{1,40}"),
        arguments in vec("(?s).{0,20}", 0..4),
        line_end in prop::sample::select(&["\n", "\r\n", "\r"][..]),
        splits in vec(any::<Index>(), 0..40),
    ) {
        let calls = arguments.iter().enumerate().map(|(at, text)| Part::tool_call(format!("c{at}"), "f", json!({"a": text})));
        let parts = [Part::reasoning(thought), Part::text(text)].into_iter().chain(calls);
        let message = Message::new(Role::Assistant, parts.collect());
        let (mut gateway, (path, body)) = (Gateway::new(Scripted::new([message.clone()])), call_of(api, true));
        let request = http::Request::post(path).header("x-api-key", gateway.token()).body(body.to_string()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let stream = runtime.block_on(async { Answer::of(gateway.call(request).await.unwrap()).await.text });
        let reply = fold_split(Fold::events(api), stream.replace('\n', line_end).as_bytes(), &splits);
        prop_assert_eq!((reply.messages, reply.complete, reply.unreadable), (vec![message], true, 0));
    }
}
