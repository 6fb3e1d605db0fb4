//! The Gateway's own errors, in the shape that the caller's SDK reads.

use bundle::{exchange::Api, lifecycle::StopCause, transcript::Message};
use http::{HeaderValue, Response, StatusCode, header};
use pvisor_core::governance::Denial;
use serde_json::{Value, json};

use crate::{
    Body, Error,
    coding::CodingError,
    sse,
    stand_in::{DeniedCall, failed_results},
};

/// Names the reason on every error that the Gateway itself gives.
const REASON_HEADER: &str = "x-pvisor-refusal";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Token,
    Path,
    WebSocket,
    Invalid,
    TooLarge,
    Coding,
    Model,
    Budget,
    /// By a rule, an approver or the breaker.
    Denied,
    /// The request has the provider reach for something that is not allowed.
    Reach,
    /// Too many replies in a row had a tool call denied, or the calls of a reply could not be handed over.
    ToolsDenied,
    /// Each reply to this request has broken off.
    Cut,
    /// The budget is not spent, but calls in flight hold all of it.
    Busy,
    Unrecordable,
    Ended,
    /// A replay has no reply to give, and does not go live.
    Replay,
    Unreachable,
    /// The provider got the request, and may charge for it.
    Broken,
    Silent,
}

impl Reason {
    /// The status and code. 400 is the one status that no client retries.
    pub(crate) fn describe(self) -> (StatusCode, &'static str) {
        match self {
            Self::Token => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Path => (StatusCode::NOT_FOUND, "unknown_url"),
            Self::WebSocket => (StatusCode::UPGRADE_REQUIRED, "websocket_not_supported"),
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::Coding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_content_encoding"),
            Self::Model => (StatusCode::BAD_REQUEST, "model_not_allowed"),
            Self::Budget => (StatusCode::BAD_REQUEST, "insufficient_quota"),
            Self::Denied | Self::Reach | Self::ToolsDenied => (StatusCode::BAD_REQUEST, "denied_by_policy"),
            Self::Cut => (StatusCode::BAD_REQUEST, "stream_cut"),
            Self::Busy => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
            Self::Unrecordable => (StatusCode::BAD_REQUEST, "journal_unwritable"),
            Self::Ended => (StatusCode::BAD_REQUEST, "attempt_ended"),
            Self::Unreachable | Self::Broken => (StatusCode::BAD_GATEWAY, "upstream_failed"),
            Self::Replay => (StatusCode::BAD_REQUEST, "replay_stopped"),
            Self::Silent => (StatusCode::GATEWAY_TIMEOUT, "upstream_timeout"),
        }
    }

    fn may_pass(self) -> bool {
        matches!(self, Self::Busy | Self::Unreachable | Self::Broken | Self::Silent)
    }

    /// Whether no other form of the request would be served either.
    fn is_final(self) -> bool {
        matches!(
            self,
            Self::Model | Self::Denied | Self::Reach | Self::ToolsDenied | Self::Cut | Self::Ended | Self::Replay
        )
    }

    pub(crate) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { reason: self, message: message.into(), denial: None, withheld: None }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) reason: Reason,
    pub(crate) message: String,
    denial: Option<Box<Denial>>,
    withheld: Option<Box<Withheld>>,
}

/// A reply that holds a denied tool call. Only the host's own calls get to see it.
#[derive(Clone, Debug)]
pub(crate) struct Withheld {
    pub(crate) reply: Message,
    pub(crate) denied: DeniedCall,
}

impl From<Refusal> for Error {
    fn from(Refusal { reason, message, denial, withheld }: Refusal) -> Self {
        match (reason, denial, withheld) {
            (_, Some(denial), _) if denial.ends_attempt() => Self::Ended { message },
            (_, denial, Some(withheld)) => {
                let call = withheld.reply.tool_calls().nth(withheld.denied.position);
                let tool_call_id = call.map_or("", |call| call.id).to_owned();
                let results = failed_results(&withheld.reply, &[withheld.denied]);
                Self::ToolDenied { tool_call_id, message, denial, messages: vec![withheld.reply, results] }
            }
            (_, Some(denial), None) => Self::Denied(*denial),
            (Reason::Denied | Reason::ToolsDenied, ..) => Self::Reply { cause: message },
            (Reason::Ended, ..) => Self::Ended { message },
            (Reason::Budget, ..) => Self::BudgetSpent { message },
            (Reason::Model, ..) => Self::ModelNotAllowed { message },
            (Reason::Replay, ..) => Self::ReplayStopped { message },
            _ if reason.may_pass() => Self::Unavailable { message },
            _ => Self::Refused { code: reason.describe().1, message },
        }
    }
}

