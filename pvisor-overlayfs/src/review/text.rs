//! The review as a summary for a terminal.

use std::{collections::BTreeMap, fmt};

use bundle::{Connection, Dimension, Effect};

use super::{Change, ChangeKind, EntryKind, Review};
use crate::{Flag, printable};

pub(super) fn size(bytes: u64) -> String {
    match [("GiB", 1u64 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)].into_iter().find(|&(_, scale)| bytes >= scale) {
        Some((unit, scale)) => format!("{:.1} {unit}", bytes as f64 / scale as f64),
        None => format!("{bytes} B"),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `host:port`, with escapes.
pub(super) fn address(connection: &Connection) -> String {
    let host = printable::text(&connection.host);
    match connection.port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host,
    }
}

/// An external action's name, its key and the start of its arguments, with escapes. A tool call that the Gateway
/// denied has its id and the rule in their places.
pub(super) fn external(effect: &Effect) -> [String; 3] {
    let text = |name: &str| effect.detail.get(name).and_then(|value| value.as_str());
    let is_tool_call = effect.dimension == Dimension::Model;
    let key = text("key").or(effect.tool_call_id.as_deref().filter(|_| is_tool_call)).unwrap_or_default();
    let arguments = effect.detail.get("arguments").filter(|all| !all.is_null()).map(ToString::to_string);
    let arguments = arguments.or_else(|| text("rule").map(|rule| format!("rule: {rule}")));
    [effect.target.as_str(), key, &arguments.unwrap_or_default()].map(|text| match text.char_indices().nth(200) {
        Some((end, _)) => printable::text(&text[..end]) + "...",
        None => printable::text(text),
    })
}

impl Change {
    /// Such as `by call_2 in turn 3`, with escapes.
    pub(super) fn attribution(&self) -> Option<String> {
        let call = self.tool_call_id.as_ref().map(|call| format!("by {}", printable::text(call)));
        call.into_iter()
            .chain(self.turn.map(|turn| format!("in turn {turn}")))
            .reduce(|call, turn| format!("{call} {turn}"))
    }

    pub(super) fn title(&self) -> String {
        let is_folder =
            self.after.as_ref().or(self.before.as_ref()).is_some_and(|entry| entry.kind == EntryKind::Folder);
        let from = self.from.as_ref().map(|from| format!("{} -> ", printable::path(from))).unwrap_or_default();
        format!("{from}{}{}", printable::path(&self.path), if is_folder { "/" } else { "" })
    }

    /// What there is to say besides the kind and the line counts.
    pub(super) fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        match (&self.before, &self.after) {
            (Some(before), Some(after)) if before.kind != after.kind => {
                details.push(format!("{} -> {}", before.kind, after.kind));
            }
            (Some(before), Some(after)) => {
                let modes = before.mode.zip(after.mode).filter(|(old, new)| old != new);
                details.extend(modes.map(|(old, new)| format!("mode {old:03o} -> {new:03o}")));
            }
            (Some(only), None) | (None, Some(only)) => match only.kind {
                EntryKind::Fifo | EntryKind::Socket | EntryKind::Device => details.push(only.kind.to_string()),
                EntryKind::File if self.kind == ChangeKind::Added => {
                    details.extend(only.mode.filter(|mode| mode & 0o7111 != 0).map(|mode| format!("mode {mode:03o}")));
                }
                _ => {}
            },
            (None, None) => {}
        }
        let last = self.after.as_ref().or(self.before.as_ref());
        details.extend(
            last.and_then(|entry| entry.target.as_ref()).map(|target| format!("link to {}", printable::path(target))),
        );
        if let Some(bytes) = last.and_then(|entry| entry.bytes).filter(|_| self.lines.is_none()) {
            details.push(format!("{}{}", if self.binary { "binary, " } else { "" }, size(bytes)));
        }
        details
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let remedy = if self.mergeable { "; a merge resolves it" } else { "" };
        let flag = self.flag.map(|flag| match flag {
            Flag::Protected => format!("FLAGGED: {flag}; never applied"),
            Flag::Moved => format!("FLAGGED: {flag}; applied only with that"),
            _ => format!("FLAGGED: {flag}; applied only when named"),
        });
        self.conflict.map(|conflict| format!("CONFLICT: {conflict}{remedy}")).into_iter().chain(flag).collect()
    }
}

