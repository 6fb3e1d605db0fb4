//! Observations, replies and file Effects in the forms in which they are compared.

use std::{collections::BTreeMap, fmt, sync::Arc};

use bundle::{
    Digest, Dimension, Effect, harness,
    transcript::{Message, Part, Role, ToolCall},
};
use serde_json::Value;

/// A diff takes quadratic time at worst, so it covers this many lines from the first that differs.
const DIFF_LINES: usize = 2000;

/// What a request says in answer to the reply that it goes on from.
pub(super) fn observed(fresh: &[Arc<Message>]) -> &[Arc<Message>] {
    &fresh[..fresh.iter().take_while(|said| said.role != Role::Assistant).count()]
}

pub(super) fn count_results(fresh: &[Arc<Message>]) -> usize {
    observed(fresh).iter().flat_map(|said| &said.parts).filter(|part| matches!(part, Part::ToolResult { .. })).count()
}

/// An observation, whichever API carried it: the results in the order of their calls, then all else.
#[derive(Clone, Debug, Default)]
pub(super) struct Seen(Vec<Item>);

/// A text, and whether its tool failed.
type Item = (String, Option<bool>);

impl Seen {
    /// It leaves out the results of the calls at the positions in `apart`.
    pub(super) fn of(reply: &Message, fresh: &[Arc<Message>], apart: &[usize]) -> Self {
        let said = observed(fresh).iter().filter(|said| said.role != Role::System);
        let item = |part: &Part| match part {
            Part::ToolResult { tool_call_id: call_id, content, is_error, .. } => {
                let call = reply.tool_calls().position(|call| call.id == call_id);
                let call = call.unwrap_or(usize::MAX - 1);
                (!apart.contains(&call)).then(|| (call, (content.clone(), *is_error)))
            }
            Part::Text { text, .. } => Some((usize::MAX, (text.clone(), None))),
            Part::Other { data, .. } => Some((usize::MAX, (describe(data), None))),
            _ => None,
        };
        let mut items: Vec<_> = said.flat_map(|said| &said.parts).filter_map(item).collect();
        items.sort_by_key(|(order, _)| *order);
        Self(items.into_iter().map(|(_, item)| item).collect())
    }

    /// All of a request that holds no earlier reply.
    pub(super) fn of_prompt(said: &[Arc<Message>]) -> Self {
        let item = |part: &Part| match part {
            Part::Text { text, .. } | Part::ToolResult { content: text, .. } => Some((text.clone(), None)),
            Part::Other { data, .. } => Some((describe(data), None)),
            _ => None,
        };
        Self(said.iter().flat_map(|said| &said.parts).filter_map(item).collect())
    }

    /// What the user typed, without the context that a harness puts around it.
    pub(super) fn of_task(said: &[Arc<Message>]) -> Self {
        let item = |part: &Part| match part {
            Part::Text { text, .. } => Some((format!("[prompt] {}", harness::prompt(text)?.trim()), None)),
            _ => None,
        };
        Self(said.iter().filter(|said| said.role == Role::User).flat_map(|said| &said.parts).filter_map(item).collect())
    }

    /// Instructions are no observation, also where an API has no role for them in mid-conversation.
    pub(super) fn without_instructions_of(mut self, said: &[Arc<Message>]) -> Self {
        for part in said.iter().filter(|said| said.role == Role::System).flat_map(|said| &said.parts) {
            self.0.retain(|(seen, _)| !matches!(part, Part::Text { text, .. } if text == seen));
        }
        self
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn map(&self, change: impl Fn(&str) -> String) -> Self {
        Self(self.0.iter().map(|(text, is_error)| (change(text), *is_error)).collect())
    }

    /// The texts that stand in the same place in both.
    pub(super) fn beside<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.0.iter().zip(&other.0).map(|((one, _), (other, _))| (one.as_str(), other.as_str()))
    }

    /// Only some APIs say whether a tool failed, so that counts where both sides say it.
    pub(super) fn equals(&self, other: &Self) -> bool {
        self.equals_by(other, str::eq)
    }

    pub(super) fn equals_by(&self, other: &Self, is_same: impl Fn(&str, &str) -> bool) -> bool {
        let same = |((one, failed), (other, also)): (&Item, &Item)| {
            is_same(one, other) && failed.zip(*also).is_none_or(|(failed, also)| failed == also)
        };
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(same)
    }

