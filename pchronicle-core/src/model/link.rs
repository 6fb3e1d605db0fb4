use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::calls::ModelCalls;
use super::{Relation, Step};

/// The run at the other end of a [`Link`].
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Target {
    /// The run with this [`index`](super::Run::index) in the same Source.
    Index(usize),
    /// A run that has this among its [`names`](Links::names), in any Source.
    Name(String),
    /// The first run of the Source at this path, relative to the Source that links to it.
    /// The path is only ever compared, never opened.
    Path(String),
    /// A run that a replay was read from. Its file may have moved since, if the run has a name.
    #[non_exhaustive]
    Imported {
        /// Where the file was.
        path: String,
        /// The run's [`index`](super::Run::index) in it.
        index: usize,
        /// One of the run's [`names`](Links::names).
        name: Option<String>,
    },
}

/// One run's mention of another.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The other run.
    pub target: Target,
    /// How the child descends from the parent.
    pub relation: Relation,
    /// The parent's step at which the child begins.
    pub step_id: Option<i64>,
    /// The parent's call that started the child. Ids may recur in a run, so give its step too where the Source has it.
    pub tool_call_id: Option<String>,
}

impl Link {
    /// A link at no particular step.
    pub fn new(target: Target, relation: Relation) -> Self {
        Self { target, relation, step_id: None, tool_call_id: None }
    }

    /// Sets the parent's step and call.
    #[must_use]
    pub fn at(self, step_id: Option<i64>, tool_call_id: Option<String>) -> Self {
        Self { step_id, tool_call_id, ..self }
    }
}

/// Among which runs an equal [`StepIdentity`] proves a copy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CopyScope {
    /// All runs: the ids are globally unique.
    #[default]
    Global,
    /// Runs with a common ancestor, and only for a run's leading steps.
    Family,
}

/// All that [`resolve`](super::resolve) needs to know of a run. It serializes, so that a store can
/// keep it and resolve again when Sources are added, without reading the old ones.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Links {
    /// The ids by which other runs may mention this one.
    pub names: Vec<String>,
    /// The parent, as this run states it.
    pub parent: Option<Link>,
    /// The children, as this run states them.
    pub children: Vec<Link>,
    /// Where copies of this run's steps can be.
    pub copy_scope: CopyScope,
    pub(crate) steps: Vec<StepMark>,
    #[serde(skip_serializing_if = "ModelCalls::is_empty")]
    pub(crate) calls: ModelCalls,
}

/// A digest of the id that a step keeps when a fork copies it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StepIdentity(u64, u64);

/// As 32 hexadecimal digits, since many readers of JSON round a number this large.
impl Serialize for StepIdentity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:016x}{:016x}", self.0, self.1))
    }
}

impl<'de> Deserialize<'de> for StepIdentity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Digits;

        impl de::Visitor<'_> for Digits {
            type Value = StepIdentity;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("32 hexadecimal digits")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<StepIdentity, E> {
                match u128::from_str_radix(text, 16) {
                    Ok(bits) if text.len() == 32 => Ok(StepIdentity((bits >> 64) as u64, bits as u64)),
                    _ => Err(E::invalid_value(de::Unexpected::Str(text), &self)),
                }
            }
        }

        deserializer.deserialize_str(Digits)
    }
}

impl StepIdentity {
    /// The identity made of these ids: the first 128 bits of BLAKE3 over each one's length (64 bits,
    /// little-endian) and bytes.
    pub fn of(ids: &[&str]) -> Self {
        let mut bytes = Vec::with_capacity(128);
        for id in ids {
            bytes.extend((id.len() as u64).to_le_bytes());
            bytes.extend_from_slice(id.as_bytes());
        }
        let digest = blake3::hash(&bytes);
        let (words, _) = digest.as_bytes().as_chunks::<8>();
        Self(u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1]))
    }

    /// Its first 48 bits, which every reader of JSON keeps whole.
    pub(super) fn short(self) -> u64 {
        self.0 >> 16
    }
}

/// A step that another file may hold too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepMark {
    pub(crate) identity: StepIdentity,
    pub(crate) step_id: i64,
    pub(crate) micros: Option<i64>,
}

impl StepMark {
    pub(crate) fn of(step: &Step) -> Option<Self> {
        Some(Self {
            identity: step.identity?,
            step_id: step.step_id,
            micros: step.timestamp.map(|time| time.unix_micros()),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn links_are_stored_as_specified() {
        let imported = Target::Imported { path: "a.json".into(), index: 2, name: None };
        let others = [Target::Index(1), Target::Name("n".into()), Target::Path("p".into())];
        let links = Links {
            names: vec!["me".into()],
            parent: Some(Link::new(imported, Relation::Replay).at(Some(3), Some("call".into()))),
            children: others.map(|target| Link::new(target, Relation::Subagent)).into(),
            copy_scope: CopyScope::Family,
            steps: vec![StepMark { identity: StepIdentity::of(&["id"]), step_id: 4, micros: Some(5) }],
            calls: ModelCalls::default(),
        };
        let child = |target| json!({"target": target, "relation": "subagent", "step_id": null, "tool_call_id": null});
        let digest = blake3::hash(b"\x02\0\0\0\0\0\0\0id").to_hex();
        let stored = json!({
            "names": ["me"],
            "parent": {
                "target": {"imported": {"path": "a.json", "index": 2, "name": null}},
                "relation": "replay", "step_id": 3, "tool_call_id": "call",
            },
            "children": [child(json!({"index": 1})), child(json!({"name": "n"})), child(json!({"path": "p"}))],
            "copy_scope": "family",
            "steps": [{"identity": &digest[..32], "step_id": 4, "micros": 5}],
        });
        assert_eq!(serde_json::to_value(&links).unwrap(), stored);
        assert_eq!(serde_json::from_value::<Links>(stored).unwrap(), links);
        assert_eq!(serde_json::from_str::<Links>("{}").unwrap(), Links::default());
    }
}
