//! The rows that the normalized model becomes.

use bundle::harness::Script;

use super::browse::RunInfo;
use super::encode::Encoder;
use super::error::{Error, Result};
use super::events::is_error;
use super::id::SourceId;
use super::table::Table;
use crate::format::Diagnostic;
use crate::json::Json;
use crate::model::{Run, Step, ToolCall, Trajectory};

/// Stable for a Source and a position in it.
pub(crate) fn run_key(source: SourceId, index: usize) -> String {
    format!("{source}:{index}")
}

/// The Source and the position that a key names.
pub(crate) fn split_run_key(run_key: &str) -> Option<(SourceId, usize)> {
    let (source, index) = run_key.split_once(':')?;
    let (source, index) = (source.parse().ok()?, index.parse().ok()?);
    (self::run_key(source, index) == run_key).then_some((source, index))
}

fn json(value: &Option<Json>) -> Option<&str> {
    value.as_ref().map(Json::as_json_text)
}

/// Formats have attempts of their own, and only pVisor's may join with `events` and `effects`.
fn attempt_id(run: &Run) -> Option<&str> {
    run.run_id.as_ref().and(run.attempt_id.as_deref())
}

/// The `call_extra` column, which for a script lists the calls in it unless the Source has done so.
fn call_extra(call: &ToolCall) -> Option<Json> {
    const INNER: &str = "inner_calls";
    let is_open = call.function_name == Script::TOOL && call.extra.get(INNER).is_none();
    let source = is_open.then(|| call.arguments.deserialize_as::<String>().ok()).flatten();
    let script = source.and_then(|source| Script::of(Script::TOOL, &source)).filter(|it| !it.calls.is_empty());
    let Some(script) = script else { return call.extra.non_empty().map(|extra| extra.to_json()) };
    let mut extra = call.extra.clone();
    extra.keep_some(INNER, Some(script.calls));
    Some(extra.to_json())
}

impl Encoder<'_> {
    pub(crate) fn steps(&mut self, source: SourceId, run: usize, attempt: Option<&str>, steps: &[Step]) -> Result<()> {
        let key = run_key(source, run);
        let (key, id) = (key.as_str(), &key[..16]);
        for step in steps {
            let row = self.table(Table::Steps).row(source)?;
            row.text(key).int(step.step_id).text(step.source.as_str()).time(step.timestamp);
            row.text(step.model_name.as_deref()).text(&*step.message.text).text(step.reasoning.as_deref());
            row.usage(&step.usage).flag(step.is_copied).text(json(&step.extra_json())).text(id);
            for (call, index) in step.tool_calls.iter().zip(0..) {
                let row = self.table(Table::ToolCalls).row(source)?;
                row.text(key).int(step.step_id).int(index).text(&*call.tool_call_id).text(&*call.function_name);
                row.text(Some(call.arguments.as_json_text()).filter(|arguments| *arguments != "null"));
                row.text(call.result_text().as_deref()).flag(is_error(call)).number(call.duration_ms).text(attempt);
                row.text(json(&call_extra(call))).text(id);
            }
        }
        Ok(())
    }

    /// Writes a run with no parent, for `relink` to find. A Revision's run instead keeps the
    /// parent that it had in `before`.
    pub(crate) fn run(&mut self, source: SourceId, run: &Run, before: Option<&RunInfo>) -> Result<()> {
        let key = run_key(source, run.index);
        let links = before.is_none().then(|| serde_json::to_string(&run.links));
        let links = links.transpose().map_err(Error::internal)?;
        let row = self.table(Table::Runs).row(source)?;
        row.text(&*key).text(&key[..16]).text(run.run_id.as_deref()).text(run.session_id.as_deref());
        row.text(before.and_then(|run| run.parent_run_key.as_deref()));
        row.text(before.and_then(|run| run.parent_relation).map(|relation| relation.as_str()));
        row.int(before.and_then(|run| run.parent_step));
        row.text(run.agent.name.as_deref()).text(run.agent.model_name.as_deref()).text(run.task.as_deref());
        row.text(run.outcome.as_deref()).number(run.reward).time(run.started_at).time(run.finished_at);
        row.count(run.totals.steps).usage(&run.totals.usage).text(json(&run.evidence)).text(json(&run.extra_json()));
        row.text(run.task_id.as_deref()).count(run.totals.tool_calls.saturating_sub(run.totals.copied_tool_calls));
        row.text(before.and_then(|run| run.parent_tool_call_id.as_deref())).text(attempt_id(run));
        row.text(links.as_deref()).text(None);
        Ok(())
    }

    pub(crate) fn trajectory(
        &mut self,
        source: SourceId,
        trajectory: &Trajectory,
        before: Option<&RunInfo>,
    ) -> Result<()> {
        self.steps(source, trajectory.run.index, attempt_id(&trajectory.run), &trajectory.steps)?;
        self.run(source, &trajectory.run, before)
    }

    pub(crate) fn diagnostic(&mut self, source: SourceId, diagnostic: &Diagnostic) -> Result<()> {
        let row = self.table(Table::Diagnostics).row(source)?;
        row.text(&*source.to_string()).count(diagnostic.line).count(diagnostic.byte_offset);
        row.text(diagnostic.severity.as_str()).text(&*diagnostic.detail());
        Ok(())
    }
}
