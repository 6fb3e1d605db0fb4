//! The policy of one Run.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use bundle::{Bundle, Digest, Dimension, Level, Record};
use serde::{Deserialize, Serialize};

use super::{ActionRule, Limits, ModelBudget, NetworkPolicy, Verdict, rules::Rules};
use crate::{
    Result,
    governance::{self, ActionKind, Tripwire},
};

/// A kind of secret that a Run is kept from, unless its policy [shows](Policy::show) it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "policy-file", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Secrets {
    /// Files such as `.env`, `.env.local` and `.envrc` that git ignores.
    EnvFiles,
    /// Logins and tokens in the settings and logs of repositories, and in `/etc/gitconfig`.
    GitCredentials,
    /// Logins and tokens in the settings of package managers, such as `pip.conf` and `npmrc`.
    ToolchainCredentials,
    /// What only root may read in `/etc`, `/opt` and `/usr/local/etc`, for a host that runs as root.
    RootFiles,
}

/// What a Run may see, change and consume, and how strongly that must hold.
///
/// By default it sees the system's folders and the toolchains on its `PATH`, changes only what is
/// staged, and is refused unless files, network and processes are [`Level::Enforced`].
///
/// ```
/// use pvisor_core::policy::{Limits, Policy};
///
/// let policy = Policy::new()
///     .read("/srv/datasets")
///     .hide("customers.csv")
///     .read_only("tests")
///     .limits(Limits::new().memory(2 << 30));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Policy {
    pub(crate) read: BTreeSet<PathBuf>,
    pub(crate) write_through: BTreeSet<PathBuf>,
    pub(crate) hide: BTreeSet<PathBuf>,
    pub(crate) read_only: BTreeSet<PathBuf>,
    pub(crate) limits: Limits,
    require: BTreeMap<Dimension, Level>,
    pub(crate) require_real_paths: bool,
    /// The network driver's policy, filled in when the Run starts.
    pub(crate) network: Option<NetworkPolicy>,
    // A field that is added later must be left out at its default, or the digests of all policies change.
    /// How far that driver could be opened, where that is not `network`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) network_ceiling: Option<NetworkPolicy>,
    #[serde(skip_serializing_if = "ModelBudget::is_unlimited")]
    pub(crate) budget: ModelBudget,
    #[serde(skip_serializing_if = "Rules::is_empty")]
    pub(super) rules: Rules,
    /// The rules of the Runs that this one descends from. An action must pass each set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) inherited_rules: Vec<Rules>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) show: BTreeSet<Secrets>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) accept_git_history: bool,
}

impl Record for Policy {
    const KIND: &'static str = "policy";
}

const ENFORCED_BY_DEFAULT: [Dimension; 4] =
    [Dimension::FileRead, Dimension::FileWrite, Dimension::Network, Dimension::Process];

/// A recorded policy must mean the same to a fork that starts in another directory.
fn absolute(path: impl Into<PathBuf>) -> PathBuf {
    let path = path.into();
    std::path::absolute(&path).unwrap_or(path)
}

/// Taken as it stands, `~/.ssh` or `*.pem` would hide nothing, and nobody would notice.
pub(crate) fn check_plain(path: &Path) -> Result<(), String> {
    let text = path.to_string_lossy();
    if text.is_empty() || text.starts_with(['~', '$']) || text.contains('*') {
        return Err(format!("`{text}` is not a plain path; `~`, variables and patterns are not expanded"));
    }
    Ok(())
}

impl Policy {
    /// The default policy.
    pub fn new() -> Self {
        Self::default()
    }

    /// The policy under which a Bundle's Attempt ran.
    pub fn from_bundle(bundle: &Bundle) -> Result<Self> {
        Ok(bundle.records()?.pop().unwrap_or_default())
    }

    /// All that this policy forbids or limits, and nothing that it opens: no path of the host's, no network,
    /// no cgroup and no weaker boundary. Its rules stay.
    #[doc(hidden)]
    pub fn restrictions(mut self) -> Self {
        (self.read, self.write_through, self.network, self.network_ceiling, self.limits.cgroup) = Default::default();
        self.show.clear();
        self.require.retain(|dimension, _| !ENFORCED_BY_DEFAULT.contains(dimension));
        self
    }

