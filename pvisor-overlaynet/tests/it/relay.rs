//! A relayed connection behaves as a direct one, and is recorded.

use std::time::Duration;

use rustix::net::{SendFlags, sockopt::set_socket_linger};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

/// The driver, and the two ends of one connection through it.
async fn connected() -> (Alone, TcpStream, TcpStream) {
    let (listener, port) = listener().await;
    let driver = Alone::new(a_test(&[port])).await;
    let client = driver.connect("a.test", port).await.unwrap();
    (driver, client, listener.accept().await.unwrap().0)
}

fn pattern(bytes: usize) -> Vec<u8> {
    (0..251).cycle().take(251 * 64).collect::<Vec<u8>>().repeat(bytes / (251 * 64))
}

async fn read_all(stream: &mut (impl AsyncReadExt + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    in_time(stream.read_to_end(&mut bytes)).await.unwrap();
    bytes
}

fn reset(stream: TcpStream) {
    set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
}

#[tokio::test]
async fn either_side_can_half_close_and_still_hear_the_other() {
    for client_first in [true, false] {
        let (mut driver, client, server) = connected().await;
        let (mut first, mut second) = if client_first { (client, server) } else { (server, client) };
        first.write_all(b"question").await.unwrap();
        first.shutdown().await.unwrap();
        assert_eq!(read_all(&mut second).await, b"question");
        second.write_all(b"answer").await.unwrap();
        drop(second);
        assert_eq!(read_all(&mut first).await, b"answer");
        let effect = driver.next_effect().await;
        let connection = effect.connection.unwrap();
        assert_eq!((connection.bytes_sent, connection.bytes_received), if client_first { (8, 6) } else { (6, 8) });
        assert_eq!((connection.host.as_str(), connection.allowed, effect.detail.get("ended")), ("a.test", true, None));
    }
}

#[tokio::test]
async fn a_reset_arrives_as_a_reset_after_the_bytes_before_it() {
    for by_client in [true, false] {
        let (mut driver, client, server) = connected().await;
        let (mut resetting, mut other) = if by_client { (client, server) } else { (server, client) };
        resetting.write_all(b"last words").await.unwrap();
        reset(resetting);
        assert_eq!(until_reset(&mut other).await, b"last words");
        assert_eq!(driver.next_effect().await.detail["ended"], "reset");
    }
}

#[tokio::test]
async fn a_reset_after_a_half_close_frees_the_connection() {
    let (mut driver, mut client, mut server) = connected().await;
    client.shutdown().await.unwrap();
    assert_eq!(read_all(&mut server).await, b"");
    reset(client);
    assert_eq!(driver.next_effect().await.detail["ended"], "reset");
}

#[tokio::test]
async fn a_server_that_refuses_an_upload_is_heard() {
    let (_driver, mut client, mut server) = connected().await;
    let upload = async { while client.write_all(&[0; 65536]).await.is_ok() {} };
    in_time(futures::future::join(upload, async move {
        server.read_u8().await.unwrap();
        server.write_all(b"too large").await.unwrap();
    }))
    .await;
    let mut answer = [0; 9];
    client.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"too large");
}

#[tokio::test]
async fn a_slow_reader_holds_the_writer_back_and_loses_nothing() {
    let (_driver, mut client, mut server) = connected().await;
    let (block, mut written) = (pattern(1 << 20), 0);
    while let Ok(sent) =
        tokio::time::timeout(Duration::from_millis(300), server.write(&block[written % block.len()..])).await
    {
        written += sent.unwrap();
        assert!(written < 256 << 20, "the relay buffers without bound");
    }
    drop(server);
    let read = read_all(&mut client).await;
    assert!(read.len() == written && read.chunks(block.len()).all(|chunk| block.starts_with(chunk)));
}

#[tokio::test(flavor = "multi_thread")]
async fn more_busy_connections_than_pipes_keep_their_bytes_apart() {
    let port = echo_server().await;
    let driver = Alone::new(a_test(&[port])).await;
    let transfer = async |shift: usize| {
        let (mut from, mut to) = driver.connect("a.test", port).await.unwrap().into_split();
        let bytes = &pattern(2 << 20)[128 + shift..];
        let (_, back) = tokio::join!(async move { to.write_all(bytes).await.unwrap() }, read_all(&mut from));
        assert!(back == bytes);
    };
    futures::future::join_all((0..40).map(transfer)).await;
}

