//! Runs a set of tasks with two models in parallel boundaries, scores and captures them, and writes the comparison.

mod tasks;

use std::{
    fs,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;
use examples::{
    Result, message, print,
    shell::{Shell, TIMEOUT},
};
use futures::{StreamExt, stream};
use pchronicle_core::{
    Dataset, Label,
    report::{DashboardOptions, Report, Side},
};
use pvisor_core::{Outcome, Run};
use pvisor_gateway::{Gateway, Message, Price, Role};
use pvisor_overlayfs::OverlayFs;
use tasks::{TASKS, Task};

const TURNS: usize = 12;

/// Two models try eight small tasks, each try in a boundary of its own. Needs no key and no network.
#[derive(Parser)]
#[command(name = "eval_pipeline")]
struct Arguments {
    /// A new folder, for the Bundles, the Dataset and the reports.
    #[arg(default_value = "evaluation")]
    folder: PathBuf,
    /// How often each model tries each task.
    #[arg(long, default_value = "3")]
    tries: NonZeroUsize,
    /// How many boundaries run at once.
    #[arg(long, default_value = "4")]
    parallel: NonZeroUsize,
    /// Use real models at this origin, with the key in PVISOR_UPSTREAM_KEY, and not scripted replies.
    #[arg(long, value_name = "URL", requires_all = ["baseline", "candidate"])]
    upstream: Option<String>,
    /// The model to compare against.
    #[arg(long, value_name = "MODEL")]
    baseline: Option<String>,
    /// The model to judge.
    #[arg(long, value_name = "MODEL")]
    candidate: Option<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    examples::exit(evaluate(Arguments::parse()).await, 1)
}

async fn evaluate(arguments: Arguments) -> Result<u8> {
    let folder = &arguments.folder;
    let models = [
        arguments.baseline.as_deref().unwrap_or("scripted-small"),
        arguments.candidate.as_deref().unwrap_or("scripted-large"),
    ];
    if models[0] == models[1] {
        return Err("the baseline and the candidate must differ".into());
    }
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(format!("{} is not empty", folder.display()).into());
    }
    let mut tries = Vec::new();
    for task in &TASKS {
        // Changes are staged, so all the tries at a task can share its workspace.
        let workspace = folder.join("tasks").join(task.name);
        fs::create_dir_all(&workspace)?;
        fs::write(workspace.join(format!("{}.sh", task.name)), format!("{}\n", task.buggy))?;
        fs::write(workspace.join("test.sh"), task.test())?;
        tries.extend((0..arguments.tries.get()).flat_map(|number| [(task, 0, number), (task, 1, number)]));
    }
    let dataset = Dataset::open_or_create(folder.join("dataset")).await?.with_formats(pchronicle_formats::registry());
    if arguments.upstream.is_none() {
        message("The replies are scripted, and their prices made up. Pass --upstream for real models.");
    }

    let one = async |(task, side, number): (&Task, usize, usize)| {
        let name = format!("{}-{}-{}", task.name, ["baseline", "candidate"][side], number + 1);
        let gateway = || match &arguments.upstream {
            Some(url) => Result::<_>::Ok(Gateway::new(examples::upstream(url)?)),
            None => {
                let price = [Price::per_million(1.0, 4.0), Price::per_million(3.0, 15.0)][side].clone();
                Ok(Gateway::builder().upstream(task.script(side, number)).price("*", price).build()?)
            }
        };
        let passed = async { try_task(task, models[side], gateway()?, &dataset, folder, &name).await }.await;
        match &passed {
            Ok(passed) => message(format_args!("{name}: {}", if *passed { "passed" } else { "failed" })),
            Err(error) => message(format_args!("{name}: no verdict: {error}")),
        }
        passed.is_ok()
    };
    let judged: Vec<bool> = stream::iter(tries).map(&one).buffer_unordered(arguments.parallel.get()).collect().await;

    // Capture has the conversations and the scores already. The Bundles add each call's Effects.
    let ingested = dataset.ingest().path(folder.join("bundles")).await?;
    ingested.set_aside.iter().for_each(|source| message(format_args!("set aside: {source}")));
    let snapshot = ingested.snapshot;
    let scored: Vec<(String, f64)> =
        snapshot.sql("SELECT run_key, reward FROM runs WHERE reward IS NOT NULL").rows().await?;
    let labels = scored.into_iter().map(|(run_key, reward)| {
        let label = Label::new(run_key, "eval_pipeline").score(reward);
        if reward == 1.0 { label.accepted() } else { label.rejected() }
    });
    snapshot.label(labels).await?;

    // A provider may answer under another name than it was asked by, so the sides go by the agent's.
    let [baseline, candidate] = models.map(|model| Side::new(model, &snapshot).agent(agent(model)).pages("runs"));
    let comparison = baseline.compare(candidate).await?;
    let dashboard = snapshot.dashboard(DashboardOptions::new().pages("runs")).await?;
    comparison.write_html(folder.join("comparison.html")).await?;
    fs::write(folder.join("comparison.md"), comparison.markdown())?;
    fs::write(folder.join("comparison.csv"), comparison.csv())?;
    dashboard.write_html(folder.join("dashboard.html")).await?;
    print(comparison.markdown())?;
    message(format_args!("Open {}", folder.join("comparison.html").display()));
    Ok(if judged.contains(&false) { 3 } else { 0 })
}

fn agent(model: &str) -> String {
    format!("shell-loop/{model}")
}

/// One try, from the boundary's start to its score.
async fn try_task(
    task: &Task,
    model: &str,
    gateway: Gateway,
    dataset: &Dataset,
    folder: &Path,
    name: &str,
) -> Result<bool> {
    let attempt = Run::builder(folder.join("bundles").join(name))
        .task_id(task.name)
        .task(task.prompt())
        .agent(agent(model))
        .filesystem(OverlayFs::new(folder.join("tasks").join(task.name)))
        .checkpoint_tool_calls()
        .model(gateway.clone())
        .capture(dataset.event_sink())
        .start()
        .await?;
    let history = vec![Message::text(Role::User, task.prompt())];
    if let Err(error) = Shell(&attempt).converse(&gateway, model, history, TURNS).await {
        // A provider that is down says nothing of the model, so the try gets no score.
        attempt.finish(Outcome::Interrupted).await?;
        return Err(error);
    }
    // The agent may have rewritten test.sh, so the scorer brings its own copy.
    let passed = attempt.command("sh").args(["-c", &task.test()]).timeout(TIMEOUT).output().await?.status.success();
    attempt.record_reward(passed.into())?;
    attempt.finish(if passed { Outcome::Succeeded } else { Outcome::Failed }).await?;
    Ok(passed)
}
