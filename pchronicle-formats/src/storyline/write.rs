use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{Relation, Run, Speaker, Step, Target, ToolCall, ToolResult, Trajectory};

use super::{VERSION, strict};
use crate::atif::observation::REFS;
use crate::calls::ids_are_unique;
use crate::facts::{self, LEFTOVERS, is_flag, is_integer, is_text, take_if};
use crate::family::{self, CallIds, Family};
use crate::leftovers::key_counts;

/// A turn's kind when it states none.
pub(super) fn default_kind(source: Speaker, has_calls: bool) -> &'static str {
    match source {
        Speaker::System => "internal",
        Speaker::Agent if has_calls => "autonomous",
        _ => "dialogue",
    }
}

pub(super) fn documents(runs: &[Trajectory], out: &mut Encoder<'_>) {
    let family = Family::of(runs, out);
    for at in 0..runs.len() {
        let document = document(runs, &family, at, out);
        out.record(document);
    }
}

fn document(runs: &[Trajectory], family: &Family, at: usize, out: &mut Encoder<'_>) -> Json {
    let (trajectory, id) = (&runs[at], &family.ids[at]);
    let run = &trajectory.run;
    let mut known = Run::default();
    known.task_id.clone_from(&run.task_id);
    let mut extra = facts::extra(trajectory, known);
    let session = run.session_id.as_ref().filter(|session| !session.is_empty()).unwrap_or(id);

    let mut document = Fields::new();
    document.keep("schema_version", Json::of(VERSION));
    document.keep("session", Json::of(session));
    document.keep_some("trajectory", (id != session || run.trajectory_id.is_some()).then_some(id));
    document.keep_some("run", run.task_id.as_ref());
    document.keep_some("attempt_id", run.attempt_id.as_ref());
    document.keep_some("origin", origin(run, &mut extra));
    document.keep("agent", agent(run, out));
    if let Some((parent_id, link)) = family.parent(at) {
        let mut parent = Fields::new();
        parent.keep("psid", Json::of(parent_id));
        parent.keep_some("scid", link.tool_call_id.as_ref());
        parent.keep_some("ptid", link.step_id);
        parent.keep_some("rel", (link.relation != Relation::Subagent).then(|| link.relation.as_str()));
        document.keep("parent", parent);
    }
    let mut children: Vec<_> = family.children[at].iter().map(|&child| &family.ids[child]).collect();
    let mut listed: std::collections::HashSet<_> =
        family.children[at].iter().flat_map(|&child| &runs[child].run.links.names).collect();
    children.extend(run.links.children.iter().filter_map(|link| match &link.target {
        Target::Name(name) if !crate::atif::is_session_name(name) && listed.insert(name) => Some(name),
        _ => None,
    }));
    document.keep_some("children", (!children.is_empty()).then_some(children));
    document.keep_some("task", task(&mut extra).non_empty());
    document.keep_some("started_at", run.started_at);
    document.keep_some("finished_at", run.finished_at);

    let default_prompt =
        trajectory.steps.iter().filter(|step| !step.is_copied).map(prompt).find(|prompt| *prompt != ["", ""]);
    document.keep_some("prompt", default_prompt.map(|prompt| write_prompt(prompt, false)));
    let keep_ids = ids_are_unique(&trajectory.steps);
    let mut turns = Turns { run, out, ids: CallIds::default(), default_prompt: default_prompt.unwrap_or_default() };
    let turns = trajectory
        .steps
        .iter()
        .zip(1..)
        .map(|(step, position)| turns.turn(step, if keep_ids { step.step_id } else { position }));
    document.keep("turns", Json::array(turns));

    document.keep_some("notes", run.notes.as_ref());
    document.keep_some("continued_trajectory_ref", crate::atif::continuation(run));
    document.keep_some("final_metrics", extra.remove("final_metrics"));
    document.keep_some("meta", extra.remove("meta"));
    if let Some(unknown) = take_if(&mut extra, LEFTOVERS, |unknown| strict::UNKNOWN_FIELDS.fits(unknown)) {
        let counts = Json::of(&key_counts(unknown.tree().root()));
        document.keep(LEFTOVERS, unknown);
        document.keep_some("unknown_key_counts", (counts != Json::EMPTY_OBJECT).then_some(counts));
    }
    document.keep_some("extra", extra.non_empty());
    document.into()
}

