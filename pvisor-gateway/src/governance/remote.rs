//! A governor in another process.

use async_trait::async_trait;
use bundle::{
    BoxError,
    exchange::{Api, Operation},
};
use bytes::Bytes;
use http::header;
use http_body_util::{BodyExt, Limited};
use pvisor_core::governance::{ActionRequest, Decision, Governor, Pulse, Trip};
use serde::{Serialize, de::DeserializeOwned};

use super::routes::Heard;
use crate::{Call, HttpUpstream, Result, Upstream, api, error::explain, json::Json};

const REPLY_BYTES: usize = 32 << 20;

/// The client of [`Routes`](super::Routes), with a runner's token. Clones share their connections.
///
/// Any failure, a refused token too, makes the governor unreachable, and so denies the action.
#[derive(Clone, Debug)]
pub struct RemoteGovernor(HttpUpstream);

impl RemoteGovernor {
    /// `url` is where the routes are mounted, over HTTPS or HTTP.
    pub fn new(url: &str, token: impl Into<String>) -> Result<Self> {
        Ok(Self(HttpUpstream::new(url)?.key(token).unversioned()))
    }

    /// Also trusts these certificate authorities, in PEM. Mozilla's are built in.
    pub fn trust(self, pem: &[u8]) -> Result<Self> {
        self.0.trust(pem).map(Self)
    }

    async fn post<T: DeserializeOwned>(&self, route: &str, body: &impl Serialize) -> Result<T, BoxError> {
        let body = Bytes::from(serde_json::to_vec(body)?);
        // The URL's whole path takes the place of `/v1`.
        let request = http::Request::post(format!("/v1/{route}")).header(header::CONTENT_TYPE, "application/json");
        let request = request.body(body)?;
        let call = Call { api: Api::Chat, operation: Operation::Unknown, model: None, stream: false, request };
        let failed = |cause: BoxError| explain(&*cause);
        let (head, body) = self.0.send(call).await.map_err(failed)?.into_parts();
        let body = Limited::new(body, REPLY_BYTES).collect().await.map_err(failed)?.to_bytes();
        if !head.status.is_success() {
            let message = api::error_message(Json::new(&String::from_utf8_lossy(&body)));
            return Err(format!("it answered {}: {message:.300}", head.status).into());
        }
        serde_json::from_slice(&body).map_err(|cause| format!("its answer cannot be read: {cause}").into())
    }
}

#[async_trait]
impl Governor for RemoteGovernor {
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, BoxError> {
        self.post("govern", request).await
    }

    async fn pulse(&self, pulse: &Pulse) -> Result<Option<Trip>, BoxError> {
        self.post("runs", pulse).await.map(|Heard { trip }| trip)
    }
}
