//! Lists the files in which git may have a credential.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{
    git_config,
    view::{Mask, host::read},
};

/// Those of these git folders, of their submodules and worktrees, and of the `settings` files, with all that they
/// include. They need not exist.
pub(in crate::view) fn files(
    git_folders: impl IntoIterator<Item = PathBuf>,
    mut settings: Vec<PathBuf>,
    is_shown: impl Fn(&Path) -> bool,
) -> Vec<(PathBuf, Mask)> {
    let (mut files, mut pending) = (Vec::new(), Vec::from_iter(git_folders));
    while let Some(folder) = pending.pop() {
        if !folder.join("HEAD").is_file() {
            // The name of a submodule can have slashes.
            pending.extend(entries(&folder).filter(|(_, is_folder)| *is_folder).map(|(path, _)| path));
            continue;
        }
        settings.extend(["config", "config.worktree"].map(|name| folder.join(name)));
        pending.extend(["modules", "worktrees"].map(|name| folder.join(name)));
        files.push((folder.join("FETCH_HEAD"), Mask::Logins));
        files.push((folder.join("credentials"), Mask::Empty));
        // A reflog has the command line of each `git pull` and `git fetch`.
        let mut logs = vec![folder.join("logs")];
        while let Some(folder) = logs.pop() {
            for (path, is_folder) in entries(&folder) {
                if is_folder { logs.push(path) } else { files.push((path, Mask::Logins)) }
            }
        }
    }
    let mut seen = HashSet::new();
    while let Some(file) = settings.pop() {
        let Some(real) = file.canonicalize().ok().filter(|real| is_shown(real) && seen.insert(real.clone())) else {
            continue;
        };
        for setting in read(&real).and_then(|contents| git_config::parse(&contents).ok()).unwrap_or_default() {
            if matches!((&*setting.section, &*setting.key), ("include" | "includeif", "path")) {
                settings.push(
                    file.with_file_name(OsStr::from_bytes(
                        setting.text().strip_prefix(b"~/").unwrap_or(setting.text()),
                    )),
                );
            }
        }
        files.push((real, Mask::GitSettings));
    }
    files
}

/// Each with whether it is a folder, and not a link to one.
fn entries(folder: &Path) -> impl Iterator<Item = (PathBuf, bool)> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.path(), entry.file_type().is_ok_and(|kind| kind.is_dir())))
}
