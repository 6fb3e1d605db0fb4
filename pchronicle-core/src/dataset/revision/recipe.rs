//! What a Revision does to its parent's runs.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use crate::dataset::error::{Error, Result};
use crate::json::Json;
use crate::model::Trajectory;

pub(super) type Edit = Arc<dyn Fn(&mut Trajectory) -> Result<bool, bundle::BoxError> + Send + Sync>;

/// One step, which serializes to what is recorded of it.
#[derive(Clone, Serialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub(super) enum Instruction {
    Filter {
        condition: String,
    },
    DropCopiedSteps,
    DropEmptyRuns,
    DropDuplicateRuns,
    Redact {
        name: String,
        pattern: String,
    },
    RedactTexts {
        name: String,
        #[serde(skip)]
        texts: Vec<String>,
    },
    RedactSecrets {
        version: u32,
    },
    KeyedPlaceholders {
        #[serde(skip)]
        key: [u8; 32],
    },
    /// Keeps the runs that a training set chose, as it chose them.
    #[cfg(feature = "training")]
    Choose {
        parameters: Json,
        #[serde(skip)]
        choices: Arc<crate::dataset::training::Choices>,
    },
    Augment {
        key: String,
        sql: String,
    },
    Edit {
        name: String,
        parameters: Json,
        #[serde(skip)]
        edit: Edit,
    },
}

impl Instruction {
    fn kind(&self) -> &'static str {
        match self {
            Self::Filter { .. } => "filter",
            Self::DropCopiedSteps | Self::DropEmptyRuns | Self::DropDuplicateRuns => "clean",
            Self::Redact { .. } | Self::RedactTexts { .. } => "redact",
            Self::RedactSecrets { .. } | Self::KeyedPlaceholders { .. } => "redact",
            #[cfg(feature = "training")]
            Self::Choose { .. } => "training",
            Self::Augment { .. } => "augment",
            Self::Edit { .. } => "edit",
        }
    }
}

/// The steps that derive a [`Revision`](crate::Revision). They are applied to each run in the order
/// given, and recorded. SQL in them reads the parent's tables, and never sees an earlier step's edits.
///
/// ```
/// let recipe = pchronicle_core::Recipe::new()
///     .filter("reward >= 1 AND parent_run_key IS NULL")
///     .drop_duplicate_runs()
///     .redact("email", r"[\w.+-]+@[\w-]+(\.[\w-]+)+")
///     .augment("errors", "SELECT run_key, count(*) FROM tool_calls WHERE is_error GROUP BY 1");
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Recipe(pub(super) Vec<Instruction>);

impl Recipe {
    /// A recipe that keeps every run as it is.
    pub fn new() -> Self {
        Self::default()
    }

    fn then(mut self, instruction: Instruction) -> Self {
        self.0.push(instruction);
        self
    }

    /// Keeps the runs for which this SQL condition on `runs` holds. It may have subqueries, and is recorded.
    pub fn filter(self, condition: impl Into<String>) -> Self {
        self.then(Instruction::Filter { condition: condition.into() })
    }

    /// Removes the steps that repeat another run's context.
    pub fn drop_copied_steps(self) -> Self {
        self.then(Instruction::DropCopiedSteps)
    }

    /// Removes the runs in which the agent took no step of its own.
    pub fn drop_empty_runs(self) -> Self {
        self.then(Instruction::DropEmptyRuns)
    }

    /// Of runs with the same messages, reasoning, calls and results, keeps the first by path.
    /// Ids, times and token counts are not compared. A fork that only points to its history is
    /// compared with that history.
    pub fn drop_duplicate_runs(self) -> Self {
        self.then(Instruction::DropDuplicateRuns)
    }