#[tokio::test]
async fn urgent_data_does_not_end_a_bulk_transfer() {
    let (_driver, mut client, mut server) = connected().await;
    let bytes = pattern(1 << 20);
    let (_, read) = tokio::join!(
        async {
            server.write_all(&bytes).await.unwrap();
            while rustix::net::send(&server, b"!", SendFlags::OOB).is_err() {
                tokio::task::yield_now().await;
            }
            server.write_all(&bytes).await.unwrap();
            server.shutdown().await.unwrap();
        },
        read_all(&mut client)
    );
    assert!(read == bytes.repeat(2));
}

#[tokio::test]
async fn a_connection_survives_a_day_of_silence() {
    let (_driver, mut client, mut server) = connected().await;
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(24 * 3600)).await;
    tokio::time::resume();
    server.write_all(b"!").await.unwrap();
    assert_eq!(in_time(client.read_u8()).await.unwrap(), b'!');
}

#[tokio::test]
async fn a_flush_reports_a_connection_that_the_client_has_left_and_later_bytes_follow() {
    let (mut driver, mut client, mut server) = connected().await;
    client.write_all(b"abc").await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(read_all(&mut server).await, b"abc");
    driver.attached.service().flush().await;
    let first = driver.next_effect().await.connection.unwrap();
    server.write_all(b"de").await.unwrap();
    drop(server);
    let rest = driver.next_effect().await.connection.unwrap();
    assert_eq!([first, rest].map(|c| (c.count, c.bytes_sent, c.bytes_received)), [(1, 3, 0), (0, 0, 2)]);
}

#[tokio::test]
async fn dropping_the_service_closes_its_sockets() {
    let (driver, mut client, mut server) = connected().await;
    drop(driver);
    until_reset(&mut client).await;
    until_reset(&mut server).await;
}

#[tokio::test]
async fn a_plain_request_through_the_proxy_reaches_its_server_as_an_ordinary_one() {
    let (listener, port) = listener().await;
    let driver = Alone::new(a_test(&[port])).await;
    let head = "Host: a.test\r\nProxy-Authorization: x\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\n";
    let mut client = driver.send(format!("POST http://a.test:{port}?q HTTP/1.1\r\n{head}hi").as_bytes()).await;
    let mut server = listener.accept().await.unwrap().0;
    let seen = read_head(&mut server).await.unwrap();
    assert_eq!(seen, "POST /?q HTTP/1.1\r\nHost: a.test\r\nContent-Length: 2\r\nConnection: close\r\n\r\n");
    assert_eq!(server.read_u16().await.unwrap().to_be_bytes(), *b"hi");
    server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    assert_eq!(read_head(&mut client).await.unwrap(), "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n");

    for bad in
        ["GET / HTTP/1.1", "CONNECT a.test HTTP/1.1", "CONNECT a..test:1 HTTP/1.1", "GET ftp://a.test/ HTTP/1.1", "\0"]
    {
        let mut client = driver.send(format!("{bad}\r\n\r\n").as_bytes()).await;
        assert!(read_head(&mut client).await.unwrap().starts_with("HTTP/1.1 400"), "{bad}");
    }
}

#[tokio::test]
async fn what_was_sent_before_the_end_reaches_a_server_that_pauses() {
    let (listener, port) = listener().await;
    let driver = Alone::new(a_test(&[port])).await;
    let mut client = driver.connect("a.test", port).await.unwrap();
    let mut server = listener.accept().await.unwrap().0;
    // It fills every buffer on the way, so that the relay is stuck in a write.
    let (mut sent, block) = (0, vec![0; 1 << 16]);
    while let Ok(written) = tokio::time::timeout(Duration::from_millis(200), client.write(&block)).await {
        sent += written.unwrap() as u64;
    }
    client.shutdown().await.unwrap();
    let late = async {
        tokio::time::sleep(Duration::from_millis(2500)).await;
        tokio::io::copy(&mut server, &mut tokio::io::sink()).await.unwrap()
    };
    assert_eq!(tokio::join!(driver.finish(), late).1, sent);
}
