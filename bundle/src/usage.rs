//! Reads what a model call was billed, from the usage object of any provider, compatible server or agent's log.
//!
//! The Gateway and the log readers both count with this, so that one call has one figure wherever it was seen.
//!
//! ```
//! use bundle::usage::UsageReport;
//! use serde_json::json;
//!
//! let mut report = UsageReport::of(&json!({"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}));
//! report.update(&json!({"input_tokens": 0, "output_tokens": 20})); // a stream's closing event, with a filler zero
//! let usage = report.usage().unwrap();
//! assert_eq!((usage.prompt_tokens, usage.completion_tokens), (Some(100), Some(20)));
//! ```

mod counts;

use std::borrow::Cow;

use serde_json::Value;

use crate::transcript::Usage;
use counts::Counts;

/// A borrowed JSON value, of whichever parser.
pub trait JsonView<'a>: Copy {
    /// Visits an object's members. Any other value has none.
    fn for_each_member(self, visit: impl FnMut(&str, Self));
    /// An array's items. Any other value has none.
    fn elements(self) -> Vec<Self>;
    /// A whole number from 0 up.
    fn as_count(self) -> Option<u64>;
    /// The text of a string, a number or a boolean.
    fn as_text(self) -> Option<Cow<'a, str>>;
}

impl<'a> JsonView<'a> for &'a Value {
    fn for_each_member(self, mut visit: impl FnMut(&str, Self)) {
        self.as_object().into_iter().flatten().for_each(|(key, value)| visit(key, value));
    }

    fn elements(self) -> Vec<Self> {
        self.as_array().into_iter().flatten().collect()
    }

    fn as_count(self) -> Option<u64> {
        self.as_u64()
    }

    fn as_text(self) -> Option<Cow<'a, str>> {
        match self {
            Value::String(text) => Some(text.into()),
            Value::Number(_) | Value::Bool(_) => Some(self.to_string().into()),
            _ => None,
        }
    }
}

/// What a provider has said of one call so far.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsageReport {
    counts: Counts,
    iterations: Vec<Iteration>,
    cost_usd: Option<f64>,
}

/// One of the passes of a model that Anthropic lists for a call.
#[derive(Clone, Debug, Default, PartialEq)]
struct Iteration {
    kind: String,
    model: Option<String>,
    counts: Counts,
}

/// A share of a call that has a price of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Share<'a> {
    /// The model that ran it, if the report names one. Otherwise it is the one that replied.
    pub model: Option<&'a str>,
    /// Its tokens.
    pub usage: Usage,
}

fn dollars<'a>(value: impl JsonView<'a>) -> Option<f64> {
    value.as_text()?.parse().ok().filter(|cost: &f64| cost.is_finite() && *cost >= 0.0)
}

fn member<'a, J: JsonView<'a>>(object: J, names: &[&str]) -> Option<J> {
    let mut found = None;
    object.for_each_member(|key, value| found = if names.contains(&key) { Some(value) } else { found });
    found
}

