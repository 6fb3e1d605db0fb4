//! Answering the Gateway's calls from the record.

use std::{sync::Arc, time::Duration};

use bundle::{
    Digest,
    exchange::{Api, Ending, Exchange, Operation},
    transcript::{Message, Part},
};
use http::{HeaderValue, Response, header};
use pvisor_core::driver::ProcessActivity;

use super::{
    Replay,
    original::{self, Step},
    progress::{Decision, Signs},
    volatile::Renamed,
};
use crate::{
    Body, BoxError, Call, Fold, Scripted, Upstream,
    api::{Endpoint, Request, render::Answer, shape::portable},
    error::explain,
    flight::Flight,
    lock,
    refusal::{Reason, Refusal},
    upstream::respond,
};

/// `None` sends the call on to the upstream.
type Answered = Result<Option<Response<Body>>, Refusal>;

impl Replay {
    pub(crate) async fn answer(&self, flight: &Flight, endpoint: &Endpoint, request: Option<&Request>) -> Answered {
        let asked = flight.update(|live| live.exchange.clone()).ok_or_else(|| flight.ended())?;
        let turn = request.filter(|_| is_turn(&asked));
        let Some(request) = turn else {
            let reply = self.side_call(&asked, endpoint, request).await?;
            flight.update(|live| live.exchange.replayed = reply.as_ref().map(|_| 0));
            return Ok(reply);
        };
        if self.0.settings.after_prefix.is_some() && !self.0.opened.initialized() {
            let processes = processes(flight).await;
            lock(&self.0.leftovers).note(&processes, flight.is_inside(), asked.user_agent.as_deref());
        }
        match self.decide(&asked, request) {
            Decision::Serve(index) => {
                flight.update(|live| live.exchange.replayed = Some(index as u64 + 1));
                let step = &self.0.prefix.steps()[index];
                lock(&self.0.leftovers).has_begun |= step.is_acted_on();
                flight.update(|live| live.denied_before.clone_from(&step.replaced));
                match &step.withheld {
                    Some(denied) => Err(denied.again(step, rebuilt(step, None, index as u64 + 1, asked.api))),
                    None => self.serve(index, &asked, request).map(Some).map_err(unservable),
                }
            }
            Decision::Diverged(index) => Err(self.diverged(index)),
            Decision::Unexpected if self.0.settings.stop_on_divergence => {
                Err(self.stop("the replay diverged: this call has no place in the record".to_owned()))
            }
            Decision::Unexpected if !self.goes_live() => {
                Err(Reason::Replay.because("the record has no reply to this call"))
            }
            Decision::Unexpected => Ok(None),
            Decision::Beyond(replaces) => {
                self.leave_prefix(flight).await?;
                flight.update(|live| live.replaces = replaces);
                Ok(None)
            }
        }
    }

    /// Refuses a request again that the original refused, since its tool's result holds those words.
    pub(crate) fn refuse_again<T>(&self, check: impl FnOnce() -> Result<T, Refusal>) -> Result<(), Refusal> {
        let refusals = &self.0.prefix.record.refusals;
        match (!refusals.is_empty()).then(check) {
            Some(Err(refusal)) if refusals.contains(&refusal.message) => Err(refusal),
            _ => Ok(()),
        }
    }

    fn goes_live(&self) -> bool {
        self.0.goes_live.get() == Some(&true)
    }

    fn stop(&self, message: String) -> Refusal {
        self.0.stopped.send_replace(true);
        Reason::Replay.because(message)
    }

    fn diverged(&self, index: usize) -> Refusal {
        self.stop(format!("the replay diverged at step {}: the observation is not the recorded one", index + 1))
    }

    fn decide(&self, asked: &Exchange, request: &Request) -> Decision {
        let (prefix, mut progress) = (&self.0.prefix, lock(&self.0.progress));
        let is_compared = progress.first_live.is_some() || prefix.length == prefix.record.steps.len();
        if progress.is_over && is_compared && progress.marks.iter().all(|mark| mark.is_served() || mark.skipped) {
            return Decision::Beyond(None);
        }
        let signs = Signs {
            model: asked.model.as_deref(),
            agent: asked.agent.as_deref(),
            continues: asked.continues.as_deref(),
            offers_tools: request.tools().is_some(),
            is_retry: asked.retry.is_some(),
            may_go_live: self.goes_live(),
        };
        let pieces: Vec<_> = request.history().collect();
        let backwards = pieces.into_iter().rev().map(|(_, piece)| Arc::new(request.message(piece)));
        let decision = progress.decide((prefix, &self.0.settings), backwards, &signs);
        self.0.moved.send_replace(());
        decision
    }

