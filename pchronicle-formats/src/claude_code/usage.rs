//! Reads the token counts of a reply in a Claude Code log.

use pchronicle_core::format::Output;
use pchronicle_core::json::Node;
use pchronicle_core::model::Step;

use crate::log::sum_of_counts;

const KEYS: [&str; 4] = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"];

/// Every line of a reply repeats its usage, and the output count may grow: the largest counts, once.
pub(super) fn read(step: &mut Step, node: Node<'_>, out: &mut Output<'_>) {
    if step.llm_call_count == Some(0) {
        return;
    }
    let nodes = node.pick(KEYS);
    let mut counts = nodes.map(|count| out.count(count));
    let mut calls = 1;
    for iteration in uncounted(node.get("iterations")) {
        let more = iteration.pick(KEYS).map(|count| out.count(count));
        counts = std::array::from_fn(|at| sum_of_counts([counts[at], more[at]]));
        calls += 1;
    }
    let [input, written, read, output] = counts;
    let prompt = sum_of_counts([input, written, read]);
    if prompt > step.usage.prompt_tokens {
        (step.usage.prompt_tokens, step.usage.cached_tokens, step.llm_call_count) = (prompt, read, Some(calls));
        let stop = std::mem::take(&mut step.metrics).get("stop_reason");
        step.metrics.keep_node(KEYS[0], nodes[0]);
        step.metrics.keep_node(KEYS[1], nodes[1]);
        if out.is_lossless() {
            node.split(KEYS, |key, value| step.metrics.keep_node(key, value));
        } else if calls > 1 {
            step.metrics.keep_node("iterations", node.get("iterations"));
        }
        step.metrics.keep_some("stop_reason", stop);
    }
    step.usage.completion_tokens = step.usage.completion_tokens.max(output);
}

/// The billed calls that the top-level counts leave out: an advisor's, a compaction's, and an attempt that wrote
/// something before another model took over.
fn uncounted(iterations: Node<'_>) -> impl Iterator<Item = Node<'_>> {
    let fell_back = iterations.items().any(|it| it.get("type").as_str() == Some("fallback_message"));
    iterations.items().filter(move |it| match it.get("type").as_str() {
        Some("advisor_message" | "compaction") => true,
        Some("message") => fell_back && it.get("output_tokens").as_i64().is_some_and(|count| count > 0),
        _ => false,
    })
}
