//! The contract between a Run and what confines it.
//!
//! A Run describes its boundary as a [`Plan`]. An [`Executor`] launches that, drivers attach to its
//! network, and once it is sealed, commands run in it.

use std::{ffi::OsString, io, os::fd::OwnedFd, path::PathBuf, process::ExitStatus, sync::Arc, time::Duration};

use async_trait::async_trait;
use bundle::{Evidence, Limit};
use cap_std::fs::Dir;

pub use crate::linux::{Landlocked, Namespaces};
use crate::{
    Result,
    driver::{Abilities, InnerNetwork, StagedRoot},
    policy::Limits,
};

/// Builds boundaries.
#[async_trait]
pub trait Executor: Send + Sync + 'static {
    /// What its boundaries can do for a driver.
    fn abilities(&self) -> Abilities;

    /// Starts a boundary. A part of the plan that it cannot carry out is an error, never left out.
    async fn launch(&self, plan: Plan) -> Result<Box<dyn Boundary>>;
}

/// One running boundary. Dropping it ends every process in it.
#[async_trait]
pub trait Boundary: Send + Sync {
    /// Its network, for drivers to attach to.
    fn network(&self) -> Arc<dyn InnerNetwork>;

    /// Gives up whatever privileges the set-up needed. No command starts before this.
    async fn seal(&mut self) -> Result<Sealed>;

    /// Starts a command.
    async fn spawn(&self, launch: Launch) -> Result<Box<dyn Process>>;

    /// Opens a new pseudo-terminal, and returns its controlling side and the command's side.
    fn open_terminal(&self) -> io::Result<(OwnedFd, OwnedFd)>;

    /// The limit on memory, processes or processor time that has been reached, if any.
    fn exceeded(&self) -> Option<Limit>;

    /// The processor time used so far. It is asked only if the plan limits it.
    fn cpu_time(&self) -> Duration;

    /// Makes every process of every command stand still, or go on. A command can still be killed meanwhile.
    ///
    /// It is called again and again while a pause lasts, for processes that have started or woken since.
    /// If it fails, the Run is ended.
    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// Ends every process, and returns when they are gone. It may be called again.
    async fn shut_down(&self) -> Result<()>;
}

/// One command with all that it starts. Dropping it kills them.
#[async_trait]
pub trait Process: Send + Sync {
    /// Waits for the command itself to exit. It may be cancelled and called again.
    async fn wait(&self) -> ExitStatus;

    /// After [`wait`](Self::wait): whether the command left processes behind.
    fn lingers(&self) -> bool;

    /// After [`wait`](Self::wait): waits until those are gone too. It may be cancelled and called again.
    async fn gone(&self);

    /// Sends a signal to the command's process group.
    fn signal(&self, signal: u8);

    /// Kills the command and all that it started.
    fn kill(&self);
}

/// How a path of the host appears inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

/// A boundary, as data. Paths are absolute and have no links in them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The staged folders, with the workspace first.
    pub staged: Vec<StagedRoot>,
    /// The rest of the host that is shown, and the exceptions within it. A longer path overrides a shorter one.
    pub paths: Vec<(PathBuf, Access)>,
    /// Symbolic links of the host that lead to those paths, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Files to replace, with their contents. Those outside the home describe a private network, and need one.
    pub files: Vec<(PathBuf, Vec<u8>)>,
    /// Where the private home goes.
    pub home: PathBuf,
    /// A folder name on the host that the executor may create and use until the boundary ends.
    pub scratch: PathBuf,
    /// What the boundary may consume.
    pub limits: Limits,
}

impl Plan {
    /// The boundary of the default policy around these roots, for using an executor without a Run.
    pub fn new(staged: Vec<StagedRoot>, scratch: impl Into<PathBuf>) -> Result<Self> {
        let view = crate::view::View::bare()?;
        Ok(view.plan(staged, scratch.into()))
    }
}

/// A boundary that is ready for commands.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sealed {
    /// What is installed.
    pub evidence: Evidence,
    /// Where commands start: the workspace, or without one the home.
    pub directory: PathBuf,
    /// That folder, as commands see it.
    pub files: Dir,
    /// Variables that every command needs, such as `HOME`. They override the host's settings.
    pub env: Vec<(OsString, OsString)>,
}

impl Sealed {
    /// A boundary that needs no variables.
    pub fn new(evidence: Evidence, directory: PathBuf, files: Dir) -> Self {
        Self { evidence, directory, files, env: Vec::new() }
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
}

impl Launch {
    /// A command with an empty environment, no input and no output.
    pub fn new(argv: Vec<OsString>, directory: impl Into<PathBuf>) -> Self {
        Self { argv, env: Vec::new(), directory: directory.into(), stdio: Default::default(), terminal: false }
    }
}
