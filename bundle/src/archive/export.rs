//! Choosing the files of an archive.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use super::{ArchiveError, BundleCodec, INDEX, Index, Member, VERSION, check_path};
use crate::{
    Attachment, Bundle, Digest, attachment,
    error::During,
    layout::{JOURNAL, MANIFEST, RUN_RECORD},
    reader::blob_name,
};

pub(super) fn export(codec: &dyn BundleCodec, bundle: &Bundle, out: &mut dyn Write) -> Result<(), ArchiveError> {
    let verification = bundle.verify()?;
    if !verification.is_intact() {
        return Err(ArchiveError::NotIntact(verification));
    }
    let files = files(bundle)?;
    if has_ungathered_stage(bundle, &files) {
        return Err(ArchiveError::UngatheredStage { path: bundle.path().to_owned() });
    }
    let index = Index { version: VERSION, files };
    let written = serde_json::to_vec(&index).map_err(io::Error::from).and_then(|listed| {
        let first = Member::new(INDEX, listed.len() as u64, &listed[..]);
        let rest = index.files.iter().map(|file| {
            let contents = bundle.layout.read(&file.path).map_err(io::Error::other)?;
            Ok(Member::new(&file.path, file.bytes, contents.take(file.bytes)))
        });
        codec.encode(&mut [Ok(first)].into_iter().chain(rest), out)?;
        out.flush()
    });
    written.map_err(|cause| ArchiveError::Write { cause })
}

fn files(bundle: &Bundle) -> Result<Vec<Attachment>, ArchiveError> {
    let mut files = BTreeMap::new();
    let ledger = bundle.dir().exists(attachment::LEDGER).then_some(attachment::LEDGER);
    for name in [MANIFEST, JOURNAL, RUN_RECORD].into_iter().chain(ledger) {
        let file = bundle.layout.read(name)?;
        let measured =
            file.metadata().and_then(|found| Ok((Digest::of_reader((&file).take(found.len()))?, found.len())));
        let (digest, bytes) = measured.during("reading", bundle.layout.at(name))?;
        files.insert(name.to_owned(), Attachment::new(name, digest, bytes));
    }
    let artifacts = bundle.artifacts()?.into_iter().map(|one| Attachment::new(blob_name(&one), one.digest, one.bytes));
    for file in artifacts.chain(bundle.held_attachments(bundle.records()?)?) {
        check_path(&file.path)?;
        files.insert(file.path.clone(), file);
    }
    Ok(files.into_values().collect())
}

/// The raw layers that a dead host leaves cannot travel, and leaving them out would lose the work in them.
fn has_ungathered_stage(bundle: &Bundle, files: &[Attachment]) -> bool {
    !files.iter().any(|file| file.path.starts_with("stage/"))
        && bundle.dir().read_dir("stage").is_ok_and(|mut entries| entries.next().is_some())
        && bundle.late_attachments().is_ok_and(|late| late.is_none())
}
