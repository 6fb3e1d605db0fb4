//! Labels: what people and scorers make of a run. They lie beside the facts, and change none.

mod store;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bundle::{Digest, Timestamp};
use serde::{Deserialize, Serialize};

pub(crate) use store::LabelFile;

use super::batch::Rows;
use super::error::{Error, Missing, Result};
use super::load::Selection;
use super::normalize::{run_key, split_run_key};
use super::open::Dataset;
use super::progress::{Job, Phase};
use super::revision::content::gist;
use super::snapshot::Snapshot;
use super::table::LABELS;
use super::tables::Tables;
use super::writer::Writer;
use crate::json::Json;

/// Whether a run is good enough to learn from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LabelVerdict {
    /// It is good as it stands.
    Accepted,
    /// It is good with the label's `output` for its final answer.
    Edited,
    /// It is not.
    Rejected,
}

impl fmt::Display for LabelVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A label on its way to [`Snapshot::label`].
///
/// ```
/// let label = pchronicle_core::Label::new("0123456789abcdef:0", "nightly-scorer").accepted().score(0.9).tag("parser");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Label(LabelInfo);

/// A stored label: one row of `labels`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelInfo {
    /// The run.
    pub run_key: String,
    /// A digest of what was said and done in the run when it was labelled.
    pub run_digest: Digest,
    /// The person or the scorer, in the host's words.
    pub author: String,
    /// When it was stored.
    pub created_at: Timestamp,
    /// The verdict, if it gives one.
    pub verdict: Option<LabelVerdict>,
    /// The final answer as it should have been. Only an edited run has one.
    pub output: Option<String>,
    /// The score, on the author's scale.
    pub score: Option<f64>,
    /// The tags.
    pub tags: Vec<String>,
    /// Free text.
    pub note: Option<String>,
}

impl Label {
    /// A label that says nothing yet.
    pub fn new(run_key: impl Into<String>, author: impl Into<String>) -> Self {
        Self(LabelInfo {
            run_key: run_key.into(),
            run_digest: Digest::of(&[]),
            author: author.into(),
            created_at: Timestamp::UNIX_EPOCH,
            verdict: None,
            output: None,
            score: None,
            tags: Vec::new(),
            note: None,
        })
    }

    /// The run is good as it stands.
    pub fn accepted(self) -> Self {
        Self(LabelInfo { verdict: Some(LabelVerdict::Accepted), output: None, ..self.0 })
    }

    /// The run is good with `output` for its final answer.
    pub fn edited(self, output: impl Into<String>) -> Self {
        Self(LabelInfo { verdict: Some(LabelVerdict::Edited), output: Some(output.into()), ..self.0 })
    }

    /// The run is not to be learnt from.
    pub fn rejected(self) -> Self {
        Self(LabelInfo { verdict: Some(LabelVerdict::Rejected), output: None, ..self.0 })
    }

    /// Gives a score. It does not touch the run's `reward`.
    pub fn score(self, score: f64) -> Self {
        Self(LabelInfo { score: Some(score), ..self.0 })
    }

    /// Adds a tag.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.0.tags.push(tag.into());
        self
    }

    /// Says why, or anything else.
    pub fn note(self, note: impl Into<String>) -> Self {
        Self(LabelInfo { note: Some(note.into()), ..self.0 })
    }

    fn check(self) -> Result<LabelInfo> {
        let (label, is_blank) = (self.0, |text: &String| text.trim().is_empty());
        let says_nothing =
            label.verdict.is_none() && label.score.is_none() && label.tags.is_empty() && label.note.is_none();
        let faults = [
            (is_blank(&label.author), "has no author"),
            (says_nothing, "has no verdict, score, tag or note"),
            (label.score.is_some_and(|score| !score.is_finite()), "has a score that is not a finite number"),
            (label.tags.iter().any(is_blank), "has an empty tag"),
            (label.output.as_ref().is_some_and(is_blank), "has an empty edited answer"),
        ];
        match faults.into_iter().find(|(found, _)| *found) {
            Some((_, fault)) => Err(Error::invalid("label", format!("that of run {} {fault}", label.run_key))),
            None => Ok(label),
        }
    }
}

impl Snapshot {
    /// Stores labels for runs as this Snapshot has them: all in one commit, or none.
    ///
    /// No label is ever changed. To correct one, its author gives another. Each records a digest of
    /// its run, so that a verdict does not pass on to steps that its author never saw. That reads the
    /// run, and needs its Source's [format](crate::Dataset::with_formats).
    pub fn label(&self, labels: impl IntoIterator<Item = Label>) -> Job<()> {
        let (tables, labels) = (Tables::clone(self), labels.into_iter().collect::<Vec<_>>());
        Job::new(move |meter| {
            let mut labels = labels.into_iter().map(Label::check).collect::<Result<Vec<_>>>()?;
            let (mut selection, mut digests) = (Selection::default(), HashMap::new());
            labels.iter().try_for_each(|label| selection.add(&label.run_key))?;
            meter.start(Phase::Writing, selection.len());
            tables.load(&selection, |_, group| {
                let runs = group.len() as u64;
                digests.extend(group.into_iter().map(|(trajectory, row)| (row.run_key, gist(&trajectory.steps))));
                meter.advance(runs)
            })?;
            let now = Timestamp::now();
            for label in &mut labels {
                let digest = digests.get(&label.run_key).ok_or_else(|| Error::not_found(Missing::Run, &label.run_key));
                (label.run_digest, label.created_at) = (*digest?, now);
            }
            Writer::begin(&tables.dataset.shared)?.add_labels(&labels)
        })
    }
}

impl Dataset {
    /// The labels as they are now, oldest first. They belong to no Snapshot.
    pub async fn labels(&self) -> Result<Vec<LabelInfo>> {
        self.background(|dataset| dataset.shared.at_head(|head| dataset.shared.labels(&head.labels))).await
    }
}

impl Tables {
    /// A Revision shows no labels, since its recipe has not redacted them. A label of a copy is given as
    /// one of the run that counts for it.
    pub(crate) async fn labels(&self) -> Result<Vec<LabelInfo>> {
        let mut labels = if self.is_revision { Vec::new() } else { self.dataset.labels().await? };
        if !labels.is_empty() {
            let manifest = Arc::clone(&self.manifest);
            let copies = self.dataset.background(move |dataset| dataset.shared.copies(&manifest)).await?;
            for label in &mut labels {
                if let Some((source, index)) = split_run_key(&label.run_key).and_then(|run| copies.get(&run)) {
                    label.run_key = run_key(*source, *index);
                }
            }
        }
        Ok(labels)
    }
}

/// The rows of the `labels` table.
pub(crate) fn rows(labels: &[LabelInfo]) -> Result<RecordBatch> {
    let mut rows = Rows::new(LABELS);
    for (label, seq) in labels.iter().zip(1..) {
        rows.text(&*label.run_key).int(seq).text(&*label.author).time(label.created_at);
        rows.text(label.verdict.map(|verdict| verdict.to_string()).as_deref()).number(label.score);
        rows.text(Json::of(&label.tags).as_json_text()).text(label.note.as_deref()).text(label.output.as_deref());
        rows.text(&*label.run_digest.to_string());
    }
    rows.take()
}
