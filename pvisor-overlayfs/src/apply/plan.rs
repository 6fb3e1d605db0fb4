//! Deciding what a batch does. Nothing here writes to the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use super::{
    Applied, Held,
    batch::{Batch, FolderMode, Move},
    merge, step,
};
use crate::{
    Conflict, ConflictKind, Error, Result, Selection, Stage, clock,
    contents::{Contents, PACKED},
    error::During,
    git::Place,
    history::Base,
    node::{self, Blob, Nanos, Node},
    path::Key,
    record::{NEWEST, Setup, VERSION},
    survey::{Hosts, Item, Survey},
    tree::Tree,
};

pub(super) struct Plan {
    pub(super) batch: Batch,
    /// The texts that merges produced.
    pub(super) merged: Vec<Vec<u8>>,
    /// Changes that the host turned out to have.
    pub(super) done: Vec<Key>,
    pub(super) report: Applied,
}

pub(super) fn host<'a>(hosts: &'a mut Hosts, setup: &Setup, key: &Key) -> Result<&'a mut Tree> {
    hosts[key.root].as_mut().ok_or_else(|| Error::WorkspaceMissing { path: setup.root(key.root).to_owned() })
}

pub(super) fn apply(
    stage: &Stage,
    id: u64,
    selection: &Selection,
    survey: Survey,
    folders: &[Option<PathBuf>],
    hosts: &mut Hosts,
) -> Result<Plan> {
    let setup = &stage.setup;
    let chosen = selection.resolve(stage, &survey)?;
    let held = chosen.held.iter().map(|(&at, &flag)| Held { path: setup.shown(&survey.items[at].key), flag }).collect();
    let mut report = Applied { held, ..Applied::default() };
    let mut items: Vec<Item> =
        survey.items.into_iter().zip(chosen.taken).filter_map(|(item, taken)| taken.then_some(item)).collect();
    if let Some(item) = items.iter().find(|item| folders[item.key.root].is_none()) {
        stage.workspace(item.key.root)?;
    }
    let mut merged = Vec::new();
    for item in &mut items {
        if let (Some(text), Some(Node::File { blob, .. })) = (item.joined.take(), &mut item.after) {
            *blob = Blob::of(&text);
            merged.push(text);
        }
    }
    for item in items.iter_mut().filter(|item| selection.merge && item.conflict == Some(ConflictKind::Modified)) {
        match merge(stage, item, host(hosts, setup, &item.key)?)? {
            Ok(outcome) => {
                (item.after, item.conflict) = (Some(outcome.node), None);
                merged.extend(outcome.text);
                report.merged.push(setup.shown(&item.key));
            }
            Err(kind) => item.conflict = Some(kind),
        }
    }
    let mut done = survey.done;
    done.extend(spare_objects(setup, &mut items, hosts, setup.since)?);
    let batch = batch(stage, id, items, None, hosts)?;
    report.paths = paths(setup, &batch);
    Ok(Plan { batch, merged, done, report })
}

pub(super) fn undo(stage: &Stage, id: u64, last: &Batch, hosts: &mut Hosts) -> Result<Plan> {
    last.validate(stage.setup.roots.len(), stage.bundle.path())?;
    let reverse = |one: &Move| Item::new(one.key.clone(), Base::of(one.to.clone()), one.from.clone());
    let mut bases = stage.state.bases.clone();
    bases.extend(last.moves.iter().map(|one| (one.key.clone(), Base::of(one.to.clone()))));
    let Survey { mut items, mut done } = Survey::take(stage, &bases, last.moves.iter().map(reverse), hosts)?;
    // The lines that the host has added to a reflog are worth more than those that the apply removed.
    done.extend(items.extract_if(.., |item| item.joined.is_some()).map(|item| item.key));
    done.extend(spare_objects(&stage.setup, &mut items, hosts, last.planned_at)?);
    let mut batch = batch(stage, id, items, Some(last.id), hosts)?;
    for one in &mut batch.moves {
        let original = last.moves.binary_search_by(|original| original.key.cmp(&one.key));
        one.owner = original.ok().and_then(|at| last.moves[at].owner).or(one.owner);
    }
    let report = Applied { paths: paths(&stage.setup, &batch), ..Applied::default() };
    Ok(Plan { batch, merged: Vec::new(), done, report })
}

