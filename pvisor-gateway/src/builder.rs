//! A Gateway's settings.

use std::{fmt, sync::Arc, time::Duration};

use bundle::Recorder;
use pvisor_core::governance::Gate;

use crate::{
    Budget, Error, Gateway, Price, Recording, Result, Upstream,
    replay::Replay,
    routing::{Routing, Table},
};

/// Limits on one call. Going over one gets the client an error in its own API's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatewayLimits {
    pub(crate) body: usize,
    pub(crate) decompressed: usize,
    pub(crate) event: usize,
    pub(crate) reply: usize,
    pub(crate) idle_timeout: Duration,
    pub(crate) denials: u32,
    pub(crate) cuts: u32,
}

impl Default for GatewayLimits {
    fn default() -> Self {
        let idle_timeout = Duration::from_secs(1800);
        Self {
            body: 64 << 20,
            decompressed: 64 << 20,
            event: 32 << 20,
            reply: 64 << 20,
            idle_timeout,
            denials: 10,
            cuts: 3,
        }
    }
}

impl GatewayLimits {
    /// The default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// A request's body as it is sent. The default is 64 MiB.
    #[must_use]
    pub fn body_bytes(self, body: usize) -> Self {
        Self { body, ..self }
    }

    /// A compressed request's body once it is decompressed. The default is 64 MiB.
    #[must_use]
    pub fn decompressed_bytes(self, decompressed: usize) -> Self {
        Self { decompressed, ..self }
    }

    /// One event of a stream. The default is 32 MiB.
    #[must_use]
    pub fn event_bytes(self, event: usize) -> Self {
        Self { event, ..self }
    }

    /// A whole reply. The default is 64 MiB, about twice the longest stream that models write.
    #[must_use]
    pub fn reply_bytes(self, reply: usize) -> Self {
        Self { reply, ..self }
    }

    /// How long a provider may send nothing. The default is 30 minutes.
    #[must_use]
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// After this many replies in a row with a denied tool call, the agent's next call is refused. The default is 10.
    /// With 1, the first denial stops it.
    #[must_use]
    pub fn denials_in_a_row(self, replies: u32) -> Self {
        Self { denials: replies.max(1), ..self }
    }

    /// After this many replies to one request have broken off, a further retry is refused. The default is 3.
    #[must_use]
    pub fn cut_replies(self, replies: u32) -> Self {
        Self { cuts: replies.max(1), ..self }
    }
}

/// Sets up a [`Gateway`]. Clones share their upstreams and their [`Budget`], if one was given.
///
/// Model patterns are globs, such as `claude-*` or `gpt-{4o,5}*`. In each list the first match decides.
#[derive(Clone, Default)]
#[must_use]
pub struct GatewayBuilder {
    routes: Vec<(String, Arc<dyn Upstream>)>,
    fallback: Option<Arc<dyn Upstream>>,
    aliases: Vec<(String, String)>,
    allowed: Option<Vec<String>>,
    at_provider: Vec<String>,
    prices: Vec<(String, Price)>,
    pub(crate) budget: Option<Budget>,
    pub(crate) recording: Recording,
    pub(crate) limits: GatewayLimits,
    pub(crate) leave_usage_alone: bool,
    pub(crate) self_contained: bool,
    pub(crate) pass_tool_calls: bool,
    pub(crate) gate: Option<Gate>,
    pub(crate) recorder: Option<Recorder>,
    pub(crate) replay: Option<Replay>,
}

impl GatewayBuilder {
    /// Serves every model that no route names.
    pub fn upstream(mut self, upstream: impl Upstream) -> Self {
        self.fallback = Some(Arc::new(upstream));
        self
    }

    /// Serves the models that match `pattern`, after aliases have been replaced.
    pub fn route(mut self, pattern: impl Into<String>, upstream: impl Upstream) -> Self {
        self.routes.push((pattern.into(), Arc::new(upstream)));
        self
    }

    /// Calls `model` when a client names one that matches `pattern`.
    pub fn alias(mut self, pattern: impl Into<String>, model: impl Into<String>) -> Self {
        self.aliases.push((pattern.into(), model.into()));
        self
    }

