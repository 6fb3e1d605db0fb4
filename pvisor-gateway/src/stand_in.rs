//! Tells the model of a denied tool call, through an agent that knows nothing of denials.
//!
//! In the reply, the denied call gives way to a stand-in: a call of a tool that no agent has. The agent runs the other
//! calls, and answers the stand-in with an error of its own. In each later request the true call is put back, and that
//! error becomes the denial. So the model's history is what the model wrote, and each request stays one model call.

mod history;
mod reply;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
};

use bundle::{
    Digest,
    transcript::{Message, Part, Role, ToolCall},
};
use serde_json::{Value, json};

use crate::{
    api::{Holds, Request},
    json::Json,
    lock,
};
pub(crate) use history::Restored;
pub(crate) use reply::replace_calls;

/// What the name of each stand-in begins with. Hexadecimal digits follow.
const PREFIX: &str = "pvisor_denied_";
const DIGITS: usize = 16;
/// How many are kept. An older one stays in the history as it is, where its argument gives the reason.
const REMEMBERED: usize = 10_000;
const UNRUN: &str = "not run, because another tool call of the same reply was denied";

/// A denied call of one message.
#[derive(Clone, Debug)]
pub(crate) struct DeniedCall {
    /// Which of the reply's alternatives it is in.
    pub(crate) choice: usize,
    /// Its position among that message's calls.
    pub(crate) position: usize,
    /// What the model is to be told of it.
    pub(crate) told: String,
}

/// A failed result for each call of a reply that was not acted on. Providers refuse a history in which any is missing.
pub(crate) fn failed_results(reply: &Message, denied: &[DeniedCall]) -> Message {
    let results = reply.tool_calls().enumerate().map(|(at, call)| {
        let told = denied.iter().find(|denied| denied.position == at).map_or(UNRUN, |denied| &denied.told);
        Part::tool_result_with_status(if call.id.is_empty() { call.name } else { call.id }, told, true)
    });
    Message::new(Role::Tool, results.collect())
}

/// Where a request stands in its conversation.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Turn {
    /// How many messages the client sent.
    pub(crate) messages: usize,
    /// How many replies in a row, up to the last one, had a call denied.
    pub(crate) denials: u32,
}

impl Turn {
    /// Of a request that has no denial in it.
    pub(crate) fn first(request: &Request) -> Self {
        Self { messages: request.pieces.iter().filter(|piece| piece.holds == Holds::Message).count(), denials: 0 }
    }
}

/// A message of the model with its denied calls, and the request that it answered.
#[derive(Debug)]
pub(crate) struct DeniedReply {
    pub(crate) message: Message,
    pub(crate) denied: Vec<DeniedCall>,
    pub(crate) asked: Turn,
}

/// The call that the agent gets in the place of a denied one.
#[derive(Debug)]
pub(crate) struct StandIn {
    name: String,
    reply: Arc<DeniedReply>,
    denied: DeniedCall,
    /// The true call's id, tool and arguments.
    id: String,
    tool: String,
    arguments: String,
    /// The true call in its API's shape, where that says more: a Responses item, or a custom call of Chat.
    original: String,
}

