//! Following a Run while it is captured, from any process.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bundle::lifecycle::Finished;
use bundle::{AttemptId, Event, Record, RunId};
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};

use crate::dataset::catalog::SourceStatus;
use crate::dataset::error::{Error, Missing, Result};
use crate::dataset::id::SourceId;
use crate::dataset::open::Dataset;
use crate::dataset::shared::Shared;
use crate::dataset::table::Table;
use crate::dataset::upkeep::Graveyard;

struct Follower {
    run: RunId,
    sequence: Option<u64>,
    files: HashSet<String>,
    /// Compaction moves events that were already seen into new files.
    seen: HashSet<(AttemptId, u64)>,
    has_ended: bool,
}

impl Follower {
    fn poll(&mut self, shared: &Shared) -> Result<Vec<Event>> {
        shared.at_head(|head| {
            if self.sequence == Some(head.sequence) {
                return Ok(Vec::new());
            }
            if Graveyard::of(&*shared.erasures(head)?).holds_run(self.run) {
                return Err(Error::not_found(Missing::CapturedRun, self.run));
            }
            let (source, tables) = (SourceId::of_run(self.run), &head.snapshot.tables);
            let mut unread = tables.files(Table::Events).to_vec();
            unread.retain(|file| !self.files.contains(&file.path));
            let mut events = shared.events(&unread, &BTreeSet::from([source]))?.remove(&self.run).unwrap_or_default();
            self.has_ended = shared.catalog(tables)?.get(source).is_some_and(|run| run.info.status == SourceStatus::Ok);
            self.files = tables.files(Table::Events).iter().map(|file| file.path.clone()).collect();
            self.sequence = Some(head.sequence);
            events.retain(|event| self.seen.insert((event.attempt_id, event.seq)));
            Ok(events)
        })
    }

    /// Looks once more for new events.
    async fn round(mut self, dataset: Dataset) -> Result<(Vec<Event>, Self)> {
        if self.sequence.is_some() {
            let pause = if dataset.shared.store.folder().is_some() { 25 } else { 250 };
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        dataset.background(move |dataset| Ok((self.poll(&dataset.shared)?, self))).await
    }
}

type Round = BoxFuture<'static, Result<(Vec<Event>, Follower)>>;

/// A Run's events as they are captured. Made by [`Dataset::follow`]. The first error ends it.
///
/// It ends once the Run has its terminal result. An interrupted Run has none until a retry gives it
/// one: see [`until_attempt_ends`](Self::until_attempt_ends). A Run whose host died sends nothing
/// more until its Bundle is recovered and delivered, so bound the wait with a timeout.
#[must_use]
pub struct Follow {
    dataset: Dataset,
    round: Option<Round>,
    ready: VecDeque<Event>,
    /// The last `seq` of each Attempt that the caller already has.
    known: HashMap<AttemptId, u64>,
    until_attempt_ends: bool,
}

impl Dataset {
    /// Yields a Run's events: those that are stored, then each new one as it is captured, by any
    /// process. It waits for a Run that has not begun.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), pchronicle_core::bundle::BoxError> {
    /// # use pchronicle_core::bundle::{AttemptId, Event, EventSink, Outcome, RunId, lifecycle::Finished};
    /// # let dataset = pchronicle_core::Dataset::open_or_create(pchronicle_core::Location::memory()).await?;
    /// # let (run_id, end) = (RunId::generate(), Finished::new(Outcome::Interrupted, false));
    /// # dataset.event_sink().append(&[Event::new(run_id, AttemptId::generate(), 1, &end)?]).await?;
    /// let mut events = dataset.follow(run_id).until_attempt_ends();
    /// while let Some(event) = events.next().await {
    ///     println!("{}", event?.kind);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn follow(&self, run_id: RunId) -> Follow {
        let (files, seen, ready, known) = Default::default();
        let follower = Follower { run: run_id, sequence: None, files, seen, has_ended: false };
        let round = Some(follower.round(self.clone()).boxed());
        Follow { dataset: self.clone(), round, ready, known, until_attempt_ends: false }
    }
}

impl Follow {
    /// Ends after the first `attempt.finished` that it yields, whatever the outcome.
    pub fn until_attempt_ends(self) -> Self {
        Self { until_attempt_ends: true, ..self }
    }

    /// Leaves out this Attempt's events up to and including `seq`. To resume, call it for each
    /// Attempt that you have seen.
    pub fn after(mut self, attempt_id: AttemptId, seq: u64) -> Self {
        self.known.insert(attempt_id, seq);
        self
    }

    /// The next event, or `None` after the last. No event is lost if this future is dropped.
    pub async fn next(&mut self) -> Option<Result<Event>> {
        StreamExt::next(self).await
    }
}

impl Stream for Follow {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            while let Some(event) = self.ready.pop_front() {
                if self.known.get(&event.attempt_id).is_some_and(|last| event.seq <= *last) {
                    continue;
                }
                if self.until_attempt_ends && event.kind == Finished::KIND {
                    (self.round, self.ready) = Default::default();
                }
                return Poll::Ready(Some(Ok(event)));
            }
            let Some(round) = &mut self.round else { return Poll::Ready(None) };
            let result = ready!(round.poll_unpin(context));
            self.round = None;
            let (events, follower) = result?;
            self.ready = events.into();
            self.round = (!follower.has_ended).then(|| follower.round(self.dataset.clone()).boxed());
        }
    }
}

impl fmt::Debug for Follow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follow").field("location", self.dataset.location()).finish_non_exhaustive()
    }
}
