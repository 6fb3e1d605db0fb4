//! A dashboard's page, its Markdown and its rows.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use askama::Template;
use bundle::Timestamp;
use chrono::NaiveDate;

use super::chart::{Chart, charts};
use super::{Dashboard, FailedCall, Failure, Figures, ToolFigures};
use crate::dataset::browse::RunInfo;
use crate::dataset::markdown::{escape, visible};
use crate::dataset::report::cell::{Cell, Link};
use crate::dataset::report::page::{Tile, address, anchor, counted, one_line, render};
use crate::dataset::report::sheet::{self, Draft, Sheet};
use crate::dataset::report::{Report, runs};

/// How many rows of each table people are shown.
const TOP: usize = 8;
const FAILURES: usize = 30;
const ROWS: usize = 400;

const MIX: [&str; 5] = ["name", "runs", "success_rate", "tokens", "cost_usd"];
const NO_STATUS: &str = "No call is known to have failed.";
const NO_TIMES: &str = "No call says how long it took.";
const NOTHING: &str = "Nothing in this period.";

type Named = (Option<String>, Figures);

#[derive(Template)]
#[template(path = "dashboard.html")]
struct Page {
    title: String,
    scope: String,
    warnings: Vec<String>,
    tiles: Vec<Tile>,
    charts: Vec<Chart>,
    /// Each with its heading, and what to say if it is empty.
    pairs: Vec<(&'static str, Sheet, &'static str)>,
    rule: String,
    failures: Sheet,
    panels: Vec<Panel>,
    latest: Sheet,
    whole: Vec<(&'static str, Sheet)>,
}

/// A failed call, shown when its link is followed.
struct Panel {
    id: String,
    tool: Cell,
    place: String,
    arguments: String,
    result: String,
}

fn tokens(figures: &Figures) -> Option<u64> {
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

fn panel_id(call: &FailedCall) -> String {
    format!("call-{}-{}-{}", anchor(&call.run_key), call.step_id, call.call_index)
}

impl Dashboard {
    fn time(&self, time: Option<Timestamp>) -> Cell {
        time.map(|time| Cell::Time(crate::report::in_zone(time, &self.zone))).into()
    }

    fn span(&self) -> (Option<NaiveDate>, Option<NaiveDate>) {
        let mut days = self.days.keys().copied();
        (self.options.since.or(days.clone().next()), self.options.until.or(days.next_back()))
    }

    fn has_period(&self) -> bool {
        self.options.since.or(self.options.until).is_some()
    }

    fn scope(&self) -> String {
        let days = match self.span() {
            (Some(first), Some(last)) if first == last => first.to_string(),
            (Some(first), Some(last)) => format!("{first} to {last}"),
            (Some(first), None) => format!("From {first}"),
            (None, Some(last)) => format!("Up to {last}"),
            (None, None) => "No dates".to_owned(),
        };
        let mut scope = format!("{days}, in the time zone {}.", self.options.zone);
        scope.extend(self.options.filters.iter().map(|condition| format!(" Only runs where {condition}.")));
        scope.extend(self.options.success.iter().map(|condition| format!(" A run succeeded if {condition}.")));
        scope
    }

    fn warnings(&self) -> Vec<String> {
        let place = if self.has_period() { "Left out" } else { "In the totals, but in no day" };
        let undated = format!("{place}: {} with no time.", counted(self.undated.runs, "run"));
        let unread =
            format!("Not read whole: {}. The diagnostics table says why.", counted(self.incomplete_sources, "Source"));
        [(self.undated.runs, undated), (self.incomplete_sources, unread)]
            .into_iter()
            .filter_map(|(count, warning)| (count > 0).then_some(warning))
            .collect()
    }

    fn rule(&self) -> String {
        let seconds = self.options.window.as_secs_f64();
        let window = match seconds % 86_400.0 == 0.0 {
            true => counted((seconds / 86_400.0) as u64, "day"),
            false => Cell::Millis(seconds * 1e3).to_string(),
        };
        format!("Flagged when seen {} within {window}.", counted(self.options.times, "time"))
    }

    fn tiles(&self) -> Vec<Tile> {
        let it = &self.total;
        let known = |known: u64, all: u64, noun: &str| match known {
            _ if all == 0 => String::new(),
            _ if known == all => format!("over {}", counted(all, noun)),
            _ => format!("known for {} of {}", Cell::Count(known), counted(all, noun)),
        };
        let calls = self.tools.iter().map(|tool| tool.calls).sum::<u64>();
        let failed = self.tools.iter().filter_map(|tool| tool.failed_calls).reduce(|sum, more| sum + more);
        let failed = failed.map_or("none says if it failed".into(), |failed| format!("{} failed", Cell::Count(failed)));
        let flagged = self.failures.iter().filter(|failure| failure.is_flagged).count() as u64;
        let kinds = format!("of {}", counted(self.failures.len() as u64, "kind"));
        let has_status = calls == 0 || self.tools.iter().any(|tool| tool.failed_calls.is_some());
        vec![
            Tile::new("Runs", it.runs, format!("{} with a parent", Cell::Count(it.child_runs))),
            Tile::new(
                "Success rate",
                it.success_rate().map(Cell::Share),
                known(it.succeeded + it.failed, it.runs, "run"),
            ),
            Tile::new("Tokens", tokens(it), known(it.replies_with_tokens, it.replies, "reply")),
            Tile::new("Cost", it.usage.cost_usd.map(Cell::Dollars), known(it.replies_with_cost, it.replies, "reply")),
            Tile::new("Tool calls", calls, if calls > 0 { failed } else { String::new() }),
            Tile::new(
                "Recurring failures",
                has_status.then_some(flagged),
                if has_status { kinds } else { String::new() },
            ),
        ]
    }

    fn totals(&self) -> Sheet {
        let rows = [("total", Some(self.total)), ("period before", self.before)];
        let rows: Vec<_> = rows.into_iter().filter_map(|(name, it)| Some((Some(name.to_owned()), it?))).collect();
        let (first, last) = self.span();
        let own =
            |(name, _): &Named, day: Option<NaiveDate>| day.filter(|_| *name == rows[0].0).map(|day| day.to_string());
        figures("total", "Period", &rows)
            .column("time_zone", "", |_| self.options.zone.clone())
            .column("first_day", "", |row| own(row, first))
            .column("last_day", "", |row| own(row, last))
            .done()
    }

    /// Latest first, after what has no day.
    fn by_day(&self) -> Sheet {
        let undated = (!self.has_period() && self.undated != Figures::default()).then_some((None, self.undated));
        let days = self.days.iter().rev().map(|(day, it)| (Some(day.to_string()), *it));
        figures("day", "Day", &undated.into_iter().chain(days).collect::<Vec<_>>()).done()
    }

    fn mixes(&self) -> [Sheet; 2] {
        [figures("agent", "Harness", &self.agents).done(), figures("model", "Model", &self.models).done()]
    }

    fn slowest(&self) -> Sheet {
        let mut timed: Vec<_> = self.tools.iter().filter_map(|tool| Some((tool.median_ms?, tool))).collect();
        timed.sort_by(|one, other| other.0.total_cmp(&one.0));
        let keys = ["name", "timed_calls", "median_ms", "p95_ms", "total_ms"];
        tools(timed.into_iter().map(|(_, tool)| tool)).only(&keys).bars("median_ms").first(TOP)
    }

    fn most_failing(&self) -> Sheet {
        let mut failing: Vec<_> = self.tools.iter().filter(|tool| tool.failed_calls > Some(0)).collect();
        failing.sort_by_key(|tool| Reverse(tool.failed_calls));
        tools(failing).only(&["name", "calls", "failed_calls", "failure_rate"]).bars("failed_calls").first(TOP)
    }

    fn by_failure(&self) -> Sheet {
        let link = |call: &FailedCall| Link {
            text: format!("step {}", call.step_id),
            key: format!("{} step {}", call.run_key, call.step_id),
            address: Some(match &self.options.pages {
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
            .column("steps", "Latest steps", |it| Cell::Links(it.calls.iter().map(link).collect()))
            .done()
    }

    fn failed_calls(&self) -> impl Iterator<Item = (&Failure, &FailedCall)> {
        self.failures.iter().take(FAILURES).flat_map(|failure| failure.calls.iter().map(move |call| (failure, call)))
    }

    fn latest(&self) -> Sheet {
        let link = |run: &RunInfo| {
            let address = self.options.pages.as_ref().map(|folder| address(folder, &run.run_key));
            Cell::Links(vec![Link { text: run.run_key.clone(), key: run.run_key.clone(), address, tone: "plain" }])
        };
        Draft::new("run", &self.latest)
            .column("started_at", "Started", |(run, _)| self.time(run.started_at))
            .column("verdict", "Verdict", |(_, verdict)| runs::tag(*verdict))
            .column("task", "Task", |(run, _)| run.task.as_deref().map(|task| one_line(task, 70)))
            .column("name", "Harness", |(run, _)| run.agent_name.clone())
            .column("step_count", "Steps", |(run, _)| run.step_count)
            .column("cost_usd", "Cost", |(run, _)| run.usage.cost_usd.map(Cell::Dollars))
            .column("run_key", "Run", |(run, _)| link(run))
            .done()
    }

    fn sheets(&self) -> [Sheet; 6] {
        let [agents, models] = self.mixes();
        [self.totals(), self.by_day(), agents, models, tools(&self.tools), self.by_failure()]
    }
}

impl Report for Dashboard {
    fn html(&self) -> String {
        let [totals, days, agents, models, tools, failures] = self.sheets();
        let panel = |(failure, call): (&Failure, &FailedCall)| Panel {
            id: panel_id(call),
            tool: failure.tool.clone().into(),
            place: format!("Run {}, step {}, {}", call.run_key, call.step_id, self.time(call.time)),
            arguments: visible(&call.arguments).into(),
            result: visible(&call.result).into(),
        };
        let mix = |sheet: &Sheet| sheet.clone().only(&MIX).bars("runs").first(TOP);
        let pairs = vec![
            ("Harnesses", mix(&agents), NOTHING),
            ("Models", mix(&models), NOTHING),
            ("Slowest tools", self.slowest(), NO_TIMES),
            ("Most failing tools", self.most_failing(), NO_STATUS),
        ];
        let whole = [("Totals", totals), ("Days", days), ("Harnesses", agents), ("Models", models), ("Tools", tools)];
        let (first, last) = self.span();
        render(&Page {
            title: visible(&self.options.title).into(),
            scope: self.scope(),
            warnings: self.warnings(),
            tiles: self.tiles(),
            charts: first.zip(last).map(|(first, last)| charts(&self.days, first, last)).unwrap_or_default(),
            pairs,
            rule: self.rule(),
            failures: failures.first(FAILURES),
            panels: self.failed_calls().filter(|_| self.options.pages.is_none()).map(panel).collect(),
            latest: self.latest(),
            whole: whole.into_iter().map(|(name, sheet)| (name, sheet.first(ROWS))).collect(),
        })
    }

    fn markdown(&self) -> String {
        let [totals, days, agents, models, _, failures] = self.sheets();
        let mut text = format!("# {}\n\n{}\n\n", escape(&self.options.title), escape(&self.scope()));
        for Tile { name, value, note } in self.tiles() {
            let value = if value.is_missing() { value.brief() } else { value.to_string() };
            let note = if note.is_empty() { note } else { format!(" ({note})") };
            text += &format!("- **{name}:** {}{note}\n", escape(&value));
        }
        text.extend(self.warnings().iter().map(|warning| format!("\n{warning}\n")));
        text += &totals.markdown("Totals", NOTHING);
        text += &failures.first(FAILURES).markdown("Failures", NO_STATUS);
        text += &format!("\n{}\n", self.rule());
        if self.days.len() > 1 || !self.has_period() {
            text += &days.first(ROWS).markdown("Days", NOTHING);
        }
        text += &agents.first(ROWS).markdown("Harnesses", NOTHING);
        text += &models.first(ROWS).markdown("Models", NOTHING);
        text += &self.slowest().markdown("Slowest tools", NO_TIMES);
        text += &self.most_failing().markdown("Most failing tools", NO_STATUS);
        text + "\nA dash means that no Source states the figure.\n"
    }

    fn csv(&self) -> String {
        sheet::csv(&self.sheets())
    }

    fn jsonl(&self) -> String {
        sheet::jsonl(&self.sheets())
    }

    fn linked_runs(&self) -> BTreeSet<(String, String)> {
        let keys =
            self.failed_calls().map(|(_, call)| &call.run_key).chain(self.latest.iter().map(|(run, _)| &run.run_key));
        keys.filter_map(|key| Some((self.options.pages.clone()?, key.clone()))).collect()
    }
}
