//! Laws of rule matching, on seeded random policies. Nothing here connects.

use std::net::{IpAddr, Ipv4Addr};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use pvisor_core::policy::{Host, NetworkPolicy, NetworkRule};

const NAMES: &[&str] = &["a.test", "b.a.test", "c.b.a.test", "ba.test", "bücher.test", "localhost"];
const ADDRESSES: &[&str] = &[
    "127.0.0.1",
    "127.0.0.2",
    "::1",
    "10.0.0.1",
    "10.1.0.1",
    "11.0.0.1",
    "192.0.2.1",
    "fd00::1",
    "2001:db8::1",
    "64:ff9b::a00:1",
    "64:ff9b::c000:201",
];
const GROUPS: &[&str] = &[
    "*",
    "*.test",
    "*.a.test",
    "*.b.a.test",
    "0.0.0.0/0",
    "10.0.0.0/7",
    "10.0.0.0/8",
    "10.0.0.0/16",
    "127.0.0.0/8",
    "[::/0]",
    "[fc00::/7]",
    "[64:ff9b::/96]",
];

fn rule() -> impl Strategy<Value = String> {
    let address = select(ADDRESSES).prop_map(|a| if a.contains(':') { format!("[{a}]") } else { a.to_owned() });
    let hosts = prop_oneof![select(NAMES).prop_map(String::from), address, select(GROUPS).prop_map(String::from)];
    (hosts, select(&["", "", ":1", ":2", ":1-2", ":2-3"][..])).prop_map(|(hosts, ports)| hosts + ports)
}

fn policy() -> impl Strategy<Value = NetworkPolicy> {
    let pins = vec((select(&NAMES[..2]), select(ADDRESSES)), 0..2);
    (vec(rule(), 0..4), vec(rule(), 0..2), pins, vec(1..3u16, 0..2)).prop_map(|(allow, deny, pins, forwards)| {
        let policy = allow.iter().try_fold(NetworkPolicy::deny_all(), NetworkPolicy::allow).unwrap();
        let policy = deny.iter().try_fold(policy, NetworkPolicy::deny).unwrap();
        let policy = forwards.into_iter().try_fold(policy, NetworkPolicy::forward).unwrap();
        pins.iter().fold(policy, |policy, (name, address)| policy.resolve(name, address.parse().unwrap()).unwrap())
    })
}

/// Every host, address and port that the driver could end up dialling under `policy`.
fn reach(policy: &NetworkPolicy) -> Vec<(Host, IpAddr, u16)> {
    let answers: Vec<IpAddr> = ADDRESSES.iter().map(|address| address.parse().unwrap()).collect();
    let mut reached = Vec::new();
    for host in NAMES.iter().chain(ADDRESSES).map(|host| host.parse::<Host>().unwrap()) {
        let addresses = match (host.address(), policy.pinned(&host)) {
            (Some(address), _) => vec![address],
            _ if host.name() == Some("localhost") => vec![answers[0], answers[2]],
            (None, []) => answers.clone(),
            (None, pinned) => pinned.to_vec(),
        };
        for (address, port) in addresses.into_iter().flat_map(|address| (1..=4).map(move |port| (address, port))) {
            if policy.decide(&host, port).is_allowed() && policy.decide_answer(&host, address, port).is_allowed() {
                reached.push((host.clone(), address, port));
            }
        }
    }
    reached
}

fn is_subset(narrow: &NetworkPolicy, wide: &NetworkPolicy) -> bool {
    let wide = reach(wide);
    reach(narrow).iter().all(|reached| wide.contains(reached))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_that_a_deny_rule_matches_is_reached(policy in policy(), denied in rule()) {
        let (narrowed, rule) = (policy.clone().deny(&denied).unwrap(), denied.parse::<NetworkRule>().unwrap());
        for (host, address, port) in reach(&narrowed) {
            prop_assert!(!rule.matches(&host, port) || host.name() == Some("localhost"));
            prop_assert!(!rule.matches(&address.into(), port));
        }
        prop_assert!(narrowed.is_within(&policy) && is_subset(&narrowed, &policy));
    }

    #[test]
    fn an_allow_rule_takes_nothing_away(policy in policy(), allowed in rule()) {
        let widened = policy.clone().allow(allowed).unwrap();
        prop_assert!(policy.is_within(&widened) && is_subset(&policy, &widened));
        prop_assert!(!policy.is_closed() || reach(&policy).is_empty());
    }

    #[test]
    fn is_within_never_passes_a_policy_that_reaches_more(wide in policy(), rules in vec(rule(), 20), other in policy()) {
        let one_more = rules.iter().map(|rule| wide.clone().allow(rule).unwrap());
        let only = rules.iter().map(|rule| NetworkPolicy::deny_all().allow(rule).unwrap());
        for narrow in one_more.chain(only).chain([other]).filter(|narrow| narrow.is_within(&wide)) {
            prop_assert!(is_subset(&narrow, &wide), "{narrow:?}");
        }
    }

    #[test]
    fn spelling_changes_no_decision(policy in policy(), name in select(NAMES), address in select(&ADDRESSES[3..7]), port in 1..4u16) {
        let decide = |host: &str| policy.decide(&host.parse().unwrap(), port);
        for spelling in [name.to_uppercase(), format!("{name}."), name.replace("bücher", "xn--bcher-kva"), name.replace('a', "ａ")] {
            prop_assert_eq!(decide(&spelling), decide(name));
        }
        prop_assert_eq!(decide(&format!("::ffff:{address}")), decide(address));
    }

    #[test]
    fn a_block_matches_the_addresses_that_share_its_prefix(bits: u32, length in 0..=32u32, flipped in 0..32u32) {
        let mask = u32::MAX.checked_shl(32 - length).unwrap_or(0);
        let rule: NetworkRule = format!("{}/{length}", Ipv4Addr::from(bits & mask)).parse().unwrap();
        let address = IpAddr::from(Ipv4Addr::from(bits ^ (1 << flipped)));
        prop_assert_eq!(rule.matches(&address.into(), 1), flipped < 32 - length);
    }

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_name(parent in vec("[ab]{1,2}", 1..3), name in vec("[ab]{1,2}", 1..4)) {
        let rule: NetworkRule = format!("*.{}", parent.join(".")).parse().unwrap();
        let expected = name.len() > parent.len() && name.ends_with(&parent);
        prop_assert_eq!(rule.matches(&name.join(".").parse().unwrap(), 1), expected);
    }

    #[test]
    fn any_text_is_a_rule_that_prints_as_itself_or_an_error_that_points_into_it(
        text in prop_oneof![rule(), r"[aü1f*.:/\[\] -]{0,12}", any::<String>()],
    ) {
        match text.parse::<NetworkRule>() {
            Ok(rule) => prop_assert_eq!(rule.to_string().parse(), Ok(rule)),
            Err(error) => prop_assert!((1..=text.chars().count() + 1).contains(&error.position())),
        }
    }
}
