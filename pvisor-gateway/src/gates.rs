//! Where the calls of one session meet the Run's rules and its governor.

use pvisor_core::governance::{Action, Gate, Kind};

use crate::refusal::{Reason, Refusal};

/// Each is there only if its kind of action can be denied.
#[derive(Default)]
pub(crate) struct Gates {
    pub(crate) models: Option<Gate>,
    pub(crate) tools: Option<Gate>,
}

impl Gates {
    pub(crate) fn new(gate: impl Fn(Kind) -> Option<Gate>, holds_tool_calls: bool) -> Self {
        Self { models: gate(Kind::Model), tools: holds_tool_calls.then(|| gate(Kind::Tool)).flatten() }
    }

    /// The governor hears of what the allow-list and the budget refuse, since those are denials too.
    pub(crate) fn refused(&self, model: Option<&str>, refusal: &Refusal) {
        if let (Some(gate), Reason::Model | Reason::Budget) = (&self.models, refusal.reason) {
            gate.report_refusal(Kind::Model, model.unwrap_or_default(), &refusal.message, 1);
        }
    }
}

/// Decides each model that may be sent this request.
pub(crate) async fn decide_models(gate: &Gate, models: Vec<&String>, request: &[u8]) -> Result<(), Refusal> {
    for model in models {
        gate.check(Action::model(model, request)).await?;
    }
    Ok(())
}
