//! Rules that change, and how far they may.

use std::{sync::Arc, time::Duration};

use bundle::Outcome;
use pvisor_core::{
    Run,
    driver::{Context, HostLoopback, NetDriver},
    policy::{Limits, Policy},
};
use pvisor_overlaynet::{Control, Error, NetworkPolicy, OverlayNet, PolicyChanged};
use tokio::net::TcpStream;

use crate::support::*;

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

async fn is_refused(control: &Control, wider: NetworkPolicy) -> bool {
    let before = control.policy();
    matches!(control.update(|_| Ok(wider)).await, Err(Error::Widens { .. })) && control.policy() == before
}

#[tokio::test]
async fn a_run_that_starts_closed_opens_as_far_as_its_policy_states_and_no_further() {
    let (port, other) = (echo_server().await, echo_server().await);
    let stated = a_test(&[port]).max_total_bytes(1000);
    let closed = OverlayNet::new(NetworkPolicy::deny_all());
    let inside = Inside::of(closed, |run| run.policy(Policy::new().network(stated.clone()))).await;
    inside.control.update(|_| Ok(stated.clone())).await.unwrap();
    assert!(inside.bash(&format!(": </dev/tcp/a.test/{port}")).await.ok);

    let with = || stated.clone();
    for wider in [with().forward(other).unwrap(), with().expose(other, 0).unwrap(), with().max_total_bytes(1001)] {
        assert!(is_refused(&inside.control, wider).await);
    }
    assert!(!inside.bash(&format!(": </dev/tcp/127.0.0.1/{other}")).await.ok);
    let changes = inside.attempt.finish(Outcome::Succeeded).await.unwrap().records::<PolicyChanged>().unwrap();
    assert_eq!(Vec::from_iter(changes.iter().map(|change| &change.policy)), [&stated]);
}

#[tokio::test]
async fn a_fork_and_a_delegate_stay_within_the_network_that_they_inherit() {
    let (folder, parent) = (tempfile::tempdir().unwrap(), Inside::new(allowing(&["a.test"])).await);
    let delegate = Run::delegate(&parent.attempt, folder.path().join("delegate"));
    let check = async |run: Run| {
        let driver = OverlayNet::new(NetworkPolicy::deny_all());
        let (control, attempt) = (driver.control(), run.network(driver).start().await.unwrap());
        control.update(|policy| policy.allow("a.test:443")).await.unwrap();
        assert!(is_refused(&control, allowing(&["*.test"])).await);
        attempt.finish(Outcome::Succeeded).await.unwrap();
    };
    check(delegate).await;
    let bundle = parent.attempt.finish(Outcome::Succeeded).await.unwrap();
    check(Run::fork(&bundle, folder.path().join("fork")).unwrap()).await;
}

#[tokio::test]
async fn a_change_while_no_boundary_runs_is_held_to_the_ceiling_and_recorded() {
    let ((recorder, _folder), driver) = (recorder(), OverlayNet::new(NetworkPolicy::deny_all()));
    let (control, context) = (driver.control(), Context::new(recorder.clone()).network_ceiling(allowing(&["a.test"])));
    let attach = || driver.attach(context.clone(), Arc::new(HostLoopback::new()));
    control.update(|policy| policy.allow("b.test")).await.unwrap();
    assert!(matches!(attach().await.err().unwrap().downcast_ref(), Some(Error::Widens { .. })));

    for policy in [allowing(&["a.test:80"]), allowing(&["a.test:443"])] {
        control.update(|_| Ok(policy)).await.unwrap();
        attach().await.unwrap().service().stop().await.unwrap();
        assert!(is_refused(&control, allowing(&["b.test"])).await);
    }
    attach().await.unwrap().service().stop().await.unwrap();
    let changes = recorder.seal(Outcome::Succeeded).unwrap().records::<PolicyChanged>().unwrap();
    let changes = Vec::from_iter(changes.into_iter().map(|change| change.policy));
    assert_eq!(changes, [allowing(&["a.test:80"]), allowing(&["a.test:443"])]);
}

#[tokio::test]
async fn the_ceiling_is_recorded_and_a_retry_inherits_it() {
    let (folder, stated) = (tempfile::tempdir().unwrap(), allowing(&["a.test"]));
    let mut run = Run::builder(folder.path().join("first")).policy(Policy::new().network(stated.clone()));
    for next in ["second", "third"] {
        let driver = OverlayNet::new(NetworkPolicy::deny_all());
        let (control, attempt) = (driver.control(), run.network(driver).start().await.unwrap());
        let delegate = Run::delegate(&attempt, folder.path().join("delegate"));
        assert!(delegate.network(OverlayNet::new(stated.clone())).start().await.is_err());
        control.update(|_| Ok(stated.clone())).await.unwrap();
        assert!(is_refused(&control, allowing(&["b.test"])).await);
        let bundle = attempt.finish(Outcome::Interrupted).await.unwrap();
        let policy = Policy::from_bundle(&bundle).unwrap();
        assert_eq!(policy.get_network(), Some(&NetworkPolicy::deny_all()));
        assert_eq!(policy.get_network_ceiling(), Some(&stated));
        run = Run::retry(&bundle, folder.path().join(next)).unwrap();
    }
    let attempt = run.network(OverlayNet::new(stated)).start().await.unwrap();
    let policy = Policy::from_bundle(&attempt.finish(Outcome::Succeeded).await.unwrap()).unwrap();
    assert_eq!(pvisor_core::serde_json::json!(policy).get("network_ceiling"), None);
}

#[tokio::test]
async fn no_port_is_exposed_after_a_limit_has_ended_the_run() {
    let brief = Policy::new().limits(Limits::new().time(Duration::from_millis(50)));
    let inside = Inside::of(OverlayNet::new(NetworkPolicy::deny_all()), |run| run.policy(brief)).await;
    inside.attempt.ended().await;
    assert!(matches!(inside.control.update(|policy| policy.expose(8080, 0)).await, Err(Error::Ended)));
    assert_eq!(inside.control.exposed(8080), None);
}
