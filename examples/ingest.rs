//! Makes or refreshes a Dataset from files, folders and Run Bundles.

use std::{num::NonZero, path::PathBuf, process::ExitCode};

use clap::Parser;
use examples::{Result, exit, history, print};
use pchronicle_core::{
    Dataset,
    format::{ReadLimits, ReadOptions},
    source::ObjectSource,
};

/// Makes or refreshes a Dataset from files, folders and Run Bundles.
///
/// Only what is new or has changed is read. Exits with 3 if a Snapshot was published but a Source
/// had to be set aside, and with 1 if nothing was published or there was nothing to read.
#[derive(Parser)]
struct Arguments {
    /// A folder, or s3://bucket/prefix with the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    dataset: PathBuf,
    /// Trajectory files, Run Bundles, folders of either, or s3://bucket/prefix
    #[arg(required = true)]
    paths: Vec<PathBuf>,
    /// Read every file in this format, without detection
    #[arg(long, value_name = "NAME")]
    format: Option<String>,
    /// Set aside a file with a record larger than this. More than the default raises the other limits on memory too
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    max_record: usize,
    /// Change nothing if any Source cannot be read
    #[arg(long)]
    strict: bool,
    /// How many threads parse [default: one for each core, up to 4]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
}

#[tokio::main]
async fn main() -> ExitCode {
    exit(ingest(Arguments::parse()).await, 1)
}

async fn ingest(arguments: Arguments) -> Result<u8> {
    let formats = pchronicle_formats::registry();
    if let Some(name) = arguments.format.as_ref().filter(|name| formats.get(name).is_none()) {
        return Err(format!("there is no format {name}; there are {formats:?}").into());
    }
    let (buckets, paths): (Vec<_>, Vec<_>) = arguments.paths.iter().partition(|path| path.starts_with("s3://"));
    // A mistyped path should not leave a new, empty Dataset behind.
    for path in &paths {
        path.metadata().map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
    }
    let dataset = Dataset::open_or_create(history::location(&arguments.dataset)?).await?.with_formats(formats);
    let mut ingest = dataset.ingest().paths(paths).on_progress(history::bar());
    for bucket in buckets {
        ingest = ingest.source(ObjectSource::new(history::location(bucket)?));
    }
    let mut options =
        ReadOptions::new().limits(ReadLimits::new().record_bytes(arguments.max_record.saturating_mul(1 << 20)));
    if let Some(name) = arguments.format {
        options = options.format(name);
    }
    ingest = ingest.read_options(options);
    if let Some(threads) = arguments.threads {
        ingest = ingest.threads(threads);
    }
    let report = if arguments.strict { ingest.strict() } else { ingest }.await?;

    history::warn(&report);
    print(format_args!("{report}\n"))?;
    if report.added + report.updated > 0 {
        let sql = "SELECT count(*) FROM diagnostics WHERE severity = 'warning'";
        if let [(warnings @ 1..,)] = report.snapshot.sql(sql).rows::<(u64,)>().await?[..] {
            examples::message(format_args!(
                "note: the table `diagnostics` has warnings on what was not read: {warnings}"
            ));
        }
    }
    if report.added + report.updated + report.unchanged == 0 && report.set_aside.is_empty() && report.erased.is_empty()
    {
        return Err("found nothing to read: no trajectory, log or Run Bundle; name a file outright to read it whatever its name".into());
    }
    Ok(if report.set_aside.is_empty() { 0 } else { 3 })
}
