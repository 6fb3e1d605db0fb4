use pchronicle_core::format::Encoder;
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{Content, Run, Speaker, Step, ToolCall, ToolResult};

use crate::atif::observation::{REFS, TOKEN_ARRAYS};
use crate::atif::strict;
use crate::facts::{is_integer, take_if};
use crate::family::{self, CallIds};
use crate::media::{self, Part};

pub(super) struct StepWriter<'a, 'e> {
    pub(super) run: &'a Run,
    pub(super) out: &'a mut Encoder<'e>,
    /// The step's subagents: the call, and the key and value of the reference.
    pub(super) spawned: Vec<(Option<&'a str>, &'static str, &'a str)>,
}

impl StepWriter<'_, '_> {
    pub(super) fn step(mut self, step: &Step, id: i64, own: bool) -> Json {
        let (mut fields, mut extra) = (Fields::new(), family::step_extra(step));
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
