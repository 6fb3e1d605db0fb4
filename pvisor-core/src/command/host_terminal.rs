//! The terminal that the host was started from, and its modes while a command has the keyboard.

use std::{io, os::fd::AsFd};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags},
    process::{getpgrp, getsid},
    termios::{
        InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp,
        tcgetsid, tcsetattr,
    },
};

use super::streams::Duplex;

/// The parts of a terminal's modes that programs change to read it their own way.
pub(super) fn input_modes(modes: &Termios) -> (InputModes, LocalModes) {
    (modes.input_modes, modes.local_modes)
}

/// Whether a terminal collects and echoes lines, as it does while no program has set it up for itself.
pub(super) fn is_cooked(modes: &Termios) -> bool {
    modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
}

/// Whether a stream is the host's controlling terminal.
pub(super) fn is_host_terminal(stream: impl AsFd) -> bool {
    tcgetsid(stream).is_ok_and(|session| Ok(session) == getsid(None))
}

/// Dropping it puts the modes back.
pub(super) struct HostTerminal {
    /// Opened anew, so that the host's own streams still block.
    pub(super) fd: Duplex,
    /// While it is in raw mode: the modes from before, and the raw ones.
    taken: Option<(Termios, Termios)>,
}

impl HostTerminal {
    /// `None` if the host has no controlling terminal.
    pub(super) fn open() -> Option<Self> {
        let fd = rustix::fs::open("/dev/tty", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        Some(Self { fd: Duplex::new(fd).ok()?, taken: None })
    }

    pub(super) fn is_foreground(&self) -> bool {
        tcgetpgrp(&self.fd) == Ok(getpgrp())
    }

    pub(super) fn is_taken(&self) -> bool {
        self.taken.is_some()
    }

    /// Lets go if the terminal has passed to another job or got other modes, as it does while the host is stopped.
    pub(super) fn check_taken(&mut self) {
        self.taken = self.taken.take().filter(|(_, raw)| {
            self.is_foreground() && tcgetattr(&self.fd).is_ok_and(|now| input_modes(&now) == input_modes(raw))
        });
    }

    /// Whether a whole line has been typed that nobody has read.
    pub(super) fn has_line(&self) -> bool {
        let mut polled = [PollFd::new(&self.fd, PollFlags::IN)];
        tcgetattr(&self.fd).is_ok_and(|modes| is_cooked(&modes))
            && poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents() == PollFlags::IN
    }

    /// Switches to raw input, and adds the lines that were typed ahead to `typed`.
    pub(super) fn take(&mut self, typed: &mut Vec<u8>) -> io::Result<()> {
        let (before, mut line) = (tcgetattr(&self.fd)?, [0; 4096]);
        // The switch would turn a Ctrl-D among them into a zero byte.
        while typed.len() < line.len() && self.has_line() {
            let Ok(length) = rustix::io::read(&self.fd, &mut line) else { break };
            typed.extend(&line[..length]);
            if !line[..length].ends_with(b"\n") {
                typed.push(before.special_codes[SpecialCodeIndex::VEOF]);
            }
        }
        let mut raw = before.clone();
        raw.make_raw();
        // The host and the rest of its pipeline still write plain lines.
        (raw.output_modes, raw.control_modes) = (before.output_modes, before.control_modes);
        tcsetattr(&self.fd, OptionalActions::Now, &raw)?;
        self.taken = Some((before, raw));
        Ok(())
    }

    pub(super) fn give_back(&mut self) {
        self.check_taken();
        if let Some((before, _)) = self.taken.take() {
            // It fails only if the terminal has hung up.
            let _ = tcsetattr(&self.fd, OptionalActions::Now, &before);
        }
    }

    /// Writes the start of what another terminal has put out, so that it arrives as it is, and returns how much.
    pub(super) fn write(&self, output: &[u8]) -> io::Result<usize> {
        let modes = tcgetattr(&self.fd)?;
        if !modes.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR) {
            return Ok(rustix::io::write(&self.fd, output)?);
        }
        // This terminal puts a carriage return before each line feed. So those that are there are left out, and for
        // a line feed that has none, which moves a full-screen program's cursor straight down, that is switched off.
        let is_added = |at: &usize| output[*at..].starts_with(b"\r\n");
        let is_bare = |at: usize| output[at] == b'\n' && !output[..at].ends_with(b"\r");
        if self.is_taken() && (0..output.len()).any(is_bare) {
            let mut verbatim = modes.clone();
            verbatim.output_modes -= OutputModes::OPOST;
            tcsetattr(&self.fd, OptionalActions::Now, &verbatim)?;
            let written = rustix::io::write(&self.fd, output);
            tcsetattr(&self.fd, OptionalActions::Now, &modes)?;
            return Ok(written?);
        }
        let kept = || (0..output.len()).filter(|at| !is_added(at));
        let written = rustix::io::write(&self.fd, &kept().map(|at| output[at]).collect::<Vec<_>>())?;
        Ok(kept().take(written).last().map_or(0, |last| last + 1))
    }
}

impl Drop for HostTerminal {
    fn drop(&mut self) {
        self.give_back();
    }
}
