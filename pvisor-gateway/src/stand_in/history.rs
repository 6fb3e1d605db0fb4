//! Puts denied calls back into a request's history, each with its denial as the result.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use bundle::exchange::Api;
use bytes::Bytes;
use serde_json::{Value, json};

use super::{CALL_MEMBERS, PREFIX, StandIn, StandIns, Turn, failed_output, failed_results, quoted, with_members};
use crate::{
    api::{Edit, ToolFailures, edit, shape},
    json::Json,
};

/// A request as the model is to read it.
pub(crate) struct Restored {
    pub(crate) body: Bytes,
    pub(crate) failures: ToolFailures,
    pub(crate) turn: Turn,
    /// The denial that it ends in, if it does.
    pub(crate) last: Option<Arc<StandIn>>,
}

impl StandIns {
    /// `None` if nothing in the request has to do with a stand-in.
    pub(crate) fn restore(&self, api: Api, body: &Bytes) -> Option<Restored> {
        // Only Responses can answer a call that the request does not show.
        if self.is_empty() || (api != Api::Responses && memchr::memmem::find(body, PREFIX.as_bytes()).is_none()) {
            return None;
        }
        let text = str::from_utf8(body).ok()?;
        let key = shape::members(api).1;
        let [items, tools] = Json::new(text).pick([key, "tools"]);
        let items = items.items();
        let mut restorer = Restorer {
            stand_ins: self,
            api,
            text,
            edits: Vec::new(),
            failures: Vec::new(),
            waiting: HashMap::new(),
            shown: HashSet::new(),
            last: None,
        };
        for (at, &item) in items.iter().enumerate() {
            restorer.item(item, tools.exists().then_some(at));
        }
        let Restorer { edits, failures, last, .. } = restorer;
        let denials = last.as_ref().map_or(0, |last| last.denials());
        (!edits.is_empty()).then(|| Restored {
            body: edit(body.clone(), edits),
            // The other two APIs say it in the body.
            failures: ToolFailures(if matches!(api, Api::Chat | Api::Responses) { failures } else { Vec::new() }),
            turn: Turn { messages: items.len(), denials },
            last,
        })
    }
}

struct Restorer<'a> {
    stand_ins: &'a StandIns,
    api: Api,
    text: &'a str,
    edits: Vec<Edit>,
    /// For each message of the restored history, whether it is a denial.
    failures: Vec<Option<bool>>,
    /// The calls that have no result yet, by their id or else their name, each with its stand-in if it is one.
    waiting: HashMap<String, VecDeque<Option<Arc<StandIn>>>>,
    /// The stand-ins that the history has shown.
    shown: HashSet<String>,
    /// The last that was answered, unless the model has spoken since.
    last: Option<Arc<StandIn>>,
}

