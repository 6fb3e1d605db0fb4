//! Cutting the tree of turns into conversations, and finding how those are related.

use std::{cell::OnceCell, cmp::Reverse, collections::HashMap};

use bundle::exchange::Operation;
use bundle::harness::is_side_prompt;
use bundle::internal::quotation::{self, LOOKBACK};
use bundle::transcript::{Part, Role};

use super::turns::Turn;
use crate::model::Relation;

/// The turn that a conversation comes from.
pub(super) struct Origin {
    pub(super) turn: usize,
    pub(super) relation: Relation,
    /// The position of the call in that turn's reply.
    pub(super) call: Option<usize>,
}

/// One request: the turn that the conversation goes on from, and all turns that sent it, in order.
pub(super) struct Round {
    pub(super) kept: usize,
    pub(super) tries: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Conversation {
    pub(super) rounds: Vec<Round>,
    pub(super) origin: Option<Origin>,
    /// A coding agent asked for something of its own, such as a title, a route or a summary.
    pub(super) is_side_call: bool,
}

/// The main conversation, which may be empty, and then the others in the order in which they began.
pub(super) fn group(turns: &[Turn]) -> Vec<Conversation> {
    // How many turns long the longest way on from each turn is.
    let mut heights = vec![0_usize; turns.len()];
    for (at, turn) in turns.iter().enumerate().rev() {
        if let Some(parent) = turn.parent {
            heights[parent] = heights[parent].max(heights[at] + 1);
        }
    }
    let rank = |at: usize| (heights[at], turns[at].is_answered(), at);
    let keep_best = |held: &mut usize, at: usize| *held = std::cmp::max_by_key(*held, at, |&turn| rank(turn));

    let (mut best_try, mut heirs) = (HashMap::new(), HashMap::new());
    for (at, turn) in turns.iter().enumerate() {
        if let Some(request) = turn.request {
            keep_best(best_try.entry((turn.parent, request)).or_insert(at), at);
        }
        let goes_on = |parent: &Turn| parent.exchange.agent == turn.exchange.agent && !is_beside(turn, parent);
        if let Some(parent) = turn.parent.filter(|&parent| goes_on(&turns[parent])) {
            keep_best(heirs.entry(parent).or_insert(at), at);
        }
    }
    let mut tries = vec![Vec::new(); turns.len()];
    for (at, turn) in turns.iter().enumerate() {
        let heir = turn.parent.and_then(|parent| heirs.get(&parent));
        let kept = match turn.request {
            Some(_) if heights[at] == 0 && !turn.is_answered() && heir.is_some() => heir,
            Some(request) if heights[at] == 0 && heir != Some(&at) => best_try.get(&(turn.parent, request)),
            _ => None,
        };
        tries[kept.copied().unwrap_or(at)].push(at);
    }

    let origins = Origins { turns, arguments: turns.iter().map(|_| OnceCell::new()).collect() };
    let mut conversations = Vec::new();
    for (first, turn) in turns.iter().enumerate() {
        if tries[first].is_empty() {
            continue;
        }
        let chain = std::iter::successors(Some(first), |at| heirs.get(at).copied());
        let rounds: Vec<_> = chain.map(|kept| Round { kept, tries: std::mem::take(&mut tries[kept]) }).collect();
        let began = rounds[0].tries[0];
        let origin = match turn.parent {
            Some(parent) => {
                let same_agent = turns[parent].exchange.agent == turn.exchange.agent;
                let relation = if same_agent { Relation::Fork } else { Relation::Subagent };
                let call = (!same_agent).then(|| origins.spawning_call(parent, first)).flatten();
                Some(Origin { turn: parent, relation, call })
            }
            None => origins.find(began),
        };
        conversations.push(Conversation { rounds, origin, is_side_call: false });
    }

    // Agents often open with a small call of their own, for a title or a quota, that has no tools.
    let weight = |conversation: &Conversation| {
        let first = &turns[conversation.rounds[0].kept];
        let at_work = first.is_answered() && (conversation.rounds.len() > 1 || first.tools.is_some());
        let is_equipped = first.harness.is_some() && first.tools.is_some() && !has_side_prompt(first);
        (first.exchange.agent.is_none(), first.request.is_some(), is_equipped, at_work, first.is_answered())
    };
    let roots = conversations.iter().enumerate().filter(|(_, conversation)| conversation.origin.is_none());
    match roots.rev().max_by_key(|(_, conversation)| weight(conversation)) {
        Some((main, _)) => conversations[..=main].rotate_right(1),
        None => conversations.insert(0, Conversation::default()),
    }
    if let Some(main) = conversations[0].rounds.first().map(|round| &turns[round.kept]) {
        for other in &mut conversations[1..] {
            other.is_side_call = other.rounds.iter().all(|round| is_beside(&turns[round.kept], main));
            other.origin.take_if(|_| other.is_side_call);
        }
    }
    conversations
}

/// Whether a call lacks what marks a coding agent's work: its tools, or where it has none its system prompt.
fn is_beside(turn: &Turn, work: &Turn) -> bool {
    let is_bare = turn.tools.is_none() && turn.request.is_some() && turn.exchange.operation == Operation::Generate;
    has_side_prompt(turn) || (work.harness.is_some() && is_bare && (work.tools.is_some() || turn.harness.is_none()))
}

fn has_side_prompt(turn: &Turn) -> bool {
    let last = turn.fresh.iter().rfind(|said| said.role == Role::User).and_then(|said| said.parts.last());
    turn.harness.is_some() && matches!(last, Some(Part::Text { text, .. }) if is_side_prompt(text))
}

/// What a conversation opens with. Codex passes a subagent's task on as the provider sealed it.
fn prompt(turn: &Turn) -> String {
    let parts = turn.fresh.iter().filter(|said| said.role == Role::User).flat_map(|said| &said.parts);
    let texts = parts.filter_map(|part| match part {
        Part::Text { text, .. } => Some(text.as_str()),
        Part::Other { data, .. } => data["encrypted_content"].as_str(),
        _ => None,
    });
    texts.collect::<Vec<_>>().join("\n")
}

struct Origins<'a> {
    turns: &'a [Turn],
    /// Each turn's calls, as pairs of a position and a string among its arguments.
    arguments: Vec<OnceCell<Vec<(usize, String)>>>,
}

