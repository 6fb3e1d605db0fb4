//! ACTF: one benchmark task with its attempts.

mod events;
mod read;
mod strict;
mod write;

use pchronicle_core::bundle::BoxError;
use pchronicle_core::format::{Detection, Encoder, Input, Layout, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::Trajectory;

const VERSION: &str = "ACTF_v1.0";

/// The key in an attempt's `extra` for an outcome that `correct` does not express.
const TRUE_OUTCOME: &str = "pchronicle_outcome";

/// ACTF v1.0, with its bare form and event-log attempts: read, validated and written. Its name is `actf`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Actf;

impl Actf {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for Actf {
    fn name(&self) -> &'static str {
        "actf"
    }

    fn version(&self) -> u32 {
        1
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [task_id, attempts] = record.value.pick(["task_id", "attempts"]);
        let attempts = attempts.entries().filter(|_| task_id.exists()).map(|(_, attempt)| attempt.get("trajectory"));
        let mut verdict = Detection::No;
        for trajectory in attempts.chain([record.value]) {
            match trajectory.get("schema_version").as_str() {
                Some(VERSION) => return Detection::Yes,
                Some(other) if other.starts_with("ACTF_") => verdict = Detection::Unsupported(unsupported(other)),
                _ if task_id.exists() && is_event_log(trajectory) => return Detection::Yes,
                _ => {}
            }
        }
        verdict
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            let runs = read::document(record.value, out);
            out.document(&record, runs);
            out.end_group();
        }
        Ok(())
    }

    fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            strict::document(record.value, out);
        }
        Ok(())
    }

    fn layout(&self) -> Option<Layout> {
        Some(Layout::Lines)
    }

    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
        write::documents(runs, out);
        Ok(())
    }
}

fn unsupported(version: &str) -> String {
    format!("version {version:?}; only {VERSION} is read")
}

fn is_event_log(trajectory: Node<'_>) -> bool {
    trajectory.kind() == Kind::Array && trajectory.items().all(|event| event.kind() == Kind::Object)
}

fn is_bare(root: Node<'_>) -> bool {
    !root.get("attempts").exists() && root.get("schema_version").exists()
}

/// A step's calls: `tools`, or else the reply's own list, never both.
fn chosen_calls<'a>(tools: Node<'a>, in_reply: Node<'a>) -> Node<'a> {
    if tools.is_blank() { in_reply } else { tools }
}
