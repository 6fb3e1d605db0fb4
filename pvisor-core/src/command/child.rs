//! A command that is running.

use std::{io, os::fd::OwnedFd, sync::Arc};

use tokio::sync::oneshot;

use super::{
    ChildInput, ChildOutput, Exit, Output,
    stdio::{self, Ends},
    supervisor::{Handle, Order},
};
use crate::{Error, Result, session::Session};

/// A signal for a command's process group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Signal {
    /// `SIGHUP`.
    Hangup = libc::SIGHUP,
    /// `SIGINT`.
    Interrupt = libc::SIGINT,
    /// `SIGQUIT`.
    Quit = libc::SIGQUIT,
    /// `SIGUSR1`.
    User1 = libc::SIGUSR1,
    /// `SIGUSR2`.
    User2 = libc::SIGUSR2,
    /// `SIGTERM`.
    Terminate = libc::SIGTERM,
    /// `SIGCONT`.
    Continue = libc::SIGCONT,
    /// `SIGSTOP`.
    Stop = libc::SIGSTOP,
    /// `SIGWINCH`.
    WindowChange = libc::SIGWINCH,
}

impl Signal {
    /// Its number on Linux.
    pub fn number(self) -> i32 {
        self as i32
    }
}

/// A running command. Dropping it before it has been waited for kills the command and all that it started.
pub struct Child {
    /// Its input, if that is piped or a terminal.
    pub stdin: Option<ChildInput>,
    /// Its output, if that is piped or a terminal. Take it to stream it.
    pub stdout: Option<ChildOutput>,
    /// Its error output, if that is piped.
    pub stderr: Option<ChildOutput>,
    terminal: Option<OwnedFd>,
    session: Arc<Session>,
    supervisor: Handle,
    exit: Option<Exit>,
}

impl std::fmt::Debug for Child {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Child").field("exit", &self.exit).finish_non_exhaustive()
    }
}

fn output_failed(cause: io::Error) -> Error {
    match cause.downcast::<bundle::Error>() {
        Ok(cause) => cause.into(),
        Err(cause) => Error::during("reading a command's output")(cause),
    }
}

async fn drain(stream: &mut Option<ChildOutput>) -> io::Result<()> {
    match stream {
        Some(stream) => stream.drain().await,
        None => Ok(()),
    }
}

impl Child {
    pub(super) fn new(session: Arc<Session>, supervisor: Handle, ends: Ends) -> Self {
        let Ends { stdin, stdout, stderr, terminal } = ends;
        Self { stdin, stdout, stderr, terminal, session, supervisor, exit: None }
    }

    /// Sends a signal to the command's process group. After the command has exited, this does nothing.
    pub fn signal(&self, signal: Signal) {
        let _ = self.supervisor.orders.send(Order::Signal(signal));
    }

    /// Kills the command and all that it started, in the background too, and waits until they are gone.
    pub async fn kill(&self) {
        let (waiting, gone) = oneshot::channel();
        let _ = self.supervisor.orders.send(Order::Kill(waiting));
        let _ = gone.await;
    }

    /// Resizes the command's terminal, which sends it `SIGWINCH`.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let terminal = self.terminal.as_ref().ok_or_else(|| io::Error::other("the command has no terminal"));
        terminal
            .and_then(|terminal| stdio::resize(terminal, (rows, columns)))
            .map_err(Error::during("resizing the terminal"))?;
        let _ = self.supervisor.orders.send(Order::Resize { rows, columns });
        Ok(())
    }

    /// Waits for the command to exit. It may be cancelled and called again.
    ///
    /// A piped input that was not taken is closed. Output that was not taken is read meanwhile, so the command
    /// never blocks on it, and can still be read afterwards, up to the output limit.
    pub async fn wait(&mut self) -> Result<Exit> {
        if let Some(exit) = &self.exit {
            return Ok(exit.clone());
        }
        if self.terminal.is_none() {
            self.stdin = None;
        }
        if self.supervisor.exit.is_terminated() {
            return Err(Error::Ended);
        }
        let exit = tokio::select! {
            biased;
            exit = &mut self.supervisor.exit => exit.unwrap_or(Err(Error::Ended))?,
            Err(cause) = async { tokio::try_join!(drain(&mut self.stdout), drain(&mut self.stderr)) } => {
                return Err(output_failed(cause));
            }
        };
        let _ = self.supervisor.orders.send(Order::Release);
        self.exit = Some(exit.clone());
        for stream in [&mut self.stdout, &mut self.stderr].into_iter().flatten() {
            if let Some(mut background) = stream.cut().map_err(output_failed)? {
                self.session.spawn(async move {
                    if let Err(cause) = background.drain().await {
                        tracing::warn!(%cause, "the output of a background process was not kept");
                    }
                });
            }
        }
        Ok(exit)
    }

    /// Waits for the command to exit, and returns the output that the host has not read itself.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        let status = self.wait().await?;
        let [out, err] = [self.stdout.take(), self.stderr.take()]
            .map(|stream| stream.map(ChildOutput::into_rest).unwrap_or_default());
        Ok(Output {
            status,
            stdout: out.start,
            stderr: err.start,
            stdout_tail: out.tail,
            stderr_tail: err.tail,
            stdout_omitted: out.omitted,
            stderr_omitted: err.omitted,
        })
    }
}
