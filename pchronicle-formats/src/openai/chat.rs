//! Chats: records whose messages are a whole conversation.

use std::collections::HashMap;

use pchronicle_core::format::{Layout, Output, Place, Record, Severity};
use pchronicle_core::json::{Fields, Json, Kind, Node};
use pchronicle_core::model::{Content, Step, ToolResult, Trajectory};

use super::{Shape, message};
use crate::calls::{CallIndex, answer, room_for};
use crate::facts;
use crate::unread::Lacking;

/// A conversation, built message by message.
#[derive(Default)]
struct Chat {
    steps: Vec<Step>,
    calls: CallIndex,
    /// For `function` results: the unanswered calls of each tool, among the first `named` steps.
    by_name: HashMap<String, Vec<(usize, usize)>>,
    named: usize,
    /// Results that came before any step.
    early: Vec<ToolResult>,
}

impl Chat {
    fn add(&mut self, node: Node<'_>, out: &mut Output<'_>) {
        if node.kind() != Kind::Object {
            return out.error(node, "a message is not an object; skipped");
        }
        if !message::is_result(node.get("role")) {
            if self.steps.last().is_some_and(|step| step.tool_calls.iter().any(|call| call.results.is_empty())) {
                out.warn(node, "this message comes before a call of the one before it is answered");
            }
            let mut step = message::step(node, self.steps.len() as i64 + 1, out);
            step.results = std::mem::take(&mut self.early);
            return self.steps.push(step);
        }
        let result = message::result(node, out);
        if self.steps.is_empty() {
            out.warn(node, "a result comes before any call; it is kept unlinked");
            return self.early.push(result);
        }
        if result.tool_call_id.is_none() {
            match node.get("name").as_str().and_then(|name| self.unanswered(name)) {
                Some((step, call)) => return answer(&mut self.steps[step].tool_calls[call].results, result),
                None => out.warn(node, "a result names no call; it is kept unlinked"),
            }
        }
        self.calls.attach(&mut self.steps, result, node, out);
    }

    fn unanswered(&mut self, name: &str) -> Option<(usize, usize)> {
        for (at, step) in self.steps.iter().enumerate().skip(self.named) {
            for (index, call) in step.tool_calls.iter().enumerate().rev() {
                self.by_name.entry(call.function_name.clone()).or_default().push((at, index));
            }
        }
        self.named = self.steps.len();
        let waiting = self.by_name.get_mut(name)?;
        std::iter::from_fn(|| waiting.pop()).find(|&(step, call)| self.steps[step].tool_calls[call].results.is_empty())
    }

    fn finish(self, out: &mut Output<'_>) -> Trajectory {
        let mut trajectory = Trajectory::new(out.new_run());
        trajectory.steps = self.steps;
        let orphans: Vec<_> = self.early.iter().map(|result| &result.content.text).collect();
        trajectory.run.extra.keep_some("unlinked_results", (!orphans.is_empty()).then_some(orphans));
        trajectory
    }
}

