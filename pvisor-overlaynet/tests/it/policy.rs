//! The pure policy. Nothing here connects.

use pvisor_core::policy::{NetworkDecision, NetworkPolicy, NetworkRule};
use serde_json::json;

use crate::support::{LOOPBACK, allowing};

fn allows(policy: &NetworkPolicy, host: &str, port: u16) -> bool {
    policy.decide(&host.parse().unwrap(), port).is_allowed()
}

fn dials(policy: &NetworkPolicy, name: &str, address: &str) -> bool {
    policy.decide_answer(&name.parse().unwrap(), address.parse().unwrap(), 443).is_allowed()
}

#[test]
fn rules_match_by_host_wildcard_address_block_and_port() {
    let cases = [
        ("a.test", "a.test", 1, true),
        ("a.test", "b.a.test", 1, false),
        ("a.test:443", "a.test", 80, false),
        ("a.test:80-82", "a.test", 82, true),
        ("a.test:80-82", "a.test", 83, false),
        ("*.a.test", "c.b.a.test", 1, true),
        ("*.a.test", "a.test", 1, false),
        ("*.a.test", "nota.test", 1, false),
        ("*:443", "a.test", 443, true),
        ("*:443", "192.0.2.1", 443, true),
        ("192.0.2.0/24:443", "192.0.2.255", 443, true),
        ("192.0.2.0/24", "192.0.3.0", 443, false),
        ("192.0.2.0/24", "a.test", 443, false),
        ("[2001:db8::/32]:443", "2001:db8::1", 443, true),
        ("2001:db8::/32:443", "2001:db8::1", 80, false),
        ("2001:db8::1", "[2001:DB8:0::1]", 80, true),
        ("localhost:80", "::1", 80, true),
        ("localhost:80", "127.0.0.2", 80, false),
        ("127.0.0.1:80", "localhost", 80, true),
        ("A.Test.", "a.TEST", 1, true),
        ("bücher.test", "xn--bcher-kva.test.", 1, true),
        ("*.xn--bcher-kva.test", "www.BÜCHER。test", 1, true),
        ("192.0.2.1", "::ffff:192.0.2.1", 1, true),
        ("::ffff:192.0.2.0/120", "192.0.2.9", 1, true),
    ];
    for (rule, host, port, expected) in cases {
        assert_eq!(allows(&allowing(&[rule]), host, port), expected, "{rule} for {host} {port}");
    }
    assert_eq!(NetworkPolicy::deny_all().decide(&"a.test".parse().unwrap(), 443), NetworkDecision::Unlisted);
}

#[test]
fn deny_wins_over_rules_pins_and_forwards() {
    let policy = allowing(&["*", "10.0.0.0/8"]).resolve("a.test", "10.0.0.1".parse().unwrap()).unwrap();
    let policy = policy.forward(80).unwrap().deny("10.0.0.1").unwrap().deny("*:80").unwrap().deny("192.0.2.1").unwrap();
    assert!(dials(&policy, "b.test", "10.0.0.2"));
    assert!(!dials(&policy, "a.test", "10.0.0.1") && !allows(&policy, "127.0.0.1", 80));
    for disguised in ["::ffff:192.0.2.1", "64:ff9b::c000:201", "2002:c000:201::1"] {
        assert!(!dials(&policy, "b.test", disguised), "{disguised}");
    }
}

