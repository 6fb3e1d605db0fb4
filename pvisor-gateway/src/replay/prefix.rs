//! The first steps of an original.

use std::{fmt, path::PathBuf, sync::Arc};

use bundle::{
    Identity,
    exchange::Api,
    transcript::{Message, Part, Role},
};
use pvisor_core::{Run, driver::CheckpointId, policy::Policy};
use serde_json::Value;

use super::{
    ReplayError, Result, Warning,
    comparison::observed,
    original::{Asked, Record, Step},
};
use crate::api::shape;

/// Steps 1 to N of an [`Original`](super::Original). Nothing here runs a tool or touches a workspace.
#[derive(Clone)]
pub struct Prefix {
    pub(super) record: Arc<Record>,
    pub(super) length: usize,
}

impl Prefix {
    /// N, the number of replies in it.
    pub fn step(&self) -> u64 {
        self.length as u64
    }

    pub(super) fn steps(&self) -> &[Step] {
        &self.record.steps[..self.length]
    }

    pub(super) fn last(&self) -> Option<usize> {
        self.length.checked_sub(1)
    }

    /// What may make a replay differ from the original. Show these before anything runs.
    pub fn warnings(&self) -> Vec<Warning> {
        let inexact = self.steps().iter().filter(|step| step.call.as_ref().is_some_and(|call| call.reply.is_none()));
        let said = self.steps().iter().flat_map(|step| step.request.fresh.iter().chain([&step.reply]));
        let own = said
            .flat_map(|said| &said.parts)
            .filter(|part| matches!(part, Part::Other { .. } | Part::Signature { .. }));
        let counted = [(inexact.count(), Warning::NotByteExact as fn(_) -> _), (own.count(), Warning::ProviderParts)];
        let counted = counted.into_iter().filter(|(count, _)| *count > 0).map(|(count, warning)| warning(count as u64));
        self.record.warnings.iter().cloned().chain(counted).collect()
    }

    /// The conversation of step N as the model saw it next: up to that reply, with the results of its tool calls.
    ///
    /// Each call has an id and a result that names it. A call without a result is an error.
    pub fn transcript(&self) -> Result<Vec<Message>> {
        let steps = &self.record.steps;
        let mut chain = self.record.chain(self.last().or(Some(0)));
        // A request that holds all of its history makes the steps before it needless.
        chain.drain(..chain.iter().rposition(|&step| steps[step].request.history.is_some()).unwrap_or(0));
        let mut said = Vec::new();
        for step in chain.into_iter().map(|step| &steps[step]) {
            said.extend(self.history(&step.request)?);
            said.extend((self.length > 0).then(|| Arc::clone(&step.reply)));
        }
        let sequel = self.last().and_then(|last| steps[last].sequel.as_ref());
        said.extend(sequel.into_iter().flat_map(|sequel| observed(&sequel.fresh)).cloned());
        let mut messages: Vec<_> = said.into_iter().map(Arc::unwrap_or_clone).collect();
        pair(&mut messages).map_err(|tool_call_id| ReplayError::IncompleteBatch { step: self.step(), tool_call_id })?;
        Ok(messages)
    }

    pub(super) fn history(&self, request: &Asked) -> Result<super::Said> {
        let Some((list, replies)) = &request.history else { return Ok(request.fresh.clone()) };
        let mut said = self.record.messages.items(list)?;
        said.truncate(said.len().saturating_sub(*replies));
        Ok(said)
    }

