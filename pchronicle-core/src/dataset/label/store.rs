//! The files that hold labels.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::LabelInfo;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::log::Commit;
use crate::dataset::shared::Shared;
use crate::dataset::upkeep::Graveyard;
use crate::dataset::writer::Writer;

const VERSION: u64 = 1;
const KIND: &str = "labels";

/// A file of labels, as a commit lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LabelFile {
    pub(crate) path: String,
    pub(crate) count: usize,
}

impl LabelFile {
    pub(crate) fn total(files: &[Self]) -> u64 {
        files.iter().map(|file| file.count as u64).sum()
    }
}

#[derive(Serialize, Deserialize)]
struct Body<T> {
    version: u64,
    labels: T,
}

impl LabelInfo {
    fn is_of(&self, sources: &BTreeSet<SourceId>) -> bool {
        SourceId::of_run_key(&self.run_key).is_some_and(|source| sources.contains(&source))
    }
}

impl Shared {
    pub(crate) fn labels(&self, files: &[LabelFile]) -> Result<Vec<LabelInfo>> {
        let mut labels = Vec::new();
        for file in files {
            labels.extend(self.labels_in(&file.path)?);
        }
        Ok(labels)
    }

    fn labels_in(&self, path: &str) -> Result<Vec<LabelInfo>> {
        let body: Body<Option<Box<RawValue>>> = self.store.document(path)?;
        if body.version > VERSION {
            return Err(Error::NewerVersion { path: path.into(), found: body.version, supported: VERSION });
        }
        let labels = body.labels.as_deref().map_or("null", RawValue::get);
        serde_json::from_str(labels).map_err(|error| Error::damaged(path, error))
    }

    /// The URLs of the stored files, needed or not, that have labels of `sources` or cannot show
    /// that they have none.
    pub(crate) fn labels_remaining(&self, sources: &BTreeSet<SourceId>) -> Result<Vec<String>> {
        let (data, mut remains) = (crate::dataset::store::DATA, Vec::new());
        for file in self.store.list(data)?.iter().filter(|file| file.path.starts_with(&format!("{data}/{KIND}-"))) {
            let is_clean = match self.labels_in(&file.path) {
                Ok(labels) => !labels.iter().any(|label| label.is_of(sources)),
                Err(Error::Damaged { .. }) => !self.store.exists(&file.path)?,
                Err(error) => return Err(error),
            };
            remains.extend((!is_clean).then(|| self.store.url(&file.path)));
        }
        Ok(remains)
    }
}

impl Writer {
    fn put_labels(&self, labels: &[LabelInfo]) -> Result<LabelFile> {
        let path = self.put_document(KIND, &Body { version: VERSION, labels }, Vec::new())?;
        Ok(LabelFile { path, count: labels.len() })
    }

    pub(super) fn add_labels(&self, new: &[LabelInfo]) -> Result<()> {
        let add = |head: &Commit, next: &mut Commit| {
            // The Snapshot may have been opened before an erasure, which these must not outlive.
            let graveyard = Graveyard::of(&*self.shared.erasures(head)?);
            let is_erased = |key| SourceId::of_run_key(key).is_some_and(|source| graveyard.holds_source(source));
            if let Some(label) = new.iter().find(|label| is_erased(&label.run_key)) {
                return Err(Error::invalid("label", format!("run {} was erased", label.run_key)));
            }
            // Each file is kept at least twice as large as the next. So labels that arrive one by
            // one leave few files, and none is rewritten often.
            let (mut merged, mut count) = (Vec::new(), new.len());
            while let Some(last) = next.labels.pop_if(|last| last.count < 2 * count) {
                count += last.count;
                merged.insert(0, last);
            }
            let mut labels = self.shared.labels(&merged)?;
            labels.extend_from_slice(new);
            next.labels.push(self.put_labels(&labels)?);
            Ok(true)
        };
        if new.is_empty() { Ok(()) } else { self.commit(add).map(drop) }
    }

    /// Takes the labels of `sources` out of a commit.
    pub(crate) fn erase_labels(&self, next: &mut Commit, sources: &BTreeSet<SourceId>) -> Result<()> {
        let mut labels = self.shared.labels(&next.labels)?;
        if labels.extract_if(.., |label| label.is_of(sources)).count() > 0 {
            next.labels = (!labels.is_empty()).then(|| self.put_labels(&labels)).transpose()?.into_iter().collect();
        }
        Ok(())
    }
}
