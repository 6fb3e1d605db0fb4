//! A gate's part in a live Attempt: the journal, the pulse, and the end.

use std::sync::{Mutex, OnceLock};

use bundle::{Dimension, Effect, EffectState, Outcome, Record};
use serde::Serialize;

use super::{Action, Answer, Cause, Decision, Denial, Gate, Pulse, RunState, Trip, lock};
use crate::driver::{Context, Origin};

/// The live Attempt that a gate belongs to.
pub(super) struct Attendance {
    /// It has no gate, or the two would keep each other alive.
    context: Context,
    pulse: Mutex<Pulse>,
    /// The tokens and the cost that the governor has heard of.
    reported: Mutex<(u64, f64)>,
    /// Why the breaker ended the Run.
    stopped: OnceLock<Denial>,
}

impl Attendance {
    pub(super) fn has_unreported_spend(&self) -> bool {
        let reported = *lock(&self.reported);
        let pulse = lock(&self.pulse);
        (pulse.tokens, pulse.cost_usd) != reported
    }

    pub(super) fn without_secrets(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.context.recorder().mask(text.as_bytes())).into_owned()
    }

    /// The denial of everything, once the Attempt has ended.
    pub(super) fn end(&self) -> Option<Decision> {
        self.context.outcome().map(|outcome| self.denial(outcome))
    }

    pub(super) async fn ended(&self) -> Decision {
        self.denial(self.context.ended().await)
    }

    fn denial(&self, outcome: Outcome) -> Decision {
        let reason = match outcome {
            Outcome::LimitExceeded(limit) => format!("the Run was ended by its {limit} limit"),
            _ => "the Attempt has ended".to_owned(),
        };
        match self.stopped.get() {
            Some(stop) => Decision::new(Answer::Deny, stop.cause(), stop.reason()),
            None => Decision::new(Answer::Deny, Cause::Abandoned, reason),
        }
    }
}

/// The Effect of an action of the host's own.
pub(super) fn external(verb: &str, action: &Action, state: EffectState) -> Effect {
    let Action { name, arguments, tool_call_id, .. } = action.abridged();
    let mut effect = Effect::new(Dimension::External, verb, name, state).with("arguments", arguments);
    effect.tool_call_id = tool_call_id;
    effect
}

impl Gate {
    pub(super) fn attend(self, context: Context, pulse: Pulse) -> Self {
        let run_id = Some(pulse.run_id);
        let attendance =
            Attendance { context, pulse: pulse.into(), reported: Mutex::default(), stopped: OnceLock::new() };
        Self { run_id, attempt: Some(attendance.into()), ..self }
    }

    /// Counts what the gate's Attempt has spent towards the breaker's tripwires. A Gateway does this for its calls.
    pub fn spend(&self, tokens: u64, cost_usd: f64) {
        if let Some(attempt) = &self.attempt {
            let mut pulse = lock(&attempt.pulse);
            pulse.tokens = pulse.tokens.saturating_add(tokens);
            pulse.cost_usd += if cost_usd > 0.0 { cost_usd.min(1e12) } else { 0.0 };
        }
    }

    pub(super) fn record(&self, record: &(impl Record + Serialize)) {
        self.journal(|context| context.recorder().record(record).map(drop));
    }

    pub(super) fn report(&self, effect: Effect) {
        self.journal(|context| context.report(effect, &Origin::default()));
    }

    /// Writes until the seal, since an external action can end after the breaker has ended its Run.
    /// A record that cannot be written is counted in the Bundle's manifest.
    fn journal(&self, write: impl FnOnce(&Context) -> bundle::Result<()>) {
        if let Some(Err(cause)) = self.attempt.as_ref().map(|attempt| write(&attempt.context)) {
            tracing::warn!(%cause, "a record of governance is missing from the journal");
        }
    }

    /// Tells the governor where the Attempt stands. It returns the trip that covers it, or the denial for no answer.
    pub(super) async fn pulse(&self) -> Result<Option<Trip>, Decision> {
        let (Some(governor), Some(attempt)) = (&self.governor, &self.attempt) else { return Ok(None) };
        let pulse = lock(&attempt.pulse).clone();
        let trip = self.in_time(governor.pulse(&pulse)).await?;
        *lock(&attempt.reported) = (pulse.tokens, pulse.cost_usd);
        Ok(trip)
    }

    pub(super) fn state(&self) -> RunState {
        self.attempt.as_ref().map_or(RunState::Ended, |attempt| lock(&attempt.pulse).state)
    }

    pub(super) fn set_state(&self, state: RunState) {
        if let Some(attempt) = &self.attempt {
            lock(&attempt.pulse).state = state;
        }
    }

    pub(super) fn stopped(&self) -> Option<&Denial> {
        self.attempt.as_ref()?.stopped.get()
    }

    /// Notes why the breaker is about to end the Attempt.
    pub(super) fn set_stopped(&self, why: Decision) {
        if let Some(attempt) = &self.attempt {
            attempt.stopped.get_or_init(|| Denial::new("the Run", why));
        }
    }
}
