//! The DNS stub. It answers from the policy alone, so no lookup ever leaves the boundary.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use super::{RETRY, dns_message::reply, hear_clients, listen};
use crate::{
    Error, Host, Result,
    dial::LOCALHOST,
    ledger::{LOOKUP, Miss},
    lock,
    session::{Job, Session, printable},
};

/// Where resolvers also look when they have no `resolv.conf`.
pub(crate) const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 53);

pub(crate) async fn start(session: &Arc<Session>) -> Result<()> {
    let socket = session.network.bind_udp(ADDRESS).await.map_err(|cause| Error::Listen { address: ADDRESS, cause })?;
    session.start(Job::Dns, serve_datagrams(Arc::clone(session), socket));
    let (listener, own) = (listen(session, ADDRESS).await?, Arc::clone(session));
    session.start(Job::DnsOverTcp, hear_clients(listener, move |client| serve_stream(Arc::clone(&own), client)));
    Ok(())
}

async fn serve_datagrams(session: Arc<Session>, socket: UdpSocket) {
    let mut query = vec![0; 4096];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut query).await else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        if let Some(reply) = reply(&query[..length], |name| look_up(&session, name)) {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

async fn serve_stream(session: Arc<Session>, mut client: TcpStream) -> io::Result<()> {
    loop {
        let mut query = vec![0; client.read_u16().await?.into()];
        client.read_exact(&mut query).await?;
        let reply = reply(&query, |name| look_up(&session, name)).ok_or(io::ErrorKind::InvalidData)?;
        client.write_all(&[&(reply.len() as u16).to_be_bytes(), &reply[..]].concat()).await?;
    }
}

fn look_up(session: &Session, name: &str) -> Option<Vec<IpAddr>> {
    let deny = |host: String, rule: String| {
        let origin = session.ledger.context().origin();
        session.ledger.count(Miss { action: LOOKUP, host, port: None, rule, error: None, origin });
    };
    let Some(host) = name.parse::<Host>().ok().filter(|host| host.name().is_some()) else {
        deny(printable(name), "not a valid host name".to_owned());
        return None;
    };
    match host.name().and_then(|name| name.rsplit('.').next()) {
        Some("localhost") => return Some(LOCALHOST.to_vec()),
        // Servers look their clients up as a matter of course. That is no attempt to leave.
        Some("arpa") if name.contains(".in-addr.") || name.contains(".ip6.") => return None,
        _ => {}
    }
    let policy = session.shared.policy();
    let decision = policy.decide_lookup(&host);
    if !decision.is_allowed() {
        deny(host.to_string(), decision.to_string());
        // With interception it gets an address all the same, so that its refusal can name the port.
        session.transparent.get()?;
    }
    let (v4, v6) = lock(&session.names).assign(&host, decision.is_allowed());
    Some(session.routed.iter().map(|own| if own.is_ipv4() { v4.into() } else { v6.into() }).collect())
}
