//! Which names are resolved, and which a client may ask a server for.

use pvisor_overlaynet::{Resolver, SystemResolver, conformance};
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// A ClientHello with this server name, in records of at most `record` bytes.
fn client_hello(name: &str, record: usize) -> Vec<u8> {
    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let server_name = [vec![0, 0], vector(&vector(&[vec![0], vector(name.as_bytes())].concat()))].concat();
    let extensions = [vec![0, 21], vector(&[0; 300]), server_name].concat();
    let body = [vec![3, 3], vec![7; 32], vec![0], vector(&[0x13, 1]), vec![1, 0], vector(&extensions)].concat();
    let message = [vec![1, 0], vector(&body)].concat();
    message.chunks(record).flat_map(|fragment| [vec![22, 3, 1], vector(fragment)].concat()).collect()
}

/// Whether all of `bytes` pass to an echo server, when sent in pieces of this size.
async fn passes(driver: &Alone, (host, port): (&str, u16), bytes: &[u8], piece: usize) -> bool {
    let mut stream = driver.connect(host, port).await.unwrap();
    for piece in bytes.chunks(piece) {
        if echo(&mut stream, piece).await.is_err() {
            return false;
        }
    }
    true
}

#[tokio::test]
async fn resolvers_conform() {
    conformance::resolver(&SystemResolver::new(), "localhost", LOOPBACK).await;
    let chosen_at_run_time: Box<dyn Resolver> = Box::new(FakeResolver::default());
    conformance::resolver(&chosen_at_run_time, "a.test", LOOPBACK).await;
}

#[tokio::test]
async fn a_denied_name_is_never_resolved_and_an_allowed_one_once() {
    let port = echo_server().await;
    let driver = Alone::new(allowing(&[&format!("*.test:{port}"), "127.0.0.1"]).deny("c.test").unwrap()).await;
    assert!(
        driver.connect("c.test", port).await.unwrap_err().ends_with(&format!("denies c.test:{port}: deny c.test\n"))
    );
    assert!(driver.connect("b.test", port - 1).await.unwrap_err().starts_with("HTTP/1.1 403"));
    let together =
        futures::future::join_all(["a.test", "A.TEST.", "a.test"].map(|name| driver.connect(name, port))).await;
    assert!(together.iter().all(Result::is_ok) && driver.connect("a.test", port).await.is_ok());
    assert_eq!(driver.resolver.asked(), ["a.test"]);
}

