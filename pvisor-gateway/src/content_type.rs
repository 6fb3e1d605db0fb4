//! Corrects the content type of a reply that is labelled as one document and is a stream of events, or the reverse.
//!
//! SDKs go by what they asked for and never look at the label, so some servers get away with a wrong one.

use futures::{StreamExt, stream};
use http::{HeaderValue, Response, header};

use crate::Body;

const EVENTS: &str = "text/event-stream";

pub(crate) fn is_event_stream(content_type: &[u8]) -> bool {
    content_type.get(..EVENTS.len()).is_some_and(|kind| kind.eq_ignore_ascii_case(EVENTS.as_bytes()))
}

/// Where the label is not what the request asked for, the body's first character decides.
pub(crate) async fn correct(reply: Response<Body>, asked_for_events: bool) -> Response<Body> {
    let label = reply.headers().get(header::CONTENT_TYPE).map(|label| is_event_stream(label.as_bytes()));
    if !reply.status().is_success() || label.is_none_or(|is_events| is_events == asked_for_events) {
        return reply;
    }
    let (mut head, mut body) = reply.into_parts();
    let (mut reads, mut first) = (Vec::new(), None);
    let is_compressed = head.headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity");
    // White space may keep a connection alive for long, and is not held without end.
    while !is_compressed && first.is_none() && reads.len() < 1024 && !matches!(reads.last(), Some(Err(_))) {
        let Some(read) = body.next().await else { break };
        first = read.as_ref().ok().and_then(|read| read.iter().copied().find(u8::is_ascii_graphic));
        reads.push(read);
    }
    let is_events = first.map_or(asked_for_events, |first| !matches!(first, b'{' | b'['));
    if label != Some(is_events) {
        head.headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static(if is_events { EVENTS } else { "application/json" }),
        );
    }
    let rest = stream::unfold(body, async |mut body| Some((body.next().await?, body)));
    Response::from_parts(head, Body::from_stream(stream::iter(reads).chain(rest)))
}
