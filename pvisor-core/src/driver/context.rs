//! What a driver knows of its Attempt.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, OnceLock},
};

use bundle::{Outcome, Recorder, internal::lock, lifecycle::Stop};
use futures::future::BoxFuture;
use tokio::sync::watch;

use super::{ProcessActivity, activity::Activity};
use crate::{
    governance::{ActionKind, Gate},
    policy::{ModelBudget, NetworkPolicy, Spent},
};

type Listing = BoxFuture<'static, Option<Vec<ProcessActivity>>>;

/// Asks the Attempt what runs in its boundary.
struct Lister(Box<dyn Fn() -> Listing + Send + Sync>);

impl std::fmt::Debug for Lister {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lister").finish_non_exhaustive()
    }
}

/// A driver's handle on its Attempt: the journal, the gate, who is acting, and whether it has ended. Clones share it.
#[derive(Clone, Debug)]
pub struct Context {
    recorder: Recorder,
    gate: Gate,
    network_ceiling: Option<Arc<NetworkPolicy>>,
    model_budget: (ModelBudget, Spent),
    /// What the network driver allows now.
    network: Arc<Mutex<Option<Arc<NetworkPolicy>>>>,
    lister: Arc<OnceLock<Lister>>,
    /// The kinds of action that the holder's slot in the Run is there to put to the gate.
    duties: &'static [ActionKind],
    /// Those that a driver has taken the gate for.
    guarded: Arc<Mutex<BTreeSet<ActionKind>>>,
    outcome: watch::Sender<Option<Outcome>>,
    /// What has stopped the agent for now, and whether that agent is a command.
    stop: Arc<Mutex<Option<(Stop, bool)>>>,
    pub(super) activity: Arc<Mutex<Activity>>,
}

impl Context {
    /// A context with no command running, no gate and no ceiling, for a driver without a Run.
    pub fn new(recorder: Recorder) -> Self {
        Self {
            recorder,
            gate: Gate::default(),
            network_ceiling: None,
            model_budget: Default::default(),
            network: Arc::default(),
            lister: Arc::default(),
            duties: &[],
            guarded: Arc::default(),
            outcome: watch::Sender::new(None),
            stop: Arc::default(),
            activity: Arc::default(),
        }
    }

    /// Gives it a gate, as a Run with rules or a governor does.
    #[must_use]
    pub fn governed(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// Gives it a [ceiling](Self::get_network_ceiling), as a Run does.
    #[must_use]
    pub fn network_ceiling(self, ceiling: NetworkPolicy) -> Self {
        Self { network_ceiling: Some(Arc::new(ceiling)), ..self }
    }

    /// The network that the Run's policy states or that the Run inherits, if any.
    ///
    /// A driver whose policy can change keeps it [within](NetworkPolicy::is_within) this.
    pub fn get_network_ceiling(&self) -> Option<&NetworkPolicy> {
        self.network_ceiling.as_deref()
    }

    /// Tells the other drivers what the network driver allows from now on.
    pub fn set_network(&self, policy: NetworkPolicy) {
        *lock(&self.network) = Some(Arc::new(policy));
    }

    /// Where a command can connect now with nobody asked. It is `None` if no network driver has
    /// [said so](Self::set_network), or if rules or a governor decide each connection.
    pub fn unasked_network(&self) -> Option<Arc<NetworkPolicy>> {
        lock(&self.network).clone().filter(|_| !self.gate.governs(ActionKind::Connection))
    }

    /// The processes of the Attempt's commands, parents first, if its executor can list them.
    pub async fn processes(&self) -> Option<Vec<ProcessActivity>> {
        self.lister.get()?.0().await
    }

    pub(crate) fn list_processes_with(&self, list: impl Fn() -> Listing + Send + Sync + 'static) {
        self.lister.get_or_init(|| Lister(Box::new(list)));
    }

    /// What the Run's policy lets it spend on model calls, and how much of that earlier Attempts have spent.
    pub fn model_budget(&self) -> (ModelBudget, Spent) {
        self.model_budget
    }

    pub(crate) fn budgeted(self, budget: ModelBudget, spent: Spent) -> Self {
        Self { model_budget: (budget, spent), ..self }
    }

    /// The context of the driver that answers for these kinds of action.
    pub(crate) fn with_duties(&self, duties: &'static [ActionKind]) -> Self {
        Self { duties, ..self.clone() }
    }

    /// The gate that each action of this kind must pass, if the Run has one for it.
    ///
    /// Take it while attaching, which is the driver's promise to ask. A Run whose policy has rules on connections
    /// or models is refused if its network or model driver has not. No other driver can promise for those two.
    pub fn gate(&self, kind: ActionKind) -> Option<Gate> {
        self.gate.governs(kind).then(|| {
            lock(&self.guarded).extend(self.duties.iter().filter(|duty| **duty == kind));
            self.gate.for_driver()
        })
    }

    pub(crate) fn is_guarded(&self, kind: ActionKind) -> bool {
        lock(&self.guarded).contains(&kind)
    }

    /// The Attempt's Bundle.
    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// How the Attempt has ended, if it has: see [`Attempt::outcome`](crate::Attempt::outcome).
    ///
    /// From then on a driver begins nothing new, for the host's own calls either. It can still record until it is stopped.
    pub fn outcome(&self) -> Option<Outcome> {
        *self.outcome.borrow()
    }

    /// Waits for that [`outcome`](Self::outcome). The future keeps neither the context nor the Bundle alive.
    pub fn ended(&self) -> impl Future<Output = Outcome> + Send + use<> {
        let mut outcome = self.outcome.subscribe();
        async move {
            let ended = outcome.wait_for(Option::is_some).await;
            ended.ok().and_then(|outcome| *outcome).unwrap_or(Outcome::Interrupted)
        }
    }

    /// Says that the agent cannot go on, as when its budget is spent. That ends nothing, and the latest stop stands.
    ///
    /// If it still stands when the Attempt finishes, it is recorded as the cause of a failure. A command may exit
    /// with 0 all the same, so with `is_inside` it also turns a success into a failure.
    pub fn set_stop(&self, stop: Stop, is_inside: bool) {
        *lock(&self.stop) = Some((stop, is_inside));
    }

    /// Says that the agent has gone on after all.
    pub fn clear_stop(&self) {
        *lock(&self.stop) = None;
    }

    /// The stop that explains or overrules the outcome that the host gives.
    pub(crate) fn stop_behind(&self, outcome: Outcome) -> Option<Stop> {
        let (stop, is_inside) = lock(&self.stop).clone()?;
        (outcome == Outcome::Failed || (outcome == Outcome::Succeeded && is_inside)).then_some(stop)
    }

    /// Ends the Attempt, unless it has ended. It returns the outcome that stands.
    pub(crate) fn end(&self, outcome: Outcome) -> Outcome {
        let mut stands = outcome;
        self.outcome.send_modify(|first| stands = *first.get_or_insert(outcome));
        stands
    }
}
