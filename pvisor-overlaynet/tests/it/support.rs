//! Servers, a resolver, and the driver alone or in a Run.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use bundle::{Bundle, Effect, Identity, Outcome, Recorder};
use pvisor_core::{
    Attempt, Run,
    driver::{Attached, Context, Effects, HostLoopback, NetDriver},
};
use pvisor_overlaynet::{Control, Lookup, NetworkPolicy, OverlayNet, Resolver, async_trait};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

pub(crate) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Turns a hang into a failure. It is far longer than anything takes under load.
pub(crate) async fn in_time<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), work).await.expect("this should not hang")
}

/// Answers 127.0.0.1 for every name but `missing.test`, and notes what it was asked.
#[derive(Default)]
pub(crate) struct FakeResolver(Mutex<Vec<String>>);

impl FakeResolver {
    pub(crate) fn asked(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

#[async_trait]
impl Resolver for FakeResolver {
    async fn resolve(&self, lookup: &Lookup) -> io::Result<Vec<IpAddr>> {
        let name = lookup.name();
        self.0.lock().unwrap().push(name.to_owned());
        tokio::task::yield_now().await;
        if name == "missing.test" { Err(io::Error::other("no such name")) } else { Ok(vec![LOOPBACK]) }
    }
}

pub(crate) fn allowing(rules: &[&str]) -> NetworkPolicy {
    rules.iter().try_fold(NetworkPolicy::deny_all(), NetworkPolicy::allow).unwrap()
}

/// Allows `a.test` on these ports, at the loopback address.
pub(crate) fn a_test(ports: &[u16]) -> NetworkPolicy {
    let pinned = NetworkPolicy::deny_all().resolve("a.test", LOOPBACK).unwrap();
    ports.iter().fold(pinned, |policy, port| policy.allow(format!("a.test:{port}")).unwrap())
}

pub(crate) async fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind((LOOPBACK, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A port that is ours, and refuses connections.
pub(crate) fn closed_port() -> (tokio::net::TcpSocket, u16) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind((LOOPBACK, 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

pub(crate) async fn server<F: Future<Output = io::Result<()>> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let (listener, port) = listener().await;
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    port
}

pub(crate) async fn echo_server() -> u16 {
    server(|mut client| async move {
        let (mut from, mut to) = client.split();
        tokio::io::copy(&mut from, &mut to).await.map(drop)
    })
    .await
}

/// Reads up to and including a blank line.
pub(crate) async fn read_head(stream: &mut TcpStream) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await?);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}

/// Sends `bytes` to an echo server, and checks that they come back.
pub(crate) async fn echo(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    let mut back = vec![0; bytes.len()];
    in_time(stream.read_exact(&mut back)).await?;
    assert_eq!(back, bytes);
    Ok(())
}

/// Reads until the stream is reset, and returns what came before.
pub(crate) async fn until_reset(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let error = in_time(stream.read_to_end(&mut bytes)).await.expect_err("a reset, not a clean end");
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    bytes
}

/// Each network Effect as `state target (rule)`.
pub(crate) fn lines(effects: &[Effect]) -> Vec<String> {
    let line = |e: &Effect| Some(format!("{} {} ({})", e.state, e.target, e.connection.as_ref()?.rule));
    effects.iter().filter_map(line).collect()
}

pub(crate) fn recorder() -> (Recorder, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Recorder::create(folder.path().join("bundle"), Identity::new()).unwrap(), folder)
}

/// The driver without a boundary, reached through its proxy.
pub(crate) struct Alone {
    pub(crate) attached: Attached,
    pub(crate) control: Control,
    pub(crate) resolver: Arc<FakeResolver>,
    pub(crate) effects: Effects,
    pub(crate) proxy: SocketAddr,
    recorder: Recorder,
    folder: TempDir,
}

impl Alone {
    pub(crate) async fn new(policy: NetworkPolicy) -> Self {
        Self::of(OverlayNet::new(policy)).await
    }

    pub(crate) async fn of(driver: OverlayNet) -> Self {
        let (resolver, (recorder, folder)) = (Arc::<FakeResolver>::default(), recorder());
        let (driver, context) = (driver.resolver(Arc::clone(&resolver)), Context::new(recorder.clone()));
        let effects = context.effects();
        let attached = driver.attach(context, Arc::new(HostLoopback::new())).await.unwrap();
        let proxy = driver.control().proxy_address().unwrap();
        assert_eq!(attached.get_env("http_proxy").unwrap(), format!("http://{proxy}"));
        Self { attached, control: driver.control(), resolver, effects, proxy, recorder, folder }
    }

    pub(crate) async fn send(&self, request: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.proxy).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream.write_all(request).await.unwrap();
        stream
    }

    /// A tunnel, or the whole of the proxy's refusal.
    pub(crate) async fn connect(&self, host: &str, port: u16) -> Result<TcpStream, String> {
        let mut stream = self.send(format!("CONNECT {host}:{port} HTTP/1.1\r\n\r\n").as_bytes()).await;
        let mut reply = in_time(read_head(&mut stream)).await.unwrap();
        if reply.starts_with("HTTP/1.1 200") {
            return Ok(stream);
        }
        stream.read_to_string(&mut reply).await.unwrap();
        Err(reply)
    }

    pub(crate) async fn next_effect(&mut self) -> Effect {
        in_time(self.effects.recv()).await.unwrap()
    }

    pub(crate) async fn seal(self) -> (Bundle, TempDir) {
        self.attached.service().stop().await.unwrap();
        (self.recorder.seal(Outcome::Succeeded).unwrap(), self.folder)
    }

    pub(crate) async fn finish(self) -> Vec<Effect> {
        self.seal().await.0.records().unwrap()
    }
}

/// The driver in a Run.
pub(crate) struct Inside {
    pub(crate) attempt: Attempt,
    pub(crate) control: Control,
    pub(crate) resolver: Arc<FakeResolver>,
    _folder: TempDir,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) ok: bool,
    /// Its stdout, then its stderr.
    pub(crate) text: String,
    /// Those of the network.
    pub(crate) effects: Vec<Effect>,
}

impl Inside {
    pub(crate) async fn new(policy: NetworkPolicy) -> Self {
        Self::of(OverlayNet::new(policy), |run| run).await
    }

    pub(crate) async fn of(driver: OverlayNet, adjust: impl FnOnce(Run) -> Run) -> Self {
        let (resolver, folder) = (Arc::<FakeResolver>::default(), tempfile::tempdir().unwrap());
        let (control, driver) = (driver.control(), driver.resolver(Arc::clone(&resolver)));
        let attempt = adjust(Run::builder(folder.path().join("bundle")).network(driver)).start().await.unwrap();
        Self { attempt, control, resolver, _folder: folder }
    }

    pub(crate) async fn bash(&self, script: &str) -> Ran {
        let output =
            in_time(self.attempt.command("bash").args(["-c", script]).tool_call("call_1").output()).await.unwrap();
        Ran {
            ok: output.status.success(),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
            effects: output.status.effects().iter().filter(|effect| effect.connection.is_some()).cloned().collect(),
        }
    }
}
