use std::collections::HashMap;

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::{Link, Relation, Run, Speaker, Step, Target, ToolCall, Trajectory};

use super::{minor_version, observation, unsupported};
use crate::calls::{CallIndex, arguments, list, made_up_id, room_for, settle_ids};
use crate::facts::{self, absorb};
use crate::family::restore_identity;
use crate::unread::{Fact, Lacking};

/// Session ids get names of their own, since from v1.7 they resolve nothing.
pub(super) const SESSION_NAME: &str = "atif-session:";

/// The runs of one record: the root, then its embedded children, depth first.
pub(super) fn document(root: Node<'_>, out: &mut Output<'_>) -> Vec<Trajectory> {
    let mut runs = Vec::new();
    let mut reader = Reader { runs: &mut runs, carrier: root.get("_storyline") };
    reader.trajectory(root, "", None, out);
    runs
}

struct Reader<'a, 'r> {
    runs: &'r mut Vec<Trajectory>,
    carrier: Node<'a>,
}

impl Reader<'_, '_> {
    fn trajectory(
        &mut self,
        node: Node<'_>,
        pointer: &str,
        parent: Option<(Link, Option<String>)>,
        out: &mut Output<'_>,
    ) {
        let mut others = Vec::new();
        let keys = [
            "schema_version",
            "session_id",
            "trajectory_id",
            "agent",
            "steps",
            "notes",
            "final_metrics",
            "continued_trajectory_ref",
            "subagent_trajectories",
            "extra",
            "_storyline",
        ];
        let [version, session, id, agent, steps, notes, totals, continued, children, extra, _] =
            node.split(keys, |key, value| others.push((key, value)));
        if !readable(node, version, steps, out) {
            return;
        }
        let mut run = out.new_run();
        absorb(&mut run.extra, extra);
        others.iter().for_each(|(key, value)| run.extra.keep_node(key, *value));
        run.extra.keep_node("final_metrics", totals);
        facts::attach_leftovers(&mut run, self.carrier, pointer);
        (run.session_id, run.trajectory_id, run.notes) = (out.text(session), out.text(id), out.text(notes));
        match parent {
            Some((link, inherited)) => (run.links.parent, run.session_id) = (Some(link), run.session_id.or(inherited)),
            None => {
                run.links.names.extend(run.trajectory_id.clone());
                run.links.names.extend(run.session_id.as_ref().map(|session| format!("{SESSION_NAME}{session}")));
            }
        }
        read_agent(&mut run, node, agent, out);
        for data in [extra, totals.get("extra"), totals].into_iter().chain((!others.is_empty()).then_some(node)) {
            facts::read(&mut run, data);
        }
        facts::doubt_reward(&run, extra, out);

        let (mut read, mut calls, mut refs) = (Vec::with_capacity(steps.len()), CallIndex::default(), Vec::new());
        for step in steps.items() {
            let mentioned = read_step(step, &mut read, &mut calls, out);
            refs.extend(mentioned.into_iter().map(|(reference, call)| (reference, read.len() - 1, call)));
        }
        settle_ids(&mut read, steps, out);

        let children: Vec<_> = list(children, out).collect();
        let mut spawns: HashMap<_, _> =
            children.iter().filter_map(|child| Some((child.get("trajectory_id").scalar()?, None))).collect();
        for (reference, step, call) in refs {
            let link = |target| Link::new(target, Relation::Subagent).at(Some(read[step].step_id), call.clone());
            let [id, path, session] = reference.pick(["trajectory_id", "trajectory_path", "session_id"]);
            if let Some(spawn) = id.scalar().and_then(|id| spawns.get_mut(id)) {
                spawn.get_or_insert_with(|| link(Target::Index(run.index)));
                continue;
            }
            let by_session =
                minor_version(version).is_none_or(|minor| minor < 7) && session.scalar() != run.session_id.as_deref();
            let session = session.scalar().filter(|_| by_session).map(|session| format!("{SESSION_NAME}{session}"));
            let names = id.scalar().map(str::to_owned).into_iter().chain(session).map(Target::Name);
            run.links.children.extend(out.text(path).map(Target::Path).into_iter().chain(names).map(link));
        }
        if let Some(path) = out.text(continued) {
            let last = read.last().map(|step| step.step_id);
            run.links.children.push(Link::new(Target::Path(path), Relation::Continuation).at(last, None));
        }

        let (index, session) = (run.index, run.session_id.clone());
        let mut trajectory = Trajectory::new(run);
        trajectory.steps = read;
        let at = self.runs.len();
        self.runs.push(trajectory);
        for (position, child) in children.into_iter().enumerate() {
            let spawn = child.get("trajectory_id").scalar().and_then(|id| spawns.get(id)?.clone());
            let link = spawn.unwrap_or_else(|| Link::new(Target::Index(index), Relation::Subagent));
            self.trajectory(
                child,
                &format!("{pointer}/subagent_trajectories/{position}"),
                Some((link, session.clone())),
                out,
            );
        }
        let (own, subagents) = self.runs[at..].split_at_mut(1);
        super::totals::apply(totals, &mut own[0], subagents, out);
        let lacking = Lacking::in_run(&own[0]);
        lacking.report(others, out);
        let lacking = if subagents.is_empty() { lacking } else { lacking.without(Fact::Usage) };
        lacking.figures().report(extra.entries().chain(totals.entries()), out);
    }
}

