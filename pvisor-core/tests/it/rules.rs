//! Rules on single actions, with no governor behind them.

mod asking;
mod scripts;

use std::time::Duration;

use bundle::{Digest, EffectState};
use pvisor_core::{
    Dimension, Error, Level, Outcome, Run,
    driver::{Attached, BoxError, Context, InnerNetwork, NetDriver, Service, async_trait},
    governance::{Action, ActionKind, Cause, Gate, GovernanceError, Tripwire},
    policy::{ActionRule, Limits, NetworkPolicy, Policy, Rulebook, Verdict},
};
use serde_json::{Value, json};

use crate::fixture::{Plain, Site, works};
use Verdict::{Allow, Ask, Never};

fn policy(rules: impl IntoIterator<Item = ActionRule>) -> Policy {
    rules.into_iter().fold(Policy::new(), Policy::rule)
}

fn verdict(policy: &Policy, action: &Action) -> Verdict {
    Rulebook::new(policy).unwrap().decide(action).verdict
}

fn named(kind: ActionKind, name: &str) -> Action {
    Action::new(kind, name, Value::Null)
}

#[test]
fn never_wins_over_ask_and_ask_over_allow_in_any_order() {
    let rules = [
        ActionRule::allow(ActionKind::Tool, "*"),
        ActionRule::ask(ActionKind::Tool, "db_*"),
        ActionRule::never(ActionKind::Tool, "*_drop"),
    ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let policy = policy(order.map(|at| rules[at].clone()));
        let verdicts = ["search", "db_read", "db_drop"].map(|tool| verdict(&policy, &named(ActionKind::Tool, tool)));
        assert_eq!(verdicts, [Allow, Ask, Never], "{order:?}");
    }
}

#[test]
fn allow_rules_are_an_allow_list_for_their_own_kind_unless_a_default_is_set() {
    let listed = policy([ActionRule::allow(ActionKind::Model, "small-*")]);
    assert_eq!(verdict(&listed, &named(ActionKind::Model, "small-1")), Allow);
    assert_eq!(verdict(&listed, &named(ActionKind::Model, "large-1")), Never);
    assert_eq!(verdict(&listed, &named(ActionKind::Tool, "large-1")), Allow);
    assert_eq!(verdict(&listed.otherwise(ActionKind::Model, Ask), &named(ActionKind::Model, "large-1")), Ask);
    assert_eq!(verdict(&policy([ActionRule::never(ActionKind::Model, "a")]), &named(ActionKind::Model, "b")), Allow);
    assert_eq!(verdict(&Policy::new().otherwise(ActionKind::Command, Never), &named(ActionKind::Command, "ls")), Never);
}

#[test]
fn a_pattern_is_held_against_text_and_not_against_a_path() {
    for (pattern, line) in [
        ("*git push*", "sh -c 'cd a/b\ngit push'"),
        ("rm *..", "rm -r /srv/app/.."),
        ("*/..", "ls a/.."),
        ("git add .", "git add ."),
        ("{,sudo }reboot", "reboot"),
        (r"echo \*", "echo *"),
    ] {
        let policy = policy([ActionRule::never(ActionKind::Command, pattern)]);
        assert_eq!(verdict(&policy, &named(ActionKind::Command, line)), Never, "{pattern}");
        assert_eq!(verdict(&policy, &named(ActionKind::Command, "echo hi")), Allow, "{pattern}");
    }
}

