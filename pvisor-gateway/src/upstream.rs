//! Where calls go.

mod http;
mod pool;
mod scripted;

use std::sync::Arc;

use ::http::{Request, Response};
use async_trait::async_trait;
use bundle::exchange::{Api, Operation};
use bytes::Bytes;

pub use self::http::HttpUpstream;
pub use scripted::Scripted;
pub(crate) use scripted::respond;

use crate::{Body, BoxError, api::Endpoint};

/// Answers the calls that a Gateway has allowed. [`conformance::upstream`](crate::conformance::upstream) checks
/// an implementation.
///
/// ```
/// use pvisor_gateway::{Body, BoxError, Call, HttpUpstream, Upstream, async_trait, http::Response};
///
/// /// Tells a provider's proxy whom to bill.
/// struct Billed(HttpUpstream);
///
/// #[async_trait]
/// impl Upstream for Billed {
///     async fn send(&self, mut call: Call) -> Result<Response<Body>, BoxError> {
///         call.request.headers_mut().insert("x-team", "research".parse()?);
///         self.0.send(call).await
///     }
///
///     fn secrets(&self) -> Vec<String> {
///         self.0.secrets()
///     }
/// }
/// ```
#[async_trait]
pub trait Upstream: Send + Sync + 'static {
    /// Gives the reply as soon as its head is known, in the shape of the call's API.
    ///
    /// A provider's error is a reply too; `Err` means that there is none. Dropping the future or the
    /// body must cancel the call.
    async fn send(&self, call: Call) -> Result<Response<Body>, BoxError>;

    /// The keys that it adds, which the Gateway masks wherever they turn up. It is asked once.
    /// An upstream that wraps another must pass that one's on.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }
}

macro_rules! delegate {
    ($($pointer:ident),*) => {$(
        #[async_trait]
        impl<U: Upstream + ?Sized> Upstream for $pointer<U> {
            async fn send(&self, call: Call) -> Result<Response<Body>, BoxError> {
                U::send(self, call).await
            }

            fn secrets(&self) -> Vec<String> {
                U::secrets(self)
            }
        }
    )*};
}
delegate!(Arc, Box);

/// A call on its way to an [`Upstream`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Call {
    /// The API that the client speaks.
    pub api: Api,
    /// What it asks for.
    pub operation: Operation,
    /// The model, after aliases. A request for the list of models has none.
    pub model: Option<String>,
    /// Whether the reply is to be streamed.
    pub stream: bool,
    /// The request: a path and query, no credentials, no hop-by-hop headers, and a body that is not compressed.
    pub request: Request<Bytes>,
}

impl Call {
    pub(crate) fn new(endpoint: &Endpoint, model: Option<String>, stream: bool, request: Request<Bytes>) -> Self {
        Self { api: endpoint.api, operation: endpoint.operation, model, stream, request }
    }
}
