//! One call, from the client's request to the start of the provider's reply.

use std::{sync::Arc, time::Duration};

use bundle::exchange::{Api, Exchange, Operation};
use bytes::Bytes;
use http::{Response, header, request::Parts};
use http_body::Body as _;

use crate::{
    Body, Budget, Call, Gateway, Upstream,
    api::{Edit, Endpoint, Request, edit},
    budget::Demand,
    coding::Decoder,
    content_type,
    error::explain,
    flight::Flight,
    gates, headers,
    json::has_more_values,
    listing,
    price::Rates,
    refusal::{Reason, Refusal},
    stand_in::Restored,
};

/// A value of two bytes takes hundreds to record, so the size of a body does not bound that work.
const MOST_VALUES: usize = 500_000;
const UNNAMED_FALLBACKS: &str = "`fallbacks` must name its models, so that they can be checked";

/// Where a request comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A client of the host's, through a port or the service.
    Host,
    /// The host's own `chat` or `post`.
    Loop,
    /// A command of the Attempt.
    Inside,
}

/// A call that policy allows.
struct Plan<'a> {
    upstream: &'a Arc<dyn Upstream>,
    model: Option<String>,
    /// Further models that may answer in its place.
    fallbacks: Vec<String>,
    edits: Vec<Edit>,
}

