//! How tool calls ended, by the commands that an ingested Bundle records for them. The model APIs,
//! and so captured events, seldom say.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};

use bundle::{Dimension, Effect, EffectState, Event};
use serde_json::Value;

use crate::dataset::batch;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::manifest::Manifest;
use crate::dataset::shared::Shared;
use crate::dataset::table::Table;
use crate::model::{ToolCall, Trajectory};
use crate::projection::{Projection, project};

const EXECUTE: &str = "execute";
/// The key in the `extra` of a call that has no result to carry the flag, as when a limit ended its Run.
const FAILED: &str = "command_failed";
const COLUMNS: &[&str] = &["attempt_id", "tool_call_id", "dimension", "action", "state", "detail"];

/// The `is_error` column.
pub(crate) fn is_error(call: &ToolCall) -> Option<bool> {
    call.is_error().or_else(|| call.extra.get(FAILED)?.to_string().parse().ok())
}

/// Whether an Effect says something of how a tool call ended.
pub(crate) fn ends_a_call(effect: &Effect) -> bool {
    effect.dimension == Dimension::Process && effect.action == EXECUTE && effect.tool_call_id.is_some()
}

/// What the commands of one call did.
#[derive(Default)]
struct Ending {
    any_failed: bool,
    any_unfinished: bool,
    millis: Option<f64>,
}

impl Ending {
    fn add(&mut self, was_performed: bool, detail: &Value) {
        let code = detail["exit_code"].as_i64();
        self.any_failed |= !was_performed || code.is_some_and(|code| code != 0) || detail["signal"].is_i64();
        self.any_unfinished |= code.is_none();
        if let Some(millis) = detail["duration_ms"].as_u64() {
            *self.millis.get_or_insert(0.0) += millis as f64;
        }
    }

    /// Fills in what the call itself leaves open.
    fn apply(&self, call: &mut ToolCall) {
        call.duration_ms = call.duration_ms.or(self.millis);
        if call.is_error().is_none() && (self.any_failed || !self.any_unfinished) {
            match call.results.last_mut() {
                Some(result) => result.is_error = Some(self.any_failed),
                None => call.extra.keep_some(FAILED, Some(self.any_failed)),
            }
        }
    }
}

impl Shared {
    /// Projects one Run's events, with what the Bundles in `manifest` know of its calls.
    pub(crate) fn project(
        &self,
        manifest: &Manifest,
        events: impl IntoIterator<Item = impl Borrow<Event>>,
    ) -> Result<Projection> {
        let mut attempts = BTreeSet::new();
        let mut projection = project(events.into_iter().inspect(|event| {
            attempts.insert(event.borrow().attempt_id);
        }));
        let endings = self.endings(manifest, &attempts.into_iter().map(SourceId::of_bundle).collect())?;
        if !endings.is_empty() {
            complete(&mut projection.trajectories, &endings);
        }
        Ok(projection)
    }

    /// By Attempt and call id.
    fn endings(&self, manifest: &Manifest, bundles: &BTreeSet<SourceId>) -> Result<HashMap<(String, String), Ending>> {
        let (process, performed) = (Dimension::Process.to_string(), EffectState::Performed.to_string());
        let mut endings = HashMap::<_, Ending>::new();
        for batch in self.read(Table::Effects, manifest.files(Table::Effects), Some(bundles), Some(COLUMNS))? {
            for row in batch::rows(&batch?) {
                if (row.text("dimension"), row.text("action")) == (Some(&process), Some(EXECUTE))
                    && let Some(key) = row.string("attempt_id").zip(row.string("tool_call_id"))
                {
                    let detail = serde_json::from_str(row.text("detail").unwrap_or("null"));
                    let detail = detail.map_err(|error| Error::damaged("column detail", error))?;
                    endings.entry(key).or_default().add(row.text("state") == Some(&performed), &detail);
                }
            }
        }
        Ok(endings)
    }
}

fn complete(trajectories: &mut [Trajectory], endings: &HashMap<(String, String), Ending>) {
    let mut calls = HashMap::<_, Vec<_>>::new();
    for Trajectory { run, steps } in trajectories {
        for call in steps.iter_mut().flat_map(|step| &mut step.tool_calls) {
            let key = (run.attempt_id.clone().unwrap_or_default(), call.tool_call_id.clone());
            calls.entry(key).or_default().push(call);
        }
    }
    for (key, ending) in endings {
        // Where several calls of an Attempt share an id, nobody can say whose the commands were.
        if let Some([call]) = calls.get_mut(key).map(Vec::as_mut_slice) {
            ending.apply(call);
        }
    }
}
