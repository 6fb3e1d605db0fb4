//! Sockets in the boundary's network namespace.
//!
//! The init only makes each socket. The host owns the boundary's user namespace, so it has every
//! capability over what it is handed, and does the rest itself.

mod interceptor;
mod netlink;
mod packet;
mod routes;
mod rules;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use bundle::internal::lock;
use rustix::net::{AddressFamily, Protocol, SocketType, netlink::NETFILTER};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};

use super::{
    init::Init,
    script::{Script, call},
};
use crate::{
    Error,
    driver::{InnerNetwork, Interceptor},
};

#[derive(Debug)]
pub(super) struct PrivateNetwork {
    init: Arc<Init>,
    /// The addresses that were given to `route_all`.
    own: Mutex<Vec<IpAddr>>,
}

/// Adds the calls that bring the loopback interface up.
pub(super) fn raise_loopback(script: &mut Script<'_>) {
    script.step("bringing up the boundary's loopback interface", Some(super::clone::NO_NAMESPACES));
    let mut request = [0u8; 40];
    request[..2].copy_from_slice(b"lo");
    request[16..18].copy_from_slice(&(libc::IFF_UP as u16).to_ne_bytes());
    let socket = call!(script, SYS_socket, libc::AF_INET, libc::SOCK_DGRAM, 0);
    call!(script, SYS_ioctl, socket, libc::SIOCSIFFLAGS, &request[..]);
    call!(script, SYS_close, socket);
}

fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

impl PrivateNetwork {
    pub(super) fn new(init: Arc<Init>) -> Self {
        Self { init, own: Mutex::default() }
    }

    /// A fresh non-blocking socket. One for netlink can change the network only if it was made before the seal.
    async fn socket(&self, family: AddressFamily, kind: SocketType, protocol: Option<Protocol>) -> io::Result<OwnedFd> {
        let init = Arc::clone(&self.init);
        let make = move || {
            let mut script = Script::new("making a socket inside the boundary", None);
            let kind = kind.as_raw() | libc::SOCK_NONBLOCK.cast_unsigned();
            let protocol = protocol.map_or(0, |protocol| protocol.as_raw().get());
            let socket = call!(script, SYS_socket, u32::from(family.as_raw()), kind, protocol);
            script.send_back(socket);
            match init.run(script) {
                Ok(mut results) => results.take_fd(socket),
                Err(Error::Boundary { cause, .. }) => Err(cause),
                Err(other) => Err(io::Error::other(other)),
            }
        };
        tokio::task::spawn_blocking(make).await?
    }

    async fn tcp_socket(&self, address: SocketAddr) -> io::Result<TcpSocket> {
        Ok(TcpSocket::from_std_stream(self.socket(family(address), SocketType::STREAM, None).await?.into()))
    }
}

#[async_trait]
impl InnerNetwork for PrivateNetwork {
    fn is_private(&self) -> bool {
        true
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = self.tcp_socket(address).await?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    }

    async fn bind_udp(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        let socket = self.socket(family(address), SocketType::DGRAM, None).await?;
        rustix::net::bind(&socket, &address)?;
        UdpSocket::from_std(socket.into())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.tcp_socket(address).await?;
        // Unmarked, a connection that no server takes would be intercepted as a command's.
        socket2::SockRef::from(&socket).set_mark(rules::OWN)?;
        socket.connect(address).await
    }

    async fn route_all(&self, own: IpAddr) -> io::Result<()> {
        let socket = self.socket(AddressFamily::NETLINK, SocketType::RAW, None).await?;
        tokio::task::spawn_blocking(move || routes::route_all(socket, own)).await??;
        lock(&self.own).push(own);
        Ok(())
    }

    async fn intercept(&self) -> io::Result<Box<dyn Interceptor>> {
        let own = lock(&self.own).clone();
        if !own.iter().any(IpAddr::is_ipv4) {
            return Err(io::Error::other("no addresses are routed inside"));
        }
        let family = if own.iter().any(IpAddr::is_ipv6) { AddressFamily::INET6 } else { AddressFamily::INET };
        let listener = self.socket(family, SocketType::STREAM, None).await?;
        let netfilter = self.socket(AddressFamily::NETLINK, SocketType::RAW, Some(NETFILTER)).await?;
        Ok(Box::new(tokio::task::spawn_blocking(move || interceptor::Queue::open(netfilter, listener, &own)).await??))
    }
}
