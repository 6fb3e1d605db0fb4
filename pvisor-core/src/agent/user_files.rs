//! Copies the user's own instructions and settings into a profile.

use std::{
    ffi::{OsStr, OsString},
    fs,
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use globset::Glob;

use super::{profile::Profile, user_settings, user_text};
use crate::error::{Error, Result};

const MOST_BYTES: u64 = 64 << 20;
const MOST_FILES: usize = 10_000;
const DEEPEST: usize = 16;

/// Whether it is hidden, as `.env` and `.git` are, or holds the packages of a skill's scripts.
fn is_passed_over(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || ["node_modules", "venv", "__pycache__"].iter().any(|it| name == *it)
}

/// Whether a file among the instructions is named like one that holds a key.
fn is_key_file(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let ends_in = |endings: &str| endings.split(' ').any(|ending| name.ends_with(ending));
    let mut words = "credential secret token auth id_rsa id_ecdsa id_ed25519 api_key apikey api-key".split(' ');
    name.starts_with(".env")
        || ends_in(".env .pem .key .p12 .pfx")
        || (!ends_in(".md .py .js .mjs .ts .sh") && words.any(|word| name.contains(word)))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::UserSettings { path: path.to_owned(), cause }
}

struct Copier<'a> {
    profile: &'a mut Profile,
    home: &'a Path,
    bytes_left: u64,
    /// The real paths of the folders that are being copied, so that a link back to one is not followed.
    open: Vec<PathBuf>,
}

impl Copier<'_> {
    fn read(&mut self, source: &Path) -> io::Result<Vec<u8>> {
        let mut contents = Vec::new();
        fs::File::open(source)?.take(self.bytes_left + 1).read_to_end(&mut contents)?;
        let left =
            self.bytes_left.checked_sub(contents.len() as u64).filter(|_| self.profile.copied.len() < MOST_FILES);
        let too_much =
            || io::Error::other(format!("at most {MOST_FILES} files of {MOST_BYTES} bytes in all are copied"));
        self.bytes_left = left.ok_or_else(too_much)?;
        Ok(contents)
    }

    /// Copies a file or a folder. Links are followed, since people keep these in a repository of dotfiles.
    fn copy(&mut self, source: &Path, target: &Path) -> Result<()> {
        let Ok(real) = source.canonicalize() else { return Ok(()) };
        if real.is_file() && !is_key_file(source) && !is_key_file(&real) {
            let contents = self.read(&real).map_err(unreadable(source))?;
            match String::from_utf8(contents) {
                Ok(text) if text.contains("PRIVATE KEY-----") => {}
                Ok(text) => {
                    self.profile.copied.insert(target.to_owned(), user_text::without_credentials(&text).into());
                    if target.extension().is_some_and(|ending| ending == "md") {
                        self.copy_imports(&text, source, target)?;
                    }
                }
                Err(binary) => drop(self.profile.copied.insert(target.to_owned(), binary.into_bytes())),
            }
        } else if real.is_dir() && self.open.len() < DEEPEST && !self.open.iter().any(|open| open.starts_with(&real)) {
            self.copy_entries(&real, target, |_| true)?;
        }
        Ok(())
    }

    /// Copies what instructions import from the home, to where the agent will look for it.
    fn copy_imports(&mut self, text: &str, source: &Path, target: &Path) -> Result<()> {
        for import in user_text::imports(text).map(Path::new) {
            let (from, to) = match import.strip_prefix("~").or(import.strip_prefix(self.home)) {
                Ok(within) => (self.home.join(within), within.to_owned()),
                Err(_) => (source.with_file_name(import), target.with_file_name(import)),
            };
            let to = to.components().try_fold(PathBuf::new(), |mut plain, part| match part {
                Component::Normal(name) => Some(plain.join(name)),
                Component::CurDir => Some(plain),
                Component::ParentDir => plain.pop().then_some(plain),
                _ => None,
            });
            if let Some(to) = to.filter(|to| !self.profile.copied.contains_key(to) && self.open.len() < DEEPEST) {
                self.open.push(from.clone());
                self.copy(&from, &to)?;
                self.open.pop();
            }
        }
        Ok(())
    }

    fn copy_entries(&mut self, folder: &Path, target: &Path, is_wanted: impl Fn(&OsString) -> bool) -> Result<()> {
        self.open.push(folder.to_owned());
        for entry in fs::read_dir(folder).map_err(unreadable(folder))? {
            let name = entry.map_err(unreadable(folder))?.file_name();
            if is_wanted(&name) && !is_passed_over(&name) {
                self.copy(&folder.join(&name), &target.join(name))?;
            }
        }
        self.open.pop();
        Ok(())
    }
}

impl Profile {
    /// Copies the user's own instructions, skills and settings for this agent into the private home, without their
    /// credentials. It reads `HOME`, and the variable with which the agent's folder can be moved.
    ///
    /// Call it last, since it copies what the profile names by then.
    pub fn with_user_settings(self) -> Result<Self> {
        let home = std::env::home_dir().ok_or_else(|| unreadable("~".as_ref())(io::Error::other("HOME is not set")))?;
        self.copy_user_files(&home, |name| std::env::var_os(name))
    }

    /// Does the same for the user whose home this is, and reads no variable.
    pub fn with_user_settings_from(self, home: impl AsRef<Path>) -> Result<Self> {
        self.copy_user_files(home.as_ref(), |_| None)
    }

    fn copy_user_files(mut self, home: &Path, variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let user = self.user.clone();
        let on_host = |path: &Path| {
            let moved = user.moved_by.iter().find_map(|(folder, name)| {
                Some(Path::new(&variable(name).filter(|it| !it.is_empty())?).join(path.strip_prefix(folder).ok()?))
            });
            moved.unwrap_or_else(|| home.join(path))
        };
        let mut copier = Copier { profile: &mut self, home, bytes_left: MOST_BYTES, open: Vec::new() };
        // The folder of a path on the host, and whether a name in it matches the path's last part.
        let locate = |path: &Path| -> Result<Option<_>> {
            let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
            let pattern = Glob::new(&name.to_string_lossy()).map_err(io::Error::other).map_err(unreadable(path))?;
            let source = on_host(folder).canonicalize().ok().filter(|source| source.is_dir());
            Ok(source.map(|source| (source, folder.to_owned(), pattern.compile_matcher())))
        };
        for path in &user.instructions {
            if let Some((source, folder, pattern)) = locate(path)? {
                copier.copy_entries(&source, &folder, |name| pattern.is_match(name))?;
            }
        }
        for (path, keys) in &user.settings {
            let Some((source, folder, pattern)) = locate(path)? else { continue };
            for entry in fs::read_dir(&source).map_err(unreadable(&source))? {
                let entry = entry.map_err(unreadable(&source))?;
                let (file, target) = (entry.path(), folder.join(entry.file_name()));
                if pattern.is_match(entry.file_name()) && file.is_file() {
                    let kept = copier.read(&file).and_then(|contents| user_settings::keep(&target, &contents, keys));
                    let kept = user_text::without_credentials(&kept.map_err(unreadable(&file))?);
                    copier.profile.copied.insert(target, kept.into());
                }
            }
        }
        Ok(self)
    }
}
