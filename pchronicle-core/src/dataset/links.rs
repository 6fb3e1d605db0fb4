//! Keeps parents and copied steps right across Sources, whatever order those arrive in.
//!
//! Each run's row holds its [`Links`]. After a change they are all resolved again, and only the
//! Sources whose answer differs have their rows rewritten. No Source is read for this.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::batch::{self, Row, Rows, replace};
use super::catalog::{EVENTS, SourceStatus};
use super::copies::Copies;
use super::encode::Encoder;
use super::error::{Error, Result};
use super::id::SourceId;
use super::manifest::Manifest;
use super::normalize::{run_key, split_run_key};
use super::table::{Columns, Kind, Table};
use super::writer::Writer;
use crate::model::{
    Link, LinkedRun, Links, ModelCalls, Relation, Target, Usage, file_name, mark_captured, mark_logged, resolve,
};

const COLUMNS: &[&str] =
    &["run_key", "parent_run_key", "parent_relation", "parent_step", "parent_tool_call_id", "_links", "_copied"];

/// What other runs reveal about a run.
#[derive(Clone, Debug, PartialEq)]
struct Resolved {
    parent: Option<String>,
    relation: Option<Relation>,
    step: Option<i64>,
    call: Option<String>,
    /// Steps that are copies, beyond those that their Source flags.
    copied: Vec<i64>,
}

#[derive(Debug)]
pub(crate) struct Linked {
    source: SourceId,
    index: usize,
    links: Links,
    stored: Resolved,
}

fn json_column<T: serde::de::DeserializeOwned + Default>(row: Row<'_>, name: &str) -> Result<T> {
    let value = row.text(name).map(serde_json::from_str).transpose();
    Ok(value.map_err(|error| Error::damaged(format!("column {name}"), error))?.unwrap_or_default())
}

/// The steps of a row of `runs` that other Sources show to be copies.
pub(crate) fn copied_steps(row: Row<'_>) -> Result<Vec<i64>> {
    json_column(row, "_copied")
}

impl Linked {
    /// The file name and the position of the imported run that it replays.
    fn replayed(&self) -> Option<(&str, usize)> {
        let Target::Imported { path, index, .. } = &self.links.parent.as_ref()?.target else { return None };
        Some((file_name(path), *index))
    }

    fn read(row: Row<'_>) -> Result<Self> {
        let key = row.text("run_key").and_then(split_run_key);
        let (source, index) = key.ok_or_else(|| Error::damaged("runs", "a run_key is malformed"))?;
        let stored = Resolved {
            parent: row.string("parent_run_key"),
            relation: row.text("parent_relation").and_then(|name| name.parse().ok()),
            step: row.int("parent_step"),
            call: row.string("parent_tool_call_id"),
            copied: copied_steps(row)?,
        };
        Ok(Self { source, index, links: json_column(row, "_links")?, stored })
    }
}

/// Files link to files, and captured Runs to captured Runs. Each family is resolved alone, so that
/// a captured event does not cost a pass over every log. Only a replay has its parent in the other family,
/// and only an agent's own log has copies of the other's steps. Relinking the files relinks both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Files,
    Captured,
}

type Changes = HashMap<String, (Arc<Linked>, Resolved)>;

impl Writer {
    pub(crate) fn relink(&self, manifest: &mut Manifest, family: Family) -> Result<()> {
        if family == Family::Files {
            self.set_copies_apart(manifest)?;
        }
        self.relink_alone(manifest, family)?;
        if family == Family::Files { self.relink_alone(manifest, Family::Captured) } else { Ok(()) }
    }

