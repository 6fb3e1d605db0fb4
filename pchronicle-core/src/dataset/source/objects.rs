//! Objects in S3 or any other object store.

use std::collections::HashSet;
use std::io::{self, Read};

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::files::is_candidate;
use super::{Source, SourceItem};
use crate::dataset::background::wait;
use crate::dataset::log;
use crate::dataset::open::MARKER;
use crate::dataset::store::location::{Location, ODD_KEY_MARK, Place};

const PART: u64 = 8 << 20;

/// An object, or the trajectory files under a prefix, chosen by name as [`FileSource`](super::FileSource) does.
#[derive(Debug)]
pub struct ObjectSource(Location);

impl ObjectSource {
    /// The objects at `location`, which must be in an object store.
    pub fn new(location: Location) -> Self {
        Self(location)
    }

    fn parts(&self) -> io::Result<(&str, &dyn ObjectStore, &Path)> {
        match &self.0.0 {
            Place::Objects { url, store, prefix } => Ok((url, &**store, prefix)),
            Place::Folder(_) => Err(io::Error::other("it is a folder: read it with `Ingest::path`")),
        }
    }

    fn locate(&self, path: &str) -> io::Result<(&dyn ObjectStore, Path)> {
        let (url, store, _) = self.parts()?;
        let key = path.strip_prefix(url).ok_or(io::ErrorKind::NotFound)?;
        Ok((store, Path::parse(key).map_err(io::Error::other)?))
    }
}

fn version(object: &ObjectMeta) -> Option<String> {
    Some(format!("{:x}-{}", object.size, object.e_tag.as_ref()?.trim_matches('"')))
}

/// If `key` is named as a Dataset's commit is, that Dataset's prefix.
fn above_commit(key: &str) -> Option<&str> {
    let (folder, commit) = key.split_at_checked(key.len().checked_sub(log::path(0).len())?)?;
    log::sequence_of(commit).filter(|_| folder.is_empty() || folder.ends_with('/')).map(|_| folder)
}

impl Source for ObjectSource {
    fn name(&self) -> String {
        self.0.to_string()
    }

    fn list(&self) -> io::Result<Vec<SourceItem>> {
        let (url, store, prefix) = self.parts()?;
        let mut objects: Vec<ObjectMeta> = wait(store.list(Some(prefix)).try_collect())?;
        if objects.is_empty() && !prefix.as_ref().is_empty() {
            objects.push(wait(store.head(prefix))?);
        }
        let keys: HashSet<_> = objects.iter().map(|object| object.location.as_ref()).collect();
        let with_commits: HashSet<_> = keys.iter().filter_map(|key| above_commit(key)).collect();
        let datasets = with_commits.into_iter().filter(|folder| keys.contains(&*format!("{folder}{MARKER}")));
        let datasets: Vec<String> = datasets.map(str::to_owned).collect();
        objects.retain(|object| {
            let key = object.location.as_ref();
            object.location == *prefix
                || (is_candidate(key) && !datasets.iter().any(|dataset| key.starts_with(dataset)))
        });
        let item = |object: &ObjectMeta| SourceItem {
            path: format!("{url}/{}", object.location),
            version: version(object),
            bytes: Some(object.size),
        };
        Ok(objects.iter().map(item).collect())
    }

    fn open(&self, item: &SourceItem) -> io::Result<Box<dyn Read + Send + '_>> {
        let (store, key) = self.locate(&item.path)?;
        let response = wait(store.get(&key)).map_err(|error| match error {
            object_store::Error::NotFound { .. } if item.path.contains(ODD_KEY_MARK) => io::Error::other(format!(
                "where {ODD_KEY_MARK} stands, its key has an empty part, `.`, `..` or a control character; rename it"
            )),
            error => error.into(),
        })?;
        if response.meta.size <= PART {
            return Ok(Box::new(wait(response.bytes())?.reader()));
        }
        // A `PrefixStore` answers with the location that it passed on.
        let object = ObjectMeta { location: key, ..response.meta };
        Ok(Box::new(Download { store, object, offset: 0, part: Bytes::new() }))
    }

    fn version(&self, item: &SourceItem) -> io::Result<Option<String>> {
        let (store, key) = self.locate(&item.path)?;
        Ok(version(&wait(store.head(&key))?))
    }

    fn read_ahead(&self) -> usize {
        12
    }
}

/// Reads a large object in parts, since one request would time out while the parser works.
struct Download<'a> {
    store: &'a dyn ObjectStore,
    object: ObjectMeta,
    offset: u64,
    part: Bytes,
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() && self.offset < self.object.size {
            let range = self.offset..self.object.size.min(self.offset + PART);
            let response = wait(self.store.get_opts(&self.object.location, GetOptions::new().with_range(Some(range))))?;
            if version(&response.meta) != version(&self.object) {
                return Err(io::Error::other("it was replaced while it was read"));
            }
            self.part = wait(response.bytes())?;
            self.offset += self.part.len() as u64;
        }
        (&mut self.part).reader().read(buffer)
    }
}
