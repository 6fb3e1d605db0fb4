//! The audit chain: one per tenant, written in the transaction of what it records.

use std::fmt;

use bundle::Digest;
use serde::{Deserialize, Serialize};

use super::{AuditEntry, AuditEvent, Authority};
use crate::governance::{
    GovernanceError, Result,
    store::{Cell, Transaction, damaged},
};

const VERSION: u64 = 1;
const PAGE: &str = "SELECT seq, hash, body FROM governance_audit WHERE tenant = $1 AND seq > $2 ORDER BY seq LIMIT $3";

/// The end of an audit chain. Kept outside the database, it proves later that nothing up to it was cut or rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuditHead {
    /// The number of the last entry. The first is 1.
    pub seq: u64,
    /// Its hash.
    pub hash: Digest,
}

impl AuditHead {
    /// A head that was kept.
    pub fn new(seq: u64, hash: Digest) -> Self {
        Self { seq, hash }
    }

    fn empty(tenant: &str) -> Self {
        Self::new(0, Digest::of(tenant.as_bytes()))
    }

    fn then(self, body: &str) -> Self {
        Self::new(self.seq + 1, Digest::of(&[self.hash.as_bytes(), body.as_bytes()].concat()))
    }
}

/// The first thing that is wrong with an audit chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum AuditFault {
    /// An entry does not have the hash that is stored with it.
    #[error("entry {seq} was edited")]
    #[non_exhaustive]
    Edited {
        /// Its number.
        seq: u64,
    },
    /// An entry is gone, and later ones are there.
    #[error("entry {seq} is missing")]
    #[non_exhaustive]
    Missing {
        /// Its number.
        seq: u64,
    },
    /// An entry stands in the place of another.
    #[error("entry {found} stands in the place of entry {seq}")]
    #[non_exhaustive]
    Reordered {
        /// The place.
        seq: u64,
        /// The number of the entry that is there.
        found: u64,
    },
    /// The chain ends before the head that was kept.
    #[error("the chain was cut: it ends at entry {end}, and the kept head is entry {kept}")]
    #[non_exhaustive]
    Cut {
        /// The number of its last entry.
        end: u64,
        /// The number of the kept head.
        kept: u64,
    },
    /// The chain holds together, and does not lead through the head that was kept.
    #[error("the chain was rewritten: entry {seq} is not the kept head")]
    #[non_exhaustive]
    Rewritten {
        /// The number of the kept head.
        seq: u64,
    },
}

/// What verifying an audit chain found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AuditVerification {
    /// How far the chain holds together.
    pub head: AuditHead,
    /// What is wrong with it.
    pub fault: Option<AuditFault>,
}

impl AuditVerification {
    /// Whether nothing is wrong.
    pub fn is_intact(&self) -> bool {
        self.fault.is_none()
    }
}

impl fmt::Display for AuditVerification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fault {
            Some(fault) => fault.fmt(f),
            None => write!(f, "{} entries are intact, up to {}", self.head.seq, self.head.hash),
        }
    }
}

/// The actor of what nobody did.
pub(super) const GOVERNOR: &str = "governor";

fn head(transaction: &mut Transaction<'_>) -> Result<AuditHead> {
    let last = "SELECT seq, hash FROM governance_audit WHERE tenant = $1 ORDER BY seq DESC LIMIT 1";
    match &transaction.rows(last, &[])?.concat()[..] {
        [] => Ok(AuditHead::empty(transaction.tenant)),
        [Cell::Integer(seq @ 1..), Cell::Text(hash)] => {
            Ok(AuditHead::new(seq.unsigned_abs(), hash.parse().map_err(damaged)?))
        }
        _ => Err(damaged("the last audit entry has no number or no hash")),
    }
}

