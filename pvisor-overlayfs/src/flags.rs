//! Changes that would later run code on the host, or that the policy forbids.

use std::{
    ffi::OsString,
    fmt,
    path::{Component, Path},
};

use serde::Serialize;

use crate::{
    autorun::Autorun,
    git::Place,
    history::State,
    node::{self, Node},
    path::{Key, RelPath},
    record::Setup,
    survey::{Hosts, Item},
};

/// Why a change is left out of an apply that does not name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Flag {
    /// Git would run it.
    GitHook,
    /// It can name programs for git to run, or send git to another folder that does.
    GitConfig,
    /// It has the setuid or the setgid bit.
    Setuid,
    /// It is a link that leads out of its root.
    LinkOutside,
    /// The Run's policy hides it or makes it read-only. Not even naming it applies it.
    Protected,
    /// A coding agent, an editor, a shell or a git hook on the host would run it, or take commands from it.
    Autorun,
    /// It takes a file away from where it was, and the file's new place is held back. It is applied only with that.
    Moved,
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GitHook => "git would run this hook",
            Self::GitConfig => "git settings can run programs",
            Self::Autorun => "the host's tools would run this unasked",
            Self::Moved => "it was moved to a path that is held back",
            Self::Setuid => "setuid or setgid bit",
            Self::LinkOutside => "the link leaves the workspace",
            Self::Protected => "protected by the policy",
        })
    }
}

/// Sets the flag of each item.
pub(crate) fn raise(setup: &Setup, state: &State, hosts: &mut Hosts, items: &mut [Item]) {
    let folders = hosts.iter().map(|host| host.as_ref().map(|host| host.at(&RelPath::default()))).collect();
    let users: Vec<_> = setup.hook_folders.iter().map(|folder| folder.as_path().to_owned()).collect();
    let autorun = Autorun::find(folders, items, &users);
    for item in items {
        let uproots = |protected: &Key| protected.is_within(&item.key) && !node::is_folder(item.after.as_ref());
        item.flag = if setup.protects(&item.key) || setup.protected.iter().any(uproots) {
            Some(Flag::Protected)
        } else {
            item.after.as_ref().and_then(|after| {
                let runs = match Place::of(setup, &item.key) {
                    Some(place) => place.flag(after).or_else(|| autorun.flag_by_place(&item.key, after)),
                    None => {
                        autorun.flag(&item.key, after).or_else(|| in_bare_repository(state, hosts, &item.key, after))
                    }
                };
                runs.or_else(|| match after {
                    Node::File { mode, .. } if mode & 0o6000 != 0 => Some(Flag::Setuid),
                    Node::Link { target } => leads_out(setup, state, hosts, &item.key, target.as_path()),
                    _ => None,
                })
            })
        };
    }
}

/// Git takes a folder with a `HEAD` for a repository, whatever its name, and obeys the settings in it.
fn in_bare_repository(state: &State, hosts: &mut Hosts, key: &Key, node: &Node) -> Option<Flag> {
    let is_settings = ["config", "commondir"].iter().any(|name| key.path.name().eq_ignore_ascii_case(name));
    let head = key.parent().filter(|_| is_settings && !node.is_folder())?.join("HEAD");
    let is_staged = state.changes.get(&head).is_some_and(|staged| staged.node.is_some());
    (is_staged || hosts[key.root].as_mut()?.stat(&head.path).ok()?.is_some()).then_some(Flag::GitConfig)
}

/// A link is followed through the staged links, and then through the host's alone, since an apply may
/// take some changes and leave others.
fn leads_out(setup: &Setup, state: &State, hosts: &mut Hosts, link: &Key, target: &Path) -> Option<Flag> {
    let root =
        hosts[link.root].as_ref().map_or_else(|| setup.root(link.root).into(), |host| host.at(&RelPath::default()));
    let mut escapes = |staged_first: bool| {
        escapes(&root, &link.path, target, |path| {
            let staged = state.changes.get(&Key::new(link.root, path.clone())).filter(|_| staged_first);
            let node = staged.map(|staged| staged.node.clone()).unwrap_or_else(|| {
                let host = hosts[link.root].as_mut()?;
                let meta = host.stat(path).ok()?.filter(|meta| !meta.is_file())?;
                host.node(path, &meta).ok()?
            });
            if let Some(Node::Link { target }) = node { Some(target.as_path().to_owned()) } else { None }
        })
    };
    (escapes(true) || escapes(false)).then_some(Flag::LinkOutside)
}

fn escapes(
    root: &Path,
    link: &RelPath,
    target: &Path,
    mut read_link: impl FnMut(&RelPath) -> Option<std::path::PathBuf>,
) -> bool {
    /// The kernel gives up after so many links, so a longer chain leads nowhere.
    const HOPS: usize = 40;
    let mut here = link.parent().unwrap_or_default();
    let mut ahead: Vec<OsString> = Vec::new();
    let mut next = Some(target.to_owned());
    for _ in 0..=HOPS {
        let Some(target) = next.take() else { break };
        let relative = match target.strip_prefix(root) {
            Ok(inside) => {
                here = RelPath::default();
                inside
            }
            Err(_) if target.is_absolute() => return true,
            Err(_) => &target,
        };
        ahead.extend(
            relative.components().rev().filter(|name| *name != Component::CurDir).map(|name| name.as_os_str().into()),
        );
        while next.is_none() {
            let Some(name) = ahead.pop() else { return false };
            if name == ".." {
                let Some(parent) = here.parent() else { return true };
                here = parent;
                continue;
            }
            let path = here.join(name);
            next = read_link(&path);
            if next.is_none() {
                here = path;
            }
        }
    }
    false
}
