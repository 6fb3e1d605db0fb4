//! Choosing what to apply.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Component, Path, PathBuf},
};

use globset::GlobBuilder;

use crate::{
    Error, Flag, Result, Stage,
    git::Place,
    moves,
    path::{Key, RelPath},
    printable, renames,
    survey::{Item, Survey},
};

/// Which changes [`Stage::apply`] takes, and how.
///
/// A selection brings along what it needs: new parent folders, the other end of a rename, hard links, and for any
/// of git's own files, the rest of that repository's.
///
/// ```
/// use pvisor_overlayfs::Selection;
///
/// let sources = Selection::paths(["src", "**/*.md"]).except(["src/generated"]).merge(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Selection {
    paths: Vec<PathBuf>,
    except: Vec<PathBuf>,
    flagged: bool,
    pub(crate) merge: bool,
}

impl Selection {
    /// Every change that has no [`Flag`].
    pub fn all() -> Self {
        Self::paths(["."])
    }

    /// The changes at and below these paths, which are relative to the workspace, or absolute. A change
    /// with a [`Flag`] is taken only if its own path is here.
    ///
    /// A path at which nothing changed is read as a glob, where `*` stays within a name and `**` spans
    /// folders. One that matches no change at all is an error.
    pub fn paths(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self { paths: paths.into_iter().map(Into::into).collect(), except: Vec::new(), flagged: false, merge: false }
    }

    /// Whether to merge text that the host has changed too, where the two sides changed different lines.
    /// By default that is a conflict.
    pub fn merge(mut self, merge: bool) -> Self {
        self.merge = merge;
        self
    }

    /// Whether to take the selected changes that have a [`Flag`], as if each were named. By default they are
    /// [held](crate::Applied::held). Protected paths always stay out.
    pub fn include_flagged(mut self, include: bool) -> Self {
        self.flagged = include;
        self
    }

    /// Leaves out the changes at and below these paths or globs, such as build output that the host has
    /// rebuilt too. Leaving out one end of a rename leaves out both, and any of git's own files, that repository's.
    ///
    /// One that matches no change is an error, so that a typing mistake does not apply what was to stay out.
    pub fn except(mut self, paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.except.extend(paths.into_iter().map(Into::into));
        self
    }

    pub(crate) fn resolve(&self, stage: &Stage, survey: &Survey) -> Result<Chosen> {
        let items = &survey.items;
        let (matched, named) = find(stage, survey, &self.paths)?;
        let mut excepted = find(stage, survey, &self.except)?.0;
        spread_in_repositories(stage, survey, &mut excepted);
        let selected = |at: usize| matched[at] && !excepted[at];
        if let Some(at) = (0..items.len()).find(|&at| selected(at) && named[at] && stage.setup.protects(&items[at].key))
        {
            return Err(Error::Protected { path: stage.setup.shown(&items[at].key) });
        }
        let allowed = |at: usize| {
            is_plain(&items[at]) || (items[at].flag != Some(Flag::Protected) && (named[at] || self.flagged))
        };
        let mut wanted: Vec<bool> = (0..items.len()).map(|at| selected(at) && allowed(at)).collect();
        let mut held: BTreeMap<usize, Flag> = (0..items.len())
            .filter(|&at| selected(at) && !allowed(at))
            .filter_map(|at| Some((at, items[at].flag?)))
            .collect();
        if !wanted.contains(&false) {
            return Ok(Chosen { taken: wanted, held });
        }
        let moved = || items.iter().enumerate().filter_map(|(old, item)| Some((old, item.moved_to?)));
        moved().for_each(|(old, new)| wanted[new] &= !excepted[old]);
        let mut waiting: Vec<usize> = moved().filter(|&(_, new)| !wanted[new]).map(|(old, _)| old).collect();
        moved().for_each(|(old, new)| wanted[old] |= wanted[new]);
        let mut left_out = excepted.clone();
        let mut taken = loop {
            for old in waiting {
                left_out[survey.within(&items[old].key)].fill(true);
                // What was to take the place of its folder waits too.
                let folders = items[old].key.ancestors().filter_map(|folder| survey.position(&folder));
                let replaced = folders.filter(|&at| items[at].removes_folder() && items[at].after.is_some());
                for at in replaced.chain([old]).filter(|&at| selected(at)) {
                    held.entry(at).or_insert(Flag::Moved);
                }
            }
            let mut taken = wanted.clone();
            complete(stage, survey, &mut taken, &mut left_out.clone())?;
            let left: Vec<bool> = taken.iter().map(|taken| !taken).collect();
            let stranded = moves::stranded(&stage.setup, items, &stage.contents, &left, |old| !named[old])?;
            waiting = stranded.into_keys().filter(|&old| !left_out[old] && items[old].moved_to.is_none()).collect();
            if waiting.is_empty() {
                break taken;
            }
        };
        // A folder is not emptied for the sake of a replacement that does not come.
        for item in held.keys().map(|&at| &items[at]).filter(|item| item.removes_folder() && item.after.is_some()) {
            taken[survey.within(&item.key)].fill(false);
        }
        Ok(Chosen { taken, held })
    }
}

/// For each item, whether one of `paths` matches it, and whether one is its own.
fn find(stage: &Stage, survey: &Survey, paths: &[PathBuf]) -> Result<(Vec<bool>, Vec<bool>)> {
    let (mut matched, mut named) = (vec![false; survey.items.len()], vec![false; survey.items.len()]);
    let changed = |key: &Key| stage.state.changes.range(key..).next().is_some_and(|(at, _)| at.is_within(key));
    for path in paths {
        let keys = locate(stage, path);
        if keys.iter().any(|key| changed(key) || (key.root == 0 && key.path.is_root())) {
            for key in &keys {
                matched[survey.within(key)].fill(true);
                survey.position(key).into_iter().for_each(|at| named[at] = true);
            }
        } else {
            glob(stage, path)?.into_iter().filter_map(|key| survey.position(key)).for_each(|at| matched[at] = true);
        }
    }
    Ok((matched, named))
}

