//! One run as a page.

mod effects;
mod family;
mod steps;

use arrow::array::timezone::Tz;
use askama::Template;
use bundle::{Digest, Evidence, Timestamp};

use self::effects::Effect;
use self::family::Family;
use self::steps::{Mark, Steps};
use super::cell::Cell;
use super::day::{in_zone, zone};
use super::page::{Tile, counted, one_line, render};
use super::runs::{self, Judge};
use super::sheet::{Draft, Sheet};
use crate::dataset::background::wait;
use crate::dataset::error::Result;
use crate::dataset::label::{LabelInfo, LabelVerdict};
use crate::dataset::progress::{Job, Meter};
use crate::dataset::revision::redact::Mask;
use crate::dataset::tables::Tables;

/// How many marks the strip above the steps has at most.
const MARKS: usize = 160;

#[derive(Template)]
#[template(path = "trajectory.html")]
struct Page {
    title: String,
    verdict: Cell,
    facts: Vec<(&'static str, Cell)>,
    tiles: Vec<Tile>,
    warnings: Vec<String>,
    marks: Vec<Mark>,
    labels: Sheet,
    steps: Steps,
    relatives: Sheet,
    /// Those of no known call.
    effects: Vec<Effect>,
    evidence: Sheet,
}

/// How [`Tables::trajectory_page`] shows a run.
#[derive(Clone, Debug)]
#[must_use]
pub struct PageOptions {
    pub(super) zone: String,
    pub(super) success: Option<String>,
    pub(super) shows_secrets: bool,
}

impl Default for PageOptions {
    fn default() -> Self {
        Self { zone: "UTC".into(), success: None, shows_secrets: false }
    }
}

impl PageOptions {
    /// Times in UTC, and verdicts by the [usual rule](super#verdicts).
    pub fn new() -> Self {
        Self::default()
    }

    /// Shows times in this zone, such as `Asia/Tokyo` or `+09:00`.
    pub fn time_zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    /// Says which runs succeeded, as an SQL condition on `runs`. Where it is null, a run has no verdict.
    pub fn success(self, condition: impl Into<String>) -> Self {
        Self { success: Some(condition.into()), ..self }
    }

    /// Shows keys, tokens and passwords as they are. Otherwise each is replaced by its kind, such as `[key]`.
    pub fn show_secrets(self) -> Self {
        Self { shows_secrets: true, ..self }
    }
}

impl Tables {
    /// A run as one self-contained HTML page: its steps, reasoning, calls and results, its subagents, its
    /// labels and, if its Bundle was ingested, each call's file changes and connections. Needs the feature `report`.
    ///
    /// Step N has the id `step-N`. Of a very long text the page has both ends, and says so. Like
    /// [`trajectory`](Self::trajectory), it needs the Source's format.
    pub fn trajectory_page(&self, run_key: &str, options: PageOptions) -> Job<String> {
        let (tables, run_key) = (self.clone(), run_key.to_owned());
        Job::new(move |meter| Pages::new(&tables, &options, meter)?.html(&run_key, meter))
    }
}

/// What the pages of several runs share.
pub(super) struct Pages<'a> {
    tables: &'a Tables,
    zone_name: &'a str,
    zone: Tz,
    judge: Judge,
    shows_secrets: bool,
    labels: Vec<LabelInfo>,
}

impl<'a> Pages<'a> {
    pub(super) fn new(tables: &'a Tables, options: &'a PageOptions, meter: &Meter) -> Result<Self> {
        let (zone, judge) = (zone(&options.zone)?, Judge::new(tables, options.success.as_deref(), meter)?);
        Ok(Self {
            tables,
            zone_name: &options.zone,
            zone,
            judge,
            shows_secrets: options.shows_secrets,
            labels: wait(tables.labels())?,
        })
    }

    pub(super) fn html(&self, run_key: &str, meter: &Meter) -> Result<String> {
        Ok(render(&page(self, run_key, meter)?))
    }
}

