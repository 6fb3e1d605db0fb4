//! Checking an archive, and then unpacking it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
};

use serde::Deserialize;

use super::{ArchiveError, BundleCodec, INDEX, Index, Member, VERSION, check_path};
use crate::{
    Attachment, Bundle, Digest, Error, attachment,
    error::During,
    internal::folder,
    layout::{JOURNAL, Layout, MANIFEST, RUN_RECORD},
};

/// Room for some hundred thousand files.
const INDEX_LIMIT: u64 = 64 << 20;

fn damaged(cause: impl ToString) -> ArchiveError {
    ArchiveError::Damaged { cause: cause.to_string() }
}

pub(super) fn import(
    codec: &dyn BundleCodec,
    archive: &mut (impl Read + Seek),
    path: &Path,
    max_bytes: u64,
) -> Result<Bundle, ArchiveError> {
    if std::fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::NotEmpty { path: path.to_owned() }.into());
    }
    let start = archive.stream_position().map_err(damaged)?;
    read(codec, archive, max_bytes, None)?;
    archive.seek(SeekFrom::Start(start)).map_err(damaged)?;

    // It gets its name only when it is whole, so a crash leaves nothing that passes for a Bundle.
    let path = std::path::absolute(path).during("finding", path)?;
    let parent = path.parent().unwrap_or(&path);
    let scratch = parent.join(folder::scratch_name());
    let unpacked = unpack(codec, archive, max_bytes, &scratch).and_then(|()| {
        std::fs::rename(&scratch, &path)
            .and_then(|()| folder::sync(&Layout::open(parent).map_err(io::Error::other)?.dir))
            .during("creating", &path)?;
        Ok(Bundle::open(&path)?)
    });
    if unpacked.is_err() {
        let _ = std::fs::remove_dir_all(&scratch);
    }
    unpacked
}

fn unpack(codec: &dyn BundleCodec, archive: &mut dyn Read, max_bytes: u64, path: &Path) -> Result<(), ArchiveError> {
    std::fs::create_dir_all(path).during("creating", path)?;
    #[cfg(unix)]
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o700)).during("restricting", path)?;
    let layout = Layout::open(path)?;
    layout.store(attachment::IMPORTED, &serde_json::Map::new())?;
    for name in read(codec, archive, max_bytes, Some(&layout))? {
        folder::sync(&layout.subfolder(&name)?).during("syncing", layout.at(name))?;
    }
    folder::sync(&layout.dir).during("syncing", path)?;
    let verification = Bundle::open(path)?.verify()?;
    if verification.is_intact() { Ok(()) } else { Err(ArchiveError::NotIntact(verification)) }
}

/// One pass, which checks every member against the index. Returns the folders that they lie in.
fn read(
    codec: &dyn BundleCodec,
    archive: &mut dyn Read,
    max_bytes: u64,
    into: Option<&Layout>,
) -> Result<BTreeSet<String>, ArchiveError> {
    let (mut awaited, mut folders, mut refusal) = (None, BTreeSet::new(), None);
    let mut take = |member: Member<'_>| {
        let Some(awaited) = &mut awaited else {
            return read_index(member, max_bytes).map(|files| awaited = Some(files));
        };
        check_path(&member.path)?;
        let listed = awaited.remove(&member.path).filter(|listed| listed.bytes == member.bytes);
        let listed = listed.ok_or_else(|| damaged(format_args!("{} is not as the index lists it", member.path)))?;
        folders.extend(listed.path.split_once('/').map(|(folder, _)| folder.to_owned()));
        copy(member, &listed, into)
    };
    let decoded = codec.decode(archive, &mut |member| {
        take(member).map_err(|cause| io::Error::other(refusal.insert(cause).to_string()))
    });
    refusal.map_or(decoded.map_err(damaged), Err)?;
    match awaited.ok_or_else(|| damaged("it is empty"))?.keys().next() {
        Some(missing) => Err(damaged(format_args!("{missing} is missing"))),
        None => Ok(folders),
    }
}

fn read_index(member: Member<'_>, limit: u64) -> Result<BTreeMap<String, Attachment>, ArchiveError> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    if member.path != INDEX {
        check_path(&member.path)?;
    }
    if member.path != INDEX || member.bytes > INDEX_LIMIT {
        return Err(damaged("it does not start with an index"));
    }
    let mut bytes = Vec::new();
    member.contents.take(member.bytes).read_to_end(&mut bytes).map_err(damaged)?;
    let Head { version } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if version > VERSION {
        return Err(ArchiveError::NewerVersion { found: version, supported: VERSION });
    }
    let Index { files, .. } = serde_json::from_slice(&bytes).map_err(damaged)?;
    files.iter().try_for_each(|file| check_path(&file.path))?;
    let bytes = files.iter().fold(0u64, |total, file| total.saturating_add(file.bytes));
    if bytes > limit {
        return Err(ArchiveError::TooLarge { bytes, limit });
    }
    let files: BTreeMap<_, _> = files.into_iter().map(|file| (file.path.clone(), file)).collect();
    match [MANIFEST, JOURNAL, RUN_RECORD].into_iter().find(|name| !files.contains_key(*name)) {
        Some(missing) => Err(damaged(format_args!("{missing} is missing"))),
        None => Ok(files),
    }
}

fn copy(member: Member<'_>, listed: &Attachment, into: Option<&Layout>) -> Result<(), ArchiveError> {
    let create = |layout: &Layout| {
        listed.path.split_once('/').map(|(folder, _)| layout.subfolder(folder)).transpose()?;
        let path = layout.at(&listed.path);
        Ok::<_, Error>((layout.dir.create(&listed.path).during("creating", &path)?, path))
    };
    let mut file = into.map(create).transpose()?;
    let (mut contents, mut hasher, mut chunk) = (member.contents.take(listed.bytes), blake3::Hasher::new(), Vec::new());
    while (&mut contents).take(1 << 18).read_to_end(&mut chunk).map_err(damaged)? > 0 {
        hasher.update(&chunk);
        if let Some((file, path)) = &mut file {
            file.write_all(&chunk).during("writing", &*path)?;
        }
        chunk.clear();
    }
    if Digest::from_bytes(hasher.finalize().into()) != listed.digest {
        return Err(damaged(format_args!("{} does not match its digest", listed.path)));
    }
    Ok(file.map_or(Ok(()), |(file, path)| file.sync_all().during("syncing", path))?)
}
