//! Checking every stored byte.

use crate::dataset::error::Error;
use crate::dataset::log::{History, note};
use crate::dataset::open::Dataset;
use crate::dataset::progress::Job;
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
                let mut damage = Vec::new();
                let Some(head) = note(shared.head(), &mut damage)? else { return Ok(damage) };
                note(shared.erasures(&head), &mut damage)?;
                for file in head.labels.chunks(1) {
                    note(shared.labels(file), &mut damage)?;
                }
                let History { versions, damage: commits } = shared.history(&head)?;
                damage.extend(commits);
                let revisions = note(shared.revisions(&head), &mut damage)?.unwrap_or_default();
                let manifests = versions.iter().map(|version| &version.tables);
                shared.damaged_files(manifests.chain(revisions.iter().map(|it| &it.tables)), &mut damage, meter)?;
                if damage.is_empty() || !shared.was_swept_since(&head)? {
                    return Ok(damage);
                }
            }
        })
    }
}
