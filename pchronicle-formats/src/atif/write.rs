use std::collections::{HashMap, HashSet};

use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{
    Content, Link, Relation, Run, Speaker, Step, Target, ToolCall, ToolResult, Trajectory, Usage,
};

use super::observation::{REFS, TOKEN_ARRAYS};
use super::strict;
use crate::facts::{self, is_integer, take_if};
use crate::family::{self, CallIds, Family};
use crate::media::{self, Part};

/// Deeper children become documents of their own, which keeps the output within readers' limits.
const MAX_NESTING: usize = 16;

pub(super) fn documents(runs: &[Trajectory], out: &mut Encoder<'_>) {
    let family = Family::of(runs, out);
    let embedded = |link: &Link| link.relation == Relation::Subagent && matches!(link.target, Target::Index(_));
    let mut roots: Vec<_> =
        (0..runs.len()).rev().filter(|&at| !family.parents[at].as_ref().is_some_and(embedded)).collect();
    while let Some(root) = roots.pop() {
        let document = Nest { runs, family: &family, roots: &mut roots }.trajectory(root, 0, out);
        out.record(document);
    }
}

struct Nest<'a> {
    runs: &'a [Trajectory],
    family: &'a Family,
    roots: &'a mut Vec<usize>,
}

/// References to subagents that are still to be written, by the id of their step.
type Spawns<'a> = HashMap<i64, Vec<(Option<&'a str>, &'static str, &'a str)>>;

impl<'a> Nest<'a> {
    fn trajectory(&mut self, at: usize, depth: usize, out: &mut Encoder<'_>) -> Json {
        let (trajectory, family) = (&self.runs[at], self.family);
        let run = &trajectory.run;
        let subagents: Vec<_> = family.children[at]
            .iter()
            .copied()
            .filter(|&child| family.parents[child].as_ref().is_some_and(|link| link.relation == Relation::Subagent))
            .collect();
        let mut spawns = self.spawns(at, &subagents, out);
        let steps = family::with_prompts(&trajectory.steps);
        let mut written = Vec::with_capacity(steps.len());
        for (step, id) in steps.iter().zip(1..) {
            let own = matches!(step, std::borrow::Cow::Borrowed(_));
            let spawned = own.then(|| spawns.remove(&step.step_id)).flatten().unwrap_or_default();
            written.push(StepWriter { run, out, spawned }.step(step, id, own));
        }

        let mut extra = facts::extra(trajectory, Run::default());
        extra.keep_some("attempt_id", run.attempt_id.as_ref());
        let times = || trajectory.steps.iter().flat_map(|step| step.timestamp);
        extra.keep_some("started_at", run.started_at.filter(|time| times().min() != Some(*time)));
        extra.keep_some("finished_at", run.finished_at.filter(|time| times().max() != Some(*time)));
        if let Some((id, link)) = family.parent(at).filter(|_| depth == 0) {
            facts::write_parent(&mut extra, id, link);
        }
        let totals = take_if(&mut extra, "final_metrics", |totals| strict::FINAL_METRICS.fits(totals));

        let mut document = Fields::new();
        document.keep("schema_version", Json::of("ATIF-v1.8"));
        document.keep_some("session_id", run.session_id.as_ref());
        let named = depth > 0
            || run.trajectory_id.is_some()
            || run.run_id.is_some()
            || run.session_id.is_none()
            || !family.children[at].is_empty();
        document.keep_some("trajectory_id", named.then(|| &family.ids[at]));
        document.keep("agent", agent(run, out));
        document.keep("steps", Json::array(&written));
        document.keep_some("notes", run.notes.as_ref());
        document.keep("final_metrics", totals.unwrap_or_else(|| final_metrics(trajectory, written.len())));
        document.keep_some("continued_trajectory_ref", crate::atif::continuation(run));
        if depth == MAX_NESTING {
            self.roots.extend(subagents.iter().rev());
        } else if !subagents.is_empty() {
            document.keep(
                "subagent_trajectories",
                Json::array(subagents.into_iter().map(|child| self.trajectory(child, depth + 1, out))),
            );
        }
        document.keep_some("extra", extra.non_empty());
        document.into()
    }

