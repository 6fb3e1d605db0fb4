//! Other people's text cannot steer the terminal through any program.

use std::fs;

use serde_json::json;

use crate::programs::{example, exits, query, run, workspace};

const ODD: &str = "a\x1b[2J\u{9b}2J\u{202e}\u{2067}\u{200f}\rz";

#[test]
fn no_program_prints_control_or_bidirectional_characters() {
    let (folder, project) = workspace();
    let [logs, dataset, bundle] = ["logs", "dataset", "bundle"].map(|name| folder.path().join(name));
    // Long enough for a character to be split between two writes.
    let message = ODD.repeat(3000);
    let trajectory = json!({"schema_version": "ATIF-v1.7", "session_id": "s", "agent": {"name": ODD, "version": "1"},
        "steps": [{"step_id": 1, "source": "user", "message": message}]});
    fs::create_dir(&logs).unwrap();
    fs::write(logs.join("run.json"), trajectory.to_string()).unwrap();
    fs::write(logs.join(format!("{ODD}.json")), "{").unwrap();
    exits(0, run(&project, &bundle).args(["--", "sh", "-c", "echo \"$0\" > \"$0\"", ODD]));

    let logs = logs.to_str().unwrap();
    for (program, first, rest, status) in [
        ("ingest", &dataset, &[logs][..], 3),
        ("query", &dataset, &["SELECT message FROM steps"], 0),
        ("query", &dataset, &["SELECT message FROM steps", "--json"], 0),
        ("query", &dataset, &["SELECT run_key FROM runs", "--export", "atif"], 0),
        ("review", &bundle, &[], 0),
        ("review", &bundle, &["--patch"], 0),
        ("review", &bundle, &["--json"], 0),
    ] {
        let output = exits(status, example(program).arg(first).args(rest));
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(shown.contains("202e"), "{program} {rest:?}: {shown:.500}");
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}', '\u{2067}', '\u{200f}', '\r']), "{program} {rest:?}");
    }
    assert!(query(&dataset, "SELECT message FROM steps") == [json!({"message": message})]);
}