fn origin(run: &Run, extra: &mut Fields) -> Option<Json> {
    let format = match run.format.as_deref()? {
        "storyline" | "" => return take_if(extra, "origin", |origin| strict::ORIGIN.fits(origin)),
        "openai-messages" => "openai-msg",
        other => other,
    };
    let mut origin = Fields::new();
    origin.keep("format", Json::of(format));
    Some(origin.into())
}

fn agent(run: &Run, out: &mut Encoder<'_>) -> Json {
    let name = run.agent.name.as_deref().filter(|name| !name.is_empty());
    if name.is_none() {
        out.lose(run, "the agent's name is not known: wrote \"unknown\"");
    }
    let (mut agent, mut extra) = (Fields::new(), run.agent.extra.clone());
    agent.keep("id", Json::of(name.unwrap_or("unknown")));
    agent.keep_some("name", take_if(&mut extra, "display_name", is_text).or(name.map(Json::of)));
    agent.keep_some("ver", run.agent.version.as_ref());
    agent.keep_some("model", run.agent.model_name.as_ref());
    agent.keep_some("tools", run.agent.tools.as_ref());
    agent.keep_some("extra", extra.non_empty());
    agent.into()
}

/// Moves ACTF's verdicts and a row corpus's environment from the free-form data to their places.
fn task(extra: &mut Fields) -> Fields {
    let (mut task, mut llm, mut result) = (Fields::new(), Fields::new(), Fields::new());
    let filled = |node: Node<'_>| !node.is_blank() && node.entries().all(|(_, value)| !value.is_blank());
    task.keep_some("env", take_if(extra, "env", |env| filled(env) && strict::ENV.fits(env)));
    if extra.get("task_correct").is_none() && extra.get("correct").is_none() {
        return task;
    }
    llm.keep_some("k", take_if(extra, "k", |k| is_integer(k) && k.as_i64() > Some(0)));
    let anything = |node: Node<'_>| node.kind() != Kind::Object && !node.is_null() || !node.is_empty();
    let places: [(&[&str], facts::Fits); 4] = [
        (&["task_correct", "correct"], is_flag),
        (&["status", "error", "category", "solved_at"], is_text),
        (&["attempts_tried"], is_integer),
        (&["score", "max_score", "final_answer", "ground_truth", "artifacts", "retry_count", "retry_counts"], anything),
    ];
    for (keys, fits) in places {
        keys.iter().for_each(|key| result.keep_some(key, take_if(extra, key, fits)));
    }
    task.keep_some("llm", llm.non_empty());
    task.keep_some("result", result.non_empty());
    task
}

fn prompt(step: &Step) -> [&str; 2] {
    [&step.system_prompt, &step.user_prompt].map(|prompt| prompt.as_ref().map_or("", |prompt| &prompt.text))
}

fn write_prompt(prompt: [&str; 2], spell_empty: bool) -> Fields {
    let mut fields = Fields::new();
    for (key, text) in ["system", "user"].into_iter().zip(prompt) {
        fields.keep_some(key, (spell_empty || !text.is_empty()).then_some(text));
    }
    fields
}

