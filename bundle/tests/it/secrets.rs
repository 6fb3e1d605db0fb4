//! Secrets stay out of the journal and the Artifacts.

use base64::{Engine, prelude::BASE64_STANDARD};
use bundle::{
    Claim, Dimension, Effect, EffectState, Evidence, Identity, Level, Outcome, Recorder,
    lifecycle::{Stop, StopCause},
};
use serde_json::{Value, json};

const SECRET: &str = "made/up \"token\"+0123456789é";

fn recorder(secret: &str) -> (Recorder, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path().join("bundle"), Identity::new()).unwrap();
    assert!(recorder.add_secret(secret) && !recorder.add_secret("1234567"));
    (recorder, folder)
}

#[test]
fn each_spelling_of_a_secret_gives_way_to_as_many_asterisks() {
    let (recorder, _folder) = recorder(SECRET);
    for spelling in [
        SECRET,
        r#"made/up \"token\"+0123456789é"#,
        r#"made/up \"token\"+0123456789\u00e9"#,
        r#"made/up \\\"token\\\"+0123456789é"#,
        "made%2Fup%20%22token%22%2B0123456789%C3%A9",
        "made%2Fup+%22token%22%2B0123456789%C3%A9",
    ] {
        let text = format!("<{spelling}>");
        assert_eq!(*recorder.mask(text.as_bytes()), *format!("<{}>", "*".repeat(spelling.len())).as_bytes());
    }
    let hex: String = SECRET.bytes().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(*recorder.mask(hex.as_bytes()), *"2a".repeat(SECRET.len()).as_bytes());
}

#[test]
fn base64_is_masked_at_any_offset_and_across_lines_and_stays_base64() {
    let (recorder, _folder) = recorder(SECRET);
    for offset in 0..60 {
        let code = BASE64_STANDARD.encode(format!("{}{SECRET}\n", "x".repeat(offset)));
        let lines: Vec<_> = code.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect();
        let request = json!({"output": lines.join("\n")}).to_string();
        let masked: Value = serde_json::from_slice(&recorder.mask_json(request.as_bytes())).unwrap();
        let decoded = BASE64_STANDARD.decode(masked["output"].as_str().unwrap().replace('\n', "")).unwrap();
        assert_eq!(decoded[offset + 1..][..SECRET.len() - 2], *"*".repeat(SECRET.len() - 2).as_bytes(), "{offset}");
    }
}

#[test]
fn json_stays_valid_where_a_secret_is_also_a_number_or_begins_in_an_escape() {
    let (recorder, _folder) = recorder("12345678");
    recorder.add_secret("nothing-to-see");
    let masked = recorder.mask_json(br#"{"n":12345678,"s":"12345678","t":"\nothing-to-see"}"#);
    assert_eq!(*masked, *br#"{"n":12345678,"s":"********","t":"\n*************"}"#);
}

#[test]
fn records_and_artifacts_of_any_size_are_masked_and_the_bundle_is_intact() {
    let (recorder, _folder) = recorder(SECRET);
    let (long, stars) = (format!("{SECRET}.").repeat(40_000), format!("{}.", "*".repeat(SECRET.len())).repeat(40_000));
    recorder.record(&Effect::new(Dimension::Process, "execute", &long, EffectState::Performed)).unwrap();
    let artifact = recorder.add_artifact("stdout", None, long.as_bytes()).unwrap();
    assert_eq!(artifact.digest, bundle::Digest::of(stars.as_bytes()));
    let mut evidence = Evidence::default();
    evidence.add(Dimension::FileRead, Claim::new(Level::Enforced, "mounts").note(format!("/srv/{SECRET} is shown")));
    recorder.admit(&evidence).unwrap();
    recorder.stop(&Stop::new(StopCause::ModelDenied, SECRET)).unwrap();
    let bundle = recorder.seal(Outcome::Failed).unwrap();
    assert_eq!(bundle.manifest().stop.as_ref().unwrap().reason, "*".repeat(SECRET.len()));
    assert!(bundle.verify().unwrap().is_intact());
    assert!(bundle.records::<Effect>().unwrap()[0].target.chars().all(|c| "*.".contains(c)));
}
