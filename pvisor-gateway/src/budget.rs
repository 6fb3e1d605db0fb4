//! Limits on tokens, cost and calls. A call reserves its worst case before it is sent.

mod demand;

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use pvisor_core::policy::ModelBudget;
pub use pvisor_core::policy::Spent;
use tokio::{sync::Notify, time::Instant};

use crate::{
    lock,
    refusal::{Reason, Refusal},
};
pub(crate) use demand::{Demand, guess_tokens};

/// No model is taken to write more than this in one reply.
const LONGEST_OUTPUT: u64 = 1 << 18;
/// How long a call waits for others to settle. The Anthropic SDK gives up after 300 s.
const PATIENCE: Duration = Duration::from_secs(240);

/// Limits on what may be spent. There are none until they are set. A Run adds them to its policy's [`ModelBudget`].
///
/// Clones share what is spent, so one budget can cover several Gateways. That holds for a clone with other limits too:
/// for a budget of each Run's own, start each from [`new`](Self::new).
#[derive(Clone, Debug)]
pub struct Budget {
    tokens: Option<u64>,
    usd: Option<f64>,
    calls: Option<u64>,
    default_cap: u64,
    ledger: Arc<Ledger>,
}

#[derive(Debug, Default)]
struct Ledger {
    state: Mutex<State>,
    settled: Notify,
}

#[derive(Debug, Default)]
struct State {
    spent: Spent,
    reserved: Charge,
    in_flight: u64,
    /// The last prompt's tokens, as guessed and as reported.
    last_prompt: (u64, u64),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Charge {
    pub(crate) tokens: u64,
    pub(crate) usd: f64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { tokens: None, usd: None, calls: None, default_cap: 16_384, ledger: Arc::default() }
    }
}

impl Budget {
    /// No limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits the sum of input and output tokens, cached ones included.
    #[must_use]
    pub fn tokens(self, limit: u64) -> Self {
        Self { tokens: Some(limit), ..self }
    }

    /// Limits the cost in US dollars. A model without a [`Price`](crate::Price) is then refused.
    #[must_use]
    pub fn cost_usd(self, limit: f64) -> Self {
        Self { usd: Some(limit), ..self }
    }

    /// Limits the number of calls that spend tokens.
    #[must_use]
    pub fn calls(self, limit: u64) -> Self {
        Self { calls: Some(limit), ..self }
    }

    /// The output cap for a request that has none, once what is left would not cover the longest
    /// reply. The default is 16,384; lower it for a model that rejects so high a cap.
    #[must_use]
    pub fn default_cap(self, tokens: u64) -> Self {
        Self { default_cap: tokens.max(1), ..self }
    }

    /// What has been charged so far.
    pub fn spent(&self) -> Spent {
        lock(&self.ledger.state).spent
    }

    pub(crate) fn limits(&self) -> ModelBudget {
        let limits = self.tokens.into_iter().fold(ModelBudget::new(), ModelBudget::tokens);
        let limits = self.usd.into_iter().fold(limits, ModelBudget::cost_usd);
        self.calls.into_iter().fold(limits, ModelBudget::calls)
    }

    /// A further budget for one Attempt, unless this one holds the Attempt to its policy's anyway.
    pub(crate) fn for_attempt(&self, limits: ModelBudget, spent: Spent) -> Option<Self> {
        (limits != self.limits() || spent != Spent::default()).then(|| Self {
            tokens: limits.get_tokens(),
            usd: limits.get_cost_usd(),
            calls: limits.get_calls(),
            default_cap: self.default_cap,
            ledger: Arc::new(Ledger { state: State { spent, ..State::default() }.into(), settled: Notify::new() }),
        })
    }

    /// Reserves in `inner` and then in this budget, which other Attempts may share.
    pub(crate) async fn reserve_within(&self, inner: Option<&Self>, demand: Demand) -> Result<Reservation, Refusal> {
        let Some(inner) = inner else { return self.reserve(demand).await };
        let mut reservation = inner.reserve(demand).await?;
        match self.reserve(Demand { cap: reservation.imposed_cap().or(demand.cap), ..demand }).await {
            Ok(outer) => {
                reservation.cap = reservation.cap.into_iter().chain(outer.cap).min();
                reservation.outer = Some(Box::new(outer));
                Ok(reservation)
            }
            Err(refusal) => {
                lock(&inner.ledger.state).spent.calls -= 1;
                Err(refusal)
            }
        }
    }

    pub(crate) fn is_valid(&self) -> bool {
        self.usd.is_none_or(|limit| limit >= 0.0)
    }

    pub(crate) fn limits_cost(&self) -> bool {
        self.usd.is_some()
    }

    /// Whether the size of a call matters.
    pub(crate) fn is_metered(&self) -> bool {
        self.tokens.is_some() || self.usd.is_some()
    }

    /// The limits in words, if there are any.
    pub(crate) fn describe(&self) -> Option<String> {
        let limits = [
            self.tokens.map(|limit| format!("{limit} tokens")),
            self.usd.map(|limit| format!("${limit}")),
            self.calls.map(|limit| format!("{limit} calls")),
        ];
        limits.into_iter().flatten().reduce(|all, limit| format!("{all}, {limit}"))
    }

