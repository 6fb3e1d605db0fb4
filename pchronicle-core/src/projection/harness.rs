//! Applies what is known of a coding agent's habits to the messages and the tools of its calls.

use std::{collections::HashSet, sync::Arc};

use bundle::{
    exchange::Exchange,
    harness::{self, Harness},
    transcript::{Message, Part, Role},
};

use crate::json::Json;

/// The agent that made a call, by its header or else by its system prompt.
///
/// An exchange without a header has none. So those that release 0.1 recorded keep the steps that were labelled.
pub(super) fn identify(exchange: &Exchange, system: &[Arc<Message>]) -> Option<Harness> {
    let by_header = Harness::from_user_agent(exchange.user_agent.as_ref()?).map(|(harness, _)| harness);
    by_header.or_else(|| match system.first()?.parts.first()? {
        Part::Text { text, .. } => Harness::from_system_prompt(text),
        _ => None,
    })
}

/// The tools that a message defines, as Codex's `additional_tools` does.
pub(super) fn defined_tools(message: &Message) -> Option<&serde_json::Value> {
    match message.parts.as_slice() {
        [Part::Other { data, .. }] if message.role == Role::System && data["type"] == "additional_tools" => {
            data.get("tools")
        }
        _ => None,
    }
}

/// Every tool in these lists once, since agents load further ones as they go.
pub(super) fn all_tools<'a>(lists: impl Iterator<Item = &'a Arc<String>>) -> Option<Json> {
    let mut seen = HashSet::new();
    let lists = lists.filter(|list| seen.insert(Arc::as_ptr(list))).filter_map(|list| Json::parse(list).ok());
    let mut lists: Vec<_> = lists.collect();
    if lists.len() < 2 {
        return lists.pop();
    }
    let (mut tools, mut names) = (Vec::new(), HashSet::new());
    for tree in lists.iter().map(Json::tree) {
        for tool in tree.root().items() {
            let name = tool.get("function").or(tool).get("name").or(tool);
            let key = if tool.get("tools").exists() { tool } else { name };
            tools.extend(names.insert(key.to_json().as_json_text().to_owned()).then(|| tool.to_json()));
        }
    }
    Some(Json::array(tools))
}

/// Who a part of a message is really from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Voice {
    /// Whoever its role says.
    Stated,
    /// The harness, in the user's name.
    Harness,
    /// The user, while the agent worked.
    MidTurn,
}

/// Cuts a message to the model where the speaker changes.
pub(super) fn split(message: Message) -> Vec<(Voice, Message)> {
    let (role, mut pieces) = (message.role, Vec::<(Voice, Message)>::new());
    let mut typed = Vec::new();
    for part in message.parts {
        let (text, is_users) = match &part {
            Part::Text { text, .. } => (text.as_str(), role == Role::User),
            Part::ToolResult { content, .. } if content.trim_end().ends_with("</system-reminder>") => {
                (&**content, false)
            }
            _ => ("", false),
        };
        let found = harness::mid_turn_prompts(text);
        typed.extend(found.iter().map(|prompt| (Voice::MidTurn, Message::text(Role::User, *prompt))));
        let voice = match is_users.then(|| harness::prompt(text)) {
            Some(prompt) if !found.is_empty() && prompt.is_none_or(|prompt| found.contains(&prompt)) => continue,
            Some(None) if !text.trim().is_empty() => Voice::Harness,
            _ => Voice::Stated,
        };
        match pieces.last_mut().filter(|(last, _)| *last == voice) {
            Some((_, piece)) => piece.parts.push(part),
            None => pieces.push((voice, Message::new(role, vec![part]))),
        }
    }
    pieces.extend(typed);
    pieces
}
