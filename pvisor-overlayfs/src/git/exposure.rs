//! Finds out whether git would show a hidden path, from its index or its history.

use std::{
    collections::{HashSet, VecDeque},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    index::{self, Layout},
    objects::{HostObjects, Id, Kind, parse_id},
    reftable::{self, Stack},
    worktree::{Checkout, read},
};
use crate::{contents::PACKED, path::RelPath};

/// How many commits are searched for a path. Its present contents are found however old they are.
const COMMITS: usize = 2000;

/// The files that make up the index. A split one has most entries in another.
fn indexes(checkout: &Checkout) -> Vec<Vec<u8>> {
    let names = std::fs::read_dir(&checkout.private).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let names = names.filter_map(|name| name.into_string().ok());
    let names = names.filter(|name| name == "index" || name.starts_with("sharedindex."));
    names.filter_map(|name| read(&checkout.private, &name, index::LIMIT)).collect()
}

pub(super) fn is_within(path: &[u8], above: &[u8]) -> bool {
    path.strip_prefix(above).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}

/// For each real path, whether the index has a file at or below it.
pub(super) fn tracked(checkout: &Checkout, paths: &[PathBuf]) -> Vec<bool> {
    let names: Vec<_> = paths.iter().map(|path| RelPath::below(&checkout.top, path)).collect();
    let mut tracked = vec![false; paths.len()];
    for bytes in indexes(checkout) {
        Layout::of(&bytes, |entry| {
            for (name, tracked) in names.iter().zip(&mut tracked) {
                *tracked |= name.as_ref().is_some_and(|name| is_within(entry.path, name.bytes()));
            }
        });
    }
    tracked
}

/// The work trees that hold any of `paths` and whose git folder is staged, each with those paths.
pub(super) fn by_checkout(roots: &[PathBuf], paths: &[PathBuf]) -> Vec<(Checkout, Vec<PathBuf>)> {
    let mut found: Vec<(Checkout, Vec<PathBuf>)> = Vec::new();
    for path in paths {
        // A hidden submodule has its history in the git folder of the repository around it.
        let nearest = path.ancestors().skip(1).find(|folder| folder.is_dir()).and_then(Checkout::around);
        let Some(checkout) = nearest.filter(|it| roots.iter().any(|root| it.common.starts_with(root))) else {
            continue;
        };
        match found.iter_mut().find(|(known, _)| known.top == checkout.top) {
            Some((_, paths)) => paths.push(path.clone()),
            None => found.push((checkout, vec![path.clone()])),
        }
    }
    found
}

/// Those of `paths` that git would show, each with its git folder.
pub(crate) fn shown(roots: &[PathBuf], paths: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
    let mut shown = Vec::new();
    for (checkout, paths) in by_checkout(roots, paths) {
        let (mut objects, mut found) = (HostObjects::open(&checkout.common), tracked(&checkout, &paths));
        for (path, found) in paths.iter().zip(&mut found) {
            *found = *found || has_contents(&checkout, &mut objects, path);
        }
        let names: Vec<_> = paths.iter().map(|path| RelPath::below(&checkout.top, path).unwrap_or_default()).collect();
        let (mut history, mut searched) = (History::of(&checkout), HashSet::new());
        while let Some(top) = found.contains(&false).then(|| history.next_tree(&mut objects)).flatten() {
            for (at, name) in names.iter().enumerate().filter(|(_, name)| !name.is_root()) {
                let step = |tree: Id, (depth, name)| {
                    let is_new = searched.insert((at, depth, tree.clone()));
                    entry(&is_new.then(|| objects.read(&tree, Kind::Tree))??, name, tree.len())
                };
                found[at] = found[at] || name.names().enumerate().try_fold(top.clone(), step).is_some();
            }
        }
        shown
            .extend(paths.into_iter().zip(found).filter(|(_, found)| *found).map(|it| (it.0, checkout.common.clone())));
    }
    shown
}

/// Those of `files` whose present contents git would show, each with its git folder.
pub(crate) fn stored(roots: &[PathBuf], files: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
    let mut stored = Vec::new();
    for (checkout, files) in by_checkout(roots, files) {
        let mut objects = HostObjects::open(&checkout.common);
        let found = files.into_iter().filter(|file| has_contents(&checkout, &mut objects, file));
        stored.extend(found.map(|file| (file, checkout.common.clone())));
    }
    stored
}

