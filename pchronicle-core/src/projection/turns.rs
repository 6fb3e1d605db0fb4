//! Which earlier reply each model call goes on from.

use std::{collections::HashMap, sync::Arc};

use bundle::{
    exchange::{Decoder, Ending, Exchange, Operation},
    harness::Harness,
    transcript::{Message, Part, Role},
};

use super::{
    fingerprint::{Fingerprint, hash},
    harness,
};

/// How many equal replies are weighed against each other.
const CANDIDATES: usize = 64;

/// One model call, without the history that earlier turns hold.
pub(super) struct Turn {
    pub(super) seq: u64,
    pub(super) exchange: Exchange,
    pub(super) harness: Option<Harness>,
    /// The turn whose reply is the last known one in this one's history.
    pub(super) parent: Option<usize>,
    /// The history is not simply the parent's with more at the end.
    pub(super) rewritten: bool,
    /// The system messages that open the request, and a hash of them.
    pub(super) system: (Vec<Arc<Message>>, u64),
    /// In a rewritten history, what stands before the first of the model's messages, such as a summary.
    pub(super) opening: Vec<Arc<Message>>,
    /// What follows the parent's reply.
    pub(super) fresh: Vec<Arc<Message>>,
    pub(super) replies: Vec<Arc<Message>>,
    pub(super) tools: Option<Arc<String>>,
    /// A hash that a retry shares. `None` if no messages were recorded.
    pub(super) request: Option<u64>,
    /// The first later turn that went on from this one and was answered.
    pub(super) continued_by: Option<usize>,
}

impl Turn {
    /// Whether the model said or spent anything.
    pub(super) fn is_answered(&self) -> bool {
        let Exchange { ending, usage, .. } = &self.exchange;
        *ending == Ending::Complete || usage.is_some() || self.replies.iter().any(|reply| !reply.parts.is_empty())
    }
}

/// A history up to some message. Neighbouring messages of the model count as one.
#[derive(Clone, Copy, Default)]
struct Prefix {
    settled: u64,
    open: Option<Fingerprint>,
    /// The last message that is not the model's.
    asked: Fingerprint,
}

impl Prefix {
    fn then(self, role: Role, print: Fingerprint) -> Self {
        match role {
            Role::Assistant => Self { open: Some(self.open.unwrap_or_default().then(print)), ..self },
            _ => Self { settled: hash((self.key(), print)), open: None, asked: print },
        }
    }

    fn key(self) -> u64 {
        hash((self.settled, self.open.map(Fingerprint::without_ids)))
    }
}

#[derive(Default)]
pub(super) struct Turns {
    list: Vec<Turn>,
    messages: Decoder<Message>,
    tools: Decoder<String>,
    /// By the address of a message, which is held here so that no other can take its place.
    prints: HashMap<*const Message, (Fingerprint, Arc<Message>)>,
    by_history: HashMap<u64, Vec<(usize, Fingerprint)>>,
    /// With the message that the reply answered.
    by_reply: HashMap<Fingerprint, (usize, Fingerprint)>,
    /// By the provider's id of a reply or a conversation.
    by_id: HashMap<String, usize>,
    /// The last turn of each session and subagent that was recorded without messages.
    by_label: HashMap<(Option<String>, Option<String>), usize>,
    /// The session of each subagent.
    sessions: HashMap<String, Option<String>>,
    /// The tools that a message defines, by its address as in `prints`.
    defined: HashMap<*const Message, Arc<String>>,
}

impl Turns {
    pub(super) fn into_list(self) -> Vec<Turn> {
        self.list
    }

    /// An exchange whose messages cannot be put together is added without them, and is an error.
    pub(super) fn add(&mut self, seq: u64, mut exchange: Exchange) -> bundle::Result<()> {
        exchange.wire = None;
        // opencode names as a subagent's session whatever started it, also another subagent.
        if let Some(session) = exchange.session.as_ref().and_then(|session| self.sessions.get(session))
            && exchange.user_agent.is_some()
            && exchange.parent_agent.is_none()
            && exchange.agent != exchange.session
        {
            exchange.parent_agent = std::mem::replace(&mut exchange.session, session.clone());
        }
        self.sessions.extend(exchange.agent.clone().map(|agent| (agent, exchange.session.clone())));
        let (mut said, mut tools, mut result) = (None, None, Ok(()));
        if let Some(dialogue) = exchange.dialogue.take() {
            match dialogue.tools.map(|tools| self.tools.decode(tools)) {
                Some(Ok(mut list)) => tools = list.pop(),
                Some(Err(cause)) => result = Err(cause),
                None => {}
            }
            match self.messages.decode(dialogue.messages) {
                Ok(mut history) => {
                    let replies = history.split_off(history.len().saturating_sub(dialogue.replies));
                    said = Some((history, replies));
                }
                Err(cause) => result = Err(cause),
            }
        }
        let mut turn = Turn {
            seq,
            exchange,
            harness: None,
            parent: None,
            rewritten: false,
            system: Default::default(),
            opening: Vec::new(),
            fresh: Vec::new(),
            replies: Vec::new(),
            tools,
            request: None,
            continued_by: None,
        };
        match (turn.exchange.operation, said) {
            (Operation::Generate | Operation::Compact, Some((history, replies))) => {
                turn.replies = replies;
                self.place(&mut turn, &history);
            }
            (Operation::Retrieve, said) => {
                self.complete(turn.exchange, said.unwrap_or_default().1);
                return result;
            }
            (Operation::Generate | Operation::Compact | Operation::Embed, _) => {
                let label = (turn.exchange.session.clone(), turn.exchange.agent.clone());
                turn.parent = self.by_label.insert(label, self.list.len());
            }
            _ => return result,
        }
        turn.harness = harness::identify(&turn.exchange, &turn.system.0);
        let index = self.list.len();
        if turn.is_answered() {
            if let Some(parent) = turn.parent {
                self.list[parent].continued_by.get_or_insert(index);
            }
            self.by_id.extend(turn.exchange.reply_id.clone().map(|id| (id, index)));
            // A conversation's id moves on to its newest turn. A reply's stays with the reply.
            let is_reply =
                |id: &String| turn.parent.is_some_and(|at| self.list[at].exchange.reply_id.as_ref() == Some(id));
            let conversation = turn.exchange.continues.clone().filter(|id| !is_reply(id));
            self.by_id.extend(conversation.map(|id| (id, index)));
        }
        self.list.push(turn);
        result
    }

