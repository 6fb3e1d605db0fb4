//! One run as a page.

mod effects;
mod family;
mod steps;

use askama::Template;
use bundle::Evidence;

use self::effects::Effect;
use self::family::Family;
use self::steps::{Mark, Steps};
use super::cell::Cell;
use super::page::{Tile, counted, one_line, render};
use super::runs;
use super::sheet::{Draft, Sheet};
use crate::dataset::background::wait;
use crate::dataset::error::Result;
use crate::dataset::label::{LabelInfo, LabelVerdict};
use crate::dataset::progress::{Job, Meter};
use crate::dataset::tables::Tables;
use crate::model::{Timestamp, Usage};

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

impl Tables {
    /// A run as one self-contained HTML page: its steps, reasoning, calls and results, its subagents, its
    /// labels and, if its Bundle was ingested, each call's file changes and connections.
    ///
    /// Times are shown in `time_zone`, such as `UTC` or `Asia/Tokyo`. Step N has the id `step-N`. Of a very
    /// long text the page has both ends, and says so. Like [`trajectory`](Self::trajectory), it needs the
    /// Source's format.
    pub fn trajectory_page(&self, run_key: &str, time_zone: &str) -> Job<String> {
        let (tables, run_key, zone) = (self.clone(), run_key.to_owned(), time_zone.to_owned());
        Job::new(move |meter| page(&tables, &run_key, &zone, meter).map(|page| render(&page)))
    }
}

fn page(tables: &Tables, run_key: &str, zone_name: &str, meter: &Meter) -> Result<Page> {
    let zone = super::time_zone(zone_name)?;
    let time = |time: Option<Timestamp>| Cell::from(time.map(|time| Cell::Time(crate::report::in_zone(time, &zone))));
    let mut family = Family::load(tables, run_key, meter)?;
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

    let mut all = Usage::default();
    family.runs.iter().for_each(|(_, row)| all.add(&row.usage));
    let with_subagents = |figure: Cell| match family.runs.len() - 1 {
        count if count == 0 || figure.is_missing() => String::new(),
        count => format!("{} with {}", figure.brief(), counted(count as u64, "subagent")),
    };
    let copied = trajectory.steps.iter().filter(|step| step.is_copied).count() as u64;
    let failed = steps.failed_calls().map(|failed| format!("{} failed", Cell::Count(failed)));
    let tiles = vec![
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
    ];

    let no_effects =
        "No file changes or connections are shown: the Dataset has none for this Run. Ingest its Bundle to add them.";
    let warnings = (row.run_id.is_some() && !effects.has_any() && !tables.is_revision).then(|| no_effects.to_owned());
    let mut labels = wait(tables.labels())?;
    labels.retain(|label| label.run_key == run_key);
    let evidence: Evidence =
        trajectory.run.evidence.as_ref().and_then(|json| serde_json::from_str(json.as_str()).ok()).unwrap_or_default();
    let claims: Vec<_> = evidence.iter().collect();
    Ok(Page {
        title: row
            .task
            .as_deref()
            .map(|task| one_line(task, 160))
            .filter(|task| !task.is_empty())
            .unwrap_or_else(|| format!("Run {run_key}")),
        verdict: runs::tag(runs::succeeded(row)),
        facts: facts.into_iter().chain(parent).collect(),
        tiles,
        warnings: warnings.into_iter().collect(),
        marks: steps.marks(MARKS),
        labels: label_sheet(&labels, time),
        relatives: Draft::new("relative", &family.others)
            .column("relation", "Relation", |run| {
                run.parent_relation.map(|relation| Cell::Tag(relation.as_str(), "note"))
            })
            .column("parent_step", "From step", |run| run.parent_step.map(|step| step.to_string()))
            .column("verdict", "Verdict", |run| runs::tag(runs::succeeded(run)))
            .column("step_count", "Steps", |run| run.step_count)
            .column("name", "Run", |run| run.run_key.clone())
            .done(),
        // Only the Attempt's main run has its Evidence. What is left over may belong to a call of another.
        effects: effects.rest(trajectory.run.evidence.is_some()),
        evidence: Draft::new("evidence", &claims)
            .column("name", "Dimension", |(dimension, _)| dimension.to_string().replace('_', " "))
            .column("level", "Level", |(_, claim)| claim.level.to_string())
            .column("mechanism", "Mechanism", |(_, claim)| claim.mechanism.clone())
            .done(),
        steps,
    })
}

fn label_sheet(labels: &[LabelInfo], time: impl Fn(Option<Timestamp>) -> Cell) -> Sheet {
    let tag = |verdict| match verdict {
        LabelVerdict::Accepted => Cell::Tag("accepted", "good"),
        LabelVerdict::Edited => Cell::Tag("edited", "note"),
        LabelVerdict::Rejected => Cell::Tag("rejected", "bad"),
    };
    Draft::new("label", labels)
        .column("created_at", "When", |label| time(Some(label.created_at)))
        .column("name", "Author", |label| label.author.clone())
        .column("verdict", "Verdict", |label| label.verdict.map(tag))
        .column("score", "Score", |label| label.score.map(|score| score.to_string()))
        .column("tags", "Tags", |label| label.tags.join(", "))
        .column("note", "Note", |label| label.note.clone().unwrap_or_default())
        .column("output", "Edited answer", |label| label.output.clone().unwrap_or_default())
        .done()
}
