//! Writing conversations as runs and steps, with each result joined to its call.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bundle::{
    exchange::{Ending, Exchange, Operation},
    harness::Harness,
    lifecycle,
    transcript::{self, Message, Part},
};

use super::{
    conversation::{Conversation, Round},
    fingerprint::Fingerprint,
    harness::{self, Voice},
    turns::Turn,
};
use crate::json::Json;
use crate::model::{Content, Gatherer, Link, Run, Speaker, Step, Target, Timestamp, ToolCall, ToolResult, Trajectory};

/// How far a log's times may lie before an Attempt's start, since some keep whole seconds.
const ROUNDING_MICROS: i64 = 1_000_000;
/// How long after its last reply an Attempt that has not ended is taken to run.
const OPEN_END_MICROS: i64 = 60_000_000;

/// A step that the host recorded.
pub(super) struct HostStep {
    pub(super) seq: u64,
    pub(super) at: Timestamp,
    pub(super) step: lifecycle::Step,
}

/// A run of this Attempt, and a position among its steps.
type Place = (usize, usize);

pub(super) struct Writer<'a> {
    turns: &'a [Turn],
    /// The index of the Attempt's first run.
    first: usize,
    runs: Vec<Trajectory>,
    /// Where each turn's reply went.
    places: HashMap<usize, Place>,
    /// The latest step that made a call with each id.
    calls: HashMap<String, Place>,
    /// Calls whose ids we made up, by place and position.
    nameless: HashSet<(Place, usize)>,
    /// The latest agent step of the conversation at hand.
    latest: Option<Place>,
    /// What that conversation has been told so far.
    told: HashSet<Fingerprint>,
    /// The agent that made the call at hand.
    harness: Option<Harness>,
    seq: u64,
    unlinked: Vec<(u64, String)>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(turns: &'a [Turn], first: usize) -> Self {
        Self {
            turns,
            first,
            runs: Vec::new(),
            places: HashMap::new(),
            calls: HashMap::new(),
            nameless: HashSet::new(),
            latest: None,
            told: HashSet::new(),
            harness: None,
            seq: 0,
            unlinked: Vec::new(),
        }
    }

    /// The runs, and the event and call id of each result that found no call.
    pub(super) fn write(
        mut self,
        main: Run,
        conversations: &[Conversation],
        host_steps: Vec<HostStep>,
    ) -> (Vec<Trajectory>, Vec<(u64, String)>) {
        let other = Run { run_id: main.run_id.clone(), attempt_id: main.attempt_id.clone(), ..Run::default() };
        let (named, span) = (main.agent.name.clone(), self.span(&main));
        let mut main = Some(main);
        let mut host_steps = host_steps.into_iter().peekable();
        for conversation in conversations {
            let run = main.take().unwrap_or_else(|| other.clone());
            self.runs.push(Trajectory::new(Run { index: self.first + self.runs.len(), ..run }));
            (self.latest, self.told) = (None, HashSet::new());
            for round in &conversation.rounds {
                while let Some(step) = host_steps.next_if(|step| step.seq < self.turns[round.kept].seq) {
                    self.host_step(step);
                }
                self.round(round);
            }
            host_steps.by_ref().for_each(|step| self.host_step(step));
            self.describe(conversation, &conversations[0], named.as_deref());
            self.summarize(conversation, span);
        }
        for (run, conversation) in conversations.iter().enumerate() {
            if let Some(origin) = &conversation.origin
                && let Some(&(parent, step)) = self.places.get(&origin.turn)
            {
                let link = Link::new(Target::Index(self.first + parent), origin.relation);
                let step = &self.runs[parent].steps[step];
                let call = origin.call.and_then(|at| step.tool_calls.get(at)).map(|call| call.tool_call_id.clone());
                self.runs[run].run.links.parent = Some(link.at(Some(step.step_id), call));
            }
        }
        (self.runs, self.unlinked)
    }

    fn current(&mut self) -> &mut Trajectory {
        let last = self.runs.len() - 1;
        &mut self.runs[last]
    }

    /// When the Attempt ran, in microseconds.
    fn span(&self, main: &Run) -> Option<(i64, i64)> {
        let exchanges = || self.turns.iter().map(|turn| &turn.exchange);
        let start = exchanges().map(|exchange| exchange.started_at).chain(main.started_at).min()?;
        let end = |it: &Exchange| it.started_at.unix_micros().saturating_add_unsigned(it.duration_us);
        let open_end = || exchanges().map(end).max().map(|end| end.saturating_add(OPEN_END_MICROS));
        Some((start.unix_micros() - ROUNDING_MICROS, main.finished_at.map(Timestamp::unix_micros).or_else(open_end)?))
    }

    fn summarize(&mut self, conversation: &Conversation, span: Option<(i64, i64)>) {
        let first = conversation.rounds.first().map(|round| &self.turns[round.kept]);
        let trajectory = self.current();
        trajectory.summarize();
        if conversation.is_side_call {
            trajectory.run.task = None;
        }
        let Some(Turn { exchange, harness, .. }) = first else { return };
        let mut calls = Gatherer::default();
        trajectory.steps.iter().for_each(|step| calls.add(step));
        let session = exchange.session.as_deref().or(harness.map(Harness::name));
        trajectory.run.links.calls = calls.finish(session.into_iter().chain(exchange.agent.as_deref()), span);
    }

    /// `named` is the host's name for the agent, which yields only where that agent starts another.
    fn describe(&mut self, conversation: &Conversation, main: &Conversation, named: Option<&str>) {
        let all = self.turns;
        let turns = || conversation.rounds.iter().flat_map(|round| &round.tries).map(|&at| &all[at]);
        let run = &mut self.current().run;
        let mains = main.rounds.first().and_then(|round| all[round.kept].harness);
        let own = turns().find_map(|turn| turn.harness).or(mains.filter(|_| conversation.is_side_call));
        let named = named.filter(|_| own.is_none() || own == mains || std::ptr::eq(conversation, main));
        run.agent.name = named.or(own.map(Harness::name)).map(str::to_owned);
        let header = turns().find_map(|turn| Harness::from_user_agent(turn.exchange.user_agent.as_ref()?));
        run.agent.version = header.map(|(_, version)| version.to_owned());
        run.extra.keep_some("side_call", conversation.is_side_call.then_some(true));
        run.session_id = turns().find_map(|turn| turn.exchange.session.clone());
        run.agent.tools = harness::all_tools(turns().filter_map(|turn| turn.tools.as_ref()));
        run.extra.keep_some("agent_id", turns().find_map(|turn| turn.exchange.agent.as_ref()));
        let failed = turns().filter(|turn| !turn.is_answered());
        if let Some(last) = failed.clone().next_back() {
            run.extra.keep_some("unanswered_calls", Some(failed.count()));
            run.extra.keep_some("last_error", last.exchange.error.as_ref());
        }
    }

    fn host_step(&mut self, HostStep { seq, at, step }: HostStep) {
        (self.seq, self.harness) = (seq, None);
        if let Some((run, position)) = self.say(&step.message, at, false) {
            let written = &mut self.runs[run].steps[position];
            written.model_name = step.model;
            count(written, step.usage);
        }
    }

    fn round(&mut self, round: &Round) {
        let turns = self.turns;
        let turn = &turns[round.kept];
        let at = round.tries.first().map_or(turn, |&first| &turns[first]).exchange.started_at;
        let replayed = turn.exchange.replayed;
        (self.seq, self.harness) = (turn.seq, turn.harness);
        self.latest = turn.parent.and_then(|parent| self.places.get(&parent).copied());
        for message in turn.system.0.iter().chain(&turn.opening) {
            if message.role != transcript::Role::Tool && !self.told.contains(&Fingerprint::of(message)) {
                self.hear(Message::clone(message), at, replayed.is_some());
            }
        }
        // Messages of the model that no turn gave are examples, or come from a session that was resumed.
        let given = turn.fresh.iter().rposition(|said| said.role == transcript::Role::Assistant);
        let by_model = |said: &Arc<Message>| said.role == transcript::Role::Assistant;
        // Codex closes the parent's open calls with made-up results in the history that a subagent inherits.
        let inherits = turn.harness == Some(Harness::Codex)
            && turn.parent.is_some_and(|parent| turns[parent].exchange.agent != turn.exchange.agent);
        let mut position = 0;
        for group in turn.fresh.chunk_by(|one, next| by_model(one) && by_model(next)) {
            let copied = replayed.is_some()
                || by_model(&group[0])
                || (turn.parent.is_none() && given.is_some_and(|last| position < last));
            let parts = group.iter().flat_map(|said| said.parts.iter().cloned()).collect();
            if !(inherits && group[0].role == transcript::Role::Tool) {
                self.hear(Message::new(group[0].role, parts), at, copied);
            }
            position += group.len();
        }
        // A replay gives a retry the same reply again, which is no further step.
        let is_repeat =
            |index: usize| index != round.kept && replayed.is_some() && turns[index].exchange.replayed == replayed;
        for &index in round.tries.iter().filter(|&&index| turns[index].is_answered() && !is_repeat(index)) {
            let mut step = reply_step(&turns[index]);
            step.extra.keep_some("superseded", (index != round.kept).then_some(true));
            let place = self.push(step, Some(&turns[index].exchange));
            self.places.insert(index, place);
        }
    }

    /// Writes a message of a request. In a known agent's, what the harness says and what the user says are apart.
    fn hear(&mut self, message: Message, at: Timestamp, copied: bool) {
        if harness::defined_tools(&message).is_some() {
            return;
        } else if self.harness.is_none() || message.role == transcript::Role::Assistant {
            self.say(&message, at, copied);
            return;
        }
        self.told.insert(Fingerprint::of(&message));
        for (voice, piece) in harness::split(message) {
            let Some((run, position)) = self.say(&piece, at, copied) else { continue };
            let step = &mut self.runs[run].steps[position];
            step.extra.keep_some("mid_turn", (voice == Voice::MidTurn).then_some(true));
            if voice == Voice::Harness {
                step.source = Speaker::System;
                step.extra.keep_some("role", Some("user"));
            }
        }
    }

    /// Writes one message, and returns the place of its step unless it held nothing but results.
    fn say(&mut self, message: &Message, at: Timestamp, copied: bool) -> Option<Place> {
        self.told.insert(Fingerprint::of(message));
        let mut step = Step { timestamp: Some(at), is_copied: copied, ..step_of(message) };
        let mut answered = false;
        for part in &message.parts {
            if let Part::ToolResult { tool_call_id, content, is_error, .. } = part {
                let tool_call_id = Some(tool_call_id.clone());
                let result = ToolResult { tool_call_id, is_error: *is_error, ..ToolResult::new(content.as_str()) };
                step.results.extend(self.join(result));
                answered = true;
            }
        }
        let only_results = answered && step.message.is_empty() && step.results.is_empty() && step.tool_calls.is_empty();
        (!only_results).then(|| self.push(step, None))
    }

    /// Gives a result to its call, or gives it back.
    fn join(&mut self, result: ToolResult) -> Option<ToolResult> {
        let id = result.tool_call_id.clone().unwrap_or_default();
        let mut known = false;
        for place in self.latest.into_iter().chain(self.calls.get(&id).copied()) {
            let calls = &mut self.runs[place.0].steps[place.1].tool_calls;
            let open = |at: &usize| calls[*at].results.is_empty();
            let named = || (0..calls.len()).filter(|&at| calls[at].tool_call_id == id);
            // Without ids a result names its function, or an id of the client's making.
            let nameless = || (0..calls.len()).filter(|&at| self.nameless.contains(&(place, at))).filter(open);
            let found = named().find(open).or_else(|| nameless().find(|&at| calls[at].function_name == id));
            if let Some(at) = found.or_else(|| nameless().next()) {
                let call = &mut calls[at];
                let status = self.harness.map(|it| it.tool_status(&call.function_name, &result.content.text));
                let (status, tool_call_id) = (status.unwrap_or_default(), (call.tool_call_id == id).then_some(id));
                call.duration_ms = status.duration_ms;
                call.results.push(ToolResult { tool_call_id, is_error: result.is_error.or(status.is_error), ..result });
                return None;
            }
            let mut answered =
                calls.iter_mut().filter(|call| call.tool_call_id == id || call.function_name == id).peekable();
            known |= answered.peek().is_some();
            if let Some(held) = answered.flat_map(|call| &mut call.results).find(|held| held.content == result.content)
            {
                held.is_error = held.is_error.or(result.is_error);
                return None;
            }
        }
        if !known {
            self.unlinked.push((self.seq, id));
        }
        Some(result)
    }

    fn push(&mut self, mut step: Step, exchange: Option<&Exchange>) -> Place {
        let place = (self.runs.len() - 1, self.current().steps.len());
        for (at, call) in step.tool_calls.iter_mut().enumerate() {
            if call.tool_call_id.is_empty() {
                let shared = exchange.and_then(|exchange| exchange.tool_call_id(at));
                call.tool_call_id = shared.unwrap_or_else(|| format!("step-{}-tool-{at}", place.1 + 1));
                self.nameless.insert((place, at));
            } else {
                self.calls.insert(call.tool_call_id.clone(), place);
            }
        }
        if step.source == Speaker::Agent {
            self.latest = Some(place);
        }
        self.current().push(step);
        place
    }
}

