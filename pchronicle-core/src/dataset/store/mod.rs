//! A Dataset's files, in a folder or an object store. Every method blocks.
//!
//! Writes to a folder go round `object_store`, whose local backend never syncs to disk.

pub(crate) mod document;
pub(crate) mod file;
pub(crate) mod lease;
pub(crate) mod location;
pub(crate) mod seal;
pub(crate) mod verified;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bundle::Timestamp;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};

use self::location::{Location, Place};
use super::background::wait;
use super::error::{Error, Result};

pub(crate) const DATA: &str = "data";
pub(crate) const LOG: &str = "log";
pub(crate) const LEASES: &str = "leases";
/// A copy of the latest commit. It is the only file that is ever replaced.
pub(crate) const SPARE: &str = "latest.json";
/// How many requests one operation keeps in flight.
pub(crate) const REQUESTS: usize = 16;

/// A place where a test may inject a failure or a crash. Without `fail/failpoints` it is nothing.
pub(crate) fn fail_point(name: &str) -> Result<()> {
    fail::fail_point!(name, |_| Err(Error::storage(name, "injected failure")));
    let _ = name;
    Ok(())
}

/// A file found by [`Store::list`].
pub(crate) struct Listed {
    pub(crate) path: String,
    /// By the object store's clock. Not read from a folder.
    pub(crate) modified: Option<Timestamp>,
}

#[derive(Debug)]
pub(crate) struct Store {
    pub(crate) location: Location,
    pub(crate) objects: Arc<dyn ObjectStore>,
}

impl Store {
    /// Opens the location. A folder must exist.
    pub(crate) fn new(location: &Location) -> Result<Self> {
        Ok(match &location.0 {
            Place::Objects { store, prefix, .. } => {
                Self { location: location.clone(), objects: location::under(store, prefix) }
            }
            Place::Folder(folder) => {
                let failed = |error| Error::storage(location, error);
                let folder = folder.canonicalize().map_err(failed)?;
                let objects = LocalFileSystem::new_with_prefix(&folder);
                let objects = objects.map_err(|error| Error::storage(location, error))?;
                Self { location: folder.into(), objects: Arc::new(objects) }
            }
        })
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        match &self.location.0 {
            Place::Folder(folder) => Some(folder),
            Place::Objects { .. } => None,
        }
    }

    fn local(&self, path: &str) -> Option<PathBuf> {
        self.folder().map(|folder| folder.join(path))
    }

