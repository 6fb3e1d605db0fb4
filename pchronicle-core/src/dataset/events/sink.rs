//! The [`EventSink`] of a Dataset. Batches that wait at the same time share one commit.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use async_trait::async_trait;
use bundle::{BoxError, Event, EventSink, Rejection};
use tokio::sync::oneshot;

use crate::dataset::background::{self, lock};
use crate::dataset::error::{Error, Result};
use crate::dataset::log::SnapshotKind;
use crate::dataset::open::Dataset;
use crate::dataset::shared::Shared;
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;

type Reply = oneshot::Sender<Result<Vec<Rejection>>>;

#[derive(Default)]
pub(crate) struct Queue {
    waiting: Vec<(Vec<Event>, Reply)>,
    /// Whether a thread is working the queue off.
    is_served: bool,
}

/// Takes the canonical events of any number of Runs at once. Made by [`Dataset::event_sink`].
///
/// When `append` returns, the events are durable and in the latest Snapshot. A repeat is passed
/// over. These are rejected: an event that contradicts a stored one, a Run's second terminal
/// result, an event that is not canonical, and any event of an erased Run.
#[derive(Clone)]
pub struct DatasetSink(Arc<Shared>);

impl Dataset {
    /// The sink to capture Runs into.
    pub fn event_sink(&self) -> DatasetSink {
        DatasetSink(Arc::clone(&self.shared))
    }
}

#[async_trait]
impl EventSink for DatasetSink {
    fn name(&self) -> String {
        format!("pchronicle:{}", self.0.store.location)
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        let (reply, answer) = oneshot::channel();
        {
            let queue = &mut *lock(&self.0.queue);
            if !queue.is_served {
                let shared = Arc::clone(&self.0);
                background::detach(move || serve(&shared))?;
                queue.is_served = true;
            }
            queue.waiting.push((events.to_vec(), reply));
        }
        Ok(answer.await??)
    }
}

fn serve(shared: &Arc<Shared>) {
    loop {
        let (batches, replies): (Vec<_>, Vec<_>) = {
            let queue = &mut *lock(&shared.queue);
            queue.is_served = !queue.waiting.is_empty();
            if !queue.is_served {
                return;
            }
            queue.waiting.drain(..).unzip()
        };
        let result = catch_unwind(AssertUnwindSafe(|| commit(shared, batches)));
        let result = result.unwrap_or_else(|_| Err(Error::internal("the capture thread panicked")));
        for (at, reply) in replies.into_iter().enumerate() {
            // A sender that stopped waiting sends its batch again, and that is a repeat.
            let _ = reply.send(result.as_ref().map(|rejections| rejections[at].clone()).map_err(Clone::clone));
        }
    }
}

fn commit(shared: &Arc<Shared>, batches: Vec<Vec<Event>>) -> Result<Vec<Vec<Rejection>>> {
    let batches: Vec<_> = batches.into_iter().map(Arc::new).collect();
    let writer = Writer::begin(shared)?;
    if writer.lease.is_lock() {
        writer.recover();
    }
    let mut rejections = Vec::new();
    writer.commit(|head, next| {
        let graveyard = Graveyard::of(&*shared.erasures(head)?);
        let appended = writer.append_events(&mut next.snapshot.tables, &graveyard, &batches, &BTreeSet::new())?;
        if appended.any_new {
            writer.tidy(&mut next.snapshot.tables, 0)?;
            shared.identify(&mut next.snapshot, SnapshotKind::Capture)?;
        }
        rejections = appended.rejections;
        Ok(appended.any_new)
    })?;
    Ok(rejections)
}

impl fmt::Debug for DatasetSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatasetSink").field(&self.0.store.location).finish()
    }
}
