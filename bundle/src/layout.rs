//! A Bundle's folder, and the names in it.

use std::{
    fs::{File, TryLockError},
    io::{self, Read},
    path::{Path, PathBuf},
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt};
use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result, error::During, internal::folder};

/// The version of the manifest, the journal, the Run record and the files in `state`.
pub(crate) const VERSION: u64 = 1;

pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const JOURNAL: &str = "events.jsonl";
pub(crate) const RUN_RECORD: &str = "run.jsonl";
/// It exists until the seal, and tells a crash from a manifest that was removed.
pub(crate) const UNSEALED: &str = "unsealed";
pub(crate) const BLOBS: &str = "blobs";
pub(crate) const STATE: &str = "state";

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) path: PathBuf,
    pub(crate) dir: Dir,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    body: T,
}

impl Layout {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let opened = path.canonicalize().and_then(|path| {
            let dir = Dir::open_ambient_dir(&path, ambient_authority())?;
            Ok(Self { path, dir })
        });
        match opened {
            Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                Err(Error::NotABundle { path: path.to_owned() })
            }
            other => other.during("opening", path),
        }
    }

    /// Makes `path` a private folder and takes it, by creating and locking its journal.
    pub(crate) fn claim(path: &Path) -> Result<(Self, File)> {
        std::fs::create_dir_all(path).during("creating", path)?;
        let layout = Self::open(path)?;
        if layout.dir.entries().during("listing", path)?.next().is_some() {
            return Err(layout.occupied());
        }
        #[cfg(unix)]
        std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .during("restricting", path)?;
        let journal = match layout.dir.open_with(JOURNAL, OpenOptions::new().append(true).create_new(true)) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                return Err(Error::InUse { path: layout.path });
            }
            other => other.during("creating", layout.at(JOURNAL))?.into_std(),
        };
        // Anyone else who holds the lock of a journal this new is only looking.
        journal.lock().during("locking", layout.at(JOURNAL))?;
        Ok((layout, journal))
    }

    fn occupied(&self) -> Error {
        let path = self.path.clone();
        if self.is_live() { Error::InUse { path } } else { Error::NotEmpty { path } }
    }

    /// Whether a recorder holds the journal. The kernel drops the lock when its process dies.
    pub(crate) fn is_live(&self) -> bool {
        folder::open_regular(&self.dir, JOURNAL).is_ok_and(|journal| {
            let held = matches!(journal.try_lock_shared(), Err(TryLockError::WouldBlock));
            // Closing is not enough: a child that is being spawned shares the descriptor for a moment.
            let _ = journal.unlock();
            held
        })
    }

    pub(crate) fn at(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Result<File> {
        folder::open_regular(&self.dir, name).during("opening", self.at(name))
    }

    pub(crate) fn append(&self, name: &str) -> Result<File> {
        self.read(name)?;
        let file = self.dir.open_with(name, OpenOptions::new().read(true).append(true).follow(FollowSymlinks::No));
        Ok(file.during("opening", self.at(name))?.into_std())
    }

    /// Opens a subfolder, which is made on first use.
    pub(crate) fn subfolder(&self, name: &str) -> Result<Dir> {
        match self.dir.create_dir(name) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
            _ => self.dir.open_dir_nofollow(name),
        }
        .during("opening", self.at(name))
    }

    pub(crate) fn damaged(&self, name: &str, cause: impl ToString) -> Error {
        Error::Damaged { path: self.at(name), cause: cause.to_string() }
    }

    pub(crate) fn check_version(&self, name: &str, found: u64) -> Result<()> {
        if found > VERSION {
            return Err(Error::NewerVersion { path: self.at(name), found, supported: VERSION });
        }
        Ok(())
    }

    /// Parses a versioned document. The version is read first, since a newer one may have any shape.
    pub(crate) fn parse<T: DeserializeOwned>(&self, name: &str, bytes: &[u8]) -> Result<T> {
        #[derive(Deserialize)]
        struct Head {
            version: u64,
        }
        let head: Head = serde_json::from_slice(bytes).map_err(|cause| self.damaged(name, cause))?;
        self.check_version(name, head.version)?;
        serde_json::from_slice(bytes).map_err(|cause| self.damaged(name, cause))
    }

    pub(crate) fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let mut bytes = Vec::new();
        match folder::open_regular(&self.dir, name).and_then(|mut file| file.read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.during("reading", self.at(name))?,
        };
        self.parse(name, &bytes).map(Some)
    }

    /// Writes a versioned document atomically. `name` is at the top of the Bundle or one folder down.
    pub(crate) fn store<T: Serialize>(&self, name: &str, body: &T) -> Result<()> {
        let mut bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, body })
            .map_err(io::Error::from)
            .during("encoding", self.at(name))?;
        bytes.push(b'\n');
        match name.split_once('/') {
            Some((parent, file)) => folder::write_atomically(&self.subfolder(parent)?, file, &bytes),
            None => folder::write_atomically(&self.dir, name, &bytes),
        }
        .during("writing", self.at(name))
    }
}

/// One line of a file whose lines each carry the version.
pub(crate) fn versioned_line<T: Serialize>(body: &T) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}
