//! Holding one rule against an action's arguments.

use globset::{Glob, GlobBuilder, GlobSet};
use serde_json::Value;

use super::{
    NetworkRule,
    rules::{ActionRule, Condition, Verdict},
};
use crate::governance::{ActionKind, GovernanceError, Result};

/// A rule's pattern for names.
pub(super) enum Pattern {
    Glob(Glob),
    Destination(NetworkRule),
}

/// What a rule's conditions are held against.
#[derive(Clone, Copy)]
pub(super) enum Arguments<'a> {
    /// An object, or null.
    Named(&'a Value),
    /// The text that `apply_patch` takes in the place of an object.
    Patch(&'a str),
    Unreadable,
}

impl<'a> Arguments<'a> {
    pub(super) fn of(name: &str, arguments: &'a Value) -> Self {
        match arguments {
            Value::Object(_) | Value::Null => Self::Named(arguments),
            Value::String(text) if name == "apply_patch" && text.trim_start().starts_with("*** Begin Patch") => {
                Self::Patch(text)
            }
            _ => Self::Unreadable,
        }
    }
}

/// The files that a patch adds, changes, deletes or moves something to.
fn files(patch: &str) -> impl Iterator<Item = &str> {
    let headings = patch.lines().filter_map(|line| line.trim().strip_prefix("*** ")?.split_once(':'));
    headings.filter(|(verb, _)| verb.ends_with(" File") || *verb == "Move to").map(|(_, file)| file.trim())
}

#[derive(Debug)]
enum Test {
    Like(GlobSet),
    Above(f64),
    AtMost(f64),
}

/// A rule whose patterns are known to be valid.
#[derive(Debug)]
pub(super) struct Matcher {
    pub(super) rule: ActionRule,
    tests: Vec<(String, Test)>,
}

fn glob(pattern: &str, is_path: bool) -> Result<Glob, globset::Error> {
    // A set looks patterns up by their file extension, and a text that ends in `/..` has none.
    let pattern = if pattern.ends_with('.') { &format!("{pattern}{{,}}") } else { pattern };
    GlobBuilder::new(pattern).literal_separator(is_path).backslash_escape(true).empty_alternates(true).build()
}

impl Matcher {
    pub(super) fn new(rule: &ActionRule) -> Result<(Pattern, Self)> {
        let invalid =
            |cause: &dyn ToString| GovernanceError::InvalidRule { rule: rule.to_string(), cause: cause.to_string() };
        let pattern = match rule.kind {
            _ if rule.pattern.is_empty() => return Err(invalid(&"its pattern is empty; `*` matches everything")),
            // Copied from a web page, it would look right and forbid nothing.
            _ if rule.pattern.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) => {
                return Err(invalid(&"its pattern has a no-break or other unusual space; type a plain one, or `*`"));
            }
            ActionKind::Connection => Pattern::Destination(rule.pattern.parse().map_err(|cause| invalid(&cause))?),
            ActionKind::Apply if rule.pattern.starts_with("./") || rule.pattern.ends_with('/') => {
                return Err(invalid(&"no path starts with `./` or ends in `/`; a folder's contents are `folder/**`"));
            }
            kind => Pattern::Glob(glob(&rule.pattern, kind == ActionKind::Apply).map_err(|cause| invalid(&cause))?),
        };
        if !rule.arguments.is_empty() && !matches!(rule.kind, ActionKind::Tool | ActionKind::Command) {
            return Err(invalid(&"only tools and commands have arguments to match"));
        }
        if rule.other_approver && rule.verdict != Verdict::Ask {
            return Err(invalid(&"only an ask rule has an approver"));
        }
        let test = |condition: &Condition| match condition {
            Condition::Like(globs) if globs.is_empty() => Err(invalid(&"an empty list of patterns matches nothing")),
            Condition::Like(globs) => {
                let globs: Result<Vec<_>, _> = globs.iter().map(|pattern| glob(pattern, false)).collect();
                globs.and_then(GlobSet::new).map(Test::Like).map_err(|cause| invalid(&cause))
            }
            Condition::Above(limit) if limit.is_finite() => Ok(Test::Above(*limit)),
            Condition::AtMost(limit) if limit.is_finite() => Ok(Test::AtMost(*limit)),
            Condition::Above(_) | Condition::AtMost(_) => Err(invalid(&"a limit must be a finite number")),
        };
        let tests = rule.arguments.iter().map(|(name, condition)| Ok((name.clone(), test(condition)?)));
        Ok((pattern, Self { rule: rule.clone(), tests: tests.collect::<Result<_>>()? }))
    }

    /// If it restricts applies, the folders that lead to its paths: `a` and `a/b` for `a/b/**`.
    pub(super) fn ways(&self) -> impl Iterator<Item = Glob> {
        let ActionRule { kind, verdict, pattern, .. } = &self.rule;
        let pattern = if *kind == ActionKind::Apply && *verdict != Verdict::Allow { pattern.as_str() } else { "" };
        // `**` would be every link. A start that ends within braces is no glob.
        let starts = pattern.match_indices('/').map(move |(at, _)| &pattern[..at]);
        starts.filter(|start| !start.is_empty() && !start.ends_with("**")).filter_map(|start| glob(start, true).ok())
    }

    pub(super) fn restricts(&self) -> bool {
        self.rule.verdict != Verdict::Allow
    }

    pub(super) fn has_conditions(&self) -> bool {
        !self.tests.is_empty()
    }

    /// Whatever is in doubt matches a rule that restricts, and no rule that allows.
    pub(super) fn accepts(&self, arguments: Arguments<'_>) -> bool {
        let restricts = self.restricts();
        self.tests.iter().all(|(name, test)| match arguments {
            Arguments::Named(arguments) => test.holds(arguments, Some(name), restricts),
            Arguments::Patch(text) if name == "input" => test.holds_for(text, restricts),
            // Agents have many names for these two, so a rule that restricts may use any.
            Arguments::Patch(text) if restricts => files(text).chain([text]).any(|it| test.holds_for(it, true)),
            Arguments::Patch(text) => {
                name == "path" && files(text).next().is_some() && files(text).all(|it| test.holds_for(it, false))
            }
            Arguments::Unreadable => restricts,
        })
    }
}

