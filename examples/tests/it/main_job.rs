//! The main job, through the example programs.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::programs::{example, exits, query, run, stdout, workspace};

fn stderr(status: i32, command: &mut Command) -> String {
    String::from_utf8(exits(status, command).stderr).unwrap()
}

fn shell(folder: &Path, script: &str) -> String {
    stdout(Command::new("sh").args(["-ec", script]).current_dir(folder).env("GIT_CONFIG_GLOBAL", "/dev/null"))
}

fn review(bundle: &Path) -> Value {
    serde_json::from_str(&stdout(example("review").arg(bundle).arg("--json"))).unwrap()
}

#[test]
fn the_quickstart_does_the_whole_job() {
    let shown = stdout(&mut example("quickstart"));
    let expected = [
        "replies are scripted",
        "[connection to answers.test:443: denied]",
        "file_write   enforced",
        "+echo $((sum / $#))",
        "Before the apply, the project is untouched",
        "After the apply, the project has the change",
        "| another-harness ",
        "| quickstart ",
    ];
    for line in expected {
        assert!(shown.contains(line), "no {line:?} in:\n{shown}");
    }
}

#[test]
fn the_smaller_examples_do_what_they_say() {
    let (folder, project) = workspace();
    let mut agent = example("openai_agent");
    agent.arg("--workspace").arg(&project).arg("--bundle").arg(folder.path().join("bundle")).env("NO_PROXY", "*");
    assert!(stdout(&mut agent).contains("FILES.txt") && !project.join("FILES.txt").exists());
    assert!(include_str!("../../openai_agent.rs").lines().count() < 100);
    assert!(stdout(&mut example("custom_driver")).contains("The command heard: Write a test first."));
    assert!(stdout(&mut example("doctor")).contains("Namespaces (the default): works"));
}

#[test]
fn a_staged_commit_in_a_clone_of_this_repository_equals_a_direct_one() {
    let folder = tempfile::tempdir().unwrap();
    let top = folder.path();
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for clone in ["staged", "direct"] {
        exits(0, Command::new("git").args(["clone", "-q", "--no-local"]).arg(repository).arg(top.join(clone)));
    }
    let script = "export GIT_AUTHOR_DATE='2026-01-01T00:00:00Z' GIT_COMMITTER_DATE='2026-01-01T00:00:00Z'
        echo edited >> README.md; rm -r benches Cargo.lock; git mv bundle renamed; chmod +x Cargo.toml; ln -s README.md link
        git add -A; git -c user.name=a -c user.email=a@a.test commit -qm change; echo uncommitted > notes";
    let files = "find . -path ./.git -prune -o -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort";
    let everything = "find . -printf '%p %y %m %s %T@\\n' | sort";
    let before = shell(&top.join("staged"), everything);

    exits(0, run(&top.join("staged"), &top.join("bundle")).args(["--", "sh", "-ec", script]));
    assert_eq!(shell(&top.join("staged"), everything), before);
    exits(0, example("review").arg(top.join("bundle")).arg("apply"));

    shell(&top.join("direct"), script);
    let state = format!("{files}; git fsck --no-dangling; git rev-parse HEAD; git status --short");
    assert_eq!(shell(&top.join("staged"), &state), shell(&top.join("direct"), &state));
    exits(0, example("review").arg(top.join("bundle")).arg("verify"));
}

#[test]
fn run_passes_streams_and_the_exit_status_through() {
    let (folder, project) = workspace();
    let run = |name: &str| run(&project, &folder.path().join(name));
    let mut echo = run("echo");
    echo.args([
        "--env",
        "SET=1",
        "--env",
        "PASSED",
        "--",
        "sh",
        "-c",
        "cat; echo $SET$PASSED$KEPT >/dev/stderr; exit 9",
    ]);
    let log = fs::File::create(folder.path().join("log")).unwrap();
    echo.env("PASSED", "2").env("KEPT", "3").stdin(fs::File::open(project.join("file")).unwrap()).stderr(log);
    assert_eq!(exits(9, &mut echo).stdout, b"base\n");
    assert_eq!(fs::read_to_string(folder.path().join("log")).unwrap(), "12\n");

    assert!(stderr(124, run("slow").args(["--timeout", "0.2", "--", "sleep", "1000"])).contains("time limit"));
    exits(0, example("review").arg(folder.path().join("slow")).arg("verify"));
}

