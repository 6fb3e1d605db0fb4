//! Telling renames from contents. To a layer, a rename is a deletion and an addition.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ffi::OsStr,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use crate::{
    Result,
    contents::{self, Contents, PACKED},
    git::Place,
    history::Base,
    node::{Blob, Node},
    path::Bytes,
    record::Setup,
    survey::Item,
};

/// Files are compared line by line only in groups that make no more pairs than this.
pub(crate) const PAIRS: usize = 20_000;
/// Nor are more files than this read for one group.
pub(crate) const FILES: usize = 1_000;

#[derive(PartialEq, Eq, Hash)]
pub(crate) enum Identity<'a> {
    File(Blob),
    Link(&'a Bytes),
}

pub(crate) fn identity(node: Option<&Node>) -> Option<Identity<'_>> {
    match node? {
        Node::File { blob, .. } => Some(Identity::File(*blob)),
        Node::Link { target } => Some(Identity::Link(target)),
        _ => None,
    }
}

struct Matcher<'a> {
    items: &'a [Item],
    gone: Vec<usize>,
    come: Vec<usize>,
    pairs: BTreeMap<usize, usize>,
}

/// For each item that is the new place of a renamed file, the item that is its old place.
pub(crate) fn find(setup: &Setup, items: &[Item], contents: &Contents) -> Result<BTreeMap<usize, usize>> {
    let select = |wanted: fn(&Item) -> bool| -> Vec<usize> {
        let fits = |item: &Item| wanted(item) && item.flag.is_none() && Place::of(setup, &item.key).is_none();
        (0..items.len()).filter(|&at| fits(&items[at])).collect()
    };
    let gone = select(|item| item.after.is_none() && identity(item.base.node()).is_some());
    if gone.is_empty() {
        return Ok(BTreeMap::new());
    }
    let come = select(|item| item.base == Base::Absent && identity(item.after.as_ref()).is_some());
    let mut matcher = Matcher { items, gone, come, pairs: BTreeMap::new() };
    matcher.equal(|item, node| Some((item.key.root, identity(node)?, item.key.path.name())));
    // All empty files are equal, so one counts as moved only if it kept its name.
    matcher.equal(|item, node| {
        Some((item.key.root, identity(node).filter(|_| node.and_then(Node::blob).is_none_or(|blob| blob.size > 0))?))
    });
    matcher.similar(contents, |item| item.key.path.name())?;
    matcher.similar(contents, |_| OsStr::new(""))?;
    Ok(matcher.pairs)
}

impl<'a> Matcher<'a> {
    fn equal<K: Hash + Eq>(&mut self, key: impl Fn(&'a Item, Option<&'a Node>) -> Option<K>) {
        let items = self.items;
        let mut waiting: HashMap<K, VecDeque<usize>> = HashMap::new();
        for &old in &self.gone {
            if let Some(key) = key(&items[old], items[old].base.node()) {
                waiting.entry(key).or_default().push_back(old);
            }
        }
        for &new in &self.come {
            let old = key(&items[new], items[new].after.as_ref()).and_then(|key| waiting.get_mut(&key)?.pop_front());
            self.pairs.extend(old.map(|old| (new, old)));
        }
        self.strike_off();
    }

    /// Within each group, pairs text files that have half of their bytes in common lines.
    fn similar(&mut self, contents: &Contents, group: impl Fn(&'a Item) -> &'a OsStr) -> Result<()> {
        let items = self.items;
        let mut groups: BTreeMap<_, [Vec<usize>; 2]> = BTreeMap::new();
        for (side, members) in [&self.gone, &self.come].into_iter().enumerate() {
            for &at in members {
                groups.entry((items[at].key.root, group(&items[at]))).or_default()[side].push(at);
            }
        }
        for [gone, come] in groups.into_values() {
            if !(1..=PAIRS).contains(&(gone.len() * come.len())) || gone.len() + come.len() > FILES {
                continue;
            }
            let old = gone.iter().map(|&at| lines(items[at].base.node(), contents)).collect::<Result<Vec<_>>>()?;
            let mut scores = Vec::new();
            for &new in &come {
                let lines = lines(items[new].after.as_ref(), contents)?;
                scores.extend(
                    gone.iter()
                        .zip(&old)
                        .map(|(&at, old)| (similarity(old, &lines), new, at))
                        .filter(|pair| pair.0 >= 50),
                );
            }
            scores.sort_by_key(|&(score, ..)| std::cmp::Reverse(score));
            let mut taken = std::collections::HashSet::new();
            for (_, new, old) in scores {
                if !self.pairs.contains_key(&new) && taken.insert(old) {
                    self.pairs.insert(new, old);
                }
            }
        }
        self.strike_off();
        Ok(())
    }

    fn strike_off(&mut self) {
        let taken: std::collections::HashSet<usize> = self.pairs.values().copied().collect();
        self.gone.retain(|old| !taken.contains(old));
        self.come.retain(|new| !self.pairs.contains_key(new));
    }
}

/// The hash and the length of each line of a text file, sorted.
pub(crate) fn lines(node: Option<&Node>, contents: &Contents) -> Result<Vec<(u64, usize)>> {
    let bytes = node.and_then(Node::blob).map(|blob| contents.read(blob, PACKED)).transpose()?.flatten();
    let bytes = bytes.filter(|bytes| contents::is_text(bytes)).unwrap_or_default();
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut lines: Vec<_> =
        bytes.split_inclusive(|&byte| byte == b'\n').map(|line| (hasher.hash_one(line), line.len())).collect();
    lines.sort_unstable();
    Ok(lines)
}

/// The percentage of the larger file that lies in common lines.
pub(crate) fn similarity(one: &[(u64, usize)], other: &[(u64, usize)]) -> usize {
    common(one, other) * 100 / size(one).max(size(other)).max(1)
}

pub(crate) fn size(lines: &[(u64, usize)]) -> usize {
    lines.iter().map(|line| line.1).sum()
}

/// The bytes in common lines.
pub(crate) fn common(one: &[(u64, usize)], other: &[(u64, usize)]) -> usize {
    let (mut rest, mut common) = (other.iter().peekable(), 0);
    for line in one {
        while rest.next_if(|next| *next < line).is_some() {}
        common += rest.next_if_eq(&line).map_or(0, |line| line.1);
    }
    common
}