    /// A reply that was made in the background arrives with a later poll.
    fn complete(&mut self, poll: Exchange, replies: Vec<Arc<Message>>) {
        let turn = poll.reply_id.as_ref().and_then(|id| self.by_id.get(id)).map(|&at| &mut self.list[at]);
        if let Some(turn) = turn.filter(|turn| turn.exchange.usage.is_none() && poll.usage.is_some()) {
            let exchange = &mut turn.exchange;
            (exchange.usage, exchange.cost_usd, exchange.stop_reason) = (poll.usage, poll.cost_usd, poll.stop_reason);
            turn.replies = replies;
        }
    }

    fn print(&mut self, message: &Arc<Message>) -> Fingerprint {
        self.prints.entry(Arc::as_ptr(message)).or_insert_with(|| (Fingerprint::of(message), Arc::clone(message))).0
    }

    fn place(&mut self, turn: &mut Turn, history: &[Arc<Message>]) {
        let (system, history) = history.split_at(history.iter().take_while(|said| said.role == Role::System).count());
        turn.system = (system.to_vec(), hash(system.iter().map(|said| self.print(said)).collect::<Vec<_>>()));
        if let Some((said, tools)) = system.iter().find_map(|said| Some((said, harness::defined_tools(said)?))) {
            let tools = self.defined.entry(Arc::as_ptr(said)).or_insert_with(|| Arc::new(tools.to_string()));
            turn.tools.get_or_insert_with(|| Arc::clone(tools));
        }

        let stored = turn.exchange.continues.as_ref();
        let mut prefix = Prefix { settled: hash(stored), ..Prefix::default() };
        let mut ends = Vec::new();
        for (at, message) in history.iter().enumerate() {
            prefix = prefix.then(message.role, self.print(message));
            if message.role == Role::Assistant {
                ends.push((at + 1, prefix));
            }
        }
        let anchor = ends.iter().rev().find_map(|&(end, prefix)| Some((end, self.recognize(turn, prefix)?)));
        let mut known = 0;
        turn.parent = stored.and_then(|id| self.by_id.get(id)).copied();
        if let Some((end, (parent, exact))) = anchor {
            (known, turn.parent, turn.rewritten) = (end, Some(parent), !exact);
        }
        if turn.rewritten {
            turn.opening = history.iter().take_while(|said| said.role != Role::Assistant).cloned().collect();
        }
        turn.fresh = history[known..].to_vec();
        // Fingerprints leave out images and files, yet requests that differ only in those are no retries.
        let parts = turn.fresh.iter().flat_map(|said| &said.parts);
        let media =
            parts.filter_map(|part| if let Part::Other { data, .. } = part { Some(data.to_string()) } else { None });
        turn.request = Some(hash((turn.system.1, prefix.key(), &turn.exchange.agent, media.collect::<Vec<_>>())));

        for reply in &turn.replies {
            let print = self.print(reply);
            let after = prefix.then(Role::Assistant, print);
            self.by_history.entry(after.key()).or_default().push((self.list.len(), print));
            self.by_reply.insert(print, (self.list.len(), prefix.asked));
        }
    }

    /// The turn whose reply ends this prefix, and whether all that comes before is the same too.
    fn recognize(&self, turn: &Turn, prefix: Prefix) -> Option<(usize, bool)> {
        let print = prefix.open?;
        if let Some(candidates) = self.by_history.get(&prefix.key()) {
            let best = candidates.iter().rev().take(CANDIDATES).max_by_key(|&&(at, reply)| {
                let other = &self.list[at];
                let same_agent = other.exchange.agent == turn.exchange.agent;
                (reply == print, same_agent, other.system.1 == turn.system.1, other.continued_by.is_none(), at)
            });
            return best.map(|&(at, _)| (at, true));
        }
        let &(at, asked) = self.by_reply.get(&print)?;
        let waiting = self.list[at].continued_by.is_none() && print != Fingerprint::default() && asked == prefix.asked;
        (waiting || print.is_distinctive()).then_some((at, false))
    }
}
