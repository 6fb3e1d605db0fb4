//! The seal that makes a Parquet file self-verifying.
//!
//! Parquet readers follow offsets, and ignore bytes between the data and the footer. The seal
//! sits there, with a checksum for each block of the data and the list of Sources whose rows the
//! file holds. The file's name carries the hash of the seal and the footer, so any range of the
//! file can be checked without reading the rest. `docs/dataset-format.md` gives the layout.

use std::ops::Range;

use bytes::Bytes;

use crate::dataset::id::SourceId;

const BLOCK: u64 = 32 << 10;
const SUM: usize = 16;
/// The data's length and the number of spans, just before the Parquet footer.
const LENGTHS: usize = 16;
/// The footer's length and `PAR1`.
const MAGIC: usize = 8;

/// Consecutive rows that came from one Source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) source: SourceId,
    pub(crate) rows: u64,
}

/// The part of a hash that goes into a file's name.
pub(crate) fn name_hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..2 * SUM].to_owned()
}

/// The hash that a stored file's name promises.
pub(crate) fn promised_hash(path: &str) -> &str {
    let last = path.rsplit('-').next().unwrap_or_default();
    last.split('.').next().unwrap_or_default()
}

fn number(bytes: &[u8]) -> u64 {
    let fold = |number, &byte| number << 8 | u64::from(byte);
    bytes.iter().rev().fold(0, fold)
}

/// Where the Parquet footer starts, counted from the end of the file.
fn footer_len(end: &[u8]) -> Option<usize> {
    let magic = end.last_chunk::<MAGIC>()?;
    Some(number(&magic[..4]) as usize + MAGIC)
}

/// Seals a finished Parquet file, and returns the hash for its name.
pub(crate) fn seal(file: &mut Vec<u8>, spans: &[Span]) -> String {
    let data_len = file.len() - footer_len(file).unwrap_or_default();
    let mut seal = Vec::new();
    for block in file[..data_len].chunks(BLOCK as usize) {
        seal.extend(&blake3::hash(block).as_bytes()[..SUM]);
    }
    for span in spans {
        seal.extend(span.source.number().to_le_bytes());
        seal.extend(span.rows.to_le_bytes());
    }
    seal.extend((data_len as u64).to_le_bytes());
    seal.extend((spans.len() as u64).to_le_bytes());
    file.reserve_exact(seal.len());
    file.splice(data_len..data_len, seal);
    name_hash(&file[data_len..])
}

/// The verified end of a sealed file.
#[derive(Debug)]
pub(crate) struct Seal {
    data_len: u64,
    span_count: usize,
    tail: Bytes,
}

/// What the last bytes of a file turned out to be.
pub(crate) enum Tail {
    Sealed(Seal),
    /// Read this many bytes from the end, and try again.
    Longer(u64),
    Damaged,
}

impl Seal {
    /// Checks `end`, the last bytes of a file of `size` bytes, against the hash in its name.
    pub(crate) fn read(path: &str, size: u64, end: &Bytes) -> Tail {
        let longer = |need: u64| match need <= size {
            true => Tail::Longer(need),
            false => Tail::Damaged,
        };
        let Some(need) = footer_len(end).map(|footer| footer + LENGTHS) else {
            return Tail::Damaged;
        };
        let Some(lengths) = end.len().checked_sub(need).map(|at| &end[at..]) else {
            return longer(need as u64);
        };
        let (data_len, span_count) = (number(&lengths[..8]), number(&lengths[8..16]));
        let Some(tail_len) = size.checked_sub(data_len) else {
            return Tail::Damaged;
        };
        let Some(at) = end.len().checked_sub(tail_len as usize) else {
            return longer(tail_len);
        };
        let sums = data_len.div_ceil(BLOCK);
        let seal_len = span_count.saturating_add(sums).saturating_mul(SUM as u64);
        if seal_len.saturating_add(need as u64) != tail_len || name_hash(&end[at..]) != promised_hash(path) {
            return Tail::Damaged;
        }
        Tail::Sealed(Self { data_len, span_count: span_count as usize, tail: Bytes::copy_from_slice(&end[at..]) })
    }

