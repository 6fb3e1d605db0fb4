//! A repository's changes as commits and refs, read from its refs and reflogs.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    ffi::OsStr,
    fmt,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use pvisor_core::driver::git_setting;
use serde::Serialize;

use super::{
    commits,
    objects::{Id, parse_id},
    reftable::{self, Stack},
    worktree::Checkout,
};
use crate::{
    ChangeKind, Result,
    contents::TEXT_LIMIT,
    node::Node,
    path::Key,
    printable,
    review::{Outline, Sources, serialize_path},
    survey::Item,
};

/// What the Attempt did to one git repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Repository {
    /// Its git folder.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// The commits that its reflogs have gained, oldest first.
    pub commits: Vec<Commit>,
    /// What the Attempt's commits do beyond the review's changes, such as adding a file that the workspace had already.
    pub committed: Vec<Committed>,
    /// The commits whose files could not all be read, so that `committed` may lack some.
    pub unread: Vec<String>,
    /// The refs that point somewhere else.
    pub refs: Vec<RefChange>,
    /// Whether refs changed in a form that could not be read, so that `refs` and `commits` may lack some.
    pub refs_unread: bool,
    /// Whether the entries of an index changed.
    pub index: bool,
    /// How many of git's own files and folders this stands for.
    pub files: usize,
    /// Whether the whole repository is deleted.
    pub deleted: bool,
}

/// A commit, as the reflog has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Commit {
    /// Its object name.
    pub id: String,
    /// The first line of its message.
    pub subject: String,
}

/// A file that a commit adds, modifies or deletes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Committed {
    /// Relative in the workspace, and absolute elsewhere.
    #[serde(serialize_with = "serialize_path")]
    pub path: PathBuf,
    /// What the commit does to it. A file that one commit adds counts as added, whatever the others do.
    pub kind: ChangeKind,
    /// The commit's object name.
    pub commit: String,
}

/// One line.
impl fmt::Display for Committed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} in commit {}", printable::path(&self.path), self.kind, short(&self.commit))
    }
}

/// A ref that was made, moved or deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RefChange {
    /// Such as `HEAD` or `refs/heads/main`.
    pub name: String,
    /// The object or the other ref that it named.
    pub old: Option<String>,
    /// What it names now.
    pub new: Option<String>,
}

type Refs = BTreeMap<String, String>;

