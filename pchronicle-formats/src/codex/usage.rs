//! Running totals, and the one model call that each change of them stands for.

use pchronicle_core::bundle::usage::UsageReport;
use pchronicle_core::format::Output;
use pchronicle_core::json::Node;
use pchronicle_core::model::Step;
use pchronicle_core::serde_json::Value;

use crate::log::set_counts;

const KEYS: [&str; 6] = [
    "input_tokens",
    "cached_input_tokens",
    "output_tokens",
    "reasoning_output_tokens",
    "cache_write_input_tokens",
    "total_tokens",
];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Tokens([Option<u64>; 6]);

impl Tokens {
    pub(super) fn read(node: Node<'_>, out: &mut Output<'_>) -> Option<Self> {
        Some(Self(node.pick(KEYS).map(|count| out.count(count)))).filter(|tokens| *tokens != Self::default())
    }

    /// Input plus output.
    pub(super) fn total(self) -> u64 {
        let [input, _, output, .., total] = self.0;
        total.unwrap_or(input.unwrap_or(0).saturating_add(output.unwrap_or(0)))
    }

    fn since(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].map(|now| now.saturating_sub(earlier.0[at].unwrap_or(0)))))
    }

    /// After a compaction, Codex logs the size of the new context as a call with no input or output.
    pub(super) fn is_a_call(self) -> bool {
        self.total() > 0 && (self.0[0], self.0[2]) != (Some(0), Some(0))
    }

    pub(super) fn apply(self, step: &mut Step) {
        let [input, _, _, reasoning, written, total] = self.0;
        let counts: Value = KEYS.into_iter().zip(self.0).collect();
        set_counts(step, UsageReport::of(&counts).usage().unwrap_or_default());
        step.llm_call_count = Some(1);
        step.metrics = Default::default();
        step.metrics.keep_some(KEYS[3], reasoning);
        step.metrics.keep_some(KEYS[4], written);
        step.metrics.keep_some(KEYS[5], total.filter(|_| input.is_none()));
    }
}

#[derive(Default)]
pub(super) struct Meter {
    total: Tokens,
    last: Option<Tokens>,
}

impl Meter {
    /// The call that a `token_count` reports, unless it only repeats the one before.
    pub(super) fn advance(&mut self, info: Node<'_>, out: &mut Output<'_>) -> Option<Tokens> {
        let [last, total] = info.pick(["last_token_usage", "total_token_usage"]);
        // Most counts are repeats, which one number gives away.
        if total.get(KEYS[5]).as_i64().is_some_and(|sum| Some(sum as u64) == self.total.0[5]) {
            return None;
        }
        let Some(total) = Tokens::read(total, out) else {
            let last = Tokens::read(last, out)?;
            return (self.last.replace(last) != Some(last)).then_some(last);
        };
        let before = std::mem::replace(&mut self.total, total);
        if total.total() == before.total() {
            return None;
        }
        let change = if total.total() > before.total() { total.since(before) } else { total };
        let last = Tokens::read(last, out).unwrap_or_default();
        Some(Tokens(std::array::from_fn(|at| last.0[at].or(change.0[at]))))
    }
}
