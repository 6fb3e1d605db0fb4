//! Dashboards, trajectory pages and comparisons, from a Snapshot or a Revision. Needs the feature `report`.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let run = |model: &str, reward: u8| serde_json::json!({"schema_version": "ATIF-v1.7", "extra": {"reward": reward},
//! #     "agent": {"name": "demo", "version": "1", "model_name": model}, "steps": [
//! #     {"step_id": 1, "source": "user", "message": "Greet CUST-123456."},
//! #     {"step_id": 2, "source": "agent", "message": format!("Hello from {model}.")}]});
//! # let logs = folder.path().join("runs.jsonl");
//! # std::fs::write(&logs, format!("{}\n{}\n", run("small", 0), run("large", 1)))?;
//! # let dataset = pchronicle_core::Dataset::open_or_create(folder.path().join("history")).await?;
//! # let snapshot = dataset.with_formats(pchronicle_formats::registry()).ingest().path(&logs).await?.snapshot;
//! # let out = folder.path();
//! use pchronicle_core::report::{DashboardOptions, Report, Side, TaskChange};
//!
//! let dashboard = snapshot.dashboard(DashboardOptions::new().time_zone("Asia/Tokyo").pages("runs")).await?;
//! assert_eq!(dashboard.total.success_rate(), Some(0.5));
//! dashboard.write_html(out.join("dashboard.html")).await?; // and a page for each run that it links to
//!
//! let [small, large] = ["small", "large"].map(|model| Side::new(model, &snapshot).model(model));
//! let comparison = small.compare(large).await?;
//! assert_eq!(comparison.tasks[0].change, TaskChange::Fixed);
//! println!("{}", comparison.markdown());
//! # Ok(()) }
//! ```
//!
//! A page is one file, with no script and nothing to load. In every form of a report, keys, tokens and
//! passwords are replaced by their kind, such as `[key]`, unless it is asked to [show them](PageOptions::show_secrets).
//! To take out addresses and names too, make it from a [redacted](crate::Recipe::redact_secrets) Revision, and
//! in a new folder, since pages that were written earlier stay.
//!
//! # Verdicts
//!
//! Unless a report is given a `success` condition, the first of these that applies says how a run went:
//!
//! 1. A reward decides, whatever the outcome says: 1 or more succeeded, and less failed. For another scale, give a condition.
//! 2. The outcome `succeeded`, `success`, `passed` or `resolved`; or `failed`, `failure` or `unresolved`.
//! 3. The outcome `error`, or a limit exceeded: failed.
//! 4. Otherwise it has no verdict. `completed` says only that the agent stopped.
//!
//! `docs/reports.md` says how each figure is counted, and lists the columns of CSV and JSONL.

mod cell;
mod comparison;
mod dashboard;
mod day;
mod linked;
mod page;
mod runs;
mod sheet;
mod trajectory;

use std::path::Path;

use futures::TryStreamExt;

pub use comparison::{Comparison, Estimate, Measure, Side, Task, TaskChange, Tries};
pub use dashboard::{Dashboard, DashboardOptions, Failure, Figures, ToolFigures};
pub use day::Day;
pub use trajectory::PageOptions;

use super::background::wait;
use super::batch::{self, Row};
use super::error::Result;
use super::progress::{Job, Meter};
use super::sql::Query;

/// The forms in which a [`Dashboard`] or a [`Comparison`] is written. Only this crate implements it.
pub trait Report: sealed::Sealed {
    /// One self-contained page, light or dark as its reader prefers.
    fn html(&self) -> String;

    /// GitHub-flavoured Markdown.
    fn markdown(&self) -> String;

    /// Every row of every table, under one header. The column `section` names the table, and an
    /// unknown figure is empty. Text that a spreadsheet would run as a formula starts with `'`.
    fn csv(&self) -> String;

    /// The rows of [`csv`](Self::csv), each as an object on a line, with no text escaped for display.
    fn jsonl(&self) -> String;

    /// Writes [`html`](Self::html) to a file and, as [`write_pages`](Self::write_pages) does, the pages that it links to.
    /// Missing folders are made.
    fn write_html(&self, file: impl AsRef<Path>) -> Job<()>
    where
        Self: Sized;

    /// Writes the [trajectory pages](crate::Tables::trajectory_page) that the HTML and the Markdown link
    /// to, for a report that lies in the folder `beside`. There are none unless the report was given a
    /// folder for them, by [`DashboardOptions::pages`] or [`Side::pages`].
    ///
    /// Each file is private (0600), and replaces any of its name. Other pages in the folder stay, also those
    /// of runs that have since been erased.
    fn write_pages(&self, beside: impl AsRef<Path>) -> Job<()>
    where
        Self: Sized;
}

mod sealed {
    #[allow(unreachable_pub, reason = "it bounds a public trait")]
    pub trait Sealed {}

    impl Sealed for super::Dashboard {}
    impl Sealed for super::Comparison {}
}

/// Hands a query's rows to `take`, without holding them all.
fn each_row(query: Query, meter: &Meter, mut take: impl FnMut(Row<'_>)) -> Result<()> {
    let mut stream = wait(query.stream())?;
    while let Some(batch) = wait(stream.try_next())? {
        batch::rows(&batch).for_each(&mut take);
        meter.advance(0)?;
    }
    Ok(())
}
