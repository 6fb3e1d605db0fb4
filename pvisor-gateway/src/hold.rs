//! Keeping the tool calls in a reply from the client until each is decided.

use std::time::Duration;

use bundle::{
    Dimension, Effect, EffectState,
    exchange::Api,
    transcript::{Part, ToolCall},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::Response;
use pvisor_core::{
    driver::{Context, Origin},
    governance::{Action, Cause, Denial, Gate},
};

use crate::{
    Body, BoxError, Fold, Folded,
    error::explain,
    proxy::Caller,
    refusal::{Reason, Refusal, Withheld},
};

/// How often a client that waits for a held stream is sent a comment, so that it does not give up.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// The action of the Effect that a denied call leaves.
pub(crate) const DENIED_ACTION: &str = "tool_call";

/// What it takes to decide the tool calls of one reply.
pub(crate) struct Hold {
    pub(crate) gate: Gate,
    pub(crate) api: Api,
    pub(crate) is_events: bool,
    pub(crate) caller: Caller,
    /// Where a denial becomes an Effect.
    pub(crate) context: Option<(Context, Origin)>,
}

impl Hold {
    /// Gives a reply whose tool calls have all been allowed, or an error in the place of them.
    pub(crate) async fn until_decided(self, reply: Response<Body>) -> Response<Body> {
        if !reply.status().is_success() {
            return reply;
        }
        let ((head, body), api) = (reply.into_parts(), self.api);
        if self.is_events {
            let events = Events { body, fold: Fold::limited_events(api, usize::MAX), held: Vec::new(), hold: self };
            return Response::from_parts(head, events.into_body());
        }
        let decided = async {
            let bytes = body.bytes().await.map_err(|cause| Reason::Unreachable.because(explain(&*cause)))?;
            let mut fold = Fold::json(api);
            fold.push(&bytes).map_err(|cause| Reason::Unreachable.because(cause.to_string()))?;
            self.decide(&fold.finish()).await.map(|()| bytes)
        };
        decided.await.map_or_else(|refusal| refusal.response(api), |bytes| Response::from_parts(head, bytes.into()))
    }

    async fn decide(&self, reply: &Folded) -> Result<(), Refusal> {
        if reply.unreadable > 0 {
            return Err(
                Reason::Denied.because("a part of the reply cannot be read, so its tool calls cannot be decided")
            );
        }
        // One after another, so that nobody is asked to approve a call whose reply is lost already.
        for message in &reply.messages {
            for (at, call) in message.tool_calls().enumerate() {
                let mut action = Action::tool_text(call.name, call.arguments);
                action.tool_call_id = recorded_id(call.id);
                if let Err(denial) = self.gate.check(action).await {
                    self.report(call, &denial);
                    let withheld = Withheld { reply: message.clone(), call: at, told: denial.to_string() };
                    return Err(Refusal::from(denial).withholding(withheld));
                }
            }
        }
        Ok(())
    }

    fn report(&self, ToolCall { id, name, .. }: ToolCall<'_>, denial: &Denial) {
        let Some((context, origin)) = self.context.as_ref().filter(|_| denial.cause() != Cause::Abandoned) else {
            return;
        };
        let mut effect = Effect::new(Dimension::Model, DENIED_ACTION, format!("{name:.256}"), EffectState::Denied);
        effect.tool_call_id = recorded_id(id);
        if self.caller == Caller::Loop {
            effect = effect.with("told", denial.to_string());
        }
        if let Err(cause) = context.report(effect.with("rule", denial.reason()), origin) {
            tracing::error!(%cause, "a denied tool call could not be recorded");
        }
    }
}

fn recorded_id(id: &str) -> Option<String> {
    (!id.is_empty()).then(|| format!("{id:.256}"))
}

/// Whether an event, read alone, might be the start of a tool call.
fn may_call(api: Api, block: &[u8]) -> bool {
    // Servers that number no items announce a call in an event that the fold passes over.
    if api == Api::Responses && memchr::memmem::find(block, b"\"call_id\"").is_some() {
        return true;
    }
    let mut fold = Fold::limited_events(api, usize::MAX);
    let failed = fold.push(block).is_err();
    let reply = fold.finish();
    let mut parts = reply.messages.iter().flat_map(|message| &message.parts);
    failed || reply.unreadable > 0 || parts.any(|part| matches!(part, Part::ToolCall { .. }))
}

/// A stream that flows up to its first tool call, and from there on is held.
struct Events {
    body: Body,
    fold: Fold,
    held: Vec<u8>,
    hold: Hold,
}

impl Events {
    /// The next events that may go out at once, or `None` at the stream's end.
    async fn next(&mut self) -> Option<Result<Bytes, BoxError>> {
        loop {
            let read = match self.body.next().await? {
                Ok(read) => read,
                failed => return Some(failed),
            };
            let (Self { fold, held, hold, .. }, mut free) = (&mut *self, Vec::new());
            let pushed = fold.push_blocks(&read, |block, _| {
                if held.is_empty() && !may_call(hold.api, block) { &mut free } else { &mut *held }
                    .extend_from_slice(block);
            });
            if pushed.is_err() || !free.is_empty() {
                return Some(pushed.map(|()| free.into()).map_err(Into::into));
            }
        }
    }

    async fn release(self) -> Bytes {
        let Self { mut fold, mut held, hold, .. } = self;
        fold.flush(|block, _| held.extend_from_slice(block));
        let reply = fold.finish();
        let calls = reply.messages.iter().any(|message| message.has_tool_calls());
        let decided = match reply.error.as_deref() {
            // A call may lack its last arguments, and some clients would run it all the same.
            error if !reply.complete && (calls || (hold.api == Api::Responses && !held.is_empty())) => {
                Err(Reason::Unreachable.because(format!(
                    "the tool calls of an unfinished reply are withheld: {}",
                    error.unwrap_or("it broke off")
                )))
            }
            _ => hold.decide(&reply).await,
        };
        decided.map_or_else(|refusal| refusal.event(hold.api).into(), |()| held.into())
    }

    fn into_body(self) -> Body {
        // Gemini's SDK takes a comment for an error.
        let keep_alive = if self.hold.api == Api::Gemini { Duration::MAX } else { KEEP_ALIVE };
        let reads = stream::unfold(Some(self), |events| async move {
            let mut events = events?;
            Some(match events.next().await {
                Some(Ok(free)) => (Ok(free), Some(events)),
                Some(failed) => (failed, None),
                None => (Ok(events.release().await), None),
            })
        });
        Body::from_stream(stream::unfold(reads.boxed(), move |mut reads| async move {
            let read = tokio::time::timeout(keep_alive, reads.next()).await;
            Some((read.unwrap_or(Some(Ok(Bytes::from_static(b": held\n\n"))))?, reads))
        }))
    }
}
