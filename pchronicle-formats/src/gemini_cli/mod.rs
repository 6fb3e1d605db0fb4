//! Reads Gemini CLI's chat logs.

mod files;
mod session;
mod tool_call;

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Detection, Input, ListedFile, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::Node;

use session::Session;

/// Gemini CLI's chat logs, as JSONL and as the one document of earlier versions: read only. Its name is `gemini-cli`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct GeminiCli;

impl GeminiCli {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for GeminiCli {
    fn name(&self) -> &'static str {
        Harness::GeminiCli.name()
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [kind, id, content] = record.value.pick(["type", "id", "content"]);
        // A log that is deleted in mid-session goes on without its header.
        (is_header(record.value) || (kind.as_str() == Some("gemini") && id.exists() && content.exists())).into()
    }

    fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
        files::FOLDER.survey(root, files);
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        input.expect_growth();
        let mut session = Session::new(out);
        while let Some(record) = input.next(out)? {
            if is_header(record.value) && session.is_other_than(record.value.get("sessionId")) {
                let next = Session::new(out);
                std::mem::replace(&mut session, next).finish(out);
            }
            session.record(record.value, out);
        }
        session.finish(out);
        Ok(())
    }
}

fn is_header(record: Node<'_>) -> bool {
    record.pick(["sessionId", "projectHash"]).iter().all(|value| value.exists())
}