struct Turns<'a, 'e> {
    run: &'a Run,
    out: &'a mut Encoder<'e>,
    ids: CallIds,
    default_prompt: [&'a str; 2],
}

impl Turns<'_, '_> {
    fn turn(&mut self, step: &Step, id: i64) -> Json {
        let (mut turn, mut extra) = (Fields::new(), family::step_extra(step));
        turn.keep("id", Json::of(&id));
        let source =
            take_if(&mut extra, "src", |source| is_text(source) && self.run.format.as_deref() == Some("storyline"));
        turn.keep("src", source.unwrap_or_else(|| Json::of(step.source.as_str())));
        turn.keep("msg", family::any(&step.message));
        turn.keep_some("ts", step.timestamp);
        turn.keep_some("finished_at", step.finished_at);
        turn.keep_some("kind", take_if(&mut extra, "kind", is_text));
        turn.keep_some("model", step.model_name.as_ref());
        turn.keep_some("reason", step.reasoning.as_ref());
        turn.keep_some("effort", step.reasoning_effort.as_ref());

        let (mut calls, mut results) = (Vec::new(), Vec::new());
        for call in &step.tool_calls {
            let id = self.ids.claim(&call.tool_call_id, self.run, self.out);
            calls.push(self.call(call, &id));
            results.extend(call.results.iter().map(|answer| result(answer, Some(&id))));
        }
        results.extend(step.results.iter().map(|unlinked| result(unlinked, None)));
        if !calls.is_empty() {
            turn.keep("tool_calls", Json::array(calls));
        }
        if !results.is_empty() {
            let mut observation = Fields::new();
            observation.keep("results", Json::array(results));
            turn.keep("observation", observation);
        }

        let mut metrics = family::usage(step);
        metrics.merge(&step.metrics);
        for (key, value) in [("latency_ms", step.latency_ms), ("ttft_ms", step.ttft_ms)] {
            whole_milliseconds(key, value, &mut turn, &mut metrics);
        }
        turn.keep_some("metrics", metrics.non_empty());
        turn.keep_some("nllm", step.llm_call_count);
        turn.keep_some("copied", step.is_copied.then_some(true));
        turn.keep_some("env", take_if(&mut extra, "env", |env| strict::ENV.fits(env)));
        let own = prompt(step);
        if [&step.system_prompt, &step.user_prompt].into_iter().flatten().any(|prompt| prompt.structured.is_some()) {
            self.out.lose(self.run, "media in a prompt: only its text was written");
        }
        if step.is_copied {
            extra.keep_some("prompt", write_prompt(own, false).non_empty());
        } else if own != self.default_prompt {
            turn.keep("prompt", write_prompt(own, own == ["", ""]));
        }
        turn.keep_some("extra", extra.non_empty());
        turn.into()
    }

    fn call(&mut self, call: &ToolCall, id: &str) -> Json {
        let (mut fields, mut extra, mut response) = (Fields::new(), call.extra.clone(), Fields::new());
        fields.keep("tcid", Json::of(id));
        fields.keep("fn", Json::of(family::tool_name(&call.function_name, self.run, self.out)));
        fields.keep("args", call.arguments.clone());
        whole_milliseconds("duration_ms", call.duration_ms, &mut fields, &mut extra);
        fields.keep_some("kind", take_if(&mut extra, "type", is_text));
        response.keep_some("status", take_if(&mut extra, "status", is_text));
        response.keep_some("exit_code", take_if(&mut extra, "exit_code", is_integer));
        fields.keep_some("response", response.non_empty());
        fields.keep_some("extra", extra.non_empty());
        fields.into()
    }
}

/// The typed place takes an integer, so a fraction is also kept among the free-form data.
fn whole_milliseconds(key: &str, value: Option<f64>, typed: &mut Fields, free: &mut Fields) {
    typed.keep_some(key, value.map(|value| value as i64));
    if let Some(exact) = value.filter(|value| value.fract() != 0.0) {
        free.set(key, Json::of(&exact));
    }
}

fn result(result: &ToolResult, call_id: Option<&str>) -> Json {
    let (mut fields, mut extra) = (Fields::new(), family::result_extra(result, call_id.is_some()));
    fields.keep_some("source_call_id", call_id);
    fields.keep("content", family::any(&result.content));
    fields.keep_some(REFS, extra.remove(REFS));
    fields.keep_some("extra", extra.non_empty());
    fields.into()
}
