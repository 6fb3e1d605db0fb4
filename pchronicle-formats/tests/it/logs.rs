use std::cell::Cell;
use std::io::{self, Read};
use std::ops::ControlFlow;

use pchronicle_core::format::{Item, ReadOptions, Severity};
use pchronicle_core::model::Target;

use crate::harness::*;

#[test]
fn a_reply_on_three_lines_is_one_step_with_its_largest_usage() {
    let line = |uuid: u32, output: u32| {
        claude_reply("s", "m", 0, 10, "")
            .replace("line-m", &uuid.to_string())
            .replace(r#""output_tokens":0"#, &format!(r#""output_tokens":{output}"#))
    };
    let run = &read(line(1, 2) + &line(2, 2) + &line(3, 50)).trajectories[0];
    assert_eq!(
        (run.steps.len(), run.run.totals.usage.prompt_tokens, run.run.totals.usage.completion_tokens),
        (1, Some(10), Some(50))
    );
}

#[test]
fn both_providers_give_a_prompt_that_includes_its_cached_part() {
    for log in [CLAUDE, CODEX] {
        let first =
            read(log).trajectories[0].steps.iter().map(|step| step.usage).find(|usage| !usage.is_empty()).unwrap();
        assert_eq!((first.prompt_tokens, first.cached_tokens), (Some(100), Some(80)));
    }
}

#[test]
fn a_claude_session_tells_people_from_the_harness_and_finds_its_inline_subagent() {
    let read = read(CLAUDE);
    let [main, child] = &read.trajectories[..] else { panic!("{read:?}") };
    let sources: Vec<_> = main.steps.iter().map(|step| step.source.as_str()).collect();
    assert_eq!(sources, ["system", "user", "agent", "system", "system", "agent"]);
    assert_eq!((main.run.task.as_deref(), main.run.totals.usage.prompt_tokens), (Some("Fix it."), Some(100)));
    let results: Vec<_> =
        main.steps[2].tool_calls.iter().map(|call| (call.result_text().unwrap(), call.is_error())).collect();
    assert_eq!(results, [("Found.".into(), Some(false)), ("no such file".into(), Some(true))]);
    assert_eq!((main.steps[5].llm_call_count, &main.steps[5].model_name), (Some(0), &None));
    assert!(main.steps[5].extra.get("events").unwrap().as_json_text().contains("from-the-future"));
    assert_eq!(main.run.extra.get("summary").unwrap().as_json_text(), "\"A title\"");
    let link = child.run.links.parent.as_ref().unwrap();
    assert_eq!(
        (&link.target, link.step_id, child.run.totals.usage.prompt_tokens),
        (&Target::Index(0), Some(3), Some(7))
    );
}

#[test]
fn lines_written_again_on_resume_count_once() {
    let (once, twice) = (read(CLAUDE), read(CLAUDE.repeat(2)));
    let totals = |read: &pchronicle_core::format::Contents| {
        read.trajectories.iter().map(|run| run.run.totals).collect::<Vec<_>>()
    };
    assert_eq!(totals(&twice), totals(&once));
    let replayed = claude_reply("s", "m", 0, 10, r#","requestId":"a""#)
        + &claude_reply("s", "m", 1, 10, r#","requestId":"b""#).replace("line-m", "again");
    assert_eq!(dialogue(&read(replayed).trajectories[0]), ["agent: m"]);
}

#[test]
fn a_half_written_last_line_waits_for_the_next_pass() {
    let last = claude_reply("s", "m2", 1, 5, "");
    let start = claude_reply("s", "m1", 0, 10, "") + "{\"type\":\"assis\n";
    let early = read(start.clone() + &last[..60]);
    assert_eq!(
        (early.report.errors, early.report.unfinished, usage(&early.trajectories).prompt_tokens),
        (1, true, Some(10))
    );
    assert_eq!((reported(&early, Severity::Error)[0].0, reported(&early, Severity::Warning)[0].0), (2, 3));
    let later = read(start + &last);
    assert_eq!(
        (later.report.errors, later.report.unfinished, usage(&later.trajectories).prompt_tokens),
        (1, false, Some(15))
    );
}

#[test]
fn a_long_log_with_a_huge_line_is_handed_out_while_it_is_read() {
    struct Lines<'a>(&'a Cell<i64>, io::Cursor<String>);
    impl Read for Lines<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.1.position() == self.1.get_ref().len() as u64 && self.0.get() < 10_000 {
                let line = self.0.replace(self.0.get() + 1);
                let bulk = format!(r#","bulk":"{}""#, "x".repeat(if line == 5000 { 20 << 20 } else { 1000 }));
                self.1 = io::Cursor::new(claude_reply("s", &line.to_string(), 0, 3, &bulk));
            }
            self.1.read(buffer)
        }
    }
    let (produced, mut lag, mut tokens) = (Cell::new(0), 0, None);
    let options = ReadOptions::new().lossless(false);
    let read = pchronicle_formats::registry().read("file", Lines(&produced, Default::default()), &options, |item| {
        match item {
            Item::Steps { steps, .. } if steps[0].step_id < 4000 => lag = lag.max(produced.get() - steps[0].step_id),
            Item::Run(run) => tokens = run.totals.usage.prompt_tokens,
            _ => {}
        }
        ControlFlow::Continue(())
    });
    assert_eq!((read.unwrap().errors, tokens), (0, Some(30_000)));
    assert!((1..500).contains(&lag), "{lag} lines were held");
}

#[test]
fn a_codex_thread_has_each_item_once() {
    let run = &read(CODEX).trajectories[0];
    let expected = [
        "system: <environment_context>/app</environment_context>",
        "system: House rules.",
        "user: Fix it.",
        "agent: ",
        "agent: Done.",
    ];
    assert_eq!(dialogue(run), expected);
    let calls: Vec<_> = run.steps[3].tool_calls.iter().map(|call| (call.is_error(), call.duration_ms)).collect();
    assert_eq!(calls, [(Some(true), Some(500.0)), (Some(false), Some(100.0))]);
    assert_eq!((run.steps[4].usage.prompt_tokens, run.steps[4].usage.completion_tokens), (Some(130), Some(2)));
    assert_eq!(
        (run.run.task.as_deref(), run.run.outcome.as_deref(), run.run.agent.model_name.as_deref()),
        (Some("Fix it."), Some("completed"), Some("model-a"))
    );
}

fn billed(lines: &[&str]) -> Vec<u64> {
    let run = &read(codex_line("session_meta", r#"{"id":"t"}"#) + &lines.concat()).trajectories[0];
    run.steps.iter().map(|step| step.usage.prompt_tokens.unwrap()).collect()
}

#[test]
fn codex_counts_are_taken_only_when_the_total_changes() {
    let null = codex_line("event_msg", r#"{"type":"token_count","info":null}"#);
    assert_eq!(billed(&[&codex_count(100, 100), &codex_count(100, 100), &codex_count(40, 140), &null]), [100, 40]);
    assert_eq!(billed(&[&codex_count(100, 100), &codex_count(30, 30), &codex_count(5, 35)]), [100, 30, 5]);
}

#[test]
fn a_usage_record_is_never_added_to_its_count() {
    let record = |id: &str, tokens: u64| {
        codex_line(
            "token_usage_record",
            &format!(r#"{{"response_id":"{id}","usage":{{"input_tokens":{tokens},"output_tokens":1}}}}"#),
        )
    };
    let reply = codex_reply("a");
    assert_eq!(
        billed(&[
            &reply,
            &record("1", 100),
            &codex_count(100, 100),
            &reply,
            &codex_count(40, 140),
            &record("2", 40),
            &record("2", 40)
        ]),
        [100, 40]
    );
}

#[test]
fn a_count_that_comes_a_turn_after_its_record_is_not_added() {
    let record = codex_line("token_usage_record", r#"{"usage":{"input_tokens":100,"output_tokens":0}}"#);
    let next_turn = codex_line("event_msg", r#"{"type":"task_started","turn_id":"2"}"#);
    assert_eq!(billed(&[&codex_reply("a"), &record, &next_turn, &codex_count(100, 100)]), [100]);
}

#[test]
fn a_rollout_from_before_the_envelope_is_read() {
    let run = &read(
        r#"{"id":"old","timestamp":"2025-06-01T10:00:00Z","instructions":null}
{"record_type":"state"}
{"type":"message","role":"user","content":[{"type":"input_text","text":"List."}]}
{"type":"function_call","call_id":"c","name":"shell","arguments":"{}"}
{"type":"function_call_output","call_id":"c","output":"f"}
{"type":"message","role":"assistant","content":[{"type":"output_text","text":"One."}]}"#,
    )
    .trajectories[0];
    assert_eq!(
        (dialogue(run), run.run.totals.usage.is_empty()),
        (vec!["user: List.".into(), "agent: ".into(), "agent: One.".into()], true)
    );
}

#[test]
fn concatenated_rollouts_are_separate_runs() {
    let read = read(CODEX.to_owned() + &CODEX.replace("th-1", "th-2"));
    assert_eq!((read.report.runs, usage(&read.trajectories).prompt_tokens), (2, Some(460)));
}

#[test]
fn a_process_id_names_no_episodic_session() {
    let read = read(EPISODIC);
    assert_eq!(
        read.trajectories.iter().map(dialogue).collect::<Vec<_>>(),
        [vec!["agent: commit", "agent: tag"], vec!["agent: push"]]
    );
    assert_eq!(
        (read.trajectories[1].run.session_id.as_deref(), read.trajectories[1].steps[0].results[0].is_error),
        (Some("night-1"), Some(true))
    );
}

#[test]
fn an_unknown_kind_that_looks_like_a_message_is_reported_once() {
    for log in [
        CLAUDE.replace(r#""type":"user""#, r#""type":"human""#),
        CODEX.replace(r#""type":"message""#, r#""type":"human""#),
    ] {
        let read = read(log);
        assert_eq!(
            reported(&read, Severity::Warning).iter().filter(|(_, message)| message.contains("human")).count(),
            1
        );
    }
}
