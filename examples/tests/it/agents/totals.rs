//! Each real agent accepts the scripted model, and the Dataset's totals equal what that model billed.

use super::desk::{Agent, Desk, KEY, TASK};

#[test]
#[ignore = "needs the npm agents in PERSISTING_AGENTS"]
fn the_totals_of_each_agent_equal_the_providers() {
    for agent in Agent::ALL {
        let desk = Desk::new();
        let said = desk.work(agent, "bundle", TASK).stdout;
        assert!(String::from_utf8_lossy(&said).contains("Finished fix"), "{agent:?}");
        assert_eq!(desk.changes("bundle")[0]["path"], "calc.py", "{agent:?}");
        assert_eq!(desk.totals(), desk.model.totals(), "{agent:?}");
        let has_key = |value: &axum::http::HeaderValue| value.to_str().is_ok_and(|value| value.ends_with(KEY));
        assert!(desk.model.ledger().iter().all(|entry| entry.headers.values().any(has_key)), "{agent:?}");
    }
}
