//! The things that are decided.

use std::{fmt, path::Path};

use bundle::Digest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::policy::Host;

/// What sort of thing an action is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ActionKind {
    /// Starting a command. Its name is the command line, quoted as for a shell.
    Command,
    /// Opening a connection. Its name is `host:port`.
    Connection,
    /// Calling a model. Its name is the model's, after aliases.
    Model,
    /// Using a tool, the host's own or one that a model's reply calls for.
    Tool,
    /// Writing staged changes to the host. Its name is the workspace, and its argument `paths` says what is written.
    Apply,
}

impl ActionKind {
    pub(crate) const ALL: [Self; 5] = [Self::Command, Self::Connection, Self::Model, Self::Tool, Self::Apply];
}

impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One thing that an agent is about to do. An approval is bound to its kind, its name and its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Action {
    /// What sort of thing it is.
    pub kind: ActionKind,
    /// What a rule's pattern is held against.
    pub name: String,
    /// Its particulars: an object, or null. Anything else is taken to be unreadable.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub arguments: Value,
    /// The tool call that it serves, where that is known. No rule looks at it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Action {
    /// Any action.
    pub fn new(kind: ActionKind, name: impl Into<String>, arguments: Value) -> Self {
        Self { kind, name: name.into(), arguments, tool_call_id: None }
    }

    /// A use of a tool.
    pub fn tool(name: impl Into<String>, arguments: Value) -> Self {
        Self::new(ActionKind::Tool, name, arguments)
    }

    /// A use of a tool, with the arguments as a model wrote them. They need not be JSON.
    pub fn tool_text(name: impl Into<String>, arguments: &str) -> Self {
        let unreadable = |_| if arguments.trim().is_empty() { Value::Null } else { arguments.into() };
        Self::tool(name, serde_json::from_str(arguments).unwrap_or_else(unreadable))
    }

    /// A connection.
    pub fn connection(host: &Host, port: u16) -> Self {
        Self::new(ActionKind::Connection, host.with_port(port), Value::Null)
    }

    /// A call to a model with this request.
    pub fn model(name: impl Into<String>, request: &[u8]) -> Self {
        Self::new(ActionKind::Model, name, json!({"request": Digest::of(request)}))
    }

    /// Marks a model call whose cost will not be known. A governor denies it while a tripwire counts the Run's cost.
    #[must_use]
    pub fn without_price(mut self) -> Self {
        if let Value::Object(arguments) = &mut self.arguments {
            arguments.insert("priced".to_owned(), false.into());
        }
        self
    }

    /// An apply of these paths, of which `links` become symbolic links. `changes` is a digest of what becomes of each.
    #[doc(hidden)]
    pub fn apply(workspace: &Path, paths: &[impl AsRef<Path>], links: &[impl AsRef<Path>], changes: Digest) -> Self {
        fn list(paths: &[impl AsRef<Path>]) -> Value {
            paths.iter().map(|path| path.as_ref().to_string_lossy()).collect()
        }
        let arguments = json!({"paths": list(paths), "links": list(links), "changes": changes});
        Self::new(ActionKind::Apply, workspace.to_string_lossy(), arguments)
    }

    /// Names the tool call that it serves, for the approver, the audit chain and the Effect of a denial.
    #[must_use]
    pub fn tool_call(self, tool_call_id: impl Into<String>) -> Self {
        Self { tool_call_id: Some(tool_call_id.into()), ..self }
    }

    /// A digest of the kind, the name and the arguments, whatever the order of their keys.
    pub fn digest(&self) -> Digest {
        canonical_digest(&json!([self.kind, self.name, self.arguments]))
    }

    /// The action, cut down for a record that many are kept of.
    pub(super) fn abridged(&self) -> Self {
        const MOST: usize = 8 << 10;
        let name = self.name[..self.name.floor_char_boundary(MOST)].to_owned();
        let bytes = self.arguments.to_string().len();
        let arguments = if bytes > MOST { format!("{bytes} bytes left out").into() } else { self.arguments.clone() };
        let tool_call_id = self.tool_call_id.as_ref().map(|id| format!("{id:.256}"));
        Self { kind: self.kind, name, arguments, tool_call_id }
    }
}

/// The kind and the start of the name, fit for a terminal.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} `{:.200}`", self.kind, bundle::text::line(&self.name))
    }
}

/// The digest of a value as compact JSON with sorted keys, which does not depend on serde_json's features.
pub(crate) fn canonical_digest(value: &Value) -> Digest {
    let mut sorted = value.clone();
    sorted.sort_all_objects();
    Digest::of(sorted.to_string().as_bytes())
}
