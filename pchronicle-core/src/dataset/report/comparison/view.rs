//! A comparison's page, its Markdown and its rows.

use std::path::Path;

use askama::Template;

use super::{Comparison, Estimate, Measure, Task, TaskChange, Tries};
use crate::dataset::markdown::{escape, visible};
use crate::dataset::progress::Job;
use crate::dataset::report::Report;
use crate::dataset::report::cell::{Cell, Link};
use crate::dataset::report::linked::{self, Linked};
use crate::dataset::report::page::{Tile, address, counted, one_line, render};
use crate::dataset::report::sheet::{self, Draft, Sheet};

/// How many tasks of each kind people are shown, and how many tries of each on a side.
const TASKS: usize = 100;
const LINKS: usize = 4;

const REWARD: &str = "reward per try";

const METHOD: &str = "Intervals are 95%, over tasks: Wilson's for pass@k, Bonett and Price's for its paired difference, \
                      and Student's for reward, cost and tokens. A dash means that the runs do not state the figure.";

/// The tables of tasks: each one's heading, its changes, and whether it starts open and has links.
const GROUPS: [(&str, &[TaskChange], bool); 4] = [
    ("Broke or got worse", &[TaskChange::Broke, TaskChange::Worse], true),
    ("Fixed or got better", &[TaskChange::Fixed, TaskChange::Better], true),
    ("Unchanged", &[TaskChange::Same], false),
    ("Not compared", &[TaskChange::Unpaired], false),
];

#[derive(Template)]
#[template(path = "comparison.html")]
struct Page {
    title: String,
    names: [String; 2],
    headline: String,
    warnings: Vec<String>,
    tiles: Vec<Tile>,
    plots: Vec<Plot>,
    groups: Vec<(String, Sheet, bool)>,
    method: &'static str,
}

/// A measure, with each side's interval drawn.
struct Plot {
    name: String,
    tasks: String,
    /// The words, and where the figure and its interval's ends lie, in percent.
    sides: [(String, [f64; 3]); 2],
    difference: String,
    tone: &'static str,
}

/// A measure with its name and its unit.
struct Row {
    name: String,
    measure: Option<Measure>,
    unit: fn(f64) -> Cell,
}

impl Row {
    fn is_share(&self) -> bool {
        matches!((self.unit)(0.0), Cell::Share(_))
    }

    fn is_reward(&self) -> bool {
        self.name == REWARD
    }

    fn words(estimate: Estimate, spell: impl Fn(f64) -> String) -> String {
        let interval = estimate.interval().map(|(low, high)| format!(" ({} to {})", spell(low), spell(high)));
        spell(estimate.value) + &interval.unwrap_or_default()
    }

    fn side(&self, estimate: Estimate) -> String {
        Self::words(estimate, |value| (self.unit)(value).to_string())
    }

    fn difference(&self, measure: Measure) -> String {
        let signed = |value: f64| match self.is_share() {
            true => format!("{:+.1}", value * 100.0),
            false => format!("{}{}", if value < 0.0 { '-' } else { '+' }, (self.unit)(value.abs())),
        };
        Self::words(measure.difference, signed) + if self.is_share() { " points" } else { "" }
    }

    /// Whether the candidate is better, if the interval leaves no doubt.
    fn is_better(&self) -> Option<bool> {
        let (low, high) = self.measure?.difference.interval()?;
        (low > 0.0 || high < 0.0).then_some((low > 0.0) == (self.is_share() || self.is_reward()))
    }

    fn plot(&self) -> Plot {
        let tone = self.is_better().map_or("plain", |is_better| if is_better { "good" } else { "bad" });
        let Some(measure) = self.measure else {
            let (sides, unknown) = (Default::default(), Cell::Missing.to_string());
            return Plot {
                name: self.name.clone(),
                tasks: "not stated on both sides".into(),
                sides,
                difference: unknown,
                tone,
            };
        };
        let both = [measure.baseline, measure.candidate];
        let span = |it: Estimate| it.interval().unwrap_or((it.value, it.value));
        let top = if self.is_share() { 1.0 } else { span(both[0]).1.max(span(both[1]).1).max(f64::MIN_POSITIVE) };
        Plot {
            name: self.name.clone(),
            tasks: counted(measure.tasks, "task"),
            sides: both.map(|it| (self.side(it), [it.value, span(it).0, span(it).1].map(|value| 100.0 * value / top))),
            difference: self.difference(measure),
            tone,
        }
    }
}

/// The tries that a task links to, failures first, and whether each passed.
fn shown(tries: &Tries) -> impl Iterator<Item = (&String, bool)> {
    let failed = tries.failed.iter().take(LINKS - tries.passed.len().min(LINKS / 2)).map(|key| (key, false));
    failed.chain(tries.passed.iter().map(|key| (key, true))).take(LINKS)
}

