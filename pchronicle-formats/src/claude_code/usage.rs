//! Reads the token counts of a reply in a Claude Code log.

use pchronicle_core::format::Output;
use pchronicle_core::json::Node;
use pchronicle_core::model::Step;

use crate::log::{read_usage, set_counts};

const KEYS: [&str; 4] = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"];

/// Every line of a reply repeats its usage, and the output count may grow: the largest counts, once.
pub(super) fn read(step: &mut Step, node: Node<'_>, out: &mut Output<'_>) {
    if step.llm_call_count == Some(0) {
        return;
    }
    let report = read_usage(node, KEYS, out);
    let Some(usage) = report.usage() else { return };
    let output = step.usage.completion_tokens.max(usage.completion_tokens);
    if usage.prompt_tokens > step.usage.prompt_tokens {
        let calls = report.shares().count() as u64;
        set_counts(step, usage);
        step.llm_call_count = Some(calls);
        let stop = std::mem::take(&mut step.metrics).get("stop_reason");
        step.metrics.keep_node(KEYS[0], node.get(KEYS[0]));
        step.metrics.keep_node(KEYS[1], node.get(KEYS[1]));
        step.metrics.keep_some("long_cache_write_tokens", usage.long_cache_write_tokens.filter(|count| *count > 0));
        if out.is_lossless() {
            node.split(KEYS, |key, value| step.metrics.keep_node(key, value));
        } else if calls > 1 {
            step.metrics.keep_node("iterations", node.get("iterations"));
        }
        step.metrics.keep_some("stop_reason", stop);
    }
    step.usage.completion_tokens = output;
    step.usage.cost_usd = report.cost_usd().filter(|cost| *cost > 0.0).or(step.usage.cost_usd);
}
