//! A policy file and a governor, through the example programs and the approvals page.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use pvisor_core::{
    Bundle, Outcome, Run,
    governance::{
        Action, ActionRequest, Answer, TripMode, TripScope,
        authority::{Authority, Completion},
    },
    policy::Policy,
};
use pvisor_overlayfs::OverlayFs;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::{
    browser::Browser,
    programs::{example, exits, query, run, stdout, workspace},
};

/// A program that does not outlive its test.
struct Background(Child);

impl Background {
    fn start(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    fn next_line(&mut self) -> String {
        // Unbuffered, so that no later line is lost.
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }

    /// Its messages, once it has exited with `status`.
    #[track_caller]
    fn exits(mut self, status: i32) -> String {
        let begun = Instant::now();
        while self.is_running() {
            assert!(begun.elapsed() < Duration::from_secs(90), "it still runs");
            std::thread::sleep(Duration::from_millis(20));
        }
        let messages = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{messages}");
        messages
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The `approvals` example, and what it printed.
struct Desk {
    server: Background,
    page: String,
    governor: String,
    token: String,
}

impl Desk {
    fn open(command: &mut Command) -> Self {
        let mut server = Background::start(command);
        let [page, governor, token] = [(); 3].map(|()| server.next_line().split_once(": ").unwrap().1.to_owned());
        Self { server, page, governor, token }
    }

    fn under(folder: &Path, policy: &str) -> Self {
        fs::write(folder.join("team.toml"), policy).unwrap();
        Self::open(example("approvals").arg(folder.join("governance.db")).arg("--policy").arg(folder.join("team.toml")))
    }

    fn governs<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args(["--governor", &self.governor]).env("PVISOR_GOVERNOR_TOKEN", &self.token)
    }
}

fn stderr(status: i32, command: &mut Command) -> String {
    String::from_utf8(exits(status, command).stderr).unwrap()
}

#[test]
fn run_holds_a_command_to_a_policy_file_and_a_fork_to_its_parents() {
    let (folder, project) = workspace();
    let path = |name: &str| folder.path().join(name);
    let under = |policy: &str, bundle: &str| {
        fs::write(path("policy.toml"), policy).unwrap();
        let mut command = run(&project, &path(bundle));
        command.arg("--policy").arg(path("policy.toml"));
        command
    };
    fs::write(project.join(".env"), "secret").unwrap();
    let policy =
        "files.hide = ['.env']\n[[command]]\nnever = 'rm *'\n[[command]]\nask = 'mv *'\n[[apply]]\nnever = 'ci'";

    let shown = stdout(under(policy, "first").args(["--", "sh", "-c", "cat .env file; touch ci notes"]));
    assert_eq!(shown, "base\n");
    assert!(stderr(1, example("review").arg(path("first")).arg("apply")).contains("never apply ci"));
    stdout(example("review").arg(path("first")).args(["apply", "notes"]));
    assert!(project.join("notes").exists() && !project.join("ci").exists());

    assert!(stderr(126, under(policy, "never").args(["--", "rm", "file"])).contains("never command rm *"));
    assert!(stdout(example("review").arg(path("never")).arg("verify")).contains("intact"));
    assert!(stderr(126, under(policy, "ask").args(["--", "mv", "file", "b"])).contains("no governor"));
    exits(124, under("limits.seconds = 0.2", "slow").args(["--", "sleep", "100"]));

    let fork = |policy, bundle, status| {
        stderr(status, under(policy, bundle).arg("--from").arg(path("first")).args(["--", "rm", "file"]))
    };
    assert!(fork("", "wider", 125).contains("it does not hide .env"));
    assert!(fork("files.hide = ['.env']\n[[command]]\nallow = '*'", "laxer", 126).contains("never command rm *"));

    let mistyped = stderr(125, under("[files]\nhidden = ['.env']", "mistyped").args(["--", "true"]));
    assert!(
        mistyped.contains("policy.toml, line 2: unknown field `hidden`") && !path("mistyped").exists(),
        "{mistyped}"
    );
}

#[test]
fn flags_add_to_a_policy_files_network_and_its_never_wins() {
    let (folder, project) = workspace();
    let servers = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let [listed, flagged, banned] = servers.each_ref().map(|server| server.local_addr().unwrap().port());
    let policy =
        format!("[network]\nresolve.'a.test' = '127.0.0.1'\nallow = ['a.test:{listed}']\nnever = ['a.test:{banned}']");
    fs::write(folder.path().join("policy.toml"), policy).unwrap();
    let bundle = folder.path().join("bundle");
    let mut command = run(&project, &bundle);
    command.arg("--policy").arg(folder.path().join("policy.toml"));
    command.args([flagged, banned].map(|port| format!("--allow=a.test:{port}")));
    let script = format!("for port in {listed} {flagged} {banned}; do (echo > /dev/tcp/a.test/$port); done; true");
    stdout(command.args(["--", "bash", "-c", &script]));
    let effects = Bundle::open(bundle).unwrap().effects().unwrap();
    let mut connections = effects.into_iter().filter_map(|effect| effect.connection).collect::<Vec<_>>();
    connections.sort_by_key(|one| [listed, flagged, banned].iter().position(|port| one.port == Some(*port)));
    assert_eq!(connections.iter().map(|one| one.allowed).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn a_runners_token_outlives_a_restart_until_it_is_revoked_and_a_lost_governor_means_no_run() {
    let (folder, project) = workspace();
    let path = |name: &str| folder.path().join(name);
    let first = Desk::under(folder.path(), "");
    let (token, bundles) = (first.token.clone(), &mut (0..).map(|at: u32| path(&at.to_string())));
    let mut attempt = |desk: &Desk, status| {
        stderr(status, desk.governs(&mut run(&project, &bundles.next().unwrap())).args(["--", "true"]))
    };
    drop(first);
    attempt(&Desk { token: token.clone(), ..Desk::under(folder.path(), "") }, 0);
    let mut desk = Desk { token, ..Desk::open(example("approvals").arg(path("governance.db")).arg("--revoke")) };
    assert!(attempt(&desk, 125).contains("401"));
    desk.server.0.kill().and_then(|()| desk.server.0.wait()).unwrap();
    assert!(attempt(&desk, 125).contains("the governor is unreachable"));

    fs::write(path("team.toml"), "files.hide = ['.env']").unwrap();
    let refusal = stderr(1, example("approvals").arg(path("governance.db")).arg("--policy").arg(path("team.toml")));
    assert!(refusal.contains("held by a boundary"), "{refusal}");
}

#[tokio::test]
async fn a_run_that_waits_for_an_approver_can_be_interrupted() {
    let (folder, project) = workspace();
    let (desk, bundle) = (Desk::under(folder.path(), "otherwise.command = 'ask'"), folder.path().join("bundle"));
    let mut waiting = Background::start(desk.governs(&mut run(&project, &bundle)).args(["--", "true"]));
    let authority = Authority::open(folder.path().join("governance.db")).await.unwrap();
    while waiting.is_running() && authority.pending_approvals().await.unwrap().is_empty() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    kill_process(Pid::from_child(&waiting.0), Signal::INT).unwrap();
    waiting.exits(130);
    assert_eq!(Bundle::open(bundle).unwrap().outcome(), Outcome::Interrupted);
    assert_eq!(authority.live_runs().await.unwrap(), []);
}

#[test]
#[ignore = "needs Chromium"]
fn a_real_run_waits_until_the_page_approves_denies_pauses_or_ends_it() {
    let (folder, project) = workspace();
    let path = |name: &str| folder.path().join(name);
    let desk = Desk::under(folder.path(), "[[command]]\nask = 'touch *'\nother_approver = true\n[[apply]]\nask = '**'");
    let start = |bundle: &str, command: &[&str]| {
        Background::start(desk.governs(&mut run(&project, &path(bundle))).args(["--task", bundle, "--"]).args(command))
    };
    let mut browser = Browser::start();
    browser.open(&desk.page);
    browser.wait_for_text("#connection", "Live");
    assert_eq!(browser.evaluate("location.hash"), "", "the token must leave the address bar");

    let mut approved = start("approved", &["touch", "release"]);
    browser.wait_for_text("#requests", "touch release");
    browser.wait_for_text("#runs", "running approved");
    let denied = start("denied", &["touch", "other"]);
    browser.wait_for_text("#requests", "touch other");
    browser.type_into("#requests li:nth-child(2) input", "not on a Friday");
    browser.screenshot("approvals");
    browser.click("#requests li:nth-child(2) .deny");
    assert!(denied.exits(126).contains("operator denied it: not on a Friday"));
    assert!(approved.is_running());
    browser.click("#requests .approve");
    approved.exits(0);
    browser.wait_until("!document.querySelector('li')");

    assert!(stderr(1, example("review").arg(path("approved")).arg("apply")).contains("no governor"));
    let apply = Background::start(desk.governs(example("review").arg(path("approved")).arg("apply")));
    browser.wait_for_text("#requests .arguments", "\"release\"");
    assert!(!project.join("release").exists());
    browser.click("#requests .approve");
    apply.exits(0);
    assert!(project.join("release").exists());
    browser.wait_until("!document.querySelector('li')");

    let mut endless = start("endless", &["sh", "-c", "echo begun; sleep 1000"]);
    assert_eq!(endless.next_line(), "begun");
    browser.click("#runs .pause");
    browser.wait_for_text("#runs", "paused endless");
    browser.wait_for_text("#breaker", "Paused: Run ");
    browser.screenshot("approvals-paused");
    browser.click("#breaker .reset");
    browser.wait_for_text("#runs", "running endless");
    browser.type_into("#breaker input", "a drill");
    browser.click("#breaker .end");
    assert!(endless.exits(137).contains("ended by the breaker"));
    assert_eq!(Bundle::open(path("endless")).unwrap().outcome(), Outcome::Cancelled);
    assert!(start("late", &["true"]).exits(125).contains("operator tripped the breaker (tenant): a drill"));
    assert_eq!(browser.complaints, [""; 0]);

    drop(desk);
    browser.wait_for_text("#connection", "does not answer");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_agents_text_stays_text_on_the_page() {
    const MARKUP: &str = "</pre><img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;";
    let (folder, project) = workspace();
    let desk = Desk::under(folder.path(), "otherwise = { command = 'ask', tool = 'ask' }");
    let mut command = run(&project, &folder.path().join("bundle"));
    let _waiting = Background::start(desk.governs(&mut command).args(["--task", MARKUP, "--", "echo", MARKUP]));
    let mut browser = Browser::start();
    browser.open(&desk.page);
    browser.wait_for_text("#requests .name", MARKUP);
    browser.wait_for_text("#runs .task", MARKUP);

    let authority = Authority::open(folder.path().join("governance.db")).await.unwrap().actor(MARKUP).unwrap();
    authority.set_policy(&Policy::from_toml(&format!("[[tool]]\nask = '*'\nid = '{MARKUP}'")).unwrap()).unwrap();
    let arguments = json!({MARKUP: MARKUP, "account": 9_007_199_254_740_993_u64, "wide": "w".repeat(500)});
    let request = ActionRequest::new(Action::tool("pay \u{202e}lanretni\u{200b}", arguments));
    assert_eq!(authority.decide(&request).await.unwrap().answer, Answer::Pending);
    let run = authority.live_runs().await.unwrap()[0].run_id;
    authority.trip(TripScope::Run(run), TripMode::Pause, MARKUP).await.unwrap();
    browser.wait_for_text("#breaker", MARKUP);
    browser.wait_for_text("#requests li:nth-child(2) .name", r"pay \u{202e}lanretni\u{200b}");
    let card = browser.text("#requests li:nth-child(2)");
    assert!(card.matches(MARKUP).count() == 4 && card.contains("9007199254740993"), "{card}");

    browser.resize(380, 800);
    browser.screenshot("approvals-narrow");
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);
    assert_eq!(browser.evaluate("document.querySelectorAll('img, body script, [data-text] *').length"), 0);
    assert_eq!(browser.complaints, [""; 0]);
    let origin = desk.page.split_once('#').unwrap().0;
    let is_own = |url: &String| url.starts_with(origin) && !url.ends_with("/x") || url.starts_with("data:");
    assert!(browser.requests.iter().all(is_own), "{:?}", browser.requests);
}

#[test]
#[ignore = "needs Chromium"]
fn the_demo_asks_by_itself_and_the_page_shows_nothing_without_its_token() {
    let desk = Desk::open(example("approvals").arg("--demo"));
    let mut browser = Browser::start();
    browser.open(desk.page.split_once('#').unwrap().0);
    browser.wait_for_text("#connection", "with its token");
    assert_eq!(browser.evaluate("document.querySelectorAll('li').length"), 0);

    browser.open("about:blank");
    browser.open(&desk.page);
    browser.wait_for_text("#requests", "echo deploying v1");
    browser.click("#requests .approve");
    browser.wait_for_text("#requests", "echo deploying v2");
    browser.click("#runs .end");
    browser.wait_until("!document.querySelector('#runs li')");
}

#[tokio::test]
async fn an_external_action_shows_in_review_and_in_the_effects_table() {
    let (folder, project) = workspace();
    let [bundle, dataset, database] = ["bundle", "dataset", "governance.db"].map(|name| folder.path().join(name));
    let authority = Authority::open(database).await.unwrap();
    let run = Run::builder(&bundle).filesystem(OverlayFs::new(project));
    let attempt = run.governor(authority.clone()).start().await.unwrap();
    let paid = async || Completion::Committed(json!("tx-1"));
    authority.perform(attempt.gate(), "invoice-17", Action::tool("pay", json!({"amount": 5})), paid).await.unwrap();
    attempt.finish(Outcome::Succeeded).await.unwrap();

    let review = stdout(example("review").arg(&bundle));
    assert!(review.contains(r#"performed  pay (invoice-17)  {"amount":5}"#), "{review}");
    exits(0, example("ingest").arg(&dataset).arg(&bundle));
    let rows = query(&dataset, "SELECT target, state FROM effects WHERE dimension = 'external'");
    assert_eq!(rows, [json!({"target": "pay", "state": "performed"})]);
}