impl StandIn {
    /// One for each denied call. A name is the same in a replay, and differs from turn to turn, since agents stop
    /// without a word when one call comes again and again.
    pub(crate) fn all_of(reply: DeniedReply) -> Vec<Self> {
        let reply = Arc::new(reply);
        let calls: Vec<_> = reply.message.tool_calls().collect();
        let stand_in = |denied: &DeniedCall| {
            let ToolCall { id, name, arguments, .. } = *calls.get(denied.position)?;
            let Turn { messages, denials } = reply.asked;
            let identity = json!([id, name, arguments, denied.told, denied.choice, denied.position, messages, denials]);
            Some(Self {
                name: format!("{PREFIX}{:.DIGITS$}", Digest::of(identity.to_string().as_bytes()).to_string()),
                reply: Arc::clone(&reply),
                denied: denied.clone(),
                id: id.to_owned(),
                tool: name.to_owned(),
                arguments: arguments.to_owned(),
                original: String::new(),
            })
        };
        reply.denied.iter().filter_map(stand_in).collect()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// How many replies in a row, with its own, had a call denied.
    pub(crate) fn denials(&self) -> u32 {
        self.reply.asked.denials.saturating_add(1)
    }

    pub(crate) fn told(&self) -> &str {
        &self.denied.told
    }

    /// Its own arguments. They are for the user, and for a model that is shown the stand-in by another Gateway.
    fn reason(&self) -> String {
        json!({"reason": self.told()}).to_string()
    }
}

/// The stand-ins that a Gateway has handed out.
#[derive(Default)]
pub(crate) struct StandIns(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_name: HashMap<String, Arc<StandIn>>,
    /// For a result that comes without its call, since the provider keeps the history.
    by_id: HashMap<String, Arc<StandIn>>,
    oldest_first: VecDeque<Arc<StandIn>>,
}

impl StandIns {
    pub(crate) fn keep(&self, stand_ins: Vec<StandIn>) {
        let kept = &mut *lock(&self.0);
        for stand_in in stand_ins.into_iter().map(Arc::new) {
            kept.by_name.insert(stand_in.name.clone(), Arc::clone(&stand_in));
            kept.by_id.insert(stand_in.id.clone(), Arc::clone(&stand_in));
            kept.oldest_first.push_back(stand_in);
        }
        for old in kept.oldest_first.drain(..kept.oldest_first.len().saturating_sub(REMEMBERED)) {
            for (map, key) in [(&mut kept.by_name, &old.name), (&mut kept.by_id, &old.id)] {
                if map.get(key).is_some_and(|held| Arc::ptr_eq(held, &old)) {
                    map.remove(key);
                }
            }
        }
    }

    /// Notes calls that were allowed, since some servers use the id of an earlier call again.
    pub(crate) fn allow<'a>(&self, ids: impl Iterator<Item = &'a str>) {
        let mut kept = lock(&self.0);
        ids.for_each(|id| drop(kept.by_id.remove(id)));
    }

    fn is_empty(&self) -> bool {
        lock(&self.0).by_name.is_empty()
    }

    fn named(&self, name: &str) -> Option<Arc<StandIn>> {
        name.starts_with(PREFIX).then(|| lock(&self.0).by_name.get(name).cloned())?
    }

    fn with_id(&self, id: &str) -> Option<Arc<StandIn>> {
        lock(&self.0).by_id.get(id).cloned()
    }

    /// The first that a text names.
    fn mentioned_in(&self, text: &str) -> Option<Arc<StandIn>> {
        text.match_indices(PREFIX).find_map(|(at, _)| self.named(text.get(at..at + PREFIX.len() + DIGITS)?))
    }
}

/// A text as a JSON string.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// An object with these members set to these JSON texts, or left out where the text is empty. The others keep their
/// order and their spelling.
fn with_members(object: Json<'_>, changes: &[(&str, &str)]) -> String {
    let mut members = Vec::new();
    let _ = object.members(|key, value| members.push((String::from_utf8_lossy(&key).into_owned(), value.raw())));
    for &(key, value) in changes {
        match members.iter_mut().rfind(|(own, _)| own == key) {
            Some(member) => member.1 = value,
            None => members.push((key.to_owned(), value)),
        }
    }
    let members = members.iter().filter(|(_, value)| !value.is_empty());
    format!("{{{}}}", members.map(|(key, value)| format!("{}:{value}", quoted(key))).collect::<Vec<_>>().join(","))
}

/// The members of a Responses item that say what is called, and with what.
const CALL_MEMBERS: [&str; 7] = ["type", "name", "namespace", "arguments", "input", "action", "operation"];

/// The members of a failed result for this kind of Responses call, unless that kind cannot carry a text.
fn failed_output(kind: &str, told: &str) -> Option<Value> {
    let mut output = match kind {
        "function_call" | "custom_tool_call" | "local_shell_call" => json!({"output": told}),
        "apply_patch_call" => json!({"status": "failed", "output": told}),
        "shell_call" => {
            json!({"output": [{"stdout": "", "stderr": told, "outcome": {"type": "exit", "exit_code": 126}}]})
        }
        _ => return None,
    };
    output["type"] = format!("{kind}_output").into();
    Some(output)
}
