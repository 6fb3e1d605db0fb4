//! Describing a Run.

mod start;

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bundle::{Bundle, EventSink, Identity, Lineage, Relation};

pub(crate) use start::erase;

use crate::{
    Attempt, Error, Result,
    agent::{Profile, Setup},
    driver::{FsDriver, ModelDriver, NetDriver, ServiceDriver},
    executor::{Executor, Namespaces},
    governance::{Governor, Mandate, Precedent},
    linux,
    live::SCRATCH,
    policy::{NetworkPolicy, Policy, Spent},
    view::{Env, TOOLCHAIN_VARIABLES},
};

/// One task given to an agent, before it starts: its Bundle's folder, its policy and its drivers.
///
/// Variables, services and captures add up. A second policy, or a second filesystem, network or model driver, refuses
/// the Run. Any other setting replaces the one before.
#[must_use]
pub struct Run {
    folder: PathBuf,
    identity: Identity,
    /// The Attempt that this one retries.
    earlier: Option<Bundle>,
    policy: Policy,
    /// Whether the host has set or changed it.
    has_own_policy: bool,
    /// Whether the host has then put another in its place.
    has_lost_policy: bool,
    /// The policy that this Run may not go beyond.
    inherited: Option<Policy>,
    /// What the original of a replay forbade or limited. It binds a replay that starts from the original's changes.
    replayed: Option<Policy>,
    /// What the interrupted Attempts that it goes on from have spent of the budget.
    spent: Spent,
    mandate: Mandate,
    env: Env,
    /// The variables of the user whose tools it gets. Commands have only those in `env`.
    user: Option<Env>,
    profile: Option<Profile>,
    /// The profile, once the start has found its program.
    agent_setup: Option<Setup>,
    /// Whether the host has named the agent, which a profile otherwise does.
    has_own_agent_name: bool,
    executor: Box<dyn Executor>,
    filesystem: Option<Box<dyn FsDriver>>,
    network: Option<Box<dyn NetDriver>>,
    model: Option<Box<dyn ModelDriver>>,
    services: Vec<Box<dyn ServiceDriver>>,
    /// A slot for one driver that was given two.
    doubled: Option<&'static str>,
    /// What the network driver must stay within. It is settled at the start.
    network_ceiling: Option<NetworkPolicy>,
    sinks: Vec<Arc<dyn EventSink>>,
    capture_grace: Duration,
    checkpoint_tool_calls: bool,
}

impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Run").field("folder", &self.folder).field("policy", &self.policy).finish_non_exhaustive()
    }
}

impl Run {
    /// A new Run, whose Bundle goes into a folder that is new or empty.
    pub fn builder(bundle_dir: impl Into<PathBuf>) -> Self {
        Self {
            folder: bundle_dir.into(),
            identity: Identity::new(),
            earlier: None,
            policy: Policy::new(),
            has_own_policy: false,
            has_lost_policy: false,
            inherited: None,
            replayed: None,
            spent: Spent::default(),
            mandate: Mandate::default(),
            env: Env::new(),
            user: None,
            profile: None,
            agent_setup: None,
            has_own_agent_name: false,
            executor: Box::new(Namespaces::new()),
            filesystem: None,
            network: None,
            model: None,
            services: Vec::new(),
            doubled: None,
            network_ceiling: None,
            sinks: Vec::new(),
            capture_grace: Duration::from_secs(2),
            checkpoint_tool_calls: false,
        }
    }

    fn inheriting(earlier: &Bundle, bundle_dir: PathBuf) -> Result<Self> {
        let mut policy = Policy::from_bundle(earlier)?;
        let identity = earlier.manifest().identity.clone();
        let inherited = Some(policy.clone());
        if earlier.is_imported() {
            // Another machine's Bundle does not get to open this one's files.
            (policy.read, policy.write_through, policy.limits.cgroup) = Default::default();
        }
        let goes_on = !policy.budget.is_unlimited() && !earlier.outcome().is_terminal();
        let spent = if goes_on { Spent::by(earlier)? } else { Spent::default() };
        Ok(Self { identity, inherited, policy, spent, mandate: Mandate::after(earlier)?, ..Self::builder(bundle_dir) })
    }

    /// A new Run that descends from `parent`. It inherits the task and the policy, which it may only
    /// [`narrow`](Self::narrow).
    ///
    /// Drivers and variables are the host's to give again: a filesystem driver that starts from the parent's stage
    /// (`OverlayFs::fork`; any other starts afresh), and a network driver for [`Policy::get_network`], if any. So is the
    /// [`governor`](Self::governor), which it must have if the parent had one.
    ///
    /// Its network may reach as far as the parent's [ceiling](Policy::get_network_ceiling). A fork of a replay is no
    /// replay, and carries no receipts of the original's external actions.
    pub fn fork(parent: &Bundle, bundle_dir: impl Into<PathBuf>) -> Result<Self> {
        let mut run = Self::inheriting(parent, bundle_dir.into())?;
        run.identity.retry_of = None;
        Ok(run.parent(Lineage::new(parent.run_id(), parent.manifest().attempt_id, Relation::Fork)))
    }

