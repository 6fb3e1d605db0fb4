//! Each stored file, with its version raised.

use std::{
    fs::{self, File},
    io::{Cursor, Read},
};

use bundle::{
    Bundle, BundleCodec, Digest,
    archive::{ArchiveError, Member, TarZstd},
};
use pchronicle_core::Dataset;
use pvisor_core::policy::{Policy, PolicyFileError};
use pvisor_overlayfs::Stage;

use super::{Set, bundles::half_applied, runs::Picky};

/// Raises the first version in these bytes to one that no release has.
fn raised(bytes: &[u8]) -> Vec<u8> {
    let key = br#""version":"#;
    let at = bytes.windows(key.len()).position(|window| window == key).expect("it has no version") + key.len();
    [&bytes[..at], b"99", &bytes[at..].trim_ascii_start()[1..]].concat()
}

/// A copy of the set in which one file is newer.
fn with_newer(set: &Set, name: &str) -> Set {
    let newer = Set::copy_of(set.0.path());
    newer.write(name, raised(&fs::read(set.at(name)).unwrap()));
    newer
}

/// Changes the finished Bundle's journal, and hashes it again as its writer would have.
fn reseal(set: &Set, edit: impl Fn(&str) -> String) {
    let (mut journal, mut head) = (String::new(), "0".repeat(64));
    for line in set.read("finished/events.jsonl").lines() {
        let hashed = format!(r#"{},"prev":"{head}""#, edit(line.rsplit_once(r#","prev":"#).unwrap().0));
        head = Digest::of(hashed.as_bytes()).to_string();
        journal += &format!("{hashed},\"hash\":\"{head}\"}}\n");
    }
    let mut manifest = set.json("finished/manifest.json");
    manifest["head"] = head.into();
    set.write("finished/events.jsonl", journal);
    set.write("finished/manifest.json", manifest.to_string());
}

pub(super) async fn a_newer_bundle_is_refused(set: Set) {
    let read = |set: &Set| {
        let bundle = Bundle::open(set.at("finished"))?;
        bundle.run_result().and(bundle.effects()).and(bundle.delivery(&Picky))
    };
    let cursor = format!("state/capture-{:.16}.json", Digest::of(b"picky"));
    for name in ["manifest.json", "events.jsonl", "run.jsonl", "state/effects.json", &cursor] {
        let result = read(&with_newer(&set, &format!("finished/{name}")));
        assert!(matches!(result, Err(bundle::Error::NewerVersion { found: 99, .. })), "{name}: {result:?}");
    }
    let newer = with_newer(&set, "dropped/state/attachments.json");
    let result = Bundle::open(newer.at("dropped")).and_then(|bundle| bundle.verify());
    assert!(matches!(result, Err(bundle::Error::NewerVersion { found: 99, .. })), "{result:?}");
    let newer = with_newer(&set, "unsealed/events.jsonl");
    let journal = newer.read("unsealed/events.jsonl");
    assert!(matches!(Bundle::recover(newer.at("unsealed")), Err(bundle::Error::NewerVersion { found: 99, .. })));
    assert_eq!(newer.read("unsealed/events.jsonl"), journal, "recovery leaves it alone");
}

pub(super) async fn a_newer_stage_is_refused(set: Set) {
    let assert_refused = |newer: Set, what: &str| {
        let project = half_applied(&newer);
        let stage = Stage::open_at(&Bundle::open(newer.at("finished")).unwrap(), [project]);
        let result = stage.and_then(|stage| stage.undo());
        assert!(matches!(result, Err(pvisor_overlayfs::Error::NewerVersion { found: 99, .. })), "{what}: {result:?}");
    };
    for name in
        ["stage/changes.jsonl", "stage/contents.pack", "state/staging/contents.pack", "state/staging/applied-1.json"]
    {
        let name = format!("finished/{name}");
        let newer = with_newer(&set, &name);
        let [old, new] = [&set, &newer].map(|set| {
            let bytes = fs::read(set.at(&name)).unwrap();
            format!(r#""{}","bytes":{}"#, Digest::of(&bytes), bytes.len())
        });
        reseal(&newer, |line| line.replace(&old, &new));
        assert_refused(newer, &name);
    }
    let opened = |version| format!(r#""kind":"stage.opened","payload":{{"version":{version},"#);
    reseal(&set, |line| line.replace(&opened(1), &opened(99)));
    assert_refused(set, "stage.opened");
}

pub(super) async fn a_newer_archive_is_refused(set: Set) {
    let (codec, mut files, mut newer) = (TarZstd::new(), Vec::new(), Vec::new());
    let mut keep = |mut member: Member<'_>| {
        let mut bytes = Vec::new();
        member.contents.read_to_end(&mut bytes)?;
        files.push((member.path, bytes));
        Ok(())
    };
    codec.decode(&mut File::open(set.at("finished.tar.zst")).unwrap(), &mut keep).unwrap();
    files[0].1 = raised(&files[0].1);
    let mut members = files.iter().map(|(path, bytes)| Ok(Member::new(path, bytes.len() as u64, &bytes[..])));
    codec.encode(&mut members, &mut newer).unwrap();
    let result = codec.import(Cursor::new(newer), set.at("imported"), 1 << 20);
    assert!(matches!(result, Err(ArchiveError::NewerVersion { found: 99, .. })), "{result:?}");
}

pub(super) async fn a_newer_dataset_is_refused(set: Set) {
    let read = async |set: Set| {
        let dataset = Dataset::open(set.at("dataset")).await?;
        dataset.history().await.and(dataset.revisions().await).and(dataset.tombstones().await)?;
        dataset.labels().await
    };
    let documents = ["history-", "revision-", "erasures-", "labels-"].map(|kind| set.find("dataset/data", kind));
    for name in documents.into_iter().chain(["dataset/dataset.json".into(), set.find("dataset/log", "0")]) {
        let result = read(with_newer(&set, &name)).await;
        assert!(matches!(result, Err(pchronicle_core::Error::NewerVersion { found: 99, .. })), "{name}: {result:?}");
    }
}

pub(super) async fn a_newer_policy_file_is_refused(set: Set) {
    let result = Policy::from_toml(&set.read("policy.toml").replace("version = 1", "version = 99"));
    assert!(matches!(result, Err(PolicyFileError::NewerVersion { found: 99, .. })), "{result:?}");
}
