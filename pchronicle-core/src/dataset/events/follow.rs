//! Following a Run while it is captured, from any process.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use bundle::{AttemptId, Event, RunId};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::dataset::catalog::SourceStatus;
use crate::dataset::error::{Error, Result};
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
                return Err(Error::not_found("Run, since it was erased:", self.run));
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
}

impl Dataset {
    /// Yields a Run's events: those that are stored, then each new one as it is captured. It waits
    /// for a Run that has not begun, and ends once the Run has its terminal result.
    pub fn follow(&self, run: RunId) -> BoxStream<'static, Result<Event>> {
        let pause = Duration::from_millis(if self.shared.store.folder().is_some() { 25 } else { 250 });
        let follower = Follower { run, sequence: None, files: HashSet::new(), seen: HashSet::new(), has_ended: false };
        let rounds = stream::try_unfold((self.clone(), follower), move |(dataset, mut follower)| async move {
            if follower.has_ended {
                return Ok(None);
            }
            if follower.sequence.is_some() {
                tokio::time::sleep(pause).await;
            }
            let poll = move |dataset: &Self| Ok((follower.poll(&dataset.shared)?, follower));
            let (events, follower) = dataset.background(poll).await?;
            Ok::<_, Error>(Some((stream::iter(events).map(Ok), (dataset, follower))))
        });
        rounds.try_flatten().boxed()
    }
}
