//! Git's index, by what it means. Even `git status` rewrites its bytes, to refresh the stat data.

use std::collections::HashMap;

use bundle::Digest;

use crate::{
    Result,
    contents::Contents,
    node::{Blob, Node},
};

/// The largest index that is read.
pub(crate) const LIMIT: u64 = 256 << 20;

/// An index without its stat data and caches.
#[derive(Debug, PartialEq)]
pub(crate) struct Index {
    /// Of every entry's path, mode, object and flags.
    pub(crate) meaning: Digest,
    /// The entries are those of a tree that git has stored, as after a commit or a checkout.
    pub(crate) is_stored: bool,
    pub(crate) paths: Vec<Vec<u8>>,
}

impl Index {
    /// Reads versions 2 to 4, of a SHA-1 or a SHA-256 repository.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        Self::parse_with(bytes, 20).or_else(|| Self::parse_with(bytes, 32))
    }

    fn parse_with(bytes: &[u8], hash: usize) -> Option<Self> {
        let number = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
        let mut rest = bytes.get(..bytes.len().checked_sub(hash)?)?.strip_prefix(b"DIRC")?;
        let version = number(&mut rest).filter(|version| (2..=4).contains(version))?;
        let (mut meaning, mut paths, mut path) = (blake3::Hasher::new(), Vec::new(), Vec::new());
        let mut budget = LIMIT as usize;
        for _ in 0..number(&mut rest)? {
            let length = rest.len();
            let fixed = rest.split_off(..42 + hash)?;
            meaning.update(&fixed[24..28]).update(&fixed[40..]);
            if fixed[40 + hash] & 0x40 != 0 {
                meaning.update(rest.split_off(..2)?);
            }
            let kept = if version == 4 { path.len().checked_sub(varint(&mut rest)?)? } else { 0 };
            path.truncate(kept);
            path.extend(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
            rest.split_off(..if version == 4 { 1 } else { 8 - (length - rest.len()) % 8 })?;
            budget = budget.checked_sub(path.len())?;
            meaning.update(&path).update(&[0]);
            paths.push(path.clone());
        }
        let mut is_stored = false;
        while !rest.is_empty() {
            let name = rest.split_off(..4)?;
            let size = number(&mut rest)?;
            let body = rest.split_off(..size)?;
            is_stored |= name == b"TREE" && body.first() == Some(&0) && body.get(1) != Some(&b'-');
            // An extension in lower case is part of the meaning, and the others are caches.
            if name[0].is_ascii_lowercase() {
                meaning.update(name).update(body);
            }
        }
        Some(Self { meaning: Digest::from_bytes(meaning.finalize().into()), is_stored, paths })
    }
}

fn varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(128)?;
    }
}

/// Compares stored indexes, and reads each only once.
#[derive(Debug, Default)]
pub(crate) struct Comparer(HashMap<Blob, Option<Digest>>);

impl Comparer {
    pub(crate) fn meaning(&mut self, node: Option<&Node>, contents: &Contents) -> Result<Option<Digest>> {
        let Some(blob) = node.and_then(Node::blob) else { return Ok(None) };
        if let Some(meaning) = self.0.get(&blob) {
            return Ok(*meaning);
        }
        let meaning = contents.read(blob, LIMIT)?.and_then(|bytes| Index::parse(&bytes)).map(|index| index.meaning);
        self.0.insert(blob, meaning);
        Ok(meaning)
    }

    pub(crate) fn agree(&mut self, one: Option<&Node>, other: Option<&Node>, contents: &Contents) -> Result<bool> {
        let meaning = self.meaning(one, contents)?;
        Ok(meaning.is_some() && meaning == self.meaning(other, contents)?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// A version 2 index of the one file `a`.
    fn index(stat: u8, object: u8) -> Vec<u8> {
        [
            &b"DIRC\0\0\0\x02\0\0\0\x01"[..],
            &[stat; 24],
            &[0, 0, 0x81, 0xa4],
            &[stat; 12],
            &[object; 20],
            b"\0\x01a\0",
            &[0; 20],
        ]
        .concat()
    }

    #[test]
    fn the_meaning_follows_the_entries_and_not_their_stat_data() {
        let [one, refreshed, staged] =
            [(1, 1), (2, 1), (1, 2)].map(|(stat, object)| Index::parse(&index(stat, object)).unwrap());
        assert_eq!(one.paths, [b"a"]);
        assert!(one == refreshed && one != staged);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_damaged_index_has_no_more_paths_than_bytes(
            edits in prop::collection::vec((4..96usize, prop_oneof![0..5u8, any::<u8>()]), 0..6),
            tail in prop::collection::vec(any::<u8>(), 0..40),
            length in 0..140usize,
        ) {
            let mut bytes = [index(1, 1), tail].concat();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(length);
            prop_assert!(Index::parse(&bytes).is_none_or(|index| index.paths.len() <= bytes.len() / 62));
        }
    }
}
