//! From the lines of one session or subagent to its steps.

use std::collections::{BTreeMap, HashMap};

use pchronicle_core::bundle::Digest;
use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::{
    Content, Link, Relation, Speaker, Step, StepIdentity, Target, Timestamp, ToolCall, ToolResult,
};

use super::replies::{Belonging, Replies, Signs};
use super::sessions::{Memory, name};
use super::{Line, usage};
use crate::calls::made_up_id;
use crate::log::{Log, append, is_by_harness, millis_between};
use crate::media::content_of;
use crate::unread::{self, Fact, Lacking};

/// Whether a record other than a message makes a step.
pub(super) fn is_step(line: &Line<'_>) -> bool {
    match line.kind {
        Some("system") => line.record.get("subtype").as_str() == Some("compact_boundary"),
        Some("attachment") => is_typed_in_mid_turn(line.record.get("attachment")),
        _ => false,
    }
}

/// What arrives while a tool runs is logged only as an attachment. The notices of background tasks arrive so too.
fn is_typed_in_mid_turn(attachment: Node<'_>) -> bool {
    let [kind, prompt, mode, is_meta, origin] = attachment.pick(["type", "prompt", "commandMode", "isMeta", "origin"]);
    kind.as_str() == Some("queued_command")
        && mode.as_str().is_none_or(|mode| mode == "prompt")
        && origin.get("kind").as_str().is_none_or(|kind| kind == "human")
        && is_meta.as_bool() != Some(true)
        && !is_by_harness(&Content::from(prompt).text)
}

pub(super) struct Conversation {
    pub(super) log: Log,
    pub(super) agent: Option<String>,
    pub(super) is_inline: bool,
    /// When each call that has no result yet began.
    pub(super) started: HashMap<String, Timestamp>,
    /// The calls that started a subagent and have not said which.
    delegations: BTreeMap<String, Link>,
    replies: Replies,
}

impl Conversation {
    pub(super) fn new(log: Log) -> Self {
        Self {
            log,
            agent: None,
            is_inline: false,
            started: HashMap::new(),
            delegations: BTreeMap::new(),
            replies: Replies::default(),
        }
    }

    pub(super) fn finish(mut self, out: &mut Output<'_>) {
        self.log.run.links.children.extend(self.delegations.into_values());
        self.log.finish(out);
    }

    /// The name of a subagent by its prompt, which is all that its parent knows of it until it answers.
    fn name_by_prompt(&self, prompt: &str) -> Option<String> {
        Some(name(self.log.run.session_id.as_ref()?, Some(&Digest::of(prompt.as_bytes()).to_string())))
    }

    /// `copied` says that another run of this file has the same line.
    pub(super) fn line(&mut self, line: &Line<'_>, copied: bool, memory: &mut Memory, out: &mut Output<'_>) {
        match line.kind {
            Some("assistant") => self.reply(line, copied, memory, out),
            Some("user") => self.user(line, copied, out),
            Some("attachment") => {
                self.say(line.record.get("attachment").get("prompt").into(), false, line, copied, out)
            }
            _ => {
                let mut step = step(line, Speaker::System, copied, out);
                step.message = line.record.get("content").into();
                step.identity = line.uuid.map(|uuid| StepIdentity::of(&["claude-line", uuid]));
                step.extra.keep("context_management", crate::log::compaction());
                step.extra.keep_node("compactMetadata", line.record.get("compactMetadata"));
                self.log.push(step, line.record.size(), out);
            }
        }
    }

    /// Takes a line that this run has had before.
    pub(super) fn repeat(&mut self, line: &Line<'_>, memory: &Memory, out: &mut Output<'_>) {
        let reply = Signs::of(line, memory).and_then(|signs| self.replies.of_repeat(&signs, memory));
        if let Some(step) = reply.and_then(|step| self.log.step(step, 0)) {
            usage::read(step, line.message.get("usage"), out);
        }
    }

    fn user(&mut self, line: &Line<'_>, copied: bool, out: &mut Output<'_>) {
        let content = line.message.get("content");
        let mut said = Vec::new();
        self.replies.heard.lines += 1;
        for block in content.items() {
            match block.get("type").as_str() {
                Some("tool_result") => self.result(block, line, out),
                _ => said.push(block),
            }
        }
        if said.is_empty() && !content.is_empty() && content.kind() == Kind::Array {
            return;
        }
        let message = if content.kind() == Kind::Array { content_of(&said) } else { content.into() };
        let by_harness = line.flag("isMeta") || line.flag("isCompactSummary") || is_by_harness(&message.text);
        self.replies.heard.prompts += u64::from(!by_harness && said.len() == content.len());
        self.say(message, by_harness, line, copied, out);
    }

