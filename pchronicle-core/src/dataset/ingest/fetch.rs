//! Getting an item's bytes in a state that it really had.

use std::io::{self, Read};

use bundle::Digest;

use crate::dataset::encode::TableEncoder;
use crate::dataset::error::{Error, Result};
use crate::dataset::id::SourceId;
use crate::dataset::pin::{CHUNK, pin};
use crate::dataset::progress::Meter;
use crate::dataset::source::{Source, SourceItem};

/// An item up to this size is read whole, and shares its files with others.
const SMALL: u64 = 4 << 20;

pub(super) enum Fetched<'a> {
    Whole(Vec<u8>, Digest, Steadiness),
    Stream(Box<dyn Read + Send + 'a>),
}

/// Whether the bytes that were read are a state that the item had.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Steadiness {
    /// Yes, and if there is a version, it vouches for them.
    Steady(Option<String>),
    /// They may be part old and part new.
    Torn,
}

pub(super) fn fetch<'a>(source: &'a dyn Source, item: &SourceItem) -> io::Result<Fetched<'a>> {
    let mut reader = source.open(item)?;
    if item.bytes.is_some_and(|bytes| bytes > SMALL) {
        return Ok(Fetched::Stream(reader));
    }
    let mut bytes = Vec::with_capacity(item.bytes.unwrap_or_default() as usize + 1);
    if (&mut reader).take(SMALL + 1).read_to_end(&mut bytes)? as u64 > SMALL {
        return Ok(Fetched::Stream(Box::new(io::Cursor::new(bytes).chain(reader))));
    }
    drop(reader);
    let digest = Digest::of(&bytes);
    let steadiness = steadiness(source, item, bytes.len() as u64, digest)?;
    Ok(Fetched::Whole(bytes, digest, steadiness))
}

/// Judges `bytes` bytes that were just read. A log that only grew meanwhile is steady: its start
/// is still the same.
pub(super) fn steadiness(source: &dyn Source, item: &SourceItem, bytes: u64, digest: Digest) -> io::Result<Steadiness> {
    if item.version.is_some() && source.version(item)? == item.version {
        return Ok(Steadiness::Steady(item.version.clone()));
    }
    let version = source.version(item)?;
    let mut reader = source.open(item)?;
    if Digest::of_reader((&mut reader).take(bytes))? != digest {
        return Ok(Steadiness::Torn);
    }
    let vouches = reader.read(&mut [0])? == 0 && source.version(item)? == version;
    Ok(Steadiness::Steady(version.filter(|_| vouches)))
}

/// Pins and hashes a large item while a parser reads it, so that both see the same bytes.
pub(super) struct Tee<'a> {
    reader: Box<dyn Read + Send + 'a>,
    source: SourceId,
    pub(super) originals: TableEncoder<'a>,
    pub(super) hasher: blake3::Hasher,
    chunk: io::Cursor<Vec<u8>>,
    ended: bool,
    meter: &'a Meter,
    /// A failure of the Dataset's, which must not pass for one of the Source's.
    pub(super) failure: Option<Error>,
}

impl<'a> Tee<'a> {
    pub(super) fn new(
        reader: Box<dyn Read + Send + 'a>,
        source: SourceId,
        originals: TableEncoder<'a>,
        meter: &'a Meter,
    ) -> Self {
        let (hasher, chunk) = Default::default();
        Self { reader, source, originals, hasher, chunk, ended: false, meter, failure: None }
    }

    fn keep(&mut self) -> Result<()> {
        let chunk = self.chunk.get_ref();
        pin(&mut self.originals, self.source, self.hasher.count(), chunk)?;
        self.hasher.update(chunk);
        self.meter.advance(chunk.len() as u64)
    }
}

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The first end is final, though a log may grow afterwards.
        if !self.ended && self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.chunk.set_position(0);
            self.chunk.get_mut().clear();
            self.ended = (&mut self.reader).take(CHUNK as u64).read_to_end(self.chunk.get_mut())? < CHUNK;
            self.keep().inspect_err(|error| self.failure = Some(error.clone())).map_err(io::Error::other)?;
        }
        self.chunk.read(buffer)
    }
}
