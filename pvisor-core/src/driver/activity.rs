//! Who is acting in an Attempt, and so whom an Effect or a file change belongs to.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, Weak},
    task::Poll,
};

use bundle::{Effect, internal::lock};
use futures::Stream;
use tokio::sync::mpsc;

use super::{Attributions, Context, ProcessActivity, attribution::Suspects, turns::Checkpointer};

/// The command behind an action, where that can be known.
#[derive(Clone, Debug, Default)]
pub struct Origin(Option<Arc<Actor>>);

#[derive(Debug)]
struct Actor {
    id: u64,
    command: Option<String>,
    tool_call_id: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Activity {
    next_id: u64,
    /// The commands that still have a process.
    live: BTreeMap<u64, Arc<Actor>>,
    /// The Effects of each command whose result is still to come.
    inboxes: BTreeMap<u64, Vec<Effect>>,
    subscribers: Vec<mpsc::UnboundedSender<Effect>>,
    pub(super) suspects: Suspects,
    /// The last actor that began before the last checkpoint.
    checkpointed: u64,
    pub(super) checkpointer: Option<Weak<dyn Checkpointer>>,
    /// Whether any connection was let out.
    connected: bool,
}

impl Origin {
    /// The id of the command's tool call.
    pub fn tool_call_id(&self) -> Option<&str> {
        self.0.as_ref()?.tool_call_id.as_deref()
    }

    /// The command line.
    pub fn command(&self) -> Option<&str> {
        self.0.as_ref()?.command.as_deref()
    }
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(|actor| actor.id) == other.0.as_ref().map(|actor| actor.id)
    }
}

impl Eq for Origin {}

impl std::hash::Hash for Origin {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.as_ref().map(|actor| actor.id).hash(state);
    }
}

