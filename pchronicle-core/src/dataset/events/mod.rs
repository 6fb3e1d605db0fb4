//! The canonical event store.
//!
//! `events` only ever gains rows. Each captured Run is one Source, whose rows in the other tables
//! are replaced by a new projection of its events as they arrive.

mod append;
mod commands;
mod follow;
mod sink;

use std::collections::{BTreeMap, BTreeSet};

use bundle::{Event, RunId};
use serde_json::value::RawValue;

pub(crate) use append::Appended;
pub(crate) use commands::{ends_a_call, is_error};
pub use follow::Follow;
pub use sink::DatasetSink;
pub(crate) use sink::Queue;

use super::batch::{self, Row};
use super::error::{Error, Result};
use super::id::SourceId;
use super::manifest::TableFile;
use super::shared::Shared;
use super::table::Table;

fn decode(row: Row<'_>) -> Result<Event> {
    let nanos = std::time::Duration::from_nanos(row.count("_nanos").unwrap_or_default());
    let damaged = |error| Error::damaged("events", error);
    // An Event can only be built through serde, since it may gain fields.
    let envelope = serde_json::json!({
        "run_id": row.text("run_id"),
        "attempt_id": row.text("attempt_id"),
        "seq": row.count("seq"),
        "timestamp": row.time("timestamp").map(|time| time + nanos),
        "kind": row.text("kind"),
        "payload": null,
    });
    let mut event: Event = serde_json::from_str(&envelope.to_string()).map_err(damaged)?;
    event.payload = RawValue::from_string(row.string("payload").unwrap_or_default()).map_err(damaged)?;
    Ok(event)
}

impl Shared {
    /// The events of captured Runs that are in `files`, by Attempt and `seq`.
    pub(crate) fn events(&self, files: &[TableFile], runs: &BTreeSet<SourceId>) -> Result<BTreeMap<RunId, Vec<Event>>> {
        let mut events = BTreeMap::<_, Vec<_>>::new();
        for batch in self.read(Table::Events, files, Some(runs), None)? {
            for event in batch::rows(&batch?).map(decode) {
                let event = event?;
                events.entry(event.run_id).or_default().push(event);
            }
        }
        events.values_mut().for_each(|events| events.sort_by_key(|event| (event.attempt_id, event.seq)));
        Ok(events)
    }
}
