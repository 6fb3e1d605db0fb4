//! Finds the `exec` script that ran each command. Codex logs the commands, and not the call that they belong to.

use std::collections::VecDeque;

use pchronicle_core::bundle::harness::Script;
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Timestamp, ToolCall};
use pchronicle_core::serde_json::{Value, json};

use crate::codex::item::Ending;
use crate::log::Log;

/// How many of the latest scripts can still be given a command.
const RECENT: usize = 64;
/// How many calls are listed for one script. Further ones only count towards its failure.
const MOST_CALLS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    /// It has answered, and runs on.
    Yielded,
    Ended(Option<Timestamp>),
}

struct Tracked {
    call_id: String,
    began: Option<Timestamp>,
    state: State,
    /// The calls that are written in it, then any others that ran. Each has whether it was seen to run.
    calls: Vec<(Value, bool)>,
    failed: Option<bool>,
}

#[derive(Default)]
pub(super) struct Scripts(VecDeque<Tracked>);

impl Scripts {
    pub(super) fn begin(&mut self, call: &ToolCall, input: Node<'_>, began: Option<Timestamp>) {
        let Some(script) = input.as_str().and_then(|input| Script::of(&call.function_name, input)) else { return };
        let calls = script.calls.iter().take(MOST_CALLS).map(|call| (json!(call), false)).collect();
        if self.0.len() == RECENT {
            self.0.pop_front();
        }
        let call_id = call.tool_call_id.clone();
        self.0.push_back(Tracked { call_id, began, state: State::Waiting, calls, failed: None });
    }

    /// Notes that a call has its result.
    pub(super) fn answer(&mut self, id: &str, time: Option<Timestamp>, log: &mut Log) {
        let Some(script) = self.0.iter_mut().rfind(|script| script.call_id == id) else { return };
        let result = log.call(id, 0).and_then(|(_, call)| call.results.last());
        let runs_on = result.is_some_and(|result| result.content.text.starts_with("Script running"));
        script.state = if runs_on { State::Yielded } else { State::Ended(time) };
        script.write(log);
    }

    /// Gives a completed item to the script that ran it, and says whether there is one.
    pub(super) fn ran(&mut self, event: Node<'_>, ending: Ending, log: &mut Log) -> bool {
        let Some((name, arguments)) = inner_call(event.get("item")) else { return false };
        let started =
            event.get("started_at_ms").as_i64().and_then(|time| Timestamp::from_unix_micros(time.checked_mul(1000)?));
        let is_written = |call: &Value| call["function_name"] == name && call["arguments"]["cmd"] == arguments["cmd"];
        // The scripts of one reply run in turn, so among equals it is the first that has not ended.
        let candidates = self.0.iter_mut().enumerate().filter(|(_, script)| script.was_running(started));
        let best = candidates.min_by_key(|(at, script)| {
            let has_it = script.calls.iter().any(|(call, ran)| !ran && is_written(call));
            let has_yielded = script.state == State::Yielded;
            (!has_it, has_yielded, if has_yielded { RECENT - at } else { *at })
        });
        let Some((_, script)) = best else { return false };
        script.failed = script.failed.max(ending.is_error);
        let unseen = |wanted: &dyn Fn(&Value) -> bool| script.calls.iter().position(|(call, ran)| !ran && wanted(call));
        let place = unseen(&is_written)
            .or_else(|| unseen(&|call| call["function_name"] == name && call["arguments"].is_null()));
        let place = place.unwrap_or(script.calls.len());
        if place == script.calls.len() && place < MOST_CALLS {
            script.calls.push((json!({"function_name": name}), true));
        }
        if let Some((call, ran)) = script.calls.get_mut(place) {
            *ran = true;
            if call["arguments"].is_null() {
                call["arguments"] = arguments;
            }
            (call["is_error"], call["duration_ms"]) = (json!(ending.is_error), json!(ending.duration_ms));
            if let Some(code) = ending.exit_code {
                call["exit_code"] = code.into();
            }
            if script.state != State::Waiting {
                script.write(log);
            }
        }
        true
    }

    /// Records what the scripts that got no result have run.
    pub(super) fn end_turn(&mut self, log: &mut Log) {
        for script in self.0.iter_mut().filter(|script| script.state == State::Waiting) {
            script.state = State::Yielded;
            script.write(log);
        }
    }
}

impl Tracked {
    /// A command may outlive its script, so its start decides.
    fn was_running(&self, time: Option<Timestamp>) -> bool {
        match (self.state, time) {
            (_, Some(time)) if self.began.is_some_and(|began| time < began) => false,
            (State::Ended(end), _) => time.zip(end).is_some_and(|(time, end)| time < end),
            _ => true,
        }
    }

    fn write(&self, log: &mut Log) {
        let Some((_, call)) = log.call(&self.call_id, 0) else { return };
        if self.calls.iter().any(|(_, ran)| *ran) {
            call.extra.set("inner_calls", Json::array(self.calls.iter().map(|(call, _)| Json::of(call))));
        }
        if let Some(result) = call.results.last_mut() {
            result.is_error = result.is_error.max(self.failed);
        }
    }
}

/// The tool and the arguments that a completed item stands for.
fn inner_call(item: Node<'_>) -> Option<(String, Value)> {
    let [kind, command, source, server, tool, given, changes] =
        item.pick(["type", "command", "source", "server", "tool", "arguments", "changes"]);
    let given = || given.to_json().deserialize_as().unwrap_or_default();
    Some(match kind.as_str()? {
        // A person's own `!command` is no call.
        "CommandExecution" if source.as_str() != Some("user_shell") => {
            let words: Vec<_> = command.items().filter_map(Node::as_str).collect();
            let line = match words[..] {
                [_, .., "-lc" | "-c" | "-Command", line] => line.to_owned(),
                _ => words.join(" "),
            };
            ("exec_command".to_owned(), json!({"cmd": line}))
        }
        "FileChange" => {
            ("apply_patch".to_owned(), json!({"paths": changes.entries().map(|(path, _)| path).collect::<Vec<_>>()}))
        }
        "McpToolCall" => (format!("mcp__{}__{}", server.as_str()?, tool.as_str()?), given()),
        "DynamicToolCall" => (tool.as_str()?.to_owned(), given()),
        _ => return None,
    })
}
