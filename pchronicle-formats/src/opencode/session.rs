//! Turns one opencode session into a run.

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::Output;
use pchronicle_core::json::{Fields, Json, Node};
use pchronicle_core::model::{Content, Link, Relation, Speaker, Step, StepIdentity, Target, Timestamp};

use super::reply;
use crate::log::{Log, append, compaction};

pub(super) struct Session {
    log: Log,
    /// No message has been read yet.
    is_new: bool,
}

impl Session {
    pub(super) fn new(id: Node<'_>, out: &mut Output<'_>) -> Self {
        let mut log = Log::new(out);
        log.run.agent.name = Some(Harness::Opencode.name().to_owned());
        log.run.session_id = out.text(id);
        log.run.trajectory_id.clone_from(&log.run.session_id);
        log.run.links.names.extend(log.run.session_id.clone());
        Self { log, is_new: true }
    }

    pub(super) fn has_id(&self, id: Node<'_>) -> bool {
        self.log.run.session_id.as_deref() == id.scalar()
    }

    pub(super) fn describe(&mut self, info: Node<'_>, out: &mut Output<'_>) {
        let run = &mut self.log.run;
        let keys = ["parentID", "version", "time", "id"];
        let [parent, version, time, _] = info.split(keys, |key, value| run.extra.keep_node(key, value));
        run.links.parent = out.text(parent).map(|id| Link::new(Target::Name(id), Relation::Subagent));
        (run.agent.version, run.started_at) = (out.text(version), out.time(time.get("created")));
    }

    pub(super) fn message(&mut self, message: Node<'_>, out: &mut Output<'_>) {
        let [info, parts] = message.pick(["info", "parts"]);
        let [role, agent, error, finish] = info.pick(["role", "agent", "error", "finish"]);
        if std::mem::take(&mut self.is_new) {
            match self.log.run.links.parent {
                Some(_) => self.log.run.extra.keep_node("agent_type", agent),
                None => self.note_origin(out.time(info.get("time").get("created"))),
            }
        }
        let outcome = match role.as_str() {
            Some("user") => {
                self.user(info, parts, out);
                None
            }
            Some("assistant") => {
                reply::read(&mut self.log, info, parts, out);
                match error.get("name").as_str() {
                    Some("MessageAbortedError") => Some("aborted"),
                    Some(_) => Some("error"),
                    None => (finish.as_str() == Some("stop")).then_some("completed"),
                }
            }
            Some(role) => return self.log.unknown(role, message, true, out),
            None => return out.error(message, "the message has no `info.role`; skipped"),
        };
        self.log.run.outcome = outcome.map(str::to_owned);
    }

    /// A fork does not name the session that it copies. It shows by a first message that is older than itself.
    fn note_origin(&mut self, first_message: Option<Timestamp>) {
        let (run, Some(first_message)) = (&mut self.log.run, first_message) else { return };
        let name = format!("opencode/{first_message}");
        match run.started_at.is_some_and(|created| first_message < created) {
            true => run.links.parent = Some(Link::new(Target::Name(name), Relation::Fork)),
            false => run.links.names.push(name),
        }
    }

    /// One message holds what was typed and what opencode adds to it, such as the files that were mentioned.
    fn user(&mut self, info: Node<'_>, parts: Node<'_>, out: &mut Output<'_>) {
        let (mut typed, mut added) =
            (Step::new(Speaker::User, Content::default()), Step::new(Speaker::System, Content::default()));
        let (mut attached, mut is_compaction) = (Vec::new(), false);
        for part in parts.items() {
            let [kind, text, prompt, synthetic] = part.pick(["type", "text", "prompt", "synthetic"]);
            match kind.as_str() {
                Some("text" | "subtask") => {
                    let step = if synthetic.as_bool() == Some(true) { &mut added } else { &mut typed };
                    append(&mut step.message.text, text.or(prompt).scalar().unwrap_or_default());
                }
                Some("compaction") => is_compaction = true,
                _ => {
                    reply::report_unknown(part, out);
                    let mut fields = Fields::from(part);
                    // A file's `url` may hold all its bytes.
                    if !out.is_lossless() {
                        fields.remove("url");
                    }
                    attached.push(fields.into());
                }
            }
        }
        added.extra.keep("role", Json::of("user"));
        if is_compaction {
            added.extra.keep("context_management", compaction());
        }
        if !attached.is_empty() {
            typed.extra.keep("parts", Json::array(&attached));
        }
        typed.system_prompt = Some(Content::from(info.get("system"))).filter(|text| !text.is_empty());
        let created = info.get("time").get("created");
        let time = out.time(created);
        for (mut step, is_due) in [(typed, !attached.is_empty()), (added, is_compaction)] {
            if is_due || !step.message.is_empty() {
                step.timestamp = time;
                // A fork gives its copies new ids, and leaves their times.
                step.identity =
                    created.scalar().map(|time| StepIdentity::of(&["opencode-prompt", time, &step.message.text]));
                step.extra.keep_node("id", info.get("id"));
                self.log.push(step, parts.size(), out);
            }
        }
    }

    pub(super) fn finish(self, out: &mut Output<'_>) {
        if self.log.last_id() > 0 {
            self.log.finish(out);
        }
    }
}
