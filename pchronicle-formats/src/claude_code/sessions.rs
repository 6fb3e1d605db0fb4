//! Which run each line of a file belongs to, and how those runs are related.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hash, RandomState};

use pchronicle_core::bundle::harness::Harness;
use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Json, Kind};
use pchronicle_core::model::{Content, Link, Relation, Target};

use super::Line;
use super::bookkeeping::note;
use super::conversation::{self, Conversation};
use crate::log::Log;

/// After this much text, runs that got no line of it hand out what they hold.
const SWEEP_BYTES: usize = 8 << 20;
/// How many records that precede every run are kept for the first one.
const MAX_EARLY: usize = 4096;

/// What is remembered across the runs of one file. Ids are held as hashes, to keep a large log small.
#[derive(Default)]
pub(super) struct Memory {
    hasher: RandomState,
    /// The run that last had each line, and its latest step then.
    lines: HashMap<u64, (u32, u32)>,
    /// The run that first had each reply.
    pub(super) replies: HashMap<u64, u32>,
    /// `Task` calls whose inline subagent has not begun, by a hash of the prompt.
    pub(super) tasks: HashMap<u64, VecDeque<Link>>,
}

impl Memory {
    pub(super) fn hash(&self, id: impl Hash) -> u64 {
        self.hasher.hash_one(id)
    }
}

#[derive(Default)]
pub(super) struct Sessions {
    runs: Vec<Conversation>,
    by_name: HashMap<String, usize>,
    memory: Memory,
    current: Option<usize>,
    last_inline: Option<usize>,
    early: Vec<Json>,
    repeated: u64,
    unswept: usize,
    /// Runs that may hold steps, and whether each got a line since the last sweep.
    active: HashMap<usize, bool>,
}

impl Sessions {
    pub(super) fn line(&mut self, line: &Line<'_>, out: &mut Output<'_>) {
        let Some(kind) = line.kind else {
            return out.error(line.record, "not a Claude Code record: it has no `type`; skipped");
        };
        let speaks = match kind {
            "user" | "assistant" if line.message.kind() != Kind::Object => {
                out.warn(line.record, "the record has no `message` object; it is kept as an event");
                return self.event("malformed", line, out);
            }
            "user" | "assistant" => true,
            _ => conversation::is_step(line),
        };
        let at = match kind {
            _ if !speaks => None,
            // It starts no run, so that runs keep the positions, and so the labels, that they have in stored Datasets.
            "attachment" => self.known_run(line),
            _ => Some(self.run_of(line, out)),
        };
        let Some(at) = at else { return self.event(kind, line, out) };
        let uuid = line.uuid.map(|uuid| self.memory.hash(uuid));
        let earlier = uuid.and_then(|uuid| self.memory.lines.get(&uuid).copied());
        // Resuming writes old lines again. Only a reply's usage can have news.
        if earlier.is_some_and(|(run, _)| run as usize == at) {
            self.repeated += 1;
            return self.runs[at].repeat(line, &self.memory, out);
        }
        if let Some((run, step)) = earlier {
            self.branch(at, run as usize, step, Relation::Fork);
        } else if let Some(&(run, step)) = line
            .parent
            .filter(|_| self.runs[at].log.last_id() == 0)
            .and_then(|parent| self.memory.lines.get(&self.memory.hash(parent)))
        {
            self.branch(at, run as usize, step, Relation::Continuation);
        }
        self.runs[at].line(line, earlier.is_some(), &mut self.memory, out);
        self.memory.lines.extend(uuid.map(|uuid| (uuid, (at as u32, self.runs[at].log.last_id() as u32))));
        if self.current.replace(at) != Some(at) {
            self.active.insert(at, true);
        }
        self.sweep(line.record.size(), at, out);
    }

    /// Links a session to an earlier one of the same file, whose history it copies or goes on from.
    fn branch(&mut self, at: usize, from: usize, step: u32, relation: Relation) {
        let target = Target::Index(self.runs[from].log.run.index);
        let parent = &mut self.runs[at].log.run.links.parent;
        if at != from && parent.as_ref().is_none_or(|link| link.target == target && link.relation == relation) {
            *parent = Some(Link::new(target, relation).at(Some(step.into()), None));
        }
    }

    fn sweep(&mut self, bytes: usize, current: usize, out: &mut Output<'_>) {
        self.unswept += bytes;
        if self.unswept > SWEEP_BYTES {
            self.unswept = 0;
            self.active.insert(current, true);
            let mut idle: Vec<_> =
                self.active.extract_if(|_, touched| !std::mem::take(touched)).map(|(at, _)| at).collect();
            idle.sort_unstable();
            idle.into_iter().for_each(|at| self.runs[at].log.release(0, out));
        }
    }

