//! The Agent Trajectory Interchange Format.

pub(crate) mod observation;
mod read;
mod strict;
pub(crate) mod totals;
mod write;

use pchronicle_core::bundle::BoxError;
use pchronicle_core::format::{Detection, Encoder, Input, Layout, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::{Relation, Run, Target, Trajectory};

/// ATIF v1.0 to v1.8: read, validated and written. Its name is `atif`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Atif;

impl Atif {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for Atif {
    fn name(&self) -> &'static str {
        "atif"
    }

    fn version(&self) -> u32 {
        1
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [version, agent, steps, meta] = record.value.pick(["schema_version", "agent", "steps", "meta"]);
        match version.or(meta.get("schema_version")).as_str().filter(|version| version.starts_with("ATIF-")) {
            Some(version) if !version.starts_with("ATIF-v1.") => Detection::Unsupported(unsupported(version)),
            Some(_) if !version.is_null() => Detection::Yes,
            _ => (agent.kind() == Kind::Object && steps.kind() == Kind::Array).into(),
        }
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            let runs = read::document(record.value, out);
            // A result that names no call was unlinked. That is a repair, so the record is not given back as it came.
            let mut unlinked = runs.iter().flat_map(|run| &run.steps).flat_map(|step| &step.results);
            match unlinked.any(|result| result.tool_call_id.is_some()) {
                true => runs.into_iter().for_each(|run| out.trajectory(run)),
                false => out.document(&record, runs),
            }
            out.end_group();
        }
        Ok(())
    }

    fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        while let Some(record) = input.next(out)? {
            strict::trajectory(record.value, out);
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
    format!("version {version:?}; ATIF-v1.0 to ATIF-v1.8 are read")
}

/// The `x` of version `1.x`.
fn minor_version(version: Node<'_>) -> Option<u32> {
    let number = version.scalar()?.trim_start_matches("ATIF-").trim_start_matches('v');
    number.strip_prefix("1.")?.split('.').next()?.parse().ok()
}

/// The file in which a run goes on.
pub(crate) fn continuation(run: &Run) -> Option<&str> {
    run.links.children.iter().find_map(|link| match &link.target {
        Target::Path(path) if link.relation == Relation::Continuation => Some(path.as_str()),
        _ => None,
    })
}

/// Whether a link's name stands for an ATIF session, which is no trajectory's id.
pub(crate) fn is_session_name(name: &str) -> bool {
    name.starts_with(read::SESSION_NAME)
}