impl Repository {
    pub(crate) fn of(top: &Key, outline: &Outline<'_>, sources: &mut Sources<'_>) -> Result<Self> {
        let items = &outline.repositories[top];
        // For the repository itself and for each submodule: the commits in its reflog, its own tips, and fetched ones.
        let mut starts = BTreeMap::<String, [Vec<Id>; 3]>::new();
        let (mut loose, mut packed, mut stacked) = (BTreeMap::new(), None, Vec::new());
        let (mut commits, mut index, mut is_repacked) = (Vec::<Commit>::new(), false, false);
        let storage = config(top, sources)?.and_then(|config| git_setting(&config, "extensions", "refstorage"));
        let mut refs_unread = storage.is_some_and(|storage| !matches!(&storage[..], b"files" | b"reftable"));
        for item in items {
            let name = item.key.path.after(&top.path).unwrap_or_default().to_string_lossy().into_owned();
            let names: Vec<&str> = name.split('/').collect();
            // The name of a submodule can have slashes.
            let is_own =
                |at: &usize| ["HEAD", "index", "logs", "packed-refs", "refs", "reftable"].contains(&names[*at]);
            let own = match names[0] {
                "worktrees" => names.get(2..).unwrap_or_default(),
                "modules" => (2..names.len()).find(is_own).map_or(&[][..], |at| &names[at..]),
                _ => &names,
            };
            index |= own == ["index"];
            if !matches!(own, ["HEAD" | "packed-refs"] | ["refs", ..] | ["logs", "HEAD"] | ["reftable", reftable::LIST])
            {
                continue;
            }
            let mut sides = [None, None];
            for (side, node) in sides.iter_mut().zip([item.before(), item.after.as_ref()]) {
                *side = sources.read(&item.key, node, TEXT_LIMIT)?.map(|it| String::from_utf8_lossy(&it).into_owned());
                refs_unread |= side.is_none() && node.and_then(Node::blob).is_some();
            }
            let module = if names[0] == "modules" { names[..names.len() - own.len()].join("/") } else { String::new() };
            let [logged, tips, fetched] = starts.entry(module).or_default();
            let mut moved_to = |name: &str, id: &str| match name.split('/').nth(1) {
                Some("remotes") => fetched.extend(parse_id(id.as_bytes())),
                Some("notes" | "stash") => {}
                _ => tips.extend(parse_id(id.as_bytes())),
            };
            if let ["reftable", _] = own {
                let (Some(old), Some(new)) = (stack(item, &sides, 0, sources)?, stack(item, &sides, 1, sources)?)
                else {
                    refs_unread = true;
                    continue;
                };
                let prefix: String = names[..names.len() - own.len()].iter().flat_map(|name| [*name, "/"]).collect();
                for name in old.refs.keys().chain(new.refs.keys()).collect::<BTreeSet<_>>() {
                    let [old, new] = [&old, &new].map(|side| side.refs.get(name).cloned());
                    // `ORIG_HEAD` and its like are notes of git's own.
                    if old != new && (name == "HEAD" || name.starts_with("refs/")) {
                        new.iter().for_each(|id| moved_to(name, id));
                        stacked.push(RefChange { name: format!("{prefix}{name}"), old, new });
                    }
                }
                let gained = gained([old, new].map(|side| Some(side.head_log())));
                logged.extend(gained.iter().filter_map(|commit| parse_id(commit.id.as_bytes())));
                commits.extend(gained);
                continue;
            }
            if let ["packed-refs"] = own {
                let [before, after] = sides.each_ref().map(|side| unpack(side.as_deref().unwrap_or_default()));
                let moved = after.iter().filter(|(name, id)| before.get(*name) != Some(id));
                let branches = moved.filter(|(name, _)| matches!(name.split('/').nth(1), Some("heads" | "remotes")));
                branches.for_each(|(name, id)| moved_to(name, id));
            } else {
                sides[1].iter().for_each(|text| moved_to(&own.join("/"), text.trim()));
            }
            match own {
                ["logs", _] => {
                    let gained = gained(sides);
                    logged.extend(gained.iter().filter_map(|commit| parse_id(commit.id.as_bytes())));
                    commits.extend(gained);
                }
                ["packed-refs"] => {
                    let prefix = name.strip_suffix("packed-refs").unwrap_or_default();
                    for (all, side) in packed.get_or_insert_with(<[Refs; 2]>::default).iter_mut().zip(sides) {
                        all.extend(
                            unpack(&side.unwrap_or_default()).into_iter().map(|(it, id)| (format!("{prefix}{it}"), id)),
                        );
                    }
                    is_repacked |= prefix.is_empty();
                }
                _ => drop(loose.insert(name, sides.map(|side| side.map(|text| target(&text))))),
            }
        }
        let mut on_host = |name: &str| -> Result<Option<String>> {
            let Some(path) = crate::path::RelPath::parse(name.as_bytes()) else { return Ok(None) };
            Ok(sources
                .read_host(&top.join(path.as_path()), TEXT_LIMIT)?
                .map(|bytes| String::from_utf8_lossy(&bytes).into()))
        };
        let mut packed = packed.unwrap_or_default();
        if !is_repacked {
            let refs = unpack(&on_host("packed-refs")?.unwrap_or_default());
            packed.iter_mut().for_each(|side| side.extend(refs.clone()));
        }
        let repacked = packed.iter().flat_map(Refs::keys).filter(|name| packed[0].get(*name) != packed[1].get(*name));
        let mut refs = stacked;
        for name in loose.keys().chain(repacked).collect::<BTreeSet<_>>() {
            // A loose ref that the Attempt left alone hides the packed one on both sides.
            if !loose.contains_key(name) && on_host(name)?.is_some() {
                continue;
            }
            let [old, new] = [0, 1].map(|side| {
                loose.get(name).and_then(|sides| sides[side].clone()).or_else(|| packed[side].get(name).cloned())
            });
            refs.extend((old != new).then(|| RefChange { name: name.clone(), old, new }));
        }
        // A repository with reftables keeps files that only tell older programs to stay away.
        let is_stub = |target: &Option<String>| target.as_deref() == Some("refs/heads/.invalid");
        refs.retain(|it| !is_stub(&it.old) && !is_stub(&it.new) && !format!("/{}", it.name).ends_with("/refs/heads"));
        let deleted = items.iter().any(|item| item.key == *top && item.after.is_none());
        let path = sources.stage.setup.shown(top);
        let (committed, unread) = Default::default();
        let mut repository =
            Self { path, commits, committed, unread, refs, refs_unread, index, files: items.len(), deleted };
        for (module, starts) in starts {
            repository.add_committed(&top.join(module), starts, outline, sources)?;
        }
        Ok(repository)
    }