impl Origins<'_> {
    /// Where a conversation that repeats no earlier reply comes from, if anything shows it.
    fn find(&self, first: usize) -> Option<Origin> {
        let turn = &self.turns[first];
        let prompt = prompt(turn);
        let earlier = || (first.saturating_sub(LOOKBACK)..first).rev().filter(|&at| self.turns[at].is_answered());
        let still_open = |at: &usize| self.turns[*at].continued_by.is_none_or(|next| next > first);
        let others = || earlier().filter(|&at| self.turns[at].request != turn.request);
        let labelled = turn.exchange.agent.is_some();

        let same_agent = |at: &usize| self.turns[*at].exchange.agent == turn.exchange.agent;
        let is_announced = |at: &usize| self.turns[*at].exchange.agent == turn.exchange.parent_agent;
        let callers = others().filter(|at| if labelled { is_announced(at) } else { still_open(at) });
        let quotes = callers.flat_map(|at| self.arguments(at).iter().map(move |(call, text)| (at, *call, text)));
        let longest =
            quotes.filter(|(.., text)| quotation::quotes(&prompt, text)).min_by_key(|(.., text)| Reverse(text.len()));
        let quoted = || {
            let (turn, call, _) = longest?;
            Some(Origin { turn, relation: Relation::Subagent, call: Some(call) })
        };
        let summarized = || {
            let alike =
                |other: &Turn| other.system.1 == turn.system.1 || (turn.tools.is_some() && other.tools == turn.tools);
            let has_history = |at: &usize| self.turns[*at].parent.is_some() && alike(&self.turns[*at]);
            let last = earlier().filter(same_agent).find(has_history)?;
            let mut since = others().take_while(|&at| at >= last).filter(still_open).filter(same_agent);
            let origin = Origin { turn: last, relation: Relation::Continuation, call: None };
            since.any(|at| self.is_summary_in(at, &prompt)).then_some(origin)
        };
        let announced = || {
            let parent = earlier().find(|at| labelled && is_announced(at))?;
            Some(Origin { turn: parent, relation: Relation::Subagent, call: None })
        };
        // A summary may mention a path that some call holds too, so only a quote of most of the prompt outweighs it.
        match longest {
            Some((.., text)) if !labelled && 2 * text.len() >= prompt.len() => quoted(),
            _ => summarized().or_else(quoted).or_else(announced),
        }
    }

    /// The call that started a subagent which inherits its parent's history.
    fn spawning_call(&self, parent: usize, first: usize) -> Option<usize> {
        let prompt = prompt(&self.turns[first]);
        let quotes = self.arguments(parent).iter().filter(|(_, text)| prompt.contains(text));
        let (call, _) = quotes.min_by_key(|(_, text)| Reverse(text.len()))?;
        self.turns[first].harness.and(Some(*call))
    }

    /// Whether the prompt quotes a turn's reply. Agents wrap and cut a summary, so one line is enough.
    fn is_summary_in(&self, at: usize, prompt: &str) -> bool {
        let Some(reply) = self.turns[at].replies.first().filter(|reply| !reply.has_tool_calls()) else {
            return false;
        };
        let text = reply.plain_text();
        let mut lines = text.lines().rev().map(str::trim).filter(|line| line.len() >= quotation::SHORTEST).take(4);
        lines.any(|line| prompt.contains(line))
    }

    fn arguments(&self, at: usize) -> &[(usize, String)] {
        self.arguments[at].get_or_init(|| {
            let calls = self.turns[at].replies.iter().take(1).flat_map(|reply| reply.tool_calls()).enumerate();
            calls
                .flat_map(|(at, call)| quotation::candidates(call.arguments).into_iter().map(move |text| (at, text)))
                .collect()
        })
    }
}
