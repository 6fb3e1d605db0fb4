use std::time::Duration;

use pvisor_core::{Dimension, Error, Outcome, Signal, Stdio, executor::Landlocked};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::fixture::{Credited, Site, eventually, marker, sh, sleepers, works};

#[tokio::test]
async fn a_command_has_its_arguments_directory_variables_and_input() {
    let site = Site::new();
    site.write("workspace/sub/x", "");
    let attempt = site.run().env("RUN", "run").env("GONE", "x").start().await.unwrap();
    let mut command = attempt.command("sh");
    command.args(["-c", r#"echo "$1|$RUN|$OWN|$GONE|$PWD"; cat; echo oops >&2; exit 3"#, "sh", "a b"]);
    command.env("OWN", "own").env_remove("GONE").current_dir("sub").stdin(Stdio::piped());
    let mut child = command.spawn().await.unwrap();
    child.stdin.as_mut().unwrap().write_all(b"input").await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        format!("a b|run|own||{}/sub\ninput", site.workspace.display())
    );
    assert_eq!((output.stderr, output.status.code()), (b"oops\n".to_vec(), Some(3)));
}

#[tokio::test]
async fn files_and_background_processes_last_between_commands_and_end_with_the_attempt() {
    let (site, marker) = (Site::new(), marker());
    let attempt = site.start().await;
    // The background process keeps the output pipe open, which must not hold the result back.
    let pid = works(&attempt, &format!("echo kept > /tmp/note; sleep {marker} & echo $!")).await;
    assert_eq!(works(&attempt, &format!("kill -0 {pid} cat /tmp/note")).await, "kept\n");
    eventually("the sleep starts", || sleepers(&marker) == 1).await;
    attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(sleepers(&marker), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_run_at_once() {
    let attempt_site = Site::new();
    let attempt = attempt_site.start().await;
    works(&attempt, "mkfifo /tmp/pipe").await;
    let (reader, _) = tokio::join!(works(&attempt, "cat /tmp/pipe"), works(&attempt, "echo met > /tmp/pipe"));
    assert_eq!(reader, "met\n");
    let many = (0..100).map(|n| {
        tokio::spawn({
            let mut command = attempt.command("echo");
            async move { command.arg(n.to_string()).output().await.unwrap().stdout }
        })
    });
    for (n, output) in futures::future::join_all(many).await.into_iter().enumerate() {
        assert_eq!(output.unwrap(), format!("{n}\n").into_bytes());
    }
}

#[tokio::test]
async fn output_streams_before_the_command_exits() {
    let site = Site::new();
    let attempt = site.start().await;
    let mut child =
        attempt.command("sh").args(["-c", "echo first; read x; echo $x"]).stdin(Stdio::piped()).spawn().await.unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "first");
    child.stdin.as_mut().unwrap().write_all(b"second\n").await.unwrap();
    assert_eq!(lines.next_line().await.unwrap().unwrap(), "second");
    assert_eq!(lines.next_line().await.unwrap(), None);
    assert!(child.wait().await.unwrap().success());
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.read_artifact(&bundle.artifacts().unwrap()[0]).unwrap(), b"first\nsecond\n");
}

#[tokio::test]
async fn output_beyond_the_limit_is_counted() {
    let site = Site::new();
    let attempt = site.start().await;
    let output =
        attempt.command("head").args(["-c", "3000000", "/dev/zero"]).output_limit(1000).output().await.unwrap();
    assert!(output.status.success());
    assert_eq!((output.stdout.len(), output.stdout_omitted), (1000, 2_999_000));
    let artifacts = attempt.finish(Outcome::Succeeded).await.unwrap().artifacts().unwrap();
    assert_eq!((&*artifacts[0].name, artifacts[0].bytes), ("stdout (without its last 2999000 bytes)", 1000));
}

#[tokio::test]
async fn both_ends_of_a_long_output_can_be_kept() {
    let site = Site::new();
    let attempt = site.start().await;
    let output = attempt.command("seq").arg("100000").output_limit(4).output_tail(13).output().await.unwrap();
    assert_eq!((&*output.stdout, &*output.stdout_tail), (&b"1\n2\n"[..], &b"99999\n100000\n"[..]));
    assert_eq!((output.stdout_omitted, output.stderr_omitted), (588_895 - 17, 0));
    let artifacts = attempt.finish(Outcome::Succeeded).await.unwrap().artifacts().unwrap();
    assert_eq!((&*artifacts[1].name, artifacts[1].bytes), ("stdout (its last 13 bytes)", 13));
}

#[tokio::test]
async fn a_megabyte_of_arguments_arrives_whole() {
    let site = Site::new();
    let attempt = site.start().await;
    let output = attempt.command("echo").args(vec!["x".repeat(99_999); 10]).output().await.unwrap();
    assert_eq!(output.stdout.len(), 1_000_000);
}

/// A script whose sleeps leave its process group, its session and its children.
fn escaping(marker: &str) -> String {
    format!("(setsid sleep {marker} &); sleep {marker}")
}

#[tokio::test]
async fn a_timeout_kills_all_that_the_command_started_and_the_attempt_goes_on() {
    let (site, marker) = (Site::new(), marker());
    let attempt = site.start().await;
    let mut command = attempt.command("sh");
    let exit = command.args(["-c", &escaping(&marker)]).timeout(Duration::from_millis(300)).status().await.unwrap();
    assert!(exit.timed_out() && !exit.success());
    assert_eq!(sleepers(&marker), 0);
    assert!(!attempt.command("true").timeout(Duration::MAX).status().await.unwrap().timed_out());
}

#[tokio::test]
async fn dropping_a_child_a_future_or_the_attempt_leaves_no_process() {
    let site = Site::new();
    for run in [site.run(), site.run().executor(Landlocked::new())] {
        let (attempt, marker) = (run.start().await.unwrap(), marker());
        let mut command = attempt.command("sh");
        command.args(["-c", &escaping(&marker)]);
        let started = || eventually("both sleeps start", || sleepers(&marker) == 2);
        let gone = || eventually("both sleeps end", || sleepers(&marker) == 0);

        let child = command.spawn().await.unwrap();
        started().await;
        drop(child);
        gone().await;

        tokio::select! {
            _ = command.output() => panic!("the command ended by itself"),
            () = started() => {}
        }
        gone().await;

        let mut child = command.spawn().await.unwrap();
        started().await;
        child.kill().await;
        assert_eq!(sleepers(&marker), 0);
        assert_eq!(child.wait().await.unwrap().signal(), Some(9));

        let _held = command.spawn().await.unwrap();
        started().await;
        drop(attempt);
        assert_eq!(sleepers(&marker), 0);
        assert!(matches!(command.spawn().await, Err(Error::Ended)));
    }
}

#[tokio::test]
async fn a_signal_reaches_the_command() {
    let site = Site::new();
    let attempt = site.start().await;
    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    let mut child = attempt.command("sh").args(["-c", script]).spawn().await.unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 6]).await.unwrap();
    child.signal(Signal::Terminate);
    assert_eq!(child.wait().await.unwrap().code(), Some(7));
}

