//! Results and metrics in ATIF's layout, which Storyline shares.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::{Content, Step, ToolResult};

use crate::calls::{CallIndex, answer, failure, list};
use crate::facts::absorb;
use crate::unread::{Fact, Lacking};

pub(crate) const REFS: &str = "subagent_trajectory_ref";

/// Per-token arrays, which can be most of a file and have no column.
pub(crate) const TOKEN_ARRAYS: [&str; 3] = ["prompt_token_ids", "completion_token_ids", "logprobs"];

/// A step's references to subagents, each with the call that it answers.
pub(crate) type Refs<'a> = Vec<(Node<'a>, Option<String>)>;

/// Reads the observation of the last of `steps`.
pub(crate) fn read<'a>(
    observation: Node<'a>,
    steps: &mut [Step],
    calls: &mut CallIndex,
    out: &mut Output<'_>,
) -> Refs<'a> {
    let mut refs = Vec::new();
    let Some(step) = steps.last_mut().filter(|_| !observation.is_blank()) else { return refs };
    let results = observation.get("results");
    let (many, bare) = match observation.kind() {
        Kind::Object if results.exists() => {
            observation.split(["results"], |key, value| step.extra.keep_node(&format!("observation_{key}"), value));
            (Some(list(results, out)), None)
        }
        Kind::Array => (Some(list(observation, out)), None),
        _ => (None, Some(observation)),
    };
    if !results.exists() {
        out.info(observation, "an observation without `results` is read as its results");
    }
    let alone = step.tool_calls.len() == 1 && results.or(observation).items().nth(1).is_none();
    for node in many.into_iter().flatten().chain(bare) {
        let (result, mentioned) = result(node, out);
        let sole_call = steps
            .last_mut()
            .filter(|_| alone && result.tool_call_id.is_none() && result.extra.get("unmatched_call_id").is_none());
        let sole_call = sole_call.map(|step| &mut step.tool_calls[0]);
        for reference in list(mentioned, out) {
            refs.push((
                reference,
                result.tool_call_id.clone().or_else(|| Some(sole_call.as_ref()?.tool_call_id.clone())),
            ));
        }
        match sole_call {
            Some(call) => answer(&mut call.results, result),
            None => calls.attach(steps, result, node, out),
        }
    }
    refs
}

fn result<'a>(node: Node<'a>, out: &mut Output<'_>) -> (ToolResult, Node<'a>) {
    let mut result = ToolResult::default();
    let mut others = false;
    let [id, content, refs, extra] = node.split(["source_call_id", "content", REFS, "extra"], |key, value| {
        others = true;
        // Output that came from ACTF is stored under both names.
        if key != "aggregated_output" || !value.same_as(node.get("content")) {
            result.extra.keep_node(key, value);
        }
    });
    let is_result =
        node.kind() == Kind::Object && (!others || [id, content, refs, extra].iter().any(|known| known.exists()));
    if !is_result {
        out.warn(node, "a result has no `content`; the whole value is read as its content");
        return (ToolResult::new(node), refs);
    }
    result.tool_call_id = out.text(id);
    result.content = content.into();
    if others || extra.exists() || refs.exists() {
        result.is_error = failure(node).or_else(|| failure(extra));
        result.extra.keep_node(REFS, refs);
        absorb(&mut result.extra, extra);
    }
    (result, refs)
}

/// Gives each call of the last step the `result` that it holds itself, unless the observation answered it.
pub(crate) fn inline_results(inline: Vec<(usize, Node<'_>)>, steps: &mut [Step]) {
    let Some(step) = steps.last_mut() else { return };
    for (index, node) in inline {
        let (call, content) = (&mut step.tool_calls[index], Content::from(node));
        if call.results.is_empty() {
            let mut result = ToolResult::new(content);
            result.tool_call_id = Some(call.tool_call_id.clone());
            answer(&mut call.results, result);
        } else if call.results.iter().all(|result| result.content != content) {
            call.extra.keep_node("result", node);
        }
    }
}

/// Reads a step's metrics, under ATIF's names or ACTF's.
pub(crate) fn metrics(node: Node<'_>, step: &mut Step, out: &mut Output<'_>) {
    if node.kind() != Kind::Object {
        if !node.is_blank() {
            out.warn(node, "metrics are not an object; they are kept as extra data");
            step.extra.keep_node("metrics", node);
        }
        return;
    }
    let (lossless, mut others) = (out.is_lossless(), false);
    let known = ["prompt_tokens", "completion_tokens", "cached_tokens", "cost_usd", "extra"];
    let [mut prompt, mut completion, mut cached, cost, extra] = node.split(known, |key, value| {
        if !TOKEN_ARRAYS.contains(&key) {
            others = true;
        } else if !lossless {
            return;
        }
        step.metrics.keep_node(key, value);
    });
    if others || extra.exists() {
        let [prompt_len, completion_len, cached_len] =
            node.pick(["prompt_tokens_len", "completion_tokens_len", "cache_read_tokens_len"]);
        (prompt, completion, cached) = (prompt.or(prompt_len), completion.or(completion_len), cached.or(cached_len));
        let timings = ["latency_ms", "elapsed_ms", "duration_ms", "llm_infer_ms", "total_latency_ms"];
        step.latency_ms = node.pick(timings).into_iter().chain(extra.pick(timings)).find_map(Node::as_f64);
        step.ttft_ms = node.get("ttft_ms").or(extra.get("ttft_ms")).as_f64();
        absorb(&mut step.metrics, extra);
    }
    step.usage.prompt_tokens = out.count(prompt);
    step.usage.completion_tokens = out.count(completion);
    step.usage.cached_tokens = out.count(cached);
    step.usage.cost_usd = out.number(cost);
    if [prompt, completion].iter().all(|count| count.is_null()) {
        Lacking::only(Fact::Usage).report(node.entries().filter(|(key, _)| !known[..4].contains(key)), out);
    }
}
