//! A run's steps, with each subagent inside the step that started it.

use arrow::array::timezone::Tz;
use askama::Template;

use super::effects::{Effect, Effects};
use super::family::Family;
use crate::dataset::browse::RunInfo;
use crate::dataset::events::is_error;
use crate::dataset::markdown::visible;
use crate::dataset::report::cell::Cell;
use crate::dataset::report::day::in_zone;
use crate::dataset::report::page::{anchor, counted, ends, one_line, render};
use crate::dataset::report::runs::millis;
use crate::model::{Content, Speaker, Step, ToolCall, Trajectory};

/// How much text a page aims to hold. Beyond it, every long text is cut to the same length.
const PAGE_BYTES: usize = 12 << 20;
const TEXT_BYTES: [usize; 5] = [256 << 10, 64 << 10, 16 << 10, 4 << 10, 1 << 10];
/// How much of a text shows before the rest is unfolded.
const FIRST_LINES: usize = 12;
const FIRST_BYTES: usize = 1500;
/// In a run with more steps, only the calls that failed start out open.
const OPEN_STEPS: usize = 60;

#[derive(Template)]
#[template(path = "steps.html")]
pub(super) struct Steps {
    steps: Vec<StepView>,
    /// Those that no step is known to have started.
    subagents: Vec<Subagent>,
}

struct StepView {
    id: String,
    number: i64,
    role: &'static str,
    is_copied: bool,
    facts: String,
    /// Each with a class of the style sheet, and the name that it is folded under, if it is.
    texts: Vec<(&'static str, &'static str, Text)>,
    calls: Vec<Call>,
    subagents: Vec<Subagent>,
}

struct Call {
    name: String,
    gist: String,
    failed: Option<bool>,
    took: Option<Cell>,
    is_open: bool,
    arguments: Vec<(String, Text)>,
    results: Vec<Text>,
    effects: Vec<Effect>,
    subagents: Vec<Subagent>,
}

struct Subagent {
    task: String,
    facts: String,
    /// Its steps. A template cannot hold itself.
    html: String,
}

struct Text {
    first: String,
    rest: String,
    /// What unfolds the rest.
    more: String,
    /// The kinds of the parts that are not text.
    media: String,
}

/// Some steps, as one mark of the strip.
pub(super) struct Mark {
    pub(super) id: String,
    pub(super) tone: &'static str,
    pub(super) title: String,
}

impl Steps {
    pub(super) fn new(family: &Family, effects: &mut Effects, zone: Tz) -> Self {
        let steps = family.runs.iter().flat_map(|(trajectory, _)| &trajectory.steps);
        let lengths: Vec<_> = steps.flat_map(lengths).collect();
        let fits = |limit: &usize| lengths.iter().map(|length| length.min(limit)).sum::<usize>() <= PAGE_BYTES;
        let limit = TEXT_BYTES.into_iter().find(fits).unwrap_or(TEXT_BYTES[TEXT_BYTES.len() - 1]);
        let (trajectory, row) = family.root();
        Writer { family, effects, zone, limit }.run(trajectory, row, "")
    }

    /// How many calls failed, if any says.
    pub(super) fn failed_calls(&self) -> Option<u64> {
        let said = self.steps.iter().flat_map(|step| &step.calls).filter_map(|call| call.failed);
        said.map(u64::from).reduce(|sum, failed| sum + failed)
    }

    /// Each mark leads to the step that stands out most among its own.
    pub(super) fn marks(&self, most: usize) -> Vec<Mark> {
        let rank = |step: &StepView| match step.role {
            _ if step.calls.iter().any(|call| call.failed == Some(true)) => (0, "bad", "a call failed"),
            _ if step.is_copied => (4, "plain", "copied"),
            "user" => (1, "accent", "user"),
            "agent" => (2, "pale", "agent"),
            _ => (3, "plain", "system"),
        };
        let chosen = self.steps.chunks(self.steps.len().div_ceil(most).max(1));
        let mark = |step: &StepView| {
            let (_, tone, what) = rank(step);
            Mark { id: step.id.clone(), tone, title: format!("Step {}: {what}", step.number) }
        };
        chosen.filter_map(|steps| steps.iter().min_by_key(|step| rank(step).0)).map(mark).collect()
    }
}

fn lengths(step: &Step) -> Vec<usize> {
    let results = step.tool_calls.iter().flat_map(|call| &call.results).chain(&step.results);
    let contents = [&step.system_prompt, &step.user_prompt].into_iter().flatten().chain([&step.message]);
    let texts = contents.chain(results.map(|result| &result.content)).map(|content| &content.text);
    let arguments = step.tool_calls.iter().map(|call| call.arguments.as_json_text().len());
    texts.chain(&step.reasoning).map(String::len).chain(arguments).collect()
}

struct Writer<'a> {
    family: &'a Family,
    effects: &'a mut Effects,
    zone: Tz,
    /// The most bytes of one text.
    limit: usize,
}

