//! Model calls as Effects.
//!
//! The exchange is the record of a call. The Effect only makes it visible beside files and connections,
//! so calls in quick succession share one, with a count, and do not each pay for a second event.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use bundle::{
    Dimension, Effect, EffectState,
    exchange::{Ending, Exchange, Operation},
};
use pvisor_core::driver::{Context, Origin};

use crate::lock;

/// A call within this time of the last Effect waits for the next one.
const WINDOW: Duration = Duration::from_millis(100);

pub(crate) struct Effects {
    context: Context,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reported_at: Option<Instant>,
    waiting: HashMap<(Kind, Origin), Tally>,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    operation: Operation,
    target: String,
    state: EffectState,
}

pub(crate) struct Tally {
    count: u64,
    tokens: Option<u64>,
    /// The first call's, if it has one.
    error: Option<String>,
}

impl Effects {
    pub(crate) fn new(context: Context) -> Arc<Self> {
        Arc::new(Self { context, state: Mutex::default() })
    }

    /// Listing models and counting tokens are Effects only when they are refused. A replayed reply is none.
    pub(crate) fn describe(exchange: &Exchange) -> Option<(Kind, Tally)> {
        let state = match (exchange.ending, exchange.operation) {
            _ if exchange.replayed.is_some() => return None,
            (Ending::Refused, _) => EffectState::Denied,
            (_, Operation::Models | Operation::CountTokens | Operation::Retrieve) => return None,
            (Ending::Complete, _) => EffectState::Performed,
            _ => EffectState::Failed,
        };
        let target = exchange.upstream_model.as_ref().or(exchange.model.as_ref()).unwrap_or(&exchange.request).clone();
        let tokens =
            exchange.usage.and_then(|usage| Some(usage.prompt_tokens?.saturating_add(usage.completion_tokens?)));
        Some((
            Kind { operation: exchange.operation, target, state },
            Tally { count: 1, tokens, error: exchange.error.clone() },
        ))
    }

    pub(crate) fn add(self: &Arc<Self>, (kind, tally): (Kind, Tally), origin: Origin) {
        let mut state = lock(&self.state);
        let is_first = state.waiting.is_empty();
        let (count, tokens) = (tally.count, tally.tokens);
        let merge = |held: &mut Tally| {
            held.count += count;
            held.tokens = held.tokens.zip(tokens).map(|(held, more)| held.saturating_add(more));
        };
        state.waiting.entry((kind, origin)).and_modify(merge).or_insert(tally);
        if state.reported_at.is_none_or(|at| at.elapsed() >= WINDOW) {
            self.report(&mut state);
        } else if let (true, Ok(runtime)) = (is_first, tokio::runtime::Handle::try_current()) {
            let effects = Arc::downgrade(self);
            runtime.spawn(async move {
                tokio::time::sleep(WINDOW).await;
                effects.upgrade().inspect(|effects| effects.flush());
            });
        }
    }

    pub(crate) fn flush(&self) {
        self.report(&mut lock(&self.state));
    }

    fn report(&self, state: &mut State) {
        if !state.waiting.is_empty() {
            state.reported_at = Some(Instant::now());
        }
        for ((kind, origin), tally) in state.waiting.drain() {
            let action =
                if kind.operation == Operation::Unknown { "request".to_owned() } else { kind.operation.to_string() };
            let mut effect = Effect::new(Dimension::Model, action, kind.target, kind.state).with("count", tally.count);
            effect.detail.extend(tally.tokens.map(|tokens| ("tokens".to_owned(), tokens.into())));
            effect.detail.extend(tally.error.map(|error| ("error".to_owned(), error.into())));
            if let Err(cause) = self.context.report(effect, &origin) {
                tracing::error!(%cause, "a model Effect could not be recorded");
            }
        }
    }
}
