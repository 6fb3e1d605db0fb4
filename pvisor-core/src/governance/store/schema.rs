//! The tables, in SQL that both backends read.

use super::{Cell, damaged};
use crate::governance::{GovernanceError, Result};

const VERSION: u64 = 1;

/// Times are microseconds since 1970, and each `body` is JSON. The breaker for everyone has the tenant `*`.
pub(super) const CREATE: &str = "
    CREATE TABLE governance_version (version BIGINT NOT NULL);
    INSERT INTO governance_version VALUES (1);
    CREATE TABLE governance_audit (
        tenant TEXT NOT NULL, seq BIGINT NOT NULL, hash TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, seq));
    CREATE TABLE governance_approvals (
        tenant TEXT NOT NULL, id TEXT NOT NULL, binding TEXT NOT NULL, run_id TEXT NOT NULL, expires BIGINT NOT NULL,
        is_open BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, id));
    CREATE INDEX governance_approvals_open ON governance_approvals (tenant, is_open, binding);
    CREATE TABLE governance_breakers (
        tenant TEXT NOT NULL, scope TEXT NOT NULL, reset BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, scope));
    CREATE TABLE governance_runs (
        tenant TEXT NOT NULL, attempt_id TEXT NOT NULL, run_id TEXT NOT NULL, seen BIGINT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (tenant, attempt_id));
    CREATE INDEX governance_runs_run ON governance_runs (tenant, run_id);
    CREATE INDEX governance_runs_seen ON governance_runs (tenant, seen);
    CREATE TABLE governance_usage (
        tenant TEXT NOT NULL, run_id TEXT NOT NULL, moment BIGINT NOT NULL,
        tokens BIGINT NOT NULL, micro_usd BIGINT NOT NULL, denials BIGINT NOT NULL, is_merged BIGINT NOT NULL);
    CREATE INDEX governance_usage_single ON governance_usage (tenant, moment) WHERE is_merged = 0;
    CREATE UNIQUE INDEX governance_usage_merged ON governance_usage (tenant, run_id, moment) WHERE is_merged = 1;
    CREATE INDEX governance_usage_run ON governance_usage (tenant, run_id, moment);
    CREATE INDEX governance_usage_moment ON governance_usage (tenant, moment);
    CREATE TABLE governance_receipts (
        tenant TEXT NOT NULL, id TEXT NOT NULL, is_open BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, id));
    CREATE INDEX governance_receipts_open ON governance_receipts (tenant, is_open);
    CREATE TABLE governance_tokens (
        tenant TEXT NOT NULL, hash TEXT NOT NULL, holder TEXT NOT NULL, expires BIGINT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (tenant, hash));
    CREATE INDEX governance_tokens_expires ON governance_tokens (tenant, expires);
";

pub(super) const READ_VERSION: &str = "SELECT version FROM governance_version";

pub(super) fn check_version(rows: &[Vec<Cell>]) -> Result<()> {
    match rows.concat()[..] {
        [Cell::Integer(found @ 1..)] => GovernanceError::check_version(found.unsigned_abs(), VERSION),
        _ => Err(damaged("governance_version does not hold one version")),
    }
}