    /// A further Attempt of a Run that was interrupted. It inherits as a [`fork`](Self::fork) does.
    ///
    /// The replay of a Bundle is refused, since its retry would perform the original's external actions again. Start
    /// another with `Prefix::run`.
    pub fn retry(earlier: &Bundle, bundle_dir: impl Into<PathBuf>) -> Result<Self> {
        if earlier.manifest().identity.parent.as_ref().is_some_and(|parent| parent.relation == Relation::Replay) {
            return Err(Error::refused(
                "it would retry a replay, without the receipts of the original's external actions",
                "start another replay with `Prefix::run`",
            ));
        }
        Ok(Self { earlier: Some(earlier.clone()), ..Self::inheriting(earlier, bundle_dir.into())? })
    }

    /// A new Run that replays another, whose [`Policy::restrictions`] are its policy.
    ///
    /// It repeats no external action, whichever database or key it uses: one that has a receipt in `precedent` gets
    /// that receipt, as many times as the other Run performed it.
    #[doc(hidden)]
    pub fn replay(identity: Identity, restrictions: Policy, precedent: Precedent, bundle_dir: PathBuf) -> Self {
        let (replayed, mandate) = (Some(restrictions.clone()), Mandate::replaying(precedent));
        Self { identity, policy: restrictions, replayed, mandate, ..Self::builder(bundle_dir) }
    }

    /// A new Run to which a live Attempt hands a part of its task.
    ///
    /// It inherits the policy, which it may only narrow, and the governor. A trip of the parent's breaker
    /// stops it too. Drivers and variables are the host's to give.
    pub fn delegate(parent: &Attempt, bundle_dir: impl Into<PathBuf>) -> Self {
        let mut policy = parent.parts().policy.clone();
        // The host may have changed the network since the parent started.
        policy.network = parent.parts().network.as_ref().map(|driver| driver.policy());
        policy.network_ceiling = None;
        let (inherited, mandate) = (Some(policy.clone()), Mandate::delegated(parent.gate()));
        let run = Self { policy, inherited, mandate, ..Self::builder(bundle_dir) };
        run.parent(Lineage::new(parent.run_id(), parent.id(), Relation::Subagent))
    }

    /// Finishes an Attempt whose host died, as [`Outcome::Interrupted`](crate::Outcome::Interrupted).
    ///
    /// Its stage and journal are kept, and its empty cgroups and temporary files are removed. A finished
    /// Bundle is simply opened, and a live Attempt is left alone, with an error.
    pub fn recover(bundle_dir: impl AsRef<Path>) -> Result<Bundle> {
        let bundle = Bundle::recover(bundle_dir)?;
        if !bundle.outcome().is_terminal() {
            let scratch = bundle.path().join(SCRATCH);
            linux::remove_abandoned_cgroups(&scratch, Policy::from_bundle(&bundle)?.limits.cgroup.as_deref());
            // In a Bundle from elsewhere it may be a link to anything.
            if bundle.dir().symlink_metadata(SCRATCH).is_ok_and(|found| found.is_dir()) {
                linux::remove_scratch(&scratch)?;
            }
        }
        Ok(bundle)
    }

    /// Puts every command, connection, model call and tool call to a governor, and obeys its breaker.
    ///
    /// Without one the policy's rules still hold, and *ask* is a denial.
    pub fn governor(mut self, governor: impl Governor) -> Self {
        self.mandate.governor = Some(Arc::new(governor));
        self
    }

    /// States the task, in the host's words.
    pub fn task(self, task: impl Into<String>) -> Self {
        Self { identity: self.identity.task(task), ..self }
    }

    /// Names the task within a set of tasks, by which a comparison pairs Runs.
    pub fn task_id(self, task_id: impl Into<String>) -> Self {
        Self { identity: self.identity.task_id(task_id), ..self }
    }

    /// Sets one entry of whatever else the host wants to find the Run by, such as an experiment. Capture sends it.
    pub fn metadata(self, key: impl Into<String>, value: impl Into<serde_json::Value>) -> Self {
        Self { identity: self.identity.metadata(key, value), ..self }
    }

    /// Names the agent.
    pub fn agent(self, agent: impl Into<String>) -> Self {
        Self { identity: self.identity.agent(agent), has_own_agent_name: true, ..self }
    }

    /// Sets the boundary up for an agent's program, which then runs with the command line that works outside.
    ///
    /// It names the agent, unless [`agent`](Self::agent) does. If the Run has no `PATH` yet, it also does what
    /// [`host_toolchains`](Self::host_toolchains) does, and keeps the variables that were set. A fork needs it again.
    pub fn profile(mut self, profile: Profile) -> Self {
        if !self.env.contains_key(OsStr::new("PATH")) {
            let own = self.env.clone();
            self = self.host_toolchains();
            self.env.extend(own);
        }
        if !self.has_own_agent_name {
            self.identity.agent = Some(profile.name().to_owned());
        }
        Self { profile: Some(profile), ..self }
    }

