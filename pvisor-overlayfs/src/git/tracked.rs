//! Which of the host's files git tracks, whatever repository, worktree or submodule they lie in.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::index::{self, Index};
use crate::{path::RelPath, tree::Tree};

enum Folder {
    Plain,
    /// The top of a work tree, with its index's paths if they can be read.
    Top(Option<HashSet<Vec<u8>>>),
}

#[derive(Default)]
pub(crate) struct Tracked(HashMap<PathBuf, Folder>);

impl Tracked {
    /// Whether `file` is in the index of the nearest work tree above it, or that index cannot be read.
    pub(crate) fn may_hold(&mut self, file: &Path) -> bool {
        for folder in file.ancestors().skip(1) {
            if let Folder::Top(paths) = self.0.entry(folder.to_owned()).or_insert_with(|| examine(folder)) {
                let name = file.strip_prefix(folder).unwrap_or(file).as_os_str().as_bytes();
                return paths.as_ref().is_none_or(|paths| index::holds(paths, name));
            }
        }
        false
    }
}

fn examine(folder: &Path) -> Folder {
    let read = |folder: &Path, name: &str, limit| {
        Tree::observe(folder).ok()?.read(&RelPath::default().join(name), limit).ok().flatten()
    };
    let git = match read(folder, ".git", 4096) {
        Some(link) => folder.join(OsStr::from_bytes(link.strip_prefix(b"gitdir:").unwrap_or(&link).trim_ascii())),
        None if folder.join(".git").exists() => folder.join(".git"),
        None => return Folder::Plain,
    };
    if git.is_dir() && !git.join("index").exists() {
        return Folder::Top(Some(HashSet::new()));
    }
    let read = |name: &str| read(&git.canonicalize().ok()?, name, index::LIMIT);
    Folder::Top(
        read("index").and_then(|bytes| Index::parse(&bytes, read)).map(|index| index.paths.into_iter().collect()),
    )
}
