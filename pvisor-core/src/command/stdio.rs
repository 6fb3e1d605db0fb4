//! Connecting a command's three streams.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    pipe::{PipeFlags, pipe_with},
    termios::{Winsize, tcsetwinsize},
};

use super::{
    host_file::HostFiles,
    host_terminal::{HostTerminal, is_host_terminal},
    relay::Relay,
    streams::{ChildInput, ChildOutput, Keep},
};
use crate::executor::Terminal;

/// Where one of a command's streams leads.
///
/// A file of the host is never handed over itself, since the command could then empty it or change its mode. Output
/// reaches it through a pipe. Input is a read-only copy, or beyond 16 MiB a pipe.
#[derive(Clone, Debug)]
pub struct Stdio(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Null,
    Piped,
    Inherit,
    Given(Arc<OwnedFd>),
}

impl Stdio {
    /// Nowhere.
    pub fn null() -> Self {
        Self(Kind::Null)
    }

    /// To the host, through the [`Child`](crate::Child).
    pub fn piped() -> Self {
        Self(Kind::Piped)
    }

    /// To the host's own stream. For a terminal, see
    /// [`Command::inherit_terminal`](crate::Command::inherit_terminal).
    pub fn inherit() -> Self {
        Self(Kind::Inherit)
    }
}

impl From<OwnedFd> for Stdio {
    fn from(fd: OwnedFd) -> Self {
        Self(Kind::Given(Arc::new(fd)))
    }
}

impl From<std::fs::File> for Stdio {
    fn from(file: std::fs::File) -> Self {
        OwnedFd::from(file).into()
    }
}

/// The host's ends of a command's streams.
#[derive(Default)]
pub(super) struct Ends {
    pub(super) stdin: Option<ChildInput>,
    pub(super) stdout: Option<ChildOutput>,
    pub(super) stderr: Option<ChildOutput>,
    pub(super) terminal: Option<OwnedFd>,
}

pub(super) struct Wiring {
    pub(super) theirs: [Option<OwnedFd>; 3],
    pub(super) ours: Ends,
    pub(super) files: HostFiles,
}

pub(super) fn resize(terminal: &OwnedFd, (ws_row, ws_col): (u16, u16)) -> io::Result<()> {
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

impl Wiring {
    pub(super) fn streams(stdio: &[Stdio; 3], keep: &Keep) -> io::Result<Self> {
        let (mut ours, mut files) = (Ends::default(), HostFiles::default());
        let mut connect = |index: usize| match &stdio[index].0 {
            Kind::Null => Ok(None),
            Kind::Given(fd) => files.lend(fd.as_fd(), index == 0),
            Kind::Inherit => files
                .lend([rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()][index], index == 0),
            Kind::Piped => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                match index {
                    0 => {
                        ours.stdin = Some(ChildInput::new(writer)?);
                        return Ok(Some(reader));
                    }
                    1 => ours.stdout = Some(ChildOutput::new(reader, "stdout", keep.clone())?),
                    _ => ours.stderr = Some(ChildOutput::new(reader, "stderr", keep.clone())?),
                }
                Ok(Some(writer))
            }
        };
        let theirs = [connect(0)?, connect(1)?, connect(2)?];
        files.connected();
        Ok(Self { theirs, ours, files })
    }

    /// Puts a pseudo-terminal in the place of each stream that is the host's terminal, and relays between the two.
    pub(super) fn relay(
        &mut self,
        host: HostTerminal,
        Terminal { controller, device }: Terminal,
    ) -> io::Result<(Relay, OwnedFd)> {
        let is_stdin = self.theirs[0].as_ref().is_some_and(is_host_terminal);
        for stream in self.theirs.iter_mut().flatten().filter(|stream| is_host_terminal(stream)) {
            *stream = device.try_clone()?;
        }
        Ok((Relay::new(host, controller, is_stdin)?, device))
    }

    pub(super) fn terminal(
        Terminal { controller, device }: Terminal,
        size: (u16, u16),
        keep: &Keep,
    ) -> io::Result<Self> {
        resize(&controller, size)?;
        let ours = Ends {
            stdin: Some(ChildInput::new(controller.try_clone()?)?),
            stdout: Some(ChildOutput::new(controller.try_clone()?, "terminal", keep.clone())?),
            stderr: None,
            terminal: Some(controller),
        };
        Ok(Self {
            theirs: [device.try_clone()?, device.try_clone()?, device].map(Some),
            ours,
            files: HostFiles::default(),
        })
    }
}
