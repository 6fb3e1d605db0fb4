//! How strongly a policy held.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// One aspect of what an agent can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dimension {
    /// Reading files.
    FileRead,
    /// Changing files.
    FileWrite,
    /// Connections and name lookups.
    Network,
    /// Starting, seeing and signalling processes, and what they may consume.
    Process,
    /// The host's keys and environment.
    Credentials,
    /// Calls to a model.
    Model,
    /// What a host does in the world for the agent, such as sending or paying. It has Effects, and no Evidence.
    External,
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// How strongly a policy held, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// The policy was stated, and nothing held the agent to it.
    Declared,
    /// It held for clients that cooperate.
    Mediated,
    /// It held whatever the agent did.
    Enforced,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What was installed for one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// How strongly it held.
    pub level: Level,
    /// What held it, in words that name nothing private.
    pub mechanism: String,
    /// Exceptions and particulars. They may name paths and hosts, so capture leaves them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Claim {
    /// A claim without notes.
    pub fn new(level: Level, mechanism: impl Into<String>) -> Self {
        Self { level, mechanism: mechanism.into(), notes: Vec::new() }
    }

    /// Adds a note.
    #[must_use]
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }
}

/// What was installed for an Attempt. A dimension that is absent has no claim at all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Evidence(BTreeMap<Dimension, Claim>);

impl Evidence {
    /// Adds a claim. Two claims on one dimension are parts of one chain, so the weaker level stands.
    pub fn add(&mut self, dimension: Dimension, claim: Claim) {
        match self.0.get_mut(&dimension) {
            Some(held) => {
                held.level = held.level.min(claim.level);
                held.mechanism = format!("{}; {}", held.mechanism, claim.mechanism);
                held.notes.extend(claim.notes);
            }
            None => drop(self.0.insert(dimension, claim)),
        }
    }

    /// The claim on one dimension.
    pub fn get(&self, dimension: Dimension) -> Option<&Claim> {
        self.0.get(&dimension)
    }

    /// The level of one dimension.
    pub fn level(&self, dimension: Dimension) -> Option<Level> {
        self.get(dimension).map(|claim| claim.level)
    }

    /// Every claim, in the order of [`Dimension`].
    pub fn iter(&self) -> impl Iterator<Item = (Dimension, &Claim)> {
        self.0.iter().map(|(dimension, claim)| (*dimension, claim))
    }

    pub(crate) fn without_notes(&self) -> Self {
        let bare = |(dimension, claim): (_, &Claim)| (dimension, Claim::new(claim.level, &claim.mechanism));
        Self(self.iter().map(bare).collect())
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (dimension, claim) in self.iter() {
            writeln!(f, "{dimension:<12} {:<9} {}", claim.level, crate::text::line(&claim.mechanism))?;
            for note in &claim.notes {
                writeln!(f, "{:22} - {}", "", crate::text::line(note))?;
            }
        }
        Ok(())
    }
}