impl Writer<'_> {
    fn run(&mut self, trajectory: &Trajectory, row: &RunInfo, prefix: &str) -> Steps {
        let mut children: Vec<_> = self.family.children(row).collect();
        let mut steps = Vec::new();
        for step in &trajectory.steps {
            let mut calls = Vec::new();
            for call in &step.tool_calls {
                let started = |(_, child): &mut &(Trajectory, RunInfo)| {
                    child.parent_tool_call_id.as_ref() == Some(&call.tool_call_id)
                        && child.parent_step.is_none_or(|at| at == step.step_id)
                };
                let subagents = self.subagents(children.extract_if(.., started));
                calls.push(Call { subagents, ..self.call(trajectory, call) });
            }
            let subagents =
                self.subagents(children.extract_if(.., |(_, child)| child.parent_step == Some(step.step_id)));
            steps.push(StepView {
                id: format!("{prefix}step-{}", step.step_id),
                number: step.step_id,
                role: step.source.as_str(),
                is_copied: step.is_copied,
                facts: self.facts(step, row),
                texts: self.texts(step),
                calls,
                subagents,
            });
        }
        Steps { steps, subagents: self.subagents(children) }
    }

    fn subagents<'r>(&mut self, runs: impl IntoIterator<Item = &'r (Trajectory, RunInfo)>) -> Vec<Subagent> {
        let subagent = |(trajectory, row): &(Trajectory, RunInfo)| {
            let names = [&row.agent_name, &row.model_name].into_iter().flatten().map(|name| one_line(name, 60));
            Subagent {
                task: one_line(row.task.as_deref().unwrap_or_default(), 140),
                facts: names.chain([counted(row.step_count, "step")]).collect::<Vec<_>>().join(" · "),
                html: render(&self.run(trajectory, row, &format!("{}-", anchor(&row.run_key)))),
            }
        };
        runs.into_iter().map(subagent).collect()
    }

    fn facts(&self, step: &Step, row: &RunInfo) -> String {
        let local = |time: bundle::Timestamp| in_zone(time, &self.zone).naive_local();
        let time = step.timestamp.map(local).map(|time| {
            let is_first_day = row.started_at.is_some_and(|start| local(start).date() == time.date());
            time.format(if is_first_day { "%H:%M:%S" } else { "%Y-%m-%d %H:%M:%S" }).to_string()
        });
        let facts = [
            time,
            step.model_name
                .as_deref()
                .filter(|name| Some(*name) != row.model_name.as_deref())
                .map(|name| one_line(name, 60)),
            step.usage.prompt_tokens.map(|tokens| format!("{} in", Cell::Count(tokens))),
            step.usage.completion_tokens.map(|tokens| format!("{} out", Cell::Count(tokens))),
            step.usage.cost_usd.map(|cost| Cell::Dollars(cost).to_string()),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    }

    fn texts(&self, step: &Step) -> Vec<(&'static str, &'static str, Text)> {
        let reasoning = step.reasoning.as_deref().map(Content::from);
        let is_long = step.source == Speaker::System && step.message.text.len() > 300;
        let texts = [
            ("prose", "System prompt", step.system_prompt.as_ref()),
            ("prose prompt", "", step.user_prompt.as_ref()),
            ("prose reasoning", "", reasoning.as_ref()),
            ("prose", if is_long { "Message" } else { "" }, Some(&step.message)),
        ];
        let results = step.results.iter().map(|result| ("output loose", "", Some(&result.content)));
        let shown = texts.into_iter().chain(results).filter_map(|(class, name, content)| {
            Some((class, name, self.content(content.filter(|content| !content.is_empty())?)))
        });
        shown.collect()
    }

    fn call(&mut self, trajectory: &Trajectory, call: &ToolCall) -> Call {
        let (effects, failed) = (self.effects.take(trajectory, &call.tool_call_id), is_error(call));
        let tree = call.arguments.tree();
        let spell =
            |node: crate::json::Node<'_>| node.as_str().map_or_else(|| node.to_json().to_string(), str::to_owned);
        let mut arguments: Vec<_> = tree.root().entries().map(|(key, value)| (key, spell(value))).collect();
        if (!call.arguments.is_object() && !tree.root().is_null()) || arguments.len() > 30 {
            arguments = vec![("input", spell(tree.root()))];
        }
        let telling = ["command", "cmd", "file_path", "pattern", "path", "url", "query", "description"].iter();
        let gist = telling.filter_map(|name| arguments.iter().find(|(key, _)| key == name)).chain(&arguments).next();
        Call {
            name: one_line(&call.function_name, 80),
            gist: gist.map(|(_, value)| one_line(value, 140)).unwrap_or_default(),
            failed,
            took: millis(call.duration_ms).map(Cell::Millis),
            is_open: failed == Some(true) || trajectory.steps.len() <= OPEN_STEPS,
            arguments: arguments.iter().map(|(key, value)| (one_line(key, 60), self.text(value))).collect(),
            results: call.results.iter().map(|result| self.content(&result.content)).collect(),
            effects,
            subagents: Vec::new(),
        }
    }

    fn content(&self, content: &Content) -> Text {
        // Data is spelt out in the text already.
        let parts =
            content.structured.as_ref().filter(|json| json.as_json_text() != content.text).map(|json| json.tree());
        let others = parts.iter().flat_map(|parts| parts.root().items()).filter(|part| !part.get("text").exists());
        let kinds: Vec<_> = others.filter_map(|part| part.get("type").as_str()).collect();
        Text { media: one_line(&kinds.join(", "), 200), ..self.text(&content.text) }
    }

    fn text(&self, text: &str) -> Text {
        let mut first = visible(&ends(text.trim_end(), self.limit)).into_owned();
        let line_end = first.match_indices('\n').nth(FIRST_LINES - 1).map_or(first.len(), |(at, _)| at);
        let end = match first.floor_char_boundary(FIRST_BYTES) {
            most if most < line_end => first[..most].rfind(['\n', ' ']).filter(|at| *at > most / 2).unwrap_or(most),
            _ => line_end,
        };
        // A fold is not worth a line or two.
        let is_short = first.len() - end < 200 && first[end..].lines().count() <= 4;
        let rest = if is_short { String::new() } else { first.split_off(end) };
        let rest = rest.strip_prefix('\n').unwrap_or(&rest).to_owned();
        Text { more: counted(rest.lines().count() as u64, "more line"), first, rest, media: String::new() }
    }
}
