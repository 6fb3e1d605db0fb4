//! The Gateway with full recording, beside nginx as a plain proxy that records nothing.
//!
//! One client and one mock provider serve both in turn. Every request holds text that no earlier one
//! held, so storing each message once saves the Gateway nothing, except in the case named `history`.

#[path = "gateway/wire.rs"]
mod wire;

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    path::Path,
    process::{Child, Command},
    time::{Duration, Instant},
};

use benches::{Result, Samples, Target, peer, report, selected};
use bundle::{
    Identity, Outcome, Recorder,
    exchange::{Ending, Exchange},
};
use pvisor_gateway::{Budget, Gateway, HttpUpstream};
use wire::{Client, Shape};

const ROUNDS: usize = 5;

struct Nginx(Child, SocketAddr);

impl Nginx {
    fn start(folder: &Path, provider: SocketAddr, workers: usize) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let temporary =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
        let settings = format!(
            "daemon off; worker_processes {workers}; pid nginx.pid; events {{}}
            http {{
                access_log off; keepalive_requests 100000000; client_body_buffer_size 1m; {}
                upstream provider {{ server {provider}; keepalive 64; keepalive_requests 100000000; }}
                server {{
                    listen {address} reuseport;
                    location / {{
                        proxy_pass http://provider; proxy_http_version 1.1; proxy_buffering off;
                        proxy_set_header Connection \"\";
                    }}
                }}
            }}",
            temporary.concat()
        );
        std::fs::write(folder.join("nginx.conf"), settings)?;
        let child =
            Command::new(peer("nginx")?).arg("-p").arg(folder).args(["-c", "nginx.conf", "-e", "stderr"]).spawn()?;
        let (nginx, begun) = (Self(child, address), Instant::now());
        while TcpStream::connect(address).is_err() {
            if begun.elapsed() > Duration::from_secs(10) {
                return Err("nginx did not start".into());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(nginx)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        // SIGKILL would leave the workers behind.
        let _ = Command::new("sh").arg("-c").arg(format!("kill {}", self.0.id())).status();
        let _ = self.0.wait();
    }
}

/// The calls that 16 connections make in one second, and their rate.
async fn rate(address: SocketAddr, token: &str) -> Result<(usize, f64)> {
    let begun = Instant::now();
    let connections = (0..16).map(|_| {
        let token = token.to_owned();
        tokio::spawn(async move {
            let (mut client, mut calls) = (Client::connect(address, &token, Shape::Small).await?, 0);
            while begun.elapsed() < Duration::from_secs(1) {
                client.call().await?;
                calls += 1;
            }
            Result::Ok(calls)
        })
    });
    let calls: usize = futures::future::try_join_all(connections).await?.into_iter().sum::<Result<_>>()?;
    Ok((calls, calls as f64 / begun.elapsed().as_secs_f64()))
}

/// Runs the cases, and gives the number of calls that went through the Gateway.
async fn compare(addresses: [SocketAddr; 2], token: &str) -> Result<usize> {
    let mut due = 0;
    if selected("rate") {
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            let (ours, theirs) = (rate(addresses[0], token).await?, rate(addresses[1], token).await?);
            due += ours.0;
            rates[0].push(ours.1);
            rates[1].push(theirs.1);
        }
        let [ours, theirs] = rates.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        report("rate, 1 KB calls on 16 connections", "calls/s", ours, ("nginx", theirs), Target::AtLeast(1.0 / 3.0));
    }
    for (case, shape, calls, target) in [
        ("latency, 1 KB call", Shape::Small, 600, Target::AtMost(3.0)),
        ("latency, stream of 200 chunks", Shape::Stream, 100, Target::AtMost(3.0)),
        ("latency, burst of 200 chunks in one write", Shape::Burst, 100, Target::None),
        ("latency, 200 KB history with one new message", Shape::History, 100, Target::None),
        ("latency, 200 KB that are all new", Shape::Large, 40, Target::None),
    ] {
        if !selected(case) {
            continue;
        }
        let mut samples = [Samples::default(), Samples::default()];
        for _ in 0..ROUNDS {
            for (address, samples) in addresses.into_iter().zip(&mut samples) {
                let mut client = Client::connect(address, token, shape).await?;
                for _ in 0..calls {
                    samples.push(client.call().await?);
                }
            }
            due += calls;
        }
        report(case, "ms", samples[0].median_ms(), ("nginx", samples[1].median_ms()), target);
    }
    Ok(due)
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let workers = std::thread::available_parallelism()?.get().min(4);
    let provider = wire::provider()?;
    let nginx = Nginx::start(folder.path(), provider, workers)?;

    let recorder = Recorder::create(folder.path().join("bundle"), Identity::new())?;
    let upstream = HttpUpstream::new(&format!("http://{provider}"))?.key("sk-benchmark-0123456789abcdefghijklmnop");
    let builder = Gateway::builder().upstream(upstream).budget(Budget::new().tokens(1 << 50));
    let gateway = builder.recorder(recorder.clone()).build()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let server = runtime.block_on(gateway.listen())?;

    let client = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let due = client.block_on(compare([server.address(), nginx.1], gateway.token()))?;

    let begun = Instant::now();
    gateway.close()?;
    let bundle = recorder.seal(Outcome::Succeeded)?;
    let sealing = begun.elapsed();
    let mut recorded = 0;
    for event in bundle.events()? {
        let whole = |exchange: Exchange| exchange.ending == Ending::Complete && exchange.wire.is_some();
        recorded += usize::from(event?.record()?.is_some_and(whole));
    }
    let megabytes = bundle.dir().metadata("events.jsonl")?.len() as f64 / 1e6;
    println!("events: {recorded} recorded of {due} due; {megabytes:.0} MB closed and sealed in {sealing:.2?}");
    if recorded == due { Ok(()) } else { Err("events were lost".into()) }
}