    /// Shows a file or folder of the host, read-only. Key stores and other [`Secrets`] in it stay hidden
    /// unless they are named themselves. A file that is staged stays writable.
    pub fn read(mut self, path: impl Into<PathBuf>) -> Self {
        self.read.insert(absolute(path));
        self
    }

    /// Shows all secrets of one kind. [`read`](Self::read) shows a single file.
    pub fn show(mut self, secrets: Secrets) -> Self {
        self.show.insert(secrets);
        self
    }

    /// Admits a Run that can read a hidden file through git's history, which by default is refused.
    pub fn accept_git_history(self) -> Self {
        Self { accept_git_history: true, ..self }
    }

    /// Lets the Run change a file or folder of the host directly. Nothing there is staged, and sockets in it can be reached.
    pub fn write_through(mut self, path: impl Into<PathBuf>) -> Self {
        self.write_through.insert(absolute(path));
        self
    }

    /// Hides a file or folder, whatever else would show it. A relative path is in the workspace.
    ///
    /// It need not exist: what the Run makes there is never applied. If git's history has it, the Run is refused
    /// unless it [accepts](Self::accept_git_history) that. It is no pattern: `*.pem`, `~/.ssh` or `$HOME` refuses the Run,
    /// unless a file has that very name.
    pub fn hide(mut self, path: impl Into<PathBuf>) -> Self {
        self.hide.insert(path.into());
        self
    }

    /// Keeps the Run from changing a file or folder that it otherwise could. The path is read as in [`hide`](Self::hide).
    pub fn read_only(mut self, path: impl Into<PathBuf>) -> Self {
        self.read_only.insert(path.into());
        self
    }

