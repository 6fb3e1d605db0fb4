use std::collections::HashSet;

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Json, Kind, Node};

use super::VERSION;
use crate::facts::LEFTOVERS;
use crate::leftovers::key_counts;
use crate::schema::Type::{self, Any, Array, AtLeast, Closed, Flag, Integer, OneOf, Test, Text};
use crate::schema::{OBJECT, RFC_TIME, optional, present, required};

const NAME: Type = Test(|node| node.as_str().is_some_and(|text| !text.is_empty()), "a string that is not empty");

const DOCUMENT: Type = Closed(&[
    required("schema_version", OneOf(&[VERSION])),
    required("session", NAME),
    required("agent", AGENT),
    required("turns", Array(&TURN)),
    optional("trajectory", NAME),
    optional("run", Text),
    optional("attempt_id", Text),
    optional("origin", ORIGIN),
    optional(
        "parent",
        Closed(&[required("psid", Text), optional("scid", Text), optional("ptid", Integer), optional("rel", Text)]),
    ),
    optional("children", Array(&Text)),
    optional(
        "task",
        Closed(&[
            optional("env", ENV),
            optional("llm", Closed(&[optional("k", AtLeast(1))])),
            optional("result", OUTCOME),
        ]),
    ),
    optional("prompt", PROMPT),
    optional("started_at", RFC_TIME),
    optional("finished_at", RFC_TIME),
    optional("notes", Text),
    optional("continued_trajectory_ref", Text),
    optional("final_metrics", Any),
    optional("extra", Any),
    optional("meta", Any),
    optional(LEFTOVERS, UNKNOWN_FIELDS),
    optional("unknown_key_counts", OBJECT),
]);

const AGENT: Type = Closed(&[
    required("id", NAME),
    optional("name", Text),
    optional("ver", Text),
    optional("model", Text),
    optional("tools", Any),
    optional("extra", Any),
]);

pub(super) const ORIGIN: Type =
    Closed(&[required("format", NAME), optional("schema_version", NAME), optional("document_id", NAME)]);

pub(super) const ENV: Type = Closed(&[
    optional("name", Text),
    optional("endpoint", Text),
    optional("id", Text),
    optional("event_type", Text),
    optional("request_id", Text),
    optional("state", OBJECT),
]);

const PROMPT: Type = Closed(&[optional("system", Text), optional("user", Text)]);

const OUTCOME: Type = Closed(&[
    optional("task_correct", Flag),
    optional("correct", Flag),
    optional("status", Text),
    optional("error", Text),
    optional("category", Text),
    optional("solved_at", Text),
    optional("attempts_tried", Integer),
    optional("score", Any),
    optional("max_score", Any),
    optional("final_answer", Any),
    optional("ground_truth", Any),
    optional("artifacts", Any),
    optional("retry_count", Any),
    optional("retry_counts", Any),
]);

pub(super) const UNKNOWN_FIELDS: Type = Closed(&[optional(
    "sources",
    Test(are_sources, "for each format, a `source_document_id` and `fields` keyed by JSON Pointer"),
)]);

fn are_sources(sources: Node<'_>) -> bool {
    const SOURCE: Type = Closed(&[required("source_document_id", Text), required("fields", OBJECT)]);
    let pointers =
        |source: Node<'_>| source.get("fields").entries().all(|(key, _)| key.is_empty() || key.starts_with('/'));
    sources.kind() == Kind::Object && sources.entries().all(|(_, source)| SOURCE.fits(source) && pointers(source))
}

const TURN: Type = Closed(&[
    required("id", Integer),
    required("src", NAME),
    present("msg", Any),
    optional("ts", RFC_TIME),
    optional("finished_at", RFC_TIME),
    optional("kind", Text),
    optional("model", Text),
    optional("reason", Text),
    optional("effort", Any),
    optional("tool_calls", Array(&CALL)),
    optional("observation", Any),
    optional("metrics", Any),
    optional("extra", Any),
    optional("nllm", Integer),
    optional("copied", Flag),
    optional("latency_ms", Integer),
    optional("ttft_ms", Integer),
    optional("env", ENV),
    optional("prompt", PROMPT),
]);

const CALL: Type = Closed(&[
    required("tcid", NAME),
    required("fn", NAME),
    present("args", Any),
    optional("result", Any),
    optional("duration_ms", Integer),
    optional("kind", Text),
    optional("response", Closed(&[optional("status", Text), optional("exit_code", Integer)])),
    optional("extra", Any),
]);

fn holds_nothing(node: Node<'_>) -> bool {
    node.kind() == Kind::Object && node.entries().all(|(_, value)| value.is_null() || holds_nothing(value))
}

pub(super) fn document(root: Node<'_>, out: &mut Output<'_>) {
    DOCUMENT.check(root, out);
    let [task, prompt, turns, unknown, counts] =
        root.pick(["task", "prompt", "turns", LEFTOVERS, "unknown_key_counts"]);
    if holds_nothing(task) {
        out.error(task, "must hold at least one value");
    }
    let says_nothing =
        |prompt: Node<'_>| !prompt.is_null() && prompt.pick(["system", "user"]).iter().all(|text| text.is_blank());
    if says_nothing(prompt) {
        out.error(prompt, "needs a `system` or a `user` that is not empty");
    }
    let (mut turn_ids, mut call_ids) = (HashSet::new(), HashSet::new());
    for turn in turns.items() {
        let [id, prompt, copied, calls] = turn.pick(["id", "prompt", "copied", "tool_calls"]);
        if id.as_i64().is_some_and(|id| !turn_ids.insert(id)) {
            out.error(id, "an earlier turn has the same id");
        }
        if !prompt.is_null() && copied.as_bool() == Some(true) {
            out.error(prompt, "a copied turn has no prompt");
        } else if says_nothing(prompt) && prompt.pick(["system", "user"]).iter().any(|text| text.is_null()) {
            out.error(prompt, "needs a string that is not empty, or else both `system` and `user` empty");
        }
        for [id, response] in calls.items().map(|call| call.pick(["tcid", "response"])) {
            if id.as_str().is_some_and(|id| !call_ids.insert(id)) {
                out.error(id, "an earlier call in this document has the same id");
            }
            if holds_nothing(response) {
                out.error(response, "must hold at least one value");
            }
        }
    }
    let expected = Json::of(&key_counts(unknown));
    if !(expected.tree().root().same_as(counts) || (counts.is_null() && expected == Json::EMPTY_OBJECT)) {
        out.missing(Severity::Error, root, "unknown_key_counts", format_args!("expected {}", expected.tree().root()));
    }
}
