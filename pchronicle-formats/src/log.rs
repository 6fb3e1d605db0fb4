//! A run that is read from a log: its recent steps stay open to later lines, and older ones are handed out.

use std::collections::{BTreeMap, HashMap, VecDeque};

use pchronicle_core::bundle::{harness, transcript::Usage, usage::UsageReport};
use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Json, Node};
use pchronicle_core::model::{Content, Run, Speaker, Step, Timestamp, ToolCall, ToolResult};

use crate::calls::answer;
use crate::tool_definitions::ToolDefinitions;

/// The latest steps are always held, however large.
const ALWAYS_HELD: usize = 8;
/// Steps are handed out beyond this many, or this many bytes.
const WINDOW: (usize, usize) = (64, 4 << 20);
/// A step that waits for a result is held until the window is this large.
const PATIENCE: (usize, usize) = (2048, 32 << 20);

struct Held {
    step: Step,
    bytes: usize,
    /// Records that followed the step and make none of their own.
    events: Vec<Json>,
}

pub(crate) struct Log {
    pub(crate) run: Run,
    pub(crate) tools: ToolDefinitions,
    held: VecDeque<Held>,
    bytes: usize,
    last_id: i64,
    /// The step and position of the latest held call with each id.
    calls: HashMap<String, (i64, usize)>,
    early_events: Vec<Json>,
    counts: BTreeMap<String, u64>,
    lossless: bool,
    /// Events that were only counted, because too much was held.
    shed: u64,
}

impl Log {
    pub(crate) fn new(out: &mut Output<'_>) -> Self {
        Self {
            run: out.new_run(),
            tools: ToolDefinitions::default(),
            lossless: out.is_lossless(),
            shed: 0,
            held: VecDeque::new(),
            bytes: 0,
            last_id: 0,
            calls: HashMap::new(),
            early_events: Vec::new(),
            counts: BTreeMap::new(),
        }
    }

    /// The id of the latest step, or 0.
    pub(crate) fn last_id(&self) -> i64 {
        self.last_id
    }

    /// Whether any step has been handed out.
    pub(crate) fn has_handed_out(&self) -> bool {
        self.last_id as usize > self.held.len()
    }

    /// Appends a step that was read from `bytes` of text, and returns its id.
    pub(crate) fn push(&mut self, mut step: Step, bytes: usize, out: &mut Output<'_>) -> i64 {
        self.last_id += 1;
        step.step_id = self.last_id;
        self.held.push_back(Held { step, bytes, events: Vec::new() });
        self.bytes += bytes;
        if self.held.len() > WINDOW.0 || self.bytes > WINDOW.1 {
            self.release((self.held.len() / 2).max(ALWAYS_HELD), out);
        }
        self.last_id
    }

    /// Hands out all but the latest `keep` steps, stopping at one that may still get a result.
    pub(crate) fn release(&mut self, keep: usize, out: &mut Output<'_>) {
        let mut steps = Vec::new();
        while self.held.len() > keep {
            let patient = self.held.len() < PATIENCE.0 && self.bytes < PATIENCE.1;
            if patient && self.held[0].step.tool_calls.iter().any(|call| call.results.is_empty()) {
                break;
            }
            steps.reserve(self.held.len() - keep);
            steps.extend(self.pop());
        }
        if self.held.is_empty() {
            self.held.shrink_to_fit();
        }
        out.steps(&self.run, steps);
    }

    fn pop(&mut self) -> Option<Step> {
        let Held { mut step, bytes, events } = self.held.pop_front()?;
        self.bytes -= bytes;
        for call in &step.tool_calls {
            if let Some((id, later)) =
                self.calls.remove_entry(&call.tool_call_id).filter(|(_, at)| at.0 != step.step_id)
            {
                self.calls.insert(id, later);
            }
        }
        if !events.is_empty() {
            step.extra.keep("events", Json::array(events));
        }
        Some(step)
    }

    fn slot(&mut self, id: i64, bytes: usize) -> Option<&mut Held> {
        let at = usize::try_from(id - self.held.front()?.step.step_id).ok()?;
        let held = self.held.get_mut(at)?;
        held.bytes += bytes;
        self.bytes += bytes;
        Some(held)
    }

    /// A step that is still held, to which about `bytes` of text will be added.
    pub(crate) fn step(&mut self, id: i64, bytes: usize) -> Option<&mut Step> {
        Some(&mut self.slot(id, bytes)?.step)
    }

    /// Whether the latest step has grown too large to add to.
    pub(crate) fn is_full(&self) -> bool {
        self.held.back().is_some_and(|last| last.bytes > PATIENCE.1)
    }

    /// The held steps since the last agent step, latest first.
    pub(crate) fn since_reply(&mut self) -> impl Iterator<Item = &mut Step> {
        self.held.iter_mut().rev().map(|held| &mut held.step).take_while(|step| step.source != Speaker::Agent)
    }

