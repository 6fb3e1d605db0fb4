//! A host that a shell starts on a terminal. This test program plays the host too.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command},
    time::Duration,
};

use pvisor_core::{
    Outcome, Run,
    executor::Landlocked,
    policy::{Limits, Policy},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    pty::{OpenptFlags, openpt, ptsname, unlockpt},
    termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize},
};

use crate::fixture::{Site, eventually, marker, sleepers};

const HELPER: &str = "host_terminal::a_command_has_a_terminal_of_the_hosts_size_and_leaves_its_modes_alone";

/// Becomes the shell or the host, if this process was started as one.
async fn play_role() {
    let variable = |name| std::env::var(name).ok();
    if let Some(script) = variable("SCRIPT") {
        let folder = tempfile::tempdir_in(".").unwrap().keep();
        let seconds = |name| variable(name).map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
        let limits = seconds("TIME").map_or(Limits::new(), |most| Limits::new().time(most));
        let run = Run::builder(folder).policy(Policy::new().limits(limits));
        let run = if variable("LANDLOCKED").is_some() { run.executor(Landlocked::new()) } else { run };
        let attempt = run.start().await.unwrap();
        let mut command = attempt.command("sh");
        command.args(["-c", &script]).inherit_terminal().timeout(seconds("TIMEOUT").unwrap_or(Duration::MAX));
        let exit = command.status().await.unwrap();
        eprintln!("[{exit}; {:?}]", attempt.finish(Outcome::Succeeded).await.unwrap().outcome());
        std::process::exit(0);
    }
    if let Some(device) = variable("SHELL_ON") {
        rustix::process::setsid().unwrap();
        let open = || File::options().read(true).write(true).open(&device).unwrap();
        panic!("{}", Command::new("sh").arg("-i").stdin(open()).stdout(open()).stderr(open()).exec());
    }
}

/// An interactive shell, in which `$HOST` runs `$SCRIPT` in a boundary.
struct Shell {
    terminal: File,
    process: Child,
    unread: String,
    site: Site,
}

impl Shell {
    fn start() -> Self {
        let controller = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        unlockpt(&controller).unwrap();
        let (site, program) = (Site::new(), std::env::current_exe().unwrap());
        std::os::unix::fs::symlink(&program, site.top.join("host")).unwrap();
        let mut shell = Command::new(program);
        shell.args(["--exact", HELPER]).current_dir(&site.top).stdout(std::process::Stdio::null());
        shell
            .env("SHELL_ON", ptsname(&controller, []).unwrap().to_str().unwrap())
            .env("PS1", "ready> ")
            .env_remove("ENV");
        let process = shell.env("HOST", format!("./host --nocapture --exact {HELPER}")).spawn().unwrap();
        let mut shell = Self { terminal: controller.into(), process, unread: String::new(), site };
        shell.resize(30, 90);
        shell.expect("ready> ");
        shell
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    fn press(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    /// The script goes through a file, so that its echo is not taken for its output.
    fn run(&mut self, script: &str, line: &str) {
        self.site.write("script", script);
        self.press(&format!("export SCRIPT=\"$(cat script)\"; {line}\n"));
    }

    /// Reads past `text`, and returns what came before it.
    fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.split_once(text) {
                let before = before.to_owned();
                self.unread = after.to_owned();
                return before;
            }
            let ready =
                poll(&mut [PollFd::new(&self.terminal, PollFlags::IN)], Some(&Timespec { tv_sec: 60, tv_nsec: 0 }));
            assert_eq!(ready, Ok(1), "no {text:?} in {:?}", self.unread);
            let mut chunk = [0; 4096];
            let length = self.terminal.read(&mut chunk).unwrap();
            self.unread += &String::from_utf8_lossy(&chunk[..length]);
        }
    }