    fn spawns(&self, at: usize, subagents: &[usize], out: &mut Encoder<'_>) -> Spawns<'a> {
        let (run, family) = (&self.runs[at].run, self.family);
        let here: HashSet<_> = subagents.iter().flat_map(|&child| &self.runs[child].run.links.names).collect();
        let embedded = subagents
            .iter()
            .filter_map(|&child| Some((family.parents[child].as_ref()?, "trajectory_id", family.ids[child].as_str())));
        let elsewhere =
            run.links.children.iter().filter(|link| link.relation == Relation::Subagent).filter_map(|link| match &link
                .target
            {
                Target::Path(path) => Some((link, "trajectory_path", path.as_str())),
                Target::Name(name) if !here.contains(name) && !super::is_session_name(name) => {
                    Some((link, "trajectory_id", name.as_str()))
                }
                _ => None,
            });
        let mut spawns = Spawns::new();
        for (link, key, id) in embedded.chain(elsewhere) {
            match link.step_id {
                Some(step) => spawns.entry(step).or_default().push((link.tool_call_id.as_deref(), key, id)),
                None if matches!(link.target, Target::Index(_)) => {}
                None => out.lose(run, "the link to a subagent in another file that no step started"),
            }
        }
        spawns
    }
}

fn agent(run: &Run, out: &mut Encoder<'_>) -> Json {
    let (mut agent, mut extra) = (Fields::new(), run.agent.extra.clone());
    for (key, value) in [("name", &run.agent.name), ("version", &run.agent.version)] {
        if value.is_none() {
            out.lose(run, &format!("the agent's {key} is not known: wrote \"unknown\""));
        }
        agent.keep(key, Json::of(value.as_deref().unwrap_or("unknown")));
    }
    agent.keep_some("model_name", run.agent.model_name.as_ref());
    if let Some(tools) = &run.agent.tools {
        let place = if strict::TOOLS.fits(tools.tree().root()) { &mut agent } else { &mut extra };
        place.keep("tool_definitions", tools.clone());
    }
    agent.keep_some("extra", extra.non_empty());
    agent.into()
}

fn final_metrics(trajectory: &Trajectory, steps: usize) -> Json {
    let mut usage = Usage::default();
    trajectory.steps.iter().filter(|step| !step.is_copied).for_each(|step| usage.add(&step.usage));
    let within = |count: Option<u64>| count.and_then(|count| i64::try_from(count).ok());
    let mut totals = Fields::new();
    totals.keep_some("total_prompt_tokens", within(usage.prompt_tokens));
    totals.keep_some("total_completion_tokens", within(usage.completion_tokens));
    totals.keep_some("total_cached_tokens", within(usage.cached_tokens));
    totals.keep_some("total_cost_usd", usage.cost_usd);
    totals.keep_some("total_steps", Some(steps));
    totals.into()
}

struct StepWriter<'a, 'e> {
    run: &'a Run,
    out: &'a mut Encoder<'e>,
    /// The step's subagents: the call, and the key and value of the reference.
    spawned: Vec<(Option<&'a str>, &'static str, &'a str)>,
}

impl StepWriter<'_, '_> {
    fn step(mut self, step: &Step, id: i64, own: bool) -> Json {
        let (mut fields, mut extra) = (Fields::new(), step.extra.clone());
        extra.keep_some("source_step_id", (own && step.step_id != id).then_some(step.step_id));
        extra.keep_some("finished_at", step.finished_at);
        fields.keep_some("step_id", Some(id));
        fields.keep_some("timestamp", step.timestamp);
        fields.keep("source", Json::of(step.source.as_str()));
        fields.keep("message", self.content(&step.message, "message", &mut extra));

        let by_agent = step.source == Speaker::Agent;
        let metrics = metrics(step);
        if !by_agent && (!step.tool_calls.is_empty() || !step.usage.is_empty()) {
            self.out.lose(self.run, "calls or tokens on a step that is not the agent's: moved to `extra`");
        }
        // Tokens and reasoning are worth more than a count of 0, which would forbid them.
        let contradicted =
            by_agent && step.llm_call_count == Some(0) && (metrics.is_some() || step.reasoning.is_some());
        if contradicted { &mut extra } else { &mut fields }.keep_some("llm_call_count", step.llm_call_count);
        let effort_fits =
            step.reasoning_effort.as_ref().is_some_and(|effort| strict::EFFORT.fits(effort.tree().root()));
        if by_agent && effort_fits { &mut fields } else { &mut extra }
            .keep_some("reasoning_effort", step.reasoning_effort.as_ref());
        let mut claimed = CallIds::default();
        let ids: Vec<_> =
            step.tool_calls.iter().map(|call| claimed.claim(&call.tool_call_id, self.run, self.out)).collect();
        let calls: Vec<_> = step.tool_calls.iter().zip(&ids).map(|(call, id)| self.call(call, id)).collect();
        let place = if by_agent { &mut fields } else { &mut extra };
        place.keep_some("model_name", step.model_name.as_ref());
        place.keep_some("reasoning_content", step.reasoning.as_ref());
        if !calls.is_empty() {
            place.keep("tool_calls", Json::array(calls));
        }
        place.keep_some("metrics", metrics);

        let results = self.results(step, &ids, by_agent);
        if !results.is_empty() {
            let mut observation = Fields::new();
            observation.keep("results", Json::array(results));
            fields.keep("observation", observation);
        }
        fields.keep_some("is_copied_context", step.is_copied.then_some(true));
        fields.keep_some("extra", extra.non_empty());
        fields.into()
    }

    fn call(&mut self, call: &ToolCall, id: &str) -> Json {
        let (mut fields, mut extra) = (Fields::new(), call.extra.clone());
        fields.keep("tool_call_id", Json::of(id));
        fields.keep("function_name", Json::of(&call.function_name));
        if call.arguments.is_object() {
            fields.keep("arguments", call.arguments.clone());
        } else {
            self.out.lose(self.run, "arguments that are not an object: wrapped as {\"input\": ...}");
            let mut wrapped = Fields::new();
            wrapped.keep("input", call.arguments.clone());
            fields.keep("arguments", wrapped);
        }
        if let Some(duration) = call.duration_ms {
            extra.set("duration_ms", Json::of(&duration));
        }
        fields.keep_some("extra", extra.non_empty());
        fields.into()
    }

