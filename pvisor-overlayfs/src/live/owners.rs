//! Finding the files of other users and groups that would make an overlay fail an Attempt.
//!
//! An ordinary user's boundary knows one user and one group, so the overlay cannot copy up a file of another, nor
//! anything in a folder of another. Root's knows them all, but has no right there beyond the mode's.

use std::{collections::VecDeque, path::Path};

use rustix::{
    fs::{self, Access, AtFlags, FileType},
    process,
};

use crate::{Result, path::RelPath, printable, tree::Tree};

/// The start must not grow with the workspace. So the search ends after this many paths, and after reading this many names.
const MOST_PATHS: usize = 1500;
const MOST_NAMES: usize = 6000;
/// A folder's files mostly have one owner, so all but this many of them wait until every folder has had its turn.
const SAMPLE: usize = 2;
/// What is in these waits too, or it would use up the search before the sources are reached.
const BULKY: [&str; 3] = [".git", "node_modules", "site-packages"];

/// Why `root` needs a copy: it has something that the host's user can change, and could not through an overlay.
pub(super) fn obstacle(root: &Path) -> Result<Option<String>> {
    let mut host = Tree::observe(root)?;
    let us = (process::geteuid().as_raw(), process::getegid().as_raw());
    // Each path comes with whether a folder above it is foreign.
    let (mut first, mut later) = (VecDeque::from([(RelPath::default(), false)]), VecDeque::new());
    let mut names = 0..MOST_NAMES;
    for _ in 0..MOST_PATHS {
        let Some((path, is_below_foreign)) = first.pop_front().or_else(|| later.pop_front()) else { break };
        // What cannot be looked at cannot be written either.
        let Ok(Some(meta)) = host.stat(&path) else { continue };
        let is_foreign = is_below_foreign || meta.owner != us;
        if is_foreign
            && (meta.owner.0 == us.0
                || fs::accessat(host.parent(&path)?, path.name(), Access::WRITE_OK, AtFlags::EACCESS).is_ok())
        {
            let relation = if meta.owner == us { "is in a folder of" } else { "belongs to" };
            return Ok(Some(format!("{} {relation} another user or group", printable::path(host.at(&path)))));
        }
        if meta.is_folder() && !names.is_empty() {
            let (mut sample, is_bulky) = (0..SAMPLE, BULKY.iter().any(|name| path.name() == *name));
            let _ = host.scan(&path, |name, kind| {
                match kind {
                    FileType::Symlink => {}
                    _ if is_bulky => later.push_back((path.join(name), is_foreign)),
                    FileType::RegularFile if sample.next().is_none() => later.push_back((path.join(name), is_foreign)),
                    _ => first.push_back((path.join(name), is_foreign)),
                }
                names.next().is_some()
            });
        }
    }
    Ok(None)
}
