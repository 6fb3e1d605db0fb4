//! The driver at work on one boundary.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, OnceLock, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use bundle::BoxError;
use pvisor_core::driver::{Context, InnerNetwork, Service};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    Error,
    control::Shared,
    dial::Dialer,
    entrance::Transparent,
    ledger::{Entry, Ledger},
    lock,
    names::Names,
    relay::Pipes,
    seats,
};

/// Why the connections that were open at the end were closed.
pub(crate) const ENDED: &str = "the boundary ended";

/// How long a command's result waits for the relay to catch up with it.
const CATCH_UP: Duration = Duration::from_millis(500);
/// After the boundary's end, what it sent is still delivered for this long.
const LINGER: Duration = Duration::from_secs(10);
/// The same, where nothing is waiting to go: the server has not answered, or the client lives on.
const IDLE: Duration = Duration::from_secs(1);
const GLANCE: Duration = Duration::from_millis(1);

/// A task that lasts as long as the boundary, or as the rule that it serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Job {
    Counts,
    Dns,
    DnsOverTcp,
    Interceptor,
    Proxy,
    Listener(SocketAddr),
    Exposure(Exposure),
}

/// The two ports of an exposure, as the policy has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Exposure {
    pub(crate) inside: u16,
    pub(crate) host: u16,
}

pub(crate) struct Session {
    pub(crate) shared: Arc<Shared>,
    pub(crate) network: Arc<dyn InnerNetwork>,
    pub(crate) dialer: Dialer,
    pub(crate) ledger: Ledger,
    pub(crate) names: Mutex<Names>,
    pub(crate) pipes: Arc<Pipes>,
    /// How many connections the host has descriptors for.
    pub(crate) room: u64,
    /// The boundary's own addresses that could be set up.
    pub(crate) routed: Vec<IpAddr>,
    pub(crate) transparent: OnceLock<Transparent>,
    /// Where clients are connected before we have heard of them.
    pub(crate) listeners: Mutex<Vec<Weak<TcpListener>>>,
    /// Gone once the session has ended.
    jobs: Mutex<Option<HashMap<Job, JoinHandle<()>>>>,
}

impl Session {
    pub(crate) fn new(
        shared: Arc<Shared>,
        context: Context,
        network: Arc<dyn InnerNetwork>,
        dialer: Dialer,
        routed: Vec<IpAddr>,
    ) -> Arc<Self> {
        let session = Arc::new(Self {
            shared,
            network,
            dialer,
            ledger: Ledger::new(context),
            names: Mutex::default(),
            pipes: Pipes::shared(),
            room: seats::room(),
            routed,
            transparent: OnceLock::new(),
            listeners: Mutex::default(),
            jobs: Mutex::new(Some(HashMap::new())),
        });
        let reporter = Arc::clone(&session);
        session.start(Job::Counts, async move { reporter.ledger.report_counts().await });
        session
    }

    pub(crate) fn start(&self, job: Job, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(jobs) = &mut *lock(&self.jobs) {
            jobs.insert(job, tokio::spawn(work));
        }
    }

    pub(crate) fn has(&self, job: Job) -> bool {
        lock(&self.jobs).as_ref().is_some_and(|jobs| jobs.contains_key(&job))
    }

    pub(crate) fn is_live(&self) -> bool {
        lock(&self.jobs).is_some()
    }

    /// Ends some jobs, and waits until their sockets are closed.
    pub(crate) async fn end_jobs(&self, which: impl Fn(Job) -> bool) {
        let ending: Vec<_> =
            lock(&self.jobs).iter_mut().flat_map(|jobs| jobs.extract_if(|job, _| which(*job))).collect();
        ending.iter().for_each(|(_, task)| task.abort());
        futures::future::join_all(ending.into_iter().map(|(_, task)| task)).await;
    }

    /// Cuts every connection that the policy, as it is now, does not allow.
    pub(crate) fn enforce(&self) {
        let (policy, exhausted) = (self.shared.policy(), self.shared.meter.exhausted());
        for entry in self.ledger.entries() {
            if let Some(reason) = entry.objection(&policy).or_else(|| exhausted.clone()) {
                entry.cut(&reason);
            }
        }
    }

