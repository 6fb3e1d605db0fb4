use std::{fs, io::Read, os::unix::fs::PermissionsExt};

use bundle::{Bundle, Digest, Error, Identity, Outcome, Record, Recorder, lifecycle::Finished};

use crate::fixture::{command, edit, sealed};

#[test]
fn a_sealed_bundle_is_private_and_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/bundle");
    let manifest = sealed(&path).manifest().clone();
    let bundle = Bundle::open(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o700);
    assert_eq!((bundle.manifest(), manifest.events, manifest.terminal), (&manifest, 7, true));
    assert_eq!(bundle.effects().unwrap(), (2..6).map(command).collect::<Vec<_>>());
    assert_eq!(bundle.read_artifact(&bundle.artifacts().unwrap()[0]).unwrap(), b"contents");
}

#[test]
fn equal_artifacts_share_one_blob_whatever_their_size() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path(), Identity::new()).unwrap();
    for size in [0, 5, 5, 3 << 20, 3 << 20] {
        let artifact = recorder.add_artifact("data", None, std::io::repeat(7).take(size)).unwrap();
        assert_eq!((artifact.bytes, artifact.digest), (size, Digest::of(&vec![7; size as usize])));
    }
    assert!(recorder.seal(Outcome::Failed).unwrap().verify().unwrap().is_intact());
    assert_eq!(fs::read_dir(folder.path().join("blobs")).unwrap().count(), 3);
}

#[test]
fn threads_share_one_chain_and_nothing_is_taken_after_the_seal() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path(), Identity::new()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..250).for_each(|number| _ = recorder.record(&command(number)).unwrap()));
        }
    });
    assert!(matches!(recorder.record(&Finished::new(Outcome::Failed, true)), Err(Error::InvalidRecord { .. })));
    let bundle = recorder.clone().seal(Outcome::Succeeded).unwrap();
    assert!(matches!(recorder.record(&command(0)), Err(Error::Sealed { .. })));
    assert!(matches!(recorder.discard(), Err(Error::Sealed { .. })));
    assert_eq!(bundle.effects().unwrap().len(), 1000);
    assert!(bundle.verify().unwrap().is_intact());
}

#[test]
fn raw_json_with_line_breaks_stays_one_event() {
    #[derive(serde::Serialize)]
    struct Raw(Box<serde_json::value::RawValue>);
    impl Record for Raw {
        const KIND: &'static str = "raw";
    }
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path(), Identity::new()).unwrap();
    recorder.record(&Raw(serde_json::from_str("{\n\"a\": \"b\\n\"\n}").unwrap())).unwrap();
    let bundle = recorder.seal(Outcome::Succeeded).unwrap();
    assert_eq!(bundle.events().unwrap().nth(1).unwrap().unwrap().payload.get(), r#"{ "a": "b\n" }"#);
}

#[test]
fn opening_says_what_a_folder_is_instead() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bundle");
    assert!(matches!(Bundle::open(&path), Err(Error::NotABundle { .. })));
    assert!(matches!(Bundle::open(folder.path()), Err(Error::NotABundle { .. })));
    let recorder = Recorder::create(&path, Identity::new()).unwrap();
    assert!(matches!(Bundle::open(&path), Err(Error::InUse { .. })));
    drop(recorder);
    assert!(matches!(Bundle::open(&path), Err(Error::Unsealed { .. })));

    Bundle::recover(&path).unwrap();
    fs::write(path.join("manifest.json"), r#"{"version": 2, "all": "different"}"#).unwrap();
    assert!(matches!(Bundle::open(&path), Err(Error::NewerVersion { found: 2, supported: 1, .. })));
    fs::write(path.join("manifest.json"), r#"{"version": 1, "run"#).unwrap();
    assert!(matches!(Bundle::recover(&path), Err(Error::Damaged { .. })));
    fs::remove_file(path.join("manifest.json")).unwrap();
    assert!(Bundle::recover(&path).unwrap_err().to_string().ends_with("manifest.json is damaged: it was removed"));
}

#[test]
fn a_crash_at_any_byte_of_the_journal_is_recovered_without_loss() {
    let folder = tempfile::tempdir().unwrap();
    sealed(&folder.path().join("whole"));
    let journal = fs::read(folder.path().join("whole/events.jsonl")).unwrap();
    let ends: Vec<usize> = (1..=journal.len()).filter(|&end| journal[end - 1] == b'\n').collect();
    for cut in ends[..5].iter().flat_map(|&end| [end, end + 1, end + 100]).chain([ends[1] - 1]) {
        let path = folder.path().join(cut.to_string());
        fs::create_dir(&path).unwrap();
        fs::write(path.join("events.jsonl"), &journal[..cut]).unwrap();
        fs::write(path.join("run.jsonl"), "").unwrap();
        fs::write(path.join("unsealed"), "").unwrap();

        let bundle = Bundle::recover(&path).unwrap();
        assert!(bundle.verify().unwrap().is_intact() && bundle.outcome() == Outcome::Interrupted);
        let whole = *ends.iter().rfind(|&&end| end <= cut).unwrap();
        assert!(fs::read(path.join("events.jsonl")).unwrap().starts_with(&journal[..whole]));
        let tail = bundle.artifacts().unwrap().pop().map(|tail| bundle.read_artifact(&tail).unwrap());
        assert_eq!(tail.unwrap_or_default(), &journal[whole..cut]);
    }
}

#[test]
fn a_crash_while_sealing_keeps_the_result_that_was_decided() {
    for lines in [6, 7] {
        let folder = tempfile::tempdir().unwrap();
        sealed(folder.path());
        fs::rename(folder.path().join("manifest.json"), folder.path().join("unsealed")).unwrap();
        edit(&folder.path().join("events.jsonl"), |text| text.split_inclusive('\n').take(lines).collect());
        let bundle = Bundle::recover(folder.path()).unwrap();
        assert_eq!(
            (bundle.outcome(), bundle.manifest().terminal, bundle.manifest().events),
            (Outcome::Succeeded, true, 7)
        );
        assert!(bundle.verify().unwrap().is_intact());
    }
}

#[test]
fn recovery_does_not_seal_over_damage_or_a_newer_journal() {
    for (from, to, newer) in [("command 3", "command 9", false), ("\"version\":1", "\"version\":2", true)] {
        let folder = tempfile::tempdir().unwrap();
        sealed(folder.path());
        fs::rename(folder.path().join("manifest.json"), folder.path().join("unsealed")).unwrap();
        edit(&folder.path().join("events.jsonl"), |text| text.replace(from, to));
        let before = fs::read(folder.path().join("events.jsonl")).unwrap();
        let error = Bundle::recover(folder.path()).unwrap_err();
        assert!(if newer {
            matches!(error, Error::NewerVersion { .. })
        } else {
            matches!(error, Error::Damaged { .. })
        });
        assert_eq!(fs::read(folder.path().join("events.jsonl")).unwrap(), before);
    }
}
