//! The manifest: a summary of the journal, whose presence seals the Bundle.

use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Digest, Event, Evidence, Identity, Outcome, Record, Result, RunId, Timestamp,
    journal::Tip,
    lifecycle::{Finished, Stop},
};

/// What `manifest.json` says. All of it follows from the journal, and `verify` checks that it does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The Run.
    pub run_id: RunId,
    /// The Attempt.
    pub attempt_id: AttemptId,
    /// The task, the agent and the lineage.
    pub identity: Identity,
    /// When the Attempt began.
    pub started_at: Timestamp,
    /// When it ended.
    pub finished_at: Timestamp,
    /// How it ended.
    pub outcome: Outcome,
    /// What stopped the agent, if a budget, a denial, a cut reply or the breaker did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Stop>,
    /// Whether the outcome is the Run's result.
    pub terminal: bool,
    /// What was installed. It is empty if the Attempt was never admitted.
    pub evidence: Evidence,
    /// How many events the journal holds.
    pub events: u64,
    /// How many of them are canonical.
    pub canonical_events: u64,
    /// How many records could not be written.
    pub unrecorded: u64,
    /// The hash of the last event. Keep it elsewhere, and it proves that the whole record was not rewritten.
    pub head: Digest,
}

/// The full Evidence, which stays in the Bundle.
impl Record for Evidence {
    const KIND: &'static str = "evidence";
}

/// Gathers a manifest from events.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub(crate) run_id: RunId,
    pub(crate) attempt_id: AttemptId,
    pub(crate) identity: Identity,
    pub(crate) started_at: Timestamp,
    pub(crate) evidence: Evidence,
    pub(crate) canonical_events: u64,
    pub(crate) stop: Option<Stop>,
    pub(crate) finished: Option<(Timestamp, Finished)>,
}

impl Summary {
    /// The summary of a journal that holds only its first event.
    pub(crate) fn new(run_id: RunId, attempt_id: AttemptId, identity: Identity, started_at: Timestamp) -> Self {
        Self {
            run_id,
            attempt_id,
            identity,
            started_at,
            evidence: Evidence::default(),
            canonical_events: 1,
            stop: None,
            finished: None,
        }
    }

    pub(crate) fn fold(summary: &mut Option<Self>, event: &Event) -> Result<()> {
        let Some(summary) = summary else {
            let first = |identity| Self::new(event.run_id, event.attempt_id, identity, event.timestamp);
            *summary = event.record()?.map(first);
            return Ok(());
        };
        summary.canonical_events += u64::from(event.is_canonical());
        if let Some(evidence) = event.record()? {
            summary.evidence = evidence;
        }
        if let Some(stop) = event.record()? {
            summary.stop = Some(stop);
        }
        if let Some(finished) = event.record()? {
            summary.finished = Some((event.timestamp, finished));
        }
        Ok(())
    }

    pub(crate) fn manifest(&self, tip: Tip) -> Option<Manifest> {
        let (finished_at, finished) = self.finished?;
        Some(Manifest {
            run_id: self.run_id,
            attempt_id: self.attempt_id,
            identity: self.identity.clone(),
            started_at: self.started_at,
            finished_at,
            outcome: finished.outcome,
            stop: self.stop.clone(),
            terminal: finished.terminal,
            evidence: self.evidence.clone(),
            events: tip.events,
            canonical_events: self.canonical_events,
            unrecorded: finished.unrecorded,
            head: tip.head,
        })
    }
}
