//! The policy as a TOML file.

use std::{path::Path, process::Command, time::Duration};

use pvisor_core::{
    Dimension, Level,
    governance::{ActionKind, TripMode, Tripwire},
    policy::{ActionRule, Limits, NetworkPolicy, Policy, PolicyFileError, Verdict},
};

use crate::fixture::Site;

const EVERYTHING: &str = r#"
version = 1

[files]
read = ["/srv/data"]
write_through = ["/srv/out"]
hide = [".env"]
read_only = ["tests"]
real_paths = true

[network]
allow = ["a.test:443"]
never = ["10.0.0.0/8"]
resolve = { "a.test" = "127.0.0.1" }
forward = [5432]
expose = [8080]
bytes_per_second = 1000
total_bytes = 2000
open_connections = 3

[limits]
seconds = 60
memory_bytes = 1_000_000
processes = 8
cpu_seconds = 1.5
cpus = 2
staged_bytes = 4000
cgroup = "/sys/fs/cgroup/agents"

[require]
model = "enforced"

[otherwise]
tool = "ask"

[approval]
seconds = 30
other_approver = true

[[breaker]]
denials = 5
within_seconds = 60
mode = "end"
whole_tenant = true

[[command]]
never = "git push*"

[[connection]]
ask = "prod.test:443"

[[connection]]
never = "*.internal.test"

[[model]]
allow = "small-*"
expires = 2030-01-31T18:00:00+01:00

[[tool]]
ask = "pay"
id = "large payments"
other_approver = true
arguments = { amount = { above = 100, at_most = 1e4 }, live = true, "to.bank" = ["a*", "b*"] }

[[apply]]
never = ".github/**"
"#;

/// Each has its mistake on the last line, with a part of the message.
const MISTAKES: [(&str, &str); 19] = [
    ("[[tool]]\nnevr = 'pay'", "unknown field `nevr`, expected one of `allow`"),
    ("version = 1\n\n[[tools]]", "unknown field `tools`"),
    ("[files]\nread = []\nhidden = ['.env']", "unknown field `hidden`"),
    ("[network]\ndeny = ['a.test']", "unknown field `deny`"),
    ("[limits]\nmemory = 1", "unknown field `memory`"),
    ("[approval]\nsecond = 1", "unknown field `second`"),
    ("[[breaker]]\ntokens = 1\nwithin = 5", "unknown field `within`"),
    ("[otherwise]\ntools = 'ask'", "unknown variant `tools`"),
    ("[otherwise]\ntool = 'deny'", "unknown variant `deny`"),
    ("[require]\nfiles = 'enforced'", "unknown variant `files`"),
    ("[limits]\nmemory_bytes = '2 GB'", "invalid type"),
    ("[limits]\nseconds = -1", "negative"),
    ("[network]\nforward = [0]", "port"),
    ("[[tool]]\nask = 'a'\n[[tool]]", "exactly one of `allow`"),
    ("[[tool]]\nask = 'a'\narguments.amount = { over = 1 }", "`over`"),
    ("[[tool]]\nask = 'a'\narguments.amount = 5", "expected a glob"),
    ("\n[[breaker]]", "exactly one of `tokens`"),
    ("[[tool]]\nask = 'a'\narguments.to = []", "empty list"),
    ("\nversion = 0", "first version is 1"),
];

#[test]
fn a_file_says_the_same_as_the_rust_value() {
    let network = NetworkPolicy::deny_all().allow("a.test:443").unwrap().allow("prod.test:443").unwrap();
    let network = network.deny("10.0.0.0/8").unwrap().deny("*.internal.test").unwrap();
    let network = network.resolve("a.test", [127, 0, 0, 1].into()).unwrap().forward(5432).unwrap();
    let network = network.expose(8080, 8080).unwrap().max_bytes_per_second(1000).max_total_bytes(2000);
    let limits = Limits::new().time(Duration::from_secs(60)).memory(1_000_000).processes(8).cpus(2.0);
    let pay = ActionRule::ask(ActionKind::Tool, "pay").id("large payments").other_approver();
    let pay = pay.argument_above("amount", 100.0).argument_at_most("amount", 10_000.0);
    let expected = Policy::new()
        .read("/srv/data")
        .write_through("/srv/out")
        .hide(".env")
        .read_only("tests")
        .require_real_paths()
        .network(network.max_open_connections(3))
        .limits(limits.cpu_time(Duration::from_millis(1500)).staged_bytes(4000).cgroup("/sys/fs/cgroup/agents"))
        .require(Dimension::Model, Level::Enforced)
        .otherwise(ActionKind::Tool, Verdict::Ask)
        .approval_timeout(Duration::from_secs(30))
        .other_approver()
        .tripwire(Tripwire::denials(5).within(Duration::from_secs(60)).mode(TripMode::End).whole_tenant())
        .rule(ActionRule::never(ActionKind::Command, "git push*"))
        .rule(ActionRule::ask(ActionKind::Connection, "prod.test:443"))
        .rule(ActionRule::never(ActionKind::Connection, "*.internal.test"))
        .rule(
            ActionRule::allow(ActionKind::Model, "small-*")
                .expires("2030-01-31T17:00:00Z".parse::<bundle::Timestamp>().unwrap()),
        )
        .rule(pay.argument("live", ["true"]).argument("to.bank", ["a*", "b*"]))
        .rule(ActionRule::never(ActionKind::Apply, ".github/**"));
    assert_eq!(Policy::from_toml(EVERYTHING).unwrap(), expected);
    assert_eq!(Policy::from_toml(&format!("\u{feff}{}", EVERYTHING.replace('\n', "\r\n"))).unwrap(), expected);
    assert_eq!(serde_json::from_value::<Policy>(serde_json::to_value(&expected).unwrap()).unwrap(), expected);
    assert_eq!(Policy::from_toml("# nothing").unwrap(), Policy::new());
}