#[tokio::test]
async fn a_loopback_answer_is_not_dialled_unless_it_is_named() {
    let (listener, port) = listener().await;
    let driver = Alone::new(allowing(&["a.test"])).await;
    driver.connect("a.test", port).await.unwrap_err();
    let expected = format!("denied a.test:{port} (no rule or pin names the loopback address 127.0.0.1)");
    assert_eq!(lines(&driver.finish().await), [expected]);
    assert!(listener.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn a_name_that_does_not_resolve_fails_with_its_cause_and_is_asked_again() {
    let mut driver = Alone::new(allowing(&["missing.test"])).await;
    assert!(driver.connect("missing.test", 80).await.unwrap_err().starts_with("HTTP/1.1 502"));
    let effect = driver.next_effect().await;
    assert_eq!(effect.detail["error"], "resolving missing.test failed: no such name");
    assert_eq!(lines(&[effect]), ["failed missing.test:80 (allow missing.test)"]);
    driver.connect("missing.test", 80).await.unwrap_err();
    assert_eq!(driver.resolver.asked().len(), 2);
}

#[tokio::test]
async fn another_tls_server_name_is_refused_however_the_hello_is_cut() {
    let port = echo_server().await;
    let driver = Alone::new(a_test(&[port])).await;
    for (record, piece) in [(4096, 4096), (4096, 1), (3, 4096), (100, 7)] {
        assert!(passes(&driver, ("a.test", port), &client_hello("A.test.", record), piece).await);
        assert!(!passes(&driver, ("a.test", port), &client_hello("b.test", record), piece).await);
    }
    let mut odd_version = client_hello("b.test", 4096);
    odd_version[1] = 2;
    assert!(!passes(&driver, ("a.test", port), &odd_version, 4096).await);
    assert!(passes(&driver, ("a.test", port), &[22, 0, 0, 0, 5, 1, 0, 0, 1, 9], 4096).await, "no TLS at all");
    let expected = format!("denied b.test:{port} (the TLS server name differs from a.test)");
    assert!(lines(&driver.finish().await).contains(&expected));
}

#[tokio::test]
async fn every_http_request_of_a_connection_must_be_for_the_allowed_name() {
    let port = echo_server().await;
    let driver = Alone::new(a_test(&[port])).await;
    let (good, bad) = ("GET / HTTP/1.1\r\nHost: A.test:80\r\n\r\n", "GET / HTTP/1.1\r\nhost: b.test\r\n\r\n");
    let post = "POST / HTTP/1.1\r\nHost: a.test\r\n";
    let sized = format!("{post}Content-Length: {}\r\n\r\n{bad}", bad.len());
    let chunked = format!("{post}Transfer-Encoding: chunked\r\n\r\n{:x};x=y\r\n{bad}\r\n0\r\nA: b\r\n\r\n", bad.len());
    let upgrade = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n";
    let cases = [
        (format!("{good}{sized}{chunked}\r\n{good}"), true),
        ("GET /?u=http://b.test/ HTTP/1.0\n\n".to_owned(), true),
        (format!("{upgrade}\u{81}frames\n{bad}"), true),
        ("PING".to_owned(), true),
        ("GET key\r\n".to_owned(), true),
        (format!("SSH-2.0-client\r\n{bad}"), true),
        (bad.to_owned(), false),
        (format!("{}{good}{bad}", "X".repeat(100)), false),
        (format!("\r\n{bad}"), false),
        (format!("{good}{bad}"), false),
        (format!("{sized}{bad}"), false),
        (format!("{chunked}{bad}"), false),
        (format!("{upgrade}{bad}"), false),
        (format!("{good}\0{bad}"), false),
        (good.replace("GET /", "GET http://b.test/"), false),
        (good.replace("GET /", "CONNECT b.test:443"), false),
        (good.replace("\r\n\r\n", "\r\nHost: b.test\r\n\r\n"), false),
        (bad.replace("host:", "host :"), false),
        (format!("{post}Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n"), false),
        (format!("{post}Content-Length: 1\r\nContent-Length: 2\r\n\r\n"), false),
    ];
    for (bytes, expected) in cases {
        for piece in [1, 4096] {
            assert_eq!(
                passes(&driver, ("a.test", port), bytes.as_bytes(), piece).await,
                expected,
                "{bytes:?} by {piece}"
            );
        }
    }
    let endless = format!("{post}Cookie: {}", "x".repeat(70_000));
    assert!(!passes(&driver, ("a.test", port), endless.as_bytes(), 4096).await);
}

#[tokio::test]
async fn the_request_after_a_large_upload_is_checked_too() {
    let (listener, port) = listener().await;
    let driver = Alone::new(a_test(&[port])).await;
    let mut client = driver.connect("a.test", port).await.unwrap();
    let mut server = listener.accept().await.unwrap().0;
    let upload = format!("PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 3000000\r\n\r\n{}", "x".repeat(3_000_000));
    let requests = format!("{upload}{upload}GET / HTTP/1.1\r\nHost: b.test\r\n\r\n");
    let (_, seen) = tokio::join!(client.write_all(requests.as_bytes()), until_reset(&mut server));
    assert!(seen.len() < requests.len());
    let expected = format!("denied b.test:{port} (the HTTP host differs from a.test)");
    assert!(lines(&driver.finish().await).contains(&expected));
}

#[tokio::test]
async fn the_client_of_an_allowed_address_may_ask_for_any_name_that_is_not_denied() {
    let port = echo_server().await;
    let driver = Alone::new(allowing(&["127.0.0.1"]).deny("b.test").unwrap()).await;
    assert!(passes(&driver, ("127.0.0.1", port), &client_hello("a.test", 4096), 4096).await);
    assert!(!passes(&driver, ("127.0.0.1", port), &client_hello("b.test", 4096), 4096).await);
}
