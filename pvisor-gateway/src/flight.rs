//! Calls in flight. However one ends, it is charged and recorded exactly once.

mod live;

use std::{
    borrow::Cow,
    collections::HashMap,
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bundle::{
    Outcome,
    exchange::{Api, Exchange},
};
use bytes::Bytes;
use futures::task::AtomicWaker;
use http::{Response, header};
use http_body::{Body as _, Frame, SizeHint};
use pvisor_core::{driver::Context as RunContext, governance::Gate};

use crate::{
    Body, BoxError, Budget, Gateway, GatewayLimits, Result,
    api::Request,
    capture::Capture,
    coding::Decoder,
    gates::Gates,
    headers,
    hold::Hold,
    lock,
    proxy::Caller,
    refusal::{Reason, Refusal},
    stand_in::StandIn,
    stops::{Asker, Stops},
};
use live::{End, Live};

/// A Gateway's calls for one Attempt, or for none.
pub(crate) struct Session {
    pub(crate) capture: Option<Capture>,
    gates: Gates,
    /// Whether it serves an Attempt.
    is_bound: bool,
    stops: Arc<Stops>,
    board: Mutex<Board>,
    /// The replies and conversations that the provider keeps for this session, by id.
    stored: Mutex<HashMap<String, Stored>>,
}

#[derive(Default)]
struct Board {
    closed: bool,
    last_number: u64,
    flights: HashMap<u64, Arc<Slot>>,
}

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) model: String,
    /// The size of the history up to and with it, once its usage has been seen.
    pub(crate) tokens: Option<u64>,
}

/// Both the call's own task and [`Session::close`] can end it. The lock is held until it is recorded.
struct Slot {
    live: Mutex<Option<Live>>,
    waker: AtomicWaker,
}

impl Session {
    pub(crate) fn new(capture: Option<Capture>, gates: Gates, is_bound: bool) -> Arc<Self> {
        let stops = Arc::new(Stops::new(capture.as_ref().map(|capture| capture.context.clone())));
        Arc::new(Self { capture, gates, is_bound, stops, board: Mutex::default(), stored: Mutex::default() })
    }

    pub(crate) fn begin(
        self: Arc<Self>,
        gateway: &Gateway,
        exchange: Exchange,
        caller: Caller,
    ) -> Result<Flight, Refusal> {
        if !self.is_open() {
            return Err(self.ended());
        }
        let mut origin = Default::default();
        if let Some(capture) = &self.capture {
            capture.catch_up().map_err(|cause| Reason::Unrecordable.because(cause.to_string()))?;
            if caller == Caller::Inside {
                origin = capture.origin();
            }
        }
        let mut live = Live::new(gateway.clone(), exchange, origin, caller);
        live.conversations = self.capture.as_ref().and_then(|capture| capture.conversations.clone());
        let slot = Arc::new(Slot { live: Mutex::new(Some(live)), waker: AtomicWaker::new() });
        let mut board = lock(&self.board);
        if board.closed {
            return Err(self.ended());
        }
        board.last_number += 1;
        let number = board.last_number;
        board.flights.insert(number, Arc::clone(&slot));
        drop(board);
        Ok(Flight { caller, session: self, number, slot })
    }

    pub(crate) fn is_open(&self) -> bool {
        self.outcome().is_none() && !lock(&self.board).closed
    }

    fn outcome(&self) -> Option<Outcome> {
        self.capture.as_ref()?.context.outcome()
    }

    /// The answer to a call once the session is no longer open.
    pub(crate) fn ended(&self) -> Refusal {
        let outcome = self.outcome().map(|outcome| format!(" ({outcome})")).unwrap_or_default();
        Reason::Ended.because(format!("the Attempt has ended{outcome}"))
    }

    pub(crate) fn budget(&self) -> Option<&Budget> {
        self.gates.budget.as_ref()
    }

    pub(crate) fn was_used(&self) -> bool {
        lock(&self.board).last_number > 0
    }

    pub(crate) fn reopen(&self) {
        lock(&self.board).closed = false;
    }

    /// Nothing is recorded after this returns.
    pub(crate) fn close(&self) -> Result<()> {
        let mut flights: Vec<_> = {
            let mut board = lock(&self.board);
            board.closed = true;
            board.flights.iter().map(|(number, slot)| (*number, Arc::clone(slot))).collect()
        };
        flights.sort_by_key(|(number, _)| *number);
        for (_, slot) in flights {
            slot.end(self, End::Cancelled(self.ended().message.into()));
            slot.waker.wake();
        }
        self.capture.as_ref().map_or(Ok(()), |capture| {
            capture.effects.flush();
            capture.catch_up()
        })
    }
}

impl Slot {
    fn end(&self, session: &Session, end: End) {
        let mut live = lock(&self.live);
        if let Some(live) = live.take() {
            live.finish(session, end);
        }
    }
}

/// One call. If it is dropped before its end, the client has left.
pub(crate) struct Flight {
    caller: Caller,
    session: Arc<Session>,
    number: u64,
    slot: Arc<Slot>,
}

