use std::collections::HashSet;

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Kind, Node};

use super::minor_version;
use super::observation::REFS;
use crate::media::{IMAGE_TYPES, is_audio_type};
use crate::schema::Type::{self, Array, AtLeast, Closed, Flag, Integer, Number, OneOf, Test, Text, TextOr};
use crate::schema::{ISO_TIME, OBJECT, optional, required};

const TRAJECTORY: Type = Closed(&[
    required("schema_version", Test(is_version, "ATIF-v1.0 or a later ATIF-v1.x")),
    optional("session_id", Text),
    optional("trajectory_id", Text),
    required("agent", AGENT),
    required("steps", Array(&STEP)),
    optional("notes", Text),
    optional("final_metrics", FINAL_METRICS),
    optional("continued_trajectory_ref", Text),
    optional("subagent_trajectories", Array(&Type::Any)),
    optional("extra", OBJECT),
]);

pub(super) const TOOLS: Type = Array(&OBJECT);

const AGENT: Type = Closed(&[
    required("name", Text),
    required("version", Text),
    optional("model_name", Text),
    optional("tool_definitions", TOOLS),
    optional("extra", OBJECT),
]);

pub(super) const FINAL_METRICS: Type = Closed(&[
    optional("total_prompt_tokens", Integer),
    optional("total_completion_tokens", Integer),
    optional("total_cached_tokens", Integer),
    optional("total_steps", AtLeast(0)),
    optional("total_cost_usd", Number),
    optional("extra", OBJECT),
]);

pub(super) const EFFORT: Type = Test(|node| matches!(node.kind(), Kind::String | Kind::Number), "a string or a number");

const STEP: Type = Closed(&[
    required("step_id", Integer),
    required("source", OneOf(&["system", "user", "agent"])),
    required("message", TextOr(&PART)),
    optional("timestamp", ISO_TIME),
    optional("model_name", Text),
    optional("reasoning_effort", EFFORT),
    optional("reasoning_content", Text),
    optional("tool_calls", Array(&CALL)),
    optional("observation", Closed(&[required("results", Array(&RESULT))])),
    optional("metrics", METRICS),
    optional("llm_call_count", AtLeast(0)),
    optional("is_copied_context", Flag),
    optional("extra", OBJECT),
]);

const CALL: Type = Closed(&[
    required("tool_call_id", Text),
    required("function_name", Text),
    required("arguments", OBJECT),
    optional("extra", OBJECT),
]);

const RESULT: Type = Closed(&[
    optional("source_call_id", Text),
    optional("content", TextOr(&PART)),
    optional(REFS, Array(&REF)),
    optional("extra", OBJECT),
]);

const REF: Type = Closed(&[
    optional("trajectory_id", Text),
    optional("trajectory_path", Text),
    optional("session_id", Text),
    optional("extra", OBJECT),
]);

const METRICS: Type = Closed(&[
    optional("prompt_tokens", Integer),
    optional("completion_tokens", Integer),
    optional("cached_tokens", Integer),
    optional("cost_usd", Number),
    optional("prompt_token_ids", Array(&Integer)),
    optional("completion_token_ids", Array(&Integer)),
    optional("logprobs", Array(&Number)),
    optional("extra", OBJECT),
]);

pub(super) const PART: Type = Test(
    is_part,
    "a text part with `text`, or an image or audio part whose `source` has a known `media_type` and a `path`",
);

fn is_version(node: Node<'_>) -> bool {
    node.as_str().is_some_and(|version| version.starts_with("ATIF-v1.")) && minor_version(node).is_some()
}

fn is_part(part: Node<'_>) -> bool {
    const NULL: Type = Test(|_| false, "null");
    const TEXT: Type = Closed(&[required("type", Text), required("text", Text), optional("source", NULL)]);
    const MEDIA: Type = Closed(&[required("type", Text), required("source", OBJECT), optional("text", NULL)]);
    const IMAGE: Type = Closed(&[required("media_type", OneOf(&IMAGE_TYPES)), required("path", Text)]);
    const AUDIO: Type = Closed(&[
        required("media_type", Test(|node| node.as_str().is_some_and(is_audio_type), "an audio type")),
        required("path", Text),
        optional("duration_sec", Test(|node| node.kind() == Kind::Number && node.as_f64() >= Some(0.0), "a duration")),
    ]);
    match part.get("type").as_str() {
        Some("text") => TEXT.fits(part),
        Some("image") => MEDIA.fits(part) && IMAGE.fits(part.get("source")),
        Some("audio") => MEDIA.fits(part) && AUDIO.fits(part.get("source")),
        _ => false,
    }
}

/// Whether a reference is valid from v1.7 on.
pub(super) fn is_reference(reference: Node<'_>) -> bool {
    REF.fits(reference) && !reference.get("trajectory_id").or(reference.get("trajectory_path")).is_null()
}

pub(super) fn trajectory(node: Node<'_>, out: &mut Output<'_>) {
    TRAJECTORY.check(node, out);
    if node.get("steps").kind() == Kind::Array && node.get("steps").is_empty() {
        out.error(node.get("steps"), "a trajectory needs at least one step");
    }
    let old = minor_version(node.get("schema_version")).is_some_and(|minor| minor < 7);
    if old && node.get("session_id").is_null() {
        out.missing(Severity::Error, node, "session_id", "`session_id` is required before v1.7");
    }
    for (step, id) in node.get("steps").items().zip(1..) {
        if step.get("step_id").as_i64().is_some_and(|given| given != id) {
            out.error(step.get("step_id"), format_args!("expected {id}: steps are numbered from 1, with no gap"));
        }
        self::step(step, old, out);
    }
    let mut ids = HashSet::new();
    for child in node.get("subagent_trajectories").items() {
        let id = child.get("trajectory_id");
        match id.as_str() {
            None => {
                out.missing(Severity::Error, child, "trajectory_id", "an embedded trajectory needs a `trajectory_id`")
            }
            Some(name) if !ids.insert(name) => out.error(id, "a sibling has the same `trajectory_id`"),
            Some(_) => {}
        }
        trajectory(child, out);
    }
}

fn step(step: Node<'_>, old: bool, out: &mut Output<'_>) {
    let (forbidden, why): (&[&str], _) = match (step.get("source").as_str(), step.get("llm_call_count").as_i64()) {
        (Some("system" | "user"), _) => (
            &["model_name", "reasoning_effort", "reasoning_content", "tool_calls", "metrics"],
            "only an agent step may have this",
        ),
        (_, Some(0)) => (&["metrics", "reasoning_content"], "a step with `llm_call_count` 0 may not have this"),
        _ => (&[], ""),
    };
    forbidden.iter().map(|key| step.get(key)).filter(|value| !value.is_null()).for_each(|value| out.error(value, why));
    let calls: HashSet<_> =
        step.get("tool_calls").items().filter_map(|call| call.get("tool_call_id").as_str()).collect();
    for result in step.get("observation").get("results").items() {
        let id = result.get("source_call_id");
        if id.as_str().is_some_and(|id| !calls.contains(id)) {
            out.error(id, format_args!("no call of this step has the id {id}"));
        }
        for reference in result.get(REFS).items() {
            if old && reference.get("session_id").is_null() {
                out.missing(Severity::Error, reference, "session_id", "a reference needs a `session_id` before v1.7");
            } else if !old && reference.get("trajectory_id").or(reference.get("trajectory_path")).is_null() {
                out.error(reference, "a reference needs a `trajectory_id` or a `trajectory_path`");
            }
        }
    }
}
