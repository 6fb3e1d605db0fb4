//! The driver in a real boundary, with bash's own sockets as the client.

use bundle::{Dimension, Level, Outcome};
use pvisor_overlaynet::{Interception, NetworkPolicy, OverlayNet};
use tokio::io::AsyncReadExt;

use crate::support::*;

fn ping(host: &str, port: u16) -> String {
    format!("exec 3<>/dev/tcp/{host}/{port} && echo ping >&3 && read -r reply <&3 && echo $reply")
}

#[tokio::test]
async fn a_command_learns_the_host_port_and_rule_of_each_connection_and_denial() {
    let port = echo_server().await;
    let inside = Inside::new(allowing(&[&format!("*.test:{port}"), "127.0.0.1"]).deny("b.test").unwrap()).await;
    let mut live = inside.attempt.effects();
    let ran = inside.bash(&ping("a.test", port)).await;
    assert_eq!(
        (ran.text.as_str(), lines(&ran.effects)),
        ("ping\n", vec![format!("performed a.test:{port} (allow *.test:{port})")])
    );
    let connection = ran.effects[0].connection.as_ref().unwrap();
    assert_eq!((connection.bytes_sent, connection.bytes_received), (5, 5));
    while in_time(live.recv()).await.unwrap() != ran.effects[0] {}

    for (host, port, rule) in [("b.test", port, "deny b.test"), ("c.test", port - 1, "default deny")] {
        let ran = inside.bash(&ping(host, port)).await;
        assert!(!ran.ok && ran.text.contains("connect: Connection refused"), "{ran:?}");
        assert!(
            !ran.effects.is_empty()
                && lines(&ran.effects).iter().all(|l| *l == format!("denied {host}:{port} ({rule})")),
            "{ran:?}"
        );
        assert_eq!(ran.effects[0].tool_call_id.as_deref(), Some("call_1"));
        assert!(ran.effects[0].command.as_ref().unwrap().contains(host));
    }
    assert_eq!(inside.resolver.asked(), ["a.test"]);
    let bundle = inside.attempt.finish(Outcome::Succeeded).await.unwrap();
    let claim = bundle.evidence().get(Dimension::Network).unwrap();
    assert!(claim.level == Level::Enforced && claim.mechanism.contains("transparent"), "{claim:?}");
}

#[tokio::test]
async fn a_port_of_the_hosts_loopback_is_reachable_only_once_it_is_named() {
    let port = echo_server().await;
    for interception in [Interception::Transparent, Interception::Listeners] {
        let inside = Inside::of(OverlayNet::new(NetworkPolicy::deny_all()).interception(interception), |run| run).await;
        let named = [
            (NetworkPolicy::deny_all().forward(port).unwrap(), "localhost"),
            (allowing(&[&format!("localhost:{port}")]), "127.0.0.1"),
            (allowing(&[&format!("127.0.0.1:{port}")]), "localhost"),
            (a_test(&[port]), "a.test"),
        ];
        for (policy, host) in named {
            inside.control.update(|_| Ok(NetworkPolicy::deny_all())).await.unwrap();
            let ran = inside.bash(&ping(host, port)).await;
            assert!(!ran.ok && (interception == Interception::Listeners || !ran.effects.is_empty()), "{ran:?}");
            inside.control.update(|_| Ok(policy)).await.unwrap();
            assert_eq!(inside.bash(&ping(host, port)).await.text, "ping\n", "{interception:?} {host}");
        }
        assert!(!inside.bash(&ping("127.0.0.1", port)).await.ok, "a pin opens the name, not the address");
    }
}

#[tokio::test]
async fn connect_fails_inside_when_it_fails_outside() {
    let (_held, port) = closed_port();
    let ran = Inside::new(a_test(&[port])).await.bash(&ping("a.test", port)).await;
    assert!(ran.text.contains("connect: Connection refused"), "{ran:?}");
    assert_eq!(lines(&ran.effects)[0], format!("failed a.test:{port} (allow a.test:{port})"));
}

#[tokio::test]
async fn udp_fails_at_once_and_is_recorded() {
    let (_held, port) = closed_port();
    let ran = Inside::new(a_test(&[port])).await.bash(&format!("echo ping >/dev/udp/a.test/{port}")).await;
    assert!(!ran.ok && ran.text.contains("Operation not permitted"), "{ran:?}");
    assert_eq!(lines(&ran.effects)[0], format!("denied a.test:{port} (UDP is not carried)"));
}

#[tokio::test]
async fn a_lookup_of_a_denied_name_is_recorded_even_if_no_connection_follows() {
    let inside = Inside::new(NetworkPolicy::deny_all()).await;
    let ran = inside.bash("getent hosts secret.b.test").await;
    assert_eq!(lines(&ran.effects)[0], "denied secret.b.test (default deny)");
    assert!(inside.resolver.asked().is_empty());
}

#[tokio::test]
async fn what_a_command_wrote_before_the_attempt_ended_still_arrives() {
    let (listener, port) = listener().await;
    let inside = Inside::new(a_test(&[port]).max_bytes_per_second(50_000)).await;
    assert!(inside.bash(&format!("head -c 50000 /dev/zero >/dev/tcp/a.test/{port}")).await.ok);
    inside.attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(listener.accept().await.unwrap().0.read_to_end(&mut Vec::new()).await.unwrap(), 50_000);
}

#[tokio::test]
async fn an_exposed_port_without_a_server_fails_and_never_loops_back_out() {
    let (_held, port) = closed_port();
    let inside = Inside::new(allowing(&[&format!("localhost:{port}")]).expose(port, 0).unwrap()).await;
    until_reset(&mut tokio::net::TcpStream::connect(inside.control.exposed(port).unwrap()).await.unwrap()).await;
    let bundle = inside.attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(lines(&bundle.records().unwrap()), [format!("failed localhost:{port} (expose {port})")]);
}

#[tokio::test]
async fn a_loopback_address_is_recorded_as_the_client_gave_it_whether_allowed_or_not() {
    let (port, (_held, other)) = (echo_server().await, closed_port());
    let inside = Inside::new(NetworkPolicy::deny_all().forward(port).unwrap()).await;
    let ran = inside.bash(&ping("127.0.0.1", port)).await;
    assert_eq!(lines(&ran.effects), [format!("performed 127.0.0.1:{port} (forward {port})")]);
    let ran = inside.bash(&ping("127.0.0.1", other)).await;
    assert_eq!(lines(&ran.effects), [format!("denied 127.0.0.1:{other} (default deny)")]);
}
