//! Knows the files of `~/.claude`.

use pchronicle_core::format::{FileRole, ListedFile};

use crate::state_folder::{StateFolder, components, folder_named, is_uuid};

const FOLDER: StateFolder = StateFolder {
    locate: |path| match path {
        [folder @ .., "projects", project, log] if is_project(project) && is_session(log) => Some(folder.len()),
        _ => folder_named(path, ".claude"),
    },
    logs: &["projects"],
    side: &[
        "backups",
        "cache",
        "daemon",
        "debug",
        "file-history",
        "history.jsonl",
        "ide",
        "jobs",
        "keybindings.json",
        "local",
        "paste-cache",
        "plans",
        "plugins",
        "session-env",
        "sessions",
        "settings.json",
        "settings.local.json",
        "shell-snapshots",
        "skills",
        "statsig",
        "tasks",
        "teams",
        "telemetry",
        "todos",
        "worktrees",
    ],
    among_logs: |path| match path {
        [_, "memory", _, ..] | [_, _, "tool-results", _, ..] => FileRole::Side,
        [_, log] | [_, _, "subagents", .., log] if log.ends_with(".jsonl") => FileRole::Log,
        _ => FileRole::Stray,
    },
};

pub(super) fn survey(root: &str, files: &mut [ListedFile<'_>]) {
    FOLDER.survey(root, files);
    // These are known wherever a project's folder was copied to.
    for file in files {
        let path = components(file.path());
        let Some((&name, folders)) = path.split_last() else { continue };
        let is_side = match name {
            ".claude.json" | ".credentials.json" | "sessions-index.json" => true,
            "journal.jsonl" => folders.contains(&"subagents"),
            _ => name.starts_with("agent-") && name.ends_with(".meta.json"),
        };
        match folders.iter().rposition(|folder| is_uuid(folder)).map(|at| &folders[at + 1..]) {
            _ if is_side => file.mark(FileRole::Side),
            Some(["tool-results", ..]) => file.mark(FileRole::Side),
            Some(["workflows", ..]) => file.mark(FileRole::Stray),
            _ => {}
        }
    }
}

/// A project's folder is its absolute path with dashes for slashes, and on Windows for the drive's colon.
fn is_project(name: &str) -> bool {
    name.starts_with('-') || name.get(1..3) == Some("--")
}

fn is_session(name: &str) -> bool {
    name.strip_suffix(".jsonl").is_some_and(is_uuid)
}
