//! OpenAI Messages: chats, and row corpora with one row a model call.

mod chat;
mod message;
mod rows;
mod session;
mod strict;
mod write;

use pchronicle_core::bundle::BoxError;
use pchronicle_core::format::{Detection, Encoder, Input, Layout, Output, Place, ReadError, Record, SourceFormat};
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::Trajectory;

pub(crate) use message::role_named;

const ROWS: &str = "session_steps";
const CHATS_NAME: &str = "openai-messages";
const ROWS_NAME: &str = "openai-rows";

/// OpenAI chats and row corpora: read and validated. Runs from other formats are written as chats,
/// one a line. Its name is `openai-messages`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct OpenAiMessages;

impl OpenAiMessages {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

/// Writes a row corpus, which [`OpenAiMessages`] reads. Its name is `openai-rows`.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct OpenAiRows;

impl OpenAiRows {
    /// The format, for [`Registry::with`](crate::Registry::with).
    pub fn new() -> Self {
        Self
    }
}

enum Shape<'a> {
    Envelope,
    Row,
    /// A whole chat, with its messages.
    Chat(Node<'a>),
    /// One message of a chat that is spread over records.
    Message,
    /// Something like this format that must not be read as it.
    LookAlike(&'static str),
    Other,
}

fn shape<'a>(record: &Record<'a>) -> Shape<'a> {
    let node = record.value;
    let [session, step, messages, response, role] =
        node.pick(["session_id", "step_id", "messages", "response", "role"]);
    let has_roles = |messages: Node<'_>| messages.items().any(|message| message.get("role").exists());
    let unless_foreign =
        |messages: Node<'a>, shape| messages.items().find_map(message::foreign).map_or(shape, Shape::LookAlike);
    match record.place {
        Place::Envelope { .. } => Shape::Envelope,
        Place::Wrapped { .. } => Shape::Row,
        _ if session.exists() && step.exists() && (messages.exists() || response.exists()) => Shape::Row,
        _ if has_roles(messages) => unless_foreign(messages, Shape::Chat(messages)),
        _ if messages.kind() == Kind::Array && messages.is_empty() => Shape::Chat(messages),
        _ if has_roles(node) => unless_foreign(node, Shape::Chat(node)),
        _ if role.exists() => message::foreign(node).map_or(Shape::Message, Shape::LookAlike),
        _ => look_alike(node).map_or(Shape::Other, Shape::LookAlike),
    }
}

fn look_alike(node: Node<'_>) -> Option<&'static str> {
    let [prompt, completion, preferred, input, conversations] =
        node.pick(["prompt", "completion", "preferred_output", "input", "conversations"]);
    if preferred.exists() {
        Some("a preference record, which holds two replies and no trajectory")
    } else if prompt.exists() && completion.exists() {
        Some("a prompt/completion pair, which holds no messages")
    } else if input.items().any(|item| item.get("role").exists()) {
        Some(message::RESPONSES)
    } else if conversations.items().any(|turn| turn.get("from").exists()) {
        Some("a ShareGPT conversation (`from` and `value`), not OpenAI messages")
    } else {
        message::foreign(node)
    }
}

impl SourceFormat for OpenAiMessages {
    fn name(&self) -> &'static str {
        CHATS_NAME
    }

    fn version(&self) -> u32 {
        1
    }

    fn detect(&self, record: &Record<'_>) -> Detection {
        match shape(record) {
            Shape::LookAlike(what) => Detection::Unsupported(what.to_owned()),
            // Only detection refuses these, since Datasets hold some that were read as chats.
            Shape::Chat(messages) if messages.items().any(message::has_value_parts) => {
                Detection::Unsupported("LlamaFactory messages (`value` parts), which are not OpenAI's".to_owned())
            }
            Shape::Chat(messages) => (!messages.is_empty()).into(),
            // A list of people may have a `role` too.
            Shape::Message => {
                (role_named(record.value.get("role")).is_some() && message::says_something(record.value)).into()
            }
            Shape::Other => Detection::No,
            Shape::Envelope | Shape::Row => Detection::Yes,
        }
    }

    fn wrapper_key(&self) -> Option<&'static str> {
        Some(ROWS)
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        let (mut rows, mut spread) = (rows::Corpus::default(), chat::Spread::default());
        while let Some(record) = input.next(out)? {
            let shape = shape(&record);
            if spread.take(&record, &shape, out) {
                continue;
            }
            match shape {
                Shape::Envelope | Shape::Row => rows.add(&record, out),
                Shape::Chat(messages) => {
                    let chat = chat::whole(record.value, messages, out);
                    out.document(&record, vec![chat]);
                    out.end_group();
                }
                Shape::LookAlike(what) => out.error(record.value, format_args!("skipped {what}")),
                Shape::Message | Shape::Other => {
                    out.error(record.value, "neither a chat nor a row: it has no `messages` with roles; skipped")
                }
            }
        }
        spread.finish(out);
        rows.finish(out);
        Ok(())
    }

    fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        strict::validate(input, out)
    }

    fn layout(&self) -> Option<Layout> {
        Some(Layout::Lines)
    }

    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
        runs.iter().for_each(|trajectory| write::chat(trajectory, out));
        Ok(())
    }
}

impl SourceFormat for OpenAiRows {
    fn name(&self) -> &'static str {
        ROWS_NAME
    }

    fn version(&self) -> u32 {
        1
    }

    fn detect(&self, _: &Record<'_>) -> Detection {
        Detection::No
    }

    fn wrapper_key(&self) -> Option<&'static str> {
        Some(ROWS)
    }

    fn read(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        OpenAiMessages.read(input, out)
    }

    fn validate(&self, input: &mut Input<'_>, out: &mut Output<'_>) -> Result<(), ReadError> {
        strict::validate(input, out)
    }

    fn layout(&self) -> Option<Layout> {
        Some(Layout::Wrapped(ROWS))
    }

    fn write(&self, runs: &[Trajectory], out: &mut Encoder<'_>) -> Result<(), BoxError> {
        runs.iter().for_each(|trajectory| write::rows(trajectory, out));
        Ok(())
    }
}
