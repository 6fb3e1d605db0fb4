use std::collections::BTreeSet;

use bundle::transcript::{Part, Role};
use pchronicle_core::format::{Layout, WriteError};
use pchronicle_core::model::{Agent, Content, Run, Step, ToolCall, ToolResult, Totals, Trajectory, Usage};
use pchronicle_formats::registry;
use serde_json::json;

use crate::harness::*;

#[test]
fn every_format_converts_to_every_other_validly() {
    for fixture in FIXTURES {
        let source = read(fixture).trajectories;
        for target in TARGETS {
            let (written, _) = write(&source, target, true);
            assert_eq!(faults(&written), [""; 0], "{written}");
            let again = read(&written).trajectories;
            assert_eq!((again.len(), tool_calls(&again)), (source.len(), tool_calls(&source)), "{written}");
            if target != "openai-messages" {
                assert_eq!(usage(&again), usage(&source), "{written}");
            }
            let facts =
                |runs: &[Trajectory]| runs.iter().map(|t| (t.run.outcome.clone(), t.run.reward)).collect::<Vec<_>>();
            if target != "openai-rows" {
                assert_eq!(facts(&again), facts(&source), "{written}");
            }
        }
    }
}

#[test]
fn a_round_trip_keeps_unknown_fields_and_number_spellings() {
    let written = convert(ATIF, "atif");
    assert!(
        same_json(&written, ATIF) && written.contains("123456789012345678901234567890") && written.contains("1e-3")
    );
}

#[test]
fn an_edit_is_written_and_keeps_the_unknown_fields() {
    let mut runs = read(ATIF).trajectories;
    runs[1].steps[1].message = "[redacted]".into();
    let (written, _) = write(&runs, "atif", false);
    assert!(
        written.contains("[redacted]")
            && !written.contains("Line 7.")
            && written.contains("123456789012345678901234567890")
    );
    assert!(!write(&read(ATIF).trajectories[..1], "atif", false).0.contains("Line 7."));
}

#[test]
fn the_caller_learns_what_was_not_carried() {
    let losses =
        |target| write(&read(ATIF).trajectories, target, false).1.iter().map(ToString::to_string).collect::<Vec<_>>();
    assert_eq!(losses("storyline"), [""; 0]);
    let lost = losses("openai-messages");
    for expected in [
        "a step's tokens and cost (2 times, first in run 0)",
        "whether a call failed (in run 0)",
        "links between runs",
        "media",
    ] {
        assert!(lost.iter().any(|loss| loss.starts_with(expected)), "{expected} is not in {lost:?}");
    }
}

#[test]
fn a_fixed_layout_puts_many_sources_in_one_file() {
    let mut bytes = Vec::new();
    let mut writer = registry().writer("openai-messages", &mut bytes).unwrap().layout(Layout::Lines);
    for source in [ROWS, ROWS, CHATS] {
        writer.write(&read(source).trajectories).unwrap();
    }
    writer.finish().unwrap();
    assert_eq!((read(&bytes).report.runs, String::from_utf8(bytes).unwrap().lines().count()), (6, 6));
}

#[test]
fn a_format_that_is_only_read_names_those_that_are_written() {
    let Err(WriteError::NotWritable { writable, .. }) = registry().writer("codex", Vec::new()) else {
        panic!("it was accepted")
    };
    assert_eq!(writable.len(), TARGETS.len());
}

#[test]
fn the_model_survives_serde() {
    for fixture in FIXTURES {
        let runs = read(fixture).trajectories;
        assert_eq!(serde_json::from_str::<Vec<Trajectory>>(&serde_json::to_string(&runs).unwrap()).unwrap(), runs);
    }
}

#[test]
fn stored_runs_have_the_keys_of_the_specification() {
    let specification = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/formats.md")).unwrap();
    for (name, stored) in [
        ("Run", json!(Run::default())),
        ("Agent", json!(Agent::default())),
        ("Totals", json!(Totals::default())),
        ("Usage", json!(Usage::default())),
        ("Step", json!(Step::default())),
        ("Content", json!(Content::default())),
        ("ToolCall", json!(ToolCall::default())),
        ("ToolResult", json!(ToolResult::default())),
    ] {
        let row = specification.lines().find_map(|line| line.strip_prefix(&format!("| {name} | "))).unwrap();
        let specified: BTreeSet<_> = row.split('`').skip(1).step_by(2).collect();
        assert_eq!(stored.as_object().unwrap().keys().map(String::as_str).collect::<BTreeSet<_>>(), specified);
    }
}

#[test]
fn a_transcript_has_one_assistant_message_for_each_reply() {
    let messages = read(ACTF).trajectories[1].transcript();
    let roles: Vec<_> = messages.iter().map(|message| message.role).collect();
    assert_eq!(roles, [Role::System, Role::User, Role::Assistant, Role::Tool, Role::Assistant]);
    let call = Part::tool_call("i1", "command_execution", r#"{"command":"sort f"}"#);
    assert_eq!(messages[2].parts, [call]);
    assert_eq!(messages[3].parts, [Part::tool_result_with_status("i1", "a\nb", false)]);
}
