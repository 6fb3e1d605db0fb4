//! `response_item` lines: what the model saw and said.

use pchronicle_core::bundle::harness;
use pchronicle_core::format::Output;
use pchronicle_core::json::{Node, Tree};
use pchronicle_core::model::{Content, Speaker, Step};

use super::{Line, Thread};
use crate::codex::item;
use crate::log::{append, is_by_harness};

impl Thread {
    pub(super) fn item(&mut self, line: Line<'_>, out: &mut Output<'_>) {
        let item = line.payload;
        let [kind, role, content] = item.pick(["type", "role", "content"]);
        match (kind.as_str().unwrap_or_default(), role.as_str()) {
            ("message", Some("assistant")) => {
                let (id, said) = (self.reply(line, out), Content::from(content));
                let Some(step) = self.log.step(id, 0) else { return };
                step.extra.keep_some("content", said.structured.filter(|_| said.text.is_empty() || out.is_lossless()));
                match step.message.text.is_empty() {
                    true => step.message.text = said.text,
                    false => append(&mut step.message.text, &said.text),
                }
            }
            (kind @ ("message" | "agent_message"), _) => {
                let mut step = Step::new(Speaker::System, content);
                let context = is_by_harness(&step.message.text);
                if kind == "agent_message" && !self.copying && self.log.run.task.is_none() {
                    self.log.run.task = delegated_task(item, &step.message.text);
                }
                match (kind == "agent_message" && !is_from_subagent(item))
                    || (role.as_str() == Some("user") && !context)
                {
                    true => step.source = Speaker::User,
                    false => step.extra.keep_node("role", role),
                }
                step.extra.keep_node("author", item.get("author"));
                self.say(step, line, out);
            }
            ("reasoning", _) => {
                let id = self.reply(line, out);
                let Some(step) = self.log.step(id, 0) else { return };
                let texts =
                    item.get("summary").items().chain(content.items()).filter_map(|part| part.get("text").as_str());
                texts
                    .filter(|text| !text.is_empty())
                    .for_each(|text| append(step.reasoning.get_or_insert_default(), text));
            }
            (kind, _) if kind.ends_with("_call") => {
                let id = self.reply(line, out);
                let index = self.log.step(id, 0).map_or(0, |step| step.tool_calls.len());
                let call = item::call(kind, item, id, index, out);
                self.scripts.begin(&call, item.get("input"), out.time(line.time));
                self.log.add_call(id, call);
            }
            (kind, _) if kind.ends_with("_output") => {
                if kind == "tool_search_output" {
                    self.log.tools.define(item.get("tools"));
                }
                self.output(item, out);
                if let Some(id) = item.get("call_id").scalar() {
                    self.scripts.answer(id, out.time(line.time), &mut self.log);
                }
            }
            (kind @ "additional_tools", _) => {
                self.log.tools.define(item.get("tools"));
                self.log.event(kind, line.record, false);
            }
            (kind @ ("ghost_snapshot" | "compaction"), _) => self.log.event(kind, line.record, out.is_lossless()),
            (kind, _) => self.log.unknown(kind, line.record, true, out),
        }
    }

    fn output(&mut self, item: Node<'_>, out: &mut Output<'_>) {
        let (mut result, duration) = item::result(item, out);
        let mut spawned = None;
        if let Some((step, call)) = result.tool_call_id.as_ref().and_then(|id| self.log.call(id, 0)) {
            call.duration_ms = call.duration_ms.or(duration);
            result.is_error =
                call.extra.remove("is_error").map(|failed| failed.as_json_text() == "true").or(result.is_error);
            if call.function_name == "spawn_agent" {
                spawned = Tree::parse(&result.content.text)
                    .ok()
                    .and_then(|tree| Some((step, tree.root().get("agent_id").as_str()?.to_owned())));
            }
        }
        if let Some((step, child)) = spawned {
            self.spawn(child, Some(step), result.tool_call_id.clone());
        }
        self.log.add_result(result, item, out);
        // Without token counts, a result is the only sign that the reply is over.
        if !self.has_envelope {
            self.open = None;
        }
    }
}

/// Whether a message between agents goes up to one that its author works for. Agents are named by paths.
fn is_from_subagent(item: Node<'_>) -> bool {
    let [author, recipient] = item.pick(["author", "recipient"]).map(Node::as_str);
    author
        .zip(recipient)
        .and_then(|(author, recipient)| author.strip_prefix(recipient))
        .is_some_and(|rest| rest.starts_with('/'))
}

/// What a message from another agent asks of a subagent, if it starts one. OpenAI's service encrypts the words,
/// which leaves the task's name.
fn delegated_task(item: Node<'_>, text: &str) -> Option<String> {
    if !text.starts_with("Message Type: NEW_TASK") {
        return None;
    }
    let [content, recipient] = item.pick(["content", "recipient"]);
    let payload = content.items().find_map(|part| part.get("encrypted_content").as_str());
    let words = harness::prompt(text).or(payload.filter(|payload| payload.contains(char::is_whitespace)));
    words.or(recipient.as_str()).map(str::to_owned)
}