fn readable(node: Node<'_>, version: Node<'_>, steps: Node<'_>, out: &mut Output<'_>) -> bool {
    let foreign = version.as_str().filter(|name| minor_version(version).is_none() && name.contains(['-', '_', '/']));
    if let Some(version_name) = foreign {
        out.error(version, format_args!("unsupported {}; skipped the trajectory", unsupported(version_name)));
    } else if steps.kind() != Kind::Array {
        out.error(steps.or(node), "not an ATIF trajectory: it needs a `steps` array; skipped");
    } else if let Some(step) = steps.items().find(|step| step.kind() != Kind::Object) {
        out.error(step, "a step is not an object; skipped the trajectory");
    } else {
        match minor_version(version) {
            None => {
                out.missing(Severity::Warning, node, "schema_version", "no known version is stated; read as ATIF-v1.8")
            }
            Some(9..) => out.info(version, format_args!("read {version} as ATIF-v1.8")),
            Some(_) => {}
        }
        return true;
    }
    false
}

fn read_agent(run: &mut Run, root: Node<'_>, node: Node<'_>, out: &mut Output<'_>) {
    let agent = &mut run.agent;
    let keys = ["name", "version", "model_name", "model", "tool_definitions", "extra"];
    let [name, version, model_name, model, tools, extra] =
        node.split(keys, |key, value| agent.extra.keep_node(key, value));
    absorb(&mut agent.extra, extra);
    agent.name = out.text(if node.kind() == Kind::Object { name } else { node });
    agent.version = out.text(version);
    agent.model_name = out.text(model_name.or(model));
    agent.tools = (!tools.is_blank()).then(|| tools.to_json());
    if model_name.exists() {
        agent.extra.keep_node("model", model);
    }
    if agent.name.is_none() {
        out.missing(Severity::Warning, root, "agent", "the agent has no name");
    }
}

fn read_step<'a>(
    node: Node<'a>,
    steps: &mut Vec<Step>,
    calls: &mut CallIndex,
    out: &mut Output<'_>,
) -> observation::Refs<'a> {
    let (mut step, mut others) = (Step::default(), Vec::new());
    let keys = [
        "step_id",
        "timestamp",
        "source",
        "message",
        "model_name",
        "tool_calls",
        "observation",
        "metrics",
        "reasoning_content",
        "reasoning_effort",
        "llm_call_count",
        "is_copied_context",
        "extra",
    ];
    let [id, time, source, message, model, tool_calls, observed, metrics, reasoning, effort, count, copied, extra] =
        node.split(keys, |key, value| others.push((key, value)));
    others.iter().for_each(|(key, value)| step.extra.keep_node(key, *value));
    absorb(&mut step.extra, extra);
    restore_identity(&mut step);
    step.step_id = out.count(id).map_or_else(|| steps.len() as i64 + 1, |id| id as i64);
    if id.is_null() {
        out.missing(Severity::Warning, node, "step_id", "the step has no id; numbered by position");
    }
    step.source = match source.as_str() {
        Some("agent") => Speaker::Agent,
        Some("user") => Speaker::User,
        Some("system") => Speaker::System,
        _ => {
            let role = crate::openai::role_named(source).unwrap_or(if tool_calls.or(metrics).is_null() {
                Speaker::User
            } else {
                Speaker::Agent
            });
            out.missing(
                Severity::Warning,
                node,
                "source",
                format_args!("{source} is not a known source; read as {}", role.as_str()),
            );
            step.extra.keep_node("source", source);
            role
        }
    };
    step.timestamp = out.time(time);
    if step.timestamp.is_none() {
        step.extra.keep_node("timestamp", time);
    }
    step.message = message.into();
    step.model_name = out.text(model);
    step.reasoning = out.text(reasoning);
    step.reasoning_effort = (!effort.is_null()).then(|| effort.to_json());
    step.llm_call_count = out.count(count);
    step.is_copied = out.flag(copied).unwrap_or(false);
    observation::metrics(metrics, &mut step, out);

    let mut inline = Vec::new();
    step.tool_calls.reserve_exact(room_for(tool_calls));
    for (index, call) in list(tool_calls, out).enumerate() {
        let (call, result) = read_call(call, step.step_id, index, out);
        inline.extend((!result.is_null()).then_some((index, result)));
        step.tool_calls.push(call);
    }
    Lacking::in_step(&step).report(others, out);
    if step.usage.is_empty() && step.source == Speaker::Agent {
        Lacking::only(Fact::Usage).report(extra.entries(), out);
    }
    steps.push(step);
    let refs = observation::read(observed, steps, calls, out);
    observation::inline_results(inline, steps);
    refs
}

/// A call, and the `result` that some exporters put inside it.
fn read_call<'a>(node: Node<'a>, step_id: i64, index: usize, out: &mut Output<'_>) -> (ToolCall, Node<'a>) {
    let mut call = ToolCall::default();
    let [mut id, mut name, mut given, result, extra] = node
        .split(["tool_call_id", "function_name", "arguments", "result", "extra"], |key, value| {
            call.extra.keep_node(key, value)
        });
    if id.is_null() || name.is_null() {
        let [id_alias, name_alias, function] = node.pick(["id", "name", "function"]);
        (id, name, given) =
            (id.or(id_alias), name.or(name_alias).or(function.get("name")), given.or(function.get("arguments")));
        if id.is_null() || name.is_null() {
            out.warn(node, "a call lacks its `tool_call_id` or its `function_name`");
        }
        if node.kind() != Kind::Object {
            given = node;
        }
    }
    call.tool_call_id = out.text(id).unwrap_or_else(|| made_up_id(step_id, index));
    call.function_name = out.text(name).unwrap_or_default();
    call.arguments = arguments(given);
    if extra.exists() || !call.extra.is_empty() {
        call.duration_ms = extra.get("duration_ms").or(node.get("duration_ms")).as_f64();
        absorb(&mut call.extra, extra);
    }
    (call, result)
}