impl UsageReport {
    /// The report of one usage object.
    pub fn of<'a>(usage: impl JsonView<'a>) -> Self {
        let mut report = Self::default();
        report.update(usage);
        report
    }

    /// Takes a later usage object of the same call. Its counts are running totals, and replace the earlier ones.
    pub fn update<'a>(&mut self, usage: impl JsonView<'a>) {
        const TICKS_PER_DOLLAR: f64 = 1e10;
        let (mut cost, mut upstream_cost, mut has_own_key) = (None, None, false);
        let counts = Counts::read(usage, |key, value| match key {
            "iterations" => {
                let listed: Vec<_> = value.elements().into_iter().map(Iteration::read).collect();
                if !listed.is_empty() {
                    self.iterations = listed;
                }
            }
            "cost" | "cost_usd" | "total_cost" | "estimated_cost" => {
                cost = dollars(value).or_else(|| dollars(member(value, &["total", "total_cost"])?)).or(cost);
            }
            "cost_in_usd_ticks" => cost = dollars(value).map(|ticks| ticks / TICKS_PER_DOLLAR).or(cost),
            "cost_details" => upstream_cost = member(value, &["upstream_inference_cost"]).and_then(dollars),
            "is_byok" => has_own_key = value.as_text().is_some_and(|text| text == "true"),
            _ => {}
        });
        self.counts.update(counts);
        // With the user's own key, a router's `cost` is only its fee.
        let cost = cost.map(|cost| cost + upstream_cost.filter(|_| has_own_key).unwrap_or(0.0));
        self.cost_usd = cost.filter(|cost| *cost > 0.0).or(self.cost_usd).or(cost);
    }

    /// All the tokens that are billed, or `None` if there is no count but zeros.
    pub fn usage(&self) -> Option<Usage> {
        self.shares().map(|share| share.usage).reduce(add)
    }

    /// The reply's own tokens, and then those that its counts leave out: of an advisor, of a compaction, and of a model
    /// that wrote something before another took over.
    pub fn shares(&self) -> impl Iterator<Item = Share<'_>> {
        let passes =
            self.iterations.iter().filter(|pass| self.is_of_reply(pass)).filter_map(|pass| pass.counts.usage());
        let size =
            |usage: &Usage| usage.prompt_tokens.unwrap_or(0).saturating_add(usage.completion_tokens.unwrap_or(0));
        let own = passes.reduce(add).into_iter().chain(self.counts.usage()).max_by_key(size);
        let further = self.iterations.iter().filter(|pass| !self.is_of_reply(pass) && !pass.is_declined_at_once());
        let further =
            further.filter_map(|pass| Some(Share { model: pass.model.as_deref(), usage: pass.counts.usage()? }));
        own.map(|usage| Share { model: None, usage }).into_iter().chain(further)
    }

    /// The tokens that may be billed beyond [`usage`](Self::usage): the prompts of models that declined before any
    /// output, which the provider bills only for some reasons, and a total that comes without its parts.
    pub fn doubtful_tokens(&self) -> u64 {
        let declined = self.iterations.iter().filter(|pass| !self.is_of_reply(pass) && pass.is_declined_at_once());
        let prompts = declined.filter_map(|pass| pass.counts.usage()?.prompt_tokens);
        prompts.fold(self.counts.bare_total(), u64::saturating_add)
    }

    /// The cost that the provider states, in US dollars.
    pub fn cost_usd(&self) -> Option<f64> {
        self.cost_usd
    }

    /// Whether the top-level counts cover it.
    fn is_of_reply(&self, pass: &Iteration) -> bool {
        let fallback = self.iterations.last().filter(|last| last.kind == "fallback_message");
        match &*pass.kind {
            "message" => fallback.is_none_or(|fallback| pass.model.is_some() && pass.model == fallback.model),
            kind => kind == "fallback_message",
        }
    }
}

impl Iteration {
    fn read<'a>(entry: impl JsonView<'a>) -> Self {
        let (mut kind, mut model) = (None, None);
        let counts = Counts::read(entry, |key, value| match key {
            "type" => kind = value.as_text(),
            "model" => model = value.as_text(),
            _ => {}
        });
        Self { kind: kind.unwrap_or("message".into()).into(), model: model.map(Into::into), counts }
    }

    fn is_declined_at_once(&self) -> bool {
        self.kind == "message" && self.counts.usage().is_none_or(|usage| usage.completion_tokens.unwrap_or(0) == 0)
    }
}

fn sum(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).reduce(u64::saturating_add)
}

fn add(one: Usage, other: Usage) -> Usage {
    Usage {
        prompt_tokens: sum(one.prompt_tokens, other.prompt_tokens),
        completion_tokens: sum(one.completion_tokens, other.completion_tokens),
        cached_tokens: sum(one.cached_tokens, other.cached_tokens),
        cache_write_tokens: sum(one.cache_write_tokens, other.cache_write_tokens),
        long_cache_write_tokens: sum(one.long_cache_write_tokens, other.long_cache_write_tokens),
        reasoning_tokens: sum(one.reasoning_tokens, other.reasoning_tokens),
    }
}