    pub(crate) fn add_call(&mut self, step_id: i64, call: ToolCall) {
        let id = call.tool_call_id.clone();
        let Some(step) = self.step(step_id, 0) else { return };
        step.tool_calls.reserve_exact(usize::from(step.tool_calls.is_empty()));
        step.tool_calls.push(call);
        let position = step.tool_calls.len() - 1;
        self.calls.insert(id, (step_id, position));
    }

    /// A call that is still held, and the id of its step.
    pub(crate) fn call(&mut self, id: &str, bytes: usize) -> Option<(i64, &mut ToolCall)> {
        let &(step, position) = self.calls.get(id)?;
        Some((step, &mut self.step(step, bytes)?.tool_calls[position]))
    }

    /// Gives a result to its call, or keeps it unlinked. `at` is where it was read.
    pub(crate) fn add_result(&mut self, result: ToolResult, at: Node<'_>, out: &mut Output<'_>) {
        let id = result.tool_call_id.as_deref().unwrap_or_default();
        if let Some((_, call)) = self.call(id, at.size()) {
            return answer(&mut call.results, result);
        }
        out.warn(at, format_args!("no recent call has the id {id:?}; the result is kept unlinked"));
        if self.held.is_empty() || self.is_full() {
            self.push(Step::new(Speaker::System, Content::default()), 0, out);
        }
        if let Some(step) = self.step(self.last_id, at.size()) {
            step.results.push(result);
        }
    }

    /// Counts a record that makes no step, and keeps it whole beside the latest step if `keep` is set.
    pub(crate) fn event(&mut self, kind: &str, record: Node<'_>, keep: bool) {
        match self.counts.get_mut(kind) {
            Some(count) => *count += 1,
            None => _ = self.counts.insert(kind.to_owned(), 1),
        }
        if keep && !self.lossless && self.bytes + record.size() > PATIENCE.1 {
            self.shed += 1;
        } else if keep {
            match self.slot(self.last_id, record.size()) {
                Some(held) => held.events.push(record.to_json()),
                None => {
                    self.bytes += record.size();
                    self.early_events.push(record.to_json());
                }
            }
        }
    }

    /// Keeps a record of a kind that is not known, and says so the first time. One that `speaks` looks
    /// like a part of the conversation.
    pub(crate) fn unknown(&mut self, kind: &str, record: Node<'_>, speaks: bool, out: &mut Output<'_>) {
        if !self.counts.contains_key(kind) {
            let message = format_args!("records of the kind {kind:?} make no step; they are kept as events");
            if speaks { out.warn(record, message) } else { out.info(record, message) }
        }
        self.event(kind, record, true);
    }

    pub(crate) fn finish(mut self, out: &mut Output<'_>) {
        if self.shed > 0 {
            let message = format_args!(
                "{} records of unknown kinds were counted, and are too large to keep beside the steps",
                self.shed
            );
            out.report_line(Severity::Warning, None, message);
        }
        let steps = std::iter::from_fn(|| self.pop()).collect();
        out.steps(&self.run, steps);
        self.run.extra.keep_some("event_counts", (!self.counts.is_empty()).then_some(&self.counts));
        if !self.early_events.is_empty() {
            self.run.extra.keep("events", Json::array(self.early_events));
        }
        self.run.agent.tools = self.tools.finish();
        out.end_run(self.run);
    }
}

/// Adds a further piece of a reply, on a new line.
pub(crate) fn append(text: &mut String, piece: &str) {
    if !text.is_empty() && !piece.is_empty() {
        text.push('\n');
    }
    text.push_str(piece);
}

/// Whether the whole of a message in the user's name is the harness's.
pub(crate) fn is_by_harness(text: &str) -> bool {
    !text.trim().is_empty() && harness::prompt(text).is_none()
}

/// Reads a usage object as the Gateway does. The members `counts` get a diagnostic if they are no numbers.
pub(crate) fn read_usage<const N: usize>(node: Node<'_>, counts: [&str; N], out: &mut Output<'_>) -> UsageReport {
    node.pick(counts).into_iter().for_each(|count| _ = out.count(count));
    UsageReport::of(node)
}

/// Gives a step the counts that have a column.
pub(crate) fn set_counts(step: &mut Step, usage: Usage) {
    step.usage.prompt_tokens = usage.prompt_tokens;
    step.usage.completion_tokens = usage.completion_tokens;
    step.usage.cached_tokens = usage.cached_tokens;
}

/// The time from `start` to `end`, unless the clock ran backwards.
pub(crate) fn millis_between(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<f64> {
    Some(end?.duration_since(start?)?.as_micros() as f64 / 1e3)
}

/// ATIF's mark of a step after which the model sees only a summary.
pub(crate) fn compaction() -> Json {
    Json::decode(r#"{"type":"compaction","boundary":"replace"}"#)
}
