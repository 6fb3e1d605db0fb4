//! External actions, which happen at most once and leave a receipt.

use std::{convert::Infallible, fmt, time::Duration};

use bundle::{Digest, Dimension, Effect, EffectState, Record, RunId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    AuditEvent, Authority,
    audit::{self, GOVERNOR},
    check_label,
    decisions::{Case, check_depth},
    later,
};
use crate::{
    driver::Origin,
    governance::{
        Action, Denial, Error, Gate, Request, Result,
        store::{Cell, Transaction},
    },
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
    pub run: Option<RunId>,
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

    fn ended(self, how: Completion) -> Self {
        let (state, detail) = match how {
            Completion::Committed(detail) => (ReceiptState::Committed, detail),
            Completion::Failed(detail) => (ReceiptState::Failed, detail),
            Completion::Unknown(detail) => (ReceiptState::Unknown, detail),
        };
        let detail = if check_depth("the detail", &detail).is_ok() { detail } else { detail.to_string().into() };
        Self { state, detail, ..self }
    }

    fn effect(&self) -> Effect {
        let of = |state| effect(&self.key, &self.action, state);
        match self.state {
            ReceiptState::Pending => of(EffectState::Unknown).with("ended", false),
            ReceiptState::Committed => of(EffectState::Performed).with("result", self.detail.clone()),
            ReceiptState::Failed => of(EffectState::Failed).with("result", self.detail.clone()),
            ReceiptState::Unknown => of(EffectState::Unknown).with("result", self.detail.clone()),
        }
    }
}

fn effect(key: &str, action: &Action, state: EffectState) -> Effect {
    let Action { name, arguments, .. } = action.abridged();
    Effect::new(Dimension::External, "perform", name, state).with("key", key).with("arguments", arguments)
}

fn report(gate: &Gate, effect: Effect) {
    gate.journal(|context| context.report(effect, &Origin::default()));
}

fn store(transaction: &mut Transaction<'_>, receipt: &Receipt) -> Result<()> {
    transaction.execute(
        "INSERT INTO governance_receipts (tenant, id, is_open, body) VALUES ($1, $2, $3, $4)
            ON CONFLICT (tenant, id) DO UPDATE SET is_open = excluded.is_open, body = excluded.body",
        &[Cell::text(&receipt.key), Cell::Integer(receipt.is_open().into()), Cell::json(receipt)?],
    )
}