    /// The [`transcript`](Self::transcript) as members of a request in this API, to which the caller adds the
    /// model and the tools: `messages` and for Anthropic `system`, `input` and `instructions`, or `contents`
    /// and `systemInstruction`.
    ///
    /// In the API of a full capture they are the values that the agent itself sent next.
    pub fn messages(&self, api: Api) -> Result<Value> {
        let (transcript, steps) = (self.transcript()?, &self.record.steps);
        let next = self.last().map_or(Some(&steps[0].request), |last| {
            steps[last].sequel.as_ref().filter(|sequel| observed(&sequel.fresh).len() == sequel.fresh.len())
        });
        if let Some((_, body)) = next.and_then(|next| next.body.as_ref()).filter(|(own, _)| *own == api) {
            let body: String = self.record.pieces.items(body)?.iter().map(|piece| piece.as_str()).collect();
            if let Some(members) = shape::conversation_in(api, &body) {
                return Ok(members);
            }
        }
        Ok(shape::request(api, transcript, steps[self.last().unwrap_or(0)].api()))
    }

    /// The checkpoint that holds the original's files after step N's tool calls, for `OverlayFs::fork_at`.
    pub fn checkpoint(&self) -> Result<CheckpointId> {
        let missing = |cause: &str| ReplayError::NoCheckpoint { step: self.step(), cause: cause.to_owned() };
        if let Some(fault) = &self.record.stage_fault {
            return Err(missing(fault));
        }
        let checkpoint = self.steps().last().and_then(|step| step.checkpoint);
        checkpoint.ok_or_else(|| missing("none was taken after its last tool call, with nothing running"))
    }

    /// The identity of a replay: the original's task and agent, with the original and N as its lineage.
    fn identity(&self) -> Identity {
        let mut identity = self.record.identity.clone();
        if let Some(parent) = &mut identity.parent {
            parent.step = Some(self.step());
        }
        if let Some(parent) = &mut identity.imported_parent {
            (parent.step, parent.step_id) =
                (self.step(), self.last().and_then(|last| *self.record.step_ids.get(last)?));
        }
        identity
    }

    /// The policy of a replay. What the original forbade or limited stays so, and nothing that it
    /// opened is opened again: no further path, no writing through, no network.
    pub fn policy(&self) -> Policy {
        self.record.restrictions.clone().unwrap_or_default()
    }

    /// A new Run with that [`policy`](Self::policy), the original's task and agent, and the original and N as its
    /// lineage. Add to the policy with [`Run::narrow`]: one that starts from the original's files is refused if it
    /// drops a restriction, and the original's rules stay in force there.
    ///
    /// It has no drivers yet, and so no network; see [`after_prefix`](super::ReplayBuilder::after_prefix).
    ///
    /// An external action that has a receipt in the original's journal gets that receipt, and is not performed.
    pub fn run(&self, bundle_dir: impl Into<PathBuf>) -> Run {
        Run::replay(self.identity(), self.policy(), self.record.precedent.clone(), bundle_dir.into())
    }
}

/// Gives each call an id, and its result the same one. The error is a call without a result.
fn pair(messages: &mut [Message]) -> std::result::Result<(), String> {
    // The id that each waiting call has now, and what a result may call it.
    let (mut waiting, mut was_model) = (Vec::<(String, String)>::new(), false);
    for (position, message) in messages.iter_mut().enumerate() {
        let is_model = message.role == Role::Assistant;
        if is_model && !std::mem::replace(&mut was_model, true) && !waiting.is_empty() {
            break;
        }
        was_model = is_model;
        for (at, part) in message.parts.iter_mut().enumerate() {
            match part {
                Part::ToolCall { id, name, .. } if id.is_empty() => {
                    *id = format!("call_{position}_{at}");
                    waiting.push((id.clone(), name.clone()));
                }
                Part::ToolCall { id, name, .. } => waiting.push((id.clone(), name.clone())),
                Part::ToolResult { tool_call_id: call_id, .. } => {
                    let by_id = waiting.iter().position(|(id, _)| id == call_id);
                    if let Some(found) =
                        by_id.or_else(|| waiting.iter().position(|(_, name)| name == call_id || call_id.is_empty()))
                    {
                        *call_id = waiting.remove(found).0;
                    }
                }
                _ => {}
            }
        }
    }
    waiting.into_iter().next().map_or(Ok(()), |(id, _)| Err(id))
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefix").field("step", &self.length).finish_non_exhaustive()
    }
}