    /// Lets a call go live, once the other conversations have finished the prefix or stand still.
    async fn leave_prefix(&self, flight: &Flight) -> Result<(), Refusal> {
        let (shared, mut moved) = (&self.0, self.0.moved.subscribe());
        let stopper = || lock(&shared.progress).divergence.filter(|_| shared.settings.stop_on_divergence);
        let has_waited_enough = || lock(&shared.progress).has_waited_enough();
        // Nothing moves for a client that makes one call at a time, so only its first such call waits.
        while !has_waited_enough() && stopper().is_none() {
            if tokio::time::timeout(shared.settings.timeout, moved.changed()).await.is_err() {
                lock(&shared.progress).is_impatient = true;
            }
        }
        if let Some(index) = stopper() {
            return Err(self.diverged(index));
        }
        if !self.goes_live() {
            let step = shared.prefix.step();
            return Err(self.stop(format!("the replay ends after step {step}, and there is no upstream to go on with")));
        }
        let is_over = {
            let mut progress = lock(&shared.progress);
            progress.is_over |= progress.is_settled();
            progress.is_over
        };
        if let Some(hook) = shared.settings.after_prefix.as_ref().filter(|_| is_over && !shared.opened.initialized())
            && self.outlast_leftovers(flight).await
        {
            let failed = |cause: BoxError| self.stop(format!("the replay cannot go live: {}", explain(&*cause)));
            shared.opened.get_or_try_init(hook).await.map_err(failed)?;
        }
        Ok(())
    }

