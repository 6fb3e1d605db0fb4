//! The database that a release stored opens whole in this one: see `docs/compatibility.md`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use bundle::{AttemptId, RunId};
use pvisor_core::{
    governance::{
        Answer, GovernanceError, Pulse, TripMode, TripScope, Tripwire,
        authority::{ApprovalState, Authority, Completion, ReceiptState, TokenRole},
    },
    policy::Policy,
};
use serde_json::{Value, json};

use super::{database::Database, request, tool};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A pending approval is bound to this policy's digest, so it must stay as it is.
fn policy() -> Policy {
    use pvisor_core::{governance::ActionKind::Tool, policy::ActionRule};
    Policy::new().rule(ActionRule::ask(Tool, "ask*")).rule(ActionRule::never(Tool, "never")).approval_timeout(CENTURY)
}

async fn tenants(database: &Database) -> [Authority; 2] {
    let authority = database.try_open().await.unwrap();
    authority.set_policy(&policy()).unwrap();
    ["acme", "other"].map(|name| authority.tenant(name).unwrap())
}

/// Fills every table, and gives what a later reader must find.
async fn write(database: &Database) -> Value {
    let [acme, other] = tenants(database).await;
    acme.trip(TripScope::Tenant, TripMode::Pause, "a drill").await.unwrap();
    acme.reset(TripScope::Tenant, "over").await.unwrap();
    let mut pulse = Pulse::new(RunId::generate(), AttemptId::generate());
    (pulse.task, pulse.tokens, pulse.cost_usd) = (Some("Pay.".into()), 900, 0.25);
    acme.pulse(&pulse).await.unwrap();
    let tokens = [
        acme.issue_token("on-call", TokenRole::Approver).await.unwrap(),
        acme.token_lifetime(CENTURY).issue_run_token("agent", pulse.run_id).await.unwrap(),
        other.issue_token("leaver", TokenRole::Admin).await.unwrap(),
    ];
    other.revoke_tokens("leaver").await.unwrap();
    acme.decide(&request("never")).await.unwrap();
    acme.decide(&request("ask")).await.unwrap();
    let denied = acme.decide(&request("ask again")).await.unwrap().approval_id.unwrap();
    acme.actor("on-call").unwrap().deny(&denied, "not today").await.unwrap();
    let done = [("paid", Completion::Committed("tx-1".into())), ("refused", Completion::Failed("no funds".into()))];
    for (key, completion) in done {
        acme.perform(&acme.gate(), key, tool("pay"), async || completion).await.unwrap();
    }
    other.trip(TripScope::Tenant, TripMode::End, "a leak").await.unwrap();
    json!({"tokens": tokens, "denied": denied, "run_id": pulse.run_id, "found": contents(database, &denied).await})
}

async fn contents(database: &Database, denied: &str) -> Value {
    let [acme, other] = tenants(database).await;
    json!({
        "audit": [acme.audit(0, 99).await.unwrap(), other.audit(0, 99).await.unwrap()],
        "heads": [acme.head().await.unwrap(), other.head().await.unwrap()],
        "trips": [acme.trips().await.unwrap(), other.trips().await.unwrap()],
        "pending": [acme.pending_approvals().await.unwrap(), other.pending_approvals().await.unwrap()],
        "denied": acme.approval(denied).await.unwrap(),
        "receipts": [acme.receipt("paid").await.unwrap(), acme.receipt("refused").await.unwrap()],
    })
}

/// Equality, except that objects may have gained members.
fn assert_holds(found: &Value, expected: &Value) {
    match (found, expected) {
        (Value::Object(_), Value::Object(all)) => all.iter().for_each(|(key, one)| assert_holds(&found[key], one)),
        (Value::Array(found), Value::Array(all)) if found.len() == all.len() => {
            found.iter().zip(all).for_each(|(found, one)| assert_holds(found, one));
        }
        _ => assert_eq!(found, expected),
    }
}

