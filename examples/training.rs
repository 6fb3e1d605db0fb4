//! Labels runs, redacts them, and exports the accepted ones as training data.

use std::{collections::BTreeMap, path::PathBuf, process::ExitCode};

use clap::{Args, Parser, Subcommand};
use examples::{Result, exit, history, print};
use pchronicle_core::{Dataset, Label, Recipe, Snapshot};

/// Labels runs, redacts them, and exports the accepted ones as training data.
#[derive(Parser)]
struct Arguments {
    /// A folder, or s3://bucket/prefix
    dataset: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Attach a label to runs
    Label(Labelling),
    /// Make a redacted Revision, for `query --revision` and `report --revision`
    Redact(Redaction),
    /// Write the accepted runs, redacted, as traces, eval cases, context cards and training JSONL
    Export {
        /// A folder that is new or empty
        folder: PathBuf,
        /// The share of the tasks to set aside
        #[arg(long, value_name = "SHARE", default_value_t = 0.1)]
        validation: f64,
        /// Heed only this author's labels
        #[arg(long)]
        author: Vec<String>,
        /// The project's name, for the records
        #[arg(long)]
        project: Option<String>,
        #[command(flatten)]
        redaction: Redaction,
    },
}

#[derive(Args)]
struct Labelling {
    /// The runs
    #[arg(value_name = "RUN_KEY", required_unless_present = "filter")]
    runs: Vec<String>,
    /// The runs for which this condition on the runs table holds
    #[arg(long, value_name = "SQL", conflicts_with = "runs")]
    filter: Option<String>,
    /// The person or the scorer
    #[arg(long)]
    author: String,
    /// They are good as they stand
    #[arg(long, group = "verdict")]
    accept: bool,
    /// They are good with this for their final answer
    #[arg(long, value_name = "ANSWER", group = "verdict", allow_hyphen_values = true)]
    edit: Option<String>,
    /// They are not to be learnt from
    #[arg(long, group = "verdict")]
    reject: bool,
    /// A score, on any scale
    #[arg(long, allow_negative_numbers = true)]
    score: Option<f64>,
    /// A tag
    #[arg(long)]
    tag: Vec<String>,
    /// Free text
    #[arg(long)]
    note: Option<String>,
}

#[derive(Args)]
struct Redaction {
    /// Only the runs for which this condition on the runs table holds
    #[arg(long, value_name = "SQL")]
    filter: Vec<String>,
    /// Also replace this regular expression's matches, with [NAME-1] and so on
    #[arg(long, value_name = "NAME=REGEX")]
    pattern: Vec<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    exit(training(Arguments::parse()).await, 1)
}

async fn training(arguments: Arguments) -> Result<u8> {
    let dataset = Dataset::open(history::location(&arguments.dataset)?).await?;
    let snapshot = dataset.with_formats(pchronicle_formats::registry()).snapshot().await?;
    match arguments.action {
        Action::Label(labelling) => label(&snapshot, labelling).await?,
        Action::Redact(redaction) => {
            let revision = snapshot.revise(recipe(redaction)?.redact_secrets()).on_progress(history::bar()).await?;
            print(format_args!("Revision {}\n{}", revision.id(), list(&revision.info().changes)))?;
        }
        Action::Export { folder, validation, author, project, redaction } => {
            let mut export = snapshot.export_training().recipe(recipe(redaction)?).validation(validation);
            export = author.into_iter().fold(export, |export, author| export.author(author));
            export = project.into_iter().fold(export, |export, project| export.project(project));
            let set = export.write_to(folder).on_progress(history::bar()).await?;
            let [removed, adjusted, written] = [&set.revision.info().changes, &set.adjustments, &set.records].map(list);
            print(format_args!("Revision {}\n{removed}{adjusted}Records\n{written}", set.revision.id()))?;
        }
    }
    Ok(0)
}

async fn label(snapshot: &Snapshot, mut it: Labelling) -> Result {
    if let Some(condition) = &it.filter {
        it.runs = snapshot.sql(format!("SELECT run_key FROM runs WHERE ({condition}\n)")).rows().await?;
    }
    let labels = it.runs.iter().map(|run| {
        let label = match (Label::new(run, &it.author), &it.edit) {
            (label, Some(answer)) => label.edited(answer),
            (label, None) if it.accept => label.accepted(),
            (label, None) if it.reject => label.rejected(),
            (label, None) => label,
        };
        let label = it.score.into_iter().fold(label, Label::score);
        it.note.iter().fold(it.tag.iter().fold(label, Label::tag), Label::note)
    });
    snapshot.label(labels).on_progress(history::bar()).await?;
    Ok(print(format_args!("Labelled {} run(s).\n", it.runs.len()))?)
}

fn recipe(Redaction { filter, pattern }: Redaction) -> Result<Recipe> {
    pattern.iter().try_fold(filter.into_iter().fold(Recipe::new(), Recipe::filter), |recipe, given| {
        let (name, pattern) = given.split_once('=').ok_or_else(|| format!("--pattern {given:?} is not NAME=REGEX"))?;
        Ok(recipe.redact(name, pattern))
    })
}

fn list(counts: &BTreeMap<String, u64>) -> String {
    counts.iter().map(|(name, count)| format!("{count:>8}  {name}\n")).collect()
}
