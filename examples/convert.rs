//! Converts a trajectory file to another format, or checks it against its own.

use std::{
    fs::File,
    io::{self, Read, Write},
    ops::ControlFlow,
    path::PathBuf,
    process::ExitCode,
};

use clap::Parser;
use examples::{Result, message};
use pchronicle_core::format::{Collector, Item, Layout, ReadLimits, ReadOptions, WriteError};

/// Converts a trajectory file, whose format is told by its content.
///
/// The result goes to stdout: one document, or JSONL for several (for Storyline, and for an array
/// that stays in its format, one array). Repairs and losses go to stderr.
///
/// Exit status: 0 done, 1 nothing could be read or written, 3 done but records were left out, or
/// --check found faults.
#[derive(Parser)]
struct Arguments {
    /// The format to write.
    #[arg(long, required_unless_present = "check", value_parser = ["atif", "actf", "openai-messages", "openai-rows", "storyline"])]
    to: Option<String>,
    /// Read as this format, without detection.
    #[arg(long, value_name = "FORMAT")]
    from: Option<String>,
    /// Write one record a line, whatever the format's habit.
    #[arg(long)]
    jsonl: bool,
    /// Rewrite in the strict form even what is already in the target format.
    #[arg(long)]
    strict: bool,
    /// Convert nothing, and list each breach of the format's strict rules.
    #[arg(long, conflicts_with_all = ["to", "jsonl", "strict"])]
    check: bool,
    /// Refuse a record larger than this. More than the default raises the other limits on memory too.
    #[arg(long, value_name = "MIB", default_value_t = 256)]
    max_record: usize,
    /// The file, plain, gzip or zstd; `-` for stdin.
    file: PathBuf,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(3),
        Err(error) => match error.downcast_ref() {
            Some(WriteError::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
            _ => {
                message(format_args!("error: {error}"));
                ExitCode::FAILURE
            }
        },
    }
}

/// Returns whether the whole file was good.
fn run(arguments: &Arguments) -> Result<bool> {
    let (formats, name) = (pchronicle_formats::registry(), arguments.file.to_string_lossy());
    let file: Box<dyn Read> = match &*name {
        "-" => Box::new(io::stdin().lock()),
        _ => Box::new(File::open(&arguments.file).map_err(|error| format!("{name}: {error}"))?),
    };
    let mut options =
        ReadOptions::new().limits(ReadLimits::new().record_bytes(arguments.max_record.saturating_mul(1 << 20)));
    if let Some(from) = &arguments.from {
        options = options.format(from);
    }
    let Some(to) = &arguments.to else {
        let faults = formats.validate(&name, file, &options)?;
        faults.iter().try_for_each(|fault| writeln!(io::stdout(), "{fault}")).map_err(WriteError::Io)?;
        return Ok(faults.is_empty());
    };

    let mut writer = formats.writer(to, io::stdout().lock())?;
    if arguments.jsonl {
        writer = writer.layout(Layout::Lines);
    }
    if arguments.strict {
        writer = writer.reencode();
    }
    let (mut collector, mut written) = (Collector::new(), Ok(()));
    let report = formats.read(&name, file, &options.target(to), |item| {
        match item {
            Item::Diagnostic(diagnostic) => message(diagnostic),
            item => written = collector.push(item).map_or(Ok(()), |runs| writer.write(&runs)),
        }
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    written?;
    let report = report?;
    for loss in writer.finish()? {
        message(format_args!("{name}: not carried into {to}: {loss}"));
    }
    Ok(report.errors == 0)
}
