//! What had begun when the host died enters the journal at the recovery.

use std::{fs, io::Write};

use bundle::{Bundle, Dimension, Effect, EffectState, Identity, Outcome, Provisional, Recorder};

fn begun(target: &str) -> Provisional {
    Provisional::new().record(&Effect::new(Dimension::Network, "connect", target, EffectState::Unknown)).unwrap()
}

#[test]
fn a_recovery_records_what_was_held_and_nothing_that_had_ended() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bundle");
    let recorder = Recorder::create(&path, Identity::new()).unwrap();
    recorder.add_secret("made-up-secret");
    drop(recorder.hold(begun("large").artifact("large", "x".repeat(2 << 20))).unwrap());
    let ended = recorder.hold(begun("ended")).unwrap();
    std::mem::forget(recorder.hold(begun("open made-up-secret").artifact("prompt", "Hi")).unwrap());
    drop((ended, recorder));
    let mut file = fs::File::options().append(true).open(path.join("unsealed")).unwrap();
    assert!(file.metadata().unwrap().len() < 1000);
    file.write_all(br#"{"version":1,"id":9,"records":[["eff"#).unwrap();

    let bundle = Bundle::recover(&path).unwrap();
    let targets: Vec<_> = bundle.records::<Effect>().unwrap().into_iter().map(|effect| effect.target).collect();
    assert_eq!(targets, ["open **************"]);
    assert_eq!(bundle.artifacts().unwrap().iter().map(|artifact| artifact.bytes).collect::<Vec<_>>(), [2]);
    assert!(bundle.verify().unwrap().is_intact() && bundle.outcome() == Outcome::Interrupted);
}
