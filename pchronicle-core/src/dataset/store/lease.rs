//! Leases tell a file that is about to be committed from one that a dead writer left behind.
//!
//! Each file's name carries the id of its writer, who holds `leases/<id>` while it works. In a
//! folder the lease is a locked file, so its holder is known to be alive or dead. In an object
//! store a writer counts as dead once it has written nothing for a while; since that can be
//! wrong, a writer checks that it still has its lease before and after each commit.

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::time::Duration;

use bytes::Bytes;

use super::{LEASES, Listed, Store, present, seal};
use crate::dataset::error::{Error, Result};

/// The id of the writer of a file under `data/`, if it is a file of ours.
pub(crate) fn writer_of(path: &str) -> Option<&str> {
    let mut parts = path.rsplit('-').skip(1);
    let is_id = |id: &&str| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    parts.next().filter(is_id).filter(|_| parts.next().is_some())
}

fn path(id: &str) -> String {
    format!("{LEASES}/{id}")
}

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) id: String,
    lock: Option<File>,
}

/// The other writers that hold a lease.
#[derive(Default)]
pub(crate) struct Others {
    pub(crate) alive: HashSet<String>,
    pub(crate) dead: Vec<Lease>,
}

impl Lease {
    pub(crate) fn acquire(store: &Store) -> Result<Self> {
        loop {
            let id = seal::name_hash(uuid::Uuid::now_v7().as_bytes())[..16].to_owned();
            let Some(local) = store.local(&path(&id)) else {
                store.put(&path(&id), Bytes::from_static(b"\n"))?;
                return Ok(Self { id, lock: None });
            };
            let create = || {
                // Copying tools and git leave out empty folders.
                std::fs::create_dir_all(local.with_file_name(""))?;
                let file = File::create_new(&local)?;
                file.lock().map(|()| file)
            };
            let lock = Some(create().map_err(store.failed(LEASES))?);
            // Before it was locked, a sweeper may have taken it for a dead writer's.
            if store.exists(&path(&id))? {
                return Ok(Self { id, lock });
            }
        }
    }

    /// Whether the holder is certain to have stopped once others think so.
    pub(crate) fn is_lock(&self) -> bool {
        self.lock.is_some()
    }

    pub(crate) fn check(&self, store: &Store) -> Result<()> {
        match self.is_lock() || store.exists(&path(&self.id))? {
            true => Ok(()),
            false => Err(Error::overtaken("this writer was idle for so long that its files were collected")),
        }
    }

    pub(crate) fn release(&self, store: &Store) -> Result<()> {
        store.delete(&path(&self.id))
    }

    /// Sorts the other writers into the living and the dead. `files` shows when each last wrote.
    pub(crate) fn others(&self, store: &Store, files: &[Listed], patience: Duration) -> Result<Others> {
        let leases = store.list(LEASES)?;
        let mut active = HashMap::new();
        let lease_ids = leases.iter().map(|lease| (lease.path.rsplit('/').next(), lease));
        for (id, file) in lease_ids.chain(files.iter().map(|file| (writer_of(&file.path), file))) {
            let latest = active.entry(id).or_default();
            *latest = file.modified.max(*latest);
        }
        // The store's own clock, so that this machine's does not matter.
        let now = active.get(&Some(&self.id)).copied().flatten();
        let mut others = Others::default();
        for lease in &leases {
            let id = lease.path[LEASES.len() + 1..].to_owned();
            if id == self.id {
                continue;
            }
            let (dead, lock) = match store.local(&lease.path) {
                Some(local) => {
                    let Some(file) = present(File::open(local)).map_err(store.failed(&lease.path))? else {
                        continue;
                    };
                    match file.try_lock() {
                        // It was released since it was listed.
                        Ok(()) if !store.exists(&lease.path)? => continue,
                        Ok(()) => (true, Some(file)),
                        Err(TryLockError::WouldBlock) => (false, None),
                        Err(TryLockError::Error(error)) => return Err(store.failed(&lease.path)(error)),
                    }
                }
                None => {
                    let idle = now
                        .zip(active[&Some(id.as_str())])
                        .map(|(now, last)| now.duration_since(last).unwrap_or_default());
                    (idle.is_some_and(|idle| idle >= patience), None)
                }
            };
            match dead {
                true => others.dead.push(Self { id, lock }),
                false => drop(others.alive.insert(id)),
            }
        }
        Ok(others)
    }
}
