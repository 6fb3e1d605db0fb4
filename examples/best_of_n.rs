//! Forks one step of a Run into several, scores each by its tests, and applies the best.

use std::{cmp::Reverse, fs, path::Path, process::ExitCode};

use clap::Parser;
use examples::{
    Result, message, print,
    shell::{Shell, TIMEOUT, scripted_call},
};
use pvisor_core::{Attempt, Bundle, Outcome, Run};
use pvisor_gateway::{
    Gateway, GatewayBuilder, Message, Role, Scripted,
    replay::{Original, Prefix, Replay},
};
use pvisor_overlayfs::{OverlayFs, Selection, Stage};

const TASK: &str = "`sh max.sh NUMBERS...` should print the greatest number. Fix it, using the shell tool.";
const TESTS: [(&str, &str); 4] = [("1 2 3", "3"), ("3 1 2", "3"), ("9 10", "10"), ("-2 -1", "-1")];
const TURNS: usize = 20;
/// The scripted ways to go on. The first is the original Run's.
const FIXES: [&str; 4] = [
    "sed -i 's/head/tail/' max.sh",
    "sed -i 's/head/sort | tail/' max.sh",
    "sed -i 's/head/sort -n | tail/' max.sh",
    "sed -i 's/head/sort -n | head/' max.sh",
];

/// Records an agent on a sample project, forks one step into N Runs, and applies the one that passes most tests.
#[derive(Parser)]
#[command(name = "best_of_n")]
struct Arguments {
    /// How many Runs to fork.
    #[arg(short, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    n: u8,
    /// Fork after this many model replies.
    #[arg(long, value_name = "N", default_value_t = 2)]
    after_step: u64,
    /// Run the earlier tool calls again in each fork, and do not start from the checkpoint.
    #[arg(long)]
    re_execute: bool,
    /// Let the forks go on with the real model at this origin, with the key in PVISOR_UPSTREAM_KEY.
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// The model to ask for.
    #[arg(long, default_value = "default")]
    model: String,
}

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(best_of_n(Arguments::parse()).await, 1)
}

async fn best_of_n(arguments: Arguments) -> Result<u8> {
    let folder = tempfile::tempdir()?;
    let project = folder.path().join("project");
    fs::create_dir(&project)?;
    fs::write(project.join("max.sh"), "printf '%s\\n' \"$@\" | head -1\n")?;
    if arguments.upstream.is_none() {
        print("The model's replies are scripted. Pass --upstream URL --model NAME for a real model.\n")?;
    }

    let gateway = Gateway::new(script(FIXES[0]));
    let run = Run::builder(folder.path().join("original")).task(TASK).checkpoint_tool_calls();
    let attempt = run.filesystem(OverlayFs::new(&project)).model(gateway.clone()).start().await?;
    let (score, original) = go_on(attempt, &gateway, &arguments.model, vec![Message::text(Role::User, TASK)]).await?;
    print(format_args!("original: {score} of {} tests\n", TESTS.len()))?;

    let prefix = Original::from_bundle(&original)?.prefix(arguments.after_step)?;
    let forks = (1..=arguments.n).zip(FIXES.iter().cycle()).map(async |(number, fix)| {
        let live = match &arguments.upstream {
            Some(url) => Gateway::builder().upstream(examples::upstream(url)?),
            None => Gateway::builder().upstream(script(fix)),
        };
        let run = prefix.run(folder.path().join(format!("fork-{number}")));
        fork(run, live, (&original, &prefix), &project, &arguments).await
    });
    let mut scored = Vec::new();
    for (number, fork) in (1..).zip(futures::future::join_all(forks).await) {
        match fork {
            Ok((score, bundle, calls)) => {
                print(format_args!("fork {number}: {score} of {} tests, {calls} live calls\n", TESTS.len()))?;
                scored.push((number, score, bundle));
            }
            Err(error) => message(format_args!("fork {number} failed: {error}")),
        }
    }

    let (number, _, best) = scored.iter().min_by_key(|(_, score, _)| Reverse(*score)).ok_or("every fork failed")?;
    let stage = Stage::open(best)?;
    print(format_args!("\nApplying fork {number}:\n{}\n", stage.review()?))?;
    stage.apply(Selection::all())?;
    print(format_args!("max.sh is now: {:?}\n", fs::read_to_string(project.join("max.sh"))?))?;
    Ok(0)
}

/// Gives the fork's score, its Bundle, and how many model calls it paid for.
async fn fork(
    run: Run,
    live: GatewayBuilder,
    (original, prefix): (&Bundle, &Prefix),
    project: &Path,
    arguments: &Arguments,
) -> Result<(usize, Bundle, u64)> {
    let checkpoint = prefix.checkpoint().ok().filter(|_| !arguments.re_execute);
    let (replay, files) = match checkpoint {
        Some(id) => (Replay::builder(prefix).build_from_checkpoint()?, OverlayFs::fork_at(original, id)),
        None => (Replay::builder(prefix).stop_on_divergence().build(), OverlayFs::new(project)),
    };
    let gateway = live.replay(&replay).build()?;
    let attempt = run.filesystem(files).model(gateway.clone()).start().await?;
    let history = match checkpoint {
        Some(_) => prefix.transcript()?,
        None => replay.re_execute(&gateway, &mut Shell(&attempt)).await?,
    };
    let (score, bundle) = go_on(attempt, &gateway, &arguments.model, history).await?;
    Ok((score, bundle, gateway.spent().calls))
}

/// The agent's loop, and then the tests, which the agent cannot edit.
async fn go_on(attempt: Attempt, gateway: &Gateway, model: &str, history: Vec<Message>) -> Result<(usize, Bundle)> {
    Shell(&attempt).converse(gateway, model, history, TURNS).await?;
    let mut score = 0;
    for (numbers, greatest) in TESTS {
        let output = attempt.command("sh").arg("max.sh").args(numbers.split(' ')).timeout(TIMEOUT).output().await?;
        score += usize::from(output.stdout.trim_ascii() == greatest.as_bytes());
    }
    attempt.record_reward(score as f64 / TESTS.len() as f64)?;
    Ok((score, attempt.finish(if score == TESTS.len() { Outcome::Succeeded } else { Outcome::Failed }).await?))
}

fn script(fix: &'static str) -> Scripted {
    Scripted::from_fn(move |history| {
        let step = history.iter().filter(|said| said.role == Role::Assistant).count();
        let commands = ["cat max.sh", "sed -i '1i # Prints the greatest argument.' max.sh", fix];
        let call = commands.get(step).map(|command| scripted_call(step, command));
        Some(call.unwrap_or_else(|| Message::text(Role::Assistant, "Fixed.")))
    })
}
