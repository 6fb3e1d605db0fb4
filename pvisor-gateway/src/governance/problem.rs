//! The errors of the governance routes.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};
use pvisor_core::governance::GovernanceError;
use serde_json::json;

/// An error as `{"error": {"code", "message"}}`.
pub(super) struct Problem {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Problem {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub(super) fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub(super) fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }
}

impl From<GovernanceError> for Problem {
    fn from(cause: GovernanceError) -> Self {
        match cause {
            GovernanceError::Invalid { .. } | GovernanceError::InvalidRule { .. } => Self::invalid(cause),
            GovernanceError::NotFound { .. } => Self::new(StatusCode::NOT_FOUND, "not_found", cause),
            GovernanceError::AlreadyDecided { .. } => Self::new(StatusCode::CONFLICT, "already_decided", cause),
            GovernanceError::SameApprover { .. } => Self::new(StatusCode::FORBIDDEN, "same_approver", cause),
            GovernanceError::OtherRunner => Self::forbidden(cause),
            // Its words may name the host's paths, and the caller may not even have a token.
            _ => {
                tracing::error!(%cause, "a governance route failed");
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", "the governance database failed")
            }
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response =
            (self.status, Json(json!({"error": {"code": self.code, "message": self.message}}))).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