impl From<CodingError> for Refusal {
    fn from(cause: CodingError) -> Self {
        let reason = match cause {
            CodingError::Unknown(_) => Reason::Coding,
            CodingError::TooLarge(_) => Reason::TooLarge,
            CodingError::Broken(_) => Reason::Invalid,
        };
        reason.because(cause.to_string())
    }
}

impl From<Denial> for Refusal {
    fn from(denial: Denial) -> Self {
        let refusal = Reason::Denied.because(denial.to_string());
        Self { denial: Some(Box::new(denial)), ..refusal }
    }
}

impl Refusal {
    pub(crate) fn withholding(self, withheld: Withheld) -> Self {
        Self { withheld: Some(Box::new(withheld)), ..self }
    }

    /// How it stops an agent, if it does. What ends the Attempt is the Attempt's own to record.
    pub(crate) fn stop_cause(&self) -> Option<StopCause> {
        Some(match self.reason {
            _ if self.denial.as_ref().is_some_and(|denial| denial.ends_attempt()) => return None,
            Reason::Budget => StopCause::BudgetSpent,
            Reason::ToolsDenied => StopCause::ToolDenied,
            Reason::Denied if self.withheld.is_some() => StopCause::ToolDenied,
            Reason::Denied | Reason::Model | Reason::Reach => StopCause::ModelDenied,
            Reason::Cut => StopCause::StreamCut,
            _ => return None,
        })
    }

    pub(crate) fn json(&self, api: Api) -> Value {
        let ((status, code), message) = (self.reason.describe(), format!("pVisor Gateway: {}", self.message));
        let (anthropic, gemini) = match status.as_u16() {
            401 => ("authentication_error", "UNAUTHENTICATED"),
            404 => ("not_found_error", "NOT_FOUND"),
            413 => ("request_too_large", "INVALID_ARGUMENT"),
            429 => ("rate_limit_error", "RESOURCE_EXHAUSTED"),
            502 => ("api_error", "UNAVAILABLE"),
            504 => ("timeout_error", "DEADLINE_EXCEEDED"),
            // After any other 400, Claude Code asks again and again, each time without one more of its features.
            _ if self.reason == Reason::Budget => ("billing_error", "FAILED_PRECONDITION"),
            _ if self.reason.is_final() => ("policy_blocked", "INVALID_ARGUMENT"),
            _ => ("invalid_request_error", "INVALID_ARGUMENT"),
        };
        let openai = match self.reason {
            Reason::Budget => code,
            _ if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        match api {
            Api::Anthropic => {
                json!({"type": "error", "error": {"type": anthropic, "message": message}, "request_id": null})
            }
            Api::Gemini => json!({"error": {"code": status.as_u16(), "message": message, "status": gemini}}),
            _ => json!({"error": {"message": message, "type": openai, "param": null, "code": code}}),
        }
    }

    /// The refusal itself goes along as an extension, which no provider can forge.
    pub(crate) fn response(&self, api: Api) -> Response<Body> {
        let (status, code) = self.reason.describe();
        let mut response = Response::new(Body::from(self.json(api).to_string()));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(REASON_HEADER, HeaderValue::from_static(code));
        if !self.reason.may_pass() {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response.extensions_mut().insert(self.clone());
        response
    }

    /// For a stream that has begun. Each SDK raises on it.
    pub(crate) fn event(&self, api: Api) -> String {
        let mut error = self.json(api);
        if api == Api::Gemini {
            // As its own servers send it. The JavaScript SDK takes an error in a `data` field for an empty chunk.
            return format!("{error}\n\n");
        }
        if api == Api::Responses {
            // Agents read the flat fields, and the SDK raises only on the `error` key.
            (error["code"], error["message"]) = (error["error"]["code"].clone(), error["error"]["message"].clone());
            error["type"] = "error".into();
        }
        sse::event(matches!(api, Api::Responses | Api::Anthropic).then_some("error"), error)
    }
}
