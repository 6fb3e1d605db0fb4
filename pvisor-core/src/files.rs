//! The workspace, for the host's file tools.

use std::{
    io,
    ops::Deref,
    path::{Path, PathBuf},
};

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use crate::driver::Presence;

/// The workspace as commands see it: staged, and with the same paths hidden or read-only.
///
/// It is a [`Dir`], so no path and no link leads out of it. Keep it only for the length of a tool call,
/// since file changes are attributed to whoever could have made them.
///
/// Remove and rename through this type's own methods, and not through a `Dir` that you take from it.
/// The kernel keeps commands from moving a hidden or read-only path, but would let the host do it.
#[derive(Debug)]
pub struct Files<'a> {
    dir: &'a Dir,
    guarded: Vec<PathBuf>,
    _presence: Presence,
}

impl Deref for Files<'_> {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        self.dir
    }
}

impl<'a> Files<'a> {
    pub(crate) fn new(dir: &'a Dir, guarded: Vec<PathBuf>, presence: Presence) -> Self {
        Self { dir, guarded, _presence: presence }
    }

    /// Runs `act` on the folder that holds `path` and its name there, unless it is or holds a guarded path.
    fn unguarded<T>(&self, path: &Path, act: impl FnOnce(&Dir, &Path) -> io::Result<T>) -> io::Result<T> {
        let refuse = |kind, why| Err(io::Error::new(kind, format!("{} {why}", path.display())));
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return refuse(io::ErrorKind::InvalidInput, "does not end in a name");
        };
        // Opened step by step and never through a link, so that a command cannot swap one in after the check.
        let (mut folder, mut real) = (self.dir.try_clone()?, PathBuf::new());
        for step in self.dir.canonicalize(Path::new(".").join(parent))?.iter().filter(|step| *step != ".") {
            folder = folder.open_dir_nofollow(step)?;
            real.push(step);
        }
        real.push(name);
        if self.guarded.iter().any(|guarded| guarded.starts_with(&real)) {
            return refuse(io::ErrorKind::ResourceBusy, "is or holds a path that the policy guards");
        }
        act(&folder, name.as_ref())
    }

    /// Renames a file, or a folder that the Attempt made. An existing folder needs a command, such as `mv`.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        self.unguarded(from.as_ref(), |source, old| {
            self.unguarded(to.as_ref(), |target, new| source.rename(old, target, new))
        })
    }

    /// Removes a file or a link.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.unguarded(path.as_ref(), |folder, name| folder.remove_file(name))
    }

    /// Removes an empty folder.
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.unguarded(path.as_ref(), |folder, name| folder.remove_dir(name))
    }

    /// Removes a folder with all that is in it.
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.unguarded(path.as_ref(), |folder, name| folder.remove_dir_all(name))
    }
}
