//! Works out which files the Attempt's commits change, whether or not they changed in the work tree.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::objects::{Id, Kind, Objects, hex, parse_id};
use crate::{ChangeKind, Result, path::Key, review::Sources};

/// How many bytes of paths are looked at, since a few small trees can stand for billions of files.
const PATH_BYTES: usize = 32 << 20;

/// The mode and the object of each name in a tree.
type Entries = BTreeMap<Vec<u8>, (Vec<u8>, Id)>;

/// What some commits do.
#[derive(Default)]
pub(super) struct Outcome {
    /// Each path with the first commit that adds it, or else the first that changes it.
    pub(super) files: BTreeMap<PathBuf, (ChangeKind, String)>,
    /// The commits that could not be read to the end.
    pub(super) unread: Vec<String>,
}

struct Reader<'a, 'b> {
    objects: Objects,
    sources: &'a mut Sources<'b>,
    path_bytes: usize,
    outcome: Outcome,
}

/// Reads the commits that the reflogs name, and the new ones that `tips` lead to, which need no reflog. What `fetched`
/// leads to is other people's work.
pub(super) fn read(
    git_folder: &Key,
    [logged, tips, fetched]: [Vec<Id>; 3],
    sources: &mut Sources<'_>,
) -> Result<Outcome> {
    if logged.is_empty() && tips.is_empty() {
        return Ok(Outcome::default());
    }
    let objects = Objects::open(git_folder, sources)?;
    let mut reader = Reader { objects, sources, path_bytes: PATH_BYTES, outcome: Outcome::default() };
    let mut seen = HashSet::new();
    // Going through all that a clone has brought takes long, and is needed only to tell it from the rest.
    let theirs: HashSet<&Id> = fetched.iter().collect();
    let tips: Vec<Id> = tips.into_iter().filter(|tip| !theirs.contains(tip)).collect();
    if !tips.is_empty() {
        reader.new_commits(fetched, &mut seen)?;
    }
    let mut commits = logged;
    commits.extend(reader.new_commits(tips, &mut seen)?.into_iter().rev());
    seen.clear();
    for commit in commits.into_iter().filter(|commit| seen.insert(commit.clone())) {
        if reader.compare(&commit)?.is_none() {
            reader.outcome.unread.push(hex(&commit));
        }
    }
    Ok(reader.outcome)
}

/// The objects that a commit's or a tag's header names after `field`.
fn named<'a>(object: &'a [u8], field: &'a [u8]) -> impl Iterator<Item = Id> + 'a {
    let header = object.split(|&byte| byte == b'\n').take_while(|line| !line.is_empty());
    header.filter_map(move |line| parse_id(line.strip_prefix(field)?))
}

impl Reader<'_, '_> {
    fn new_commits(&mut self, mut pending: Vec<Id>, seen: &mut HashSet<Id>) -> Result<Vec<Id>> {
        let mut found = Vec::new();
        while let Some(id) = pending.pop() {
            if !self.objects.is_new(&id, self.sources) || !seen.insert(id.clone()) {
                continue;
            }
            if let Some(commit) = self.objects.read(&id, Kind::Commit, self.sources)? {
                pending.extend(named(&commit, b"parent "));
                found.push(id);
            } else if let Some(tag) = self.objects.read(&id, Kind::Tag, self.sources)? {
                pending.extend(named(&tag, b"object "));
            }
        }
        Ok(found)
    }

    fn entries(&mut self, tree: Option<&Id>) -> Result<Option<Entries>> {
        /// Git knows the empty tree without having it.
        const EMPTY: [&str; 2] = [
            "4b825dc642cb6eb9a060e54bf8d69288fbee4904",
            "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321",
        ];
        let Some(id) = tree.filter(|id| !EMPTY.contains(&&*hex(id))) else { return Ok(Some(Entries::new())) };
        let parse = |mut rest: &[u8]| {
            let mut entries = Entries::new();
            while !rest.is_empty() {
                let mode = rest.split_off(..=rest.iter().position(|&byte| byte == b' ')?)?;
                let name = rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?;
                entries.insert(name.to_vec(), (mode.trim_ascii().to_vec(), rest.split_off(..=id.len())?[1..].to_vec()));
            }
            Some(entries)
        };
        Ok(self.objects.read(id, Kind::Tree, self.sources)?.and_then(|tree| parse(&tree)))
    }

    /// Notes the files in which a commit differs from all its parents. `None` if some of it cannot be read.
    fn compare(&mut self, id: &Id) -> Result<Option<()>> {
        let Some(commit) = self.objects.read(id, Kind::Commit, self.sources)? else { return Ok(None) };
        let mut trees = vec![named(&commit, b"tree ").next()];
        for parent in named(&commit, b"parent ") {
            let Some(parent) = self.objects.read(&parent, Kind::Commit, self.sources)? else { return Ok(None) };
            trees.push(named(&parent, b"tree ").next());
        }
        trees.resize(trees.len().max(2), None);
        let mut pending = vec![(Vec::new(), trees)];
        while let Some((folder, trees)) = pending.pop() {
            let sides = trees.iter().map(|tree| self.entries(tree.as_ref())).collect::<Result<Option<Vec<_>>>>()?;
            let Some(sides) = sides else { return Ok(None) };
            let (ours, parents) = (&sides[0], &sides[1..]);
            for name in ours.keys().chain(parents[0].keys()).collect::<BTreeSet<_>>() {
                if parents.iter().any(|parent| parent.get(name) == ours.get(name)) {
                    continue;
                }
                let path = [&folder[..], name].concat();
                let Some(left) = self.path_bytes.checked_sub(path.len() + 32 * sides.len()) else { return Ok(None) };
                self.path_bytes = left;
                let only = |trees: bool| -> Vec<Option<Id>> {
                    let entries = sides.iter().map(|side| side.get(name).filter(|(mode, _)| is_tree(mode) == trees));
                    entries.map(|entry| entry.map(|(_, id)| id.clone())).collect()
                };
                let (files, below) = (only(false), only(true));
                if below.iter().any(Option::is_some) {
                    pending.push(([&path[..], b"/"].concat(), below));
                }
                let kind = match (&files[0], files[1..].iter().any(Option::is_some)) {
                    (Some(_), false) => ChangeKind::Added,
                    (Some(_), true) => ChangeKind::Modified,
                    (None, true) => ChangeKind::Deleted,
                    (None, false) => continue,
                };
                let first =
                    self.outcome.files.entry(Path::new(OsStr::from_bytes(&path)).into()).or_insert((kind, hex(id)));
                if kind == ChangeKind::Added && first.0 != kind {
                    *first = (kind, hex(id));
                }
            }
        }
        Ok(Some(()))
    }
}

fn is_tree(mode: &[u8]) -> bool {
    matches!(mode, b"40000" | b"040000")
}
