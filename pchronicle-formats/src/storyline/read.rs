use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Fields, Kind, Node};
use pchronicle_core::model::{Link, Relation, Run, Speaker, Step, Target, Timestamp, ToolCall, Trajectory};

use super::{VERSION, unsupported};
use crate::atif::observation;
use crate::calls::{CallIndex, failure, list, made_up_id, room_for, settle_ids};
use crate::facts::{self, LEFTOVERS, absorb};
use crate::family::{Prompts, restore_identity};
use crate::unread::{Fact, Lacking};

/// Picks an object's keys. The format is closed, so any other is reported, and then kept all the same.
fn closed<'a, const N: usize>(
    node: Node<'a>,
    keys: [&str; N],
    extra: &mut Fields,
    out: &mut Output<'_>,
) -> [Node<'a>; N] {
    node.split(keys, |key, value| {
        out.warn(value, format_args!("the key `{key}` is not part of {VERSION}; it is kept as extra data"));
        extra.keep_node(key, value);
    })
}

fn time(node: Node<'_>, key: &str, extra: &mut Fields, out: &mut Output<'_>) -> Option<Timestamp> {
    out.time(node).or_else(|| {
        extra.keep_node(key, node);
        None
    })
}

pub(super) fn document(root: Node<'_>, out: &mut Output<'_>) -> Option<Trajectory> {
    let [version, turns] = root.pick(["schema_version", "turns"]);
    if let Some(other) = version.scalar().filter(|version| *version != VERSION) {
        out.error(version, format_args!("unsupported {}; skipped the document", unsupported(other)));
        return None;
    }
    if turns.kind() != Kind::Array {
        out.error(turns.or(root), "not a Storyline document: it needs a `turns` array; skipped");
        return None;
    }
    let mut run = out.new_run();
    let keys = [
        "schema_version",
        "turns",
        "session",
        "agent",
        "trajectory",
        "run",
        "attempt_id",
        "origin",
        "parent",
        "children",
        "task",
        "prompt",
        "started_at",
        "finished_at",
        "notes",
        "continued_trajectory_ref",
        "final_metrics",
        "extra",
        "meta",
        LEFTOVERS,
        "unknown_key_counts",
    ];
    let [
        _,
        _,
        session,
        agent,
        id,
        job,
        attempt,
        origin,
        parent,
        children,
        task,
        prompt,
        started,
        finished,
        notes,
        continued,
        totals,
        extra,
        meta,
        unknown,
        _,
    ] = closed(root, keys, &mut run.extra, out);
    (run.session_id, run.trajectory_id) = (out.text(session), out.text(id));
    (run.attempt_id, run.notes) = (out.text(attempt), out.text(notes));
    if run.session_id.is_none() {
        out.missing(Severity::Warning, root, "session", "the document has no session");
    }
    run.started_at = time(started, "started_at", &mut run.extra, out);
    run.finished_at = time(finished, "finished_at", &mut run.extra, out);
    read_task(&mut run, task, out);
    absorb(&mut run.extra, extra);
    for (key, value) in [("origin", origin), ("final_metrics", totals), ("meta", meta), (LEFTOVERS, unknown)] {
        run.extra.keep_node(key, value);
    }
    // From rows, `run` is a job, which is no task.
    match origin.get("format").as_str() {
        Some("openai-msg") => run.extra.keep_node("job_id", job),
        _ => run.task_id = out.text(job).map(|text| facts::task_id(job).unwrap_or(text)),
    }
    let stated = (run.outcome.take(), run.reward.take());
    facts::read(&mut run, extra);
    (run.outcome, run.reward) = (run.outcome.take().or(stated.0), run.reward.or(stated.1));
    for data in [totals.get("extra"), totals] {
        facts::read(&mut run, data);
    }
    read_agent(&mut run, agent, out);

    let mut read = Trajectory::new(run);
    read.steps.reserve_exact(room_for(turns));
    let mut reader =
        Turns { default_prompt: prompt, prompts: Prompts::default(), calls: CallIndex::default(), refs: Vec::new() };
    for turn in turns.items() {
        match turn.kind() {
            Kind::Object => reader.turn(turn, &mut read, out),
            _ => out.error(turn, "a turn is not an object; skipped"),
        }
    }
    if read.steps.iter().all(|step| step.is_copied) {
        read.run.extra.keep_node("prompt", prompt);
    }
    settle_ids(&mut read.steps, turns, out);

    let links = &mut read.run.links;
    links.names.extend(read.run.trajectory_id.clone().or(read.run.session_id.clone()));
    let [parent_id, call, turn, relation] = closed(parent, ["psid", "scid", "ptid", "rel"], &mut read.run.extra, out);
    if let Some(parent_id) = out.text(parent_id) {
        let known = relation.as_str().and_then(|name| name.parse().ok());
        if known.is_none() && relation.as_str() != Some("spawn") {
            read.run.extra.keep_node("parent_relation", relation);
        }
        links.parent = Some(
            Link::new(Target::Name(parent_id), known.unwrap_or(Relation::Subagent)).at(turn.as_i64(), out.text(call)),
        );
    }
    for (reference, step, call) in reader.refs {
        let [id, path] = reference.pick(["trajectory_id", "trajectory_path"]);
        let targets = out.text(id).map(Target::Name).into_iter().chain(out.text(path).map(Target::Path));
        links.children.extend(
            targets
                .map(|target| Link::new(target, Relation::Subagent).at(Some(read.steps[step].step_id), call.clone())),
        );
    }
    let mentioned: std::collections::HashSet<_> = links.children.iter().map(|link| link.target.clone()).collect();
    let listed = children
        .items()
        .filter_map(|child| out.text(child))
        .map(Target::Name)
        .filter(|child| !mentioned.contains(child));
    links.children.extend(listed.map(|child| Link::new(child, Relation::Subagent)));
    let last = read.steps.last().map(|step| step.step_id);
    links
        .children
        .extend(out.text(continued).map(|path| Link::new(Target::Path(path), Relation::Continuation).at(last, None)));
    // A parent's totals may include its children, which are documents of their own and are counted there.
    if children.is_blank() {
        crate::atif::totals::apply(totals, &mut read, &[], out);
    }
    let free = extra.entries().chain(totals.entries()).chain(task.get("result").entries());
    let lacking = Lacking::in_run(&read).figures();
    if read.run.links.children.is_empty() { lacking } else { lacking.without(Fact::Usage) }.report(free, out);
    Some(read)
}

