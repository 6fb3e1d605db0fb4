//! Holds each opening packet in a netfilter queue until the driver has decided.

use std::{
    collections::{HashMap, hash_map::Entry},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bundle::internal::lock;
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use socket2::{SockAddr, Socket};
use tokio::net::{TcpStream, unix::pipe::Receiver};

use super::{
    netlink::{ACK, Request, netfilter_header},
    packet::{Ends, Notice, notice},
    rules::{self, ADMITTED, CHANNEL, LISTENER_PORT, REFUSED},
};
use crate::driver::{Handshake, Intercepted, Interceptor};

/// Enough for the longest IP header and the ports.
const COPIED_BYTES: u32 = 64;
const MOST_HELD: u32 = 65_536;
/// The kernel caps it. A packet that finds the buffer full is sent again by its client.
const BUFFER_BYTES: usize = 4 << 20;

pub(super) struct Queue(Arc<Shared>);

struct Shared {
    /// No pipe, but this is tokio's safe way to wait for any descriptor to be readable.
    netlink: Receiver,
    listener: Socket,
    /// The connections that are held, each with its socket once that is accepted.
    held: Mutex<HashMap<Ends, Option<Socket>>>,
}

impl Queue {
    /// Takes a netfilter socket, and a TCP socket that is IPv6 if one of `own` is.
    pub(super) fn open(netlink: OwnedFd, listener: OwnedFd, own: &[IpAddr]) -> io::Result<Self> {
        let listener = Socket::from(listener);
        listener.set_ip_transparent_v4(true)?;
        listener.set_tcp_nodelay(true)?;
        listener.set_nonblocking(true)?;
        let any: IpAddr = match own.iter().any(IpAddr::is_ipv6) {
            true => listener.set_only_v6(false).map(|()| Ipv6Addr::UNSPECIFIED.into())?,
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        listener.bind(&SocketAddr::new(any, LISTENER_PORT).into())?;
        listener.listen(i32::MAX)?;

        rustix::net::sockopt::set_socket_recv_buffer_size(&netlink, BUFFER_BYTES)?;
        subscription().perform(&netlink).map_err(|cause| explained("the netfilter queue", cause))?;
        let netlink = Receiver::from_owned_fd_unchecked(netlink)?;
        rules::install(&netlink, own).map_err(|cause| explained("the nftables rules", cause))?;
        Ok(Self(Arc::new(Shared { netlink, listener, held: Mutex::default() })))
    }
}

fn explained(what: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("the kernel refused {what}: {cause}"))
}

fn subscription() -> Request {
    let (mut request, header) = (Request::default(), netfilter_header(0, CHANNEL));
    let copy = [COPIED_BYTES.to_be_bytes(), [libc::NFQNL_COPY_PACKET as u8, 0, 0, 0]];
    request.message((libc::NFNL_SUBSYS_QUEUE << 8 | libc::NFQNL_MSG_CONFIG) as u16, ACK, &header, |queue| {
        queue.bytes(libc::NFQA_CFG_CMD as u16, &[libc::NFQNL_CFG_CMD_BIND as u8, 0, 0, 0]);
        queue.bytes(libc::NFQA_CFG_PARAMS as u16, &copy.as_flattened()[..5]);
        queue.number(libc::NFQA_CFG_QUEUE_MAXLEN as u16, MOST_HELD);
    });
    request.message((libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16, ACK, &header, |log| {
        log.bytes(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]);
        log.bytes(libc::NFULA_CFG_MODE as u16, &copy.as_flattened()[..6]);
        log.number(libc::NFULA_CFG_QTHRESH as u16, 1);
    });
    request
}

impl Shared {
    /// Sends the packet through the rules again with `mark`, or drops it.
    fn decide(&self, packet: u32, mark: Option<u32>) -> io::Result<()> {
        let verdict = if mark.is_some() { libc::NF_REPEAT } else { libc::NF_DROP };
        let (mut request, header) = (Request::default(), netfilter_header(0, CHANNEL));
        request.message((libc::NFNL_SUBSYS_QUEUE << 8 | libc::NFQNL_MSG_VERDICT) as u16, 0, &header, |message| {
            message.bytes(libc::NFQA_VERDICT_HDR as u16, [verdict.to_be_bytes(), packet.to_be_bytes()].as_flattened());
            message.number(libc::NFQA_MARK as u16, mark.unwrap_or_default());
        });
        request.send(&self.netlink)
    }

    /// Reads even if the reactor has not yet noticed that there is something.
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut read, mut tried) = (|| Ok(recv(&self.netlink, &mut *buffer, RecvFlags::DONTWAIT)?.0), false);
        let received = self.netlink.try_io(|| {
            tried = true;
            read()
        });
        if tried { received } else { read() }
    }

    /// Accepts until the connection with these ends turns up, and leaves others for their holders.
    fn collect(&self, ends: Ends) -> Option<Socket> {
        let plain = |address: SockAddr| address.as_socket().map(|a| SocketAddr::new(a.ip().to_canonical(), a.port()));
        let mut held = lock(&self.held);
        while held.get(&ends)?.is_none() {
            let (socket, source) = self.listener.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).ok()?;
            let accepted = plain(source).zip(socket.local_addr().ok().and_then(plain));
            match accepted.and_then(|accepted| held.get_mut(&accepted)) {
                Some(slot) => *slot = Some(socket),
                None => drop(socket.set_linger(Some(Duration::ZERO))),
            }
        }
        held.get_mut(&ends)?.take()
    }
}

#[async_trait]
impl Interceptor for Queue {
    async fn ready(&self) -> io::Result<()> {
        self.0.netlink.readable().await
    }

    fn take(&self) -> io::Result<Option<Intercepted>> {
        let mut buffer = [0; 512];
        loop {
            let length = match self.0.receive(&mut buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::NOBUFS) => continue,
                received => received?,
            };
            match notice(&buffer[..length]) {
                Some(Notice::Queued(packet, Some(ends))) => {
                    if let Entry::Vacant(free) = lock(&self.0.held).entry(ends) {
                        free.insert(None);
                        let held = Held { queue: Arc::clone(&self.0), packet: Some(packet), ends };
                        return Ok(Some(Intercepted::connection(ends.1, held)));
                    }
                    // The client has sent it again, and the first still waits.
                    self.0.decide(packet, None)?;
                }
                Some(Notice::Queued(packet, None)) => self.0.decide(packet, Some(REFUSED))?,
                Some(Notice::Logged((_, destination))) => return Ok(Some(Intercepted::datagram(destination))),
                None => {}
            }
        }
    }
}

struct Held {
    queue: Arc<Shared>,
    /// Until it has its verdict.
    packet: Option<u32>,
    ends: Ends,
}

#[async_trait]
impl Handshake for Held {
    async fn accept(mut self: Box<Self>) -> io::Result<TcpStream> {
        if let Some(packet) = self.packet.take() {
            self.queue.decide(packet, Some(ADMITTED))?;
        }
        // On loopback the handshake is nearly always over when the verdict's call returns.
        for doubling in 0..11 {
            if let Some(socket) = self.queue.collect(self.ends) {
                return TcpStream::from_std(socket.into());
            }
            tokio::time::sleep(Duration::from_millis(1 << (doubling.min(8)))).await;
        }
        Err(io::ErrorKind::ConnectionAborted.into())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.queue.held).remove(&self.ends);
        if let Some(packet) = self.packet {
            // If this fails, the client sends its packet again.
            let _ = self.queue.decide(packet, Some(REFUSED));
        }
    }
}
