//! A shell tool whose commands run in a boundary, and an agent's loop around it.

use std::time::Duration;

use pvisor_core::{Attempt, Output};
use pvisor_gateway::{
    Gateway, Message, Part, Role, Tool, ToolCall, async_trait,
    replay::{ToolOutput, Tools},
};
use serde::Deserialize;
use serde_json::json;

use crate::Result;

/// How long one command may take.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// What the model passes to the [`tool`].
#[derive(Debug, Deserialize)]
pub struct ShellArguments {
    /// A script for `sh -c`.
    pub command: String,
}

/// The tool, as it is offered to the model.
pub fn tool() -> Tool {
    let schema = json!({"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]});
    Tool::new("shell", "Runs a shell command in the project.", schema)
}

/// A scripted model's reply that calls the [`tool`].
pub fn scripted_call(number: usize, command: &str) -> Message {
    let call = Part::tool_call(format!("call_{number}"), "shell", json!({ "command": command }));
    Message::new(Role::Assistant, vec![call])
}

/// The [`tool`] in one Attempt. A replay can re-execute its recorded calls with it.
#[derive(Clone, Copy, Debug)]
pub struct Shell<'a>(pub &'a Attempt);

impl Shell<'_> {
    /// Goes on from `history` until the model calls no tool, or has replied `turns` times.
    pub async fn converse(self, gateway: &Gateway, model: &str, mut history: Vec<Message>, turns: usize) -> Result {
        let tools = [tool()];
        for _ in 0..turns {
            if history.last().is_none_or(|last| last.role == Role::Assistant) {
                break;
            }
            let reply = gateway.chat(model, &history, &tools).await?.message;
            history.push(reply.clone());
            for call in reply.tool_calls() {
                history.push(Message::tool_result(call.id, self.run(call).await?));
            }
        }
        Ok(())
    }

    async fn run(self, call: ToolCall<'_>) -> Result<String> {
        let command = match call.parse_arguments() {
            Ok(ShellArguments { command }) => command,
            Err(error) => return Ok(format!("error: {error}")),
        };
        let Output { stdout, stderr, status, .. } =
            self.0.command("sh").args(["-c", &command]).tool_call(call.id).timeout(TIMEOUT).output().await?;
        Ok(format!("{}({status})", String::from_utf8_lossy(&[stdout, stderr].concat())))
    }
}

#[async_trait]
impl Tools for Shell<'_> {
    async fn call(&mut self, _step: u64, call: ToolCall<'_>) -> Result<ToolOutput> {
        self.run(call).await.map(ToolOutput::new)
    }
}
