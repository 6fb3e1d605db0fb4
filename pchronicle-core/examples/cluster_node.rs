//! A scheduler, an executor or a client of a Ballista cluster that serves one Dataset in S3.

use std::io::Write;
use std::net::SocketAddr;

use pchronicle_core::arrow::util::pretty::pretty_format_batches;
use pchronicle_core::cluster::{Cluster, Nodes, run_executor, run_scheduler};
use pchronicle_core::{Dataset, Location, S3Access};

const USAGE: &str = "\
Usage: cluster_node s3://BUCKET/PREFIX SCHEDULER_IP:PORT scheduler
       cluster_node s3://BUCKET/PREFIX SCHEDULER_IP:PORT executor OWN_IP:PORT    (also takes PORT + 1)
       cluster_node s3://BUCKET/PREFIX SCHEDULER_IP:PORT query SQL

The keys come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and the service from AWS_ENDPOINT_URL.";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, scheduler, role @ ..] = &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] else {
        return Ok(writeln!(std::io::stdout(), "{USAGE}")?);
    };
    let scheduler: SocketAddr = scheduler.parse()?;
    let dataset = Dataset::open(Location::s3(url, &S3Access::from_env()?)?).await?;
    match role {
        ["scheduler"] => {
            let mut config = Nodes::serving([&dataset]).scheduler();
            (config.external_host, config.bind_port) = (scheduler.ip().to_string(), scheduler.port());
            run_scheduler(config, scheduler).await?;
        }
        ["executor", own] => {
            let (mut config, own) = (Nodes::serving([&dataset]).executor()?, own.parse::<SocketAddr>()?);
            (config.scheduler_host, config.scheduler_port) = (scheduler.ip().to_string(), scheduler.port());
            (config.bind_host, config.external_host) = (own.ip().to_string(), Some(own.ip().to_string()));
            (config.port, config.grpc_port) = (own.port(), own.port().checked_add(1).ok_or("the port is too high")?);
            run_executor(config).await?;
        }
        ["query", sql] => {
            let cluster = Cluster::new(&format!("http://{scheduler}"))?;
            let rows = dataset.snapshot().await?.sql(*sql).on(&cluster).collect().await?;
            writeln!(std::io::stdout(), "{}", pretty_format_batches(&rows)?)?;
        }
        _ => return Err(format!("no such role: {}", role.join(" ")).into()),
    }
    Ok(())
}
