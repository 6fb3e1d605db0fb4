//! `event_msg` lines: what the harness showed, and what that reveals about the steps.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Content, Speaker};

use super::{Billed, Line, Thread};
use crate::codex::item;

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
                    _ => {}
                }
            }
            "task_started" | "turn_started" => {
                self.enter_turn(event.get("turn_id"), false);
                self.log.run.outcome = None;
            }
            "task_complete" | "turn_complete" => self.end_turn("completed"),
            "turn_aborted" => self.end_turn("aborted"),
            "thread_name_updated" => self.log.run.extra.set("thread_name", event.get("thread_name")),
            _ if kind.ends_with("_end") => self.detail(event),
            _ => return self.log.event(kind, line.record, true),
        }
        self.log.event(kind, line.record, out.is_lossless());
    }

    fn end_turn(&mut self, outcome: &str) {
        self.log.run.outcome = Some(outcome.to_owned());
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

    fn detail(&mut self, event: Node<'_>) {
        let [id, child] = event.pick(["call_id", "new_thread_id"]);
        let (failed, duration) = item::detail(event);
        let step = id.scalar().and_then(|id| self.log.call(id, 0)).map(|(step, call)| {
            call.duration_ms = duration.or(call.duration_ms);
            match call.results.last_mut() {
                Some(result) => result.is_error = failed.or(result.is_error),
                None => call.extra.keep_some("is_error", failed),
            }
            step
        });
        if let Some(child) = child.as_str() {
            self.spawn(child.to_owned(), step, id.scalar().map(str::to_owned));
        }
    }
}
