//! Reads the settings files of the host's user, and puts copies of them into a view.
//!
//! A copy holds only what was chosen for it. No file is read that the policy hides, or to which a link leads that an
//! agent may have written.

use std::{
    ffi::OsStr,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use super::{Env, View, key_stores, links::Links};
use crate::executor::Access;

/// The largest settings file that is read.
const LIMIT: u64 = 4 << 20;

/// The folder of the private home for copies that cannot lie where their originals do.
const SPARE: &str = ".pvisor/host";

/// The variables of the user whose tools a Run gets.
#[derive(Clone, Copy)]
pub(crate) struct User<'a>(pub(crate) &'a Env);

impl<'a> User<'a> {
    /// A variable that is set and not empty.
    pub(super) fn variable(self, name: &str) -> Option<&'a OsStr> {
        self.0.get(OsStr::new(name)).map(|value| &**value).filter(|value| !value.is_empty())
    }

    pub(super) fn home(self) -> Option<&'a Path> {
        self.variable("HOME").map(Path::new).filter(|home| home.is_absolute())
    }

    /// The folder that a variable such as `XDG_CONFIG_HOME` names, or else its usual place in the home.
    pub(super) fn folder(self, variable: &str, in_home: &str) -> Option<PathBuf> {
        let named = self.variable(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
        named.or_else(|| Some(self.home()?.join(in_home)))
    }

    /// The path with the home in the place of `~`, if it is absolute then.
    pub(super) fn expand(self, path: &Path) -> Option<PathBuf> {
        match path.strip_prefix("~") {
            Ok(rest) => Some(self.home()?.join(rest)),
            Err(_) => path.is_absolute().then(|| path.to_owned()),
        }
    }
}

/// The contents of a regular file of a sensible size. A FIFO in its place does not hold the start up.
pub(super) fn read(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let size = file.metadata().ok().filter(|found| found.is_file() && found.len() <= LIMIT)?.len();
    let mut contents = Vec::with_capacity(size as usize + 1);
    file.take(LIMIT).read_to_end(&mut contents).ok()?;
    Some(contents)
}

impl View {
    /// Whether what lies at a real path may be an agent's work.
    pub(super) fn is_writable(&self, real: &Path) -> bool {
        self.is_staged(real) || self.access(real) == Some(Access::WriteThrough)
    }

    pub(super) fn policy_hides(&self, real: &Path) -> bool {
        self.exceptions.iter().any(|(path, access)| *access == Access::Hidden && real.starts_with(path))
    }

    /// The real path of something that exists and may be read for the Run.
    pub(super) fn source(&self, path: &Path) -> Option<PathBuf> {
        let mut met = Links::default();
        let real = met.follow(path).ok()?;
        let planted = !self.is_writable(&real) && met.places().any(|link| self.is_writable(link));
        let is_hidden = self.policy_hides(&real) || self.access(&real) == Some(Access::Hidden);
        (!planted && !is_hidden && !real.starts_with("/proc")).then_some(real)
    }

    /// The same for a file that goes in whole, which no key store does.
    pub(super) fn whole_source(&self, path: &Path) -> Option<PathBuf> {
        let is_key_store = |real: &Path| self.access(real) == Some(Access::KeyStore) || key_stores::is_in_one(real);
        self.source(path).filter(|real| !is_key_store(real) && !key_stores::is_in_one(path))
    }

    /// Whether commands find the host's own file under this very spelling.
    pub(super) fn shows_as_spelt(&self, path: &Path) -> bool {
        let mut met = Links::default();
        let real = met.follow_loosely(path);
        self.shows(&real) && met.places().all(|link| self.shows(link) || self.links.places().any(|ours| ours == link))
    }

    /// Whether a file can be made at `path`, with nothing of the host's there or on the way.
    pub(super) fn is_vacant(&self, path: &Path) -> bool {
        let in_private_home = path.starts_with(&self.home) && self.access(path) == self.access(&self.home);
        (self.access(path).is_none() || (in_private_home && self.access(path) == Some(Access::System)))
            && !self.is_staged(path)
            && path.components().all(|part| part != std::path::Component::ParentDir)
            && !["/dev", "/proc", "/sys"].iter().any(|own| path.starts_with(own))
            && !self.links.places().any(|link| path.starts_with(link))
            && !self.files.iter().any(|(file, _)| path.starts_with(file) || file.starts_with(path))
    }

    /// A new name in the private home, relative to it, for a copy of `original`.
    pub(super) fn spare_name(&self, original: &Path) -> Option<PathBuf> {
        let name = Path::new(SPARE).join(self.files.len().to_string()).join(original.file_name()?);
        self.is_vacant(&self.home.join(&name)).then_some(name)
    }

    /// Shows one file of the host as it is, under the spelling `path`.
    pub(super) fn show_file(&mut self, path: &Path) {
        let mut met = Links::default();
        met.follow_loosely(path);
        // A copy must not come to lie beyond a link.
        let is_free = |link: &Path| !self.files.iter().any(|(file, _)| file.starts_with(link));
        if let Some(real) = self.whole_source(path).filter(|_| met.places().all(is_free)) {
            self.links.follow_loosely(path);
            if !self.shows(&real) {
                self.add(real, Access::Read);
            }
        }
    }

    /// Points the variables that name copies at the home that the executor has made.
    pub(crate) fn relocate(&self, env: &mut Env, home: &Path) {
        let (planned, made) = (self.home.join(SPARE), home.join(SPARE));
        let moved = |path: PathBuf| path.strip_prefix(&planned).map_or_else(|_| path.clone(), |name| made.join(name));
        for value in env.values_mut().filter(|_| planned != made) {
            if let Ok(joined) = std::env::join_paths(std::env::split_paths(value).map(moved)) {
                *value = joined;
            }
        }
    }
}
