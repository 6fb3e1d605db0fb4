//! Folding what git would ignore into a line.
//!
//! An agent must not be able to hide its work this way. So its own rules can only fold a new folder,
//! under that folder's name. A tracked file is never folded, and neither is an edit to a lone ignored
//! file such as `.env`.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    rc::Rc,
};

use ignore::{
    Match,
    gitignore::{Gitignore, GitignoreBuilder},
};
use serde::Serialize;

use super::{Sources, outline::Row};
use crate::{
    ChangeKind, Result,
    contents::PACKED,
    git::{self, index::Index, tracked::Tracked},
    history::Base,
    node,
    path::{Key, RelPath},
    printable,
    survey::Item,
};

const LISTED_CONFLICTS: usize = 10;

/// Changes that git would ignore, such as a build's output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Ignored {
    /// The ignored folder, with a `/` at its end, or the pattern that matches these files.
    pub name: String,
    /// How many paths are new or renamed.
    pub added: usize,
    /// How many have changed.
    pub modified: usize,
    /// How many are gone.
    pub deleted: usize,
    /// How many have a conflict, as when the host has run the same build. Up to ten are listed as changes instead.
    pub conflicts: usize,
    /// The size of the new and the changed files.
    pub bytes: u64,
}

/// One line.
impl fmt::Display for Ignored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable::text(&self.name))?;
        for (count, kind) in [(self.added, "added"), (self.modified, "modified"), (self.deleted, "deleted")] {
            if count > 0 {
                write!(f, "{count} {kind}, ")?;
            }
        }
        f.write_str(&super::text::size(self.bytes))?;
        if self.conflicts > 0 {
            write!(f, "  CONFLICT: the host has changed {} of them too", self.conflicts)?;
        }
        Ok(())
    }
}

/// The rules of the host, or those that the Attempt left.
struct Rules<'a> {
    staged: bool,
    /// For each folder, the rules in it and above it, the nearest first.
    files: HashMap<Key, Vec<Rc<(RelPath, Gitignore)>>>,
    /// Those from outside the workspace, each with the way from its folder to the workspace.
    outer: &'a [(RelPath, Gitignore)],
    /// For each folder, the outermost ignored one that holds it or is it.
    folders: HashMap<Key, Option<Key>>,
}

fn compile(text: &str) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in text.lines() {
        // Like git, pass over a pattern that makes no sense.
        let _ = builder.add_line(None, line.trim_start_matches('\u{feff}'));
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

impl<'a> Rules<'a> {
    fn new(staged: bool, outer: &'a [(RelPath, Gitignore)]) -> Self {
        Self { staged, outer, files: HashMap::new(), folders: HashMap::new() }
    }

    fn read(&self, key: &Key, limit: u64, sources: &mut Sources<'_>) -> Result<Vec<u8>> {
        let state = &sources.stage.state;
        let bytes = match state.changes.get(key) {
            Some(staged) if self.staged => sources.read(key, staged.node.as_ref(), limit)?,
            Some(_) => sources.read(key, state.base(key).node(), limit)?,
            None => sources.read_host(key, limit)?,
        };
        Ok(bytes.unwrap_or_default())
    }

    /// The pattern that ignores `key` itself.
    fn pattern(&mut self, key: &Key, is_folder: bool, sources: &mut Sources<'_>) -> Result<Option<String>> {
        let unknown: Vec<Key> = key.ancestors().take_while(|folder| !self.files.contains_key(folder)).collect();
        for folder in unknown.into_iter().rev() {
            let [exclude, own] =
                [".git/info/exclude", ".gitignore"].map(|name| self.read(&folder.join(name), PACKED, sources));
            let rules = compile(&String::from_utf8_lossy(&[exclude?, own?].join(&b'\n')));
            let own = (!rules.is_empty()).then(|| Rc::new((folder.path.clone(), rules)));
            let above = folder.parent().into_iter().flat_map(|parent| self.files[&parent].clone());
            let chain = own.into_iter().chain(above).collect();
            self.files.insert(folder, chain);
        }
        for (folder, rules) in key.parent().iter().flat_map(|parent| &self.files[parent]).map(|file| &**file) {
            match rules.matched(key.path.after(folder).unwrap_or_default(), is_folder) {
                Match::None => {}
                Match::Ignore(glob) => return Ok(Some(glob.original().to_owned())),
                Match::Whitelist(_) => return Ok(None),
            }
        }
        let outer = self.outer.iter().filter(|_| key.root == 0 && !key.path.is_root());
        let mut matches = outer.map(|(way, rules)| rules.matched(way.join(key.path.as_path()).as_path(), is_folder));
        Ok(matches
            .find(|found| !found.is_none())
            .filter(Match::is_ignore)
            .and_then(|found| Some(found.inner()?.original().to_owned())))
    }

    fn ignored_folder(&mut self, folder: Key, sources: &mut Sources<'_>) -> Result<Option<Key>> {
        let chain = std::iter::successors(Some(folder.clone()), Key::parent);
        let unknown: Vec<Key> = chain.take_while(|key| !self.folders.contains_key(key)).collect();
        for key in unknown.into_iter().rev() {
            let outer = key.parent().and_then(|parent| self.folders[&parent].clone());
            let ignored = if outer.is_some() { outer } else { self.pattern(&key, true, sources)?.map(|_| key.clone()) };
            self.folders.insert(key, ignored);
        }
        Ok(self.folders[&folder].clone())
    }

    fn is_ignored(&mut self, item: &Item, sources: &mut Sources<'_>) -> Result<bool> {
        let Some(parent) = item.key.parent() else { return Ok(false) };
        Ok(self.ignored_folder(parent, sources)?.is_some()
            || self.pattern(&item.key, node::is_folder(item.after.as_ref()), sources)?.is_some())
    }

    /// The name of the line that would stand for a change of `item`.
    fn group(&mut self, item: &Item, sources: &mut Sources<'_>) -> Result<Option<String>> {
        let is_folder = node::is_folder(item.after.as_ref().or(item.before()));
        let folder = if is_folder { item.key.clone() } else { item.key.parent().unwrap_or_else(|| item.key.clone()) };
        let staged = self.staged;
        let line_for = |folder: &Key, sources: &Sources<'_>| {
            let name = format!("{}/", printable::unicode(&sources.stage.setup.shown(folder)));
            (!staged || *sources.stage.state.base(folder) == Base::Absent).then_some(name)
        };
        match self.ignored_folder(folder, sources)? {
            Some(folder) => Ok(line_for(&folder, sources)),
            None if is_folder || item.base != Base::Absent => Ok(None),
            None if !self.staged => self.pattern(&item.key, false, sources),
            // A virtual environment or a cache ignores itself.
            None => match (self.pattern(&item.key, false, sources)?.as_deref(), item.key.parent()) {
                (Some("*"), Some(folder)) => Ok(line_for(&folder, sources)),
                _ => Ok(None),
            },
        }
    }
}

