//! Dashboards, trajectory pages and comparisons, from a Snapshot or a Revision.
//!
//! ```no_run
//! # async fn report(snapshot: pchronicle_core::Snapshot) -> Result<(), Box<dyn std::error::Error>> {
//! use pchronicle_core::report::{DashboardOptions, Report, Side};
//!
//! let dashboard = snapshot.dashboard(DashboardOptions::new().time_zone("Asia/Tokyo")).await?;
//! std::fs::write("dashboard.html", dashboard.html())?;
//!
//! let (old, new) = (Side::new("small", &snapshot).model("small"), Side::new("large", &snapshot).model("large"));
//! println!("{}", old.compare(new).await?.markdown());
//!
//! std::fs::write("run.html", snapshot.trajectory_page("0123456789abcdef:0", "Asia/Tokyo").await?)?;
//! # Ok(()) }
//! ```
//!
//! A page is one file, with no script and nothing to load. It shows what the tables hold, secrets
//! included: to share one, make it from a [redacted](crate::Recipe::redact_secrets) Revision.
//! `docs/reports.md` says how each figure is counted.

mod cell;
mod commands;
mod comparison;
mod dashboard;
mod page;
mod runs;
mod sheet;
mod trajectory;

use std::collections::BTreeSet;

use arrow::array::timezone::Tz;
use futures::TryStreamExt;

pub use comparison::{Estimate, Measure, Side, Task, TaskChange, TaskComparison, Tries};
pub use dashboard::{Dashboard, DashboardOptions, FailedCall, Failure, Figures, ToolFigures};
pub use page::page_name;

use super::background::wait;
use super::batch::{self, Row};
use super::error::{Error, Result};
use super::progress::Meter;
use super::sql::Query;

/// The forms in which a [`Dashboard`] or a [`TaskComparison`] is written. Only this crate implements it.
pub trait Report: sealed::Sealed {
    /// One self-contained page, light or dark as its reader prefers.
    fn html(&self) -> String;

    /// GitHub-flavoured Markdown.
    fn markdown(&self) -> String;

    /// Every row of every table, under one header. The column `section` names the table, and an
    /// unknown figure is empty. Text that a spreadsheet would run as a formula starts with `'`.
    fn csv(&self) -> String;

    /// The rows of [`csv`](Self::csv), each as an object on a line, with text exactly as it is.
    fn jsonl(&self) -> String;

    /// The runs that the page and the Markdown mention, and so would link to. Each comes with the
    /// folder in which its [trajectory page](crate::Tables::trajectory_page) is expected, under its
    /// [`page_name`]. There are none unless such a folder was named.
    fn linked_runs(&self) -> BTreeSet<(String, String)>;
}

mod sealed {
    #[allow(unreachable_pub, reason = "it bounds a public trait")]
    pub trait Sealed {}

    impl Sealed for super::Dashboard {}
    impl Sealed for super::TaskComparison {}
}

fn time_zone(name: &str) -> Result<Tz> {
    name.parse().map_err(|_| Error::invalid("time zone", format!("{name:?} is not like Asia/Tokyo or +09:00")))
}

/// An instant on a zone's calendar.
fn in_zone(time: bundle::Timestamp, zone: &Tz) -> chrono::DateTime<Tz> {
    let (seconds, nanos) = time.unix();
    chrono::DateTime::from_timestamp(seconds, nanos).unwrap_or_default().with_timezone(zone)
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
