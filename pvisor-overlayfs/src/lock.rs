//! Locks on folders. They leave no file behind, and end with their process.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use crate::{Result, error::During};

#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    pub(crate) fn exclusive(folder: &Path) -> Result<Self> {
        Self::take(folder, File::lock)
    }

    pub(crate) fn shared(folder: &Path) -> Result<Self> {
        Self::take(folder, File::lock_shared)
    }

    /// Everyone locks in the same order, so nobody waits in a circle.
    pub(crate) fn all<'a>(folders: impl Iterator<Item = &'a PathBuf>) -> Result<Vec<Self>> {
        let folders: std::collections::BTreeSet<_> = folders.collect();
        folders.into_iter().map(|folder| Self::exclusive(folder)).collect()
    }

    fn take(folder: &Path, lock: fn(&File) -> io::Result<()>) -> Result<Self> {
        let file = File::open(folder).during("opening", || folder)?;
        loop {
            match lock(&file) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                locked => return locked.map(|()| Self(file)).during("locking", || folder),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child that is being spawned shares the descriptor for a moment.
        let _ = self.0.unlock();
    }
}
