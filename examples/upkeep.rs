//! Looks after a Dataset: its history, its files, its Revisions and what must be forgotten.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, Subcommand};
use examples::{
    Result, exit,
    history::{bar, location},
    print,
};
use pchronicle_core::{Dataset, Recipe, SnapshotId, SnapshotRetention, SourceId};

/// Looks after a Dataset: its history, its files, its Revisions and what must be forgotten.
#[derive(Parser)]
struct Arguments {
    /// A folder, or s3://bucket/prefix
    dataset: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the Snapshots, oldest first
    History,
    /// List the Sources that differ between two Snapshots
    Compare { earlier: SnapshotId, later: SnapshotId },
    /// Name a Snapshot, so that garbage collection spares it
    Keep { name: String, snapshot: SnapshotId },
    /// Derive a Revision from the latest Snapshot, and print its id
    Revise {
        /// Keep the runs for which this SQL condition holds
        #[arg(long, value_name = "CONDITION")]
        filter: Vec<String>,
        /// Replace what this regular expression matches
        #[arg(long, value_name = "PATTERN")]
        redact: Vec<String>,
        /// Drop duplicate runs, and runs in which the agent did nothing
        #[arg(long)]
        clean: bool,
    },
    /// Merge small files, and drop superseded rows
    Compact,
    /// Forget old Snapshots, and delete the files that nothing needs
    Gc {
        /// Spare this many of the latest Snapshots
        #[arg(long, value_name = "N", default_value_t = 1)]
        last: usize,
        /// Spare what was the latest Snapshot this recently
        #[arg(long, value_name = "SECS", default_value_t = 3600)]
        grace: u64,
    },
    /// Make the tables afresh from the pinned Sources and the events
    Rebuild,
    /// Check every stored byte. Exits with 3 if a file is damaged
    Verify,
    /// Make a damaged Dataset whole again, and say what was lost
    Repair,
    /// Erase a file and its copies, a Bundle or a captured Run from all of history. Exits with 3 if bytes remain
    Erase {
        /// Its source_id in the sources table
        source: SourceId,
        /// What the tombstone says
        #[arg(long, default_value = "")]
        reason: String,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    exit(act(Arguments::parse()).await, 1)
}

async fn act(Arguments { dataset, action }: Arguments) -> Result<u8> {
    if let Action::Repair = action {
        let done = Dataset::repair(location(&dataset)?, pchronicle_formats::registry()).on_progress(bar()).await?;
        print(format_args!("{done}\n"))?;
        return Ok(0);
    }
    let dataset = Dataset::open(location(&dataset)?).await?.with_formats(pchronicle_formats::registry());
    let (mut lines, mut faults) = (Vec::new(), Vec::new());
    match action {
        Action::History => lines.extend(dataset.history().await?.iter().map(|it| {
            let (time, names) = (it.created_at, it.names.join(" "));
            format!("{} {time} {}: {} Sources, {} runs {names}", it.id, it.kind, it.sources, it.runs)
        })),
        Action::Compare { earlier, later } => {
            let (earlier, later) = (dataset.snapshot_at(earlier).await?, dataset.snapshot_at(later).await?);
            let sources = earlier.diff(&later).await?.sources;
            lines.extend(sources.added.iter().map(|source| format!("added   {}", source.path)));
            lines.extend(sources.changed.iter().map(|source| format!("changed {}", source.after.path)));
            lines.extend(sources.removed.iter().map(|source| format!("removed {}", source.path)));
        }
        Action::Keep { name, snapshot } => dataset.keep(name, snapshot).await?,
        Action::Revise { filter, redact, clean } => {
            let mut recipe = filter.iter().fold(Recipe::new(), Recipe::filter);
            recipe = if clean { recipe.drop_empty_runs().drop_duplicate_runs() } else { recipe };
            recipe = redact
                .iter()
                .zip(1..)
                .fold(recipe, |recipe, (pattern, n)| recipe.redact(format!("redacted{n}"), pattern));
            lines.push(dataset.snapshot().await?.revise(recipe).on_progress(bar()).await?.id().to_string());
        }
        Action::Compact => {
            let done = dataset.compact().on_progress(bar()).await?;
            lines.push(format!(
                "{} files became {}, of {} bytes",
                done.files_before, done.files_after, done.bytes_after
            ));
        }
        Action::Gc { last, grace } => {
            let retention = SnapshotRetention::new().last(last).grace(Duration::from_secs(grace));
            let done = dataset.collect_garbage(retention).on_progress(bar()).await?;
            lines.push(format!("forgot {} Snapshots and deleted {} files", done.snapshots, done.files));
        }
        Action::Rebuild => lines.push(dataset.rebuild().on_progress(bar()).await?.id().to_string()),
        Action::Verify => faults.extend(dataset.verify().on_progress(bar()).await?.iter().map(ToString::to_string)),
        Action::Repair => unreachable!("a repair does not wait for the Dataset to open"),
        Action::Erase { source, reason } => {
            let done = dataset.erase_source(source, reason).on_progress(bar()).await?;
            lines.push(format!("retired {} Snapshots and {} Revisions", done.snapshots.len(), done.revisions.len()));
            faults.extend(
                done.copies.iter().map(|it| format!("remains in {}, beside other runs: erase {} too", it.path, it.id)),
            );
            faults.extend(done.augmented.iter().map(|id| format!("Revision {id} may still quote it: derive it again")));
            faults
                .extend(dataset.check_erasure(&done.tombstone).await?.iter().map(|file| format!("remains in {file}")));
        }
    }
    lines.iter().chain(&faults).try_for_each(|line| print(format_args!("{}\n", line.trim_end())))?;
    Ok(if faults.is_empty() { 0 } else { 3 })
}
