//! The network driver against direct loopback, alone and inside a Run.
//!
//! This program is also its own server and client, each in a process of its own, so that the same
//! client meets the same server by every route. Alone, the driver is reached through its HTTP proxy; inside a Run,
//! by transparent interception.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use benches::{Result, Samples, Target, memory_mib, peer, report, selected};
use bundle::{Bundle, Effect, EffectState, Identity, Outcome, Recorder};
use pvisor_core::{
    Attempt, Run,
    driver::{Context, HostLoopback, NetDriver},
    policy::Policy,
};
use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{io::AsyncBufReadExt, process::Command};

const ROUNDS: usize = 9;
const BULK_BYTES: usize = 1 << 30;
const BLOCK: usize = 256 * 1024;
const CONNECTIONS: usize = 1000;
const HELD: usize = 5000;

fn main() -> Result {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--server"] => serve(),
        ["--client", case, target, proxy @ ..] => {
            let address = proxy.first().unwrap_or(target).to_socket_addrs()?.min().ok_or("no address")?;
            let client = Client { address, tunnel: proxy.first().map(|_| (*target).to_owned()) };
            println!("{}", client.run(case)?);
            Ok(())
        }
        _ => tokio::runtime::Runtime::new()?.block_on(compare()),
    }
}

/// Reads a request, and gives its verb and the number in its path.
fn read_request(stream: &mut BufReader<TcpStream>) -> Result<(String, usize)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head)? > 0 {}
    let (verb, number) = head.split(' ').next().zip(head.split([' ', '/']).nth(2)).ok_or("no request")?;
    Ok((verb.to_owned(), number.parse()?))
}

fn send_filler(mut stream: &TcpStream, bytes: usize) -> Result {
    let block = vec![1; BLOCK.min(bytes)];
    (0..bytes.div_ceil(BLOCK)).try_for_each(|_| Ok(stream.write_all(&block)?))
}

fn receive(stream: &mut impl Read, bytes: usize) -> Result {
    let mut block = vec![0; BLOCK.min(bytes)];
    (0..bytes.div_ceil(BLOCK)).try_for_each(|_| Ok(stream.read_exact(&mut block)?))
}

fn response(length: usize) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n")
}

/// Serves one client at a time on one thread, which is the fastest that the direct route can be.
fn serve() -> Result {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    rustix::net::listen(&listener, 4096)?;
    println!("{}", listener.local_addr()?.port());
    let mut held = Vec::new();
    loop {
        let mut client = BufReader::with_capacity(256, listener.accept()?.0);
        let (verb, number) = read_request(&mut client)?;
        match verb.as_str() {
            "PUT" => receive(&mut client, number)?,
            "RELEASE" => {
                for mut client in held.drain(..) {
                    let (_, number) = read_request(&mut client)?;
                    client.get_mut().write_all(response(number).as_bytes())?;
                }
            }
            _ => {}
        }
        client.get_mut().write_all(response(number).as_bytes())?;
        match verb.as_str() {
            "GET" => send_filler(client.get_ref(), number)?,
            "HOLD" => held.push(client),
            _ => {}
        }
    }
}

struct Client {
    address: SocketAddr,
    /// What to ask for, if `address` is a proxy.
    tunnel: Option<String>,
}

fn request(mut stream: &TcpStream, verb: &str, number: usize) -> Result {
    let length = if verb == "PUT" { number } else { 0 };
    Ok(stream.write_all(
        format!("{verb} /{number} HTTP/1.1\r\nHost: a.test\r\nContent-Length: {length}\r\n\r\n").as_bytes(),
    )?)
}

fn expect(mut stream: &TcpStream, expected: &str) -> Result {
    let mut got = vec![0; expected.len()];
    stream.read_exact(&mut got)?;
    if got == expected.as_bytes() { Ok(()) } else { Err(String::from_utf8_lossy(&got).into()) }
}