    /// Waits briefly until all that ended processes did has reached the ledger, and returns the
    /// connections that they have left.
    async fn catch_up(self: &Arc<Self>) -> Vec<Arc<Entry>> {
        let deadline = Instant::now() + CATCH_UP;
        loop {
            if let Some(transparent) = self.transparent.get() {
                transparent.take_waiting(self);
            }
            let unheard = self.has_unaccepted_clients();
            let left = self.left_connections();
            let caught_up = !unheard && left.iter().all(|entry| entry.sent.finished.load(Relaxed));
            if caught_up || Instant::now() >= deadline {
                return left;
            }
            sleep(GLANCE).await;
        }
    }

    fn has_unaccepted_clients(&self) -> bool {
        let listeners: Vec<_> = lock(&self.listeners).iter().filter_map(Weak::upgrade).collect();
        let mut polled: Vec<_> = listeners.iter().map(|listener| PollFd::new(listener, PollFlags::IN)).collect();
        !polled.is_empty() && poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// The connections without an Effect whose side inside has hung up, or is between two states.
    fn left_connections(&self) -> Vec<Arc<Entry>> {
        let (mut left, mut watched) = (Vec::new(), Vec::new());
        for entry in self.ledger.entries() {
            let state = lock(&entry.state);
            let (unreported, inner) = (state.established && state.reported.is_none(), state.inner.clone());
            drop(state);
            match inner.as_ref().and_then(Weak::upgrade) {
                Some(socket) if unreported => watched.push((entry, socket)),
                None if unreported => left.push(entry),
                _ => {}
            }
        }
        let mut polled: Vec<_> = watched.iter().map(|(_, socket)| PollFd::new(socket, PollFlags::RDHUP)).collect();
        if !polled.is_empty() && poll(&mut polled, Some(&Timespec::default())).is_ok() {
            let hung_up = watched.iter().zip(&polled).filter(|(_, polled)| !polled.revents().is_empty());
            left.extend(hung_up.map(|((entry, _), _)| Arc::clone(entry)));
        }
        left
    }

    /// A process that writes and exits expects its bytes to arrive, as a kernel would see to.
    async fn deliver_the_rest(&self) {
        let start = Instant::now();
        let is_worth_waiting = |entry: &Arc<Entry>| {
            let state = lock(&entry.state);
            // Under interception, a client that was held in `connect` has sent nothing.
            let is_due = state.established || self.transparent.get().is_none();
            let is_draining = state.inner.as_ref().and_then(Weak::upgrade).is_some_and(|inner| has_unread(&inner));
            is_due && !entry.sent.finished.load(Relaxed) && (is_draining || start.elapsed() < IDLE)
        };
        while start.elapsed() < LINGER && self.ledger.entries().iter().any(is_worth_waiting) {
            sleep(GLANCE).await;
        }
    }

    fn end(&self) -> bundle::Result<()> {
        lock(&self.jobs).take().into_iter().flatten().for_each(|(_, task)| task.abort());
        self.ledger.close(ENDED)
    }
}

/// Whether bytes, or the end of the stream, wait behind a slow write.
fn has_unread(socket: &TcpStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// Ends the session when it is dropped.
pub(crate) struct Serving(pub(crate) Arc<Session>);

#[async_trait]
impl Service for Serving {
    async fn flush(&self) {
        let left = self.0.catch_up().await;
        self.0.ledger.flush(&left);
    }

    async fn stop(&self) -> Result<(), BoxError> {
        self.0.catch_up().await;
        self.0.end_jobs(|job| matches!(job, Job::Exposure(..))).await;
        self.0.deliver_the_rest().await;
        self.0.end_jobs(|_| true).await;
        Ok(self.0.end().map_err(Error::from)?)
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        // A failure has been logged, and nobody is left to hear of it.
        let _ = self.0.end();
    }
}

/// Outside text that is not a valid name, made fit for an Effect.
pub(crate) fn printable(text: &str) -> String {
    text.escape_default().take(255).collect()
}
