//! The task that follows one command, whether or not the host is waiting for it.

use std::{
    borrow::Cow, ffi::OsString, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc, time::Duration,
};

use bundle::{Dimension, Effect, EffectState, Outcome, Record};
use rustix::process::Signal as HostSignal;
use serde::Serialize;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until},
};

use super::{
    Exit, Signal,
    host_file::HostFiles,
    relay::{Event, Relay},
};
use crate::{
    Error, Result,
    driver::{Inbox, Origin, Presence},
    executor::{Launch, Process},
    linux::stop_host,
    live::Live,
    session::Session,
};

/// How long a kill may take. A command can stop the process that would kill it, but not the end of the boundary.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a [`Child`](super::Child) asks of its supervisor. Closing the channel before a release kills.
#[derive(Debug)]
pub(super) enum Order {
    Signal(Signal),
    Resize {
        rows: u16,
        columns: u16,
    },
    /// Kill everything, and drop the sender when it is gone.
    Kill(oneshot::Sender<()>),
    /// The host has the result, so background processes may stay.
    Release,
}

/// A child's line to its supervisor.
#[derive(Debug)]
pub(super) struct Handle {
    pub(super) orders: mpsc::UnboundedSender<Order>,
    pub(super) exit: oneshot::Receiver<Result<Exit>>,
}

/// Written before a command starts, so that the journal of a crashed host says what was running.
#[derive(Serialize)]
struct Starting<'a> {
    command: &'a str,
    directory: Cow<'a, str>,
    tool_call_id: Option<&'a str>,
}

impl Record for Starting<'_> {
    const KIND: &'static str = "command";
}

pub(super) struct Supervisor {
    session: Arc<Session>,
    process: Box<dyn Process>,
    /// The link to the host's terminal, if the command inherits that.
    relay: Option<Relay>,
    files: HostFiles,
    presence: Presence,
    inbox: Inbox,
    orders: mpsc::UnboundedReceiver<Order>,
    /// Whether orders can still come.
    listening: bool,
    released: bool,
    killers: Vec<oneshot::Sender<()>>,
    /// When to stop waiting for a kill to work.
    give_up: Option<Instant>,
    started: Instant,
}

/// A command line that a shell would read back as the same words.
fn command_line(argv: &[OsString]) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=/.,:@%".contains(c);
    let words = argv.iter().map(|word| word.to_string_lossy()).map(|word| {
        if !word.is_empty() && word.chars().all(plain) {
            word
        } else {
            format!("'{}'", word.replace('\'', r"'\''")).into()
        }
    });
    words.collect::<Vec<_>>().join(" ")
}

