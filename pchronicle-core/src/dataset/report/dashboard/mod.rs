//! The figures of a whole history, or of some days of it.

mod chart;
mod failures;
mod gather;
mod sheets;
mod signature;
mod view;

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::array::timezone::Tz;
use chrono::NaiveDate;
use serde::Serialize;

pub use failures::Failure;

use super::{Day, PageOptions};
use crate::dataset::browse::RunInfo;
use crate::dataset::progress::Job;
use crate::dataset::tables::Tables;
use crate::model::Usage;

/// What [`Tables::dashboard`] covers. The default is everything, in UTC.
#[derive(Clone, Debug)]
#[must_use]
pub struct DashboardOptions {
    title: String,
    /// The time zone and the rule for success, which the runs' pages share.
    view: PageOptions,
    since: Option<NaiveDate>,
    until: Option<NaiveDate>,
    filters: Vec<String>,
    times: u64,
    window: Duration,
    pages: Option<String>,
}

impl Default for DashboardOptions {
    fn default() -> Self {
        Self {
            title: "Agent runs".into(),
            view: PageOptions::new(),
            since: None,
            until: None,
            filters: Vec::new(),
            times: 3,
            window: Duration::from_secs(14 * 24 * 3600),
            pages: None,
        }
    }
}

impl DashboardOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the heading.
    pub fn title(self, title: impl Into<String>) -> Self {
        Self { title: title.into(), ..self }
    }

    /// Cuts days and shows times in this zone, such as `Asia/Tokyo` or `+09:00`.
    pub fn time_zone(self, zone: impl Into<String>) -> Self {
        Self { view: self.view.time_zone(zone), ..self }
    }

    /// Starts with this day.
    pub fn since(self, day: Day) -> Self {
        Self { since: Some(day.0), ..self }
    }

    /// Ends with this day, and includes it.
    pub fn until(self, day: Day) -> Self {
        Self { until: Some(day.0), ..self }
    }

    /// Covers one day, for a daily report.
    pub fn day(self, day: Day) -> Self {
        self.since(day).until(day)
    }

    /// Covers only the runs for which this SQL condition on `runs` holds.
    pub fn filter(mut self, condition: impl Into<String>) -> Self {
        self.filters.push(condition.into());
        self
    }

    /// Says which runs succeeded, as an SQL condition on `runs`, in place of the [usual rule](super#verdicts).
    /// Where it is null, a run has no verdict.
    pub fn success(self, condition: impl Into<String>) -> Self {
        Self { view: self.view.success(condition), ..self }
    }

    /// Shows keys, tokens and passwords as they are, here and in the runs' pages. Otherwise each is replaced by its kind.
    pub fn show_secrets(self) -> Self {
        Self { view: self.view.show_secrets(), ..self }
    }

    /// Flags a failure that is seen this many times within `window`. The default is three in fourteen days.
    pub fn recurring(self, times: u64, window: Duration) -> Self {
        Self { times, window, ..self }
    }

    /// Links runs and steps to trajectory pages in this folder, which is relative to the report.
    /// [`Report::write_html`](super::Report::write_html) writes them. Without a folder, the page itself
    /// shows the calls that failed.
    pub fn pages(self, folder: impl Into<String>) -> Self {
        Self { pages: Some(folder.into()), ..self }
    }
}

/// The runs and replies of a period. Copied steps are never counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// The runs that started, children included.
    pub runs: u64,
    /// Those that have a parent.
    pub child_runs: u64,
    /// Those that succeeded.
    pub succeeded: u64,
    /// Those that failed. The rest have no verdict.
    pub failed: u64,
    /// The agent's steps. Each counts on its own day and for its own model, whenever its run started.
    pub replies: u64,
    /// Those that state any tokens.
    pub replies_with_tokens: u64,
    /// Those that state a cost.
    pub replies_with_cost: u64,
    /// The tokens and the cost, as far as they are stated.
    pub usage: Usage,
}

impl Figures {
    /// The share that succeeded, of the runs with a verdict.
    pub fn success_rate(&self) -> Option<f64> {
        let judged = self.succeeded + self.failed;
        (judged > 0).then(|| self.succeeded as f64 / judged as f64)
    }

    fn add(&mut self, other: &Self) {
        self.runs += other.runs;
        self.child_runs += other.child_runs;
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        self.replies += other.replies;
        self.replies_with_tokens += other.replies_with_tokens;
        self.replies_with_cost += other.replies_with_cost;
        self.usage.add(&other.usage);
    }
}

/// The calls of one tool.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ToolFigures {
    /// The tool.
    pub name: String,
    /// How often it was called.
    pub calls: u64,
    /// The calls that say whether they failed. Some harnesses say so only when they did.
    pub calls_with_status: u64,
    /// The calls that failed, if any says.
    pub failed_calls: Option<u64>,
    /// The calls that say how long they took.
    pub timed_calls: u64,
    /// The median of those times, in milliseconds.
    pub median_ms: Option<f64>,
    /// Their 95th percentile, by nearest rank.
    pub p95_ms: Option<f64>,
    /// Their sum.
    pub total_ms: Option<f64>,
}

/// The figures of a history. Write it through [`Report`](super::Report), whose CSV and JSONL also have
/// them by day, by agent and by model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Dashboard {
    /// The whole period.
    pub total: Figures,
    /// By tool, most calls first.
    pub tools: Vec<ToolFigures>,
    /// The failures: flagged ones that go on, then flagged ones that stopped, then the others, each by count.
    pub failures: Vec<Failure>,
    #[serde(skip)]
    details: Details,
}

/// The rest of what a dashboard shows.
#[derive(Clone, Debug)]
struct Details {
    /// As many days just before the period, if it has both ends.
    before: Option<Figures>,
    days_before: [Option<NaiveDate>; 2],
    /// Each day on which anything happened.
    days: BTreeMap<NaiveDate, Figures>,
    /// What has no time. It is in the other figures only if no period was set.
    undated: Figures,
    /// Most runs first.
    agents: Vec<(Option<String>, Figures)>,
    models: Vec<(Option<String>, Figures)>,
    /// The latest runs that have no parent, and whether each succeeded.
    latest: Vec<(RunInfo, Option<bool>)>,
    /// How many Sources were not read whole.
    incomplete_sources: u64,
    tables: Tables,
    options: DashboardOptions,
    zone: Tz,
}

impl Tables {
    /// Counts runs, tokens, cost, tools and failures. It reads the tables only. Needs the feature `report`.
    pub fn dashboard(&self, options: DashboardOptions) -> Job<Dashboard> {
        let tables = self.clone();
        Job::new(move |meter| gather::dashboard(&tables, options, meter))
    }
}
