//! From the lines of one thread to its steps.

mod events;
mod items;
mod repeats;
mod scripts;

use std::collections::HashSet;

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Fields, Json, Node};
use pchronicle_core::model::{Content, CopyScope, Link, Relation, Speaker, Step, StepIdentity, Target, Timestamp};

use self::repeats::Repeats;
use self::scripts::Scripts;
use super::is_bare_header;
use super::usage::{Meter, Tokens};
use crate::log::{Log, compaction};

/// A turn id of this length is taken to be unique among all threads.
const UNIQUE_ID_LENGTH: usize = 32;

/// Where an agent step got its tokens.
#[derive(Clone, Copy, PartialEq)]
enum Billed {
    Count,
    Record,
}

/// The line that is being read.
#[derive(Clone, Copy)]
struct Line<'a> {
    record: Node<'a>,
    time: Node<'a>,
    payload: Node<'a>,
}

pub(super) struct Thread {
    log: Log,
    lines: u64,
    has_envelope: bool,
    /// Lines below this ordinal are the parent's.
    own_from: Option<u64>,
    copying: bool,
    /// The thread opens with another's history.
    inherits: bool,
    ancestors: HashSet<String>,
    instructions: Option<Content>,
    model: Option<String>,
    effort: Option<Json>,
    /// The turn's id, and how many replies it has had.
    turn: Option<(String, u64)>,
    /// The file may begin within this turn, so the places of its replies are not known.
    is_cut: bool,
    has_identities: bool,
    /// The reply that further items join.
    open: Option<i64>,
    /// The turn's latest reply, once it is closed.
    closed: Option<(i64, Option<Billed>)>,
    /// The last step that a person is known to have typed.
    typed: i64,
    meter: Meter,
    /// The total of a usage record whose count has not come yet.
    uncounted: Option<u64>,
    replied_at: Option<Timestamp>,
    responses: HashSet<StepIdentity>,
    scripts: Scripts,
    repeats: Repeats,
}

impl Thread {
    pub(super) fn new(out: &mut Output<'_>) -> Self {
        let mut log = Log::new(out);
        log.run.agent.name = Some(Harness::Codex.name().to_owned());
        Self {
            log,
            lines: 0,
            has_envelope: true,
            own_from: None,
            copying: false,
            inherits: false,
            ancestors: HashSet::new(),
            instructions: None,
            model: None,
            effort: None,
            turn: None,
            is_cut: false,
            has_identities: false,
            open: None,
            closed: None,
            typed: 0,
            meter: Meter::default(),
            uncounted: None,
            replied_at: None,
            responses: HashSet::new(),
            scripts: Scripts::default(),
            repeats: Repeats::default(),
        }
    }

    /// Whether this header opens another rollout, as when files were concatenated. An ancestor's
    /// header in a fork first comes before any step, or is one that the fork has announced, and is never
    /// older than a reply before it.
    fn is_followed_by(&self, header: Node<'_>, time: Node<'_>, out: &mut Output<'_>) -> bool {
        let (run, id) = (&self.log.run, header.get("id").scalar());
        let announced = run
            .links
            .parent
            .as_ref()
            .is_some_and(|link| matches!(&link.target, Target::Name(name) if Some(name.as_str()) == id));
        let mut is_older = || self.replied_at.is_some_and(|reply| out.time(time).is_some_and(|time| time < reply));
        let related = self.copying || ((announced || id.is_some_and(|id| self.ancestors.contains(id))) && !is_older());
        self.log.last_id() > 0 && !related && run.trajectory_id.is_some() && id != run.trajectory_id.as_deref()
    }

