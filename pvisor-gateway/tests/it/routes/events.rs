//! The audit chain as server-sent events.

use std::time::Duration;

use pvisor_core::governance::{
    Action,
    authority::{AuditEntry, AuditEvent, Authority, TokenRole},
};
use pvisor_gateway::Body;
use serde_json::json;

use super::Office;
use crate::harness::soon;

pub(super) struct Events {
    body: Body,
    unread: Vec<u8>,
}

impl Office {
    pub(super) async fn follow(&self, token: &str, last: Option<u64>) -> Events {
        let (bearer, last) = (format!("Bearer {token}"), last.map(|last| last.to_string()));
        let headers: Vec<_> =
            last.iter().map(|last| ("last-event-id", &**last)).chain([("authorization", &*bearer)]).collect();
        let response = self.open("GET /events", &headers, String::new()).await;
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Events { body: response.into_body(), unread: Vec::new() }
    }
}

impl Events {
    pub(super) async fn next(&mut self) -> Option<AuditEntry> {
        loop {
            let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") else {
                self.unread.extend(soon(self.body.next()).await?.unwrap());
                continue;
            };
            let event = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
            if let Some((id, data)) = event.split_once("\ndata: ") {
                let entry: AuditEntry = serde_json::from_str(data).unwrap();
                assert_eq!(id, format!("id: {}", entry.seq));
                return Some(entry);
            }
        }
    }
}

async fn act(authority: &Authority, name: &str) {
    authority.gate().check(Action::tool(name, json!({}))).await.unwrap();
}

#[tokio::test]
async fn a_stream_begins_now_and_resumes_without_a_gap_or_a_repeat() {
    let office = Office::new().await;
    let viewer = office.token("acme", TokenRole::Viewer).await;
    let elsewhere = Authority::open(office.folder.path().join("governance.db")).await.unwrap().tenant("acme").unwrap();
    let mut events = office.follow(&viewer, None).await;
    let forged = "a\n\nid: 99\ndata: {}\n\n";
    act(&elsewhere, forged).await;
    let first = events.next().await.unwrap();
    assert!(matches!(&first.event, AuditEvent::Decision { action, .. } if action.name == forged));
    drop(events);

    futures::future::join_all((0..600).map(|_| act(&elsewhere, "missed"))).await;
    let mut events = office.follow(&viewer, Some(first.seq)).await;
    act(&elsewhere, "live").await;
    for seq in first.seq + 1..=first.seq + 601 {
        assert_eq!(events.next().await.unwrap().seq, seq);
    }
}

#[tokio::test]
async fn a_stream_ends_with_its_token_and_refuses_a_place_that_the_chain_does_not_have() {
    let office = Office::new().await;
    let viewer = office.token("acme", TokenRole::Viewer).await;
    for last in ["2", "-1", "soon"] {
        let headers = [("authorization", &*format!("Bearer {viewer}")), ("last-event-id", last)];
        assert_eq!(office.open("GET /events", &headers, String::new()).await.status(), 400);
    }
    let mut events = office.follow(&viewer, None).await;
    office.authority.revoke_tokens("viewer").await.unwrap();
    assert_eq!(events.next().await, None);
}

#[tokio::test]
async fn an_idle_stream_ends_when_its_token_expires() {
    let office = Office::new().await;
    let brief = office.authority.token_lifetime(Duration::from_secs(4));
    let mut events = office.follow(&brief.issue_token("viewer", TokenRole::Viewer).await.unwrap(), None).await;
    assert_eq!(soon(events.next()).await, None);
}
