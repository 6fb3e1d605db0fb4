//! Telling the governor what a driver has refused without asking it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use serde_json::Value;

use super::{Action, ActionKind, ActionRequest, Gate, lock};
use crate::policy::{Policy, Ruling};

/// How many different refusals wait by name. Further ones are only counted.
const LISTED: usize = 256;

/// The refusals that the governor has yet to hear of. A flood of them costs one round of requests at a time.
#[derive(Default)]
pub(super) struct Refusals {
    /// How often each kind and name was refused under each rule.
    waiting: Mutex<BTreeMap<(ActionKind, String, String), u64>>,
    turn: tokio::sync::Mutex<()>,
}

impl Gate {
    /// Tells the governor, without waiting, that a driver has refused an action under a rule of its own,
    /// such as the network policy. It then stands in the audit chain, and counts towards tripwires.
    pub fn report_refusal(&self, kind: ActionKind, name: &str, rule: &str, times: u64) {
        let (Some(refusals), Ok(runtime)) = (&self.refusals, tokio::runtime::Handle::try_current()) else { return };
        let mut waiting = lock(&refusals.waiting);
        if waiting.is_empty() {
            let gate = self.clone();
            runtime.spawn(async move { gate.send_refusals().await });
        }
        let mut key = (kind, format!("{name:.500}"), format!("{rule:.500}"));
        if waiting.len() >= LISTED && !waiting.contains_key(&key) {
            key = (kind, "*".to_owned(), "too many different refusals to list".to_owned());
        }
        let count = waiting.entry(key).or_default();
        *count = count.saturating_add(times);
    }

    /// Returns once the governor has heard of every refusal so far, or has failed to.
    pub(super) async fn send_refusals(&self) {
        let (Some(refusals), Some(governor)) = (self.refusals.as_ref().map(Arc::clone), &self.governor) else { return };
        let _turn = refusals.turn.lock().await;
        let waiting = std::mem::take(&mut *lock(&refusals.waiting));
        let requests = waiting.into_iter().map(async |((kind, name, rule), times)| {
            let policy =
                self.rulebook.as_ref().map_or_else(|| Policy::new().digest(), |rulebook| Ok(rulebook.digest()));
            let ruling = Some(Ruling::never(rule, policy.map_err(|cause| cause.to_string())?));
            let request = ActionRequest { ruling, times, ..self.request(Action::new(kind, name, Value::Null)) };
            self.in_time(governor.decide(&request)).await.map_err(|denial| denial.reason)
        });
        if let Some(cause) = futures::future::join_all(requests).await.into_iter().find_map(Result::err) {
            tracing::warn!(%cause, "refusals are in the Bundle, and missing from the audit chain");
        }
    }
}
