//! The episodic log of an `.agent/` folder: one line an action.

use std::collections::HashMap;

use pchronicle_core::format::{Detection, Input, Output, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Fields, Node};
use pchronicle_core::model::{Run, Speaker, Step, ToolResult};

/// How many steps are handed out at once.
const BATCH: usize = 32;

/// `.agent/memory/episodic/AGENT_LEARNINGS.jsonl`: read only. Its name is `agent-episodic`.
///
/// Each line is an agent step whose message is the action, with the detail as its result. Lines with
/// one `source.run_id` make a run. Those with none, or with a `pid-<n>` that names no session, share one.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct AgentEpisodic;

impl AgentEpisodic {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

impl SourceFormat for AgentEpisodic {
    fn name(&self) -> &'static str {
        "agent-episodic"
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        let [skill, action, result, pain] = record.value.pick(["skill", "action", "result", "pain_score"]);
        (action.exists() && result.exists() && (skill.exists() || pain.exists())).into()
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        input.expect_growth();
        let (mut runs, mut by_id) = (Vec::<Run>::new(), HashMap::<String, usize>::new());
        let (mut current, mut batch) = (0, Vec::new());
        while let Some(Record { value, .. }) = input.next(out)? {
            let Some((step, source)) = step(value, out) else { continue };
            let id = source.get("run_id").scalar().filter(|id| !id.starts_with("pid-")).unwrap_or_default();
            let same = runs.get(current).is_some_and(|run| run.session_id.as_deref().unwrap_or_default() == id);
            let at = same.then_some(current).or_else(|| by_id.get(id).copied()).unwrap_or_else(|| {
                let mut run = out.new_run();
                run.session_id = (!id.is_empty()).then(|| id.to_owned());
                by_id.insert(id.to_owned(), runs.len());
                runs.push(run);
                runs.len() - 1
            });
            if at != current || batch.len() == BATCH {
                let next = Vec::with_capacity(batch.len());
                out.steps(&runs[current], std::mem::replace(&mut batch, next));
            }
            current = at;
            batch.push(step);
        }
        if let Some(run) = runs.get(current) {
            out.steps(run, batch);
        }
        runs.into_iter().for_each(|run| out.end_run(run));
        Ok(())
    }
}

/// The step, and the line's `source`.
fn step<'a>(line: Node<'a>, out: &mut Output<'_>) -> Option<(Step, Node<'a>)> {
    let mut step = Step::new(Speaker::Agent, String::new());
    step.extra = Fields::with_capacity(line.size().min(512));
    let [time, action, detail, result, source] = line
        .split(["timestamp", "action", "detail", "result", "source"], |key, value| step.extra.keep_node(key, value));
    if action.is_null() {
        out.error(line, "not an episodic entry: it has no `action`; skipped");
        return None;
    }
    step.message = action.into();
    step.timestamp = out.time(time);
    if step.timestamp.is_none() {
        step.extra.keep_node("timestamp", time);
    }
    step.extra.keep_node("result", result);
    step.extra.keep_node("source", source);
    let mut answer = ToolResult::new(detail);
    answer.is_error = match result.as_str() {
        Some("success") => Some(false),
        Some("failure") => Some(true),
        _ => None,
    };
    step.results = vec![answer];
    Some((step, source))
}
