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
        for step in steps {
            for call in &mut step.tool_calls {
                let key = (run.attempt_id.clone().unwrap_or_default(), call.tool_call_id.clone());
                calls.entry((key, step.is_copied)).or_default().push(call);
            }
        }
    }
    for (key, ending) in endings {
        // A copy ran commands only if it has no original here, as in a replay.
        let mut with_id = calls.remove(&(key.clone(), false)).or_else(|| calls.remove(&(key.clone(), true)));
        // Where several calls of an Attempt share an id, nobody can say whose the commands were.
        if let Some([call]) = with_id.as_deref_mut() {
            ending.apply(call);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::Json;
    use crate::model::{Run, Speaker, Step};

    /// The `is_error` of calls that share an id, whose command failed.
    fn errors<const N: usize>(copied: [bool; N]) -> Vec<Option<bool>> {
        let mut trajectories = [Trajectory::new(Run::default())];
        for is_copied in copied {
            let tool_calls = vec![ToolCall::new("call_7", "shell", Json::NULL)];
            trajectories[0].push(Step { is_copied, tool_calls, ..Step::new(Speaker::Agent, "") });
        }
        let failed = Ending { any_failed: true, ..Ending::default() };
        complete(&mut trajectories, &HashMap::from([((String::new(), "call_7".to_owned()), failed)]));
        trajectories[0].steps.iter().map(|step| is_error(&step.tool_calls[0])).collect()
    }

    #[test]
    fn commands_belong_to_the_one_call_that_is_no_copy_or_else_to_the_one_copy() {
        assert_eq!(errors([false, true]), [Some(true), None]);
        assert_eq!(errors([true]), [Some(true)]);
        assert_eq!(errors([false, false]), [None, None]);
    }
}
