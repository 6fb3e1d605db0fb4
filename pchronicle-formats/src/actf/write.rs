use std::collections::HashSet;

use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json, Kind};
use pchronicle_core::model::{Content, Run, Speaker, Step, Timestamp, ToolResult, Trajectory};

use super::{VERSION, strict};
use crate::facts::{self, is_flag, is_integer, is_text, take_if};
use crate::family::{self, CallIds};
use crate::leftovers;

/// Neighbouring attempts at one task share a document. Every other run gets its own.
pub(super) fn documents(runs: &[Trajectory], out: &mut Encoder<'_>) {
    let mut rest = runs;
    while let Some(first) = rest.first() {
        let mut keys = HashSet::new();
        let joins = |next: &&Trajectory| {
            next.run.task_id.is_some()
                && next.run.task_id == first.run.task_id
                && attempt_key(&next.run).is_some_and(|key| keys.insert(key.to_owned()))
        };
        let (attempts, after) = rest.split_at(rest.iter().take_while(joins).count().max(1));
        let document = task(attempts, out);
        out.record(document);
        rest = after;
    }
}

fn attempt_key(run: &Run) -> Option<&str> {
    run.attempt_id.as_deref().filter(|key| !key.trim().is_empty())
}

fn time(time: Option<Timestamp>, run: &Run, out: &mut Encoder<'_>) -> Json {
    if time.is_none() {
        out.lose(run, "a time is not known: wrote 1970-01-01");
    }
    Json::of(&time.unwrap_or(Timestamp::UNIX_EPOCH).to_string().replace('T', " ").replace('Z', "+00:00"))
}

fn task(runs: &[Trajectory], out: &mut Encoder<'_>) -> Json {
    let first = &runs[0].run;
    let (mut shared, mut attempts, mut restored) = (Fields::new(), Fields::new(), Vec::new());
    for trajectory in runs {
        let mut known = Run::default();
        (known.task_id, known.outcome, known.reward) =
            (first.task_id.clone(), trajectory.run.outcome.clone(), trajectory.run.reward);
        let mut extra = facts::extra(trajectory, known);
        let rooted: [(&str, facts::Fits); 7] = [
            ("category", is_text),
            ("k", is_integer),
            ("task_correct", is_flag),
            ("attempts_tried", is_integer),
            ("solved_at", is_text),
            ("retry_count", |_| true),
            ("retry_counts", |_| true),
        ];
        for (key, fits) in rooted {
            let value = take_if(&mut extra, key, fits);
            shared.keep_some(key, value.filter(|_| shared.get(key).is_none()));
        }
        // Pointers count steps, so they hold only while every step is written as one.
        if trajectory.steps.iter().all(|step| step.source == Speaker::Agent) {
            restored.extend(leftovers::take(&mut extra, "actf"));
        }
        attempts.keep(attempt_key(&trajectory.run).unwrap_or("1"), attempt(trajectory, extra, out));
    }
    let solved = runs.iter().any(|trajectory| succeeded(&trajectory.run));
    let k = shared.get("k").and_then(|k| k.tree().root().as_i64()).unwrap_or(1).max(runs.len() as i64);
    let mut task = Fields::new();
    task.keep(
        "task_id",
        Json::of(
            &first
                .task_id
                .clone()
                .filter(|id| !id.trim().is_empty())
                .unwrap_or_else(|| out.unique_id(&family::own_id(first))),
        ),
    );
    task.keep("category", shared.get("category").unwrap_or_else(|| Json::of("unknown")));
    task.keep("k", Json::of(&k));
    task.keep("correct", shared.get("task_correct").unwrap_or_else(|| Json::of(&solved)));
    task.keep("attempts_tried", Json::of(&runs.len()));
    task.keep("solved_at", shared.get("solved_at").unwrap_or_default());
    task.keep_some("retry_count", shared.get("retry_count"));
    task.keep_some("retry_counts", shared.get("retry_counts"));
    task.keep("attempts", attempts);
    let (task, all_placed) = leftovers::restore(&task.into(), &restored);
    if !all_placed {
        out.lose(first, "a leftover ACTF field whose place no longer exists");
    }
    task
}

fn succeeded(run: &Run) -> bool {
    // An attempt that came with `correct` keeps it, whatever its score.
    let reward = run.reward.filter(|_| run.format.as_deref() != Some("actf"));
    pchronicle_core::model::passed(run.outcome.as_deref(), reward) == Some(true)
}

