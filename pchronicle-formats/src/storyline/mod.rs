//! Storyline: one document a run, with a closed set of keys.

mod read;
mod strict;
mod write;

use std::collections::HashSet;

use pchronicle_core::bundle::BoxError;
use pchronicle_core::format::{Detection, Encoder, Input, Layout, Output, ReadError, Record, SourceFormat};
use pchronicle_core::model::Trajectory;

const VERSION: &str = "storyline/v1";

/// `storyline/v1`: read, validated and written. Its name is `storyline`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Storyline;

impl Storyline {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for Storyline {
    fn name(&self) -> &'static str {
        "storyline"
    }

    fn version(&self) -> u32 {
        1
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        match record.value.get("schema_version").as_str() {
            Some(VERSION) => Detection::Yes,
            Some(other) if other.starts_with("storyline/") => Detection::Unsupported(unsupported(other)),
            _ => Detection::No,
        }
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        // Relatives that the group has named and not yet met. While there are any, it stays open.
        let (mut awaited, mut met) = (HashSet::new(), HashSet::new());
        while let Some(record) = input.next(out)? {
            let [trajectory, session, parent, children, attempt] =
                record.value.pick(["trajectory", "session", "parent", "children", "attempt_id"]);
            let later_attempt = attempt.as_i64().is_some_and(|attempt| attempt > 1);
            if (parent.is_null() && awaited.is_empty() && !later_attempt) || met.len() >= MAX_GROUP {
                out.end_group();
                met.clear();
                awaited.clear();
            }
            let id = trajectory.or(session).scalar().unwrap_or_default();
            awaited.remove(id);
            met.insert(id.to_owned());
            let relatives = children.items().chain([parent.get("psid")]).filter_map(|id| id.scalar());
            awaited.extend(relatives.filter(|id| !met.contains(*id)).map(str::to_owned));
            let runs = read::document(record.value, out).into_iter().collect();
            out.document(&record, runs);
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
        Some(Layout::OneOrArray)
    }

    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
        write::documents(runs, out);
        Ok(())
    }
}

/// A relative that is not in the file must not make a converter hold all the rest.
const MAX_GROUP: usize = 1024;

fn unsupported(version: &str) -> String {
    format!("version {version:?}; only {VERSION} is read")
}
