//! What an Attempt did or tried.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Digest, Dimension, Record};

/// Where an Effect stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EffectState {
    /// A file change that waits for review.
    Staged,
    /// A file change that reached the workspace.
    Applied,
    /// A file change that was thrown away.
    Dropped,
    /// It happened.
    Performed,
    /// The policy refused it.
    Denied,
    /// It was allowed, and did not work.
    Failed,
    /// An external action that began, and may or may not have happened.
    Unknown,
}

impl fmt::Display for EffectState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Something the Attempt did or tried: a file change, a command, a connection, an external action.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Effect {
    /// The aspect it belongs to.
    pub dimension: Dimension,
    /// What was done, such as `modified`, `execute` or `connect`.
    pub action: String,
    /// What it was done to: a path, a command line, a `host:port`.
    pub target: String,
    /// Where it stands.
    pub state: EffectState,
    /// The tool call that caused it, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The command line that caused it, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The digest of a file's new contents.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Digest>,
    /// The particulars of a network Effect.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connection: Option<Connection>,
    /// Further particulars, which depend on the action.
    #[serde(default, skip_serializing_if = "serde_json::Map::is_empty")]
    pub detail: serde_json::Map<String, serde_json::Value>,
}

impl Effect {
    /// An Effect with no particulars.
    pub fn new(dimension: Dimension, action: impl Into<String>, target: impl Into<String>, state: EffectState) -> Self {
        Self {
            dimension,
            action: action.into(),
            target: target.into(),
            state,
            tool_call_id: None,
            command: None,
            content: None,
            connection: None,
            detail: serde_json::Map::new(),
        }
    }

    /// Adds one entry to [`detail`](#structfield.detail).
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<serde_json::Value>) -> Self {
        self.detail.insert(key.to_owned(), value.into());
        self
    }
}

/// One line for a person, such as `denied: connect "example.com:443"`. The target is quoted, since an agent chose it.
impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} {:?}", self.state, crate::text::line(&self.action), self.target)
    }
}

impl Record for Effect {
    const KIND: &'static str = "effect";
}

/// A connection, or a refusal of one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Connection {
    /// The name or address that the client asked for.
    pub host: String,
    /// The port, which a lookup of a name alone does not have.
    pub port: Option<u16>,
    /// Whether the policy let it through.
    pub allowed: bool,
    /// The rule that decided.
    pub rule: String,
    /// Bytes that left the boundary.
    pub bytes_sent: u64,
    /// Bytes that entered it.
    pub bytes_received: u64,
    /// How long it was open.
    pub duration_ms: u64,
    /// How many identical attempts this record stands for.
    pub count: u64,
}

impl Connection {
    /// One attempt that moved no bytes.
    pub fn new(host: impl Into<String>, port: Option<u16>, allowed: bool, rule: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            port,
            allowed,
            rule: rule.into(),
            bytes_sent: 0,
            bytes_received: 0,
            duration_ms: 0,
            count: 1,
        }
    }
}
