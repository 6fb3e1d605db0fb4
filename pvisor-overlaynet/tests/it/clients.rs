//! Real clients, unchanged, in a real boundary.

use std::{path::Path, process::Stdio};

use bundle::{Dimension, Level, Outcome};
use pvisor_core::{executor::Landlocked, policy::Policy};
use pvisor_overlaynet::{Interception, NetworkPolicy, OverlayNet};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};

use crate::support::*;

const SITE: &str = r#"
set -e
echo hello >hello.txt
git init -q source && git -C source -c user.name=t -c user.email=t@a.test commit -q --allow-empty -m hello
git clone -q --bare source repo.git && git -C repo.git update-server-info
mkdir -p simple/hello hello-1.dist-info
printf 'Metadata-Version: 2.1\nName: hello\nVersion: 1\n' >hello-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >hello-1.dist-info/WHEEL
python3 -m zipfile -c simple/hello/hello-1-py3-none-any.whl hello-1.dist-info
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a.test -keyout key -out cert 2>/dev/null
exec python3 -u -c '
import http.server as h, ssl, threading
class Quiet(h.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def log_message(*_): pass
h.ThreadingHTTPServer.handle_error = lambda *_: None
plain, tls = (h.ThreadingHTTPServer(("127.0.0.1", 0), Quiet) for _ in "12")
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert", "key")
tls.socket = context.wrap_socket(tls.socket, server_side=True)
print(plain.server_port, tls.server_port)
threading.Thread(target=plain.serve_forever).start()
tls.serve_forever()'
"#;

/// Serves a file, a git repository and a package index, and gives its HTTP and HTTPS ports.
async fn site(folder: &Path) -> (Child, u16, u16) {
    let mut command = Command::new("bash");
    let mut child =
        command.args(["-c", SITE]).current_dir(folder).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap();
    let (plain, tls) = line.as_ref().and_then(|line| line.split_once(' ')).expect("needs git, openssl and python3");
    (child, plain.parse().unwrap(), tls.parse().unwrap())
}

/// Commands that print `hello` if they reach the site under this name.
fn clients(host: &str, plain: u16, tls: u16) -> Vec<String> {
    let socket = |family: &str| {
        let connect = format!("import socket; s = socket.socket(socket.{family}); s.connect(('{host}', {plain}))");
        format!(r#"python3 -c "{connect}; s.sendall(b'GET /hello.txt HTTP/1.0\r\n\r\n'); print(s.makefile().read())""#)
    };
    let mut clients = vec![socket("AF_INET"), socket("AF_INET6")];
    for url in [format!("http://{host}:{plain}"), format!("https://{host}:{tls}")] {
        let pip = "python3 -m pip --isolated --disable-pip-version-check download -q --retries 0 --no-cache-dir";
        clients.extend([
            format!("curl -fsSk {url}/hello.txt {url}/hello.txt"),
            format!("cd $(mktemp -d) && git -c http.sslVerify=false clone -q {url}/repo.git . && git log --format=%s"),
            format!("cd $(mktemp -d) && PIP_CONFIG_FILE=/dev/null {pip} --trusted-host {host} -i {url}/simple hello && ls"),
            format!("NODE_TLS_REJECT_UNAUTHORIZED=0 node -e 'fetch(`{url}/hello.txt`).then(r => r.text()).then(console.log)'"),
        ]);
    }
    clients
}

async fn clients_reach_only_what_is_allowed(configure: impl FnOnce(OverlayNet) -> OverlayNet, before: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (_site, plain, tls) = site(folder.path()).await;
    let policy = a_test(&[plain, tls]).resolve("b.test", LOOPBACK).unwrap();
    let inside = Inside::of(configure(OverlayNet::new(policy)), |run| run.host_toolchains()).await;
    for (host, state) in [("a.test", "performed"), ("b.test", "denied")] {
        for client in clients(host, plain, tls) {
            let ran = inside.bash(&format!("{before} {client}")).await;
            assert_eq!(ran.ok && ran.text.contains("hello"), host == "a.test", "{client}: {ran:?}");
            let lines = lines(&ran.effects);
            assert!(
                !lines.is_empty() && lines.iter().all(|l| l.starts_with(&format!("{state} {host}"))),
                "{client}: {lines:?}"
            );
        }
    }
    for other_name in [
        format!("curl -fsS -H 'Host: b.test' http://a.test:{plain}/hello.txt"),
        format!("curl -fsSk --connect-to ::a.test: https://b.test:{tls}/hello.txt"),
    ] {
        let ran = inside.bash(&format!("{before} {other_name}")).await;
        assert!(!ran.ok && lines(&ran.effects).iter().any(|line| line.ends_with("differs from a.test)")), "{ran:?}");
    }
}

#[tokio::test]
#[ignore = "needs curl, git, node, openssl, and python3 with pip"]
async fn clients_work_without_proxy_variables() {
    clients_reach_only_what_is_allowed(|net| net.interception(Interception::Transparent), "").await;
}

#[tokio::test]
#[ignore = "needs curl, git, node, openssl, and python3 with pip"]
async fn clients_work_with_proxy_variables() {
    clients_reach_only_what_is_allowed(|net| net.interception(Interception::Transparent).proxy_variables(), "").await;
}

#[tokio::test]
#[ignore = "needs curl, git, node, openssl, and python3 with pip"]
async fn clients_work_without_nftables() {
    clients_reach_only_what_is_allowed(|net| net.interception(Interception::Listeners), "").await;
}

#[tokio::test]
#[ignore = "needs curl, git, node, openssl, and python3 with pip"]
async fn clients_work_without_nftables_or_proxy_variables() {
    let unset = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY;";
    clients_reach_only_what_is_allowed(|net| net.interception(Interception::Listeners), unset).await;
}

#[tokio::test]
#[ignore = "needs curl, git, openssl and python3"]
async fn under_landlock_alone_the_proxy_serves_and_the_claim_is_weaker() {
    let folder = tempfile::tempdir().unwrap();
    let (_site, plain, _) = site(folder.path()).await;
    let driver = OverlayNet::new(a_test(&[plain]).forward(plain).unwrap());
    let weaker = Policy::new().require(Dimension::Network, Level::Mediated);
    let inside = Inside::of(driver, |run| run.executor(Landlocked::new()).policy(weaker)).await;
    for (host, allowed) in [("a.test", true), ("localhost", true), ("b.test", false)] {
        let ran = inside.bash(&format!("curl -fsS http://{host}:{plain}/hello.txt")).await;
        assert_eq!((ran.ok, ran.effects.len()), (allowed, 1), "{ran:?}");
    }
    let bundle = inside.attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.evidence().level(Dimension::Network), Some(Level::Mediated));
}

#[tokio::test]
#[ignore = "needs curl and python3"]
async fn a_server_inside_answers_inside_and_answers_the_host_once_exposed() {
    // The same port is forwarded from the host, and the server inside must win.
    let (_held, port) = closed_port();
    let policy = NetworkPolicy::deny_all().forward(port).unwrap();
    let inside = Inside::of(OverlayNet::new(policy), |run| run.host_toolchains()).await;
    let serve = format!("cd /tmp; echo hello >index.html; exec python3 -m http.server {port} 2>/dev/null");
    let _server = inside.attempt.command("bash").args(["-c", &serve]).spawn().await.unwrap();
    assert!(inside.bash(&format!("until curl -fs localhost:{port}; do sleep 0.1; done")).await.ok);
    let ran = inside.bash(&format!("curl -fsS 127.0.0.1:{port} 0.0.0.0:{port} $(hostname):{port}")).await;
    assert_eq!(ran.text, "hello\n".repeat(3));
    assert!(TcpStream::connect((LOOPBACK, port)).await.is_err());

    inside.control.update(|policy| policy.expose(port, 0)).await.unwrap();
    let (mut client, mut page) =
        (TcpStream::connect(inside.control.exposed(port).unwrap()).await.unwrap(), String::new());
    client.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    in_time(client.read_to_string(&mut page)).await.unwrap();
    assert!(page.ends_with("hello\n"), "{page}");
}

#[tokio::test]
#[ignore = "needs curl, and IPv6 on the host's loopback"]
async fn a_server_that_has_only_ipv6_is_reached_over_either_family() {
    let listener = tokio::net::TcpListener::bind("[::1]:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            read_head(&mut client).await.unwrap();
            client.write_all(b"HTTP/1.0 200 OK\r\n\r\nhello").await.unwrap();
        }
    });
    let port = address.port();
    let policy = allowing(&[&format!("bücher.test:{port}"), &address.to_string()]);
    let inside = Inside::new(policy.resolve("bücher.test", address.ip()).unwrap()).await;
    for host in ["-4 xn--bcher-kva.test", "-6 XN--bcher-kva.test.", "[::1]"] {
        let ran = inside.bash(&format!("curl -gfsS {host}:{port}")).await;
        assert_eq!((ran.text.as_str(), &ran.effects[0].detail["address"]), ("hello", &"::1".into()), "{ran:?}");
    }
}
