//! A Bundle as one file, to move it to another machine.
//!
//! ```
//! use bundle::{BundleCodec, Identity, Outcome, Recorder, archive::TarZstd};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (here, there) = (folder.path().join("here"), folder.path().join("there"));
//! let bundle = Recorder::create(here, Identity::new())?.seal(Outcome::Succeeded)?;
//! let mut archive = Vec::new();
//! TarZstd::new().export(&bundle, &mut archive)?;
//!
//! let copy = TarZstd::new().import(std::io::Cursor::new(archive), there, 1 << 30)?;
//! assert_eq!(copy.manifest(), bundle.manifest());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod export;
mod import;
mod tar_zstd;

use std::{
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use tar_zstd::TarZstd;

use crate::{
    Attachment, Bundle, Verification, attachment,
    layout::{JOURNAL, MANIFEST, RUN_RECORD},
};

/// The archive's first member, which lists the others.
const INDEX: &str = "archive.json";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Index {
    version: u64,
    files: Vec<Attachment>,
}

/// Why a Bundle was not exported or imported.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ArchiveError {
    /// The archive is cut short, altered, or something else.
    #[error("the archive is damaged, or is no Bundle's: {}", crate::text::line(cause))]
    #[non_exhaustive]
    Damaged {
        /// What is wrong.
        cause: String,
    },
    /// The archive is over the limit of the import.
    #[error("the archive holds {bytes} bytes, and the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// Its size, unpacked.
        bytes: u64,
        /// The size that the caller allowed.
        limit: u64,
    },
    /// A file would lie outside the Bundle, or among its local state.
    #[error("{path:?} is no place for a file of a Bundle")]
    #[non_exhaustive]
    UnsafePath {
        /// The file's path in the archive.
        path: String,
    },
    /// A later release wrote it.
    #[error("the archive has format version {found}, and this release reads up to {supported}; upgrade to open it")]
    #[non_exhaustive]
    NewerVersion {
        /// The version that it states.
        found: u64,
        /// The newest version that this release reads.
        supported: u64,
    },
    /// The Bundle fails [`Bundle::verify`].
    #[error("the Bundle is not as it was sealed: {}", .0.to_string().trim_end().replace('\n', "; "))]
    NotIntact(Verification),
    /// The staged files of an interrupted Attempt would be left behind.
    #[error("the Attempt in {path} was interrupted, and its stage has not been gathered; open the stage first")]
    #[non_exhaustive]
    UngatheredStage {
        /// The Bundle.
        path: PathBuf,
    },
    /// The destination failed.
    #[error("writing the archive failed: {cause}")]
    #[non_exhaustive]
    Write {
        /// Its error.
        cause: io::Error,
    },
    /// The Bundle could not be read or written.
    #[error(transparent)]
    Bundle(#[from] crate::Error),
}

/// One file on its way into or out of an archive.
#[non_exhaustive]
pub struct Member<'a> {
    /// Its path in the Bundle: at most 100 bytes of ASCII, if it is going in.
    pub path: String,
    /// Its size.
    pub bytes: u64,
    /// Its contents.
    pub contents: Box<dyn Read + 'a>,
}

impl<'a> Member<'a> {
    /// A file of `bytes` bytes, which `contents` yields.
    pub fn new(path: impl Into<String>, bytes: u64, contents: impl Read + 'a) -> Self {
        Self { path: path.into(), bytes, contents: Box::new(contents) }
    }
}

/// An encoding of a Bundle as one stream. [`TarZstd`] is the standard one.
///
/// A codec only frames files. The provided methods choose and check them, so every codec is as safe as
/// the standard one. [`conformance::bundle_codec`](crate::conformance::bundle_codec) tests an implementation.
pub trait BundleCodec {
    /// Writes the members, in their order.
    fn encode(&self, members: &mut dyn Iterator<Item = io::Result<Member<'_>>>, out: &mut dyn Write) -> io::Result<()>;

    /// Gives `visit` each member, in their order and in bounded memory, and stops at its first error. A
    /// stream that is cut short, or that holds anything but regular files, is an error.
    fn decode(&self, archive: &mut dyn Read, visit: &mut dyn FnMut(Member<'_>) -> io::Result<()>) -> io::Result<()>;

    /// Verifies a Bundle and writes it out: its record, its Artifacts and its stage. What has been
    /// applied or captured from it concerns this machine, and stays here.
    fn export(&self, bundle: &Bundle, mut out: impl Write) -> Result<(), ArchiveError>
    where
        Self: Sized,
    {
        export::export(self, bundle, &mut out)
    }

    /// Unpacks an archive as a verified Bundle, in a folder that is new or empty.
    ///
    /// The archive is read twice. One that is damaged, that holds more than `max_bytes` unpacked, or that
    /// has a path outside the Bundle is refused in the first pass, before anything is written.
    fn import(
        &self,
        mut archive: impl Read + Seek,
        folder: impl AsRef<Path>,
        max_bytes: u64,
    ) -> Result<Bundle, ArchiveError>
    where
        Self: Sized,
    {
        import::import(self, &mut archive, folder.as_ref(), max_bytes)
    }
}

macro_rules! forward {
    ($($pointer:ident),*) => {$(
        impl<C: BundleCodec + ?Sized> BundleCodec for $pointer<C> {
            fn encode(
                &self,
                members: &mut dyn Iterator<Item = io::Result<Member<'_>>>,
                out: &mut dyn Write,
            ) -> io::Result<()> {
                C::encode(self, members, out)
            }

            fn decode(
                &self,
                archive: &mut dyn Read,
                visit: &mut dyn FnMut(Member<'_>) -> io::Result<()>,
            ) -> io::Result<()> {
                C::decode(self, archive, visit)
            }
        }
    )*};
}
forward!(Arc, Box);

/// A file is part of the record, or lies directly in one folder. Of `state`, which steers what is
/// written to this machine, only the list of attachments travels.
fn check_path(path: &str) -> Result<(), ArchiveError> {
    let plain = |name: &str| {
        !name.is_empty()
            && !name.starts_with('.')
            && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"._-".contains(&byte))
    };
    let safe = match path.split_once('/') {
        None => [MANIFEST, JOURNAL, RUN_RECORD].contains(&path),
        Some(("state", _)) => path == attachment::LEDGER,
        Some((folder, name)) => path.len() <= 100 && plain(folder) && !folder.contains('.') && plain(name),
    };
    if safe { Ok(()) } else { Err(ArchiveError::UnsafePath { path: path.to_owned() }) }
}