/// Takes the deletions of git objects out of `items`, where the host has moved a ref that the batch
/// knows nothing of: the ref may need them, and a spare object harms nobody.
fn spare_objects(setup: &Setup, items: &mut Vec<Item>, hosts: &mut Hosts, since: Nanos) -> Result<Vec<Key>> {
    let repository = |item: &Item| {
        Place::of(setup, &item.key)
            .filter(|place| place.is_object() && item.after.is_none())
            .map(|place| place.repository)
    };
    let ours = |key: &Key| items.binary_search_by(|item| item.key.cmp(key)).ok().map(|at| &items[at]);
    let mut in_use = BTreeSet::new();
    for top in items.iter().filter_map(repository).collect::<BTreeSet<_>>() {
        if ours(&top).is_some_and(Item::removes_folder) {
            continue;
        }
        let (host, mut files) = (host(hosts, setup, &top)?, Vec::new());
        for name in ["HEAD", "packed-refs", "refs", "reftable", "worktrees"] {
            let path = top.path.join(name);
            files.extend(host.stat(&path)?.map(|meta| (path.clone(), meta)));
            host.walk(&path, |_, path, meta| {
                files.push((path, meta));
                Ok(())
            })?;
        }
        let mut moved = files.into_iter().filter(|(_, meta)| meta.is_file() && !meta.stamp.predates(since));
        if moved.any(|(path, _)| ours(&Key::new(top.root, path)).is_none()) {
            in_use.insert(top);
        }
    }
    let spared =
        items.extract_if(.., |item| !in_use.is_empty() && repository(item).is_some_and(|top| in_use.contains(&top)));
    Ok(spared.map(|item| item.key).collect())
}

fn batch(stage: &Stage, id: u64, items: Vec<Item>, undoes: Option<u64>, hosts: &mut Hosts) -> Result<Batch> {
    let mut conflicts = Vec::new();
    for (item, kind) in items.iter().filter_map(|item| Some((item, item.conflict?))) {
        let keys = if item.endangers.is_empty() { std::slice::from_ref(&item.key) } else { &item.endangers };
        conflicts.extend(keys.iter().map(|key| Conflict { kind, path: stage.setup.shown(key) }));
    }
    if !conflicts.is_empty() {
        return Err(Error::Conflicts(conflicts));
    }
    let written: BTreeSet<usize> = items.iter().map(|item| item.key.root).collect();
    let roots = hosts.iter().enumerate().map(|(root, host)| {
        host.as_ref().filter(|_| written.contains(&root)).map(|host| host.at(&Default::default()).as_path().into())
    });
    let moves = items.into_iter().map(|item| Move {
        key: item.key,
        from: item.now,
        to: item.after,
        owner: item.meta.map(|meta| meta.owner),
        stamp: item.meta.map(|meta| meta.stamp),
        link_of: item.link_of,
    });
    let planned_at = clock::fence(stage.bundle.dir()).during("touching", || stage.bundle.path())?;
    let moves: Vec<Move> = moves.collect();
    let is_sparse = moves.iter().flat_map(|one| [&one.from, &one.to]).flatten().any(Node::is_sparse);
    let mut batch = Batch {
        version: if is_sparse { NEWEST } else { VERSION },
        id,
        planned_at,
        undoes,
        roots: roots.collect(),
        moves,
        modes: Vec::new(),
    };
    set_times(&mut batch, if undoes.is_some() { Nanos::MAX } else { stage.setup.since });
    batch.modes = folder_modes(&batch, &stage.setup, hosts)?;
    Ok(batch)
}

