//! States what a Run may spend on model calls, and counts what an Attempt has spent.

use bundle::{
    Bundle, Record,
    exchange::{Ending, Exchange, Operation},
};
use serde::{Deserialize, Serialize};

/// What a Run may spend on model calls. Its model driver holds it, and there are no limits until they are set.
///
/// A retry, and a fork of an Attempt that was interrupted, have only what that Attempt left. Any other fork has the same
/// limits, counted afresh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct ModelBudget {
    tokens: Option<u64>,
    cost_usd: Option<f64>,
    calls: Option<u64>,
}

impl ModelBudget {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the sum of input and output tokens, cached ones included.
    pub fn tokens(self, limit: u64) -> Self {
        Self { tokens: Some(limit), ..self }
    }

    /// Limits the cost in US dollars. A model without a price is then refused.
    pub fn cost_usd(self, limit: f64) -> Self {
        Self { cost_usd: Some(limit), ..self }
    }

    /// Limits the number of calls that spend tokens.
    pub fn calls(self, limit: u64) -> Self {
        Self { calls: Some(limit), ..self }
    }

    /// What [`tokens`](Self::tokens) set.
    pub fn get_tokens(&self) -> Option<u64> {
        self.tokens
    }

    /// What [`cost_usd`](Self::cost_usd) set.
    pub fn get_cost_usd(&self) -> Option<f64> {
        self.cost_usd
    }

    /// What [`calls`](Self::calls) set.
    pub fn get_calls(&self) -> Option<u64> {
        self.calls
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        *self == Self::new()
    }

    /// These limits, and those of `earlier` that they leave unset.
    pub(super) fn or(self, earlier: Self) -> Self {
        Self {
            tokens: self.tokens.or(earlier.tokens),
            cost_usd: self.cost_usd.or(earlier.cost_usd),
            calls: self.calls.or(earlier.calls),
        }
    }

    /// The lower of each limit.
    pub(crate) fn min(self, other: Self) -> Self {
        let lower = |one: Option<u64>, other: Option<u64>| one.into_iter().chain(other).min();
        let costs = self.cost_usd.into_iter().chain(other.cost_usd).filter(|limit| *limit != f64::INFINITY);
        Self {
            tokens: lower(self.tokens, other.tokens),
            cost_usd: costs.reduce(f64::min),
            calls: lower(self.calls, other.calls),
        }
    }

    /// Whether it sets a limit above that of `other`. One that it leaves unset is inherited.
    pub(super) fn raises(self, other: Self) -> bool {
        self.or(other).min(Self::new()) != self.min(other)
    }
}

/// What has been charged to a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Spent {
    /// Input and output tokens of the calls that have ended, estimated where the provider reported none.
    pub tokens: u64,
    /// Their cost, leaving out calls that have no price and state none.
    pub cost_usd: f64,
    /// The calls that were sent, retries and those in flight included.
    pub calls: u64,
}

/// In a journal, it is what earlier Attempts had spent when this one began.
impl Record for Spent {
    const KIND: &'static str = "spent_before";
}

impl Spent {
    /// What a Bundle's Attempt spent, with the Attempts that it went on from.
    pub(crate) fn by(bundle: &Bundle) -> bundle::Result<Self> {
        let mut spent = Self::default();
        for event in bundle.events()? {
            let event = event?;
            spent = event.record()?.unwrap_or(spent);
            let is_sent = |call: &Exchange| call.ending != Ending::Refused && call.replayed.is_none();
            let Some(call) = event.record()?.filter(is_sent) else { continue };
            if matches!(call.operation, Operation::Generate | Operation::Compact | Operation::Embed) {
                let usage = call.usage.unwrap_or_default();
                let reported = usage.prompt_tokens.unwrap_or(0).saturating_add(usage.completion_tokens.unwrap_or(0));
                spent.tokens = spent.tokens.saturating_add(call.estimated_tokens.unwrap_or(reported));
                spent.cost_usd += call.estimated_cost_usd.or(call.cost_usd).unwrap_or(0.0).max(0.0);
                spent.calls = spent.calls.saturating_add(1);
            }
        }
        Ok(spent)
    }
}