fn attempt(trajectory: &Trajectory, mut extra: Fields, out: &mut Encoder<'_>) -> Json {
    let run = &trajectory.run;
    let mut attempt = Fields::new();
    family::lose_identities(run, &trajectory.steps, out);
    take_if(&mut extra, "correct", is_flag);
    attempt.keep("correct", Json::of(&succeeded(run)));
    if run.outcome != Some(facts::verdict(succeeded(run))) {
        out.lose(run, "the run has no verdict that `correct` repeats: it follows the reward, or is a default");
        extra.set(super::TRUE_OUTCOME, Json::of(&run.outcome));
    }
    attempt.keep("status", take_if(&mut extra, "status", is_text).unwrap_or_else(|| Json::of("completed")));
    attempt.keep_some("error", take_if(&mut extra, "error", is_text));
    let score = take_if(&mut extra, "score", |score| facts::reward(score) == run.reward);
    attempt.keep("score", score.unwrap_or_else(|| Json::of(&run.reward)));
    for key in ["max_score", "final_answer", "ground_truth", "artifacts", "analysis_result", "meta"] {
        attempt.keep_some(key, extra.remove(key));
    }

    let (steps, trailing) = steps(trajectory, out);
    let mut body = Fields::new();
    body.keep("schema_version", Json::of(VERSION));
    body.keep_some("tools", run.agent.tools.as_ref());
    body.keep("steps", Json::array(steps));
    body.keep("started_at", time(run.started_at, run, out));
    body.keep("finished_at", time(run.finished_at, run, out));
    attempt.keep("trajectory", body);

    if !trailing.is_empty() {
        out.lose(run, "messages after the last agent step: moved to the attempt's `extra`");
        extra.keep("trailing_messages", Json::array(trailing));
    }
    if run.links.parent.is_some() || !run.links.children.is_empty() {
        out.lose(run, "links between runs");
    }
    if run.agent.name.as_deref() != Some("actf-agent") {
        let mut agent = run.agent.extra.clone();
        agent.keep_some("name", run.agent.name.as_ref());
        agent.keep_some("version", run.agent.version.as_ref());
        agent.keep_some("model_name", run.agent.model_name.as_ref());
        extra.keep_some("agent", agent.non_empty());
        extra.keep_some("session_id", run.session_id.as_ref());
    }
    extra.keep_some("trajectory_id", run.trajectory_id.as_ref());
    extra.keep_some("notes", run.notes.as_ref());
    attempt.keep_some("extra", extra.non_empty());
    attempt.into()
}

/// The steps, and the messages that no agent step follows.
fn steps(trajectory: &Trajectory, out: &mut Encoder<'_>) -> (Vec<Json>, Vec<Json>) {
    let run = &trajectory.run;
    let (mut written, mut waiting, mut last_id) = (Vec::new(), Vec::new(), 0);
    let keep_ids = trajectory.steps.is_sorted_by(|a, b| a.step_id < b.step_id)
        && trajectory.steps.first().is_some_and(|step| step.step_id > 0);
    for step in &trajectory.steps {
        if step.source != Speaker::Agent {
            waiting.push(step);
            continue;
        }
        last_id = if keep_ids { step.step_id } else { last_id + 1 };
        written.push(self::step(step, last_id, &std::mem::take(&mut waiting), run, out));
    }
    if written.is_empty() {
        out.lose(run, "the run has no agent step: wrote an empty one to hold its prompts");
        written.push(step(&Step::new(Speaker::Agent, ""), 1, &std::mem::take(&mut waiting), run, out));
    }
    let trailing = waiting.into_iter().map(|step| {
        let mut message = Fields::new();
        message.keep("source", Json::of(step.source.as_str()));
        message.keep("message", family::any(&step.message));
        message.keep_some("extra", step.extra_json());
        Json::from(message)
    });
    (written, trailing.collect())
}

fn text<'a>(content: &'a Content, run: &Run, out: &mut Encoder<'_>) -> &'a str {
    if content.structured.is_some() {
        out.lose(run, "media and other structure in a message: only its text was written");
    }
    &content.text
}

