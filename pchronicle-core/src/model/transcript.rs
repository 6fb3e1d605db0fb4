use bundle::transcript::{self, Message, Part};

use super::{Content, Speaker, Step, Trajectory};
use crate::json::Kind;

impl Trajectory {
    /// The conversation in no provider's shape, copied context included.
    ///
    /// Each agent step gives exactly one assistant message, followed by one tool message if any of its
    /// calls was answered. Prompts attached to a step come before it, and results that belong to no
    /// call come after it as a user message, which is how the model saw them.
    pub fn transcript(&self) -> Vec<Message> {
        let mut messages = Vec::with_capacity(self.steps.len() * 2);
        for step in &self.steps {
            let prompts =
                [(transcript::Role::System, &step.system_prompt), (transcript::Role::User, &step.user_prompt)];
            for (role, prompt) in prompts {
                messages.extend(
                    prompt.iter().filter(|prompt| !prompt.is_empty()).map(|prompt| Message::new(role, parts(prompt))),
                );
            }
            let said = said(step);
            if step.source == Speaker::Agent || !said.parts.is_empty() {
                messages.push(said);
            }
            let answers = step.tool_calls.iter().filter_map(|call| {
                let content = call.result_text()?.into_owned();
                Some(Part::tool_result_with_status(&call.tool_call_id, content, call.is_error()))
            });
            let unlinked = step.results.iter().flat_map(|result| parts(&result.content));
            let after = [
                Message::new(transcript::Role::Tool, answers.collect()),
                Message::new(transcript::Role::User, unlinked.collect()),
            ];
            messages.extend(after.into_iter().filter(|message| !message.parts.is_empty()));
        }
        messages
    }
}

fn said(step: &Step) -> Message {
    let role = match step.source {
        Speaker::Agent => transcript::Role::Assistant,
        Speaker::User => transcript::Role::User,
        // Harnesses send their own context in the user's name, and readers remember that.
        Speaker::System if step.extra.get("role").is_some_and(|role| role.as_json_text() == "\"user\"") => {
            transcript::Role::User
        }
        Speaker::System => transcript::Role::System,
    };
    let reasoning = step.reasoning.iter().map(Part::reasoning);
    let calls = step.tool_calls.iter().map(|call| {
        Part::tool_call(
            call.tool_call_id.clone(),
            call.function_name.clone(),
            call.arguments.tree().root().as_str().unwrap_or(call.arguments.as_json_text()),
        )
    });
    Message::new(role, reasoning.chain(parts(&step.message)).chain(calls).collect())
}

fn parts(content: &Content) -> Vec<Part> {
    let text = |text: &str| Part::text(text);
    let tree = content.structured.as_ref().map(|structured| structured.tree());
    let typed = |tree: &&crate::json::Tree<'_>| {
        tree.root().kind() == Kind::Array && tree.root().items().all(|part| part.get("type").as_str().is_some())
    };
    let Some(tree) = tree.as_ref().filter(typed) else {
        return (!content.text.is_empty()).then(|| text(&content.text)).into_iter().collect();
    };
    let part = |part: crate::json::Node<'_>| match part.get("text").as_str() {
        Some(words) => text(words),
        None => {
            let json = part.to_json();
            serde_json::from_str(json.as_json_text()).map_or_else(|_| text(json.as_json_text()), Part::other)
        }
    };
    tree.root().items().map(part).collect()
}
