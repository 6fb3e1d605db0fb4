//! Small contents in one file, so that any number of them takes one sync.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use bundle::internal::folder;
use cap_fs_ext::{FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{Dir, OpenOptions};
use serde::de::IgnoredAny;

use super::PACKED;
use crate::{
    Error, Result,
    error::{During, found},
    node::Blob,
    record::{self, VERSION},
};

pub(super) const PACK: &str = "contents.pack";

/// The file is made when its first frame is.
#[derive(Debug, Default)]
pub(super) struct Pack {
    file: Option<File>,
    writable: bool,
    /// Where the last whole frame ends.
    end: u64,
    offsets: HashMap<Blob, u64>,
}

impl Pack {
    /// Stops at a line or a frame that a crash cut short. Other damage shows when contents are asked for.
    pub(super) fn open(dir: &Dir, path: &Path) -> Result<Self> {
        let Some(file) = found(folder::open_regular(dir, PACK)).during("opening", || path)? else {
            return Ok(Self::default());
        };
        let (mut pack, mut reader, mut head) = (Self::default(), BufReader::new(&file), Vec::new());
        (&mut reader).take(4096).read_until(b'\n', &mut head).during("reading", || path)?;
        match record::parse::<IgnoredAny>(&head, path) {
            Err(newer @ Error::NewerVersion { .. }) => return Err(newer),
            Ok(_) if head.ends_with(b"\n") => {
                pack.end = head.len() as u64;
                pack.index(reader).during("reading", || path)?;
            }
            _ => {}
        }
        Ok(Self { file: Some(file), ..pack })
    }

    fn index(&mut self, mut reader: BufReader<&File>) -> io::Result<()> {
        let length = reader.get_ref().metadata()?.len();
        let mut header = Vec::new();
        loop {
            header.clear();
            (&mut reader).take(96).read_until(b'\n', &mut header)?;
            let parsed = std::str::from_utf8(&header).ok().and_then(|header| {
                let (digest, size) = header.strip_suffix('\n')?.split_once(' ')?;
                Some(Blob { digest: digest.parse().ok()?, size: size.parse().ok()?, sparse: false })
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

    pub(super) fn has(&self, blob: Blob) -> bool {
        self.offsets.contains_key(&blob)
    }

    /// The contents, unchecked.
    pub(super) fn read(&self, blob: Blob) -> io::Result<Option<Vec<u8>>> {
        let Some((file, offset)) = self.file.as_ref().zip(self.offsets.get(&blob)) else { return Ok(None) };
        let mut bytes = vec![0; blob.size as usize];
        file.read_exact_at(&mut bytes, *offset).map(|()| Some(bytes))
    }

    pub(super) fn append(&mut self, dir: &Dir, blob: Blob, bytes: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) if self.writable => file,
            closed => {
                let mut options = OpenOptions::new();
                let file =
                    dir.open_with(PACK, options.read(true).write(true).create(true).follow(FollowSymlinks::No))?;
                file.set_len(self.end)?;
                closed.insert(file.into_std())
            }
        };
        let head = if self.end == 0 { format!("{{\"version\":{VERSION}}}\n") } else { String::new() };
        let frame = [format!("{head}{} {}\n", blob.digest, blob.size).as_bytes(), bytes].concat();
        let written = file.write_all_at(&frame, self.end);
        // After a failure the file is opened anew, which cuts the torn frame off.
        self.writable = written.is_ok();
        written?;
        self.end += frame.len() as u64;
        self.offsets.insert(blob, self.end - blob.size);
        Ok(())
    }

    pub(super) fn forget_damaged(&mut self) -> io::Result<()> {
        for blob in self.offsets.keys().copied().collect::<Vec<_>>() {
            if self.read(blob)?.is_none_or(|bytes| Blob::of(&bytes) != blob) {
                self.offsets.remove(&blob);
            }
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.iter().try_for_each(File::sync_all)
    }
}
