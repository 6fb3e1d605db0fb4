//! A policy file. Approvals are bound to its digest, so that must not move.

use pvisor_core::policy::Policy;

use super::{Set, assert_holds};

pub(super) fn write(site: &Set) {
    site.write("set/policy.toml", include_str!("policy.toml"));
    let policy = Policy::from_file(site.at("set/policy.toml")).unwrap();
    site.write("set/policy.json", format!("{:#}\n", serde_json::json!(policy)));
    site.write("set/policy.digest", format!("{}\n", policy.digest().unwrap()));
}

pub(super) async fn a_policy_file_keeps_its_digest(set: Set) {
    let policy = Policy::from_file(set.at("policy.toml")).unwrap();
    assert_holds(&serde_json::json!(policy), &set.json("policy.json"));
    assert_eq!(serde_json::from_value::<Policy>(set.json("policy.json")).unwrap(), policy);
    assert_eq!(policy.digest().unwrap().to_string(), set.read("policy.digest").trim());
}
