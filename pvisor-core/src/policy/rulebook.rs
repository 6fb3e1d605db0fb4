//! A policy's rules, compiled for deciding.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use bundle::{Digest, Timestamp, harness::Script};
use globset::GlobSet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Host, NetworkRule, Policy,
    matcher::{Arguments, Matcher, Pattern},
    rules::{Rules, Verdict},
};
use crate::governance::{Action, ActionKind, GovernanceError, Result, Tripwire};

/// What a policy says of one action.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Ruling {
    /// The verdict.
    pub verdict: Verdict,
    /// The rule that gave it.
    pub rule: String,
    /// The digest of the policy.
    pub policy: Digest,
    /// Whether the approver must be someone other than the requester.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_approver: bool,
    /// How long a request for approval stays open, if the policy says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approval_timeout: Option<Duration>,
}

impl Ruling {
    /// How long a request stays open where no policy says.
    pub(crate) const APPROVAL_TIMEOUT: Duration = Duration::from_secs(900);

    /// A policy that asks, and leaves the time at the default, does not let one beneath it take longer.
    pub(crate) fn under(self, outer: &Self) -> Self {
        let is_default = outer.verdict == Verdict::Ask && outer.approval_timeout.is_none();
        let most = if is_default { Self::APPROVAL_TIMEOUT } else { Duration::MAX };
        Self { approval_timeout: self.approval_timeout.map(|time| time.min(most)), ..self }
    }

    pub(crate) fn never(rule: String, policy: Digest) -> Self {
        Self { verdict: Verdict::Never, rule, policy, other_approver: false, approval_timeout: None }
    }

    /// What holds when both do.
    pub(crate) fn and(self, other: Self) -> Self {
        let other_approver = self.other_approver || other.other_approver;
        let approval_timeout = self.approval_timeout.into_iter().chain(other.approval_timeout).min();
        Self { other_approver, approval_timeout, ..if other.verdict > self.verdict { other } else { self } }
    }
}

/// The rules of a [`Policy`], checked and compiled. It decides without any I/O.
///
/// ```
/// use pvisor_core::{governance::{Action, ActionKind}, policy::{ActionRule, Policy, Rulebook, Verdict}};
///
/// let policy = Policy::new().rule(ActionRule::allow(ActionKind::Tool, "*")).rule(ActionRule::never(ActionKind::Tool, "drop_*"));
/// let ruling = Rulebook::new(&policy)?.decide(&Action::tool("drop_table", serde_json::json!({})));
/// assert_eq!((ruling.verdict, ruling.rule.as_str()), (Verdict::Never, "never tool drop_*"));
/// # Ok::<(), pvisor_core::governance::GovernanceError>(())
/// ```
#[derive(Debug)]
pub struct Rulebook {
    own: Layer,
    /// The rules of the Runs that this one descends from, eldest first.
    inherited: Vec<Layer>,
    tripwires: Vec<Tripwire>,
    digest: Digest,
}

#[derive(Debug)]
struct Layer {
    chapters: BTreeMap<ActionKind, Chapter>,
    approval_timeout: Option<Duration>,
    other_approver: bool,
}

/// The rules of one kind. Either `names` or `destinations` has an entry for each matcher.
#[derive(Debug)]
struct Chapter {
    matchers: Vec<Matcher>,
    names: GlobSet,
    destinations: Vec<NetworkRule>,
    /// The folders on the way to what each rule on applies restricts, and for each of them that rule.
    ways: (GlobSet, Vec<usize>),
    otherwise: Verdict,
}

impl Rulebook {
    /// Checks and compiles a policy's rules. One that could never work is [`GovernanceError::InvalidRule`].
    pub fn new(policy: &Policy) -> Result<Self> {
        let layers = || std::iter::once(&policy.rules).chain(&policy.inherited_rules);
        let mut tripwires = Vec::new();
        for tripwire in layers().flat_map(|rules| &rules.tripwires) {
            tripwire.check()?;
            if !tripwires.contains(tripwire) {
                tripwires.push(tripwire.clone());
            }
        }
        let inherited = policy.inherited_rules.iter().map(Layer::new).collect::<Result<_>>()?;
        Ok(Self { own: Layer::new(&policy.rules)?, inherited, tripwires, digest: policy.digest()? })
    }

    /// Decides an action now.
    pub fn decide(&self, action: &Action) -> Ruling {
        self.decide_at(action, Timestamp::now())
    }

    /// Decides an action as at another time.
    #[doc(hidden)]
    pub fn decide_at(&self, action: &Action, now: Timestamp) -> Ruling {
        let decide = |layer: &Layer| layer.decide(action, now, self.digest);
        let narrow = |outer: Ruling, inner: Ruling| inner.under(&outer).and(outer);
        match self.inherited.iter().map(decide).reduce(narrow) {
            Some(outer) => narrow(outer, decide(&self.own)),
            None => decide(&self.own),
        }
    }

