//! The stored breaker, and the tripwires that trip it.

use bundle::RunId;

use super::{
    AuditEvent, Authority,
    audit::{self, GOVERNOR},
    check_remark, span,
    usage::{self, Usage, micro_usd},
};
use crate::{
    governance::{
        GovernanceError, Result, Trip, TripMode, TripScope, TripThreshold, Tripwire,
        store::{Cell, Transaction},
    },
    policy::Rulebook,
};

/// The most tripwires that a request may bring, since each costs a query.
const MOST: usize = 64;
/// The longest line of forks and delegates.
const MOST_PARENTS: usize = 10_000;
const STANDING: &str = "SELECT body FROM governance_breakers WHERE tenant IN ($1, '*') AND body <> '' ORDER BY scope";

pub(super) fn check_parents(parents: &[RunId]) -> Result<Vec<RunId>> {
    if parents.len() > MOST_PARENTS {
        return Err(GovernanceError::invalid("the list of parents", format!("it has more than {MOST_PARENTS}")));
    }
    Ok(parents.to_vec())
}

/// The governor's tripwires and a Run's.
pub(super) fn tripwires(rulebook: &Rulebook, brought: &[Tripwire]) -> Result<Vec<Tripwire>> {
    if brought.len() > MOST || brought.iter().any(|tripwire| tripwire.whole_tenant) {
        return Err(GovernanceError::invalid(
            "the list of tripwires",
            format!("a Run brings up to {MOST}, for itself alone"),
        ));
    }
    brought.iter().try_for_each(Tripwire::check)?;
    Ok([rulebook.tripwires(), brought].concat())
}

/// The strongest trip that covers a Run, or the actions that belong to none.
pub(super) fn covering(
    transaction: &mut Transaction<'_>,
    run_id: Option<RunId>,
    parents: &[RunId],
) -> Result<Option<Trip>> {
    let wide = "SELECT body FROM governance_breakers
        WHERE tenant IN ($1, '*') AND scope IN ('everyone', 'tenant', $2) AND body <> ''";
    let mut trips: Vec<Trip> =
        transaction.all(wide, &[Cell::text(run_id.map_or(TripScope::Tenant, TripScope::Run))])?;
    if !parents.is_empty() {
        let standing: Vec<Trip> = transaction.all(STANDING, &[])?;
        trips.extend(
            standing.into_iter().filter(|trip| matches!(trip.scope, TripScope::Run(run) if parents.contains(&run))),
        );
    }
    Ok(trips.into_iter().max_by_key(|trip| trip.mode))
}

fn load(transaction: &mut Transaction<'_>, scope: TripScope) -> Result<Option<Trip>> {
    let one = "SELECT body FROM governance_breakers WHERE tenant IN ($1, '*') AND scope = $2 AND body <> ''";
    transaction.one(one, &[Cell::text(scope)])
}

/// A row outlives its trip, to say when it was last reset.
fn store(transaction: &mut Transaction<'_>, trip: &Trip) -> Result<()> {
    transaction.execute(
        "INSERT INTO governance_breakers (tenant, scope, reset, body)
            VALUES (CASE WHEN $2 = 'everyone' THEN '*' ELSE $1 END, $2, 0, $3)
            ON CONFLICT (tenant, scope) DO UPDATE SET body = excluded.body",
        &[Cell::text(trip.scope), Cell::json(trip)?],
    )
}

/// A pause never replaces an end.
fn trip(transaction: &mut Transaction<'_>, trip: Trip) -> Result<Trip> {
    if trip.scope == TripScope::Everyone {
        // A transaction holds only its own tenant's lock, and all tenants share this row.
        let lock =
            "INSERT INTO governance_breakers (tenant, scope, reset, body) SELECT '*', 'everyone', 0, '' WHERE $1 <> ''
            ON CONFLICT (tenant, scope) DO UPDATE SET reset = governance_breakers.reset";
        transaction.execute(lock, &[])?;
    }
    if let Some(standing) = load(transaction, trip.scope)?.filter(|standing| standing.mode >= trip.mode) {
        return Ok(standing);
    }
    store(transaction, &trip)?;
    let event = AuditEvent::Breaker { scope: trip.scope, mode: Some(trip.mode), reason: trip.reason.clone() };
    audit::append(transaction, &trip.by, event).map(|()| trip)
}

/// Adds to the counts, and trips the breaker for each tripwire that they reach.
pub(super) fn count(
    transaction: &mut Transaction<'_>,
    run_id: Option<RunId>,
    usage: Usage,
    tripwires: &[Tripwire],
) -> Result<()> {
    if usage == Usage::default() {
        return Ok(());
    }
    usage::add(transaction, run_id, usage)?;
    for tripwire in tripwires {
        let Some(scope) = (if tripwire.whole_tenant { Some(TripScope::Tenant) } else { run_id.map(TripScope::Run) })
        else {
            continue;
        };
        let (pick, most): (fn(Usage) -> u64, u64) = match tripwire.threshold {
            TripThreshold::Tokens(most) => (|usage| usage.tokens, most),
            TripThreshold::CostUsd(most) => (|usage| usage.micro_usd, micro_usd(most)),
            TripThreshold::Denials(most) => (|usage| usage.denials, most),
        };
        let since = tripwire.within.map(|window| transaction.now - span(window));
        if pick(usage) > 0 && pick(usage::total(transaction, scope, since)?) >= most {
            trip(transaction, Trip::new(scope, tripwire.mode, GOVERNOR, format!("it reached {tripwire}")))?;
        }
    }
    Ok(())
}

impl Authority {
    /// Trips the breaker, and returns the trip that now stands for this scope.
    ///
    /// From its return on, no action in the scope is allowed and no Run in it starts, in any process that
    /// uses this database. Live Runs follow with their next pulse. It stands until it is [reset](Self::reset).
    pub async fn trip(&self, scope: TripScope, mode: TripMode, reason: &str) -> Result<Trip> {
        let reason = check_remark("the reason", reason)?;
        self.write(move |transaction, actor| trip(transaction, Trip::new(scope, mode, actor, reason))).await
    }

    /// Lifts the trip of exactly this scope, and returns whether there was one. Its tripwires count afresh.
    pub async fn reset(&self, scope: TripScope, reason: &str) -> Result<bool> {
        let reason = check_remark("the reason", reason)?;
        self.write(move |transaction, actor| {
            if load(transaction, scope)?.is_none() {
                return Ok(false);
            }
            let lift = "UPDATE governance_breakers SET reset = $3, body = '' WHERE tenant IN ($1, '*') AND scope = $2";
            transaction.execute(lift, &[Cell::text(scope), Cell::time(transaction.now)])?;
            audit::append(transaction, actor, AuditEvent::Breaker { scope, mode: None, reason }).map(|()| true)
        })
        .await
    }

    /// The trips that cover any of this tenant's Runs.
    pub async fn trips(&self) -> Result<Vec<Trip>> {
        self.read(move |transaction| transaction.all(STANDING, &[])).await
    }
}
