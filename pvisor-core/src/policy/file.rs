//! The policy as a TOML file.

mod document;

use std::{
    ops::Range,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use toml::{Spanned, Value};

use super::{ActionRule, Limits, ModelBudget, NetworkPolicy, Policy, Verdict, check_plain, matcher::Matcher};
use crate::governance::{ActionKind, Tripwire};
use document::{BreakerEntry, BudgetTable, Document, LimitsTable, NetworkTable, RuleEntry};

const VERSION: u64 = 1;

/// Why a policy file cannot be used. It needs the feature `policy-file`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PolicyFileError {
    /// The file cannot be read.
    #[error("the policy {path} cannot be read: {cause}")]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// It has an unknown key, a bad value, or is not TOML.
    #[error("{}, line {line}: {cause}", path.as_deref().unwrap_or(Path::new("the policy")).display())]
    #[non_exhaustive]
    Invalid {
        /// The file, unless the policy was given as text.
        path: Option<PathBuf>,
        /// The line of the first mistake, from 1.
        line: usize,
        /// What is wrong there.
        cause: String,
    },
    /// It is written for a later release.
    #[error("the policy has version {found}, and this release reads up to {supported}; upgrade to use it")]
    #[non_exhaustive]
    NewerVersion {
        /// The version that it states.
        found: u64,
        /// The newest that this release reads.
        supported: u64,
    },
}

/// A mistake, and the bytes that it is in.
struct Fault(Range<usize>, String);

fn at<T, E: ToString>(place: &Spanned<T>) -> impl Fn(E) -> Fault + use<T, E> {
    let span = place.span();
    move |cause| Fault(span.clone(), cause.to_string())
}

impl From<toml::de::Error> for Fault {
    fn from(cause: toml::de::Error) -> Self {
        Self(cause.span().unwrap_or(0..0), cause.message().to_owned())
    }
}

impl Policy {
    /// Reads a policy file. Relative paths to show or to write through start at the file's folder.
    ///
    /// It needs the feature `policy-file`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, PolicyFileError> {
        let path = path.as_ref();
        let bytes =
            std::fs::read(path).map_err(|cause| PolicyFileError::Unreadable { path: path.to_owned(), cause })?;
        read(&bytes, Some(path))
    }

    /// Reads the text of a policy file. It needs the feature `policy-file`.
    ///
    /// ```
    /// let error = pvisor_core::policy::Policy::from_toml("[[tool]]\nnevr = 'pay'").unwrap_err();
    /// assert!(error.to_string().starts_with("the policy, line 2: unknown field `nevr`"));
    /// ```
    pub fn from_toml(text: &str) -> Result<Self, PolicyFileError> {
        read(text.as_bytes(), None)
    }

    /// The JSON Schema of a policy file, for editors and linters. It needs the feature `policy-file`.
    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(Document).to_value()
    }
}

fn read(bytes: &[u8], path: Option<&Path>) -> Result<Policy, PolicyFileError> {
    #[derive(Deserialize)]
    struct Head {
        version: Option<Spanned<u64>>,
    }
    let invalid = |Fault(span, cause): Fault| {
        let line = 1 + bytes.iter().take(span.start).filter(|byte| **byte == b'\n').count();
        PolicyFileError::Invalid {
            path: path.map(Path::to_owned),
            line,
            cause: bundle::text::line(cause.replace('\n', " ")),
        }
    };
    let text = str::from_utf8(bytes).map_err(|cause| invalid(Fault(cause.valid_up_to()..0, cause.to_string())))?;
    let Head { version } = toml::from_str(text).map_err(|cause| invalid(cause.into()))?;
    match version.map(|version| (*version.get_ref(), version.span())) {
        Some((found, _)) if found > VERSION => return Err(PolicyFileError::NewerVersion { found, supported: VERSION }),
        Some((..VERSION, span)) => return Err(invalid(Fault(span, "the first version is 1".to_owned()))),
        _ => {}
    }
    let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));
    toml::from_str(text).map_err(Fault::from).and_then(|document| build(document, folder)).map_err(invalid)
}

