//! Turns an assistant message of opencode into one step for each model call.

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Content, Link, Relation, Speaker, Step, StepIdentity, Target, ToolCall, ToolResult};

use crate::calls::{answer, arguments, made_up_id};
use crate::log::{Log, append, millis_between, read_usage, set_counts};

pub(super) fn read(log: &mut Log, info: Node<'_>, parts: Node<'_>, out: &mut Output<'_>) {
    // Earlier versions put all the model calls of a turn in one message, whose own tokens are only the last call's.
    let mut groups = vec![Vec::new()];
    let mut is_finished = false;
    for part in parts.items() {
        match part.get("type").as_str() {
            Some("step-start") if std::mem::take(&mut is_finished) => groups.push(Vec::new()),
            Some("step-finish") => is_finished = true,
            _ => {}
        }
        groups.last_mut().into_iter().for_each(|group| group.push(part));
    }
    let [id, model, provider, time, variant, error, summary] =
        info.pick(["id", "modelID", "providerID", "time", "variant", "error", "summary"]);
    let [created, completed] = time.pick(["created", "completed"]);
    for (index, parts) in groups.iter().enumerate() {
        let mut step = Step::new(Speaker::Agent, Content::default());
        (step.timestamp, step.model_name) = (out.time(created), out.text(model));
        step.reasoning_effort = (!variant.is_blank()).then(|| variant.to_json());
        step.extra.keep_node("id", id);
        step.extra.keep_node("providerID", provider);
        step.extra.keep_node("summary", summary);
        if index + 1 == groups.len() {
            step.finished_at = out.time(completed);
            step.extra.keep_node("error", error);
        }
        parts.iter().for_each(|part| add_part(log, &mut step, *part, out));
        if groups.len() == 1 && step.usage.is_empty() {
            bill(&mut step, info, out);
        }
        let call = step.tool_calls.first().map_or("", |call| &call.tool_call_id);
        let usage = Json::of(&step.usage);
        let said = [&index.to_string(), &step.message.text, call, usage.as_json_text()];
        step.identity = created.scalar().map(|time| StepIdentity::of(&[&["opencode-reply", time], &said[..]].concat()));
        log.push(step, parts.iter().map(|part| part.size()).sum(), out);
    }
}

fn add_part(log: &mut Log, step: &mut Step, part: Node<'_>, out: &mut Output<'_>) {
    let [kind, text] = part.pick(["type", "text"]);
    match kind.as_str() {
        Some("text") => append(&mut step.message.text, text.scalar().unwrap_or_default()),
        Some("reasoning") if text.is_blank() => {}
        Some("reasoning") => append(step.reasoning.get_or_insert_default(), text.scalar().unwrap_or_default()),
        Some("tool") => {
            let step_id = log.last_id() + 1;
            let call = call(part, step_id, step.tool_calls.len(), out);
            let child = part.get("state").get("metadata").get("sessionId").as_str();
            if let Some(child) = child.filter(|_| call.function_name == "task") {
                let link = Link::new(Target::Name(child.to_owned()), Relation::Subagent);
                log.run.links.children.push(link.at(Some(step_id), Some(call.tool_call_id.clone())));
            }
            step.tool_calls.push(call);
        }
        Some("step-finish") => {
            bill(step, part, out);
            step.metrics.keep_node("finish_reason", part.get("reason"));
        }
        Some("step-start" | "snapshot") => {}
        Some("patch") => step.extra.keep_node("changed_files", part.get("files")),
        _ => {
            report_unknown(part, out);
            step.extra.keep_node("part", part);
        }
    }
}

/// Warns of a part that is kept in `extra` although it looks like something said or called.
pub(super) fn report_unknown(part: Node<'_>, out: &mut Output<'_>) {
    if part.pick(["text", "callID"]).iter().any(|value| value.exists()) {
        out.warn(
            part,
            format_args!("parts of the type {} are not known; this one is kept in `extra`", part.get("type")),
        );
    }
}

fn call(part: Node<'_>, step_id: i64, index: usize, out: &mut Output<'_>) -> ToolCall {
    let [id, name, state] = part.pick(["callID", "tool", "state"]);
    let [status, input, output, error, metadata, time, attachments] =
        state.pick(["status", "input", "output", "error", "metadata", "time", "attachments"]);
    let id = out.text(id).unwrap_or_else(|| made_up_id(step_id, index));
    let mut call = ToolCall::new(id, out.text(name).unwrap_or_default(), arguments(input));
    let mut result = match status.as_str() {
        Some("completed") => ToolResult::new(output),
        Some("error") => ToolResult::new(error),
        _ => return call,
    };
    let exit_code = metadata.get("exit").as_i64();
    result.is_error = match status.as_str() {
        Some("error") => Some(true),
        _ => exit_code
            .map(|code| code != 0)
            .or_else(|| Harness::Opencode.tool_status(&call.function_name, &result.content.text).is_error),
    };
    result.tool_call_id = Some(call.tool_call_id.clone());
    if out.is_lossless() {
        result.extra.keep_node("metadata", metadata);
        result.extra.keep_node("attachments", attachments);
    }
    call.extra.keep_some("exit_code", exit_code);
    call.duration_ms = millis_between(out.time(time.get("start")), out.time(time.get("end")));
    answer(&mut call.results, result);
    call
}

/// Takes the `tokens` and `cost` of a message or of a `step-finish` part.
fn bill(step: &mut Step, holder: Node<'_>, out: &mut Output<'_>) {
    let [tokens, cost] = holder.pick(["tokens", "cost"]);
    // A message starts with zeros, and keeps them if its call fails.
    let Some(usage) = read_usage(tokens, ["input", "output", "reasoning", "total"], out).usage() else { return };
    set_counts(step, usage);
    // A model whose price opencode does not know costs 0.
    step.usage.cost_usd = out.number(cost).filter(|cost| *cost > 0.0);
    step.llm_call_count = Some(1);
    step.metrics.keep_some("reasoning_tokens", usage.reasoning_tokens);
    step.metrics.keep_some("cache_write_tokens", usage.cache_write_tokens);
}
