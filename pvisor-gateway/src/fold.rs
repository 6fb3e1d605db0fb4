//! Folding a reply's bytes into the transcript.

use bundle::{
    exchange::Api,
    transcript::{Message, Usage},
};

use crate::{
    Error, GatewayLimits, Result,
    api::{self, Bill, Draft},
    json::Json,
    sse::{self, Framer},
};

/// Reads a reply of any of the four APIs, from reads that may be split anywhere. It is public for the tests
/// and the fuzzer.
///
/// ```
/// use pvisor_gateway::{Api, Fold};
///
/// let mut fold = Fold::events(Api::Chat);
/// fold.push(br#"data: {"choices":[{"delta":{"content":"Hel"#)?;
/// fold.push(b"lo\"}}]}\n\ndata: [DONE]\n\n")?;
/// let reply = fold.finish();
/// assert!(reply.complete);
/// assert_eq!(reply.messages[0].plain_text(), "Hello");
/// # Ok::<(), pvisor_gateway::Error>(())
/// ```
#[derive(Debug)]
pub struct Fold {
    api: Api,
    source: Source,
    draft: Draft,
    unreadable: u64,
    event_limit: usize,
}

#[derive(Debug)]
enum Source {
    Events(Framer),
    Json(Vec<u8>),
}

/// What a reply said. `None` means that it did not say.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Folded {
    /// The model's message: one, unless alternatives were asked for or the reply is an error.
    pub messages: Vec<Message>,
    /// The tokens, as last reported.
    pub usage: Option<Usage>,
    /// The provider's id of the reply.
    pub id: Option<String>,
    /// The model that answered.
    pub model: Option<String>,
    /// Why the first message ends, in the provider's word.
    pub stop_reason: Option<String>,
    /// The message of the error that the reply is or holds.
    pub error: Option<String>,
    /// Whether the reply reached the end that its API prescribes.
    pub complete: bool,
    /// How many events, or whole bodies, were not the JSON that they should be.
    pub unreadable: u64,
    pub(crate) bill: Bill,
    pub(crate) item_ids: Vec<String>,
}

impl Fold {
    /// For a reply of type `text/event-stream`.
    pub fn events(api: Api) -> Self {
        Self::limited_events(api, GatewayLimits::default().event)
    }

    pub(crate) fn limited_events(api: Api, limit: usize) -> Self {
        Self { source: Source::Events(Framer::new(limit)), event_limit: limit, ..Self::json(api) }
    }

    /// For a reply that is one JSON document.
    pub fn json(api: Api) -> Self {
        Self { api, source: Source::Json(Vec::new()), draft: Draft::default(), unreadable: 0, event_limit: 0 }
    }

    /// Takes the next read. The only error is an event over [the limit](GatewayLimits::event_bytes).
    pub fn push(&mut self, read: &[u8]) -> Result<()> {
        self.push_blocks(read, |_, _| {})
    }

    /// Also gives each finished block of a stream to `seen`, with whether it holds nothing but usage.
    pub(crate) fn push_blocks(&mut self, read: &[u8], mut seen: impl FnMut(&[u8], bool)) -> Result<()> {
        let Self { api, source, draft, unreadable, event_limit } = self;
        match source {
            Source::Json(body) => body.extend_from_slice(read),
            Source::Events(framer) => framer
                .push(read, |block| seen(block, add_block(*api, draft, unreadable, block)))
                .map_err(|_| Error::reply(format!("an event is over the limit of {event_limit} bytes")))?,
        }
        Ok(())
    }

    /// Reads the last block of a stream, whose empty line is missing.
    pub(crate) fn flush(&mut self, seen: impl FnOnce(&[u8], bool)) {
        if let Source::Events(framer) = &mut self.source {
            let block = framer.finish();
            seen(&block, add_block(self.api, &mut self.draft, &mut self.unreadable, &block));
        }
    }

    /// Whether a stream has said that it is over.
    pub(crate) fn has_ended(&self) -> bool {
        let Draft { ended, choices, .. } = &self.draft;
        let all_stopped = !choices.is_empty() && choices.values().all(|choice| choice.stop_reason.is_some());
        *ended || (matches!(self.api, Api::Chat | Api::Gemini) && all_stopped)
    }

    /// Whether nothing more can follow, not even usage.
    pub(crate) fn has_end_marker(&self) -> bool {
        self.draft.ended
    }

    /// Whether a stream has begun a tool call.
    pub(crate) fn has_tool_call(&self) -> bool {
        self.draft.has_tool_call()
    }

    /// Whether a stream has reported an error.
    pub(crate) fn has_failed(&self) -> bool {
        self.draft.error.is_some()
    }

    /// The reply, as far as it came.
    pub fn finish(mut self) -> Folded {
        self.flush(|_, _| {});
        let mut complete = self.has_ended();
        if let Source::Json(body) = &self.source {
            let text = String::from_utf8_lossy(body);
            let body = Json::new(&text);
            // Gemini's stream, when it is not asked for as events, is one slowly written array.
            let documents = if body.is_array() { body.items() } else { vec![body] };
            let results = documents.into_iter().map(|document| api::reply(self.api, &mut self.draft, document));
            self.unreadable += results.filter(Result::is_err).count() as u64;
            complete = self.unreadable == 0 && (!body.is_array() || self.has_ended());
        }
        let Draft { id, item_ids, model, error, mut bill, choices, .. } = self.draft;
        bill.is_final = !choices.is_empty() && choices.values().all(|choice| choice.stop_reason.is_some());
        Folded {
            stop_reason: choices.values().next().and_then(|choice| choice.stop_reason.clone()),
            messages: choices.into_values().map(|choice| choice.into_message()).collect(),
            usage: bill.report.usage(),
            complete: complete && error.is_none(),
            unreadable: self.unreadable,
            id,
            model,
            error,
            bill,
            item_ids,
        }
    }

    /// The start of a body that is not a stream.
    pub(crate) fn excerpt(&self) -> String {
        match &self.source {
            Source::Json(body) => api::error_message(Json::new(&String::from_utf8_lossy(body))),
            Source::Events(_) => String::new(),
        }
    }
}

fn add_block(api: Api, draft: &mut Draft, unreadable: &mut u64, block: &[u8]) -> bool {
    // Gemini sends an error in mid-stream as bare JSON.
    let bare = || (api == Api::Gemini && block.starts_with(b"{")).then(|| (&[][..], block.into()));
    let Some((name, data)) = sse::fields(block).or_else(bare) else {
        return false;
    };
    let data = str::from_utf8(&data).map_or_else(|_| String::from_utf8_lossy(&data), Into::into);
    api::event(api, draft, name, Json::new(&data)).unwrap_or_else(|_| {
        *unreadable += 1;
        false
    })
}
