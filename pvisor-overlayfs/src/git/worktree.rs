//! Finding the git folder of a linked worktree.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{Error, Result, path::RelPath, tree::Tree};

/// The real path that a one-line file of `folder` names, after `prefix`.
fn follow(folder: &Path, file: &str, prefix: &[u8]) -> Option<PathBuf> {
    let line = Tree::observe(folder).ok()?.read(&RelPath::default().join(file), 8192).ok()??;
    folder.join(OsStr::from_bytes(line.strip_prefix(prefix)?.trim_ascii())).canonicalize().ok()
}

/// The folder `worktrees/NAME` that holds this worktree's HEAD and index, if `root` is a linked worktree.
///
/// Anyone who can write in the workspace can write its `.git` file, so the folder must name the workspace in turn.
pub(super) fn private_folder(root: &Path) -> Result<Option<PathBuf>> {
    let file = root.join(".git");
    if !file.symlink_metadata().is_ok_and(|found| found.is_file()) {
        return Ok(None);
    }
    let private = follow(root, ".git", b"gitdir:");
    // A submodule or a separate git folder has no back-link to check, and is the host's to name as a root.
    let Some(private) = private.filter(|private| private.join("commondir").exists()) else { return Ok(None) };
    if follow(&private, "gitdir", b"").as_ref() != Some(&file) {
        let cause = "the folder that it names does not link back to it; `git worktree repair` mends a moved worktree";
        return Err(Error::Worktree { path: file, cause: cause.into() });
    }
    Ok(Some(private))
}

/// The repository's git folder, if `root` is a linked worktree.
pub(crate) fn git_folder(root: &Path) -> Result<Option<PathBuf>> {
    let Some(private) = private_folder(root)? else { return Ok(None) };
    // The back-link counts only if the repository itself holds it.
    let holds_it = |common: &PathBuf| private.parent() == Some(&common.join("worktrees"));
    let common = follow(&private, "commondir", b"").filter(holds_it).filter(|common| super::is_git_folder(common));
    let cause = "the folder that it names is not among a repository's worktrees";
    common.map(Some).ok_or_else(|| Error::Worktree { path: root.join(".git"), cause: cause.into() })
}
