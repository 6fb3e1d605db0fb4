//! The Attempts that are alive, as their pulses say.

use std::time::Duration;

use bundle::{AttemptId, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    AuditEvent, Authority, audit, trips,
    usage::{Usage, micro_usd},
};
use crate::governance::{
    GovernanceError, Pulse, Result, RunState, Trip, Tripwire,
    store::{Cell, Transaction},
};

/// A pulse that says nothing new is written down this often.
const NOTED: Duration = Duration::from_secs(5);
/// An Attempt that has been silent for this long has lost its host.
const SILENT: Duration = Duration::from_secs(15);
/// Its totals are kept for this long, in case it speaks again.
pub(super) const KEPT: Duration = Duration::from_hours(7 * 24);

/// An Attempt that the governor hears from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LiveRun {
    /// The Run.
    pub run_id: RunId,
    /// The Attempt.
    pub attempt_id: AttemptId,
    /// The Runs that it descends from.
    pub parents: Vec<RunId>,
    /// The actor that runs it.
    pub runner: String,
    /// The start of its task.
    pub task: Option<String>,
    /// Its agent.
    pub agent: Option<String>,
    /// Where it stands.
    pub state: RunState,
    /// The tokens that it has spent.
    pub tokens: u64,
    /// What it has cost, where prices are known.
    pub cost_usd: f64,
    /// When it was first heard from.
    pub started_at: Timestamp,
    /// When it was last heard from, to within five seconds.
    pub seen_at: Timestamp,
}

fn load(transaction: &mut Transaction<'_>, pulse: &Pulse, actor: &str) -> Result<Option<LiveRun>> {
    let one = "SELECT body FROM governance_runs WHERE tenant = $1 AND attempt_id = $2";
    match transaction.one::<LiveRun>(one, &[Cell::text(pulse.attempt_id)])? {
        Some(known) if known.runner != actor || known.run_id != pulse.run_id => Err(GovernanceError::OtherRunner),
        known => Ok(known),
    }
}

/// The Runs that this one descends from, as its host has said. An agent that asks for itself would leave them out.
pub(super) fn parents(transaction: &mut Transaction<'_>, run_id: RunId) -> Result<Vec<RunId>> {
    let attempts = "SELECT body FROM governance_runs WHERE tenant = $1 AND run_id = $2";
    let attempts: Vec<LiveRun> = transaction.all(attempts, &[Cell::text(run_id)])?;
    Ok(attempts.into_iter().flat_map(|live| live.parents).collect())
}

fn note(transaction: &mut Transaction<'_>, pulse: &Pulse, actor: &str, tripwires: &[Tripwire]) -> Result<()> {
    let (known, now) = (load(transaction, pulse, actor)?, transaction.now);
    if known.is_none() {
        transaction
            .execute("DELETE FROM governance_runs WHERE tenant = $1 AND seen < $2", &[Cell::time(now - KEPT)])?;
    }
    let (tokens, cost_usd) = known.as_ref().map_or((0, 0.0), |known| (known.tokens, known.cost_usd));
    let before = known.as_ref().map(|known| known.state);
    let start = |text: &Option<String>| text.as_ref().map(|text| format!("{text:.500}"));
    // Pulses can overtake each other, so totals never fall and an end is final.
    let live = LiveRun {
        run_id: pulse.run_id,
        attempt_id: pulse.attempt_id,
        parents: pulse.parents.clone(),
        runner: actor.to_owned(),
        task: start(&pulse.task),
        agent: start(&pulse.agent),
        state: before.filter(|state| *state == RunState::Ended).unwrap_or(pulse.state),
        tokens: tokens.max(pulse.tokens),
        cost_usd: cost_usd.max(pulse.cost_usd),
        started_at: known.map_or(now, |known| known.started_at),
        seen_at: now,
    };
    transaction.execute(
        "INSERT INTO governance_runs (tenant, attempt_id, run_id, seen, body) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (tenant, attempt_id) DO UPDATE SET seen = excluded.seen, body = excluded.body",
        &[Cell::text(live.attempt_id), Cell::text(live.run_id), Cell::time(now), Cell::json(&live)?],
    )?;
    if before != Some(live.state) {
        audit::append(
            transaction,
            actor,
            AuditEvent::Run { run_id: live.run_id, attempt_id: live.attempt_id, state: live.state },
        )?;
    }
    let spent =
        Usage { tokens: live.tokens - tokens, micro_usd: micro_usd(live.cost_usd) - micro_usd(cost_usd), denials: 0 };
    trips::count(transaction, Some(live.run_id), spent, tripwires)
}

impl Authority {
    /// The tenant's Attempts that are running or paused, oldest first.
    pub async fn live_runs(&self) -> Result<Vec<LiveRun>> {
        self.read(|transaction| {
            let recent = "SELECT body FROM governance_runs WHERE tenant = $1 AND seen > $2 ORDER BY attempt_id";
            let mut runs: Vec<LiveRun> = transaction.all(recent, &[Cell::time(transaction.now - SILENT)])?;
            runs.retain(|live| live.state != RunState::Ended);
            Ok(runs)
        })
        .await
    }

    /// What [`Governor::pulse`](crate::governance::Governor::pulse) does, with a typed error.
    ///
    /// Only the actor that first spoke for an Attempt can go on to: another gets [`GovernanceError::OtherRunner`].
    pub async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>> {
        if !(pulse.cost_usd.is_finite() && pulse.cost_usd >= 0.0) {
            return Err(GovernanceError::invalid("the cost", "expected a number from 0 up"));
        }
        trips::check_parents(&pulse.parents)?;
        let tripwires = trips::tripwires(&self.rulebook(), &pulse.tripwires)?;
        let (heard, actor) = (pulse.clone(), self.actor.clone());
        let (trip, is_news) = self
            .read(move |transaction| {
                let is_news = load(transaction, &heard, &actor)?.is_none_or(|known| {
                    (known.state, known.tokens, known.cost_usd) != (heard.state, heard.tokens, heard.cost_usd)
                        || transaction.now > known.seen_at + NOTED
                });
                Ok((trips::covering(transaction, Some(heard.run_id), &heard.parents)?, is_news))
            })
            .await?;
        // A Run that has yet to obey must not wait for a writer. Its next pulse brings the same news.
        if !is_news || (trip.is_some() && pulse.state == RunState::Running) {
            return Ok(trip);
        }
        let pulse = pulse.clone();
        self.write(move |transaction, actor| {
            note(transaction, &pulse, actor, &tripwires)?;
            trips::covering(transaction, Some(pulse.run_id), &pulse.parents)
        })
        .await
    }
}
