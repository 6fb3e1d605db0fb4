//! One connection that was let through.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    time::Instant,
};

use bundle::{Connection, Effect, EffectState, ProvisionalGuard};
use pvisor_core::driver::Origin;
use tokio::{net::TcpStream, sync::Notify};

use super::{
    INBOUND,
    tally::{Miss, network_effect},
};
use crate::{Host, NetworkDecision, NetworkPolicy, lock, relay::Progress};

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) action: &'static str,
    /// What the policy decided, and what is dialled.
    pub(crate) host: Host,
    /// The address that the client gave, if it gave one. That of `localhost` may stand for the name in `host`.
    given: Option<IpAddr>,
    pub(crate) port: u16,
    pub(crate) rule: String,
    pub(crate) origin: Origin,
    pub(crate) sent: Progress,
    pub(crate) received: Progress,
    pub(crate) state: Mutex<State>,
    began: Instant,
    cut: Notify,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The server has answered.
    pub(crate) established: bool,
    /// The address that was dialled, unless a proxy chose it.
    pub(crate) address: Option<IpAddr>,
    /// The address came from a pin, and not from the resolver.
    pub(crate) pinned: bool,
    /// The socket whose peer is inside, once there is one.
    pub(crate) inner: Option<Weak<TcpStream>>,
    /// The name that the client of an address last asked for.
    pub(crate) asked: Option<Host>,
    /// Why it ended, unless both sides closed it.
    pub(crate) ended: Option<String>,
    /// The bytes sent and received that an Effect already holds.
    pub(crate) reported: Option<(u64, u64)>,
    /// What a recovery records if the host dies now.
    pub(super) held: Option<ProvisionalGuard>,
}

impl Entry {
    pub(crate) fn new(
        action: &'static str,
        host: Host,
        given: Option<IpAddr>,
        port: u16,
        rule: String,
        origin: Origin,
    ) -> Arc<Self> {
        let (sent, received, state) = Default::default();
        Arc::new(Self {
            action,
            host,
            given,
            port,
            rule,
            origin,
            sent,
            received,
            state,
            began: Instant::now(),
            cut: Notify::new(),
        })
    }

    /// Why `policy` does not allow this connection, if it does not.
    pub(crate) fn objection(&self, policy: &NetworkPolicy) -> Option<String> {
        if self.action == INBOUND {
            return policy.exposed().all(|own| own.inside_port() != self.port).then(|| "no longer exposed".to_owned());
        }
        let state = lock(&self.state);
        let decision = match (state.asked.as_ref().map(|name| policy.decide(name, self.port)), state.address) {
            (Some(denied @ NetworkDecision::Denied(_)), _) => denied,
            (_, Some(address)) => policy.decide_answer(&self.host, address, self.port),
            (_, None) => policy.decide(&self.host, self.port),
        };
        (!decision.is_allowed()).then(|| decision.to_string())
    }

    /// Ends the connection. The first reason stands.
    pub(crate) fn cut(&self, reason: &str) {
        lock(&self.state).ended.get_or_insert_with(|| reason.to_owned());
        self.cut.notify_one();
    }

    /// Runs `work`, unless the connection is cut first.
    pub(crate) async fn unless_cut<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.cut.notified() => None,
            done = work => Some(done),
        }
    }

    pub(crate) fn bytes(&self) -> (u64, u64) {
        (self.sent.bytes.load(Relaxed), self.received.bytes.load(Relaxed))
    }

    fn host_as_given(&self) -> String {
        self.given.map_or_else(|| self.host.to_string(), |address| address.to_string())
    }

    pub(crate) fn miss(&self, rule: String, error: Option<String>) -> Miss {
        let (host, origin) = (self.host_as_given(), self.origin.clone());
        Miss { action: self.action, host, port: Some(self.port), rule, error, origin }
    }

    /// Stands for the connection if the host dies while it is open.
    pub(super) fn unfinished_effect(&self) -> Effect {
        let mut connection = Connection::new(self.host_as_given(), Some(self.port), true, &self.rule);
        connection.count = lock(&self.state).reported.is_none().into();
        let mut effect = network_effect(self.action, EffectState::Unknown, connection);
        effect.tool_call_id = self.origin.tool_call_id().map(str::to_owned);
        effect.command = self.origin.command().map(str::to_owned);
        effect.with("ended", "the host died, and the bytes were not counted")
    }

    /// What no Effect holds yet. If one was reported early, the rest has a count of 0.
    pub(super) fn take_effect(&self) -> Option<Effect> {
        let (mut state, bytes) = (lock(&self.state), self.bytes());
        let earlier = state.reported.replace(bytes);
        if earlier == Some(bytes) {
            return None;
        }
        if !state.established {
            let cause = state.ended.clone().unwrap_or_else(|| "it was given up".to_owned());
            return Some(self.miss(self.rule.clone(), Some(cause)).effect(1));
        }
        let mut connection = Connection::new(self.host_as_given(), Some(self.port), true, &self.rule);
        let (sent, received) = earlier.unwrap_or_default();
        (connection.bytes_sent, connection.bytes_received) = (bytes.0 - sent, bytes.1 - received);
        connection.duration_ms = self.began.elapsed().as_millis() as u64;
        connection.count = earlier.is_none().into();
        let mut effect = network_effect(self.action, EffectState::Performed, connection);
        if let Some(address) = state.address {
            effect = effect.with("address", address.to_string());
        }
        if state.pinned {
            effect = effect.with("pinned", true);
        }
        if let Some(reason) = &state.ended {
            effect = effect.with("ended", reason.as_str());
        }
        Some(effect)
    }
}