fn report_failure(session: &Session, presence: &Presence, cause: &Error) -> Result<()> {
    let origin = presence.origin();
    let effect = Effect::new(Dimension::Process, "execute", origin.command().unwrap_or_default(), EffectState::Failed);
    Ok(session.parts.context.report(effect.with("error", cause.to_string()), &origin)?)
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

async fn relayed(relay: &mut Option<Relay>) -> Event {
    match relay {
        Some(relay) => relay.next().await,
        None => std::future::pending().await,
    }
}

impl Supervisor {
    pub(super) async fn start(
        session: &Arc<Session>,
        live: &Live,
        mut launch: Launch,
        tool_call_id: Option<String>,
        relay: Option<Relay>,
        files: HostFiles,
    ) -> Result<Handle> {
        let context = &session.parts.context;
        let command = command_line(&launch.argv);
        if let Err(denial) = session.parts.oversight.check_command(&command, &launch, tool_call_id.as_deref()).await {
            // What ended the Run while the command waited says more.
            session.live()?;
            let mut effect = Effect::new(Dimension::Process, "execute", command, EffectState::Denied);
            effect.tool_call_id = tool_call_id;
            context.report(effect.with("rule", denial.reason()), &Origin::default())?;
            return Err(denial.into());
        }
        let directory = launch.directory.to_string_lossy();
        context.recorder().record(&Starting { command: &command, directory, tool_call_id: tool_call_id.as_deref() })?;
        let presence = session.enter(Some(command.clone()), tool_call_id).await?;
        let (inbox, started) = (presence.inbox(), Instant::now());
        let deadline = launch.timeout.and_then(|timeout| started.checked_add(timeout));
        session.parts.adapt_to_agent(&mut launch.argv, live);
        let spawned = tokio::select! {
            spawned = live.boundary.spawn(launch) => spawned,
            () = until(deadline.and_then(|deadline| deadline.checked_add(PATIENCE))) => {
                session.cut_short(Outcome::Interrupted).await;
                Err(Error::Ended)
            }
        };
        let process = match spawned {
            Ok(process) => process,
            Err(cause) => {
                report_failure(session, &presence, &cause)?;
                return Err(session.enforce_limits().await.map_or(cause, Error::LimitExceeded));
            }
        };
        let (sender, orders) = mpsc::unbounded_channel();
        let (result, exit) = oneshot::channel();
        let supervisor = Self {
            session: Arc::clone(session),
            process,
            relay,
            files,
            presence,
            inbox,
            orders,
            listening: true,
            released: false,
            killers: Vec::new(),
            give_up: None,
            started,
        };
        session.spawn(supervisor.follow(deadline, result));
        Ok(Handle { orders: sender, exit })
    }

    async fn follow(mut self, mut deadline: Option<Instant>, result: oneshot::Sender<Result<Exit>>) {
        let mut timed_out = false;
        let status = loop {
            tokio::select! {
                biased;
                status = self.process.wait() => break status,
                order = self.orders.recv(), if self.listening => self.obey(order),
                () = until(deadline) => {
                    (timed_out, deadline) = (true, None);
                    self.kill();
                }
                () = until(self.give_up) => self.end_boundary().await,
                () = self.process.stopped(), if self.relay.is_some() => self.suspend(HostSignal::TSTP).await,
                event = relayed(&mut self.relay) => match event {
                    Event::Resized { rows, columns } => self.process.resize(rows, columns),
                    Event::NeedsForeground => self.suspend(HostSignal::TTIN).await,
                    Event::Closed => self.relay = None,
                },
            }
        };
        // While the host was stopped, the executor held the timeout.
        let was_killed = status.as_ref().is_ok_and(|status| status.signal() == Some(libc::SIGKILL));
        timed_out |= was_killed && deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if let Some(relay) = &mut self.relay {
            relay.finish().await;
        }
        let passed = self.files.settle().await.map_err(Error::during("passing on a file that is a command's stream"));
        let exit = match status {
            Ok(status) => self.conclude(status, timed_out).await.and_then(|exit| passed.map(|()| exit)),
            Err(cause) => return drop(result.send(self.lose(cause).await)),
        };
        if !self.process.lingers() {
            // Before the host hears of the exit, so that its next command is known to act alone.
            drop(self.presence);
            drop(result.send(self.session.after_command(exit).await));
            return;
        }
        drop(result.send(self.session.after_command(exit).await));
        loop {
            tokio::select! {
                biased;
                () = self.process.gone() => break,
                order = self.orders.recv(), if self.listening => self.obey(order),
                () = until(self.give_up) => self.end_boundary().await,
                _ = relayed(&mut self.relay) => self.relay = None,
            }
        }
        if let Some(relay) = &mut self.relay {
            relay.finish().await;
        }
        if let Err(cause) = self.files.settle().await {
            tracing::warn!(%cause, "the output of a background process did not reach its file");
        }
    }

    /// Stops the host along with the command, and continues the command once the shell has continued the host.
    async fn suspend(&mut self, signal: HostSignal) {
        let (Some(relay), Ok(live)) = (&mut self.relay, self.session.live()) else { return };
        relay.suspend().await;
        // A stopped host samples no limit and heeds no breaker, so nothing may run meanwhile.
        match live.boundary.set_paused(true).await {
            Ok(()) => stop_host(signal),
            Err(cause) => tracing::warn!(%cause, "the host does not stop with its command"),
        }
        relay.resume();
        if let Err(cause) = live.boundary.set_paused(false).await {
            tracing::warn!(%cause, "a boundary that cannot be resumed is ended");
            self.session.cut_short(Outcome::Interrupted).await;
        }
        self.process.signal(Signal::Continue);
    }

    fn obey(&mut self, order: Option<Order>) {
        match order {
            Some(Order::Signal(signal)) => self.process.signal(signal),
            Some(Order::Resize { rows, columns }) => self.process.resize(rows, columns),
            Some(Order::Release) => self.released = true,
            Some(Order::Kill(waiting)) => {
                self.killers.push(waiting);
                self.kill();
            }
            None => {
                self.listening = false;
                if !self.released {
                    self.kill();
                }
            }
        }
    }

    fn kill(&mut self) {
        self.process.kill();
        self.give_up.get_or_insert_with(|| Instant::now() + PATIENCE);
    }

    async fn end_boundary(&mut self) {
        self.give_up = None;
        if self.session.live().is_ok() {
            tracing::warn!("a command outlasted its kill, so its boundary is ended");
            self.session.cut_short(Outcome::Interrupted).await;
        }
    }

    /// The executor has lost the command, which is not the agent's doing.
    async fn lose(&self, cause: Error) -> Result<Exit> {
        self.session.cut_short(Outcome::Interrupted).await;
        report_failure(&self.session, &self.presence, &cause).and(Err(cause))
    }

    async fn conclude(&self, status: ExitStatus, timed_out: bool) -> Result<Exit> {
        let duration_ms = u64::try_from(self.started.elapsed().as_millis()).unwrap_or(u64::MAX);
        if let Ok(live) = self.session.live() {
            live.flush().await;
        }
        let limit = self.session.enforce_limits().await;
        let effects = self.inbox.take();
        let origin = self.presence.origin();
        let effect =
            Effect::new(Dimension::Process, "execute", origin.command().unwrap_or_default(), EffectState::Performed)
                .with("exit_code", status.code())
                .with("signal", status.signal())
                .with("timed_out", timed_out)
                .with("duration_ms", duration_ms);
        self.session.parts.context.report(effect, &origin)?;
        Ok(Exit { status, timed_out, limit, effects, checkpoint: None })
    }
}

impl Session {
    async fn after_command(&self, exit: Result<Exit>) -> Result<Exit> {
        let mut exit = exit?;
        if self.parts.checkpoint_tool_calls && self.live().is_ok() {
            exit.checkpoint = Some(self.checkpoint().await?);
        }
        Ok(exit)
    }
}
