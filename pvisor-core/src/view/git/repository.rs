//! Reads the workspace's repository as far as the conditions of `includeIf` ask about it.
//!
//! An agent may have written all of it, so it only chooses among settings that the user wrote.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use globset::GlobBuilder;

use crate::{
    git_config::{self, Setting},
    view::{
        host::{User, read},
        links::Links,
    },
};

#[derive(Default)]
pub(super) struct Repository {
    /// The top of the work tree.
    pub(super) top: PathBuf,
    pub(super) git_folder: PathBuf,
    /// The git folder that linked worktrees share.
    pub(super) common: PathBuf,
    branch: Option<Vec<u8>>,
    /// Its own settings.
    pub(super) settings: Vec<Setting>,
}

impl Repository {
    pub(super) fn around(workspace: &Path) -> Option<Self> {
        let line = |file: PathBuf, prefix: &[u8]| Some(read(&file)?.strip_prefix(prefix)?.trim_ascii().to_vec());
        let follow = |folder: &Path, file: &str, prefix: &[u8]| {
            folder.join(OsStr::from_bytes(&line(folder.join(file), prefix)?)).canonicalize().ok()
        };
        let top = workspace.ancestors().find(|folder| folder.join(".git").exists())?;
        let git_folder = follow(top, ".git", b"gitdir:").unwrap_or_else(|| top.join(".git"));
        let common = follow(&git_folder, "commondir", b"").unwrap_or_else(|| git_folder.clone());
        let files = [common.join("config"), git_folder.join("config.worktree")];
        let settings = files.iter().filter_map(|file| git_config::parse(&read(file)?).ok()).flatten().collect();
        Some(Self {
            branch: line(git_folder.join("HEAD"), b"ref: refs/heads/"),
            top: top.to_owned(),
            git_folder,
            common,
            settings,
        })
    }

    /// Whether a condition holds here. One on the git folder must have been through [`absolute`].
    pub(super) fn meets(&self, condition: &[u8]) -> bool {
        let Some((keyword, pattern)) = str::from_utf8(condition).ok().and_then(|text| text.split_once(':')) else {
            return false;
        };
        let below = if pattern.ends_with('/') { "**" } else { "" };
        match (keyword, pattern.strip_prefix("remote.*.url:")) {
            ("gitdir" | "gitdir/i", _) => {
                let anywhere = if pattern.starts_with('/') { "" } else { "**/" };
                matches(
                    &format!("{anywhere}{pattern}{below}"),
                    keyword == "gitdir/i",
                    self.git_folder.as_os_str().as_bytes(),
                )
            }
            ("onbranch", _) => {
                self.branch.as_ref().is_some_and(|name| matches(&format!("{pattern}{below}"), false, name))
            }
            ("hasconfig", Some(pattern)) => {
                let mut urls = self.settings.iter().filter(|it| it.section == "remote" && it.key == "url");
                urls.any(|url| matches(pattern, false, url.text()))
            }
            _ => false,
        }
    }
}

fn matches(pattern: &str, any_case: bool, text: &[u8]) -> bool {
    // Compiling a pattern takes longer than all the rest, and most are a plain folder.
    if let Some(folder) =
        pattern.strip_suffix("**").filter(|it| it.ends_with('/') && !it.contains(['*', '?', '[', '\\']))
    {
        let start = text.get(..folder.len()).unwrap_or_default();
        return if any_case { start.eq_ignore_ascii_case(folder.as_bytes()) } else { start == folder.as_bytes() };
    }
    let pattern = pattern.replace('{', "\\{").replace('}', "\\}");
    let glob = GlobBuilder::new(&pattern).literal_separator(true).case_insensitive(any_case).build();
    glob.is_ok_and(|glob| glob.compile_matcher().is_match(OsStr::from_bytes(text)))
}

/// A condition of `file` on the git folder, with a pattern that means the same wherever the file's copy lies. Commands
/// start in the workspace's real path, so the pattern's leading folders become real ones too.
pub(super) fn absolute(condition: &[u8], file: &Path, user: User<'_>) -> Option<Vec<u8>> {
    let (keyword, pattern) = str::from_utf8(condition).ok()?.split_once(':')?;
    if !matches!(keyword, "gitdir" | "gitdir/i") {
        return None;
    }
    let plain = &pattern[..pattern.find(['*', '?', '[', '\\']).unwrap_or(pattern.len())];
    let (folder, rest) = pattern.split_at(plain.rfind('/')? + 1);
    let folder = match folder.strip_prefix("./") {
        Some(below) => file.parent()?.join(below),
        None => user.expand(Path::new(folder))?,
    };
    let mut absolute = format!("{keyword}:");
    for letter in Links::default().follow_loosely(&folder).to_str()?.trim_end_matches('/').chars() {
        absolute.extend("*?[\\".contains(letter).then_some('\\').into_iter().chain([letter]));
    }
    Some(format!("{absolute}/{rest}").into())
}