    /// Waits while other calls hold what this one needs, since they seldom use all that they reserve.
    async fn reserve(&self, demand: Demand) -> Result<Reservation, Refusal> {
        let mut deadline = None;
        loop {
            let settled = pin!(self.ledger.settled.notified());
            if let Some(reservation) = self.try_reserve(demand)? {
                return Ok(reservation);
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
            if tokio::time::timeout_at(deadline, settled).await.is_err() {
                return Err(Reason::Busy.because("calls in flight have reserved the rest of the budget; try again"));
            }
        }
    }

    fn try_reserve(&self, demand: Demand) -> Result<Option<Reservation>, Refusal> {
        let mut state = lock(&self.ledger.state);
        if let Some(limit) = self.calls.filter(|&limit| state.spent.calls >= limit) {
            return Err(Reason::Budget.because(format!("the budget of {limit} calls is spent")));
        }
        let (mut held, mut cap) = (Charge::default(), None);
        if self.is_metered() {
            let Some(planned) = self.plan(&state, demand)? else {
                return Ok(None);
            };
            (held, cap) = (planned.0, Some(planned.1));
        }
        state.spent.calls += 1;
        state.in_flight += 1;
        state.reserved = Charge { tokens: state.reserved.tokens + held.tokens, usd: state.reserved.usd + held.usd };
        Ok(Some(Reservation {
            ledger: Arc::clone(&self.ledger),
            held,
            charge: Charge::default(),
            demand,
            cap,
            outer: None,
        }))
    }

    /// What to reserve and the cap that goes with it, or `None` if the call has to wait.
    fn plan(&self, state: &State, demand: Demand) -> Result<Option<(Charge, u64)>, Refusal> {
        let left = Charge {
            tokens: self.tokens.unwrap_or(u64::MAX).saturating_sub(state.spent.tokens),
            usd: self.usd.unwrap_or(f64::INFINITY) - state.spent.cost_usd,
        };
        let free =
            Charge { tokens: left.tokens.saturating_sub(state.reserved.tokens), usd: left.usd - state.reserved.usd };
        // If the last guess was too low, this one probably is too: by as many tokens, or in proportion if that is less.
        let (guessed, reported) = state.last_prompt;
        let shortfall = reported.saturating_sub(guessed);
        let guess = demand
            .input_guess
            .saturating_add(shortfall.min(shortfall.saturating_mul(demand.input_guess) / guessed.max(1)));
        let bound = demand.input_bound.max(guess);

        let wanted = demand.cap.unwrap_or(self.default_cap);
        let lowest = demand.lowest_cap.min(wanted);
        let Some(likely) = demand.room(left, guess).filter(|&room| room >= lowest) else {
            return Err(Reason::Budget.because(self.explain(left, demand.charge(guess, lowest))));
        };
        let certain = demand.room(free, bound);
        let cap = match certain {
            Some(room) if demand.cap.is_none() && room >= LONGEST_OUTPUT => LONGEST_OUTPUT,
            Some(room) if room >= wanted.min(self.default_cap).max(lowest) => room.min(wanted),
            _ if state.in_flight > 0 => return Ok(None),
            // The call is alone, and takes all that is left. Half of the likely room is a margin for the guess.
            _ if likely >= wanted => wanted,
            _ => certain.unwrap_or(0).max(likely / 2).max(lowest),
        };
        let worst = demand.charge(bound, cap);
        Ok(Some((Charge { tokens: worst.tokens.min(free.tokens), usd: worst.usd.min(free.usd) }, cap)))
    }

    fn explain(&self, left: Charge, need: Charge) -> String {
        match self.tokens.filter(|_| need.tokens > left.tokens) {
            Some(limit) => {
                format!(
                    "the budget of {limit} tokens has {} left, and this call needs about {}",
                    left.tokens, need.tokens
                )
            }
            None => {
                let (limit, left) = (self.usd.unwrap_or_default(), left.usd.max(0.0));
                format!("the budget of ${limit} has ${left:.6} left, and this call needs about ${:.6}", need.usd)
            }
        }
    }
}

/// A call's hold on the budget. Dropping it charges nothing.
#[derive(Debug)]
pub(crate) struct Reservation {
    ledger: Arc<Ledger>,
    held: Charge,
    charge: Charge,
    pub(crate) demand: Demand,
    /// The most that one reply may hold, if tokens or cost are limited.
    pub(crate) cap: Option<u64>,
    /// The same call's hold on a second budget.
    outer: Option<Box<Reservation>>,
}

impl Reservation {
    /// The cap that the request has to be given.
    pub(crate) fn imposed_cap(&self) -> Option<u64> {
        self.cap.filter(|&cap| cap < self.demand.cap.unwrap_or(LONGEST_OUTPUT))
    }

    pub(crate) fn settle(mut self, charge: Charge, prompt_tokens: Option<u64>) {
        self.charge = charge;
        if let Some(outer) = self.outer.take() {
            outer.settle(charge, prompt_tokens);
        }
        if let Some(reported) = prompt_tokens.filter(|_| self.cap.is_some() && self.demand.is_plain) {
            lock(&self.ledger.state).last_prompt = (self.demand.input_guess, reported);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = lock(&self.ledger.state);
        state.in_flight -= 1;
        state.reserved.tokens -= self.held.tokens;
        state.reserved.usd = if state.in_flight == 0 { 0.0 } else { state.reserved.usd - self.held.usd };
        state.spent.tokens = state.spent.tokens.saturating_add(self.charge.tokens);
        state.spent.cost_usd += self.charge.usd;
        drop(state);
        if self.cap.is_some() {
            self.ledger.settled.notify_waiters();
        }
    }
}
