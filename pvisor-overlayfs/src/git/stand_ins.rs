//! Keeps a masked file's stand-in from reaching the host, at another path or in a repository.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
};

use pvisor_core::driver::Mask;

use super::{
    Place, commits,
    index::{self, Index},
    masks::UNTOUCHED,
    objects::{Id, parse_id},
    reftable, summary,
};
use crate::{
    ChangeKind, ConflictKind, Flag, Result, Stage,
    contents::TEXT_LIMIT,
    history::Base,
    node::Node,
    path::{Key, RelPath},
    review::Sources,
    survey::{Item, Survey},
    tree::Tree,
};

/// Gives a conflict to each change after which a stand-in would pass for the user's file.
pub(crate) fn guard(survey: &mut Survey, sources: &mut Sources<'_>) -> Result<()> {
    let stage = sources.stage;
    let masked: Vec<(&Key, Mask)> = stage.setup.masks.secrets().collect();
    if masked.is_empty() {
        return Ok(());
    }
    let mut files = guard_moves(stage, &masked, survey);
    for (key, _) in masked {
        let is_there = |host: &mut Tree| !matches!(host.stat(&key.path), Ok(None));
        if !stage.setup.masks.tracked.contains(key) && sources.hosts[key.root].as_mut().is_none_or(is_there) {
            files.push(key.clone());
        }
    }
    files.retain(|key| Place::of(&stage.setup, key).is_none());
    if files.is_empty() { Ok(()) } else { guard_repositories(&files, survey, sources) }
}

/// Whether the Attempt made `item` by moving or copying the stand-in at `source`.
fn comes_from(stage: &Stage, item: &Item, source: &Key, mask: Mask) -> bool {
    let Some(Node::File { blob, mtime, .. }) = &item.after else { return false };
    let is_namesake = item.key.path.name() == source.path.name();
    if !is_namesake && *mtime != UNTOUCHED {
        return false;
    }
    let is_removed = |key: &Key| stage.state.changes.get(key).is_some_and(|staged| staged.node.is_none());
    let is_new = |key: &Key| stage.state.changes.contains_key(key) && *stage.state.base(key) == Base::Absent;
    let is_blank = mask == Mask::Empty && blob.size == 0;
    if *mtime == UNTOUCHED {
        return is_blank || (mask != Mask::Empty && (is_namesake || is_removed(source)));
    }
    // A plain copy has a new time, as has a file that was written to after its folder moved.
    let has_moved =
        source.parent().is_some_and(|it| is_removed(&it)) && item.key.parent().is_some_and(|it| is_new(&it));
    is_new(&item.key) && Place::of(&stage.setup, source).is_none() && (is_blank || has_moved)
}

/// Returns the paths to which stand-ins were moved, where the user will want the real files.
fn guard_moves(stage: &Stage, masked: &[(&Key, Mask)], survey: &mut Survey) -> Vec<Key> {
    let (mut moved, mut settled) = (Vec::new(), Vec::new());
    for at in 0..survey.items.len() {
        let item = &survey.items[at];
        let mut origins = masked.iter().filter(|(source, mask)| comes_from(stage, item, source, *mask)).peekable();
        if origins.peek().is_none() || masked.iter().any(|(key, _)| **key == item.key) {
            continue;
        }
        let stays_behind = origins.any(|(source, _)| survey.get(source).is_some_and(|it| it.after.is_none()));
        let item = &mut survey.items[at];
        if item.base == Base::Absent && item.now.as_ref().is_some_and(|now| !now.is_folder()) {
            // The user has put the real file there.
            settled.push(item.key.clone());
        } else if stays_behind && item.flag != Some(Flag::Protected) {
            // With a flag it would be held back, and the rest of the folder would move without it.
            (item.conflict, item.flag) = (Some(ConflictKind::MaskMoved), None);
            moved.push(item.key.clone());
        } else {
            item.flag = Some(Flag::Protected);
        }
    }
    survey.items.retain(|item| settled.binary_search(&item.key).is_err());
    survey.done.extend(settled.iter().cloned());
    [moved, settled].concat()
}

