//! The tables, in SQL that both backends read.

use super::{Cell, damaged};
use crate::governance::{Error, Result};

const VERSION: i64 = 1;

/// Times are microseconds since 1970, and each `body` is JSON. The breaker for everyone has the tenant `*`.
pub(super) const CREATE: &str = "
    CREATE TABLE governance_version (version BIGINT NOT NULL);
    INSERT INTO governance_version VALUES (1);
    CREATE TABLE governance_audit (
        tenant TEXT NOT NULL, seq BIGINT NOT NULL, hash TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, seq));
    CREATE TABLE governance_approvals (
        tenant TEXT NOT NULL, id TEXT NOT NULL, binding TEXT NOT NULL, run TEXT NOT NULL, expires BIGINT NOT NULL,
        is_open BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, id));
    CREATE INDEX governance_approvals_open ON governance_approvals (tenant, is_open, binding);
    CREATE TABLE governance_breakers (
        tenant TEXT NOT NULL, scope TEXT NOT NULL, reset BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, scope));
    CREATE TABLE governance_runs (
        tenant TEXT NOT NULL, attempt TEXT NOT NULL, run TEXT NOT NULL, seen BIGINT NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (tenant, attempt));
    CREATE INDEX governance_runs_run ON governance_runs (tenant, run);
    CREATE INDEX governance_runs_seen ON governance_runs (tenant, seen);
    CREATE TABLE governance_usage (
        tenant TEXT NOT NULL, run TEXT NOT NULL, moment BIGINT NOT NULL,
        tokens BIGINT NOT NULL, micro_usd BIGINT NOT NULL, denials BIGINT NOT NULL, is_merged BIGINT NOT NULL);
    CREATE INDEX governance_usage_single ON governance_usage (tenant, moment) WHERE is_merged = 0;
    CREATE UNIQUE INDEX governance_usage_merged ON governance_usage (tenant, run, moment) WHERE is_merged = 1;
    CREATE INDEX governance_usage_run ON governance_usage (tenant, run, moment);
    CREATE INDEX governance_usage_moment ON governance_usage (tenant, moment);
    CREATE TABLE governance_receipts (
        tenant TEXT NOT NULL, id TEXT NOT NULL, is_open BIGINT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, id));
    CREATE INDEX governance_receipts_open ON governance_receipts (tenant, is_open);
    CREATE TABLE governance_tokens (
        tenant TEXT NOT NULL, hash TEXT NOT NULL, holder TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (tenant, hash));
";

pub(super) const READ_VERSION: &str = "SELECT version FROM governance_version";

pub(super) fn check_version(rows: &[Vec<Cell>]) -> Result<()> {
    match rows.concat()[..] {
        [Cell::Integer(VERSION)] => Ok(()),
        [Cell::Integer(found)] if found > VERSION => Err(Error::NewerSchema { found, supported: VERSION }),
        _ => Err(damaged("governance_version does not hold one version")),
    }
}
