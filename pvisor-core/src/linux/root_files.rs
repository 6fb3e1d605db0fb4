//! Keeps root's private files in the system's folders from the commands of a host that runs as root.
//!
//! Commands have the host's user id, so they own those files. An overlay checks each access against the rights of
//! whoever mounted it, so one that a stranger mounts closes them all, at no cost for a large folder. Where there can be
//! no such overlay, the files are looked for and covered one by one.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::script::{Script, call};
use crate::executor::{Access, Plan};

/// A user and a group that own nothing.
pub(super) const STRANGER: u32 = 65533;

/// Adds the calls after which the init reaches files as the stranger.
pub(super) fn become_stranger(script: &mut Script<'_>) {
    call!(script, SYS_setgroups, 0, 0);
    call!(script, SYS_setfsgid, STRANGER);
    call!(script, SYS_setfsuid, STRANGER);
}

pub(super) fn become_root(script: &mut Script<'_>) {
    call!(script, SYS_setfsuid, 0);
    call!(script, SYS_setfsgid, rustix::process::getegid().as_raw());
    let groups = rustix::process::getgroups().unwrap_or_default();
    let list: Vec<u8> = groups.iter().flat_map(|group| group.as_raw().to_ne_bytes()).collect();
    // A host in a container may have groups that the container does not know.
    let restored = call!(script, SYS_setgroups, groups.len(), &list[..]);
    script.optional(restored);
}

/// Whether other users can read a file, or enter a folder.
pub(super) fn is_public(path: &Path) -> bool {
    path.symlink_metadata().map_or(true, |found| found.mode() & if found.is_dir() { 0o001 } else { 0o004 } != 0)
}

/// The outermost private folder on the way to `path` in one of the plan's [`public_only`](Plan::public_only) folders.
pub(super) fn private_folder_above<'a>(plan: &Plan, path: &'a Path) -> Option<&'a Path> {
    let top = plan.public_only.iter().find(|top| path.starts_with(top))?;
    let between = path.ancestors().skip(1).take_while(|folder| folder.starts_with(top) && folder != top);
    // What the policy shows on the way is shown with all that it holds.
    let is_shown = |folder: &Path| {
        let named = plan.paths.iter().filter(|(_, access)| matches!(access, Access::Read | Access::WriteThrough));
        let mut shown = named.map(|(path, _)| path).chain(plan.staged.iter().map(|root| &root.path));
        shown.any(|shown| shown.starts_with(top) && folder.starts_with(shown))
    };
    let is_own = |folder: &Path| folder == plan.home || plan.paths.iter().any(|(path, _)| path == folder);
    between.filter(|folder| !is_public(folder)).last().filter(|folder| !is_shown(folder) && !is_own(folder))
}

/// The outermost private files and folders below `top`, apart from those in places that `is_settled`.
pub(super) fn find(top: &Path, is_settled: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let (mut found, mut pending) = (Vec::new(), vec![top.to_owned()]);
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let (path, Ok(kind)) = (entry.path(), entry.file_type()) else { continue };
            if kind.is_symlink() || is_settled(&path) {
                continue;
            }
            if !is_public(&path) {
                found.push(path);
            } else if kind.is_dir() {
                pending.push(path);
            }
        }
    }
    found
}

/// What the Evidence says of the plan's [`public_only`](Plan::public_only) folders.
pub(super) fn note(plan: &Plan) -> Option<String> {
    let folders: Vec<_> = plan.public_only.iter().map(|folder| folder.to_string_lossy()).collect();
    (!folders.is_empty()).then(|| format!("root's private files are hidden in {}", folders.join(", ")))
}
