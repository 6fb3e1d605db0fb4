//! Runs read-only SQL on a Dataset, or straight on trajectory files.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use arrow::{
    json::{WriterBuilder, writer::JsonArray},
    util::pretty::pretty_format_batches,
};
use clap::Parser;
use examples::{Result, exit, history, message, print};
use pchronicle_core::{Query, RevisionId};

/// Runs read-only SQL on a Dataset, or straight on trajectory files.
///
/// The tables are sources, diagnostics, runs, steps, tool_calls, events, effects, labels and revisions.
/// `DESCRIBE runs` lists a table's columns.
#[derive(Parser)]
struct Arguments {
    /// A Dataset (a folder, or s3://bucket/prefix), or a trajectory file or a folder of them
    dataset: PathBuf,
    /// One SELECT, EXPLAIN, DESCRIBE or SHOW statement
    #[arg(allow_hyphen_values = true)]
    sql: String,
    /// Print one JSON array of row objects
    #[arg(long)]
    json: bool,
    /// Write the runs in the result's run_key column in this format, in place of the rows
    #[arg(long, value_name = "FORMAT", conflicts_with = "json")]
    export: Option<String>,
    /// The text value of $1, then of $2, and so on
    #[arg(long = "param", value_name = "VALUE")]
    parameters: Vec<String>,
    /// Query an earlier Snapshot, by its id or the name it is kept under
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    /// Query a Revision
    #[arg(long, value_name = "ID", conflicts_with = "snapshot")]
    revision: Option<RevisionId>,
    /// Show times and cut days in this zone, such as Asia/Tokyo
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    time_zone: String,
    /// Give up after this long
    #[arg(long, value_name = "SECS")]
    timeout: Option<f64>,
    /// Give up if the query needs more memory than this
    #[arg(long, value_name = "BYTES")]
    memory: Option<usize>,
}

#[tokio::main]
async fn main() -> ExitCode {
    exit(query(Arguments::parse()).await, 1)
}

async fn query(arguments: Arguments) -> Result<u8> {
    let tables = history::open(&arguments.dataset, arguments.snapshot.as_deref(), arguments.revision).await?;
    let mut query = tables.sql(arguments.sql).time_zone(arguments.time_zone);
    query = arguments.parameters.iter().fold(query, Query::bind);
    if let Some(seconds) = arguments.timeout {
        query = query.timeout(Duration::try_from_secs_f64(seconds)?);
    }
    if let Some(bytes) = arguments.memory {
        query = query.memory_limit(bytes);
    }
    if let Some(format) = arguments.export {
        let exported =
            tables.export(format).runs(query).write_to(Stdout::default()).on_progress(history::bar()).await?;
        exported.losses.iter().for_each(|loss| message(format_args!("not carried over: {loss}")));
    } else if arguments.json {
        print_json(query).await?;
    } else {
        let table = pretty_format_batches(&query.collect().await?)?;
        print(format_args!("{table}\n"))?;
    }
    Ok(0)
}

async fn print_json(query: Query) -> Result {
    let mut batches = query.stream().await?;
    let options = WriterBuilder::new().with_explicit_nulls(true);
    let mut writer = options.build::<_, JsonArray>(BufWriter::new(Stdout::default()));
    while let Some(batch) = batches.next().await {
        writer.write(&batch?)?;
    }
    writer.finish()?;
    let mut out = writer.into_inner();
    Ok(writeln!(out).and_then(|()| out.flush())?)
}

/// Standard output for JSON, with escapes for what could steer a terminal. A reader that has gone away, as `head` does,
/// ends the program quietly.
#[derive(Default)]
struct Stdout {
    /// The start of a character whose end is still to come.
    rest: Vec<u8>,
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.rest.extend(bytes);
        let whole = match str::from_utf8(&self.rest) {
            Err(cause) if cause.error_len().is_none() => cause.valid_up_to(),
            _ => self.rest.len(),
        };
        let text = bundle::text::json(&String::from_utf8_lossy(&self.rest[..whole]));
        self.rest.drain(..whole);
        io::stdout().write_all(text.as_bytes()).map(|()| bytes.len()).map_err(end_if_closed)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().map_err(end_if_closed)
    }
}

fn end_if_closed(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(0);
    }
    error
}
