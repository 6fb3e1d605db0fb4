//! File contents by digest. Small ones share a pack, and each larger one has a file.

mod pack;
mod stream;

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    path::PathBuf,
};

use bundle::{Attachment, Digest, internal::folder};
use cap_std::fs::Dir;

pub(crate) use stream::{hash, is_text, read_up_to, write_sparsely};

use self::pack::{PACK, Pack};
use crate::{
    Error, Result,
    error::{During, found},
    node::Blob,
    tree,
};

/// Contents of up to this size go into the pack.
pub(crate) const PACKED: u64 = 1 << 20;
/// The largest file that is held in memory, to be compared or merged as text.
pub(crate) const TEXT_LIMIT: u64 = 16 << 20;

const LOOSE: &str = "blob-";
const SCRATCH: &str = "blob.scratch";

/// The contents that one folder holds.
#[derive(Debug)]
pub(crate) struct Contents {
    dir: Dir,
    path: PathBuf,
    pack: Pack,
}

impl Contents {
    pub(crate) fn open(dir: &Dir, path: PathBuf) -> Result<Self> {
        Ok(Self { dir: dir.try_clone().during("opening", || &path)?, pack: Pack::open(dir, &path.join(PACK))?, path })
    }

    pub(crate) fn has(&self, blob: Blob) -> bool {
        if blob.size <= PACKED { self.pack.has(blob) } else { self.dir.exists(loose(blob)) }
    }

    /// Forgets what a power cut has spoilt, so that it is stored anew.
    pub(crate) fn forget_damaged(&mut self) -> Result<()> {
        self.pack.forget_damaged().during("reading", || self.path.join(PACK))?;
        let sound = |digest| {
            let file = folder::open_regular(&self.dir, format!("{LOOSE}{digest}"));
            file.and_then(hash).map_or(true, |blob| blob.digest == digest)
        };
        Self::prune(&self.dir, sound).during("checking", || &self.path)
    }

    pub(crate) fn require(&self, blob: Blob) -> Result<()> {
        if self.has(blob) { Ok(()) } else { Err(self.missing(blob)) }
    }

    pub(crate) fn put_bytes(&mut self, bytes: &[u8]) -> Result<Blob> {
        let blob = Blob::of(bytes);
        if self.has(blob) {
            return Ok(blob);
        }
        if blob.size > PACKED {
            return self.put_large(bytes);
        }
        self.pack.append(&self.dir, blob, bytes).during("writing", || self.path.join(PACK))?;
        Ok(blob)
    }

    /// Stores what `source` yields, in bounded memory.
    pub(crate) fn put(&mut self, source: impl Read) -> Result<Blob> {
        let (mut head, mut rest) = (Vec::with_capacity(64 << 10), source.take(PACKED + 1));
        rest.read_to_end(&mut head).during("reading a file into", || &self.path)?;
        if head.len() as u64 <= PACKED { self.put_bytes(&head) } else { self.put_large(head.chain(rest.into_inner())) }
    }

    fn put_large(&mut self, source: impl Read) -> Result<Blob> {
        let stored = self.dir.create(SCRATCH).and_then(|file| {
            let blob = write_sparsely(source, &file.into_std())?;
            self.dir.rename(SCRATCH, &self.dir, loose(blob))?;
            Ok(blob)
        });
        if stored.is_err() {
            let _ = self.dir.remove_file(SCRATCH);
        }
        stored.during("storing a file in", || &self.path)
    }

    /// Takes a large file that nobody will write again by a hard link. Returns whether that worked.
    pub(crate) fn link(&mut self, blob: Blob, dir: &Dir, name: &OsStr) -> bool {
        blob.size > PACKED && dir.hard_link(name, &self.dir, loose(blob)).is_ok()
    }

    /// Takes `blob` from another store, if that has it.
    pub(crate) fn share(&mut self, other: &Self, blob: Blob) -> Result<()> {
        if self.has(blob) || !other.has(blob) || self.link(blob, &other.dir, loose(blob).as_ref()) {
            return Ok(());
        }
        let copied = self.put(other.reader(blob)?)?;
        other.check(blob, copied)
    }

