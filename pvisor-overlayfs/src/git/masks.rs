//! Starts a layer with stand-ins for the files that hold secrets, and keeps git away from hidden files.
//!
//! A stand-in is no change until the Attempt writes to it. What is stored then has the secrets back, so an apply loses none.

use std::{io::Write, path::PathBuf};

use pvisor_core::driver::{Mask, StageRequest};
use serde::{Deserialize, Serialize};

use super::{
    exposure,
    index::{self, Layout},
    worktree::read,
};
use crate::{
    Error, Result,
    contents::Contents,
    error::During,
    history::State,
    node::{self, Blob, Meta, Nanos, Node, SECOND},
    path::{Key, RelPath},
    tree::{self, Tree},
};

/// The time of a stand-in that nothing has written to: early in 2001, which archives can store.
pub(super) const UNTOUCHED: Nanos = 1_000_000_000 * SECOND;
const LARGEST: u64 = 64 << 20;

/// What the Attempt sees in the place of some of the host's files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Masks {
    files: Vec<(Key, StandIn)>,
    /// Indexes, each with the tracked paths that git must take for unchanged.
    pub(super) skipped: Vec<(Key, Vec<RelPath>)>,
    /// The hidden and masked files that git tracked when the Attempt began.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) tracked: Vec<Key>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StandIn {
    Masked(Mask),
    /// An `info/exclude` that also names these paths.
    Excluding(Vec<RelPath>),
}

impl StandIn {
    fn apply(&self, original: &[u8]) -> Vec<u8> {
        match self {
            Self::Masked(mask) => mask.apply(original),
            Self::Excluding(paths) => [original, &patterns(paths)].concat(),
        }
    }

    fn restore(&self, original: &[u8], mut changed: Vec<u8>) -> Vec<u8> {
        match self {
            Self::Masked(mask) => mask.restore(original, &changed),
            Self::Excluding(paths) => {
                let ours = patterns(paths);
                if let Some(at) = changed.windows(ours.len()).position(|window| window == ours) {
                    let ends_line = at > 0 && changed[at - 1] != b'\n' && at + ours.len() < changed.len();
                    changed.drain(at + usize::from(ends_line)..at + ours.len());
                }
                changed
            }
        }
    }
}

fn patterns(paths: &[RelPath]) -> Vec<u8> {
    let mut text = b"\n# Hidden from this Run\n".to_vec();
    for path in paths {
        text.push(b'/');
        for &byte in path.bytes() {
            match byte {
                b'\n' | b'\r' => text.push(b'?'),
                b'\\' | b'*' | b'?' | b'[' | b' ' => text.extend([b'\\', byte]),
                _ => text.push(byte),
            }
        }
        text.push(b'\n');
    }
    text
}

impl Masks {
    pub(crate) fn new(request: &StageRequest) -> Result<Self> {
        let locate = |path: PathBuf| {
            let mut roots = request.roots.iter().enumerate();
            roots.find_map(|(root, folder)| Some(Key::new(root, RelPath::below(folder, &path)?)))
        };
        let masked =
            request.masked.iter().filter_map(|(path, mask)| Some((locate(path.clone())?, StandIn::Masked(*mask))));
        let mut masks = Self { files: masked.collect(), ..Self::default() };
        for (checkout, paths) in exposure::by_checkout(&request.roots, &request.concealed) {
            let name = |path: &PathBuf| RelPath::below(&checkout.top, path);
            let tracked = paths.iter().zip(exposure::tracked(&checkout, &paths)).filter(|(_, tracked)| *tracked);
            let tracked: Vec<RelPath> = tracked.filter_map(|(path, _)| name(path)).collect();
            masks.tracked.extend(tracked.iter().filter_map(|name| locate(checkout.top.join(name.as_path()))));
            if let Some(first) = tracked.first() {
                let bytes = read(&checkout.private, "index", index::LIMIT).unwrap_or_default();
                if Layout::of(&bytes, |_| {}).is_some_and(|layout| layout.is_split()) {
                    return Err(Error::SplitIndex { path: checkout.top.join(first.as_path()) });
                }
                masks.skipped.extend(locate(checkout.private.join("index")).map(|key| (key, tracked)));
            }
            let present: Vec<RelPath> = paths.iter().filter(|path| path.exists()).filter_map(name).collect();
            let exclude = locate(checkout.common.join("info/exclude")).filter(|_| !present.is_empty());
            masks.files.extend(exclude.map(|key| (key, StandIn::Excluding(present))));
        }
        Ok(masks)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.skipped.is_empty()
    }

