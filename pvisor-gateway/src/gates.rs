//! Where the calls of one session meet the Run's rules and its governor.

use pvisor_core::governance::{Action, ActionKind, Gate};

use crate::{
    budget::Budget,
    refusal::{Reason, Refusal},
};

/// Each is there only if its kind of action can be denied.
#[derive(Default)]
pub(crate) struct Gates {
    pub(crate) models: Option<Gate>,
    pub(crate) tools: Option<Gate>,
    /// The budget of the Run's policy, where the Gateway's own does not cover it.
    pub(crate) budget: Option<Budget>,
}

impl Gates {
    pub(crate) fn new(gate: impl Fn(ActionKind) -> Option<Gate>, holds_tool_calls: bool) -> Self {
        Self {
            models: gate(ActionKind::Model),
            tools: holds_tool_calls.then(|| gate(ActionKind::Tool)).flatten(),
            budget: None,
        }
    }

    /// The governor hears of what the allow-list and the budget refuse, since those are denials too.
    pub(crate) fn refused(&self, model: Option<&str>, refusal: &Refusal) {
        if let (Some(gate), Reason::Model | Reason::Budget | Reason::Reach) = (&self.models, refusal.reason) {
            gate.report_refusal(ActionKind::Model, model.unwrap_or_default(), &refusal.message, 1);
        }
    }
}

/// Decides each model that may be sent this request. Each comes with whether it has a price.
pub(crate) async fn decide_models(gate: &Gate, models: Vec<(&String, bool)>, request: &[u8]) -> Result<(), Refusal> {
    for (model, is_priced) in models {
        let action = Action::model(model, request);
        gate.check(if is_priced { action } else { action.without_price() }).await?;
    }
    Ok(())
}
