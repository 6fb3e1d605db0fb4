//! The record that is replayed: a tree of steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use bundle::{
    Bundle, Digest, Identity,
    exchange::{Api, Decoder, Exchange, Outline},
    lifecycle::ImportedParent,
    transcript::Message,
};
use bytes::Bytes;
use pvisor_core::{driver::CheckpointId, governance::Precedent, policy::Policy};

use super::{
    Conversation, Prefix, ReplayError, Result, Said, Warning,
    comparison::{FileEffect, count_results},
    delegation::Delegation,
    journal,
    place::Landmarks,
    withheld::Denied,
};
use crate::stand_in::DeniedCall;

/// The record of a Run or an imported trajectory, read and checked. Clones share it.
///
/// Its steps are the model's complete replies, numbered from 1 in the order of the record, across all
/// of its conversations. Calls that failed are no steps, and neither are replies that the client lost.
#[derive(Clone)]
pub struct Original(pub(super) Arc<Record>);

#[derive(Default)]
pub(super) struct Record {
    pub(super) steps: Vec<Step>,
    /// The steps that begin a conversation.
    pub(super) roots: Vec<usize>,
    pub(super) side_calls: Vec<SideCall>,
    /// The words with which requests were refused for what they had the provider reach for.
    pub(super) refusals: BTreeSet<String>,
    /// The task and the agent, and as its parent the original itself.
    pub(super) identity: Identity,
    /// For each step, an imported trajectory's own number for the latest reply of its main conversation.
    pub(super) step_ids: Vec<Option<i64>>,
    /// What its policy forbade, if it was a Run.
    pub(super) restrictions: Option<Policy>,
    pub(super) precedent: Precedent,
    /// The final file Effects. A transcript has none.
    pub(super) files: Option<BTreeMap<String, FileEffect>>,
    pub(super) warnings: Vec<Warning>,
    /// Why no checkpoint can be forked.
    pub(super) stage_fault: Option<String>,
    pub(super) messages: Decoder<Message>,
    pub(super) pieces: Decoder<String>,
}

pub(super) struct Step {
    pub(super) request: Asked,
    pub(super) reply: Arc<Message>,
    pub(super) parent: Option<usize>,
    pub(super) children: Vec<usize>,
    pub(super) landmarks: Landmarks,
    /// The request that brought its observation, answered or not.
    pub(super) sequel: Option<Asked>,
    /// What the Gateway knew, unless it came from a transcript.
    pub(super) call: Option<Call>,
    /// The checkpoint that held the files when its observation was sent.
    pub(super) checkpoint: Option<CheckpointId>,
    /// The step that started its conversation, where a transcript says so.
    pub(super) started_by: Option<usize>,
    pub(super) delegations: Vec<Delegation>,
    pub(super) restated: Option<Restated>,
    /// The denial that the agent got in the place of the reply.
    pub(super) withheld: Option<Denied>,
    /// The denied calls in whose place the agent got stand-ins.
    pub(super) replaced: Vec<DeniedCall>,
}

/// A step that is a conversation by itself, and is followed by another such. Some agents send no history, and put
/// all that has happened into each prompt, so the next prompt is all that shows what came of this step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Restated {
    /// By the same caller, to the same model.
    Alike,
    Otherwise,
}

/// A recorded request.
#[derive(Clone, Default)]
pub(super) struct Asked {
    /// What follows the parent's reply.
    pub(super) fresh: Said,
    /// All of its history, and how many replies follow that in the list. Without it, the history is the parent's.
    pub(super) history: Option<(Outline, usize)>,
    /// Its body, if that holds all of the history.
    pub(super) body: Option<(Api, Outline)>,
}

pub(super) struct Call {
    /// Without its dialogue and its wire.
    pub(super) exchange: Exchange,
    pub(super) offered_tools: bool,
    pub(super) reply: Option<Body>,
}

#[derive(Clone)]
pub(super) struct Body {
    pub(super) content_type: Option<String>,
    pub(super) bytes: Bytes,
}

/// A call that is no step, such as a count of tokens.
pub(super) struct SideCall {
    pub(super) line: String,
    pub(super) request: Digest,
    pub(super) reply: Body,
}

impl Step {
    pub(super) fn new(request: Asked, reply: Arc<Message>, parent: Option<usize>) -> Self {
        Self {
            request,
            reply,
            parent,
            children: Vec::new(),
            landmarks: Landmarks::default(),
            sequel: None,
            call: None,
            checkpoint: None,
            started_by: None,
            delegations: Vec::new(),
            restated: None,
            withheld: None,
            replaced: Vec::new(),
        }
    }