#[test]
fn a_run_that_cannot_start_names_the_cause_and_changes_nothing() {
    let (folder, project) = workspace();
    let bundle = folder.path().join("bundle");
    let missing = stderr(125, run(&folder.path().join("missing"), &bundle).args(["--", "true"]));
    assert!(missing.contains("missing cannot be staged: No such file"), "{missing}");
    assert!(stderr(125, run(&project, &project.join("bundle")).args(["--", "true"])).contains("lies inside"));
    assert!(
        stderr(127, run(&project, &bundle).args(["--", "no-such-program"]))
            .contains("\"no-such-program\" does not exist")
    );
    assert!(stderr(125, run(&project, &bundle).args(["--allow", "a b", "--", "true"])).contains("a b"));
    assert_eq!(shell(folder.path(), "find . | sort"), ".\n./project\n./project/file\n");
}

#[test]
fn a_live_bundle_is_in_use_and_a_killed_hosts_stage_can_be_applied() {
    let (folder, project) = workspace();
    let bundle = folder.path().join("bundle");
    let mut host = run(&project, &bundle);
    let mut host = host
        .args(["--", "sh", "-c", "echo new > file; echo ready; sleep 1000"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(host.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    assert!(stderr(125, run(&project, &bundle).args(["--", "true"])).contains("in use"));
    assert!(stderr(1, example("review").arg(&bundle)).contains("in use"));

    host.kill().unwrap();
    host.wait().unwrap();
    assert!(lines.next().is_none(), "the pipe closes once no process is left");
    assert_eq!(shell(&project, "ls -A; cat file"), "file\nbase\n");
    exits(0, example("review").arg(&bundle).arg("apply"));
    assert_eq!(shell(&project, "ls -A; cat file"), "file\nnew\n");
}

#[test]
fn a_server_is_reached_only_when_allowed_and_a_fork_keeps_its_parents_network() {
    let (folder, project) = workspace();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || server.incoming().for_each(|client| _ = client.unwrap().write_all(b"served\n")));
    let script = format!("echo x >> file; read line </dev/tcp/a.test/{port} && cat file");
    let (open, closed) = (folder.path().join("open"), folder.path().join("closed"));
    let allow = ["--allow", &format!("a.test:{port}"), "--resolve", "a.test=127.0.0.1"].map(str::to_owned);
    let command = ["--", "bash", "-c", &script];

    exits(0, run(&project, &open).args(&allow).args(command));
    exits(1, run(&project, &closed).args(command));
    for (bundle, allowed) in [(&open, true), (&closed, false)] {
        let connection = &review(bundle)["connections"][0];
        assert_eq!(
            [&connection["host"], &connection["port"], &connection["allowed"]],
            [&json!("a.test"), &json!(port), &json!(allowed)]
        );
    }

    let fork = |parent: &Path, name: &str| {
        let mut fork = run(&project, &folder.path().join(name));
        fork.arg("--from").arg(parent);
        fork
    };
    assert_eq!(stdout(fork(&open, "a").args(command)), "base\nx\nx\n");
    exits(1, fork(&closed, "b").args(command));
    assert!(stderr(125, fork(&closed, "c").args(&allow).args(command)).contains("its network reaches further"));
}

#[test]
fn a_capture_to_s3_without_keys_names_them_and_starts_nothing() {
    let (folder, project) = workspace();
    let mut command = run(&project, &folder.path().join("bundle"));
    command.env_clear().args(["--capture", "s3://bucket/history", "--", "true"]);
    assert!(stderr(125, &mut command).contains("AWS_ACCESS_KEY_ID is not set"));
    assert!(!folder.path().join("bundle").exists());
}

#[test]
fn newer_formats_broken_json_and_sql_that_is_not_a_query_are_refused() {
    let (folder, project) = workspace();
    let (bundle, dataset) = (folder.path().join("bundle"), folder.path().join("dataset"));
    exits(0, run(&project, &bundle).arg("--capture").arg(&dataset).args(["--", "touch", "new"]));
    let manifest = fs::read_to_string(bundle.join("manifest.json")).unwrap();
    fs::write(bundle.join("manifest.json"), manifest.replace("\"version\": 1", "\"version\": 99")).unwrap();
    assert!(stderr(1, example("review").arg(&bundle).arg("apply")).contains("format version 99"));
    assert!(!project.join("new").exists());

    let (broken, stolen) = (folder.path().join("broken.json"), folder.path().join("stolen.csv"));
    fs::write(&broken, r#"{"schema_version": "ATIF-v1.7", "steps": [{"#).unwrap();
    assert!(stderr(3, example("ingest").arg(&dataset).arg(&broken)).contains("broken.json"));
    let forbidden = [
        "DROP TABLE runs".to_owned(),
        "DELETE FROM runs".to_owned(),
        format!("COPY runs TO '{}'", stolen.display()),
        format!("SELECT * FROM '{}'", broken.display()),
        format!("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{}'", broken.display()),
    ];
    for sql in forbidden {
        assert!(stderr(1, example("query").arg(&dataset).arg(&sql)).starts_with("error:"), "{sql}");
    }
    assert!(!stolen.exists());
    assert_eq!(query(&dataset, "SELECT count(*) AS runs FROM runs"), [json!({ "runs": 1 })]);
}

#[test]
#[ignore = "needs strace"]
fn a_machine_that_refuses_a_step_gets_its_cause_and_remedy_and_nothing_runs() {
    // The first is what stock Ubuntu 24.04 does: the namespaces can be made, and give no capabilities.
    let (folder, project) = workspace();
    let refusals = [
        ("mount", "mounting the boundary's root failed", "AppArmor"),
        ("pivot_root", "entering the boundary's root failed", "not permitted"),
    ];
    for (call, step, remedy) in refusals {
        let run = run(&project, &folder.path().join("bundle"));
        let mut strace = Command::new("strace");
        strace
            .args(["-f", "-o", "/dev/null", "-e", &format!("inject={call}:error=EPERM")])
            .arg(run.get_program())
            .args(run.get_args());
        let output = exits(125, strace.args(["--", "echo", "ran"]));
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.stdout.is_empty() && message.contains(step) && message.contains(remedy), "{message}");
        assert!(!folder.path().join("bundle").exists());
    }
}

#[test]
#[ignore = "needs unshare"]
fn a_masked_proc_is_found_by_the_probe_and_the_second_executor_still_works() {
    let (folder, project) = workspace();
    // A container in miniature: part of /proc is covered, and the program cannot undo that.
    let in_container = |program: Command| {
        let mask = r#"mount --bind /dev/null /proc/loadavg && exec "$@""#;
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--map-root-user", "--mount", "sh", "-c", mask, "sh"])
            .arg(program.get_program())
            .args(program.get_args());
        unshare
    };
    let report = String::from_utf8(exits(1, &mut in_container(example("doctor"))).stdout).unwrap();
    assert!(report.contains("mounting /proc failed") && report.contains("systempaths"), "{report}");
    assert!(report.contains("Landlocked (opt-in): works"), "{report}");

    let bundle = folder.path().join("bundle");
    assert!(exits(125, in_container(run(&project, &bundle)).args(["--", "echo", "ran"])).stdout.is_empty());
    exits(0, in_container(run(&project, &bundle)).args(["--landlocked", "--", "touch", "new"]));
    assert_eq!(review(&bundle)["changes"][0]["path"], "new");
    assert!(!project.join("new").exists());
}