impl Restorer<'_> {
    /// `position` is there if the request offers tools.
    fn item(&mut self, item: Json<'_>, position: Option<usize>) {
        let [role, kind] = item.pick(["role", "type"]).map(Json::text);
        self.failures.push(None);
        if matches!(&*role, "assistant" | "model") || kind.ends_with("_call") {
            self.last = None;
        }
        if role == "user" && position.is_some_and(|position| self.dropped_reply(item, position).is_some()) {
            return;
        }
        match self.api {
            Api::Anthropic => item.get("content").items().into_iter().for_each(|block| self.anthropic(block)),
            Api::Gemini => item.get("parts").items().into_iter().for_each(|part| self.gemini(part)),
            Api::Responses => self.responses(item, &kind),
            _ => self.chat(item, &role),
        }
    }

    fn set(&mut self, object: Json<'_>, members: &[(&str, &str)]) {
        self.edits.push((object.span(self.text), with_members(object, members)));
    }

    /// Notes a call, and gives the stand-in that it is.
    fn call(&mut self, id: Json<'_>, name: Json<'_>, arguments: Json<'_>) -> Option<Arc<StandIn>> {
        // Some agents turn the call of an unknown tool into a call of their own, with that name as an argument.
        let wrapped = || {
            let (arguments, mut found) = (arguments.raw().contains(PREFIX).then(|| arguments.spelling())?, None);
            let _ = Json::new(&arguments).members(|_, value| {
                found = found.take().or_else(|| self.stand_ins.named(&value.text()));
            });
            found.filter(|found| found.id.is_empty() || !id.exists() || found.id == id.text())
        };
        let stand_in = self.stand_ins.named(&name.text()).or_else(wrapped);
        self.shown.extend(stand_in.as_ref().map(|stand_in| stand_in.name.clone()));
        self.waiting.entry(id.name().unwrap_or_else(|| name.text().into())).or_default().push_back(stand_in.clone());
        stand_in
    }

    /// Notes a result, and gives the stand-in that it answers.
    fn result(&mut self, id: Json<'_>, name: Json<'_>) -> Option<Arc<StandIn>> {
        let key = id.name().unwrap_or_else(|| name.text().into());
        let stand_in = match self.waiting.get_mut(&key).and_then(VecDeque::pop_front) {
            None if self.api == Api::Responses => self.stand_ins.with_id(&key),
            called => called.flatten(),
        }?;
        self.failures.pop();
        self.failures.push(Some(true));
        Some(Arc::clone(self.last.insert(stand_in)))
    }

    fn anthropic(&mut self, block: Json<'_>) {
        let [kind, id, name, input, call_id] = block.pick(["type", "id", "name", "input", "tool_use_id"]);
        match &*kind.text() {
            "tool_use" => {
                if let Some(denied) = self.call(id, name, input) {
                    self.set(block, &[("name", &quoted(&denied.tool)), ("input", as_object(&denied.arguments))]);
                }
            }
            "tool_result" => {
                if let Some(denied) = self.result(call_id, name) {
                    self.set(block, &[("content", &quoted(denied.told())), ("is_error", "true")]);
                }
            }
            _ => {}
        }
    }

    fn gemini(&mut self, part: Json<'_>) {
        let [call, call_, result, result_] =
            part.pick(["functionCall", "function_call", "functionResponse", "function_response"]);
        let (is_call, inner) = (call.or(call_).exists(), call.or(call_).or(result).or(result_));
        let [id, name, arguments] = inner.pick(["id", "name", "args"]);
        let found =
            inner.exists().then(|| if is_call { self.call(id, name, arguments) } else { self.result(id, name) });
        let Some(denied) = found.flatten() else { return };
        // A client may build its own id from the name.
        let id = id.name().map(|id| quoted(&id.replace(&denied.name, &denied.tool))).unwrap_or_default();
        let response = json!({"error": denied.told()}).to_string();
        let own = if is_call { ("args", as_object(&denied.arguments)) } else { ("response", &*response) };
        self.set(inner, &[("id", &id), ("name", &quoted(&denied.tool)), own]);
    }

    fn responses(&mut self, item: Json<'_>, kind: &str) {
        let [id, call_id, name, arguments] = item.pick(["id", "call_id", "name", "arguments"]);
        if kind.ends_with("_call") {
            let Some(denied) = self.call(call_id, name, arguments) else { return };
            let original = Json::new(&denied.original);
            let mut members = CALL_MEMBERS.map(|key| (key, original.get(key).raw())).to_vec();
            // An id begins with the kind of its item, so a client may have changed it.
            members.extend(id.exists().then(|| ("id", original.get("id").raw())));
            self.set(item, &members);
        } else if kind.ends_with("_call_output")
            && let Some(denied) = self.result(call_id, name)
            && let Some(output) = failed_output(&Json::new(&denied.original).get("type").text(), denied.told())
        {
            let [kind, status, output] = ["type", "status", "output"].map(|key| output.get(key).map(Value::to_string));
            let mut members = vec![("type", kind), ("status", status), ("output", output), ("id", None)];
            members.extend(name.exists().then(|| ("name", Some(quoted(&denied.tool)))));
            self.set(
                item,
                &members.iter().map(|(key, text)| (*key, text.as_deref().unwrap_or(""))).collect::<Vec<_>>(),
            );
        }
    }

    fn chat(&mut self, message: Json<'_>, role: &str) {
        let [calls, old_call, call_id, name] = message.pick(["tool_calls", "function_call", "tool_call_id", "name"]);
        for call in calls.items() {
            let [id, function] = call.pick(["id", "function"]);
            match self.call(id, function.get("name"), function.get("arguments")) {
                Some(denied) if denied.original.is_empty() => self.set_function(function, &denied),
                Some(denied) => {
                    let custom = json!({"name": denied.tool, "input": denied.arguments}).to_string();
                    self.set(call, &[("type", "\"custom\""), ("custom", &custom), ("function", "")]);
                }
                None => {}
            }
        }
        if old_call.exists()
            && let Some(denied) = self.call(Json::default(), old_call.get("name"), old_call.get("arguments"))
        {
            self.set_function(old_call, &denied);
        }
        if matches!(role, "tool" | "function")
            && let Some(denied) = self.result(call_id, name)
        {
            let name = if name.exists() { quoted(&denied.tool) } else { String::new() };
            self.set(message, &[("content", &quoted(denied.told())), ("name", &name)]);
        }
    }

    fn set_function(&mut self, function: Json<'_>, denied: &StandIn) {
        self.set(function, &[("name", &quoted(&denied.tool)), ("arguments", &quoted(&denied.arguments))]);
    }

    /// Some agents drop a reply that calls an unknown tool, and complain of that tool in the user's name. The reply and
    /// its results take the place of the complaint, which may have been joined to the message before.
    fn dropped_reply(&mut self, message: Json<'_>, position: usize) -> Option<()> {
        if !message.raw().contains(PREFIX) {
            return None;
        }
        let key = if self.api == Api::Gemini { "parts" } else { "content" };
        let content = message.get(key);
        let parts = if content.is_array() { content.items() } else { vec![content] };
        let complaint = |part: &Json<'_>| {
            let denied = self.stand_ins.mentioned_in(&part.get("text").or(*part).str()?)?;
            let is_in_place = (position..=position + 1).contains(&denied.reply.asked.messages);
            (is_in_place && !self.shown.contains(&denied.name)).then_some(denied)
        };
        let complaints: Vec<_> = parts.iter().map(complaint).collect();
        complaints.iter().flatten().next()?;

        let (mut messages, mut rest) = (Vec::new(), Vec::new());
        self.failures.pop();
        for (part, denied) in parts.iter().zip(complaints) {
            let Some(denied) = denied else {
                rest.push(self.restored(*part));
                continue;
            };
            self.flush(message, key, &mut rest, &mut messages);
            let results = failed_results(&denied.reply.message, &denied.reply.denied);
            let said = shape::request(self.api, vec![denied.reply.message.clone(), results], Some(self.api));
            for said in said[shape::members(self.api).1].as_array().into_iter().flatten() {
                self.failures.push((said["role"] == "tool" || said["type"] == "function_call_output").then_some(true));
                messages.push(said.to_string());
            }
            self.last = Some(denied);
        }
        self.flush(message, key, &mut rest, &mut messages);
        self.edits.push((message.span(self.text), messages.join(",")));
        Some(())
    }

    /// One part of a message that is being split.
    fn restored(&mut self, part: Json<'_>) -> String {
        let before = self.edits.len();
        match self.api {
            Api::Anthropic => self.anthropic(part),
            Api::Gemini => self.gemini(part),
            _ => {}
        }
        let start = part.span(self.text).start;
        let edits = self.edits.drain(before..).map(|(range, text)| (range.start - start..range.end - start, text));
        String::from_utf8_lossy(&edit(part.raw().to_owned().into(), edits.collect())).into_owned()
    }

    /// Makes a message like `message` of the parts that have gathered, if there are any.
    fn flush(&mut self, message: Json<'_>, key: &str, parts: &mut Vec<String>, messages: &mut Vec<String>) {
        if !parts.is_empty() {
            messages.push(with_members(message, &[(key, &format!("[{}]", std::mem::take(parts).join(",")))]));
            self.failures.push(None);
        }
    }
}

/// Arguments for an API that wants an object. An output cap may have cut them short.
fn as_object(arguments: &str) -> &str {
    if Json::new(arguments).members(|_, _| {}).is_ok() { arguments } else { "{}" }
}
