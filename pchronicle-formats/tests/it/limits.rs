//! Input that would take far more memory than its size.

use std::io::{self, Read};
use std::ops::ControlFlow;

use pchronicle_core::format::{ReadErrorKind, ReadLimits, ReadOptions, Severity};
use pchronicle_formats::registry;

use crate::harness::*;

/// An opening, and then pieces without end. It counts the bytes that it gives.
struct Endless<F> {
    text: io::Cursor<String>,
    piece: F,
    given: usize,
}

impl<F: FnMut(usize) -> String> Read for Endless<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.text.position() == self.text.get_ref().len() as u64 {
            self.text = io::Cursor::new((self.piece)(self.given));
        }
        self.text.read(buffer).inspect(|count| self.given += count)
    }
}

/// The limit at which endless input is refused, and how many MiB were read by then.
fn limit_of(opening: &str, piece: impl FnMut(usize) -> String) -> (&'static str, usize) {
    let mut input = Endless { text: io::Cursor::new(opening.to_owned()), piece, given: 0 };
    let read = registry().read("file", &mut input, &ReadOptions::new().lossless(false), |_| ControlFlow::Continue(()));
    match read.unwrap_err().kind {
        ReadErrorKind::Limit { what, .. } => (what, input.given >> 20),
        other => panic!("{other}"),
    }
}

#[test]
fn a_record_of_tiny_values_is_refused_early() {
    for (opening, item, mebibytes) in [
        (r#"{"data":["#, r#"{"a":1},"#, 6),
        (r#"{"data":["#, "1,", 16),
        (r#"{"schema_version":"ATIF-v1.8","steps":["#, "{},", 3),
    ] {
        let (what, read) = limit_of(opening, |_| item.repeat(4096));
        assert!(what.starts_with("values in one record") && read <= mebibytes, "{item} {what} {read}");
    }
}

#[test]
fn a_string_without_end_is_refused() {
    let opening = r#"{"messages":[{"role":"user","content":""#;
    assert_eq!(limit_of(opening, |_| "x".repeat(1 << 16)), ("bytes in one string", 64));
}

#[test]
fn runs_that_never_end_are_refused() {
    let entry = |at| format!(r#"{{"skill":"s","action":"a","result":"r","source":{{"run_id":"{at}"}}}}"#) + "\n";
    assert_eq!(limit_of("", entry).0, "bytes held for runs that have not ended");
}

#[test]
fn a_larger_record_limit_admits_more_values() {
    let text =
        atif(&format!(r#"{{"step_id":1,"source":"user","message":"q","extra":{{"a":[{}1]}}}}"#, "{},".repeat(1 << 20)));
    assert!(refusal(&text).contains("values in one record"));
    let options = ReadOptions::new().lossless(false).limits(ReadLimits::new().record_bytes(512 << 20));
    assert_eq!(registry().read_all("file", text.as_bytes(), &options).unwrap().report.runs, 1);
}

#[test]
fn a_long_list_of_numbers_makes_no_calls() {
    let calls = format!(r#"[{}{{"tool_call_id":"c","function_name":"f"}}]"#, "1,".repeat(5000));
    let read = read(atif(&format!(r#"{{"step_id":1,"source":"agent","message":"","tool_calls":{calls}}}"#)));
    assert_eq!((tool_calls(&read.trajectories), reported(&read, Severity::Error).len()), (1, 1));
}
