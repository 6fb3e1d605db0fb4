//! Turns the records of one Gemini CLI session into steps.
//!
//! A reply is written again, whole, each time it gains tokens, calls or results. `$patch` and `$rewindTo` edit the
//! history that the model is sent next. They are not applied, since what they remove was still said and paid for.

use std::collections::{HashMap, HashSet};

use pchronicle_core::bundle::harness::{self, Harness};
use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::{Content, Link, Relation, Speaker, Step, StepIdentity, Target, ToolCall};

use super::is_header;
use super::tool_call::{is_media, result_of_entry, result_of_response};
use crate::calls::{answer, arguments, list, made_up_id};
use crate::log::{Log, append, compaction, millis_between, read_usage, set_counts};
use crate::state_folder::components;
use crate::unread::{Fact, Lacking};

/// What Gemini CLI has the model say to a compression's summary, which may itself be any text.
const AFTER_SUMMARY: &str = "Got it. Thanks for the additional context!";

pub(super) struct Session {
    log: Log,
    /// The step of each message, by its id, or 0 if it made none.
    messages: HashMap<StepIdentity, i64>,
    prompts: HashSet<StepIdentity>,
    /// The steps since the last reply that repeat a prompt. They are copies if the history is being written again.
    repeats: Vec<i64>,
    has_conversation: bool,
}

impl Session {
    pub(super) fn new(out: &mut Output<'_>) -> Self {
        let mut log = Log::new(out);
        log.run.agent.name = Some(Harness::GeminiCli.name().to_owned());
        Self { log, messages: HashMap::new(), prompts: HashSet::new(), repeats: Vec::new(), has_conversation: false }
    }

    pub(super) fn is_other_than(&self, id: Node<'_>) -> bool {
        self.log.run.session_id.as_deref().is_some_and(|own| Some(own) != id.scalar())
    }

    pub(super) fn record(&mut self, record: Node<'_>, out: &mut Output<'_>) {
        let [id, set, patch, rewind] = record.pick(["id", "$set", "$patch", "$rewindTo"]);
        if rewind.exists() {
            self.log.event("$rewindTo", record, true);
        } else if patch.exists() {
            if !patch.get("removeIds").is_blank() {
                self.mark_repeats();
            }
            self.log.event("$patch", record, out.is_lossless());
        } else if set.exists() {
            self.metadata(set, out);
        } else if is_header(record) {
            self.metadata(record, out);
        } else if id.exists() {
            self.message(record, out);
        } else {
            out.error(record, "not a Gemini CLI record: it has no `id`; skipped");
        }
    }

    fn metadata(&mut self, fields: Node<'_>, out: &mut Output<'_>) {
        let run = &mut self.log.run;
        let keys = ["sessionId", "startTime", "messages", "lastUpdated"];
        let [id, start, messages, _] = fields.split(keys, |key, value| run.extra.set(key, value));
        run.started_at = run.started_at.or_else(|| out.time(start));
        if run.session_id.is_none() {
            run.session_id = out.text(id);
            run.trajectory_id.clone_from(&run.session_id);
            run.links.names.extend(run.session_id.clone());
        }
        // A subagent's log lies in a folder that is named for its parent.
        if fields.get("kind").as_str() == Some("subagent")
            && let [.., "chats", parent, _] = components(out.source_name())[..]
        {
            run.links.parent = Some(Link::new(Target::Name(parent.to_owned()), Relation::Subagent));
        }
        let is_rewrite = !self.messages.is_empty() && !messages.is_empty();
        messages.items().for_each(|message| self.message(message, out));
        if is_rewrite {
            self.mark_repeats();
        }
    }

    fn mark_repeats(&mut self) {
        for id in std::mem::take(&mut self.repeats) {
            if let Some(step) = self.log.step(id, 0) {
                step.is_copied = true;
            }
        }
    }

    fn message(&mut self, message: Node<'_>, out: &mut Output<'_>) {
        let [id, kind] = message.pick(["id", "type"]);
        let Some(kind) = kind.as_str() else {
            return out.error(message, "not a Gemini CLI message: it has no `type`; skipped");
        };
        let key = id.scalar().map(|id| StepIdentity::of(&[id]));
        let step = match (key.and_then(|key| self.messages.get(&key).copied()), kind) {
            (Some(step), _) => step,
            (None, "gemini") => self.begin_reply(message, out),
            (None, "user") => self.user(message, out),
            (None, "info" | "warning" | "error") => {
                let mut step = step(Speaker::System, content(message.get("content")), message, out);
                step.extra.keep("type", Json::of(kind));
                self.log.push(step, message.size(), out)
            }
            (None, _) => return self.log.unknown(kind, message, true, out),
        };
        self.messages.extend(key.map(|key| (key, step)));
        if kind == "gemini" {
            self.update_reply(step, message, out);
        }
    }

    fn user(&mut self, message: Node<'_>, out: &mut Output<'_>) -> i64 {
        let [parts, shown] = message.pick(["content", "displayContent"]);
        let responses = parts.items().map(|part| part.get("functionResponse")).filter(|response| response.exists());
        let mut has_results = false;
        for response in responses {
            has_results = true;
            let call = response.get("id").scalar().and_then(|id| self.log.call(id, 0));
            if let Some((_, call)) = call.filter(|(_, call)| call.results.is_empty()) {
                let result = result_of_response(call, response);
                answer(&mut call.results, result);
            }
        }
        let mut said = content(parts);
        if has_results && said.text.is_empty() {
            return 0;
        }
        let typed = harness::prompt(&said.text).map(str::to_owned);
        let is_typed = match typed {
            // Beside results, a person's words come only in the wrapper for what is typed during a turn.
            Some(typed) if has_results || said.text.contains("<user_input>") => {
                let is_wrapped = typed != said.text;
                said = typed.into();
                is_wrapped || !has_results
            }
            Some(_) => true,
            None => said.text.is_empty(),
        };
        let is_repeat = !self.prompts.insert(StepIdentity::of(&[&said.text]));
        let mut step = step(if is_typed { Speaker::User } else { Speaker::System }, said, message, out);
        if !is_typed {
            step.extra.keep("role", Json::of("user"));
        } else if !std::mem::replace(&mut self.has_conversation, true) && !shown.is_blank() {
            // The content is what `@file` or a custom command expanded to.
            self.log.run.task = Some(content(shown).text);
        }
        step.extra.keep_node("displayContent", shown);
        let id = self.log.push(step, message.size(), out);
        self.repeats.extend(is_repeat.then_some(id));
        id
    }

