//! Tool calls and their results, as the document formats have them.

use std::collections::{HashMap, HashSet};

use pchronicle_core::format::Output;
use pchronicle_core::json::{Json, Kind, Node};
use pchronicle_core::model::{Step, ToolResult};

/// Up to this many calls, searching a step is faster than indexing it.
const FEW_CALLS: usize = 8;

/// A list that is longer than this is not trusted for its length, nor for items that are no objects:
/// two bytes of text would each become a step, a call or a result.
pub(crate) const LONG_LIST: usize = 4096;

/// How much room to reserve for what a list's items become.
pub(crate) fn room_for(list: Node<'_>) -> usize {
    list.len().min(LONG_LIST)
}

/// The id of a call that has none.
pub(crate) fn made_up_id(step_id: i64, index: usize) -> String {
    format!("step-{step_id}-tool-{index}")
}

/// Arguments that may be JSON inside a string. With none given, there are none.
pub(crate) fn arguments(node: Node<'_>) -> Json {
    match node.as_str() {
        Some(text) => Json::decode(text),
        None if node.exists() => node.to_json(),
        None => Json::EMPTY_OBJECT,
    }
}

/// Whether a result failed, by the flags that producers use.
pub(crate) fn failure(result: Node<'_>) -> Option<bool> {
    let [snake, camel, exit_code, exit_code_camel, status] =
        result.pick(["is_error", "isError", "exit_code", "exitCode", "status"]);
    let stated = snake.or(camel).as_bool().max(exit_code.or(exit_code_camel).as_i64().map(|code| code != 0));
    stated.or_else(|| match status.as_str()? {
        "error" | "failed" | "failure" => Some(true),
        "ok" | "success" | "succeeded" => Some(false),
        _ => None,
    })
}

/// The items of a list. One value in its place is read as a list of one.
pub(crate) fn list<'a>(node: Node<'a>, out: &mut Output<'_>) -> impl Iterator<Item = Node<'a>> + use<'a> {
    let alone = (node.kind() != Kind::Array && !node.is_blank()).then_some(node);
    if alone.is_some() {
        out.warn(node, "expected an array; read as an array of one");
    }
    let is_long = node.len() > LONG_LIST;
    let is_read = move |item: &Node<'_>| !is_long || item.kind() == Kind::Object;
    if is_long && let Some(item) = node.items().find(|item| !is_read(item)) {
        out.error(item, "this list is too long for items that are not objects; skipped them");
    }
    node.items().filter(is_read).chain(alone)
}

/// Finds the call that a result names, in a run whose steps are being appended.
#[derive(Default)]
pub(crate) struct CallIndex {
    /// The latest call with each id, among the first `indexed` steps.
    latest: HashMap<String, (usize, usize)>,
    indexed: usize,
}

impl CallIndex {
    /// The step and the position of the nearest call with this id, looking back from the last step.
    pub(crate) fn find(&mut self, steps: &[Step], id: &str) -> Option<(usize, usize)> {
        let calls = &steps.last()?.tool_calls;
        if calls.len() <= FEW_CALLS {
            let namesakes = calls.iter().enumerate().filter(|(_, call)| call.tool_call_id == id);
            if let Some((call, _)) = namesakes.min_by_key(|(_, call)| call.results.len()) {
                return Some((steps.len() - 1, call));
            }
        }
        for (at, step) in steps.iter().enumerate().skip(self.indexed) {
            let calls = step.tool_calls.iter().enumerate();
            self.latest.extend(calls.map(|(index, call)| (call.tool_call_id.clone(), (at, index))));
        }
        self.indexed = steps.len();
        self.latest.get(id).copied()
    }

    /// Gives a result to the call that it names, or else to the last step. `at` is where it was read.
    pub(crate) fn attach(&mut self, steps: &mut [Step], result: ToolResult, at: Node<'_>, out: &mut Output<'_>) {
        match result.tool_call_id.as_deref().map(|id| (id, self.find(steps, id))) {
            Some((_, Some((step, call)))) => return answer(&mut steps[step].tool_calls[call].results, result),
            Some((id, None)) => out.warn(at, format_args!("no call has the id {id:?}; the result is kept unlinked")),
            None => {}
        }
        if let Some(step) = steps.last_mut() {
            step.results.push(result);
        }
    }
}

/// Adds a result. Nearly every call has one, where `push` would make room for four.
pub(crate) fn answer(results: &mut Vec<ToolResult>, result: ToolResult) {
    if results.is_empty() {
        results.reserve_exact(1);
    }
    results.push(result);
}

/// Whether every step has its own id.
pub(crate) fn ids_are_unique(steps: &[Step]) -> bool {
    let mut seen = HashSet::new();
    steps.is_sorted_by(|a, b| a.step_id < b.step_id) || steps.iter().all(|step| seen.insert(step.step_id))
}

/// Numbers steps by position if their ids clash, since tables join on them. The old ids are kept.
pub(crate) fn settle_ids(steps: &mut [Step], list: Node<'_>, out: &mut Output<'_>) {
    if !ids_are_unique(steps) {
        out.warn(list, "step ids repeat; the steps are numbered by position");
        for (step, id) in steps.iter_mut().zip(1..) {
            step.extra.keep_some("source_step_id", Some(std::mem::replace(&mut step.step_id, id)));
        }
    }
}
