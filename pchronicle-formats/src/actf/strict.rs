use std::collections::HashSet;

use pchronicle_core::format::Output;
use pchronicle_core::json::{Kind, Node};

use super::read::call_id;
use super::{VERSION, chosen_calls, is_bare};
use crate::schema::Type::{self, Any, Array, AtLeast, Flag, NonBlank, Number, OneOf, Open, Text, TextOr};
use crate::schema::{ISO_TIME, OBJECT, optional, required};

const TASK: Type = Open(&[
    required("task_id", NonBlank),
    required("category", NonBlank),
    required("k", AtLeast(1)),
    required("correct", Flag),
    required("attempts_tried", AtLeast(1)),
    optional("solved_at", Text),
    required("attempts", OBJECT),
]);

const ATTEMPT: Type =
    Open(&[required("correct", Flag), required("trajectory", Any), optional("status", Text), optional("error", Text)]);

const TRAJECTORY: Type = Open(&[
    required("schema_version", OneOf(&[VERSION])),
    required("steps", Array(&STEP)),
    required("started_at", ISO_TIME),
    required("finished_at", ISO_TIME),
]);

const STEP: Type = Open(&[
    required("step_id", AtLeast(1)),
    required(
        "assistant_content",
        Open(&[optional("content", Text), optional("reasoning_content", Text), optional("tool_calls", Array(&OBJECT))]),
    ),
    required("metric", METRIC),
    optional("system_prompt", Text),
    optional("user_content", TextOr(&OBJECT)),
    optional("tools", Array(&OBJECT)),
    optional("observation", Array(&OBJECT)),
    required("started_at", ISO_TIME),
    required("finished_at", ISO_TIME),
]);

pub(super) const METRIC: Type = Open(&[
    optional("prompt_tokens_len", Number),
    optional("completion_tokens_len", Number),
    optional("llm_infer_ms", Number),
    optional("env_action_ms", Number),
    optional("stop_reason", Text),
]);

pub(super) fn document(root: Node<'_>, out: &mut Output<'_>) {
    if is_bare(root) {
        return trajectory(root, out);
    }
    TASK.check(root, out);
    let [k, tried, attempts] = root.pick(["k", "attempts_tried", "attempts"]);
    if tried.as_i64().is_some_and(|tried| tried != attempts.len() as i64 || k.as_i64().is_some_and(|k| tried > k)) {
        out.error(tried, format_args!("must equal the number of attempts, {}, and be at most `k`", attempts.len()));
    }
    for (key, attempt) in attempts.entries() {
        if key.trim().is_empty() {
            out.error(attempt, "the attempt's key is blank");
        }
        ATTEMPT.check(attempt, out);
        let node = attempt.get("trajectory");
        match node.kind() {
            Kind::Null => {}
            Kind::Array => Array(&OBJECT).check(node, out),
            _ => trajectory(node, out),
        }
    }
}

fn trajectory(node: Node<'_>, out: &mut Output<'_>) {
    TRAJECTORY.check(node, out);
    let steps = node.get("steps");
    if steps.kind() == Kind::Array && steps.is_empty() {
        out.error(steps, "a trajectory needs at least one step");
    }
    let mut last = None;
    for step in steps.items() {
        let [id, tools, reply, observed] = step.pick(["step_id", "tools", "assistant_content", "observation"]);
        if id.as_i64().is_some() && id.as_i64() <= last {
            out.error(id, "step ids must rise");
        }
        last = id.as_i64().or(last);
        let in_reply = reply.get("tool_calls");
        if !tools.is_blank() && !in_reply.is_blank() && !tools.same_as(in_reply) {
            out.error(in_reply, "differs from the step's `tools`");
        }
        let (calls, step_id) = (chosen_calls(tools, in_reply), last.unwrap_or_default());
        if let Some(call) = repeated_call(calls, step_id) {
            out.error(call, "an earlier call of this step has the same id");
        }
        let ids: HashSet<_> = calls.items().enumerate().map(|(index, call)| call_id(call, step_id, index)).collect();
        for id in observed.items().map(|result| result.get("tool_use_id").or(result.get("id"))) {
            if id.scalar().is_some_and(|id| !id.is_empty() && !ids.contains(id)) {
                out.error(id, format_args!("no call of this step has the id {id}"));
            }
        }
    }
}

pub(super) fn repeated_call(calls: Node<'_>, step_id: i64) -> Option<Node<'_>> {
    let mut seen = HashSet::new();
    calls.items().enumerate().find(|(index, call)| !seen.insert(call_id(*call, step_id, *index))).map(|(_, call)| call)
}
