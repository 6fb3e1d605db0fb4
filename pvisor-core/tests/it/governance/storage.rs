//! Opening, versions, tenants and tokens.

use std::{os::unix::fs::PermissionsExt, time::Duration};

use pvisor_core::{
    conformance,
    governance::{
        Action, ActionKind, ActionRequest, Answer, GovernanceError, TripMode, TripScope,
        authority::{AuditEvent, Authority, TokenRole},
    },
    policy::{Policy, Verdict},
};
use serde_json::json;

use super::{database::Database, request};

on_both_stores! {
    async fn it_conforms(database) {
        let authority = database.try_open().await.unwrap();
        conformance::governor(&authority, &database.open().await.actor("operator").unwrap()).await;
    }

    async fn hosts_that_start_at_once_share_one_schema(database) {
        let hosts = futures::future::join_all((0..4).map(|_| database.open())).await;
        for host in &hosts {
            host.decide(&request("plain")).await.unwrap();
        }
        assert_eq!(hosts[0].head().await.unwrap().seq, 4);
    }

    async fn a_newer_schema_is_refused(database) {
        database.open().await;
        database.tamper("UPDATE governance_version SET version = 2").await;
        let refusal = database.try_open().await.unwrap_err();
        assert!(matches!(refusal, GovernanceError::NewerVersion { found: 2, supported: 1, .. }), "{refusal}");
    }

    async fn tenants_have_their_own_policies_requests_and_chains(database) {
        let authority = database.open().await;
        let [acme, other] = ["acme", "other"].map(|name| authority.tenant(name).unwrap());
        other.set_tenant_policy(&Policy::new().otherwise(ActionKind::Tool, Verdict::Never)).unwrap();
        let id = acme.decide(&request("ask")).await.unwrap().approval_id.unwrap();
        assert!(matches!(other.approve(&id, "").await, Err(GovernanceError::NotFound { .. })));
        assert!(other.pending_approvals().await.unwrap().is_empty() && other.audit(0, 9).await.unwrap().is_empty());
        assert_eq!(other.decide(&request("plain")).await.unwrap().answer, Answer::Deny);
        assert_eq!(acme.decide(&request("plain")).await.unwrap().answer, Answer::Allow);
        assert!(!other.verify(Some(acme.head().await.unwrap())).await.unwrap().is_intact());
        for name in ["", "*", "a b", "a'"] {
            assert!(matches!(authority.tenant(name), Err(GovernanceError::Invalid { .. })), "{name:?}");
        }
    }

    async fn a_token_stands_for_its_holder_until_it_is_revoked(database) {
        let authority = database.open().await;
        let acme = authority.tenant("acme_eu").unwrap();
        let token = acme.issue_token("on-call", TokenRole::Approver).await.unwrap();
        let holder = database.open().await.authenticate(&token).await.unwrap().unwrap();
        assert_eq!((&*holder.tenant, &*holder.name, holder.role), ("acme_eu", "on-call", TokenRole::Approver));
        for wrong in [token.replace("acme_eu", "default"), token.replace("pvg_", "pvg_0"), "_\0_\0".into(), "".into()] {
            assert_eq!(authority.authenticate(&wrong).await.unwrap(), None);
        }
        assert_eq!(authority.revoke_tokens("on-call").await.unwrap(), 0);
        assert_eq!(acme.revoke_tokens("on-call").await.unwrap(), 1);
        assert_eq!(authority.authenticate(&token).await.unwrap(), None);
    }

    async fn a_token_with_a_lifetime_expires_and_is_then_forgotten(database) {
        let authority = database.open().await;
        let issue = async |lifetime| authority.token_lifetime(lifetime).issue_token("dana", TokenRole::Viewer).await.unwrap();
        let (lasting, expired) = (issue(Duration::from_hours(1)).await, issue(Duration::ZERO).await);
        assert_eq!(authority.authenticate(&expired).await.unwrap(), None);
        let entry = authority.audit(0, 1).await.unwrap().remove(0);
        let end = Some(entry.at + Duration::from_hours(1));
        assert!(matches!(entry.event, AuditEvent::Token { expires_at, .. } if expires_at == end));
        assert_eq!(authority.authenticate(&lasting).await.unwrap().unwrap().expires_at, end);
        assert_eq!(authority.revoke_tokens("dana").await.unwrap(), 1);
        assert_eq!(database.rows("governance_tokens").await, 0);
    }

    async fn an_agents_odd_text_is_kept_or_refused_and_harms_no_other_request(database) {
        let authority = database.open().await;
        let odd = Action::tool("ask", json!({"text": "\0'); DROP TABLE x; -- $1 \u{202e}", "large": "é".repeat(1 << 16)}));
        let deep = Action::tool("ask", (0..120).fold(json!(1), |inner, _| json!({ "a": inner })));
        let (odd_one, deep_one, plain) = (ActionRequest::new(odd.clone()), ActionRequest::new(deep), request("a\0b"));
        let (kept, refused, plain) =
            tokio::join!(authority.decide(&odd_one), authority.decide(&deep_one), authority.decide(&plain));
        assert_eq!(authority.approval(&kept.unwrap().approval_id.unwrap()).await.unwrap().action, odd);
        assert!(matches!(refused, Err(GovernanceError::Invalid { .. })));
        assert_eq!(plain.unwrap().answer, Answer::Allow);
        assert!(matches!(authority.approval("a\0b").await, Err(GovernanceError::Invalid { .. })));
        assert!(matches!(authority.trip(TripScope::Tenant, TripMode::End, &"x".repeat(5000)).await, Err(GovernanceError::Invalid { .. })));
        assert_eq!(authority.audit(0, 9).await.unwrap().len(), 2);
    }
}

#[tokio::test]
async fn a_sqlite_file_is_private_and_holds_no_token() {
    let database = Database::sqlite();
    let authority = database.open().await;
    let token = authority.issue_token("on-call", TokenRole::Admin).await.unwrap();
    let files: Vec<_> = std::fs::read_dir(database.folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
    let text: String =
        files.iter().map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()).collect();
    assert!(text.contains("on-call") && !text.contains(&token[4..68]));
    assert!(files.iter().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0), "{files:?}");
}

#[tokio::test]
async fn a_place_that_is_no_database_is_named_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let notes = folder.path().join("notes.txt");
    std::fs::write(&notes, "not a database\n".repeat(100)).unwrap();
    for path in [&notes, &folder.path().join("absent/governance.db")] {
        let error = Authority::open(path).await.unwrap_err().to_string();
        assert!(error.contains(path.to_str().unwrap()), "{error}");
    }
    assert_eq!(std::fs::read_to_string(notes).unwrap(), "not a database\n".repeat(100));
    for location in ["postgres://host/name", "host = /run/postgresql"] {
        let error = Authority::open(location).await.unwrap_err().to_string();
        assert!(error.contains("use `Authority::connect`"), "{error}");
    }
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_connection_string_that_cannot_work_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let socket = |rest| format!("host = {} {rest}", folder.path().display());
    for location in
        ["governance.db".to_owned(), "service=team".to_owned(), socket("sslmode=require"), socket("sslmode=on")]
    {
        assert!(matches!(Authority::connect(&location).await, Err(GovernanceError::Invalid { .. })), "{location}");
    }
}
