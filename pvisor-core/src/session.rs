//! What an Attempt shares with its commands and its background tasks.

use std::{
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use bundle::Limit;
use tokio::{task::JoinSet, time::Instant};

use crate::{
    Error, Result,
    command::OpenStreams,
    driver::{AtCheckpoint, CheckpointId, Staging},
    live::{Live, Parts},
    policy::Limits,
};

pub(crate) struct Session {
    pub(crate) parts: Parts,
    state: Mutex<State>,
    deadline: Option<Instant>,
    /// The limit that ended the Run.
    exceeded: OnceLock<Limit>,
    /// Held while a checkpoint is taken. No command starts meanwhile, or its files would be credited to another.
    pub(crate) checkpointing: tokio::sync::Mutex<()>,
    /// The checkpoint at which the journal says that the files stand.
    at_checkpoint: Mutex<Option<CheckpointId>>,
    pub(crate) streams: OpenStreams,
}

#[derive(Default)]
struct State {
    live: Option<Arc<Live>>,
    /// The tasks that follow commands. Each ends by itself once the boundary has.
    tasks: JoinSet<()>,
}

impl Session {
    pub(crate) fn new(parts: Parts) -> Self {
        let deadline = parts.policy.limits.time.and_then(|most| Instant::now().checked_add(most));
        Self {
            parts,
            state: Mutex::default(),
            deadline,
            exceeded: OnceLock::new(),
            checkpointing: Default::default(),
            at_checkpoint: Mutex::default(),
            streams: OpenStreams::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_live(&self, live: Live) {
        self.state().live = Some(Arc::new(live));
    }

    /// The boundary, if it takes commands.
    pub(crate) fn live(&self) -> Result<Arc<Live>> {
        if let Some(denial) = self.parts.oversight.stopped() {
            return Err(denial.clone().into());
        }
        match self.exceeded() {
            Some(limit) => Err(Error::LimitExceeded(limit)),
            None => self.state().live.clone().ok_or(Error::Ended),
        }
    }

    pub(crate) fn exceeded(&self) -> Option<Limit> {
        self.exceeded.get().copied()
    }

    /// Runs a task that [`stop`](Self::stop) waits for. Once the boundary has ended, the task is dropped.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.state();
        if state.live.is_some() {
            while state.tasks.try_join_next().is_some() {}
            state.tasks.spawn(task);
        }
    }

    /// Ends the boundary, and waits until all that happened in it is recorded.
    pub(crate) async fn stop(&self) -> Result<()> {
        const STRAGGLERS: Duration = Duration::from_secs(30);
        let State { live, mut tasks } = std::mem::take(&mut *self.state());
        let Some(live) = live else { return Ok(()) };
        let ended = live.boundary.shut_down().await;
        // A pipe stays open only if a command passed it out through a socket that the policy let it reach.
        if tokio::time::timeout(STRAGGLERS, async { while tasks.join_next().await.is_some() {} }).await.is_err() {
            tasks.shutdown().await;
        }
        let kept = self.streams.keep_all().map_err(Error::during("keeping the output of a command"));
        ended.and(kept).and(live.stop_services().await)
    }

    /// Ends the boundary without recording anything more.
    pub(crate) fn abandon(&self) {
        let state = std::mem::take(&mut *self.state());
        drop(state);
    }

    pub(crate) fn staging(&self) -> Result<&dyn Staging> {
        self.parts.staging.as_deref().ok_or(Error::NoStage)
    }

    pub(crate) async fn checkpoint(&self) -> Result<CheckpointId> {
        let staging = self.staging()?;
        let _alone = self.checkpointing.lock().await;
        let (idle, writer) = (self.parts.context.idle_since(), self.parts.context.take_writer());
        let id = staging.checkpoint(writer.as_deref()).await.map_err(|cause| {
            // Those changes now go into the next checkpoint, which must not credit them to another call.
            drop(self.parts.context.enter(None, writer));
            Error::driver("filesystem")(cause)
        })?;
        self.stand_at(|| Some(id).filter(|_| idle.is_some() && self.parts.context.idle_since() == idle))?;
        Ok(id)
    }

    /// Records which checkpoint holds the files as they are. It is asked under a lock, so records cannot cross.
    pub(crate) fn stand_at(&self, checkpoint: impl FnOnce() -> Option<CheckpointId>) -> Result<()> {
        let mut recorded = self.at_checkpoint.lock().unwrap_or_else(PoisonError::into_inner);
        let id = checkpoint();
        if *recorded != id {
            self.parts.context.recorder().record(&AtCheckpoint { id })?;
            *recorded = id;
        }
        Ok(())
    }

    /// Ends the Run if it has reached a limit, and returns the limit that ended it.
    pub(crate) async fn enforce_limits(&self) -> Option<Limit> {
        let Ok(live) = self.live() else { return self.exceeded() };
        let mut reached = live.boundary.exceeded();
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            reached = reached.or(Some(Limit::Time));
        }
        if let (None, Some(most), Ok(staging)) = (reached, self.parts.policy.limits.staged_bytes, self.staging()) {
            match staging.staged_bytes().await {
                Ok(bytes) => reached = (bytes > most).then_some(Limit::StagedBytes),
                Err(cause) => tracing::warn!(%cause, "the stage could not be measured"),
            }
        }
        let limit = reached?;
        let limit = *self.exceeded.get_or_init(|| limit);
        if let Err(cause) = live.boundary.shut_down().await {
            tracing::warn!(%cause, "a boundary that reached its limit was not cleaned up");
        }
        Some(limit)
    }

    /// Watches the limits until one is reached.
    pub(crate) async fn watch_limits(self: Arc<Self>) {
        const PAUSE: Duration = Duration::from_millis(50);
        if self.parts.policy.limits == Limits::new() {
            return;
        }
        loop {
            let began = Instant::now();
            if self.enforce_limits().await.is_some() {
                return;
            }
            // Measuring a large stage takes at most a tenth of the time.
            let next = Instant::now() + PAUSE.max(began.elapsed() * 10);
            let deadline = self.deadline.filter(|deadline| *deadline > began);
            tokio::time::sleep_until(deadline.map_or(next, |deadline| deadline.min(next))).await;
        }
    }
}
