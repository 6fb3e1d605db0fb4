//! Attempts whose trajectory is a raw OpenClaw event log.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::{Content, Speaker, Step, ToolResult, Trajectory};

use super::read::{call, new_run};
use crate::calls::{CallIndex, failure};
use crate::unread::{Fact, Lacking};

pub(super) fn trajectory(events: Node<'_>, out: &mut Output<'_>) -> Trajectory {
    let mut read = Trajectory::new(new_run(out));
    let (mut calls, mut others) = (CallIndex::default(), Vec::new());
    let mut model = None;
    for event in events.items() {
        let [kind, time, message] = event.pick(["type", "timestamp", "message"]);
        let time = out.time(time);
        (read.run.started_at, read.run.finished_at) = (read.run.started_at.or(time), time.or(read.run.finished_at));
        match (kind.as_str(), message.get("role").as_str()) {
            (Some("session"), _) => {
                read.run.extra.keep_node("environment_id", event.get("id"));
                read.run.extra.keep_node("cwd", event.get("cwd"));
            }
            (Some("model_change"), _) => model = out.text(event.get("modelId")),
            (Some("message"), Some(role @ ("user" | "assistant"))) => {
                let mut step = step(message, role == "assistant", read.steps.len() as i64 + 1, out);
                step.timestamp = time;
                if step.source == Speaker::Agent {
                    step.model_name = step.model_name.or_else(|| model.clone());
                }
                read.steps.push(step);
            }
            (Some("message"), Some("toolResult")) if !read.steps.is_empty() => {
                let (result, duration) = result(message, out);
                if let Some((step, call)) = result.tool_call_id.as_ref().and_then(|id| calls.find(&read.steps, id)) {
                    read.steps[step].tool_calls[call].duration_ms = duration;
                }
                calls.attach(&mut read.steps, result, message, out);
            }
            (Some("message"), _) | (_, Some(_)) => {
                out.warn(event, "this message belongs to no step; it is kept among the run's events");
                others.push(event.to_json());
            }
            _ => others.push(event.to_json()),
        }
    }
    // A change holds from its event on, so it is no default for the replies before it.
    read.run.agent.model_name = model.filter(|_| read.steps.iter().all(|step| step.source != Speaker::Agent));
    if !others.is_empty() {
        read.run.extra.keep("events", Json::array(others));
    }
    read
}

fn step(message: Node<'_>, by_agent: bool, id: i64, out: &mut Output<'_>) -> Step {
    let mut step = Step::new(if by_agent { Speaker::Agent } else { Speaker::User }, String::new());
    let [_, content, model, usage] =
        message.split(["role", "content", "model", "usage"], |key, value| step.extra.keep_node(key, value));
    (step.step_id, step.model_name, step.metrics) = (id, out.text(model), usage.into());
    Lacking::only(Fact::Usage).report([("usage", usage)], out);
    if content.kind() != Kind::Array {
        step.message = content.into();
        return step;
    }
    let (mut said, mut thought) = (Vec::new(), Vec::new());
    for part in content.items() {
        match part.get("type").as_str() {
            Some("thinking") => thought.extend(part.get("thinking").or(part.get("text")).as_str()),
            Some("toolCall") => step.tool_calls.push(call(part, id, step.tool_calls.len())),
            _ => said.push(part),
        }
    }
    step.message = crate::media::content_of(&said);
    step.reasoning = (!thought.is_empty()).then(|| thought.join("\n"));
    step
}

fn result(message: Node<'_>, out: &mut Output<'_>) -> (ToolResult, Option<f64>) {
    let [id, content, details] = message.pick(["toolCallId", "content", "details"]);
    let mut result =
        ToolResult::new(Content::from(if content.is_blank() { details.get("aggregated") } else { content }));
    result.tool_call_id = out.text(id);
    result.is_error = failure(message).max(failure(details));
    let [duration, aggregated] =
        details.split(["durationMs", "aggregated"], |key, value| result.extra.keep_node(key, value));
    if aggregated.as_str() != Some(&result.content.text) {
        result.extra.keep_node("aggregated", aggregated);
    }
    (result, out.number(duration))
}