    /// Whether a run that was read from a file was under way during any of these spans of microseconds.
    pub(crate) fn has_log_within(&self, manifest: &Manifest, spans: &[(i64, i64)]) -> Result<bool> {
        if spans.is_empty() {
            return Ok(false);
        }
        let catalog = self.shared.catalog(manifest)?;
        let logs: BTreeSet<_> = catalog.iter().filter(|entry| entry.is_pinned()).map(|entry| entry.info.id).collect();
        let columns: &[&str] = &["started_at", "finished_at"];
        for batch in self.shared.read(Table::Runs, manifest.files(Table::Runs), Some(&logs), Some(columns))? {
            let overlaps = |row: Row<'_>| {
                let (began, ended) = (row.time("started_at")?.unix_micros(), row.time("finished_at")?.unix_micros());
                spans.iter().find(|(start, end)| began <= *end && *start <= ended)
            };
            if batch::rows(&batch?).any(|row| overlaps(row).is_some()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn relink_alone(&self, manifest: &mut Manifest, family: Family) -> Result<()> {
        let changes = self.changed_links(manifest, family)?;
        if changes.is_empty() {
            return Ok(());
        }
        let recopied = changes.values().filter(|(run, now)| run.stored.copied != now.copied);
        let recopied: BTreeSet<_> = recopied.map(|(run, _)| run.source).collect();
        let changed: BTreeSet<_> = changes.values().map(|(run, _)| run.source).collect();
        let mut encoder = Encoder::new(self);
        let totals = self.flag_copies(&mut encoder, manifest, &recopied, &changes)?;
        for batch in self.shared.read(Table::Runs, manifest.files(Table::Runs), Some(&changed), None)? {
            let (batch, mut patch) = (batch?, Rows::new(RUN_PATCH));
            for row in batch::rows(&batch) {
                let key = row.text("run_key").unwrap_or_default();
                let now = match changes.get(key) {
                    Some((_, now)) => now.clone(),
                    None => Linked::read(row)?.stored,
                };
                let copied = (!now.copied.is_empty()).then(|| serde_json::Value::from(now.copied).to_string());
                patch.text(now.parent.as_deref()).text(now.relation.map(Relation::as_str)).int(now.step);
                patch.text(now.call.as_deref()).text(copied.as_deref());
                let stored = || (row.usage(), row.count("tool_call_count").unwrap_or_default());
                let (usage, calls) = totals.get(key).copied().unwrap_or_else(stored);
                patch.usage(&usage).count(calls);
            }
            encoder.table(Table::Runs).append(&replace(&batch, &patch.take()?)?)?;
        }
        let patched = encoder.finish()?;
        self.shared.supersede(manifest, &[Table::Steps], &recopied)?;
        self.shared.supersede(manifest, &[Table::Runs], &changed)?;
        manifest.append(patched);
        Ok(())
    }

    fn changed_links(&self, manifest: &Manifest, family: Family) -> Result<Changes> {
        let catalog = self.shared.catalog(manifest)?;
        let files = [manifest.files(Table::Runs), manifest.files(Table::RunCopies)].concat();
        let opened = self.shared.open(&files)?;
        // A path names its latest Source. Earlier ones lie beside it.
        let replaced = catalog.iter().filter(|entry| entry.info.status == SourceStatus::Replaced);
        let replaced: HashMap<_, _> =
            replaced.map(|entry| (entry.info.id, format!("{}#{}", entry.info.path, entry.info.id))).collect();
        let members = |family: Family| {
            let path = |source| {
                let entry = catalog.get(source).filter(|entry| entry.is(EVENTS) == (family == Family::Captured));
                entry.map(|entry| replaced.get(&source).unwrap_or(&entry.info.path).as_str())
            };
            let mut runs = Vec::new();
            for (file, open) in files.iter().zip(&opened) {
                let member = |source| path(source).filter(|_| !file.superseded.contains(&source));
                if open.sources().any(|source| member(source).is_some()) {
                    let linked = open.decoded(&open.links, Table::Runs, Some(COLUMNS), Linked::read)?;
                    runs.extend(linked.iter().filter_map(|run| Some((member(run.source)?, run))));
                }
            }
            Ok::<_, Error>(runs)
        };
        let mut runs = members(family)?;
        let is_alone = |links: &Links| links.parent.is_none() && links.children.is_empty() && links.steps.is_empty();
        let has_logs = family == Family::Files && runs.iter().any(|(_, run)| !run.links.calls.is_empty());
        if !has_logs && runs.iter().all(|(_, run)| is_alone(&run.links) && run.stored.parent.is_none()) {
            return Ok(Changes::new());
        }
        let (own, replayed) = (runs.len(), runs.iter().filter_map(|(_, run)| run.replayed()).collect::<HashSet<_>>());
        if family == Family::Captured && !replayed.is_empty() {
            let mut parents = members(Family::Files)?;
            parents.retain(|(path, run)| replayed.contains(&(file_name(path), run.index)));
            runs.extend(parents);
        }
        let copies =
            if runs.len() > own || family == Family::Files { self.shared.copies(manifest)? } else { Copies::new() };
        // A copy owns no step and answers to no name. It only leads to the run that counts, from its own place.
        let stand_in = |(_, run): &(&str, &Arc<Linked>)| {
            let (source, index) = *copies.get(&(run.source, run.index)).filter(|_| family == Family::Files)?;
            let path = replaced.get(&source).unwrap_or(&catalog.get(source)?.info.path).clone();
            let parent = Some(Link::new(Target::Imported { path, index, name: None }, Relation::Fork));
            Some(Links { parent, children: run.links.children.clone(), ..Links::default() })
        };
        let stand_ins: Vec<_> = runs.iter().map(stand_in).collect();
        let linked = runs.iter().zip(&stand_ins);
        let linked: Vec<_> = linked
            .map(|((path, run), links)| LinkedRun::new(path, run.index, links.as_ref().unwrap_or(&run.links)))
            .collect();
        let counts = |run: &Linked| !copies.contains_key(&(run.source, run.index));
        let mut resolutions = resolve(&linked);
        if has_logs {
            let mut captured = members(Family::Captured)?;
            captured.sort_by_key(|(path, run)| (*path, run.index));
            let captured: Vec<&ModelCalls> = captured.iter().map(|(_, run)| &run.links.calls).collect();
            let mut logs: Vec<_> = runs
                .iter()
                .zip(&mut resolutions)
                .filter(|((_, run), _)| counts(run) && !run.links.calls.is_empty())
                .collect();
            logs.sort_by_key(|((path, run), _)| (*path, run.index));
            let is_export: Vec<_> = logs.iter().map(|((_, run), _)| run.links.steps.is_empty()).collect();
            let logs = logs.into_iter().map(|((_, run), resolution)| (&run.links.calls, &mut resolution.copied_steps));
            let mut logs: Vec<_> = logs.collect();
            mark_logged(&mut logs, &is_export);
            mark_captured(&captured, &mut logs);
        }
        let mut changes = Changes::new();
        for ((_, run), resolution) in runs[..own].iter().zip(resolutions).filter(|((_, run), _)| counts(run)) {
            let parent = resolution.parent.as_ref();
            let place = parent.map(|parent| (runs[parent.run].1.source, runs[parent.run].1.index));
            let now = Resolved {
                parent: place
                    .map(|place| *copies.get(&place).unwrap_or(&place))
                    .map(|(source, index)| run_key(source, index)),
                relation: parent.map(|parent| parent.relation),
                step: parent.and_then(|parent| parent.step_id),
                call: parent.and_then(|parent| parent.tool_call_id.clone()),
                copied: resolution.copied_steps,
            };
            if now != run.stored {
                changes.insert(run_key(run.source, run.index), (Arc::clone(run), now));
            }
        }
        Ok(changes)
    }

    /// Rewrites the steps of `sources` with their new flags, and returns their runs' new usage and number of calls.
    fn flag_copies(
        &self,
        encoder: &mut Encoder<'_>,
        manifest: &Manifest,
        sources: &BTreeSet<SourceId>,
        changes: &Changes,
    ) -> Result<HashMap<String, (Usage, u64)>> {
        let set = |steps: &[i64]| steps.iter().copied().collect::<HashSet<_>>();
        let flags = changes.iter().map(|(key, (run, now))| (key.as_str(), (set(&run.stored.copied), set(&now.copied))));
        let flags: HashMap<_, _> = flags.collect();
        let (mut totals, mut own) = (HashMap::<String, (Usage, u64)>::new(), HashSet::new());
        for batch in self.shared.read(Table::Steps, manifest.files(Table::Steps), Some(sources), None)? {
            let (batch, mut patch) = (batch?, Rows::new(&[("is_copied", Kind::Flag)]));
            for row in batch::rows(&batch) {
                let (key, step) = (row.text("run_key").unwrap_or_default(), row.int("step_id").unwrap_or_default());
                let mut is_copied = row.flag("is_copied").unwrap_or_default();
                if let Some((&key, (before, now))) = flags.get_key_value(key) {
                    is_copied = (is_copied && !before.contains(&step)) || now.contains(&step);
                    let total = totals.entry(key.to_owned()).or_default();
                    if !is_copied {
                        total.0.add(&row.usage());
                        own.insert((key, step));
                    }
                }
                patch.flag(is_copied);
            }
            encoder.table(Table::Steps).append(&replace(&batch, &patch.take()?)?)?;
        }
        let columns: &[&str] = &["run_key", "step_id"];
        for batch in
            self.shared.read(Table::ToolCalls, manifest.files(Table::ToolCalls), Some(sources), Some(columns))?
        {
            for row in batch::rows(&batch?) {
                let (key, step) = (row.text("run_key").unwrap_or_default(), row.int("step_id").unwrap_or_default());
                if let Some((_, calls)) = totals.get_mut(key) {
                    *calls += u64::from(own.contains(&(key, step)));
                }
            }
        }
        Ok(totals)
    }
}

const RUN_PATCH: Columns = &[
    ("parent_run_key", Kind::Text),
    ("parent_relation", Kind::Name),
    ("parent_step", Kind::Count),
    ("parent_tool_call_id", Kind::Text),
    ("_copied", Kind::Text),
    ("prompt_tokens", Kind::Count),
    ("completion_tokens", Kind::Count),
    ("cached_tokens", Kind::Count),
    ("cost_usd", Kind::Number),
    ("tool_call_count", Kind::Count),
];