#[test]
fn the_manuals_policy_and_its_error_are_real() {
    let block = |kind: &str| include_str!("../../../docs/policy.md").split(kind).nth(1).unwrap().split("```").next();
    assert_ne!(Policy::from_toml(block("```toml").unwrap()).unwrap(), Policy::new());
    let error = Policy::from_toml("[[tool]]\nnevr = 'pay'").unwrap_err().to_string();
    assert_eq!(error.replace("the policy", "policy.toml"), block("```text").unwrap().trim());
}

#[test]
fn rules_on_connections_are_only_rules_and_a_stated_network_is_more() {
    let is_only_rules = |text: &str| Policy::from_toml(text).unwrap().is_only_rules();
    let rules = "[[connection]]\nask = 'a.test'\n[[connection]]\nnever = 'b.test'\n";
    assert!(is_only_rules(rules));
    for more in ["[network]\nnever = ['c.test']", "[files]\nhide = ['.env']", "[limits]\nseconds = 1"] {
        assert!(!is_only_rules(&format!("{rules}{more}")), "{more}");
    }
    assert!(!is_only_rules("[network]"));
}

#[test]
fn a_mistake_is_an_error_with_its_line() {
    let beyond_a_schema = [
        ("[network]\nallow = [\n'a.test',\n'a.test:http']", "port"),
        ("[[tool]]\nid = 'x'\nask = 'a{'", "unclosed"),
        ("[[tool]]\nask = 'a'\nexpires = 2030-01-31", "with its zone"),
        ("[[model]]\nask = 'a'\narguments.a = 'b'", "only tools and commands"),
        ("[files]\n[files]", "duplicate"),
        ("[[command]]\nnever = 'git\u{a0}push*'", "no-break"),
        ("[files]\nhide = ['.env',\n'~/.ssh']", "not a plain path"),
        ("[files]\nread_only = ['*.lock']", "not a plain path"),
        ("[files]\nwrite_through = ['']", "not a plain path"),
        ("[[tool]]\nask = pay", "quoted"),
    ];
    for (text, expected) in MISTAKES.into_iter().chain(beyond_a_schema) {
        let Err(PolicyFileError::Invalid { line, cause, .. }) = Policy::from_toml(text) else {
            panic!("accepted: {text}")
        };
        assert!(line == text.lines().count() && cause.contains(expected), "{text}\nline {line}: {cause}");
    }
    let newer = Policy::from_toml("version = 2\n[[spells]]");
    assert!(matches!(newer, Err(PolicyFileError::NewerVersion { found: 2, supported: 1, .. })));
}

#[test]
fn a_file_is_named_in_its_errors_and_its_paths_start_beside_it() {
    let site = Site::new();
    let file = site.write("team/policy.toml", "[files]\nread = ['data']\nhide = ['data']");
    assert_eq!(Policy::from_file(&file).unwrap(), Policy::new().read(site.top.join("team/data")).hide("data"));
    std::fs::write(&file, b"\n# caf\xe9").unwrap();
    let error = Policy::from_file(&file).unwrap_err().to_string();
    assert!(error.starts_with(&format!("{}, line 2: ", file.display())), "{error}");
    assert!(matches!(Policy::from_file(site.top.join("absent")), Err(PolicyFileError::Unreadable { .. })));
}

#[test]
fn no_cut_or_changed_byte_makes_the_reader_panic() {
    let mut refused = 0;
    for at in (0..EVERYTHING.len()).step_by(3) {
        let (before, after) = EVERYTHING.split_at(at);
        for text in [before.to_owned(), format!("{before}{}{}", ["-", "9999999999999", "é"][at / 3 % 3], &after[1..])]
        {
            if let Err(PolicyFileError::Invalid { line, .. }) = Policy::from_toml(&text) {
                assert!((1..=text.lines().count() + 1).contains(&line), "{text}");
                refused += 1;
            }
        }
    }
    assert!(refused > 300, "{refused}");
}

#[test]
fn the_published_schema_is_the_readers() {
    let current = Policy::json_schema();
    if std::env::var_os("PERSISTING_BLESS").is_some() {
        std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("policy.schema.json"), format!("{current:#}\n"))
            .unwrap();
    }
    let published: serde_json::Value = serde_json::from_str(include_str!("../../policy.schema.json")).unwrap();
    assert!(published == current, "run this test with PERSISTING_BLESS=1 to write policy.schema.json again");
}

#[test]
#[ignore = "needs Python's jsonschema"]
fn a_validator_given_the_governance_schema_agrees_with_the_reader() {
    const SCRIPT: &str = "
import json, sys, tomllib, jsonschema
schema = json.loads(sys.argv[1])
jsonschema.Draft202012Validator.check_schema(schema)
for text in sys.argv[2:]:
    document = json.loads(json.dumps(tomllib.loads(text), default=lambda time: time.isoformat()))
    print(jsonschema.Draft202012Validator(schema).is_valid(document))";
    let mut python = Command::new("python3");
    python.args(["-c", SCRIPT, &Policy::json_schema().to_string(), EVERYTHING]).args(MISTAKES.map(|(text, _)| text));
    let output = python.output().unwrap();
    let expected = "True\n".to_owned() + &"False\n".repeat(MISTAKES.len());
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{}", String::from_utf8_lossy(&output.stderr));
}
