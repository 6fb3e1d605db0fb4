//! Replies and tool calls that a rule or a governor kept from the agent. The journal holds them like any other.

use bundle::{Digest, Dimension, Effect, EffectState, transcript::Message};
use serde_json::Value;

use super::original::{Record, Step};
use crate::{
    hold::DENIED_ACTION,
    refusal::{Reason, Refusal, Withheld},
    stand_in::DeniedCall,
};

/// A tool call that was denied.
#[derive(Clone)]
pub(super) struct Denied {
    id: String,
    name: String,
    reason: String,
    /// The result that the model was to be given for it.
    told: Option<String>,
    /// If the agent got a stand-in for it: its alternative, its position there, and the digest of its arguments.
    replaced: Option<(usize, usize, String)>,
}

impl Denied {
    pub(super) fn of(effect: &Effect) -> Option<Self> {
        let Effect { dimension, action, state, tool_call_id, target, detail, .. } = effect;
        let number = |key| detail.get(key)?.as_u64().and_then(|number| usize::try_from(number).ok());
        let replaced = || Some((number("choice")?, number("position")?, detail.get("digest")?.as_str()?.to_owned()));
        (*dimension == Dimension::Model && action == DENIED_ACTION && *state == EffectState::Denied).then(|| Self {
            id: tool_call_id.clone().unwrap_or_default(),
            name: target.clone(),
            reason: detail.get("rule").and_then(Value::as_str).unwrap_or("no reason is recorded").to_owned(),
            told: detail.get("told").and_then(Value::as_str).map(str::to_owned),
            replaced: replaced(),
        })
    }

    fn position(&self, step: &Step) -> Option<usize> {
        let is_it = |id, name| format!("{id:.256}") == self.id && format!("{name:.256}") == self.name;
        step.reply.tool_calls().position(|call| is_it(call.id, call.name))
    }

    pub(super) fn is_in(&self, step: &Step) -> bool {
        self.position(step).is_some()
    }

    /// The same denial for a replay, in which the step's reply has taken this form.
    pub(super) fn again(&self, step: &Step, reply: Message) -> Refusal {
        let message = format!("the tool `{}` was denied in the original: {}", self.name, self.reason);
        let (position, told) = (self.position(step).unwrap_or(0), self.told.clone().unwrap_or_else(|| message.clone()));
        Reason::Denied
            .because(message)
            .withholding(Withheld { reply, denied: DeniedCall { choice: 0, position, told } })
    }
}

impl Record {
    /// Marks the reply with this call that lies nearest to the denial, which came after so many steps.
    pub(super) fn withhold(&mut self, denied: &Denied, after: usize) {
        let (earlier, later) = self.steps.split_at_mut(after);
        let mut steps = earlier.iter_mut().rev().chain(later);
        if let Some((&(choice, position, ref digest), told)) = denied.replaced.as_ref().zip(denied.told.clone()) {
            // A step knows only the first of its alternatives.
            let holds_it = |step: &Step| {
                let call = step.reply.tool_calls().nth(position).filter(|_| denied.is_in(step));
                choice > 0 || call.is_some_and(|call| Digest::of(call.arguments.as_bytes()).to_string() == *digest)
            };
            let is_free =
                |step: &Step| !step.replaced.iter().any(|own| (own.choice, own.position) == (choice, position));
            if let Some(step) = steps.find(|step| is_free(step) && holds_it(step)) {
                step.replaced.push(DeniedCall { choice, position, told });
            }
            return;
        }
        // Only a loop that was given the reply can have gone on from it.
        let may_be = |step: &Step| step.withheld.is_none() && (step.sequel.is_none() || denied.told.is_some());
        if let Some(step) = steps.find(|step| may_be(step) && denied.is_in(step)) {
            step.withheld = Some(denied.clone());
        }
    }
}
