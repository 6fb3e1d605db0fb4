//! Runs one command in a boundary, and leaves a Run Bundle.

mod arguments;
mod replay;

use std::{pin::pin, process::ExitCode};

use arguments::Arguments;
use clap::Parser;
use examples::{Result, history::location, message};
use futures::FutureExt;
use pchronicle_core::Dataset;
use pvisor_core::{Bundle, Child, Error, Exit, Limit, Outcome, Signal};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(run(Arguments::parse()).await, 125)
}

async fn run(arguments: Arguments) -> Result<u8> {
    if arguments.replay.prepare()? {
        return Ok(0);
    }
    // Each relayed connection takes descriptors of this program's, and the usual soft limit is low.
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.current.max(descriptors.maximum.map(|most| most.min(1 << 16)));
    setrlimit(Resource::Nofile, descriptors)?;

    let (mut run, replay) = arguments.describe()?;
    let mut dataset = None;
    // Without its workspace the Run fails below, and should not leave a new Dataset behind.
    let doomed = arguments.workspace.as_ref().is_some_and(|workspace| !workspace.is_dir());
    if let Some(name) = arguments.capture.as_ref().filter(|_| !doomed) {
        run = run.capture(dataset.insert(Dataset::open_or_create(location(name)?).await?).event_sink());
    }
    let attempt = run.start().await?;
    attempt.warnings().iter().for_each(|warning| message(format_args!("warning: {warning}")));
    let mut command = attempt.command(&arguments.command[0]);
    command.args(&arguments.command[1..]).inherit_terminal();
    let exit = match supervise(command.spawn(), replay::overdue(replay.as_ref())).await? {
        Ok(Some(exit)) => exit,
        Ok(None) => return conclude(&attempt.finish(Outcome::Interrupted).await?, dataset, 130).await,
        Err(error @ (Error::CommandNotFound { .. } | Error::Spawn { .. })) => {
            attempt.discard().await?;
            message(format_args!("error: {error}"));
            return Ok(if matches!(error, Error::Spawn { .. }) { 126 } else { 127 });
        }
        Err(Error::Denied(denial)) => {
            message(format_args!("error: {denial}"));
            return conclude(&attempt.finish(Outcome::Failed).await?, dataset, 126).await;
        }
        Err(Error::LimitExceeded(_)) => return conclude(&attempt.finish(Outcome::Failed).await?, dataset, 137).await,
        Err(error) => return Err(attempt.finish(Outcome::Interrupted).await.err().unwrap_or(error).into()),
    };
    let bundle = attempt.finish(if exit.success() { Outcome::Succeeded } else { Outcome::Failed }).await?;
    let status = exit.code().or(exit.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
    // Some agents exit with 0 when they are stopped. Any other program's status is its own word.
    let status = status.max((bundle.manifest().stop.is_some() && arguments.starts_an_agent()).into());
    conclude(&bundle, dataset, arguments.replay.conclude(replay.as_ref(), &bundle, status)?).await
}

/// Waits for the command, and passes on the signals that a terminal or a supervisor sends this program.
/// There is no exit if one of them comes before the command starts, as while it waits for an approver.
async fn supervise(
    spawn: impl Future<Output = Result<Child, Error>>,
    overdue: impl Future<Output = ()>,
) -> Result<Result<Option<Exit>, Error>> {
    let (mut interrupt, mut quit) = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    Ok(async {
        let mut overdue = pin!(overdue.fuse());
        let mut child = tokio::select! {
            child = spawn => child?,
            _ = interrupt.recv() => return Ok(None),
            _ = quit.recv() => return Ok(None),
            _ = terminate.recv() => return Ok(None),
            _ = hangup.recv() => return Ok(None),
        };
        loop {
            let received = tokio::select! {
                exit = child.wait() => return exit.map(Some),
                () = &mut overdue => {
                    child.kill().await;
                    continue;
                }
                _ = interrupt.recv() => Signal::Interrupt,
                _ = quit.recv() => Signal::Quit,
                _ = terminate.recv() => Signal::Terminate,
                _ = hangup.recv() => Signal::Hangup,
            };
            child.signal(received);
        }
    }
    .await)
}

async fn conclude(bundle: &Bundle, dataset: Option<Dataset>, status: u8) -> Result<u8> {
    if let Some(dataset) = dataset {
        // This program is about to exit, so it waits for all that is pending.
        let (sink, mut terminate) = (dataset.event_sink(), signal(SignalKind::terminate())?);
        let delivery: Result<_> = tokio::select! {
            delivery = bundle.deliver(&sink) => delivery.map_err(Into::into),
            _ = tokio::signal::ctrl_c() => Err("capture was interrupted".into()),
            _ = terminate.recv() => Err("capture was interrupted".into()),
        };
        match delivery {
            Ok(delivery) if delivery.rejected.is_empty() => {}
            Ok(delivery) => message(format_args!("warning: the Dataset rejected {:?}", delivery.rejected)),
            Err(error) => message(format_args!("warning: {error}; `ingest` the Bundle to catch up")),
        }
    }
    if let Some(stop) = &bundle.manifest().stop {
        // It may quote the agent, so it is printed with escapes.
        let reason = format!("{:?}", stop.reason);
        if bundle.outcome() == Outcome::Cancelled {
            message(format_args!("the Run was ended by the breaker: {reason}"));
            return Ok(137);
        }
        message(format_args!("the Run was cut short: {} ({reason})", stop.cause));
    }
    let Outcome::LimitExceeded(limit) = bundle.outcome() else { return Ok(status) };
    message(format_args!("the Run was ended by its {limit} limit"));
    Ok(if limit == Limit::Time { 124 } else { 137 })
}
