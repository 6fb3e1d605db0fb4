//! The policy that a finished Run needed.

use bundle::{Connection, Dimension, Effect, EffectState};
use pvisor_overlaynet::Suggestion;

use crate::support::*;

fn reached(host: &str, rule: &str, address: &str) -> Effect {
    let mut effect = Effect::new(Dimension::Network, "connect", host, EffectState::Performed);
    effect.connection = Some(Connection::new(host, Some(443), true, rule));
    effect.with("address", address)
}

#[tokio::test]
async fn the_suggestion_allows_what_was_reached_and_no_more() {
    let (port, forwarded, (_held, closed)) = (echo_server().await, echo_server().await, closed_port());
    let policy = allowing(&["*.test", "127.0.0.0/8"]).deny("c.test").unwrap().forward(forwarded).unwrap();
    let driver = Alone::new(policy).await;
    for (host, port) in [("b.test", port), ("a.test", port), ("A.test", port), ("localhost", forwarded)] {
        driver.connect(host, port).await.unwrap();
    }
    for (host, port) in [("c.test", 81), ("c.test", 80), ("c.test", 83), ("a.test", closed)] {
        driver.connect(host, port).await.unwrap_err();
    }
    let suggestion = Suggestion::from_bundle(&driver.seal().await.0).unwrap();
    let allowed =
        format!("allow a.test:{port}\nallow b.test:{port}\nresolve a.test=127.0.0.1\nresolve b.test=127.0.0.1");
    let refused = "# refused: c.test:80-81\n# refused: c.test:83";
    assert_eq!(suggestion.to_string(), format!("{allowed}\nforward {forwarded}\n{refused}\n"));

    let again = Alone::new(suggestion.policy().clone()).await;
    echo(&mut again.connect("b.test", port).await.unwrap(), b"!").await.unwrap();
    again.connect("d.test", port).await.unwrap_err();
}

#[test]
fn the_suggestion_keeps_a_pin_to_a_public_address() {
    let [a, b] = ["a.test", "b.test"].map(|host| reached(host, "allow *", "11.1.1.1"));
    let suggestion = Suggestion::from_effects(&[a, b.with("pinned", true)]).unwrap();
    assert_eq!(suggestion.to_string(), "allow a.test:443\nallow b.test:443\nresolve b.test=11.1.1.1\n");
}

#[test]
fn the_suggestion_names_the_loopback_address_that_answered() {
    let suggestion = Suggestion::from_effects(&[reached("127.0.0.1", "allow localhost", "::1")]).unwrap();
    assert_eq!(suggestion.to_string(), "allow [::1]:443\n");
}
