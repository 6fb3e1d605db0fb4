//! Carries bytes both ways, so that each end sees what it would on a direct connection.

mod pipes;

use std::{
    io::{self, ErrorKind::WouldBlock},
    net::IpAddr,
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures::future::{Either, select};
use rustix::{
    net::{Shutdown, shutdown, sockopt},
    pipe::{SpliceFlags, splice},
};
use tokio::{io::Interest, net::TcpStream};

pub(crate) use pipes::{MOST_PIPES, Pipes};

use self::pipes::PIPE_BYTES;
use crate::{meter::Meter, names::OWN};

const COPY_BYTES: usize = 32 * 1024;
/// A busy connection lets the host's other tasks run after this many bytes.
const YIELD_AFTER: usize = 4 << 20;
/// How long a side that has reset is given to have its last words delivered.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long a socket may be silent before it is probed.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// Why a connection did not end with a close from each side.
#[derive(Debug)]
pub(crate) enum Break {
    /// Reading from one side failed.
    Reset,
    /// Writing to one side failed. What it sent before may still be unread.
    Deaf,
    /// The total of bytes is used up.
    Exhausted,
    /// The [`Filter`] stopped it.
    Refused,
}

/// Sees the bytes of one direction before they pass.
pub(crate) trait Filter: Send {
    /// May change `bytes`. On `false`, none of them pass.
    fn pass(&mut self, bytes: &mut Vec<u8>) -> bool;

    /// How many of the next bytes it need not see.
    fn skippable(&self) -> u64;

    /// So many went by unseen.
    fn skip(&mut self, _bytes: u64) {}
}

/// Sees nothing.
pub(crate) struct Unfiltered;

impl Filter for Unfiltered {
    fn pass(&mut self, _: &mut Vec<u8>) -> bool {
        true
    }

    fn skippable(&self) -> u64 {
        u64::MAX
    }
}

/// How far one direction has come.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    pub(crate) bytes: AtomicU64,
    pub(crate) finished: AtomicBool,
}

/// One direction of a connection.
pub(crate) struct Flow<'a> {
    pub(crate) from: &'a TcpStream,
    pub(crate) to: &'a TcpStream,
    /// What was read from `from` beforehand.
    pub(crate) early: Vec<u8>,
    pub(crate) filter: &'a mut dyn Filter,
    pub(crate) progress: &'a Progress,
    pub(crate) meter: &'a Meter,
    pub(crate) pipes: &'a Pipes,
}

/// Runs both directions to their end. After an error, the caller must [`reset`] both sockets.
pub(crate) async fn relay<'a>(one: Flow<'a>, other: Flow<'a>) -> Result<(), Break> {
    let ends = [(one.from, one.to), (other.from, other.to)];
    let (one, other) = (pin!(one.run()), pin!(other.run()));
    let (first, mut second, (from, to)) = match select(one, other).await {
        Either::Left((first, second)) => (first, second, ends[0]),
        Either::Right((first, second)) => (first, second, ends[1]),
    };
    match first {
        Ok(()) => {
            // This fails if `to` has reset, which the other direction then finds.
            let _ = shutdown(to, Shutdown::Write);
            tokio::select! {
                biased;
                second = &mut second => second,
                () = gone(from) => Err(Break::Reset),
            }
        }
        // A server that refuses an upload answers and resets at once, and its answer must arrive.
        Err(Break::Deaf) => {
            let _ = tokio::time::timeout(LAST_WORDS, second).await;
            Err(Break::Reset)
        }
        Err(other) => Err(other),
    }
}

/// Waits until a side that has finished sending turns out to have left. A close looks like a
/// half-close, so if the other side never closes, only a probe can tell.
async fn gone(socket: &TcpStream) {
    if tokio::time::timeout(KEEP_ALIVE, socket.ready(Interest::ERROR)).await.is_err() {
        keep_alive(socket);
        let _ = socket.ready(Interest::ERROR).await;
    }
}

pub(crate) fn keep_alive(socket: &TcpStream) {
    let _ = sockopt::set_tcp_keepidle(socket, KEEP_ALIVE);
    let _ = sockopt::set_socket_keepalive(socket, true);
}

