//! A Dataset's files as a cluster node sees them: read-only, and checked against their seals.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use crate::dataset::background::lock;
use crate::dataset::store::Store;
use crate::dataset::store::seal::name_hash;
use crate::dataset::store::verified::VerifiedFile;

const CACHED_SEALS: usize = 4096;

/// How a plan names a Dataset. It is no address: only a node that was given the Dataset knows it.
pub(super) fn url(store: &Store) -> String {
    format!("pchronicle://{}", name_hash(store.location.to_string().as_bytes()))
}

#[derive(Debug)]
pub(super) struct CheckedStore {
    pub(super) url: String,
    objects: Arc<dyn ObjectStore>,
    open: Mutex<HashMap<Path, Arc<VerifiedFile>>>,
}

/// Never `NotFound`, which a scan would take for an empty folder.
fn failed(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "pChronicle", source: source.into() }
}

fn refused<T>() -> Result<T> {
    Err(failed("a cluster only reads the files that a Snapshot names"))
}

impl CheckedStore {
    pub(super) fn new(store: &Store) -> Self {
        Self { url: url(store), objects: Arc::clone(&store.objects), open: Mutex::default() }
    }

    async fn open(&self, path: &Path) -> Result<Arc<VerifiedFile>> {
        if let Some(file) = lock(&self.open).get(path) {
            return Ok(Arc::clone(file));
        }
        let file = Arc::new(VerifiedFile::open(Arc::clone(&self.objects), path.clone()).await.map_err(failed)?);
        let mut open = lock(&self.open);
        if open.len() >= CACHED_SEALS {
            open.clear();
        }
        open.insert(path.clone(), Arc::clone(&file));
        Ok(file)
    }
}

#[async_trait]
impl ObjectStore for CheckedStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let file = self.open(path).await?;
        let size = file.seal().size();
        let range = match options.range {
            _ if options.head => 0..0,
            Some(range) => range.as_range(size).map_err(failed)?,
            None => 0..size,
        };
        let bytes = file.read_one(range.clone()).await.map_err(failed)?;
        let meta =
            ObjectMeta { location: path.clone(), last_modified: Default::default(), size, e_tag: None, version: None };
        let payload = GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed());
        Ok(GetResult { payload, meta, range, attributes: Default::default() })
    }

    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.open(path).await?.read(ranges).await.map_err(failed)
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        refused()
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        refused()
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        paths.map(|_| refused()).boxed()
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        stream::iter([refused()]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        refused()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        refused()
    }
}

impl fmt::Display for CheckedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}