fn build(document: Document, folder: &Path) -> Result<Policy, Fault> {
    let Document { files, network, limits, budget, require, otherwise, approval, breaker, .. } = document;
    let mut policy = Policy::new().limits(build_limits(limits)?).budget(build_budget(budget)?);
    policy = paths(&files.read)?.map(|path| folder.join(path)).fold(policy, Policy::read);
    policy = paths(&files.write_through)?.map(|path| folder.join(path)).fold(policy, Policy::write_through);
    policy = paths(&files.hide)?.fold(policy, Policy::hide);
    policy = paths(&files.read_only)?.fold(policy, Policy::read_only);
    policy = files.show.into_iter().fold(policy, Policy::show);
    policy.accept_git_history = files.accept_git_history;
    policy.require_real_paths = files.real_paths;
    policy = require.into_iter().fold(policy, |policy, (dimension, level)| policy.require(dimension, level));
    policy.rules.otherwise = otherwise;
    policy.rules.approval_timeout = seconds(approval.seconds)?;
    policy.rules.other_approver = approval.other_approver;
    for entry in breaker {
        policy = policy.tripwire(build_tripwire(entry)?);
    }

    let has_network = network.is_some() || !document.connection.is_empty();
    let mut network = build_network(network.unwrap_or_default())?;
    let entries = [document.command, document.connection, document.model, document.tool, document.apply];
    for (kind, entries) in ActionKind::ALL.into_iter().zip(entries) {
        for entry in entries {
            let rule = build_rule(kind, &entry)?;
            network = rule.add_to(network).map_err(at(&entry))?;
            policy = policy.rule(rule);
        }
    }
    Ok(if has_network { policy.network(network) } else { policy })
}

fn paths(list: &[Spanned<PathBuf>]) -> Result<impl Iterator<Item = &PathBuf>, Fault> {
    list.iter().try_for_each(|path| check_plain(path.get_ref()).map_err(at(path)))?;
    Ok(list.iter().map(Spanned::get_ref))
}

fn seconds(number: Option<Spanned<f64>>) -> Result<Option<Duration>, Fault> {
    number.map(|number| Duration::try_from_secs_f64(*number.get_ref()).map_err(at(&number))).transpose()
}

fn build_limits(table: LimitsTable) -> Result<Limits, Fault> {
    if let Some(cpus) = table.cpus.as_ref().filter(|cpus| !(0.01..1e6).contains(cpus.get_ref())) {
        return Err(at(cpus)("a share of processors is a number from 0.01 up"));
    }
    Ok(Limits {
        time: seconds(table.seconds)?,
        memory: table.memory_bytes,
        processes: table.processes,
        cpu_time: seconds(table.cpu_seconds)?,
        cpus: table.cpus.map(Spanned::into_inner),
        staged_bytes: table.staged_bytes,
        cgroup: table.cgroup,
    })
}

fn build_budget(table: BudgetTable) -> Result<ModelBudget, Fault> {
    if let Some(cost) = table.cost_usd.as_ref().filter(|cost| !(0.0..f64::INFINITY).contains(cost.get_ref())) {
        return Err(at(cost)("a cost is a number from 0 up"));
    }
    let budget = table.tokens.into_iter().fold(ModelBudget::new(), ModelBudget::tokens);
    let budget = table.cost_usd.map(Spanned::into_inner).into_iter().fold(budget, ModelBudget::cost_usd);
    Ok(table.calls.into_iter().fold(budget, ModelBudget::calls))
}

fn build_network(table: NetworkTable) -> Result<NetworkPolicy, Fault> {
    let mut network = NetworkPolicy::deny_all();
    network = table.allow.iter().try_fold(network, |network, rule| network.allow(rule.get_ref()).map_err(at(rule)))?;
    network = table.never.iter().try_fold(network, |network, rule| network.deny(rule.get_ref()).map_err(at(rule)))?;
    for (name, address) in &table.resolve {
        network = network.resolve(name, *address.get_ref()).map_err(at(address))?;
    }
    for port in &table.forward {
        network = network.forward(*port.get_ref()).map_err(at(port))?;
    }
    for port in &table.expose {
        network = network.expose(*port.get_ref(), *port.get_ref()).map_err(at(port))?;
    }
    network = table.bytes_per_second.into_iter().fold(network, NetworkPolicy::max_bytes_per_second);
    network = table.total_bytes.into_iter().fold(network, NetworkPolicy::max_total_bytes);
    Ok(table.open_connections.into_iter().fold(network, NetworkPolicy::max_open_connections))
}

