//! What the examples that use a Dataset share.

use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pchronicle_core::{Dataset, Error, IngestReport, Location, Progress, RevisionId, S3Access, Tables};

use crate::{Result, message};

/// A folder, or `s3://bucket/prefix` with its keys in the usual `AWS_*` variables.
pub fn location(name: &Path) -> Result<Location, Error> {
    match name.to_str().filter(|name| name.starts_with("s3://")) {
        Some(url) => Location::s3(url, &S3Access::from_env()?),
        None => Ok(name.into()),
    }
}

/// Draws a bar on stderr, if that is a terminal, until the operation ends.
pub fn bar() -> impl Fn(Progress) + Send + Sync + 'static {
    let style = ProgressStyle::with_template("{msg:9} {wide_bar} {percent:>3}% {eta}");
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    move |progress| {
        if progress.done == 0 {
            bar.set_message(progress.phase.to_string());
            bar.set_length(progress.total);
        }
        bar.set_position(progress.done);
    }
}

/// Names on stderr each Source that an ingest did not take whole.
pub fn warn(report: &IngestReport) {
    for source in &report.set_aside {
        let note = if source.is_stale { " (its earlier rows are kept)" } else { "" };
        message(format_args!("set aside: {source}{note}"));
    }
    for source in &report.partial {
        message(format_args!("partly read: {} (the diagnostics table has the lines)", source.path));
    }
    for path in &report.erased {
        message(format_args!("left out: {path} was erased"));
    }
    if let Some(first) = report.ignored.first() {
        let count = report.ignored.len();
        message(format_args!("not opened: {count} file(s) not named *.json or *.jsonl, such as {first}"));
    }
}

/// The tables of a Dataset, or of trajectory files, which are then read into memory.
pub async fn open(path: &Path, snapshot: Option<&str>, revision: Option<RevisionId>) -> Result<Tables> {
    let formats = pchronicle_formats::registry();
    let is_plain = path.exists() && snapshot.is_none() && revision.is_none();
    let dataset = match Dataset::open(location(path)?).await {
        Err(error @ Error::NotADataset { .. }) if is_plain => {
            let report =
                Dataset::open_or_create(Location::memory()).await?.with_formats(formats).ingest().path(path).await?;
            warn(&report);
            return if report.added > 0 { Ok(Tables::clone(&report.snapshot)) } else { Err(error.into()) };
        }
        opened => opened?.with_formats(formats),
    };
    if let Some(id) = revision {
        return Ok(Tables::clone(&*dataset.revision(id).await?));
    }
    let snapshot = match snapshot.map(|name| (name, name.parse())) {
        Some((_, Ok(id))) => dataset.snapshot_at(id).await?,
        Some((name, Err(_))) => dataset.snapshot_named(name).await?,
        None => dataset.snapshot().await?,
    };
    Ok(Tables::clone(&snapshot))
}
