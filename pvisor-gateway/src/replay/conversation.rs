//! Steps from transcripts, which no Gateway recorded.

use std::{collections::HashMap, sync::Arc};

use bundle::transcript::{Message, Role};

use super::{
    ReplayError, Result,
    original::{Asked, Record, Step},
};

/// One conversation of an imported trajectory, for [`Original::from_trajectory`](super::Original::from_trajectory).
#[derive(Clone, Debug)]
#[must_use]
pub struct Conversation {
    messages: Vec<Message>,
    step_ids: Vec<i64>,
    origin: Option<(usize, Option<i64>)>,
}

impl Conversation {
    /// Each message of the model is a step, but for words that lead straight up to a tool call or hold only reasoning.
    /// Those join the next message, since an agent that got them alone would end its turn.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { messages: messages.into_iter().collect(), step_ids: Vec::new(), origin: None }
    }

    /// The trajectory's own numbers for the model's messages, in their order.
    pub fn step_ids(self, step_ids: impl IntoIterator<Item = i64>) -> Self {
        Self { step_ids: step_ids.into_iter().collect(), ..self }
    }

    /// Makes it a subagent of the earlier conversation at this position. Its steps are numbered after that
    /// one's step with this id, or if there is none, after its last.
    pub fn subagent_of(self, conversation: usize, step_id: Option<i64>) -> Self {
        Self { origin: Some((conversation, step_id)), ..self }
    }
}

/// Joins messages into replies. It gives the id of each reply, and for each message's id that of its reply.
fn join(messages: Vec<Message>, step_ids: Vec<i64>) -> (Vec<Message>, Vec<i64>, HashMap<i64, i64>) {
    let is_model = |said: &Message| said.role == Role::Assistant;
    let has_calls = |said: &Message| said.has_tool_calls();
    let mut position = messages.iter().filter(|said| is_model(said)).count();
    // From the end, each with its parts in reverse.
    let (mut joined, mut ids, mut replies) = (Vec::<Message>::new(), Vec::new(), HashMap::new());
    let (mut leads_to_call, mut reply_id) = (false, None);
    for mut said in messages.into_iter().rev() {
        said.parts.reverse();
        if !is_model(&said) {
            joined.push(said);
            continue;
        }
        position -= 1;
        let id = step_ids.get(position).copied();
        let is_preamble = !has_calls(&said) && (leads_to_call || said.plain_text().trim().is_empty());
        match joined.last_mut().filter(|next| is_model(next) && is_preamble) {
            Some(next) => next.parts.extend(said.parts),
            None => {
                (leads_to_call, reply_id) = (has_calls(&said), id);
                ids.extend(id);
                joined.push(said);
            }
        }
        replies.extend(id.zip(reply_id));
    }
    joined.iter_mut().for_each(|said| said.parts.reverse());
    joined.reverse();
    ids.reverse();
    (joined, ids, replies)
}

/// A conversation that is being added.
struct Cursor {
    position: usize,
    messages: std::vec::IntoIter<Message>,
    step_ids: std::vec::IntoIter<i64>,
    started_by: Option<usize>,
    latest: Option<usize>,
}

impl Record {
    /// Adds the conversations in turn, and each subagent's where it was started.
    pub(super) fn add_conversations(&mut self, conversations: impl IntoIterator<Item = Conversation>) -> Result<()> {
        let (mut stack, mut subagents) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let mut known_ids = Vec::<HashMap<i64, i64>>::new();
        for (position, Conversation { messages, step_ids, origin }) in conversations.into_iter().enumerate() {
            let (messages, step_ids, replies) = join(messages, step_ids);
            let list = match origin {
                None => &mut stack,
                Some((parent, step_id)) => {
                    let ids = known_ids.get(parent).ok_or(ReplayError::NoSuchParent { conversation: position })?;
                    subagents.entry((parent, step_id.and_then(|id| ids.get(&id).copied()))).or_default()
                }
            };
            known_ids.push(replies);
            let (messages, step_ids) = (messages.into_iter(), step_ids.into_iter());
            list.push(Cursor { position, messages, step_ids, started_by: None, latest: None });
        }
        stack.reverse();
        let mut main_id = None;
        while let Some(mut cursor) = stack.pop() {
            let (position, step) = (cursor.position, self.add_next(&mut cursor));
            let step_id = step.and_then(|_| cursor.step_ids.next());
            if step.is_some() {
                main_id = if position == 0 { step_id } else { main_id };
                self.step_ids.push(main_id);
                stack.push(cursor);
            }
            if step.is_none() || step_id.is_some() {
                let started = subagents.remove(&(position, step_id)).unwrap_or_default();
                stack.extend(started.into_iter().rev().map(|cursor| Cursor { started_by: step, ..cursor }));
            }
        }
        Ok(())
    }

    /// Adds a conversation's next step, if it has one.
    fn add_next(&mut self, cursor: &mut Cursor) -> Option<usize> {
        let mut request = Asked::default();
        let reply = loop {
            match cursor.messages.next().map(Arc::new) {
                Some(said) if said.role != Role::Assistant => request.fresh.push(said),
                reply => break reply,
            }
        };
        if let Some(latest) = cursor.latest.filter(|_| reply.is_some() || !request.fresh.is_empty()) {
            self.follow(latest, &request);
        }
        let step = Step { started_by: cursor.started_by.take(), ..Step::new(request, reply?, cursor.latest) };
        Some(*cursor.latest.insert(self.push(step)))
    }
}
