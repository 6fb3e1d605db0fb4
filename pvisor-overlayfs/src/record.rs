//! The stage's records in the Bundle's journal.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use bundle::{Attachment, AttemptId, Bundle, Effect, Record, RunId};
use pvisor_core::driver::CheckpointId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Error, Result,
    git::masks::Masks,
    node::Nanos,
    path::{Bytes, Key, RelPath},
};

/// The version of these records, and of every file of the stage.
pub(crate) const VERSION: u64 = 1;
/// That of a line of the log, or of a batch, with contents that are stored in a way that version 1 lacks.
pub(crate) const NEWEST: u64 = 2;

/// The Bundle's folder for the stage.
pub(crate) const STAGE: &str = "stage";

/// What holds an Attempt's changes while it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// The kernel's overlay filesystem. Its cost follows the changes.
    Overlay,
    /// A copy of the folder, with reflinks where the filesystem has them. Its cost follows the folder's size.
    Copy,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What is staged, and since when.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub(crate) version: u64,
    pub(crate) roots: Vec<StagedFolder>,
    pub(crate) protected: Vec<Key>,
    /// Any change time from this on is the host's change.
    pub(crate) since: Nanos,
    pub(crate) parent: Option<Parent>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) work_tree: Option<WorkTree>,
    /// The ignore files that hold for the workspace and lie outside it, the strongest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) ignores: Vec<OuterIgnores>,
    #[serde(default, skip_serializing_if = "Masks::is_empty")]
    pub(crate) masks: Masks,
    /// Each `core.hooksPath` in the user's own git settings.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) hook_folders: Vec<Bytes>,
}

/// The workspace's work tree, if its git folder is another root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkTree {
    /// The workspace, or a folder above it.
    pub(crate) top: Bytes,
    pub(crate) index: Key,
}

/// An ignore file as it was when the Attempt began.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OuterIgnores {
    /// The way to the workspace from the folder at which the patterns start.
    pub(crate) workspace: RelPath,
    pub(crate) patterns: String,
}

/// The stage that a fork began from. The Run's lineage lacks the checkpoint, and for a detached fork all of it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub(crate) run_id: RunId,
    pub(crate) attempt_id: AttemptId,
    pub(crate) checkpoint: Option<CheckpointId>,
    /// How many changes the fork took over.
    pub(crate) changes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StagedFolder {
    pub(crate) path: Bytes,
    /// The root is itself a repository's git folder.
    pub(crate) git: bool,
}

impl Record for Setup {
    const KIND: &'static str = "stage.opened";
}

impl Setup {
    pub(crate) fn root(&self, root: usize) -> &Path {
        self.roots[root].path.as_path()
    }

    pub(crate) fn protects(&self, key: &Key) -> bool {
        self.protected.iter().any(|protected| key.is_within(protected))
    }

    /// How a path is shown: relative in the workspace, and absolute in any other root.
    pub(crate) fn shown(&self, key: &Key) -> PathBuf {
        match (key.root, key.path.is_root()) {
            (0, true) => ".".into(),
            (0, false) => key.path.as_path().to_owned(),
            (root, true) => self.root(root).to_owned(),
            (root, false) => self.root(root).join(key.path.as_path()),
        }
    }
}

/// The layers that are in use from now on, one for each root.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layers {
    pub(crate) generation: u64,
    pub(crate) choices: Vec<Choice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub(crate) backend: Backend,
    /// Why it is not the overlay.
    pub(crate) reason: Option<String>,
}

impl Record for Layers {
    const KIND: &'static str = "stage.layers";
}

/// The changes are final, and the attachments before this record hold them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sealed {}

impl Record for Sealed {
    const KIND: &'static str = "stage.sealed";
}

/// What a stage needs of its journal. Only external actions take a second pass.
#[derive(Debug)]
pub(crate) struct Journal {
    pub(crate) setup: Setup,
    pub(crate) layers: Option<Layers>,
    pub(crate) sealed: bool,
    pub(crate) attachments: Vec<Attachment>,
    pub(crate) connections: Vec<Effect>,
    pub(crate) external: Vec<Effect>,
}

impl Journal {
    pub(crate) fn read(bundle: &Bundle) -> Result<Self> {
        let (mut setup, mut layers, mut sealed) = (None::<Setup>, None::<Layers>, false);
        let (mut attachments, mut connections, mut has_external) = (Vec::new(), Vec::new(), false);
        for event in bundle.events()? {
            let event = event?;
            has_external |= event.kind == Effect::KIND
                && ["\"external\"", "\"tool_call\""].iter().any(|word| event.payload.get().contains(word));
            match event.kind.as_str() {
                Setup::KIND => setup = Some(parse(event.payload.get().as_bytes(), bundle.path())?),
                Layers::KIND => layers = event.record()?,
                Sealed::KIND => sealed = true,
                Attachment::KIND => attachments.extend(event.record::<Attachment>()?),
                Effect::KIND if event.payload.get().contains("\"connection\"") => {
                    connections.extend(event.record::<Effect>()?.filter(|effect| effect.connection.is_some()));
                }
                _ => {}
            }
        }
        let setup = setup.ok_or_else(|| Error::NoStage { path: bundle.path().to_owned() })?;
        let roots = setup.roots.len();
        if roots == 0
            || setup.roots.iter().any(|root| !root.path.as_path().is_absolute())
            || setup.work_tree.as_ref().is_some_and(|work_tree| work_tree.index.root >= roots)
            || layers.as_ref().is_some_and(|layers| layers.choices.len() != roots)
        {
            return Err(Error::damaged(bundle.path(), "the stage's roots are not valid"));
        }
        let mut external = if has_external { bundle.effects()? } else { Vec::new() };
        let is_denied_call =
            |effect: &Effect| effect.action == "tool_call" && effect.state == bundle::EffectState::Denied;
        external.retain(|effect| effect.dimension == bundle::Dimension::External || is_denied_call(effect));
        Ok(Self { setup, layers, sealed, attachments, connections, external })
    }
}

/// Parses a document that has a `version`. A newer one is refused, whatever its shape.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8], path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    // The head of what this release wrote, which spares a large document a second pass.
    if !bytes.starts_with(format!("{{\"version\":{VERSION},").as_bytes()) {
        let Head { version } = serde_json::from_slice(bytes).map_err(|cause| Error::damaged(path, cause))?;
        if version > NEWEST {
            return Err(Error::NewerVersion { path: path.to_owned(), found: version, supported: NEWEST });
        }
    }
    serde_json::from_slice(bytes).map_err(|cause| Error::damaged(path, cause))
}
