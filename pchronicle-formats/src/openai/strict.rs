use std::collections::{HashMap, HashSet};

use pchronicle_core::format::{Input, Output, Place, ReadError, Severity};
use pchronicle_core::json::{Kind, Node};

use super::{Shape, message, shape};
use crate::schema::Type::{self, Array, AtLeast, Flag, NonBlank, Number, OneOf, Open, Test, Text, TextOr};
use crate::schema::{OBJECT, RFC_TIME, optional, required};

const FUNCTION: Type = Open(&[required("name", NonBlank), required("arguments", Text)]);

const CALL: Type = Open(&[
    required("id", NonBlank),
    required("type", OneOf(&["function", "custom"])),
    optional("function", FUNCTION),
    optional("custom", Open(&[required("name", NonBlank), required("input", Text)])),
]);

const MESSAGE: Type = Open(&[
    required("role", OneOf(&["system", "developer", "user", "assistant", "tool", "function"])),
    optional("content", TextOr(&Open(&[required("type", Text)]))),
    optional("name", Text),
    optional("tool_calls", Array(&CALL)),
    optional("function_call", FUNCTION),
    optional("tool_call_id", Text),
    optional("refusal", Text),
    optional("reasoning_content", Text),
    optional(
        "weight",
        Test(|weight| weight.kind() == Kind::Number && matches!(weight.as_i64(), Some(0 | 1)), "0 or 1"),
    ),
]);

pub(super) const TOOLS: Type = Array(&Open(&[required("type", Text)]));

const CHAT: Type = Open(&[optional("model", Text), optional("tools", TOOLS), optional("functions", Array(&OBJECT))]);

const ROW: Type = Open(&[
    required("session_id", NonBlank),
    required("step_id", AtLeast(1)),
    optional("messages", Array(&MESSAGE)),
    optional("response", OBJECT),
    optional("created_at", RFC_TIME),
    optional("agent_model", Text),
    optional("llm_model", Text),
    optional("agent_id", Text),
    optional("reward", Number),
    optional("step_reward", Number),
    optional("is_terminal", Flag),
    optional("is_truncated", Flag),
    optional("is_session_completed", Flag),
    optional("is_trainable", Flag),
]);

/// The calls of a chat that wait for their results: ids, or for the old form a name.
#[derive(Default)]
struct Turn {
    waiting: HashSet<String>,
    made: HashSet<String>,
}

impl Turn {
    fn message(&mut self, node: Node<'_>, out: &mut Output<'_>) {
        MESSAGE.check(node, out);
        let [role, content, calls, old_call] = node.pick(["role", "content", "tool_calls", "function_call"]);
        if content.is_null()
            && node.kind() == Kind::Object
            && !(role.as_str() == Some("assistant") && message::has_output(node))
        {
            out.missing(
                Severity::Error,
                node,
                "content",
                "`content` is required, unless an assistant calls a tool or refuses",
            );
        }
        if message::is_result(role) {
            let key = if role.as_str() == Some("tool") { "tool_call_id" } else { "name" };
            match node.get(key).as_str() {
                None => out.missing(Severity::Error, node, key, format_args!("`{key}` is required")),
                Some(id) if !self.made.contains(id) => {
                    out.error(node.get(key), "names no call of the assistant message before it")
                }
                Some(id) => _ = self.waiting.remove(id),
            }
            return;
        }
        if let Some(id) = self.waiting.iter().min() {
            out.error(node, format_args!("comes before the call {id:?} is answered"));
        }
        for made in [calls, old_call].into_iter().filter(|made| !made.is_blank() && role.as_str() != Some("assistant"))
        {
            out.error(made, "only an assistant makes calls");
        }
        for call in calls
            .items()
            .filter(|call| call.kind() == Kind::Object && call.get("function").or(call.get("custom")).is_null())
        {
            out.missing(Severity::Error, call, "function", "`function` or `custom` is required");
        }
        for call in calls.items().filter(|call| !call.get("function").or(call.get("custom")).is_null()) {
            if let Some(kind @ ("function" | "custom")) = call.get("type").as_str()
                && call.get(kind).is_null()
            {
                out.missing(Severity::Error, call, kind, "the call's `type` requires it");
            }
        }
        self.made.clear();
        for id in calls.items().map(|call| call.get("id")).chain([old_call.get("name")]) {
            if id.as_str().is_some_and(|id| !self.made.insert(id.to_owned())) {
                out.error(id, "another call of this message has this id");
            }
        }
        self.waiting.clone_from(&self.made);
    }
}

pub(super) fn validate(input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
    let (mut spread, mut array) = (Turn::default(), None);
    let mut sessions = HashMap::<String, (HashSet<i64>, Option<String>)>::new();
    let (mut wrapped, mut rows) = (false, false);
    while let Some(record) = input.next(out)? {
        let node = record.value;
        match shape(&record) {
            Shape::Envelope => wrapped = true,
            Shape::Row => {
                rows = true;
                row(node, sessions.entry(node.get("session_id").to_json().to_string()).or_default(), out);
            }
            Shape::Chat(messages) => {
                if node.kind() == Kind::Object {
                    CHAT.check(node, out);
                }
                if messages.is_empty() {
                    out.error(messages, "a chat needs at least one message");
                }
                let mut turn = Turn::default();
                messages.items().for_each(|message| turn.message(message, out));
            }
            Shape::Message => {
                let here = if let Place::Item { array, .. } = record.place { Some(array) } else { None };
                if std::mem::replace(&mut array, here) != here {
                    spread = Turn::default();
                }
                spread.message(node, out);
            }
            Shape::LookAlike(what) => out.error(node, what),
            Shape::Other => out.error(node, "neither a chat, a message nor a row"),
        }
    }
    if wrapped && !rows {
        out.report_line(Severity::Error, None, "the row corpus has no rows");
    }
    Ok(())
}

fn row(node: Node<'_>, (steps, job): &mut (HashSet<i64>, Option<String>), out: &mut Output<'_>) {
    ROW.check(node, out);
    let [step_id, messages, response] = node.pick(["step_id", "messages", "response"]);
    match step_id.as_i64() {
        Some(id) if !steps.insert(id) => out.error(step_id, "an earlier row of this session has the same `step_id`"),
        Some(id) if id > (i64::MAX - messages.len() as i64) / 2 => out.error(step_id, "is too large to number a step"),
        _ => {}
    }
    if let Some(own) = node.pick(["run_id", "run_bucket", "job_id"]).into_iter().find(|id| !id.is_blank())
        && *job.get_or_insert_with(|| own.to_json().to_string()) != own.to_json().as_json_text()
    {
        out.error(own, "differs from the job of an earlier row of this session");
    }
    let replies = messages.items().filter(|message| message.get("role").as_str() == Some("assistant"));
    if node.kind() == Kind::Object && !replies.chain([response]).any(message::has_output) {
        out.error(node, "the row has no output, in `response` or in `messages`");
    }
}
