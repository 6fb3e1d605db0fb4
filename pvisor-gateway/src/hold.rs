//! Keeping the tool calls in a reply from the client until each is decided.

use std::{sync::Arc, time::Duration};

use bundle::{
    Digest, Dimension, Effect, EffectState,
    exchange::Api,
    lifecycle::StopCause,
    transcript::{Part, ToolCall},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Response, header::CONTENT_LENGTH};
use pvisor_core::{
    driver::{Context, Origin},
    governance::{Action, Cause, Gate},
};

use crate::{
    Body, BoxError, Fold, Folded, Gateway,
    api::Request,
    error::explain,
    proxy::Caller,
    refusal::{Reason, Refusal, Withheld},
    stand_in::{DeniedCall, DeniedReply, StandIn, Turn, replace_calls},
    stops::{Asker, Stops, Verdict},
};

/// How often a client that waits for a held stream is sent a comment, so that it does not give up.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// The action of the Effect that a denied call leaves.
pub(crate) const DENIED_ACTION: &str = "tool_call";

/// What it takes to decide the tool calls of one reply.
pub(crate) struct Hold {
    pub(crate) gateway: Gateway,
    pub(crate) gate: Gate,
    /// The calls that a replay denies again, whatever the gate would say.
    pub(crate) denied_before: Vec<DeniedCall>,
    pub(crate) api: Api,
    pub(crate) is_events: bool,
    pub(crate) caller: Caller,
    /// Where a denial becomes an Effect.
    pub(crate) context: Option<(Context, Origin)>,
    pub(crate) stops: Arc<Stops>,
    pub(crate) request: Option<Arc<Request>>,
    pub(crate) turn: Turn,
}

impl Hold {
    /// Gives a reply whose tool calls are all allowed ones or stand-ins, or an error in the place of them.
    pub(crate) async fn until_decided(self, reply: Response<Body>) -> Response<Body> {
        if !reply.status().is_success() {
            return reply;
        }
        let ((mut head, body), api) = (reply.into_parts(), self.api);
        if self.is_events {
            let events = Events { body, fold: Fold::limited_events(api, usize::MAX), held: Vec::new(), hold: self };
            return Response::from_parts(head, events.into_body());
        }
        let decided = async {
            let bytes = body.bytes().await.map_err(|cause| Reason::Unreachable.because(explain(&*cause)))?;
            let mut fold = Fold::json(api);
            fold.push(&bytes).map_err(|cause| Reason::Unreachable.because(cause.to_string()))?;
            self.release(&fold.finish(), bytes).await
        };
        match decided.await {
            Ok(bytes) => {
                head.headers.insert(CONTENT_LENGTH, bytes.len().into());
                Response::from_parts(head, bytes.into())
            }
            Err(refusal) => refusal.response(api),
        }
    }

    /// What the client gets for the bytes that were held.
    async fn release(&self, reply: &Folded, held: Bytes) -> Result<Bytes, Refusal> {
        if reply.unreadable > 0 {
            let cause = "a part of the reply cannot be read, so its tool calls cannot be decided";
            self.note(reply, Verdict::Cut(cause.to_owned()));
            return Err(Reason::ToolsDenied.because(cause));
        }
        let mut stand_ins = self.decide(reply).await.map_err(|refusal| self.withhold(reply, refusal))?;
        let kept = &self.gateway.0.stand_ins;
        kept.allow(reply.messages.iter().flat_map(|message| message.tool_calls()).map(|call| call.id));
        let Some(told) = stand_ins.first().map(|first| first.told().to_owned()) else { return Ok(held) };
        let Some(replaced) = replace_calls((self.api, self.is_events), &held, reply, &mut stand_ins) else {
            let cause = format!("{told}, and a reply of this form has no place to tell the model so");
            return Err(self.withhold(reply, Reason::ToolsDenied.because(cause)));
        };
        kept.keep(stand_ins);
        self.note(reply, Verdict::Stopped(StopCause::ToolDenied, format!("{told}, and the agent did not go on")));
        Ok(replaced)
    }

    /// Notes that the client gets an error in the place of the reply, so that a retry is not paid for.
    fn withhold(&self, reply: &Folded, refusal: Refusal) -> Refusal {
        if refusal.stop_cause().is_some() {
            self.note(reply, Verdict::Withheld(refusal.clone()));
        }
        refusal
    }

    fn note(&self, reply: &Folded, verdict: Verdict) {
        let request = self.request.as_deref();
        self.stops.note(Asker::of(self.caller == Caller::Inside, request, &reply.messages), request, verdict);
    }

    /// A stand-in for each denied call. The host's loop can tell the model itself, and gets the first denial.
    async fn decide(&self, reply: &Folded) -> Result<Vec<StandIn>, Refusal> {
        let mut stand_ins = Vec::new();
        // One after another, so that nobody is asked to approve a call whose reply is lost already.
        for (choice, message) in reply.messages.iter().enumerate() {
            let mut all = Vec::new();
            for (position, call) in message.tool_calls().enumerate() {
                let Err((refusal, rule)) = self.check(call, (choice, position)).await else { continue };
                let denied = DeniedCall { choice, position, told: refusal.message.clone() };
                let is_replaced = self.caller != Caller::Loop && refusal.stop_cause().is_some();
                rule.inspect(|rule| self.report(call, rule, &denied, is_replaced));
                if !is_replaced {
                    return Err(refusal.withholding(Withheld { reply: message.clone(), denied }));
                }
                all.push(denied);
            }
            if !all.is_empty() {
                stand_ins.extend(StandIn::all_of(DeniedReply {
                    message: message.clone(),
                    denied: all,
                    asked: self.turn,
                }));
            }
        }
        Ok(stand_ins)
    }

    /// With a denial comes its rule, unless the Attempt is over and nothing was decided.
    async fn check(&self, call: ToolCall<'_>, place: (usize, usize)) -> Result<(), (Refusal, Option<String>)> {
        if let Some(before) = self.denied_before.iter().find(|before| (before.choice, before.position) == place) {
            return Err((Reason::Denied.because(&before.told), Some("it was denied in the original".to_owned())));
        }
        let mut action = Action::tool_text(call.name, call.arguments);
        action.tool_call_id = recorded_id(call.id);
        self.gate.check(action).await.map_err(|denial| {
            let rule = (denial.cause() != Cause::Abandoned).then(|| denial.reason().to_owned());
            (denial.into(), rule)
        })
    }

    fn report(&self, call: ToolCall<'_>, rule: &str, denied: &DeniedCall, is_replaced: bool) {
        let Some((context, origin)) = &self.context else { return };
        let ToolCall { id, name, arguments, .. } = call;
        let mut effect = Effect::new(Dimension::Model, DENIED_ACTION, format!("{name:.256}"), EffectState::Denied);
        effect.tool_call_id = recorded_id(id);
        if is_replaced || self.caller == Caller::Loop {
            effect = effect.with("told", &*denied.told);
        }
        if is_replaced {
            let digest = Digest::of(arguments.as_bytes()).to_string();
            effect = effect.with("choice", denied.choice).with("position", denied.position).with("digest", digest);
        }
        if let Err(cause) = context.report(effect.with("rule", rule), origin) {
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
            _ => hold.release(&reply, held.into()).await,
        };
        decided.unwrap_or_else(|refusal| refusal.event(hold.api).into())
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
