//! Re-executing the recorded tool calls for a harness that keeps its loop outside the boundary.

use std::sync::Arc;

use async_trait::async_trait;
use bundle::{
    exchange::Api,
    transcript::{Message, Part, Role, ToolCall},
};

use super::{
    Replay, ReplayError, Result, Said,
    comparison::{count_results, observed},
    original::Step,
    serving::rebuilt,
};
use crate::{BoxError, Error, Gateway, api::shape::portable, lock, stand_in::DeniedCall};

/// What a tool gave, as the model is to be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolOutput {
    content: String,
    is_error: Option<bool>,
}

impl ToolOutput {
    /// A result that does not say whether the tool failed.
    pub fn new(content: impl Into<String>) -> Self {
        Self { content: content.into(), is_error: None }
    }

    /// Says whether the tool failed. That is recorded, and compared where the original says it too.
    #[must_use]
    pub fn failed(self, failed: bool) -> Self {
        Self { is_error: Some(failed), ..self }
    }

    /// The answer to this call, so that a live loop can share its tools with the replay.
    pub fn into_part(self, tool_call_id: impl Into<String>) -> Part {
        Part::tool_result_with_status(tool_call_id, self.content, self.is_error)
    }
}

/// A harness's own tools, for [`Replay::re_execute`]. [`conformance::tools`](crate::conformance::tools) checks
/// an implementation.
///
/// ```
/// use pvisor_gateway::replay::{ToolOutput, Tools};
/// use pvisor_gateway::{BoxError, ToolCall, async_trait};
///
/// struct Echo;
///
/// #[async_trait]
/// impl Tools for Echo {
///     async fn call(&mut self, _step: u64, call: ToolCall<'_>) -> Result<ToolOutput, BoxError> {
///         Ok(match call.name {
///             "echo" => ToolOutput::new(call.arguments).failed(false),
///             other => ToolOutput::new(format!("there is no tool `{other}`")).failed(true),
///         })
///     }
/// }
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// pvisor_gateway::conformance::tools(&mut Echo).await;
/// # }
/// ```
#[async_trait]
pub trait Tools: Send {
    /// Runs one recorded call of `step`, and gives what the model would be told. A tool that fails has a result
    /// too: `Err` means that the harness cannot go on.
    async fn call(&mut self, step: u64, call: ToolCall<'_>) -> std::result::Result<ToolOutput, BoxError>;
}

#[async_trait]
impl<T: Tools + ?Sized> Tools for Box<T> {
    async fn call(&mut self, step: u64, call: ToolCall<'_>) -> std::result::Result<ToolOutput, BoxError> {
        T::call(self, step, call).await
    }
}

impl Replay {
    /// Takes the harness through the conversation of step N, and gives it the history to go on from,
    /// with the fresh results in it.
    ///
    /// Each reply passes through `gateway`, so that it is in the new Bundle as a copied step, and its calls
    /// are run in their order. What the user said comes from the record. A tool that starts a subagent
    /// gets that one's replies from the same Gateway. A call that was denied in the original is not run.
    pub async fn re_execute(&self, gateway: &Gateway, tools: &mut (impl Tools + ?Sized)) -> Result<Vec<Message>> {
        if !gateway.0.replay.as_ref().is_some_and(|served| Arc::ptr_eq(&served.0, &self.0)) {
            return Err(ReplayError::OtherGateway);
        }
        let (prefix, settings) = (&self.0.prefix, &self.0.settings);
        let (steps, chain) = (&prefix.record.steps, prefix.record.chain(prefix.last()));
        let first = &steps[chain.first().copied().unwrap_or(0)];
        let mut history = first
            .request
            .fresh
            .iter()
            .map(|said| portable(Message::clone(said), first.api(), Api::Chat))
            .collect::<Vec<_>>();
        let has_calls = chain.iter().any(|&index| steps[index].has_calls());
        for (at, &index) in chain.iter().enumerate() {
            let (step, number) = (&steps[index], index as u64 + 1);
            // Replies that the original asked for again and did not use are not on the way.
            let siblings = step.parent.iter().flat_map(|&parent| &steps[parent].children);
            for &unused in siblings.filter(|&&other| other < index && steps[other].sequel.is_none()) {
                lock(&self.0.progress).skip(prefix, unused);
            }
            lock(&self.0.progress).expected = Some(index);
            let model = step.call.as_ref().and_then(|call| call.exchange.model.as_deref());
            let denied = match gateway.chat(model.unwrap_or("replay"), &history, &[]).await {
                Err(Error::ToolDenied { mut messages, .. }) if step.withheld.is_some() => messages.pop(),
                // The agent ran the other calls of that reply.
                Err(Error::ToolDenied { .. }) if !step.replaced.is_empty() => None,
                answered => answered.map(|_| None)?,
            };
            let renamed = lock(&self.0.progress).renamed.reply(&step.reply);
            let reply = rebuilt(step, renamed, number, Api::Chat);
            let next = chain.get(at + 1).map(|&next| &steps[next].request).or(step.sequel.as_ref());
            let recorded = next.map(|next| observed(&next.fresh));
            let fresh = match denied {
                // Nothing ran then, and nothing runs now.
                Some(results) => recorded.map_or_else(|| vec![results.into()], <[_]>::to_vec),
                None => with_results(
                    step,
                    recorded.unwrap_or_default(),
                    run(tools, (number, &step.replaced), &reply).await?,
                ),
            };
            let mut progress = lock(&self.0.progress);
            if recorded.is_some() && !has_calls {
                // Its commands, if any, are in its text. The record would only be compared with itself.
                progress.skip(prefix, index);
                self.0.moved.send_replace(());
            } else if recorded.is_some() || (step.withheld.is_none() && !fresh.is_empty()) {
                progress.observe((prefix, settings), index, recorded, &fresh);
                self.0.moved.send_replace(());
            }
            if let Some(index) = progress.divergence.filter(|_| settings.stop_on_divergence) {
                self.0.stopped.send_replace(true);
                return Err(ReplayError::Diverged { step: index as u64 + 1 });
            }
            history.push(reply);
            history.extend(fresh.into_iter().map(|said| portable(Arc::unwrap_or_clone(said), step.api(), Api::Chat)));
        }
        Ok(history)
    }
}

async fn run(
    tools: &mut (impl Tools + ?Sized),
    (step, denied): (u64, &[DeniedCall]),
    reply: &Message,
) -> Result<Vec<Part>> {
    let mut results = Vec::new();
    for (at, call) in reply.tool_calls().enumerate() {
        if let Some(denied) = denied.iter().find(|denied| (denied.choice, denied.position) == (0, at)) {
            results.push(Part::tool_result_with_status(call.id, &denied.told, true));
            continue;
        }
        let failed = |cause| ReplayError::Tool { step, tool_call_id: call.id.to_owned(), cause };
        results.push(tools.call(step, call).await.map_err(failed)?.into_part(call.id));
    }
    Ok(results)
}

/// The recorded observation, with fresh results in place of its own.
fn with_results(step: &Step, recorded: &[Arc<Message>], results: Vec<Part>) -> Said {
    // Some harnesses report results as the user's text.
    let is_all_results = step.has_calls() && count_results(recorded) == 0;
    let rest = recorded.iter().filter(|said| !is_all_results && said.role != Role::Tool).map(|said| {
        let parts = said.parts.iter().filter(|part| !matches!(part, Part::ToolResult { .. }));
        Message::new(said.role, parts.cloned().collect())
    });
    let all = [Message::new(Role::Tool, results)].into_iter().chain(rest);
    all.filter(|said| !said.parts.is_empty()).map(Arc::new).collect()
}
