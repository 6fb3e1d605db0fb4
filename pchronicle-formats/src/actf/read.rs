use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{Run, Speaker, Step, Timestamp, ToolCall, ToolResult, Trajectory};

use super::{VERSION, chosen_calls, events, is_bare, unsupported};
use crate::calls::{CallIndex, LONG_LIST, answer, arguments, failure, list, made_up_id, room_for, settle_ids};
use crate::facts::{self, absorb};
use crate::family::{Prompts, restore_identity};
use crate::unread::{Fact, Lacking};

pub(super) fn document(root: Node<'_>, out: &mut Output<'_>) -> Vec<Trajectory> {
    if is_bare(root) {
        let stem =
            out.source_name().rsplit(['/', '\\']).next().and_then(|name| name.split('.').next()).map(str::to_owned);
        let mut bare = trajectory(root, out);
        bare.iter_mut().for_each(|bare| bare.run.session_id.clone_from(&stem));
        return bare.into_iter().collect();
    }
    let mut shared = Fields::new();
    let [task_id, correct, attempts, carrier] =
        root.split(["task_id", "correct", "attempts", "_storyline"], |key, value| shared.keep_node(key, value));
    shared.keep_node("task_correct", correct);
    if attempts.kind() != Kind::Object || attempts.is_empty() {
        out.error(attempts.or(root), "not an ACTF task: it needs an `attempts` object that is not empty; skipped");
    }
    let (named, task_id) = (facts::task_id(task_id), out.text(task_id));
    let (mut runs, is_shared) = (Vec::new(), facts::is_cheap_to_share(&shared, attempts.len(), out));
    for (key, attempt) in attempts.entries() {
        if attempts.len() > LONG_LIST && attempt.kind() != Kind::Object {
            out.error(attempt, "an attempt is not an object; skipped");
            continue;
        }
        let node = attempt.get("trajectory");
        if node.is_null() {
            out.missing(
                Severity::Warning,
                attempt,
                "trajectory",
                "the attempt has no trajectory; read as a run with no steps",
            );
        }
        let read = match node.kind() {
            Kind::Array | Kind::Null => Some(events::trajectory(node, out)),
            _ => trajectory(node, out),
        };
        let Some(mut read) = read else { continue };
        let run = &mut read.run;
        run.task_id = named.clone().or_else(|| task_id.clone());
        run.attempt_id = Some(key.to_owned());
        run.session_id = task_id
            .as_ref()
            .map(|task| if attempts.len() == 1 { task.clone() } else { format!("{task}#attempt-{key}") });
        verdicts(run, attempt, out);
        if runs.is_empty() || is_shared {
            run.extra.merge(&shared);
        }
        facts::attach_leftovers(run, carrier, &format!("/attempts/{}", key.replace('~', "~0").replace('/', "~1")));
        Lacking::in_run(&read).figures().report(attempt.entries().filter(|(key, _)| *key != "trajectory"), out);
        runs.push(read);
    }
    runs
}

fn verdicts(run: &mut Run, attempt: Node<'_>, out: &mut Output<'_>) {
    let [_, extra] = attempt.split(["trajectory", "extra"], |key, value| {
        if !value.is_blank() {
            run.extra.keep_node(key, value);
        }
    });
    absorb(&mut run.extra, extra);
    let [correct, status, score] = attempt.pick(["correct", "status", "score"]);
    // Our writer has to give a verdict, and says beside it what the run's outcome really was.
    run.extra.remove(super::TRUE_OUTCOME);
    run.outcome = match extra.get(super::TRUE_OUTCOME) {
        stated if stated.exists() => out.text(stated),
        _ => out.flag(correct).map(facts::verdict).or_else(|| out.text(status)),
    };
    run.reward = facts::reward(score);
    let outcome = run.outcome.clone();
    facts::read(run, extra);
    run.outcome = outcome;
    facts::doubt_reward(run, attempt, out);
    let agent = extra.get("agent");
    run.agent.name = agent.get("name").as_str().map(str::to_owned).or(run.agent.name.take());
    run.agent.version = agent.get("version").as_str().map(str::to_owned);
}

/// A time. The epoch is what writers put for one that is unknown.
fn time(node: Node<'_>, key: &str, extra: &mut Fields, out: &mut Output<'_>) -> Option<Timestamp> {
    let time = out.time(node);
    if time.is_none() && !node.is_blank() {
        extra.keep_node(key, node);
    }
    time.filter(|time| *time != Timestamp::UNIX_EPOCH)
}

