//! The life of one connection: decided, dialled, relayed, recorded.

mod name_check;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use pvisor_core::governance::Action;
use tokio::net::TcpStream;

use self::name_check::NameCheck;
use crate::{
    Host, NetworkDecision, NetworkPolicy,
    dial::{LOCALHOST, Server, Unmade},
    ledger::{Entry, INBOUND, Miss, OUTBOUND},
    lock,
    relay::{self, Break, Filter, Flow, Unfiltered},
    seats::Seat,
    session::{ENDED, Session},
};

/// A connection that the policy lets through. Dropping it records it.
pub(crate) struct Connection {
    session: Arc<Session>,
    entry: Arc<Entry>,
    /// Ports that the host named are carried as they are.
    inspected: bool,
    _seat: Seat,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.session.ledger.settle(&self.entry);
    }
}

impl Connection {
    /// Decides a connection from inside. A denial is recorded, and gives its rule.
    pub(crate) fn outbound(session: &Arc<Session>, host: Host, port: u16) -> Result<Self, String> {
        let policy = session.shared.policy();
        let host = host.address().map_or(host, |address| lock(&session.names).host(address));
        let given = host.address();
        let (host, decision) = decide(&policy, host, port);
        let forwarded = matches!(decision, NetworkDecision::Forwarded(_));
        let entry = Entry::new(OUTBOUND, host, given, port, decision.to_string(), session.ledger.context().origin());
        if !decision.is_allowed() {
            session.ledger.count(entry.miss(entry.rule.clone(), None));
            return Err(entry.rule.clone());
        }
        Self::open(session, entry, !forwarded)
    }

    /// Decides a connection from the host to an exposed port.
    pub(crate) fn inbound(session: &Arc<Session>, port: u16) -> Result<Self, String> {
        let (host, origin) = (localhost(), session.ledger.context().origin());
        Self::open(session, Entry::new(INBOUND, host, None, port, format!("expose {port}"), origin), false)
    }

    fn open(session: &Arc<Session>, entry: Arc<Entry>, inspected: bool) -> Result<Self, String> {
        let (shared, ledger) = (&session.shared, &session.ledger);
        let seat = shared.meter.exhausted().map_or_else(|| Seat::take(session.room), Err);
        match seat.and_then(|seat| ledger.open(&entry).map(|()| seat)) {
            Ok(_seat) => Ok(Self { session: Arc::clone(session), entry, inspected, _seat }),
            Err(rule) => {
                ledger.count(entry.miss(rule.clone(), None));
                Err(rule)
            }
        }
    }

    /// Reaches the server. If that does not work, it is recorded before this returns.
    pub(crate) async fn dial(&self) -> Result<Server, Unmade> {
        let (session, entry) = (&self.session, &self.entry);
        let objection = || entry.objection(&session.shared.policy()).map(Unmade::Denied);
        // The policy is read again now that the entry is in the ledger, so that no change is missed.
        let dialling = async {
            if let Some(gate) = session.ledger.gate.as_ref().filter(|_| entry.action == OUTBOUND) {
                // Boxed, so that the task of a connection without a gate is no larger for it.
                let decided = Box::pin(gate.check(Action::connection(&entry.host, entry.port))).await;
                decided.map_err(|denial| Unmade::Ruled(denial.reason().to_owned()))?;
            }
            self.take_place().await?;
            objection().map_or(Ok(()), Err)?;
            let unrecorded = |cause| Unmade::Denied(format!("the connection cannot be recorded: {cause}"));
            session.ledger.announce(entry).map_err(unrecorded)?;
            let server = match entry.action {
                INBOUND => self.dial_inside().await?,
                _ => session.dialer.dial(&session.shared.policy(), &entry.host, entry.port).await?,
            };
            let pinned = !session.shared.policy().pinned(&entry.host).is_empty();
            let mut state = lock(&entry.state);
            (state.address, state.pinned) = (server.address, pinned);
            drop(state);
            objection().map_or(Ok(server), Err)
        };
        let cut = || Unmade::Denied(lock(&entry.state).ended.clone().unwrap_or_default());
        let dialled = entry.unless_cut(dialling).await.unwrap_or_else(|| Err(cut()));
        match dialled.as_ref().err().cloned() {
            None => lock(&entry.state).established = true,
            Some(Unmade::Denied(rule)) => session.ledger.replace(entry, entry.miss(rule, None)),
            Some(Unmade::Ruled(reason)) => session.ledger.replace_ruled(entry, entry.miss(reason, None)),
            Some(Unmade::Failed(cause)) => session.ledger.replace(entry, entry.miss(entry.rule.clone(), Some(cause))),
        }
        dialled
    }

