//! Reads a large file without reading its holes, and stores one that is mostly holes in a compact form.
//!
//! Which form a file takes depends on its bytes alone, so a copy whose holes were filled still has the same name.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    os::unix::fs::FileExt,
};

use bundle::Digest;
use rustix::{fs::SeekFrom, io::Errno};

use crate::{node::Blob, tree};

const BLOCK: usize = 4096;
const CHUNK: usize = 256 << 10;
/// A file with more than this in blocks of zeros takes the compact form. A digest cannot skip zeros.
const MOST_ZEROS: u64 = 64 << 20;

static ZEROS: [u8; CHUNK] = [0; CHUNK];

/// Calls `visit` with the offset and the bytes of each run of blocks that are not all zeros, until it returns `false`.
fn scan(file: &File, size: u64, mut visit: impl FnMut(u64, &[u8]) -> io::Result<bool>) -> io::Result<bool> {
    let (mut at, mut buffer) = (0, vec![0; size.min(CHUNK as u64) as usize]);
    while at < size {
        at = match rustix::fs::seek(file, SeekFrom::Data(at)) {
            Ok(data) => at.max(data - data % BLOCK as u64),
            Err(Errno::NXIO) => break,
            Err(Errno::INVAL) => at,
            Err(cause) => return Err(cause.into()),
        };
        let chunk = &mut buffer[..size.saturating_sub(at).min(CHUNK as u64) as usize];
        match file.read_exact_at(chunk, at) {
            // It was cut short meanwhile, which its stamp will show.
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => break,
            other => other?,
        }
        let has_data: Vec<bool> = chunk.chunks(BLOCK).map(|block| *block != ZEROS[..block.len()]).collect();
        let mut start = 0;
        for run in has_data.chunk_by(PartialEq::eq) {
            let end = chunk.len().min(start + run.len() * BLOCK);
            if run[0] && !visit(at + start as u64, &chunk[start..end])? {
                return Ok(false);
            }
            start = end;
        }
        at += chunk.len() as u64;
    }
    Ok(true)
}

fn blob(hasher: &blake3::Hasher, size: u64, sparse: bool) -> Blob {
    Blob { digest: Digest::from_bytes(hasher.finalize().into()), size, sparse }
}

/// Names a file's contents, and writes them in their stored form to the empty file `store`.
pub(super) fn digest(file: &File, store: Option<&File>) -> io::Result<Blob> {
    let size = tree::meta(file)?.stamp.size;
    let (mut hasher, mut zeros) = (blake3::Hasher::new(), 0);
    let mut take = |offset: u64, bytes: &[u8]| {
        zeros += offset - hasher.count();
        if zeros > MOST_ZEROS {
            return Ok(false);
        }
        while hasher.count() < offset {
            hasher.update(&ZEROS[..(offset - hasher.count()).min(CHUNK as u64) as usize]);
        }
        hasher.update(bytes);
        store.map_or(Ok(()), |store| store.write_all_at(bytes, offset)).map(|()| true)
    };
    if scan(file, size, &mut take)? && take(size, &[])? {
        return store.map_or(Ok(()), |store| store.set_len(size)).map(|()| blob(&hasher, size, false));
    }
    store.map_or(Ok(()), |store| store.set_len(0))?;
    let (mut hasher, mut out) = (blake3::Hasher::new(), store.map(|store| BufWriter::with_capacity(CHUNK, store)));
    let mut write = |bytes: &[u8]| {
        hasher.update(bytes);
        out.as_mut().map_or(Ok(()), |out| out.write_all(bytes))
    };
    write(&size.to_le_bytes())?;
    scan(file, size, |offset, bytes| {
        for (offset, block) in (offset..).step_by(BLOCK).zip(bytes.chunks(BLOCK)) {
            write(&offset.to_le_bytes()).and_then(|()| write(block))?;
        }
        Ok(true)
    })?;
    out.as_mut().map_or(Ok(()), Write::flush)?;
    Ok(blob(&hasher, size, true))
}

/// Fills an empty file from the compact form, and names what was read.
pub(super) fn expand(stored: impl Read, file: &File) -> io::Result<Blob> {
    let (mut stored, mut hasher) = (BufReader::with_capacity(CHUNK, stored), blake3::Hasher::new());
    let (mut head, mut record) = ([0; 8], Vec::new());
    stored.read_exact(&mut head)?;
    hasher.update(&head);
    let size = u64::from_le_bytes(head);
    while (&mut stored).take(8 + BLOCK as u64).read_to_end(&mut record)? > 0 {
        hasher.update(&record);
        let (offset, block) = record.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
        file.write_all_at(block, u64::from_le_bytes(*offset))?;
        record.clear();
    }
    file.set_len(size).map(|()| blob(&hasher, size, true))
}

/// Copies into an empty file, and leaves holes where the original has only zeros.
pub(crate) fn copy_sparsely(original: &File, copy: &File) -> io::Result<()> {
    let size = tree::meta(original)?.stamp.size;
    scan(original, size, |offset, bytes| copy.write_all_at(bytes, offset).map(|()| true))?;
    copy.set_len(size)
}
