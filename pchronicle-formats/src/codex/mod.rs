//! Codex CLI's rollout files.

mod files;
mod item;
mod thread;
mod usage;

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Detection, Input, ListedFile, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};

/// Codex CLI session logs, with and without the envelope of later versions: read only. Its name is `codex`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Codex;

impl Codex {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for Codex {
    fn name(&self) -> &'static str {
        Harness::Codex.name()
    }

    fn version(&self) -> u32 {
        1
    }

    fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
        files::FOLDER.survey(root, files);
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [kind, payload, filler, session, ts, text] =
            record.value.pick(["type", "payload", "record_type", "session_id", "ts", "text"]);
        match kind.as_str() {
            Some(
                "session_meta" | "turn_context" | "response_item" | "event_msg" | "compacted" | "token_usage_record",
            ) => (payload.kind() == Kind::Object).into(),
            Some("thread.started" | "turn.started" | "turn.completed" | "item.started" | "item.completed") => {
                Detection::Unsupported(
                    "the output of `codex exec --json`; read the rollout under ~/.codex/sessions instead".to_owned(),
                )
            }
            None if record.value.len() == 3 && session.exists() && ts.exists() && text.exists() => {
                Detection::Unsupported("Codex's history.jsonl, which lists prompts and is no session".to_owned())
            }
            None => (is_bare_header(record.value) || filler.as_str() == Some("state")).into(),
            Some(_) => Detection::No,
        }
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        input.expect_growth();
        let mut thread = thread::Thread::new(out);
        while let Some(record) = input.next(out)? {
            thread.line(record.value, out);
        }
        thread.finish(out);
        Ok(())
    }
}

/// The first line of a file from before the envelope.
fn is_bare_header(record: Node<'_>) -> bool {
    record.pick(["id", "timestamp", "instructions"]).iter().all(|value| value.exists()) && !record.get("type").exists()
}
