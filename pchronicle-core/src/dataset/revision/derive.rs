//! Applying a recipe.

use std::collections::{BTreeMap, HashMap, HashSet};

use arrow::array::{Array, AsArray};
use arrow::json::writer::{EncoderOptions, make_encoder};
use bundle::{Digest, Timestamp};

use super::content::{Histories, gist};
use super::recipe::{Edit, Instruction};
use super::redact::{Placeholders, Redactor, Rules};
use super::{Recipe, Record, Revision, RevisionInfo};
use crate::dataset::background::wait;
use crate::dataset::browse::RunInfo;
use crate::dataset::catalog::Entry;
use crate::dataset::encode::Encoder;
use crate::dataset::error::{Error, Result, cause};
use crate::dataset::id::{RevisionId, SnapshotId};
use crate::dataset::label::LabelFile;
use crate::dataset::load::Selection;
use crate::dataset::manifest::Manifest;
use crate::dataset::pin::pin;
use crate::dataset::progress::{Job, Meter, Phase};
use crate::dataset::table::Table;
use crate::dataset::tables::Tables;
use crate::dataset::writer::Writer;
use crate::json::Json;
use crate::model::{Speaker, Step, Trajectory};

type Changes = BTreeMap<String, u64>;

/// An instruction that is ready to run, with what it remembers from run to run.
enum Stage<'a> {
    DropCopiedSteps,
    DropEmptyRuns,
    DropDuplicateRuns(Histories, HashSet<Digest>),
    Redact(Rules),
    #[cfg(feature = "training")]
    Choose(&'a crate::dataset::training::Choices),
    Augment(&'a str, HashMap<String, Json>),
    Edit(&'a str, &'a Edit),
}

impl<'a> Stage<'a> {
    fn prepare(
        recipe: &'a Recipe,
        parent: &Tables,
        placeholders: &mut Placeholders,
        meter: &Meter,
    ) -> Result<Vec<Self>> {
        /// Redactions in a row act as one, so that none cuts into another's match and leaves a part.
        fn rules<'s>(stages: &'s mut Vec<Stage<'_>>) -> &'s mut Rules {
            if !matches!(stages.last(), Some(Stage::Redact(_))) {
                stages.push(Stage::Redact(Rules::default()));
            }
            let Some(Stage::Redact(rules)) = stages.last_mut() else { unreachable!("it was just pushed") };
            rules
        }
        recipe.check()?;
        let mut stages = Vec::new();
        for instruction in &recipe.0 {
            match instruction {
                Instruction::Filter { .. } => {}
                Instruction::DropCopiedSteps => stages.push(Self::DropCopiedSteps),
                Instruction::DropEmptyRuns => stages.push(Self::DropEmptyRuns),
                Instruction::DropDuplicateRuns => {
                    stages.push(Self::DropDuplicateRuns(Histories::read(parent, meter)?, HashSet::new()))
                }
                Instruction::Redact { name, pattern } => rules(&mut stages).add(name, pattern)?,
                Instruction::RedactTexts { name, texts } => {
                    texts.iter().try_for_each(|text| rules(&mut stages).add(name, &regex::escape(text)))?;
                }
                Instruction::RedactSecrets { .. } => rules(&mut stages).has_secrets = true,
                Instruction::KeyedPlaceholders { key } => placeholders.key = Some(*key),
                #[cfg(feature = "training")]
                Instruction::Choose { choices, .. } => stages.push(Self::Choose(choices)),
                Instruction::Augment { key, sql } => stages.push(Self::Augment(key, values(parent, sql)?)),
                Instruction::Edit { name, edit, .. } => stages.push(Self::Edit(name, edit)),
            }
        }
        Ok(stages)
    }

    /// Edits a run, and says whether it stays. `dropped_history` keeps its copied steps once they are dropped,
    /// since they still tell it from other runs.
    fn apply(
        &mut self,
        row: &mut RunInfo,
        trajectory: &mut Trajectory,
        dropped_history: &mut Vec<Step>,
        placeholders: &mut Placeholders,
        changes: &mut Changes,
    ) -> Result<bool> {
        let (run_key, steps) = (row.run_key.as_str(), &mut trajectory.steps);
        let (name, count, stays) = match self {
            Self::DropCopiedSteps => {
                let before = steps.len();
                dropped_history.extend(steps.extract_if(.., |step| step.is_copied));
                ("dropped.copied_steps".into(), (before - steps.len()) as u64, true)
            }
            Self::DropEmptyRuns => {
                let stays = steps.iter().any(|step| step.source == Speaker::Agent && !step.is_copied);
                ("dropped.empty_runs".into(), u64::from(!stays), stays)
            }
            Self::DropDuplicateRuns(histories, seen) => {
                let stays = seen.insert(histories.identity(run_key, gist(dropped_history.iter().chain(steps.iter()))));
                ("dropped.duplicate_runs".into(), u64::from(!stays), stays)
            }
            Self::Redact(rules) => {
                let mut redactor = Redactor::new(rules, placeholders);
                redactor.trajectory(trajectory);
                row.parent_tool_call_id.iter_mut().for_each(|call| redactor.id(call));
                return Ok(true);
            }
            #[cfg(feature = "training")]
            Self::Choose(choices) => {
                let stays = choices.apply(run_key, trajectory);
                ("dropped.changed_since_label".into(), u64::from(!stays), stays)
            }
            Self::Augment(key, values) => {
                let value = values.remove(run_key);
                if let Some(value) = &value {
                    trajectory.run.extra.remove(key);
                    trajectory.run.extra.keep(key, value.clone());
                }
                (format!("augmented.{key}"), u64::from(value.is_some()), true)
            }
            Self::Edit(name, edit) => {
                let stays =
                    edit(trajectory).map_err(|error| Error::Recipe { run_key: run_key.into(), cause: cause(error) })?;
                (format!("dropped.{name}"), u64::from(!stays), stays)
            }
        };
        *changes.entry(name).or_default() += count;
        Ok(stays)
    }
}

/// The value that an augmenting query gives each run.
fn values(parent: &Tables, sql: &str) -> Result<HashMap<String, Json>> {
    let invalid = |reason: String| Error::invalid("augmenting query", reason);
    let mut values = HashMap::new();
    for batch in wait(parent.sql(sql).collect())? {
        let keys =
            batch.columns().first().and_then(|keys| keys.as_string_opt::<i32>()).filter(|_| batch.num_columns() == 2);
        let keys = keys.ok_or_else(|| invalid("it must give two columns: a run_key and a value".into()))?;
        let (field, options) = (&batch.schema_ref().fields()[1], EncoderOptions::default());
        let mut encoder = make_encoder(field, batch.column(1), &options).map_err(|error| invalid(error.to_string()))?;
        for at in (0..batch.num_rows()).filter(|at| keys.is_valid(*at)) {
            let mut text = Vec::new();
            if !encoder.is_null(at) {
                encoder.encode(at, &mut text);
            }
            let value = Json::parse(&String::from_utf8_lossy(&text)).unwrap_or_default();
            if values.insert(keys.value(at).to_owned(), value).is_some() {
                return Err(invalid(format!("it gives run {} more than one row", keys.value(at))));
            }
        }
    }
    Ok(values)
}

pub(super) fn job(
    parent: &Tables,
    snapshot_id: SnapshotId,
    revision: Option<RevisionId>,
    recipe: Recipe,
) -> Job<Revision> {
    let parent = parent.clone();
    Job::new(move |meter| {
        let (dataset, shared) = (&parent.dataset, &parent.dataset.shared);
        let writer = Writer::begin(shared)?;
        let labels = if parent.is_revision { 0 } else { shared.at_head(|head| Ok(LabelFile::total(&head.labels)))? };
        let (tables, changes, recorded) = write(&writer, &parent, &recipe, meter)?;
        let info = RevisionInfo {
            id: RevisionId(snapshot_id.0),
            parents: revision.into_iter().collect(),
            snapshot_id,
            kind: recipe.kind(),
            recipe: recorded.record(),
            created_at: Timestamp::now(),
            runs: 0,
            labels,
            changes,
        };
        let mut record = Record { info, generation: 0, tables };
        record.identify(shared)?;
        let id = record.info.id;
        let head = writer.commit(|head, next| {
            // Had the parent been erased or collected meanwhile, this would bring its bytes back.
            match revision {
                Some(parent) => record.generation = shared.revision(head, parent)?.generation + 1,
                None => drop(shared.version(head, snapshot_id)?),
            }
            Ok(!head.revisions.contains_key(&id) && next.revisions.insert(id, record.store(&writer)?).is_none())
        })?;
        Ok(Revision::new(dataset, &head, shared.revision(&head, id)?))
    })
}

/// Redacts what a Revision keeps beside its runs. A Source's path or a filter may name a person too.
fn redact(text: &mut String, stages: &[Stage<'_>], placeholders: &mut Placeholders) {
    for stage in stages {
        if let Stage::Redact(rules) = stage {
            Redactor::new(rules, placeholders).text(text);
        }
    }
}

/// Reads the runs for the secrets that they give away, so that those are replaced in every place.
fn learn(stages: &mut [Stage<'_>], parent: &Tables, selection: &Selection, meter: &Meter) -> Result<()> {
    if !stages.iter().any(|stage| matches!(stage, Stage::Redact(rules) if rules.has_secrets)) {
        return Ok(());
    }
    let (mut rules, mut seen) = (Rules::default(), Placeholders::default());
    rules.has_secrets = true;
    meter.start(Phase::Writing, selection.len());
    parent.load(selection, |entry, group| {
        Redactor::new(&rules, &mut seen).text(&mut entry.info.path.clone());
        group.into_iter().try_for_each(|(mut trajectory, _row)| {
            // What labels say is searched too.
            #[cfg(feature = "training")]
            if let Some(Stage::Choose(choices)) = stages.first() {
                choices.apply(&_row.run_key, &mut trajectory);
            }
            Redactor::new(&rules, &mut seen).trajectory(&mut trajectory);
            meter.advance(1)
        })
    })?;
    stages.iter_mut().try_for_each(|stage| match stage {
        Stage::Redact(rules) if rules.has_secrets => rules.learn(&seen),
        _ => Ok(()),
    })
}

/// Gives the tables, the counts, and the recipe as it may be recorded.
fn write(writer: &Writer, parent: &Tables, recipe: &Recipe, meter: &Meter) -> Result<(Manifest, Changes, Recipe)> {
    let mut sql = "SELECT run_key FROM runs WHERE true".to_owned();
    for instruction in &recipe.0 {
        if let Instruction::Filter { condition } = instruction {
            sql.push_str(&format!(" AND ({condition}\n)"));
        }
    }
    let mut placeholders = Placeholders::default();
    let mut stages = Stage::prepare(recipe, parent, &mut placeholders, meter)?;
    let selection = Selection::of(&wait(parent.sql(sql).collect())?)?;
    let mut changes =
        Changes::from([("dropped.filtered".into(), parent.manifest.rows(Table::Runs).saturating_sub(selection.len()))]);
    #[cfg(feature = "training")]
    let selection = match stages.first() {
        Some(Stage::Choose(choices)) => choices.narrow(selection, &mut changes),
        _ => selection,
    };
    learn(&mut stages, parent, &selection, meter)?;
    let mut encoder = Encoder::new(writer);
    // The Source that is being written, with the hash of its edited runs so far.
    let mut current: Option<(Entry, blake3::Hasher)> = None;
    let close = |(entry, hasher): (Entry, blake3::Hasher), encoder: &mut Encoder<'_>| {
        Entry { version: Some(hasher.finalize().to_string()), ..entry }.write(encoder)
    };
    meter.start(Phase::Writing, selection.len());
    parent.load(&selection, |entry, group| {
        let (source, mut kept) = (entry.info.id, Vec::new());
        'runs: for (mut trajectory, mut row) in group {
            meter.advance(1)?;
            let (index, mut dropped_history) = (trajectory.run.index, Vec::new());
            for stage in &mut stages {
                if !stage.apply(&mut row, &mut trajectory, &mut dropped_history, &mut placeholders, &mut changes)? {
                    continue 'runs;
                }
            }
            trajectory.run.index = index;
            trajectory.summarize();
            encoder.trajectory(source, &trajectory, Some(&row))?;
            kept.push(trajectory);
        }
        if kept.is_empty() {
            return Ok(());
        }
        let mut line = serde_json::to_vec(&kept).map_err(Error::internal)?;
        line.push(b'\n');
        if let Some(done) = current.take_if(|(last, _)| last.info.id != source) {
            close(done, &mut encoder)?;
        }
        let (_, hasher) = current.get_or_insert_with(|| {
            let mut entry = entry.clone();
            let texts = entry.info.reason.iter_mut().chain([&mut entry.info.path]);
            texts.for_each(|text| redact(text, &stages, &mut placeholders));
            (entry, blake3::Hasher::new())
        });
        pin(encoder.table(Table::Originals), source, hasher.count(), &line)?;
        hasher.update(&line);
        Ok(())
    })?;
    current.map(|done| close(done, &mut encoder)).transpose()?;
    let mut tables = Manifest::empty();
    tables.append(encoder.finish()?);
    changes.extend(
        std::mem::take(&mut placeholders.counts).into_iter().map(|(name, count)| (format!("redacted.{name}"), count)),
    );
    changes.retain(|_, count| *count > 0);
    // A rule of the host's that never matched is more likely a slip than good news.
    for name in recipe.redactions() {
        changes.entry(format!("redacted.{name}")).or_default();
    }
    let mut recorded = recipe.clone();
    for instruction in &mut recorded.0 {
        if let Instruction::Filter { condition: sql } | Instruction::Augment { sql, .. } = instruction {
            redact(sql, &stages, &mut placeholders);
        }
    }
    Ok((tables, changes, recorded))
}