/// The verdicts go under the names that ACTF's reader gives them.
fn read_task(run: &mut Run, task: Node<'_>, out: &mut Output<'_>) {
    let [env, llm, result] = closed(task, ["env", "llm", "result"], &mut run.extra, out);
    run.extra.keep_node("env", env);
    absorb(&mut run.extra, llm);
    absorb(&mut run.extra, result);
    let [correct, status, score] = result.pick(["correct", "status", "score"]);
    run.outcome = out.flag(correct).map(facts::verdict).or_else(|| out.text(status));
    run.reward = facts::reward(score);
    facts::doubt_reward(run, result, out);
}

fn read_agent(run: &mut Run, node: Node<'_>, out: &mut Output<'_>) {
    let agent = &mut run.agent;
    let [id, name, version, model, tools, extra] =
        closed(node, ["id", "name", "ver", "model", "tools", "extra"], &mut agent.extra, out);
    absorb(&mut agent.extra, extra);
    (agent.name, agent.version, agent.model_name) = (out.text(id.or(name)), out.text(version), out.text(model));
    agent.tools = (!tools.is_blank()).then(|| tools.to_json());
    if name.scalar() != agent.name.as_deref() {
        agent.extra.keep_node("display_name", name);
    }
}

struct Turns<'a> {
    default_prompt: Node<'a>,
    prompts: Prompts<'a>,
    calls: CallIndex,
    /// References to subagents, with the position of their step and their call.
    refs: Vec<(Node<'a>, usize, Option<String>)>,
}

