//! Real files, which are kept outside the project, and the official ATIF validator.

use std::path::{Path, PathBuf};
use std::process::Command;

use pchronicle_core::model::{Speaker, Step, Trajectory};

use crate::harness::*;

fn folder() -> PathBuf {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples");
    std::env::var_os("PERSISTING_SAMPLES").map_or_else(beside, PathBuf::from)
}

fn sample(name: &str) -> String {
    std::fs::read_to_string(folder().join(name))
        .unwrap_or_else(|error| panic!("{name} in {}: {error}", folder().display()))
}

fn expected() -> serde_json::Map<String, serde_json::Value> {
    serde_json::from_str(&sample("expected.json")).unwrap()
}

/// Replies, tool calls, and the prompt, cached and completion tokens.
const LOGS: [(&str, [u64; 5]); 6] = [
    ("claude-code/parallel-tools.jsonl", [7, 12, 93 + 12_698 + 103_219, 103_219, 953]),
    ("claude-code/inline-subagents.jsonl", [20, 21, 129 + 47_747 + 324_259, 324_259, 3629]),
    ("claude-code/summary-and-one-reply.jsonl", [1, 0, 4 + 16_999, 16_999, 1]),
    ("codex/rollout-one-tool.jsonl", [2, 1, 34_536, 16_408, 179]),
    ("codex/rollout-tools-and-search.jsonl", [4, 5, 84_826, 54_634, 1424]),
    ("codex/rollout-repeated-counts.jsonl", [19, 18, 281_688, 222_464, 5126]),
];

fn all() -> Vec<String> {
    let logs =
        LOGS.map(|log| log.0).into_iter().chain(["claude-code/record-kinds.jsonl", "codex/rollout-record-kinds.jsonl"]);
    expected().into_iter().map(|(name, _)| name).chain(logs.map(str::to_owned)).collect()
}

#[test]
#[ignore = "needs the samples"]
fn documents_give_their_totals_and_round_trip() {
    for (name, expected) in expected() {
        let text = sample(&name);
        let read = read(&text);
        let (runs, usage) = (&read.trajectories, usage(&read.trajectories));
        let found = serde_json::json!({
            "format": read.report.format, "runs": runs.len(), "steps": runs.iter().map(|run| run.steps.len()).sum::<usize>(),
            "tool_calls": tool_calls(runs), "prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens,
        });
        assert_eq!((found, read.report.errors), (expected, 0), "{name}");
        let (written, losses) = write(runs, read.report.format, false);
        assert!(same_json(&written, &text) && losses.is_empty(), "{name}");
    }
}

#[test]
#[ignore = "needs the samples"]
fn logs_give_their_totals() {
    for (name, expected) in LOGS {
        let runs = read(sample(name)).trajectories;
        let replies =
            runs.iter().flat_map(|run| &run.steps).filter(|step: &&Step| step.source == Speaker::Agent).count();
        let sum = |of: fn(&Trajectory) -> Option<u64>| runs.iter().filter_map(of).sum();
        let tokens: [u64; 3] = [
            sum(|t| t.run.totals.usage.prompt_tokens),
            sum(|t| t.run.totals.usage.cached_tokens),
            sum(|t| t.run.totals.usage.completion_tokens),
        ];
        assert_eq!([replies as u64, tool_calls(&runs), tokens[0], tokens[1], tokens[2]], expected, "{name}");
    }
}

#[test]
#[ignore = "needs the samples"]
fn real_subagents_and_continuations_are_linked() {
    let names = expected()
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| name.starts_with("atif/terminus2-") && name.contains("/trajectory"));
    let names: Vec<_> = names.chain(["claude-code/inline-subagents.jsonl".to_owned()]).collect();
    let files: Vec<_> = names.iter().map(|name| (name.as_str(), sample(name))).collect();
    let relations: Vec<_> = crate::links::resolved(&files)
        .into_iter()
        .map(|(_, parent)| parent.split(' ').next().unwrap().to_owned())
        .collect();
    assert_eq!(relations, ["continuation", "", "", "subagent", "subagent", "subagent", "", "subagent", "subagent"]);
}

#[test]
#[ignore = "needs the samples"]
fn every_sample_converts_validly_to_every_format() {
    for name in all() {
        let source = read(sample(&name));
        assert_eq!(source.report.errors, 0, "{name}");
        for target in TARGETS {
            let (written, losses) = write(&source.trajectories, target, true);
            if losses.iter().any(|loss| loss.what.ends_with("left out") && loss.count == source.report.runs) {
                continue;
            }
            assert_eq!(faults(&written), [""; 0], "{name} as {target}");
            let again = read(&written).trajectories;
            if !target.starts_with("openai") {
                assert_eq!(
                    (tool_calls(&again), usage(&again)),
                    (tool_calls(&source.trajectories), usage(&source.trajectories)),
                    "{name} as {target}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs the samples, and python3 with the atif package"]
fn written_atif_passes_the_official_validator() {
    let sources = all().into_iter().map(|name| sample(&name)).chain(FIXTURES.map(str::to_owned));
    let written: String = sources.map(|text| write(&read(text).trajectories, "atif", true).0).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &written).unwrap();
    let script =
        "import sys, atif; print(len([atif.Trajectory.model_validate_json(line) for line in open(sys.argv[1], 'rb')]))";
    let output = Command::new("python3").args(["-c", script]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), written.lines().count().to_string());
}
