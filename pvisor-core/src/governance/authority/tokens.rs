//! Bearer tokens, of which only digests are stored.

use std::time::Duration;

use bundle::{Digest, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::{AuditEvent, Authority, audit, check_label, later, random};
use crate::governance::{
    Result,
    store::{Cell, Transaction},
};

/// How long a token holds by default, and one for a single Run.
const LIFETIME: Duration = Duration::from_hours(30 * 24);
const RUN_LIFETIME: Duration = Duration::from_hours(24);

/// What a token may do. A token has one role, so the one that asks for an action can never approve it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TokenRole {
    /// Reads Runs, requests, the breaker and the audit chain.
    Viewer,
    /// Asks for actions and reports Runs, and reads nothing. It is the role of agents and their hosts.
    Runner,
    /// Reads, decides requests and trips the breaker.
    Approver,
    /// Does what an approver does, and resets the breaker.
    Admin,
}

/// Whom a token stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
// A restriction that a later release adds must not be passed over.
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Holder {
    /// The tenant.
    pub tenant: String,
    /// The actor. Give all the tokens of one person the same name, or that person can be their own second approver.
    pub name: String,
    /// What it may do.
    pub role: TokenRole,
    /// The one Run that it speaks for.
    pub run_id: Option<RunId>,
    /// When it stops being valid.
    pub expires_at: Option<Timestamp>,
}

/// Release 0.1 issued tokens without an end. Their lifetime begins when a later release first meets them.
fn limit_endless(transaction: &mut Transaction<'_>) -> Result<()> {
    let (end, never) = (later(transaction.now, LIFETIME), || Cell::Integer(i64::MAX));
    let endless = "SELECT DISTINCT body FROM governance_tokens WHERE tenant = $1 AND expires = $2";
    for row in transaction.rows(endless, &[never()])? {
        let Some(Cell::Text(body)) = row.into_iter().next() else { continue };
        // What cannot be read lets nobody in.
        let Ok(holder) = serde_json::from_str::<Holder>(&body) else { continue };
        transaction.execute(
            "UPDATE governance_tokens SET expires = $2, body = $3 WHERE tenant = $1 AND expires = $4 AND body = $5",
            &[Cell::time(end), Cell::json(&Holder { expires_at: Some(end), ..holder })?, never(), Cell::Text(body)],
        )?;
    }
    Ok(())
}

fn forget_expired(transaction: &mut Transaction<'_>) -> Result<()> {
    limit_endless(transaction)?;
    transaction
        .execute("DELETE FROM governance_tokens WHERE tenant = $1 AND expires <= $2", &[Cell::time(transaction.now)])
}

impl Authority {
    /// A handle whose tokens expire this long after it issues them. By default that is 30 days, and one day for the
    /// token of a single Run.
    #[must_use]
    pub fn token_lifetime(&self, lifetime: Duration) -> Self {
        Self { token_lifetime: Some(lifetime), ..self.clone() }
    }

    /// Makes a token of this tenant. It cannot be read again later.
    pub async fn issue_token(&self, holder: &str, role: TokenRole) -> Result<String> {
        self.issue(holder, role, None).await
    }

    /// Makes a runner's token that only asks, and only for one Run. It is the one to give to an agent.
    pub async fn issue_run_token(&self, holder: &str, run_id: RunId) -> Result<String> {
        self.issue(holder, TokenRole::Runner, Some(run_id)).await
    }

    async fn issue(&self, name: &str, role: TokenRole, run_id: Option<RunId>) -> Result<String> {
        let name = check_label("a holder's name", name)?.to_owned();
        // Row-level security needs the tenant before the token can be looked up.
        let token = format!("pvg_{}_{}", random()?, self.tenant);
        let hash = Digest::of(token.as_bytes());
        let lifetime = self.token_lifetime.unwrap_or(if run_id.is_some() { RUN_LIFETIME } else { LIFETIME });
        self.write(move |transaction, actor| {
            forget_expired(transaction)?;
            let end = later(transaction.now, lifetime);
            let (expires_at, expires) = (Some(end), Cell::time(end));
            let holder = Holder { tenant: transaction.tenant.to_owned(), name, role, run_id, expires_at };
            transaction.execute(
                "INSERT INTO governance_tokens (tenant, hash, holder, expires, body) VALUES ($1, $2, $3, $4, $5)",
                &[Cell::text(hash), Cell::text(&holder.name), expires, Cell::json(&holder)?],
            )?;
            let event = AuditEvent::Token { holder: holder.name, role: Some(role), run_id, expires_at };
            audit::append(transaction, actor, event)
        })
        .await?;
        Ok(token)
    }

    /// Revokes every token of one of this tenant's holders, and returns how many there were.
    pub async fn revoke_tokens(&self, holder: &str) -> Result<usize> {
        let holder = check_label("a holder's name", holder)?.to_owned();
        self.write(move |transaction, actor| {
            forget_expired(transaction)?;
            let delete = "DELETE FROM governance_tokens WHERE tenant = $1 AND holder = $2 RETURNING hash";
            let revoked = transaction.rows(delete, &[Cell::text(&holder)])?.len();
            if revoked > 0 {
                audit::append(
                    transaction,
                    actor,
                    AuditEvent::Token { holder, role: None, run_id: None, expires_at: None },
                )?;
            }
            Ok(revoked)
        })
        .await
    }

    /// Whom a token of any tenant stands for, unless it is unknown, revoked or expired.
    pub async fn authenticate(&self, token: &str) -> Result<Option<Holder>> {
        let Some(Ok(tenant)) = token.splitn(3, '_').nth(2).map(|tenant| self.tenant(tenant)) else { return Ok(None) };
        let hash = Digest::of(token.as_bytes());
        let one = "SELECT body FROM governance_tokens WHERE tenant = $1 AND hash = $2 AND expires > $3";
        let find = move |transaction: &mut Transaction<'_>| {
            transaction.one::<Holder>(one, &[Cell::text(hash), Cell::time(transaction.now)])
        };
        match tenant.read(find).await? {
            Some(Holder { expires_at: None, .. }) => {
                tenant.write(move |transaction, _| limit_endless(transaction).and_then(|()| find(transaction))).await
            }
            holder => Ok(holder),
        }
    }
}