    /// Replaces each match of a regular expression with `[name-N]`, in every text of a run, nested
    /// JSON included. Equal matches get one number. The pattern is recorded.
    ///
    /// `name` has only lower-case ASCII letters, digits, `-` and `_`. The Revision's
    /// [`changes`](crate::RevisionInfo::changes) count the places as `redacted.name`, even if there are none.
    pub fn redact(self, name: impl Into<String>, pattern: impl Into<String>) -> Self {
        self.then(Instruction::Redact { name: name.into(), pattern: pattern.into() })
    }

    /// As [`redact`](Self::redact), for known secrets: `redact_texts("customer", [id])`. Only `name` is recorded.
    pub fn redact_texts(self, name: impl Into<String>, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.then(Instruction::RedactTexts { name: name.into(), texts: texts.into_iter().map(Into::into).collect() })
    }

    /// Replaces API keys, tokens, passwords, private keys, email addresses and the names in home
    /// paths, as [`redact`](Self::redact) does. A secret is known by its provider's form, by a
    /// name or its place in a credential file, or by looking random, also if it is encoded or wrapped.
    /// `docs/training-data.md` has the rules and their recall.
    ///
    /// A value that gives itself away in one place, as in `password=…`, is replaced in all places
    /// of all runs. For that, the runs are read twice.
    pub fn redact_secrets(self) -> Self {
        self.then(Instruction::RedactSecrets { version: super::redact::SECRETS_VERSION })
    }

    /// Makes placeholders from a keyed hash of their value, in place of a number. A value then has
    /// the same one in every Revision that is made with this key. The key is not recorded, and
    /// whoever has it can test guesses.
    pub fn keyed_placeholders(self, key: impl AsRef<[u8]>) -> Self {
        self.then(Instruction::KeyedPlaceholders { key: blake3::derive_key("pchronicle placeholder 1", key.as_ref()) })
    }

    /// The recipe of a training set, with the host's own steps in it.
    #[cfg(feature = "training")]
    pub(crate) fn training(parameters: Json, choices: Arc<crate::dataset::training::Choices>, host: Self) -> Self {
        let mut recipe =
            Self(vec![Instruction::Choose { parameters, choices }]).drop_empty_runs().drop_duplicate_runs();
        recipe.0.extend(host.0);
        recipe.redact_secrets()
    }

    /// Sets `key` in each run's `extra`. The query gives two columns, a `run_key` and its value,
    /// and at most one row for a run.
    pub fn augment(self, key: impl Into<String>, sql: impl Into<String>) -> Self {
        self.then(Instruction::Augment { key: key.into(), sql: sql.into() })
    }

    /// Applies the host's own code to each run. It says whether to keep the run, and may block.
    /// Code cannot be recorded, so `name` and `parameters` stand for it.
    pub fn edit(
        self,
        name: impl Into<String>,
        parameters: impl Into<Json>,
        edit: impl Fn(&mut Trajectory) -> Result<bool, bundle::BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.then(Instruction::Edit { name: name.into(), parameters: parameters.into(), edit: Arc::new(edit) })
    }

    /// The names of the host's own redactions.
    pub(super) fn redactions(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|instruction| match instruction {
            Instruction::Redact { name, .. } | Instruction::RedactTexts { name, .. } => Some(name.as_str()),
            _ => None,
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '_';
        // The name is not quoted, since it may be the secret in the wrong place.
        match self.redactions().position(|name| name.is_empty() || !name.chars().all(is_allowed)) {
            Some(at) => {
                let reason = format!("the name of redaction {} must be of a-z, 0-9, - and _, and comes first", at + 1);
                Err(Error::invalid("recipe", reason))
            }
            None => Ok(()),
        }
    }

    pub(super) fn kind(&self) -> String {
        let mut kinds = Vec::new();
        for kind in self.0.iter().map(Instruction::kind) {
            kinds.extend((!kinds.contains(&kind)).then_some(kind));
        }
        if kinds.is_empty() { "copy".into() } else { kinds.join(",") }
    }

    pub(super) fn record(&self) -> String {
        Json::of(&self.0).to_string()
    }
}

impl fmt::Debug for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.record())
    }
}