/// Any failure loses the transaction, since nothing may take effect without its entry.
pub(super) fn append(transaction: &mut Transaction<'_>, actor: &str, event: AuditEvent) -> Result<()> {
    let lost = |cause: &dyn ToString| GovernanceError::Storage { cause: cause.to_string() };
    let before = transaction.head.map_or_else(|| head(transaction), Ok).map_err(|cause| lost(&cause))?;
    let entry =
        AuditEntry { version: VERSION, seq: before.seq + 1, at: transaction.now, actor: actor.to_owned(), event };
    let body = serde_json::to_string(&entry).map_err(|cause| lost(&cause))?;
    let after = before.then(&body);
    let insert = "INSERT INTO governance_audit (tenant, seq, hash, body) VALUES ($1, $2, $3, $4)";
    transaction.execute(insert, &[Cell::count(after.seq), Cell::text(after.hash), Cell::Text(body)])?;
    transaction.head = Some(after);
    Ok(())
}

fn follow(before: AuditHead, row: &[Cell]) -> Result<AuditHead, AuditFault> {
    #[derive(Deserialize)]
    struct Numbered {
        seq: u64,
    }
    let seq = before.seq + 1;
    let [Cell::Integer(place), Cell::Text(hash), Cell::Text(body)] = row else {
        return Err(AuditFault::Edited { seq });
    };
    let after = before.then(body);
    match u64::try_from(*place) {
        Ok(place) if place > seq => Err(AuditFault::Missing { seq }),
        Ok(place) if place == seq && hash.parse().ok() == Some(after.hash) => Ok(after),
        _ => Err(match serde_json::from_str(body) {
            Ok(Numbered { seq: found }) if found != seq => AuditFault::Reordered { seq, found },
            _ => AuditFault::Edited { seq },
        }),
    }
}

fn parse(row: &[Cell]) -> Result<AuditEntry> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let [.., Cell::Text(body)] = row else { return Err(damaged("an audit entry is not text")) };
    let Versioned { version } = serde_json::from_str(body).map_err(damaged)?;
    GovernanceError::check_version(version, VERSION)?;
    serde_json::from_str(body).map_err(damaged)
}

impl Authority {
    /// Up to `most` entries of the tenant's audit chain that follow the entry `after`. From 0, it begins at the first.
    pub async fn audit(&self, after: u64, most: u64) -> Result<Vec<AuditEntry>> {
        let rows =
            self.read(move |transaction| transaction.rows(PAGE, &[Cell::count(after), Cell::count(most)])).await?;
        rows.iter().map(|row| parse(row)).collect()
    }

    /// The end of the tenant's audit chain, to keep somewhere else.
    pub async fn head(&self) -> Result<AuditHead> {
        self.read(head).await
    }

    /// Checks every entry of the tenant's audit chain, and that it still leads through a head that was kept.
    ///
    /// Without one, a cut at the end and a chain that was computed afresh go unnoticed.
    pub async fn verify(&self, kept: Option<AuditHead>) -> Result<AuditVerification> {
        let (mut head, mut after) = (AuditHead::empty(&self.tenant), i64::MIN);
        if kept.is_some_and(|kept| kept.seq == 0 && kept != head) {
            return Ok(AuditVerification { head, fault: Some(AuditFault::Rewritten { seq: 0 }) });
        }
        loop {
            // In pages, so that the pulses of live Runs are answered in between.
            let page = [Cell::Integer(after), Cell::Integer(1000)];
            let rows = self.read(move |transaction| transaction.rows(PAGE, &page)).await?;
            if rows.is_empty() {
                let cut = kept.filter(|kept| kept.seq > head.seq);
                return Ok(AuditVerification {
                    head,
                    fault: cut.map(|kept| AuditFault::Cut { end: head.seq, kept: kept.seq }),
                });
            }
            for row in rows {
                head = match follow(head, &row) {
                    Ok(next) if kept.is_none_or(|kept| kept.seq != next.seq || kept == next) => next,
                    Ok(next) => {
                        return Ok(AuditVerification { head, fault: Some(AuditFault::Rewritten { seq: next.seq }) });
                    }
                    Err(fault) => return Ok(AuditVerification { head, fault: Some(fault) }),
                };
            }
            after = head.seq.cast_signed();
        }
    }
}
