//! The body of a reply.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bundle::BoxError;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};

/// A reply's bytes as they come. Dropping it cancels the call.
pub struct Body(UnsyncBoxBody<Bytes, BoxError>);

impl Body {
    /// Wraps any HTTP body.
    pub fn new(body: impl http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self(body.map_err(Into::into).boxed_unsync())
    }

    /// A body of these reads. An error breaks it off.
    pub fn from_stream(reads: impl Stream<Item = Result<Bytes, BoxError>> + Send + 'static) -> Self {
        Self::new(StreamBody::new(reads.map_ok(Frame::data)))
    }

    /// The next read, or `None` at the end.
    pub async fn next(&mut self) -> Option<Result<Bytes, BoxError>> {
        loop {
            match self.0.frame().await?.map(Frame::into_data) {
                Ok(Ok(read)) => return Some(Ok(read)),
                Ok(Err(_trailers)) => {}
                Err(cause) => return Some(Err(cause)),
            }
        }
    }

    /// All of the body.
    pub async fn bytes(self) -> Result<Bytes, BoxError> {
        Ok(self.0.collect().await?.to_bytes())
    }
}

impl From<Bytes> for Body {
    fn from(bytes: Bytes) -> Self {
        Self::new(Full::new(bytes))
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
