//! Writing exchanges to the Attempt's journal, with each message stored once.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use bundle::{
    Digest, Recorder,
    exchange::{Api, Dialogue, Encoder, Exchange, Operation, Wire},
    transcript::Message,
};
use pvisor_core::driver::{Context, Origin};

use crate::{
    Error, Result,
    api::{Holds, Request},
    effects::Effects,
    lock,
};

/// With more digests than this in memory, about 50 MB, the Gateway starts afresh and stores messages again.
const REMEMBERED: usize = 400_000;

/// How much of each exchange goes into the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recording {
    /// Models, times, status, usage and cost. Nothing that was said.
    Metadata,
    /// Also the messages and the tool definitions, in no provider's shape.
    Dialogue,
    /// Also the bytes of each request and reply, which an exact replay needs.
    #[default]
    Full,
}

pub(crate) struct Bodies<'a> {
    pub(crate) request: Option<&'a Request>,
    pub(crate) replies: Vec<Message>,
    pub(crate) content_type: Option<String>,
    pub(crate) sent: Vec<u8>,
}

pub(crate) struct Capture {
    pub(crate) context: Context,
    recording: Recording,
    pub(crate) effects: Arc<Effects>,
    /// Exchanges refer to earlier ones, so they are encoded and written under one lock.
    journal: Mutex<Journal>,
    is_behind: AtomicBool,
}

#[derive(Default)]
struct Journal {
    messages: Encoder,
    tools: Encoder,
    pieces: Encoder,
    /// The digest of the message in each piece that has been read, so that a history is parsed once.
    parsed: HashMap<(Api, Holds, Digest), Digest>,
    /// Exchanges that the journal did not take, as on a full disk.
    backlog: VecDeque<Exchange>,
}

fn digest(message: &Message) -> Digest {
    Digest::of(&serde_json::to_vec(message).unwrap_or_default())
}

impl Capture {
    pub(crate) fn new(context: Context, recording: Recording) -> Self {
        let effects = Effects::new(context.clone());
        Self { context, recording, effects, journal: Mutex::default(), is_behind: AtomicBool::new(false) }
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        self.context.recorder()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.context.origin()
    }

    pub(crate) fn record(&self, mut exchange: Exchange, bodies: Bodies<'_>, origin: Origin) {
        let Bodies { request, replies, content_type, sent } = bodies;
        let request = request.filter(|_| self.recording != Recording::Metadata);
        let piece = |at: usize| request.map_or("", |request| &request.text[request.pieces[at].range.clone()]);
        let count = request.map_or(0, |request| request.pieces.len());
        let pieces: Vec<_> = (0..count).map(|at| Digest::of(piece(at).as_bytes())).collect();
        let is_turn = matches!(exchange.operation, Operation::Generate | Operation::Compact) && request.is_some();
        let is_poll = exchange.operation == Operation::Retrieve && self.recording != Recording::Metadata;

        let mut journal = lock(&self.journal);
        if journal.pieces.remembered() + journal.messages.remembered() + journal.parsed.len() > REMEMBERED {
            journal.forget();
        }
        if is_turn || is_poll {
            exchange.dialogue = Some(journal.dialogue(request, &pieces, replies));
        }
        if self.recording == Recording::Full {
            let request = journal.pieces.encode(&pieces, |at| piece(at).to_owned());
            exchange.wire = Some(Wire::new(request, content_type, sent));
        }
        let effect = Effects::describe(&exchange);
        journal.backlog.push_back(exchange);
        if let Err(cause) = self.write(&mut journal) {
            tracing::error!(%cause, "the Gateway refuses calls until the journal takes its exchanges");
        }
        drop(journal);
        if let Some(effect) = effect {
            self.effects.add(effect, origin);
        }
    }

    /// Writes what is waiting. No call may begin while this fails, so nothing goes unrecorded.
    pub(crate) fn catch_up(&self) -> Result<()> {
        if self.is_behind.load(Ordering::Acquire) { self.write(&mut lock(&self.journal)) } else { Ok(()) }
    }

    fn write(&self, journal: &mut Journal) -> Result<()> {
        while let Some(exchange) = journal.backlog.front() {
            if let Err(cause) = self.recorder().record(exchange) {
                self.is_behind.store(true, Ordering::Release);
                return Err(Error::Unrecorded { exchanges: journal.backlog.len(), cause });
            }
            journal.backlog.pop_front();
        }
        self.is_behind.store(false, Ordering::Release);
        Ok(())
    }
}

impl Journal {
    fn forget(&mut self) {
        [&mut self.messages, &mut self.tools, &mut self.pieces].into_iter().for_each(Encoder::forget);
        self.parsed.clear();
    }

    fn dialogue(&mut self, request: Option<&Request>, pieces: &[Digest], replies: Vec<Message>) -> Dialogue {
        let (mut digests, mut messages) = (Vec::with_capacity(pieces.len() + 1), Vec::with_capacity(pieces.len() + 1));
        for (request, (at, piece)) in
            request.iter().flat_map(|request| request.history().map(move |found| (request, found)))
        {
            let mut message = None;
            let known = self.parsed.entry((request.api, piece.holds, pieces[at]));
            digests.push(*known.or_insert_with(|| digest(message.insert(request.message(piece)))));
            messages.push(message);
        }
        let count = replies.len();
        digests.extend(replies.iter().map(digest));
        messages.extend(replies.into_iter().map(Some));
        // Only a message that was parsed just now can be new to the encoder.
        let new =
            |at: usize| messages[at].take().unwrap_or_else(|| Message::new(bundle::transcript::Role::User, Vec::new()));
        let mut dialogue = Dialogue::new(self.messages.encode(&digests, new), count);
        if let Some((request, (at, piece))) = request.and_then(|request| Some((request, request.tools()?))) {
            dialogue.tools = Some(self.tools.encode(&pieces[at..=at], |_| request.value(piece).to_owned()));
        }
        dialogue
    }
}