    /// Adds to the allow-list, which a name passes if it matches, or if it is an alias of one that does.
    /// Until this is called, every model is allowed.
    pub fn allow_models(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.allowed.get_or_insert_default().extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Gives the models that match `pattern` a price. The cost of any other is unknown.
    pub fn price(mut self, pattern: impl Into<String>, price: Price) -> Self {
        self.prices.push((pattern.into(), price));
        self
    }

    /// Limits what may be spent.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// How much of each exchange is recorded. The default is all of it.
    pub fn recording(self, recording: Recording) -> Self {
        Self { recording, ..self }
    }

    /// Limits the size of each call, and how long it may be idle.
    pub fn limits(self, limits: GatewayLimits) -> Self {
        Self { limits, ..self }
    }

    /// Whether a Chat stream is asked for its usage when the client has not asked. It is, by default;
    /// switch it off for a server that rejects `stream_options`.
    pub fn ask_for_usage(self, ask: bool) -> Self {
        Self { leave_usage_alone: !ask, ..self }
    }

    /// Lets requests have the provider reach for what these patterns match, which a Run otherwise refuses unless its
    /// network allows as much. A name is the type of one of the provider's tools (`web_search*`, `mcp*`,
    /// `google_search`), `links` or `stored_data`. No network policy sees where the provider then goes.
    pub fn allow_at_provider(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.at_provider.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Refuses all that [`allow_at_provider`](Self::allow_at_provider) does not name, also where the network is open
    /// or there is no Run.
    pub fn self_contained(self) -> Self {
        Self { self_contained: true, ..self }
    }

    /// Whether the tool calls in a reply are held until the Run's rules and governor have decided them. They
    /// are by default, in [`Gateway::chat`] too. Switch it off if the host puts each tool to the gate itself, or
    /// every approval is asked for twice.
    pub fn hold_tool_calls(self, hold: bool) -> Self {
        Self { pass_tool_calls: !hold, ..self }
    }

    /// Puts model calls and tool calls to a gate, with no Run. A Run brings its own, and refuses such a Gateway.
    pub fn gate(self, gate: Gate) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// Records into a Bundle of the host's own, with no Run. [`Gateway::close`] it before sealing.
    pub fn recorder(self, recorder: Recorder) -> Self {
        Self { recorder: Some(recorder), ..self }
    }

    /// Serves a replay's recorded replies. After them calls go to the upstream, or without one are refused.
    pub fn replay(self, replay: &Replay) -> Self {
        Self { replay: Some(replay.clone()), ..self }
    }

    /// Checks the settings, and makes a Gateway with a token of its own.
    ///
    /// It fails with [`Error::NoUpstream`] if it has neither an upstream nor a replay, and with
    /// [`Error::InvalidSetting`] for a bad pattern, price or budget, or a replay that another Gateway serves.
    pub fn build(mut self) -> Result<Gateway> {
        let mut routes = std::mem::take(&mut self.routes);
        routes.extend(self.fallback.take().map(|upstream| ("*".to_owned(), upstream)));
        if routes.is_empty() && self.replay.is_none() {
            return Err(Error::NoUpstream);
        }
        if let Some((pattern, _)) = self.prices.iter().find(|(_, price)| !price.is_valid()) {
            return Err(Error::setting(format!("the price of `{pattern}`"), "it is negative or not a finite number"));
        }
        if self.budget.as_ref().is_some_and(|budget| !budget.is_valid()) {
            return Err(Error::setting("the cost budget", "it is negative or not a number"));
        }
        let allowed = self.allowed.take().map(|patterns| Table::new(patterns.into_iter().map(|pattern| (pattern, ()))));
        let routing = Routing {
            routes: Table::new(routes)?,
            aliases: Table::new(std::mem::take(&mut self.aliases))?,
            allowed: allowed.transpose()?,
            prices: Table::new(std::mem::take(&mut self.prices))?,
        };
        let at_provider = Table::new(std::mem::take(&mut self.at_provider).into_iter().map(|pattern| (pattern, ())))?;
        if self.replay.as_ref().is_some_and(|replay| !replay.claim(routing.routes.entries().next().is_some())) {
            return Err(Error::setting("the replay", "another Gateway serves it; make a `Replay` for each Run"));
        }
        Ok(Gateway::assemble(routing, at_provider, self))
    }
}

impl fmt::Debug for GatewayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GatewayBuilder").field("recording", &self.recording).finish_non_exhaustive()
    }
}