/// A chat that is one record.
pub(super) fn whole(record: Node<'_>, messages: Node<'_>, out: &mut Output<'_>) -> Trajectory {
    let mut chat = Chat { steps: Vec::with_capacity(room_for(messages)), ..Chat::default() };
    messages.items().for_each(|message| chat.add(message, out));
    if messages.is_empty() {
        out.warn(messages, "the chat has no message");
    }
    let mut trajectory = chat.finish(out);
    let (Trajectory { run, steps, .. }, mut others) = (&mut trajectory, Vec::new());
    let [_, model, tools, functions] = record.split(["messages", "model", "tools", "functions"], |key, value| {
        // Anthropic's requests and some training sets give the system prompt beside the messages.
        let is_prompt = matches!(key, "system" | "system_prompt") && matches!(value.kind(), Kind::String | Kind::Array);
        let prompt = is_prompt.then(|| Content::from(value)).filter(|prompt| !prompt.is_empty());
        match (prompt, steps.first_mut()) {
            (Some(prompt), Some(first)) if first.message.text == prompt.text => run.extra.keep_node(key, value),
            (Some(prompt), Some(first)) if first.system_prompt.is_none() => first.system_prompt = Some(prompt),
            _ => {
                others.push((key, value));
                run.extra.keep_node(key, value);
            }
        }
    });
    run.agent.model_name = out.text(model);
    run.agent.tools =
        if tools.is_blank() { (!functions.is_blank()).then(|| as_tools(functions)) } else { Some(tools.to_json()) };
    if !tools.is_blank() {
        run.extra.keep_node("functions", functions);
    }
    if !others.is_empty() {
        run.session_id = record.get("session_id").scalar().map(str::to_owned);
        for data in [record, record.get("metadata"), record.get("info")] {
            facts::read(run, data);
        }
        facts::doubt_reward(run, record, out);
        let (free, others): (Vec<_>, Vec<_>) = others.into_iter().partition(|(key, _)| *key == "metadata");
        let lacking = Lacking::in_run(&trajectory);
        lacking.report(others, out);
        lacking.figures().report(free, out);
    }
    trajectory
}

fn as_tools(functions: Node<'_>) -> Json {
    if functions.kind() != Kind::Array {
        return functions.to_json();
    }
    Json::array(functions.items().map(|function| {
        let mut tool = Fields::new();
        tool.keep("type", Json::of("function"));
        tool.keep("function", function);
        Json::from(tool)
    }))
}

/// A chat whose messages are records: the items of a root array, or the lines of a file.
#[derive(Default)]
pub(super) struct Spread {
    /// The chat so far, and which root array it is, if any.
    open: Option<(Chat, Option<u64>)>,
    originals: Vec<Json>,
    /// About how much memory the chat takes.
    held: usize,
    /// Where a message of another format was found, and what it is. The whole chat is then left out.
    foreign: Option<(u64, &'static str)>,
}

impl Spread {
    /// Takes the record if it is a message of such a chat. Otherwise the chat so far is complete.
    pub(super) fn take(&mut self, record: &Record<'_>, shape: &Shape<'_>, out: &mut Output<'_>) -> bool {
        let array = if let Place::Item { array, .. } = record.place { Some(array) } else { None };
        let continues = self.open.as_ref().is_some_and(|(_, open)| *open == array);
        let belongs = match shape {
            Shape::Message => true,
            Shape::LookAlike(_) => continues || record.value.get("role").exists(),
            Shape::Other => continues,
            _ => false,
        };
        if !belongs || !continues {
            self.finish(out);
        }
        if belongs {
            let (chat, _) = self.open.get_or_insert_with(|| (Chat::default(), array));
            self.originals.extend(out.is_lossless().then(|| record.to_json()));
            let bytes = record.value.size() + 2 * size_of::<Step>();
            self.held += bytes;
            out.hold(bytes);
            match shape {
                Shape::Message => chat.add(record.value, out),
                Shape::LookAlike(what) => self.foreign = self.foreign.or(Some((record.line, what))),
                _ => out.error(record.value, "a message has no `role`; skipped"),
            }
        }
        belongs
    }

    pub(super) fn finish(&mut self, out: &mut Output<'_>) {
        let Some((chat, array)) = self.open.take() else { return };
        out.release(std::mem::take(&mut self.held));
        let originals = std::mem::take(&mut self.originals);
        if let Some((line, what)) = self.foreign.take() {
            return out.report_line(Severity::Error, Some(line), format_args!("skipped a chat of {what}"));
        }
        let runs = vec![chat.finish(out)];
        match array {
            Some(_) => out.array_document(&originals, runs),
            None => out.spread_document(&[super::CHATS_NAME], originals, Layout::Lines, Fields::new(), runs),
        }
        out.end_group();
    }
}
