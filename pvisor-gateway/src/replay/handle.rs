//! A replay, and the host's choices for it.

use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures::future::BoxFuture;
use tokio::sync::{OnceCell, watch};

use super::{Prefix, Result, leftovers::Leftovers, progress::Progress};
use crate::BoxError;

type Normalize = Box<dyn Fn(&str) -> String + Send + Sync>;
type Hook = Box<dyn Fn() -> BoxFuture<'static, std::result::Result<(), BoxError>> + Send + Sync>;

pub(super) struct Settings {
    pub(super) stop_on_divergence: bool,
    pub(super) timeout: Duration,
    pub(super) normalize: Option<Normalize>,
    pub(super) after_prefix: Option<Hook>,
}

/// One serving of a [`Prefix`], for the Gateway of one Run. Clones are the same replay.
///
/// Give it to [`GatewayBuilder::replay`](crate::GatewayBuilder::replay), and keep it for its
/// [`fidelity`](Self::fidelity).
#[derive(Clone)]
pub struct Replay(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) prefix: Prefix,
    pub(super) settings: Settings,
    pub(super) progress: Mutex<Progress>,
    pub(super) leftovers: Mutex<Leftovers>,
    /// Whether its Gateway has an upstream, once it has a Gateway.
    pub(super) goes_live: OnceLock<bool>,
    /// Sent whenever the prefix moves on.
    pub(super) moved: watch::Sender<()>,
    pub(super) stopped: watch::Sender<bool>,
    pub(super) opened: OnceCell<()>,
}

/// Sets up a [`Replay`].
#[must_use]
pub struct ReplayBuilder {
    prefix: Prefix,
    settings: Settings,
}

impl Replay {
    /// A replay that goes on past a divergence, and passes over only the times and ids that it knows.
    pub fn new(prefix: &Prefix) -> Self {
        Self::builder(prefix).build()
    }

    /// For other choices.
    pub fn builder(prefix: &Prefix) -> ReplayBuilder {
        let timeout = Duration::from_secs(10);
        let settings = Settings { stop_on_divergence: false, timeout, normalize: None, after_prefix: None };
        ReplayBuilder { prefix: prefix.clone(), settings }
    }

    /// Waits until the replay has refused a call, at its end or at a divergence. An agent program may
    /// retry for minutes, so its host can end it then.
    pub async fn stopped(&self) {
        // The sender lives as long as `self`.
        let _ = self.0.stopped.subscribe().wait_for(|stopped| *stopped).await;
    }

    /// False if another Gateway has it.
    pub(crate) fn claim(&self, has_upstream: bool) -> bool {
        self.0.goes_live.set(has_upstream).is_ok()
    }
}

impl ReplayBuilder {
    /// Refuses every call after an observation that differs, and any call for which the prefix has no place.
    pub fn stop_on_divergence(mut self) -> Self {
        self.settings.stop_on_divergence = true;
        self
    }

    /// Rewrites both sides of an observation that differs, and compares them again. Use it for times and ids that
    /// the replay does not know by itself.
    /// The report tells such steps from those that were equal as they came.
    pub fn normalize(mut self, normalize: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.settings.normalize = Some(Box::new(normalize));
        self
    }

    /// Runs once, before the first live call that finds every tool call of the prefix done. This is the
    /// place to open the network. After an error that call is refused, and the next one tries again.
    ///
    /// A call is not done while a process that it started still runs. One whose subagent goes on past the prefix counts
    /// as done only if a trajectory links the two, or if the subagent has the header `x-pvisor-agent` and the tool has
    /// `agent`, `task` or `delegate` in its name. Any other works with the network closed until it returns.
    pub fn after_prefix<F>(mut self, hook: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = std::result::Result<(), BoxError>> + Send + 'static,
    {
        self.settings.after_prefix = Some(Box::new(move || Box::pin(hook())));
        self
    }

    /// How long a conversation that has passed step N waits for another to make its next move within the
    /// prefix. The default is 10 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// A replay that serves the prefix.
    pub fn build(self) -> Replay {
        let progress = Progress::new(&self.prefix);
        self.assemble(progress)
    }

    /// A replay that serves nothing, for a Run that starts from the [checkpoint](Prefix::checkpoint) of step N
    /// and a loop that starts from the [transcript](Prefix::transcript). It is an error if either is missing.
    ///
    /// No step is re-executed, so the verdict is always [`Unverified`](super::ReplayVerdict::Unverified), or
    /// `Diverged` if files that must agree do not. The report still compares the first live reply.
    pub fn build_from_checkpoint(self) -> Result<Replay> {
        self.prefix.checkpoint().and(self.prefix.transcript())?;
        let mut progress = Progress::new(&self.prefix);
        (0..self.prefix.length).for_each(|step| progress.skip(&self.prefix, step));
        Ok(self.assemble(progress))
    }

    fn assemble(self, progress: Progress) -> Replay {
        Replay(Arc::new(Shared {
            prefix: self.prefix,
            settings: self.settings,
            progress: Mutex::new(progress),
            leftovers: Mutex::default(),
            goes_live: OnceLock::new(),
            moved: watch::Sender::new(()),
            stopped: watch::Sender::new(false),
            opened: OnceCell::new(),
        }))
    }
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("prefix", &self.0.prefix).finish_non_exhaustive()
    }
}

impl fmt::Debug for ReplayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayBuilder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
