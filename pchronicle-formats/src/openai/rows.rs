//! Row corpora. Rows come in any order, so what is new in each is held until the end of the file.

use std::collections::HashMap;

use pchronicle_core::format::{Layout, Output, Place, Record, Severity};
use pchronicle_core::json::{Fields, Json, Kind, Node, Tree};
use pchronicle_core::model::{Speaker, ToolCall};

use super::session::{Row, Session};
use super::{CHATS_NAME, ROWS, ROWS_NAME, message};
use crate::facts;
use crate::family::restore_identity;
use crate::unread::{self, Fact, Lacking};

/// Labels of the environment. The run keeps the first value of each, and a step those that differ.
const LABELS: [&str; 6] = ["env_name", "env_id", "dataset_type", "dt", "agent_id", "group_id"];

#[derive(Default)]
pub(super) struct Corpus {
    sessions: Vec<Session>,
    by_id: HashMap<String, usize>,
    originals: Vec<Json>,
    /// Each wrapped row's session, by which an envelope's leftovers find their run.
    row_sessions: Vec<Option<String>>,
    envelope: Fields,
    layout: Option<Layout>,
    rows: u64,
}

impl Corpus {
    pub(super) fn add(&mut self, record: &Record<'_>, out: &mut Output<'_>) {
        self.layout.get_or_insert(match record.place {
            Place::Root => Layout::Lines,
            Place::Item { .. } => Layout::Array,
            _ => Layout::Wrapped(ROWS),
        });
        if let Place::Envelope { .. } = record.place {
            return self.envelope.merge(&record.value.into());
        }
        self.rows += 1;
        if out.may_be_written_as(CHATS_NAME) || out.may_be_written_as(ROWS_NAME) {
            self.originals.push(record.to_json());
        }
        if out.is_lossless() && self.layout == Some(Layout::Wrapped(ROWS)) {
            self.row_sessions.push(record.value.get("session_id").scalar().map(str::to_owned));
        }
        self.row(record, out);
    }