impl Gateway {
    pub(crate) async fn handle(&self, request: http::Request<Body>, caller: Caller) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        Endpoint::complete_path(&mut head);
        let (endpoint, mut body) = (Endpoint::of(&head), Some(body));
        let api = endpoint.api;
        let response = match self.admit(&head, &endpoint, caller) {
            Err(refusal) => refusal.response(api),
            Ok(flight) => match flight.unless_cancelled(self.forward(&flight, head, &endpoint, &mut body)).await {
                Ok(reply) => match flight.hold(&reply) {
                    // Boxed, so that a call without a gate is no larger for it.
                    Some(hold) => Box::pin(hold.until_decided(flight.relay(reply, api))).await,
                    None => flight.relay(reply, api),
                },
                Err(refusal) => flight.refuse(refusal, api),
            },
        };
        discard(body);
        response
    }

    /// A request without the token is nobody's, so it is not recorded.
    fn admit(&self, head: &Parts, endpoint: &Endpoint, caller: Caller) -> Result<Flight, Refusal> {
        if !headers::has_token(&head.headers, &head.uri, self.token()) {
            tracing::debug!("a request without the Gateway's token was refused");
            return Err(Reason::Token.because("the API key is not this Run's token"));
        }
        let mut line = format!("{} {}", head.method, headers::target(&head.uri));
        line.truncate(line.floor_char_boundary(2048));
        let mut exchange = Exchange::new(endpoint.api, endpoint.operation, line);
        headers::read_labels(&head.headers, &mut exchange);
        self.session().begin(self, exchange, caller)
    }

    async fn forward(
        &self,
        flight: &Flight,
        mut head: Parts,
        endpoint: &Endpoint,
        body: &mut Option<Body>,
    ) -> Result<Response<Body>, Refusal> {
        if head.headers.get(header::UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
            return Err(Reason::WebSocket.because("websockets would escape policy and capture; use HTTP"));
        }
        if endpoint.operation == Operation::Unknown {
            return Err(Reason::Path.because(format!("{} {:.200} is not served", head.method, head.uri.path())));
        }
        let (mut bytes, mut request, mut denial) = (Bytes::new(), None, None);
        if endpoint.has_body() {
            bytes = self.read(&head, body).await?;
            if has_more_values(&bytes, MOST_VALUES) {
                return Err(
                    Reason::TooLarge.because(format!("the body is over the limit of {MOST_VALUES} JSON values"))
                );
            }
            if let Some(Restored { body, failures, turn, last }) = self.0.stand_ins.restore(endpoint.api, &bytes) {
                head.extensions.insert(failures);
                flight.update(|live| live.turn = Some(turn));
                (bytes, denial) = (body, last.filter(|_| turn.denials >= self.0.limits.denials));
            }
            bytes = flight.without_secrets(bytes);
            let text = String::from_utf8(self.0.mask.bytes(&bytes).into_owned());
            let text = text.map_err(|cause| Reason::Invalid.because(format!("the body is not UTF-8: {cause}")))?;
            let mut parsed = Request::parse(endpoint, text).map_err(|cause| Reason::Invalid.because(cause))?;
            head.extensions.get().inspect(|failures| parsed.note(failures));
            request = Some(Arc::new(parsed));
        }
        let in_path = endpoint.name.as_ref().filter(|_| endpoint.operation != Operation::Retrieve);
        let named =
            in_path.map(|(name, _)| name).or(request.as_ref().and_then(|request| Some(&request.models.first()?.0)));
        flight.update(|live| live.asked(named.cloned(), request.clone()));
        if let Some((replay, request)) = self.0.replay.as_ref().zip(request.as_ref()) {
            replay.refuse_again(|| self.0.provider_access.check(request, named.into_iter(), flight.run()))?;
        }
        if let Some(replay) = &self.0.replay
            && let Some(reply) = replay.answer(flight, endpoint, request.as_deref()).await?
        {
            return Ok(reply);
        }

        if let Some(request) = request.as_ref().filter(|_| endpoint.operation == Operation::Generate) {
            flight.check_progress(request, denial.as_deref(), self.0.limits)?;
        }

        let mut target = headers::target(&head.uri);
        headers::for_upstream(&mut head.headers);
        let mut plan = match (named, &endpoint.name) {
            (Some(name), _) => self.plan(flight, name, request.as_deref())?,
            (None, Some((id, _))) => self.plan_retrieval(flight, id)?,
            (None, None) => return listing::list(self, endpoint, with_target(head, &target)?).await,
        };
        if let (Some((name, start)), Some(model)) = (in_path, &plan.model) {
            target.replace_range(*start..start + name.len(), model);
        }
        let head = with_target(head, &target)?;
        flight.update(|live| live.routed(plan.model.as_ref()));
        if let Some(request) = &request {
            let removals =
                self.0.provider_access.check(request, plan.model.iter().chain(&plan.fallbacks), flight.run())?;
            // A tool that goes may have named a model by an alias.
            plan.edits.retain(|(range, _)| !removals.iter().any(|(removed, _)| removed.contains(&range.start)));
            plan.edits.extend(removals);
        }
        if let Some((gate, request)) = flight.model_gate().zip(request.as_ref()) {
            if request.any_model {
                return Err(Reason::Model.because(UNNAMED_FALLBACKS));
            }
            let is_priced = |model| !endpoint.is_metered() || self.0.routing.prices.get(model).is_some();
            let models = plan.model.iter().chain(&plan.fallbacks).map(|model| (model, is_priced(model))).collect();
            Box::pin(gates::decide_models(gate, models, &bytes)).await?;
        }

        let (mut ask, mut takes_options) = (None, None);
        if let Some(request) = request.as_ref().filter(|_| endpoint.is_metered()) {
            let demand = self.demand(flight, endpoint, request, &plan)?;
            let reservation = self.0.budget.reserve_within(flight.budget(), demand).await?;
            let lowered = reservation.imposed_cap().map(|cap| request.lower_cap(cap)).unwrap_or_default();
            ask = request.ask_for_usage.clone().filter(|_| self.0.ask_for_usage);
            takes_options =
                plan.model.as_ref().filter(|_| ask.is_some()).and_then(|it| self.0.stream_options.are_taken_by(it));
            ask.take_if(|_| takes_options == Some(false));
            flight.update(|live| live.reserved(reservation, !lowered.is_empty(), ask.is_some()));
            plan.edits.extend(lowered);
        }
        let stream = request.as_ref().is_some_and(|request| request.stream);
        if endpoint.has_body() {
            flight.announce()?;
        }
        let asked_for_events = stream && (endpoint.api != Api::Gemini || target.contains("alt=sse"));
        // The usage is our wish and not the client's, so a server that rejects the option is asked again without it.
        let plain = plan.model.clone().filter(|_| ask.is_some() && takes_options.is_none());
        let plain = plain
            .map(|model| (model, http::Request::from_parts(head.clone(), edit(bytes.clone(), plan.edits.clone()))));
        plan.edits.extend(ask);
        let request = http::Request::from_parts(head, edit(bytes, plan.edits));
        let mut reply = self.send(plan.upstream, Call::new(endpoint, plan.model, stream, request)).await?;
        if let Some((model, request)) = plain {
            let is_rejected = matches!(reply.status().as_u16(), 400 | 422);
            if is_rejected {
                reply = Box::pin(self.send(plan.upstream, Call::new(endpoint, Some(model.clone()), stream, request)))
                    .await?;
            }
            if reply.status().is_success() {
                self.0.stream_options.note(model, !is_rejected);
            }
        }
        Ok(content_type::correct(reply, asked_for_events).await)
    }

    pub(crate) async fn send(&self, upstream: &Arc<dyn Upstream>, call: Call) -> Result<Response<Body>, Refusal> {
        let silence = self.0.limits.idle_timeout;
        match tokio::time::timeout(silence, upstream.send(call)).await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(cause)) => {
                // Only a connection that was made can fail in HTTP.
                let reason = if cause.is::<hyper::Error>() { Reason::Broken } else { Reason::Unreachable };
                Err(reason.because(format!("the upstream failed: {}", explain(&*cause))))
            }
            Err(_) => Err(Reason::Silent.because(format!("the upstream sent nothing for {silence:?}"))),
        }
    }

    /// The body, decompressed. What is left of one that is refused stays in `body`.
    async fn read(&self, head: &Parts, body: &mut Option<Body>) -> Result<Bytes, Refusal> {
        let limits = self.0.limits;
        let too_large = || Reason::TooLarge.because(format!("the body is over the limit of {} bytes", limits.body));
        let decoder = Decoder::of(&head.headers, limits.decompressed)?;
        let (mut reads, mut size) = (Vec::new(), 0);
        while let Some(rest) = body {
            if rest.size_hint().lower().saturating_add(size) > limits.body as u64 {
                return Err(too_large());
            }
            match rest.next().await {
                Some(Ok(read)) => {
                    size += read.len() as u64;
                    reads.push(read);
                }
                Some(Err(cause)) => {
                    return Err(Reason::Invalid.because(format!("the body broke off: {}", explain(&*cause))));
                }
                None => *body = None,
            }
        }
        let bytes = if reads.len() == 1 { reads.swap_remove(0) } else { reads.concat().into() };
        Ok(match decoder {
            Some(mut decoder) => decoder.push(&bytes, true)?.into(),
            None => bytes,
        })
    }

    fn plan<'a>(&'a self, flight: &Flight, name: &'a str, request: Option<&Request>) -> Result<Plan<'a>, Refusal> {
        let routing = &self.0.routing;
        let (model, upstream) = routing.resolve(name)?;
        let mut plan = Plan { upstream, model: Some(model.to_owned()), fallbacks: Vec::new(), edits: Vec::new() };
        let Some(request) = request else {
            return Ok(plan);
        };
        if request.any_model && (routing.allowed.is_some() || self.budget(flight).is_metered()) {
            return Err(Reason::Model.because(UNNAMED_FALLBACKS));
        }
        for (named, range) in &request.models {
            let bare = named.strip_prefix("models/").filter(|_| request.api == Api::Gemini).unwrap_or(named);
            let further = if bare == name { model } else { routing.resolve(bare)?.0 };
            if further != bare {
                let renamed = format!("{}{further}", &named[..named.len() - bare.len()]);
                plan.edits.push((range.clone(), serde_json::Value::from(renamed).to_string()));
            }
            plan.fallbacks.extend((further != model).then(|| further.to_owned()));
        }
        Ok(plan)
    }

    /// The key opens every reply that the provider keeps, so only this Attempt's may be asked for.
    fn plan_retrieval(&self, flight: &Flight, id: &str) -> Result<Plan<'_>, Refusal> {
        let unknown = || Reason::Path.because(format!("the response `{id}` was not made through this Gateway"));
        let model = flight.stored(id).ok_or_else(unknown)?.model;
        let upstream = self.0.routing.routes.get(&model).ok_or_else(unknown)?;
        Ok(Plan { upstream, model: Some(model), fallbacks: Vec::new(), edits: Vec::new() })
    }

    /// The budget with every limit that applies to the call. An Attempt's includes the Gateway's own.
    fn budget<'a>(&'a self, flight: &'a Flight) -> &'a Budget {
        flight.budget().unwrap_or(&self.0.budget)
    }

    fn demand(
        &self,
        flight: &Flight,
        endpoint: &Endpoint,
        request: &Request,
        plan: &Plan<'_>,
    ) -> Result<Demand, Refusal> {
        let budget = self.budget(flight);
        if !budget.is_metered() {
            return Ok(Demand::default());
        }
        if request.background {
            return Err(
                Reason::Invalid.because("`background` is refused under a budget, since its usage may never be seen")
            );
        }
        let stored = request.continues.as_ref().and_then(|id| flight.stored(id)?.tokens);
        let mut demand = Demand::of(request, stored.unwrap_or(0));
        if endpoint.operation == Operation::Embed {
            demand.cap = Some(0);
        }
        for model in plan.model.iter().chain(&plan.fallbacks).filter(|_| budget.limits_cost()) {
            let (price, tier) = (self.0.routing.prices.get(model), request.tier.as_deref());
            let rates = price.and_then(|price| price.highest(tier, demand.input_bound)).ok_or_else(|| {
                let at = tier
                    .filter(|_| price.is_some())
                    .map(|tier| format!(" at the tier `{tier:.64}`"))
                    .unwrap_or_default();
                Reason::Budget
                    .because(format!("the model `{model}` has no price{at}, so the cost budget cannot cover it"))
            })?;
            demand.rates = Rates::max(demand.rates, rates);
        }
        let price =
            plan.model.as_ref().filter(|_| budget.limits_cost()).and_then(|model| self.0.routing.prices.get(model));
        if let Some(fee) = price.and_then(|price| request.fees().find(|fee| !price.has_fee(fee))) {
            return Err(Reason::Budget.because(format!("`{fee}` has no price, so the cost budget cannot cover it")));
        }
        Ok(demand)
    }
}

fn with_target(mut head: Parts, target: &str) -> Result<Parts, Refusal> {
    if head.uri != *target {
        head.uri = target.parse().map_err(|_| Reason::Invalid.because("the model's name does not fit into a path"))?;
    }
    head.version = http::Version::HTTP_11;
    head.extensions.clear();
    Ok(head)
}

/// Reads on for a while after an early refusal. A client that is still sending would otherwise see a
/// broken connection, which SDKs retry, and never the error.
fn discard(body: Option<Body>) {
    if let Some(mut body) = body.filter(|body| !body.is_end_stream()) {
        let drained = async move { while let Some(Ok(_)) = body.next().await {} };
        tokio::spawn(tokio::time::timeout(Duration::from_secs(30), drained));
    }
}
