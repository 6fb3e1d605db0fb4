//! What a format from outside can do with the public API.

use std::sync::Arc;

use pchronicle_core::bundle::BoxError;
use pchronicle_core::conformance::source_format;
use pchronicle_core::format::{
    Contents, Detection, Encoder, Input, Layout, Loss, Output, Place, ReadError, ReadErrorKind, ReadOptions, Record,
    Registry, SourceFormat, WriteError,
};
use pchronicle_core::json::Json;
use pchronicle_core::model::{Link, Relation, Run, Speaker, Step, Target, ToolCall, Trajectory};
use serde_json::json;

use crate::harness::*;

/// One message a record, of threads that alternate.
struct Threads;

impl SourceFormat for Threads {
    fn name(&self) -> &'static str {
        "threads"
    }

    fn version(&self) -> u32 {
        7
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        record.value.get("thread").exists().into()
    }

    fn wrapper_key(&self) -> Option<&'static str> {
        Some("posts")
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let mut runs = Vec::<Run>::new();
        while let Some(record) = input.next(out)? {
            let [thread, text, sealed] = record.value.pick(["thread", "text", "sealed"]);
            if sealed.exists() {
                return Err(out.refuse(ReadErrorKind::Unsupported("a sealed log".into())));
            }
            if let Some(thread) = out.text(thread) {
                let at = runs.iter().position(|run| run.session_id.as_ref() == Some(&thread)).unwrap_or(runs.len());
                if at == runs.len() {
                    runs.push(out.new_run());
                    (runs[at].session_id, runs[at].agent.model_name) = (Some(thread), Some("usual".into()));
                }
                out.steps(&runs[at], vec![Step::new(Speaker::Agent, text)]);
            } else if !matches!(record.place, Place::Envelope { .. }) {
                out.error(record.value, "no `thread`");
                continue;
            }
            out.keep(&record);
        }
        for run in runs.into_iter().rev() {
            out.end_run(run);
            out.end_group();
        }
        Ok(())
    }

    fn layout(&self) -> Option<Layout> {
        Some(Layout::Lines)
    }

    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
        for Trajectory { run, steps, .. } in runs {
            let thread = out.unique_id(run.session_id.as_ref().ok_or("a run has no thread")?);
            steps.iter().for_each(|step| out.record(json!({"thread": thread, "text": step.message.text})));
        }
        Ok(())
    }
}

const POSTS: [&str; 3] =
    [r#"{"thread":"a","text":"1","odd":1.50}"#, r#"{"thread":"b","text":"2"}"#, r#"{"thread":"a","text":"3"}"#];

fn read_threads(text: &str) -> Result<Contents, ReadError> {
    Registry::new().with(Threads).read_all("file", text.as_bytes(), &ReadOptions::new())
}

fn write_threads(sources: &[&[Trajectory]]) -> Result<(String, Vec<Loss>), WriteError> {
    let mut bytes = Vec::new();
    let mut writer = Registry::new().with(Threads).writer("threads", &mut bytes)?;
    sources.iter().try_for_each(|runs| writer.write(runs))?;
    let losses = writer.finish()?;
    Ok((String::from_utf8(bytes).unwrap(), losses))
}

#[test]
fn a_streamed_log_with_a_writer_conforms_in_every_layout() {
    let array = format!("[{}]", POSTS.join(","));
    source_format(Threads, &[&POSTS.join("\n"), &array, &format!(r#"{{"before":1,"posts":{array},"after":2}}"#)]);
}

#[test]
fn documents_after_a_kept_header_are_written_back_with_it() {
    struct Headed;
    impl SourceFormat for Headed {
        fn name(&self) -> &'static str {
            "headed"
        }
        fn detect(&self, record: &Record<'_>) -> Detection {
            record.value.get("header").exists().into()
        }
        fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
            while let Some(record) = input.next(out)? {
                if record.value.get("header").exists() {
                    out.keep(&record);
                    continue;
                }
                let mut run = Trajectory::new(out.new_run());
                run.push(Step::new(Speaker::User, record.value.get("text")));
                out.document(&record, vec![run]);
            }
            Ok(())
        }
        fn layout(&self) -> Option<Layout> {
            Some(Layout::Lines)
        }
    }
    let (text, formats) = ("{\"header\":1}\n{\"text\":\"a\"}\n{\"text\":\"b\"}\n", Registry::new().with(Headed));
    let mut written = Vec::new();
    let mut writer = formats.writer("headed", &mut written).unwrap();
    writer.write(&formats.read_all("file", text.as_bytes(), &ReadOptions::new()).unwrap().trajectories).unwrap();
    writer.finish().unwrap();
    assert_eq!(String::from_utf8(written).unwrap(), text);
}

#[test]
fn kept_records_never_bring_back_a_run_that_was_left_out() {
    let runs = read_threads(&POSTS.join("\n")).unwrap().trajectories;
    for chosen in [&runs[..1], &[runs[0].clone(), runs[0].clone()]] {
        assert!(!write_threads(&[chosen]).unwrap().0.contains(r#""b""#));
    }
}

#[test]
fn a_log_that_shares_a_file_is_encoded_and_a_loss_says_so() {
    let runs = read_threads(&POSTS.join("\n")).unwrap().trajectories;
    let (written, losses) = write_threads(&[&runs[1..], &runs]).unwrap();
    assert_eq!(read_threads(&written).unwrap().report.runs, 3);
    assert!(matches!(&losses[..], [loss] if loss.what.contains("encoded afresh")), "{losses:?}");
}

#[test]
fn a_format_can_refuse_a_source_and_a_run() {
    let refused = read_threads(&format!("{}\n{{\"sealed\":1}}", POSTS[0])).unwrap_err();
    assert_eq!(refused.to_string(), "file:2: unsupported: a sealed log");
    let failed = write_threads(&[&[Trajectory::default()]]).unwrap_err();
    assert_eq!(failed.to_string(), "`threads` could not encode the runs: a run has no thread");
}

#[test]
fn an_agent_step_gets_the_model_of_its_run() {
    assert_eq!(read_threads(POSTS[0]).unwrap().trajectories[0].steps[0].model_name.as_deref(), Some("usual"));
}

#[test]
fn a_format_behind_a_pointer_keeps_its_optional_methods() {
    let shared: Arc<dyn SourceFormat> = Arc::new(Threads);
    let formats = Registry::new().with(Box::new(shared));
    let format = formats.get("threads").unwrap();
    assert_eq!((format.version(), format.layout(), format.wrapper_key()), (7, Some(Layout::Lines), Some("posts")));
}

#[test]
fn a_link_that_names_only_a_call_survives_conversion() {
    let (mut parent, mut child) = (Trajectory::default(), Trajectory::default());
    let mut caller = Step::new(Speaker::Agent, "");
    caller.tool_calls.push(ToolCall::new("spawn", "task", Json::from(json!({}))));
    parent.push(Step::new(Speaker::User, "Go"));
    parent.push(caller);
    child.push(Step::new(Speaker::User, "Help"));
    child.run.index = 1;
    child.run.links.parent = Some(Link::new(Target::Index(0), Relation::Subagent).at(None, Some("spawn".into())));
    let again = read(write(&[parent, child], "atif", false).0).trajectories;
    let link = again[1].run.links.parent.as_ref().unwrap();
    assert_eq!((link.step_id, link.tool_call_id.as_deref()), (Some(2), Some("spawn")));
}
