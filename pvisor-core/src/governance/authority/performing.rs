//! Performing an external action at most once.

use std::{convert::Infallible, time::Duration};

use bundle::{Digest, Effect, EffectState};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Authority, Completion, Receipt, ReceiptState,
    decisions::{Case, check_depth},
    later,
    receipts::{earlier, existing, record, store},
};
use crate::governance::{Action, ActionRequest, Cause, Denial, Gate, GovernanceError, Result, attendance::external};

impl Receipt {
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
    external("perform", action, state).with("key", key)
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
    /// In a replay, the receipts of the original Run count too.
    ///
    /// A denial is [`GovernanceError::Denied`], and a key that another action has used is [`GovernanceError::KeyReused`].
    ///
    /// ```
    /// use pvisor_core::governance::{Action, authority::{Authority, Completion, ReceiptState}};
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
        let gate = gate.for_driver();
        let gate = &if gate.governor.is_some() { gate } else { gate.governor(self.clone()) };
        let claimed = async {
            gate.check(action.clone()).await?;
            self.claim(key.to_owned(), gate.request(action.clone())).await
        };
        let (receipt, is_ours) = claimed.await.inspect_err(|cause| {
            // The journal of an Attempt that has ended may be sealed.
            if let GovernanceError::Denied(denial) = cause
                && denial.cause() != Cause::Abandoned
            {
                gate.report(effect(key, &action, EffectState::Denied).with("rule", denial.reason()));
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
        gate.report(receipt.effect());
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
            Receipt::deserialize(&kept.whole).map_err(|cause| GovernanceError::invalid("a recorded receipt", cause))?;
        if receipt.digest != digest {
            return Err(GovernanceError::KeyReused { key: key.to_owned() });
        }
        if receipt.state == ReceiptState::Pending {
            receipt.state = ReceiptState::Unknown;
        }
        Ok(Some(stored(&kept.key).await?.unwrap_or(receipt)))
    }

    /// Returns the key's receipt, and whether this call made it.
    async fn claim(&self, key: String, request: ActionRequest) -> Result<(Receipt, bool)> {
        let case = Case::new(&request, &self.rulebook())?;
        let (ActionRequest { action, run_id, .. }, lease) = (request, self.lease);
        self.write(move |transaction, actor| {
            let (digest, started_at) = (action.digest(), transaction.now);
            if let Some(receipt) = earlier(transaction, &key, digest)? {
                return Ok((receipt, false));
            }
            if let Some(denial) = case.stop(transaction, actor)? {
                return Err(Denial::new(&action, denial).into());
            }
            let (state, detail, lease_ends_at) = (ReceiptState::Pending, Value::Null, later(started_at, lease));
            let receipt = Receipt { key, state, action, digest, run_id, detail, started_at, lease_ends_at };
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
}
