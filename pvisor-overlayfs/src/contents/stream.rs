//! Reading, hashing and copying a file in bounded memory.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

use bundle::Digest;

use crate::{node::Blob, tree};

const CHUNK: usize = 256 << 10;

/// The digest and the size of all that `source` yields.
pub(crate) fn hash(source: impl Read) -> io::Result<Blob> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(source)?;
    Ok(Blob { digest: Digest::from_bytes(hasher.finalize().into()), size: hasher.count(), sparse: false })
}

/// The name of a file's contents, for which its holes are not read.
pub(crate) fn hash_file(file: &File) -> io::Result<Blob> {
    super::sparse::digest(file, None)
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
pub(super) fn write_sparsely(mut source: impl Read, file: &File) -> io::Result<Blob> {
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
    Ok(Blob { digest: Digest::from_bytes(hasher.finalize().into()), size: hasher.count(), sparse: false })
}

/// Git's test: text has no zero byte near its start.
pub(crate) fn is_text(bytes: &[u8]) -> bool {
    !bytes[..bytes.len().min(8000)].contains(&0)
}
