//! Git's index, by what it means. Even `git status` rewrites its bytes, to refresh the stat data.

use std::{
    collections::{HashMap, HashSet},
    ffi::CStr,
};

use bundle::Digest;
use sha2::Digest as _;

use crate::{
    Result,
    contents::Contents,
    node::{Blob, Node},
    path::RelPath,
    tree::Tree,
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
    /// In a sparse index, one that ends with `/` stands for a whole folder.
    pub(crate) paths: Vec<Vec<u8>>,
    /// If it is split, the name of the file beside it that has the other entries.
    pub(crate) shared: Option<String>,
}

/// Whether a file is among an index's paths, or in a folder that one of them stands for.
pub(crate) fn holds(paths: &HashSet<Vec<u8>>, file: &[u8]) -> bool {
    paths.contains(file) || (0..file.len()).any(|at| file[at] == b'/' && paths.contains(&file[..=at]))
}

/// An entry without its stat data.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Meaning {
    path: Vec<u8>,
    /// Its flags, its mode and its object.
    pub(super) rest: Vec<u8>,
}

fn entries(bytes: &[u8]) -> Option<(Vec<Meaning>, Layout<'_>)> {
    let mut entries = Vec::new();
    let layout = Layout::of(bytes, |entry| {
        // The low twelve bits of the flags are the length of the name, which a split index may leave out.
        let (object, flags) = entry.fixed[40..].split_at(entry.fixed.len() - 42);
        let rest = [&[flags[0] & 0xf0], entry.extended, &entry.fixed[24..28], object].concat();
        entries.push(Meaning { path: entry.path.to_vec(), rest });
    })?;
    Some((entries, layout))
}

impl Index {
    /// Reads versions 2 to 4, of a SHA-1 or a SHA-256 repository. For a split index, `beside` reads a file of its folder.
    pub(crate) fn parse(bytes: &[u8], beside: impl FnOnce(&str) -> Option<Vec<u8>>) -> Option<Self> {
        let ((mut all, layout), mut meaning) = (entries(bytes)?, blake3::Hasher::new());
        let link = layout.extensions.iter().find(|(name, _)| *name == b"link");
        let link = link
            .and_then(|(_, body)| body.split_at_checked(layout.hash))
            .filter(|(id, _)| id.iter().any(|&byte| byte != 0));
        let shared = link.map(|(id, _)| format!("sharedindex.{}", super::objects::hex(id)));
        if let Some(((id, bitmaps), name)) = link.zip(shared.as_ref()) {
            all = super::split::join(entries(&beside(name)?)?.0, &all, bitmaps)?;
            // Git deletes a shared file that its index no longer needs, so two that need different ones never agree.
            meaning.update(id);
        }
        for entry in &all {
            meaning.update(&entry.rest).update(&entry.path).update(&[0]);
        }
        let mut is_stored = false;
        for (name, body) in layout.extensions {
            is_stored |= name == b"TREE" && body.first() == Some(&0) && body.get(1) != Some(&b'-');
            // An extension in lower case is part of the meaning, and the others are caches.
            if name[0].is_ascii_lowercase() && name != b"link" {
                meaning.update(name).update(body);
            }
        }
        let paths = all.into_iter().map(|entry| entry.path).collect();
        Some(Self { meaning: Digest::from_bytes(meaning.finalize().into()), is_stored, paths, shared })
    }

    /// Reads an index that belongs at `path` of the host's, where the rest of a split one is.
    pub(crate) fn parse_at(bytes: &[u8], host: &mut Tree, path: &RelPath) -> Option<Self> {
        Self::parse(bytes, |name| host.read(&path.parent()?.join(name), LIMIT).ok()?)
    }
}

/// In the first byte of an entry's flags: two more bytes of flags follow. In the first of those: `skip-worktree`.
const EXTENDED: u8 = 0x40;
const SKIP_WORKTREE: u8 = 0x40;

/// One entry as it is stored.
pub(crate) struct Entry<'a> {
    /// The stat data, the object and the flags.
    fixed: &'a [u8],
    /// The further flags, if it has any.
    extended: &'a [u8],
    /// The path, or in version 4 how it differs from the one before.
    name: &'a [u8],
    pub(crate) path: &'a [u8],
}

impl Entry<'_> {
    pub(crate) fn skips_worktree(&self) -> bool {
        self.extended.first().is_some_and(|flags| flags & SKIP_WORKTREE != 0)
    }

    /// The low 32 bits of the file's inode number, and of the seconds of its change time.
    pub(crate) fn inode_and_change_time(&self) -> [u32; 2] {
        [20, 0].map(|at| u32::from_be_bytes(std::array::from_fn(|byte| self.fixed[at + byte])))
    }
}