fn page(pages: &Pages<'_>, run_key: &str, meter: &Meter) -> Result<Page> {
    let &Pages { tables, zone_name, zone, ref judge, shows_secrets, ref labels } = pages;
    let time = |time: Option<Timestamp>| Cell::from(time.map(|time| Cell::Time(in_zone(time, &zone))));
    let mut mask = Mask::new(shows_secrets);
    let mut family = Family::load(tables, run_key, &mut mask, meter)?;
    let mut effects = std::mem::take(&mut family.effects);
    let (trajectory, row) = family.root();
    let steps = Steps::new(&family, &mut effects, zone);

    let took = row
        .started_at
        .zip(row.finished_at)
        .and_then(|(start, end)| Some(end.duration_since(start)?.as_secs_f64() * 1e3));
    let parent = row.parent_relation.zip(row.parent_run_key.as_ref());
    let facts = [
        ("Harness", row.agent_name.clone().into()),
        ("Model", row.model_name.clone().into()),
        ("Started", row.started_at.map(|start| format!("{} ({zone_name})", time(Some(start)))).into()),
        ("Took", took.filter(|millis| *millis >= 0.0).map(Cell::Millis).into()),
        ("Outcome", row.outcome.clone().into()),
        ("Reward", row.reward.map(|reward| reward.to_string()).into()),
        ("Run", Cell::Text(row.run_key.clone())),
    ];
    let parent = parent.map(|(relation, key)| ("Parent", Cell::Text(format!("{} of {key}", relation.as_str()))));

    let no_effects =
        "The Dataset has no file changes or connections of this Run. They come only from ingesting its Bundle.";
    let warnings = (row.run_id.is_some() && !effects.has_any() && !tables.is_revision).then(|| no_effects.to_owned());
    let mut labels: Vec<_> = labels.iter().filter(|label| label.run_key == run_key).cloned().collect();
    for LabelInfo { author, tags, note, output, .. } in &mut labels {
        tags.iter_mut().chain(note).chain(output).chain([author]).for_each(|text| mask.text(text));
    }
    let evidence: Evidence = trajectory
        .run
        .evidence
        .as_ref()
        .and_then(|json| serde_json::from_str(json.as_json_text()).ok())
        .unwrap_or_default();
    let claims: Vec<_> = evidence.iter().collect();
    Ok(Page {
        title: row
            .task
            .as_deref()
            .map(|task| one_line(task, 160))
            .filter(|task| !task.is_empty())
            .unwrap_or_else(|| format!("Run {run_key}")),
        verdict: runs::tag(judge.of(row)),
        facts: facts.into_iter().chain(parent).collect(),
        tiles: tiles(&family, &steps),
        warnings: warnings.into_iter().collect(),
        marks: steps.marks(MARKS),
        labels: label_sheet(labels.iter(), family.gist, time),
        relatives: Draft::new("relative", &family.others)
            .column("relation", "Relation", |run| {
                run.parent_relation.map(|relation| Cell::Tag(relation.as_str(), "note"))
            })
            .column("parent_step", "From step", |run| run.parent_step.map(|step| step.to_string()))
            .column("verdict", "Verdict", |run| runs::tag(judge.of(run)))
            .column("step_count", "Steps", |run| run.step_count)
            .column("name", "Run", |run| run.run_key.clone())
            .done(),
        // Only the Attempt's main run has its Evidence. What is left over may belong to a call of another.
        effects: effects.rest(trajectory.run.evidence.is_some()),
        evidence: Draft::new("evidence", &claims)
            .column("name", "Dimension", |(dimension, _)| dimension.to_string().replace('_', " "))
            .column("level", "Level", |(_, claim)| claim.level.to_string())
            .column("mechanism", "Mechanism", |(_, claim)| claim.mechanism.clone())
            .column("notes", "Exceptions", |(_, claim)| claim.notes.join("; "))
            .done(),
        steps,
    })
}

fn tiles(family: &Family, steps: &Steps) -> Vec<Tile> {
    let ((trajectory, row), all) = (family.root(), runs::usage(family.runs.iter().map(|(_, row)| row)));
    let with_subagents = |figure: Cell| match family.runs.len() - 1 {
        count if count == 0 || figure.is_missing() => String::new(),
        count => format!("{} with {}", figure.brief(), counted(count as u64, "subagent")),
    };
    let copied = trajectory.steps.iter().filter(|step| step.is_copied).count() as u64;
    let failed = steps.failed_calls().map(|failed| format!("{} failed", Cell::Count(failed)));
    vec![
        Tile::new(
            "Steps",
            row.step_count,
            if copied > 0 { format!("{} copied", Cell::Count(copied)) } else { String::new() },
        ),
        Tile::new("Tool calls", row.tool_call_count, failed.unwrap_or_default()),
        Tile::new("Prompt tokens", row.usage.prompt_tokens, with_subagents(all.prompt_tokens.into())),
        Tile::new("Completion tokens", row.usage.completion_tokens, with_subagents(all.completion_tokens.into())),
        Tile::new(
            "Cost",
            row.usage.cost_usd.map(Cell::Dollars),
            with_subagents(all.cost_usd.map(Cell::Dollars).into()),
        ),
    ]
}

fn label_sheet<'a>(
    labels: impl Iterator<Item = &'a LabelInfo>,
    gist: Digest,
    time: impl Fn(Option<Timestamp>) -> Cell,
) -> Sheet {
    let tag = |verdict| match verdict {
        LabelVerdict::Accepted => Cell::Tag("accepted", "good"),
        LabelVerdict::Edited => Cell::Tag("edited", "note"),
        LabelVerdict::Rejected => Cell::Tag("rejected", "bad"),
    };
    Draft::new("label", labels)
        .column("created_at", "When", |label| time(Some(label.created_at)))
        .column("name", "Author", |label| label.author.clone())
        .column("verdict", "Verdict", |label| label.verdict.map(tag))
        .column("is_current", "Of", |label| match label.run_digest == gist {
            true => Cell::Tag("these steps", "plain"),
            false => Cell::Tag("other steps", "warn"),
        })
        .column("score", "Score", |label| label.score.map(|score| score.to_string()))
        .column("tags", "Tags", |label| label.tags.join(", "))
        .column("note", "Note", |label| label.note.clone().unwrap_or_default())
        .column("output", "Edited answer", |label| label.output.clone().unwrap_or_default())
        .done()
}
