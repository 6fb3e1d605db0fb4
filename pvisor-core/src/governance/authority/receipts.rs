//! The receipts that external actions leave.

use std::fmt;

use bundle::{Digest, Record, RunId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    AuditEvent, Authority,
    audit::{self, GOVERNOR},
    check_label,
    decisions::check_depth,
};
use crate::governance::{
    Action, GovernanceError, Result,
    store::{Cell, Transaction},
};

/// Where an external action stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReceiptState {
    /// It has begun.
    Pending,
    /// It happened.
    Committed,
    /// It did not happen.
    Failed,
    /// It may have happened. Somebody has to look, and then [`Authority::resolve`] it.
    Unknown,
}

impl fmt::Display for ReceiptState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How an external action ended, with whatever is worth keeping of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Completion {
    /// It happened.
    Committed(Value),
    /// It certainly did not happen.
    Failed(Value),
    /// It may have happened, as after a timeout.
    Unknown(Value),
}

/// The record of one external action.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Receipt {
    /// The idempotency key.
    pub key: String,
    /// Where it stands.
    pub state: ReceiptState,
    /// The action.
    pub action: Action,
    /// The action's digest.
    pub digest: Digest,
    /// The Run that performed it.
    pub run_id: Option<RunId>,
    /// What its [`Completion`] held.
    pub detail: Value,
    /// When it began.
    pub started_at: Timestamp,
    /// When a pending receipt becomes unknown, unless its host is heard from.
    pub lease_ends_at: Timestamp,
}

impl Record for Receipt {
    const KIND: &'static str = "receipt";
}

impl Receipt {
    fn is_open(&self) -> bool {
        matches!(self.state, ReceiptState::Pending | ReceiptState::Unknown)
    }

    pub(super) fn ended(self, how: Completion) -> Self {
        let (state, detail) = match how {
            Completion::Committed(detail) => (ReceiptState::Committed, detail),
            Completion::Failed(detail) => (ReceiptState::Failed, detail),
            Completion::Unknown(detail) => (ReceiptState::Unknown, detail),
        };
        let detail = if check_depth("the detail", &detail).is_ok() { detail } else { detail.to_string().into() };
        Self { state, detail, ..self }
    }
}

pub(super) fn store(transaction: &mut Transaction<'_>, receipt: &Receipt) -> Result<()> {
    transaction.execute(
        "INSERT INTO governance_receipts (tenant, id, is_open, body) VALUES ($1, $2, $3, $4)
            ON CONFLICT (tenant, id) DO UPDATE SET is_open = excluded.is_open, body = excluded.body",
        &[Cell::text(&receipt.key), Cell::Integer(receipt.is_open().into()), Cell::json(receipt)?],
    )
}

pub(super) fn record(transaction: &mut Transaction<'_>, receipt: Receipt, actor: &str) -> Result<Receipt> {
    store(transaction, &receipt)?;
    let event = AuditEvent::Receipt { key: receipt.key.clone(), digest: receipt.digest, state: receipt.state };
    audit::append(transaction, actor, event).map(|()| receipt)
}

/// Gives up a pending receipt whose host has fallen silent.
fn refresh(transaction: &mut Transaction<'_>, receipt: Receipt) -> Result<Receipt> {
    if receipt.state != ReceiptState::Pending || transaction.now < receipt.lease_ends_at {
        return Ok(receipt);
    }
    record(transaction, receipt.ended(Completion::Unknown("its host fell silent before it ended".into())), GOVERNOR)
}

fn load(transaction: &mut Transaction<'_>, key: &str) -> Result<Option<Receipt>> {
    let one = "SELECT body FROM governance_receipts WHERE tenant = $1 AND id = $2";
    transaction.one(one, &[Cell::text(check_label("the idempotency key", key)?)])
}

pub(super) fn existing(transaction: &mut Transaction<'_>, key: &str) -> Result<Receipt> {
    load(transaction, key)?.ok_or_else(|| GovernanceError::NotFound { what: "receipt", name: key.to_owned() })
}

/// The receipt that an earlier use of the key left.
pub(super) fn earlier(transaction: &mut Transaction<'_>, key: &str, digest: Digest) -> Result<Option<Receipt>> {
    match load(transaction, key)? {
        Some(receipt) if receipt.digest != digest => Err(GovernanceError::KeyReused { key: receipt.key }),
        found => found.map(|receipt| refresh(transaction, receipt)).transpose(),
    }
}

impl Authority {
    /// The receipt of a key, if it has been used.
    pub async fn receipt(&self, key: &str) -> Result<Option<Receipt>> {
        let key = key.to_owned();
        self.write(move |transaction, _| load(transaction, &key)?.map(|found| refresh(transaction, found)).transpose())
            .await
    }

    /// The receipts that are pending or unknown. Look at them after a crash.
    pub async fn open_receipts(&self) -> Result<Vec<Receipt>> {
        self.write(|transaction, _| {
            let open = "SELECT body FROM governance_receipts WHERE tenant = $1 AND is_open = 1 ORDER BY id";
            transaction.all(open, &[])?.into_iter().map(|receipt| refresh(transaction, receipt)).collect()
        })
        .await
    }

    /// Records what became of an action whose receipt is unknown. The key stays used.
    ///
    /// An unused key is [`GovernanceError::NotFound`], and any other state is [`GovernanceError::AlreadyDecided`].
    pub async fn resolve(&self, key: &str, completion: Completion) -> Result<Receipt> {
        let key = key.to_owned();
        self.write(move |transaction, actor| {
            let receipt = existing(transaction, &key).and_then(|receipt| refresh(transaction, receipt))?;
            if receipt.state != ReceiptState::Unknown {
                return Err(GovernanceError::AlreadyDecided { what: "receipt", state: receipt.state.to_string() });
            }
            record(transaction, receipt.ended(completion), actor)
        })
        .await
    }
}