    /// The files that would be lost if their stand-ins took their places. A reflog does without its logins.
    pub(super) fn secrets(&self) -> impl Iterator<Item = (&Key, Mask)> {
        self.files.iter().filter_map(|(key, stand_in)| match stand_in {
            StandIn::Masked(mask) if *mask != Mask::Logins => Some((key, *mask)),
            _ => None,
        })
    }

    fn at(&self, key: &Key) -> Option<&StandIn> {
        self.files.iter().find(|(masked, _)| masked == key).map(|(_, stand_in)| stand_in)
    }

    /// Puts the stand-ins of one root into its new layer, which has the changes of `state`.
    pub(crate) fn place(
        &self,
        root: usize,
        layer: &std::path::Path,
        host: &std::path::Path,
        state: &State,
    ) -> Result<()> {
        for (key, stand_in) in self.files.iter().filter(|(key, _)| key.root == root) {
            let (mut layer, mut host) = (Tree::open(layer)?, Tree::observe(host)?);
            let is_gone = |folder: Key| state.changes.get(&folder).is_some_and(|it| !node::is_folder(it.node.as_ref()));
            let is_staged = state.changes.contains_key(key);
            // What an Attempt wrote into an emptied file is its own.
            if key.ancestors().any(|it| it != *key && is_gone(it))
                || (is_staged && matches!(stand_in, StandIn::Masked(Mask::Empty)))
            {
                continue;
            }
            let source = if is_staged { &mut layer } else { &mut host };
            let (mode, mtime) = match source.stat(&key.path)? {
                Some(meta) if meta.is_file() => (meta.mode, if is_staged { meta.stamp.mtime } else { UNTOUCHED }),
                None if !is_staged && matches!(stand_in, StandIn::Excluding(_)) => (0o644, UNTOUCHED),
                _ => continue,
            };
            let contents = stand_in.apply(&source.read(&key.path, LARGEST)?.unwrap_or_default());
            put(&mut layer, &mut host, &key.path, &contents, mode, mtime)?;
        }
        Ok(())
    }

    /// Whether this is a stand-in as it was placed.
    pub(crate) fn is_untouched(&self, key: &Key, meta: &Meta) -> bool {
        meta.is_file() && meta.stamp.mtime == UNTOUCHED && self.at(key).is_some()
    }

    /// Stores a stand-in that was written to, with its secrets back. `None` if it is none.
    pub(crate) fn store(
        &self,
        (key, meta): (&Key, &Meta),
        [layer, host]: [&mut Tree; 2],
        state: &State,
        contents: &mut Contents,
    ) -> Result<Option<Node>> {
        let Some(stand_in) = self.at(key).filter(|_| meta.is_file()) else { return Ok(None) };
        let Some(changed) = layer.read(&key.path, LARGEST)? else { return Ok(None) };
        let earlier = match state.changes.get(key).and_then(|staged| staged.node.as_ref()?.blob()) {
            Some(blob) => contents.read(blob, LARGEST)?,
            None => host.read(&key.path, LARGEST)?,
        };
        let restored = stand_in.restore(&earlier.unwrap_or_default(), changed);
        Ok(Some(Node::file(contents.put_bytes(&restored)?, meta)))
    }
}

/// Writes a file of a layer, and makes the folders above it as the host has them.
pub(super) fn put(
    layer: &mut Tree,
    host: &mut Tree,
    path: &RelPath,
    bytes: &[u8],
    mode: u32,
    mtime: Nanos,
) -> Result<()> {
    let (mut folders, mut modes): (Vec<_>, _) =
        (std::iter::successors(path.parent(), RelPath::parent).collect(), Vec::new());
    while let Some(folder) = folders.pop() {
        if layer.stat(&folder)?.is_none() {
            let mode = host.stat(&folder)?.map_or(0o755, |meta| meta.mode);
            layer.create(&folder, &Node::Folder { mode })?;
            modes.push((folder, mode));
        }
    }
    layer.remove(path)?;
    if let Some(mut file) = layer.create(path, &Node::File { blob: Blob::of(&[]), mode, mtime })? {
        let written = file.write_all(bytes).and_then(|()| tree::finish_file(&file, mode, mtime));
        written.during("writing", || layer.at(path))?;
    }
    modes.iter().rev().try_for_each(|(folder, mode)| layer.set_folder_mode(folder, *mode))
}