    /// A file's absolute path or URL.
    pub(crate) fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.location)
    }

    fn failed<E>(&self, path: &str) -> impl Fn(E) -> Error
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        move |error| Error::storage(self.url(path), error)
    }

    pub(crate) fn get(&self, path: &str) -> Result<Option<Bytes>> {
        match self.local(path) {
            Some(file) => Ok(present(fs::read(file)).map_err(self.failed(path))?.map(Bytes::from)),
            None => wait(self.fetch(path)),
        }
    }

    async fn fetch(&self, path: &str) -> Result<Option<Bytes>> {
        match self.objects.get(&path.into()).await {
            Ok(response) => response.bytes().await.map(Some).map_err(self.failed(path)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(path)(error)),
        }
    }

    pub(crate) fn get_all(&self, paths: &[String]) -> Result<Vec<Option<Bytes>>> {
        if self.folder().is_some() {
            return paths.iter().map(|path| self.get(path)).collect();
        }
        let fetches = stream::iter(paths).map(|path| self.fetch(path));
        wait(fetches.buffered(REQUESTS).try_collect())
    }

    pub(crate) fn exists(&self, path: &str) -> Result<bool> {
        if let Some(file) = self.local(path) {
            return file.try_exists().map_err(self.failed(path));
        }
        match wait(self.objects.head(&path.into())) {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(self.failed(path)(error)),
        }
    }

    /// The files in one of the Dataset's folders, sorted by name.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let mut files = Vec::new();
        if let Some(local) = self.local(folder) {
            let entries = present(fs::read_dir(local)).map_err(self.failed(folder))?;
            for entry in entries.into_iter().flatten() {
                let name = entry.map_err(self.failed(folder))?.file_name();
                files.push(Listed { path: format!("{folder}/{}", name.display()), modified: None });
            }
        } else {
            let listed = self.objects.list(Some(&folder.into())).map_ok(|meta| Listed {
                path: meta.location.into(),
                modified: Some(std::time::SystemTime::from(meta.last_modified).into()),
            });
            files = wait(listed.try_collect()).map_err(self.failed(folder))?;
        }
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(files)
    }

    /// The names at the Dataset's top level.
    pub(crate) fn top_level(&self) -> Result<Vec<String>> {
        if self.folder().is_some() {
            return Ok(self.list(".")?.iter().map(|file| file.path[2..].to_owned()).collect());
        }
        let listed = wait(self.objects.list_with_delimiter(None)).map_err(self.failed(""))?;
        let files = listed.objects.into_iter().map(|meta| meta.location);
        Ok(files.chain(listed.common_prefixes).map(String::from).collect())
    }

    /// Writes a file that nothing refers to yet, so it need not appear at once.
    pub(crate) fn put(&self, path: &str, bytes: Bytes) -> Result<()> {
        match self.local(path) {
            Some(file) => write_synced(&file, &bytes).map_err(self.failed(path)),
            None => {
                let put = wait(self.objects.put(&path.into(), bytes.into()));
                put.map(drop).map_err(self.failed(path))
            }
        }
    }

    /// Makes the names in a folder durable.
    pub(crate) fn sync(&self, folder: &str) -> Result<()> {
        match self.local(folder) {
            Some(local) if cfg!(unix) => {
                File::open(local).and_then(|folder| folder.sync_all()).map_err(self.failed(folder))
            }
            _ => Ok(()),
        }
    }

    /// Waits for other processes on this machine to finish their commits, so that a slow commit is
    /// not overtaken for ever. It is a courtesy: a holder that hangs is not waited for long, and
    /// only [`publish`](Self::publish) decides.
    pub(crate) fn take_turn(&self) -> Option<Turn> {
        let log = File::open(self.local(LOG)?).ok()?;
        for _ in 0..10_000 {
            match log.try_lock() {
                Err(fs::TryLockError::WouldBlock) => std::thread::sleep(std::time::Duration::from_micros(500)),
                locked => return locked.ok().map(|()| Turn(log)),
            }
        }
        None
    }

    /// Makes a file appear whole and durably, unless the name is taken. Says whether it did.
    pub(crate) fn publish(&self, path: &str, bytes: Bytes, writer: &str) -> Result<bool> {
        let Some(folder) = self.folder() else {
            let name = path.into();
            return match wait(self.objects.put_opts(&name, bytes.into(), PutMode::Create.into())) {
                Ok(_) => Ok(true),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                Err(error) => Err(self.failed(path)(error)),
            };
        };
        // Named like any file of this writer, so that it is swept with them after a crash.
        let draft = folder.join(format!("{DATA}/draft-{writer}-0.json"));
        let linked = write_synced(&draft, &bytes).and_then(|()| {
            fail_point("commit-drafted").map_err(io::Error::other)?;
            fs::hard_link(&draft, folder.join(path))
        });
        fail_point("commit-linked")?;
        present(fs::remove_file(&draft)).map_err(self.failed(path))?;
        match linked {
            Ok(()) => self.sync(path.rsplit_once('/').unzip().0.unwrap_or(".")).map(|()| true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(self.failed(path)(error)),
        }
    }

    /// Replaces a file at once for its readers. It is not synced, so a power cut may undo it or leave it empty.
    pub(crate) fn replace(&self, path: &str, bytes: Bytes, writer: &str) -> Result<()> {
        let Some(folder) = self.folder() else { return self.put(path, bytes) };
        let draft = folder.join(format!("{DATA}/draft-{writer}-1.json"));
        let replaced = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, folder.join(path)));
        replaced.inspect_err(|_| drop(fs::remove_file(&draft))).map_err(self.failed(path))
    }

    pub(crate) fn delete(&self, path: &str) -> Result<()> {
        match self.local(path) {
            Some(file) => present(fs::remove_file(file)).map(drop).map_err(self.failed(path)),
            None => wait(self.remove(path)),
        }
    }

    async fn remove(&self, path: &str) -> Result<()> {
        match self.objects.delete(&path.into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed(path)(error)),
        }
    }

    /// Deletes files, in no particular order.
    pub(crate) fn delete_all(&self, paths: &[String]) -> Result<()> {
        if self.folder().is_some() {
            return paths.iter().try_for_each(|path| self.delete(path));
        }
        let deletes = stream::iter(paths).map(|path| self.remove(path));
        wait(deletes.buffer_unordered(REQUESTS).try_collect())
    }
}

pub(crate) struct Turn(File);

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing is not enough while a child that was forked meanwhile shares the descriptor.
        let _ = self.0.unlock();
    }
}

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_data()
}

/// Turns "not found" into `None`.
pub(crate) fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
