//! Sockets on the boundary's side.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use async_trait::async_trait;
use tokio::net::{TcpListener, TcpStream, UdpSocket};

/// The network that commands see. The executor makes each socket inside and hands it out, so no
/// socket of the host's ever enters the boundary.
///
/// The sockets are tokio's, and so the host kernel's, which lets a relay splice between them. An executor for a
/// virtual machine puts the machine's tap device into a network namespace of the host's, and makes them there.
/// A socket's `local_addr` is its address as commands know it.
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

    /// Whether a driver listens on this loopback port of a network that is not private.
    fn is_served(&self, _port: u16) -> bool {
        false
    }

    /// Gives a private network `own` as its address, and routes every address of that family to the
    /// network itself, so that a listener on the unspecified address takes connections to any.
    ///
    /// Only while drivers are attaching. The default is [`io::ErrorKind::Unsupported`].
    async fn route_all(&self, _own: IpAddr) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// After [`route_all`](Self::route_all), holds each TCP connection that no server inside takes
    /// until the driver decides it, and fails all other traffic that would leave.
    ///
    /// Only once, while drivers are attaching. An error leaves the network as it was. The default is
    /// [`io::ErrorKind::Unsupported`].
    async fn intercept(&self) -> io::Result<Box<dyn Interceptor>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// What commands try to send out of a private network. Once it is dropped, nothing gets through.
#[async_trait]
pub trait Interceptor: Send + Sync {
    /// Waits until [`take`](Self::take) may have something.
    async fn ready(&self) -> io::Result<()>;

    /// The next attempt, if one has been made. It never waits.
    fn take(&self) -> io::Result<Option<Intercepted>>;
}

/// One attempt to leave.
#[non_exhaustive]
pub enum Intercepted {
    /// A TCP connection, whose client waits in `connect`.
    #[non_exhaustive]
    Connection {
        /// Where the client connects to.
        destination: SocketAddr,
        /// What accepts or refuses it.
        handshake: Box<dyn Handshake>,
    },
    /// A UDP datagram, whose sender has had an error.
    #[non_exhaustive]
    Datagram {
        /// Where it was sent to.
        destination: SocketAddr,
    },
}

impl Intercepted {
    /// Makes [`Intercepted::Connection`].
    pub fn connection(destination: SocketAddr, handshake: impl Handshake + 'static) -> Self {
        Self::Connection { destination, handshake: Box::new(handshake) }
    }

    /// Makes [`Intercepted::Datagram`].
    pub fn datagram(destination: SocketAddr) -> Self {
        Self::Datagram { destination }
    }
}

/// A connection that is not yet made. Dropping it gives the client "connection refused".
#[async_trait]
pub trait Handshake: Send {
    /// Lets the client's `connect` succeed. It fails if the client has given up.
    async fn accept(self: Box<Self>) -> io::Result<TcpStream>;
}

/// The host's own loopback interface as an [`InnerNetwork`], for running a driver without a boundary.
///
/// It is not private and intercepts nothing, so a network driver falls back on a proxy there. To measure the path
/// that Runs take, attach to a real boundary, as the [`executor`](crate::executor) module shows.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HostLoopback;

impl HostLoopback {
    /// The interface.
    pub fn new() -> Self {
        Self
    }
}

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