/// What the pending changes put into one git folder.
#[derive(Default)]
struct Additions {
    /// The position of a change without which the repository is not applied.
    item: Option<usize>,
    indexed: HashSet<Vec<u8>>,
    tips: Vec<Id>,
    fetched: Vec<Id>,
}

impl Additions {
    fn add_ref(&mut self, name: &[u8], text: &[u8]) {
        let ids = if name.starts_with(b"refs/remotes/") { &mut self.fetched } else { &mut self.tips };
        ids.extend(text.split(u8::is_ascii_whitespace).filter_map(parse_id));
    }
}

/// Git overwrites an ignored file without asking, once an index or a commit has its path.
fn guard_repositories(files: &[Key], survey: &mut Survey, sources: &mut Sources<'_>) -> Result<()> {
    const OWN: [&[u8]; 6] = [b"HEAD", b"index", b"logs", b"packed-refs", b"refs", b"reftable"];
    let (stage, mut folders) = (sources.stage, BTreeMap::<Key, Additions>::new());
    let setup = &stage.setup;
    for (at, item) in survey.items.iter().enumerate().filter(|(_, item)| item.flag.is_none()) {
        let Some(place) = Place::of(setup, &item.key) else { continue };
        let (names, mut folder) = (&place.names, place.repository.clone());
        let mut own = place.own_names();
        if names.first() == Some(&&b"modules"[..]) {
            let Some(depth) = (2..names.len()).find(|&at| OWN.contains(&names[at])) else { continue };
            folder = names[..depth].iter().fold(folder, |folder, name| folder.join(OsStr::from_bytes(name)));
            own = &names[depth..];
        }
        let is_list = matches!(own, [b"reftable", name] if *name == reftable::LIST.as_bytes());
        let limit = match own {
            [b"index"] => index::LIMIT,
            [b"HEAD" | b"packed-refs"] | [b"refs", ..] | [b"logs", b"refs", b"stash"] => TEXT_LIMIT,
            _ if is_list => TEXT_LIMIT,
            _ => continue,
        };
        let Some(bytes) = sources.read(&item.key, item.after.as_ref(), limit)? else { continue };
        let additions = folders.entry(folder).or_default();
        additions.item.get_or_insert(at);
        match own {
            [b"index"] => {
                let beside = |name: &str| {
                    let key = item.key.parent()?.join(name);
                    match stage.state.changes.get(&key) {
                        Some(staged) => sources.read(&key, staged.node.as_ref(), limit).ok()?,
                        None => sources.read_host(&key, limit).ok()?,
                    }
                };
                additions.indexed.extend(Index::parse(&bytes, beside).into_iter().flat_map(|index| index.paths));
            }
            [b"packed-refs"] => {
                for line in bytes.split(|&byte| byte == b'\n') {
                    additions.add_ref(line.rsplit(|&byte| byte == b' ').next().unwrap_or_default(), line);
                }
            }
            _ if is_list => {
                let texts = [None, Some(String::from_utf8_lossy(&bytes).into_owned())];
                for (name, id) in summary::stack(item, &texts, 1, sources)?.iter().flat_map(|stack| &stack.refs) {
                    if name == "HEAD" || name.starts_with("refs/") {
                        additions.add_ref(name.as_bytes(), id.as_bytes());
                    }
                }
            }
            _ => additions.add_ref(&own.join(&b'/'), &bytes),
        }
    }
    for (folder, Additions { item, indexed, tips, fetched }) in folders {
        let top = summary::work_tree(&folder, sources)?;
        let name = |key: &Key| RelPath::below(&top, &setup.root(key.root).join(key.path.as_path()));
        let within: Vec<_> = files.iter().filter_map(|key| Some((key, name(key)?))).collect();
        let Some(item) = item.filter(|_| !within.is_empty()).map(|at| &mut survey.items[at]) else { continue };
        let committed = commits::read(&folder, [Vec::new(), tips, fetched], sources)?.files;
        for (key, name) in within {
            let is_committed = committed.get(name.as_path()).is_some_and(|(kind, _)| *kind != ChangeKind::Deleted);
            if is_committed || indexed.contains(name.bytes()) {
                item.conflict = Some(ConflictKind::MaskInGit);
                item.endangers.push(key.clone());
            }
        }
    }
    Ok(())
}
