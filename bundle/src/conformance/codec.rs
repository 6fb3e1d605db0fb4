//! The checks that every [`BundleCodec`] must pass.

use std::{
    io::{self, Cursor, Read},
    path::Path,
};

use crate::{
    Attachment, BoxError, Bundle, BundleCodec, Digest, Identity, Outcome, Recorder,
    archive::{ArchiveError, Member},
};

type Members = Vec<(String, Vec<u8>)>;

/// Checks a codec in `scratch`, an empty folder: a Bundle survives it, and a damaged archive does not.
///
/// # Panics
/// With the reason, if the codec does not conform.
pub fn bundle_codec(codec: &impl BundleCodec, scratch: &Path) {
    let bundle = sample(&scratch.join("original")).expect("the sample Bundle is made");
    let mut archive = Vec::new();
    codec.export(&bundle, &mut archive).expect("a Bundle is exported");

    let copy = codec.import(Cursor::new(&archive), scratch.join("copy"), u64::MAX).expect("its archive is imported");
    assert_eq!(copy.manifest(), bundle.manifest(), "the copy has the same manifest");
    assert!(copy.is_imported() && copy.verify().is_ok_and(|found| found.is_intact()), "the copy verifies");
    assert_eq!(copy.dir().read("stage/data").ok(), Some(b"staged".to_vec()), "an attachment travels");

    let refused = |archive: &[u8], limit, what: &str| {
        let error = codec.import(Cursor::new(archive), scratch.join("refused/bundle"), limit).err();
        assert!(!scratch.join("refused").exists(), "{what} writes nothing");
        error.unwrap_or_else(|| panic!("{what} is refused"))
    };
    assert!(matches!(refused(&archive, 1000, "too large an archive"), ArchiveError::TooLarge { limit: 1000, .. }));
    for length in [0, 1, archive.len() / 2, archive.len() - 1] {
        assert!(matches!(refused(&archive[..length], u64::MAX, "a cut archive"), ArchiveError::Damaged { .. }));
    }

    let members = decode(codec, &archive).expect("an archive is decoded");
    let edited = |edit: &dyn Fn(&mut Members)| {
        let mut members = members.clone();
        edit(&mut members);
        encode(codec, &members).expect("members are encoded")
    };
    let damages: [&dyn Fn(&mut Members); 4] = [
        &|members| drop(members.pop()),
        &|members| members.push(members[1].clone()),
        &|members| members.push(("stage/unlisted".to_owned(), Vec::new())),
        &|members| members.last_mut().into_iter().for_each(|(_, contents)| contents[0] ^= 1),
    ];
    for damage in damages {
        assert!(matches!(refused(&edited(damage), u64::MAX, "a damaged archive"), ArchiveError::Damaged { .. }));
    }
    for path in ["../outside", "/outside", "stage/../../outside", "state/effects.json"] {
        let archive = edited(&|members| members.push((path.to_owned(), b"x".to_vec())));
        assert!(matches!(refused(&archive, u64::MAX, "a path that escapes"), ArchiveError::UnsafePath { .. }));
    }
    let newer = edited(&|members| members[0].1 = br#"{"version":1000}"#.to_vec());
    assert!(matches!(refused(&newer, u64::MAX, "a newer archive"), ArchiveError::NewerVersion { found: 1000, .. }));
}

fn sample(path: &Path) -> Result<Bundle, BoxError> {
    let recorder = Recorder::create(path, Identity::new().task("Travel"))?;
    recorder.add_artifact("empty", None, io::empty())?;
    recorder.add_artifact("noise", None, blake3::Hasher::new().finalize_xof().take(300_000))?;
    recorder.dir().create_dir("stage")?;
    recorder.dir().write("stage/data", "staged")?;
    recorder.record(&Attachment::new("stage/data", Digest::of(b"staged"), 6))?;
    Ok(recorder.seal(Outcome::Succeeded)?)
}

fn decode(codec: &impl BundleCodec, mut archive: &[u8]) -> io::Result<Members> {
    let mut members = Members::new();
    codec.decode(&mut archive, &mut |mut member| {
        let mut contents = Vec::new();
        member.contents.read_to_end(&mut contents)?;
        members.push((member.path, contents));
        Ok(())
    })?;
    Ok(members)
}

fn encode(codec: &impl BundleCodec, members: &Members) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut members =
        members.iter().map(|(path, contents)| Ok(Member::new(path, contents.len() as u64, &contents[..])));
    codec.encode(&mut members, &mut archive)?;
    Ok(archive)
}
