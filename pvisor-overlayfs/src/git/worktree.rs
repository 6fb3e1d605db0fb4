//! Finds the git folder of a work tree that does not hold it, and the work tree around a workspace.
//!
//! Anyone who can write in a folder can write a `.git` file there, or delete one. So a git folder counts only if
//! something in it, which they could not write, shows that the folder belongs to it.

use std::{
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use pvisor_core::driver::git_setting;

use super::index::{self, Layout};
use crate::{Error, Result, contents::PACKED, path::RelPath, tree::Tree};

/// The folders of one work tree.
#[derive(Clone, Debug)]
pub(crate) struct Checkout {
    pub(crate) top: PathBuf,
    /// The folder with its HEAD and its index.
    pub(crate) private: PathBuf,
    /// The folder with the objects and the refs. It is another only for a linked worktree.
    pub(crate) common: PathBuf,
}

/// A regular file of `folder`, which is reached by no link.
pub(crate) fn read(folder: &Path, file: &str, limit: u64) -> Option<Vec<u8>> {
    Tree::observe(folder).ok()?.read(&RelPath::default().join(file), limit).ok()?
}

/// The real path that a one-line file of `folder` names, after `prefix`.
fn follow(folder: &Path, file: &str, prefix: &[u8]) -> Option<PathBuf> {
    let line = read(folder, file, 8192)?;
    folder.join(OsStr::from_bytes(line.strip_prefix(prefix)?.trim_ascii())).canonicalize().ok()
}

impl Checkout {
    /// The work tree whose top is this real path.
    ///
    /// # Errors
    /// [`Error::Worktree`] if it poses as a linked worktree of a repository that does not know it.
    pub(crate) fn at(top: &Path) -> Result<Option<Self>> {
        let file = top.join(".git");
        let checkout =
            |private: &Path, common: &Path| Self { top: top.into(), private: private.into(), common: common.into() };
        let Ok(found) = file.symlink_metadata() else { return Ok(None) };
        if found.is_dir() {
            return Ok(super::is_git_folder(&file).then(|| checkout(&file, &file)));
        }
        let Some(private) = follow(top, ".git", b"gitdir:") else { return Ok(None) };
        if !private.join("commondir").exists() {
            return Ok((super::is_git_folder(&private) && owns(&private, top)).then(|| checkout(&private, &private)));
        }
        let refuse = |cause: &str| Error::Worktree { path: file.clone(), cause: cause.into() };
        if follow(&private, "gitdir", b"").as_ref() != Some(&file) {
            return Err(refuse(
                "the folder that it names does not link back to it; `git worktree repair` mends a moved worktree",
            ));
        }
        // The back-link counts only if the repository itself holds it.
        let holds_it = |common: &PathBuf| private.parent() == Some(&common.join("worktrees"));
        let common = follow(&private, "commondir", b"").filter(holds_it).filter(|common| super::is_git_folder(common));
        let common = common.ok_or_else(|| refuse("the folder that it names is not among a repository's worktrees"))?;
        Ok(Some(checkout(&private, &common)))
    }

    /// The work tree that git finds from this real path. Like git, it stays on one filesystem.
    pub(crate) fn around(folder: &Path) -> Option<Self> {
        let device = |folder: &Path| folder.metadata().map(|found| found.dev()).ok();
        let top = folder.ancestors().find(|above| above.join(".git").symlink_metadata().is_ok())?;
        Self::at(top).ok()?.filter(|_| device(top) == device(folder))
    }

    /// Whether a folder below the top is a part of the repository, which can be staged without the rest.
    ///
    /// The index must have a file in it. A scratch folder is no part, nor is a repository whose `.git` was deleted.
    /// It must have none that is `hidden`, since git would show that.
    pub(crate) fn can_stage_part(&self, folder: &Path, hidden: &[PathBuf]) -> bool {
        let Some(prefix) = RelPath::below(&self.top, folder).map(|below| [below.bytes(), b"/"].concat()) else {
            return false;
        };
        // Anyone can make a repository in a shared folder such as /tmp.
        let owner = |path: &Path| path.metadata().map(|found| found.uid()).ok();
        let owners = [owner(folder), Some(rustix::process::geteuid().as_raw())];
        let (bytes, mut found) = (read(&self.private, "index", index::LIMIT).unwrap_or_default(), false);
        let hidden: Vec<RelPath> = hidden.iter().filter_map(|path| RelPath::below(&self.top, path)).collect();
        let mut shows_hidden = false;
        let layout = Layout::of(&bytes, |entry| {
            found |= entry.path.starts_with(&prefix);
            // An entry can also stand for a folder: a submodule, or one that a sparse index leaves out.
            let path = Path::new(OsStr::from_bytes(entry.path));
            shows_hidden |= hidden.iter().any(|it| path.starts_with(it.as_path()) || it.as_path().starts_with(path));
        });
        found
            && !shows_hidden
            && layout.is_some_and(|layout| !layout.is_split())
            && owners.contains(&owner(&self.private))
    }
}

/// Whether `top` is the work tree of a submodule's git folder, or of one that `--separate-git-dir` made.
fn owns(git_folder: &Path, top: &Path) -> bool {
    let files = ["config.worktree", "config"].map(|file| read(git_folder, file, PACKED).unwrap_or_default());
    let setting = |key| files.iter().find_map(|file| git_setting(file, "core", key));
    if let Some(named) = setting("worktree") {
        return git_folder.join(OsStr::from_bytes(&named)).canonicalize().is_ok_and(|named| named == top);
    }
    // A separate git folder does not name its work tree. One called `.git` has its own.
    !git_folder.ends_with(".git")
        && setting("bare").is_none_or(|bare| bare == b"false")
        && (were_made_together(git_folder, top).unwrap_or(false) || has_indexed(git_folder, top))
}

/// Git writes the `.git` file, and straight afterwards fills the git folder. No program can set these times.
fn were_made_together(git_folder: &Path, top: &Path) -> Option<bool> {
    let file = top.join(".git").symlink_metadata().ok()?;
    let written = UNIX_EPOCH + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    let filled = git_folder.join("objects").metadata().ok()?.created().ok()?;
    Some(filled.duration_since(written).ok()? < Duration::from_secs(1))
}

/// Whether the index knows one of the files in `top` by its inode and its change time, which no copy has.
fn has_indexed(git_folder: &Path, top: &Path) -> bool {
    let (Ok(mut tree), mut found) = (Tree::observe(top), false) else { return false };
    let mut is_there = |entry: &index::Entry<'_>| {
        let file = tree.open_file(&RelPath::parse(entry.path)?).ok()??.metadata().ok()?;
        Some([file.ino() as u32, file.ctime() as u32] == entry.inode_and_change_time())
    };
    let bytes = read(git_folder, "index", index::LIMIT).unwrap_or_default();
    Layout::of(&bytes, |entry| found = found || is_there(&entry) == Some(true));
    found
}
