//! The contract between a Run and what confines it.
//!
//! A Run describes its boundary as a [`Plan`]. An [`Executor`] launches that, drivers attach to its
//! network, and once it is sealed, commands run in it. [`Namespaces`] is the default, and [`Landlocked`] is for
//! machines without namespaces. [`conformance::executor`](crate::conformance::executor) checks one of your own.
//!
//! These are a Run's steps, taken by hand. A benchmark of one driver takes them to get a real boundary:
//!
//! ```
//! use pvisor_core::executor::{Executor, Launch, Namespaces, Plan};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let plan = Plan::new(Vec::new(), folder.path().join("scratch"))?;
//! // With a network driver: `plan.files.extend(driver.files())`.
//! let mut boundary = Namespaces::new().launch(plan).await?;
//! // With any driver: `driver.attach(Context::new(recorder), boundary.network()).await?`.
//! let sealed = boundary.seal().await?;
//!
//! let process = boundary.spawn(Launch::new(vec!["/bin/true".into()], sealed.directory())).await?;
//! assert!(process.wait().await?.success());
//! boundary.shut_down().await?;
//! # Ok(()) }
//! ```

mod plan;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::Arc,
    time::Duration,
};

#[doc(no_inline)]
pub use bundle::async_trait;
use bundle::{Evidence, Limit};
use cap_std::fs::Dir;

pub use crate::linux::{Landlocked, Namespaces};
use crate::{
    Error, Result, Signal,
    driver::{Abilities, InnerNetwork, ProcessActivity},
};
pub use plan::{Access, Launch, Link, Plan};

/// Builds boundaries.
///
/// This one is the default without its overlays, so that workspaces are copied:
///
/// ```
/// use pvisor_core::driver::{Abilities, Ability};
/// use pvisor_core::executor::{Boundary, Executor, Namespaces, Plan, async_trait};
///
/// struct Copying;
///
/// #[async_trait]
/// impl Executor for Copying {
///     fn abilities(&self) -> Abilities {
///         Namespaces::new().abilities().without(Ability::Overlay)
///     }
///
///     async fn launch(&self, plan: Plan) -> pvisor_core::Result<Box<dyn Boundary>> {
///         Namespaces::new().launch(plan).await
///     }
/// }
/// ```
#[async_trait]
pub trait Executor: Send + Sync + 'static {
    /// What its boundaries can do. Admission refuses a Run that needs anything else.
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

    /// Opens a new pseudo-terminal. The default is [`Error::Unsupported`].
    async fn open_terminal(&self) -> Result<Terminal> {
        Err(Error::unsupported("terminals"))
    }

    /// Has every process end after this long, even if the host is stopped by then.
    ///
    /// It is called once, if the plan limits time. A host that is running holds that limit itself, and the default
    /// does nothing.
    fn end_after(&self, _time: Duration) {}

    /// What it has consumed. It is asked after each command, and many times a second while the Run has limits.
    ///
    /// If it fails, the Attempt ends as interrupted. After [`shut_down`](Self::shut_down) it must not fail.
    async fn usage(&self) -> Result<ResourceUsage>;

    /// Brings what commands have written into the backing of the staged roots, as from a guest's page cache.
    ///
    /// It is called before each checkpoint. The default does nothing.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// The processes of its commands, parents first. It is asked before each checkpoint while a command lives.
    ///
    /// Without a list, which is the default, a change names only a tool call that says it writes that file.
    async fn processes(&self) -> Option<Vec<ProcessActivity>> {
        None
    }

    /// Makes every process of every command stand still, or go on. A command can still be killed meanwhile.
    ///
    /// It is called again and again while a pause lasts, for processes that have started or woken since.
    /// If it fails, the Run is ended.
    async fn set_paused(&self, paused: bool) -> Result<()>;

    /// Ends every process, and returns when they are gone and their writes are in the backing. It may be called again.
    async fn shut_down(&self) -> Result<()>;
}

/// One command with all that it starts. Dropping it kills them.
#[async_trait]
pub trait Process: Send + Sync {
    /// Waits for the command itself to exit. It may be cancelled and called again.
    ///
    /// An error means that the boundary was lost, through no fault of the command's. The Attempt ends as interrupted.
    async fn wait(&self) -> Result<ExitStatus>;

    /// Waits, beside [`wait`](Self::wait), until a command with a [`Launch::job_terminal`] is stopped, other than by
    /// a pause. It may be cancelled and called again. The default never returns.
    async fn stopped(&self) {
        std::future::pending().await
    }

    /// After [`wait`](Self::wait): whether the command left processes behind.
    fn lingers(&self) -> bool;

    /// After [`wait`](Self::wait): waits until those are gone too. It may be cancelled and called again.
    async fn gone(&self);

    /// Sends a signal to the command's process group.
    fn signal(&self, signal: Signal);

    /// The host has resized the command's [`Terminal`]. The default does nothing, which suits a command that has
    /// that very terminal.
    fn resize(&self, _rows: u16, _columns: u16) {}

    /// Kills the command and all that it started.
    fn kill(&self);
}

/// A boundary that is ready for commands.
#[derive(Debug)]
#[must_use]
pub struct Sealed {
    pub(crate) evidence: Evidence,
    pub(crate) directory: PathBuf,
    pub(crate) files: Option<Dir>,
    pub(crate) env: BTreeMap<OsString, OsString>,
}

impl Sealed {
    /// A boundary with this installed, whose commands start in `directory`: the workspace, or without one the home.
    pub fn new(evidence: Evidence, directory: impl Into<PathBuf>) -> Self {
        Self { evidence, directory: directory.into(), files: None, env: BTreeMap::new() }
    }

    /// Gives the host that folder, with the contents that commands see. It need not hide or guard anything, since
    /// [`Files`](crate::Files) does. Without it, [`Attempt::files`](crate::Attempt::files) is [`Error::Unsupported`].
    pub fn files(self, files: Dir) -> Self {
        Self { files: Some(files), ..self }
    }

    /// Sets a variable that every command needs, such as `HOME`. It overrides the host's settings.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// What is installed.
    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// Where commands start.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// That folder, if the executor gave it.
    pub fn get_files(&self) -> Option<&Dir> {
        self.files.as_ref()
    }

    /// Every variable's name and value.
    pub fn variables(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }
}

/// What a boundary has consumed. An executor starts from [`new`](Self::new), and fills in what its plan limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResourceUsage {
    /// The limit on memory, processes or processor time that has been reached, if any.
    pub exceeded: Option<Limit>,
    /// The processor time used so far. It may be left out unless the plan limits it.
    pub cpu_time: Option<Duration>,
}

impl ResourceUsage {
    /// No limit reached, and nothing measured.
    pub fn new() -> Self {
        Self::default()
    }
}

/// The two sides of a pseudo-terminal.
#[derive(Debug)]
#[non_exhaustive]
pub struct Terminal {
    /// The side that the host reads, writes and resizes.
    pub controller: OwnedFd,
    /// The side that becomes the streams of a [`Launch`].
    pub device: OwnedFd,
}

impl Terminal {
    /// A terminal with these sides.
    pub fn new(controller: OwnedFd, device: OwnedFd) -> Self {
        Self { controller, device }
    }
}