#[tokio::test]
async fn commands_start_with_default_signals() {
    let site = Site::new();
    let attempt = site.start().await;
    // This host ignores SIGPIPE, as every Rust program does.
    let masks = attempt.command("grep").args(["-E", "^Sig(Blk|Ign)", "/proc/self/status"]).output().await.unwrap();
    assert_eq!(masks.stdout, b"SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}

#[tokio::test]
async fn a_terminal_delivers_a_resize_and_ctrl_c() {
    let site = Site::new();
    for run in [site.run(), site.run().executor(Landlocked::new())] {
        let attempt = run.start().await.unwrap();
        let script =
            "trap 'stty size' WINCH; trap 'echo interrupted; exit 5' INT; stty size; while :; do sleep 0.05; done";
        let mut child = attempt.command("sh").args(["-c", script]).terminal(24, 80).spawn().await.unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "24 80");
        child.resize(40, 100).unwrap();
        assert_eq!(lines.next_line().await.unwrap().unwrap(), "40 100");
        child.stdin.as_mut().unwrap().write_all(b"\x03").await.unwrap();
        assert!(lines.next_line().await.unwrap().unwrap().ends_with("interrupted"));
        assert_eq!(child.wait().await.unwrap().code(), Some(5));
    }
}

#[tokio::test]
async fn a_command_that_cannot_start_says_why() {
    let site = Site::new();
    let attempt = site.start().await;
    let error = attempt.command("no-such-program").status().await.unwrap_err();
    assert!(matches!(&error, Error::CommandNotFound { program, .. } if program == "no-such-program"), "{error}");
    let error = attempt.command("ls -la").status().await.unwrap_err();
    assert!(error.to_string().contains("give arguments with `arg`"), "{error}");
    let error = attempt.command("./file").status().await.unwrap_err();
    assert!(
        matches!(&error, Error::Spawn { cause, .. } if cause.kind() == std::io::ErrorKind::PermissionDenied),
        "{error}"
    );
    let error = attempt.command("true").current_dir("missing").status().await.unwrap_err();
    assert!(matches!(&error, Error::Directory { path, .. } if path.ends_with("missing")), "{error}");
    assert!(matches!(attempt.command("true").arg("a\0b").status().await, Err(Error::Spawn { .. })));
    assert!(matches!(attempt.command("true").env("A=B", "").status().await, Err(Error::Spawn { .. })));
    let folder = std::fs::File::open(&site.top).unwrap();
    assert!(matches!(attempt.command("true").stdin(folder).status().await, Err(Error::Spawn { .. })));
    works(&attempt, "true").await;
}

#[tokio::test]
async fn a_command_that_kills_everything_does_not_end_the_attempt() {
    let site = Site::new();
    let attempt = site.start().await;
    assert_eq!(sh(&attempt, "kill -9 1; kill -9 -1; sleep 1000").await.status.signal(), Some(9));
    works(&attempt, "true").await;
}

#[tokio::test]
async fn artifacts_and_effects_carry_their_tool_call() {
    let site = Site::new();
    let attempt = site.start().await;
    let mut live = attempt.effects();
    attempt.command("echo").arg("it's here").tool_call("call_7").output().await.unwrap();
    attempt.add_artifact("notes", Some("call_8"), &b"the host's own"[..]).unwrap();
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();

    let artifacts = bundle.artifacts().unwrap();
    let named: Vec<_> = artifacts.iter().map(|artifact| (&*artifact.name, artifact.tool_call_id.as_deref())).collect();
    assert_eq!(named, [("stdout", Some("call_7")), ("notes", Some("call_8"))]);
    let [effect] = &bundle.effects().unwrap()[..] else { panic!("one command ran") };
    assert_eq!((effect.dimension, &*effect.target), (Dimension::Process, r"echo 'it'\''s here'"));
    assert_eq!((effect.tool_call_id.as_deref(), &effect.detail["exit_code"]), (Some("call_7"), &0.into()));
    assert_eq!(live.recv().await.as_ref(), Some(effect));
    assert_eq!(live.recv().await, None);
}

#[tokio::test]
async fn changes_are_credited_to_a_call_only_when_no_other_could_have_made_them() {
    let site = Site::new();
    let attempt = site.run().checkpoint_tool_calls().start().await.unwrap();
    assert!(attempt.command("true").tool_call("alone").status().await.unwrap().checkpoint().is_some());
    attempt.files_for("edit").unwrap().write("new", "x").await.unwrap();
    attempt.files_for("read").unwrap().read("new").await.unwrap();
    attempt.files().unwrap().write("new", "y").await.unwrap();
    attempt.files_for("stream").unwrap().dir().unwrap().write("new", "z").unwrap();
    attempt.command("true").tool_call("after the host").status().await.unwrap();
    attempt.command("sh").args(["-c", "sleep 1000 &"]).tool_call("server").status().await.unwrap();
    attempt.command("true").tool_call("beside the server").status().await.unwrap();
    let credited: Vec<Credited> = attempt.finish(Outcome::Succeeded).await.unwrap().records().unwrap();
    let credited: Vec<_> = credited.iter().map(|credit| credit.0.as_deref()).collect();
    assert_eq!(
        credited,
        [
            Some("alone"),
            Some("edit"),
            None,
            Some("stream"),
            Some("after the host"),
            Some("server"),
            Some("beside the server"),
            Some("server")
        ]
    );
}

#[tokio::test]
async fn a_rewind_ends_processes_and_mounts_afresh() {
    let (site, marker) = (Site::new(), marker());
    let mut attempt = site.start().await;
    let start = attempt.checkpoint().await.unwrap();
    works(&attempt, &format!("echo changed > file; touch /tmp/old; sleep {marker} &")).await;
    eventually("the sleep starts", || sleepers(&marker) == 1).await;
    attempt.rewind(start).await.unwrap();
    assert_eq!(sleepers(&marker), 0);
    assert_eq!(works(&attempt, "test ! -e /tmp/old && cat file").await, "base\n");
    assert_eq!(attempt.files().unwrap().read_to_string("file").await.unwrap(), "base\n");
}

#[tokio::test]
async fn the_output_of_a_command_that_still_runs_at_the_finish_is_kept() {
    let site = Site::new();
    let attempt = site.start().await;
    let mut server = attempt.command("sh").args(["-c", "echo log; touch ready; sleep 1000"]).spawn().await.unwrap();
    eventually("the server starts", || attempt.files().unwrap().dir().unwrap().exists("ready")).await;
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.read_artifact(&bundle.artifacts().unwrap()[0]).unwrap(), b"log\n");
    let mut rest = String::new();
    server.stdout.take().unwrap().read_to_string(&mut rest).await.unwrap();
    assert_eq!(rest, "log\n");
}
