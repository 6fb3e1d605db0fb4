//! Telling which tool call started a subagent: its prompt quotes one of the call's arguments.
//!
//! Replay and the Dataset's links must agree on this.

use serde_json::Value;

/// How many model calls back the call that started a conversation is looked for.
pub const LOOKBACK: usize = 256;

/// The shortest text that is taken for a quotation when a prompt merely contains it.
pub const SHORTEST: usize = 16;

/// Every string in a call's arguments, trimmed, but for blank ones. Arguments that are not JSON are one string.
pub fn candidates(arguments: &str) -> Vec<String> {
    let mut values = vec![serde_json::from_str(arguments).unwrap_or_else(|_| Value::from(arguments))];
    let mut found = Vec::new();
    while let Some(value) = values.pop() {
        match value {
            Value::String(text) if !text.trim().is_empty() => found.push(text.trim().to_owned()),
            Value::Array(items) => values.extend(items),
            Value::Object(members) => values.extend(members.into_iter().map(|(_, value)| value)),
            _ => {}
        }
    }
    found
}

/// Whether `prompt` quotes one of the [`candidates`].
pub fn quotes(prompt: &str, candidate: &str) -> bool {
    if candidate.len() < SHORTEST { prompt.trim() == candidate } else { prompt.contains(candidate) }
}
