//! Connections under a Run's rules and its governor.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bundle::{Dimension, Outcome};
use pvisor_core::{
    governance::{ActionKind, ActionRequest, Answer, Cause, Decision, Governor, Pulse, Trip},
    policy::{ActionRule, Policy, Verdict},
};
use pvisor_overlaynet::{Interception, OverlayNet, async_trait};
use tokio::{io::AsyncWriteExt, sync::Notify};

use crate::support::*;

/// Notes each connection that it hears of, and gives those that ask the answer that the test has set.
#[derive(Default)]
struct Clerk {
    heard: Mutex<Vec<(String, Verdict, u64)>>,
    answer: Mutex<Option<Answer>>,
    asked: Notify,
}

#[async_trait]
impl Governor for Clerk {
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, bundle::BoxError> {
        let ruling = request.ruling.clone().unwrap();
        if request.action.kind == ActionKind::Connection && request.approval_id.is_none() {
            self.heard.lock().unwrap().push((request.action.name.clone(), ruling.verdict, request.times));
        }
        Ok(match ruling.verdict {
            Verdict::Allow => Decision::new(Answer::Allow, Cause::Rule, ruling.rule),
            Verdict::Never => Decision::new(Answer::Deny, Cause::Rule, ruling.rule),
            Verdict::Ask => {
                let answer = self.answer.lock().unwrap().unwrap_or(Answer::Pending);
                if answer == Answer::Pending && request.approval_id.is_none() {
                    self.asked.notify_one();
                }
                Decision::new(answer, Cause::Approval, "the clerk said so").approval_id("1")
            }
        })
    }

    async fn pulse(&self, _: &Pulse) -> Result<Option<Trip>, bundle::BoxError> {
        Ok(None)
    }
}

/// A server that says hello, and how many clients it has had.
async fn greeter() -> (u16, Arc<AtomicUsize>) {
    let clients = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&clients);
    let port = server(move |mut client| {
        counter.fetch_add(1, Relaxed);
        async move { client.write_all(b"hello\n").await }
    });
    (port.await, clients)
}

fn greet(port: u16) -> String {
    format!("head -1 < /dev/tcp/a.test/{port}")
}

#[tokio::test]
async fn a_connection_is_not_dialled_until_it_is_approved_and_others_do_not_wait() {
    for interception in [Interception::Auto, Interception::Listeners] {
        let ((guarded, clients), (free, _), clerk) = (greeter().await, greeter().await, Arc::new(Clerk::default()));
        let policy = Policy::new().rule(ActionRule::ask(ActionKind::Connection, format!("a.test:{guarded}")));
        let driver = OverlayNet::new(a_test(&[guarded, free])).interception(interception);
        let inside = Inside::of(driver, |run| run.policy(policy).governor(Arc::clone(&clerk))).await;
        for answer in [Answer::Deny, Answer::Allow] {
            *clerk.answer.lock().unwrap() = None;
            let (ran, ()) = tokio::join!(async { inside.bash(&greet(guarded)).await }, async {
                in_time(clerk.asked.notified()).await;
                assert_eq!(inside.bash(&greet(free)).await.text, "hello\n");
                assert_eq!(clients.load(Relaxed), 0);
                *clerk.answer.lock().unwrap() = Some(answer);
            });
            assert_eq!(
                (ran.text == "hello\n", clients.load(Relaxed) == 1),
                (answer == Answer::Allow, answer == Answer::Allow)
            );
            let denied = format!("denied a.test:{guarded} (the clerk said so)");
            assert_eq!(lines(&ran.effects).contains(&denied), answer == Answer::Deny, "{ran:?}");
        }
        let mechanism = &inside.attempt.evidence().get(Dimension::Network).unwrap().mechanism;
        assert!(mechanism.contains("decided before it is dialled"), "{mechanism}");
    }
}

#[tokio::test]
async fn rules_hold_without_a_governor() {
    let ((banned, clients), (free, _)) = (greeter().await, greeter().await);
    let policy =
        Policy::new().rule(ActionRule::never(ActionKind::Connection, format!("*:{banned}")).id("not that one"));
    let inside = Inside::of(OverlayNet::new(a_test(&[banned, free])), |run| run.policy(policy)).await;
    assert_eq!(inside.bash(&greet(free)).await.text, "hello\n");
    let ran = inside.bash(&greet(banned)).await;
    assert!(lines(&ran.effects).contains(&format!("denied a.test:{banned} (not that one)")), "{ran:?}");
    assert_eq!((ran.ok, clients.load(Relaxed)), (false, 0));
}

#[tokio::test]
async fn a_rule_for_a_loopback_address_holds_on_a_forwarded_port() {
    let (port, clients) = greeter().await;
    let policy = Policy::new().rule(ActionRule::never(ActionKind::Connection, format!("127.0.0.1:{port}")));
    let driver = OverlayNet::new(allowing(&[]).forward(port).unwrap());
    let inside = Inside::of(driver, |run| run.policy(policy)).await;
    for host in ["127.0.0.1", "localhost"] {
        let ran = inside.bash(&format!("head -1 < /dev/tcp/{host}/{port}")).await;
        assert!(!ran.ok && clients.load(Relaxed) == 0 && lines(&ran.effects)[0].starts_with("denied"), "{ran:?}");
    }
}

#[tokio::test]
async fn the_governor_hears_once_of_every_attempt_that_the_bundle_has_as_denied() {
    let ((banned, _), (unlisted, _), clerk) = (greeter().await, greeter().await, Arc::new(Clerk::default()));
    let policy = Policy::new().rule(ActionRule::never(ActionKind::Connection, format!("*:{banned}")));
    let inside =
        Inside::of(OverlayNet::new(a_test(&[banned])), |run| run.policy(policy).governor(Arc::clone(&clerk))).await;
    inside.bash(&format!("for _ in 1 2 3; do {}; {}; done; getent hosts b.test", greet(banned), greet(unlisted))).await;
    let effects = inside.attempt.finish(Outcome::Succeeded).await.unwrap().effects().unwrap();
    let heard = clerk.heard.lock().unwrap();
    for target in [format!("a.test:{banned}"), format!("a.test:{unlisted}"), "b.test".to_owned()] {
        let recorded = effects.iter().filter(|effect| effect.target == target);
        let recorded: u64 = recorded.map(|effect| effect.connection.as_ref().unwrap().count).sum();
        let told = heard.iter().filter(|(name, verdict, _)| (name, *verdict) == (&target, Verdict::Never));
        assert!(
            recorded > 0 && told.map(|(.., times)| times).sum::<u64>() == recorded,
            "{target}: {recorded}, {heard:?}"
        );
    }
}
