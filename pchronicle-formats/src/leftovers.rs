//! Storyline's `unknown_fields`: values of a source format, each under a JSON Pointer into the source.

use std::collections::BTreeMap;

use pchronicle_core::json::{Fields, Json, Kind, Node};

use crate::facts::LEFTOVERS;

/// For each format, how many pointers reduce to each pattern.
pub(crate) fn key_counts(unknown_fields: Node<'_>) -> BTreeMap<&str, BTreeMap<String, u64>> {
    let mut counts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (format, source) in unknown_fields.get("sources").entries() {
        for (pointer, _) in source.get("fields").entries() {
            *counts.entry(format).or_default().entry(pattern(format, pointer)).or_default() += 1;
        }
    }
    counts
}

/// The pointer, with `*` for the indexes of the format's own lists.
fn pattern(format: &str, pointer: &str) -> String {
    let mut parts: Vec<&str> = pointer.split('/').collect();
    // Where the path below any chain of ATIF children starts.
    let mut base = 1;
    for at in 1..parts.len() {
        if parts[at].is_empty() || !parts[at].bytes().all(|byte| byte.is_ascii_digit()) {
            continue;
        }
        let is_list = match (format, &parts[base..at]) {
            ("atif", ["subagent_trajectories"]) => {
                base = at + 1;
                true
            }
            ("atif", ["steps"] | ["steps", "*", "tool_calls"]) | ("agenticmd", ["blocks"]) => true,
            ("actf", ["attempts", _, "trajectory", "steps", below @ ..]) => {
                matches!(below, [] | ["*", "tools" | "observation"] | ["*", "assistant_content", "tool_calls"])
            }
            ("openai-msg", ["session_steps", below @ ..]) => {
                matches!(
                    below,
                    [] | ["*", "messages"] | ["*", "messages", "*", "tool_calls"] | ["*", "response", "tool_calls"]
                )
            }
            _ => false,
        };
        if is_list {
            parts[at] = "*";
        }
    }
    parts.join("/")
}

/// A value, and the way to its place.
pub(crate) type Leftover = (Vec<String>, Json);

/// Takes a run's leftovers out of its free-form data, if they all belong to this format.
pub(crate) fn take(extra: &mut Fields, format: &str) -> Vec<Leftover> {
    let only_ours =
        |unknown: Node<'_>| unknown.get("sources").len() == 1 && unknown.get("sources").get(format).exists();
    let Some(unknown) = crate::facts::take_if(extra, LEFTOVERS, only_ours) else { return Vec::new() };
    let steps =
        |pointer: &str| pointer.split('/').skip(1).map(|part| part.replace("~1", "/").replace("~0", "~")).collect();
    let tree = unknown.tree();
    tree.root()
        .get("sources")
        .get(format)
        .get("fields")
        .entries()
        .map(|(pointer, value)| (steps(pointer), value.to_json()))
        .collect()
}

/// Puts each value at its pointer, never over a value that is there. Says whether all found a place.
pub(crate) fn restore(document: &Json, leftovers: &[Leftover]) -> (Json, bool) {
    if leftovers.is_empty() {
        return (document.clone(), true);
    }
    let mut placed = 0;
    let restored =
        graft(document.tree().root(), leftovers.iter().map(|(path, value)| (&path[..], value)).collect(), &mut placed);
    (restored, placed == leftovers.len())
}

fn graft(node: Node<'_>, leftovers: Vec<(&[String], &Json)>, placed: &mut usize) -> Json {
    let mut below = BTreeMap::<&str, Vec<_>>::new();
    for (path, value) in leftovers {
        if let Some((first, rest)) = path.split_first() {
            below.entry(first).or_default().push((rest, value));
        }
    }
    match node.kind() {
        _ if below.is_empty() => node.to_json(),
        Kind::Array => Json::array(
            node.items()
                .enumerate()
                .map(|(at, item)| graft(item, below.remove(at.to_string().as_str()).unwrap_or_default(), placed)),
        ),
        Kind::Object => {
            let mut fields = Fields::new();
            for (key, value) in node.entries() {
                fields.keep(key, graft(value, below.remove(key).unwrap_or_default(), placed));
            }
            for (key, values) in below {
                for (_, value) in values.into_iter().filter(|(rest, _)| rest.is_empty()) {
                    fields.keep(key, value.clone());
                    *placed += 1;
                }
            }
            fields.into()
        }
        _ => node.to_json(),
    }
}