    pub(super) fn text(&self) -> String {
        let item =
            |(text, is_error): &Item| format!("{}{text}\n", if *is_error == Some(true) { "[error]\n" } else { "" });
        self.0.iter().map(item).collect::<Vec<_>>().join("[next]\n")
    }
}

fn describe(data: &Value) -> String {
    format!("[data {}]", Digest::of(sorted(data.clone()).to_string().as_bytes()))
}

fn sorted(mut value: Value) -> Value {
    value.sort_all_objects();
    value
}

/// A reply without its reasoning, its ids and the spelling of its arguments, which no model repeats.
pub(super) fn reply_text(reply: &Message) -> String {
    let call = |ToolCall { name, arguments, .. }| {
        let arguments = serde_json::from_str(arguments).map_or(arguments.to_owned(), |value| sorted(value).to_string());
        format!("[call] {name} {arguments}\n")
    };
    format!("{}\n{}", reply.plain_text().trim(), reply.tool_calls().map(call).collect::<String>())
}

pub(super) fn diff(recorded: &str, fresh: &str) -> String {
    let equal = recorded.lines().zip(fresh.lines()).take_while(|(one, other)| one == other).count();
    let head = |text: &'_ str| text.split_inclusive('\n').take(equal + DIFF_LINES).map(str::len).sum::<usize>();
    let (one, other) = (&recorded[..head(recorded)], &fresh[..head(fresh)]);
    let mut options = diffy::DiffOptions::new();
    let patch = options.set_original_filename("recorded").set_modified_filename("fresh").create_patch(one, other);
    let is_cut = one.len() < recorded.len() || other.len() < fresh.len();
    format!("{patch}{}", if is_cut { "[the rest is not shown]\n" } else { "" })
}

/// What became of one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FileEffect {
    action: String,
    from: Option<String>,
    link: Option<String>,
    is_executable: bool,
    content: Option<Digest>,
}

impl fmt::Display for FileEffect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.action)?;
        self.from.iter().try_for_each(|from| write!(f, " from {from}"))?;
        self.link.iter().try_for_each(|link| write!(f, " as a link to {link}"))?;
        f.write_str(if self.is_executable { " as an executable" } else { "" })?;
        self.content.iter().try_for_each(|content| write!(f, " ({:.12})", content.to_string()))
    }
}

/// Whether a tool keeps this path for itself, and puts times or random names into it.
fn is_cache(path: &str) -> bool {
    const NAMES: [&str; 7] = [
        ".aider.chat.history.md",
        ".aider.input.history",
        ".coverage",
        ".hypothesis",
        ".mypy_cache",
        ".pytest_cache",
        ".ruff_cache",
    ];
    let mut names = path.rsplit('/');
    let is_bytecode = names.next().is_some_and(|name| name.ends_with(".pyc")) && names.next() == Some("__pycache__");
    is_bytecode || path.split('/').any(|name| NAMES.contains(&name) || name.starts_with(".aider.tags.cache."))
}

pub(super) fn file_effects(effects: Vec<Effect>) -> BTreeMap<String, FileEffect> {
    let entry = |Effect { target, action, content, detail, .. }| {
        let [from, link] = ["from", "link"].map(|key| detail.get(key).and_then(Value::as_str).map(str::to_owned));
        (target, FileEffect { action, from, link, is_executable: detail.contains_key("executable"), content })
    };
    effects
        .into_iter()
        .filter(|effect| effect.dimension == Dimension::FileWrite && !is_cache(&effect.target))
        .map(entry)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caches_of_tools_are_not_compared() {
        let compared = [".env", "__pycache__/notes.txt", "calc.py", "dist/calc.pyc"];
        let paths = compared.iter().chain(&["src/__pycache__/calc.cpython-311.pyc", ".mypy_cache/3.11/calc.meta.json"]);
        let effects = paths.map(|path| Effect::new(Dimension::FileWrite, "added", *path, bundle::EffectState::Staged));
        assert_eq!(file_effects(effects.collect()).into_keys().collect::<Vec<_>>(), compared);
    }
}