    /// Sets each limit that `limits` has. Any other stays as it is.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits: limits.or(self.limits), ..self }
    }

    /// Sets each limit on model calls that `budget` has. Any other stays as it is.
    pub fn budget(self, budget: ModelBudget) -> Self {
        Self { budget: budget.or(self.budget), ..self }
    }

    /// Sets the weakest Evidence with which the Run is admitted. Use it to demand more than the default, or to accept less.
    pub fn require(mut self, dimension: Dimension, level: Level) -> Self {
        self.require.insert(dimension, level);
        self
    }

    /// Refuses the Run unless the workspace is at its real path and `/tmp` is private.
    pub fn require_real_paths(self) -> Self {
        Self { require_real_paths: true, ..self }
    }

    /// States the network, for the host to build its network driver from.
    ///
    /// A driver that reaches further is refused. So is a Run that states an open network and has no driver, unless it
    /// merely inherits that network.
    pub fn network(self, network: NetworkPolicy) -> Self {
        Self { network: Some(network), network_ceiling: None, ..self }
    }

    /// Adds a rule on commands, connections, models, tools or applies.
    pub fn rule(mut self, rule: ActionRule) -> Self {
        self.rules.rules.push(rule);
        self
    }

    /// Sets the verdict on an action of this kind that no rule matches.
    pub fn otherwise(mut self, kind: ActionKind, verdict: Verdict) -> Self {
        self.rules.otherwise.insert(kind, verdict);
        self
    }

    /// Sets how long a request for approval stays open before it becomes a denial, 15 minutes by default.
    pub fn approval_timeout(mut self, time: Duration) -> Self {
        self.rules.approval_timeout = Some(time);
        self
    }

    /// Demands an approver other than the requester, for every request.
    pub fn other_approver(mut self) -> Self {
        self.rules.other_approver = true;
        self
    }

    /// Makes the breaker trip by itself. A Run with a tripwire needs a governor.
    pub fn tripwire(mut self, tripwire: Tripwire) -> Self {
        self.rules.tripwires.push(tripwire);
        self
    }

    /// The digest by which decisions name this policy. It fails if a path is not UTF-8.
    pub fn digest(&self) -> governance::Result<Digest> {
        let value =
            serde_json::to_value(self).map_err(|cause| governance::GovernanceError::invalid("the policy", cause))?;
        Ok(governance::canonical_digest(&value))
    }

    /// Whether it has only what a governor acts on, and so no files, network, limits or requirements.
    ///
    /// The network that a file's rules on connections imply does not count.
    pub fn is_only_rules(&self) -> bool {
        let implied = self.rules.rules.iter().try_fold(NetworkPolicy::deny_all(), |network, rule| rule.add_to(network));
        let network =
            implied.ok().filter(|implied| self.network.as_ref() == Some(implied) && self.has_connection_rules());
        let (rules, inherited_rules) = (self.rules.clone(), self.inherited_rules.clone());
        *self == Self { network, rules, inherited_rules, ..Self::default() }
    }

    fn has_connection_rules(&self) -> bool {
        self.rules.rules.iter().any(|rule| rule.kind == ActionKind::Connection)
    }

    pub(crate) fn has_rules(&self) -> bool {
        !self.rules.is_empty() || !self.inherited_rules.is_empty()
    }

    /// Keeps the budget and every rule of `parent` in force beside this policy's own, which can only narrow them.
    pub(crate) fn inherit_rules(&mut self, parent: &Self) {
        self.budget = self.budget.min(parent.budget);
        for rules in parent.inherited_rules.iter().chain([&parent.rules]) {
            if !rules.is_empty() && *rules != self.rules && !self.inherited_rules.contains(rules) {
                self.inherited_rules.push(rules.clone());
            }
        }
    }

    /// The paths that the Run changes directly.
    #[doc(hidden)]
    pub fn written_through(&self) -> impl Iterator<Item = &Path> {
        self.write_through.iter().map(PathBuf::as_path)
    }

    /// What the Run may consume.
    pub fn get_limits(&self) -> &Limits {
        &self.limits
    }

    /// What the Run may spend on model calls. In a recorded policy, it includes the limits of the Run's Gateway.
    pub fn get_budget(&self) -> ModelBudget {
        self.budget
    }

    /// The network that the policy states. In a recorded policy, the one that the Attempt started with.
    pub fn get_network(&self) -> Option<&NetworkPolicy> {
        self.network.as_ref()
    }

    /// The widest network of a Run that takes or inherits this policy.
    ///
    /// It is [`get_network`](Self::get_network), except in the recorded policy of an Attempt whose driver started
    /// narrower than its ceiling.
    pub fn get_network_ceiling(&self) -> Option<&NetworkPolicy> {
        self.network_ceiling.as_ref().or(self.network.as_ref())
    }

    pub(crate) fn requirements(&self) -> BTreeMap<Dimension, Level> {
        let defaults = ENFORCED_BY_DEFAULT.map(|dimension| (dimension, Level::Enforced));
        defaults.into_iter().chain(self.require.clone()).collect()
    }

    /// Says one thing that this policy allows and `parent` does not.
    pub(crate) fn wider_than(&self, parent: &Self) -> Option<String> {
        let lists = [
            ("it reads", &self.read, &parent.read),
            ("it writes through to", &self.write_through, &parent.write_through),
            ("it does not hide", &parent.hide, &self.hide),
            ("it can change", &parent.read_only, &self.read_only),
        ];
        for (what, more, fewer) in lists {
            if let Some(path) = more.difference(fewer).next() {
                return Some(format!("{what} {}", path.display()));
            }
        }
        if let Some(secrets) = self.show.difference(&parent.show).next() {
            return Some(format!("it shows the secrets {secrets:?}"));
        }
        if let Some(limit) = self.limits.higher_than(&parent.limits) {
            return Some(format!("its `{limit}` limit is higher"));
        }
        if self.budget.raises(parent.budget) {
            return Some("its budget is higher".to_owned());
        }
        let ours = self.requirements();
        if let Some((dimension, _)) =
            parent.requirements().iter().find(|(dimension, level)| ours.get(dimension) < Some(level))
        {
            return Some(format!("it accepts weaker Evidence for {dimension}"));
        }
        let closed = NetworkPolicy::deny_all();
        let theirs = parent.get_network_ceiling().unwrap_or(&closed);
        self.get_network_ceiling()
            .filter(|ours| !ours.is_within(theirs))
            .map(|_| "its network reaches further".to_owned())
    }
}
