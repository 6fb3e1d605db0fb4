//! Taking back a batch that was partly swapped in, without losing what the host has written since.

use std::{collections::BTreeSet, path::PathBuf};

use rustix::{fs::RenameFlags, io::Errno};

use super::{
    batch::Move,
    group::Group,
    plan::host,
    step,
    writer::{Writer, create, remove, rename, set_owner},
};
use crate::{
    Result,
    contents::Contents,
    error::During,
    node::{self, Node},
    path::RelPath,
    tree::Tree,
};

impl Writer<'_> {
    /// Reverses however much of [`swap`](Self::swap) has happened. Returns the paths that the host has
    /// changed since, which stay as they are. With `stores`, an original is made again if its scratch
    /// file is gone, as after a `git clean`.
    pub(super) fn swap_back(&mut self, stores: Option<[&Contents; 2]>) -> Result<Vec<PathBuf>> {
        let mut kept = BTreeSet::new();
        for group in &self.groups {
            let host = host(self.hosts, self.setup, &group.top().key)?;
            if group.top().to.is_some() && !withdraw(host, group)? {
                kept.insert(&group.top().key);
            }
            for (at, one) in group.moves() {
                if !restore(host, group, at, one)? {
                    kept.insert(&one.key);
                }
                if let Some(stores) = stores {
                    recreate(host, group, at, one, stores)?;
                }
            }
        }
        self.sync(false)?;
        Ok(kept.into_iter().map(|key| self.setup.shown(key)).collect())
    }
}

/// Takes a group's new tree out of its place again. Returns false if the host has changed it there.
fn withdraw(host: &mut Tree, group: &Group<'_>) -> Result<bool> {
    let (fresh, top) = (group.fresh(), group.top());
    let place = &top.key.path;
    let waiting = host.stat(&fresh)?.is_some();
    let exchanged = waiting && top.displaces() && !group.is_at(host, &fresh)?;
    if waiting && !exchanged {
        return Ok(true);
    }
    let renamed = if group.is_at(host, place)? {
        rename(host, place, &fresh, if exchanged { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE })?
    } else if exchanged {
        return put_back(host, group, &fresh, top);
    } else {
        let there = host.look(place, top.from.as_ref())?;
        return Ok(there.is_none() || node::same(there.as_ref(), top.from.as_ref()));
    };
    renamed.map(|()| true).during("taking back", || host.at(place))
}

/// Undoes the removal in one move, if it happened. Returns false if its place is taken.
fn restore(host: &mut Tree, group: &Group<'_>, at: usize, one: &Move) -> Result<bool> {
    let path = &one.key.path;
    match &one.from {
        Some(folder @ Node::Folder { .. }) => {
            if host.stat(path)?.is_none() && host.folder(&path.parent().unwrap_or_default())?.is_some() {
                step().during("restoring", || host.at(path))?;
                host.create(path, folder)?;
                set_owner(host, path, one)?;
            }
            Ok(true)
        }
        Some(_) if host.stat(&group.displaced(at))?.is_some() => put_back(host, group, &group.displaced(at), one),
        _ => Ok(true),
    }
}

/// Makes the original of a move again, if nothing is in its place.
fn recreate(host: &mut Tree, group: &Group<'_>, at: usize, one: &Move, stores: [&Contents; 2]) -> Result<()> {
    let path = &one.key.path;
    let Some(node) = one.from.as_ref().filter(|node| one.displaces() && **node != Node::Device) else { return Ok(()) };
    if host.stat(path)?.is_some() || host.folder(&path.parent().unwrap_or_default())?.is_none() {
        return Ok(());
    }
    let draft = group.scratch(at, "again");
    remove(host, &draft)?;
    create(host, &draft, one, node, stores, true)?;
    put_back(host, group, &draft, one).map(drop)
}

/// Returns a displaced file to its place, or if that is taken, gives it a lasting name nearby.
fn put_back(host: &mut Tree, group: &Group<'_>, scratch: &RelPath, one: &Move) -> Result<bool> {
    match rename(host, scratch, &one.key.path, RenameFlags::NOREPLACE)? {
        Err(Errno::EXIST | Errno::NOENT) => {}
        back => return back.map(|()| true).during("restoring", || host.at(&one.key.path)),
    }
    let name: String = one.key.path.name().to_string_lossy().chars().take(48).collect();
    for copy in 0.. {
        let aside =
            scratch.parent().unwrap_or_default().join(format!("{name}.before-{:x}-{copy}", group.batch.planned_at));
        match rename(host, scratch, &aside, RenameFlags::NOREPLACE)? {
            Err(Errno::EXIST) => {}
            moved => return moved.map(|()| false).during("setting aside", || host.at(scratch)),
        }
    }
    Ok(false)
}