    /// The contents, unchecked.
    pub(crate) fn reader(&self, blob: Blob) -> Result<Box<dyn Read>> {
        if blob.size <= PACKED {
            return Ok(Box::new(io::Cursor::new(self.read_packed(blob)?)));
        }
        let file =
            found(folder::open_regular(&self.dir, loose(blob))).during("opening", || self.path.join(loose(blob)));
        Ok(Box::new(file?.ok_or_else(|| self.missing(blob))?.take(blob.size.saturating_add(1))))
    }

    fn read_packed(&self, blob: Blob) -> Result<Vec<u8>> {
        self.pack.read(blob).during("reading", || self.path.join(PACK))?.ok_or_else(|| self.missing(blob))
    }

    /// The checked contents, if they are held here and small enough for memory.
    pub(crate) fn read(&self, blob: Blob, limit: u64) -> Result<Option<Vec<u8>>> {
        if blob.size > limit || !self.has(blob) {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(blob.size as usize);
        self.reader(blob)?.read_to_end(&mut bytes).during("reading from", || &self.path)?;
        self.check(blob, Blob::of(&bytes)).map(|()| Some(bytes))
    }

    /// Fills an empty file with the checked contents.
    pub(crate) fn fill(&self, blob: Blob, mut file: &File, path: impl FnOnce() -> PathBuf) -> Result<()> {
        if blob.size > PACKED {
            return self.check(blob, write_sparsely(self.reader(blob)?, file).during("writing", path)?);
        }
        let bytes = self.read_packed(blob)?;
        self.check(blob, Blob::of(&bytes))?;
        file.write_all(&bytes).during("writing", path)
    }

    pub(crate) fn check(&self, wanted: Blob, found: Blob) -> Result<()> {
        if wanted == found {
            return Ok(());
        }
        Err(Error::damaged(&self.path, format_args!("the contents {} do not match their digest", wanted.digest)))
    }

    fn missing(&self, blob: Blob) -> Error {
        Error::damaged(&self.path, format_args!("the contents {} are missing", blob.digest))
    }

    fn loose_files(dir: &Dir) -> io::Result<Vec<(String, Digest)>> {
        let mut files = Vec::new();
        for entry in dir.entries()? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let digest = name.strip_prefix(LOOSE).and_then(|digest| digest.parse().ok());
            files.extend(digest.map(|digest| (name, digest)));
        }
        Ok(files)
    }

    /// Makes the contents durable.
    pub(crate) fn sync(&self) -> Result<()> {
        let synced = Self::loose_files(&self.dir).and_then(|files| {
            for (name, _) in files {
                folder::open_regular(&self.dir, name)?.sync_all()?;
            }
            self.pack.sync()?;
            folder::sync(&self.dir)
        });
        synced.during("syncing", || &self.path)
    }

    /// Describes the files for the Bundle's seal, and takes the agent's modes off them.
    pub(crate) fn attachments(&self, folder_name: &str) -> Result<Vec<Attachment>> {
        let described = Self::loose_files(&self.dir).and_then(|files| {
            tree::remove_all(&self.dir, SCRATCH)?;
            let mut attachments = Vec::new();
            for (name, digest) in files {
                self.dir.set_permissions(&name, cap_std::fs::PermissionsExt::from_mode(0o600))?;
                let size = self.dir.symlink_metadata(&name)?.len();
                attachments.push(Attachment::new(format!("{folder_name}/{name}"), digest, size));
            }
            if let Some(pack) = found(folder::open_regular(&self.dir, PACK))? {
                let blob = hash(pack)?;
                attachments.push(Attachment::new(format!("{folder_name}/{PACK}"), blob.digest, blob.size));
            }
            Ok(attachments)
        });
        described.during("sealing", || &self.path)
    }

    /// Removes the large contents that `wanted` does not name.
    pub(crate) fn prune(dir: &Dir, wanted: impl Fn(Digest) -> bool) -> io::Result<()> {
        let mut unwanted = Self::loose_files(dir)?.into_iter().filter(|(_, digest)| !wanted(*digest));
        unwanted.try_for_each(|(name, _)| dir.remove_file(name))
    }
}

fn loose(blob: Blob) -> String {
    format!("{LOOSE}{}", blob.digest)
}