#[test]
fn an_answer_that_is_not_public_needs_a_rule_or_a_pin_that_names_it() {
    let wide = allowing(&["*", "a.test", "0.0.0.0/0", "::/0"]);
    assert!(dials(&wide, "a.test", "192.0.2.1") && dials(&wide, "a.test", "64:ff9b::c000:201"));
    let v4 =
        ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.31.0.1", "192.168.0.1", "100.64.0.1", "169.254.1.1", "224.0.0.1"];
    for address in v4.into_iter().chain(["::1", "::", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1"]) {
        assert!(!dials(&wide, "a.test", address) && !allows(&wide, address, 443), "{address}");
        assert!(dials(&wide.clone().allow(address).unwrap(), "a.test", address), "{address}");
        let pinned = wide.clone().resolve("A.test.", address.parse().unwrap()).unwrap();
        assert!(dials(&pinned, "a.test", address) && !dials(&pinned, "b.test", address), "{address}");
    }
    assert!(!dials(&allowing(&["a.test", "10.0.0.0/8:80"]), "a.test", "10.0.0.1"));
    assert!(!dials(&NetworkPolicy::deny_all().resolve("a.test", LOOPBACK).unwrap(), "a.test", "127.0.0.1"));
}

#[test]
fn a_bad_rule_is_refused_with_its_position() {
    let cases = [
        ("", 1, "expected a name"),
        (":443", 1, "expected a name"),
        ("a.test:", 8, "port"),
        ("a.test:0", 8, "port"),
        ("a.test:+1", 8, "port"),
        ("bücher.test:65536", 13, "port"),
        ("a.test:80-x", 11, "port"),
        ("a.test:90-80", 8, "backwards"),
        ("https://a.test", 1, "scheme"),
        ("a.test/path", 7, "path"),
        ("a.test:443/path", 8, "port"),
        ("a.*.test", 3, "wildcard"),
        ("*a.test", 1, "wildcard"),
        ("*.10.0.0.1", 1, "CIDR"),
        (".a.test", 1, "`*.name`"),
        ("a..test", 3, "two dots"),
        ("a.test,b.test", 7, "character"),
        ("a.test b.test", 7, "character"),
        ("10.0.0.256", 1, "four numbers"),
        ("127.1", 1, "four numbers"),
        ("0x7f000001", 1, "four numbers"),
        ("10.0.0.0/33", 10, "prefix"),
        ("10.0.0.1/8", 1, "bits set"),
        ("[::1:80", 1, "never closed"),
    ];
    for (rule, position, cause) in cases {
        let error = rule.parse::<NetworkRule>().expect_err(rule);
        assert_eq!((error.text(), error.position()), (rule, position), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(allowing(&["*.test"]).revoke("a.test").is_err(), "it would stay allowed");
    assert!(NetworkPolicy::deny_all().forward(0).is_err());
    assert!(NetworkPolicy::deny_all().resolve("127.0.0.1", LOOPBACK).is_err());
}

#[test]
fn a_policy_is_stored_as_it_is_written_and_checked_when_read() {
    let policy = allowing(&["A.test:443"]).deny("b.test").unwrap().resolve("a.test", LOOPBACK).unwrap();
    let policy = policy.forward(5432).unwrap().expose(3000, 0).unwrap().max_total_bytes(9);
    let stored = json!({
        "allow": ["a.test:443"], "deny": ["b.test"], "resolve": {"a.test": ["127.0.0.1"]}, "forward": [5432],
        "expose": [{"inside_port": 3000, "host_port": 0}], "limits": {"total_bytes": 9},
    });
    assert_eq!(serde_json::to_value(&policy).unwrap(), stored);
    assert_eq!(serde_json::from_value::<NetworkPolicy>(stored).unwrap(), policy);
    for bad in [
        json!({"never": []}),
        json!({"allow": ["a..b"]}),
        json!({"forward": [0]}),
        json!({"resolve": {"a b": ["::1"]}}),
    ] {
        assert!(serde_json::from_value::<NetworkPolicy>(bad.clone()).is_err(), "{bad}");
    }
}

#[test]
fn a_narrower_policy_is_within_a_wider_one_and_not_the_reverse() {
    let base = || allowing(&["*.a.test:443"]);
    let pairs = [
        (NetworkPolicy::deny_all(), base().deny("b.a.test").unwrap().max_total_bytes(1)),
        (allowing(&["b.a.test:443"]), base().deny("c.a.test").unwrap()),
        (base().deny("10.0.0.0/8").unwrap(), base()),
        (base().max_open_connections(1), base().max_open_connections(2)),
        (base(), base().forward(80).unwrap()),
        (base(), base().expose(80, 0).unwrap()),
        (allowing(&["10.1.0.0/16:80"]), allowing(&["10.0.0.0/8"])),
    ];
    for (narrow, wide) in pairs {
        assert!(narrow.is_within(&wide) && !wide.is_within(&narrow), "{narrow:?} {wide:?}");
    }
    assert!(!allowing(&["10.0.0.1"]).is_within(&allowing(&["*", "0.0.0.0/0"])));
    assert!(!base().resolve("b.a.test", LOOPBACK).unwrap().is_within(&base()));
    assert!(base().deny("*").unwrap().is_closed() && !NetworkPolicy::deny_all().expose(80, 0).unwrap().is_closed());
}
