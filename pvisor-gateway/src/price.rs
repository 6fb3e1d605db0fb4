//! What tokens cost.

use std::collections::BTreeMap;

use bundle::transcript::Usage;

use crate::api::Bill;

/// A model's prices, in US dollars per million tokens. The Gateway knows none of its own.
///
/// ```
/// use pvisor_gateway::Price;
///
/// let price = Price::per_million(3.0, 15.0)
///     .cache_read(0.3)
///     .cache_write(3.75)
///     .above(200_000, Price::per_million(6.0, 22.5))
///     .per_use("web_search_requests", 0.01);
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Price {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    cache_write_hour: Option<f64>,
    steps: BTreeMap<u64, Price>,
    tiers: BTreeMap<String, Price>,
    uses: BTreeMap<String, f64>,
}

/// Dollars per token.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rates {
    pub(crate) input: f64,
    pub(crate) output: f64,
}

impl Rates {
    pub(crate) fn max(self, other: Self) -> Self {
        Self { input: self.input.max(other.input), output: self.output.max(other.output) }
    }

    pub(crate) fn cost(self, input: u64, output: u64) -> f64 {
        input as f64 * self.input + output as f64 * self.output
    }
}

impl Price {
    /// The prices of input and output. Cached tokens cost as much as input until they are given a price.
    pub fn per_million(input: f64, output: f64) -> Self {
        let (steps, tiers, uses) = Default::default();
        Self { input, output, cache_read: None, cache_write: None, cache_write_hour: None, steps, tiers, uses }
    }

    /// The price of input that is read from a cache.
    #[must_use]
    pub fn cache_read(self, per_million: f64) -> Self {
        Self { cache_read: Some(per_million), ..self }
    }

    /// The price of input that is written to a cache.
    #[must_use]
    pub fn cache_write(self, per_million: f64) -> Self {
        Self { cache_write: Some(per_million), ..self }
    }

    /// The price of input that is written to a cache for the longer time: Anthropic's hour, or OpenAI's twelve.
    #[must_use]
    pub fn cache_write_hour(self, per_million: f64) -> Self {
        Self { cache_write_hour: Some(per_million), ..self }
    }

    /// The prices of a whole call whose prompt is longer than `prompt_tokens`.
    #[must_use]
    pub fn above(mut self, prompt_tokens: u64, price: Price) -> Self {
        self.steps.insert(prompt_tokens, price);
        self
    }

    /// The prices at a `service_tier` or `speed`, such as `priority`. A tier without prices has an unknown cost.
    #[must_use]
    pub fn tier(mut self, name: impl Into<String>, price: Price) -> Self {
        self.tiers.insert(name.into(), price);
        self
    }

    /// Dollars for each use of a tool that the provider runs: a key of Anthropic's `server_tool_use`, or
    /// a Responses item type such as `web_search_call`. A use without a price makes the call's cost unknown,
    /// and a cost budget refuses a request that offers such a tool.
    #[must_use]
    pub fn per_use(mut self, name: impl Into<String>, dollars: f64) -> Self {
        self.uses.insert(name.into(), dollars);
        self
    }

    pub(crate) fn is_valid(&self) -> bool {
        let own = [Some(self.input), Some(self.output), self.cache_read, self.cache_write, self.cache_write_hour];
        own.iter().flatten().chain(self.uses.values()).all(|price| price.is_finite() && *price >= 0.0)
            && self.steps.values().chain(self.tiers.values()).all(Self::is_valid)
    }

    fn at(&self, tier: Option<&str>) -> Option<&Self> {
        tier.map_or(Some(self), |tier| self.tiers.get(tier))
    }

    /// The most that a token can cost in a call with at most this prompt.
    pub(crate) fn highest(&self, tier: Option<&str>, prompt_tokens: u64) -> Option<Rates> {
        let price = self.at(tier)?;
        let rates = price.steps.range(..prompt_tokens).map(|(_, step)| step).chain([price]).map(|price| {
            let cached = [price.cache_read, price.cache_write, price.cache_write_hour];
            Rates { input: cached.into_iter().flatten().fold(price.input, f64::max) / 1e6, output: price.output / 1e6 }
        });
        rates.reduce(Rates::max)
    }

    pub(crate) fn has_fee(&self, name: &str) -> bool {
        self.uses.contains_key(name)
    }

    /// For each tool that was used, its fees if they are known.
    pub(crate) fn fees(&self, bill: &Bill) -> impl Iterator<Item = Option<f64>> {
        let used = bill.uses.iter().filter(|(_, count)| **count > 0);
        used.map(|(name, &count)| Some(self.uses.get(name)? * count as f64))
    }

    /// The cost of a whole call. `other` gives the price of a further model that had a share in it.
    pub(crate) fn cost<'a>(&'a self, bill: &Bill, other: impl Fn(&str) -> Option<&'a Self>) -> Option<f64> {
        let shares = bill.report.shares().map(|share| {
            let price = share.model.map_or(Some(self), &other)?;
            price.at(bill.tier.as_deref())?.of_tokens(share.usage)
        });
        shares.chain(self.fees(bill)).sum()
    }

    fn of_tokens(&self, usage: Usage) -> Option<f64> {
        let (prompt, output) = (usage.prompt_tokens?, usage.completion_tokens?);
        let price = self.steps.range(..prompt).next_back().map_or(self, |(_, step)| step);
        let (read, written) = (usage.cached_tokens.unwrap_or(0), usage.cache_write_tokens.unwrap_or(0));
        let long = usage.long_cache_write_tokens.unwrap_or(0).min(written);
        let write_price = price.cache_write.unwrap_or(price.input);
        let tokens = [
            (prompt.saturating_sub(read).saturating_sub(written), price.input),
            (read, price.cache_read.unwrap_or(price.input)),
            (written - long, write_price),
            (long, price.cache_write_hour.unwrap_or(write_price)),
            (output, price.output),
        ];
        Some(tokens.iter().map(|&(count, price)| count as f64 * price).sum::<f64>() / 1e6)
    }
}
