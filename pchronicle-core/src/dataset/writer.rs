//! One change to a Dataset: files first, then the commit that makes them count.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bundle::Timestamp;
use bytes::Bytes;
use serde::Serialize;

use super::background::lock;
use super::error::{Error, Result};
use super::log::{self, Checkpoint, Commit, Version};
use super::rewrite::Rewrite;
use super::shared::Shared;
use super::store::lease::Lease;
use super::store::{DATA, document, fail_point, seal};

/// Each lost race means that another writer won, so this many are not met in practice.
const ATTEMPTS: u32 = 1000;

#[derive(Default)]
struct Written {
    /// Each file, with the files that it names.
    files: HashMap<String, Vec<String>>,
    committed: HashSet<String>,
    /// A commit may or may not have been stored. Only a later sweep can tell.
    in_doubt: bool,
}

/// Holds a lease. When dropped, it deletes the files that it wrote and did not commit.
pub(crate) struct Writer {
    pub(crate) shared: Arc<Shared>,
    pub(crate) lease: Lease,
    written: Mutex<Written>,
    /// Merges made for a commit that lost its race, which the next try may still use.
    pub(crate) merges: Mutex<Vec<Rewrite>>,
}

impl Writer {
    pub(crate) fn begin(shared: &Arc<Shared>) -> Result<Self> {
        let lease = Lease::acquire(&shared.store)?;
        let writer = Self { shared: Arc::clone(shared), lease, written: Mutex::default(), merges: Mutex::default() };
        fail_point("leased")?;
        Ok(writer)
    }

    /// Stores a file under `data/`, and returns its path.
    pub(crate) fn put(&self, kind: &str, hash: &str, extension: &str, bytes: Bytes) -> Result<String> {
        let path = format!("{DATA}/{kind}-{}-{hash}.{extension}", self.lease.id);
        if lock(&self.written).files.insert(path.clone(), Vec::new()).is_none() {
            self.shared.store.put(&path, bytes)?;
            fail_point("file-written")?;
        }
        Ok(path)
    }

    /// Stores a JSON file that names the files in `needs`.
    pub(crate) fn put_document(&self, kind: &str, body: &impl Serialize, needs: Vec<String>) -> Result<String> {
        let bytes = document::encode(body)?;
        let path = self.put(kind, &seal::name_hash(&bytes), "json", bytes)?;
        lock(&self.written).files.insert(path.clone(), needs);
        Ok(path)
    }

    /// Makes `earlier` the whole history before `next`.
    pub(crate) fn checkpoint(&self, next: &mut Commit, earlier: &[Version]) -> Result<()> {
        let needs: HashSet<_> = earlier.iter().flat_map(|version| version.tables.paths()).collect();
        let path = self.put_document("history", &earlier, needs.into_iter().collect())?;
        next.checkpoint = Some(Checkpoint { sequence: next.sequence, path });
        Ok(())
    }

    /// Publishes the commit that `change` makes of the latest one, and returns the latest.
    ///
    /// `change` gets the latest commit and a copy to edit, and says whether there is anything to
    /// publish. It is called again whenever another writer got there first.
    pub(crate) fn commit(&self, mut change: impl FnMut(&Commit, &mut Commit) -> Result<bool>) -> Result<Arc<Commit>> {
        let _turn = (lock(&self.shared.committing), self.shared.store.take_turn());
        for attempt in 0..ATTEMPTS {
            let head = self.shared.head()?;
            let mut next = Commit::clone(&head);
            next.sequence += 1;
            next.writer.clone_from(&self.lease.id);
            match change(&head, &mut next) {
                Ok(true) => {}
                Ok(false) => return Ok(head),
                Err(error @ Error::Damaged { .. }) => {
                    self.lease.check(&self.shared.store)?;
                    match self.shared.was_swept_since(&head)? {
                        true => continue,
                        false => return Err(error),
                    }
                }
                Err(error) => return Err(error),
            }
            if (next.snapshot.id, &next.snapshot.tables) != (head.snapshot.id, &head.snapshot.tables) {
                next.snapshot.committed_at = Timestamp::now();
            }
            if self.publish(&next)? {
                return Ok(self.shared.advance(next));
            }
            let jitter = u64::from(uuid::Uuid::now_v7().as_bytes()[15]);
            std::thread::sleep(Duration::from_micros(jitter * (8 << attempt.min(6))));
        }
        Err(Error::overtaken(format!("other writers won {ATTEMPTS} times in a row")))
    }

    fn publish(&self, commit: &Commit) -> Result<bool> {
        let store = &self.shared.store;
        let (path, bytes) = (log::path(commit.sequence), document::encode(commit)?);
        store.sync(DATA)?;
        self.lease.check(store)?;
        fail_point("commit-ready")?;
        lock(&self.written).in_doubt = true;
        // A request that is retried after a lost reply collides with itself.
        let won = store.publish(&path, bytes.clone(), &self.lease.id)? || store.get(&path)? == Some(bytes.clone());
        if won {
            fail_point("committed")?;
            // Without its lease, this writer may have filled the place of a deleted commit.
            self.lease.check(store)?;
            if let Err(error) = self.shared.save_spare(commit, bytes) {
                tracing::warn!(%error, "the commit has no spare copy");
            }
        }
        let written = &mut *lock(&self.written);
        written.in_doubt = false;
        for path in commit.paths().filter(|_| won) {
            written.committed.extend(written.files.get(&path).into_iter().flatten().cloned());
            written.committed.insert(path);
        }
        Ok(won)
    }

    fn clean_up(&self) -> Result<()> {
        let written = lock(&self.written);
        if written.in_doubt {
            return Ok(());
        }
        let unused = written.files.keys().filter(|path| !written.committed.contains(*path));
        self.shared.store.delete_all(&unused.cloned().collect::<Vec<_>>())?;
        fail_point("releasing")?;
        self.lease.release(&self.shared.store)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // A panic here may come from a runtime that is shutting down, and would recur.
        if !std::thread::panicking()
            && let Err(error) = self.clean_up()
        {
            tracing::warn!(%error, "unused files are left for the next sweep");
        }
    }
}
