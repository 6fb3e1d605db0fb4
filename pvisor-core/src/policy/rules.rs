//! Rules on single actions: allow, ask or never.

use std::{collections::BTreeMap, fmt, time::Duration};

use bundle::Timestamp;
use serde::{Deserialize, Serialize};

use super::{NetworkPolicy, NetworkRuleError};
use crate::governance::{ActionKind, Tripwire};

/// What a rule gives, mildest first. Of all the rules that match, the strictest wins. There will be no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// It goes ahead.
    Allow,
    /// It waits for an approver.
    Ask,
    /// It is refused, and nobody can approve it.
    Never,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A verdict on the actions of one kind whose name matches a pattern.
///
/// The pattern is a glob. For [`ActionKind::Apply`] it is held against each path, where `*` stops at a `/` and
/// `**` does not; an ask or never rule that matches a folder holds for all that is in it.
/// For [`ActionKind::Connection`] it is a [`NetworkRule`](super::NetworkRule). Patterns are checked
/// when the policy is put to use, or by [`Rulebook::new`](super::Rulebook::new).
///
/// A rule on commands sees only the line that the host starts, so it is mediation and not enforcement: `git push*`
/// stops neither `sh -c 'git push'` nor a script. For a shell tool, put the rule on the tool's
/// [`argument`](Self::argument). To rule something out, take away the network or the file that it needs.
///
/// ```
/// use pvisor_core::{governance::ActionKind, policy::{ActionRule, Policy}};
///
/// let policy = Policy::new()
///     .rule(ActionRule::never(ActionKind::Command, "git push*"))
///     .rule(ActionRule::never(ActionKind::Tool, "shell").argument("command", ["*git push*"]))
///     .rule(ActionRule::ask(ActionKind::Tool, "pay").argument_above("amount", 100.0).other_approver());
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct ActionRule {
    pub(super) verdict: Verdict,
    pub(super) kind: ActionKind,
    pub(super) pattern: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) id: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) arguments: Vec<(String, Condition)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) expires: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) other_approver: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Condition {
    /// Any one of these globs.
    Like(Vec<String>),
    Above(f64),
    AtMost(f64),
}

impl ActionRule {
    pub(super) fn new(verdict: Verdict, kind: ActionKind, pattern: String) -> Self {
        Self { verdict, kind, pattern, id: None, arguments: Vec::new(), expires: None, other_approver: false }
    }

    /// Allows what matches. Unless [`Policy::otherwise`](super::Policy::otherwise) says differently, the allow
    /// rules of a kind are an allow-list. Connections are the exception, since the network policy is theirs.
    pub fn allow(kind: ActionKind, pattern: impl Into<String>) -> Self {
        Self::new(Verdict::Allow, kind, pattern.into())
    }

    /// Holds what matches for an approver.
    pub fn ask(kind: ActionKind, pattern: impl Into<String>) -> Self {
        Self::new(Verdict::Ask, kind, pattern.into())
    }

    /// Refuses what matches.
    pub fn never(kind: ActionKind, pattern: impl Into<String>) -> Self {
        Self::new(Verdict::Never, kind, pattern.into())
    }

    /// Names the rule in decisions and in the audit chain, in place of its text.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Matches only if an argument is like one of these globs. `a.b` names an argument inside another.
    ///
    /// Of a list, an allow rule needs every item to match, and the others any item.
    pub fn argument(self, name: impl Into<String>, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.when(name.into(), Condition::Like(globs.into_iter().map(Into::into).collect()))
    }

    /// Matches only if an argument is a number above `limit`.
    pub fn argument_above(self, name: impl Into<String>, limit: f64) -> Self {
        self.when(name.into(), Condition::Above(limit))
    }

    /// Matches only if an argument is a number up to `limit`.
    pub fn argument_at_most(self, name: impl Into<String>, limit: f64) -> Self {
        self.when(name.into(), Condition::AtMost(limit))
    }

    fn when(mut self, name: String, condition: Condition) -> Self {
        self.arguments.push((name, condition));
        self
    }

    /// Ends the rule at this time. What only an expired allow or ask rule matches is never simply allowed.
    pub fn expires(self, at: impl Into<Timestamp>) -> Self {
        Self { expires: Some(at.into()), ..self }
    }

    /// Demands an approver other than the requester.
    pub fn other_approver(self) -> Self {
        Self { other_approver: true, ..self }
    }

    /// Adds what a policy file's rule on connections says about the network.
    pub(super) fn add_to(&self, network: NetworkPolicy) -> Result<NetworkPolicy, NetworkRuleError> {
        match (self.kind, self.verdict) {
            (ActionKind::Connection, Verdict::Allow | Verdict::Ask) => network.allow(&self.pattern),
            (ActionKind::Connection, Verdict::Never) if self.expires.is_none() => network.deny(&self.pattern),
            _ => Ok(network),
        }
    }
}

impl fmt::Display for ActionRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(id) = &self.id {
            return f.write_str(id);
        }
        write!(f, "{} {} {}", self.verdict, self.kind, self.pattern)?;
        for (at, (name, condition)) in self.arguments.iter().enumerate() {
            write!(f, " {} {name} ", if at == 0 { "if" } else { "and" })?;
            match condition {
                Condition::Like(globs) => write!(f, "is like {}", globs.join(" or "))?,
                Condition::Above(limit) => write!(f, "is above {limit}")?,
                Condition::AtMost(limit) => write!(f, "is at most {limit}")?,
            }
        }
        Ok(())
    }
}

/// The part of one policy that a governor acts on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Rules {
    pub(super) rules: Vec<ActionRule>,
    pub(super) otherwise: BTreeMap<ActionKind, Verdict>,
    pub(super) approval_timeout: Option<Duration>,
    pub(super) other_approver: bool,
    pub(super) tripwires: Vec<Tripwire>,
}

impl Rules {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
