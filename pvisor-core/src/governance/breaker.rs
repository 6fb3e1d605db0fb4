//! The breaker, as data: what it covers, what it does, and when it trips by itself.

use std::{fmt, time::Duration};

use bundle::{AttemptId, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{GovernanceError, Result};

/// The Runs that a trip covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TripScope {
    /// One Run, and its delegates, forks and replays.
    Run(RunId),
    /// All of one tenant's.
    Tenant,
    /// All of every tenant's.
    Everyone,
}

impl fmt::Display for TripScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(run_id) => write!(f, "run {run_id}"),
            plain => plain.serialize(f),
        }
    }
}

/// What a trip does to live Runs, mildest first. New actions stop either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TripMode {
    /// Their processes stand still and their actions wait, until the breaker is reset.
    Pause,
    /// Their processes are killed, and their outcome is `cancelled`.
    End,
}

/// A tripped breaker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trip {
    /// What it covers.
    pub scope: TripScope,
    /// What it does.
    pub mode: TripMode,
    /// Who tripped it.
    pub by: String,
    /// Why.
    pub reason: String,
    /// When.
    pub at: Timestamp,
}

impl Trip {
    /// A trip as of now.
    pub fn new(scope: TripScope, mode: TripMode, by: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { scope, mode, by: by.into(), reason: reason.into(), at: Timestamp::now() }
    }
}

impl fmt::Display for Trip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tripped the breaker ({}): {}", self.by, self.scope, self.reason)
    }
}

/// A threshold at which the breaker trips by itself. It counts from the last reset.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Tripwire {
    pub(super) threshold: TripThreshold,
    pub(super) within: Option<Duration>,
    pub(super) mode: TripMode,
    pub(super) whole_tenant: bool,
}

/// What a [`Tripwire`] counts, and the sum at which it trips.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TripThreshold {
    /// Tokens spent.
    Tokens(u64),
    /// What they cost.
    CostUsd(f64),
    /// Actions denied.
    Denials(u64),
}

impl Tripwire {
    fn new(threshold: TripThreshold) -> Self {
        Self { threshold, within: None, mode: TripMode::Pause, whole_tenant: false }
    }

    /// Pauses a Run that has spent this many tokens.
    pub fn tokens(tokens: u64) -> Self {
        Self::new(TripThreshold::Tokens(tokens))
    }

    #[cfg(feature = "governance")]
    pub(super) fn counts_cost(&self) -> bool {
        matches!(self.threshold, TripThreshold::CostUsd(_))
    }

    /// Pauses a Run that has cost this much. A call to a model without a price is then denied.
    pub fn cost_usd(cost: f64) -> Self {
        Self::new(TripThreshold::CostUsd(cost))
    }

    /// Pauses a Run of which the governor has denied this many actions.
    pub fn denials(denials: u64) -> Self {
        Self::new(TripThreshold::Denials(denials))
    }

    /// Counts only what is this recent.
    pub fn within(self, window: Duration) -> Self {
        Self { within: Some(window), ..self }
    }

    /// Sets what becomes of live Runs.
    pub fn mode(self, mode: TripMode) -> Self {
        Self { mode, ..self }
    }

    /// Counts and stops all of a tenant's Runs together. Only a governor's own policy can have such a tripwire.
    pub fn whole_tenant(self) -> Self {
        Self { whole_tenant: true, ..self }
    }

    /// What it counts, and up to where.
    pub fn threshold(&self) -> TripThreshold {
        self.threshold
    }

    /// How recent a thing must be to count, if that is limited.
    pub fn get_within(&self) -> Option<Duration> {
        self.within
    }

    /// What becomes of live Runs.
    pub fn get_mode(&self) -> TripMode {
        self.mode
    }

    /// Whether it counts and stops all of a tenant's Runs together.
    pub fn is_whole_tenant(&self) -> bool {
        self.whole_tenant
    }

    pub(crate) fn check(&self) -> Result<()> {
        let is_positive = match self.threshold {
            TripThreshold::Tokens(count) | TripThreshold::Denials(count) => count > 0,
            TripThreshold::CostUsd(cost) => cost.is_finite() && cost > 0.0,
        };
        if is_positive && self.within != Some(Duration::ZERO) {
            return Ok(());
        }
        Err(GovernanceError::InvalidRule { rule: self.to_string(), cause: "its numbers must be above zero".to_owned() })
    }
}

impl fmt::Display for Tripwire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.threshold {
            TripThreshold::Tokens(tokens) => write!(f, "{tokens} tokens")?,
            TripThreshold::CostUsd(cost) => write!(f, "{cost} USD")?,
            TripThreshold::Denials(denials) => write!(f, "{denials} denials")?,
        }
        self.within.map_or(Ok(()), |window| write!(f, " within {window:?}"))
    }
}

/// Where a governed Attempt stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunState {
    /// Its processes run.
    Running,
    /// Its processes stand still.
    Paused,
    /// Its processes are gone.
    Ended,
}

/// What a live Attempt tells its governor. Hearing one twice changes nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Pulse {
    /// The Run.
    pub run_id: RunId,
    /// The Attempt.
    pub attempt_id: AttemptId,
    /// The Runs that this one descends from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<RunId>,
    /// The start of its task.
    #[serde(default)]
    pub task: Option<String>,
    /// Its agent.
    #[serde(default)]
    pub agent: Option<String>,
    /// Where it stands.
    pub state: RunState,
    /// The tokens that the Attempt has spent so far.
    #[serde(default)]
    pub tokens: u64,
    /// What it has cost so far, where prices are known.
    #[serde(default)]
    pub cost_usd: f64,
    /// The tripwires of the Run's own policy. They count and stop that Run alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tripwires: Vec<Tripwire>,
}

impl Pulse {
    /// The pulse of a running Attempt that has spent nothing.
    pub fn new(run_id: RunId, attempt_id: AttemptId) -> Self {
        let (parents, tripwires) = (Vec::new(), Vec::new());
        Self {
            run_id,
            attempt_id,
            parents,
            task: None,
            agent: None,
            state: RunState::Running,
            tokens: 0,
            cost_usd: 0.0,
            tripwires,
        }
    }
}
