//! A dashboard's tables.

use std::cmp::Reverse;

use bundle::Timestamp;
use chrono::NaiveDate;

use super::failures::FailedCall;
use super::{Dashboard, Failure, Figures, ToolFigures};
use crate::dataset::browse::RunInfo;
use crate::dataset::report::cell::{Cell, Link};
use crate::dataset::report::day::in_zone;
use crate::dataset::report::page::{address, anchor, one_line};
use crate::dataset::report::runs;
use crate::dataset::report::sheet::{Draft, Sheet};
use crate::json::Json;

type Named = (Option<String>, Figures);

pub(super) fn tokens(figures: &Figures) -> Option<u64> {
    figures.usage.prompt_tokens.into_iter().chain(figures.usage.completion_tokens).reduce(u64::saturating_add)
}

fn figures<'a>(section: &'static str, heading: &str, rows: &'a [Named]) -> Draft<'a, Named> {
    let covered = |known: u64, it: &Figures| (it.replies > 0).then(|| Cell::Share(known as f64 / it.replies as f64));
    Draft::new(section, rows)
        .column("name", heading, |(name, _)| name.clone())
        .column("runs", "Runs", |(_, it)| it.runs)
        .column("child_runs", "", |(_, it)| it.child_runs)
        .column("succeeded", "Succeeded", |(_, it)| it.succeeded)
        .column("failed", "Failed", |(_, it)| it.failed)
        .column("success_rate", "Success", |(_, it)| it.success_rate().map(Cell::Share))
        .partly(|(_, it)| it.succeeded + it.failed < it.runs)
        .column("replies", "", |(_, it)| it.replies)
        .column("replies_with_tokens", "", |(_, it)| it.replies_with_tokens)
        .column("replies_with_cost", "", |(_, it)| it.replies_with_cost)
        .column("tokens", "Tokens", |(_, it)| tokens(it))
        .partly(|(_, it)| it.replies_with_tokens < it.replies)
        .column("prompt_tokens", "Prompt", |(_, it)| it.usage.prompt_tokens)
        .column("cached_tokens", "Cached", |(_, it)| it.usage.cached_tokens)
        .column("completion_tokens", "Completion", |(_, it)| it.usage.completion_tokens)
        .column("token_coverage", "Tokens known", |(_, it)| covered(it.replies_with_tokens, it))
        .column("cost_usd", "Cost", |(_, it)| it.usage.cost_usd.map(Cell::Dollars))
        .partly(|(_, it)| it.replies_with_cost < it.replies)
        .column("cost_coverage", "Cost known", |(_, it)| covered(it.replies_with_cost, it))
}

fn tools<'a>(rows: impl IntoIterator<Item = &'a ToolFigures>) -> Sheet {
    Draft::new("tool", rows)
        .column("name", "Tool", |it| it.name.clone())
        .column("calls", "Calls", |it| it.calls)
        .column("calls_with_status", "With a status", |it| it.calls_with_status)
        .column("failed_calls", "Failed", |it| it.failed_calls)
        .column("failure_rate", "Of calls", |it| {
            it.failed_calls.map(|failed| Cell::Share(failed as f64 / it.calls as f64))
        })
        .column("timed_calls", "Timed", |it| it.timed_calls)
        .column("median_ms", "Median", |it| it.median_ms.map(Cell::Millis))
        .column("p95_ms", "95th pct.", |it| it.p95_ms.map(Cell::Millis))
        .column("total_ms", "Total", |it| it.total_ms.map(Cell::Millis))
        .done()
}

pub(super) fn panel_id(call: &FailedCall) -> String {
    format!("call-{}-{}-{}", anchor(&call.run_key), call.step_id, call.call_index)
}

impl Dashboard {
    pub(super) fn time(&self, time: Option<Timestamp>) -> Cell {
        time.map(|time| Cell::Time(in_zone(time, &self.details.zone))).into()
    }

    pub(super) fn span(&self) -> (Option<NaiveDate>, Option<NaiveDate>) {
        let mut days = self.details.days.keys().copied();
        (self.details.options.since.or(days.clone().next()), self.details.options.until.or(days.next_back()))
    }

    pub(super) fn has_period(&self) -> bool {
        self.details.options.since.or(self.details.options.until).is_some()
    }

    /// The period and the one before it, for people.
    pub(super) fn totals(&self) -> Sheet {
        let rows = [("total", Some(self.total)), ("period before", self.details.before)];
        let rows: Vec<_> = rows.into_iter().filter_map(|(name, it)| Some((Some(name.to_owned()), it?))).collect();
        figures("total", "Period", &rows).done()
    }

