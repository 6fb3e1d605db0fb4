//! Follows an agent's conversations, to take a checkpoint at each turn and to tell the Attempt which tool calls are running.
//!
//! A call runs from the moment that it begins to reach the agent, until a request goes on from its reply.

mod writes;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bundle::{
    exchange::{Ending, Exchange, Operation},
    internal::quotation,
    transcript::{Message, Part, Role},
};
use futures::{FutureExt, future::BoxFuture};
use pvisor_core::driver::{CheckpointId, Turn, TurnCall, Turns};

use crate::{
    api::Request,
    lock,
    replay::place::{Landmarks, Place, Places, Print},
};

/// Tools with which Codex and Gemini CLI start, await and end subagents. They write nothing, however long they stay open.
const WAITING_TOOLS: [&str; 3] = ["spawn_agent", "wait_agent", "complete_task"];
/// How many turns are remembered for their tool calls and their ancestors.
const RECENT: usize = quotation::LOOKBACK;

/// The conversations of one Attempt.
pub(crate) struct Conversations {
    turns: Turns,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    places: Places,
    last_key: usize,
    completed: u64,
    /// The requests that have no reply yet, and the replies whose tool calls have no results yet.
    open: BTreeMap<usize, Open>,
    recent: VecDeque<Recent>,
    has_offered_tools: bool,
    has_called_tools: bool,
}

struct Open {
    /// The reply that its request went on from, and what the request added.
    parent: Option<usize>,
    prompt: Print,
    is_streaming: bool,
    ids: Vec<String>,
    /// The prompts of the subagents that began while it streamed.
    early_prompts: Vec<String>,
}

struct Recent {
    key: usize,
    number: Option<u64>,
    agent: Option<String>,
    ancestors: Vec<u64>,
    /// The id of each call, and the texts in it that a subagent's prompt may quote.
    calls: Vec<(Option<String>, Vec<String>)>,
}

/// One model call, from its request to its end.
pub(crate) struct Asking {
    conversations: Arc<Conversations>,
    key: usize,
    landmarks: Landmarks,
    turn: Turn,
    /// It asks for a title or the like, which the agent does not act on.
    is_aside: bool,
    checkpoint: Option<BoxFuture<'static, Option<CheckpointId>>>,
}

impl Conversations {
    pub(crate) fn new(turns: Turns) -> Arc<Self> {
        Arc::new(Self { turns, state: Mutex::default() })
    }

    /// Closes the turns that this request comes back from, and begins its checkpoint.
    pub(crate) fn ask(
        self: &Arc<Self>,
        exchange: &Exchange,
        request: &Request,
        is_inside: bool,
    ) -> Option<Box<Asking>> {
        if !matches!(exchange.operation, Operation::Generate | Operation::Compact) {
            return None;
        }
        let pieces: Vec<_> = request.history().collect();
        let backwards = pieces.iter().rev().map(|(_, piece)| Arc::new(request.message(piece)));
        let mut state = lock(&self.state);
        let place = state.places.locate((pieces.len(), backwards), request.continues.as_deref());
        let (offers_tools, prompt) = (request.tools().is_some(), Print::of_prompt(&place.fresh));
        place.parent.inspect(|&parent| state.places.go_on_from(parent));
        state.has_offered_tools |= offers_tools;
        state.last_key += 1;
        let key = state.last_key;

        let closed = state.close(&place, prompt, exchange.retry.is_some());
        closed.iter().for_each(|&key| self.turns.update(key as u64, |turn| turn.is_over = true));
        let mut turn = Turn::default();
        turn.is_inside = is_inside;
        let parent = state.recent(place.parent);
        turn.ancestors = parent.map(|parent| parent.ancestors.clone()).unwrap_or_default();
        // A subagent may begin with its parent's history. A model without tools is only asked about a call that it is told of.
        let is_new = parent.map_or(place.parent.is_none(), |parent| parent.agent != exchange.agent);
        if is_new && (offers_tools || exchange.agent.is_some()) {
            let prompts = place.fresh.iter().filter(|said| said.role == Role::User).map(|said| said.plain_text());
            let prompt = prompts.collect::<Vec<_>>().join("\n");
            match state.recent.iter().rev().find_map(|parent| self.delegate(parent, &prompt)) {
                Some(ancestors) => turn.ancestors = ancestors,
                None => {
                    let streaming = state.open.values_mut().filter(|open| open.is_streaming);
                    streaming.for_each(|open| open.early_prompts.push(prompt.clone()));
                }
            }
        }
        let is_aside = state.has_offered_tools && !offers_tools && place.parent.is_none() && closed.is_empty();
        let open =
            Open { parent: place.parent, prompt, is_streaming: false, ids: Vec::new(), early_prompts: Vec::new() };
        state.open.insert(key, open);
        // Such a request comes at any time, also while a tool is halfway through its work.
        let checkpoint = (!(is_aside && state.has_called_tools)).then(|| self.turns.checkpoint(is_inside));
        Some(Box::new(Asking {
            conversations: Arc::clone(self),
            key,
            landmarks: place.landmarks,
            turn,
            is_aside,
            checkpoint,
        }))
    }

