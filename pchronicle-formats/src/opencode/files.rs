//! Knows the files of `~/.local/share/opencode`.

use pchronicle_core::format::{FileRole, ListedFile};

use crate::state_folder::{StateFolder, components};

const FOLDER: StateFolder = StateFolder {
    locate: |path| path.split_last().filter(|(name, _)| is_database(name)).map(|(_, folder)| folder.len()),
    logs: &[],
    // `storage` is the store of earlier versions, which opencode has copied into the database.
    side: &["auth.json", "mcp-auth.json", "repos", "snapshot", "storage", "tool-output", "worktree"],
    among_logs: |_| FileRole::Stray,
};

pub(super) fn survey(root: &str, files: &mut [ListedFile<'_>]) {
    FOLDER.survey(root, files);
    for file in files {
        match components(file.path())[..] {
            [.., name] if is_database(name) => file.mark(FileRole::Store),
            [.., "opencode", "auth.json" | "mcp-auth.json"] => file.mark(FileRole::Side),
            _ => {}
        }
    }
}

/// Builds other than the release add their channel to the name.
pub(super) fn is_database(name: &str) -> bool {
    name == "opencode.db" || (name.starts_with("opencode-") && name.ends_with(".db"))
}
