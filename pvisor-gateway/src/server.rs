//! The Gateway on a port: the host's loopback, or a boundary's.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, SocketAddr},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use bundle::{Claim, Dimension, Level, Outcome};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use pvisor_core::driver::{Attached, BoxError, Context, InnerNetwork, ModelDriver, Service};
use pvisor_core::policy::ModelBudget;
use tokio::{
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
};

use crate::{Body, Error, Gateway, Result, flight::Session, headers, mask, proxy::Caller};

/// Each connection takes a descriptor of the host's. Further ones wait until one closes.
const CONNECTIONS: usize = 512;
/// How long a connection may hold its place without showing the token.
const UNPROVEN: Duration = Duration::from_secs(10);

const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// A Gateway listening on a loopback port. Dropping it closes the port and its connections.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    gateway: Gateway,
    task: AbortHandle,
}

impl Server {
    fn start(gateway: &Gateway, listener: std::io::Result<TcpListener>, caller: Caller) -> Result<Self> {
        let listener = listener.map_err(|cause| Error::Listen { cause })?;
        let address = listener.local_addr().map_err(|cause| Error::Listen { cause })?;
        let task = tokio::spawn(accept(gateway.clone(), listener, caller)).abort_handle();
        Ok(Self { address, gateway: gateway.clone(), task })
    }

    /// The address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The origin, such as `http://127.0.0.1:40123`. OpenAI's SDKs want `/v1` after it.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The variables through which SDKs and agent programs find this port and its token.
    pub fn env(&self) -> Vec<(String, String)> {
        let (url, token) = (self.url(), self.gateway.token());
        let versioned = format!("{url}/v1");
        let variables = [
            ("OPENAI_BASE_URL", versioned.as_str()),
            ("OPENAI_API_BASE", &versioned),
            ("OPENAI_API_KEY", token),
            ("ANTHROPIC_BASE_URL", &url),
            ("ANTHROPIC_API_KEY", token),
            ("GOOGLE_GEMINI_BASE_URL", &url),
            ("GEMINI_API_KEY", token),
        ];
        variables.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(gateway: Gateway, listener: TcpListener, caller: Caller) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if connections.len() < CONNECTIONS => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let Ok((socket, _)) = accepted.inspect_err(|cause| tracing::warn!(%cause, "the Gateway cannot accept")) else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        connections.spawn(serve(gateway.clone(), socket, caller));
    }
}

async fn serve(gateway: Gateway, socket: TcpStream, caller: Caller) {
    let (gateway, proven) = (&gateway, &AtomicBool::new(false));
    let service = service_fn(|request: http::Request<_>| async move {
        if !proven.load(Ordering::Relaxed) {
            proven.store(headers::has_token(request.headers(), request.uri(), gateway.token()), Ordering::Relaxed);
        }
        Ok::<_, Infallible>(gateway.handle(request.map(Body::new), caller).await)
    });
    let mut serving = pin!(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    let served = match tokio::time::timeout(UNPROVEN, &mut serving).await {
        Ok(served) => served,
        Err(_) if proven.load(Ordering::Relaxed) => serving.await,
        Err(_) => return,
    };
    if let Err(cause) = served {
        tracing::debug!(%cause, "a connection to the Gateway broke");
    }
}

impl Gateway {
    /// Serves on a free port of the host's loopback interface, to clients that have the [token](Self::token).
    pub async fn listen(&self) -> Result<Server> {
        Server::start(self, TcpListener::bind(ANY_PORT).await, Caller::Host)
    }

    fn claim(&self, is_private: bool) -> Claim {
        let level = if is_private { Level::Enforced } else { Level::Mediated };
        let mut claim = Claim::new(level, "the Gateway holds the key, and checks and records each call");
        if let Some(allowed) = &self.0.routing.allowed {
            let patterns: Vec<_> = allowed.entries().map(|(pattern, ())| pattern).collect();
            claim = claim.note(format!("allowed models: {}", patterns.join(", ")));
        }
        if let Some(limits) = self.session().budget().unwrap_or(&self.0.budget).describe() {
            claim = claim.note(format!("budget: {limits}"));
        }
        claim = claim.note(self.0.provider_access.describe());
        if self.0.has_short_key {
            claim = claim.note(format!("a key of under {} bytes is not masked in what the model says", mask::SHORTEST));
        }
        claim
    }
}

#[async_trait]
impl ModelDriver for Gateway {
    fn budget(&self) -> Option<ModelBudget> {
        Some(self.0.budget.limits())
    }

    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        let server = Server::start(self, network.listen(ANY_PORT).await, Caller::Inside)?;
        let env = server.env();
        let (ended, session) = (context.ended(), self.bind(context)?);
        let watcher = tokio::spawn(close_after(ended, Arc::clone(&session))).abort_handle();
        let serving = Serving { session, server, watcher, stopped: false.into() };
        let attached = Attached::new(serving).claim(Dimension::Model, self.claim(network.is_private()));
        Ok(env.into_iter().fold(attached, |attached, (name, value)| attached.env(name, value)))
    }
}

/// A limit can end the Attempt long before the host finishes it, and calls in flight would go on spending.
async fn close_after(ended: impl Future<Output = Outcome>, session: Arc<Session>) {
    ended.await;
    if let Err(cause) = session.close() {
        tracing::warn!(%cause, "the Gateway tries again when it is stopped");
    }
}

struct Serving {
    session: Arc<Session>,
    server: Server,
    watcher: AbortHandle,
    /// A rewind opens the session again, and this must not close it a second time.
    stopped: AtomicBool,
}

impl Serving {
    fn close(&self) -> Result<()> {
        if self.stopped.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        self.watcher.abort();
        let closed = self.session.close();
        self.server.task.abort();
        closed
    }
}

#[async_trait]
impl Service for Serving {
    async fn flush(&self) {
        self.session.capture.iter().for_each(|capture| capture.effects.flush());
    }

    async fn stop(&self) -> Result<(), BoxError> {
        Ok(self.close()?)
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Err(cause) = self.close() {
            tracing::error!(%cause, "the Gateway was dropped");
        }
    }
}
