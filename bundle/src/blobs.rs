//! Artifacts, and the content-addressed blobs that hold them.

use std::{
    ffi::OsString,
    io::{self, Read, Write},
};

use cap_std::fs::Dir;
use serde::{Deserialize, Serialize};

use crate::{Digest, Record, internal::folder};

/// A named piece of data that an Attempt produced, such as a command's output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Artifact {
    /// What it is called. Names may repeat.
    pub name: String,
    /// The digest of its contents, which is also its file name under `blobs/`.
    pub digest: Digest,
    /// Its size.
    pub bytes: u64,
    /// The tool call that produced it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Record for Artifact {
    const KIND: &'static str = "artifact";
}

/// Stores what `contents` yields under its digest. It is durable only after [`sync`].
pub(crate) fn put(blobs: &Dir, mut contents: impl Read) -> io::Result<(Digest, u64)> {
    const IN_MEMORY: u64 = 1 << 20;
    let mut chunk = Vec::new();
    (&mut contents).take(IN_MEMORY).read_to_end(&mut chunk)?;
    if (chunk.len() as u64) < IN_MEMORY {
        // Commands repeat their output, and a repeat then costs no file.
        let digest = Digest::of(&chunk);
        if blobs.exists(digest.to_string()) {
            return Ok((digest, chunk.len() as u64));
        }
    }
    let scratch = folder::scratch_name();
    let stored = blobs.create(&scratch).and_then(|mut file| {
        let mut hasher = blake3::Hasher::new();
        while !chunk.is_empty() {
            hasher.update(&chunk);
            file.write_all(&chunk)?;
            chunk.clear();
            (&mut contents).take(IN_MEMORY).read_to_end(&mut chunk)?;
        }
        let digest = Digest::from_bytes(hasher.finalize().into());
        blobs.rename(&scratch, blobs, digest.to_string())?;
        Ok((digest, hasher.count()))
    });
    if stored.is_err() {
        let _ = blobs.remove_file(&scratch);
    }
    stored
}

/// Makes every blob durable, and removes what a crash left half written.
pub(crate) fn sync(blobs: &Dir) -> io::Result<()> {
    const PER_THREAD: usize = 8;
    const MOST_THREADS: usize = 16;
    let names = blobs.entries()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    let settle = |names: &[OsString]| {
        names.iter().try_for_each(|name| {
            if name.to_string_lossy().starts_with(folder::SCRATCH_PREFIX) {
                blobs.remove_file(name)
            } else {
                folder::open_regular(blobs, name)?.sync_all()
            }
        })
    };
    // Syncs that wait at the same time share one commit of the filesystem's journal.
    let mut shares = names.chunks(names.len().div_ceil(MOST_THREADS).max(PER_THREAD));
    std::thread::scope(|scope| {
        let own = shares.next().unwrap_or_default();
        let others: Vec<_> =
            shares.map(|share| std::thread::Builder::new().spawn_scoped(scope, || settle(share))).collect();
        settle(own)?;
        others.into_iter().try_for_each(|other| other?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    folder::sync(blobs)
}