    fn parent(self, parent: Lineage) -> Self {
        Self { identity: self.identity.parent(parent), ..self }
    }

    /// Sets what the Run may see, change and consume. To add to an inherited policy, use [`narrow`](Self::narrow).
    ///
    /// After an earlier call of either, it refuses the Run, which would lose that call's restrictions.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, has_own_policy: true, has_lost_policy: self.has_own_policy, ..self }
    }

    /// Changes the policy that the Run has so far, as in `Run::fork(..)?.narrow(|policy| policy.hide("keys"))`.
    ///
    /// A fork, a retry or a delegate is refused if the result allows more than it inherits. So is a replay that starts
    /// from its original's changes, if it drops something that the original forbade or limited.
    pub fn narrow(self, change: impl FnOnce(Policy) -> Policy) -> Self {
        Self { policy: change(self.policy), has_own_policy: true, ..self }
    }

    /// Sets a variable for every command. Toolchains on a `PATH` that is set here become visible.
    ///
    /// A value that its name or its form shows to be a secret is masked in the Bundle's records and Artifacts, and in
    /// model calls. The Evidence names these variables. For any other, call [`Attempt::add_secret`].
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Passes one of the host's variables on, if it is set.
    pub fn inherit_env(self, name: impl AsRef<OsStr>) -> Self {
        match std::env::var_os(&name) {
            Some(value) => self.env(name.as_ref(), value),
            None => self,
        }
    }

    /// Lets commands use the programs that the host does.
    ///
    /// It passes on `PATH`, `HOME` and the variables that locate Rust, Python, Go and Java. Each toolchain on that
    /// `PATH` is shown under a private layer, without its registry tokens, and so are the Pythons of uv and the like.
    /// Git gets the user's settings without their credentials, and tools trust the authorities that they do outside.
    pub fn host_toolchains(self) -> Self {
        self.toolchains_of(std::env::vars_os())
    }

    /// Like [`host_toolchains`](Self::host_toolchains), for a user with these variables in place of this process's.
    pub fn toolchains_of(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let user: Env = variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let passed = TOOLCHAIN_VARIABLES.iter().filter_map(|name| user.get_key_value(OsStr::new(name)));
        self.env.extend(passed.map(|(name, value)| (name.clone(), value.clone())));
        Self { user: Some(user), ..self }
    }

    /// Replaces the default executor, [`Namespaces`].
    pub fn executor(self, executor: impl Executor) -> Self {
        Self { executor: Box::new(executor), ..self }
    }

    /// Stages a workspace. Without one, commands start in the private home.
    pub fn filesystem(self, driver: impl FsDriver) -> Self {
        let doubled = self.filesystem.as_ref().map(|_| "filesystem").or(self.doubled);
        Self { filesystem: Some(Box::new(driver)), doubled, ..self }
    }

    /// Opens the routes out that the driver's policy allows. Without one there are none.
    pub fn network(self, driver: impl NetDriver) -> Self {
        let doubled = self.network.as_ref().map(|_| "network").or(self.doubled);
        Self { network: Some(Box::new(driver)), doubled, ..self }
    }

    /// Serves model calls.
    pub fn model(self, driver: impl ModelDriver) -> Self {
        let doubled = self.model.as_ref().map(|_| "model").or(self.doubled);
        Self { model: Some(Box::new(driver)), doubled, ..self }
    }

    /// Adds a further driver, which serves commands something other than routes out and model calls.
    pub fn service(mut self, driver: impl ServiceDriver) -> Self {
        self.services.push(Box::new(driver));
        self
    }

    /// Sends the lifecycle records and the Gateway's events to `sink` as the Attempt runs, and nothing else.
    ///
    /// Each call adds a sink. Progress is kept by a sink's name, so two of one name refuse the Run.
    pub fn capture(mut self, sink: impl EventSink + 'static) -> Self {
        self.sinks.push(Arc::new(sink));
        self
    }

    /// How long [`Attempt::finish`] waits for the capture sinks, 2 seconds by default. What a sink has not
    /// taken by then stays pending, for [`Bundle::deliver`].
    pub fn capture_grace(self, capture_grace: Duration) -> Self {
        Self { capture_grace, ..self }
    }

    /// Takes a checkpoint after every command and every change through [`Files`](crate::Files), so that each file
    /// change is attributed to its tool call and each step can be forked from. It needs a filesystem driver.
    ///
    /// Changes stay unattributed where calls overlap, as they do while an earlier call's server still runs.
    pub fn checkpoint_tool_calls(self) -> Self {
        Self { checkpoint_tool_calls: true, ..self }
    }
}