/// Build tools compare times. So a written file is newer than all that the host has built, and written
/// files keep their order among each other. A new file with a time from before `since` was moved or
/// unpacked, and keeps that time.
fn set_times(batch: &mut Batch, since: Nanos) {
    let mut times: Vec<&mut Nanos> = (batch.moves.iter_mut())
        .filter_map(|one| match &mut one.to {
            Some(Node::File { mtime, .. }) if one.from.is_some() || *mtime >= since => Some(mtime),
            _ => None,
        })
        .collect();
    times.sort_unstable_by(|one, other| other.cmp(one));
    let (mut time, mut last) = (batch.planned_at, None);
    for mtime in times {
        time -= Nanos::from(last.replace(*mtime) != Some(*mtime));
        *mtime = time;
    }
}

/// The folders whose modes change, and those that must be opened up to be written in.
fn folder_modes(batch: &Batch, setup: &Setup, hosts: &mut Hosts) -> Result<Vec<FolderMode>> {
    let closed = |mode: u32| mode & 0o700 != 0o700;
    let mut modes = BTreeMap::new();
    for one in &batch.moves {
        let [before, after] =
            [&one.from, &one.to].map(|node| node.as_ref().filter(|node| node.is_folder()).and_then(Node::mode));
        if one.is_mode_of_folder() || before.or(after).is_some_and(closed) {
            modes.insert(one.key.clone(), (before, after));
        }
    }
    let parents: BTreeSet<Key> =
        batch.groups().iter().filter_map(|group| batch.moves[group.start].key.parent()).collect();
    let user = rustix::process::geteuid();
    for parent in parents.into_iter().filter(|_| !user.is_root()) {
        let meta = host(hosts, setup, &parent)?.stat(&parent.path)?;
        if let Some(meta) = meta.filter(|meta| closed(meta.mode) && meta.owner.0 == user.as_raw()) {
            modes.entry(parent).or_insert((Some(meta.mode), Some(meta.mode)));
        }
    }
    Ok(modes.into_iter().map(|(key, (before, after))| FolderMode { key, before, after }).collect())
}

/// Whether a move is of a folder that only comes or goes with what is in it.
pub(super) fn is_implied(batch: &Batch, at: usize) -> bool {
    let one = &batch.moves[at];
    (one.from.is_none() || one.to.is_none())
        && node::is_folder(one.from.as_ref().or(one.to.as_ref()))
        && batch.moves.get(at + 1).is_some_and(|next| next.key.is_within(&one.key))
}

fn paths(setup: &Setup, batch: &Batch) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for (at, one) in batch.moves.iter().enumerate() {
        match Place::of(setup, &one.key) {
            Some(place) => paths.push(setup.shown(&place.repository)),
            None if is_implied(batch, at) => {}
            None => paths.push(setup.shown(&one.key)),
        }
    }
    paths.dedup();
    paths
}

/// Stores what the batch writes or replaces and the stage does not have, so that it can be undone.
pub(super) fn save(
    batch: &Batch,
    merged: &[Vec<u8>],
    hosts: &mut Hosts,
    staged: &Contents,
    saved: &mut Contents,
    setup: &Setup,
) -> Result<()> {
    let mut grown = !merged.is_empty();
    merged.iter().try_for_each(|text| saved.put_bytes(text).map(drop))?;
    for one in batch.moves.iter().filter(|_| batch.undoes.is_none()) {
        let Some(blob) = one.from.as_ref().and_then(Node::blob).filter(|&blob| !staged.has(blob) && !saved.has(blob))
        else {
            continue;
        };
        grown = true;
        let (host, path) = (host(hosts, setup, &one.key)?, &one.key.path);
        step().during("saving", || host.at(path))?;
        if blob.size > PACKED
            && host.stat(path)?.is_some_and(|meta| Some(meta.stamp) == one.stamp && meta.is_linkable())
            && saved.link(blob, &*host.parent(path)?, path.name())
        {
            continue;
        }
        let put = |file| if blob.sparse { saved.put_file(&file) } else { saved.put(file) };
        if host.open_file(path)?.map(put).transpose()? != Some(blob) {
            return Err(Error::Conflicts(vec![Conflict { path: setup.shown(&one.key), kind: ConflictKind::Modified }]));
        }
    }
    if grown { saved.sync() } else { Ok(()) }
}
