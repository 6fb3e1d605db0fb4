//! Keeping a Source's bytes in `originals`, and giving them back.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use arrow::array::RecordBatch;
use bundle::Digest;

use super::batch;
use super::encode::TableEncoder;
use super::error::{Error, Result};
use super::id::SourceId;
use super::manifest::Manifest;
use super::shared::Shared;
use super::table::Table;

pub(crate) const CHUNK: usize = 256 << 10;

/// Stores the bytes of `source` that start at `offset`.
pub(crate) fn pin(originals: &mut TableEncoder<'_>, source: SourceId, offset: u64, bytes: &[u8]) -> Result<()> {
    let id = source.to_string();
    for (chunk, offset) in bytes.chunks(CHUNK).zip((offset..).step_by(CHUNK)) {
        originals.row(source)?.text(&*id).count(offset).bytes(chunk);
    }
    Ok(())
}

/// A Source's chunks, by offset.
pub(crate) type Chunks = BTreeMap<u64, Vec<u8>>;

/// Reads pinned bytes. It fails at their end if they do not have the expected digest.
pub(crate) struct Pinned {
    source: SourceId,
    batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send>,
    /// Compaction can put a later chunk in an earlier file.
    ahead: Chunks,
    chunk: io::Cursor<Vec<u8>>,
    hasher: blake3::Hasher,
    digest: Option<Digest>,
    failure: Option<Error>,
}

impl Pinned {
    pub(crate) fn open(shared: &Shared, manifest: &Manifest, source: SourceId, digest: Option<Digest>) -> Result<Self> {
        let only = BTreeSet::from([source]);
        let batches = shared.read(Table::Originals, manifest.files(Table::Originals), Some(&only), None)?;
        let (ahead, chunk, hasher) = Default::default();
        Ok(Self { source, batches: Box::new(batches), ahead, chunk, hasher, digest, failure: None })
    }

    /// Reads chunks that [`chunks`](Self::chunks) fetched.
    pub(crate) fn of(source: SourceId, ahead: Chunks, digest: Option<Digest>) -> Self {
        let (chunk, hasher) = Default::default();
        Self { source, batches: Box::new(std::iter::empty()), ahead, chunk, hasher, digest, failure: None }
    }

    /// Fetches the bytes of several Sources in one pass, since small ones share their pages.
    /// It gives none if they come to more than `most`.
    pub(crate) fn chunks(
        shared: &Shared,
        manifest: &Manifest,
        sources: &BTreeSet<SourceId>,
        mut most: usize,
    ) -> Result<BTreeMap<SourceId, Chunks>> {
        let mut all = BTreeMap::<_, Chunks>::new();
        for batch in shared.read(Table::Originals, manifest.files(Table::Originals), Some(sources), None)? {
            for row in batch::rows(&batch?) {
                let (offset, chunk) = (row.count("byte_offset").unwrap_or_default(), row.bytes("chunk"));
                let Some(left) = most.checked_sub(chunk.len()) else { return Ok(BTreeMap::new()) };
                most = left;
                all.entry(row.parse("source_id")?).or_default().insert(offset, chunk.to_vec());
            }
        }
        Ok(all)
    }

    /// The error behind the `io::Error` that a reader of this was given.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    fn next_chunk(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(chunk) = self.ahead.remove(&self.hasher.count()) {
                self.hasher.update(&chunk);
                return Ok(chunk);
            }
            let Some(batch) = self.batches.next().transpose()? else { break };
            let chunk =
                |row: batch::Row<'_>| (row.count("byte_offset").unwrap_or_default(), row.bytes("chunk").to_vec());
            self.ahead.extend(batch::rows(&batch).map(chunk));
        }
        match Some(Digest::from_bytes(self.hasher.finalize().into())) == self.digest {
            true => Ok(Vec::new()),
            false => Err(Error::damaged(format!("the pinned Source {}", self.source), "it does not match its digest")),
        }
    }
}

impl Read for Pinned {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let chunk = self.next_chunk().inspect_err(|error| self.failure = Some(error.clone()));
            self.chunk = io::Cursor::new(chunk.map_err(io::Error::other)?);
        }
        self.chunk.read(buffer)
    }
}