    /// One of the two, for programs. Each has a section of its own, so that no sum takes in both.
    fn period(&self, section: &'static str, row: Option<Figures>, days: [Option<NaiveDate>; 2]) -> Sheet {
        figures(section, "", &Vec::from_iter(row.map(|it| (Some(section.to_owned()), it))))
            .column("time_zone", "", |_| self.details.options.view.zone.clone())
            .column("first_day", "", |_| days[0].map(|day| day.to_string()))
            .column("last_day", "", |_| days[1].map(|day| day.to_string()))
            .done()
    }

    /// Latest first, after what has no day.
    fn by_day(&self) -> Sheet {
        let undated =
            (!self.has_period() && self.details.undated != Figures::default()).then_some((None, self.details.undated));
        let days = self.details.days.iter().rev().map(|(day, it)| (Some(day.to_string()), *it));
        figures("day", "Day", &undated.into_iter().chain(days).collect::<Vec<_>>()).done()
    }

    fn mixes(&self) -> [Sheet; 2] {
        [
            figures("agent", "Harness", &self.details.agents).done(),
            figures("model", "Model", &self.details.models).done(),
        ]
    }

    pub(super) fn slowest(&self) -> Sheet {
        let mut timed: Vec<_> = self.tools.iter().filter_map(|tool| Some((tool.median_ms?, tool))).collect();
        timed.sort_by(|one, other| other.0.total_cmp(&one.0));
        let keys = ["name", "timed_calls", "median_ms", "p95_ms", "total_ms"];
        tools(timed.into_iter().map(|(_, tool)| tool)).only(&keys).bars("median_ms")
    }

    pub(super) fn most_failing(&self) -> Sheet {
        let mut failing: Vec<_> = self.tools.iter().filter(|tool| tool.failed_calls > Some(0)).collect();
        failing.sort_by_key(|tool| Reverse(tool.failed_calls));
        tools(failing).only(&["name", "calls", "failed_calls", "failure_rate"]).bars("failed_calls")
    }

    fn by_failure(&self) -> Sheet {
        let link = |call: &FailedCall| Link {
            text: format!("step {}", call.step_id),
            key: format!("{} step {}", call.run_key, call.step_id),
            address: Some(match &self.details.options.pages {
                Some(folder) => format!("{}#step-{}", address(folder, &call.run_key), call.step_id),
                None => format!("#{}", panel_id(call)),
            }),
            tone: "plain",
        };
        let state = |it: &Failure| match (it.is_ongoing, it.is_flagged) {
            (true, _) => Cell::Tag("recurring", "bad"),
            (_, true) => Cell::Tag("recurred", "warn"),
            _ => Cell::Text(String::new()),
        };
        Draft::new("failure", &self.failures)
            .column("", "Flag", state)
            .column("name", "Tool", |it| it.tool.clone())
            .column("error", "Error", |it| Cell::Code(it.error.clone()))
            .column("failed_calls", "Times", |it| it.count)
            .column("runs", "Runs", |it| it.runs)
            .column("peak", "", |it| it.peak)
            .column("is_flagged", "", |it| Cell::Flag(it.is_flagged))
            .column("is_ongoing", "", |it| Cell::Flag(it.is_ongoing))
            .column("first_seen", "", |it| self.time(it.first_seen))
            .column("last_seen", "Last seen", |it| self.time(it.last_seen))
            .column("steps", "", |it| Cell::Data(Json::of(&it.calls)))
            .column("", "Latest steps", |it| Cell::Links(it.calls.iter().map(link).collect()))
            .done()
    }

    fn by_tool(&self) -> Sheet {
        tools(&self.tools)
    }

    pub(super) fn latest(&self) -> Sheet {
        let link = |run: &RunInfo| {
            let address = self.details.options.pages.as_ref().map(|folder| address(folder, &run.run_key));
            Cell::Links(vec![Link { text: run.run_key.clone(), key: run.run_key.clone(), address, tone: "plain" }])
        };
        Draft::new("run", &self.details.latest)
            .column("started_at", "Started", |(run, _)| self.time(run.started_at))
            .column("verdict", "Verdict", |(_, verdict)| runs::tag(*verdict))
            .column("task", "Task", |(run, _)| run.task.as_deref().map(|task| one_line(task, 70)))
            .column("name", "Harness", |(run, _)| run.agent_name.clone())
            .column("step_count", "Steps", |(run, _)| run.step_count)
            .column("cost_usd", "Cost", |(run, _)| run.usage.cost_usd.map(Cell::Dollars))
            .column("run_key", "Run", |(run, _)| link(run))
            .done()
    }

    /// What CSV and JSONL hold.
    pub(super) fn sheets(&self) -> [Sheet; 7] {
        let ([agents, models], (first, last)) = (self.mixes(), self.span());
        let total = self.period("total", Some(self.total), [first, last]);
        let before = self.period("before", self.details.before, self.details.days_before);
        [total, before, self.by_day(), agents, models, self.by_tool(), self.by_failure()]
    }
}