    fn results(&mut self, step: &Step, ids: &[String], by_agent: bool) -> Vec<Json> {
        let linked =
            step.tool_calls.iter().zip(ids).flat_map(|(call, id)| {
                call.results.iter().map(move |result| (by_agent.then_some(id.as_str()), result))
            });
        let mut all: Vec<_> = linked
            .chain(step.results.iter().map(|result| (None, result)))
            .map(|(call, result)| self.result(call, result))
            .collect();
        for (call, key, id) in std::mem::take(&mut self.spawned) {
            let call = call.filter(|id| by_agent && ids.iter().any(|known| known == id));
            let at = all.iter().position(|(named, ..)| *named == call).unwrap_or_else(|| {
                all.push((call, Fields::new(), Vec::new()));
                all.len() - 1
            });
            let mut reference = Fields::new();
            reference.keep(key, Json::of(id));
            all[at].2.push(reference.into());
        }
        let finish = |(call, fields, refs): (Option<&str>, Fields, Vec<Json>)| {
            let mut result = Fields::new();
            result.keep_some("source_call_id", call);
            result.merge(&fields);
            if !refs.is_empty() {
                result.keep(REFS, Json::array(refs));
            }
            Json::from(result)
        };
        all.into_iter().map(finish).collect()
    }

    /// The call that a result answers, its other fields, and the references that it came with.
    fn result<'s>(&mut self, call: Option<&'s str>, result: &ToolResult) -> (Option<&'s str>, Fields, Vec<Json>) {
        let (mut fields, mut extra) = (Fields::new(), family::result_extra(result, call.is_some()));
        if call.is_none() && result.tool_call_id.is_some() {
            self.out.lose(self.run, "a result names a call that does not exist: its id was moved to `extra`");
        }
        let given =
            take_if(&mut extra, REFS, |refs| refs.kind() == Kind::Array && refs.items().all(strict::is_reference));
        let given = given.as_ref().map(Json::tree);
        let refs = given.iter().flat_map(|refs| refs.root().items()).map(|reference| {
            self.spawned.retain(|(_, key, id)| reference.get(key).as_str() != Some(id));
            reference.to_json()
        });
        let refs = refs.collect();
        fields.keep("content", self.content(&result.content, "content", &mut extra));
        fields.keep_some("extra", extra.non_empty());
        (call, fields, refs)
    }

    /// A string or ATIF parts. What they cannot express is kept whole in `extra`.
    fn content(&mut self, content: &Content, key: &str, extra: &mut Fields) -> Json {
        let Some(structured) = &content.structured else { return Json::of(&content.text) };
        let tree = structured.tree();
        let Some(parts) = media::parts(tree.root()) else {
            self.out.lose(self.run, "content that is neither text nor parts: written as text");
            if content.text != structured.as_json_text() {
                extra.keep(key, structured.clone());
            }
            return Json::of(&content.text);
        };
        if parts.iter().all(|(node, _)| strict::PART.fits(*node)) {
            return structured.clone();
        }
        extra.keep(key, structured.clone());
        let converted: Vec<_> = parts.iter().filter_map(|(node, part)| convert_part(*node, part)).collect();
        if converted.len() < parts.len() {
            self.out.lose(self.run, "inline media and parts of other types: moved to `extra`");
        }
        let only_text = converted.len() == parts.iter().filter(|(_, part)| matches!(part, Part::Text(_))).count();
        if only_text { Json::of(&content.text) } else { Json::array(converted) }
    }
}

fn convert_part(node: Node<'_>, part: &Part<'_>) -> Option<Json> {
    let mut fields = Fields::new();
    match part {
        _ if strict::PART.fits(node) => return Some(node.to_json()),
        Part::Text(text) => {
            fields.keep("type", Json::of("text"));
            fields.keep("text", Json::of(text));
        }
        Part::Image { location, media_type: Some(media_type) } if !location.starts_with("data:") => {
            let mut source = Fields::new();
            source.keep("media_type", Json::of(media_type));
            source.keep("path", Json::of(location));
            fields.keep("type", Json::of("image"));
            fields.keep("source", source);
        }
        _ => return None,
    }
    Some(fields.into())
}

fn metrics(step: &Step) -> Option<Fields> {
    let (mut metrics, mut extra) = (family::usage(step), step.metrics.clone());
    for key in TOKEN_ARRAYS {
        let fits = |item: Node<'_>| if key == "logprobs" { item.kind() == Kind::Number } else { is_integer(item) };
        metrics
            .keep_some(key, take_if(&mut extra, key, |array| array.kind() == Kind::Array && array.items().all(fits)));
    }
    for (key, value) in [("latency_ms", step.latency_ms), ("ttft_ms", step.ttft_ms)] {
        if let Some(value) = value {
            extra.set(key, Json::of(&value));
        }
    }
    metrics.keep_some("extra", extra.non_empty());
    (!metrics.is_empty()).then_some(metrics)
}