    pub(super) fn has_calls(&self) -> bool {
        self.reply.has_tool_calls()
    }

    /// Whether the agent may act on this reply. Some take their commands from its text.
    pub(super) fn is_acted_on(&self) -> bool {
        self.withheld.is_none() && (self.has_calls() || self.sequel.is_some() || self.restated == Some(Restated::Alike))
    }

    pub(super) fn api(&self) -> Option<Api> {
        self.call.as_ref().map(|call| call.exchange.api)
    }
}

impl Record {
    pub(super) fn push(&mut self, step: Step) -> usize {
        let index = self.steps.len();
        match step.parent {
            Some(parent) => self.steps[parent].children.push(index),
            None => self.roots.push(index),
        }
        self.steps.push(step);
        index
    }

    /// Of the requests that go on from a step, the first with the most results has its observation.
    pub(super) fn follow(&mut self, step: usize, request: &Asked) {
        let sequel = &mut self.steps[step].sequel;
        if sequel.as_ref().is_none_or(|held| count_results(&held.fresh) < count_results(&request.fresh)) {
            *sequel = Some(request.clone());
        }
    }

    fn find_restatements(&mut self) {
        fn caller(step: &Step) -> Option<impl PartialEq> {
            let call = step.call.as_ref().filter(|_| step.parent.is_none() && step.sequel.is_none())?;
            Some((call.offered_tools, &call.exchange.model, &call.exchange.agent))
        }
        for next in 1..self.steps.len() {
            let is_alike = caller(&self.steps[next - 1]).zip(caller(&self.steps[next])).map(|(one, next)| one == next);
            self.steps[next - 1].restated = is_alike.map(|is| if is { Restated::Alike } else { Restated::Otherwise });
        }
    }

    /// The steps of a conversation, from its first to this one.
    pub(super) fn chain(&self, last: Option<usize>) -> Vec<usize> {
        let mut chain: Vec<_> = std::iter::successors(last, |&step| self.steps[step].parent).collect();
        chain.reverse();
        chain
    }
}

impl Original {
    /// Reads and verifies a Bundle. Without Gateway calls in it, the steps that its host recorded are used.
    ///
    /// It blocks on file I/O, and changes nothing.
    pub fn from_bundle(bundle: &Bundle) -> Result<Self> {
        Self::checked(journal::read(bundle)?)
    }

    /// One conversation in no provider's shape, whose steps are those of [`Conversation::new`].
    ///
    /// The replay has no parent in its lineage; [`from_trajectory`](Self::from_trajectory) gives it one.
    pub fn from_transcript(messages: impl IntoIterator<Item = Message>) -> Result<Self> {
        let mut record = Record::default();
        record.add_conversations([Conversation::new(messages)])?;
        Self::checked(record)
    }

    /// An imported trajectory: its main conversation and then its subagents', with the place
    /// by which a Dataset finds it.
    pub fn from_trajectory(
        conversations: impl IntoIterator<Item = Conversation>,
        parent: ImportedParent,
    ) -> Result<Self> {
        let mut record = Record::default();
        record.identity.imported_parent = Some(parent);
        record.add_conversations(conversations)?;
        Self::checked(record)
    }

    fn checked(mut record: Record) -> Result<Self> {
        record.find_delegations();
        record.find_restatements();
        if record.steps.is_empty() { Err(ReplayError::NoReplies) } else { Ok(Self(Arc::new(record))) }
    }

    /// How many model replies it has.
    pub fn steps(&self) -> u64 {
        self.0.steps.len() as u64
    }

    /// The first `step` replies. With 0, nothing is replayed, and the first live reply is compared with step 1.
    pub fn prefix(&self, step: u64) -> Result<Prefix> {
        let length = usize::try_from(step).ok().filter(|&length| length <= self.0.steps.len());
        let length = length.ok_or(ReplayError::StepOutOfRange { step, steps: self.steps() })?;
        Ok(Prefix { record: Arc::clone(&self.0), length })
    }

    /// All of the replies.
    pub fn whole(&self) -> Prefix {
        Prefix { record: Arc::clone(&self.0), length: self.0.steps.len() }
    }
}

impl fmt::Debug for Original {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Original").field("steps", &self.steps()).finish_non_exhaustive()
    }
}