    /// Whether any rule or default is about this kind of action.
    pub(crate) fn covers(&self, kind: ActionKind) -> bool {
        self.inherited.iter().chain([&self.own]).any(|layer| layer.chapters.contains_key(&kind))
    }

    pub(crate) fn digest(&self) -> Digest {
        self.digest
    }

    pub(crate) fn tripwires(&self) -> &[Tripwire] {
        &self.tripwires
    }
}

impl Layer {
    fn new(rules: &Rules) -> Result<Self> {
        let mut chapters = BTreeMap::new();
        for kind in ActionKind::ALL {
            let (mut matchers, mut globs, mut destinations) = (Vec::new(), Vec::new(), Vec::new());
            for rule in rules.rules.iter().filter(|rule| rule.kind == kind) {
                let (pattern, matcher) = Matcher::new(rule)?;
                matchers.push(matcher);
                match pattern {
                    Pattern::Glob(glob) => globs.push(glob),
                    Pattern::Destination(rule) => destinations.push(rule),
                }
            }
            let is_allow_list =
                kind != ActionKind::Connection && matchers.iter().any(|one| one.rule.verdict == Verdict::Allow);
            let implied = if is_allow_list { Verdict::Never } else { Verdict::Allow };
            let otherwise = rules.otherwise.get(&kind).copied().unwrap_or(implied);
            if !matchers.is_empty() || otherwise != Verdict::Allow {
                let too_large = |cause| GovernanceError::InvalidRule { rule: format!("every {kind} rule"), cause };
                let names = GlobSet::new(globs).map_err(|cause| too_large(cause.to_string()))?;
                let ways = matchers.iter().enumerate().flat_map(|(at, one)| one.ways().map(move |way| (way, at)));
                let (ways, owners): (Vec<_>, _) = ways.unzip();
                let ways = (GlobSet::new(ways).map_err(|cause| too_large(cause.to_string()))?, owners);
                chapters.insert(kind, Chapter { matchers, names, destinations, ways, otherwise });
            }
        }
        Ok(Self { chapters, approval_timeout: rules.approval_timeout, other_approver: rules.other_approver })
    }

    fn decide(&self, action: &Action, now: Timestamp, policy: Digest) -> Ruling {
        let Self { approval_timeout, other_approver, .. } = *self;
        let ruling = |(verdict, rule, other): Finding| Ruling {
            verdict,
            rule,
            policy,
            other_approver: other_approver || other,
            approval_timeout,
        };
        let Some(chapter) = self.chapters.get(&action.kind) else {
            return ruling((Verdict::Allow, format!("default allow {}", action.kind), false));
        };
        if let Some(script) = script(action) {
            let each = chapter.decide_script(&script, now).into_iter().map(ruling);
            return each.reduce(Ruling::and).unwrap_or_else(|| ruling(unreadable(action)));
        }
        if action.kind != ActionKind::Apply {
            return ruling(chapter.decide(action, chapter.named(action.kind, &action.name), now));
        }
        let list = |name| action.arguments.get(name).and_then(Value::as_array).into_iter().flatten();
        let links: HashSet<_> = list("links").filter_map(Value::as_str).collect();
        let each = list("paths").map(|path| {
            let path = path.as_str().filter(|path| is_plain(path));
            let named = path.map(|path| chapter.about_path(&action.name, path, links.contains(path)));
            ruling(chapter.decide(action, named, now))
        });
        each.reduce(Ruling::and).unwrap_or_else(|| ruling(unreadable(action)))
    }
}

const COMPUTED_ARGUMENTS: &str =
    "the script computes a call's arguments, so they cannot be checked: use literal arguments";
const HIDDEN_CALLS: &str = "the script's calls cannot be checked: write each as `tools.NAME(…)` with literal arguments, \
                            and use no computed member such as `a[b]`, `this`, `eval`, `globalThis` or prototype";

/// A verdict, its rule, and whether that demands another approver.
type Finding = (Verdict, String, bool);

fn unreadable(action: &Action) -> Finding {
    (Verdict::Never, format!("the {} does not say what it is to", action.kind), false)
}

/// The script that an action runs, if it may call other tools.
fn script(action: &Action) -> Option<Script> {
    let source = action.arguments.as_str().filter(|_| action.kind == ActionKind::Tool)?;
    Script::of(&action.name, source).filter(|script| !script.calls.is_empty() || !script.is_complete)
}

/// Whether it is the one spelling of a path. `src/../.git/config` must not pass for something in `src`.
fn is_plain(path: &str) -> bool {
    path == "." || path.strip_prefix('/').unwrap_or(path).split('/').all(|name| !matches!(name, "" | "." | ".."))
}

