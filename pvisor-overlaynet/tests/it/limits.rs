//! Limits and floods.

use std::time::{Duration, Instant};

use pvisor_overlaynet::{NetworkPolicy, OverlayNet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn fountain() -> u16 {
    server(|mut client| async move {
        loop {
            client.write_all(&[0; 65536]).await?;
        }
    })
    .await
}

#[tokio::test]
async fn no_more_than_the_total_crosses_and_then_everything_is_closed() {
    let (port, quiet) = (fountain().await, echo_server().await);
    let driver = Alone::new(a_test(&[port, quiet]).max_total_bytes(3_000_001)).await;
    let mut idle = driver.connect("a.test", quiet).await.unwrap();
    let read = until_reset(&mut driver.connect("a.test", port).await.unwrap()).await;
    assert!(read.len() <= 3_000_001);
    until_reset(&mut idle).await;
    assert!(driver.connect("a.test", quiet).await.unwrap_err().contains("limit of 3000001 bytes in total"));
    let effects = driver.finish().await;
    assert_eq!(effects.iter().map(|e| e.connection.as_ref().unwrap().bytes_received).sum::<u64>(), 3_000_001);
    assert_eq!(effects[0].detail["ended"], "limit of 3000001 bytes in total");
}

#[tokio::test]
async fn connections_share_the_bandwidth() {
    let port = fountain().await;
    let driver = Alone::new(a_test(&[port]).max_bytes_per_second(1_000_000)).await;
    let start = Instant::now();
    let download =
        async || driver.connect("a.test", port).await.unwrap().read_exact(&mut vec![0; 250_000]).await.unwrap();
    in_time(futures::future::join(download(), download())).await;
    assert!(start.elapsed() >= Duration::from_millis(440), "{:?}", start.elapsed());
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_denied_until_one_closes() {
    let port = echo_server().await;
    let mut driver = Alone::new(a_test(&[port]).max_open_connections(2)).await;
    let (first, _second) =
        (driver.connect("a.test", port).await.unwrap(), driver.connect("a.test", port).await.unwrap());
    driver.connect("a.test", port).await.unwrap_err();
    assert_eq!(lines(&[driver.next_effect().await]), [format!("denied a.test:{port} (limit of 2 open connections)")]);
    drop(first);
    for _ in 0..50 {
        echo(&mut driver.connect("a.test", port).await.unwrap(), b"!").await.unwrap();
    }
}

#[tokio::test]
async fn a_flood_of_denials_is_counted() {
    let driver = Alone::new(NetworkPolicy::deny_all()).await;
    for _ in 0..500 {
        driver.connect("a.test", 443).await.unwrap_err();
    }
    let effects = driver.finish().await;
    assert!(effects.len() < 20, "{}", effects.len());
    assert_eq!(effects.iter().map(|effect| effect.connection.as_ref().unwrap().count).sum::<u64>(), 500);
}

#[tokio::test]
async fn the_driver_conforms() {
    pvisor_core::conformance::net_driver(|| OverlayNet::new(a_test(&[443]))).await;
}
