//! Tells which reply a line belongs to.
//!
//! A reply is spread over a line for each block, under one message id. But a side question writes old replies again
//! under a new request id, and proxies give separate replies the same message id.

use std::collections::HashMap;

use pchronicle_core::json::Node;
use pchronicle_core::model::StepIdentity;

use super::Line;
use super::sessions::Memory;

/// What a line is to the replies before it.
pub(super) enum Belonging {
    /// It begins a reply.
    New,
    /// It adds to the reply at this step.
    Part(i64),
    /// It repeats a part of the reply at this step.
    Replay(i64),
}

/// What tells a line from those of other replies.
pub(super) struct Signs<'a> {
    id: &'a str,
    request: Option<u64>,
    /// The first block's id, or the start of its text.
    opening: &'a str,
    /// The size of the prompt, which all lines of a reply share. Some servers state 0 until the last.
    prompt: u64,
}

impl<'a> Signs<'a> {
    pub(super) fn of(line: &Line<'a>, memory: &Memory) -> Option<Self> {
        let [id, content, usage] = line.message.pick(["id", "content", "usage"]);
        let first = content.items().next().unwrap_or(content);
        let opening = first.pick(["id", "text", "thinking"]).into_iter().chain([first]).find_map(Node::as_str);
        let opening = opening.unwrap_or_default();
        let counts = usage.pick(["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"]);
        Some(Self {
            id: id.scalar().filter(|id| !id.is_empty())?,
            request: line.request.map(|request| memory.hash(request)),
            opening: &opening[..opening.floor_char_boundary(128)],
            prompt: counts.iter().filter_map(|it| u64::try_from(it.as_i64()?).ok()).fold(0, u64::saturating_add),
        })
    }

    /// Whether the id has the form of Anthropic's own, which no other session can have by chance.
    fn has_providers_id(&self) -> bool {
        let random = self.id.strip_prefix("msg_").and_then(|rest| rest.rsplit('_').next());
        random.is_some_and(|random| random.len() == 24 && random.starts_with("01"))
    }
}

/// The latest reply with some message id.
struct Reply {
    step: i64,
    request: Option<u64>,
    prompt: u64,
    /// What it is known by, beside its prompt's size, if its id is not enough.
    opening: Option<Box<str>>,
    /// The conversation's [`Heard`] at its latest line.
    heard: Heard,
}

/// How many lines of the other side a conversation has had.
#[derive(Clone, Copy, Default)]
pub(super) struct Heard {
    pub(super) lines: u64,
    /// Those that a person typed between turns.
    pub(super) prompts: u64,
}

#[derive(Default)]
pub(super) struct Replies {
    latest: HashMap<u64, Reply>,
    /// The step of each line, by a hash of its id, its opening and its prompt's size, and again with a size of 0.
    lines: HashMap<u64, i64>,
    pub(super) heard: Heard,
}

impl Replies {
    /// The step that has had this very line.
    fn holder(&self, signs: &Signs<'_>, memory: &Memory) -> Option<i64> {
        self.lines.get(&memory.hash((signs.id, signs.opening, signs.prompt))).copied()
    }

    /// The step whose usage a line that is written again may correct.
    pub(super) fn of_repeat(&self, signs: &Signs<'_>, memory: &Memory) -> Option<i64> {
        self.holder(signs, memory).or_else(|| self.holder(&Signs { prompt: 0, ..*signs }, memory))
    }

    pub(super) fn place(&self, signs: &Signs<'_>, memory: &Memory) -> Belonging {
        let Some(latest) = self.latest.get(&memory.hash(signs.id)) else { return Belonging::New };
        let is_resized = latest.prompt > 0 && signs.prompt > 0 && latest.prompt != signs.prompt;
        match latest.request.zip(signs.request) {
            Some((first, now)) if first == now => Belonging::Part(latest.step),
            Some(_) => self.holder(signs, memory).map_or(Belonging::New, Belonging::Replay),
            // Results may fall between the lines of one reply, but they do not change its prompt.
            None if latest.heard.prompts < self.heard.prompts
                || (is_resized && latest.heard.lines < self.heard.lines) =>
            {
                Belonging::New
            }
            None => Belonging::Part(latest.step),
        }
    }

    /// Notes that a line went to a step, and gives the identity that the step has by now.
    pub(super) fn add(&mut self, signs: &Signs<'_>, step: i64, memory: &Memory) -> StepIdentity {
        for prompt in [signs.prompt, 0] {
            self.lines.insert(memory.hash((signs.id, signs.opening, prompt)), step);
        }
        let begin = |is_unique: bool| Reply {
            step,
            request: signs.request,
            prompt: 0,
            opening: (!is_unique).then(|| signs.opening.into()),
            heard: self.heard,
        };
        let reply = self.latest.entry(memory.hash(signs.id)).or_insert_with(|| begin(signs.has_providers_id()));
        if reply.step != step {
            *reply = begin(false);
        }
        (reply.prompt, reply.heard) = (reply.prompt.max(signs.prompt), self.heard);
        match &reply.opening {
            Some(opening) => StepIdentity::of(&["claude-reply", signs.id, opening, &reply.prompt.to_string()]),
            None => StepIdentity::of(&["claude-reply", signs.id]),
        }
    }
}