fn record(transaction: &mut Transaction<'_>, receipt: Receipt, actor: &str) -> Result<Receipt> {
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

fn existing(transaction: &mut Transaction<'_>, key: &str) -> Result<Receipt> {
    load(transaction, key)?.ok_or_else(|| Error::NotFound { what: "receipt", name: key.to_owned() })
}

/// The receipt that an earlier use of the key left.
fn earlier(transaction: &mut Transaction<'_>, key: &str, digest: Digest) -> Result<Option<Receipt>> {
    match load(transaction, key)? {
        Some(receipt) if receipt.digest != digest => Err(Error::KeyReused { key: receipt.key }),
        found => found.map(|receipt| refresh(transaction, receipt)).transpose(),
    }
}

impl Authority {
    /// A handle whose pending receipts become unknown when their host has been silent for this long. The default is 30 seconds.
    #[must_use]
    pub fn receipt_lease(&self, lease: Duration) -> Self {
        Self { lease: lease.max(Duration::from_millis(30)), ..self.clone() }
    }

    /// Performs an external action at most once for this key, if the gate allows it.
    ///
    /// A gate without a governor has this one for the action. An Attempt's gate records it as an Effect.
    ///
    /// If the key has a receipt, in whatever state, that is returned and `work` is not called. Otherwise a
    /// pending receipt is made durable, `work` runs, and its completion is made durable. If the host dies
    /// in between, or this future is dropped, the receipt becomes unknown. A denial leaves the key unused.
    /// The receipts of a Run's [`precedent`](crate::Run::precedent) count too.
    ///
    /// ```
    /// use pvisor_core::governance::{Action, Authority, Completion, ReceiptState};
    /// use serde_json::json;
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let folder = tempfile::tempdir()?;
    /// # let authority = Authority::open(folder.path().join("governance.db")).await?;
    /// let (gate, pay) = (authority.gate(), Action::tool("pay", json!({"invoice": 17})));
    /// let first = authority.perform(&gate, "invoice-17", pay.clone(), async || Completion::Committed(json!("tx-1"))).await?;
    /// let second = authority.perform(&gate, "invoice-17", pay, async || unreachable!()).await?;
    /// assert_eq!((first.state, &first), (ReceiptState::Committed, &second));
    /// # Ok(()) }
    /// ```
    pub async fn perform<F: Future<Output = Completion>>(
        &self,
        gate: &Gate,
        key: &str,
        action: Action,
        work: impl FnOnce() -> F,
    ) -> Result<Receipt> {
        check_depth("the action", &action.arguments)?;
        if let Some(receipt) = self.find(gate, key, action.digest()).await? {
            gate.record(&receipt);
            return Ok(receipt);
        }
        let gate = &if gate.governor.is_some() { gate.clone() } else { gate.clone().governor(self.clone()) };
        let claimed = async {
            gate.check(action.clone()).await?;
            self.claim(key.to_owned(), gate.request(action.clone())).await
        };
        let (receipt, is_ours) = claimed.await.inspect_err(|cause| {
            if let Error::Denied(denial) = cause {
                report(gate, effect(key, &action, EffectState::Denied).with("rule", denial.reason()));
            }
        })?;
        gate.record(&receipt);
        if !is_ours {
            return Ok(receipt);
        }
        // For the journal alone, in case nothing follows. A live stream gets the end.
        gate.record(&receipt.effect());
        let completion = tokio::select! {
            completion = work() => completion,
            never = self.keep_lease(key) => match never {},
        };
        // The journal comes first, so that the end is kept somewhere if the database fails now.
        let receipt = receipt.ended(completion);
        gate.record(&receipt);
        report(gate, receipt.effect());
        // What the performer saw stands, also if the lease ran out or somebody has resolved it meanwhile.
        self.write(move |transaction, actor| record(transaction, receipt, actor)).await
    }

    /// The key's receipt, or else the one in the Run's precedent, as this database has it now if it does.
    async fn find(&self, gate: &Gate, key: &str, digest: Digest) -> Result<Option<Receipt>> {
        let stored = async |key: &str| {
            let key = key.to_owned();
            self.write(move |transaction, _| earlier(transaction, &key, digest)).await
        };
        let own = stored(key).await?;
        let kept = gate.precedent.as_ref().and_then(|precedent| precedent.receipt(key, digest));
        let Some(kept) = kept.filter(|_| own.is_none()) else { return Ok(own) };
        let mut receipt =
            Receipt::deserialize(&kept.whole).map_err(|cause| Error::invalid("a recorded receipt", cause))?;
        if receipt.digest != digest {
            return Err(Error::KeyReused { key: key.to_owned() });
        }
        if receipt.state == ReceiptState::Pending {
            receipt.state = ReceiptState::Unknown;
        }
        Ok(Some(stored(&kept.key).await?.unwrap_or(receipt)))
    }

    /// Returns the key's receipt, and whether this call made it.
    async fn claim(&self, key: String, request: Request) -> Result<(Receipt, bool)> {
        let case = Case::new(&request, &self.rulebook())?;
        let (Request { action, run, .. }, lease) = (request, self.lease);
        self.write(move |transaction, actor| {
            let (digest, started_at) = (action.digest(), transaction.now);
            if let Some(receipt) = earlier(transaction, &key, digest)? {
                return Ok((receipt, false));
            }
            if let Some(denial) = case.stop(transaction, actor)? {
                return Err(Denial::new(&action, denial).into());
            }
            let (state, detail, lease_ends_at) = (ReceiptState::Pending, Value::Null, later(started_at, lease));
            let receipt = Receipt { key, state, action, digest, run, detail, started_at, lease_ends_at };
            Ok((record(transaction, receipt, actor)?, true))
        })
        .await
    }

    async fn keep_lease(&self, key: &str) -> Infallible {
        loop {
            tokio::time::sleep(self.lease / 3).await;
            let (key, lease) = (key.to_owned(), self.lease);
            let renewed = self.write(move |transaction, _| {
                let receipt = Receipt { lease_ends_at: later(transaction.now, lease), ..existing(transaction, &key)? };
                store(transaction, &receipt)
            });
            if let Err(cause) = renewed.await {
                tracing::warn!(%cause, "the lease of a pending receipt was not renewed");
            }
        }
    }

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
    pub async fn resolve(&self, key: &str, completion: Completion) -> Result<Receipt> {
        let key = key.to_owned();
        self.write(move |transaction, actor| {
            let receipt = existing(transaction, &key).and_then(|receipt| refresh(transaction, receipt))?;
            if receipt.state != ReceiptState::Unknown {
                return Err(Error::AlreadyDecided { what: "receipt", state: receipt.state.to_string() });
            }
            record(transaction, receipt.ended(completion), actor)
        })
        .await
    }
}