impl Test {
    /// `path` is what is left of the argument's name.
    fn holds(&self, value: &Value, path: Option<&str>, restricts: bool) -> bool {
        let holds = |value| self.holds(value, path, restricts);
        match (value, path) {
            (Value::Null, _) => false,
            (Value::Array(items), _) if restricts => items.iter().any(holds),
            (Value::Array(items), _) => !items.is_empty() && items.iter().all(holds),
            (Value::Object(fields), Some(path)) => {
                let whole = fields.get(path).map(|value| self.holds(value, None, restricts));
                let inside = path.split_once('.').and_then(|(first, rest)| Some((fields.get(first)?, rest)));
                let inside = inside.map(|(value, rest)| self.holds(value, Some(rest), restricts));
                let found = whole.into_iter().chain(inside);
                found.reduce(|one, other| if restricts { one || other } else { one && other }).unwrap_or(false)
            }
            (Value::Object(_), None) | (_, Some(_)) => restricts,
            (Value::String(text), None) => self.holds_for(text, restricts),
            (scalar, None) => self.holds_for(&scalar.to_string(), restricts),
        }
    }

    fn holds_for(&self, text: &str, restricts: bool) -> bool {
        let number = || text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
        match self {
            // `src/*` must not allow `src/../secrets`.
            Self::Like(globs) => globs.is_match(text) && (restricts || !text.split('/').any(|part| part == "..")),
            Self::Above(limit) => number().map_or(restricts, |number| number > *limit),
            Self::AtMost(limit) => number().map_or(restricts, |number| number <= *limit),
        }
    }
}
