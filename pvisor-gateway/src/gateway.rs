//! The Gateway itself.

use std::{
    convert::Infallible,
    fmt,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use bundle::Recorder;
use http::{Request, Response};
use pvisor_core::driver;

use crate::{
    Body, BoxError, Budget, Error, GatewayBuilder, GatewayLimits, Recording, Result, Spent, Upstream,
    capture::Capture,
    flight::Session,
    gates::Gates,
    lock,
    mask::{self, Mask},
    provider_access::ProviderAccess,
    replay::Replay,
    routing::{Routing, Table},
    stand_in::StandIns,
    stream_options::StreamOptions,
};

/// The model proxy of one Run. Clones are the same Gateway.
///
/// As a [`tower_service::Service`] it demands its [token](Self::token), as it does on a port.
#[derive(Clone)]
pub struct Gateway(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) routing: Routing,
    pub(crate) budget: Budget,
    pub(crate) recording: Recording,
    pub(crate) limits: GatewayLimits,
    pub(crate) ask_for_usage: bool,
    pub(crate) stream_options: StreamOptions,
    pub(crate) provider_access: ProviderAccess,
    pub(crate) replay: Option<Replay>,
    pub(crate) token: String,
    /// For what the model and the client say.
    pub(crate) mask: Mask,
    /// For errors and headers, where even a short key can be masked without harm.
    pub(crate) strict_mask: Mask,
    pub(crate) has_short_key: bool,
    /// They outlast a session, since a retry may resume the agent's conversation.
    pub(crate) stand_ins: StandIns,
    holds_tool_calls: bool,
    has_own_gate: bool,
    session: Mutex<Arc<Session>>,
}

impl Gateway {
    /// A Gateway that sends every model to one upstream, records everything and has no budget.
    pub fn new(upstream: impl Upstream) -> Self {
        let routes = Table::only(Arc::new(upstream) as Arc<dyn Upstream>);
        Self::assemble(
            Routing { routes, aliases: Table::empty(), allowed: None, prices: Table::empty() },
            Table::empty(),
            Self::builder(),
        )
    }

    /// For routes, aliases, an allow-list, prices, a budget, or other limits.
    pub fn builder() -> GatewayBuilder {
        GatewayBuilder::default()
    }

    pub(crate) fn assemble(routing: Routing, at_provider: Table<()>, settings: GatewayBuilder) -> Self {
        let keys: Vec<String> = routing.routes.entries().flat_map(|(_, upstream)| upstream.secrets()).collect();
        let capture =
            settings.recorder.map(|recorder| Capture::new(driver::Context::new(recorder), settings.recording));
        let gates =
            Gates::new(|kind| settings.gate.clone().filter(|gate| gate.governs(kind)), !settings.pass_tool_calls);
        Self(Arc::new(Shared {
            routing,
            budget: settings.budget.unwrap_or_default(),
            recording: settings.recording,
            limits: settings.limits,
            stream_options: StreamOptions::default(),
            ask_for_usage: !settings.leave_usage_alone,
            provider_access: ProviderAccess::new(at_provider, settings.self_contained),
            replay: settings.replay,
            token: format!("pvisor-{}", uuid::Uuid::new_v4().simple()),
            mask: Mask::new(&keys, mask::SHORTEST),
            strict_mask: Mask::new(&keys, mask::SHORTEST / 2),
            has_short_key: keys.iter().any(|key| key.len() < mask::SHORTEST),
            stand_ins: StandIns::default(),
            holds_tool_calls: !settings.pass_tool_calls,
            has_own_gate: settings.gate.is_some(),
            session: Mutex::new(Session::new(capture, gates, false)),
        }))
    }

    /// The placeholder that clients use as their API key. It is worth nothing anywhere else.
    pub fn token(&self) -> &str {
        &self.0.token
    }

    /// What has been charged to the Gateway's budget so far.
    pub fn spent(&self) -> Spent {
        self.0.budget.spent()
    }

    /// Cancels and records the calls in flight, and refuses later ones. A Run does this itself.
    ///
    /// It fails with [`Error::Unrecorded`] if the journal has not taken every exchange.
    pub fn close(&self) -> Result<()> {
        self.session().close()
    }

    pub(crate) fn session(&self) -> Arc<Session> {
        Arc::clone(&lock(&self.0.session))
    }

    /// Records into this Attempt from now on.
    pub(crate) fn bind(&self, context: driver::Context) -> Result<Arc<Session>> {
        if self.0.has_own_gate {
            return Err(Error::setting(
                "the Gateway's gate",
                "a Run has its own; give the Run the rules and the governor",
            ));
        }
        let mut session = lock(&self.0.session);
        let ids = |recorder: &Recorder| (recorder.run_id(), recorder.attempt_id());
        let (run, attempt) = ids(context.recorder());
        match session.capture.as_ref().map(|capture| ids(capture.recorder())) {
            // A rewind attaches again.
            Some((_, own)) if own == attempt => session.reopen(),
            // A Run that was refused before it started, and so never called, has no claim on the Gateway.
            Some((own, _)) if own != run && (session.is_open() || session.was_used()) => {
                return Err(Error::OtherRun { run_id: own });
            }
            Some((_, own)) if session.is_open() => return Err(Error::InUse { attempt_id: own }),
            _ => {
                let gates = Gates::new(|kind| context.gate(kind), self.0.holds_tool_calls);
                let (limits, spent) = context.model_budget();
                let budget = self.0.budget.for_attempt(limits, spent).filter(|_| limits != Default::default());
                *session = Session::new(Some(Capture::new(context, self.0.recording)), Gates { budget, ..gates }, true);
            }
        }
        Ok(Arc::clone(&session))
    }
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("recording", &self.0.recording)
            .field("spent", &self.spent())
            .finish_non_exhaustive()
    }
}

impl<B> tower_service::Service<Request<B>> for Gateway
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (gateway, request) = (self.clone(), request.map(Body::new));
        Box::pin(async move { Ok(gateway.handle(request, crate::proxy::Caller::Host).await) })
    }
}
