//! Puts stand-ins in the place of a reply's denied calls. All else in the reply stays as the provider wrote it.

use std::collections::{HashMap, HashSet};

use bundle::exchange::Api;
use bytes::Bytes;
use serde_json::json;

use super::{CALL_MEMBERS, StandIn, failed_output, quoted, with_members};
use crate::{
    api::{Edit, edit},
    fold::{Fold, Folded},
    json::Json,
    sse::{self, Framer},
};

/// Rewrites a whole reply, or the events of a stream from its first tool call on.
///
/// The result is read again, and is `None` unless its calls are exactly the allowed ones and the stand-ins.
pub(crate) fn replace_calls(
    (api, is_events): (Api, bool),
    held: &[u8],
    reply: &Folded,
    stand_ins: &mut [StandIn],
) -> Option<Bytes> {
    let mut rewriter = Rewriter { api, stand_ins, counts: HashMap::new(), open: HashMap::new(), items: HashSet::new() };
    let (rewritten, mut fold) = match is_events {
        true => (rewriter.events(held), Fold::limited_events(api, usize::MAX)),
        false => (rewriter.document(&String::from_utf8_lossy(held), "").concat().into(), Fold::json(api)),
    };
    fold.push(&rewritten).ok()?;
    let read = fold.finish();
    let expected = reply.messages.iter().enumerate().flat_map(|(choice, message)| {
        let stand_ins = &*stand_ins;
        message.tool_calls().enumerate().map(move |(at, call)| match find(stand_ins, choice, at) {
            Some(found) => (stand_ins[found].name.as_str(), stand_ins[found].reason()),
            None => (call.name, call.arguments.to_owned()),
        })
    });
    let calls = read.messages.iter().flat_map(|message| message.tool_calls());
    let is_exact = read.unreadable == 0 && calls.map(|call| (call.name, call.arguments.to_owned())).eq(expected);
    let can_be_answered =
        |stand_in: &StandIn| failed_output(&Json::new(&stand_in.original).get("type").text(), "").is_some();
    (is_exact && (api != Api::Responses || stand_ins.iter().all(can_be_answered))).then(|| rewritten.into())
}

fn find(stand_ins: &[StandIn], choice: usize, position: usize) -> Option<usize> {
    stand_ins.iter().position(|stand_in| (stand_in.denied.choice, stand_in.denied.position) == (choice, position))
}

struct Rewriter<'a> {
    api: Api,
    stand_ins: &'a mut [StandIn],
    /// How many calls each alternative has begun.
    counts: HashMap<u64, usize>,
    /// By the alternative and the index under which more of a call may come: its id, and whether it is denied.
    open: HashMap<(u64, u64), (String, bool)>,
    /// The ids of denied Responses items.
    items: HashSet<String>,
}

/// What becomes of one JSON document.
#[derive(Default)]
struct Changes {
    edits: Vec<Edit>,
    is_dropped: bool,
    /// Events that follow it.
    added: Vec<serde_json::Value>,
}

