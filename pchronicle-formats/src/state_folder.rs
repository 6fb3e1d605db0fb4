//! Tells an agent's logs from the other files in the folder where it keeps its state, such as `~/.codex`.

use std::collections::HashSet;

use pchronicle_core::format::{FileRole, ListedFile};

/// How one program arranges its state. Paths are given as their components.
pub(crate) struct StateFolder {
    /// How many leading components are the state folder, if the path shows that. A variable can move the folder
    /// and rename it, so the place of a log is a better sign than its name.
    pub(crate) locate: fn(&[&str]) -> Option<usize>,
    /// The subfolders that hold the logs.
    pub(crate) logs: &'static [&'static str],
    /// The files and subfolders that never hold a log.
    pub(crate) side: &'static [&'static str],
    /// The role of a path below one of `logs`.
    pub(crate) among_logs: fn(&[&str]) -> FileRole,
}

impl StateFolder {
    pub(crate) fn survey(&self, root: &str, files: &mut [ListedFile<'_>]) {
        let locate = |file: &ListedFile<'_>| {
            let mut path = components(file.path());
            path.truncate((self.locate)(&path)?);
            Some(path.into_iter().map(str::to_owned).collect::<Vec<_>>())
        };
        let folders: HashSet<_> = files.iter().filter_map(locate).collect();
        let folders: HashSet<Vec<_>> = folders.iter().map(|path| path.iter().map(String::as_str).collect()).collect();
        if folders.is_empty() {
            return;
        }
        let root = components(root).len();
        for file in files {
            let path = components(file.path());
            let Some(depth) = (1..path.len()).rfind(|depth| folders.contains(&path[..*depth])) else { continue };
            file.mark(match &path[depth..] {
                [top, below @ ..] if self.logs.contains(top) => (self.among_logs)(below),
                // Who points inside, say at a work tree that the agent made, wants what is there.
                _ if root > depth => FileRole::Unknown,
                [top, ..] if self.side.contains(top) => FileRole::Side,
                _ => FileRole::Stray,
            });
        }
    }
}

/// The components of a path or a URL, the last one without a suffix of compression.
pub(crate) fn components(path: &str) -> Vec<&str> {
    let path = path.strip_suffix(".gz").or(path.strip_suffix(".zst")).unwrap_or(path);
    path.trim_end_matches(['/', '\\']).split(['/', '\\']).collect()
}

/// How many components lead up to and include the last folder with this name.
pub(crate) fn folder_named(path: &[&str], name: &str) -> Option<usize> {
    path.split_last()?.1.iter().rposition(|folder| *folder == name).map(|at| at + 1)
}

pub(crate) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
}