pub(super) fn new_run(out: &mut Output<'_>) -> Run {
    let mut run = out.new_run();
    run.agent.name = Some("actf-agent".to_owned());
    run
}

fn trajectory(node: Node<'_>, out: &mut Output<'_>) -> Option<Trajectory> {
    let mut extra = Fields::new();
    let keys = ["schema_version", "steps", "started_at", "finished_at", "system_prompt", "tools", "_storyline"];
    let [version, steps, started, finished, system_prompt, tools, _] =
        node.split(keys, |key, value| extra.keep_node(key, value));
    if let Some(other) = version.scalar().filter(|version| *version != VERSION) {
        out.error(version, format_args!("unsupported {}; skipped the attempt", unsupported(other)));
        return None;
    }
    if steps.kind() != Kind::Array {
        out.error(steps.or(node), "not an ACTF trajectory: it needs a `steps` array; skipped");
        return None;
    }
    let mut read = Trajectory::new(new_run(out));
    read.run.started_at = time(started, "started_at", &mut extra, out);
    read.run.finished_at = time(finished, "finished_at", &mut extra, out);
    read.run.agent.tools = (!tools.is_blank()).then(|| tools.to_json());
    read.run.extra = extra;
    read.steps.reserve_exact(room_for(steps));
    let (mut prompts, mut calls) = (Prompts::default(), CallIndex::default());
    for node in steps.items() {
        if node.kind() == Kind::Object {
            let run_prompt = read.steps.is_empty().then_some(system_prompt);
            step(node, run_prompt, &mut read.steps, &mut prompts, &mut calls, out);
        } else {
            out.error(node, "a step is not an object; skipped");
        }
    }
    if steps.is_empty() {
        out.warn(steps, "the trajectory has no step");
    }
    if !system_prompt.is_blank() && steps.items().next().is_none_or(|first| !first.get("system_prompt").is_blank()) {
        read.run.extra.keep_node("system_prompt", system_prompt);
    }
    settle_ids(&mut read.steps, steps, out);
    Some(read)
}

fn step<'a>(
    node: Node<'a>,
    run_prompt: Option<Node<'a>>,
    steps: &mut Vec<Step>,
    prompts: &mut Prompts<'a>,
    calls: &mut CallIndex,
    out: &mut Output<'_>,
) {
    let mut step = Step::new(Speaker::Agent, String::new());
    let own_keys = [
        "step_id",
        "assistant_content",
        "metric",
        "system_prompt",
        "user_content",
        "tools",
        "observation",
        "started_at",
        "finished_at",
        "extra",
    ];
    let [id, reply, metric, system, user, tools, observed, started, finished, extra] =
        node.split(own_keys, |key, value| step.extra.keep_node(key, value));
    let [content, reasoning, in_reply] =
        reply.split(["content", "reasoning_content", "tool_calls"], |key, value| step.extra.keep_node(key, value));
    let [model, copied] = extra.split(["model_name", "is_copied_context"], |key, value| step.extra.keep(key, value));
    if extra.kind() != Kind::Object {
        absorb(&mut step.extra, extra);
    }
    restore_identity(&mut step);
    if reply.kind() != Kind::Object || id.is_null() {
        out.warn(node, "a step needs a `step_id` and an `assistant_content` object");
    }
    step.step_id = out.count(id).map_or(steps.len() as i64 + 1, |id| id as i64);
    step.message = if reply.kind() == Kind::Object { content } else { reply }.into();
    step.reasoning = out.text(reasoning);
    (step.model_name, step.is_copied) = (out.text(model), out.flag(copied).unwrap_or(false));
    step.llm_call_count = Some(1);
    step.timestamp = time(started, "started_at", &mut step.extra, out);
    step.finished_at = time(finished, "finished_at", &mut step.extra, out);
    prompts.attach(&mut step, [run_prompt.filter(|_| system.is_blank()).unwrap_or(system), user]);

    let keys =
        ["prompt_tokens_len", "completion_tokens_len", "cache_read_tokens_len", "cost_usd", "llm_infer_ms", "ttft_ms"];
    let [prompt, completion, cached, cost, latency, ttft] =
        metric.split(keys, |key, value| step.metrics.keep_node(key, value));
    if metric.kind() != Kind::Object && !metric.is_blank() {
        out.warn(metric, "`metric` is not an object; it is kept as extra data");
        step.extra.keep_node("metric", metric);
    }
    (step.usage.prompt_tokens, step.usage.completion_tokens) = (out.count(prompt), out.count(completion));
    (step.usage.cached_tokens, step.usage.cost_usd) = (out.count(cached), out.number(cost));
    (step.latency_ms, step.ttft_ms) = (out.number(latency), out.number(ttft));

    if !tools.is_blank() && !in_reply.is_blank() && !tools.same_as(in_reply) {
        out.warn(in_reply, "the step's two lists of calls differ; `tools` is used");
        step.extra.keep_node("tool_calls", in_reply);
    }
    let made = chosen_calls(tools, in_reply);
    step.tool_calls.reserve_exact(room_for(made));
    step.tool_calls.extend(list(made, out).enumerate().map(|(index, node)| call(node, step.step_id, index)));
    if let [only] = step.tool_calls.as_mut_slice() {
        only.duration_ms = only.duration_ms.or(metric.get("env_action_ms").as_f64());
    } else if super::strict::repeated_call(made, step.step_id).is_some() {
        out.warn(made, "a call id repeats within the step");
    }
    if step.usage.is_empty() {
        Lacking::only(Fact::Usage).report(metric.entries(), out);
    }
    Lacking::in_step(&step).report(node.entries().filter(|(key, _)| !own_keys.contains(key)), out);
    steps.push(step);
    for node in list(observed, out) {
        calls.attach(steps, observation(node), node, out);
    }
    // A command's output is in the call too, and counts only if no observation repeats it.
    let Some(step) = steps.last_mut() else { return };
    for (call, node) in step.tool_calls.iter_mut().zip(made.items()).filter(|(call, _)| call.results.is_empty()) {
        if !node.get("aggregated_output").is_null() {
            answer(&mut call.results, observation(node));
        }
    }
}