    /// If a call of `parent` gave a subagent this prompt, it only waits from now on. Gives the subagent's ancestors.
    fn delegate(&self, parent: &Recent, prompt: &str) -> Option<Vec<u64>> {
        let texts = parent.calls.iter().flat_map(|(id, texts)| texts.iter().map(move |text| (id, text)));
        let quoted: Vec<_> = texts.filter(|(_, text)| quotation::quotes(prompt, text)).collect();
        let longest = quoted.iter().map(|(_, text)| text.len()).max()?;
        self.turns.update(parent.key as u64, |turn| {
            turn.calls.retain(|call| !quoted.iter().any(|(id, text)| text.len() == longest && **id == call.id));
        });
        Some(parent.ancestors.iter().copied().chain(parent.number).collect())
    }
}

impl State {
    fn recent(&self, key: Option<usize>) -> Option<&Recent> {
        self.recent.iter().rev().find(|recent| Some(recent.key) == key)
    }

    /// Removes and gives the turns that a request in this place has come back from, or asks for again.
    fn close(&mut self, place: &Place, prompt: Print, is_retry: bool) -> Vec<usize> {
        let parts = place.fresh.iter().flat_map(|said| &said.parts);
        let results = parts.filter_map(|part| match part {
            Part::ToolResult { tool_call_id, .. } => Some(tool_call_id),
            _ => None,
        });
        let results: Vec<_> = results.collect();
        let has_unknown_reply = !results.is_empty() && place.fresh.iter().any(|said| said.role == Role::Assistant);
        let is_closed = |key: &usize, open: &mut Open| {
            let is_sibling = open.parent == place.parent && (open.is_streaming || !open.ids.is_empty());
            let is_repeated = open.prompt == prompt && (place.parent.is_some() || is_retry);
            place.parent == Some(*key)
                || (place.parent.is_none() || has_unknown_reply) && open.ids.iter().any(|id| results.contains(&id))
                // An agent may go on at a stream's end marker, before the provider has closed it.
                || is_sibling && (is_repeated || (open.is_streaming && has_unknown_reply))
        };
        self.open.extract_if(.., is_closed).map(|(key, _)| key).collect()
    }
}

impl Asking {
    /// Ready once the checkpoint is taken. Until then the agent must not get the reply.
    pub(crate) fn poll_checkpoint(&mut self, context: &mut Context<'_>, exchange: &mut Exchange) -> Poll<()> {
        if let Some(checkpoint) = &mut self.checkpoint {
            exchange.checkpoint = std::task::ready!(checkpoint.poll_unpin(context)).map(CheckpointId::number);
            self.checkpoint = None;
        }
        Poll::Ready(())
    }

    /// An agent may start on a tool call while the rest of the reply still streams.
    pub(crate) fn note_streaming(&mut self, has_tool_call: impl FnOnce() -> bool) {
        if !self.turn.is_streaming && has_tool_call() {
            self.turn.is_streaming = true;
            let mut state = lock(&self.conversations.state);
            state.has_called_tools = true;
            state.open.entry(self.key).and_modify(|open| open.is_streaming = true);
            self.conversations.turns.open(self.key as u64, self.turn.clone());
        }
    }

    /// Numbers the exchange, and reports its tool calls.
    pub(crate) fn finish(self, exchange: &mut Exchange, reply: Option<&Message>) {
        let Self { conversations, key, landmarks, mut turn, is_aside, .. } = self;
        let mut state = lock(&conversations.state);
        let is_complete = exchange.ending == Ending::Complete;
        state.completed += u64::from(is_complete);
        exchange.turn = is_complete.then_some(state.completed);
        let open = state.open.remove(&key);
        let calls = reply.into_iter().flat_map(Message::tool_calls).enumerate().map(|(at, call)| {
            (if call.id.is_empty() { exchange.tool_call_id(at) } else { Some(format!("{:.256}", call.id)) }, call)
        });
        let calls: Vec<_> = calls.collect();
        if calls.is_empty() && !turn.is_streaming && (is_aside || !is_complete) {
            return;
        }
        if let Some(reply) = reply {
            state.places.add(key, reply, landmarks);
            state.places.name(key, exchange.reply_id.as_deref(), exchange.continues.as_deref());
        }
        state.has_called_tools |= !calls.is_empty();
        let working = calls.iter().filter(|(_, call)| !WAITING_TOOLS.iter().any(|tool| call.name.ends_with(tool)));
        turn.calls = working.map(|(id, call)| TurnCall::new(id.clone(), writes::written_by(*call))).collect();
        // Nothing answers a reply that was cut off, or one without a call.
        turn.is_over = open.is_none() || !is_complete || turn.calls.is_empty();
        (turn.number, turn.is_streaming) = (exchange.turn, false);
        let quotable = calls.iter().map(|(id, call)| (id.clone(), quotation::candidates(call.arguments)));
        let recent = Recent {
            key,
            number: turn.number,
            agent: exchange.agent.clone(),
            ancestors: turn.ancestors.clone(),
            calls: quotable.collect(),
        };
        let is_over = turn.is_over;
        match open {
            Some(_) => conversations.turns.open(key as u64, turn),
            None => conversations.turns.update(key as u64, |known| *known = turn),
        }
        if let Some(mut open) = open {
            for prompt in open.early_prompts.drain(..) {
                conversations.delegate(&recent, &prompt);
            }
            if !is_over {
                let ids = calls.iter().filter_map(|(id, _)| id.clone()).collect();
                state.open.insert(key, Open { is_streaming: false, ids, ..open });
            }
        }
        if state.recent.len() == RECENT {
            state.recent.pop_front();
        }
        state.recent.push_back(recent);
    }
}
