use std::{fs, path::Path};

use bundle::{Bundle, Digest};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::fixture::{edit, sealed};

fn faults_after(tamper: impl FnOnce(&Path)) -> String {
    let folder = tempfile::tempdir().unwrap();
    sealed(folder.path());
    tamper(folder.path());
    Bundle::open(folder.path()).unwrap().verify().unwrap().to_string()
}

fn faults_after_editing_lines(change: impl FnOnce(&mut Vec<String>)) -> String {
    faults_after(|path| {
        edit(&path.join("events.jsonl"), |text| {
            let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
            change(&mut lines);
            lines.iter().map(|line| format!("{line}\n")).collect()
        });
        assert!(Bundle::open(path).unwrap().effects().is_err(), "reading must notice too");
    })
}

#[test]
fn changes_to_the_journal_are_named() {
    assert_eq!(faults_after(|_| ()), "intact\n");
    assert_eq!(
        faults_after_editing_lines(|lines| lines[2] = lines[2].replace("command", "other")),
        "altered: event 3\n"
    );
    assert_eq!(faults_after_editing_lines(|lines| _ = lines.drain(1..3)), "removed: events 2 to 3\n");
    assert_eq!(faults_after_editing_lines(|lines| _ = lines.pop()), "removed: event 7\n");
    assert_eq!(faults_after_editing_lines(|lines| lines.swap(2, 3)), "reordered: event 3\n");
    assert_eq!(
        faults_after_editing_lines(|lines| lines.insert(3, lines[1].clone())),
        "inserted: line 4 of the journal\n"
    );
    assert_eq!(faults_after_editing_lines(|lines| lines.push("{}".into())), "inserted: line 8 of the journal\n");
    assert_eq!(faults_after(|path| fs::remove_file(path.join("events.jsonl")).unwrap()), "removed: events 1 to 7\n");
}

#[test]
fn an_event_that_was_edited_and_hashed_again_is_named() {
    let faults = faults_after_editing_lines(|lines| {
        let edited = lines[2].split(",\"hash\"").next().unwrap().replace("command", "other");
        lines[2] = format!("{edited},\"hash\":\"{}\"}}", Digest::of(edited.as_bytes()));
    });
    assert_eq!(faults, "altered: event 3\n");
}

#[test]
fn changes_to_artifacts_the_manifest_and_the_run_record_are_named() {
    let blob = format!("blobs/{}", Digest::of(b"contents"));
    assert_eq!(faults_after(|path| fs::write(path.join(&blob), "other").unwrap()), "altered: Artifact \"log\"\n");
    assert_eq!(faults_after(|path| fs::remove_file(path.join(&blob)).unwrap()), "removed: Artifact \"log\"\n");
    let replace = |file: &'static str, from: &'static str, to: &'static str| {
        faults_after(move |path| edit(&path.join(file), |text| text.replace(from, to)))
    };
    assert_eq!(replace("manifest.json", "a task", "another"), "altered: `identity` in the manifest\n");
    assert_eq!(replace("run.jsonl", "succeeded", "failed"), "altered: the Run record\n");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_flipped_bit_of_the_journal_is_noticed(place: prop::sample::Index, bit in 0..8u8) {
        let faults = faults_after(|path| {
            let mut journal = fs::read(path.join("events.jsonl")).unwrap();
            *place.get_mut(&mut journal) ^= 1 << bit;
            fs::write(path.join("events.jsonl"), journal).unwrap();
        });
        prop_assert_ne!(faults, "intact\n");
    }
}
