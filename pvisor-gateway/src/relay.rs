//! A reply on its way from the provider to the client.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bundle::exchange::Api;
use bytes::Bytes;
use http_body::Body as _;
use tokio::time::{Instant, Sleep};

use crate::{
    Body, Fold,
    coding::Decoder,
    error::explain,
    gateway::Shared,
    refusal::{Reason, Refusal},
};

/// Reads that are already there go out together, up to about this size.
const BATCH: usize = 64 << 10;

pub(crate) struct Relay {
    upstream: Body,
    decoder: Option<Decoder>,
    pub(crate) fold: Fold,
    pub(crate) is_events: bool,
    is_error: bool,
    /// We asked for the usage chunk and the client did not, so events go out whole and that one not at all.
    hide_usage: bool,
    /// What may be the start of a key.
    held: Bytes,
    received: usize,
    /// What the client has been given, or only the last of it if the bytes are not recorded.
    pub(crate) sent: Vec<u8>,
    keep_sent: bool,
    silence: Option<Pin<Box<Sleep>>>,
}

/// What one poll brought.
pub(crate) struct Progress {
    pub(crate) bytes: Bytes,
    /// The reply is over: by its own end, or for this reason.
    pub(crate) end: Option<Result<(), Refusal>>,
}

pub(crate) struct Framing {
    pub(crate) api: Api,
    pub(crate) is_events: bool,
    pub(crate) is_error: bool,
    pub(crate) hide_usage: bool,
    pub(crate) keep_sent: bool,
}

fn broken(cause: impl std::fmt::Display) -> Refusal {
    Reason::Unreachable.because(format!("the reply was cut off: {cause}"))
}

impl Relay {
    pub(crate) fn new(gateway: &Shared, upstream: Body, decoder: Option<Decoder>, framing: Framing) -> Self {
        let Framing { api, is_events, is_error, hide_usage, keep_sent } = framing;
        Self {
            upstream,
            decoder,
            fold: if is_events { Fold::limited_events(api, gateway.limits.event) } else { Fold::json(api) },
            is_events,
            is_error,
            hide_usage: hide_usage && is_events,
            held: Bytes::new(),
            received: 0,
            sent: Vec::new(),
            keep_sent,
            silence: None,
        }
    }

    pub(crate) fn poll(&mut self, gateway: &Shared, api: Api, context: &mut Context<'_>) -> Poll<Progress> {
        if !self.keep_sent {
            self.sent.drain(..self.sent.len().saturating_sub(4));
        }
        let (start, received) = (self.sent.len(), self.received);
        let mut end = None;
        while end.is_none() && self.sent.len() - start < BATCH {
            end = match Pin::new(&mut self.upstream).poll_frame(context) {
                Poll::Pending => break,
                Poll::Ready(Some(Ok(frame))) => {
                    match self.take(gateway, frame.into_data().unwrap_or_default(), false) {
                        // The client has all of a body of known length with its last read, so that is the end.
                        Ok(()) => self.upstream.is_end_stream().then_some(Ok(())),
                        failed => Some(failed),
                    }
                }
                Poll::Ready(Some(Err(cause))) => Some(Err(broken(explain(&*cause)))),
                Poll::Ready(None) => Some(Ok(())),
            };
        }
        if self.received > received {
            self.silence = None;
        }
        if end.is_none() && self.sent.len() == start {
            let limit = gateway.limits.idle_timeout;
            let silence =
                self.silence.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(Instant::now() + limit)));
            std::task::ready!(silence.as_mut().poll(context));
            end = Some(Err(Reason::Silent.because(format!("the upstream sent nothing for {limit:?}"))));
        }
        let end = end.map(|end| self.conclude(gateway, api, end));
        Poll::Ready(Progress { bytes: Bytes::copy_from_slice(&self.sent[start..]), end })
    }

    fn take(&mut self, gateway: &Shared, mut read: Bytes, last: bool) -> Result<(), Refusal> {
        if let Some(decoder) = &mut self.decoder {
            read = decoder.push(&read, last).map_err(broken)?.into();
        }
        self.received += read.len();
        if self.received > gateway.limits.reply {
            return Err(broken(format!("it is over the limit of {} bytes", gateway.limits.reply)));
        }
        let mask = if self.is_error { &gateway.strict_mask } else { &gateway.mask };
        let mut read = mask.read(&mut self.held, read);
        if last && !self.held.is_empty() {
            read = [&read[..], &self.held].concat().into();
        }
        let Self { fold, sent, hide_usage, .. } = self;
        let mut pass = |block: &[u8], only_usage: bool| {
            if *hide_usage && !only_usage {
                sent.extend_from_slice(block);
            }
        };
        fold.push_blocks(&read, &mut pass).map_err(broken)?;
        if last {
            fold.flush(pass);
        }
        if !*hide_usage {
            sent.extend_from_slice(&read);
        }
        Ok(())
    }

    /// A stream that merely stops looks whole to an SDK, so it is given an error event.
    fn conclude(&mut self, gateway: &Shared, api: Api, end: Result<(), Refusal>) -> Result<(), Refusal> {
        let end = end.and_then(|()| self.take(gateway, Bytes::new(), true));
        if !self.is_events {
            return end;
        }
        if self.fold.has_failed() || (self.fold.has_ended() && (end.is_ok() || self.fold.has_end_marker())) {
            return Ok(());
        }
        let mut refusal = end.err().unwrap_or_else(|| broken("the stream ended before the reply did"));
        gateway.strict_mask.text(&mut refusal.message);
        if !self.sent.is_empty() && ![&b"\n\n"[..], b"\r\r", b"\n\r\n"].iter().any(|end| self.sent.ends_with(end)) {
            self.sent.extend_from_slice(b"\n\n");
        }
        self.sent.extend_from_slice(refusal.event(api).as_bytes());
        Err(refusal)
    }
}
