//! Checked reads of sealed files.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{
    GetOptions, GetRange, GetResultPayload, OBJECT_STORE_COALESCE_DEFAULT, ObjectStore, ObjectStoreExt,
};

use super::seal::{Seal, Tail};
use crate::dataset::error::{Error, Result};

/// Enough for the seal and footer of most files, in one request.
const TAIL_GUESS: u64 = 32 << 10;

/// A sealed file, every byte of which is checked before it is handed out.
pub(crate) struct VerifiedFile {
    store: Arc<dyn ObjectStore>,
    path: Path,
    seal: Seal,
    is_local: bool,
}

impl VerifiedFile {
    pub(crate) async fn open(store: Arc<dyn ObjectStore>, path: Path) -> Result<Self> {
        let failed = |error| Error::reading(path.as_ref(), error);
        let damaged = || Error::damaged(path.as_ref(), "its end does not match the hash in its name");
        let mut take = TAIL_GUESS;
        loop {
            let options = GetOptions::new().with_range(Some(GetRange::Suffix(take)));
            let response = match store.get_opts(&path, options).await {
                Ok(response) => response,
                Err(error) => return Err(diagnose(&*store, &path, 1, error).await),
            };
            let (size, is_local) = (response.meta.size, matches!(response.payload, GetResultPayload::File(..)));
            let end = response.bytes().await.map_err(failed)?;
            match Seal::read(path.as_ref(), size, &end) {
                Tail::Sealed(seal) => return Ok(Self { store, path, seal, is_local }),
                Tail::Longer(need) if need > take => take = need,
                _ => return Err(damaged()),
            }
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn seal(&self) -> &Seal {
        &self.seal
    }

    pub(crate) async fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let blocks: Vec<_> = ranges.iter().map(|range| self.seal.blocks(range)).collect();
        let mut wanted = blocks.clone();
        wanted.retain(|blocks| !blocks.is_empty());
        wanted.dedup();
        let read = match wanted.is_empty() {
            true => Ok(Vec::new()),
            false if self.is_local => self.store.get_ranges(&self.path, &wanted).await,
            false => {
                let fetch = |range| self.fetch_whole(range);
                object_store::coalesce_ranges(&wanted, fetch, OBJECT_STORE_COALESCE_DEFAULT).await
            }
        };
        let read = match read {
            Ok(read) => read,
            Err(error) => return Err(diagnose(&*self.store, &self.path, self.seal.size(), error).await),
        };
        let read: HashMap<_, _> = wanted.into_iter().zip(read).collect();
        let check = |(range, blocks)| {
            let bytes = read.get(&blocks).cloned().unwrap_or_default();
            self.seal.check(range, bytes).map_err(|offset| {
                let reason = format!("the block at byte {offset} does not match its checksum");
                Error::damaged(self.path.as_ref(), reason)
            })
        };
        ranges.iter().zip(blocks).map(check).collect()
    }

    /// A remote store's `get_ranges` panics if the file ends before one of the ranges begins.
    async fn fetch_whole(&self, range: Range<u64>) -> object_store::Result<Bytes> {
        let bytes = self.store.get_range(&self.path, range.clone()).await?;
        match bytes.len() as u64 == range.end - range.start {
            true => Ok(bytes),
            false => Err(object_store::Error::Generic { store: "Dataset", source: "the answer was too short".into() }),
        }
    }

    pub(crate) async fn read_one(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read(&[range]).await?.pop().unwrap_or_default())
    }
}

impl fmt::Debug for VerifiedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

/// Why a read failed. Stores refuse a range past the end of a file in ways of their own, so the size is asked.
async fn diagnose(store: &dyn ObjectStore, path: &Path, least_size: u64, error: object_store::Error) -> Error {
    match store.head(path).await {
        Ok(file) if file.size < least_size => Error::damaged(path, "it was cut short"),
        _ => Error::reading(path.as_ref(), error),
    }
}