impl Context {
    fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.activity)
    }

    /// The command that is acting now. It is known only while no other has a process left, so ask
    /// when an action begins.
    pub fn origin(&self) -> Origin {
        let activity = self.activity();
        let mut commands = activity.live.values().filter(|actor| actor.command.is_some());
        Origin(commands.next().filter(|_| commands.next().is_none()).cloned())
    }

    /// Records an Effect of `origin`, and hands it to the host's streams and the command's result.
    pub fn report(&self, mut effect: Effect, origin: &Origin) -> bundle::Result<()> {
        effect.tool_call_id = effect.tool_call_id.or_else(|| origin.tool_call_id().map(str::to_owned));
        effect.command = effect.command.or_else(|| origin.command().map(str::to_owned));
        let recorded = self.recorder().record(&effect);
        let mut activity = self.activity();
        activity.connected |= effect.connection.as_ref().is_some_and(|connection| connection.allowed);
        activity.subscribers.retain(|subscriber| subscriber.send(effect.clone()).is_ok());
        for (id, inbox) in &mut activity.inboxes {
            if origin.0.as_ref().is_none_or(|actor| actor.id == *id) {
                inbox.push(effect.clone());
            }
        }
        recorded.map(drop)
    }

    /// Every Effect that is reported from now on.
    pub fn effects(&self) -> Effects {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.activity().subscribers.push(sender);
        Effects(receiver)
    }

    /// Notes that a command, or with `None` a file tool, acts until the guard is dropped.
    pub(crate) fn enter(&self, command: Option<String>, tool_call_id: Option<String>) -> Presence {
        let mut activity = self.activity();
        activity.next_id += 1;
        let actor = Arc::new(Actor { id: activity.next_id, command, tool_call_id });
        activity.suspects.enter(actor.tool_call_id.as_deref());
        activity.live.insert(actor.id, Arc::clone(&actor));
        Presence { activity: Arc::clone(&self.activity), actor }
    }

    /// If nothing acts now, a number that stays the same until something does.
    pub(crate) fn idle_since(&self) -> Option<u64> {
        let activity = self.activity();
        activity.live.is_empty().then_some(activity.next_id)
    }

    /// How many commands have a process.
    pub(crate) fn running_commands(&self) -> usize {
        self.activity().live.values().filter(|actor| actor.command.is_some()).count()
    }

    /// Takes a listing of the processes of so many `commands`. `is_request` says that an agent inside is asking its model.
    pub(crate) fn observe(&self, processes: Option<&[ProcessActivity]>, commands: usize, is_request: bool) {
        self.activity().suspects.observe(processes, commands, is_request);
    }

    /// Whom the changes since this was last asked belong to, and whether every tool call of a model has come back.
    pub(crate) fn take_attributions(&self) -> (Attributions, bool) {
        let activity = &mut *self.activity();
        let (is_at_rest, attributions) = (activity.suspects.is_at_rest(), activity.suspects.take());
        for actor in activity.live.values() {
            activity.suspects.carry(actor.tool_call_id.as_deref(), actor.command.is_some());
        }
        activity.checkpointed = activity.next_id;
        (attributions, is_at_rest)
    }

    pub(crate) fn restore_attributions(&self, lost: &Attributions) {
        self.activity().suspects.restore(lost);
    }

    /// After a rewind, nothing that came before can have changed files.
    pub(crate) fn forget_attributions(&self) {
        self.activity().suspects = Suspects::default();
    }

    /// Ends the turns of agent programs that have exited, and says whether they had any.
    pub(crate) fn end_orphaned_turns(&self) -> bool {
        let activity = &mut *self.activity();
        let orphaned = activity.suspects.turns.values_mut().filter(|turn| turn.is_inside && activity.live.is_empty());
        orphaned.map(|turn| turn.is_over = true).count() > 0
    }

    pub(crate) fn has_connected(&self) -> bool {
        self.activity().connected
    }

    /// Whether changes wait for a checkpoint that would be credited to nobody once this call has begun.
    pub(crate) fn has_other_writer(&self, tool_call_id: Option<&str>) -> bool {
        let activity = self.activity();
        // What began before the last checkpoint and lives on, such as a server, is no reason to wait.
        let is_done = activity.live.keys().all(|id| *id <= activity.checkpointed);
        is_done && activity.suspects.has_other_writer(tool_call_id, activity.live.is_empty())
    }

    /// Ends the host's streams.
    pub(crate) fn close(&self) {
        self.activity().subscribers.clear();
    }
}

/// Keeps a command among those that may be acting.
#[derive(Debug)]
pub(crate) struct Presence {
    activity: Arc<Mutex<Activity>>,
    actor: Arc<Actor>,
}

impl Presence {
    pub(crate) fn origin(&self) -> Origin {
        Origin(Some(Arc::clone(&self.actor)))
    }

    /// Starts to collect the Effects that are this command's, or nobody's in particular.
    pub(crate) fn inbox(&self) -> Inbox {
        lock(&self.activity).inboxes.insert(self.actor.id, Vec::new());
        Inbox { activity: Arc::clone(&self.activity), id: self.actor.id }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        lock(&self.activity).live.remove(&self.actor.id);
    }
}

#[derive(Debug)]
pub(crate) struct Inbox {
    activity: Arc<Mutex<Activity>>,
    id: u64,
}

impl Inbox {
    pub(crate) fn take(&self) -> Vec<Effect> {
        lock(&self.activity).inboxes.remove(&self.id).unwrap_or_default()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.take();
    }
}

/// A live stream of an Attempt's Effects. It drops none, and ends with the Attempt.
#[derive(Debug)]
pub struct Effects(mpsc::UnboundedReceiver<Effect>);

impl Effects {
    /// The next Effect.
    pub async fn recv(&mut self) -> Option<Effect> {
        self.0.recv().await
    }
}

impl Stream for Effects {
    type Item = Effect;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut std::task::Context<'_>) -> Poll<Option<Effect>> {
        self.0.poll_recv(context)
    }
}