fn build_tripwire(place: Spanned<BreakerEntry>) -> Result<Tripwire, Fault> {
    let fault = at(&place);
    let entry = place.into_inner();
    let mut tripwire = match (entry.tokens, entry.cost_usd, entry.denials) {
        (Some(most), None, None) => Tripwire::tokens(most),
        (None, Some(most), None) => Tripwire::cost_usd(most),
        (None, None, Some(most)) => Tripwire::denials(most),
        _ => return Err(fault("a breaker needs exactly one of `tokens`, `cost_usd` and `denials`".to_owned())),
    };
    tripwire = seconds(entry.within_seconds)?.into_iter().fold(tripwire, Tripwire::within);
    tripwire = entry.mode.into_iter().fold(tripwire, Tripwire::mode);
    tripwire.check().map_err(|cause| fault(cause.to_string()))?;
    Ok(if entry.whole_tenant { tripwire.whole_tenant() } else { tripwire })
}

fn build_rule(kind: ActionKind, place: &Spanned<RuleEntry>) -> Result<ActionRule, Fault> {
    let entry = place.get_ref();
    let (verdict, pattern) = match (&entry.allow, &entry.ask, &entry.never) {
        (Some(pattern), None, None) => (Verdict::Allow, pattern),
        (None, Some(pattern), None) => (Verdict::Ask, pattern),
        (None, None, Some(pattern)) => (Verdict::Never, pattern),
        _ => return Err(at(place)("a rule needs exactly one of `allow`, `ask` and `never`")),
    };
    let mut rule = ActionRule::new(verdict, kind, pattern.get_ref().clone());
    (rule.id, rule.other_approver) = (entry.id.clone(), entry.other_approver);
    Matcher::new(&rule).map_err(at(pattern))?;
    for (name, condition) in &entry.arguments {
        rule = add_condition(rule, name, condition.get_ref()).map_err(at(condition))?;
        Matcher::new(&rule).map_err(at(condition))?;
    }
    if let Some(expires) = &entry.expires {
        let text = match expires.get_ref() {
            Value::Datetime(time) => time.to_string(),
            other => other.as_str().unwrap_or_default().to_owned(),
        };
        let time = text.parse::<bundle::Timestamp>();
        rule =
            rule.expires(time.map_err(|_| at(expires)("expected a time with its zone, as in 2030-01-31T18:00:00Z"))?);
    }
    Ok(rule)
}

fn add_condition(rule: ActionRule, name: &str, condition: &Value) -> Result<ActionRule, String> {
    const EXPECTED: &str = "expected a glob, a list of globs, `{ above = N }` or `{ at_most = N }`";
    match condition {
        Value::String(glob) => Ok(rule.argument(name, [glob])),
        Value::Boolean(flag) => Ok(rule.argument(name, [flag.to_string()])),
        Value::Array(globs) => {
            Ok(rule.argument(name, globs.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or(EXPECTED)?))
        }
        Value::Table(bounds) if !bounds.is_empty() => bounds.iter().try_fold(rule, |rule, (bound, limit)| {
            match (bound.as_str(), limit.as_float().or(limit.as_integer().map(|limit| limit as f64))) {
                ("above", Some(limit)) => Ok(rule.argument_above(name, limit)),
                ("at_most", Some(limit)) => Ok(rule.argument_at_most(name, limit)),
                _ => Err(format!("`{bound}`: {EXPECTED}; an argument inside another is \"{name}.{bound}\", in quotes")),
            }
        }),
        _ => Err(EXPECTED.to_owned()),
    }
}