impl Comparison {
    fn title(&self) -> String {
        format!("{} against {}", self.sides[1].name, self.sides[0].name)
    }

    fn rows(&self) -> Vec<Row> {
        let passes =
            self.pass_at.iter().map(|(k, it)| Row { name: format!("pass@{k}"), measure: Some(*it), unit: Cell::Share });
        let cost = Row { name: "cost per try".into(), measure: self.cost_usd, unit: Cell::Dollars };
        // Rewards that are all 0 or 1 say no more than pass@1 does.
        let rate = |it: &Tries| it.passed.len() as f64 / it.judged() as f64;
        let mut tries = self.tasks.iter().flat_map(|task| [&task.baseline, &task.candidate]);
        let is_graded = tries.any(|it| it.reward.is_some_and(|reward| (reward - rate(it)).abs() > 1e-9));
        let reward = self.reward.filter(|_| is_graded).map(|it| Row {
            name: REWARD.into(),
            measure: Some(it),
            unit: Cell::Number,
        });
        passes
            .chain(reward)
            .chain([cost, Row { name: "tokens per try".into(), measure: self.tokens, unit: Cell::Number }])
            .collect()
    }

    fn of_kind<'a>(&'a self, changes: &'a [TaskChange]) -> impl Iterator<Item = &'a Task> {
        self.tasks.iter().filter(|task| changes.contains(&task.change))
    }

    fn headline(&self) -> String {
        let rows = self.rows();
        let clear =
            rows.iter().take(1).chain(rows.iter().filter(|row| row.is_reward())).find(|row| row.is_better().is_some());
        let Some((row, measure)) = clear.into_iter().chain(&rows).find_map(|row| row.measure.map(|it| (row, it)))
        else {
            return String::new();
        };
        let verdict = match row.is_better() {
            Some(is_higher) if row.is_reward() => {
                format!("{} scores {}", self.sides[1].name, if is_higher { "higher" } else { "lower" })
            }
            Some(true) => format!("{} passes more often", self.sides[1].name),
            Some(false) => format!("{} passes less often", self.sides[1].name),
            None => "The difference could be chance".to_owned(),
        };
        format!("{verdict}: {} is {} over {}.", row.name, row.difference(measure), counted(measure.tasks, "task"))
    }

    fn tiles(&self) -> Vec<Tile> {
        let kinds = [
            ("Fixed", TaskChange::Fixed, "never passed, now always"),
            ("Better", TaskChange::Better, "passes more often"),
            ("Unchanged", TaskChange::Same, "passes as often"),
            ("Worse", TaskChange::Worse, "passes less often"),
            ("Broke", TaskChange::Broke, "always passed, now never"),
        ];
        kinds.map(|(name, change, note)| Tile::new(name, self.of_kind(&[change]).count() as u64, note)).into()
    }

    fn measures(&self) -> Sheet {
        type Pick = fn(Measure) -> Estimate;
        let rows = self.rows();
        let mut draft = Draft::new("measure", &rows)
            .column("name", "Measure", |row| row.name.clone())
            .column("tasks", "Tasks", |row| row.measure.map_or(0, |it| it.tasks))
            .column("baseline_name", "", |_| self.sides[0].name.clone())
            .column("candidate_name", "", |_| self.sides[1].name.clone())
            .column("", &self.heading(0, ""), |row| row.measure.map(|it| row.side(it.baseline)))
            .column("", &self.heading(1, ""), |row| row.measure.map(|it| row.side(it.candidate)))
            .column("", "Difference", |row| row.measure.map(|it| row.difference(it)));
        let estimates: [(Pick, _); 3] = [
            (|it| it.baseline, ["baseline", "baseline_low", "baseline_high"]),
            (|it| it.candidate, ["candidate", "candidate_low", "candidate_high"]),
            (|it| it.difference, ["difference", "difference_low", "difference_high"]),
        ];
        for (pick, [value, low, high]) in estimates {
            draft = draft
                .column(value, "", |row| row.measure.map(|it| Cell::Number(pick(it).value)))
                .column(low, "", |row| pick(row.measure?).low.map(Cell::Number))
                .column(high, "", |row| pick(row.measure?).high.map(Cell::Number));
        }
        draft.done()
    }

    fn heading(&self, side: usize, what: &str) -> String {
        let name = Some(one_line(&self.sides[side].name, 24)).filter(|name| !name.is_empty());
        format!("{}{what}", name.as_deref().unwrap_or(["baseline", "candidate"][side]))
    }