    /// Whether all that the prefix started has ended. Only the first call waits for that.
    async fn outlast_leftovers(&self, flight: &Flight) -> bool {
        let patience = if lock(&self.0.leftovers).has_looked() { Duration::ZERO } else { self.0.settings.timeout };
        let began = tokio::time::Instant::now();
        loop {
            let processes = processes(flight).await;
            if !lock(&self.0.leftovers).remain(&processes) {
                return true;
            }
            if began.elapsed() >= patience {
                return false;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    fn serve(&self, index: usize, asked: &Exchange, request: &Request) -> Result<Response<Body>, BoxError> {
        let (step, number) = (&self.0.prefix.steps()[index], index as u64 + 1);
        let recorded = step.call.as_ref().map(|call| &call.exchange);
        let form = |exchange: &Exchange| (exchange.api, exchange.stream, exchange.request.contains("alt=sse"));
        let exact =
            step.call.as_ref().filter(|call| form(&call.exchange) == form(asked)).and_then(|call| call.reply.as_ref());
        let mut progress = lock(&self.0.progress);
        let renamed = progress.renamed.reply(&step.reply);
        progress.marks[index].rebuilt = exact.is_none() || renamed.is_some();
        let body = match &renamed {
            Some(reply) => exact.and_then(|body| with_ids(body, reply, &progress.renamed, asked.api)),
            None => exact.cloned(),
        };
        if let Some(body) = &body {
            progress.name(
                index,
                recorded.and_then(|recorded| recorded.reply_id.as_deref()),
                asked.continues.as_deref(),
            );
            return Ok(as_recorded(body));
        }
        progress.name(index, Some(&format!("resp_{number}")), asked.continues.as_deref());
        drop(progress);
        let usage = recorded.and_then(|recorded| recorded.usage).unwrap_or_default();
        // Counts from a foreign journal are added up.
        let count = |tokens: Option<u64>| tokens.unwrap_or(0).min(u32::MAX.into());
        let answer = Answer {
            number,
            model: asked.model.as_deref().unwrap_or_default(),
            message: &rebuilt(step, renamed, number, asked.api),
            input_tokens: count(usage.prompt_tokens),
            output_tokens: count(usage.completion_tokens),
        };
        respond(&answer, request, asked.stream, &asked.request)
    }

    /// The prefix needs no provider for these either: each gets its recorded reply, or an estimate.
    async fn side_call(&self, asked: &Exchange, endpoint: &Endpoint, request: Option<&Request>) -> Answered {
        let text = request.map_or("", |request| request.text.as_str());
        {
            let mut progress = lock(&self.0.progress);
            if self.goes_live() && progress.is_settled() && asked.operation != Operation::Retrieve {
                return Ok(None);
            }
            let (calls, digest) = (&self.0.prefix.record.side_calls, Digest::of(text.as_bytes()));
            let rank = |&at: &usize| {
                let is_new = !progress.side_calls.contains(&at);
                (calls[at].request == digest, is_new, if is_new { usize::MAX - at } else { at })
            };
            let fits = |&at: &usize| calls[at].line == asked.request && (rank(&at).0 || rank(&at).1);
            if let Some(at) = (0..calls.len()).filter(fits).max_by_key(rank) {
                progress.side_calls.insert(at);
                return Ok(Some(as_recorded(&calls[at].reply)));
            }
        }
        match asked.operation {
            Operation::CountTokens | Operation::Models => {
                let call = Call::new(endpoint, asked.model.clone(), false, http::Request::new(text.to_owned().into()));
                Scripted::new([]).send(call).await.map(Some).map_err(unservable)
            }
            _ if self.goes_live() => Ok(None),
            _ => Err(Reason::Replay.because("the record has no reply to this call")),
        }
    }

    /// A call has ended. `replaces` is the recorded step in whose place it went live.
    pub(crate) fn finished(&self, exchange: &mut Exchange, replaces: Option<usize>, reply: Option<&Message>) {
        if let Some(step) = exchange.replayed {
            // A rebuilt reply has to state counts, even where none are known.
            let step = step.checked_sub(1).and_then(|index| self.0.prefix.steps().get(index as usize));
            exchange.usage = step.and_then(|step| step.call.as_ref()?.exchange.usage);
        } else if is_turn(exchange) && exchange.ending != Ending::Refused {
            let mut progress = lock(&self.0.progress);
            progress.live_calls += 1;
            reply.inspect(|reply| progress.note_live(reply));
            if let (Ending::Complete, Some(index), Some(reply)) = (exchange.ending, replaces, reply) {
                progress.first_live.get_or_insert_with(|| (index, reply.clone()));
            }
        }
    }
}

async fn processes(flight: &Flight) -> Vec<ProcessActivity> {
    match flight.run() {
        Some(run) => run.processes().await.unwrap_or_default(),
        None => Vec::new(),
    }
}

pub(super) fn is_turn(exchange: &Exchange) -> bool {
    matches!(exchange.operation, Operation::Generate | Operation::Compact)
}

fn unservable(cause: BoxError) -> Refusal {
    Reason::Replay.because(format!("the recorded reply cannot be served: {}", explain(&*cause)))
}

fn as_recorded(body: &original::Body) -> Response<Body> {
    let mut response = Response::new(body.bytes.clone().into());
    let content_type = body.content_type.as_deref().and_then(|kind| HeaderValue::from_str(kind).ok());
    response.headers_mut().extend(content_type.map(|kind| (header::CONTENT_TYPE, kind)));
    response
}

/// The recorded bytes with the replay's ids, if that gives the calls of `expected`. A stream may have split an id.
fn with_ids(body: &original::Body, expected: &Message, renamed: &Renamed, api: Api) -> Option<original::Body> {
    let text = renamed.text(str::from_utf8(&body.bytes).ok()?).into_owned();
    let is_events = body.content_type.as_deref().is_some_and(|kind| kind.starts_with("text/event-stream"));
    let mut fold = if is_events { Fold::events(api) } else { Fold::json(api) };
    fold.push(text.as_bytes()).ok()?;
    let is_right = fold.finish().messages.first()?.tool_calls().eq(expected.tool_calls());
    is_right.then(|| original::Body { content_type: body.content_type.clone(), bytes: text.into() })
}

/// A step's reply, or its `renamed` form, for a client of this API, with an id for each call.
pub(super) fn rebuilt(step: &Step, renamed: Option<Message>, number: u64, api: Api) -> Message {
    let mut reply = portable(renamed.unwrap_or_else(|| Message::clone(&step.reply)), step.api(), api);
    for (at, part) in reply.parts.iter_mut().enumerate() {
        if let Part::ToolCall { id, .. } = part
            && id.is_empty()
        {
            *id = format!("call_{number}_{at}");
        }
    }
    reply
}