    fn say(&mut self, message: Content, by_harness: bool, line: &Line<'_>, copied: bool, out: &mut Output<'_>) {
        let mut step = step(line, if by_harness { Speaker::System } else { Speaker::User }, copied, out);
        if by_harness {
            step.extra.keep("role", Json::of("user"));
        }
        if self.agent.is_some() && self.log.last_id() == 0 {
            self.log.run.links.names.extend(self.name_by_prompt(&message.text));
        }
        let opening = &message.text[..message.text.floor_char_boundary(16)];
        step.identity = line.uuid.map(|uuid| StepIdentity::of(&[uuid, opening]));
        step.message = message;
        self.log.push(step, line.record.size(), out);
    }

    fn result(&mut self, block: Node<'_>, line: &Line<'_>, out: &mut Output<'_>) {
        let [id, content, is_error] = block.pick(["tool_use_id", "content", "is_error"]);
        let mut result = ToolResult::new(Content::from(content));
        (result.tool_call_id, result.is_error) = (out.text(id), out.flag(is_error));
        let [agent, duration, total_duration] = line.tool_use_result.pick(["agentId", "durationMs", "totalDurationMs"]);
        if out.is_lossless() {
            result.extra.keep_node("toolUseResult", line.tool_use_result);
        }
        let mut step_id = None;
        if let Some((step, call)) = id.scalar().and_then(|id| self.log.call(id, 0)) {
            let measured = millis_between(self.started.remove(&call.tool_call_id), out.time(line.time));
            (step_id, call.duration_ms) =
                (Some(step), duration.or(total_duration).as_f64().or(measured).or(call.duration_ms));
            self.delegations.remove(&call.tool_call_id);
            let status = || Harness::ClaudeCode.tool_status(&call.function_name, &result.content.text);
            result.is_error = result.is_error.or_else(|| status().is_error);
        }
        if let (Some(agent), Some(session)) = (agent.scalar(), &self.log.run.session_id) {
            let link = Link::new(Target::Name(name(session, Some(agent))), Relation::Subagent);
            self.log.run.links.children.push(link.at(step_id, result.tool_call_id.clone()));
        }
        self.log.add_result(result, block, out);
    }

    fn reply(&mut self, line: &Line<'_>, copied: bool, memory: &mut Memory, out: &mut Output<'_>) {
        let [model, content, used, stop] = line.message.pick(["model", "content", "usage", "stop_reason"]);
        let signs = Signs::of(line, memory);
        let (known, replayed) = match signs.as_ref().map_or(Belonging::New, |signs| self.replies.place(signs, memory)) {
            Belonging::New => (None, false),
            Belonging::Part(step) => (Some(step), false),
            Belonging::Replay(step) => (Some(step), true),
        };
        let known = known.map(|step| (step, self.log.step(step, line.record.size()).is_some()));
        let step_id = known.filter(|(_, is_held)| *is_held).map_or(self.log.last_id() + 1, |(step, _)| step);
        let identity = signs.filter(|_| !replayed).map(|signs| self.replies.add(&signs, step_id, memory));
        let step_id = match known {
            Some((step_id, true)) => step_id,
            Some(_) if replayed => return,
            late => {
                if late.is_some() {
                    out.warn(line.record, "this reply began long before; its further blocks are kept as a copied step");
                }
                let index = self.log.run.index as u32;
                let key = identity.map(|identity| memory.hash(identity));
                let elsewhere = key.is_some_and(|key| *memory.replies.entry(key).or_insert(index) != index);
                let mut step = step(line, Speaker::Agent, copied || elsewhere || late.is_some(), out);
                let synthetic = model.as_str() == Some("<synthetic>") || line.flag("isApiErrorMessage");
                step.llm_call_count = Some(u64::from(!synthetic));
                step.model_name = out.text(model).filter(|_| !synthetic);
                step.identity = line.uuid.map(|id| StepIdentity::of(&["claude-reply", id]));
                step.extra.keep_node("message_id", line.message.get("id"));
                let [effort, agent_type] = line.record.pick(["effort", "attributionAgent"]);
                step.reasoning_effort = (!effort.is_blank()).then(|| effort.to_json());
                if !agent_type.is_blank() {
                    self.log.run.extra.set("agent_type", agent_type);
                }
                self.log.push(step, line.record.size(), out)
            }
        };
        let Some(step) = self.log.step(step_id, 0) else { return };
        step.identity = identity.or(step.identity);
        usage::read(step, used, out);
        if step.usage.is_empty() && step.llm_call_count != Some(0) {
            Lacking::only(Fact::Usage).report([("usage", used)], out);
        }
        // Early versions logged a price.
        if let Some((_, cost)) = line.others.iter().find(|(key, _)| *key == "costUSD") {
            step.usage.cost_usd = out.number(*cost);
        }
        if !stop.is_null()
            && step
                .metrics
                .get("stop_reason")
                .is_none_or(|known| known.as_json_text().trim_matches('"') != stop.scalar().unwrap_or_default())
        {
            step.metrics.set("stop_reason", stop);
        }
        if replayed {
            return;
        }
        append(&mut step.message.text, content.as_str().unwrap_or_default());
        for block in content.items() {
            self.block(step_id, block, line, memory, out);
        }
    }

