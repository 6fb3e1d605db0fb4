use std::path::Path;

use bundle::{Bundle, Dimension, Effect, EffectState, Identity, Outcome, Recorder};

pub(crate) fn command(number: usize) -> Effect {
    Effect::new(Dimension::Process, "execute", format!("command {number}"), EffectState::Performed)
}

/// Seven events: the beginning, four commands, one Artifact and the end.
pub(crate) fn sealed(path: &Path) -> Bundle {
    let recorder = Recorder::create(path, Identity::new().task("a task")).unwrap();
    for number in 2..6 {
        recorder.record(&command(number)).unwrap();
    }
    recorder.add_artifact("log", None, &b"contents"[..]).unwrap();
    recorder.seal(Outcome::Succeeded).unwrap()
}

pub(crate) fn edit(path: &Path, change: impl FnOnce(String) -> String) {
    std::fs::write(path, change(std::fs::read_to_string(path).unwrap())).unwrap();
}
