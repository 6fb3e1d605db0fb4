//! Relays between the host's terminal and the pseudo-terminal that a command gets in its place.
//!
//! The command never holds the host's terminal, so it cannot read what is typed for another job. A library has no
//! signal handlers, so the window's size and the foreground job are looked up at each turn.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use rustix::{
    fs::{FileType, fstat},
    io::Errno,
    pty::{OpenptFlags, ioctl_tiocgptpeer},
    termios::{InputModes, LocalModes, OptionalActions, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize},
};
use tokio::time::{Instant, sleep};

use super::{
    host_terminal::{HostTerminal, input_modes, is_cooked},
    streams::Duplex,
};

/// The longest time between two turns.
const TICK: Duration = Duration::from_millis(50);
const CHUNK: usize = 4096;

/// What a command's supervisor must act on.
pub(super) enum Event {
    Resized {
        rows: u16,
        columns: u16,
    },
    /// The command needs the keyboard, and the host is in the background.
    NeedsForeground,
    /// The host's terminal has hung up, or no process has the command's open any more.
    Closed,
}

pub(super) struct Relay {
    host: HostTerminal,
    controller: Duplex,
    /// The command's side, opened once more and without blocking, until the command exits.
    device: Option<OwnedFd>,
    is_stdin: bool,
    /// Whether the command has the keyboard all the time. If not, it has it only while it asks for input, and a
    /// pager in the host's pipeline has it otherwise.
    keeps_keyboard: bool,
    is_suspended: bool,
    /// The modes of the command's terminal at the start, and at the last turn.
    first_modes: (InputModes, LocalModes),
    last_modes: (InputModes, LocalModes),
    has_asked_for_foreground: bool,
    /// When a line was first seen to wait in the host's terminal.
    line_since: Option<Instant>,
    size: (u16, u16),
    typed: Vec<u8>,
    output: Vec<u8>,
}

fn is_pipe(stream: impl AsFd) -> bool {
    fstat(stream).is_ok_and(|found| matches!(FileType::from_raw_mode(found.st_mode), FileType::Fifo | FileType::Socket))
}

/// Adds what can be read now to `buffer`. The end of a terminal is an error.
fn read(terminal: impl AsFd, buffer: &mut Vec<u8>) -> io::Result<()> {
    let mut chunk = [0; CHUNK];
    // If the other side writes and closes during a read, `EIO` overtakes the last bytes.
    match rustix::io::read(&terminal, &mut chunk).or_else(|_| rustix::io::read(&terminal, &mut chunk))? {
        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        length => buffer.extend(&chunk[..length]),
    }
    Ok(())
}

/// Takes as much of `output` as the host's terminal has room for.
fn show(host: &HostTerminal, output: &mut Vec<u8>) -> io::Result<()> {
    let length = host.fd.writer.try_io(|| host.write(&output[..output.len().min(CHUNK)]))?;
    output.drain(..length);
    Ok(())
}

fn unless_blocked(moved: io::Result<()>) -> io::Result<()> {
    moved.or_else(|cause| if cause.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(cause) })
}

impl Relay {
    /// Gives the command's terminal the modes and the size of the host's. `is_stdin` says whether it is its input.
    pub(super) fn new(host: HostTerminal, controller: OwnedFd, is_stdin: bool) -> io::Result<Self> {
        let mut modes = tcgetattr(&host.fd)?;
        if !is_cooked(&modes) {
            // Those are the modes of a shell's prompt or of a pager.
            modes = tcgetattr(&controller)?;
            modes.input_modes |= InputModes::IUTF8;
        }
        tcsetattr(&controller, OptionalActions::Now, &modes)?;
        let size = tcgetwinsize(&host.fd)?;
        tcsetwinsize(&controller, size)?;
        let device = ioctl_tiocgptpeer(&controller, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&device, true)?;
        Ok(Self {
            host,
            controller: Duplex::new(controller)?,
            device: Some(device),
            is_stdin,
            keeps_keyboard: is_stdin && !is_pipe(rustix::stdio::stdout()) && !is_pipe(rustix::stdio::stderr()),
            is_suspended: false,
            first_modes: input_modes(&modes),
            last_modes: input_modes(&modes),
            has_asked_for_foreground: false,
            line_since: None,
            size: (size.ws_row, size.ws_col),
            typed: Vec::new(),
            output: Vec::new(),
        })
    }