/// A message without its tool results.
fn step_of(message: &Message) -> Step {
    let source = match message.role {
        transcript::Role::Assistant => Speaker::Agent,
        transcript::Role::User => Speaker::User,
        _ => Speaker::System,
    };
    let mut step = Step::new(source, Content::from(message.plain_text()));
    let (mut thoughts, mut others) = (Vec::new(), Vec::new());
    for part in &message.parts {
        match part {
            Part::Reasoning { text, .. } if !text.is_empty() => thoughts.push(text.as_str()),
            Part::ToolCall { id, name, arguments, namespace, .. } => {
                let mut call = ToolCall::new(id, name, Json::decode(arguments));
                call.extra.keep_some("namespace", namespace.as_ref());
                step.tool_calls.push(call);
            }
            Part::Other { data, .. } => others.push(Json::of(data)),
            _ => {}
        }
    }
    step.reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
    if !others.is_empty() {
        let text = Some(&step.message.text).filter(|text| !text.is_empty()).map(|text| Json::of(&Part::text(text)));
        step.message.structured = Some(Json::array(text.into_iter().chain(others)));
    }
    step
}

fn reply_step(turn: &Turn) -> Step {
    let exchange = &turn.exchange;
    let mut step = turn.replies.first().map_or_else(|| Step::new(Speaker::Agent, ""), |reply| step_of(reply));
    step.timestamp = Some(exchange.started_at);
    step.finished_at = Some(exchange.started_at + std::time::Duration::from_micros(exchange.duration_us));
    step.model_name =
        [&exchange.reply_model, &exchange.upstream_model, &exchange.model].into_iter().find_map(Clone::clone);
    step.latency_ms = Some(exchange.duration_us as f64 / 1e3);
    step.ttft_ms = exchange.first_byte_us.filter(|_| exchange.stream).map(|micros| micros as f64 / 1e3);
    step.llm_call_count = Some(1);
    step.is_copied = exchange.replayed.is_some();
    count(&mut step, exchange.usage);
    step.usage.cost_usd = exchange.cost_usd;
    let extra = &mut step.extra;
    extra.keep_some("event_seq", Some(turn.seq));
    extra.keep_some("response_id", exchange.reply_id.as_ref());
    extra.keep_some("turn", exchange.turn);
    extra.keep_some("replayed_step", exchange.replayed);
    extra.keep_some("operation", Some(exchange.operation).filter(|&operation| operation != Operation::Generate));
    extra.keep_some("ending", Some(exchange.ending).filter(|&ending| ending != Ending::Complete));
    extra.keep_some("error", exchange.error.as_ref());
    extra.keep_some("stop_reason", exchange.stop_reason.as_ref());
    extra.keep_some("context_rewritten", turn.rewritten.then_some(true));
    extra.keep_some("alternatives", turn.replies.get(1..).filter(|others| !others.is_empty()));
    step
}

fn count(step: &mut Step, usage: Option<transcript::Usage>) {
    let usage = usage.unwrap_or_default();
    step.usage.prompt_tokens = usage.prompt_tokens;
    step.usage.completion_tokens = usage.completion_tokens;
    step.usage.cached_tokens = usage.cached_tokens;
    step.metrics.keep_some("cache_write_tokens", usage.cache_write_tokens);
    step.metrics.keep_some("long_cache_write_tokens", usage.long_cache_write_tokens);
    step.metrics.keep_some("reasoning_tokens", usage.reasoning_tokens);
}
