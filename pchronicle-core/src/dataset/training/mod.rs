//! Training data from the runs that [labels](crate::Label) accept.
//!
//! ```no_run
//! # async fn export(snapshot: pchronicle_core::Snapshot) -> Result<(), pchronicle_core::Error> {
//! use pchronicle_core::{Label, Recipe};
//!
//! snapshot.label([Label::new("0123456789abcdef:0", "nightly-scorer").accepted()]).await?;
//! let recipe = Recipe::new().redact("customer", r"CUST-\d{6}");
//! let set = snapshot.export_training().recipe(recipe).validation(0.2).write_to("training").await?;
//! println!("{:?}", set.revision.info().changes);
//! # Ok(()) }
//! ```

mod cards;
mod chat;
mod choice;
mod folder;
mod forks;
mod records;
mod tools;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

pub(crate) use choice::Choices;

use super::background::wait;
use super::browse::RunFilter;
use super::error::Error;
use super::progress::Job;
use super::revision::{Recipe, Revision};
use super::snapshot::Snapshot;
use crate::model::Json;

/// An export of training data, made by [`Snapshot::training_set`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `write_to` is awaited"]
pub struct TrainingExport {
    snapshot: Snapshot,
    recipe: Recipe,
    settings: Settings,
}

/// What the Revision's recipe records of an export.
#[derive(Clone, Debug, Serialize)]
struct Settings {
    validation: f64,
    /// Authors are often email addresses, and a recipe is never redacted.
    #[serde(serialize_with = "count")]
    authors: Vec<String>,
    project: Option<String>,
}

fn count<S: serde::Serializer>(items: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    Some(items.len()).filter(|count| *count > 0).serialize(serializer)
}

/// What an export wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainingSet {
    /// The redacted runs that the files were made from. Its `changes` count the runs that were
    /// left out and the values that were replaced.
    pub revision: Revision,
    /// How many records each file has, by its path in the folder.
    pub records: BTreeMap<String, u64>,
    /// What was done to fit those runs to the files' formats, as counts by name.
    pub adjustments: BTreeMap<String, u64>,
}

impl Snapshot {
    /// Prepares to export the accepted runs, redacted, as training data. `docs/training-data.md`
    /// describes the files.
    pub fn export_training(&self) -> TrainingExport {
        let settings = Settings { validation: 0.1, authors: Vec::new(), project: None };
        TrainingExport { snapshot: self.clone(), recipe: Recipe::new(), settings }
    }
}

impl TrainingExport {
    /// Applies the host's own steps too, such as filters and patterns to redact.
    /// [`Recipe::redact_secrets`] always follows them.
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    /// Sets aside about this share of the tasks, from 0 to 1. The default is a tenth.
    pub fn validation(mut self, share: f64) -> Self {
        self.settings.validation = share;
        self
    }

    /// Heeds this author's labels. Unless some author is named, everyone's count.
    pub fn author(mut self, author: impl Into<String>) -> Self {
        self.settings.authors.push(author.into());
        self
    }

    /// Names the project in the records.
    pub fn project(mut self, name: impl Into<String>) -> Self {
        self.settings.project = Some(name.into());
        self
    }

    /// Derives the Revision, and writes the files into a folder that is new or empty. The folder is
    /// private (0700), and appears whole or not at all.
    pub fn write_to(self, folder: impl Into<PathBuf>) -> Job<TrainingSet> {
        let (Self { snapshot, recipe, settings }, folder) = (self, folder.into());
        Job::new(move |meter| {
            if !(0.0..=1.0).contains(&settings.validation) {
                let reason = format!("{} is not between 0 and 1", settings.validation);
                return Err(Error::invalid("validation share", reason));
            }
            let draft = folder::Draft::begin(&folder)?;
            let mut labels = wait(snapshot.labels())?;
            labels.retain(|label| settings.authors.is_empty() || settings.authors.contains(&label.author));
            let choices = Arc::new(Choices::new(&wait(snapshot.runs(RunFilter::new()))?, &labels, settings.validation));
            if !choices.accepts_any() {
                let reason = "no run of this Snapshot is accepted; label some, with no rejection standing against them";
                return Err(Error::invalid("training set", reason));
            }
            let recipe = Recipe::training(Json::of(&settings), Arc::clone(&choices), recipe);
            let revision = snapshot.revise(recipe).run(meter)?;
            draft.write(revision, &choices, settings.project.as_deref(), meter)
        })
    }
}