#[test]
fn arguments_in_doubt_match_what_restricts_and_nothing_that_allows() {
    let allowing = policy([ActionRule::allow(ActionKind::Tool, "mail").argument("head.to", ["*@example.com"])]);
    let banning = policy([ActionRule::never(ActionKind::Tool, "mail").argument("head.to", ["*@rival.test"])]);
    for (arguments, expected) in [
        (r#"{"head": {"to": "a@example.com"}}"#, [Allow, Allow]),
        (r#"{"head": {"to": "a@rival.test"}}"#, [Never, Never]),
        (r#"{"head": {"to": ["a@example.com", "b@example.com"]}}"#, [Allow, Allow]),
        (r#"{"head": [{"to": "a@example.com"}, {"to": ["b@rival.test"]}]}"#, [Never, Never]),
        (r#"{"head": {"to": "a@example.com"}, "head.to": "b@rival.test"}"#, [Never, Never]),
        (r#"{"head": {"to": {"address": "a@example.com"}}}"#, [Never, Never]),
        (r#"{"head": {"to": []}}"#, [Never, Allow]),
        ("{}", [Never, Allow]),
        ("", [Never, Allow]),
        (r#"{"head": {"to": "a@exa"#, [Never, Never]),
    ] {
        let action = Action::tool_text("mail", arguments);
        assert_eq!([verdict(&allowing, &action), verdict(&banning, &action)], expected, "{arguments}");
    }
    let sources = policy([ActionRule::allow(ActionKind::Tool, "read").argument("path", ["src/*"])]);
    let read = |path| verdict(&sources, &Action::tool("read", json!({ "path": path })));
    assert_eq!([read("src/a/b.rs"), read("src/../.env")], [Allow, Never]);
}

#[test]
fn numbers_are_compared_however_they_are_spelt() {
    let policy = policy([
        ActionRule::allow(ActionKind::Tool, "pay").argument_at_most("amount", 1000.0),
        ActionRule::ask(ActionKind::Tool, "pay").argument_above("amount", 100.0).argument("currency", ["USD"]),
    ]);
    let pay = |amount: Value, currency| {
        verdict(&policy, &Action::tool("pay", json!({"amount": amount, "currency": currency})))
    };
    let in_dollars = [json!(100), json!(100.5), json!("1e2"), json!(" 101"), json!("NaN"), json!("1,000")];
    assert_eq!(in_dollars.map(|amount| pay(amount, "USD")), [Allow, Ask, Allow, Ask, Ask, Ask]);
    assert_eq!([json!(500), json!(1001), json!("lots")].map(|amount| pay(amount, "EUR")), [Allow, Never, Never]);
}

#[test]
fn connections_match_as_network_rules_and_applies_by_their_strictest_path() {
    let policy = policy([
        ActionRule::ask(ActionKind::Connection, "*.prod.test:443"),
        ActionRule::never(ActionKind::Connection, "localhost:5432"),
        ActionRule::allow(ActionKind::Apply, "src/**"),
        ActionRule::ask(ActionKind::Apply, "*.toml"),
    ]);
    let names = ["DB.prod.test.:443", "db.prod.test:80", "127.0.0.1:5432", "[::1]:5432", "no port"];
    assert_eq!(
        names.map(|name| verdict(&policy, &named(ActionKind::Connection, name))),
        [Ask, Allow, Never, Never, Never]
    );
    let apply = |paths: &[&str]| verdict(&policy, &Action::apply("/work".as_ref(), paths, &[""; 0], Digest::of(b"")));
    assert_eq!(apply(&["src/a/b.rs"]), Allow);
    assert_eq!(apply(&["src/a.rs", "Cargo.toml"]), Ask);
    assert_eq!(apply(&["src/a.rs", "deep/Cargo.toml"]), Never);
    assert_eq!(apply(&[]), Never);
    assert_eq!(["src/../.git/config", "src/./a.rs", "src//a.rs"].map(|path| apply(&[path])), [Never; 3]);
}

#[test]
fn a_rule_that_restricts_applies_holds_however_its_folder_is_spelt() {
    let apply = |rule, path| {
        verdict(&policy([rule]), &Action::apply("/home/work".as_ref(), &[path], &[""; 0], Digest::of(b"")))
    };
    for pattern in ["ci", "c*", "ci/*", "**/ci", "/ci", "/ci/**", "/home/work/ci", "/home/work/ci/**"] {
        let verdicts =
            ["ci/jobs/x.yml", "src/ci.rs"].map(|path| apply(ActionRule::never(ActionKind::Apply, pattern), path));
        assert_eq!(verdicts, [Never, Allow], "{pattern}");
    }
    assert_eq!(apply(ActionRule::ask(ActionKind::Apply, "/srv/data"), "/srv/data/x"), Ask);
    assert_eq!(apply(ActionRule::never(ActionKind::Apply, "**/home"), "x"), Allow, "that is above the workspace");
    for pattern in ["*", "ci", "/ci/**"] {
        assert_eq!(apply(ActionRule::allow(ActionKind::Apply, pattern), "ci/x.yml"), Never, "{pattern}");
    }
}

#[test]
fn a_link_on_the_way_to_a_restricted_path_is_restricted_too() {
    let policy = policy([
        ActionRule::never(ActionKind::Apply, ".github/workflows/**"),
        ActionRule::ask(ActionKind::Apply, "**/deploy/*.sh"),
    ]);
    let apply =
        |path, links: &[&str]| verdict(&policy, &Action::apply("/work".as_ref(), &[path], links, Digest::of(b"")));
    let paths = [".github", ".github/workflows", "app/deploy", ".github/other", "app"];
    assert_eq!(paths.map(|path| apply(path, &[path])), [Never, Never, Ask, Allow, Allow]);
    assert_eq!(paths.map(|path| apply(path, &[])), [Allow; 5]);
}

#[tokio::test]
async fn a_fork_cannot_keep_a_request_open_longer_than_its_parent_would() {
    let (site, asking) = (Site::new(), policy([ActionRule::ask(ActionKind::Tool, "ask")]));
    let [default, hour, day] = [900, 3600, 86_400].map(Duration::from_secs);
    for (parent, expected) in [(asking.clone(), default), (asking.approval_timeout(hour), hour)] {
        let parent = Run::builder(site.bundle()).policy(parent).start().await.unwrap();
        let parent = parent.finish(Outcome::Succeeded).await.unwrap();
        let fork = Run::fork(&parent, site.bundle()).unwrap().policy(Policy::new().approval_timeout(day));
        let fork = fork.start().await.unwrap().finish(Outcome::Succeeded).await.unwrap();
        let ruling =
            Rulebook::new(&Policy::from_bundle(&fork).unwrap()).unwrap().decide(&named(ActionKind::Tool, "ask"));
        assert_eq!((ruling.verdict, ruling.approval_timeout), (Ask, Some(expected)));
    }
}

#[test]
fn an_expired_grant_allows_nothing_and_an_expired_ban_bans_nothing() {
    let end = bundle::Timestamp::now() + std::time::Duration::from_hours(1);
    let rules = [
        ActionRule::allow(ActionKind::Tool, "t"),
        ActionRule::ask(ActionKind::Tool, "t"),
        ActionRule::never(ActionKind::Tool, "t"),
    ];
    for (rule, expected) in rules.into_iter().zip([[Allow, Never], [Ask, Never], [Never, Allow]]) {
        let rulebook = Rulebook::new(&policy([rule.expires(end)]).otherwise(ActionKind::Tool, Allow)).unwrap();
        let at = |now| rulebook.decide_at(&named(ActionKind::Tool, "t"), now).verdict;
        assert_eq!([at(end - std::time::Duration::from_millis(1)), at(end)], expected);
    }
}

#[test]
fn a_rule_that_could_never_work_is_an_error() {
    for (rule, cause) in [
        (ActionRule::never(ActionKind::Tool, "a{"), "unclosed"),
        (ActionRule::never(ActionKind::Tool, ""), "empty"),
        (ActionRule::never(ActionKind::Apply, "secrets/"), "folder/**"),
        (ActionRule::never(ActionKind::Connection, "a.test:http"), "port"),
        (ActionRule::never(ActionKind::Model, "m").argument("a", ["b"]), "only tools and commands"),
        (ActionRule::allow(ActionKind::Tool, "t").other_approver(), "only an ask rule"),
        (ActionRule::ask(ActionKind::Tool, "t").argument_above("a", f64::NAN), "finite"),
    ] {
        let error = Gate::new(&policy([rule])).unwrap_err();
        assert!(matches!(error, GovernanceError::InvalidRule { .. }) && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn digests_follow_the_meaning_and_not_the_order_of_keys() {
    let digest = |arguments| Action::tool_text("t", arguments).digest();
    assert_eq!(digest(r#"{"a": 1, "b": {"c": 2, "d": 3}}"#), digest(r#"{"b":{"d":3,"c":2},"a":1}"#));
    assert_eq!(digest(r#"{"b": 2, "a": 1}"#), Digest::of(br#"["tool","t",{"a":1,"b":2}]"#));
    let banning = |pattern| policy([ActionRule::never(ActionKind::Tool, pattern)]).digest().unwrap();
    assert!(banning("a") == banning("a") && banning("a") != banning("b"));
}

fn denial<T: std::fmt::Debug>(result: Result<T, Error>) -> pvisor_core::governance::Denial {
    match result {
        Err(Error::Denied(denial)) => denial,
        other => panic!("not denied: {other:?}"),
    }
}

#[tokio::test]
async fn a_denied_command_never_starts_and_the_evidence_calls_that_mediation() {
    let site = Site::new();
    let rules = [
        ActionRule::never(ActionKind::Command, "*").argument("program", ["touch"]).id("no touching"),
        ActionRule::ask(ActionKind::Command, "mkdir *"),
    ];
    let attempt = site.run().policy(policy(rules)).start().await.unwrap();
    let banned = denial(attempt.command("/usr/bin/touch").arg("direct").tool_call("call_1").status().await);
    assert_eq!(banned.to_string(), "the command `/usr/bin/touch direct` was denied: no touching");
    assert_eq!(denial(attempt.command("mkdir").arg("asked").status().await).cause(), Cause::Unreachable);
    assert_eq!(works(&attempt, "touch indirect; ls").await, "file\nindirect\n");

    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    let mechanism = &bundle.evidence().get(Dimension::Process).unwrap().mechanism;
    assert!(mechanism.contains("match their text, which is mediation, not enforcement"), "{mechanism}");
    let effect = bundle.effects().unwrap().remove(0);
    assert_eq!((effect.state, effect.tool_call_id.as_deref()), (EffectState::Denied, Some("call_1")));
    assert_eq!(effect.detail["rule"], "no touching");
    let plain = site.start().await;
    assert!(!plain.evidence().get(Dimension::Process).unwrap().mechanism.contains("mediation"));
    assert!(!plain.gate().governs(ActionKind::Command));
}

#[tokio::test]
async fn forks_and_delegates_add_to_their_parents_rules_and_take_nothing_away() {
    let site = Site::new();
    let own = policy([ActionRule::never(ActionKind::Tool, "a")]).limits(Limits::new().processes(64));
    let parent = site.run().policy(own).start().await.unwrap();
    let child = |ban| policy([ActionRule::allow(ActionKind::Tool, "*"), ActionRule::never(ActionKind::Tool, ban)]);
    let narrower = |ban| child(ban).limits(Limits::new().processes(32));
    let allowed = |gate: &Gate| ["a", "b", "c", "d"].map(|tool| gate.check_now(&named(ActionKind::Tool, tool)).is_ok());

    let wider = Run::delegate(&parent, site.bundle()).policy(child("b")).start().await.unwrap_err();
    assert!(wider.to_string().contains("`processes` limit is higher"), "{wider}");
    let delegate = Run::delegate(&parent, site.bundle()).policy(narrower("b")).start().await.unwrap();
    assert_eq!(allowed(delegate.gate()), [false, false, true, true]);
    let delegate = delegate.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(delegate.manifest().identity.parent.as_ref().unwrap().run_id, parent.run_id());

    let fork = Run::fork(&delegate, site.bundle()).unwrap().policy(narrower("c"));
    let fork = fork.filesystem(Plain(vec![site.workspace.clone()])).start().await.unwrap();
    assert_eq!(allowed(fork.gate()), [false, false, false, true]);
    assert_eq!(
        allowed(&Gate::from_bundle(&fork.finish(Outcome::Succeeded).await.unwrap()).unwrap()),
        [false, false, false, true]
    );
    assert_eq!(allowed(parent.gate()), [false, true, true, true]);
}

/// A network driver from before there were gates.
struct Heedless(NetworkPolicy);

#[async_trait]
impl NetDriver for Heedless {
    fn policy(&self) -> NetworkPolicy {
        self.0.clone()
    }

    async fn attach(&self, _: Context, _: std::sync::Arc<dyn InnerNetwork>) -> Result<Attached, BoxError> {
        Ok(Attached::new(Self(self.policy()))
            .claim(bundle::Dimension::Network, bundle::Claim::new(Level::Enforced, "no route")))
    }
}

#[async_trait]
impl Service for Heedless {
    async fn stop(&self) -> Result<(), BoxError> {
        Ok(())
    }
}

#[tokio::test]
async fn an_open_network_needs_a_driver_unless_it_is_inherited() {
    let (site, open) = (Site::new(), NetworkPolicy::deny_all().allow("a.test").unwrap());
    let run = |network| Run::builder(site.bundle()).policy(Policy::new().network(network));
    let refusal = run(open.clone()).start().await.unwrap_err().to_string();
    assert!(refusal.contains("has no network driver"), "{refusal}");
    run(NetworkPolicy::deny_all()).start().await.unwrap();
    let parent = run(open.clone()).network(Heedless(open)).start().await.unwrap();
    Run::delegate(&parent, site.bundle()).start().await.unwrap();
}

#[tokio::test]
async fn a_run_is_refused_if_a_part_of_its_policy_would_not_hold() {
    let site = Site::new();
    let open = NetworkPolicy::deny_all().allow("a.test").unwrap();
    for (policy, cause) in [
        (policy([ActionRule::never(ActionKind::Connection, "a.test")]), "its network driver would pass over"),
        (Policy::new().network(NetworkPolicy::deny_all()), "reaches further"),
        (Policy::new().tripwire(Tripwire::denials(1)), "no governor keeps a breaker"),
        (Policy::new().tripwire(Tripwire::denials(1).whole_tenant()), "cannot stop a tenant"),
        (Policy::new().tripwire(Tripwire::tokens(1).within(Duration::ZERO)), "above zero"),
    ] {
        let folder = site.bundle();
        let error = Run::builder(&folder).policy(policy).network(Heedless(open.clone())).start().await.unwrap_err();
        assert!(error.to_string().contains(cause) && !folder.exists(), "{error}");
    }
    site.run().policy(Policy::new().network(open.clone())).network(Heedless(open)).start().await.unwrap();
}
