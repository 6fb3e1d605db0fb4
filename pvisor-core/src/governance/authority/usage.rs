//! What tripwires add up. Old rows are merged, so that the table grows with the days and not with the calls.

use std::collections::BTreeMap;

use bundle::{RunId, Timestamp};

use super::runs::KEPT;
use crate::governance::{
    Result, TripScope,
    store::{Cell, Transaction, damaged},
};

/// About how many old rows each new one merges. A backlog shrinks, and never holds up the writer.
const MERGED_AT_ONCE: i64 = 64;
/// In microseconds.
const DAY: i64 = 86_400_000_000;

/// What counts towards a tripwire.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Usage {
    pub(super) tokens: u64,
    pub(super) micro_usd: u64,
    pub(super) denials: u64,
}

pub(super) fn micro_usd(usd: f64) -> u64 {
    (usd * 1e6).round() as u64
}

fn not_a_number() -> crate::governance::GovernanceError {
    damaged("a count is not a number")
}

pub(super) fn add(transaction: &mut Transaction<'_>, run_id: Option<RunId>, usage: Usage) -> Result<()> {
    // No sum of these can overflow.
    let [tokens, cost, denials] =
        [usage.tokens, usage.micro_usd, usage.denials].map(|count| Cell::count(count.min(1 << 36)));
    let (run_id, moment) =
        (Cell::Text(run_id.map(|run_id| run_id.to_string()).unwrap_or_default()), Cell::time(transaction.now));
    let insert = "INSERT INTO governance_usage (tenant, run_id, moment, tokens, micro_usd, denials, is_merged)
        VALUES ($1, $2, $3, $4, $5, $6, 0)";
    transaction.execute(insert, &[run_id, moment, tokens, cost, denials])?;
    merge_old(transaction)
}

/// What a scope has used since a time, and since its last reset.
pub(super) fn total(transaction: &mut Transaction<'_>, scope: TripScope, since: Option<Timestamp>) -> Result<Usage> {
    macro_rules! sums {
        ($($more:literal)?) => {
            concat!(
                "SELECT CAST(COALESCE(SUM(tokens), 0) AS BIGINT), CAST(COALESCE(SUM(micro_usd), 0) AS BIGINT),
                    CAST(COALESCE(SUM(denials), 0) AS BIGINT)
                FROM governance_usage WHERE tenant = $1 AND moment > $2 AND moment > COALESCE(
                    (SELECT reset FROM governance_breakers WHERE tenant = $1 AND scope = $3), 0)",
                $($more)?
            )
        };
    }
    let since = since.map_or(Cell::Integer(0), Cell::time);
    let rows = match scope {
        TripScope::Run(run_id) => {
            transaction.rows(sums!(" AND run_id = $4"), &[since, Cell::text(scope), Cell::text(run_id)])?
        }
        _ => transaction.rows(sums!(), &[since, Cell::text(scope)])?,
    };
    match rows.concat()[..] {
        [Cell::Integer(tokens), Cell::Integer(cost), Cell::Integer(denials)] => {
            Ok(Usage { tokens: tokens.unsigned_abs(), micro_usd: cost.unsigned_abs(), denials: denials.unsigned_abs() })
        }
        _ => Err(not_a_number()),
    }
}

/// Other processes have other tripwires, with any window or none, so a tenant's sums must never fall.
fn merge_old(transaction: &mut Transaction<'_>) -> Result<()> {
    let old = Cell::time(transaction.now - KEPT);
    let oldest = "SELECT moment FROM governance_usage WHERE tenant = $1 AND is_merged = 0 AND moment < $2 ORDER BY moment LIMIT $3";
    let Some(last) = transaction.rows(oldest, &[old.clone(), Cell::Integer(MERGED_AT_ONCE)])?.pop() else {
        return Ok(());
    };
    let take = "DELETE FROM governance_usage WHERE tenant = $1 AND is_merged = 0 AND moment <= $2
        RETURNING run_id, moment, tokens, micro_usd, denials";
    let mut merged = BTreeMap::<_, [i64; 3]>::new();
    for row in transaction.rows(take, &last)? {
        let [
            Cell::Text(run_id),
            Cell::Integer(moment),
            Cell::Integer(tokens),
            Cell::Integer(cost),
            Cell::Integer(denials),
        ] = &row[..]
        else {
            return Err(not_a_number());
        };
        let sums = merged.entry(place(transaction, run_id, *moment, &old)?).or_default();
        sums.iter_mut().zip([tokens, cost, denials]).for_each(|(sum, count)| *sum = sum.saturating_add(*count));
    }
    for ((run_id, moment), [tokens, cost, denials]) in merged {
        let upsert = "INSERT INTO governance_usage (tenant, run_id, moment, tokens, micro_usd, denials, is_merged)
            VALUES ($1, $2, $3, $4, $5, $6, 1)
            ON CONFLICT (tenant, run_id, moment) WHERE is_merged = 1 DO UPDATE SET
                tokens = governance_usage.tokens + excluded.tokens,
                micro_usd = governance_usage.micro_usd + excluded.micro_usd,
                denials = governance_usage.denials + excluded.denials";
        let [moment, tokens, cost, denials] = [moment, tokens, cost, denials].map(Cell::Integer);
        transaction.execute(upsert, &[Cell::Text(run_id), moment, tokens, cost, denials])?;
    }
    Ok(())
}

/// The row that an old one goes into: its Run's while that is heard of, at the end of its day, but before any later reset.
fn place(transaction: &mut Transaction<'_>, run_id: &str, moment: i64, old: &Cell) -> Result<(String, i64)> {
    let heard = "SELECT run_id FROM governance_runs WHERE tenant = $1 AND run_id = $2 AND seen >= $3
        UNION ALL SELECT run_id FROM governance_usage WHERE tenant = $1 AND run_id = $2 AND moment >= $3 AND is_merged = 0 LIMIT 1";
    let run_id = if transaction.rows(heard, &[Cell::text(run_id), old.clone()])?.is_empty() { "" } else { run_id };
    let resets =
        "SELECT reset FROM governance_breakers WHERE tenant = $1 AND scope IN ('tenant', 'run ' || $2) AND reset >= $3";
    let mut end = moment.saturating_add(DAY - 1 - moment.rem_euclid(DAY));
    for reset in transaction.rows(resets, &[Cell::text(run_id), Cell::Integer(moment)])?.concat() {
        let Cell::Integer(reset) = reset else { return Err(not_a_number()) };
        end = end.min(reset);
    }
    Ok((run_id.to_owned(), end))
}
