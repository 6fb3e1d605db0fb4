//! The host's own proxy, played by a server that connects nowhere.

use pvisor_overlaynet::{Error, OverlayNet, UpstreamProxy};
use tokio::io::AsyncWriteExt;

use crate::support::*;

/// Answers with `status`, and then, in the same segment, with the request that it got.
async fn proxy(status: &'static str) -> UpstreamProxy {
    let port = server(move |mut client| async move {
        let request = read_head(&mut client).await?;
        client.write_all(format!("HTTP/1.1 {status}\r\n\r\n{request}").as_bytes()).await
    });
    UpstreamProxy::new(&format!("http://me:p%40ss@127.0.0.1:{}", port.await)).unwrap().resolves_names()
}

#[tokio::test]
async fn allowed_names_go_through_the_hosts_proxy_with_its_password() {
    let (proxy, direct) = (proxy("200 OK").await.bypass("direct.test").unwrap(), echo_server().await);
    assert!(!format!("{proxy:?}").contains("bWU6cEBzcw"));
    let policy = allowing(&["a.test:443", "direct.test", "127.0.0.1"]);
    let driver = Alone::of(OverlayNet::new(policy).upstream_proxy(proxy)).await;
    let seen = read_head(&mut driver.connect("a.test", 443).await.unwrap()).await.unwrap();
    assert_eq!(
        seen,
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test:443\r\nProxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    );
    assert!(driver.connect("b.test", 443).await.unwrap_err().starts_with("HTTP/1.1 403"));
    for host in ["direct.test", "127.0.0.1"] {
        echo(&mut driver.connect(host, direct).await.unwrap(), b"!").await.unwrap();
    }
    assert_eq!(driver.resolver.asked(), ["direct.test"]);
    let claim = driver.attached.get_claim(bundle::Dimension::Network).unwrap();
    assert!(claim.notes.iter().any(|note| note.contains("are not checked")));
}

#[tokio::test]
async fn a_proxy_that_refuses_is_named_as_the_cause() {
    let mut driver = Alone::of(OverlayNet::new(allowing(&["a.test"])).upstream_proxy(proxy("407 Who").await)).await;
    driver.connect("a.test", 443).await.unwrap_err();
    assert_eq!(driver.next_effect().await.detail["error"], "the upstream proxy: it answered CONNECT with status 407");
}

#[test]
fn a_bad_url_is_refused_without_repeating_its_password() {
    for url in ["socks5://me:secret@proxy.test", "http://me:secret@proxy.test:99999", ""] {
        let error = UpstreamProxy::new(url).unwrap_err();
        assert!(matches!(error, Error::ProxyUrl { .. }) && !error.to_string().contains("secret"), "{error}");
    }
}
