//! Sockets on the boundary's side.

use std::{io, net::SocketAddr};

use async_trait::async_trait;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

/// The network that commands see. The executor makes each socket inside and hands it out, so no
/// socket of the host's ever enters the boundary.
#[async_trait]
pub trait InnerNetwork: Send + Sync {
    /// Whether this network is the boundary's own, with no route out. If not, it is the host's, and
    /// commands can connect only to the ports that were listened on while drivers were attaching.
    fn is_private(&self) -> bool;

    /// Listens for TCP connections from commands. Port 0 picks a free one.
    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener>;

    /// Receives UDP from commands.
    async fn bind_udp(&self, address: SocketAddr) -> io::Result<UdpSocket>;

    /// Connects to a server that a command runs.
    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

/// The host's own loopback interface as an [`InnerNetwork`], for running a driver without a boundary.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostLoopback;

fn on_loopback(address: SocketAddr) -> io::Result<SocketAddr> {
    if address.ip().is_loopback() {
        return Ok(address);
    }
    Err(io::Error::new(io::ErrorKind::AddrNotAvailable, format!("{address} is not a loopback address")))
}

#[async_trait]
impl InnerNetwork for HostLoopback {
    fn is_private(&self) -> bool {
        false
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        TcpListener::bind(on_loopback(address)?).await
    }

    async fn bind_udp(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        UdpSocket::bind(on_loopback(address)?).await
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(on_loopback(address)?).await
    }
}
