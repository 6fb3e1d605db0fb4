//! What the scripted model makes an agent do, and how each action becomes a call of a tool that the agent offers.

use std::{path::Path, time::Duration};

use serde_json::{Value, json};

/// The turns of one conversation. The actions of a turn are the tool calls of one reply.
pub(crate) type Play = Vec<Vec<Action>>;

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Read(String),
    /// Replaces one whole line of a file.
    Edit {
        path: String,
        old: String,
        new: String,
    },
    Shell(String),
    /// Gives a prompt to a subagent. `[play NAME]` in it chooses the subagent's play.
    Delegate(String),
    /// Calls the offered tool whose name ends so. Text for arguments makes it a custom tool's call.
    Tool(String, Value),
    /// Makes the action from the request's body, as a model does that quotes an id from a tool's result.
    Computed(fn(&Value) -> Action),
    /// No call: a streamed reply stops for this long after the calls before it.
    Pause(Duration),
}

pub(crate) fn read(path: &str) -> Action {
    Action::Read(path.into())
}

pub(crate) fn edit(path: &str, old: &str, new: &str) -> Action {
    Action::Edit { path: path.into(), old: old.into(), new: new.into() }
}

pub(crate) fn shell(command: &str) -> Action {
    Action::Shell(command.into())
}

pub(crate) fn delegate(prompt: &str) -> Action {
    Action::Delegate(prompt.into())
}

pub(crate) fn tool(name: &str, arguments: Value) -> Action {
    Action::Tool(name.into(), arguments)
}

/// A tool that a request offers.
pub(super) struct Offered {
    pub(super) name: String,
    pub(super) namespace: Option<String>,
}

/// The tools of a request in any API. For its newer models, Codex lists them in an input item.
pub(super) fn offered(body: &Value) -> Vec<Offered> {
    fn collect(tool: &Value, namespace: Option<&str>, found: &mut Vec<Offered>) {
        match tool["functionDeclarations"].as_array().or(tool["tools"].as_array()) {
            Some(inner) => inner.iter().for_each(|each| collect(each, tool["name"].as_str(), found)),
            None => {
                let name =
                    [&tool["function"]["name"], &tool["name"], &tool["type"]].into_iter().find_map(Value::as_str);
                found.push(Offered { name: name.unwrap_or_default().into(), namespace: namespace.map(Into::into) });
            }
        }
    }
    let listed = body["input"].as_array().into_iter().flatten().filter(|item| item["type"] == "additional_tools");
    let mut found = Vec::new();
    body["tools"].as_array().into_iter().flatten().chain(listed).for_each(|tool| collect(tool, None, &mut found));
    found
}

impl Action {
    /// The name and arguments of the first way to do this with `tools`.
    pub(super) fn call(&self, tools: &[&str], workspace: &Path) -> Result<(String, Value), String> {
        let ways = match self {
            Self::Tool(name, arguments) => {
                let exact = tools.iter().find(|tool| *tool == name);
                let name = exact.or(tools.iter().find(|tool| tool.ends_with(name))).map_or(name.as_str(), |tool| tool);
                return Ok((name.into(), arguments.clone()));
            }
            Self::Delegate(prompt) => {
                let task = |kind: &str| json!({"description": "Help", "prompt": prompt, "subagent_type": kind});
                let mut waited_for = task("general-purpose");
                waited_for["run_in_background"] = false.into();
                vec![
                    ("Agent", waited_for),
                    ("Task", task("general-purpose")),
                    ("task", task("general")),
                    ("invoke_agent", json!({"agent_name": "generalist", "prompt": prompt})),
                    ("spawn_agent", json!({"task_name": "helper", "message": prompt})),
                ]
            }
            // Codex's code mode has one tool, whose JavaScript calls the others.
            _ if tools.contains(&"exec") => {
                let (name, arguments) = self.call(&["exec_command", "apply_patch"], workspace)?;
                let script = format!("const r = await tools.{name}({arguments}); text(r.output ?? r);");
                return Ok(("exec".into(), script.into()));
            }
            Self::Shell(command) => {
                let described = json!({"command": command, "description": "Run a command"});
                vec![
                    ("Bash", described.clone()),
                    ("run_shell_command", described.clone()),
                    ("bash", described),
                    ("exec_command", json!({"cmd": command})),
                    ("shell_command", json!({"command": command})),
                ]
            }
            Self::Read(path) => {
                let file = workspace.join(path);
                vec![
                    ("Read", json!({"file_path": file})),
                    ("read_file", json!({"file_path": file})),
                    ("read", json!({"filePath": file})),
                    ("exec_command", json!({"cmd": format!("cat {path}")})),
                ]
            }
            Self::Edit { path, old, new } => {
                let file = workspace.join(path);
                let patch = format!("*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n");
                let by_shell = json!({"cmd": format!("apply_patch <<'END'\n{patch}END")});
                vec![
                    ("Edit", json!({"file_path": file, "old_string": old, "new_string": new})),
                    ("replace", json!({"file_path": file, "old_string": old, "new_string": new, "instruction": "Fix"})),
                    ("edit", json!({"filePath": file, "oldString": old, "newString": new})),
                    (
                        "apply_patch",
                        if tools.contains(&"exec_command") { patch.into() } else { json!({"patchText": patch}) },
                    ),
                    ("exec_command", by_shell),
                ]
            }
            Self::Computed(_) | Self::Pause(_) => Vec::new(),
        };
        let way = ways.into_iter().find(|(name, _)| tools.contains(name));
        way.map(|(name, arguments)| (name.into(), arguments))
            .ok_or_else(|| format!("no tool for {self:?} in {tools:?}"))
    }
}
