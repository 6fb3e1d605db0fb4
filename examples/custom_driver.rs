//! A model driver of one's own: a canned model that answers every call with the same words.

use std::{process::ExitCode, sync::Arc};

use bundle::Claim;
use clap::Parser;
use examples::{Result, message, print};
use pvisor_core::{
    Dimension, Effect, EffectState, Level, Outcome, Run, conformance,
    driver::{Attached, BoxError, Context, InnerNetwork, ModelDriver, Service, async_trait},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    sync::Mutex,
    task::JoinSet,
};

/// Checks a custom driver against the conformance suite, and has a command in a boundary talk to it.
#[derive(Parser)]
#[command(name = "custom_driver")]
struct Arguments {}

/// Reads one line from each connection, and answers with its text.
struct Oracle(&'static str);

/// Dropping a `JoinSet` aborts its tasks, which is what a dropped service must do.
struct Serving(Mutex<JoinSet<()>>);

#[async_trait]
impl ModelDriver for Oracle {
    async fn attach(&self, context: Context, network: Arc<dyn InnerNetwork>) -> Result<Attached> {
        // The listener is inside the boundary, and this process accepts on it.
        let listener = network.listen(([127, 0, 0, 1], 0).into()).await?;
        let (address, answer) = (listener.local_addr()?, self.0);
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if let Err(error) = serve(stream, answer, &context).await {
                    message(format_args!("a call failed: {error}"));
                }
            }
        });
        // Claim only what is installed. The Run weakens it if its network leaves a way round.
        let claim = Claim::new(Level::Enforced, "a canned model on a port inside the boundary");
        Ok(Attached::new(Serving(Mutex::new(tasks))).claim(Dimension::Model, claim).env("ORACLE", address.to_string()))
    }
}

async fn serve(stream: TcpStream, answer: &str, context: &Context) -> Result {
    let (origin, mut stream, mut question) = (context.origin(), BufReader::new(stream), String::new());
    (&mut stream).take(4096).read_line(&mut question).await?;
    context.report(Effect::new(Dimension::Model, "ask", question.trim(), EffectState::Performed), &origin)?;
    Ok(stream.write_all(answer.as_bytes()).await?)
}

#[async_trait]
impl Service for Serving {
    async fn stop(&self) -> Result<(), BoxError> {
        self.0.lock().await.shutdown().await;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    Arguments::parse();
    examples::exit(demonstrate().await, 1)
}

async fn demonstrate() -> Result<u8> {
    let oracle = || Oracle("Write a test first.\n");
    conformance::model_driver(oracle).await;

    let folder = tempfile::tempdir()?;
    let attempt = Run::builder(folder.path().join("bundle")).model(oracle()).start().await?;
    let ask = "exec 3<>/dev/tcp/${ORACLE/://}; echo 'What now?' >&3; cat <&3";
    let output = attempt.command("bash").args(["-c", ask]).tool_call("call_1").output().await?;
    print(format_args!("The command heard: {}", String::from_utf8_lossy(&output.stdout)))?;
    for effect in output.status.effects() {
        print(format_args!("Effect of {:?}: {} {:?}\n", effect.tool_call_id, effect.action, effect.target))?;
    }
    print(attempt.finish(Outcome::Succeeded).await?.evidence())?;
    Ok(u8::from(!output.status.success()))
}
