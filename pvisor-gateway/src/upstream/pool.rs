//! Connections to one origin.
//!
//! hyper's own pool gives each connection a task, so every chunk of a stream would cross between two
//! tasks and go out in a write of its own. Here the call's task drives the connection: chunks that
//! arrived together leave together, and dropping a reply closes its socket at once.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::task::AtomicWaker;
use http::{Request, Response, Uri};
use http_body::{Frame, SizeHint};
use http_body_util::Full;
use hyper::{body::Incoming, client::conn::http1};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::{Body, BoxError, lock};

const IDLE_TIME: Duration = Duration::from_secs(50);
const IDLE_CONNECTIONS: usize = 128;
/// A close that comes this soon after a request, with no reply, is taken to have crossed it on the way.
const CLOSING_TIME: Duration = Duration::from_secs(2);
const CONNECT_TIME: Duration = Duration::from_secs(30);

pub(super) struct Pool {
    origin: Uri,
    connector: HttpsConnector<HttpConnector>,
    /// The most recently used come last.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

type Driver = http1::Connection<MaybeHttpsStream<TokioIo<TcpStream>>, Full<Bytes>>;

struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// `None` once it has closed. An error reaches the reply by itself.
    driver: Option<Box<Driver>>,
    gate: Arc<Gate>,
}

/// The waker of a connection and its reply, which wake each other at every step. A task that wakes
/// itself is queued again and rouses another worker, so wakes are only noted while the task is here.
#[derive(Default)]
struct Gate {
    polling: AtomicBool,
    woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Gate {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::SeqCst);
        if !self.polling.load(Ordering::SeqCst) {
            self.task.wake();
        }
    }
}

impl Connection {
    fn drive(&mut self, context: &mut Context<'_>) {
        if self.driver.as_mut().is_some_and(|driver| Pin::new(&mut **driver).poll(context).is_ready()) {
            self.driver = None;
        }
    }

    /// Polls something that only this connection can move on. After `Ready` the caller has to come back.
    fn poll_with<T>(&mut self, task: &Context<'_>, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
        let waker = Waker::from(Arc::clone(&self.gate));
        let context = &mut Context::from_waker(&waker);
        self.gate.task.register(task.waker());
        for _ in 0..4 {
            self.gate.polling.store(true, Ordering::SeqCst);
            let mut polled = poll(context);
            if polled.is_pending() {
                self.gate.woken.store(false, Ordering::SeqCst);
                self.drive(context);
                polled = poll(context);
            }
            self.gate.polling.store(false, Ordering::SeqCst);
            if polled.is_ready() || !self.gate.woken.load(Ordering::SeqCst) {
                return polled;
            }
        }
        task.waker().wake_by_ref();
        Poll::Pending
    }

    /// Notices a close that came while it was idle.
    fn is_usable(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }
}

impl Pool {
    pub(super) fn new(origin: Uri, mut roots: RootCertStore) -> Result<Arc<Self>, rustls::Error> {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
        // The host's other dependencies may switch on a second provider, and then there is no default.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but needs only a C compiler")]
        let tls = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // A model can think for longer than a NAT remembers a silent connection.
        tcp.set_keepalive(Some(Duration::from_secs(30)));
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(tcp);
        Ok(Arc::new(Self { origin, connector, idle: Mutex::default() }))
    }

    fn reuse(&self) -> Option<Connection> {
        loop {
            let (mut connection, since) = lock(&self.idle).pop()?;
            if since.elapsed() < IDLE_TIME && connection.is_usable() {
                return Some(connection);
            }
        }
    }

    async fn connect(&self) -> Result<Connection, BoxError> {
        let connecting = tokio::time::timeout(CONNECT_TIME, self.connector.clone().call(self.origin.clone()));
        let socket = connecting.await.map_err(|_| format!("no connection within {CONNECT_TIME:?}"))??;
        let (sender, driver) = http1::handshake(socket).await?;
        Ok(Connection { sender, driver: Some(Box::new(driver)), gate: Arc::default() })
    }

    /// A request may be paid for, so it is sent a second time only if an old connection turns out to
    /// have been closing. Some servers close one right after a stream, without having said so.
    pub(super) async fn send(self: &Arc<Self>, request: Request<Bytes>) -> Result<Response<Body>, BoxError> {
        if let Some(connection) = self.reuse() {
            let sent = Instant::now();
            match self.send_on(connection, request.clone()).await {
                Err(cause) if sent.elapsed() < CLOSING_TIME && !cause.is_parse() => {}
                result => return Ok(result?),
            }
        }
        Ok(self.send_on(Box::pin(self.connect()).await?, request).await?)
    }

    async fn send_on(
        self: &Arc<Self>,
        mut connection: Connection,
        request: Request<Bytes>,
    ) -> hyper::Result<Response<Body>> {
        let mut reply = pin!(connection.sender.send_request(request.map(Full::new)));
        let reply = poll_fn(|task| connection.poll_with(task, |context| reply.as_mut().poll(context)));
        let reply = reply.await?;
        Ok(reply.map(|body| Body::new(Pooled { body, connection: Some(connection), pool: Arc::clone(self) })))
    }
}

/// A reply's body, which gives its connection back when it has been read to its end.
struct Pooled {
    body: Incoming,
    connection: Option<Connection>,
    pool: Arc<Pool>,
}

impl http_body::Body for Pooled {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        let mut poll = |context: &mut Context<'_>| Pin::new(&mut this.body).poll_frame(context);
        let polled = match &mut this.connection {
            Some(connection) => connection.poll_with(context, poll),
            None => poll(context),
        };
        if (matches!(polled, Poll::Ready(None)) || this.body.is_end_stream())
            && let Some(connection) = this.connection.take()
        {
            connection.gate.task.take();
            let mut idle = lock(&this.pool.idle);
            if idle.len() >= IDLE_CONNECTIONS {
                idle.remove(0);
            }
            idle.push((connection, Instant::now()));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