impl Rewriter<'_> {
    fn events(&mut self, held: &[u8]) -> Vec<u8> {
        let (mut framer, mut out) = (Framer::new(usize::MAX), Vec::new());
        let mut rewrite = |block: &[u8]| {
            let Some((name, data)) = sse::fields(block) else { return out.extend_from_slice(block) };
            let (name, data) = (String::from_utf8_lossy(name), String::from_utf8_lossy(&data));
            let documents = self.document(&data, &name);
            if documents == [&*data] {
                return out.extend_from_slice(block);
            }
            for (at, document) in documents.iter().enumerate() {
                let own = if at == 0 { name.clone() } else { Json::new(document).get("type").text() };
                let event = sse::event((!name.is_empty()).then_some(&own), document.replace('\n', " "));
                out.extend_from_slice(event.as_bytes());
            }
        };
        // Nothing is over a limit of `usize::MAX`.
        let _ = framer.push(held, &mut rewrite);
        rewrite(&framer.finish());
        out
    }

    /// The documents that take the place of a reply, or of an event with this name.
    fn document(&mut self, text: &str, name: &str) -> Vec<String> {
        let (top, mut changes) = (Json::new(text), Changes::default());
        let kind = top.get("type").str().unwrap_or(name.into());
        match self.api {
            Api::Anthropic => self.anthropic((top, &kind), text, &mut changes),
            Api::Responses => self.responses((top, &kind), text, &mut changes),
            Api::Gemini if top.is_array() => {
                top.items().into_iter().for_each(|chunk| self.gemini(chunk, text, &mut changes));
            }
            Api::Gemini => self.gemini(top, text, &mut changes),
            _ => self.chat(top, text, &mut changes),
        }
        let own = (!changes.is_dropped).then(|| edit(text.to_owned().into(), changes.edits));
        let own = own.map(|own| String::from_utf8_lossy(&own).into_owned());
        own.into_iter().chain(changes.added.iter().map(ToString::to_string)).collect()
    }

    /// Counts a call that begins, and gives its stand-in if it is denied.
    fn begin(&mut self, (choice, index): (u64, u64), id: &str) -> Option<&mut StandIn> {
        let count = self.counts.entry(choice).or_default();
        let found = find(self.stand_ins, choice as usize, std::mem::replace(count, *count + 1));
        self.open.insert((choice, index), (id.to_owned(), found.is_some()));
        self.stand_ins.get_mut(found?)
    }

    fn is_denied(&self, slot: (u64, u64)) -> bool {
        self.open.get(&slot).is_some_and(|(_, is_denied)| *is_denied)
    }

    fn anthropic(&mut self, (top, kind): (Json<'_>, &str), text: &str, changes: &mut Changes) {
        let [index, opened, content, message] = top.pick(["index", "content_block", "content", "message"]);
        let slot = (0, index.count().unwrap_or(0));
        changes.is_dropped = kind == "content_block_delta" && self.is_denied(slot);
        if opened.exists() {
            self.open.remove(&slot);
        }
        let blocks = content.or(message.get("content")).items().into_iter().chain([opened]);
        for block in blocks.filter(|block| block.get("type").text() == "tool_use") {
            let Some(stand_in) = self.begin(if opened.exists() { slot } else { (0, u64::MAX) }, "") else { continue };
            let mut input = stand_in.reason();
            if opened.exists() {
                let partial = std::mem::replace(&mut input, "{}".to_owned());
                let delta = json!({"type": "input_json_delta", "partial_json": partial});
                changes.added.push(json!({"type": "content_block_delta", "index": slot.1, "delta": delta}));
            }
            let members = [("name", &*quoted(&stand_in.name)), ("input", &input)];
            changes.edits.push((block.span(text), with_members(block, &members)));
        }
    }

    /// An item comes up to three times: as it opens, when it is done, and in the whole response.
    fn responses(&mut self, (top, kind): (Json<'_>, &str), text: &str, changes: &mut Changes) {
        let [index, item_id, single, output, response] =
            top.pick(["output_index", "item_id", "item", "output", "response"]);
        let is_part = self.items.contains(&*item_id.text()) || index.count().is_some_and(|at| self.is_denied((0, at)));
        changes.is_dropped = is_part && !single.exists();
        for item in output.or(response.get("output")).items().into_iter().chain([single]) {
            let [id, call_id, own_kind] = item.pick(["id", "call_id", "type"]);
            let is_it = |stand_in: &&mut StandIn| call_id.exists() && stand_in.id == call_id.text();
            let Some(stand_in) = self.stand_ins.iter_mut().find(is_it).filter(|_| own_kind.text().ends_with("_call"))
            else {
                continue;
            };
            item.raw().clone_into(&mut stand_in.original);
            self.items.extend(id.name());
            self.open.extend(index.count().map(|at| ((0, at), (String::new(), true))));
            let mut arguments = stand_in.reason();
            if kind == "response.output_item.added" {
                for (kind, key) in [("delta", "delta"), ("done", "arguments")] {
                    changes.added.push(json!({
                        "type": format!("response.function_call_arguments.{kind}"), key: arguments,
                        "item_id": id.text(), "output_index": index.count(), "name": stand_in.name,
                        "sequence_number": top.get("sequence_number").count(),
                    }));
                }
                arguments.clear();
            }
            let (name, arguments) = (quoted(&stand_in.name), quoted(&arguments));
            let mut members = CALL_MEMBERS.map(|key| (key, "")).to_vec();
            members.extend([("type", "\"function_call\""), ("name", &*name), ("arguments", &*arguments)]);
            changes.edits.push((item.span(text), with_members(item, &members)));
        }
    }

    fn gemini(&mut self, chunk: Json<'_>, text: &str, changes: &mut Changes) {
        for candidate in chunk.get("candidates").items() {
            let slot = (candidate.get("index").count().unwrap_or(0), 0);
            for part in candidate.get("content").get("parts").items() {
                let call = part.get("functionCall").or(part.get("function_call"));
                if call.get("name").name().is_none() {
                    // More of the arguments of the call before.
                    let is_more = call.exists() && self.is_denied(slot);
                    changes.edits.extend(is_more.then(|| (part.span(text), r#"{"text":""}"#.to_owned())));
                } else if let Some(stand_in) = self.begin(slot, "") {
                    let (name, reason) = (quoted(&stand_in.name), stand_in.reason());
                    let members = [("name", &*name), ("args", &reason), ("partialArgs", ""), ("willContinue", "")];
                    changes.edits.push((call.span(text), with_members(call, &members)));
                }
            }
        }
    }

    fn chat(&mut self, chunk: Json<'_>, text: &str, changes: &mut Changes) {
        for (position, choice) in (0..).zip(chunk.get("choices").items()) {
            let [number, delta, whole] = choice.pick(["index", "delta", "message"]);
            let [calls, old_call] = delta.or(whole).pick(["tool_calls", "function_call"]);
            let calls = calls.items().into_iter().map(|call| (call, false));
            for (call, is_old) in calls.chain(old_call.exists().then_some((old_call, true))) {
                let [index, id, custom] = call.pick(["index", "id", "custom"]);
                let (slot, id) = ((number.count().unwrap_or(position), index.count().unwrap_or(0)), id.text());
                let is_more = |(own, _): &(String, bool)| id.is_empty() || own.is_empty() || *own == id;
                let function = if delta.exists() && self.open.get(&slot).is_some_and(is_more) {
                    self.is_denied(slot).then(|| json!({"arguments": ""}))
                } else {
                    self.begin(slot, &id).map(|stand_in| {
                        custom.raw().clone_into(&mut stand_in.original);
                        json!({"name": stand_in.name, "arguments": stand_in.reason()})
                    })
                };
                let Some(function) = function.map(|function| function.to_string()) else { continue };
                let kind = if call.get("type").exists() { "\"function\"" } else { "" };
                let members = [("type", kind), ("function", &function), ("custom", "")];
                changes.edits.push((call.span(text), if is_old { function } else { with_members(call, &members) }));
            }
        }
    }
}
