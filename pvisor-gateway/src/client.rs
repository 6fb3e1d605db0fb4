//! Calls from the host itself. They are checked, charged and recorded like any other.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, header, response::Parts};
use serde_json::Value;

use crate::{
    Error, Gateway, Result,
    api::{self, ToolFailures},
    error::explain,
    headers,
    json::Json,
    proxy::Caller,
    refusal::Refusal,
};

impl Gateway {
    /// Sends any request that is not streamed, such as one to `/v1/messages`, and gives the reply's JSON.
    ///
    /// Its tool calls are decided, and it fails, as in [`chat`](Self::chat). A request for a stream is an
    /// [`Error::InvalidSetting`], and is not sent.
    pub async fn post(&self, path: &str, request: &Value) -> Result<Value> {
        if !path.starts_with('/') {
            return Err(Error::setting("the path", "it must start with `/`, as `/v1/messages` does"));
        }
        if request["stream"] == true || path.contains("alt=sse") {
            let cause = "`post` reads one JSON reply; for a stream, call the Gateway as a `Service` or on a port";
            return Err(Error::setting("the request", cause));
        }
        serde_json::from_slice(&self.call_path(path, request, ToolFailures::default()).await?).map_err(Error::reply)
    }

    pub(crate) async fn call_path(&self, path: &str, body: &Value, failures: ToolFailures) -> Result<Bytes> {
        // A script, a replay and a refusal answer at once. A loop of them would keep the Run's timer from its turn.
        tokio::task::yield_now().await;
        let mut request = Request::post(path)
            .header(header::AUTHORIZATION, format!("Bearer {}", self.token()))
            .header(header::CONTENT_TYPE, "application/json")
            .extension(failures);
        if path.starts_with("/v1/messages") {
            request = request.header("anthropic-version", "2023-06-01");
        }
        let request = request.body(body.to_string().into()).map_err(|cause| Error::setting("the path", cause))?;
        let session = self.session();
        let (mut head, body) = self.handle(request, Caller::Loop).await.into_parts();
        let error = match (head.extensions.remove::<Refusal>(), body.bytes().await) {
            (Some(refusal), _) => refusal.into(),
            (None, Ok(body)) if head.status.is_success() => return Ok(body),
            (None, Ok(body)) => providers_error(&head, &body),
            (None, Err(cause)) => Error::reply(explain(&*cause)),
        };
        // The end of the Attempt breaks a reply off, and asking again would be of no use.
        Err(if error.is_retryable() && !session.is_open() { session.ended().into() } else { error })
    }
}

fn providers_error(head: &Parts, body: &[u8]) -> Error {
    let wait = |name, unit: f64| {
        Duration::try_from_secs_f64(headers::label(&head.headers, &[name])?.parse::<f64>().ok()? / unit).ok()
    };
    let text = String::from_utf8_lossy(body);
    let body = Json::new(&text);
    Error::Status {
        status: head.status.as_u16(),
        code: api::error_code(body),
        message: api::error_message(body),
        retry_after: wait("retry-after-ms", 1000.0).or_else(|| wait("retry-after", 1.0)),
    }
}
