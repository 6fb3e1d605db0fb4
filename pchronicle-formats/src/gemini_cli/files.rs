//! Knows the files of `~/.gemini`.

use pchronicle_core::format::FileRole;

use crate::state_folder::{StateFolder, folder_named};

pub(super) const FOLDER: StateFolder = StateFolder {
    locate: |path| match path {
        [folder @ .., "tmp", _, "chats", log] if is_session(log) => Some(folder.len()),
        _ => folder_named(path, ".gemini"),
    },
    logs: &["tmp"],
    side: &[
        "a2a-oauth-tokens.json",
        "antigravity",
        "antigravity-browser-profile",
        "extensions",
        "gemini-credentials.json",
        "google_accounts.json",
        "history",
        "mcp-oauth-tokens-v2.json",
        "mcp-oauth-tokens.json",
        "oauth_creds.json",
        "settings.json",
        "skills",
        "trustedFolders.json",
        "worktrees",
    ],
    among_logs: |path| match path {
        [_, "chats", .., log] if log.ends_with(".json") || log.ends_with(".jsonl") => FileRole::Log,
        // The list of prompts, saved copies of chats, and what tools printed.
        [_, "logs.json" | "checkpoints" | "tool-outputs", ..] => FileRole::Side,
        [_, saved] if saved.starts_with("checkpoint") => FileRole::Side,
        _ => FileRole::Stray,
    },
};

/// Whether a name goes as `session-2026-01-31T15-00-…` does.
fn is_session(name: &str) -> bool {
    name.strip_prefix("session-").is_some_and(|time| time.get(10..11) == Some("T"))
}
