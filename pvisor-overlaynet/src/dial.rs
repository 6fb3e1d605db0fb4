//! Reaching the server of an allowed connection.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{net::TcpStream, time::timeout};

use crate::{Host, NetworkPolicy, Resolver, UpstreamProxy, relay, resolver::Answers};

pub(crate) const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// How long an address is tried alone before the next joins it.
const HEAD_START: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(60);

/// Why a connection was not made.
#[derive(Clone, Debug)]
pub(crate) enum Unmade {
    /// With the rule.
    Denied(String),
    /// Denied by the Run's gate, with its reason.
    Ruled(String),
    /// With the cause.
    Failed(String),
}

pub(crate) struct Server {
    pub(crate) stream: TcpStream,
    /// Unknown if a proxy chose it.
    pub(crate) address: Option<IpAddr>,
    /// What has already been read from it.
    pub(crate) early: Vec<u8>,
}

pub(crate) struct Dialer {
    answers: Answers,
    proxy: Option<UpstreamProxy>,
}

impl Dialer {
    pub(crate) fn new(resolver: Arc<dyn Resolver>, proxy: Option<UpstreamProxy>) -> Self {
        Self { answers: Answers::new(resolver), proxy }
    }

    /// Connects to `host`, which `policy` allows, at an address that `policy` allows too.
    pub(crate) async fn dial(&self, policy: &NetworkPolicy, host: &Host, port: u16) -> Result<Server, Unmade> {
        let late = || Unmade::Failed(format!("no answer within {} s", PATIENCE.as_secs()));
        let server = timeout(PATIENCE, self.reach(policy, host, port)).await.map_err(|_| late())??;
        let _ = server.stream.set_nodelay(true);
        if !server.address.is_some_and(|address| address.is_loopback()) {
            // A client's own probes end at the relay.
            relay::keep_alive(&server.stream);
        }
        Ok(server)
    }

    async fn reach(&self, policy: &NetworkPolicy, host: &Host, port: u16) -> Result<Server, Unmade> {
        let failed = |cause: io::Error| Unmade::Failed(cause.to_string());
        let mut addresses = match (host.name(), policy.pinned(host)) {
            (None, _) => Vec::from_iter(host.address()),
            (Some("localhost"), _) => LOCALHOST.to_vec(),
            (Some(name), []) => match self.proxy.as_ref().filter(|p| p.resolves_names && p.carries(host, None, port)) {
                Some(proxy) => {
                    let (stream, early) = proxy.tunnel(host, port).await.map_err(failed)?;
                    return Ok(Server { stream, address: None, early });
                }
                None => self.answers.of(name).await.map_err(Unmade::Failed)?,
            },
            (Some(_), pinned) => pinned.to_vec(),
        };
        let mut refusal = None;
        addresses.retain_mut(|address| {
            *address = address.to_canonical();
            let decision = policy.decide_answer(host, *address, port);
            refusal = refusal.or((!decision.is_allowed()).then_some(decision));
            decision.is_allowed()
        });
        match refusal {
            Some(decision) if addresses.is_empty() => Err(Unmade::Denied(decision.to_string())),
            _ => first_to_answer(addresses, |address| self.connect(host, address, port)).await.map_err(failed),
        }
    }

    async fn connect(&self, host: &Host, address: IpAddr, port: u16) -> io::Result<Server> {
        let (stream, early) = match self.proxy.as_ref().filter(|proxy| proxy.carries(host, Some(address), port)) {
            Some(proxy) => proxy.tunnel(&address.into(), port).await?,
            None => (TcpStream::connect((address, port)).await?, Vec::new()),
        };
        Ok(Server { stream, address: Some(address), early })
    }
}

/// Tries the addresses in order, with the two families in turn, and without waiting long for any.
async fn first_to_answer<T, F>(mut addresses: Vec<IpAddr>, connect: impl Fn(IpAddr) -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    if let [only] = addresses[..] {
        return connect(only).await;
    }
    let (mut trying, mut first_error, mut last) = (FuturesUnordered::new(), None, None::<IpAddr>);
    while !addresses.is_empty() || !trying.is_empty() {
        if !addresses.is_empty() {
            let other_family = addresses.iter().position(|next| last.is_some_and(|l| l.is_ipv4() != next.is_ipv4()));
            trying.push(connect(*last.insert(addresses.remove(other_family.unwrap_or(0)))));
        }
        match timeout(HEAD_START, trying.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(cause))) => first_error = first_error.or(Some(cause)),
            Ok(None) | Err(_) => {}
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_family_that_never_answers_costs_one_head_start() {
        let addresses = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "192.0.2.1"].map(|text| text.parse().unwrap());
        let start = tokio::time::Instant::now();
        let pretend =
            |address: IpAddr| async move { if address.is_ipv4() { Ok(address) } else { std::future::pending().await } };
        assert_eq!(first_to_answer(addresses.to_vec(), pretend).await.unwrap(), addresses[3]);
        assert_eq!(start.elapsed(), HEAD_START);
    }
}
