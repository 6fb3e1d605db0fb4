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
    transcript::{Message, Part},
};
use pvisor_core::driver::{Context, Origin};

use crate::{
    Error, Result,
    api::{Holds, Piece, Request},
    effects::Effects,
    lock,
    turns::Conversations,
};

/// How many digests of messages, of pieces and of parsed pieces are kept, about 50 MB in all. With more, the
/// Gateway starts afresh and stores messages again.
const REMEMBERED: usize = 133_000;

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
    /// There only if the Attempt takes a checkpoint at each turn.
    pub(crate) conversations: Option<Arc<Conversations>>,
    /// Exchanges refer to earlier ones, so they are encoded and written under one lock.
    journal: Mutex<Journal>,
    /// The digest of the message in each piece that has been read, so that a history is parsed once.
    parsed: Mutex<HashMap<Key, Digest>>,
    is_behind: AtomicBool,
}

#[derive(Default)]
struct Journal {
    messages: Encoder,
    tools: Encoder,
    pieces: Encoder,
    /// Exchanges that the journal did not take, as on a full disk.
    backlog: VecDeque<Exchange>,
}

/// All that decides which message a piece holds.
type Key = (Api, Holds, Option<bool>, Digest);

/// The messages of one exchange, ready to be encoded.
struct Said<'a> {
    digests: Vec<Digest>,
    messages: Vec<Entry<'a>>,
    replies: usize,
}

enum Entry<'a> {
    Read(Message),
    /// An earlier call held the same piece, so it is seldom needed.
    Known(&'a Request, &'a Piece),
}

/// It is never stored. Plain text is spared the escaping, and its first byte tells it from JSON.
fn digest(message: &Message) -> Digest {
    match message.parts.as_slice() {
        [Part::Text { text, .. }] => Digest::of(&[&[message.role as u8], text.as_bytes()].concat()),
        _ => Digest::of(&serde_json::to_vec(message).unwrap_or_default()),
    }
}

impl Capture {
    pub(crate) fn new(context: Context, recording: Recording) -> Self {
        let effects = Effects::new(context.clone());
        Self {
            conversations: context.turns().map(Conversations::new),
            context,
            recording,
            effects,
            journal: Mutex::default(),
            parsed: Mutex::default(),
            is_behind: AtomicBool::new(false),
        }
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

        let said = (is_turn || is_poll).then(|| self.read(request, &pieces, replies));
        let effect = Effects::describe(&exchange);

        let mut journal = lock(&self.journal);
        journal.forget_if_full();
        exchange.dialogue = said.map(|said| journal.dialogue(request, &pieces, said));
        if self.recording == Recording::Full {
            let request = journal.pieces.encode(&pieces, |at| piece(at).to_owned());
            exchange.wire = Some(Wire::new(request, content_type, sent));
        }
        journal.backlog.push_back(exchange);
        if let Err(cause) = self.write(&mut journal) {
            tracing::error!(%cause, "the Gateway refuses calls until the journal takes its exchanges");
        }
        drop(journal);
        if let Some(effect) = effect {
            self.effects.add(effect, origin);
        }
    }

    /// Parses and hashes what is new, with no lock held meanwhile, since every call waits for the journal's.
    fn read<'a>(&self, request: Option<&'a Request>, pieces: &[Digest], replies: Vec<Message>) -> Said<'a> {
        let history = request.into_iter().flat_map(|request| {
            request
                .history()
                .map(move |(at, piece)| (request, piece, (request.api, piece.holds, piece.is_error, pieces[at])))
        });
        let known: Vec<_> = {
            let parsed = lock(&self.parsed);
            history.map(|(request, piece, key)| (request, piece, key, parsed.get(&key).copied())).collect()
        };
        let (count, mut learnt) = (known.len() + replies.len(), Vec::new());
        let mut said =
            Said { digests: Vec::with_capacity(count), messages: Vec::with_capacity(count), replies: replies.len() };
        for (request, piece, key, known) in known {
            let (digest, entry) = match known {
                Some(digest) => (digest, Entry::Known(request, piece)),
                None => {
                    let message = request.message(piece);
                    let digest = digest(&message);
                    learnt.push((key, digest));
                    (digest, Entry::Read(message))
                }
            };
            said.digests.push(digest);
            said.messages.push(entry);
        }
        said.digests.extend(replies.iter().map(digest));
        said.messages.extend(replies.into_iter().map(Entry::Read));
        let mut parsed = lock(&self.parsed);
        if parsed.len() > REMEMBERED {
            parsed.clear();
        }
        parsed.extend(learnt);
        said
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
    fn forget_if_full(&mut self) {
        if self.pieces.remembered() + self.messages.remembered() > 2 * REMEMBERED {
            [&mut self.messages, &mut self.tools, &mut self.pieces].into_iter().for_each(Encoder::forget);
        }
    }

    fn dialogue(&mut self, request: Option<&Request>, pieces: &[Digest], said: Said<'_>) -> Dialogue {
        let Said { digests, mut messages, replies } = said;
        let new = |at: usize| match &mut messages[at] {
            Entry::Read(message) => Message::new(message.role, std::mem::take(&mut message.parts)),
            // The call that read it has yet to be written, or the encoder has started afresh.
            Entry::Known(request, piece) => request.message(piece),
        };
        let mut dialogue = Dialogue::new(self.messages.encode(&digests, new), replies);
        if let Some((request, (at, piece))) = request.and_then(|request| Some((request, request.tools()?))) {
            dialogue.tools = Some(self.tools.encode(&pieces[at..=at], |_| request.value(piece).to_owned()));
        }
        dialogue
    }
}