async fn check(database: &Database, expected: &Value) {
    let [acme, other] = tenants(database).await;
    assert_holds(&contents(database, expected["denied"].as_str().unwrap()).await, &expected["found"]);
    let run_id: RunId = serde_json::from_value(expected["run_id"].clone()).unwrap();
    let holder = async |at: usize| json!(acme.authenticate(expected["tokens"][at].as_str().unwrap()).await.unwrap());
    assert_holds(&holder(0).await, &json!({"tenant": "acme", "name": "on-call", "role": "approver"}));
    assert_holds(&holder(1).await, &json!({"name": "agent", "role": "runner", "run_id": run_id}));
    assert_eq!(holder(2).await, Value::Null);

    let id = acme.decide(&request("ask")).await.unwrap().approval_id.unwrap();
    assert_eq!(id, expected["found"]["pending"][0][0]["id"], "the same action finds its stored request");
    acme.actor("on-call").unwrap().approve(&id, "at last").await.unwrap();
    assert_eq!(acme.decide(&request("ask")).await.unwrap().answer, Answer::Allow);
    assert_eq!(acme.approval(&id).await.unwrap().state, ApprovalState::Used);
    let again = acme.perform(&acme.gate(), "paid", tool("pay"), async || panic!("it was paid twice")).await.unwrap();
    assert_eq!((again.state, again.detail), (ReceiptState::Committed, json!("tx-1")));
    assert_eq!(other.decide(&request("plain")).await.unwrap().answer, Answer::Deny);
    assert!(other.reset(TripScope::Tenant, "mended").await.unwrap());

    // Only with the 900 stored tokens do these reach the tripwire. It is the tenant's, whose sums do not age.
    acme.set_tenant_policy(&policy().tripwire(Tripwire::tokens(1000).whole_tenant())).unwrap();
    let mut pulse = Pulse::new(run_id, AttemptId::generate());
    pulse.tokens = 200;
    assert!(acme.pulse(&pulse).await.unwrap().is_some());

    for (at, tenant) in [&acme, &other].into_iter().enumerate() {
        let kept = &expected["found"]["heads"][at];
        let verification = tenant.verify(serde_json::from_value(kept.clone()).unwrap()).await.unwrap();
        assert!(verification.is_intact() && Some(verification.head.seq) > kept["seq"].as_u64(), "{verification:?}");
    }

    database.tamper(r#"UPDATE governance_audit SET body = replace(body, '"version":1', '"version":99')"#).await;
    assert!(matches!(acme.audit(0, 1).await, Err(GovernanceError::NewerVersion { found: 99, .. })));
    database.tamper("UPDATE governance_version SET version = 99").await;
    assert!(matches!(database.try_open().await, Err(GovernanceError::NewerVersion { found: 99, .. })));
}

/// The stored database in a set, and the file of what it must hold.
fn files(database: &Database, set: &Path) -> [PathBuf; 2] {
    let name = if database.location.starts_with("host=") { "governance.sql" } else { "governance.db" };
    [set.join(name), set.join(format!("{name}.json"))]
}

async fn save(database: &Database, file: &Path) {
    #[cfg(feature = "postgres")]
    if database.server.is_some() {
        let mut dump = std::process::Command::new("pg_dump");
        dump.args(["--inserts", "--no-owner", &format!("{} user=postgres", database.location)]);
        let dump = dump.output().expect("running pg_dump");
        assert!(dump.status.success(), "{dump:?}");
        // Comments, psql's own commands and the session's settings differ between versions of Postgres.
        let is_portable =
            |line: &&str| !["--", "\\", "SET ", "SELECT ", "\n"].iter().any(|start| line.starts_with(start));
        let dump = String::from_utf8(dump.stdout).unwrap();
        return fs::write(file, dump.split_inclusive('\n').filter(is_portable).collect::<String>()).unwrap();
    }
    database.tamper("PRAGMA wal_checkpoint(TRUNCATE)").await;
    fs::write(file, fs::read(&database.location).unwrap()).unwrap();
}

/// Checks a copy of a set's database, in the place of an empty one.
async fn check_set(empty: Database, set: &Path) {
    let [stored, expected] = files(&empty, set).map(|file| fs::read(file).unwrap());
    match empty.location.split_once(" user=") {
        #[cfg(feature = "postgres")]
        Some((_, owner)) => empty.client(owner).await.batch_execute(str::from_utf8(&stored).unwrap()).await.unwrap(),
        _ => fs::write(&empty.location, stored).unwrap(),
    }
    check(&empty, &serde_json::from_slice(&expected).unwrap()).await;
}

on_both_stores! {
    async fn the_database_of_release_0_1_is_whole_and_goes_on(database) {
        check_set(database, &Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/tests/fixtures/0.1")).await;
    }

    async fn a_fresh_set_passes_the_same_checks(database) {
        let expected = write(&database).await;
        if let Some(set) = std::env::var_os("PERSISTING_SAVE_FIXTURES") {
            let [stored, listed] = files(&database, Path::new(&set));
            assert!(!stored.exists(), "{set:?} holds a set already");
            fs::create_dir_all(set).unwrap();
            save(&database, &stored).await;
            fs::write(listed, format!("{expected:#}\n")).unwrap();
        }
        check(&database, &expected).await;
    }
}
