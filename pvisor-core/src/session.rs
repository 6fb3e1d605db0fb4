//! What an Attempt shares with its commands and its background tasks.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bundle::{Limit, Outcome, internal::lock};
use tokio::{sync::oneshot, task::JoinSet, time::Instant};

use crate::{
    Error, Result,
    command::OpenStreams,
    driver::{AtCheckpoint, CheckpointId, Checkpointer, Presence, Staging},
    live::{Live, Parts},
    policy::Limits,
};

pub(crate) struct Session {
    pub(crate) parts: Parts,
    state: Mutex<State>,
    deadline: Option<Instant>,
    /// Each operation of a file tool shares it, so that the boundary's end can wait for one that was cancelled.
    pub(crate) file_work: Arc<tokio::sync::RwLock<()>>,
    /// Held while a checkpoint is taken. No command starts meanwhile, or its files would be credited to another.
    checkpointing: tokio::sync::Mutex<()>,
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
    pub(crate) fn new(parts: Parts) -> Arc<Self> {
        let deadline = parts.policy.limits.time.and_then(|most| Instant::now().checked_add(most));
        let session = Arc::new(Self {
            parts,
            state: Mutex::default(),
            deadline,
            file_work: Arc::default(),
            checkpointing: Default::default(),
            at_checkpoint: Mutex::default(),
            streams: OpenStreams::default(),
        });
        let weak = Arc::downgrade(&session);
        session.parts.context.list_processes_with(move || {
            let live = weak.upgrade().and_then(|session| session.live().ok());
            Box::pin(async move { live?.boundary.processes().await })
        });
        if session.staging().is_ok_and(Staging::checkpoints_turns) {
            session.parts.context.checkpoint_turns_with(Arc::<Self>::downgrade(&session));
        }
        session
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(crate) fn set_live(&self, live: Live) {
        if let Some(deadline) = self.deadline {
            live.boundary.end_after(deadline.saturating_duration_since(Instant::now()));
        }
        self.state().live = Some(Arc::new(live));
    }

    /// Fails with what has ended the Attempt, if anything has.
    pub(crate) fn check_running(&self) -> Result<()> {
        match (self.parts.context.outcome(), self.parts.oversight.stopped()) {
            (Some(Outcome::LimitExceeded(limit)), _) => Err(Error::LimitExceeded(limit)),
            (_, Some(denial)) => Err(denial.clone().into()),
            (Some(_), None) => Err(Error::Ended),
            (None, None) => Ok(()),
        }
    }

    /// The boundary, if it takes commands.
    pub(crate) fn live(&self) -> Result<Arc<Live>> {
        self.check_running()?;
        self.state().live.clone().ok_or(Error::Ended)
    }

    /// The limit that ended the Run.
    fn exceeded(&self) -> Option<Limit> {
        match self.parts.context.outcome() {
            Some(Outcome::LimitExceeded(limit)) => Some(limit),
            _ => None,
        }
    }

    /// Ends the Attempt before the host does: the gate and the drivers take nothing more, and the processes are killed.
    pub(crate) async fn cut_short(&self, outcome: Outcome) {
        self.parts.context.end(outcome);
        let live = self.state().live.clone();
        if let Some(live) = live
            && let Err(cause) = live.boundary.shut_down().await
        {
            tracing::warn!(%cause, %outcome, "a boundary was not cleaned up");
        }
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
        drop(self.file_work.write().await);
        let State { live, mut tasks } = std::mem::take(&mut *self.state());
        let Some(live) = live else { return Ok(()) };
        self.observe_processes(Some(&live), false).await;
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

    /// Notes that a command, or with `None` a file tool, may change files until the guard is dropped.
    pub(crate) async fn enter(&self, command: Option<String>, tool_call_id: Option<String>) -> Result<Presence> {
        let alone = self.checkpointing.lock().await;
        if self.parts.context.end_orphaned_turns() {
            self.checkpoint_turn(&alone, false).await;
        }
        if self.parts.checkpoint_tool_calls && self.parts.context.has_other_writer(tool_call_id.as_deref()) {
            self.checkpoint_under(&alone, false).await?;
        }
        let presence = self.parts.context.enter(command, tool_call_id);
        self.stand_at(|| None)?;
        Ok(presence)
    }

    /// Takes the checkpoint that the Run wants after a file tool, unless one holds the files as they are.
    pub(crate) async fn after_file_tool(&self) -> Result<()> {
        // Beside a process that lives on, a checkpoint could neither credit a call nor be forked from.
        let is_wanted = self.parts.checkpoint_tool_calls && self.parts.context.idle_since().is_some();
        if is_wanted && lock(&self.at_checkpoint).is_none() && self.live().is_ok() {
            self.checkpoint().await?;
        }
        Ok(())
    }

    pub(crate) async fn checkpoint(&self) -> Result<CheckpointId> {
        Ok(self.checkpoint_under(&self.checkpointing.lock().await, false).await?.0)
    }

    /// Nobody asked for this checkpoint, so its failure stops nothing. It is given if no tool call was running.
    async fn checkpoint_turn(&self, alone: &tokio::sync::MutexGuard<'_, ()>, is_request: bool) -> Option<CheckpointId> {
        if !self.staging().is_ok_and(Staging::checkpoints_turns) {
            self.parts.context.restore_attributions(&self.parts.context.take_attributions().0);
            return None;
        }
        let taken = self.checkpoint_under(alone, is_request).await;
        let (id, is_at_rest) = taken.inspect_err(|cause| tracing::warn!(%cause, "a turn has no checkpoint")).ok()?;
        is_at_rest.then_some(id)
    }

    /// `is_request` says that an agent inside is asking its model. Also gives whether no model's tool call was running.
    async fn checkpoint_under(
        &self,
        _alone: &tokio::sync::MutexGuard<'_, ()>,
        is_request: bool,
    ) -> Result<(CheckpointId, bool)> {
        let (staging, idle, live) = (self.staging()?, self.parts.context.idle_since(), self.live().ok());
        if let Some(live) = &live {
            live.boundary.sync().await?;
        }
        self.observe_processes(live.as_deref(), is_request).await;
        let (attributions, is_at_rest) = self.parts.context.take_attributions();
        let id = staging.checkpoint_with(attributions.clone()).await.map_err(|cause| {
            self.parts.context.restore_attributions(&attributions);
            Error::driver("filesystem")(cause)
        })?;
        self.stand_at(|| Some(id).filter(|_| idle.is_some() && self.parts.context.idle_since() == idle))?;
        Ok((id, is_at_rest))
    }

    /// Looks at what still runs, since that may have written beside the tool call that is about to be credited.
    async fn observe_processes(&self, live: Option<&Live>, is_request: bool) {
        let commands = self.parts.context.running_commands();
        let processes = match live.filter(|_| commands > 0 && self.parts.staging.is_some()) {
            Some(live) => live.boundary.processes().await,
            None => None,
        };
        self.parts.context.observe(processes.as_deref(), commands, is_request);
    }

    /// Records which checkpoint holds the files as they are. It is asked under a lock, so records cannot cross.
    pub(crate) fn stand_at(&self, checkpoint: impl FnOnce() -> Option<CheckpointId>) -> Result<()> {
        let mut recorded = lock(&self.at_checkpoint);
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
        let mut reached = match live.boundary.usage().await {
            Ok(usage) => usage.exceeded,
            Err(cause) => {
                tracing::warn!(%cause, "a boundary that cannot be measured is ended");
                self.cut_short(Outcome::Interrupted).await;
                return self.exceeded();
            }
        };
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            reached = reached.or(Some(Limit::Time));
        }
        if let (None, Some(most), Ok(staging)) = (reached, self.parts.policy.limits.staged_bytes, self.staging()) {
            match staging.staged_bytes().await {
                Ok(bytes) => reached = (bytes > most).then_some(Limit::StagedBytes),
                Err(cause) => tracing::warn!(%cause, "the stage could not be measured"),
            }
        }
        self.cut_short(Outcome::LimitExceeded(reached?)).await;
        self.exceeded()
    }

    /// Watches the limits until the Attempt ends.
    pub(crate) async fn watch_limits(self: Arc<Self>) {
        const PAUSE: Duration = Duration::from_millis(50);
        if self.parts.policy.limits == Limits::new() {
            return;
        }
        loop {
            let began = Instant::now();
            self.enforce_limits().await;
            if self.check_running().is_err() {
                return;
            }
            // Measuring a large stage takes at most a tenth of the time.
            let next = Instant::now() + PAUSE.max(began.elapsed() * 10);
            let deadline = self.deadline.filter(|deadline| *deadline > began);
            tokio::time::sleep_until(deadline.map_or(next, |deadline| deadline.min(next))).await;
        }
    }
}

impl Checkpointer for Session {
    fn begin(self: Arc<Self>, is_inside: bool, done: oneshot::Sender<CheckpointId>) {
        let session = Arc::clone(&self);
        self.spawn(async move {
            let alone = session.checkpointing.lock().await;
            if session.live().is_ok()
                && let Some(id) = session.checkpoint_turn(&alone, is_inside).await
            {
                let _ = done.send(id);
            }
        });
    }
}
