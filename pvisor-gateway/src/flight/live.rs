//! What is known of a call so far, and what it comes to at its end.

use std::{
    borrow::Cow,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use bundle::{
    Dimension, Effect, EffectState, Provisional, ProvisionalGuard,
    exchange::{Api, Ending, Exchange, Operation},
    transcript::Part,
};
use http::{HeaderMap, response::Parts};
use pvisor_core::driver::Origin;

use super::{Session, Stored};
use crate::{
    Body, Folded, Gateway, Recording,
    api::Request,
    budget::{Charge, Demand, Reservation, guess_tokens},
    capture::{Bodies, Capture},
    coding::Decoder,
    content_type, headers,
    hold::Hold,
    lock,
    proxy::Caller,
    refusal::{Reason, Refusal},
    relay::{Framing, Progress, Relay},
    stand_in::{DeniedCall, Turn},
    stops::{Asker, Verdict},
    turns::{Asking, Conversations},
};

/// What a reply that was cut short is charged for output that nobody saw.
const UNSEEN_OUTPUT: u64 = 1024;
/// How fast a model is taken to write, or to reason out of sight.
const TOKENS_PER_SECOND: u64 = 200;
/// How much of a prompt's end outlives the host. The rest is mostly in earlier exchanges.
const PROMPT_END: usize = 16 << 10;

pub(super) enum End {
    /// The Gateway answered in the provider's place.
    Refused(Refusal),
    Cancelled(Cow<'static, str>),
    Relayed(Result<(), Refusal>),
}

pub(crate) struct Live {
    pub(super) gateway: Gateway,
    pub(crate) exchange: Exchange,
    /// In a replay, the recorded step that this call goes live in place of.
    pub(crate) replaces: Option<usize>,
    /// In a replay, the calls of the reply that the original denied.
    pub(crate) denied_before: Vec<DeniedCall>,
    /// Known at once only of a request whose denied calls were put back.
    pub(crate) turn: Option<Turn>,
    caller: Caller,
    /// There if the Attempt takes a checkpoint at each turn.
    pub(super) conversations: Option<Arc<Conversations>>,
    asking: Option<Box<Asking>>,
    origin: Origin,
    began: Instant,
    request: Option<Arc<Request>>,
    reservation: Option<Reservation>,
    hide_usage: bool,
    content_type: Option<String>,
    relay: Option<Relay>,
    /// What a recovery records if the host dies now.
    held: Option<ProvisionalGuard>,
}

fn is_events(exchange: &Exchange, content_type: Option<&str>) -> bool {
    match content_type {
        Some(kind) => content_type::is_event_stream(kind.as_bytes()),
        None => exchange.stream && (exchange.api != Api::Gemini || exchange.request.contains("alt=sse")),
    }
}

fn mask_labels(gateway: &Gateway, exchange: &mut Exchange) {
    let Exchange { request: line, model, session: label, agent, parent_agent, user_agent, error, .. } = exchange;
    for text in [model, label, agent, parent_agent, user_agent].into_iter().flatten().chain([line]) {
        gateway.0.mask.text(text);
    }
    if let Some(text) = error {
        gateway.0.strict_mask.text(text);
    }
}

impl Live {
    pub(super) fn new(gateway: Gateway, exchange: Exchange, origin: Origin, caller: Caller) -> Self {
        Self {
            gateway,
            exchange,
            replaces: None,
            denied_before: Vec::new(),
            turn: None,
            caller,
            conversations: None,
            asking: None,
            origin,
            began: Instant::now(),
            request: None,
            reservation: None,
            hide_usage: false,
            content_type: None,
            relay: None,
            held: None,
        }
    }

    pub(crate) fn asked(&mut self, model: Option<String>, request: Option<Arc<Request>>) {
        self.exchange.model = model;
        if let Some(request) = &request {
            self.exchange.stream = request.stream;
            self.exchange.continues.clone_from(&request.continues);
            self.asking = self
                .conversations
                .take()
                .and_then(|all| all.ask(&self.exchange, request, self.caller == Caller::Inside));
        }
        self.request = request;
    }

    pub(crate) fn routed(&mut self, model: Option<&String>) {
        self.exchange.upstream_model = model.filter(|&model| Some(model) != self.exchange.model.as_ref()).cloned();
    }

    pub(crate) fn reserved(&mut self, reservation: Reservation, capped: bool, hide_usage: bool) {
        self.exchange.imposed_cap = reservation.imposed_cap().filter(|_| capped);
        (self.reservation, self.hide_usage) = (Some(reservation), hide_usage);
    }

    pub(super) fn announce(&mut self, capture: &Capture) -> bundle::Result<()> {
        const DIED: &str = "the host died during the call";
        let mut exchange = Exchange::clone(&self.exchange);
        (exchange.ending, exchange.error) = (Ending::Incomplete, Some(DIED.to_owned()));
        if let Some(reservation) = &self.reservation {
            let input = self.guess_input(reservation);
            let output = UNSEEN_OUTPUT.min(reservation.cap.unwrap_or(u64::MAX));
            exchange.estimated_tokens = Some(input.saturating_add(output));
            exchange.estimated_cost_usd = Some(reservation.demand.rates.cost(input, output)).filter(|usd| *usd > 0.0);
        }
        mask_labels(&self.gateway, &mut exchange);
        let model = exchange.upstream_model.as_ref().or(exchange.model.as_ref()).unwrap_or(&exchange.request);
        let mut effect = Effect::new(Dimension::Model, exchange.operation.to_string(), model, EffectState::Unknown);
        effect.tool_call_id = self.origin.tool_call_id().map(str::to_owned);
        effect.command = self.origin.command().map(str::to_owned);
        let mut held = Provisional::new().record(&exchange)?.record(&effect.with("count", 1).with("error", DIED))?;
        if let Some(request) = self.request.as_ref().filter(|_| self.gateway.0.recording != Recording::Metadata)
            && let Some((_, last)) = request.history().last()
        {
            let start = request.text.ceil_char_boundary(last.range.end.saturating_sub(PROMPT_END));
            held = held.artifact("the end of a request in flight", &request.text[start..last.range.end]);
        }
        self.held = Some(capture.recorder().hold(held)?);
        Ok(())
    }

    /// A reply that the provider has kept brings its tool calls when it is retrieved.
    pub(super) fn hold(&mut self, session: &Session, headers: &HeaderMap) -> Option<Hold> {
        let is_decided = session.gates.tools.is_some() || !self.denied_before.is_empty();
        (is_decided && matches!(self.exchange.operation, Operation::Generate | Operation::Retrieve)).then(|| Hold {
            gateway: self.gateway.clone(),
            gate: session.gates.tools.clone().unwrap_or_default(),
            denied_before: std::mem::take(&mut self.denied_before),
            api: self.exchange.api,
            caller: self.caller,
            is_events: is_events(&self.exchange, headers::label(headers, &["content-type"]).as_deref()),
            context: session.capture.as_ref().map(|capture| (capture.context.clone(), self.origin.clone())),
            stops: Arc::clone(&session.stops),
            request: self.request.clone(),
            turn: self.turn.unwrap_or_else(|| self.request.as_deref().map(Turn::first).unwrap_or_default()),
        })
    }

    /// Returns whether the reply is a stream of events.
    pub(super) fn replied(&mut self, head: &Parts, body: Body, decoder: Option<Decoder>) -> bool {
        let exchange = &mut self.exchange;
        exchange.status = Some(head.status.as_u16());
        exchange.request_id = headers::label(&head.headers, &["x-request-id", "request-id"]);
        self.content_type = headers::label(&head.headers, &["content-type"]);
        let is_error = !head.status.is_success();
        let is_events = is_events(exchange, self.content_type.as_deref()) && !is_error;
        let keep_sent = self.gateway.0.recording == Recording::Full;
        let framing = Framing { api: exchange.api, is_events, is_error, hide_usage: self.hide_usage, keep_sent };
        self.relay = Some(Relay::new(&self.gateway.0, body, decoder, framing));
        is_events
    }

    /// The relay's progress, and whether it relays events.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Option<(Poll<Progress>, bool)> {
        let relay = self.relay.as_mut()?;
        if self.asking.as_mut().is_some_and(|asking| asking.poll_checkpoint(context, &mut self.exchange).is_pending()) {
            return Some((Poll::Pending, relay.is_events));
        }
        let polled = relay.poll(&self.gateway.0, self.exchange.api, context);
        if let Some(asking) = &mut self.asking {
            asking.note_streaming(|| relay.fold.has_tool_call());
        }
        if polled.is_ready() && self.exchange.first_byte_us.is_none() {
            self.exchange.first_byte_us = Some(self.began.elapsed().as_micros() as u64);
        }
        Some((polled, relay.is_events))
    }

    pub(super) fn finish(mut self, session: &Session, end: End) {
        self.exchange.duration_us = self.began.elapsed().as_micros() as u64;
        if let End::Refused(refusal) = &end {
            session.gates.refused(self.exchange.model.as_deref(), refusal);
        }
        let refusal = match &end {
            End::Refused(refusal) | End::Relayed(Err(refusal)) => Some(refusal.clone()),
            _ => None,
        };
        let (mut reply, mut sent, billable) = self.conclude(end);
        let gateway = Arc::clone(&self.gateway.0);
        if reply.messages.iter_mut().filter_map(|message| gateway.mask.message(message).then_some(())).count() > 0 {
            sent.clear();
            self.exchange.error =
                Some("the reply spelt out a real key in pieces, so its bytes are not kept".to_owned());
        }
        let exchange = &mut self.exchange;
        (exchange.reply_id, exchange.reply_model) = (reply.id.take(), reply.model.take());
        (exchange.stop_reason, exchange.usage) = (reply.stop_reason.take(), reply.usage);
        gateway
            .provider_access
            .remember(std::mem::take(&mut reply.item_ids).into_iter().chain(exchange.reply_id.clone()));
        if exchange.replayed.is_none() {
            self.remember(session);
            self.charge(session, &reply, billable);
        }
        if let Some(asking) = self.asking.take() {
            asking.finish(&mut self.exchange, reply.messages.first());
        }
        if let Some(replay) = &gateway.replay {
            replay.finished(&mut self.exchange, self.replaces, reply.messages.first());
        }

        mask_labels(&self.gateway, &mut self.exchange);
        let Self { exchange, origin, request, content_type, caller, held, .. } = self;
        if let Some(verdict) = Verdict::of(&exchange, refusal.as_ref(), &reply.messages) {
            // An agent can do its work without the provider's tools, so that refusal overrules no success.
            let is_optional = refusal.as_ref().is_some_and(|refusal| refusal.reason == Reason::Reach);
            let asker = Asker::of(caller == Caller::Inside && !is_optional, request.as_deref(), &reply.messages);
            session.stops.note(asker, request.as_deref(), verdict);
        }
        if let Some(capture) = &session.capture {
            let bodies = Bodies { request: request.as_deref(), replies: reply.messages, content_type, sent };
            capture.record(exchange, bodies, origin);
        }
        drop(held);
    }

    /// Sets the ending, and gives the reply, the bytes sent, and whether the provider may have done any work.
    fn conclude(&mut self, end: End) -> (Folded, Vec<u8>, bool) {
        let exchange = &mut self.exchange;
        // An error's own words may quote the prompt.
        let quotable = self.gateway.0.recording != Recording::Metadata;
        let Some(Relay { fold, sent, is_events, .. }) = self.relay.take() else {
            let (mut sent, mut billable) = (Vec::new(), true);
            (exchange.ending, exchange.error) = match end {
                End::Refused(refusal) => {
                    exchange.status = Some(refusal.reason.describe().0.as_u16());
                    sent = refusal.json(exchange.api).to_string().into();
                    billable = matches!(refusal.reason, Reason::Broken | Reason::Silent);
                    self.content_type = Some("application/json".to_owned());
                    let tried = billable || refusal.reason == Reason::Unreachable;
                    (if tried { Ending::Failed } else { Ending::Refused }, Some(refusal.message))
                }
                End::Cancelled(cause) => (Ending::Incomplete, Some(cause.into_owned())),
                End::Relayed(_) => (Ending::Incomplete, None),
            };
            return (Folded::default(), sent, billable);
        };
        let status = exchange.status.filter(|status| !(200..300).contains(status));
        let excerpt = status.map(|_| fold.excerpt());
        // Chat's usage follows its finish reason, so only the end marker shows that nothing was missed.
        let had_all = is_events && (fold.has_end_marker() || (exchange.api == Api::Gemini && fold.has_ended()));
        let mut reply = fold.finish();
        let theirs = excerpt.or(reply.error.take()).map(|text| match status {
            _ if quotable && !text.is_empty() => text,
            Some(status) => format!("the provider answered with status {status}"),
            None => "the provider reported an error".to_owned(),
        });
        let unreadable =
            (reply.unreadable > 0).then(|| format!("{} parts of the reply are not JSON", reply.unreadable));
        (exchange.ending, exchange.error) = match end {
            _ if theirs.is_some() => (Ending::Failed, theirs),
            End::Relayed(Err(refusal)) | End::Refused(refusal) => (Ending::Incomplete, Some(refusal.message)),
            // An SDK may hang up as soon as it has seen the end marker.
            End::Cancelled(cause) if !had_all => (Ending::Incomplete, Some(cause.into_owned())),
            _ => (Ending::Complete, unreadable),
        };
        (reply, sent, status.is_none())
    }

    /// Notes a reply that the provider keeps. Its usage is recorded once, however often it is asked for.
    fn remember(&mut self, session: &Session) {
        let exchange = &mut self.exchange;
        let model = exchange.upstream_model.as_ref().or(exchange.model.as_ref());
        let (Api::Responses, Some(id), Some(model)) = (exchange.api, &exchange.reply_id, model) else {
            return;
        };
        let mut stored = lock(&session.stored);
        if exchange.operation == Operation::Retrieve && stored.get(id).is_some_and(|known| known.tokens.is_some()) {
            exchange.usage = None;
            return;
        }
        let tokens =
            exchange.usage.and_then(|usage| Some(usage.prompt_tokens?.saturating_add(usage.completion_tokens?)));
        let conversation = exchange.continues.iter().filter(|id| id.starts_with("conv"));
        stored.extend(conversation.chain([id]).map(|id| (id.clone(), Stored { model: model.clone(), tokens })));
    }

    fn guess_input(&self, reservation: &Reservation) -> u64 {
        let shown = || self.request.as_ref().map_or(0, |request| guess_tokens(request.text.len()));
        Some(reservation.demand.input_guess).filter(|guess| *guess > 0).unwrap_or_else(shown)
    }

    fn charge(&mut self, session: &Session, reply: &Folded, billable: bool) {
        let exchange = &mut self.exchange;
        let called = exchange.upstream_model.as_ref().or(exchange.model.as_ref());
        let named = self.request.iter().flat_map(|request| &request.models).map(|(model, _)| model);
        let price = self.gateway.0.routing.price(called, named, exchange.reply_model.as_ref());
        let usage = exchange.usage.unwrap_or_default();
        // A count from before the end of the reply is not what the provider will charge.
        let is_final = (exchange.ending == Ending::Complete || reply.bill.is_final) && !reply.bill.has_opening_count;
        if let Some(usage) = exchange.usage.as_mut().filter(|_| !is_final) {
            (usage.completion_tokens, usage.reasoning_tokens) = (None, None);
        }
        let mut bill = reply.bill.clone();
        bill.tier = bill.tier.or_else(|| self.request.as_ref()?.tier.clone().filter(|_| !bill.tier_is_stated));
        let further = |model: &str| {
            let named = self.request.iter().flat_map(|request| &request.models).map(|(model, _)| model);
            let stem = named.chain(called).filter(|name| model.starts_with(*name)).max_by_key(|name| name.len());
            let prices = &self.gateway.0.routing.prices;
            prices.get(model).or_else(|| prices.get(stem?))
        };
        // A server that knows no price may state a cost of zero.
        let stated = bill.report.cost_usd().filter(|cost| *cost > 0.0 || price.is_none());
        let cost = stated.or_else(|| price?.cost(&bill, further));
        exchange.cost_usd = cost.filter(|_| is_final && exchange.usage.is_some());

        let Some(reservation) = self.reservation.take().filter(|_| billable || exchange.usage.is_some()) else {
            return;
        };
        let input = usage.prompt_tokens.unwrap_or_else(|| {
            let shown = self.request.as_ref().map_or(0, |request| Demand::of(request, 0).input_guess);
            reservation.demand.input_guess.max(shown)
        });
        let parts = reply.messages.iter().flat_map(|message| &message.parts).map(|part| match part {
            Part::Text { text, .. } | Part::Reasoning { text, .. } | Part::ToolCall { arguments: text, .. } => {
                guess_tokens(text.len())
            }
            _ => 0,
        });
        let seen: u64 = parts.sum();
        // A count that is nothing beside the output that was seen is a filler.
        let reported = usage.completion_tokens.filter(|tokens| is_final && (*tokens > seen / 1000 || seen == 0));
        let output = reported.unwrap_or_else(|| {
            let guess = match exchange.ending {
                Ending::Complete if exchange.operation == Operation::Embed => 0,
                Ending::Complete if seen > 0 && reply.unreadable == 0 => seen,
                _ => (seen + UNSEEN_OUTPUT).max(exchange.duration_us / 1_000_000 * TOKENS_PER_SECOND),
            };
            let request = self.request.as_ref();
            let cap = reservation.cap.or_else(|| request?.cap()).unwrap_or(u64::MAX);
            guess
                .min(cap.saturating_mul(request.map_or(1, |request| request.copies)))
                .max(usage.completion_tokens.unwrap_or(0))
        });
        let (counted, doubtful) = (input.saturating_add(output), bill.report.doubtful_tokens());
        let tokens = if exchange.usage.is_some() { counted.saturating_add(doubtful) } else { counted.max(doubtful) };
        let input = tokens.saturating_sub(output);
        if tokens > counted || usage.prompt_tokens.and(reported).is_none() {
            exchange.estimated_tokens = Some(tokens);
        }
        let at_most = || {
            let known =
                price.and_then(|price| price.highest(bill.tier.as_deref(), input).or(price.highest(None, input)));
            let fees = price.map_or(0.0, |price| price.fees(&bill).flatten().sum());
            known.unwrap_or_default().max(reservation.demand.rates).cost(input, output) + fees
        };
        let known = exchange.cost_usd.filter(|_| stated.is_some() || exchange.estimated_tokens.is_none());
        let usd = known.unwrap_or_else(|| at_most().max(stated.unwrap_or(0.0)));
        exchange.estimated_cost_usd = (known.is_none() && usd > 0.0).then_some(usd);
        if let Some(gate) = &session.gates.models {
            gate.spend(tokens, usd);
        }
        reservation.settle(Charge { tokens, usd }, usage.prompt_tokens);
    }
}