pub(super) fn call_id(call: Node<'_>, step_id: i64, index: usize) -> String {
    call.get("id").scalar().filter(|id| !id.trim().is_empty()).map_or_else(|| made_up_id(step_id, index), str::to_owned)
}

pub(super) fn call(node: Node<'_>, step_id: i64, index: usize) -> ToolCall {
    let mut rest = Fields::new();
    let keys = [
        "type",
        "id",
        "name",
        "input",
        "arguments",
        "function",
        "command",
        "status",
        "exit_code",
        "aggregated_output",
        "duration_ms",
        "extra",
    ];
    let [kind, _, name, input, given, function, command, status, exit_code, _, duration, extra] =
        node.split(keys, |key, value| rest.keep_node(key, value));
    let name =
        [name, function.get("name"), kind].into_iter().find_map(|name| name.scalar().filter(|name| !name.is_empty()));
    let mut call = ToolCall::new(call_id(node, step_id, index), name.unwrap_or_default(), Json::NULL);
    call.duration_ms = duration.as_f64();
    call.arguments = if input.exists() {
        input.to_json()
    } else if given.exists() || function.get("arguments").exists() {
        arguments(given.or(function.get("arguments")))
    } else {
        let wanted = |key: &str| {
            if command.exists() { key == "command" } else { !matches!(key, "type" | "id" | "status" | "exit_code") }
        };
        let mut gathered = Fields::new();
        node.entries().filter(|(key, _)| wanted(key)).for_each(|(key, value)| gathered.keep(key, value));
        if !command.exists() {
            rest = Fields::new();
        }
        if node.kind() == Kind::Object { gathered.into() } else { node.to_json() }
    };
    call.extra = rest;
    absorb(&mut call.extra, extra);
    call.extra.keep_node("status", status);
    call.extra.keep_node("exit_code", exit_code);
    if kind.as_str() != Some("tool_use") {
        call.extra.keep_node("type", kind);
    }
    call
}

fn observation(node: Node<'_>) -> ToolResult {
    let mut result = ToolResult::default();
    let keys = [
        "tool_use_id",
        "type",
        "content",
        "is_error",
        "id",
        "toolCallId",
        "aggregated_output",
        "isError",
        "role",
        "command",
        "extra",
    ];
    let [use_id, _, content, _, id, call_id, aggregated, _, _, command, extra] =
        node.split(keys, |key, value| result.extra.keep_node(key, value));
    absorb(&mut result.extra, extra);
    result.tool_call_id =
        [use_id, id, call_id].into_iter().find_map(|id| id.scalar().filter(|id| !id.is_empty())).map(str::to_owned);
    if result.tool_call_id.is_none() {
        result.extra.keep_node("command", command);
    }
    if !aggregated.is_null() && !content.same_as(aggregated) {
        result.extra.keep_node("content", content);
    }
    result.content = if node.kind() == Kind::Object { aggregated.or(content) } else { node }.into();
    result.is_error = failure(node);
    result
}