    fn add_committed(
        &mut self,
        git_folder: &Key,
        starts: [Vec<Id>; 3],
        outline: &Outline<'_>,
        sources: &mut Sources<'_>,
    ) -> Result<()> {
        let outcome = commits::read(git_folder, starts, sources)?;
        self.unread.extend(outcome.unread);
        if outcome.files.is_empty() {
            return Ok(());
        }
        let (top, setup) = (work_tree(git_folder, sources)?, &sources.stage.setup);
        let mut listed = HashMap::new();
        for row in &outline.rows {
            listed.extend(row.from.map(|from| (setup.shown(&from.key), ChangeKind::Deleted)));
            listed.insert(setup.shown(&row.item.key), row.kind());
        }
        for (path, (kind, commit)) in outcome.files {
            let path = top.join(path);
            let path = path.strip_prefix(setup.root(0)).unwrap_or(&path).to_owned();
            let is_told = listed.get(&path).is_some_and(|told| match kind {
                ChangeKind::Added => matches!(told, ChangeKind::Added | ChangeKind::Renamed),
                ChangeKind::Deleted => *told == ChangeKind::Deleted,
                _ => true,
            });
            self.committed.extend((!is_told).then_some(Committed { path, kind, commit }));
        }
        Ok(())
    }
}

/// The top of a git folder's work tree, as it was while the Attempt ran.
pub(super) fn work_tree(git_folder: &Key, sources: &mut Sources<'_>) -> Result<PathBuf> {
    let setup = &sources.stage.setup;
    if let Some(known) =
        setup.work_tree.as_ref().filter(|it| it.index.root == git_folder.root && git_folder.path.is_root())
    {
        return Ok(known.top.as_path().to_owned());
    }
    let folder = setup.root(git_folder.root).join(git_folder.path.as_path());
    let mut checkouts = setup.roots.iter().filter_map(|root| Checkout::at(root.path.as_path()).ok()?);
    if let Some(checkout) = checkouts.find(|checkout| checkout.common == folder) {
        return Ok(checkout.top);
    }
    let named = config(git_folder, sources)?.and_then(|settings| git_setting(&settings, "core", "worktree"));
    let usual = if folder.ends_with(".git") { ".." } else { "." };
    let mut top = PathBuf::new();
    for part in folder.join(named.as_deref().map_or(Path::new(usual), |it| OsStr::from_bytes(it).as_ref())).components()
    {
        if part == Component::ParentDir { _ = top.pop() } else { top.push(part) }
    }
    Ok(top)
}

/// A git folder's settings, as the Attempt left them.
fn config(git_folder: &Key, sources: &mut Sources<'_>) -> Result<Option<Vec<u8>>> {
    let config = git_folder.join("config");
    match sources.stage.state.changes.get(&config) {
        Some(staged) => sources.read(&config, staged.node.as_ref(), TEXT_LIMIT),
        None => sources.read_host(&config, TEXT_LIMIT),
    }
}