    pub(crate) fn size(&self) -> u64 {
        self.data_len + self.tail.len() as u64
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> + '_ {
        let start = self.data_len.div_ceil(BLOCK) as usize * SUM;
        let spans = self.tail[start..].chunks_exact(16).take(self.span_count);
        spans.map(|span| Span { source: SourceId::from_number(number(&span[..8])), rows: number(&span[8..]) })
    }

    /// The whole blocks of data that must be read to serve `range`. Empty if the tail has it all.
    pub(crate) fn blocks(&self, range: &Range<u64>) -> Range<u64> {
        if range.start >= self.data_len || range.is_empty() {
            return 0..0;
        }
        range.start / BLOCK * BLOCK..range.end.next_multiple_of(BLOCK).min(self.data_len)
    }

    /// Checks the bytes read for [`Self::blocks`], and cuts `range` out of them. An error is the
    /// offset of the first bad block.
    pub(crate) fn check(&self, range: &Range<u64>, read: Bytes) -> Result<Bytes, u64> {
        let blocks = self.blocks(range);
        if read.len() as u64 != blocks.end - blocks.start || range.end > self.size() {
            return Err(blocks.start + read.len() as u64);
        }
        for (block, index) in read.chunks(BLOCK as usize).zip(blocks.start / BLOCK..) {
            let sum = &self.tail[index as usize * SUM..][..SUM];
            if &blake3::hash(block).as_bytes()[..SUM] != sum {
                return Err(index * BLOCK);
            }
        }
        let in_tail = |offset: u64| offset.saturating_sub(self.data_len) as usize;
        let tail = self.tail.slice(in_tail(range.start)..in_tail(range.end));
        if blocks.is_empty() {
            return Ok(tail);
        }
        let in_read = |offset: u64| (offset.min(self.data_len) - blocks.start) as usize;
        let data = read.slice(in_read(range.start)..in_read(range.end));
        Ok(match tail.is_empty() {
            true => data,
            false => [data, tail].concat().into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn sealed(data_len: usize) -> (String, Bytes) {
        let mut file: Vec<u8> = (0..data_len).map(|at| (at % 251) as u8).collect();
        file.extend(b"footer\x06\0\0\0PAR1");
        let source = SourceId::from_number(7);
        let hash = seal(&mut file, &[Span { source, rows: 3 }]);
        (format!("data/runs-0-{hash}.parquet"), file.into())
    }

    fn read(path: &str, file: &Bytes, range: &Range<u64>) -> Option<Bytes> {
        let mut take = MAGIC;
        let seal = loop {
            match Seal::read(path, file.len() as u64, &file.slice(file.len() - take..)) {
                Tail::Sealed(seal) => break seal,
                Tail::Longer(need) => take = need as usize,
                Tail::Damaged => return None,
            }
        };
        let blocks = seal.blocks(range);
        let read = file.slice(blocks.start as usize..blocks.end as usize);
        seal.check(range, read).ok()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 128, ..Config::default() })]

        #[test]
        fn any_range_reads_back(data_len in 4..100_000usize, a: usize, b: usize) {
            let (path, file) = sealed(data_len);
            let (a, b) = (a % (file.len() + 1), b % (file.len() + 1));
            let (start, end) = (a.min(b), a.max(b));
            let got = read(&path, &file, &(start as u64..end as u64));
            prop_assert_eq!(got, Some(file.slice(start..end)));
        }

        #[test]
        fn any_flipped_bit_is_caught(data_len in prop_oneof![4..60usize, 4..100_000usize], at: usize, bit in 0..8u32) {
            let (path, file) = sealed(data_len);
            let (mut file, at) = (file.to_vec(), at % file.len());
            file[at] ^= 1u8 << bit;
            prop_assert_eq!(read(&path, &file.into(), &(at as u64..at as u64 + 1)), None);
        }
    }
}
