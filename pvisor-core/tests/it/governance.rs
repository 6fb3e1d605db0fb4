//! One suite for an `Authority`, on SQLite and on Postgres.

/// Makes a test of each backend from a function that takes a [`database::Database`].
macro_rules! on_both_stores {
    ($(async fn $name:ident($database:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn test($database: crate::governance::database::Database) $body

            #[tokio::test]
            async fn sqlite() {
                test(crate::governance::database::Database::sqlite()).await;
            }

            #[cfg(feature = "postgres")]
            #[tokio::test]
            #[ignore = "needs Postgres's server programs"]
            async fn postgres() {
                test(crate::governance::database::Database::postgres().await).await;
            }
        }
    )*};
}

mod approvals;
mod audit;
mod breaker;
pub(crate) mod database;
#[cfg(feature = "postgres")]
mod postgres;
mod receipts;
mod storage;
mod stored;
mod tokens;

use std::time::Duration;

use pvisor_core::governance::{
    Action, ActionKind, ActionRequest,
    authority::{Approval, AuditEvent, Authority},
};
use pvisor_core::policy::{ActionRule, Policy};

/// Waits for `look` to find something. It fails where a fault would otherwise hang the test.
pub(crate) async fn found<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let looking = async {
        loop {
            match look().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), looking).await.expect("it never happened")
}

pub(crate) async fn next_request(authority: &Authority) -> Approval {
    found(async || authority.pending_approvals().await.unwrap().pop()).await
}

pub(crate) async fn events(authority: &Authority) -> Vec<AuditEvent> {
    authority.audit(0, u64::MAX).await.unwrap().into_iter().map(|entry| entry.event).collect()
}

/// Asks about the tool `ask`, forbids the tool `never`, and allows the rest.
pub(crate) fn policy() -> Policy {
    Policy::new().rule(ActionRule::ask(ActionKind::Tool, "ask")).rule(ActionRule::never(ActionKind::Tool, "never"))
}

pub(crate) fn tool(name: &str) -> Action {
    Action::tool(name, serde_json::json!({}))
}

fn request(name: &str) -> ActionRequest {
    ActionRequest::new(tool(name))
}
