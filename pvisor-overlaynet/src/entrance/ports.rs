//! The listeners that follow the policy: on the host for exposed ports, and inside for allowed ones
//! where there is no transparent interception.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use tokio::net::TcpListener;

use super::{accept, dns, listen};
use crate::{
    Error, NetworkPolicy, Result,
    connection::Connection,
    lock, relay,
    session::{Exposure, Job, Session},
};

/// What a rule without a port, or with a longer range, gets listeners on. The proxy serves the rest.
const USUAL_PORTS: [u16; 3] = [22, 80, 443];
const LONGEST_RANGE: usize = 32;

/// The listeners that a policy needs, opened and not yet served.
pub(crate) struct Ports {
    wanted: Vec<Job>,
    opened: Vec<(Job, Arc<TcpListener>)>,
}

impl Ports {
    pub(crate) async fn open(session: &Session, policy: &NetworkPolicy) -> Result<Self> {
        let exposures =
            policy.exposed().map(|port| Job::Exposure(Exposure { inside: port.inside_port(), host: port.host_port() }));
        let wanted: Vec<Job> =
            exposures.chain(inner_addresses(session, policy).into_iter().map(Job::Listener)).collect();
        let mut opened = Vec::new();
        for job in wanted.iter().copied().filter(|job| !session.has(*job)) {
            match job {
                Job::Listener(address) => opened.push((job, listen(session, address).await?)),
                // The server inside has this very port of the host.
                Job::Exposure(port) if port.inside == port.host && !session.network.is_private() => {}
                Job::Exposure(port) => {
                    // After a rewind, the host finds it where it was.
                    let host_port = lock(&session.shared.exposed).get(&port).copied().unwrap_or(port.host);
                    let failed = |cause| Error::Expose { inside_port: port.inside, host_port, cause };
                    let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).await.map_err(failed)?;
                    opened.push((job, bound.into()));
                }
                _ => {}
            }
        }
        Ok(Self { wanted, opened })
    }

    /// Serves the new listeners, and closes those that are no longer needed.
    pub(crate) async fn serve(self, session: &Arc<Session>) {
        {
            let mut exposed = lock(&session.shared.exposed);
            exposed.retain(|port, _| self.wanted.contains(&Job::Exposure(*port)));
            for job in &self.wanted {
                let Job::Exposure(port) = *job else { continue };
                let bound = self.opened.iter().find(|(own, _)| own == job).and_then(|(_, l)| l.local_addr().ok());
                exposed.entry(port).or_insert(bound.map_or(port.host, |address| address.port()));
            }
        }
        for (job, listener) in self.opened {
            session.start(job, serve_clients(Arc::clone(session), job, listener));
        }
        session
            .end_jobs(|job| matches!(job, Job::Listener(_) | Job::Exposure(..)) && !self.wanted.contains(&job))
            .await;
    }
}

fn inner_addresses(session: &Session, policy: &NetworkPolicy) -> Vec<SocketAddr> {
    if session.transparent.get().is_some() || !session.network.is_private() {
        return Vec::new();
    }
    let mut ports: BTreeSet<u16> = policy.forwarded().collect();
    for range in policy.allowed().iter().map(|rule| rule.ports().unwrap_or(1..=u16::MAX)) {
        match range.len() {
            ..=LONGEST_RANGE => ports.extend(range),
            _ => ports.extend(USUAL_PORTS.into_iter().filter(|port| range.contains(port))),
        }
    }
    ports.retain(|port| *port != dns::ADDRESS.port() && policy.exposed().all(|own| own.inside_port() != *port));
    // An IPv6 listener takes IPv4 too.
    let any = match session.routed.iter().any(IpAddr::is_ipv6) {
        true => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        false => Ipv4Addr::UNSPECIFIED.into(),
    };
    ports.into_iter().map(|port| (any, port).into()).collect()
}

async fn serve_clients(session: Arc<Session>, job: Job, listener: Arc<TcpListener>) {
    loop {
        let client = accept(&listener).await;
        let connection = match job {
            Job::Exposure(port) => Connection::inbound(&session, port.inside).ok(),
            _ => client.local_addr().ok().and_then(|to| Connection::outbound(&session, to.ip().into(), to.port()).ok()),
        };
        match connection {
            Some(connection) => drop(tokio::spawn(connection.serve(client))),
            None => relay::reset(&client),
        }
    }
}
