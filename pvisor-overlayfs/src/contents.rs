//! File contents by digest. Small ones share one pack, so that any number of them takes one sync.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use bundle::{Attachment, Digest, internal::folder};
use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, OpenOptions};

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

const PACK: &str = "contents.pack";
const LOOSE: &str = "blob-";
const SCRATCH: &str = "blob.scratch";
const CHUNK: usize = 256 << 10;

/// The contents that one folder holds.
#[derive(Debug)]
pub(crate) struct Contents {
    dir: Dir,
    path: PathBuf,
    pack: Option<File>,
    writable: bool,
    /// Where the pack's last whole frame ends.
    end: u64,
    offsets: HashMap<Blob, u64>,
}

impl Contents {
    pub(crate) fn open(dir: &Dir, path: PathBuf) -> Result<Self> {
        let dir = dir.try_clone().during("opening", || &path)?;
        let pack = found(folder::open_regular(&dir, PACK)).during("opening", || path.join(PACK))?;
        let mut contents = Self { dir, path, pack, writable: false, end: 0, offsets: HashMap::new() };
        contents.index().during("reading", || contents.path.join(PACK))?;
        Ok(contents)
    }

    /// Stops at a frame that a crash cut short. Other damage shows when contents are asked for.
    fn index(&mut self) -> io::Result<()> {
        let Some(pack) = &self.pack else { return Ok(()) };
        let length = pack.metadata()?.len();
        let mut reader = BufReader::new(pack);
        let mut header = Vec::new();
        loop {
            header.clear();
            (&mut reader).take(96).read_until(b'\n', &mut header)?;
            let parsed = std::str::from_utf8(&header).ok().and_then(|header| {
                let (digest, size) = header.strip_suffix('\n')?.split_once(' ')?;
                Some(Blob { digest: digest.parse().ok()?, size: size.parse().ok()? })
            });
            let start = self.end + header.len() as u64;
            let Some(blob) = parsed.filter(|blob| blob.size <= PACKED && start + blob.size <= length) else {
                return Ok(());
            };
            reader.seek_relative(blob.size as i64)?;
            self.offsets.insert(blob, start);
            self.end = start + blob.size;
        }
    }

    pub(crate) fn has(&self, blob: Blob) -> bool {
        if blob.size <= PACKED { self.offsets.contains_key(&blob) } else { self.dir.exists(loose(blob)) }
    }

    /// Forgets what a power cut has spoilt, so that it is stored anew.
    pub(crate) fn forget_damaged(&mut self) -> Result<()> {
        for blob in self.offsets.keys().copied().collect::<Vec<_>>() {
            if Blob::of(&self.read_packed(blob)?) != blob {
                self.offsets.remove(&blob);
            }
        }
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
        self.append(blob, bytes).during("writing", || self.path.join(PACK))?;
        Ok(blob)
    }

    fn append(&mut self, blob: Blob, bytes: &[u8]) -> io::Result<()> {
        let pack = match self.pack.take().filter(|_| self.writable) {
            Some(pack) => pack,
            None => {
                let mut options = OpenOptions::new();
                let pack =
                    self.dir.open_with(PACK, options.read(true).write(true).create(true).follow(FollowSymlinks::No))?;
                pack.set_len(self.end)?;
                pack.into_std()
            }
        };
        let frame = [format!("{} {}\n", blob.digest, blob.size).as_bytes(), bytes].concat();
        let written = self.pack.insert(pack).write_all_at(&frame, self.end);
        // After a failure the pack is opened anew, which cuts the torn frame off.
        self.writable = written.is_ok();
        written?;
        self.end += frame.len() as u64;
        self.offsets.insert(blob, self.end - blob.size);
        Ok(())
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
        Ok(Box::new(file?.ok_or_else(|| self.missing(blob))?.take(blob.size + 1)))
    }

    fn read_packed(&self, blob: Blob) -> Result<Vec<u8>> {
        let (pack, offset) = self.pack.as_ref().zip(self.offsets.get(&blob)).ok_or_else(|| self.missing(blob))?;
        let mut bytes = vec![0; blob.size as usize];
        pack.read_exact_at(&mut bytes, *offset).during("reading", || self.path.join(PACK))?;
        Ok(bytes)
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
            self.pack.iter().try_for_each(File::sync_all)?;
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

/// The digest and the size of all that `source` yields.
pub(crate) fn hash(source: impl Read) -> io::Result<Blob> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(source)?;
    Ok(Blob { digest: Digest::from_bytes(hasher.finalize().into()), size: hasher.count() })
}

/// A whole file from its start, or `None` if it is longer than `limit`.
pub(crate) fn read_up_to(mut file: &File, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let size = tree::meta(file)?.stamp.size;
    if size > limit {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(size as usize + 1);
    io::Seek::rewind(&mut file)?;
    file.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then_some(bytes))
}

/// Copies into an empty file. Long runs of zeros become holes, so a sparse file stays sparse.
pub(crate) fn write_sparsely(mut source: impl Read, file: &File) -> io::Result<Blob> {
    static ZEROS: [u8; CHUNK] = [0; CHUNK];
    let (mut hasher, mut chunk) = (blake3::Hasher::new(), Vec::with_capacity(CHUNK));
    while (&mut source).take(CHUNK as u64).read_to_end(&mut chunk)? > 0 {
        if chunk != ZEROS {
            file.write_all_at(&chunk, hasher.count())?;
        }
        hasher.update(&chunk);
        chunk.clear();
    }
    file.set_len(hasher.count())?;
    Ok(Blob { digest: Digest::from_bytes(hasher.finalize().into()), size: hasher.count() })
}

/// Git's test: text has no zero byte near its start.
pub(crate) fn is_text(bytes: &[u8]) -> bool {
    !bytes[..bytes.len().min(8000)].contains(&0)
}
