use std::io::ErrorKind;

use pvisor_core::{Error, FileKind, Outcome, Result, executor::Landlocked, policy::Policy};

use crate::fixture::{Credited, Site, works};

#[track_caller]
fn kind<T: std::fmt::Debug>(result: Result<T>) -> ErrorKind {
    match result {
        Err(Error::File { cause, .. }) => cause.kind(),
        other => panic!("not an error about a file: {other:?}"),
    }
}

#[tokio::test]
async fn the_policy_holds_by_every_spelling_of_a_path() {
    let site = Site::new();
    site.write("workspace/.env", "MADE_UP=1");
    site.write("workspace/tests/case", "kept");
    let attempt = site.run().policy(Policy::new().hide(".env").read_only("tests")).start().await.unwrap();
    works(&attempt, "ln -s .env relative; ln -s $PWD/.env absolute; ln -s tests into").await;
    let (files, absolute) = (attempt.files().unwrap(), site.workspace.join(".env"));
    for path in [".env", "tests/../.env", "relative", "absolute", absolute.to_str().unwrap()] {
        assert_eq!(kind(files.read(path).await), ErrorKind::PermissionDenied, "{path}");
    }
    assert_eq!(files.read("into/case").await.unwrap(), b"kept");
    assert_eq!(kind(files.write("into/case", "x").await), ErrorKind::PermissionDenied);
    assert_eq!(kind(files.create_dir_all("into/new").await), ErrorKind::PermissionDenied);
    assert_eq!(kind(files.remove_file("into/case").await), ErrorKind::PermissionDenied);
    assert_eq!(files.rename("file", ".env").await.unwrap_err().to_string(), ".env: the policy hides it");
    files.remove_file("relative").await.unwrap();
}

#[tokio::test]
async fn paths_may_be_absolute_under_the_workspace_on_either_executor() {
    let site = Site::new();
    for run in [site.run(), site.run().executor(Landlocked::new())] {
        let attempt = run.start().await.unwrap();
        let files = attempt.files().unwrap();
        files.create_dir_all(attempt.directory().join("a/b")).await.unwrap();
        files.write(site.workspace.join("a/new"), "0123456").await.unwrap();
        assert_eq!(files.read_range("a/new", 2, 3).await.unwrap(), b"234");
        let listed: Vec<_> = files.read_dir("a").await.unwrap().into_iter().map(|it| (it.name, it.kind)).collect();
        assert_eq!(listed, [("b".into(), FileKind::Folder), ("new".into(), FileKind::File)]);
        assert_eq!(files.metadata(attempt.directory()).await.unwrap().kind, FileKind::Folder);
        assert!(files.exists("a/new").await.unwrap() && !files.exists("no/such").await.unwrap());
        assert_eq!(kind(files.read_dir(&site.top).await), ErrorKind::PermissionDenied);
        assert_eq!(kind(files.remove_dir_all(".").await), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn a_fifo_or_a_loop_of_links_is_an_error_and_no_wait() {
    let site = Site::new();
    let attempt = site.start().await;
    works(&attempt, "mkfifo fifo; ln -s loop loop").await;
    let files = attempt.files().unwrap();
    for path in ["fifo", "loop"] {
        assert!(files.read(path).await.is_err() && files.write(path, "x").await.is_err(), "{path}");
    }
}

#[tokio::test]
async fn a_read_does_not_spoil_the_next_commands_credit() {
    let site = Site::new();
    let attempt = site.start().await;
    attempt.files_for("read").unwrap().read("file").await.unwrap();
    attempt.command("touch").arg("new").tool_call("shell").status().await.unwrap();
    let credited: Vec<Credited> = attempt.finish(Outcome::Succeeded).await.unwrap().records().unwrap();
    assert_eq!(credited, [Credited(Some("shell".into()))]);
}

#[tokio::test]
async fn a_tree_is_removed_to_a_bounded_depth_and_not_through_links() {
    let site = Site::new();
    site.write(&format!("workspace/lower/{}leaf", "d/".repeat(40)), "");
    let attempt = site.start().await;
    works(&attempt, &format!("mkdir -p deep/{}; ln -s deep link; ln -s ../deep lower/link", "d/".repeat(200))).await;
    let files = attempt.files().unwrap();
    files.remove_dir_all("lower").await.unwrap();
    files.remove_dir_all("link").await.unwrap();
    assert_eq!(kind(files.remove_dir_all("file").await), ErrorKind::NotADirectory);
    assert!(files.remove_dir_all("deep").await.unwrap_err().to_string().contains("nested more than 128 deep"));
    assert_eq!(works(&attempt, "ls . deep").await, ".:\ndeep\nfile\n\ndeep:\nd\n");
}
