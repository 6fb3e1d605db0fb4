//! Checking every stored byte.

use std::collections::BTreeMap;

use crate::dataset::error::{Error, Result};
use crate::dataset::open::Dataset;
use crate::dataset::progress::{Job, Phase};
use crate::dataset::shared::Shared;
use crate::dataset::store::Store;

impl Dataset {
    /// Reads every file that a Snapshot or a Revision needs, and gives one
    /// [`Error::Damaged`] for each that is missing or altered. Queries check what they read
    /// anyway; this finds damage before they do.
    pub fn verify(&self) -> Job<Vec<Error>> {
        let location = self.location().clone();
        Job::new(move |meter| {
            // A handle of its own, so that nothing is taken from a cache.
            let shared = Shared::new(Store::new(&location)?);
            loop {
                let (mut damage, mut files) = (Vec::new(), BTreeMap::new());
                let Some(head) = note(shared.head(), &mut damage)? else { return Ok(damage) };
                note(shared.erasures(&head), &mut damage)?;
                for file in head.labels.chunks(1) {
                    note(shared.labels(file), &mut damage)?;
                }
                let versions =
                    note(shared.versions(&head), &mut damage)?.unwrap_or_else(|| vec![head.snapshot.clone()]);
                let revisions = note(shared.revisions(&head), &mut damage)?.unwrap_or_default();
                let manifests = versions.iter().map(|version| &version.tables);
                for manifest in manifests.chain(revisions.iter().map(|revision| &revision.tables)) {
                    files.extend(manifest.all_files().map(|file| (&file.path, file)));
                }
                meter.start(Phase::Verifying, files.values().map(|file| file.bytes).sum());
                for file in files.into_values() {
                    note(shared.open(std::slice::from_ref(file)).and_then(|open| open[0].verify()), &mut damage)?;
                    meter.advance(file.bytes)?;
                }
                if damage.is_empty() || !shared.was_swept_since(&head)? {
                    return Ok(damage);
                }
            }
        })
    }
}

/// Adds damage to the list. Any other failure ends the check.
fn note<T>(result: Result<T>, damage: &mut Vec<Error>) -> Result<Option<T>> {
    match result {
        Err(error @ Error::Damaged { .. }) => {
            damage.push(error);
            Ok(None)
        }
        other => other.map(Some),
    }
}