impl<'a> Turns<'a> {
    fn turn(&mut self, node: Node<'a>, read: &mut Trajectory, out: &mut Output<'_>) {
        let mut step = Step::default();
        let keys = [
            "id",
            "src",
            "msg",
            "ts",
            "kind",
            "model",
            "tool_calls",
            "observation",
            "metrics",
            "nllm",
            "reason",
            "finished_at",
            "effort",
            "extra",
            "copied",
            "latency_ms",
            "ttft_ms",
            "env",
            "prompt",
        ];
        let [
            id,
            source,
            message,
            started,
            kind,
            model,
            calls,
            observed,
            metrics,
            count,
            reason,
            finished,
            effort,
            extra,
            copied,
            latency,
            ttft,
            env,
            prompt,
        ] = closed(node, keys, &mut step.extra, out);
        absorb(&mut step.extra, extra);
        restore_identity(&mut step);
        step.step_id = id.as_i64().unwrap_or_else(|| {
            out.missing(Severity::Warning, node, "id", "the turn has no whole number for an id; numbered by position");
            read.steps.len() as i64 + 1
        });
        step.source =
            crate::openai::role_named(source).unwrap_or(if calls.is_blank() { Speaker::User } else { Speaker::Agent });
        if source.as_str() != Some(step.source.as_str()) {
            out.info(source.or(node), format_args!("read the source {source} as {}", step.source.as_str()));
            step.extra.keep_node("src", source);
        }
        if kind.as_str() != Some(super::write::default_kind(step.source, !calls.is_blank())) {
            step.extra.keep_node("kind", kind);
        }
        step.extra.keep_node("env", env);
        step.message = message.into();
        step.timestamp = time(started, "ts", &mut step.extra, out);
        step.finished_at = time(finished, "finished_at", &mut step.extra, out);
        step.model_name = out.text(model);
        step.reasoning = out.text(reason);
        step.reasoning_effort = (!effort.is_null()).then(|| effort.to_json());
        (step.llm_call_count, step.is_copied) = (out.count(count), out.flag(copied).unwrap_or(false));
        observation::metrics(metrics, &mut step, out);
        (step.latency_ms, step.ttft_ms) = (step.latency_ms.or(out.number(latency)), step.ttft_ms.or(out.number(ttft)));
        if !step.is_copied || !prompt.is_null() {
            self.prompts.attach(&mut step, prompt.or(self.default_prompt).pick(["system", "user"]));
        }

        let (mut inline, mut responses) = (Vec::new(), Vec::new());
        step.tool_calls.reserve_exact(room_for(calls));
        for (index, node) in list(calls, out).enumerate() {
            let mut call = ToolCall::default();
            let keys = ["tcid", "fn", "args", "result", "duration_ms", "kind", "response", "extra"];
            let [id, name, arguments, result, duration, kind, response, extra] =
                closed(node, keys, &mut call.extra, out);
            if id.is_blank() || name.is_blank() {
                out.warn(node, "a call lacks its `tcid` or its `fn`");
            }
            call.tool_call_id = out.text(id).unwrap_or_else(|| made_up_id(step.step_id, index));
            call.function_name = out.text(name).unwrap_or_default();
            call.arguments = arguments.to_json();
            call.duration_ms = extra.get("duration_ms").as_f64().or(out.number(duration));
            absorb(&mut call.extra, extra);
            absorb(&mut call.extra, response);
            call.extra.keep_node("type", kind);
            inline.extend((!result.is_null()).then_some((index, result)));
            responses.extend((!response.is_null()).then_some((index, response)));
            step.tool_calls.push(call);
        }
        let at = read.steps.len();
        read.steps.push(step);
        let refs = observation::read(observed, &mut read.steps, &mut self.calls, out);
        self.refs.extend(refs.into_iter().map(|(reference, call)| (reference, at, call)));
        observation::inline_results(inline, &mut read.steps);
        for (index, response) in responses {
            for result in &mut read.steps[at].tool_calls[index].results {
                result.is_error = result.is_error.or_else(|| failure(response));
            }
        }
    }
}