impl Review {
    /// The outcome, and the reason of a stop, with escapes.
    pub(super) fn ending(&self) -> String {
        match &self.stop {
            Some(stop) => format!("{} ({})", self.outcome, printable::text(&stop.reason)),
            None => self.outcome.clone(),
        }
    }

    pub(super) fn headline(&self) -> String {
        if self.dropped {
            return "the stage was dropped".to_owned();
        }
        if self.is_empty() {
            return "no changes to apply".to_owned();
        }
        let mut parts = vec![count(self.changes.len(), "change")];
        let lines = self.changes.iter().filter_map(|change| change.lines);
        let (added, removed) =
            lines.fold((0, 0), |(added, removed), lines| (added + lines.added, removed + lines.removed));
        parts.extend((added + removed > 0).then(|| format!("+{added} -{removed}")));
        let conflicts = self.changes.iter().filter(|change| change.conflict.is_some()).count();
        let conflicts = conflicts + self.ignored.iter().map(|ignored| ignored.conflicts).sum::<usize>();
        parts.extend((conflicts > 0).then(|| count(conflicts, "conflict")));
        let flagged = self.changes.iter().filter(|change| change.flag.is_some()).count();
        parts.extend((flagged > 0).then(|| format!("{flagged} flagged")));
        parts.extend((!self.checked).then(|| "not checked for conflicts, since the workspace is not here".to_owned()));
        parts.join(", ")
    }
}

impl fmt::Display for Review {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", printable::path(&self.workspace), self.headline())?;
        if self.stop.is_some() || self.outcome.ends_with("_limit_exceeded") {
            writeln!(f, "the Run was cut short: {}", self.ending())?;
        }
        let titles: Vec<String> = self.changes.iter().map(Change::title).collect();
        let width = titles.iter().map(|title| title.chars().count()).filter(|&width| width <= 48).max().unwrap_or(0);
        for (change, title) in self.changes.iter().zip(titles) {
            let lines = change.lines.filter(|lines| lines.added + lines.removed > 0);
            let notes = (lines.map(|lines| format!("+{} -{}", lines.added, lines.removed)).into_iter())
                .chain(change.details())
                .chain(change.attribution())
                .chain(change.warnings());
            let line =
                format!("  {:<9}{title:<width$}  {}", change.kind.to_string(), notes.collect::<Vec<_>>().join("  "));
            writeln!(f, "{}", line.trim_end())?;
        }
        for repository in &self.repositories {
            writeln!(f, "  git      {repository}")?;
            repository.committed.iter().try_for_each(|file| writeln!(f, "           {file}"))?;
        }
        self.ignored.iter().try_for_each(|ignored| writeln!(f, "  ignored  {ignored}"))?;
        let mut connections = BTreeMap::<_, u64>::new();
        for connection in &self.connections {
            let times = connections.entry((connection.allowed, address(connection))).or_default();
            *times = times.saturating_add(connection.count);
        }
        if !connections.is_empty() {
            writeln!(f, "connections:")?;
        }
        for ((allowed, address), times) in connections {
            let times = if times == 1 { String::new() } else { format!(" ({times} times)") };
            writeln!(f, "  {:<9}{address}{times}", if allowed { "allowed" } else { "denied" })?;
        }
        let mut effects: Vec<_> = self.external.iter().map(|it| (it.dimension == Dimension::Model, it)).collect();
        effects.sort_by_key(|(is_tool_call, _)| *is_tool_call);
        let mut section = None;
        for (is_tool_call, effect) in effects {
            if section.replace(is_tool_call) != Some(is_tool_call) {
                writeln!(f, "{}:", if is_tool_call { "tool calls" } else { "external actions" })?;
            }
            let [name, key, arguments] = external(effect);
            let key = if key.is_empty() { key } else { format!(" ({key})") };
            let line = format!("  {:<11}{name}{key}  {arguments}", effect.state.to_string());
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