impl Client {
    fn exchange(&self, verb: &str, number: usize) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(self.address)?;
        if let Some(target) = &self.tunnel {
            stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes())?;
            expect(&stream, "HTTP/1.1 200 Connection established\r\n\r\n")?;
        }
        request(&stream, verb, number)?;
        send_filler(&stream, if verb == "PUT" { number } else { 0 })?;
        expect(&stream, &response(number))?;
        receive(&mut stream, if verb == "GET" { number } else { 0 })?;
        Ok(stream)
    }

    /// The seconds that the case took. Any connection or byte that is lost is an error.
    fn run(&self, case: &str) -> Result<f64> {
        let start = Instant::now();
        match case {
            "download" => drop(self.exchange("GET", BULK_BYTES)?),
            "upload" => drop(self.exchange("PUT", BULK_BYTES)?),
            "connect" => (0..CONNECTIONS).try_for_each(|_| self.exchange("GET", 0).map(drop))?,
            _ => {
                let open = |thread: usize| (0..HELD / 50).map(move |n| self.exchange("HOLD", thread + n)).collect();
                let held: Result<Vec<Vec<_>>> = std::thread::scope(|scope| {
                    let threads: Vec<_> =
                        (0..50).map(|thread| scope.spawn(move || -> Result<_> { open(thread) })).collect();
                    threads.into_iter().map(|thread| thread.join().map_err(|_| "a thread panicked")?).collect()
                });
                let held: Vec<TcpStream> = held?.into_iter().flatten().collect();
                held.iter().enumerate().try_for_each(|(number, stream)| request(stream, "ECHO", number))?;
                self.exchange("RELEASE", 0)?;
                held.iter().enumerate().try_for_each(|(number, stream)| expect(stream, &response(number)))?;
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }
}

/// The three ways to the server.
struct Routes {
    program: PathBuf,
    port: u16,
    proxy: SocketAddr,
    attempt: Attempt,
}

impl Routes {
    /// The median milliseconds direct, through the driver alone, and inside the Run, taken in turn.
    async fn measure(&self, case: &str, rounds: usize) -> Result<[f64; 3]> {
        let (mut samples, curl): ([Samples; 3], _) = (Default::default(), case.starts_with("curl"));
        for route in (0..3).cycle().take(3 * rounds) {
            let target = format!(
                "{}:{}",
                if route == 0 || case == "curl by address" { "127.0.0.1" } else { "a.test" },
                self.port
            );
            let (program, mut arguments) = match case {
                _ if curl => {
                    (peer("curl")?, vec!["-fsS".into(), "-w%{time_total}".into(), format!("http://{target}/0")])
                }
                _ => (self.program.clone(), vec!["--client".into(), case.into(), target]),
            };
            if route == 1 {
                arguments.push(format!("{}{}", if curl { "-x" } else { "" }, self.proxy));
            }
            let (printed, errors) = if route == 2 {
                let output = self.attempt.command(program).args(arguments).output().await?;
                (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?)
            } else {
                let output = Command::new(program).args(arguments).env_clear().output().await?;
                (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?)
            };
            let seconds = printed.trim().parse().ok().filter(|_| errors.is_empty());
            samples[route].push(Duration::from_secs_f64(seconds.ok_or(format!("{case}, route {route}: {errors}"))?));
        }
        Ok(samples.map(|samples| samples.median_ms()))
    }
}

fn report_both(case: &str, unit: &str, [direct, alone, inside]: [f64; 3], target: Target) {
    report(&format!("{case}, driver alone"), unit, alone, ("direct", direct), target);
    report(&format!("{case}, inside a Run"), unit, inside, ("direct", direct), target);
}

fn recorded(bundle: &Bundle) -> Result<u64> {
    let performed = bundle.records::<Effect>()?.into_iter().filter(|effect| effect.state == EffectState::Performed);
    Ok(performed.filter_map(|effect| effect.connection).map(|connection| connection.count).sum())
}

async fn compare() -> Result {
    let (program, folder) = (std::env::current_exe()?, tempfile::tempdir()?);
    let mut server = Command::new(&program).arg("--server").stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let announced = tokio::io::BufReader::new(server.stdout.take().ok_or("no stdout")?).lines().next_line().await?;
    let port: u16 = announced.ok_or("the server did not start")?.parse()?;
    let policy =
        NetworkPolicy::deny_all().allow(format!("a.test:{port}"))?.resolve("a.test", Ipv4Addr::LOCALHOST.into())?;
    let policy = policy.allow(format!("127.0.0.1:{port}"))?;

    let recorder = Recorder::create(folder.path().join("alone"), Identity::new())?;
    let driver = OverlayNet::new(policy.clone());
    let alone = driver.attach(Context::new(recorder.clone()), Arc::new(HostLoopback::new())).await?;
    let proxy = driver.control().proxy_address().ok_or("no proxy")?;
    let run = Run::builder(folder.path().join("inside"))
        .policy(Policy::new().read(&program))
        .network(OverlayNet::new(policy.clone()));
    let routes = Routes { program, port, proxy, attempt: run.start().await? };

    let mut made = 0;
    for case in ["download", "upload"].into_iter().filter(|case| selected(case)) {
        let rates = routes.measure(case, ROUNDS).await?.map(|ms| BULK_BYTES as f64 / ms / 1e6);
        report_both(case, "GB/s", rates, Target::AtLeast(0.5));
        made += ROUNDS;
    }
    if selected("connect") {
        let each = routes.measure("connect", ROUNDS).await?.map(|ms| ms * 1e3 / CONNECTIONS as f64);
        report_both("new connection and one request", "µs", each, Target::AtMost(4.0));
        made += ROUNDS * CONNECTIONS;
    }
    // Only inside does curl look a name up: it is given an address when direct, and a proxy when alone.
    for case in ["curl by address", "curl by name"].into_iter().filter(|case| selected(case)) {
        report_both(case, "ms", routes.measure(case, 51).await?, Target::AtMost(4.0));
        made += 51;
    }
    if selected("hold") {
        report_both(&format!("{HELD} open at once, none lost"), "ms", routes.measure("hold", 1).await?, Target::None);
        println!("peak memory of the host: {:.0} MiB", memory_mib("VmHWM")?);
        made += HELD + 1;
    }
    alone.service().stop().await?;
    let bundles = [recorder.seal(Outcome::Succeeded)?, routes.attempt.finish(Outcome::Succeeded).await?];
    for recorded in bundles.iter().map(recorded).collect::<Result<Vec<_>>>()? {
        if recorded != made as u64 {
            return Err(format!("{made} connections were made, and {recorded} recorded").into());
        }
    }
    println!("each Bundle records all of its {made} connections");

    if selected("start") {
        let mut samples: [Samples; 2] = Default::default();
        for round in 0..60 {
            let run = Run::builder(folder.path().join(round.to_string()));
            let run = if round % 2 == 1 { run.network(OverlayNet::new(policy.clone())) } else { run };
            samples[round % 2].time(async { Ok(run.start().await?.finish(Outcome::Succeeded).await?) }).await?;
        }
        report(
            "start and finish of a Run",
            "ms",
            samples[1].median_ms(),
            ("no driver", samples[0].median_ms()),
            Target::None,
        );
    }
    Ok(())
}
