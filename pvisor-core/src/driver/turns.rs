//! Lets a model driver take a checkpoint at each turn, and say which tool calls ran in between.

use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use bundle::internal::lock;
use futures::{FutureExt, future::BoxFuture};
use tokio::sync::oneshot;

use super::{CheckpointId, Context, Turn, activity::Activity};

/// The Attempt, as far as a turn needs it.
pub(crate) trait Checkpointer: Send + Sync {
    /// Begins a checkpoint, and sends it if no tool call was running.
    fn begin(self: Arc<Self>, is_inside: bool, done: oneshot::Sender<CheckpointId>);
}

/// A model driver's handle on the checkpoints of its Attempt. Clones share it.
#[derive(Clone)]
pub struct Turns {
    activity: Arc<Mutex<Activity>>,
    checkpointer: Weak<dyn Checkpointer>,
}

impl Context {
    /// The handle for model turns, if the Attempt has a stage that wants a checkpoint at each.
    pub fn turns(&self) -> Option<Turns> {
        let checkpointer = lock(&self.activity).checkpointer.clone()?;
        Some(Turns { activity: Arc::clone(&self.activity), checkpointer })
    }

    pub(crate) fn checkpoint_turns_with(&self, checkpointer: Weak<dyn Checkpointer>) {
        lock(&self.activity).checkpointer = Some(checkpointer);
    }
}

impl Turns {
    /// Reports a reply under a key of the driver's choice, before the agent can act on it.
    pub fn open(&self, key: u64, turn: Turn) {
        lock(&self.activity).suspects.turns.insert(key, turn);
    }

    /// Changes what was reported of a turn, if it still counts.
    pub fn update(&self, key: u64, change: impl FnOnce(&mut Turn)) {
        lock(&self.activity).suspects.turns.get_mut(&key).map(change);
    }

    /// Begins the checkpoint for a request that has come from inside the boundary, or from the host.
    ///
    /// The request may go to the model meanwhile, but the agent must not get the reply before the future is done.
    /// That gives the checkpoint, unless a tool call was still running or it failed. A failure costs only attribution.
    pub fn checkpoint(&self, is_inside: bool) -> BoxFuture<'static, Option<CheckpointId>> {
        let (done, taken) = oneshot::channel();
        if let Some(checkpointer) = self.checkpointer.upgrade() {
            checkpointer.begin(is_inside, done);
        }
        taken.map(Result::ok).boxed()
    }
}

impl fmt::Debug for Turns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Turns").finish_non_exhaustive()
    }
}