    fn by_task<'a>(&self, tasks: impl Iterator<Item = &'a Task>, has_links: bool) -> Sheet {
        let tag = |task: &Task| match task.change {
            TaskChange::Broke => Cell::Tag("broke", "bad"),
            TaskChange::Worse => Cell::Tag("worse", "warn"),
            TaskChange::Fixed => Cell::Tag("fixed", "good"),
            TaskChange::Better => Cell::Tag("better", "note"),
            TaskChange::Same => Cell::Tag("same", "plain"),
            TaskChange::Unpaired => Cell::Tag("unpaired", "plain"),
        };
        let mut draft = Draft::new("task", tasks)
            .column("change", "Change", tag)
            .column("name", "", |task| task.name.clone())
            .column("", "Task", |task| one_line(&task.name, 120));
        let keys = [
            ["baseline_passed", "baseline_failed", "baseline_unjudged", "baseline_cost_usd", "baseline_tokens"],
            ["candidate_passed", "candidate_failed", "candidate_unjudged", "candidate_cost_usd", "candidate_tokens"],
        ];
        for (side, [passed, failed, unjudged, ..]) in keys.into_iter().enumerate() {
            let of = |task: &'a Task| [&task.baseline, &task.candidate][side];
            let share = |it: &Tries| (it.judged() > 0).then(|| format!("{} of {}", it.passed.len(), it.judged()));
            draft = draft
                .column("", &self.heading(side, " passed"), |task| share(of(task)))
                .column(passed, "", |task| of(task).passed.len() as u64)
                .column(failed, "", |task| of(task).failed.len() as u64)
                .column(unjudged, "", |task| of(task).unjudged.len() as u64);
            if let Some(folder) = self.sides[side].pages.as_ref().filter(|_| has_links) {
                let link = |(key, passed): (&String, bool)| {
                    let (text, tone) = if passed { ("pass", "good") } else { ("fail", "bad") };
                    Link { text: text.into(), key: key.clone(), address: Some(address(folder, key)), tone }
                };
                draft = draft.column("", "Tries", |task| Cell::Links(shown(of(task)).map(link).collect()));
            }
        }
        for (side, [.., cost, tokens]) in keys.into_iter().enumerate() {
            let of = |task: &'a Task| [&task.baseline, &task.candidate][side];
            draft = draft
                .column(cost, &self.heading(side, " cost"), |task| of(task).cost_usd.map(Cell::Dollars))
                .column(tokens, "", |task| of(task).tokens.map(Cell::Number));
        }
        draft.done()
    }

    fn groups(&self) -> Vec<(String, Sheet, bool)> {
        let group = |(heading, changes, is_open): (&str, &[TaskChange], bool)| {
            let heading = format!("{heading}: {}", Cell::Count(self.of_kind(changes).count() as u64));
            (heading, self.by_task(self.of_kind(changes), is_open).first(TASKS), is_open)
        };
        GROUPS.into_iter().map(group).filter(|(_, sheet, is_open)| *is_open || !sheet.is_empty()).collect()
    }

    fn linked(&self) -> Vec<Linked> {
        let open = GROUPS.iter().filter(|(.., is_open)| *is_open);
        let tasks: Vec<_> = open.flat_map(|(_, changes, _)| self.of_kind(changes).take(TASKS)).collect();
        let sides = self.sides.iter().enumerate().filter_map(|(at, side)| {
            let tries = tasks.iter().flat_map(|task| shown([&task.baseline, &task.candidate][at]));
            let (folder, runs) = (side.pages.clone()?, tries.map(|(key, _)| key.clone()).collect());
            Some(Linked { tables: side.tables.clone(), options: side.view.clone(), folder, runs })
        });
        sides.collect()
    }

    fn sheets(&self) -> [Sheet; 2] {
        [self.measures(), self.by_task(self.tasks.iter(), false)]
    }
}

impl Report for Comparison {
    fn html(&self) -> String {
        render(&Page {
            title: visible(&self.title()).into(),
            names: [0, 1].map(|side| self.heading(side, "")),
            headline: visible(&self.headline()).into(),
            warnings: self.notes.clone(),
            tiles: self.tiles(),
            plots: self.rows().iter().map(Row::plot).collect(),
            groups: self.groups(),
            method: METHOD,
        })
    }

    fn markdown(&self) -> String {
        let counts = self.tiles().into_iter().map(|tile| format!("{}: {}.", tile.name, tile.value)).collect::<Vec<_>>();
        let mut text = format!("# {}\n\n{}\n\n{}\n", escape(&self.title()), escape(&self.headline()), counts.join(" "));
        text.extend(self.notes.iter().map(|note| format!("\n{note}\n")));
        text += &self.measures().markdown("Measures", "");
        let open = self.groups().into_iter().filter(|(.., is_open)| *is_open);
        text.extend(open.map(|(heading, sheet, _)| sheet.markdown(&heading, "No task.")));
        text + &format!("\n{METHOD}\n")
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
