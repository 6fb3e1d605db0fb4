//! Writes a dashboard, a comparison or a trajectory page.

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use clap::Parser;
use examples::{Result, exit, history, message, print, write_file};
use pchronicle_core::{
    RevisionId, Tables,
    report::{DashboardOptions, Day, PageOptions, Report, Side},
};

/// Writes a dashboard of a Dataset, a comparison within it, or one run's page. With no file named, it prints Markdown.
#[derive(Parser)]
struct Arguments {
    /// A Dataset (a folder, or s3://bucket/prefix), or a trajectory file or a folder of them
    dataset: PathBuf,
    /// Write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write Markdown
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write every figure as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write every figure as JSON lines
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    /// Also write the pages of the runs that the report links to, into this folder beside it
    #[arg(long, value_name = "NAME")]
    pages: Option<String>,
    /// Cut days and show times in this zone, such as Asia/Tokyo [default: this machine's]
    #[arg(long, value_name = "ZONE")]
    time_zone: Option<String>,
    /// Only the runs for which this condition on the runs table holds
    #[arg(long, value_name = "SQL")]
    filter: Vec<String>,
    /// Which runs succeeded, such as "reward >= 0.8"
    #[arg(long, value_name = "SQL")]
    success: Option<String>,
    /// Show keys, tokens and passwords as they are
    #[arg(long)]
    show_secrets: bool,
    /// Read an earlier Snapshot, by its id or the name it is kept under
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    /// Read a Revision, such as a redacted one
    #[arg(long, value_name = "ID", conflicts_with = "snapshot")]
    revision: Option<RevisionId>,
    /// Compare a candidate with a baseline. BY is model, agent, snapshot or sql
    #[arg(long, num_args = 3, value_names = ["BY", "BASELINE", "CANDIDATE"], conflicts_with = "Period", action = clap::ArgAction::Set)]
    compare: Vec<String>,
    /// Write this run's page, in place of a dashboard
    #[arg(long, value_name = "RUN_KEY", requires = "html")]
    #[arg(conflicts_with_all = ["compare", "Period", "markdown", "csv", "jsonl", "pages", "filter"])]
    run: Option<String>,
    #[command(flatten, next_help_heading = "Dashboard")]
    period: Period,
}

#[derive(clap::Args)]
struct Period {
    /// The first day: a date such as 2026-01-31, today or yesterday
    #[arg(long, value_name = "DAY")]
    since: Option<String>,
    /// The last day
    #[arg(long, value_name = "DAY")]
    until: Option<String>,
    /// One day only, for a daily report
    #[arg(long, conflicts_with_all = ["since", "until"])]
    day: Option<String>,
    /// Flag a failure that is seen this many times [default: 3]
    #[arg(long, value_name = "N")]
    times: Option<u64>,
    /// … within this many days [default: 14]
    #[arg(long, value_name = "DAYS")]
    within: Option<u32>,
}

#[tokio::main]
async fn main() -> ExitCode {
    exit(report(Arguments::parse()).await, 1)
}

async fn report(arguments: Arguments) -> Result<u8> {
    let zone = arguments.time_zone.clone().unwrap_or_else(local_zone);
    let tables = history::open(&arguments.dataset, arguments.snapshot.as_deref(), arguments.revision).await?;
    if let Some((run, file)) = arguments.run.as_ref().zip(arguments.html.as_ref()) {
        let options = arguments.success.iter().fold(PageOptions::new().time_zone(zone), PageOptions::success);
        let options = if arguments.show_secrets { options.show_secrets() } else { options };
        write(file, &tables.trajectory_page(run, options).await?)?;
    } else if let [by, baseline, candidate] = &arguments.compare[..] {
        let side = async |name: &str, folder: &str| -> Result<Side> {
            let side = side(&arguments, &tables, by, name).await?.time_zone(&zone);
            Ok(arguments
                .pages
                .iter()
                .fold(side, |side, pages| side.pages(Path::new(pages).join(folder).display().to_string())))
        };
        let baseline = side(baseline, "baseline").await?;
        publish(&baseline.compare(side(candidate, "candidate").await?).await?, &arguments).await?;
    } else {
        publish(&tables.dashboard(options(&arguments, &zone)?).await?, &arguments).await?;
    }
    Ok(0)
}

async fn publish(report: &impl Report, Arguments { html, markdown, csv, jsonl, .. }: &Arguments) -> Result {
    html.iter().try_for_each(|file| write(file, &report.html()))?;
    markdown.iter().try_for_each(|file| write(file, &report.markdown()))?;
    csv.iter().try_for_each(|file| write(file, &report.csv()))?;
    jsonl.iter().try_for_each(|file| write(file, &report.jsonl()))?;
    let mut beside: BTreeSet<_> = html.iter().chain(markdown).filter_map(|file| file.parent()).collect();
    if [html, markdown, csv, jsonl].iter().all(|file| file.is_none()) {
        print(report.markdown())?;
        beside.insert(Path::new(""));
    }
    for folder in beside {
        report.write_pages(folder).on_progress(history::bar()).await?;
    }
    Ok(())
}

async fn side(arguments: &Arguments, tables: &Tables, by: &str, name: &str) -> Result<Side> {
    let tables = match by {
        "snapshot" => history::open(&arguments.dataset, Some(name), None).await?,
        _ => tables.clone(),
    };
    let side = match (by, Side::new(name, &tables)) {
        ("model", side) => side.model(name),
        ("agent", side) => side.agent(name),
        ("sql", side) => side.filter(name),
        ("snapshot", side) => side,
        _ => return Err(format!("cannot compare by {by:?}; choose model, agent, snapshot or sql").into()),
    };
    let side = if arguments.show_secrets { side.show_secrets() } else { side };
    let side = arguments.filter.iter().fold(side, Side::filter);
    Ok(arguments.success.iter().fold(side, Side::success))
}

fn options(arguments: &Arguments, zone: &str) -> Result<DashboardOptions> {
    let Period { since, until, day, times, within } = &arguments.period;
    let parse = |day: &String| match day.as_str() {
        "today" => Day::today(zone),
        "yesterday" => Day::today(zone).map(|today| today.minus_days(1)),
        date => date.parse(),
    };
    let window = Duration::from_secs(u64::from(within.unwrap_or(14)) * 24 * 3600);
    let mut options = DashboardOptions::new().time_zone(zone).recurring(times.unwrap_or(3), window);
    options = since.iter().chain(day).try_fold(options, |options, day| parse(day).map(|day| options.since(day)))?;
    options = until.iter().chain(day).try_fold(options, |options, day| parse(day).map(|day| options.until(day)))?;
    options = arguments.filter.iter().fold(options, DashboardOptions::filter);
    options = arguments.success.iter().fold(options, DashboardOptions::success);
    options = if arguments.show_secrets { options.show_secrets() } else { options };
    Ok(arguments.pages.iter().fold(options, DashboardOptions::pages))
}

fn local_zone() -> String {
    let stated = std::env::var("TZ").ok().map(|zone| zone.trim_start_matches(':').to_owned());
    let zone = stated.filter(|zone| !zone.is_empty()).or_else(|| iana_time_zone::get_timezone().ok());
    zone.filter(|zone| Day::today(zone).is_ok()).unwrap_or_else(|| {
        message("This machine's time zone has no known name, so days are cut in UTC. Pass --time-zone.");
        "UTC".into()
    })
}

fn write(file: &Path, text: &str) -> Result {
    write_file(file, |mut out| Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?))
}