    fn block(&mut self, step_id: i64, block: Node<'_>, line: &Line<'_>, memory: &mut Memory, out: &mut Output<'_>) {
        let [kind, text, thinking, id, name, input] = block.pick(["type", "text", "thinking", "id", "name", "input"]);
        let is_known = id.scalar().and_then(|id| self.log.call(id, 0)).is_some_and(|(step, _)| step == step_id);
        let Some(step) = self.log.step(step_id, 0) else { return };
        match kind.as_str() {
            Some("text") => append(&mut step.message.text, text.scalar().unwrap_or_default()),
            Some("thinking") if thinking.is_blank() => {}
            Some("thinking") => append(step.reasoning.get_or_insert_default(), thinking.scalar().unwrap_or_default()),
            Some("tool_use" | "server_tool_use" | "mcp_tool_use") if is_known => {}
            Some("tool_use" | "server_tool_use" | "mcp_tool_use") => {
                let id = out.text(id).unwrap_or_else(|| made_up_id(step_id, step.tool_calls.len()));
                if let (Some("Task" | "Agent"), Some(prompt)) = (name.as_str(), input.get("prompt").as_str()) {
                    let link = Link::new(Target::Index(self.log.run.index), Relation::Subagent)
                        .at(Some(step_id), Some(id.clone()));
                    if let Some(name) = self.name_by_prompt(prompt) {
                        let link =
                            Link::new(Target::Name(name), Relation::Subagent).at(Some(step_id), Some(id.clone()));
                        self.delegations.insert(id.clone(), link);
                    }
                    memory.tasks.entry(memory.hash(prompt)).or_default().push_back(link);
                }
                if let Some(time) = out.time(line.time) {
                    self.started.entry(id.clone()).or_insert(time);
                }
                let arguments = if input.exists() { input.to_json() } else { Json::EMPTY_OBJECT };
                self.log.add_call(step_id, ToolCall::new(id, out.text(name).unwrap_or_default(), arguments));
            }
            Some(kind) if kind.ends_with("_tool_result") => {
                let mut result = ToolResult::new(block.get("content"));
                result.tool_call_id = out.text(block.get("tool_use_id"));
                self.log.add_result(result, block, out);
            }
            Some("redacted_thinking") if !out.is_lossless() => {}
            _ => {
                step.extra.keep_node("block", block);
                // A compaction's block holds the summary, which is no part of the reply.
                if kind.as_str() != Some("compaction") {
                    unread::report_part(block, out);
                }
            }
        }
    }
}

fn step(line: &Line<'_>, source: Speaker, copied: bool, out: &mut Output<'_>) -> Step {
    let mut step = Step::new(source, Content::default());
    (step.timestamp, step.is_copied) = (out.time(line.time), copied);
    // These two make the tree in which rewinds leave dead branches.
    let [uuid, parent] = line.record.pick(["uuid", "parentUuid"]);
    step.extra.keep_node("uuid", uuid);
    step.extra.keep_node("parentUuid", parent);
    if step.timestamp.is_none() {
        step.extra.keep_node("timestamp", line.time);
    }
    for (key, value) in line.others.iter().filter(|(_, value)| out.is_lossless() || value.as_bool() == Some(true)) {
        step.extra.keep_node(key, *value);
    }
    step
}