/// A ref without its objects is a broken repository, so git's own files go together.
fn spread_in_repositories(stage: &Stage, survey: &Survey, marks: &mut [bool]) {
    let marked = survey.items.iter().zip(&*marks).filter(|(item, marked)| **marked && item.flag.is_none());
    let repositories: BTreeSet<Key> =
        marked.filter_map(|(item, _)| Some(Place::of(&stage.setup, &item.key)?.repository)).collect();
    for at in repositories.iter().flat_map(|repository| survey.within(repository)) {
        marks[at] |= survey.items[at].flag.is_none();
    }
}

pub(crate) struct Chosen {
    /// For each item of the survey, whether it is in the batch.
    pub(crate) taken: Vec<bool>,
    /// The items that were selected, and stay staged, each with the reason.
    pub(crate) held: BTreeMap<usize, Flag>,
}

/// Whether an item can be taken without being named.
fn is_plain(item: &Item) -> bool {
    matches!(item.flag, None | Some(Flag::Moved))
}

/// What a literal path can mean.
fn locate(stage: &Stage, path: &Path) -> Vec<Key> {
    // An unset shell variable must not select everything.
    if path.as_os_str().is_empty() {
        return Vec::new();
    }
    let roots = || stage.setup.roots.iter().enumerate();
    let path: PathBuf = path.components().filter(|name| *name != Component::CurDir).collect();
    if path.is_absolute() {
        let folders =
            roots().flat_map(|(at, root)| [Some(root.path.as_path()), stage.named_root(at)].map(|folder| (at, folder)));
        return folders.filter_map(|(at, folder)| Some(Key::new(at, RelPath::below(folder?, &path)?))).collect();
    }
    let Some(path) = RelPath::below(Path::new(""), &path) else { return Vec::new() };
    // To its user, a worktree's git folder is the worktree's `.git`.
    let also = roots().skip(1).filter(|(_, root)| path.is_root() || (root.git && path.bytes() == b".git"));
    also.map(|(at, _)| Key::new(at, RelPath::default())).chain([Key::new(0, path.clone())]).collect()
}

/// The changes that a glob matches, or that lie in a folder that it matches.
fn glob<'a>(stage: &'a Stage, pattern: &Path) -> Result<Vec<&'a Key>> {
    let pattern = printable::unicode(pattern);
    let glob = GlobBuilder::new(pattern.trim_start_matches("./").trim_end_matches('/')).literal_separator(true).build();
    let glob =
        glob.map_err(|cause| Error::InvalidGlob { pattern: pattern.clone(), cause: cause.kind().to_string() })?;
    let matcher = glob.compile_matcher();
    let mut missed = HashSet::new();
    let matches = |key: &&Key| {
        // A glob does not reach into a git folder, whose files are not the user's to pick from.
        let outer = Place::of(&stage.setup, key).map_or_else(|| (*key).clone(), |place| place.repository);
        let is_match = |key: &Key| !key.path.is_root() && matcher.is_match(stage.setup.shown(key));
        let folders: Vec<Key> = outer.ancestors().take_while(|folder| !missed.contains(folder)).collect();
        let found = folders.iter().any(is_match);
        missed.extend(folders.into_iter().filter(|_| !found));
        found || is_match(&outer)
    };
    let keys: Vec<_> = stage.state.changes.keys().filter(matches).collect();
    if keys.is_empty() { Err(Error::NoMatch { pattern }) } else { Ok(keys) }
}

/// Adds to a partial batch what makes it whole.
fn complete(stage: &Stage, survey: &Survey, taken: &mut [bool], excepted: &mut [bool]) -> Result<()> {
    let items = &survey.items;
    for (new, old) in renames::find(&stage.setup, items, &stage.contents)? {
        (taken[new], taken[old]) = (taken[new] || taken[old], taken[new] || taken[old]);
        (excepted[new], excepted[old]) = (excepted[new] || excepted[old], excepted[new] || excepted[old]);
    }
    let file = |item: &Item| Key::new(item.key.root, item.link_of.as_ref().unwrap_or(&item.key.path).clone());
    let files: BTreeSet<Key> =
        items.iter().zip(&*taken).filter(|(_, taken)| **taken).map(|(item, _)| file(item)).collect();
    items.iter().zip(&mut *taken).for_each(|(item, taken)| *taken |= is_plain(item) && files.contains(&file(item)));
    spread_in_repositories(stage, survey, taken);
    taken.iter_mut().zip(&*excepted).for_each(|(taken, excepted)| *taken &= !excepted);
    for at in (0..items.len()).rev() {
        let item = &items[at];
        if !item.creates_folder() && !item.removes_folder() {
            continue;
        }
        let below = at + 1..survey.within(&item.key).end;
        if item.creates_folder() {
            // A new folder that is there for flagged files waits with them.
            let is_for_flagged = item.now.is_none() && items[below.clone()].iter().any(|child| child.flag.is_some());
            taken[at] = (taken[at] && !is_for_flagged) || taken[below].contains(&true);
        } else if excepted[below.clone()].contains(&true) {
            taken[at] = false;
        } else if taken[at] {
            below.filter(|&child| is_plain(&items[child])).for_each(|child| taken[child] = true);
        } else if item.after.is_none() && item.conflict.is_none() && is_plain(item) {
            // Review lists no folder whose files it lists, so taking the last of them takes the folder.
            taken[at] = !below.is_empty() && !taken[below].contains(&false);
        }
    }
    Ok(())
}
