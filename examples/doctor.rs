//! Tells what this machine can enforce, and how to get the rest.

use std::process::ExitCode;

use clap::Parser;
use examples::{Result, print};

/// Builds a boundary of each kind and reports on it. Exits with 1 if the default executor does not work here.
#[derive(Parser)]
#[command(name = "doctor")]
struct Arguments {}

#[tokio::main]
async fn main() -> ExitCode {
    Arguments::parse();
    examples::exit(doctor().await, 1)
}

async fn doctor() -> Result<u8> {
    let probe = pvisor_core::probe().await?;
    print(&probe)?;
    Ok(u8::from(probe.namespaces.is_err()))
}
