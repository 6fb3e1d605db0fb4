//! A dashboard's page and its Markdown.

use std::path::Path;

use askama::Template;

use super::chart::{Chart, charts};
use super::failures::FailedCall;
use super::sheets::{panel_id, tokens};
use super::{Dashboard, Details, Failure};
use crate::dataset::markdown::{escape, visible};
use crate::dataset::progress::Job;
use crate::dataset::report::Report;
use crate::dataset::report::cell::Cell;
use crate::dataset::report::linked::{self, Linked};
use crate::dataset::report::page::{Tile, counted, render};
use crate::dataset::report::sheet::{self, Sheet};

/// How many rows of each table people are shown.
const TOP: usize = 8;
const FAILURES: usize = 30;
const ROWS: usize = 400;

const MIX: [&str; 5] = ["name", "runs", "success_rate", "tokens", "cost_usd"];
const NO_STATUS: &str = "No call is known to have failed.";
const NO_TIMES: &str = "No call says how long it took.";
const NOTHING: &str = "Nothing in this period.";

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

impl Dashboard {
    fn scope(&self) -> String {
        let days = match self.span() {
            (Some(first), Some(last)) if first == last => first.to_string(),
            (Some(first), Some(last)) => format!("{first} to {last}"),
            (Some(first), None) => format!("From {first}"),
            (None, Some(last)) => format!("Up to {last}"),
            (None, None) => "No dates".to_owned(),
        };
        let mut scope = format!("{days}, in the time zone {}.", self.details.options.view.zone);
        scope.extend(self.details.options.filters.iter().map(|condition| format!(" Only runs where {condition}.")));
        scope.extend(
            self.details.options.view.success.iter().map(|condition| format!(" A run succeeded if {condition}.")),
        );
        scope
    }

    fn warnings(&self) -> Vec<String> {
        let place = if self.has_period() { "Left out" } else { "In the totals, but in no day" };
        let undated = format!("{place}: {} with no time.", counted(self.details.undated.runs, "run"));
        let unread = format!(
            "Not read whole: {}. The diagnostics table says why.",
            counted(self.details.incomplete_sources, "Source")
        );
        [(self.details.undated.runs, undated), (self.details.incomplete_sources, unread)]
            .into_iter()
            .filter_map(|(count, warning)| (count > 0).then_some(warning))
            .collect()
    }

    fn rule(&self) -> String {
        let seconds = self.details.options.window.as_secs_f64();
        let window = match seconds % 86_400.0 == 0.0 {
            true => counted((seconds / 86_400.0) as u64, "day"),
            false => Cell::Millis(seconds * 1e3).to_string(),
        };
        format!("Flagged when seen {} within {window}.", counted(self.details.options.times, "time"))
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

    fn failed_calls(&self) -> impl Iterator<Item = (&Failure, &FailedCall)> {
        self.failures.iter().take(FAILURES).flat_map(|failure| failure.calls.iter().map(move |call| (failure, call)))
    }

    fn linked(&self) -> Vec<Linked> {
        let Details { tables, options, latest, .. } = &self.details;
        let keys = self.failed_calls().map(|(_, call)| &call.run_key).chain(latest.iter().map(|(run, _)| &run.run_key));
        let runs = keys.cloned().collect();
        let linked = |folder| Linked { tables: tables.clone(), options: options.view.clone(), folder, runs };
        options.pages.clone().map(linked).into_iter().collect()
    }
}

impl Report for Dashboard {
    fn html(&self) -> String {
        let (totals, [_, _, days, agents, models, tools, failures]) = (self.totals(), self.sheets());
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
            ("Slowest tools", self.slowest().first(TOP), NO_TIMES),
            ("Most failing tools", self.most_failing().first(TOP), NO_STATUS),
        ];
        let whole = [("Totals", totals), ("Days", days), ("Harnesses", agents), ("Models", models), ("Tools", tools)];
        let (first, last) = self.span();
        render(&Page {
            title: visible(&self.details.options.title).into(),
            scope: self.scope(),
            warnings: self.warnings(),
            tiles: self.tiles(),
            charts: first.zip(last).map(|(first, last)| charts(&self.details.days, first, last)).unwrap_or_default(),
            pairs,
            rule: self.rule(),
            failures: failures.first(FAILURES),
            panels: self.failed_calls().filter(|_| self.details.options.pages.is_none()).map(panel).collect(),
            latest: self.latest(),
            whole: whole.into_iter().map(|(name, sheet)| (name, sheet.first(ROWS))).collect(),
        })
    }

    fn markdown(&self) -> String {
        let (totals, [_, _, days, agents, models, _, failures]) = (self.totals(), self.sheets());
        let mut text = format!("# {}\n\n{}\n\n", escape(&self.details.options.title), escape(&self.scope()));
        for Tile { name, value, note } in self.tiles() {
            let value = if value.is_missing() { value.brief() } else { value.to_string() };
            let note = if note.is_empty() { note } else { format!(" ({note})") };
            text += &format!("- **{name}:** {}{note}\n", escape(&value));
        }
        text.extend(self.warnings().iter().map(|warning| format!("\n{warning}\n")));
        text += &totals.markdown("Totals", NOTHING);
        text += &failures.first(FAILURES).markdown("Failures", NO_STATUS);
        text += &format!("\n{}\n", self.rule());
        if self.details.days.len() > 1 || !self.has_period() {
            text += &days.first(ROWS).markdown("Days", NOTHING);
        }
        text += &agents.first(ROWS).markdown("Harnesses", NOTHING);
        text += &models.first(ROWS).markdown("Models", NOTHING);
        text += &self.slowest().first(TOP).markdown("Slowest tools", NO_TIMES);
        text += &self.most_failing().first(TOP).markdown("Most failing tools", NO_STATUS);
        text + "\nA dash means that no Source states the figure.\n"
    }

    fn csv(&self) -> String {
        sheet::csv(&self.sheets())
    }

    fn jsonl(&self) -> String {
        sheet::jsonl(&self.sheets())
    }

    fn write_html(&self, file: impl AsRef<Path>) -> Job<()> {
        linked::write_html(file.as_ref().into(), self.html(), self.linked())
    }

    fn write_pages(&self, beside: impl AsRef<Path>) -> Job<()> {
        linked::write_pages(beside.as_ref().into(), self.linked())
    }
}