/// What an index has besides its entries.
pub(crate) struct Layout<'a> {
    version: usize,
    /// The length of an object's name.
    hash: usize,
    extensions: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Layout<'a> {
    /// Visits the entries, if the whole index is sound.
    pub(crate) fn of(bytes: &'a [u8], visit: impl FnMut(Entry<'_>)) -> Option<Self> {
        let hash = [20, 32].into_iter().find(|&hash| Self::walk(bytes, hash, |_| {}).is_some())?;
        Self::walk(bytes, hash, visit)
    }

    /// Whether most entries are in another file, as with `core.splitIndex`.
    pub(crate) fn is_split(&self) -> bool {
        self.extensions.iter().any(|(name, _)| *name == b"link")
    }

    fn walk(bytes: &'a [u8], hash: usize, mut visit: impl FnMut(Entry<'_>)) -> Option<Self> {
        let number = |rest: &mut &[u8]| Some(u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?) as usize);
        let mut rest = bytes.get(..bytes.len().checked_sub(hash)?)?.strip_prefix(b"DIRC")?;
        let version = number(&mut rest).filter(|version| (2..=4).contains(version))?;
        let (mut path, mut budget) = (Vec::new(), LIMIT as usize);
        for _ in 0..number(&mut rest)? {
            let length = rest.len();
            let fixed = rest.split_off(..42 + hash)?;
            let extended = rest.split_off(..if fixed[40 + hash] & EXTENDED == 0 { 0 } else { 2 })?;
            let from_name = rest;
            let kept = if version == 4 { path.len().checked_sub(varint(&mut rest)?)? } else { 0 };
            path.truncate(kept);
            path.extend(rest.split_off(..CStr::from_bytes_until_nul(rest).ok()?.count_bytes())?);
            let name = &from_name[..from_name.len() - rest.len()];
            rest.split_off(..padding(version, length - rest.len()))?;
            budget = budget.checked_sub(path.len())?;
            visit(Entry { fixed, extended, name, path: &path });
        }
        let mut extensions = Vec::new();
        while !rest.is_empty() {
            let (name, size) = (rest.split_off(..4)?, number(&mut rest)?);
            extensions.push((name, rest.split_off(..size)?));
        }
        Some(Self { version, hash, extensions })
    }
}

/// How many zeros end an entry of this length.
fn padding(version: usize, length: usize) -> usize {
    if version == 4 { 1 } else { 8 - length % 8 }
}

/// The same index, in which `skips` decides on each `skip-worktree` bit from the entry's path and its present bit.
pub(crate) fn with_skips(bytes: &[u8], skips: impl Fn(&[u8], bool) -> bool) -> Option<Vec<u8>> {
    let mut index = Vec::with_capacity(bytes.len() + bytes.len() / 16);
    index.extend(bytes.get(..12)?);
    let (version, mut is_extended) = (usize::from(index[7]), false);
    let layout = Layout::of(bytes, |entry| {
        let (start, mut more) = (index.len(), <[u8; 2]>::try_from(entry.extended).unwrap_or_default());
        more[0] = more[0] & !SKIP_WORKTREE | if skips(entry.path, entry.skips_worktree()) { SKIP_WORKTREE } else { 0 };
        index.extend(entry.fixed);
        let flags = index.len() - 2;
        index[flags] &= !EXTENDED;
        if more != [0; 2] {
            index[flags] |= EXTENDED;
            index.extend(more);
            is_extended = true;
        }
        index.extend(entry.name);
        index.resize(index.len() + padding(version, index.len() - start), 0);
    })?;
    if layout.version < 4 {
        index[7] = 2 + u8::from(is_extended);
    }
    // These caches hold offsets, or describe a work tree that the other side does not have.
    for (name, body) in
        layout.extensions.iter().filter(|(name, _)| !matches!(*name, b"EOIE" | b"IEOT" | b"FSMN" | b"UNTR"))
    {
        index.extend([name, &u32::try_from(body.len()).ok()?.to_be_bytes()[..], body].concat());
    }
    // Git before 2.40 does not take zeros for a checksum that was skipped.
    match layout.hash {
        20 => index.extend(sha1_smol::Sha1::from(&index).digest().bytes()),
        _ => index.extend(sha2::Sha256::digest(&index)),
    }
    Some(index)
}

pub(super) fn varint(rest: &mut &[u8]) -> Option<usize> {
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
    pub(crate) fn meaning(
        &mut self,
        node: Option<&Node>,
        contents: &Contents,
        host: &mut Tree,
        path: &RelPath,
    ) -> Result<Option<Digest>> {
        let Some(blob) = node.and_then(Node::blob) else { return Ok(None) };
        if let Some(meaning) = self.0.get(&blob) {
            return Ok(*meaning);
        }
        let meaning = contents
            .read(blob, LIMIT)?
            .and_then(|bytes| Index::parse_at(&bytes, host, path))
            .map(|index| index.meaning);
        self.0.insert(blob, meaning);
        Ok(meaning)
    }

    pub(crate) fn agree(
        &mut self,
        [one, other]: [Option<&Node>; 2],
        contents: &Contents,
        host: &mut Tree,
        path: &RelPath,
    ) -> Result<bool> {
        let meaning = self.meaning(one, contents, host, path)?;
        Ok(meaning.is_some() && meaning == self.meaning(other, contents, host, path)?)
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
            [(1, 1), (2, 1), (1, 2)].map(|(stat, object)| Index::parse(&index(stat, object), |_| None).unwrap());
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
            prop_assert!(Index::parse(&bytes, |_| None).is_none_or(|index| index.paths.len() <= bytes.len() / 62));
            let paths = |bytes: &[u8]| Index::parse(bytes, |_| None).map(|index| index.paths);
            prop_assert_eq!(with_skips(&bytes, |_, _| true).and_then(|marked| paths(&marked)), paths(&bytes));
        }
    }
}
