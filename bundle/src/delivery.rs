//! Capture: sending canonical events to a sink, with the journal as the spool.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{
    BoxError, Digest, Error, Event, Result,
    journal::Reader,
    layout::{Layout, STATE},
};

/// Where captured events go.
///
/// Delivery is at least once and in order, so a sink must recognize a repeat by its `attempt_id` and `seq`.
/// [`conformance::event_sink`](crate::conformance::event_sink) checks an implementation.
///
/// A sink that fails never fails the Attempt. Its events stay [`pending`](Delivery::pending), and
/// [`Bundle::deliver`](crate::Bundle::deliver) sends them or gives the error.
///
/// ```
/// use bundle::{BoxError, Event, EventSink, Rejection};
///
/// struct Printer;
///
/// #[bundle::async_trait]
/// impl EventSink for Printer {
///     fn name(&self) -> String {
///         "printer".to_owned()
///     }
///
///     async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
///         events.iter().for_each(|event| println!("{} {} {}", event.attempt_id, event.seq, event.kind));
///         Ok(Vec::new())
///     }
/// }
/// ```
#[async_trait]
pub trait EventSink: Send + Sync {
    /// Names the destination, the same in every process. A Bundle remembers its progress per name.
    fn name(&self) -> String;

    /// Stores a batch of one Attempt's events durably, and returns those that it will never take.
    ///
    /// After an error the whole batch stays pending, and is sent again.
    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError>;
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<S: EventSink + ?Sized> EventSink for $pointer<S> {
            fn name(&self) -> String {
                S::name(self)
            }

            async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
                S::append(self, events).await
            }
        }
    )*};
}
forward!(Arc, Box);

/// An event that a sink refused for good. It stays in the journal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rejection {
    /// The event's `seq`.
    pub seq: u64,
    /// Why it was refused.
    pub reason: String,
}

impl Rejection {
    /// Refuses one event.
    pub fn new(seq: u64, reason: impl Into<String>) -> Self {
        Self { seq, reason: reason.into() }
    }
}

/// How far delivery to one sink has come. Each canonical event is in exactly one of the three.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// How many events the sink has.
    pub delivered: u64,
    /// How many wait in the journal.
    pub pending: u64,
    /// Those that it refused.
    pub rejected: Vec<Rejection>,
}

#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    /// Where the first unsent line of the journal starts.
    offset: u64,
    delivered: u64,
    rejected: Vec<Rejection>,
}

impl Cursor {
    fn into_delivery(self, canonical: u64) -> Delivery {
        let pending = canonical.saturating_sub(self.delivered).saturating_sub(self.rejected.len() as u64);
        Delivery { delivered: self.delivered, pending, rejected: self.rejected }
    }
}

/// A sink's name may hold credentials or slashes, so only its digest is stored.
fn cursor_name(sink: &dyn EventSink) -> String {
    format!("{STATE}/capture-{:.16}.json", Digest::of(sink.name().as_bytes()))
}

pub(crate) fn status(layout: &Layout, canonical: u64, sink: &dyn EventSink) -> Result<Delivery> {
    Ok(layout.load::<Cursor>(&cursor_name(sink))?.unwrap_or_default().into_delivery(canonical))
}

/// Delivers the `canonical` events that lie before byte `end` of the journal.
pub(crate) async fn deliver(layout: &Layout, end: u64, canonical: u64, sink: &dyn EventSink) -> Result<Delivery> {
    const BATCH_BYTES: usize = 4 << 20;
    let name = cursor_name(sink);
    let mut cursor: Cursor = layout.load(&name)?.unwrap_or_default();
    let mut reader = Reader::open(layout, cursor.offset)?;
    loop {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES && reader.offset < end {
            let Some((event, _)) = reader.next_event()? else {
                break;
            };
            if event.is_canonical() {
                bytes += event.payload.get().len();
                batch.push(event);
            }
        }
        if batch.is_empty() {
            return Ok(cursor.into_delivery(canonical));
        }
        let mut rejected = sink.append(&batch).await.map_err(|cause| Error::Sink { cause })?;
        rejected.retain(|rejection| batch.binary_search_by_key(&rejection.seq, |event| event.seq).is_ok());
        rejected.sort_by_key(|rejection| rejection.seq);
        rejected.dedup_by_key(|rejection| rejection.seq);
        cursor.offset = reader.offset;
        cursor.delivered += (batch.len() - rejected.len()) as u64;
        cursor.rejected.extend(rejected);
        layout.store(&name, &cursor)?;
    }
}
