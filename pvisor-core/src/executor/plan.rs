//! A boundary and its commands, as data.

use std::{ffi::OsString, os::fd::OwnedFd, path::PathBuf, time::Duration};

use crate::{
    Result,
    driver::{Abilities, Ability, Backing, StagedRoot},
    policy::Limits,
    view::View,
};

/// How a path of the host appears inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// One of the system's folders, read-only.
    System,
    /// A path that the policy names, read-only, with its sockets and FIFOs out of reach.
    Read,
    /// Readable, and writable in a private layer that is thrown away, where the executor has one.
    Toolchain,
    /// The host's own, writable.
    WriteThrough,
    /// A part of something writable that must not change.
    ReadOnly,
    /// A key store. It reads as empty, so that tools which look there go on working.
    KeyStore,
    /// It cannot be read.
    Hidden,
}

impl Access {
    /// Among those of one path, the highest holds.
    pub(crate) fn rank(self) -> u8 {
        self as u8
    }

    /// Whether it shows the host's path and leaves that unchanged.
    pub(crate) fn only_shows(self) -> bool {
        matches!(self, Self::System | Self::Read | Self::Toolchain)
    }

    /// Whether it is an exception within something that is shown.
    pub(crate) fn guards(self) -> bool {
        self == Self::ReadOnly || self.hides()
    }

    pub(crate) fn hides(self) -> bool {
        matches!(self, Self::KeyStore | Self::Hidden)
    }
}

/// A symbolic link that a boundary has, as the host does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// Where it is.
    pub path: PathBuf,
    /// What it says, which may be relative.
    pub target: PathBuf,
}

/// A boundary, as data. Paths are absolute and have no links in them.
///
/// A Run hands an executor no plan that [`needs`](Self::needs) more than the executor declares.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The staged folders, with the workspace first.
    pub staged: Vec<StagedRoot>,
    /// The rest of the host that is shown, and the exceptions within it. A longer path overrides a shorter one.
    pub paths: Vec<(PathBuf, Access)>,
    /// Symbolic links of the host that lead to those paths.
    pub links: Vec<Link>,
    /// Files to replace, with their contents. Those outside the home describe a private network, and need one,
    /// or else need real paths. One that starts with `#!` is executable.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Where the private home goes.
    pub home: PathBuf,
    /// Further folders that start empty, take writes and are thrown away, as `/tmp` is. They need real paths.
    pub private: Vec<PathBuf>,
    /// Folders among the system's of which commands read only what every user may. It is empty unless the host is root.
    /// A path in them that the policy names is shown whole all the same.
    pub public_only: Vec<PathBuf>,
    /// A folder name on the host that the executor may create and use until the boundary ends.
    pub scratch: PathBuf,
    /// What the boundary may consume. The Run itself holds the limits on time and on the stage.
    pub limits: Limits,
}

impl Plan {
    /// The mode of one of the [`files`](#structfield.files).
    pub fn mode_of(contents: &[u8]) -> u32 {
        if contents.starts_with(b"#!") { 0o755 } else { 0o644 }
    }

    /// The boundary of the default policy around these roots, for using an executor without a Run.
    pub fn new(staged: Vec<StagedRoot>, scratch: impl Into<PathBuf>) -> Result<Self> {
        Ok(View::bare()?.plan(staged, scratch.into()))
    }

    /// What an executor must be able to do to carry it out.
    pub fn needs(&self) -> Abilities {
        // Taken apart in full, so that a new part cannot be forgotten here.
        let Self { staged, paths, links: _, files: _, home: _, private, public_only: _, scratch: _, limits } = self;
        let Limits { memory, processes, cpu_time, cpus, time: _, staged_bytes: _, cgroup: _ } = limits;
        let limits = [
            memory.map(|_| Ability::MemoryLimit),
            processes.map(|_| Ability::ProcessLimit),
            cpu_time.map(|_| Ability::CpuTimeLimit),
            cpus.map(|_| Ability::CpuShare),
        ];
        let staged = staged.iter().map(|root| match root.backing {
            Backing::Overlay { .. } => Some(Ability::Overlay),
            Backing::Folder(_) => None,
        });
        let paths = paths.iter().map(|(_, access)| match access {
            Access::System => None,
            Access::Read | Access::Toolchain => Some(Ability::ShowPaths),
            Access::WriteThrough => Some(Ability::WriteThrough),
            Access::ReadOnly | Access::KeyStore | Access::Hidden => Some(Ability::GuardPaths),
        });
        let private = private.iter().map(|_| Some(Ability::RealPaths));
        staged.chain(paths).chain(private).chain(limits).flatten().collect()
    }
}

/// One command, as data.
#[derive(Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The program, which is looked up on the `PATH` of `env` unless it has a slash, and its arguments.
    pub argv: Vec<OsString>,
    /// Its whole environment.
    pub env: Vec<(OsString, OsString)>,
    /// Where it starts.
    pub directory: PathBuf,
    /// Its stdin, stdout and stderr. `None` is the boundary's `/dev/null`.
    pub stdio: [Option<OwnedFd>; 3],
    /// Whether stdin is a terminal that it should take control of.
    pub terminal: bool,
    /// A terminal whose foreground job it should be, whatever its streams are. That overrides `terminal`, and
    /// lets Ctrl-Z stop it. See [`Process::stopped`](super::Process::stopped).
    pub job_terminal: Option<OwnedFd>,
    /// When to kill it, with all that it started. The Run does that itself, unless the host is stopped.
    pub timeout: Option<Duration>,
}

impl Launch {
    /// A command with an empty environment, no input and no output.
    pub fn new(argv: Vec<OsString>, directory: impl Into<PathBuf>) -> Self {
        let (directory, stdio) = (directory.into(), Default::default());
        Self { argv, env: Vec::new(), directory, stdio, terminal: false, job_terminal: None, timeout: None }
    }
}
