//! Opening and creating a Dataset.

use std::fmt;
use std::fs::DirBuilder;
use std::path::Path;
use std::sync::Arc;

use bundle::Timestamp;
use serde::de::IgnoredAny;

use super::background;
use super::catalog::Catalog;
use super::error::{Error, Result};
use super::log::{self, Commit, SnapshotKind, Version};
use super::manifest::Manifest;
use super::shared::Shared;
use super::store::lease::Lease;
use super::store::location::{Location, Place};
use super::store::{DATA, LEASES, LOG, SPARE, Store, document};
use crate::format::Registry;

/// The file that makes a folder a Dataset, and gives its format version.
pub(crate) const MARKER: &str = "dataset.json";

/// A history of agent runs, in a folder or an object store.
///
/// Any number of handles, in any number of processes, may read and write one Dataset at once.
/// Clones are cheap, and share caches. The async methods need a tokio runtime with timers.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) shared: Arc<Shared>,
    pub(crate) formats: Registry,
}

impl Dataset {
    /// Opens a Dataset that exists. Nothing is written.
    pub async fn open(location: impl Into<Location>) -> Result<Self> {
        let location = location.into();
        background::run(move || {
            if let Some(folder) = folder(&location)?.filter(|folder| !folder.is_dir()) {
                let reason = if folder.exists() { "it is not a folder" } else { "it does not exist" };
                return Err(not_a_dataset(&location, reason));
            }
            let store = Store::new(&location)?;
            match is_marked(&store)? {
                true => Self::start(store),
                false => Err(not_a_dataset(&location, format!("it has no {MARKER}"))),
            }
        })
        .await
    }

    /// Opens a Dataset, or makes one where there is nothing yet. A new folder is private (0700).
    pub async fn open_or_create(location: impl Into<Location>) -> Result<Self> {
        let location = location.into();
        background::run(move || {
            if let Some(folder) = folder(&location)?.filter(|folder| !folder.is_dir()) {
                make_folder(folder).map_err(|error| match folder.exists() {
                    true => not_a_dataset(&location, "it is not a folder"),
                    false => Error::storage(&location, error),
                })?;
            }
            let store = Store::new(&location)?;
            if !is_marked(&store)? {
                create(&store)?;
            }
            Self::start(store)
        })
        .await
    }

    fn start(store: Store) -> Result<Self> {
        let shared = Arc::new(Shared::new(store));
        shared.head()?;
        Ok(Self { shared, formats: Registry::new() })
    }

    /// Sets the formats in which files are read, and runs are exported. Capture, Bundles and SQL
    /// need none.
    #[must_use]
    pub fn with_formats(mut self, formats: Registry) -> Self {
        self.formats = formats;
        self
    }

    /// Where the Dataset is. A folder is given as an absolute path without links.
    pub fn location(&self) -> &Location {
        &self.shared.store.location
    }

    pub(crate) fn registry(&self) -> Result<&Registry> {
        match self.formats.formats().next() {
            Some(_) => Ok(&self.formats),
            None => Err(Error::invalid("formats", "none is registered; pass some to `Dataset::with_formats`")),
        }
    }

    /// Runs blocking work on a background thread.
    pub(crate) async fn background<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let dataset = self.clone();
        background::run(move || work(&dataset)).await
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("location", self.location()).field("formats", &self.formats).finish()
    }
}

pub(crate) fn not_a_dataset(location: &Location, reason: impl ToString) -> Error {
    Error::NotADataset { location: location.to_string(), reason: reason.to_string() }
}

fn folder(location: &Location) -> Result<Option<&Path>> {
    match &location.0 {
        Place::Folder(folder) if folder.as_os_str().is_empty() => Err(not_a_dataset(location, "the path is empty")),
        Place::Folder(folder) if folder.to_string_lossy().contains("://") => {
            Err(not_a_dataset(location, "a URL is no folder; open it with `Location::s3` or `Location::object_store`"))
        }
        Place::Folder(folder) => Ok(Some(folder)),
        Place::Objects { .. } => Ok(None),
    }
}

fn make_folder(folder: &Path) -> std::io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

pub(crate) fn is_marked(store: &Store) -> Result<bool> {
    let Some(bytes) = store.get(MARKER)? else { return Ok(false) };
    // Someone's own `dataset.json`, among their trajectories, is no marker.
    if memchr::memmem::find(&bytes, document::FORMAT.as_bytes()).is_none() && store.list(LOG)?.is_empty() {
        return Ok(false);
    }
    document::decode::<IgnoredAny>(&store.url(MARKER), &bytes).map(|_| true)
}

fn is_ours(store: &Store, path: &str) -> bool {
    matches!(store.get(path), Ok(Some(bytes)) if document::decode::<IgnoredAny>(path, &bytes).is_ok())
}

/// Several processes may do this at once, and any of them may die halfway.
fn create(store: &Store) -> Result<()> {
    let ours = [DATA, LEASES, LOG];
    let mut foreign: Vec<_> = store.top_level()?.into_iter().filter(|name| !ours.contains(&name.as_str())).collect();
    foreign.retain(|name| name != "lost+found" && !(name == SPARE && is_ours(store, SPARE)));
    if foreign.is_empty() {
        let is_foreign =
            |path: &String| log::sequence_of(path).is_none() && super::store::lease::writer_of(path).is_none();
        let inside = store.list(DATA)?.into_iter().chain(store.list(LOG)?).map(|file| file.path);
        foreign.extend(inside.filter(is_foreign));
    }
    if let Some(name) = foreign.first() {
        return match is_marked(store)? {
            true => Ok(()),
            false => Err(not_a_dataset(&store.location, format!("it holds other files, such as {name}"))),
        };
    }
    for folder in store.folder().iter().flat_map(|root| ours.map(|name| root.join(name))) {
        make_folder(&folder).map_err(|error| Error::storage(folder.display(), error))?;
    }
    let lease = Lease::acquire(store)?;
    let now = Timestamp::now();
    let snapshot = Version {
        id: Catalog::empty().snapshot_id(),
        created_at: now,
        kind: SnapshotKind::Create,
        committed_at: now,
        tables: Manifest::empty(),
    };
    let (revisions, kept, labels) = Default::default();
    let first = Commit {
        sequence: 0,
        writer: lease.id.clone(),
        snapshot,
        checkpoint: None,
        revisions,
        kept,
        erasures: None,
        labels,
    };
    let first = document::encode(&first)?;
    if store.list(LOG)?.is_empty() && !store.exists(SPARE)? {
        store.publish(&log::path(0), first.clone(), &lease.id)?;
        if store.folder().is_none() && store.publish(&log::path(0), first, &lease.id)? {
            let reason = "the store ignores conditional writes, so two writers could lose a commit";
            store.delete(&log::path(0)).and_then(|()| lease.release(store))?;
            return Err(not_a_dataset(&store.location, reason));
        }
    }
    store.publish(MARKER, document::encode(&serde_json::Map::new())?, &lease.id)?;
    lease.release(store)
}
