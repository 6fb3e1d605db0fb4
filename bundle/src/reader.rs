//! Reading a sealed Bundle.

use std::{io::Read, path::Path, sync::Arc};

use cap_std::fs::Dir;
use serde::de::DeserializeOwned;

use crate::{
    Artifact, AttemptId, Delivery, Digest, Error, Event, EventSink, Evidence, Manifest, Outcome, Record, Result, RunId,
    delivery,
    error::During,
    journal::{self, Reader},
    layout::{BLOBS, JOURNAL, Layout, MANIFEST, UNSEALED},
    run_record,
};

/// The sealed record of one Attempt.
#[derive(Clone, Debug)]
pub struct Bundle {
    pub(crate) layout: Arc<Layout>,
    pub(crate) manifest: Manifest,
}

impl Bundle {
    /// Opens a sealed Bundle. It reads only the manifest; [`verify`](Self::verify) checks the rest.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let layout = Layout::open(path.as_ref())?;
        // Asked first, because a live Attempt may be sealed between the two questions.
        let live = layout.is_live();
        match layout.load(MANIFEST)? {
            Some(manifest) => Ok(Self { layout: Arc::new(layout), manifest }),
            None if live => Err(Error::InUse { path: layout.path }),
            None if layout.dir.exists(UNSEALED) => Err(Error::Unsealed { path: layout.path }),
            None if layout.dir.exists(JOURNAL) => Err(layout.damaged(MANIFEST, "it was removed")),
            None => Err(Error::NotABundle { path: layout.path }),
        }
    }

    /// The Bundle's folder, as an absolute path without links.
    pub fn path(&self) -> &Path {
        &self.layout.path
    }

    /// The Bundle's folder, for a driver that keeps files of its own there.
    pub fn dir(&self) -> &Dir {
        &self.layout.dir
    }

    /// Identity, lineage, times, outcome and Evidence.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The Run.
    pub fn run_id(&self) -> RunId {
        self.manifest.run_id
    }

    /// The Attempt.
    pub fn attempt_id(&self) -> AttemptId {
        self.manifest.attempt_id
    }

    /// How this Attempt ended.
    pub fn outcome(&self) -> Outcome {
        self.manifest.outcome
    }

    /// What was installed for this Attempt.
    pub fn evidence(&self) -> &Evidence {
        &self.manifest.evidence
    }

    /// The Run's one terminal result, from whichever Attempt decided it.
    pub fn run_result(&self) -> Result<Option<Outcome>> {
        Ok(run_record::read(&self.layout)?.map(|decision| decision.outcome))
    }

    /// Every event of the journal, in order. The chain is checked on the way, and an error ends it.
    pub fn events(&self) -> Result<impl Iterator<Item = Result<Event>> + Send + '_> {
        let mut reader = Reader::open(&self.layout, 0)?;
        let mut head = Some(journal::GENESIS);
        Ok(std::iter::from_fn(move || {
            let before = head.take()?;
            let broken = |cause: String| Some(Err(self.layout.damaged(JOURNAL, cause)));
            match reader.next_event() {
                Ok(Some((event, link))) if link.prev == before => {
                    head = Some(link.hash);
                    Some(Ok(event))
                }
                Ok(Some((event, _))) => broken(format!("the chain breaks at event {}", event.seq)),
                Ok(None) if before == self.manifest.head => None,
                Ok(None) => broken("it does not end where the manifest says".to_owned()),
                Err(cause) => Some(Err(cause)),
            }
        }))
    }

    /// The journal's records of one kind, in order.
    pub fn records<R: Record + DeserializeOwned>(&self) -> Result<Vec<R>> {
        self.events()?.filter_map(|event| event.and_then(|event| event.record()).transpose()).collect()
    }

    /// Every Artifact, in the order of recording.
    pub fn artifacts(&self) -> Result<Vec<Artifact>> {
        self.records()
    }

    /// Opens an Artifact's contents, unchecked, for one that is too large to [`read`](Self::read_artifact).
    pub fn open_artifact(&self, artifact: &Artifact) -> Result<std::fs::File> {
        self.layout.read(&blob_name(artifact))
    }

    /// An Artifact's contents, checked against its digest.
    pub fn read_artifact(&self, artifact: &Artifact) -> Result<Vec<u8>> {
        let name = blob_name(artifact);
        let mut contents = Vec::new();
        self.open_artifact(artifact)?.read_to_end(&mut contents).during("reading", self.layout.at(&name))?;
        if Digest::of(&contents) != artifact.digest {
            return Err(self.layout.damaged(&name, "it does not match its digest"));
        }
        Ok(contents)
    }

    /// Sends `sink` the canonical events that it has not had. It resumes where the last delivery to it stopped.
    pub async fn deliver(&self, sink: &dyn EventSink) -> Result<Delivery> {
        delivery::deliver(&self.layout, u64::MAX, self.manifest.canonical_events, sink).await
    }

    /// How far delivery to `sink` has come.
    pub fn delivery(&self, sink: &dyn EventSink) -> Result<Delivery> {
        delivery::status(&self.layout, self.manifest.canonical_events, sink)
    }
}

pub(crate) fn blob_name(artifact: &Artifact) -> String {
    format!("{BLOBS}/{}", artifact.digest)
}
