//! Running a command inside the boundary.

mod child;
mod exit;
mod host_file;
mod host_terminal;
mod relay;
mod stdio;
mod streams;
mod supervisor;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use child::{Child, Signal};
pub use exit::{Exit, Output};
pub use stdio::Stdio;
pub use streams::{ChildInput, ChildOutput};

use crate::{Error, Result, executor::Launch, secrets, session::Session};
use host_terminal::HostTerminal;
use stdio::Wiring;
use streams::Keep;
pub(crate) use streams::OpenStreams;
use supervisor::Supervisor;

/// A command for an Attempt's boundary, in the manner of `tokio::process::Command`.
///
/// Unlike there, it inherits nothing: by default it has no input, its output is piped and becomes
/// an Artifact, and dropping its [`Child`] or its future kills it with all that it started.
pub struct Command {
    session: Arc<Session>,
    argv: Vec<OsString>,
    /// `None` removes a variable.
    env: BTreeMap<OsString, Option<OsString>>,
    clear_env: bool,
    directory: PathBuf,
    stdio: [Stdio; 3],
    terminal: Option<(u16, u16)>,
    inherits_terminal: bool,
    timeout: Option<Duration>,
    output_limit: usize,
    output_tail: usize,
    tool_call_id: Option<String>,
}

impl std::fmt::Debug for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Command").field("argv", &self.argv).finish_non_exhaustive()
    }
}

impl Command {
    pub(crate) fn new(session: Arc<Session>, program: &OsStr) -> Self {
        Self {
            session,
            argv: vec![program.to_owned()],
            env: BTreeMap::new(),
            clear_env: false,
            directory: PathBuf::new(),
            stdio: [Stdio::null(), Stdio::piped(), Stdio::piped()],
            terminal: None,
            inherits_terminal: false,
            timeout: None,
            output_limit: 8 << 20,
            output_tail: 0,
            tool_call_id: None,
        }
    }

    /// Adds an argument.
    pub fn arg(&mut self, argument: impl AsRef<OsStr>) -> &mut Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(&mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        self.argv.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    /// Sets a variable. A secret in it is masked from then on, as for [`Run::env`](crate::Run::env).
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.envs([(name, value)])
    }

    /// Sets variables.
    pub fn envs(&mut self, variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> &mut Self {
        let owned =
            variables.into_iter().map(|(name, value)| (name.as_ref().to_owned(), Some(value.as_ref().to_owned())));
        self.env.extend(owned);
        self
    }

    /// Removes a variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Self {
        self.env.insert(name.as_ref().to_owned(), None);
        self
    }

    /// Removes every variable, the Run's and the drivers' too. The program then needs a path, or a new `PATH`.
    pub fn env_clear(&mut self) -> &mut Self {
        self.env.clear();
        self.clear_env = true;
        self
    }

