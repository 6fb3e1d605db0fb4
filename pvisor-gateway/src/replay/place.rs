//! Finding a request's place: the earlier reply that it goes on from.
//!
//! Prompts and observations differ between runs, and the replies do not. So a history is read from
//! its end up to the first reply that is known. Reading the record and serving a replay do that alike.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bundle::transcript::{Message, Part, Role};

use super::Said;

/// How many equal replies are weighed against each other.
const CANDIDATES: usize = 64;
/// In how many messages one reply may come back.
const PIECES: usize = 256;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What stays of messages when a client drops reasoning, re-splits text and re-spells arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Print {
    /// A polynomial in the text's bytes, without white space.
    text: u64,
    length: u32,
    names: u64,
    ids: u64,
    arguments: u64,
}

const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

impl Print {
    pub(super) fn of(message: &Message) -> Self {
        let print = |part: &Part| match part {
            Part::Text { text, .. } | Part::ToolResult { content: text, .. } => {
                let bytes = text.bytes().filter(|byte| !byte.is_ascii_whitespace());
                bytes.fold(Self::default(), |print, byte| {
                    print.then(Self { text: byte.into(), length: 1, ..Self::default() })
                })
            }
            Part::ToolCall { id, name, arguments, .. } => Self {
                names: hash(name),
                ids: if id.is_empty() { 0 } else { hash(id) },
                arguments: words(arguments, |c| !c.is_alphanumeric()).fold(0, u64::wrapping_add),
                ..Self::default()
            },
            Part::Other { data, .. } => {
                Self { names: data["encrypted_content"].as_str().map_or(0, hash), ..Self::default() }
            }
            _ => Self::default(),
        };
        message.parts.iter().map(print).fold(Self::default(), Self::then)
    }

    /// What a request says, apart from its instructions.
    pub(crate) fn of_prompt(said: &[Arc<Message>]) -> Self {
        said.iter()
            .filter(|said| said.role != Role::System)
            .map(|said| Self::of(said))
            .fold(Self::default(), Self::then)
    }

    fn then(self, next: Self) -> Self {
        Self {
            text: self.text.wrapping_mul(BASE.wrapping_pow(next.length)).wrapping_add(next.text),
            length: self.length.wrapping_add(next.length),
            names: self.names.wrapping_add(next.names),
            ids: self.ids.wrapping_add(next.ids),
            arguments: self.arguments.wrapping_add(next.arguments),
        }
    }

    /// A reply is known as a whole, or else by its calls' ids, or where the client has none, by its words.
    fn keys(self) -> impl Iterator<Item = u64> {
        [Some(hash(self)), (self.ids != 0).then_some(self.ids), Some(hash((self.text, self.names)))]
            .into_iter()
            .flatten()
    }
}

fn words(text: &str, is_gap: fn(char) -> bool) -> impl Iterator<Item = u64> {
    text.split(is_gap).filter(|word| !word.is_empty()).map(hash)
}

/// The words of a request, for telling apart those that go on from one reply, or from none.
pub(super) struct Wording {
    prompt: HashSet<u64>,
    system: HashSet<u64>,
}

impl Wording {
    pub(super) fn of(said: &[Arc<Message>]) -> Self {
        let set = |system: bool| {
            let parts = said.iter().filter(|said| (said.role == Role::System) == system).flat_map(|said| &said.parts);
            let texts = parts.filter_map(|part| match part {
                Part::Text { text, .. } | Part::ToolResult { content: text, .. } => Some(text),
                _ => None,
            });
            texts.flat_map(|text| words(text, char::is_whitespace)).collect()
        };
        Self { prompt: set(false), system: set(true) }
    }

    /// From 0 to 3,000,000. The prompt counts twice as much as the instructions.
    pub(super) fn likeness(&self, other: &Self) -> u64 {
        let shared = |one: &HashSet<u64>, other: &HashSet<u64>| {
            let both = one.intersection(other).count() as u64;
            (both * 1_000_000).checked_div((one.len() + other.len()) as u64 - both).unwrap_or(1_000_000)
        };
        2 * shared(&self.prompt, &other.prompt) + shared(&self.system, &other.system)
    }
}

/// What tells one conversation from another that got the same reply.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Landmarks {
    /// The message that the reply answered.
    last: Print,
    /// How many messages came before the reply.
    length: usize,
    /// What the conversation began with.
    pub(super) opening: Print,
}

/// Where a request stands.
pub(crate) struct Place {
    /// The step whose reply it goes on from.
    pub(crate) parent: Option<usize>,
    /// What follows that reply, or all of the history.
    pub(crate) fresh: Said,
    pub(crate) landmarks: Landmarks,
}

struct Known {
    reply: Print,
    landmarks: Landmarks,
    continued: bool,
}

/// The replies that have been given.
#[derive(Default)]
pub(crate) struct Places {
    known: HashMap<usize, Known>,
    by_key: HashMap<u64, Vec<usize>>,
    /// By the provider's id of a reply or a conversation.
    by_id: HashMap<String, usize>,
    /// The keys of the replies that a live model gave.
    live: HashSet<u64>,
}