    /// Relays until something happens. It may be cancelled.
    pub(super) async fn next(&mut self) -> Event {
        loop {
            tokio::task::coop::consume_budget().await;
            // Before any output is shown, so that echo is off by the time that a password is asked for.
            match self.follow() {
                Ok(None) => {}
                Ok(Some(event)) => return event,
                Err(_) => return Event::Closed,
            }
            if self.transfer().await.is_err() {
                return Event::Closed;
            }
        }
    }

    /// Passes the window's size on, and takes the keyboard or gives it back.
    fn follow(&mut self) -> io::Result<Option<Event>> {
        self.host.check_taken();
        let Some(device) = self.device.as_ref().filter(|_| !self.is_suspended) else { return Ok(None) };
        let size = tcgetwinsize(&self.host.fd)?;
        if self.size != (size.ws_row, size.ws_col) {
            self.size = (size.ws_row, size.ws_col);
            tcsetwinsize(&self.controller, size)?;
            return Ok(Some(Event::Resized { rows: size.ws_row, columns: size.ws_col }));
        }
        // A terminal serves one reader at a time, so reading nothing fails just while a process waits in a read.
        let is_read = rustix::io::read(device, &mut [0u8; 0]) == Err(Errno::AGAIN);
        let modes = input_modes(&tcgetattr(&self.controller)?);
        let has_new_modes = std::mem::replace(&mut self.last_modes, modes) != modes;
        if !self.host.is_foreground() {
            let asks = (is_read || has_new_modes) && !std::mem::replace(&mut self.has_asked_for_foreground, true);
            return Ok(asks.then_some(Event::NeedsForeground));
        }
        self.has_asked_for_foreground = false;
        // A program that polls its input shows no sign of it. A line that nobody else reads must be meant for it.
        let has_line = self.is_stdin && !self.host.is_taken() && self.host.has_line();
        self.line_since = has_line.then(|| self.line_since.unwrap_or_else(Instant::now));
        self.keeps_keyboard |= self.line_since.is_some_and(|since| since.elapsed() > TICK * 2);
        match self.keeps_keyboard || is_read || modes != self.first_modes {
            true if !self.host.is_taken() => self.host.take(&mut self.typed)?,
            true => {}
            false => self.host.give_back(),
        }
        Ok(None)
    }

    /// Moves one chunk in either direction, or waits for a tick. It may be cancelled.
    async fn transfer(&mut self) -> io::Result<()> {
        let Self { host, controller, typed, output, .. } = self;
        let moved = tokio::select! {
            _ = controller.reader.readable(), if output.is_empty() => controller.reader.try_io(|| read(&*controller, output)),
            _ = host.fd.writer.writable(), if !output.is_empty() => show(host, output),
            _ = host.fd.reader.readable(), if host.is_taken() && typed.is_empty() => {
                // The host may have been stopped, and continued in the background, while this waited.
                host.fd.reader.try_io(|| if host.is_foreground() { read(&host.fd, typed) } else { Ok(()) })
            }
            _ = controller.writer.writable(), if !typed.is_empty() => {
                controller.writer.try_write(typed).map(|length| drop(typed.drain(..length)))
            }
            () = sleep(TICK) => Ok(()),
        };
        unless_blocked(moved)
    }

    /// Shows what the command has written so far.
    async fn flush(&mut self) {
        /// More than a terminal holds, and so the work of a process that is still writing.
        const MOST: usize = 256 << 10;
        self.typed.clear();
        while self.output.len() < MOST && read(&self.controller, &mut self.output).is_ok() {}
        while !self.output.is_empty() {
            let ready = self.host.fd.writer.writable().await;
            if ready.and_then(|()| unless_blocked(show(&self.host, &mut self.output))).is_err() {
                return;
            }
        }
    }

    /// The command has stopped: shows the last of its output, and gives the terminal back.
    pub(super) async fn suspend(&mut self) {
        self.is_suspended = true;
        // A full-screen program in the background must not draw over the shell. Its output waits for `fg`.
        if !self.host.is_foreground() && self.last_modes != self.first_modes {
            return;
        }
        // Other processes of its group may still be tidying the screen.
        sleep(TICK * 2).await;
        self.flush().await;
        self.host.give_back();
    }

    pub(super) fn resume(&mut self) {
        self.is_suspended = false;
    }

    /// The command has exited: shows the last of its output, and gives the terminal back for good.
    /// What the processes that it left behind write is still relayed.
    pub(super) async fn finish(&mut self) {
        self.flush().await;
        self.host.give_back();
        self.device = None;
    }
}