/// Whether git has what the file holds now, other than as a tracked file such as `.env.example`.
fn has_contents(checkout: &Checkout, objects: &mut HostObjects, file: &Path) -> bool {
    let contents = file.parent().zip(file.file_name()).and_then(|(folder, name)| read(folder, name.to_str()?, PACKED));
    let Some(contents) = contents.filter(|contents| !contents.trim_ascii().is_empty()) else { return false };
    let id =
        sha1_smol::Sha1::from([format!("blob {}\0", contents.len()).as_bytes(), &contents].concat()).digest().bytes();
    objects.has(&id)
        && !indexes(checkout).iter().any(|index| index.windows(id.len()).any(|window| window == id))
        && was_template(checkout, objects, file, &id).is_none()
}

/// `Some` if a file that is tracked beside `file` once had these contents, as when a template has changed since it was copied.
fn was_template(checkout: &Checkout, objects: &mut HostObjects, file: &Path, id: &[u8]) -> Option<()> {
    let folder = RelPath::below(&checkout.top, file)?.parent()?;
    let (mut history, mut searched) = (History::of(checkout), HashSet::new());
    loop {
        let top = history.next_tree(objects)?;
        let step = |tree: Id, name| entry(&objects.read(&tree, Kind::Tree)?, name, tree.len());
        let tree = folder.names().try_fold(top, step).filter(|tree| searched.insert(tree.clone()));
        let tree = tree.and_then(|tree| objects.read(&tree, Kind::Tree)).unwrap_or_default();
        let twins = entries(&tree, id.len()).filter(|(_, object)| *object == id);
        let twins: Vec<PathBuf> = twins.map(|(name, _)| file.with_file_name(OsStr::from_bytes(name))).collect();
        if !twins.is_empty() {
            return tracked(checkout, &twins).iter().all(|tracked| *tracked).then_some(());
        }
    }
}

/// A walk through the latest commits.
struct History {
    pending: VecDeque<Id>,
    seen: HashSet<Id>,
}

impl History {
    fn of(checkout: &Checkout) -> Self {
        Self { pending: tips(checkout), seen: HashSet::new() }
    }

    fn next_tree(&mut self, objects: &mut HostObjects) -> Option<Id> {
        loop {
            let id = self.pending.pop_front().filter(|_| self.seen.len() < COMMITS)?;
            let Some(commit) = self.seen.insert(id.clone()).then(|| objects.read(&id, Kind::Commit)).flatten() else {
                continue;
            };
            let header = commit.split(|&byte| byte == b'\n').take_while(|line| !line.is_empty());
            let named =
                |field: &'static [u8]| header.clone().filter_map(move |line| parse_id(line.strip_prefix(field)?));
            self.pending.extend(named(b"parent "));
            if let Some(tree) = named(b"tree ").next() {
                return Some(tree);
            }
        }
    }
}

/// The commits that HEAD, the refs and the stash name.
fn tips(checkout: &Checkout) -> VecDeque<Id> {
    let mut files = vec![read(&checkout.private, "HEAD", PACKED), read(&checkout.common, "logs/refs/stash", PACKED)];
    let mut folders = vec![checkout.common.join("refs")];
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(&folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => folders.push(entry.path()),
                _ => files.push(read(&folder, &entry.file_name().to_string_lossy(), PACKED)),
            }
        }
    }
    files.push(read(&checkout.common, "packed-refs", index::LIMIT));
    files.push(read(&checkout.private, "logs/HEAD", index::LIMIT));
    for folder in HashSet::from([&checkout.private, &checkout.common]).iter().map(|folder| folder.join("reftable")) {
        let (list, mut stack) = (read(&folder, reftable::LIST, PACKED).unwrap_or_default(), Stack::new());
        for name in String::from_utf8_lossy(&list).lines().filter(|name| !name.contains('/')) {
            read(&folder, name, reftable::LIMIT).and_then(|table| stack.add(&table));
        }
        files.extend(stack.refs.values().cloned().chain([stack.head_log()]).map(|text| Some(text.into_bytes())));
    }
    files.iter().flatten().flat_map(|file| file.split(|byte| b" \n^".contains(byte)).filter_map(parse_id)).collect()
}

/// The object that a tree has under `name`.
fn entry(tree: &[u8], name: &[u8], width: usize) -> Option<Id> {
    entries(tree, width).find(|(own, _)| *own == name).map(|(_, id)| id.to_vec())
}

/// The names in a tree, each with its object.
fn entries(mut tree: &[u8], width: usize) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        tree.split_off(..=tree.iter().position(|&byte| byte == b' ')?)?;
        let name = tree.split_off(..tree.iter().position(|&byte| byte == 0)?)?;
        Some((name, &tree.split_off(..=width)?[1..]))
    })
}
