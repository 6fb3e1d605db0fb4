//! Bodies that real providers and clients wrote.

use std::path::PathBuf;

use bundle::{
    exchange::Decoder,
    transcript::{Message, Part},
};
use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{RngSeed, TestRunner},
};
use pvisor_gateway::{Api, Fold, Gateway};

use crate::{
    folding::{counts, fold_split},
    harness::*,
};

/// Every sample whose name starts with one of the prefixes, in order.
fn samples(prefixes: &[&str]) -> Vec<(String, Api, Vec<u8>)> {
    let beside = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples");
    let root = std::env::var_os("PERSISTING_SAMPLES").map_or_else(beside, PathBuf::from).join("model-api");
    let mut found = Vec::new();
    for (folder, api) in ["openai-chat", "openai-responses", "anthropic-messages", "gemini"].into_iter().zip(APIS) {
        let files = std::fs::read_dir(root.join(folder)).expect("the samples are missing; set PERSISTING_SAMPLES");
        let mut names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        for name in names.into_iter().filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))) {
            found.push((format!("{api} {name}"), api, std::fs::read(root.join(folder).join(name)).unwrap()));
        }
    }
    found
}

/// Each part in brief: texts by their two ends and their length, if they are long.
fn outline(message: &Message) -> String {
    let brief = |text: &str| match text.len() {
        ..=40 => text.to_owned(),
        length => format!("{}..{}#{length}", &text[..8], &text[length - 8..]),
    };
    let parts = message.parts.iter().map(|part| match part {
        Part::Text { text, .. } => format!("[{}]", brief(text)),
        Part::Reasoning { text, .. } => format!("think[{}]", brief(text)),
        Part::ToolCall { id, name, arguments, .. } => {
            let compact: String = arguments.split_whitespace().collect();
            format!("{id:.11}={name}({})", brief(&compact))
        }
        Part::ToolResult { tool_call_id: call_id, content, .. } => format!("{call_id}->[{}]", brief(content)),
        Part::Signature { value, .. } => format!("signed#{}", value.len()),
        _ => "other".to_owned(),
    });
    parts.collect::<Vec<_>>().join(" ").replace('\n', "/")
}

#[test]
#[ignore = "needs the samples"]
fn every_sample_reply_folds_to_its_text_calls_and_usage_wherever_it_is_split() {
    let mut folded = Vec::new();
    for (name, api, bytes) in samples(&["response-", "stream"]) {
        let fresh = || if name.ends_with(".sse") { Fold::events(api) } else { Fold::json(api) };
        let reply = fold_split(fresh(), &bytes, &[]);
        assert!(reply.complete && reply.unreadable == 0, "{name}");
        for split in 0..bytes.len() {
            let mut fold = fresh();
            fold.push(&bytes[..split]).and_then(|()| fold.push(&bytes[split..])).unwrap();
            assert_eq!(fold.finish(), reply, "{name} split at {split}");
        }
        let config =
            ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default() };
        let same = |splits: Vec<Index>| {
            prop_assert_eq!(&fold_split(fresh(), &bytes, &splits), &reply);
            Ok(())
        };
        TestRunner::new(config).run(&vec(any::<Index>(), 0..200), same).unwrap();
        let counts = counts(&reply).map(|count| count.map_or("-".to_owned(), |count| count.to_string())).join("/");
        let line = format!("{name}: {counts} {}", reply.messages.iter().map(outline).collect::<String>());
        folded.push(line.trim_end().to_owned());
    }
    let expected: Vec<_> = include_str!("samples/replies.txt").lines().collect();
    assert_eq!(folded, expected, "\n{}\n", folded.join("\n"));
}

#[tokio::test]
#[ignore = "needs the samples"]
async fn every_sample_request_passes_unchanged_and_is_recorded_as_its_messages() {
    let (rig, provider) = Rig::steered(Gateway::builder()).await;
    let requests = samples(&["request-"]);
    for (_, api, bytes) in &requests {
        let (_, asked) =
            tokio::join!(rig.send(rig.request("POST", call_of(*api, false).0), bytes.clone()), provider.answer("{}"));
        assert_eq!(asked.body.as_bytes(), bytes);
    }
    let (mut messages, mut pieces, mut read) = (Decoder::new(), Decoder::new(), Vec::new());
    for ((name, _, bytes), exchange) in requests.iter().zip(rig.exchanges()) {
        let body = pieces.decode(exchange.wire.unwrap().request).unwrap();
        assert_eq!(body.iter().map(|piece| piece.as_str()).collect::<String>().as_bytes(), bytes);
        let history = messages.decode(exchange.dialogue.unwrap().messages).unwrap();
        let history: Vec<_> = history.iter().map(|said| format!("{:?} {}", said.role, outline(said))).collect();
        read.push(format!("{name}: {}", history.join("; ")));
    }
    let expected: Vec<_> = include_str!("samples/requests.txt").lines().collect();
    assert_eq!(read, expected, "\n{}\n", read.join("\n"));
}
