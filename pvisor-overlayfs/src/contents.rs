//! File contents by digest. Small ones share a pack, and each larger one has a file.

mod pack;
mod sparse;
mod stream;

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    path::PathBuf,
};

use bundle::{Attachment, Digest, internal::folder};
use cap_std::fs::Dir;

pub(crate) use sparse::copy_sparsely;
pub(crate) use stream::{hash, hash_file, is_text, read_up_to};

use self::{
    pack::{PACK, Pack},
    stream::write_sparsely,
};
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
    /// The files beside the pack when it was opened, and the small ones that were linked since. Small contents are
    /// among them only if the disk had no room to copy them.
    loose: HashSet<Digest>,
    /// How many more bytes may be copied in, where there is a way to do without.
    room: u64,
}

impl Contents {
    pub(crate) fn open(dir: &Dir, path: PathBuf) -> Result<Self> {
        let loose = Self::loose_files(dir).during("listing", || &path)?.into_iter().map(|(_, digest)| digest).collect();
        let (pack, dir) = (Pack::open(dir, &path.join(PACK))?, dir.try_clone().during("opening", || &path)?);
        Ok(Self { dir, pack, path, loose, room: u64::MAX })
    }

    pub(crate) fn has(&self, blob: Blob) -> bool {
        self.pack.has(blob)
            || ((blob.size > PACKED || self.loose.contains(&blob.digest)) && self.dir.exists(loose(blob)))
    }

    /// Leaves most of what the disk has free to the log and the journal. See [`Self::has_room`].
    pub(crate) fn spare_the_disk(&mut self) {
        self.room = tree::free_bytes(&self.dir) / 8;
    }

    /// Whether so many bytes can be copied in, which then count as taken.
    pub(crate) fn has_room(&mut self, bytes: u64) -> bool {
        self.room.checked_sub(bytes).map(|left| self.room = left).is_some()
    }

    /// Whether these small contents have a file of their own, which version 1 did not allow.
    pub(crate) fn is_unpacked(&self, blob: Blob) -> bool {
        blob.size <= PACKED && !self.pack.has(blob) && self.loose.contains(&blob.digest)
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
            return self.put_large(|file| write_sparsely(bytes, file));
        }
        self.pack.append(&self.dir, blob, bytes).during("writing", || self.path.join(PACK))?;
        Ok(blob)
    }

    /// Stores what `source` yields, in bounded memory.
    pub(crate) fn put(&mut self, source: impl Read) -> Result<Blob> {
        let (mut head, mut rest) = (Vec::with_capacity(64 << 10), source.take(PACKED + 1));
        rest.read_to_end(&mut head).during("reading a file into", || &self.path)?;
        if head.len() as u64 <= PACKED {
            return self.put_bytes(&head);
        }
        self.put_large(|file| write_sparsely(head.chain(rest.into_inner()), file))
    }

    /// Stores a file as long as it is now, so one that grows faster than it is read holds nothing up.
    pub(crate) fn put_file(&mut self, file: &File) -> Result<Blob> {
        match read_up_to(file, PACKED).during("reading a file into", || &self.path)? {
            Some(bytes) => self.put_bytes(&bytes),
            None => self.put_large(|store| sparse::digest(file, Some(store))).inspect(|blob| {
                // It may have shrunk meanwhile.
                self.loose.insert(blob.digest);
            }),
        }
    }

    fn put_large(&mut self, write: impl FnOnce(&File) -> io::Result<Blob>) -> Result<Blob> {
        let stored = self.dir.create(SCRATCH).and_then(|file| {
            let blob = write(&file.into_std())?;
            self.dir.rename(SCRATCH, &self.dir, loose(blob))?;
            Ok(blob)
        });
        if stored.is_err() {
            let _ = self.dir.remove_file(SCRATCH);
        }
        stored.during("storing a file in", || &self.path)
    }

    /// Takes a file that nobody will write again by a hard link. Returns whether that worked.
    pub(crate) fn link(&mut self, blob: Blob, dir: &Dir, name: &OsStr) -> bool {
        let linked = !blob.sparse && dir.hard_link(name, &self.dir, loose(blob)).is_ok();
        self.loose.extend(linked.then_some(blob.digest));
        linked
    }

    /// Takes `blob` from another store, if that has it.
    pub(crate) fn share(&mut self, other: &Self, blob: Blob) -> Result<()> {
        let linked = || blob.size > PACKED && other.dir.hard_link(loose(blob), &self.dir, loose(blob)).is_ok();
        if self.has(blob) || !other.has(blob) || linked() {
            return Ok(());
        }
        let stored = other.reader(blob)?;
        let copied = match blob.sparse {
            true => self.put_large(|file| Ok(Blob { digest: write_sparsely(stored, file)?.digest, ..blob }))?,
            false => self.put(stored)?,
        };
        other.check(blob, copied)
    }

    /// The contents as they are stored, unchecked.
    pub(crate) fn reader(&self, blob: Blob) -> Result<Box<dyn Read>> {
        if let Some(bytes) = self.pack.read(blob).during("reading", || self.path.join(PACK))? {
            return Ok(Box::new(io::Cursor::new(bytes)));
        }
        let file =
            found(folder::open_regular(&self.dir, loose(blob))).during("opening", || self.path.join(loose(blob)));
        let most = blob.size.saturating_add(if blob.sparse { blob.size } else { 1 });
        Ok(Box::new(file?.ok_or_else(|| self.missing(blob))?.take(most)))
    }

    /// The checked contents, if they are held here and small enough for memory.
    pub(crate) fn read(&self, blob: Blob, limit: u64) -> Result<Option<Vec<u8>>> {
        if blob.size > limit || blob.sparse || !self.has(blob) {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(blob.size as usize);
        self.reader(blob)?.read_to_end(&mut bytes).during("reading from", || &self.path)?;
        self.check(blob, Blob::of(&bytes)).map(|()| Some(bytes))
    }

    /// Fills an empty file with the checked contents.
    pub(crate) fn fill(&self, blob: Blob, mut file: &File, path: impl FnOnce() -> PathBuf) -> Result<()> {
        if blob.sparse {
            return self.check(blob, sparse::expand(self.reader(blob)?, file).during("writing", path)?);
        }
        if blob.size > PACKED {
            return self.check(blob, write_sparsely(self.reader(blob)?, file).during("writing", path)?);
        }
        let bytes = self.read(blob, PACKED)?.ok_or_else(|| self.missing(blob))?;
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
