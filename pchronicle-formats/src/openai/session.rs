//! From the overlapping histories of one session's rows to its steps.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use pchronicle_core::format::{Output, Severity};
use pchronicle_core::json::{Fields, Json, Node};
use pchronicle_core::model::{Content, Step, ToolResult, Trajectory};

use super::message;
use crate::calls::{CallIndex, answer, made_up_id};

/// A row's last user message, and its position in the history. Rows of a tool loop share one.
pub(super) type Request = (usize, Rc<Step>);

pub(super) struct Row {
    pub(super) line: u64,
    /// The length of its history.
    pub(super) messages: usize,
    pub(super) request: Option<Request>,
    pub(super) reply: Step,
    pub(super) labels: Fields,
    pub(super) reward: Option<f64>,
    pub(super) ending: Option<&'static str>,
}

struct Answer {
    /// The earliest row that has it, and its position there.
    first_seen: (i64, usize),
    line: u64,
    result: ToolResult,
}

#[derive(Default)]
pub(super) struct Session {
    id: String,
    pub(super) job: Option<String>,
    pub(super) tools: Option<Json>,
    /// What came before the first row's request.
    pub(super) context: Vec<Step>,
    pub(super) rows: BTreeMap<i64, Box<Row>>,
    last_request: Option<Rc<Step>>,
    /// Each distinct result, by a hash of its id, its length and its two ends.
    answers: HashMap<u64, Vec<Answer>>,
    hasher: RandomState,
}

fn says(known: &Content, content: Node<'_>) -> bool {
    match content.as_str() {
        Some(text) => known.text == text && known.structured.is_none(),
        None => *known == Content::from(content),
    }
}

impl Session {
    pub(super) fn new(id: &str) -> Self {
        Self { id: id.to_owned(), ..Self::default() }
    }

    pub(super) fn request(&mut self, index: usize, message: Node<'_>, out: &mut Output<'_>) -> Request {
        let same = self.last_request.take().filter(|last| says(&last.message, message.get("content")));
        if same.is_none() {
            out.hold(size_of::<Step>() + message.size());
        }
        (index, self.last_request.insert(same.unwrap_or_else(|| Rc::new(message::step(message, 0, out)))).clone())
    }

    pub(super) fn add_result(&mut self, message: Node<'_>, seen: (i64, usize), line: u64, out: &mut Output<'_>) {
        let [id, content] = message.pick(["tool_call_id", "content"]);
        let (id, parts) =
            (id.scalar().filter(|id| !id.is_empty()), content.as_str().is_none().then(|| Content::from(content)));
        let text = parts.as_ref().map_or(content.as_str().unwrap_or_default(), |parts| &parts.text).as_bytes();
        let ends = (&text[..text.len().min(16)], &text[text.len().saturating_sub(16)..]);
        let alike = self.answers.entry(self.hasher.hash_one((id, text.len(), ends))).or_default();
        match alike
            .iter_mut()
            .find(|known| known.result.tool_call_id.as_deref() == id && says(&known.result.content, content))
        {
            Some(known) => known.first_seen = known.first_seen.min(seen),
            None => {
                out.hold(size_of::<Answer>() + message.size());
                alike.reserve_exact(usize::from(alike.is_empty()));
                alike.push(Answer { first_seen: seen, line, result: message::result(message, out) });
            }
        }
    }

    pub(super) fn finish(self, out: &mut Output<'_>) -> Trajectory {
        let mut trajectory = Trajectory::new(out.new_run());
        let Trajectory { run, steps, .. } = &mut trajectory;
        *steps = self.context;
        steps.reserve_exact(self.rows.len() + 1);
        steps.iter_mut().for_each(|step| step.is_copied = true);
        let copied = steps.len() as i64;
        let mut answers: Vec<_> = self.answers.into_values().flatten().collect();
        answers.sort_unstable_by_key(|answer| answer.first_seen);
        let mut answers = answers.into_iter().peekable();
        let (mut calls, mut labels) = (CallIndex::default(), None::<Fields>);
        let mut previous: Option<(Option<Request>, usize)> = None;
        // Not the run's default: a row that names no model, and the context before the first, stay without one.
        let mut model = None;
        for (row_id, mut row) in self.rows {
            let Some(id) = row_id.checked_mul(2).and_then(|twice| twice.checked_add(copied)) else {
                out.report_line(
                    Severity::Error,
                    Some(row.line),
                    format_args!("the `step_id` {row_id} is too large; skipped the row"),
                );
                continue;
            };
            let only_history = |(index, request): &Request| match &previous {
                Some((Some((last_index, last)), messages)) => {
                    last_index == index && last.message == request.message && row.messages > *messages
                }
                _ => false,
            };
            if let Some((_, request)) = row.request.as_ref().filter(|request| !only_history(request)) {
                let mut step = Step::clone(request);
                (step.step_id, step.timestamp) = (id - 1, row.reply.timestamp);
                steps.push(step);
            }
            previous = Some((row.request.take(), row.messages));

            let mut own = Vec::new();
            while let Some(next) = answers.next_if(|next| next.first_seen.0 <= row_id) {
                match next.result.tool_call_id.as_ref().and_then(|id| calls.find(steps, id)) {
                    Some((step, call)) => answer(&mut steps[step].tool_calls[call].results, next.result),
                    None => own.push(next),
                }
            }
            let mut reply = row.reply;
            reply.step_id = id;
            for (index, call) in reply
                .tool_calls
                .iter_mut()
                .enumerate()
                .filter(|(_, call)| call.tool_call_id.starts_with("step-0-tool-"))
            {
                call.tool_call_id = made_up_id(id, index);
            }
            match &labels {
                None => labels = Some(row.labels),
                Some(first) if *first == row.labels => {}
                Some(first) => {
                    let changed = row.labels.iter().filter(|(key, value)| first.get(key).as_ref() != Some(value));
                    changed.for_each(|(key, value)| reply.extra.keep(&key, value));
                }
            }
            for Answer { line, result, .. } in own {
                match reply.tool_calls.iter_mut().find(|call| Some(&call.tool_call_id) == result.tool_call_id.as_ref())
                {
                    Some(call) => answer(&mut call.results, result),
                    None => {
                        let id = result.tool_call_id.as_deref().unwrap_or_default();
                        out.report_line(
                            Severity::Warning,
                            Some(line),
                            format_args!("no call has the id {id:?}; the result is kept unlinked"),
                        );
                        reply.results.push(result);
                    }
                }
            }
            run.reward = row.reward.or(run.reward);
            run.outcome = row.ending.map(str::to_owned);
            model = model.or_else(|| reply.model_name.clone());
            steps.push(reply);
        }
        run.extra = labels.unwrap_or_default();
        let label = |key| run.extra.get(key)?.tree().root().scalar().map(str::to_owned);
        let agent = label("agent_id").or_else(|| label("source")).or(model);
        run.agent.name = agent.or_else(|| Some("openai-import".to_owned()));
        run.agent.tools = self.tools;
        run.session_id = Some(self.id);
        run.extra.keep_some("job_id", self.job);
        trajectory
    }
}
