use pchronicle_core::conformance::source_format;
use pchronicle_core::format::{Detection, Input, Output, ReadError, Record, SourceFormat};
use pchronicle_core::model::{Speaker, Step, Trajectory};
use pchronicle_formats::{
    Actf, AgentEpisodic, Atif, ClaudeCode, Codex, GeminiCli, OpenAiMessages, Opencode, Storyline,
};

use crate::harness::*;

#[test]
fn the_document_formats_conform() {
    let messages = [r#"{"role":"user","content":"Hi"}"#, r#"{"role":"assistant","content":"Hello"}"#];
    source_format(Atif::new(), &[ATIF]);
    source_format(Actf::new(), &[ACTF]);
    source_format(Storyline::new(), &[STORYLINE]);
    source_format(OpenAiMessages::new(), &[CHATS, ROWS, &format!("[{}]", messages.join(",")), &messages.join("\n")]);
}

#[test]
fn the_log_formats_conform() {
    source_format(ClaudeCode::new(), &[CLAUDE]);
    source_format(Codex::new(), &[CODEX]);
    source_format(GeminiCli::new(), &[GEMINI]);
    source_format(Opencode::new(), &[OPENCODE]);
    source_format(AgentEpisodic::new(), &[EPISODIC]);
}

#[derive(Clone, Copy, PartialEq)]
enum Flawed {
    Greedy,
    Silent,
    Panicky,
}

impl SourceFormat for Flawed {
    fn name(&self) -> &'static str {
        "flawed"
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        (*self == Self::Greedy || record.value.get("say").exists()).into()
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            let said = record.value.get("say");
            if said.exists() {
                assert!(*self != Self::Panicky || said.as_str().is_some());
                let mut trajectory = Trajectory::new(out.new_run());
                trajectory.push(Step::new(Speaker::User, said));
                out.trajectory(trajectory);
            } else if *self != Self::Silent {
                out.error(record.value, "no `say`");
            }
        }
        Ok(())
    }
}

#[test]
#[should_panic(expected = "unrelated files are not claimed")]
fn the_suite_catches_a_format_that_claims_everything() {
    source_format(Flawed::Greedy, &[r#"{"say": "hi"}"#]);
}

#[test]
#[should_panic(expected = "a bad record is reported and costs no other")]
fn the_suite_catches_a_record_that_is_skipped_in_silence() {
    source_format(Flawed::Silent, &[r#"{"say": "hi"}"#]);
}

#[test]
#[should_panic(expected = "values of the wrong type are survived")]
fn the_suite_catches_a_panic() {
    source_format(Flawed::Panicky, &[r#"{"say": "hi"}"#]);
}

struct PlainText;

impl SourceFormat for PlainText {
    fn name(&self) -> &'static str {
        "plain"
    }

    fn detect(&self, _: &Record<'_>) -> Detection {
        Detection::No
    }

    fn detect_text(&self, opening: &str) -> Detection {
        opening.starts_with("USER ").into()
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let run = out.new_run();
        while let Some(line) = input.next_line(out)? {
            out.steps(&run, vec![Step::new(Speaker::User, line)]);
        }
        out.end_run(run);
        Ok(())
    }
}

#[test]
fn a_format_need_not_be_json() {
    source_format(PlainText, &["USER héllo\nUSER bye\n"]);
    let formats = pchronicle_formats::registry().with(PlainText);
    let read = formats.read_all("file", &b"USER a\r\nUSER b"[..], &Default::default()).unwrap();
    assert_eq!(dialogue(&read.trajectories[0]), ["user: USER a", "user: USER b"]);
}
