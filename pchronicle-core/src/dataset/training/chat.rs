//! A run as the messages of OpenAI's fine-tuning formats.

use std::collections::{BTreeMap, HashSet};

use bundle::transcript::{Message as Said, Part, Role};
use serde::Serialize;

use super::tools::{self, Tools};
use crate::json::Json;
use crate::model::{Content, Relation, Speaker, Step, Trajectory};

pub(super) type Counts = BTreeMap<String, u64>;

pub(super) fn count(counts: &mut Counts, name: &str, more: usize) {
    if more > 0 {
        *counts.entry(name.to_owned()).or_default() += more as u64;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(super) struct Message {
    role: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Call {
    id: String,
    r#type: &'static str,
    function: Function,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Function {
    name: String,
    arguments: String,
}

#[derive(Serialize)]
struct Weighted<'a> {
    #[serde(flatten)]
    message: &'a Message,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u8>,
}

#[derive(Serialize)]
struct Input<M> {
    messages: Vec<M>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tools: Vec<Json>,
}

#[derive(Serialize)]
struct Pair<'a> {
    input: Input<&'a Message>,
    preferred_output: [&'a Message; 1],
    non_preferred_output: [&'a Message; 1],
}

pub(super) struct Chat {
    /// Each message, and whether it is a reply that this run's model gave.
    messages: Vec<(Message, bool)>,
    tools: Tools,
}

impl Chat {
    pub(super) fn new(mut trajectory: Trajectory, counts: &mut Counts) -> Self {
        let (run, steps) = (&trajectory.run, &mut trajectory.steps);
        let before = steps.len();
        steps.retain(|step| step.extra.get("superseded").is_none_or(|flag| flag.as_json_text() != "true"));
        count(counts, "replies_never_used", before - steps.len());
        cut_at_media(steps, counts);
        let is_replay = run.links.parent.as_ref().is_some_and(|parent| parent.relation == Relation::Replay);
        let replayed =
            run.extra.get("parent_replies").filter(|_| is_replay).and_then(|n| n.as_json_text().parse().ok());
        let replies = trajectory.steps.iter().filter(|step| step.source == Speaker::Agent).enumerate();
        let mut own =
            replies.map(|(at, step)| at >= replayed.unwrap_or(0) && !step.is_copied && step.llm_call_count != Some(0));

        let mut chat = Self { messages: Vec::new(), tools: Tools::of(trajectory.run.agent.tools.as_ref()) };
        let (mut transcript, mut calls) = (trajectory.transcript().into_iter().peekable(), 0);
        while let Some(said) = transcript.next() {
            let content = Some(said.plain_text()).filter(|text| !text.trim().is_empty());
            if said.role == Role::Assistant {
                let results = transcript.next_if(|next| next.role == Role::Tool).map(|next| next.parts);
                let (reply, answers) = chat.reply(&said, results.unwrap_or_default(), &mut calls);
                let is_own = own.next().unwrap_or_default();
                if content.is_some() || !answers.is_empty() {
                    chat.messages.push((Message { content, ..reply }, is_own));
                    chat.messages.extend(answers.into_iter().map(|answer| (answer, false)));
                }
            } else if content.is_some() {
                let role = if said.role == Role::System { "system" } else { "user" };
                chat.messages.push((Message { role, content, ..Message::default() }, false));
            }
        }
        chat
    }

    /// A reply's calls, and an answer for each. Calls are numbered afresh, since a Source's ids may
    /// recur, and would keep equal conversations from being seen as equal.
    fn reply(&mut self, said: &Said, mut results: Vec<Part>, calls: &mut usize) -> (Message, Vec<Message>) {
        let (mut reply, mut answers) = (Message { role: "assistant", ..Message::default() }, Vec::new());
        for bundle::transcript::ToolCall { id: given, name, arguments, .. } in said.tool_calls() {
            *calls += 1;
            let (id, name, arguments) = (format!("call_{calls}"), tools::name(name), tools::arguments(arguments));
            self.tools.observe(&name, &arguments);
            let answer = results
                .iter()
                .position(|part| matches!(part, Part::ToolResult { tool_call_id: call_id, .. } if call_id == given));
            let content = match answer.map(|at| results.remove(at)) {
                Some(Part::ToolResult { content, .. }) => content,
                _ => String::new(),
            };
            answers.push(Message {
                role: "tool",
                content: Some(content),
                tool_call_id: Some(id.clone()),
                tool_calls: vec![],
            });
            reply.tool_calls.push(Call {
                id,
                r#type: "function",
                function: Function { name, arguments: arguments.to_string() },
            });
        }
        (reply, answers)
    }

    /// How many messages come before the first that a model could be asked to give.
    fn prompt_length(&self) -> usize {
        self.messages.iter().position(|(message, _)| message.role == "user").map_or(usize::MAX, |at| at + 1)
    }

    /// The supervised example, if the run has a reply to learn that is not in `seen` with the same history.
    pub(super) fn example(&self, seen: &mut HashSet<blake3::Hash>, counts: &mut Counts) -> Option<Json> {
        let (mut history, mut messages, prompt) = (blake3::Hasher::new(), Vec::new(), self.prompt_length());
        for (at, (message, is_own)) in self.messages.iter().enumerate() {
            history.update(Json::of(message).as_json_text().as_bytes());
            let cause = match message.role {
                "assistant" if !is_own => Some("replies_copied"),
                "assistant" if at < prompt => Some("replies_without_prompt"),
                "assistant" if !seen.insert(history.finalize()) => Some("replies_duplicated"),
                _ => None,
            };
            cause.inspect(|cause| count(counts, cause, 1));
            messages
                .push(Weighted { message, weight: (message.role == "assistant").then_some(cause.is_none().into()) });
        }
        let Some(last) = messages.iter().rposition(|message| message.weight == Some(1)) else {
            count(counts, "runs_with_nothing_to_learn", 1);
            return None;
        };
        messages.truncate(last + 1);
        let is_blank = |Weighted { message, .. }: &&Weighted<'_>| message.content.as_deref() == Some("");
        count(counts, "calls_with_empty_result", messages.iter().filter(is_blank).count());
        count(counts, "tool_definitions_inferred", self.tools.inferred());
        Some(Json::of(&Input { messages, tools: self.tools.definitions() }))
    }

    /// This run's reply and the other's, where they first part ways after the same history.
    pub(super) fn prefer_to(&self, other: &Self) -> Option<Json> {
        let mut both = self.messages.iter().zip(&other.messages).enumerate();
        let (at, ((preferred, is_own), (rejected, is_theirs))) = both.find(|(_, (one, other))| one.0 != other.0)?;
        (*is_own && *is_theirs && at >= self.prompt_length()).then(|| {
            let messages = self.messages[..at].iter().map(|(message, _)| message).collect();
            let input = Input { messages, tools: self.tools.with(&other.tools).definitions() };
            Json::of(&Pair { input, preferred_output: [preferred], non_preferred_output: [rejected] })
        })
    }
}

/// Redaction cannot see into media, and a reply without the media that it answers would teach guessing.
fn cut_at_media(steps: &mut Vec<Step>, counts: &mut Counts) {
    let asks = |step: &Step| {
        [&step.system_prompt, &step.user_prompt].into_iter().flatten().chain([&step.message]).any(has_media)
    };
    let gets = |step: &Step| {
        let results = step.tool_calls.iter().flat_map(|call| &call.results).chain(&step.results);
        results.into_iter().any(|result| has_media(&result.content))
    };
    if let Some(at) = steps.iter().position(|step| asks(step) || gets(step)) {
        steps.truncate(if asks(&steps[at]) { at } else { at + 1 });
        count(counts, "runs_cut_at_media", 1);
    }
}

pub(super) fn has_media(content: &Content) -> bool {
    content.structured.as_ref().is_some_and(|parts| {
        parts.tree().root().items().any(|part| {
            let is_media =
                |kind: &str| ["image", "audio", "video", "document", "file"].iter().any(|it| kind.contains(it));
            let payloads = part.pick(["source", "image_url", "input_audio", "file", "data", "file_id", "file_data"]);
            part.get("type").as_str().is_some_and(is_media) && payloads.iter().any(|payload| payload.exists())
                || part.pick(["inlineData", "fileData"]).iter().any(|payload| payload.exists())
        })
    })
}
