//! One fact about a Run.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use crate::{AttemptId, Error, Result, RunId, Timestamp};

/// A type that is the payload of one kind of event.
pub trait Record {
    /// The event's `kind`. Those that start with `attempt.` or `model.` are canonical.
    const KIND: &'static str;
}

/// An immutable fact about a Run. Its id is the pair of `attempt_id` and `seq`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// The Run.
    pub run_id: RunId,
    /// The Attempt whose journal holds it.
    pub attempt_id: AttemptId,
    /// Its place in that journal, from 1. Canonical events alone have gaps.
    pub seq: u64,
    /// When it was recorded.
    pub timestamp: Timestamp,
    /// What the payload is.
    pub kind: String,
    /// The payload, byte for byte as it is stored.
    pub payload: Box<RawValue>,
}

impl PartialEq for Event {
    /// Payloads are compared as text.
    fn eq(&self, other: &Self) -> bool {
        let head = |event: &Self| (event.run_id, event.attempt_id, event.seq, event.timestamp);
        head(self) == head(other) && self.kind == other.kind && self.payload.get() == other.payload.get()
    }
}

impl Eq for Event {}

impl Event {
    /// An event made outside a journal, timed now.
    pub fn new<R: Record + Serialize>(run_id: RunId, attempt_id: AttemptId, seq: u64, record: &R) -> Result<Self> {
        let payload = serde_json::value::to_raw_value(record).map_err(invalid::<R>)?;
        Ok(Self { run_id, attempt_id, seq, timestamp: Timestamp::now(), kind: R::KIND.to_owned(), payload })
    }

    /// Whether this is a lifecycle record or a Gateway event. Capture sends nothing else.
    pub fn is_canonical(&self) -> bool {
        is_canonical(&self.kind)
    }

    /// The payload as an `R`, or `None` if the event is of another kind.
    pub fn record<R: Record + DeserializeOwned>(&self) -> Result<Option<R>> {
        if self.kind != R::KIND {
            return Ok(None);
        }
        serde_json::from_str(self.payload.get()).map(Some).map_err(invalid::<R>)
    }
}

pub(crate) fn is_canonical(kind: &str) -> bool {
    kind.starts_with("attempt.") || kind.starts_with("model.")
}

/// Refuses the kinds that the manifest and the seal are made from.
pub(crate) fn check_unreserved(kind: &str) -> Result<()> {
    const RESERVED: [&str; 6] =
        ["attempt.created", "attempt.started", "attempt.stopped", "attempt.finished", "evidence", "artifact"];
    if RESERVED.contains(&kind) {
        let cause = "only the recorder's own methods write this kind".to_owned();
        return Err(Error::InvalidRecord { kind: kind.to_owned(), cause });
    }
    Ok(())
}

pub(crate) fn invalid<R: Record>(cause: serde_json::Error) -> Error {
    Error::InvalidRecord { kind: R::KIND.to_owned(), cause: cause.to_string() }
}
