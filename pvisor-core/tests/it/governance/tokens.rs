//! Tokens expire.

use bundle::{RunId, Timestamp};
use pvisor_core::governance::authority::TokenRole;

use super::*;

async fn hours_left(authority: &Authority, token: &str) -> i64 {
    let end = authority.authenticate(token).await.unwrap().unwrap().expires_at.unwrap();
    (end.unix_micros() - Timestamp::now().unix_micros() + 1_800_000_000) / 3_600_000_000
}

on_both_stores! {
    async fn a_token_has_an_end_by_default_and_one_without_gets_it_once(database) {
        let authority = database.open().await;
        let admin = authority.issue_token("dana", TokenRole::Admin).await.unwrap();
        let agent = authority.issue_run_token("agent", RunId::generate()).await.unwrap();
        assert_eq!([hours_left(&authority, &admin).await, hours_left(&authority, &agent).await], [720, 24]);

        let body = r#"{"tenant":"default","name":"dana","role":"admin","run_id":null,"expires_at":null}"#;
        database.tamper(&format!("UPDATE governance_tokens SET expires = {}, body = '{body}'", i64::MAX)).await;
        assert_eq!(hours_left(&authority, &agent).await, 720);
        database.tamper("UPDATE governance_tokens SET expires = expires - 2592000000001").await;
        assert!(authority.authenticate(&admin).await.unwrap().is_none(), "the unused one got its end too");
    }
}
