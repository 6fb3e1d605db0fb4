//! The audit chain.

use bundle::Digest;
use pvisor_core::{
    governance::{
        ActionKind, Answer, Cause, Gate, GovernanceError,
        authority::{AuditEvent, AuditFault, AuditHead, Authority},
    },
    policy::{ActionRule, Policy},
};
use serde_json::json;

use super::{policy, request, tool};

/// Gives a tenant a chain of five entries, and returns its head.
async fn chain(tenant: &Authority) -> AuditHead {
    for name in ["a", "b", "never", "d", "e"] {
        tenant.decide(&request(name)).await.unwrap();
    }
    tenant.head().await.unwrap()
}

on_both_stores! {
    async fn every_decision_names_its_actor_rule_and_policy(database) {
        let authority = database.open().await;
        let own = Policy::new().rule(ActionRule::never(ActionKind::Tool, "mine").id("the Run's ban"));
        let gate = Gate::new(&own).unwrap().governor(authority.actor("build-bot").unwrap());
        for name in ["plain", "never", "mine"] {
            assert_eq!(gate.check(tool(name)).await.is_ok(), name == "plain");
        }
        let (ours, theirs) = (policy().digest().unwrap(), own.digest().unwrap());
        let recorded = authority.audit(0, 9).await.unwrap().into_iter().map(|entry| {
            let AuditEvent::Decision { action, digest, decision, rule, policy, run_ruling, .. } = entry.event else { panic!() };
            assert_eq!((&*entry.actor, digest, run_ruling.unwrap().policy), ("build-bot", action.digest(), theirs));
            (entry.seq, decision.answer, rule, policy)
        });
        let expected = [
            (1, Answer::Allow, "default allow tool".to_owned(), ours),
            (2, Answer::Deny, "never tool never".to_owned(), ours),
            (3, Answer::Deny, "the Run's ban".to_owned(), theirs),
        ];
        assert_eq!(recorded.collect::<Vec<_>>(), expected);
    }

    async fn the_hash_is_as_documented(database) {
        let authority = database.open().await;
        let head = chain(&authority).await;
        let link = |before: Digest, entry| Digest::of(&[&before.as_bytes()[..], &serde_json::to_vec(entry).unwrap()].concat());
        assert_eq!(authority.audit(0, 9).await.unwrap().iter().fold(Digest::of(b"default"), link), head.hash);
    }

    async fn an_entry_of_a_newer_version_is_refused_whatever_its_shape(database) {
        let authority = database.open().await;
        chain(&authority).await;
        database.tamper(r#"UPDATE governance_audit SET body = '{"version": 2}' WHERE seq = 5"#).await;
        assert!(authority.audit(0, 4).await.unwrap().iter().all(|entry| entry.version == 1));
        assert!(matches!(authority.audit(0, 5).await, Err(GovernanceError::NewerVersion { found: 2, supported: 1, .. })));
    }

    async fn verifying_finds_an_edit_a_gap_a_reordering_and_a_cut(database) {
        let authority = database.open().await;
        let update = |change: &str, seq: i32| format!("UPDATE governance_audit SET {change} WHERE {{}} AND seq = {seq};");
        let cases = [
            (update("body = replace(body, 'deny', 'allow')", 3), json!({"type": "edited", "seq": 3})),
            (update("body = replace(body, 'host', 'else')", 5), json!({"type": "edited", "seq": 5})),
            (update("hash = 'junk'", 1), json!({"type": "edited", "seq": 1})),
            ("DELETE FROM governance_audit WHERE {} AND seq = 2".to_owned(), json!({"type": "missing", "seq": 2})),
            (update("seq = 9", 2) + &update("seq = 2", 4) + &update("seq = 4", 9), json!({"type": "reordered", "seq": 2, "found": 4})),
            ("DELETE FROM governance_audit WHERE {} AND seq > 3".to_owned(), json!({"type": "cut", "end": 3, "kept": 5})),
            ("DELETE FROM governance_audit WHERE {}".to_owned(), json!({"type": "cut", "end": 0, "kept": 5})),
        ];
        for (at, (statements, fault)) in cases.into_iter().enumerate() {
            let tenant = authority.tenant(&at.to_string()).unwrap();
            let kept = chain(&tenant).await;
            assert!(tenant.verify(Some(kept)).await.unwrap().is_intact());
            database.tamper(&statements.replace("{}", &format!("tenant = '{at}'"))).await;
            assert_eq!(json!(tenant.verify(Some(kept)).await.unwrap().fault), fault, "{statements}");
        }
    }

    async fn a_chain_that_grew_again_after_a_cut_is_found_only_by_a_kept_head(database) {
        let authority = database.open().await;
        let earlier = chain(&authority).await;
        let kept = chain(&authority).await;
        database.tamper("DELETE FROM governance_audit WHERE seq > 7").await;
        chain(&authority).await;
        assert!(authority.verify(None).await.unwrap().is_intact());
        assert!(authority.verify(Some(earlier)).await.unwrap().is_intact());
        assert!(matches!(authority.verify(Some(kept)).await.unwrap().fault, Some(AuditFault::Rewritten { seq: 10, .. })));
    }

    async fn hosts_that_decide_at_once_make_one_whole_chain(database) {
        let (hosts, plain) = ([database.open().await, database.open().await, database.open().await], request("plain"));
        futures::future::try_join_all((0..1200).map(|at| hosts[at % 3].decide(&plain))).await.unwrap();
        let verification = hosts[0].verify(None).await.unwrap();
        assert_eq!((verification.fault, verification.head.seq), (None, 1200));
    }

    async fn nothing_takes_effect_without_its_entry(database) {
        let authority = database.open().await;
        let id = authority.decide(&request("ask")).await.unwrap().approval_id.unwrap();
        database.tamper("ALTER TABLE governance_audit RENAME TO away").await;
        assert_eq!(authority.gate().check(tool("plain")).await.unwrap_err().cause(), Cause::Unreachable);
        authority.approve(&id, "").await.unwrap_err();
        database.tamper("ALTER TABLE away RENAME TO governance_audit").await;
        assert_eq!(authority.pending_approvals().await.unwrap().len(), 1);
    }
}