/// What the tables say that one side of a changed list names: the old at 0, and the new at 1.
pub(super) fn stack(
    list: &Item,
    texts: &[Option<String>; 2],
    side: usize,
    sources: &mut Sources<'_>,
) -> Result<Option<Stack>> {
    let (state, mut stack) = (&sources.stage.state, Stack::new());
    for name in texts[side].iter().flat_map(|text| text.lines()) {
        let name = crate::path::RelPath::parse(name.as_bytes());
        let Some(key) = list.key.parent().zip(name).map(|(folder, name)| folder.join(name.as_path())) else {
            return Ok(None);
        };
        // A table never changes, so any copy will do.
        let staged = state.changes.get(&key).and_then(|staged| staged.node.as_ref()).or(state.base(&key).node());
        let table = match staged {
            Some(node) => sources.read(&key, Some(node), reftable::LIMIT)?,
            None => sources.read_host(&key, reftable::LIMIT)?,
        };
        if table.and_then(|table| stack.add(&table)).is_none() {
            return Ok(None);
        }
    }
    Ok(Some(stack))
}

fn target(text: &str) -> String {
    text.trim().trim_start_matches("ref: ").chars().take(256).collect()
}

fn unpack(text: &str) -> Refs {
    let pairs = text.lines().filter(|line| !line.starts_with(['#', '^'])).filter_map(|line| line.split_once(' '));
    pairs.map(|(id, name)| (name.to_owned(), id.to_owned())).collect()
}

/// The commits among the lines that a reflog has gained.
fn gained([before, after]: [Option<String>; 2]) -> Vec<Commit> {
    let known: HashSet<&str> = before.iter().flat_map(|text| text.lines()).collect();
    let commit = |line: &str| {
        let (head, message) = line.split_once('\t')?;
        let (action, subject) = message.split_once(": ")?;
        let made = ["commit", "cherry-pick", "revert", "am"].iter().any(|verb| action.split(' ').next() == Some(verb))
            || ["(pick)", "(squash)", "(fixup)", "(reword)", "(continue)"].iter().any(|step| action.ends_with(step))
            || subject.starts_with("Merge made by");
        Some(Commit { id: head.split(' ').nth(1).filter(|_| made)?.to_owned(), subject: subject.to_owned() })
    };
    after.iter().flat_map(|text| text.lines()).filter(|line| !known.contains(line)).filter_map(commit).collect()
}

fn short(target: &str) -> String {
    let is_id = target.len() >= 40 && target.bytes().all(|byte| byte.is_ascii_hexdigit());
    printable::text(if is_id { &target[..7] } else { target.trim_start_matches("refs/heads/") })
}

/// The first few of `all`, and how many more there are.
fn some(all: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 4;
    let more = all.len().checked_sub(SHOWN).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    all.take(SHOWN).chain(more).collect::<Vec<_>>().join(", ")
}

/// One line.
impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable::path(&self.path))?;
        if self.deleted {
            return f.write_str("the repository is DELETED");
        }
        let commits =
            self.commits.iter().map(|commit| format!("{} \"{}\"", short(&commit.id), printable::text(&commit.subject)));
        let refs = self.refs.iter().map(|RefChange { name, old, new }| match (old, new) {
            (Some(old), Some(new)) => format!("{} {} -> {}", short(name), short(old), short(new)),
            (None, Some(new)) => format!("{} created at {}", short(name), short(new)),
            (_, None) => format!("{} deleted", short(name)),
        });
        let plural = if self.commits.len() == 1 { "" } else { "s" };
        let parts = [
            (!self.commits.is_empty()).then(|| format!("{} commit{plural} ({})", self.commits.len(), some(commits))),
            (!self.refs.is_empty()).then(|| some(refs)),
            self.refs_unread.then(|| "its refs could NOT all be read, and may have moved".to_owned()),
            (!self.unread.is_empty())
                .then(|| format!("the files of {} could NOT be read", some(self.unread.iter().map(|id| short(id))))),
            (self.index && self.commits.is_empty()).then(|| "index changed".to_owned()),
        ];
        match parts.into_iter().flatten().collect::<Vec<_>>().join("; ") {
            nothing if nothing.is_empty() => write!(f, "no ref moved; {} of git's own files changed", self.files),
            summary => f.write_str(&summary),
        }
    }
}
