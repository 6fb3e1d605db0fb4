//! Reports data that a reader passes over although it looks like a message, a call, usage or a score.
//!
//! Many tools wrap a known format in keys of their own. Such a file is read, and would otherwise give wrong figures
//! without a word.

use pchronicle_core::format::Output;
use pchronicle_core::json::{Kind, Node};
use pchronicle_core::model::{Step, Trajectory};

/// How far below a key to look.
const DEPTH: usize = 4;
/// How many of a list's items stand for all of them.
const ITEMS: usize = 8;

/// What a reader may have missed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fact {
    Message,
    Call,
    Usage,
    Score,
}

/// The facts to look for. One that a run or a step already has is often repeated beside it, and is no loss.
#[derive(Clone, Copy)]
pub(crate) struct Lacking([bool; 4]);

impl Lacking {
    pub(crate) fn only(fact: Fact) -> Self {
        Self(std::array::from_fn(|at| at == fact as usize))
    }

    pub(crate) fn in_step(step: &Step) -> Self {
        let is_silent = step.message.is_empty() && step.tool_calls.is_empty();
        Self([is_silent, step.tool_calls.is_empty(), step.usage.is_empty(), true])
    }

    pub(crate) fn in_run(Trajectory { run, steps, .. }: &Trajectory) -> Self {
        let has_no_call = steps.iter().all(|step| step.tool_calls.is_empty());
        Self([true, has_no_call, steps.iter().all(|step| step.usage.is_empty()), run.reward.is_none()])
    }

    /// For a producer's free-form data, which may quote any conversation.
    pub(crate) fn figures(self) -> Self {
        self.without(Fact::Message).without(Fact::Call)
    }

    pub(crate) fn without(mut self, fact: Fact) -> Self {
        self.0[fact as usize] = false;
        self
    }

    /// Reports the first sign of each fact among some members of an object.
    pub(crate) fn report<'a>(mut self, members: impl IntoIterator<Item = (&'a str, Node<'a>)>, out: &mut Output<'_>) {
        for (key, value) in members {
            self.search(key, value, 0, out);
        }
    }

    fn search(&mut self, key: &str, value: Node<'_>, depth: usize, out: &mut Output<'_>) {
        if value.is_blank() || self.0 == [false; 4] {
            return;
        }
        if let Some(fact) = fact_of(key, value, depth).filter(|fact| self.0[*fact as usize]) {
            *self = self.without(fact);
            report(fact, value, out);
        }
        if depth < DEPTH {
            value.entries().for_each(|(key, value)| self.search(key, value, depth + 1, out));
            value.items().take(ITEMS).for_each(|item| self.search("", item, depth + 1, out));
        }
    }
}

pub(crate) fn report(fact: Fact, value: Node<'_>, out: &mut Output<'_>) {
    let (what, result) = match fact {
        Fact::Message => ("a message", "makes no step"),
        Fact::Call => ("a tool call", "is not among the calls"),
        Fact::Usage => ("tokens or a cost", "is not counted"),
        Fact::Score => ("a score", "is not the run's reward"),
    };
    out.warn(value, format_args!("this looks like {what}, but the format has no such place for it, so it {result}"));
}

/// Reports a part of a message that the reader does not know, if it says or calls something.
pub(crate) fn report_part(part: Node<'_>, out: &mut Output<'_>) {
    let [kind, function_call, said @ ..] = part.pick(["type", "functionCall", "text", "value", "content", "thinking"]);
    let kind = kind.as_str().unwrap_or_default();
    if function_call.exists() || ["tool", "function", "call"].iter().any(|word| kind.contains(word)) {
        report(Fact::Call, part, out);
    } else if said.into_iter().chain(part.as_str().map(|_| part)).any(|text| !text.is_blank()) {
        report(Fact::Message, part, out);
    }
}

fn fact_of(key: &str, value: Node<'_>, depth: usize) -> Option<Fact> {
    let name: String =
        key.chars().take(40).filter(char::is_ascii_alphabetic).map(|it| it.to_ascii_lowercase()).collect();
    let is_amount = |node: Node<'_>| node.as_f64().is_some_and(|amount| amount > 0.0);
    let inside = || value.entries().map(|(_, value)| value).chain(value.items().take(ITEMS));
    let counts_tokens = (name.contains("token") && !name.contains("max") && !name.contains("per"))
        && ["prompt", "input", "output", "completion", "total", "candidates", "sent", "received"]
            .iter()
            .any(|word| name.contains(word));
    let is_cost = matches!(&*name, "cost" | "costusd" | "totalcost" | "totalcostusd" | "instancecost");
    let [role, kind] = value.pick(["role", "type"]);
    let has = |keys| value.pick::<4>(keys).iter().any(|value| !value.is_blank());
    match &*name {
        _ if (counts_tokens || is_cost) && is_amount(value) => Some(Fact::Usage),
        "usage" | "tokens" | "tokenusage" | "usagemetadata"
            if is_amount(value) || value.entries().any(|(_, count)| is_amount(count)) =>
        {
            Some(Fact::Usage)
        }
        _ if (["reward", "rewards", "score", "scores"].iter().any(|word| name.ends_with(word))
            || matches!(&*name, "grade" | "accuracy"))
            && (value.as_f64().is_some()
                || inside().any(|it| matches!(it.kind(), Kind::Number | Kind::Bool | Kind::Object))) =>
        {
            Some(Fact::Score)
        }
        // A request's `function_call` only chooses a tool, and has no arguments.
        "toolcalls" | "toolcall" | "functioncalls" | "functioncall" | "tooluses" | "tooluse" | "toolinvocations"
            if value.kind() == Kind::Array
                || has(["arguments", "args", "input", "function"])
                || value.as_str().is_some_and(|text| text.starts_with(['[', '{'])) =>
        {
            Some(Fact::Call)
        }
        _ if matches!(kind.as_str(), Some("tool_use" | "tool_call" | "function_call")) => Some(Fact::Call),
        _ if role.as_str().is_some() && has(["content", "parts", "text", "tool_calls"]) => Some(Fact::Message),
        "system" | "systemprompt" | "systeminstruction" | "systemmessage" | "instructions" | "response"
        | "completion" | "output" | "chosen" | "rejected" | "text" | "content" | "message" | "parts"
            if depth == 0 && !matches!(value.kind(), Kind::Number | Kind::Bool) =>
        {
            Some(Fact::Message)
        }
        _ => None,
    }
}