/// Where BBR is the default, its pacing timers cost a quarter of the throughput on loopback, which has no congestion.
fn stop_pacing(socket: &TcpStream) {
    let is_local = |peer: IpAddr| peer.is_loopback() || peer == OWN.0 || peer == OWN.1;
    if socket.peer_addr().is_ok_and(|peer| is_local(peer.ip().to_canonical())) {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
}

/// Makes closing `socket` a reset, so that its peer cannot take a cut for a complete stream.
pub(crate) fn reset(socket: &TcpStream) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

impl Flow<'_> {
    /// Moves bytes until `from` has no more.
    async fn run(mut self) -> Result<(), Break> {
        let early = std::mem::take(&mut self.early);
        if !early.is_empty() {
            self.write(early).await?;
        }
        let (mut bulk, mut was_bulk, mut since_yield) = (false, false, 0);
        loop {
            self.from.readable().await.map_err(|_| Break::Reset)?;
            let mut moved = if bulk { self.splice().await? } else { 0 };
            // `splice` also gives nothing at urgent data, so only a read can say that the stream has ended.
            if moved == 0 {
                let mut bytes = Vec::with_capacity(COPY_BYTES.min(self.meter.turn()));
                moved = match self.from.try_read_buf(&mut bytes) {
                    Ok(0) => break,
                    Ok(read) => read,
                    Err(cause) if cause.kind() == WouldBlock => continue,
                    Err(_) => return Err(Break::Reset),
                };
                bulk = moved == COPY_BYTES;
                if bulk && !std::mem::replace(&mut was_bulk, true) {
                    stop_pacing(self.to);
                }
                self.write(bytes).await?;
            }
            since_yield += moved.max(COPY_BYTES);
            if since_yield >= YIELD_AFTER {
                since_yield = 0;
                tokio::task::yield_now().await;
            }
        }
        self.progress.finished.store(true, Relaxed);
        Ok(())
    }

    async fn write(&mut self, mut bytes: Vec<u8>) -> Result<(), Break> {
        if !self.filter.pass(&mut bytes) {
            return Err(Break::Refused);
        }
        let to = self.to;
        let send = |done, left| Ok(rustix::net::send(to, &bytes[done..][..left], rustix::net::SendFlags::NOSIGNAL)?);
        deliver(to, self.meter, self.progress, bytes.len(), send).await
    }

    /// Moves what is there through a pipe. It gives 0 if that is not possible now.
    async fn splice(&mut self) -> Result<usize, Break> {
        let most =
            usize::try_from(self.filter.skippable()).unwrap_or(usize::MAX).min(self.meter.turn()).min(PIPE_BYTES);
        let Some(pipe) = (most > 0).then(|| self.pipes.borrow()).flatten() else { return Ok(0) };
        let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
        let moved = match splice(self.from, None, &pipe.input, None, most, flags) {
            Ok(moved) => moved,
            Err(rustix::io::Errno::AGAIN) => 0,
            Err(_) => return Err(Break::Reset),
        };
        self.filter.skip(moved as u64);
        let to = self.to;
        let send = |_, left| Ok(splice(&pipe.output, None, to, None, left, flags)?);
        deliver(to, self.meter, self.progress, moved, send).await?;
        self.pipes.give_back(pipe);
        Ok(moved)
    }
}

/// Pays for `bytes`, and calls `send` with how many are done and left until all that were granted are gone.
async fn deliver(
    to: &TcpStream,
    meter: &Meter,
    progress: &Progress,
    bytes: usize,
    send: impl Fn(usize, usize) -> io::Result<usize>,
) -> Result<(), Break> {
    let granted = meter.take(bytes).await;
    // Counted first, so that the count is complete by the time the receiver can act on the bytes.
    progress.bytes.fetch_add(granted as u64, Relaxed);
    let mut done = 0;
    while done < granted {
        // The first try skips the reactor, which has not yet looked at a socket that is new.
        let sent = match send(done, granted - done) {
            Err(cause) if cause.kind() == WouldBlock => {
                to.async_io(Interest::WRITABLE, || send(done, granted - done)).await
            }
            sent => sent,
        };
        done += sent.map_err(|_| Break::Deaf)?;
    }
    if granted < bytes { Err(Break::Exhausted) } else { Ok(()) }
}
