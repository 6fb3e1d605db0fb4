//! Who is calling, and what they may do.

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bundle::RunId;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use pvisor_core::governance::{
    TripScope,
    authority::{Authority, Holder, TokenRole},
};
use serde::de::DeserializeOwned;

use super::{Routes, problem::Problem};

pub(super) const READERS: &[TokenRole] = &[TokenRole::Viewer, TokenRole::Approver, TokenRole::Admin];
pub(super) const RUNNERS: &[TokenRole] = &[TokenRole::Runner];
pub(super) const APPROVERS: &[TokenRole] = &[TokenRole::Approver, TokenRole::Admin];
pub(super) const ADMINS: &[TokenRole] = &[TokenRole::Admin];

const BODY_BYTES: usize = 16 << 20;

/// The holder of a valid token.
#[derive(Clone)]
pub(super) struct Caller {
    holder: Holder,
    /// It acts as the holder, in the holder's tenant.
    authority: Authority,
    is_operator: bool,
}

pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Stands before every route, and before any body is read.
pub(super) async fn authenticate(
    State(routes): State<Routes>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let nobody = || Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", "a valid bearer token is needed");
    let token = bearer(request.headers()).ok_or_else(nobody)?;
    let holder = routes.authority.authenticate(token).await?.ok_or_else(nobody)?;
    let authority = routes.authority.tenant(&holder.tenant)?.actor(&holder.name)?;
    let is_operator = holder.role == TokenRole::Admin && routes.operator.as_deref() == Some(&holder.tenant);
    request.extensions_mut().insert(Caller { holder, authority, is_operator });
    let mut response = next.run(request).await;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

impl Caller {
    /// The only way to the authority, so that no route can forget to name its roles.
    pub(super) fn acting_as(&self, roles: &[TokenRole]) -> Result<&Authority, Problem> {
        if roles.contains(&self.holder.role) {
            return Ok(&self.authority);
        }
        Err(Problem::forbidden(
            format!("this needs one of the roles {roles:?}, and the token has {:?}", self.holder.role).to_lowercase(),
        ))
    }

    /// The Run that a request belongs to, given the one that it names.
    pub(super) fn run_id(&self, named: Option<RunId>) -> Result<Option<RunId>, Problem> {
        match (self.holder.run_id, named) {
            (Some(own), Some(named)) if own != named => Err(Problem::forbidden("the token speaks for another Run")),
            (own, named) => Ok(own.or(named)),
        }
    }

    pub(super) fn reach(&self, scope: TripScope) -> Result<TripScope, Problem> {
        match scope {
            TripScope::Run(_) | TripScope::Tenant => Ok(scope),
            _ if self.is_operator => Ok(scope),
            _ => Err(Problem::forbidden("only an admin of the operator's tenant reaches beyond one tenant")),
        }
    }
}

/// Reads a JSON body, whatever its content type. An empty one is `{}`.
pub(super) async fn json<T: DeserializeOwned>(body: axum::body::Body) -> Result<T, Problem> {
    let bytes =
        Limited::new(body, BODY_BYTES).collect().await.map_err(|cause| match cause.is::<LengthLimitError>() {
            true => {
                Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", format!("the body is over {BODY_BYTES} bytes"))
            }
            false => Problem::invalid(cause),
        })?;
    let bytes = bytes.to_bytes();
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map_err(Problem::invalid)
}