/// Takes the ignored changes out of `rows`, and sums them up.
pub(super) fn fold(rows: &mut Vec<Row<'_>>, sources: &mut Sources<'_>) -> Result<Vec<Ignored>> {
    let setup = &*sources.stage.setup;
    // A Bundle from elsewhere does not get to say what is folded away.
    let outer = setup.ignores.iter().filter(|_| !sources.stage.bundle.is_imported());
    let outer: Vec<_> = outer.map(|file| (file.workspace.clone(), compile(&file.patterns))).collect();
    let (mut hosts, mut staged) = (Rules::new(false, &outer), Rules::new(true, &outer));
    let mut groups: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for (at, row) in rows.iter().enumerate().filter(|(_, row)| row.item.flag.is_none()) {
        let name = match row.kind() {
            ChangeKind::Added => match staged.is_ignored(row.item, sources)? {
                true => hosts
                    .group(row.item, sources)?
                    .map_or_else(|| staged.group(row.item, sources), |name| Ok(Some(name)))?,
                false => None,
            },
            ChangeKind::Renamed if hosts.group(row.old(), sources)?.is_none() => None,
            _ => hosts.group(row.item, sources)?,
        };
        if let Some(name) = name {
            groups.entry(name).or_default().push(at);
        }
    }
    let mut tracked = HashSet::new();
    for rules in [&hosts, &staged].into_iter().filter(|_| !groups.is_empty()) {
        let (index, way) = match &setup.work_tree {
            Some(it) => (it.index.clone(), RelPath::below(it.top.as_path(), setup.root(0)).unwrap_or_default()),
            None => (Key::new(0, RelPath::default().join(".git/index")), RelPath::default()),
        };
        let bytes = rules.read(&index, git::index::LIMIT, sources)?;
        let beside = |name: &str| rules.read(&index.parent()?.join(name), git::index::LIMIT, sources).ok();
        let Some(found) = Index::parse(&bytes, beside) else { continue };
        let way = if way.is_root() { Vec::new() } else { [way.bytes(), b"/"].concat() };
        tracked.extend(found.paths.iter().filter_map(|path| Some(path.strip_prefix(&way[..])?.to_vec())));
    }
    let (mut folded, mut lines) = (vec![false; rows.len()], Vec::new());
    let mut on_host = Tracked::default();
    let mut is_tracked = |item: &Item| {
        let host = sources.hosts[item.key.root].as_ref().filter(|_| item.now.is_some());
        (item.key.root == 0 && git::index::holds(&tracked, item.key.path.bytes()))
            || host.is_some_and(|host| on_host.may_hold(&host.at(&item.key.path)))
    };
    for (name, mut members) in groups {
        members.retain(|&at| !is_tracked(rows[at].item) && !is_tracked(rows[at].old()));
        let conflicting = |at: &usize| rows[*at].conflict().is_some();
        if members.iter().filter(|at| conflicting(at)).count() <= LISTED_CONFLICTS {
            members.retain(|at| !conflicting(at));
        }
        // One file under its own name says more than a line about it.
        if members.len() < if name.ends_with('/') { 1 } else { 2 } {
            continue;
        }
        let mut line = Ignored { name, ..Ignored::default() };
        for at in members {
            folded[at] = true;
            line.conflicts += usize::from(rows[at].conflict().is_some());
            *match rows[at].kind() {
                ChangeKind::Added | ChangeKind::Renamed => &mut line.added,
                ChangeKind::Modified => &mut line.modified,
                ChangeKind::Deleted => &mut line.deleted,
            } += 1;
            let blob = rows[at].item.after.as_ref().and_then(node::Node::blob);
            line.bytes = line.bytes.saturating_add(blob.map_or(0, |blob| blob.size));
        }
        lines.push(line);
    }
    let mut folded = folded.into_iter();
    rows.retain(|_| folded.next() == Some(false));
    Ok(lines)
}
