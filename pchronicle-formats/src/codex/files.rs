//! Knows the files of `~/.codex`.

use pchronicle_core::format::FileRole;

use crate::state_folder::{StateFolder, folder_named};

pub(super) const FOLDER: StateFolder = StateFolder {
    locate: |path| match path {
        [folder @ .., "sessions", _, _, _, log] | [folder @ .., "archived_sessions", log] if is_rollout(log) => {
            Some(folder.len())
        }
        _ => folder_named(path, ".codex"),
    },
    logs: &["sessions", "archived_sessions"],
    side: &[
        ".credentials.json",
        ".sandbox-secrets",
        ".tmp",
        "auth.json",
        "cache",
        "history.jsonl",
        "log",
        "memories",
        "models_cache.json",
        "packages",
        "plugins",
        "secrets",
        "session_index.jsonl",
        "shell_snapshots",
        "skills",
        "tmp",
        "vendor_imports",
        "worktrees",
    ],
    among_logs: |path| match path {
        [.., log] if is_rollout(log) => FileRole::Log,
        _ => FileRole::Stray,
    },
};

fn is_rollout(name: &str) -> bool {
    name.starts_with("rollout-") && name.ends_with(".jsonl")
}
