//! The exit status of `ingest`.

use crate::programs::{example, exits, workspace};

#[test]
fn an_ingest_that_finds_nothing_to_read_fails() {
    let (folder, project) = workspace();
    let ingest = |status| exits(status, example("ingest").arg(folder.path().join("dataset")).arg(&project));
    assert!(String::from_utf8_lossy(&ingest(1).stderr).contains("found nothing to read"));
    std::fs::write(project.join("chat.json"), r#"{"messages": [{"role": "user", "content": "q"}]}"#).unwrap();
    ingest(0);
    assert!(String::from_utf8_lossy(&ingest(0).stdout).contains("1 unchanged"));
}
