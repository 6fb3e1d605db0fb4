//! The routes, and who may call each.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::Path,
    middleware,
    routing::{get, post},
};
use pvisor_core::governance::{
    ActionRequest, Decision, Pulse, Trip, TripMode, TripScope,
    authority::{Approval, AuditHead, AuditVerification, Authority},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    access::{self, ADMINS, APPROVERS, Caller, READERS, RUNNERS, json},
    events,
    problem::Problem,
};

/// The HTTP face of an [`Authority`]. Every route needs a bearer token, and sees that token's tenant only.
///
/// | Route | Roles |
/// |---|---|
/// | `POST /govern`, `POST /runs` | runner |
/// | `GET /runs`, `/approvals`, `/approvals/{id}`, `/breaker`, `/receipts`, `/events`, `POST /audit/verify` | viewer, approver, admin |
/// | `POST /approvals/{id}/approve`, `/approvals/{id}/deny`, `/breaker/trip` | approver, admin |
/// | `POST /breaker/reset` | admin |
#[derive(Clone, Debug)]
pub struct Routes {
    pub(super) authority: Authority,
    pub(super) operator: Option<Arc<str>>,
}

impl Routes {
    /// Serves every tenant of this authority.
    pub fn new(authority: Authority) -> Self {
        Self { authority, operator: None }
    }

    /// Lets the admins of one tenant trip and reset the breaker for everyone. Otherwise no token can.
    #[must_use]
    pub fn operator(self, tenant: &str) -> Self {
        Self { operator: Some(tenant.into()), ..self }
    }

    /// A router to nest or merge into the host's own.
    pub fn into_router<S: Clone + Send + Sync + 'static>(self) -> Router<S> {
        Router::new()
            .route("/govern", post(govern))
            .route("/runs", get(runs).post(pulse))
            .route("/approvals", get(approvals))
            .route("/approvals/{id}", get(approval))
            .route("/approvals/{id}/approve", post(approve))
            .route("/approvals/{id}/deny", post(deny))
            .route("/breaker", get(trips))
            .route("/breaker/trip", post(trip))
            .route("/breaker/reset", post(reset))
            .route("/receipts", get(receipts))
            .route("/audit/verify", post(verify))
            .route("/events", get(events::follow))
            .route_layer(middleware::from_fn_with_state(self, access::authenticate))
    }
}

/// Each is an object, so that it can gain fields.
type Reply<T> = Result<Json<T>, Problem>;
type Who = Extension<Caller>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ruled {
    #[serde(default)]
    note: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tripped {
    scope: TripScope,
    mode: TripMode,
    #[serde(default)]
    reason: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reset {
    scope: TripScope,
    #[serde(default)]
    reason: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Verified {
    head: Option<AuditHead>,
}

/// The answer to a pulse.
#[derive(Serialize, Deserialize)]
pub(super) struct Heard {
    /// It is required, or any object would pass for the word that no trip stands.
    #[serde(deserialize_with = "Option::deserialize")]
    pub(super) trip: Option<Trip>,
}

async fn govern(caller: Who, body: Body) -> Reply<Decision> {
    let authority = caller.acting_as(RUNNERS)?;
    let mut request: ActionRequest = json(body).await?;
    request.run_id = caller.run_id(request.run_id)?;
    if request.times > 1 && caller.run_id(None)?.is_some() {
        // One request would otherwise spring a tripwire of the whole tenant.
        return Err(Problem::forbidden("a Run's host reports refusals, and its agent's token cannot"));
    }
    Ok(Json(authority.decide(&request).await?))
}

async fn pulse(caller: Who, body: Body) -> Reply<Heard> {
    let authority = caller.acting_as(RUNNERS)?;
    if caller.run_id(None)?.is_some() {
        return Err(Problem::forbidden("a Run's host reports on it, and its agent's token cannot"));
    }
    let pulse: Pulse = json(body).await?;
    Ok(Json(Heard { trip: authority.pulse(&pulse).await? }))
}

async fn runs(caller: Who) -> Reply<Value> {
    Ok(Json(json!({"runs": caller.acting_as(READERS)?.live_runs().await?})))
}

async fn approvals(caller: Who) -> Reply<Value> {
    Ok(Json(json!({"approvals": caller.acting_as(READERS)?.pending_approvals().await?})))
}

async fn approval(caller: Who, Path(id): Path<String>) -> Reply<Approval> {
    Ok(Json(caller.acting_as(READERS)?.approval(&id).await?))
}

async fn approve(caller: Who, Path(id): Path<String>, body: Body) -> Reply<Approval> {
    let authority = caller.acting_as(APPROVERS)?;
    let Ruled { note } = json(body).await?;
    Ok(Json(authority.approve(&id, &note).await?))
}

async fn deny(caller: Who, Path(id): Path<String>, body: Body) -> Reply<Approval> {
    let authority = caller.acting_as(APPROVERS)?;
    let Ruled { note } = json(body).await?;
    Ok(Json(authority.deny(&id, &note).await?))
}

async fn trips(caller: Who) -> Reply<Value> {
    Ok(Json(json!({"trips": caller.acting_as(READERS)?.trips().await?})))
}

async fn trip(caller: Who, body: Body) -> Reply<Trip> {
    let authority = caller.acting_as(APPROVERS)?;
    let Tripped { scope, mode, reason } = json(body).await?;
    Ok(Json(authority.trip(caller.reach(scope)?, mode, &reason).await?))
}

async fn reset(caller: Who, body: Body) -> Reply<Value> {
    let authority = caller.acting_as(ADMINS)?;
    let Reset { scope, reason } = json(body).await?;
    Ok(Json(json!({"was_tripped": authority.reset(caller.reach(scope)?, &reason).await?})))
}

async fn receipts(caller: Who) -> Reply<Value> {
    Ok(Json(json!({"receipts": caller.acting_as(READERS)?.open_receipts().await?})))
}

async fn verify(caller: Who, body: Body) -> Reply<AuditVerification> {
    let authority = caller.acting_as(READERS)?;
    let Verified { head } = json(body).await?;
    Ok(Json(authority.verify(head).await?))
}