impl Places {
    pub(crate) fn add(&mut self, step: usize, reply: &Message, landmarks: Landmarks) {
        let reply = Print::of(reply);
        if self.known.insert(step, Known { reply, landmarks, continued: false }).is_none_or(|old| old.reply != reply) {
            reply.keys().for_each(|key| self.by_key.entry(key).or_default().push(step));
        }
    }

    /// Keeps a live reply from passing for a recorded one that merely has the same words and tools.
    pub(super) fn add_live(&mut self, reply: &Message) {
        self.live.extend(Print::of(reply).keys());
    }

    /// Notes the id under which the provider keeps a step, and the conversation that now ends with it.
    pub(crate) fn name(&mut self, step: usize, reply_id: Option<&str>, continues: Option<&str>) {
        let conversation = continues.filter(|id| id.starts_with("conv"));
        self.by_id.extend(reply_id.into_iter().chain(conversation).map(|id| (id.to_owned(), step)));
    }

    pub(super) fn named(&self, id: &str) -> Option<usize> {
        self.by_id.get(id).copied()
    }

    pub(crate) fn go_on_from(&mut self, step: usize) {
        self.known.entry(step).and_modify(|known| known.continued = true);
    }

    pub(super) fn is_continued(&self, step: usize) -> bool {
        self.known.get(&step).is_some_and(|known| known.continued)
    }

    /// Only as much of the history is read as it takes, which keeps reading a long record linear.
    pub(crate) fn locate(
        &self,
        (length, backwards): (usize, impl Iterator<Item = Arc<Message>>),
        continues: Option<&str>,
    ) -> Place {
        let mut history = History { length, read: Vec::new(), rest: backwards };
        let (mut at, mut parent) = (0, None);
        while parent.is_none() && history.get(at).is_some() {
            let mut prints = Vec::<Print>::new();
            while prints.len() < PIECES
                && let Some(piece) = history.get(at + prints.len()).filter(|said| said.role == Role::Assistant)
            {
                prints.push(Print::of(piece).then(prints.last().copied().unwrap_or_default()));
            }
            let mut longest_first = prints.iter().enumerate().rev();
            parent = longest_first.find_map(|(more, &print)| self.recognize(print, &mut history, at + more + 1));
            at += if parent.is_some() { 0 } else { prints.len().max(1) };
        }
        let parent = parent.or_else(|| self.named(continues?));
        let last = history.get(0).map(|said| Print::of(said)).unwrap_or_default();
        let inherited = parent.and_then(|parent| self.known.get(&parent)).map(|known| known.landmarks.opening);
        let opening = inherited.unwrap_or_else(|| history.opening());
        history.read.truncate(at);
        history.read.reverse();
        Place { parent, fresh: history.read, landmarks: Landmarks { last, length, opening } }
    }

    /// The step that gave this reply, which stands after the message at `before`.
    fn recognize<I>(&self, reply: Print, history: &mut History<I>, before: usize) -> Option<usize>
    where
        I: Iterator<Item = Arc<Message>>,
    {
        let closest = reply.keys().find(|key| self.by_key.contains_key(key) || self.live.contains(key))?;
        let steps = self.by_key.get(&closest)?;
        if let [only] = steps[..] {
            return Some(only);
        }
        let last = history.get(before).map(|said| Print::of(said)).unwrap_or_default();
        let likeness = |known: &Known| {
            (known.reply.text == reply.text, known.reply.arguments == reply.arguments, known.landmarks.last == last)
        };
        let candidates = steps.iter().rev().take(CANDIDATES).filter_map(|step| Some((*step, self.known.get(step)?)));
        let best = candidates.clone().map(|(_, known)| likeness(known)).max()?;
        let tied: Vec<_> = candidates.filter(|(_, known)| likeness(known) == best).collect();
        let first = tied.first()?.1.landmarks.opening;
        let is_one_conversation = tied.iter().all(|(_, known)| known.landmarks.opening == first);
        let opening = if is_one_conversation { first } else { history.opening() };
        let position = history.length.saturating_sub(before);
        let rank = |&(step, known): &(usize, &Known)| {
            (known.landmarks.opening == opening, known.landmarks.length == position, !known.continued, step)
        };
        tied.into_iter().max_by_key(rank).map(|(step, _)| step)
    }
}

/// A history, from its end.
struct History<I> {
    length: usize,
    read: Said,
    rest: I,
}

impl<I: Iterator<Item = Arc<Message>>> History<I> {
    fn get(&mut self, at: usize) -> Option<&Arc<Message>> {
        let wanted = (at + 1).saturating_sub(self.read.len());
        self.read.extend(self.rest.by_ref().take(wanted));
        self.read.get(at)
    }

    fn opening(&mut self) -> Print {
        self.read.extend(&mut self.rest);
        let prompts = self.read.iter().rev().take_while(|said| said.role != Role::Assistant);
        Print::of_prompt(&prompts.cloned().collect::<Said>())
    }
}