    fn row(&mut self, record: &Record<'_>, out: &mut Output<'_>) {
        let node = record.value;
        let [session_id, step_id, messages, response] = node.pick(["session_id", "step_id", "messages", "response"]);
        let Some(session_id) = session_id.scalar().filter(|id| !id.is_empty()) else {
            return out.missing(
                Severity::Error,
                node,
                "session_id",
                "a row needs a `session_id` that is not empty; skipped",
            );
        };
        let Some(step_id) = step_id.as_i64().filter(|id| *id >= 1) else {
            return out.missing(
                Severity::Error,
                node,
                "step_id",
                format_args!("{step_id} is not an integer of at least 1; skipped the row"),
            );
        };
        // Tables that are exported as JSON often keep their nested columns as strings.
        let (messages_tree, response_tree) = (decoded(messages), decoded(response));
        let (messages, given) = (within(&messages_tree, messages), response);
        let response = within(&response_tree, given);
        let completion = response;
        let response = response.get("choices").items().next().map_or(response, |choice| choice.get("message"));
        let is_message = response.is_blank() || response.get("role").exists() || message::says_something(response);
        if !is_message && given.as_str().is_none() {
            return out.error(given, "`response` is neither a message, a completion nor text; skipped the row");
        }
        let spoken = (!is_message).then(|| spoken(given));
        let spoken = spoken.as_ref().map(Json::tree);
        let response = within(&spoken, response);
        let history: Vec<_> =
            messages.items().map(|message| (message.get("role").as_str().unwrap_or_default(), message)).collect();
        let last_reply =
            || history.iter().rev().find(|(role, message)| *role == "assistant" && message::has_output(*message));
        let Some(reply) =
            Some(response).filter(|response| message::has_output(*response)).or_else(|| Some(last_reply()?.1))
        else {
            return out.error(node, "the row has no output, in `response` or in `messages`; skipped");
        };
        if let Some(what) = message::foreign(reply).or_else(|| message::foreign(history.last()?.1)) {
            return out.error(node, format_args!("skipped a row of {what}"));
        }
        let at = self.by_id.get(session_id).copied().unwrap_or_else(|| {
            self.by_id.insert(session_id.to_owned(), self.sessions.len());
            self.sessions.push(Session::new(session_id));
            let context = history.iter().take_while(|(role, _)| *role != "tool").map(|(_, message)| message.size());
            out.hold(size_of::<Session>() + context.sum::<usize>() + node.get("tools").size());
            self.sessions.len() - 1
        });
        let session = &mut self.sessions[at];
        if session.rows.contains_key(&step_id) {
            return out.missing(
                Severity::Error,
                node,
                "step_id",
                format_args!("session {session_id:?} already has a step {step_id}; skipped the row"),
            );
        }

        let request = history.iter().rposition(|(role, _)| *role == "user");
        if session.rows.first_key_value().is_none_or(|(first, _)| step_id < *first) {
            let context = history[..request.unwrap_or(0)]
                .iter()
                .filter(|(role, _)| matches!(*role, "system" | "developer" | "user" | "assistant"));
            session.context = context.zip(1..).map(|((_, message), id)| message::step(*message, id, out)).collect();
            let tools = node.get("tools");
            session.tools = (!tools.is_blank()).then(|| tools.to_json());
        }
        for (position, (_, message)) in history.iter().enumerate().filter(|(_, (role, _))| *role == "tool") {
            session.add_result(*message, (step_id, position), record.line, out);
        }
        let request = request.map(|index| session.request(index, history[index].1, out));
        out.hold(size_of::<Row>() + reply.size() + node.get("meta_json").size());
        let mut reply = message::step(reply, 0, out);
        reply.extra.remove("role");
        (reply.source, reply.llm_call_count) = (Speaker::Agent, Some(1));
        if reply.tool_calls.is_empty() {
            reply.tool_calls.extend(embedded_call(&reply.message.text, step_id));
        }
        let mut row = Row {
            line: record.line,
            messages: history.len(),
            request,
            reply,
            labels: Fields::new(),
            reward: None,
            ending: None,
        };
        describe(node, &mut row, session, out);
        restore_identity(&mut row.reply);
        let is_other =
            |(key, _): &(&str, Node<'_>)| !matches!(*key, "messages" | "response" | "tools" | "reward" | "step_reward");
        let lacking = Lacking::in_step(&row.reply);
        let lacking = if row.reward.is_some() { lacking.without(Fact::Score) } else { lacking };
        let is_beside_reply = |(key, _): &(&str, Node<'_>)| *key == "usage" && completion.get("choices").exists();
        lacking.report(node.entries().filter(is_other).chain(completion.entries().filter(is_beside_reply)), out);
        if let Some(second) = completion.get("choices").items().nth(1) {
            unread::report(Fact::Message, second, out);
        }
        session.rows.insert(step_id, Box::new(row));
    }

    pub(super) fn finish(self, out: &mut Output<'_>) {
        let Some(layout) = self.layout else { return };
        if self.rows == 0 {
            out.report_line(Severity::Error, None, "the row corpus has no rows");
        }
        let mut shared = self.envelope.clone();
        let carrier = shared.remove("_storyline").unwrap_or_default();
        let carrier = carrier.tree();
        let carried: HashMap<_, _> = carrier.root().get(facts::LEFTOVERS).get("by_trajectory").entries().collect();
        let mut by_session = HashMap::new();
        for (index, session) in self.row_sessions.into_iter().enumerate().filter(|_| !carried.is_empty()) {
            if let Some(leftovers) = carried.get(format!("/{ROWS}/{index}").as_str()) {
                by_session.insert(session, *leftovers);
            }
        }
        let (mut runs, is_shared) = (Vec::new(), facts::is_cheap_to_share(&shared, self.sessions.len(), out));
        for (position, session) in self.sessions.into_iter().enumerate() {
            let mut trajectory = session.finish(out);
            if position == 0 || is_shared {
                trajectory.run.extra.merge(&shared);
            }
            if let Some(leftovers) = by_session.get(&trajectory.run.session_id) {
                trajectory.run.extra.keep_node(facts::LEFTOVERS, *leftovers);
            }
            match out.is_lossless() {
                true => runs.push(trajectory),
                false => out.trajectory(trajectory),
            }
        }
        out.spread_document(&[CHATS_NAME, ROWS_NAME], self.originals, layout, self.envelope, runs);
        out.end_group();
    }
}

/// The message that a reply given as bare text stands for.
fn spoken(text: Node<'_>) -> Json {
    let mut message = Fields::new();
    message.keep("role", Json::of("assistant"));
    message.keep_node("content", text);
    message.into()
}

fn decoded(node: Node<'_>) -> Option<Tree<'_>> {
    Tree::parse(node.as_str()?).ok()
}

fn within<'a>(decoded: &'a Option<Tree<'a>>, node: Node<'a>) -> Node<'a> {
    decoded.as_ref().map_or(node, Tree::root)
}

/// Reads the row's time, model, metrics and labels.
fn describe(node: Node<'_>, row: &mut Row, session: &mut Session, out: &mut Output<'_>) {
    let Row { reply: step, labels, .. } = row;
    let keys = [
        "session_id",
        "step_id",
        "messages",
        "response",
        "tools",
        "created_at",
        "agent_model",
        "llm_model",
        "run_id",
        "run_bucket",
        "job_id",
        "meta_json",
    ];
    let [_, _, _, _, _, time, model, other_model, run_id, bucket, job_id, meta] =
        node.split(keys, |key, value| match key {
            _ if value.is_blank() => {}
            "reward" | "step_reward" | "is_terminal" | "is_truncated" | "is_session_completed" | "is_trainable" => {
                step.metrics.keep_node(key, value)
            }
            _ if LABELS.contains(&key) => labels.keep_node(key, value),
            _ => step.extra.keep_node(key, value),
        });
    step.timestamp = out.time(time);
    if step.timestamp.is_none() {
        step.extra.keep_node("created_at", time);
    }
    step.model_name = out.text(model).or_else(|| out.text(other_model));
    let job = [run_id, bucket, job_id].into_iter().find(|job| !job.is_blank());
    match (&session.job, job.and_then(Node::scalar).zip(job)) {
        (None, Some((id, _))) => session.job = Some(id.to_owned()),
        (Some(known), Some((id, node))) if known != id => {
            out.warn(node, format_args!("the session's job is already {known:?}; this one is kept on the step"));
            step.extra.keep_node("job_id", node);
        }
        _ => {}
    }

    let meta_tree = decoded(meta);
    let meta = within(&meta_tree, meta);
    let [source, group, state] =
        meta.split(["source", "group_id", "env_state"], |key, value| step.extra.keep_node(key, value));
    labels.keep_node("source", source);
    labels.keep_node("group_id", group);
    let state_tree = decoded(state);
    let state = within(&state_tree, state);
    for (key, value) in [("meta_json", meta), ("env_state", state)] {
        if value.kind() != Kind::Object && !value.is_blank() {
            out.warn(
                node.get("meta_json"),
                format_args!("`{key}` does not decode to an object; it is kept as extra data"),
            );
            step.extra.keep_node(key, value);
        }
    }
    let keys = [
        "prompt_tokens",
        "completion_tokens",
        "cached_tokens",
        "cost_usd",
        "total_latency_ms",
        "ttft_ms",
        "session_id",
        "llm_step_index",
    ];
    let [prompt, completion, cached, cost, latency, ttft, _, _] = state.split(keys, |key, value| match key {
        "endpoint" | "event_type" | "redaction_policy" | "upstream_base_url" | "weight_version" | "requested_model" => {
            labels.keep_node(key, value)
        }
        "is_truncated" | "is_session_completed" if !node.get(key).is_null() => {}
        _ => step.metrics.keep_node(key, value),
    });
    (step.usage.prompt_tokens, step.usage.completion_tokens) = (out.count(prompt), out.count(completion));
    (step.usage.cached_tokens, step.usage.cost_usd) = (out.count(cached), out.number(cost));
    (step.latency_ms, step.ttft_ms) = (out.number(latency), out.number(ttft));
    let [reward, truncated, completed] = node.pick(["reward", "is_truncated", "is_session_completed"]);
    row.reward = out.number(reward);
    let flags = [
        (truncated.or(state.get("is_truncated")), "truncated"),
        (completed.or(state.get("is_session_completed")), "completed"),
    ];
    row.ending = flags.into_iter().find(|(flag, _)| flag.as_bool() == Some(true)).map(|(_, ending)| ending);
}

/// The call that a model without native tool calling spells out in its text.
fn embedded_call(text: &str, step_id: i64) -> Option<ToolCall> {
    let named = |marker: &str| {
        let after = text.split_once(marker)?.1.trim_start();
        Some(after.split(['>', '<', '\n', '\r']).next()?.trim()).filter(|name| !name.is_empty())
    };
    let name = named("<tool_call>").or_else(|| named("<function="))?;
    let mut arguments = Fields::new();
    for parameter in text.split("<parameter=").skip(1) {
        if let Some((key, value)) = parameter.split_once("</parameter>").and_then(|(inside, _)| inside.split_once('>'))
        {
            arguments.keep(key.trim(), Json::of(value.trim()));
        }
    }
    Some(ToolCall::new(format!("embedded-{step_id}-{name}"), name, arguments.into()))
}