    fn has_signal_keys(&self) -> bool {
        tcgetattr(&self.terminal).unwrap().local_modes.contains(LocalModes::ISIG)
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

const SUCCESS: &str = "[exit status: 0; Succeeded]";

/// The state of the `sleep <marker>` process, as a letter.
fn state(marker: &str) -> Option<char> {
    let is_it = |path: &std::path::PathBuf| {
        std::fs::read(path.join("cmdline")).is_ok_and(|line| line == format!("sleep\0{marker}\0").as_bytes())
    };
    let process = std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).find(is_it)?;
    std::fs::read_to_string(process.join("stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

#[tokio::test]
async fn a_command_has_a_terminal_of_the_hosts_size_and_leaves_its_modes_alone() {
    play_role().await;
    let mut shell = Shell::start();
    for line in ["$HOST", "LANDLOCKED=1 $HOST"] {
        shell.resize(30, 90);
        let script =
            r"stty size </dev/tty >/dev/stderr; read go; stty size; stty raw -echo; printf 'down\nand\r\nback'";
        shell.run(script, &format!("stty -g >before; {line}; stty -g >after"));
        shell.expect("30 90\r\n");
        shell.resize(40, 100);
        shell.press("\r");
        shell.expect("40 100\r\ndown\nand\r\nback");
        shell.expect(SUCCESS);
        shell.expect("ready> ");
        assert_eq!(shell.site.read("before"), shell.site.read("after"));
    }
}

#[test]
fn all_output_is_shown_before_the_exit_is_known() {
    let mut shell = Shell::start();
    shell.run("echo begin; seq 20000", "$HOST");
    shell.expect("begin\r\n");
    assert!(shell.expect(SUCCESS) == (1..=20000).map(|number| format!("{number}\r\n")).collect::<String>());
}

#[tokio::test]
async fn ctrl_z_stops_everything_and_fg_bg_and_ctrl_c_work() {
    let (mut shell, job, server) = (Shell::start(), marker(), marker());
    shell.run(&format!("setsid sleep {server} & exec sleep {job}"), "$HOST");
    let both = |letter| state(&job) == Some(letter) && state(&server) == Some(letter);
    eventually("it starts", || both('S') && !shell.has_signal_keys()).await;
    shell.press("\x1a");
    shell.expect("Stopped");
    eventually("both stop", || both('T')).await;
    shell.press("bg\n");
    eventually("both go on", || both('S')).await;
    shell.press("fg\n");
    eventually("it has the keyboard again", || !shell.has_signal_keys()).await;
    shell.press("\x03");
    shell.expect("[signal: 2");
}

#[test]
fn a_program_in_raw_mode_can_suspend_itself() {
    let mut shell = Shell::start();
    for signal in ["TSTP", "STOP"] {
        shell.run(&format!("stty raw; kill -{signal} 0; echo back; head -c 1 | od -An -tx1"), "$HOST");
        shell.expect("Stopped");
        shell.press("fg\n");
        shell.expect("back\n");
        shell.press("\x03");
        shell.expect(" 03\n");
        shell.expect(SUCCESS);
    }
}

#[tokio::test]
async fn a_shell_inside_has_jobs_of_its_own() {
    let (mut shell, job) = (Shell::start(), marker());
    shell.run("PS1='inner> ' exec sh -i", "$HOST");
    shell.expect("inner> ");
    shell.press(&format!("sleep {job}\r"));
    eventually("the job starts", || sleepers(&job) == 1).await;
    shell.press("\x1a");
    shell.expect("Stopped");
    assert!(!shell.expect("inner> ").contains("ready> "));
}

#[test]
fn a_password_is_asked_for_on_the_terminal_while_the_streams_stay_exact() {
    let mut shell = Shell::start();
    let script = r"stty -echo </dev/tty; printf Password: >/dev/tty; read word </dev/tty; cat; echo $word";
    shell.run(script, r"printf 'a\r\n\003\032b\n' | $HOST 2>errors | cat >out; echo over$?");
    shell.expect("Password:");
    shell.press("secret\r");
    assert!(!shell.expect("over0").contains("secret"));
    assert!(shell.site.read("out").ends_with("a\r\n\x03\x1ab\nsecret\n"));
    assert_eq!(shell.site.read("errors").trim(), SUCCESS);
}

#[tokio::test]
async fn in_a_pipeline_the_keyboard_is_left_to_others_and_ctrl_z_still_stops_the_command() {
    let (mut shell, job) = (Shell::start(), marker());
    shell.run(&format!("exec sleep {job}"), "$HOST | { read key </dev/tty; echo got-$key; cat; }");
    eventually("it starts", || state(&job) == Some('S')).await;
    shell.press("q\r");
    shell.expect("got-q");
    shell.press("\x1a");
    eventually("it stops", || state(&job) == Some('T')).await;
    shell.expect("Stopped");
    shell.press("fg\n");
    eventually("it goes on", || state(&job) == Some('S')).await;
}

#[test]
fn a_host_in_the_background_runs_until_its_command_reads() {
    let mut shell = Shell::start();
    shell.run("echo working; read line; echo got-$line", "$HOST &");
    shell.expect("working\r\n");
    shell.press("until grep -q ') T' /proc/$!/stat; do sleep 0.05; done; echo it-$?; fg\n");
    shell.expect("it-0");
    shell.press("typed\r");
    shell.expect("got-typed");
    shell.expect(SUCCESS);
}

#[test]
fn a_full_screen_program_in_the_background_draws_only_after_fg() {
    let mut shell = Shell::start();
    shell.run(
        "stty raw; echo drawn; head -c 1",
        "$HOST & until grep -q ') T' /proc/$!/stat; do sleep 0.05; done; echo it-$?",
    );
    assert!(!shell.expect("it-0").contains("drawn"));
    shell.press("fg\n");
    shell.expect("drawn");
    shell.press("q");
    shell.expect(SUCCESS);
}

#[tokio::test]
async fn time_limits_hold_while_the_host_is_stopped() {
    let mut shell = Shell::start();
    let limit = "[ended by the Run's time limit; LimitExceeded(Time)]";
    for (setting, end) in [("TIME=3", limit), ("LANDLOCKED=1 TIME=3", limit), ("TIMEOUT=3", "[timed out; Succeeded]")] {
        let job = marker();
        shell.run(&format!("setsid sleep {job} & echo started; wait"), &format!("{setting} $HOST &"));
        shell.expect("started");
        eventually("it starts", || sleepers(&job) == 1).await;
        shell.press("kill -STOP $!; echo sent-$?\n");
        shell.expect("sent-0");
        eventually("it is ended", || sleepers(&job) == 0).await;
        shell.press("kill -CONT $!\n");
        shell.expect(end);
    }
}
