//! Training data from the runs that [labels](crate::Label) accept. Needs the feature `training`.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let run = |model: &str, reward: u8| serde_json::json!({"schema_version": "ATIF-v1.7", "extra": {"reward": reward},
//! #     "agent": {"name": "demo", "version": "1", "model_name": model}, "steps": [
//! #     {"step_id": 1, "source": "user", "message": "Greet CUST-123456."},
//! #     {"step_id": 2, "source": "agent", "message": format!("Hello from {model}.")}]});
//! # let logs = folder.path().join("runs.jsonl");
//! # std::fs::write(&logs, format!("{}\n{}\n", run("small", 0), run("large", 1)))?;
//! # let dataset = pchronicle_core::Dataset::open_or_create(folder.path().join("history")).await?;
//! # let snapshot = dataset.with_formats(pchronicle_formats::registry()).ingest().path(&logs).await?.snapshot;
//! # let out = folder.path();
//! use pchronicle_core::{Label, Recipe, RunFilter};
//!
//! let good = snapshot.runs(RunFilter::new().model("large")).await?;
//! snapshot.label(good.iter().map(|run| Label::new(&run.run_key, "nightly-scorer").accepted())).await?;
//!
//! let recipe = Recipe::new().redact("customer", r"CUST-\d{6}");
//! let set = snapshot.export_training().recipe(recipe).validation(0.0).write_to(out.join("set")).await?;
//! assert_eq!(set.records["chat-train.jsonl"], 1);
//! assert!(std::fs::read_to_string(out.join("set/chat-train.jsonl"))?.contains("Greet [customer-1]."));
//! # Ok(()) }
//! ```
//!
//! A run goes in if each author's latest verdict accepts or edits it, and it has not changed since.
//! Duplicates are dropped, copied context has weight 0, and a task stays with its forks on one side of the split.
//!
//! | File | Holds |
//! |---|---|
//! | `chat-train.jsonl`, `chat-validation.jsonl` | OpenAI's chat fine-tuning format, with tools |
//! | `preference-train.jsonl`, `preference-validation.jsonl` | OpenAI's preference format, where an accepted and a rejected fork part ways |
//! | `trace-records.jsonl` | For each run: its model, the start of its prompt and answer, and its review |
//! | `eval-cases.jsonl`, `training-examples.jsonl` | The prompt and the answer of each run that has one of each |
//! | `context-cards/DOMAIN/WORKFLOW.json`, `.md` | For each workflow: its rules, how its tools were called, its eval cases |
//! | `manifest.json` | The version of these files, the Revision and the counts |
//!
//! `docs/training-data.md` lists their fields.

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
use super::revision::content::Histories;
use super::revision::{Recipe, Revision};
use super::snapshot::Snapshot;
use crate::json::Json;

/// An export of training data, made by [`Snapshot::export_training`].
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
    /// Prepares to export the accepted runs, redacted, as [training data](crate::training).
    /// Needs the feature `training`.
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
            let (runs, histories) = (wait(snapshot.runs(RunFilter::new()))?, Histories::read(&snapshot, meter)?);
            let choices = Arc::new(Choices::new(&runs, &labels, &histories, settings.validation));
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
