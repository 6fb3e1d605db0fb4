//! `event_msg` lines: what the harness showed, and what that reveals about the steps.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Content, Speaker};

use super::{Billed, Line, Thread};
use crate::codex::item::Ending;

impl Thread {
    pub(super) fn event(&mut self, line: Line<'_>, out: &mut Output<'_>) {
        let event = line.payload;
        let kind = event.get("type").as_str().unwrap_or_default();
        match kind {
            "token_count" => {
                if let Some(tokens) = self.meter.advance(event.get("info"), out) {
                    self.bill(tokens, Billed::Count, line, out);
                }
                return;
            }
            "agent_message" | "agent_reasoning" | "agent_reasoning_raw_content" => return,
            "user_message" => return self.confirm_typed(event.get("message").as_str().unwrap_or_default()),
            "item_completed" => {
                let item = event.get("item");
                match item.get("type").as_str() {
                    Some("UserMessage") => return self.confirm_typed(&Content::from(item.get("content")).text),
                    Some("AgentMessage" | "Reasoning") => return,
                    _ if self.detail(item.get("id"), event, item) => {}
                    _ => return self.log.event(kind, line.record, true),
                }
            }
            "task_started" | "turn_started" => {
                self.enter_turn(event.get("turn_id"), false);
                self.log.run.outcome = None;
            }
            "task_complete" | "turn_complete" if !event.get("error").is_null() => {
                self.log.run.extra.set("error", event.get("error"));
                self.end_turn("error");
            }
            "task_complete" | "turn_complete" => self.end_turn("completed"),
            "turn_aborted" => self.end_turn("aborted"),
            "thread_name_updated" => self.log.run.extra.set("thread_name", event.get("thread_name")),
            _ if kind.ends_with("_end") => _ = self.detail(event.get("call_id"), event, event),
            _ => return self.log.event(kind, line.record, true),
        }
        self.log.event(kind, line.record, out.is_lossless());
    }

    fn end_turn(&mut self, outcome: &str) {
        self.log.run.outcome = Some(outcome.to_owned());
        self.scripts.end_turn(&mut self.log);
        if let Some(open) = self.open.take() {
            self.closed = Some((open, None));
        }
    }

    /// A display event shows what a person typed. The other user messages since the last reply were not.
    fn confirm_typed(&mut self, text: &str) {
        let earlier = self.typed;
        let mut steps = self.log.since_reply().take_while(|step| step.step_id > earlier);
        let Some(typed) = steps.find(|step| !text.is_empty() && step.message.text.contains(text)) else { return };
        if typed.extra.get("role").is_some_and(|role| role.as_json_text() == "\"user\"") {
            typed.extra.remove("role");
            typed.source = Speaker::User;
        }
        let typed = typed.step_id;
        for step in steps.filter(|step| step.source == Speaker::User) {
            step.source = Speaker::System;
            step.extra.keep("role", Json::of("user"));
        }
        self.typed = typed;
    }

    /// `details` is an `..._end` event or a completed item. Says whether a call was found for it.
    fn detail(&mut self, id: Node<'_>, event: Node<'_>, details: Node<'_>) -> bool {
        let ending = Ending::of(event, details);
        let step = id.scalar().and_then(|id| self.log.call(id, 0)).map(|(step, call)| {
            call.duration_ms = ending.duration_ms.or(call.duration_ms);
            if let Some(code) = ending.exit_code {
                call.extra.set("exit_code", Json::of(&code));
            }
            match call.results.last_mut() {
                Some(result) => result.is_error = ending.is_error.or(result.is_error),
                None => call.extra.keep_some("is_error", ending.is_error),
            }
            step
        });
        let [child, kind, agent, tool, receivers] =
            details.pick(["new_thread_id", "kind", "agent_thread_id", "tool", "receiver_thread_ids"]);
        let started = (kind.as_str() == Some("started")).then_some(agent);
        let spawned = receivers.items().filter(|_| tool.as_str() == Some("spawn_agent"));
        for child in spawned.chain(started).chain([child]).filter_map(Node::as_str) {
            self.spawn(child.to_owned(), step, step.and(id.scalar()).map(str::to_owned));
        }
        step.is_some() || self.scripts.ran(event, ending, &mut self.log)
    }
}