    fn event(&mut self, kind: &str, line: &Line<'_>, out: &mut Output<'_>) {
        let chained = line.parent.and_then(|parent| self.memory.lines.get(&self.memory.hash(parent)).copied());
        if let (Some(uuid), Some(place)) = (line.uuid, chained) {
            self.memory.lines.entry(self.memory.hash(uuid)).or_insert(place);
        }
        match self.known_run(line).or(self.current) {
            Some(at) => note(&mut self.runs[at], kind, line, out),
            None if self.early.len() < MAX_EARLY => self.early.push(line.record.to_json()),
            None => out.warn(line.record, "too many records come before the first message; this one is not kept"),
        }
    }

    /// The run that a record other than a message names, or whose inline chain it goes on.
    fn known_run(&self, line: &Line<'_>) -> Option<usize> {
        let chained = line.parent.and_then(|parent| self.memory.lines.get(&self.memory.hash(parent)));
        let inline = chained.filter(|_| line.sidechain == Some(true)).map(|(run, _)| *run as usize);
        inline.or_else(|| self.by_name.get(&name(line.session?, line.agent)).copied())
    }

    fn run_of(&mut self, line: &Line<'_>, out: &mut Output<'_>) -> usize {
        let current = self.current.map(|at| &self.runs[at]);
        let agent = line.agent.filter(|_| line.sidechain != Some(false));
        if line.sidechain == Some(true) && agent.is_none() {
            return self.inline_run(line, out);
        }
        let session = line.session.or_else(|| current?.log.run.session_id.as_deref());
        if let (Some(at), Some(current)) = (self.current, current)
            && !current.is_inline
            && (current.log.run.session_id.as_deref(), current.agent.as_deref()) == (session, agent)
        {
            return at;
        }
        let session = session.map(str::to_owned);
        let name = name(session.as_deref().unwrap_or_default(), agent);
        if let Some(&at) = self.by_name.get(&name) {
            return at;
        }
        let at = self.start(line, out);
        self.by_name.insert(name.clone(), at);
        self.runs[at].agent = agent.map(str::to_owned);
        let run = &mut self.runs[at].log.run;
        if let Some(session) = session {
            let forked = line.record.get("forkedFrom").get("sessionId").as_str().filter(|from| *from != session);
            run.links.parent = match agent {
                Some(_) => Some(Link::new(Target::Name(session.clone()), Relation::Subagent)),
                None => forked.map(|from| Link::new(Target::Name(from.to_owned()), Relation::Fork)),
            };
            run.links.names.push(name.clone());
            (run.session_id, run.trajectory_id) = (Some(session), Some(name));
        }
        at
    }

    /// Subagents of 1.x are chains of lines in their parent's file, known only by their prompt.
    fn inline_run(&mut self, line: &Line<'_>, out: &mut Output<'_>) -> usize {
        let known = |id: Option<&str>| {
            self.memory
                .lines
                .get(&self.memory.hash(id?))
                .map(|(run, _)| *run as usize)
                .filter(|at| self.runs[*at].is_inline)
        };
        if let Some(at) = known(line.uuid).or_else(|| known(line.parent)) {
            return at;
        }
        let prompt = self.memory.hash(&Content::from(line.message.get("content")).text);
        let task = self.memory.tasks.get_mut(&prompt).and_then(VecDeque::pop_front);
        if let Some(at) = self.last_inline.filter(|_| task.is_none() && line.parent.is_some()) {
            return at;
        }
        let at = self.start(line, out);
        self.runs[at].is_inline = true;
        let run = &mut self.runs[at].log.run;
        run.session_id = line.session.map(str::to_owned);
        run.trajectory_id = line.session.map(|session| name(session, line.uuid.or(Some("inline"))));
        run.links.parent = task.or_else(|| Some(Link::new(Target::Name(line.session?.to_owned()), Relation::Subagent)));
        *self.last_inline.insert(at)
    }

    fn start(&mut self, line: &Line<'_>, out: &mut Output<'_>) -> usize {
        let mut log = Log::new(out);
        log.run.agent.name = Some(Harness::ClaudeCode.name().to_owned());
        log.run.agent.version = out.text(line.record.get("version"));
        for key in ["cwd", "gitBranch", "slug", "userType", "agentId"] {
            log.run.extra.keep_node(key, line.record.get(key));
        }
        let mut conversation = Conversation::new(log);
        for record in std::mem::take(&mut self.early) {
            let tree = record.tree();
            let early = Line::of(tree.root());
            note(&mut conversation, early.kind.unwrap_or_default(), &early, out);
        }
        self.runs.push(conversation);
        self.runs.len() - 1
    }

    pub(super) fn finish(self, out: &mut Output<'_>) {
        if self.repeated > 0 {
            let message = format_args!(
                "{} lines repeat an earlier `uuid`, as resuming writes them; each counts once",
                self.repeated
            );
            out.report_line(Severity::Info, None, message);
        }
        self.runs.into_iter().for_each(|conversation| conversation.finish(out));
    }
}

/// The id of a session, or of one of its subagents.
pub(super) fn name(session: &str, agent: Option<&str>) -> String {
    agent.map_or_else(|| session.to_owned(), |agent| format!("{session}/{agent}"))
}
