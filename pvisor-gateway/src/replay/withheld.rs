//! Replies that a rule or a governor kept from the agent. The journal holds them like any other.

use bundle::{Dimension, Effect, EffectState};
use serde_json::Value;

use super::original::{Record, Step};
use crate::hold::DENIED_ACTION;

/// A tool call that was denied.
pub(super) struct Denied {
    id: String,
    name: String,
    reason: String,
}

impl Denied {
    pub(super) fn of(effect: &Effect) -> Option<Self> {
        let Effect { dimension, action, state, tool_call_id, target, detail, .. } = effect;
        (*dimension == Dimension::Model && action == DENIED_ACTION && *state == EffectState::Denied).then(|| Self {
            id: tool_call_id.clone().unwrap_or_default(),
            name: target.clone(),
            reason: detail.get("rule").and_then(Value::as_str).unwrap_or("no reason is recorded").to_owned(),
        })
    }

    pub(super) fn is_in(&self, step: &Step) -> bool {
        step.reply
            .tool_calls()
            .any(|call| format!("{:.256}", call.id) == self.id && format!("{:.256}", call.name) == self.name)
    }
}

impl Record {
    /// Marks the unanswered reply with this call that lies nearest to the denial, which came after so many steps.
    pub(super) fn withhold(&mut self, denied: &Denied, after: usize) {
        let (earlier, later) = self.steps.split_at_mut(after);
        let mut steps = earlier.iter_mut().rev().chain(later);
        if let Some(step) = steps.find(|step| step.sequel.is_none() && step.withheld.is_none() && denied.is_in(step)) {
            step.withheld = Some(format!("the tool `{}` was denied in the original: {}", denied.name, denied.reason));
        }
    }
}