impl Chapter {
    /// A rule that allows must match the path itself. One that restricts is read as widely as it could be meant.
    fn about_path(&self, workspace: &str, path: &str, is_link: bool) -> Vec<usize> {
        let mut named = self.names.matches(path);
        named.extend(self.restricting(path, is_link));
        if !path.starts_with('/') {
            // A pattern's leading `/` is the workspace in a `.gitignore`, and the host's root elsewhere.
            for top in ["", workspace.trim_end_matches('/')] {
                let rules = self.restricting(&format!("{top}/{path}"), is_link);
                named.extend(rules.into_iter().filter(|at| self.matchers[*at].rule.pattern.starts_with('/')));
            }
        }
        named
    }

    /// The rules that restrict a path or a folder above it. A link in the place of a folder decides what is found beneath it.
    fn restricting(&self, path: &str, is_link: bool) -> Vec<usize> {
        let folders = path.match_indices('/').map(|(at, _)| &path[..at]).filter(|folder| !folder.is_empty());
        let mut named: Vec<_> = folders.chain([path]).flat_map(|name| self.names.matches(name)).collect();
        named.retain(|at| self.matchers[*at].rule.verdict != Verdict::Allow);
        if is_link {
            let (ways, owners) = &self.ways;
            named.extend(ways.matches(path).into_iter().map(|way| owners[way]));
        }
        named
    }

    fn named(&self, kind: ActionKind, name: &str) -> Option<Vec<usize>> {
        if kind != ActionKind::Connection {
            return Some(self.names.matches(name));
        }
        // A client picks among these three for the same server.
        const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
        let (host, port) = name.rsplit_once(':')?;
        let (host, port) = (host.parse::<Host>().ok()?, port.parse().ok()?);
        let hosts = match LOOPBACK.contains(&&*host.to_string()) {
            true => LOOPBACK.iter().filter_map(|alias| alias.parse().ok()).collect(),
            false => vec![host],
        };
        let matches = |at: &usize| hosts.iter().any(|host| self.destinations[*at].matches(host, port));
        Some((0..self.destinations.len()).filter(matches).collect())
    }

    fn decide(&self, action: &Action, named: Option<Vec<usize>>, now: Timestamp) -> Finding {
        let Some(named) = named else { return unreadable(action) };
        self.weigh(action.kind, named, Arguments::of(&action.name, &action.arguments), now)
    }

    /// Each call in a script is decided as if the model had made it alone. What restricts `exec` restricts them all.
    fn decide_script(&self, script: &Script, now: Timestamp) -> Vec<Finding> {
        let weigh = |named, arguments| self.weigh(ActionKind::Tool, named, arguments, now);
        let advise = |(verdict, rule, other): Finding, advice| match verdict {
            Verdict::Allow => (verdict, rule, other),
            _ => (verdict, format!("{rule}; {advice}"), other),
        };
        let restricting = |name| self.names.matches(name).into_iter().filter(|at| self.matchers[*at].restricts());
        let mut findings = Vec::new();
        for call in &script.calls {
            let name = call.function_name.as_str();
            // A script spells a tool of a namespace as `namespace__name`.
            let bare = name.rsplit_once("__").map_or(name, |(_, bare)| bare);
            let mut named = self.names.matches(name);
            named.extend(restricting(bare).chain(restricting(Script::TOOL)));
            findings.push(match &call.arguments {
                Some(arguments) => weigh(named, Arguments::of(name, arguments)),
                None if named.iter().any(|at| self.matchers[*at].has_conditions()) => {
                    advise(weigh(named, Arguments::Unreadable), COMPUTED_ARGUMENTS)
                }
                None => weigh(named, Arguments::Unreadable),
            });
        }
        if !script.is_complete {
            // It may call a tool that any rule names, or one that only `*` does.
            let rules = || self.matchers.iter().enumerate();
            let for_all = || rules().filter(|(_, one)| one.rule.pattern == "*").map(|(at, _)| at);
            let restricted = rules().filter(|(_, one)| one.restricts()).map(|(at, _)| at).chain(for_all());
            for named in [restricted.collect(), for_all().collect()] {
                findings.push(advise(weigh(named, Arguments::Unreadable), HIDDEN_CALLS));
            }
        }
        findings
    }

    fn weigh(&self, kind: ActionKind, named: Vec<usize>, arguments: Arguments<'_>, now: Timestamp) -> Finding {
        let matching = named.into_iter().map(|at| &self.matchers[at]).filter(|one| one.accepts(arguments));
        let (live, expired): (Vec<_>, Vec<_>) =
            matching.map(|one| &one.rule).partition(|rule| rule.expires.is_none_or(|end| now < end));
        if let Some(rule) = live.iter().min_by_key(|rule| std::cmp::Reverse(rule.verdict)) {
            return (rule.verdict, rule.to_string(), live.iter().any(|rule| rule.other_approver));
        }
        match expired.iter().find(|rule| rule.verdict != Verdict::Never) {
            Some(grant) if self.otherwise == Verdict::Ask => {
                (Verdict::Ask, format!("expired: {grant}"), grant.other_approver)
            }
            Some(grant) => (Verdict::Never, format!("expired: {grant}"), false),
            None => (self.otherwise, format!("default {} {kind}", self.otherwise), false),
        }
    }
}