    fn begin_reply(&mut self, message: Node<'_>, out: &mut Output<'_>) -> i64 {
        let [parts, model, tokens] = message.pick(["content", "model", "tokens"]);
        let mut step = step(Speaker::Agent, Content::default(), message, out);
        // After a compression, the history that is kept is written again under new ids, and with no model.
        step.is_copied = parts.kind() == Kind::Array && model.is_null() && tokens.is_null();
        step.llm_call_count = Some(u64::from(!step.is_copied));
        if step.is_copied {
            self.mark_repeats();
            if content(parts).text == AFTER_SUMMARY
                && let Some(summary) = self.log.since_reply().next()
            {
                (summary.source, summary.is_copied) = (Speaker::System, false);
                summary.extra.set("role", Json::of("user"));
                summary.extra.set("context_management", compaction());
            }
        }
        self.repeats.clear();
        self.has_conversation = true;
        self.log.push(step, message.size(), out)
    }

    fn update_reply(&mut self, id: i64, message: Node<'_>, out: &mut Output<'_>) {
        let [parts, model, tokens, thoughts, calls] =
            message.pick(["content", "model", "tokens", "thoughts", "toolCalls"]);
        let Some(step) = self.log.step(id, 0).filter(|step| step.source == Speaker::Agent) else { return };
        if step.message.is_empty() {
            step.message = content(parts);
        }
        step.model_name = step.model_name.take().or_else(|| out.text(model));
        if step.reasoning.is_none() {
            let texts = thoughts.items().flat_map(|thought| thought.pick(["subject", "description"]));
            let texts = texts.filter_map(Node::as_str).filter(|text| !text.is_empty());
            texts.for_each(|text| append(step.reasoning.get_or_insert_default(), text));
        }
        if step.usage.is_empty() {
            let keys = ["input", "tool", "cached", "output", "thoughts"];
            let usage = read_usage(tokens, keys, out).usage().unwrap_or_default();
            set_counts(step, usage);
            step.metrics.keep_some("thoughts", usage.reasoning_tokens);
        }
        if step.usage.is_empty() {
            Lacking::only(Fact::Usage)
                .report(message.entries().filter(|(key, _)| !matches!(*key, "content" | "toolCalls")), out);
        }
        for (index, entry) in list(calls, out).enumerate() {
            self.call(id, index, entry, out);
        }
    }

    fn call(&mut self, step_id: i64, index: usize, entry: Node<'_>, out: &mut Output<'_>) {
        let [id, name, given, time, agent] = entry.pick(["id", "name", "args", "timestamp", "agentId"]);
        let id = out.text(id).unwrap_or_else(|| made_up_id(step_id, index));
        if self.log.call(&id, 0).is_none_or(|(step, _)| step != step_id) {
            self.log.add_call(step_id, ToolCall::new(&id, out.text(name).unwrap_or_default(), arguments(given)));
        }
        let began = self.log.step(step_id, 0).and_then(|step| step.timestamp);
        let Some((_, call)) = self.log.call(&id, 0).filter(|(_, call)| call.duration_ms.is_none()) else { return };
        let Some(result) = result_of_entry(call, entry) else { return };
        let is_first = call.results.is_empty();
        call.results = vec![result];
        call.duration_ms = millis_between(began, out.time(time));
        if is_first {
            self.log.step(step_id, entry.size());
        }
        if let Some(agent) = agent.as_str() {
            let link = Link::new(Target::Name(agent.to_owned()), Relation::Subagent);
            self.log.run.links.children.push(link.at(Some(step_id), Some(id)));
        }
    }

    pub(super) fn finish(self, out: &mut Output<'_>) {
        // Gemini CLI writes its own context as soon as it starts.
        if self.has_conversation || self.log.has_handed_out() {
            self.log.finish(out);
            out.end_group();
        }
    }
}

fn step(source: Speaker, said: Content, message: Node<'_>, out: &mut Output<'_>) -> Step {
    let [id, time] = message.pick(["id", "timestamp"]);
    let mut step = Step::new(source, said);
    step.timestamp = out.time(time);
    if step.timestamp.is_none() {
        step.extra.keep_node("timestamp", time);
    }
    // Resuming a log of the earlier form copies it to a new file. The opening context has one id in all sessions.
    let ids = id.scalar().zip(time.scalar()).filter(|_| source != Speaker::System);
    step.identity = ids.map(|(id, time)| StepIdentity::of(&["gemini-message", id, time]));
    step.extra.keep_node("id", id);
    step
}

/// What a string, a part or a list of parts says, without thoughts, calls and responses.
fn content(node: Node<'_>) -> Content {
    let mut said = Content::default();
    let mut has_media = false;
    for part in node.items().chain((node.kind() != Kind::Array).then_some(node)) {
        has_media |= is_media(part);
        if part.get("thought").as_bool() != Some(true) {
            append(&mut said.text, part.get("text").or(part).scalar().unwrap_or_default());
        }
    }
    said.structured = has_media.then(|| node.to_json());
    said
}
