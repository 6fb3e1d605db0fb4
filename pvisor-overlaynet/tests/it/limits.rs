//! Limits, floods, and rules that change.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use pvisor_core::driver::{Context, HostLoopback, NetDriver};
use pvisor_overlaynet::{Error, NetworkPolicy, OverlayNet, PolicyChanged};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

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
async fn revoking_a_rule_closes_its_connections_and_no_others() {
    let (port, other) = (echo_server().await, echo_server().await);
    let mut driver = Alone::new(a_test(&[other])).await;
    let mut kept = driver.connect("a.test", other).await.unwrap();
    driver.control.update(|policy| policy.allow(format!("a.test:{port}"))).await.unwrap();
    let mut revoked = driver.connect("a.test", port).await.unwrap();
    echo(&mut revoked, b"!").await.unwrap();

    driver.control.update(|policy| policy.revoke(format!("a.test:{port}"))).await.unwrap();
    until_reset(&mut revoked).await;
    assert_eq!(driver.next_effect().await.detail["ended"], "default deny");
    driver.connect("a.test", port).await.unwrap_err();
    echo(&mut kept, b"!").await.unwrap();

    assert!(matches!(driver.control.update(|policy| policy.deny("a..test")).await, Err(Error::Rule(_))));
    driver.control.update(|policy| policy.deny("127.0.0.0/8")).await.unwrap();
    until_reset(&mut kept).await;
    let last = driver.control.policy();
    let changes = driver.seal().await.0.records::<PolicyChanged>().unwrap();
    assert_eq!((changes.len(), &changes[2].policy), (3, &last));
}

#[tokio::test]
async fn a_port_is_exposed_and_withdrawn_while_the_driver_runs() {
    let (inside, (_taken, taken)) = (echo_server().await, listener().await);
    let mut driver = Alone::new(NetworkPolicy::deny_all()).await;
    let refused = driver.control.update(|policy| policy.expose(inside, taken)).await;
    assert!(matches!(refused, Err(Error::Expose { .. })) && driver.control.policy().is_closed());

    driver.control.update(|policy| policy.expose(inside, 0)).await.unwrap();
    let mut client = TcpStream::connect(driver.control.exposed(inside).unwrap()).await.unwrap();
    echo(&mut client, b"!").await.unwrap();
    driver.control.update(|policy| Ok(policy.unexpose(inside))).await.unwrap();
    until_reset(&mut client).await;
    assert_eq!((driver.control.exposed(inside), driver.next_effect().await.action.as_str()), (None, "accept"));
}

#[tokio::test]
async fn a_driver_serves_one_boundary_at_a_time_and_keeps_its_exposed_port() {
    let (inside, (recorder, _folder)) = (echo_server().await, recorder());
    let driver = OverlayNet::new(NetworkPolicy::deny_all().expose(inside, 0).unwrap());
    let attach = || driver.attach(Context::new(recorder.clone()), Arc::new(HostLoopback::new()));
    let first = attach().await.unwrap();
    let address = driver.control().exposed(inside).unwrap();
    assert!(matches!(attach().await.err().unwrap().downcast_ref(), Some(Error::InUse)));
    first.service().stop().await.unwrap();
    let _second = attach().await.unwrap();
    echo(&mut TcpStream::connect(address).await.unwrap(), b"!").await.unwrap();
}

#[tokio::test]
async fn the_driver_conforms() {
    pvisor_core::conformance::net_driver(|| OverlayNet::new(a_test(&[443]))).await;
}
