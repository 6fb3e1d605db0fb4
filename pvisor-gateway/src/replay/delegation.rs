//! Tool calls that start a subagent.
//!
//! Such a call stays open while the subagent works. If a prefix ends meanwhile, the call's result is not
//! part of it: nothing may wait for that result, and another one is no divergence.
//!
//! A prompt that quotes a call may also be a check of that call, which has yet to run. Nothing in a record tells
//! the two apart, not even a label, so the network opens only for a call whose tool is one for subagents.

use bundle::{
    internal::quotation::{self, LOOKBACK},
    transcript::{Message, Role},
};

use super::{
    Prefix,
    original::{Record, Step},
};

pub(super) struct Delegation {
    /// The call's position in its reply.
    call: usize,
    /// The subagent's last step.
    until: usize,
    /// The record names the subagent and its parent.
    is_declared: bool,
}

impl Record {
    pub(super) fn find_delegations(&mut self) {
        let mut ends: Vec<_> = (0..self.steps.len()).collect();
        for (index, step) in self.steps.iter().enumerate().rev() {
            step.parent.inspect(|&parent| ends[parent] = ends[parent].max(ends[index]));
        }
        for root in self.roots.clone() {
            if let Some((step, call)) = self.origin(root) {
                let is_linked = self.steps[root].call.is_none();
                let is_declared =
                    self.is_declared_parent(step, root) && (is_linked || starts_agent(&self.steps[step].reply, call));
                self.steps[step].delegations.push(Delegation { call, until: ends[root], is_declared });
            }
        }
    }

    fn is_declared_parent(&self, step: usize, root: usize) -> bool {
        match (&self.steps[root].call, &self.steps[step].call) {
            (Some(own), Some(other)) => {
                own.exchange.agent.is_some() && own.exchange.parent_agent == other.exchange.agent
            }
            _ => self.steps[root].started_by == Some(step),
        }
    }

    /// The open call whose argument a conversation's prompt quotes, or else the one call of its known parent.
    fn origin(&self, root: usize) -> Option<(usize, usize)> {
        let first = &self.steps[root];
        let is_open = |(_, step): &(usize, &Step)| {
            step.has_calls() && step.sequel.is_some() && step.children.first().is_none_or(|&next| next > root)
        };
        let open = self.steps[..root].iter().enumerate().rev().take(LOOKBACK).filter(is_open);
        let prompts = first.request.fresh.iter().filter(|said| said.role == Role::User);
        let prompt = prompts.map(|said| said.plain_text()).collect::<Vec<_>>().join("\n");
        // An agent that asks a model without tools about a call, as whether it is safe, has yet to run it.
        let may_delegate = |(_, step): &(usize, &Step)| {
            let calls = first.call.as_ref().zip(step.call.as_ref());
            calls.is_none_or(|(own, other)| own.offered_tools || !other.offered_tools)
        };
        let mut quotable = open.clone().filter(may_delegate);
        quotable.find_map(|(index, step)| Some((index, quoted(&step.reply, &prompt)?))).or_else(|| {
            let (index, step) = open.clone().find(|(index, _)| self.is_declared_parent(*index, root))?;
            let is_possible = may_delegate(&(index, step)) || starts_agent(&step.reply, 0);
            (step.reply.tool_calls().count() == 1 && is_possible).then_some((index, 0))
        })
    }
}

/// Whether a call is named as those are that do nothing but start a subagent.
fn starts_agent(reply: &Message, call: usize) -> bool {
    let name = reply.tool_calls().nth(call).map(|call| call.name.to_ascii_lowercase()).unwrap_or_default();
    ["agent", "task", "delegate"].iter().any(|word| name.contains(word))
}

/// The call with the longest argument that the prompt quotes.
fn quoted(reply: &Message, prompt: &str) -> Option<usize> {
    let candidates = reply.tool_calls().enumerate().flat_map(|(position, call)| {
        quotation::candidates(call.arguments).into_iter().map(move |text| (text, position))
    });
    let quoted = candidates.filter(|(text, _)| quotation::quotes(prompt, text));
    quoted.map(|(text, position)| (text.len(), position)).max().map(|(_, position)| position)
}

impl Prefix {
    /// The positions of a step's calls whose subagents go on after this prefix.
    pub(super) fn cut_calls(&self, step: &Step) -> Vec<usize> {
        step.delegations.iter().filter(|given| given.until >= self.length).map(|given| given.call).collect()
    }

    /// Whether a step does nothing but start such subagents.
    pub(super) fn cuts_all_of(&self, step: &Step) -> bool {
        let cut = self.cut_calls(step);
        !cut.is_empty() && (0..step.reply.tool_calls().count()).all(|call| cut.contains(&call))
    }

    /// Whether that is certain, so that none of the step's calls is still to run when they go live.
    pub(super) fn hands_over(&self, step: &Step) -> bool {
        let is_handed_over = |call| {
            step.delegations.iter().any(|given| given.call == call && given.is_declared && given.until >= self.length)
        };
        step.has_calls() && (0..step.reply.tool_calls().count()).all(is_handed_over)
    }
}