impl Flight {
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut Live) -> T) -> Option<T> {
        lock(&self.slot.live).as_mut().map(change)
    }

    pub(crate) fn stored(&self, id: &str) -> Option<Stored> {
        lock(&self.session.stored).get(id).cloned()
    }

    pub(crate) fn ended(&self) -> Refusal {
        self.session.ended()
    }

    /// The Attempt that the call belongs to.
    pub(crate) fn run(&self) -> Option<&RunContext> {
        self.session.capture.as_ref().filter(|_| self.session.is_bound).map(|capture| &capture.context)
    }

    pub(crate) fn is_inside(&self) -> bool {
        self.caller == Caller::Inside
    }

    /// A request's body without the secrets that the host gave the Attempt.
    pub(crate) fn without_secrets(&self, body: Bytes) -> Bytes {
        match self.session.capture.as_ref().map(|capture| capture.recorder().mask_json(&body)) {
            Some(Cow::Owned(masked)) => masked.into(),
            _ => body,
        }
    }

    /// Notes that the call is about to be sent, so that the death of the host does not hide it.
    pub(crate) fn announce(&self) -> Result<(), Refusal> {
        let announced = self.session.capture.as_ref().and_then(|capture| self.update(|live| live.announce(capture)));
        announced.unwrap_or(Ok(())).map_err(|cause| Reason::Unrecordable.because(cause.to_string()))
    }

    pub(crate) fn budget(&self) -> Option<&Budget> {
        self.session.budget()
    }

    pub(crate) fn model_gate(&self) -> Option<&Gate> {
        self.session.gates.models.as_ref()
    }

    /// What holds back the tool calls of this reply, if they are to be decided.
    pub(crate) fn hold(&self, reply: &Response<Body>) -> Option<Hold> {
        self.update(|live| reply.status().is_success().then(|| live.hold(&self.session, reply.headers()))?)?
    }

    /// Refuses an agent that would go on paying for nothing: its request ends in one `denial` too many, or has had too
    /// many replies cut. The host's own loop decides that for itself.
    pub(crate) fn check_progress(
        &self,
        request: &Request,
        denial: Option<&StandIn>,
        limits: GatewayLimits,
    ) -> Result<(), Refusal> {
        if self.caller != Caller::Loop {
            self.session.stops.check(request, denial, limits.cuts)?;
            self.session.stops.begin(Asker::of(self.is_inside(), Some(request), &[]));
        }
        Ok(())
    }

    pub(crate) async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        let mut work = pin!(work);
        poll_fn(|context| {
            self.slot.waker.register(context.waker());
            match self.update(|_| ()) {
                Some(()) => work.as_mut().poll(context),
                None => Poll::Ready(Err(self.ended())),
            }
        })
        .await
    }

    pub(crate) fn refuse(self, mut refusal: Refusal, api: Api) -> Response<Body> {
        self.update(|live| live.gateway.0.strict_mask.text(&mut refusal.message));
        let response = refusal.response(api);
        self.slot.end(&self.session, End::Refused(refusal));
        response
    }

    pub(crate) fn relay(self, reply: Response<Body>, api: Api) -> Response<Body> {
        let (mut head, body) = reply.into_parts();
        let mut length = None;
        let begun = self.update(|live| {
            let decoder = Decoder::of(&head.headers, live.gateway.0.limits.reply)?;
            length = body.size_hint().exact().filter(|_| decoder.is_none());
            headers::for_client(&mut head.headers);
            live.gateway.0.strict_mask.headers(&mut head.headers);
            // A stream may lose a chunk or gain an error.
            if live.replied(&head, body, decoder) {
                length = None;
            }
            Ok::<_, crate::coding::CodingError>(())
        });
        match begun {
            Some(Ok(())) => {}
            Some(Err(cause)) => return self.refuse(Reason::Broken.because(format!("the reply: {cause}")), api),
            None => return self.ended().response(api),
        }
        (head.version, head.extensions) = Default::default();
        if length == Some(0) {
            // Nobody polls an empty body.
            self.slot.end(&self.session, End::Relayed(Ok(())));
            return Response::from_parts(head, Bytes::new().into());
        }
        head.headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
        Response::from_parts(head, Body::new(Relayed { flight: self, length, done: false, failure: None }))
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.slot.end(&self.session, End::Cancelled("the client left".into()));
        lock(&self.session.board).flights.remove(&self.number);
    }
}

/// The body that the client reads.
struct Relayed {
    flight: Flight,
    /// What is still to come, if that is known.
    length: Option<u64>,
    done: bool,
    /// Breaks the connection after the last bytes, where no event can carry the error.
    failure: Option<String>,
}

impl http_body::Body for Relayed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = &mut *self;
        if !this.done {
            let Flight { session, slot, .. } = &this.flight;
            slot.waker.register(context.waker());
            let mut guard = lock(&slot.live);
            let Some((polled, is_events)) = guard.as_mut().and_then(|live| live.poll(context)) else {
                this.done = true;
                return Poll::Ready(Some(Err(session.ended().message.into())));
            };
            let progress = std::task::ready!(polled);
            // The record is written before the client can act on the reply's end.
            if let Some((end, live)) = progress.end.and_then(|end| Some((end, guard.take()?))) {
                this.done = true;
                this.failure = end.as_ref().err().filter(|_| !is_events).map(|refusal| refusal.message.clone());
                if let Some(message) = &mut this.failure {
                    live.gateway.0.strict_mask.text(message);
                }
                live.finish(session, End::Relayed(end));
            }
            if !progress.bytes.is_empty() {
                this.length = this.length.map(|length| length.saturating_sub(progress.bytes.len() as u64));
                return Poll::Ready(Some(Ok(Frame::data(progress.bytes))));
            }
        }
        Poll::Ready(this.failure.take().map(|message| Err(message.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.done && self.failure.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
