//! The host's handle on a boundary's init.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::Mutex,
    time::Duration,
};

use bundle::internal::lock;
use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
    process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid},
};

use super::{
    clone,
    protocol::{self, MAX_FDS},
    script::{Results, Script},
};
use crate::{Error, Result};

/// A running init. Its calls block, for as long as a few system calls take.
#[derive(Debug)]
pub(super) struct Init {
    socket: UnixStream,
    /// Held for a request and its reply.
    turn: Mutex<()>,
    pub(super) pid: u32,
    pidfd: OwnedFd,
    in_namespaces: bool,
}

/// A request's header and body.
pub(super) fn frame(kind: u64, body: &[u8]) -> Vec<u8> {
    [&kind.to_ne_bytes(), &body.len().to_ne_bytes(), body].concat()
}

/// Sends as much of `bytes` as fits, with `fds` on the first byte.
pub(super) fn send(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        rights.push(SendAncillaryMessage::ScmRights(fds));
    }
    Ok(retry_on_intr(|| sendmsg(socket, &[IoSlice::new(bytes)], &mut rights, SendFlags::NOSIGNAL))?)
}

impl Init {
    pub(super) fn start(in_namespaces: bool, scratch: &Path) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().map_err(Error::during("starting the boundary"))?;
        // Without a PID namespace a command can stop the init, and must not hang the host by that.
        socket.set_write_timeout(Some(Duration::from_secs(30))).map_err(Error::during("starting the boundary"))?;
        let (pid, pidfd) = clone::start(theirs.as_fd(), in_namespaces, scratch)?;
        Ok(Self { socket, turn: Mutex::new(()), pid, pidfd, in_namespaces })
    }

    fn request(&self, kind: u64, body: &[u8], mut fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let frame = frame(kind, body);
        let mut rest = &frame[..];
        while !rest.is_empty() {
            rest = &rest[send(self.socket.as_fd(), rest, std::mem::take(&mut fds))?..];
        }
        Ok(())
    }

    /// Sends a request that has no body and no reply.
    pub(super) fn order(&self, kind: u64, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let _turn = lock(&self.turn);
        self.request(kind, &[], fds)
    }

    /// Has the init make a script's calls. The first that fails and is not optional is the error.
    pub(super) fn run(&self, script: Script<'_>) -> Result<Results> {
        let exchange = || -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
            let _turn = lock(&self.turn);
            self.request(protocol::SCRIPT, &script.encode(), script.attached())?;
            let mut reply = vec![0; script.len() * 8];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            let first =
                retry_on_intr(|| recvmsg(&self.socket, &mut [IoSliceMut::new(&mut reply)], &mut rights, flags))?;
            let mut fds = Vec::new();
            for message in rights.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    fds.extend(received);
                }
            }
            (&self.socket).read_exact(&mut reply[first.bytes..])?;
            Ok((reply, fds))
        };
        let (reply, fds) = exchange().map_err(Error::during("talking to the boundary's init"))?;
        script.results(&reply, fds)
    }

    /// Tells the boundary to end.
    pub(super) fn kill(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        // The death of PID 1 takes the rest along. Any other init must live to kill them itself.
        let _ = pidfd_send_signal(&self.pidfd, if self.in_namespaces { Signal::KILL } else { Signal::CONT });
    }

    /// Ends the boundary, and blocks until its processes and mounts are gone.
    pub(super) fn end(&self) {
        self.kill();
        // It fails only if the init was collected already, by an earlier call or by the host's own `wait`.
        let _ = retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED));
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        self.end();
    }
}
