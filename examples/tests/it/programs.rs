//! Running the built example programs.

use std::{
    path::Path,
    process::{Command, Output},
};

use serde_json::Value;

/// An example program. `cargo test` builds them beside its tests, unless it is told to build one target only.
pub(crate) fn example(name: &str) -> Command {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    assert!(program.exists(), "{} is not built; run `cargo build --examples`", program.display());
    Command::new(program)
}

/// Runs a command that must exit with `status`.
pub(crate) fn exits(status: i32, command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout}\n{stderr}");
    output
}

/// The output of a command that must succeed.
pub(crate) fn stdout(command: &mut Command) -> String {
    String::from_utf8(exits(0, command).stdout).unwrap()
}

/// `run --workspace .. --bundle ..`, ready for options, `--` and a command.
pub(crate) fn run(workspace: &Path, bundle: &Path) -> Command {
    let mut command = example("run");
    command.arg("--workspace").arg(workspace).arg("--bundle").arg(bundle).env_remove("PVISOR_UPSTREAM_KEY");
    command
}

/// The rows of `query --json`.
pub(crate) fn query(dataset: &Path, sql: &str) -> Vec<Value> {
    serde_json::from_str(&stdout(example("query").arg(dataset).args([sql, "--json"]))).unwrap()
}

/// A temporary folder, and in it a project with one file.
pub(crate) fn workspace() -> (tempfile::TempDir, std::path::PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("project");
    std::fs::create_dir(&project).unwrap();
    std::fs::write(project.join("file"), "base\n").unwrap();
    (folder, project)
}