    pub(super) fn line(&mut self, record: Node<'_>, out: &mut Output<'_>) {
        let [time, kind, payload, ordinal] = record.pick(["timestamp", "type", "payload", "ordinal"]);
        let header = match kind.as_str() {
            Some(kind) => (kind == "session_meta").then_some(payload),
            None => is_bare_header(record).then_some(record),
        };
        let is_repeat = self.repeats.goes_on_with(time.as_str(), record.size());
        if !is_repeat && header.is_some_and(|header| self.is_followed_by(header, time, out)) {
            let next = Self::new(out);
            std::mem::replace(self, next).finish(out);
            out.end_group();
        }
        if payload.exists() && self.repeats.has(time.as_str(), record.size()) {
            return;
        }
        let ordinal = ordinal.as_i64().map_or(self.lines, |ordinal| ordinal as u64);
        self.lines += 1;
        let copying = self.own_from.is_some_and(|own| ordinal < own);
        if std::mem::replace(&mut self.copying, copying) != copying {
            (self.open, self.closed) = (None, None);
        }
        let line = Line { record, time, payload };
        match kind.as_str() {
            None if is_bare_header(record) => {
                self.has_envelope = false;
                self.header(Line { payload: record, ..line }, out);
            }
            None if record.get("record_type").exists() => self.log.event("state", record, false),
            None => out.error(record, "not a Codex record: it has no `type`; skipped"),
            Some(_) if !payload.exists() => {
                self.has_envelope &= self.lines > 2 || self.log.run.trajectory_id.is_some();
                self.item(Line { payload: record, ..line }, out);
            }
            Some("response_item") => self.item(line, out),
            Some("event_msg") => self.event(line, out),
            Some("session_meta") => self.header(line, out),
            Some("turn_context") => {
                let [turn, model, effort] = payload.pick(["turn_id", "model", "effort"]);
                if model.as_str() != self.model.as_deref() {
                    self.model = out.text(model).or(self.model.take());
                }
                self.effort = (!effort.is_null()).then(|| effort.to_json());
                self.enter_turn(turn, true);
                self.log.event("turn_context", record, out.is_lossless());
            }
            Some("token_usage_record") => {
                let fresh =
                    payload.get("response_id").scalar().is_none_or(|id| self.responses.insert(StepIdentity::of(&[id])));
                if let Some(tokens) = Tokens::read(payload.get("usage"), out).filter(|_| fresh) {
                    self.bill(tokens, Billed::Record, line, out);
                }
            }
            Some("compacted") => {
                let mut step = Step::new(Speaker::System, payload.get("message"));
                step.extra.keep("context_management", compaction());
                self.say(step, line, out);
            }
            Some(kind @ ("world_state" | "inter_agent_communication_metadata")) => {
                self.log.event(kind, record, out.is_lossless());
            }
            Some(kind) => self.log.unknown(kind, record, false, out),
        }
    }

    fn header(&mut self, line: Line<'_>, out: &mut Output<'_>) {
        let (run, mut extra) = (&mut self.log.run, Fields::new());
        let keys =
            ["id", "session_id", "timestamp", "cli_version", "base_instructions", "instructions", "dynamic_tools"];
        let [id, session, time, version, base, old_base, tools] =
            line.payload.split(keys, |key, value| extra.keep_node(key, value));
        if run.trajectory_id.is_some() {
            if let Some(other) = id.scalar().filter(|id| Some(*id) != run.trajectory_id.as_deref()) {
                self.inherits = true;
                self.ancestors.insert(other.to_owned());
                run.links.parent.get_or_insert_with(|| Link::new(Target::Name(other.to_owned()), Relation::Fork));
            }
            return self.log.event("session_meta", line.record, out.is_lossless());
        }
        run.trajectory_id = out.text(id);
        run.session_id = out.text(session).or_else(|| run.trajectory_id.clone());
        run.links.names.extend(run.trajectory_id.clone());
        (run.started_at, run.agent.version) = (out.time(time.or(line.time)), out.text(version));
        self.log.tools.define(tools);
        extra.keep_node("agent_type", line.payload.get("agent_role"));
        run.extra = extra;
        self.instructions =
            Some(Content::from(if base.as_str().is_some() { base } else { base.get("text").or(old_base) }))
                .filter(|text| !text.is_empty());

        let [source, forked, base, own_from] =
            line.payload.pick(["source", "forked_from_id", "history_base", "subagent_history_start_ordinal"]);
        let spawner =
            source.get("subagent").get("thread_spawn").get("parent_thread_id").or(line.payload.get("parent_thread_id"));
        let parents =
            [(spawner, Relation::Subagent), (forked, Relation::Fork), (base.get("thread_id"), Relation::Continuation)];
        run.links.parent =
            parents.into_iter().find_map(|(id, relation)| Some(Link::new(Target::Name(out.text(id)?), relation)));
        self.own_from = out.count(own_from);
        self.inherits = !forked.is_blank();
    }

    /// `late` says that the prompt of this turn may have come before its id.
    fn enter_turn(&mut self, id: Node<'_>, late: bool) {
        let Some(id) = id.scalar().filter(|id| self.turn.as_ref().is_none_or(|(turn, _)| turn != id)) else { return };
        self.is_cut = late && self.turn.is_none() && self.log.run.trajectory_id.is_none();
        (self.turn, self.open, self.closed) = (Some((id.to_owned(), 0)), None, None);
        if late {
            self.log.since_reply().for_each(|step| step.identity = None);
        }
    }

