//! Files as people save them, and as accidents leave them.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;

use pchronicle_core::format::{Item, ReadErrorKind, ReadLimits, ReadOptions, Severity};
use pchronicle_formats::registry;

use crate::harness::*;

fn said(text: &str) -> String {
    atif(&format!(r#"{{"step_id":1,"source":"user","message":"{text}"}}"#))
}

fn messages(text: impl AsRef<[u8]>) -> (Vec<String>, Vec<u64>) {
    let read = read(text);
    let errors = reported(&read, Severity::Error).into_iter().map(|(line, _)| line).collect();
    (read.trajectories.iter().map(|run| run.steps[0].message.text.clone()).collect(), errors)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn half_a_surrogate_pair_is_replaced_and_reported() {
    let read = read(said(r"ok \ud83e"));
    assert_eq!(read.trajectories[0].steps[0].message.text, "ok \u{fffd}");
    assert_eq!(
        read.diagnostics[0].to_string(),
        "file:1: warning: $.steps[0].message: replaced half a surrogate pair with U+FFFD"
    );
    assert_eq!(values(&convert(&said(r"ok \ud83e"), "atif"))[0]["steps"][0]["message"], "ok \u{fffd}");
    assert_eq!(messages(said(r"\ud83e\udd80 \udd80\ud83e\u0041")).0, ["🦀 \u{fffd}\u{fffd}A"]);
}

#[test]
fn nan_is_unknown_and_numbers_may_be_strings() {
    let read = read(atif(
        r#"{"step_id":"1","source":"agent","message":"","metrics":{"prompt_tokens":"12","completion_tokens":3.0,"cost_usd":NaN}}"#,
    ));
    let usage = usage(&read.trajectories);
    assert_eq!((usage.prompt_tokens, usage.completion_tokens, usage.cost_usd), (Some(12), Some(3), None));
    assert_eq!(reported(&read, Severity::Warning), [(1, "read NaN or Infinity as null")]);
    assert_eq!(reported(&read, Severity::Info).len(), 2);
}

#[test]
fn ambiguous_values_are_named_with_their_line_and_not_guessed() {
    let read = read(atif(
        "{\"step_id\":1,\"source\":\"agent\",\"message\":\"\",\n\"timestamp\":\"01/02/2026\",\n\"metrics\":{\"prompt_tokens\":\"1.000\"}}",
    ));
    let step = &read.trajectories[0].steps[0];
    assert_eq!((step.timestamp, step.usage.prompt_tokens), (None, None));
    let lines: Vec<_> = read.diagnostics.iter().map(ToString::to_string).collect();
    assert!(lines[0].starts_with("file:2: warning: $.steps[0].timestamp: \"01/02/2026\" is ambiguous"), "{lines:?}");
    assert!(lines[1].starts_with("file:3: warning: $.steps[0].metrics.prompt_tokens: \"1.000\""), "{lines:?}");
}

#[test]
fn a_key_that_is_given_twice_is_reported() {
    let read = read(atif(r#"{"step_id":1,"source":"user","message":"first","message":"second"}"#));
    assert_eq!(read.trajectories[0].steps[0].message.text, "second");
    assert!(reported(&read, Severity::Warning)[0].1.contains("twice"));
}

#[test]
fn bytes_that_are_not_utf8_are_replaced_and_reported() {
    let latin1: Vec<u8> = said("café").chars().map(|char| char as u8).collect();
    let read = read(latin1);
    assert_eq!(read.trajectories[0].steps[0].message.text, "caf\u{fffd}");
    assert!(reported(&read, Severity::Warning)[0].1.contains("save it as UTF-8"));
}

#[test]
fn a_broken_record_costs_only_itself_in_every_layout() {
    let (a, b) = (said("a"), said("b"));
    let cut = &a[..a.len() - 20];
    for (text, line) in [
        (format!("{a}\n{cut}\n{b}\n"), 2),
        (format!("{a}\n{{\"steps\":\n{b}"), 2),
        (format!("{a}\nTraceback\n  more\n{b}\n"), 2),
        (format!("{a}\n\0\0\0\0{b}\n"), 2),
        (format!("# exported today\n{a}\n{b}\n"), 1),
        (format!("[\n  {a},\n  {{\n    \"x\": {{oops}}\n  }},\n  {b}\n]"), 4),
        (format!("[{a},{{\"x\":[oops,\"]\"]}},{b}]"), 1),
        (format!("[{a},\n{b}"), 1),
    ] {
        assert_eq!(messages(&text), (vec!["a".into(), "b".into()], vec![line]), "{text}");
    }
}

#[test]
fn a_cut_line_of_arrays_does_not_swallow_the_next() {
    let message = r#"{"role":"user","content":"a"}"#;
    for cut in [format!("[{message},{{\"role\":\"us"), format!("[{message},"), format!("[{message}")] {
        let read = read(format!("{cut}\n[{message},{message}]\n"));
        assert_eq!(read.trajectories.iter().map(|run| run.steps.len()).collect::<Vec<_>>(), [1, 2], "{cut}");
        assert_eq!(read.report.errors, 1);
    }
}

#[test]
fn files_that_hold_no_trajectory_are_refused_with_their_reason() {
    let kind = |text: &str| try_read(text).unwrap_err().kind;
    for empty in ["", " \n", "\u{feff}", "[]"] {
        assert!(matches!(kind(empty), ReadErrorKind::Empty));
    }
    assert!(matches!(kind(&ATIF[..400]), ReadErrorKind::Malformed(why) if why.contains("truncated")));
    assert!(
        matches!(kind(r#"{"name":"x","version":"1"}"#), ReadErrorKind::Unrecognized(why) if why.contains("\"name\", \"version\""))
    );
    assert!(matches!(kind(r#"[{"name":"Ann","role":"user"}]"#), ReadErrorKind::Unrecognized(_)));
    assert!(matches!(kind("# Notes\n"), ReadErrorKind::Unrecognized(why) if why.contains("not JSON")));
    assert!(matches!(kind(CLAUDE.lines().next().unwrap()), ReadErrorKind::NoRuns("claude-code")));
    assert!(refusal("{\n\"a\": 'b'\n}").starts_with("file:2: broken JSON: a string needs double quotes"));
}

#[test]
fn other_versions_and_look_alikes_are_named() {
    for (text, named) in [
        (r#"{"type":"meta","meta":{"schema_version":"ATIF-v2.0"}}"#, "ATIF-v2.0"),
        (r#"{"schema_version":"storyline/v2"}"#, "storyline/v2"),
        (r#"{"task_id":"t","attempts":{"1":{"trajectory":{"schema_version":"ACTF_v2.0"}}}}"#, "ACTF_v2.0"),
        (r#"{"type":"system","subtype":"init","session_id":"s"}"#, "stream-json"),
        (r#"{"type":"thread.started","thread_id":"t"}"#, "codex exec --json"),
        (r#"{"session_id":"s","ts":1,"text":"hi"}"#, "history.jsonl"),
        (r#"{"prompt":"a","completion":"b"}"#, "prompt/completion"),
        (r#"{"input":{"messages":[]},"preferred_output":[]}"#, "preference"),
        (r#"{"messages":[{"role":"assistant","content":[{"type":"tool_use"}]}]}"#, "Anthropic"),
        (r#"[{"role":"user","content":"a"},{"role":"assistant","content":[{"type":"tool_use"}]}]"#, "Anthropic"),
        (r#"[{"role":"user","content":"a"},{"type":"function_call","name":"f"}]"#, "Responses API"),
        (r#"{"messages":[{"role":{"name":"user"}}]}"#, "`role` is an object"),
    ] {
        assert!(refusal(text).contains(named), "{text}: {}", refusal(text));
    }
}

#[test]
fn limits_refuse_endless_input_at_once() {
    let limit = |input: Box<dyn Read>, limits| match registry()
        .read_all("file", input, &ReadOptions::new().limits(limits))
        .unwrap_err()
        .kind
    {
        ReadErrorKind::Limit { what, limit, .. } => (what, limit),
        other => panic!("{other}"),
    };
    assert_eq!(limit(Box::new(io::repeat(b'[')), ReadLimits::new()), ("levels of nesting", 128));
    let string = Box::new(b"{\"a\":\"".chain(io::repeat(b'x')));
    assert_eq!(limit(string, ReadLimits::new().record_bytes(1 << 20)), ("bytes in one record", 1 << 20));
    let bomb = zstd::encode_all(said("a").as_bytes().chain(io::repeat(b' ').take(4 << 20)), 1).unwrap();
    assert_eq!(
        limit(Box::new(io::Cursor::new(bomb)), ReadLimits::new().decompressed_bytes(1 << 20)),
        ("decompressed bytes", 1 << 20)
    );
}

#[test]
fn a_flood_of_faults_is_counted_and_not_listed() {
    let text = said("a") + &"\n{x}".repeat(50);
    let read = registry()
        .read_all("file", text.as_bytes(), &ReadOptions::new().limits(ReadLimits::new().diagnostics(3)))
        .unwrap();
    assert_eq!((read.report.errors, read.diagnostics.len()), (50, 4));
    assert!(read.diagnostics[3].message.starts_with("47 more"));
}

#[test]
fn damaged_compression_is_never_silent() {
    let lines: String = (0..500).map(|line| said(&line.to_string()) + "\n").collect();
    let whole = gzip(lines.as_bytes());
    let cut = read(&whole[..whole.len() / 2]);
    assert!(
        cut.report.runs > 50
            && cut.diagnostics.iter().any(|fault| fault.message.contains("compressed data is truncated"))
    );
    let mut flipped = whole.clone();
    flipped[whole.len() - 6] ^= 1;
    assert!(matches!(try_read(flipped).unwrap_err().kind, ReadErrorKind::Damaged(_)));
    assert_eq!(read([&whole[..], &whole[..]].concat()).report.runs, 1000);
}

#[test]
fn a_failing_reader_is_an_io_error() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }
    let error = registry().read_all("file", ATIF.as_bytes().chain(Failing), &ReadOptions::new()).unwrap_err();
    assert!(matches!(error.kind, ReadErrorKind::Io(_)));
}

#[test]
fn tokens_that_straddle_the_read_buffer_are_read_whole() {
    let step = r#"{"step_id":12345,"source":"user","message":"é\ud83e\udd80\n🦀","is_copied_context":true}"#;
    for shift in 0..step.len() {
        let padding = " ".repeat((144 << 10) - atif("").len() - shift);
        let read = read(atif(&format!("{padding}{step}")));
        let step = &read.trajectories[0].steps[0];
        assert_eq!(
            (step.step_id, step.message.text.as_str(), step.is_copied, read.diagnostics.len()),
            (12345, "é🦀\n🦀", true, 0)
        );
    }
}

#[test]
fn one_big_array_streams() {
    let text = format!("[{}]", vec![said("a"); 20_000].join(","));
    let mut rest = text.as_bytes();
    let stopped = registry().read("file", &mut rest, &ReadOptions::new(), |item| match item {
        Item::Run(_) => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert!(matches!(stopped.unwrap_err().kind, ReadErrorKind::Stopped));
    assert!(text.len() - rest.len() < 256 << 10);
}