    /// Sets the directory. A relative one is in the workspace.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.directory = directory.as_ref().to_owned();
        self
    }

    /// Sets where input comes from.
    pub fn stdin(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[0] = stdio.into();
        self
    }

    /// Sets where output goes. Only piped output becomes an Artifact.
    pub fn stdout(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[1] = stdio.into();
        self
    }

    /// Sets where error output goes. Only piped output becomes an Artifact.
    pub fn stderr(&mut self, stdio: impl Into<Stdio>) -> &mut Self {
        self.stdio[2] = stdio.into();
        self
    }

    /// Runs the command on a pseudo-terminal of this size, which takes the place of all three streams.
    /// [`Child::stdin`] types into it, [`Child::stdout`] reads from it, and [`Child::resize`] resizes it.
    pub fn terminal(&mut self, rows: u16, columns: u16) -> &mut Self {
        self.terminal = Some((rows, columns));
        self
    }

    /// Runs the command as a shell would: with the host's three streams, and as a job of the host's terminal, if
    /// the host has one. A stream can be set to something else afterwards.
    ///
    /// The command gets `/dev/tty`, the window's size, the keys, and the host's `TERM` and `COLORTERM`, through a
    /// pseudo-terminal of its own. When it stops, as at Ctrl-Z, the Attempt's other processes and **the host's process
    /// group** stop too, until the shell continues them. By the time that [`Child::wait`] returns, all output is
    /// shown and the terminal has its modes back.
    ///
    /// If the terminal is not its input, or the host's output is a pipe, the command has the keyboard only while it
    /// asks for input. At other times Ctrl-C is a signal for the host, to pass on with [`Child::signal`].
    pub fn inherit_terminal(&mut self) -> &mut Self {
        (self.terminal, self.inherits_terminal) = (None, true);
        self.stdin(Stdio::inherit()).stdout(Stdio::inherit()).stderr(Stdio::inherit())
    }

    /// Kills the command and all that it started, if it has not exited after this long. The Attempt goes on.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = Some(timeout);
        self
    }

    /// How many bytes of each output stream are kept, 8 MiB by default. The rest is counted. A host that
    /// reads a stream itself gets all of it.
    pub fn output_limit(&mut self, bytes: usize) -> &mut Self {
        self.output_limit = bytes;
        self
    }

    /// Also keeps this many bytes from the end of each stream that passes the [limit](Self::output_limit), where a
    /// build has its error. They become [`Output::stdout_tail`] or `stderr_tail`, and an Artifact.
    pub fn output_tail(&mut self, bytes: usize) -> &mut Self {
        self.output_tail = bytes;
        self
    }

    /// Names the tool call that this command serves. Its Artifacts and Effects carry the id.
    pub fn tool_call(&mut self, id: impl Into<String>) -> &mut Self {
        self.tool_call_id = Some(id.into());
        self
    }

    /// Starts the command.
    ///
    /// A hostile command can hold back the report of its own start. Only a [`timeout`](Self::timeout) or the Run's
    /// time limit bounds that wait.
    ///
    /// # Errors
    ///
    /// [`Error::CommandNotFound`], [`Error::Directory`], [`Error::Spawn`] and a rule's [`Error::Denied`] concern this
    /// command alone. See [`Error::ends_attempt`] for those that concern all.
    pub async fn spawn(&mut self) -> Result<Child> {
        let live = self.session.live()?;
        let directory: PathBuf = live.directory.join(&self.directory).components().collect();
        let mut env = if self.clear_env { BTreeMap::new() } else { live.env.clone() };
        if self.terminal.is_some() && !self.clear_env {
            env.entry("TERM".into()).or_insert_with(|| "xterm-256color".into());
        }
        let host_terminal = (self.inherits_terminal && self.terminal.is_none()).then(HostTerminal::open).flatten();
        for name in ["TERM", "COLORTERM"].into_iter().filter(|_| host_terminal.is_some() && !self.clear_env) {
            if let Some(value) = std::env::var_os(name) {
                env.entry(name.into()).or_insert(value);
            }
        }
        for (name, value) in &self.env {
            if let Some(value) = value {
                secrets::register(self.session.parts.context.recorder(), name, value);
            }
            match value {
                Some(value) => env.insert(name.clone(), value.clone()),
                None => env.remove(name),
            };
        }
        let keep = Keep::new(
            self.session.parts.context.recorder(),
            &self.session.streams,
            self.tool_call_id.clone(),
            self.output_limit,
            self.output_tail,
        );
        let wiring = match self.terminal {
            Some(size) => Wiring::terminal(live.boundary.open_terminal().await?, size, &keep),
            None => Wiring::streams(&self.stdio, &keep),
        };
        let failed = |cause| Error::Spawn { program: self.argv[0].clone(), cause };
        let mut wiring = wiring.map_err(failed)?;
        let (relay, job_terminal) = match host_terminal {
            Some(host) => Some(wiring.relay(host, live.boundary.open_terminal().await?).map_err(failed)?).unzip(),
            None => (None, None),
        };
        let Wiring { theirs, ours, files } = wiring;
        let launch = Launch {
            argv: self.argv.clone(),
            env: env.into_iter().collect(),
            directory,
            stdio: theirs,
            terminal: self.terminal.is_some(),
            job_terminal,
            timeout: self.timeout,
        };
        let supervisor =
            Supervisor::start(&self.session, &live, launch, self.tool_call_id.clone(), relay, files).await?;
        Ok(Child::new(Arc::clone(&self.session), supervisor, ours))
    }

    /// Runs the command until it exits, and returns its output. Processes that it put in the background live on.
    pub async fn output(&mut self) -> Result<Output> {
        self.spawn().await?.wait_with_output().await
    }

    /// Runs the command until it exits.
    pub async fn status(&mut self) -> Result<Exit> {
        self.spawn().await?.wait().await
    }
}