fn step(step: &Step, id: i64, before: &[&Step], run: &Run, out: &mut Encoder<'_>) -> Json {
    let mut ids = CallIds::default();
    let (mut calls, mut observed) = (Vec::new(), Vec::new());
    for call in &step.tool_calls {
        let call_id = ids.claim(&call.tool_call_id, run, out);
        let mut fields = Fields::new();
        fields.keep("type", Json::of("tool_use"));
        fields.keep("id", Json::of(&call_id));
        fields.keep("name", Json::of(family::tool_name(&call.function_name, run, out)));
        fields.keep("input", call.arguments.clone());
        fields.keep_some("duration_ms", call.duration_ms.filter(|_| step.tool_calls.len() > 1));
        fields.keep_some("extra", call.extra.non_empty());
        calls.push(Json::from(fields));
        observed.extend(call.results.iter().map(|result| observation(result, Some(&call_id))));
    }
    observed.extend(step.results.iter().map(|result| observation(result, None)));
    let calls = Json::array(calls);
    let mut reply = Fields::new();
    reply.keep("content", Json::of(text(&step.message, run, out)));
    reply.keep("reasoning_content", Json::of(step.reasoning.as_deref().unwrap_or_default()));
    reply.keep("tool_calls", calls.clone());

    let mut extra = family::step_extra(step);
    let mut fields = Fields::new();
    fields.keep("step_id", Json::of(&id));
    fields.keep("assistant_content", reply);
    fields.keep("metric", metric(step, &mut extra));
    for (key, role, own) in
        [("system_prompt", Speaker::System, &step.system_prompt), ("user_content", Speaker::User, &step.user_prompt)]
    {
        let folded = before.iter().filter(|earlier| earlier.source == role);
        let contents = folded.flat_map(|earlier| {
            [&earlier.message].into_iter().chain(earlier.results.iter().map(|result| &result.content))
        });
        let texts: Vec<_> =
            contents.chain(own).map(|content| text(content, run, out)).filter(|text| !text.is_empty()).collect();
        fields.keep(key, Json::of(&texts.join("\n\n")));
    }
    for earlier in before {
        out.lose(run, "a system or user step: only its text was kept, in the prompts of the next agent step");
        if !earlier.tool_calls.is_empty() || !earlier.usage.is_empty() {
            out.lose(run, "calls or tokens on a step that is not the agent's");
        }
    }
    fields.keep("tools", calls);
    fields.keep("observation", Json::array(observed));
    fields.keep("started_at", time(step.timestamp, run, out));
    fields.keep("finished_at", time(step.finished_at, run, out));
    extra.keep_some("model_name", step.model_name.as_ref());
    extra.keep_some("reasoning_effort", step.reasoning_effort.as_ref());
    extra.keep_some("llm_call_count", step.llm_call_count.filter(|count| *count != 1));
    extra.keep_some("is_copied_context", step.is_copied.then_some(true));
    fields.keep_some("extra", extra.non_empty());
    fields.into()
}

fn metric(step: &Step, extra: &mut Fields) -> Json {
    let mut others = step.metrics.clone();
    let only_call = step.tool_calls.first().filter(|_| step.tool_calls.len() == 1);
    let tool_time = take_if(&mut others, "env_action_ms", |time| time.kind() == Kind::Number);
    let mut metric = Fields::new();
    for (key, value) in [
        ("prompt_tokens_len", Json::of(&step.usage.prompt_tokens)),
        ("completion_tokens_len", Json::of(&step.usage.completion_tokens)),
        ("llm_infer_ms", Json::of(&step.latency_ms)),
    ] {
        others.remove(key);
        metric.keep(key, value);
    }
    metric.keep("env_action_ms", tool_time.unwrap_or_else(|| Json::of(&only_call.and_then(|call| call.duration_ms))));
    metric.keep("stop_reason", take_if(&mut others, "stop_reason", is_text).unwrap_or_default());
    metric.keep_some("cache_read_tokens_len", step.usage.cached_tokens);
    metric.keep_some("cost_usd", step.usage.cost_usd);
    metric.keep_some("ttft_ms", step.ttft_ms);
    match strict::METRIC.fits(others.to_json().tree().root()) {
        true => metric.merge(&others),
        false => extra.keep("metrics", others),
    }
    metric.into()
}

fn observation(result: &ToolResult, call_id: Option<&str>) -> Json {
    let mut fields = Fields::new();
    fields.keep("type", Json::of("tool_result"));
    fields.keep_some("tool_use_id", call_id);
    fields.keep("content", family::any(&result.content));
    fields.keep_some("is_error", result.is_error);
    let mut extra = family::result_extra(result, call_id.is_some());
    extra.remove("is_error");
    fields.keep_some("extra", extra.non_empty());
    fields.into()
}
