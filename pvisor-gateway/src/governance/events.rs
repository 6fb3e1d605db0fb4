//! The audit chain as a live stream of server-sent events.

use std::time::Duration;

use axum::{
    Extension,
    response::{
        IntoResponse, Response,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::{StreamExt, stream};
use http::HeaderMap;
use pvisor_core::governance::authority::{AuditEntry, Authority};

use super::{
    access::{Caller, READERS, bearer},
    problem::Problem,
};

/// Other processes write to the chain too, so it is polled.
const POLL: Duration = Duration::from_millis(100);

/// An idle stream has its token checked once in this many polls.
const IDLE_POLLS: u32 = 10;

pub(super) async fn follow(Extension(caller): Extension<Caller>, headers: HeaderMap) -> Result<Response, Problem> {
    let authority = caller.acting_as(READERS)?.clone();
    let end = authority.head().await?.seq;
    let after = match headers.get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse::<u64>().ok())) {
        None => end,
        Some(Some(after)) if after <= end => after,
        Some(_) => return Err(Problem::invalid(format!("Last-Event-ID must be a number from 0 to {end}"))),
    };
    let token = bearer(&headers).unwrap_or_default().to_owned();
    let pages = stream::unfold((authority, token, after), |(authority, token, after)| async move {
        let page = next_page(&authority, &token, after).await?;
        let last = page.last()?.seq;
        Some((stream::iter(page), (authority, token, last)))
    });
    let events = pages.flatten().map(|entry| Event::default().id(entry.seq.to_string()).json_data(entry));
    Ok(Sse::new(events).keep_alive(KeepAlive::new()).into_response())
}

/// The stream ends when its token is revoked or has expired, and when the database fails. A client resumes where it was.
async fn next_page(authority: &Authority, token: &str, after: u64) -> Option<Vec<AuditEntry>> {
    let mut polls = 0;
    loop {
        let page = authority
            .audit(after, 256)
            .await
            .inspect_err(|cause| tracing::error!(%cause, "the events broke off"))
            .ok()?;
        polls = (polls + 1) % IDLE_POLLS;
        if !page.is_empty() || polls == 0 {
            authority.authenticate(token).await.ok()??;
        }
        if !page.is_empty() {
            return Some(page);
        }
        tokio::time::sleep(POLL).await;
    }
}
