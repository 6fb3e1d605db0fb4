use pchronicle_formats::format::conformance::check;
use pchronicle_formats::format::{Detection, Input, Output, ReadError, Record, SourceFormat};
use pchronicle_formats::model::{Speaker, Step, Trajectory};
use pchronicle_formats::{Actf, AgentEpisodic, Atif, ClaudeCode, Codex, OpenAiMessages, Storyline};

use crate::harness::*;

#[test]
fn the_document_formats_conform() {
    let messages = [r#"{"role":"user","content":"Hi"}"#, r#"{"role":"assistant","content":"Hello"}"#];
    check(Atif, &[ATIF]).unwrap();
    check(Actf, &[ACTF]).unwrap();
    check(Storyline, &[STORYLINE]).unwrap();
    check(OpenAiMessages, &[CHATS, ROWS, &format!("[{}]", messages.join(",")), &messages.join("\n")]).unwrap();
}

#[test]
fn the_log_formats_conform() {
    check(ClaudeCode, &[CLAUDE]).unwrap();
    check(Codex, &[CODEX]).unwrap();
    check(AgentEpisodic, &[EPISODIC]).unwrap();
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
fn the_suite_names_the_rule_that_an_adapter_breaks() {
    let rule = |format: Flawed| check(format, &[r#"{"say": "hi"}"#]).unwrap_err().rule;
    assert_eq!(rule(Flawed::Greedy), "unrelated files are not claimed");
    assert_eq!(rule(Flawed::Silent), "a bad record is reported and costs no other");
    assert_eq!(rule(Flawed::Panicky), "values of the wrong type are survived");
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
        out.finish(run);
        Ok(())
    }
}

#[test]
fn a_format_need_not_be_json() {
    check(PlainText, &["USER héllo\nUSER bye\n"]).unwrap();
    let formats = pchronicle_formats::registry().with(PlainText);
    let read = formats.read_all("file", &b"USER a\r\nUSER b"[..], &Default::default()).unwrap();
    assert_eq!(dialogue(&read.trajectories[0]), ["user: USER a", "user: USER b"]);
}