    /// A client that keeps to the limit opens its next connection before the server has closed the
    /// last, so a place is waited for briefly.
    async fn take_place(&self) -> Result<(), Unmade> {
        let most = self.session.shared.policy().get_limits().open_connections.unwrap_or(u64::MAX);
        for pause in [1, 2, 4, 8, 16, 32, 64, 128, 256, 0] {
            if self.session.ledger.place(&self.entry, most) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        Err(Unmade::Denied(format!("limit of {most} open connections")))
    }

    async fn dial_inside(&self) -> Result<Server, Unmade> {
        let [v4, v6] = LOCALHOST.map(|address| (address, self.entry.port).into());
        let network = &self.session.network;
        let stream = match network.connect(v4).await {
            Ok(stream) => stream,
            Err(cause) => network.connect(v6).await.map_err(|_| Unmade::Failed(cause.to_string()))?,
        };
        let _ = stream.set_nodelay(true);
        Ok(Server { stream, address: None, early: Vec::new() })
    }

    /// The client did not wait for the server.
    pub(crate) fn abandon(self) {
        self.entry.cut("the client gave up");
    }

    /// Serves a client that is already connected, and resets it if the server cannot be reached.
    pub(crate) async fn serve(self, client: TcpStream) {
        let _ = client.set_nodelay(true);
        match self.dial().await {
            Ok(server) => self.relay(client, Vec::new(), server, &mut Unfiltered).await,
            Err(_) => relay::reset(&client),
        }
    }

    /// Carries the connection to its end. `early` has been read from the client, and `replies` sees what the server sends.
    pub(crate) async fn relay(self, client: TcpStream, early: Vec<u8>, server: Server, replies: &mut dyn Filter) {
        let (session, entry) = (&*self.session, &self.entry);
        let (client, from_server, server) = (Arc::new(client), server.early, Arc::new(server.stream));
        let (inner, up, down) = match entry.action {
            INBOUND => (&server, &entry.received, &entry.sent),
            _ => (&client, &entry.sent, &entry.received),
        };
        lock(&entry.state).inner = Some(Arc::downgrade(inner));
        let mut check = NameCheck::new(&self);
        let (meter, pipes) = (&session.shared.meter, &session.pipes);
        let up = Flow { from: &client, to: &server, early, filter: &mut check, progress: up, meter, pipes };
        let down =
            Flow { from: &server, to: &client, early: from_server, filter: replies, progress: down, meter, pipes };
        match entry.unless_cut(relay::relay(up, down)).await {
            Some(Ok(())) => return,
            Some(Err(Break::Reset | Break::Deaf)) => entry.cut("reset"),
            Some(Err(Break::Exhausted)) => {
                entry.cut(&meter.exhausted().unwrap_or_else(|| "limit of bytes in total".to_owned()));
                session.enforce();
            }
            Some(Err(Break::Refused)) => check.refusal.into_iter().for_each(|miss| self.refuse(miss)),
            // All that the boundary sent has been passed on, and a reset could still discard it.
            None if entry.sent.finished.load(Relaxed) && lock(&entry.state).ended.as_deref() == Some(ENDED) => return,
            None => {}
        }
        relay::reset(&client);
        relay::reset(&server);
    }

    fn refuse(&self, miss: Miss) {
        self.entry.cut(&miss.rule);
        match self.entry.bytes() {
            (0, 0) => self.session.ledger.replace(&self.entry, miss),
            _ => self.session.ledger.count(miss),
        }
    }
}

fn localhost() -> Host {
    "localhost".parse().unwrap_or_else(|_| LOCALHOST[0].into())
}

/// A client of `localhost` picks either family, whichever the rule names or the host's server listens on. So
/// unless a rule is about its very address, it stands for the name, whose addresses are each checked.
fn decide(policy: &NetworkPolicy, host: Host, port: u16) -> (Host, NetworkDecision<'_>) {
    let decision = policy.decide(&host, port);
    let about_the_address = match decision {
        NetworkDecision::Allowed(rule) => !rule.is_localhost(),
        other => matches!(other, NetworkDecision::Denied(_)),
    };
    if !about_the_address && host.address().is_some_and(|address| LOCALHOST.contains(&address)) {
        let by_name = policy.decide(&localhost(), port);
        if by_name.is_allowed() {
            return (localhost(), by_name);
        }
    }
    (host, decision)
}
