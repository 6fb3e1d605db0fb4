//! The host's handle on one command, through the keeper that is its parent.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    process::ExitStatus,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use bundle::internal::lock;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg, sockopt::set_socket_passcred};
use tokio::{io::Interest, net::UnixStream, sync::Notify};

use super::{
    init::{self, Init},
    pause::Pause,
    protocol,
};
use crate::{
    Error, Result, Signal,
    executor::{Launch, Process},
};

/// How much later than the host a process of the boundary acts on a time limit, which it does for a stopped host.
pub(super) const HOST_FIRST: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Keeper {
    socket: UnixStream,
    /// How the command exited, and whether it left processes behind.
    exit: OnceLock<(ExitStatus, bool)>,
    /// Its number on the host, which only the keeper of a terminal's job tells.
    pid: OnceLock<i32>,
    pause: Arc<Mutex<Pause>>,
    stops: Notify,
}

pub(super) async fn spawn(
    init: &Init,
    pause: &Arc<Mutex<Pause>>,
    launch: Launch,
    open_null: impl Fn() -> io::Result<OwnedFd>,
) -> Result<Box<dyn Process>> {
    let program = launch.argv.first().cloned().unwrap_or_default();
    let path = launch.env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.clone()).unwrap_or_default();
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Error::Ended,
        _ => Error::Spawn { program: program.clone(), cause },
    };
    let frame = init::frame(protocol::COMMAND, &encode(&launch, &program, &path).map_err(failed)?);

    let [stdin, stdout, stderr] = launch.stdio.map(|given| given.map_or_else(&open_null, Ok).map_err(failed));
    let mut fds = vec![stdin?, stdout?, stderr?];
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().map_err(failed)?;
    ours.set_nonblocking(true).map_err(failed)?;
    if let Some(terminal) = launch.job_terminal {
        fds.extend([terminal, File::open("/proc/self/stat").map_err(failed)?.into()]);
        set_socket_passcred(&ours, true).map_err(|cause| failed(cause.into()))?;
    }
    // The request waits in the socket before the keeper exists, which saves it a sleep.
    let mut sent =
        init::send(ours.as_fd(), &frame, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()).map_err(failed)?;
    init.order(protocol::KEEP, &[theirs.as_fd()]).map_err(failed)?;
    drop((theirs, fds));
    let keeper = Keeper {
        socket: UnixStream::from_std(ours).map_err(failed)?,
        exit: OnceLock::new(),
        pid: OnceLock::new(),
        pause: Arc::clone(pause),
        stops: Notify::new(),
    };
    while sent < frame.len() {
        let more = || init::send(keeper.socket.as_fd(), &frame[sent..], &[]);
        sent += keeper.socket.async_io(Interest::WRITABLE, more).await.map_err(failed)?;
    }

    // A quick command can kill its keeper before that has said a word. It then counts as killed itself.
    let (what, errno) = keeper.report().await.unwrap_or((protocol::STARTED, 0));
    let cause = io::Error::from_raw_os_error(errno);
    match what {
        protocol::STARTED => Ok(Box::new(keeper)),
        protocol::NO_DIRECTORY => Err(Error::Directory { path: launch.directory, cause }),
        protocol::NO_EXEC if errno == libc::ENOENT => Err(Error::CommandNotFound { program, path }),
        protocol::NO_EXEC | protocol::NO_FORK => Err(Error::Spawn { program, cause }),
        _ => Err(Error::Ended),
    }
}

fn encode(launch: &Launch, program: &OsStr, path: &OsStr) -> io::Result<Vec<u8>> {
    let invalid = |what: &str| io::Error::new(io::ErrorKind::InvalidInput, what);
    let candidates: Vec<OsString> = match program.as_bytes() {
        [] => Vec::new(),
        name if name.contains(&b'/') => vec![program.to_owned()],
        _ => std::env::split_paths(path).map(|folder| folder.join(program).into()).collect(),
    };
    let timeout = launch.timeout.and_then(|most| most.saturating_add(HOST_FIRST).as_millis().try_into().ok());
    let counts: [usize; protocol::COMMAND_WORDS] =
        [launch.terminal.into(), candidates.len(), launch.argv.len(), launch.env.len(), timeout.unwrap_or(0)];
    let mut body: Vec<u8> = counts.iter().flat_map(|count| count.to_ne_bytes()).collect();
    let mut push = |text: &OsStr, end: u8| {
        if text.as_bytes().contains(&0) {
            return Err(invalid("an argument, a variable or the directory holds a NUL byte"));
        }
        body.extend_from_slice(text.as_bytes());
        body.push(end);
        Ok(())
    };
    push(launch.directory.as_os_str(), 0)?;
    candidates.iter().chain(&launch.argv).try_for_each(|text| push(text, 0))?;
    for (name, value) in &launch.env {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(invalid(&format!("{name:?} is not a name for a variable")));
        }
        push(name, b'=')?;
        push(value, 0)?;
    }
    Ok(body)
}

impl Keeper {
    fn order(&self, order: u8) {
        // It fails only if the keeper is gone, and then so is the command.
        let _ = init::send(self.socket.as_fd(), &[order], &[]);
    }

    /// The next report, or `None` when the keeper is gone. A report is one write, so it arrives whole.
    async fn report(&self) -> Option<(i32, i32)> {
        let mut report = [[0; 4]; 2];
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
            let mut sender = RecvAncillaryBuffer::new(&mut space);
            let buffer = IoSliceMut::new(report.as_flattened_mut());
            let read = recvmsg(&self.socket, &mut [buffer], &mut sender, RecvFlags::empty())?.bytes;
            // At the end of the stream there is no sender.
            if read > 0
                && let Some(RecvAncillaryMessage::ScmCredentials(sender)) = sender.drain().next()
                && self.pid.set(sender.pid.as_raw_pid()).is_ok()
            {
                lock(&self.pause).spare(sender.pid.as_raw_pid());
            }
            Ok(read)
        };
        let read = self.socket.async_io(Interest::READABLE, receive).await.ok()?;
        (read == 8).then(|| report.map(i32::from_ne_bytes).into())
    }
}

#[async_trait]
impl Process for Keeper {
    async fn wait(&self) -> Result<ExitStatus> {
        if let Some((status, _)) = self.exit.get() {
            return Ok(*status);
        }
        let mut report = self.report().await;
        while let Some((protocol::STOPPED, _)) = report {
            self.stops.notify_one();
            report = self.report().await;
        }
        let exit = match report {
            Some((protocol::EXITED, status)) => (ExitStatus::from_raw(status), false),
            Some((protocol::EXITED_LINGERING, status)) => (ExitStatus::from_raw(status), true),
            // The kernel kills a command when its keeper dies.
            _ => (ExitStatus::from_raw(libc::SIGKILL), false),
        };
        Ok(self.exit.get_or_init(|| exit).0)
    }

    async fn stopped(&self) {
        loop {
            self.stops.notified().await;
            // The keeper cannot tell a pause from any other stop, and the command may have gone on since.
            if self.pid.get().is_some_and(|&keeper| lock(&self.pause).has_stopped_child(keeper)) {
                return;
            }
        }
    }

    fn lingers(&self) -> bool {
        self.exit.get().is_some_and(|(_, lingers)| *lingers)
    }

    async fn gone(&self) {
        while self.lingers() && self.report().await.is_some() {}
    }

    fn signal(&self, signal: Signal) {
        self.order(signal as u8);
    }

    fn kill(&self) {
        self.order(protocol::KILL_ALL);
    }
}