    /// What a step has in common with its copy in a fork: its turn, and its place or text in it.
    fn identity(&mut self, role: Speaker, within: &str) -> Option<StepIdentity> {
        let (turn, _) = self.turn.as_ref().filter(|_| !self.is_cut)?;
        let unique = turn.len() >= UNIQUE_ID_LENGTH;
        if !std::mem::replace(&mut self.has_identities, true) && !unique {
            self.log.run.links.copy_scope = CopyScope::Family;
        }
        // A subagent that starts afresh may well count its turns as its parent does.
        let fresh = !unique
            && !self.inherits
            && self.log.run.links.parent.as_ref().is_some_and(|link| link.relation == Relation::Subagent);
        let salt = self.log.run.trajectory_id.as_deref().filter(|_| fresh);
        Some(StepIdentity::of(&[role.as_str(), turn, within, salt.unwrap_or_default()]))
    }

    fn push(&mut self, mut step: Step, line: Line<'_>, out: &mut Output<'_>) -> i64 {
        step.timestamp = out.time(line.time);
        if step.timestamp.is_none() {
            step.extra.keep_node("timestamp", line.time);
        }
        if step.source == Speaker::Agent {
            self.replied_at = step.timestamp;
        }
        (step.is_copied, step.system_prompt) = (self.copying, self.instructions.take());
        self.log.push(step, line.record.size(), out)
    }

    /// Adds a step that is not the model's, which ends any reply.
    fn say(&mut self, mut step: Step, line: Line<'_>, out: &mut Output<'_>) {
        if let Some(open) = self.open.take() {
            self.closed = Some((open, None));
        }
        step.identity = self.identity(Speaker::User, &step.message.text[..step.message.text.floor_char_boundary(64)]);
        self.push(step, line, out);
    }

    /// The open reply, or a new one.
    fn reply(&mut self, line: Line<'_>, out: &mut Output<'_>) -> i64 {
        if let Some(open) =
            self.open.filter(|open| !self.log.is_full() && self.log.step(*open, line.record.size()).is_some())
        {
            return open;
        }
        let mut step = Step::new(Speaker::Agent, Content::default());
        (step.model_name, step.reasoning_effort) = (self.model.clone(), self.effort.clone());
        if let Some((_, replies)) = &mut self.turn {
            *replies += 1;
            let place = replies.to_string();
            step.identity = self.identity(Speaker::Agent, &place);
        }
        self.closed = None;
        let id = self.push(step, line, out);
        *self.open.insert(id)
    }

    fn bill(&mut self, tokens: Tokens, by: Billed, line: Line<'_>, out: &mut Output<'_>) {
        if !tokens.is_a_call() || (by == Billed::Count && self.uncounted.take() == Some(tokens.total())) {
            return;
        }
        // A turn opens by repeating the last count, which a piece of a rollout has not seen.
        let is_piece = self.log.run.trajectory_id.is_none();
        if by == Billed::Count && is_piece && !self.is_cut && matches!(self.turn, Some((_, 0))) {
            return;
        }
        if by == Billed::Record && !matches!((self.open, self.closed), (None, Some((_, Some(Billed::Count))))) {
            self.uncounted = Some(tokens.total());
        }
        let id = match (self.open, self.closed) {
            // Recent versions report one call both ways. The record is the better one.
            (None, Some((_, Some(Billed::Record)))) if by == Billed::Count => return,
            (None, Some((id, Some(Billed::Count)))) if by == Billed::Record => id,
            (None, Some((id, None))) if self.log.step(id, 0).is_some() => id,
            _ => self.reply(line, out),
        };
        (self.open, self.closed) = (None, Some((id, Some(by))));
        let Some(step) = self.log.step(id, 0) else { return };
        tokens.apply(step);
        step.extra.keep_node("response_id", line.payload.get("response_id"));
        if self.turn.is_none() {
            // With no turn id, a copy is known by its content, and only among relatives.
            let call = step.tool_calls.first().map_or("", |call| &call.tool_call_id);
            step.identity = Some(StepIdentity::of(&[&step.message.text, call, Json::of(&step.usage).as_json_text()]));
            if !std::mem::replace(&mut self.has_identities, true) {
                self.log.run.links.copy_scope = CopyScope::Family;
            }
        }
    }

    fn spawn(&mut self, child: String, step: Option<i64>, call: Option<String>) {
        let link = Link::new(Target::Name(child), Relation::Subagent).at(step, call);
        if !self.copying && self.log.run.links.children.last() != Some(&link) {
            self.log.run.links.children.push(link);
        }
    }

    pub(super) fn finish(mut self, out: &mut Output<'_>) {
        if self.log.last_id() == 0 && self.log.run.trajectory_id.is_none() {
            return;
        }
        if self.repeats.lines > 0 {
            let message = format_args!("{} lines repeat earlier ones; each counts once", self.repeats.lines);
            out.report_line(Severity::Info, None, message);
        }
        self.scripts.end_turn(&mut self.log);
        self.log.run.extra.keep_some("instructions", self.instructions.map(|text| text.text));
        self.log.run.agent.model_name = self.model.filter(|_| self.log.last_id() == 0);
        self.log.finish(out);
    }
}
