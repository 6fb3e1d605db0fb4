//! Listing the Bundles in a folder, and cleaning them up.

use std::{
    cmp::Reverse,
    collections::HashSet,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use cap_fs_ext::{DirExt, MetadataExt};
use cap_std::fs::Dir;

use crate::{
    Bundle, EffectState, Error, Manifest, Result, Timestamp, error::During, internal::folder, layout::MANIFEST,
};

/// One Bundle that [`Bundle::list`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Its folder.
    pub path: PathBuf,
    /// Its manifest, or why it has none to show: it is live, interrupted, damaged or newer.
    pub manifest: Result<Manifest>,
    /// The size of its files, without their holes. It is zero unless the Bundle is finished.
    pub bytes: u64,
}

impl Bundle {
    /// Lists the Bundles directly in `folder`: finished ones first, the newest on top.
    pub fn list(folder: impl AsRef<Path>) -> Result<Vec<Listed>> {
        let folder = folder.as_ref();
        let mut found = Vec::new();
        for entry in std::fs::read_dir(folder).during("listing", folder)? {
            let entry = entry.during("listing", folder)?;
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                continue;
            }
            let path = entry.path();
            let (manifest, bytes) = match Self::open(&path) {
                Ok(bundle) => {
                    let bytes = size(bundle.dir(), 0, &mut HashSet::new()).during("measuring", &path)?;
                    (Ok(bundle.manifest), bytes)
                }
                Err(Error::NotABundle { .. }) => continue,
                Err(cause) => (Err(cause), 0),
            };
            found.push(Listed { path, manifest, bytes });
        }
        found.sort_by_key(|listed| Reverse(listed.manifest.as_ref().ok().map(|manifest| manifest.finished_at)));
        Ok(found)
    }
}

/// A file's length without its holes.
fn taken(metadata: &cap_std::fs::Metadata) -> u64 {
    #[cfg(unix)]
    return metadata.len().min(cap_std::fs::MetadataExt::blocks(metadata).saturating_mul(512));
    #[cfg(not(unix))]
    metadata.len()
}

fn size(dir: &Dir, depth: usize, seen: &mut HashSet<u64>) -> io::Result<u64> {
    const DEEPEST: usize = 256;
    let mut bytes = 0u64;
    for entry in dir.entries()? {
        let name = entry?.file_name();
        let metadata = dir.symlink_metadata(&name)?;
        let more = if !metadata.is_dir() {
            if seen.insert(metadata.ino()) { taken(&metadata) } else { 0 }
        } else if depth < DEEPEST {
            match dir.open_dir_nofollow(&name).and_then(|below| size(&below, depth + 1, seen)) {
                // The kernel's own scratch folder in an overlay has mode 000.
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => 0,
                other => other?,
            }
        } else {
            0
        };
        bytes = bytes.saturating_add(more);
    }
    Ok(bytes)
}

/// Which finished Bundles to keep. Others (live, interrupted, damaged or newer) are never removed.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Retention {
    max_age: Option<Duration>,
    max_bytes: Option<u64>,
    remove_staged: bool,
}

impl Retention {
    /// Keeps everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Removes Bundles that finished longer ago than this.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = Some(age);
        self
    }

    /// Removes the oldest Bundles until the rest fit in this many bytes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Also removes Bundles with changes that were neither applied nor dropped, and interrupted
    /// Attempts, whose stage nobody has seen. They are kept otherwise.
    pub fn remove_staged(mut self) -> Self {
        self.remove_staged = true;
        self
    }

    /// Cleans up the Bundles directly in `folder`, and returns those that it removed.
    pub fn clean(self, folder: impl AsRef<Path>) -> Result<Vec<Listed>> {
        let listed = Bundle::list(folder)?;
        let mut total = listed.iter().fold(0u64, |total, listed| total.saturating_add(listed.bytes));
        let mut removed = Vec::new();
        for listed in listed.into_iter().rev() {
            let Ok(manifest) = &listed.manifest else {
                continue;
            };
            let age = Timestamp::now().duration_since(manifest.finished_at).unwrap_or_default();
            if self.max_age.is_none_or(|most| age <= most) && self.max_bytes.is_none_or(|most| total <= most) {
                continue;
            }
            let bundle = Bundle::open(&listed.path)?;
            if self.remove_staged || !may_hold_staged_work(&bundle) {
                remove(&bundle).during("removing", &listed.path)?;
                total = total.saturating_sub(listed.bytes);
                removed.push(listed);
            }
        }
        Ok(removed)
    }
}

fn may_hold_staged_work(bundle: &Bundle) -> bool {
    !bundle.outcome().is_terminal()
        || bundle.effects().map_or(true, |effects| effects.iter().any(|effect| effect.state == EffectState::Staged))
}

fn remove(bundle: &Bundle) -> io::Result<()> {
    // Unsealed first, so that a half-removed Bundle never passes for a whole one.
    bundle.dir().remove_file(MANIFEST)?;
    folder::clear(bundle.dir())?;
    std::fs::remove_dir(bundle.path())
}
