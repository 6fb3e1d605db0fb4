//! Landlock rulesets. The host builds them, and the init restricts itself.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use landlock::{
    ABI, Access as _, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags, fstat};

use crate::{Error, Result};

/// From this version on, moves between folders can be allowed. The first one always forbids them.
const MOVES: u32 = 2;
/// From this version on, truncating a file is a write.
pub(super) const TRUNCATION: u32 = 3;
/// From this version on, TCP ports can be restricted.
pub(super) const TCP: u32 = 4;
/// From this version on, signals and abstract sockets can be kept inside.
pub(super) const SCOPES: u32 = 6;
/// From this version on, connecting to a socket file is an access to it.
pub(super) const SOCKET_FILES: u32 = 9;

/// The kernel's Landlock version, or 0 without Landlock.
pub(crate) fn abi() -> u32 {
    const ASK_VERSION: usize = 1;
    // SAFETY: with this flag the call reads no memory.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) };
    u32::try_from(version).unwrap_or(0)
}

fn failed(cause: RulesetError) -> Error {
    Error::during("building the Landlock rules")(io::Error::other(cause))
}

pub(super) struct Rules {
    ruleset: RulesetCreated,
    handled: BitFlags<AccessFs>,
}

impl Rules {
    /// Rules on writing alone, for a boundary whose mounts hold the rest. They close the sockets and FIFOs
    /// on read-only mounts. Reads are not handled, so they cost nothing.
    pub(super) fn on_writes() -> Result<Option<Self>> {
        if abi() < MOVES {
            return Ok(None);
        }
        let handled = AccessFs::WriteFile | AccessFs::Refer | AccessFs::ResolveUnix;
        let ruleset = Ruleset::default().handle_access(handled).and_then(Ruleset::create).map_err(failed)?;
        Ok(Some(Self { ruleset, handled }))
    }

    /// Rules on all that this kernel can restrict, with TCP allowed to these ports alone.
    pub(super) fn on_everything(ports: &[u16]) -> Result<Self> {
        let handled = AccessFs::from_all(ABI::V9);
        let build = || {
            let ruleset = Ruleset::default().handle_access(handled)?.handle_access(AccessNet::from_all(ABI::V4))?;
            let mut ruleset = ruleset.scope(Scope::from_all(ABI::V6))?.create()?;
            for &port in ports {
                ruleset = ruleset.add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
            }
            Ok(ruleset)
        };
        Ok(Self { ruleset: build().map_err(failed)?, handled })
    }

    /// Allows reading, or with `write` everything, beneath a folder or on a file.
    pub(super) fn allow(&mut self, place: impl AsFd, write: bool) -> Result<()> {
        let mut access = if write { self.handled } else { self.handled & AccessFs::from_read(ABI::V9) };
        if !fstat(&place).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_dir()) {
            access &= AccessFs::from_file(ABI::V9);
        }
        (&mut self.ruleset).add_rule(PathBeneath::new(place, access)).map(drop).map_err(failed)
    }

    /// As [`allow`](Self::allow), by path. Landlock has no rule that forbids, so a folder that holds an
    /// exception is not allowed itself, and each of its other entries is.
    pub(super) fn allow_except(&mut self, path: &Path, write: bool, exceptions: &[PathBuf]) -> Result<()> {
        let refuse = |cause| Error::PolicyPath { path: path.to_owned(), cause };
        if exceptions.iter().any(|exception| exception == path) {
            return Ok(());
        }
        if exceptions.iter().any(|exception| exception.starts_with(path)) {
            for entry in std::fs::read_dir(path).map_err(refuse)? {
                let entry = entry.map_err(refuse)?;
                if !entry.file_type().map_err(refuse)?.is_symlink() {
                    self.allow_except(&entry.path(), write, exceptions)?;
                }
            }
            return Ok(());
        }
        match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW, Mode::empty()) {
            Ok(place) => self.allow(place, write),
            Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(cause) => Err(refuse(cause.into())),
        }
    }

    /// Lets a command that inherits the host's terminal open it again as `/dev/stdout`. Pipes need no rule.
    pub(super) fn allow_host_terminal(&mut self) {
        for output in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
            if rustix::termios::isatty(output) {
                // It fails for one that has no place in any tree, and such a one needs no rule either.
                let _ = self.allow(output, true);
            }
        }
    }

    pub(super) fn into_fd(self) -> Result<OwnedFd> {
        Option::from(self.ruleset)
            .ok_or_else(|| Error::during("building the Landlock rules")(io::ErrorKind::Unsupported))
    }
}
