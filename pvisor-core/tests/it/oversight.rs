//! Real Runs under a governor.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use pvisor_core::{
    Attempt, Error, Level, Limit, Outcome, Run,
    driver::async_trait,
    executor::Landlocked,
    governance::{
        ActionKind, ActionRequest, Answer, Cause, Decision, Gate, GovernanceError, Governor, Pulse, RunState, Trip,
        TripMode, TripScope, Tripwire,
        authority::{AuditEvent, Authority, Completion},
    },
    policy::{ActionRule, Limits, Policy},
};

use crate::{
    fixture::{Site, eventually, marker, sleepers, works},
    governance::{
        database::{Database, role},
        events, found, next_request, tool,
    },
    losses::fickle,
};

fn asking() -> Policy {
    Policy::new().rule(ActionRule::ask(ActionKind::Command, "touch *"))
}

#[track_caller]
fn cause<T: std::fmt::Debug>(result: Result<T, Error>) -> Cause {
    match result {
        Err(Error::Denied(denial)) => denial.cause(),
        other => panic!("not denied: {other:?}"),
    }
}

async fn reaches(authority: &Authority, attempt: &Attempt, state: RunState) {
    let listed = async || authority.live_runs().await.unwrap().into_iter().find(|run| run.attempt_id == attempt.id());
    found(async || (listed().await.map_or(RunState::Ended, |run| run.state) == state).then_some(())).await;
}

/// Leaves an orphan in a session of its own, which counts for ever. Returns a look at the count.
async fn start_counting(attempt: &Attempt) -> impl Fn() -> u64 {
    works(attempt, ": > count; (setsid sh -c 'while :; do echo >> count; sleep 0.01; done' >/dev/null 2>&1 &)").await;
    || attempt.files().unwrap().dir().unwrap().metadata("count").unwrap().len()
}

async fn assert_counts(count: &impl Fn() -> u64, counts: bool) {
    let before = count();
    if counts {
        return eventually("counting", || count() > before).await;
    }
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(count(), before, "it counted during a pause");
}

#[tokio::test]
async fn a_command_waits_for_its_approver_while_others_run() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().task("tidy up").policy(asking()).governor(authority.clone()).start().await.unwrap();
    assert_eq!(authority.live_runs().await.unwrap()[0].task.as_deref(), Some("tidy up"));
    let touch = async |name| attempt.command("touch").arg(name).status().await;
    let (approved, ()) = tokio::join!(touch("approved"), async {
        let request = next_request(&authority).await;
        assert_eq!((&*request.action.name, request.run_id), ("touch approved", Some(attempt.run_id())));
        assert_eq!(works(&attempt, "ls").await, "file\n");
        authority.approve(&request.id, "").await.unwrap();
    });
    assert!(approved.unwrap().success());
    let (denied, _) =
        tokio::join!(touch("denied"), async { authority.deny(&next_request(&authority).await.id, "").await });
    assert_eq!(cause(denied), Cause::Approval);
    assert_eq!(works(&attempt, "ls").await, "approved\nfile\n");
    authority.perform(attempt.gate(), "key", tool("pay"), async || Completion::Committed(1.into())).await.unwrap();

    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    let kinds: Vec<_> = bundle.events().unwrap().map(|event| event.unwrap().kind).collect();
    let count = |kind| kinds.iter().filter(|found| *found == kind).count();
    assert_eq!(["governed", "decision", "receipt"].map(count), [1, 4, 2]);
    assert!(bundle.verify().unwrap().is_intact() && authority.live_runs().await.unwrap().is_empty());
}

#[tokio::test]
async fn an_approved_command_cannot_be_run_with_another_environment() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().policy(asking()).governor(authority.clone()).start().await.unwrap();
    let touch = async |value| attempt.command("touch").arg("a").env("MODE", value).status().await;
    let mut ids = Vec::new();
    for value in ["harmless", "other"] {
        tokio::select! {
            ran = touch(value) => panic!("{ran:?}"),
            request = next_request(&authority) => ids.push(authority.approve(&request.id, "").await.unwrap().id),
        }
    }
    assert_ne!(ids[0], ids[1]);
    assert!(touch("harmless").await.unwrap().success());
}

#[tokio::test]
async fn what_waits_is_let_go_when_its_attempt_finishes_or_reaches_a_limit() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().policy(asking()).governor(authority.clone()).start().await.unwrap();
    let mut command = attempt.command("touch");
    let (waited, finished) = tokio::join!(command.arg("a").status(), async {
        next_request(&authority).await;
        attempt.finish(Outcome::Failed).await
    });
    assert!(matches!(waited, Err(Error::Ended)) || cause(waited) == Cause::Abandoned);
    assert!(finished.unwrap().verify().unwrap().is_intact());

    let brief = asking().limits(Limits::new().time(Duration::from_millis(300)));
    let attempt = site.run().policy(brief).governor(authority).start().await.unwrap();
    assert!(matches!(attempt.command("touch").arg("a").status().await, Err(Error::LimitExceeded(Limit::Time))));
}

#[tokio::test]
async fn a_pause_holds_every_process_and_action_until_the_reset() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let bystander = site.run().governor(authority.clone()).start().await.unwrap();
    let its_count = start_counting(&bystander).await;
    for run in [site.run(), site.run().executor(Landlocked::new())] {
        let attempt = run.governor(authority.clone()).start().await.unwrap();
        let (count, scope) = (start_counting(&attempt).await, TripScope::Run(attempt.run_id()));
        let doomed = attempt.command("sleep").arg("1000").spawn().await.unwrap();
        authority.trip(scope, TripMode::Pause, "drill").await.unwrap();
        tokio::join!(works(&attempt, "touch later"), async {
            reaches(&authority, &attempt, RunState::Paused).await;
            assert_counts(&count, false).await;
            assert_counts(&its_count, true).await;
            doomed.kill().await;
            assert!(attempt.files().unwrap().dir().unwrap().metadata("later").is_err());
            authority.reset(scope, "").await.unwrap();
        });
        assert_counts(&count, true).await;

        authority.trip(scope, TripMode::Pause, "again").await.unwrap();
        reaches(&authority, &attempt, RunState::Paused).await;
        drop(count);
        assert_eq!(attempt.finish(Outcome::Failed).await.unwrap().outcome(), Outcome::Failed);
    }
}

#[tokio::test]
async fn a_pause_holds_a_file_tool() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().governor(authority.clone()).start().await.unwrap();
    authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
    reaches(&authority, &attempt, RunState::Paused).await;
    let files = attempt.files_for("call_1").unwrap();
    let (written, ()) = tokio::join!(files.write("later", ""), async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        assert!(!files.exists("later").await.unwrap());
        authority.reset(TripScope::Tenant, "").await.unwrap();
    });
    written.unwrap();
}

#[tokio::test]
async fn the_governor_hears_that_a_boundary_was_lost() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let mut attempt =
        site.run().governor(authority.clone()).model(fickle(vec![Level::Enforced])).start().await.unwrap();
    let start = attempt.checkpoint().await.unwrap();
    attempt.rewind(start).await.unwrap_err();
    reaches(&authority, &attempt, RunState::Ended).await;
}

#[tokio::test]
async fn a_pause_leaves_a_shells_jobs_as_they_were() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().governor(authority.clone()).start().await.unwrap();
    let script = "set -m; sleep 1000 & own=$!; kill -STOP $own; wait $own
        sh -c 'touch ready; until [ -e go ]; do sleep 0.01; done'; echo $?; cut -d' ' -f3 /proc/$own/stat; kill -9 $own";
    let shell = attempt.command("bash").args(["-c", script]).spawn().await.unwrap();
    eventually("the job", || attempt.files().unwrap().dir().unwrap().metadata("ready").is_ok()).await;
    authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
    reaches(&authority, &attempt, RunState::Paused).await;
    authority.reset(TripScope::Tenant, "").await.unwrap();
    works(&attempt, "touch go").await;
    assert_eq!(String::from_utf8_lossy(&shell.wait_with_output().await.unwrap().stdout), "0\nT\n");
}

#[tokio::test]
async fn one_call_from_another_process_ends_a_run_with_its_delegates() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    if let Some(run) = role() {
        authority
            .actor("on-call")
            .unwrap()
            .trip(TripScope::Run(run.parse().unwrap()), TripMode::End, "drill")
            .await
            .unwrap();
        return;
    }
    let (parent, marker) = (site.run().policy(asking()).governor(authority.clone()).start().await.unwrap(), marker());
    let delegate = Run::delegate(&parent, site.bundle()).start().await.unwrap();
    for attempt in [&parent, &delegate] {
        works(attempt, &format!("trap '' TERM; setsid sleep {marker} >/dev/null 2>&1 &")).await;
    }
    eventually("both sleep", || sleepers(&marker) == 2).await;
    let (waited, ()) = tokio::join!(async { delegate.command("touch").arg("a").status().await }, async {
        next_request(&authority).await;
        let test = "oversight::one_call_from_another_process_ends_a_run_with_its_delegates";
        assert!(database.helper(test, &parent.run_id().to_string()).status().unwrap().success());
    });
    assert_eq!(cause(waited), Cause::Stopped);
    assert_eq!(cause(Run::delegate(&parent, site.bundle()).start().await), Cause::Stopped);
    eventually("both are gone", || sleepers(&marker) == 0).await;
    for attempt in [parent, delegate] {
        let refusal = attempt.command("true").status().await.unwrap_err().to_string();
        assert!(refusal.contains("on-call tripped the breaker") && refusal.contains("drill"), "{refusal}");
        let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
        assert_eq!(bundle.outcome(), Outcome::Cancelled);
        assert!(Gate::from_bundle(&bundle).unwrap().governor(authority.clone()).check(tool("later")).await.is_err());
    }
    works(&site.run().governor(authority).start().await.unwrap(), "true").await;
}

#[tokio::test]
async fn no_run_starts_under_a_trip_and_a_fork_cannot_shed_its_governor() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let parent = Run::builder(site.bundle()).governor(authority.clone()).start().await.unwrap();
    let parent = parent.finish(Outcome::Succeeded).await.unwrap();
    let fork = || Run::fork(&parent, site.bundle()).unwrap();
    assert!(fork().start().await.unwrap_err().to_string().contains("had a governor"));
    assert_eq!(Gate::from_bundle(&parent).unwrap().check(tool("plain")).await.unwrap_err().cause(), Cause::Unreachable);
    fork().governor(authority.clone()).start().await.unwrap();

    authority.trip(TripScope::Everyone, TripMode::Pause, "").await.unwrap();
    let folder = site.bundle();
    assert_eq!(cause(Run::builder(&folder).governor(authority.tenant("other").unwrap()).start().await), Cause::Paused);
    assert!(!folder.exists());
}

#[tokio::test]
async fn a_trip_covers_every_fork_of_its_run_until_it_is_reset() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let finished = async |run: Run| {
        run.governor(authority.clone()).start().await.unwrap().finish(Outcome::Succeeded).await.unwrap()
    };
    let parent = finished(Run::builder(site.bundle())).await;
    let child = finished(Run::fork(&parent, site.bundle()).unwrap()).await;
    let fork = |of| Run::fork(of, site.bundle()).unwrap().governor(authority.clone());
    let grandchild = fork(&child).start().await.unwrap();

    let scope = TripScope::Run(parent.run_id());
    authority.trip(scope, TripMode::End, "").await.unwrap();
    assert_eq!(cause(grandchild.command("true").status().await), Cause::Stopped);
    for earlier in [&parent, &child] {
        assert_eq!(cause(fork(earlier).start().await), Cause::Stopped);
    }
    let gate = Gate::from_bundle(&child).unwrap().governor(authority.clone());
    assert_eq!(gate.check(tool("plain")).await.unwrap_err().cause(), Cause::Stopped);

    authority.reset(scope, "").await.unwrap();
    authority.trip(TripScope::Run(child.run_id()), TripMode::End, "").await.unwrap();
    fork(&parent).start().await.unwrap();
}

#[tokio::test]
async fn a_runs_own_tripwires_stop_it_before_its_next_action() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let start = async |tripwire: Tripwire| {
        let policy = Policy::new().tripwire(tripwire.mode(TripMode::End));
        site.run().policy(policy).governor(authority.clone()).start().await.unwrap()
    };
    let spender = start(Tripwire::cost_usd(1.0)).await;
    spender.gate().spend(10, 0.5);
    works(&spender, "true").await;
    spender.gate().spend(10, 0.5);
    assert_eq!(cause(spender.command("true").status().await), Cause::Stopped);

    let prober = start(Tripwire::denials(1000)).await;
    for port in 0..1000 {
        prober.gate().report_refusal(ActionKind::Connection, &format!("a.test:{port}"), "no rule allows it", 1);
    }
    reaches(&authority, &prober, RunState::Ended).await;
    let reported = events(&authority).await.into_iter().filter_map(|event| match event {
        AuditEvent::Decision { action, times, .. } if action.kind == ActionKind::Connection => Some(times),
        _ => None,
    });
    assert_eq!(reported.fold((0, 0), |(entries, sum), times| (entries + 1, sum + times)), (257, 1000));
}

/// A governor that allows everything, while it is up.
struct Lax {
    is_up: AtomicBool,
    hangs: bool,
}

impl Lax {
    async fn answer<T>(&self, answer: T) -> Result<T, bundle::BoxError> {
        while self.hangs && !self.is_up.load(Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.is_up.load(Ordering::Relaxed).then_some(answer).ok_or("it is down".into())
    }
}

#[async_trait]
impl Governor for Lax {
    async fn decide(&self, _: &ActionRequest) -> Result<Decision, bundle::BoxError> {
        self.answer(Decision::new(Answer::Allow, Cause::Rule, "anything goes")).await
    }

    async fn pulse(&self, _: &Pulse) -> Result<Option<Trip>, bundle::BoxError> {
        self.answer(None).await
    }
}

#[tokio::test]
async fn a_governor_cannot_allow_what_the_runs_rules_do_not() {
    let gate = Gate::new(&crate::governance::policy()).unwrap().governor(Lax { is_up: true.into(), hangs: false });
    for name in ["plain", "ask", "never"] {
        assert_eq!(gate.check(tool(name)).await.is_ok(), name == "plain");
    }
}

#[tokio::test]
async fn an_unreachable_governor_means_deny_and_then_a_pause_until_it_is_back() {
    let site = Site::new();
    let outage = async |hangs| {
        let governor = Arc::new(Lax { is_up: true.into(), hangs });
        let folder = site.bundle();
        let attempt = Run::builder(&folder).governor(Arc::clone(&governor)).start().await.unwrap();
        let count = start_counting(&attempt).await;
        governor.is_up.store(false, Ordering::Relaxed);
        let impatient = attempt.gate().clone().timeout(Duration::from_millis(20));
        assert_eq!(impatient.check(tool("plain")).await.unwrap_err().cause(), Cause::Unreachable);
        if !hangs {
            assert_eq!(cause(attempt.command("true").status().await), Cause::Unreachable);
            assert_eq!(cause(site.run().governor(Arc::clone(&governor)).start().await), Cause::Unreachable);
        }
        let journal = || std::fs::read_to_string(folder.join("events.jsonl")).unwrap();
        eventually("the pause", || journal().contains(r#""state":"paused""#)).await;
        assert_counts(&count, false).await;
        governor.is_up.store(true, Ordering::Relaxed);
        assert_counts(&count, true).await;
        works(&attempt, "true").await;
    };
    tokio::join!(outage(false), outage(true));
}

fn external(bundle: &pvisor_core::Bundle) -> Vec<String> {
    let effects =
        bundle.effects().unwrap().into_iter().filter(|effect| effect.dimension == bundle::Dimension::External);
    effects
        .map(|effect| format!("{} {} {}", effect.state, effect.target, effect.detail["key"].as_str().unwrap()))
        .collect()
}

#[tokio::test]
async fn each_external_action_is_one_effect_also_of_a_run_without_a_governor() {
    let (site, database) = (Site::new(), Database::sqlite());
    let (authority, attempt) = (database.open().await, site.run().start().await.unwrap());
    let (gate, mut live) = (attempt.gate(), attempt.effects());
    let ends = [Completion::Committed, Completion::Failed, Completion::Unknown, Completion::Committed];
    for (key, end) in ["a", "b", "c", "a"].into_iter().zip(ends) {
        let receipt = authority.perform(gate, key, tool("pay"), async || end("tx-1".into())).await.unwrap();
        assert_eq!(receipt.run_id, Some(attempt.run_id()));
    }
    authority.perform(gate, "d", tool("never"), async || panic!("performed")).await.unwrap_err();
    let began = tokio::sync::Notify::new();
    let hang = || {
        began.notify_one();
        std::future::pending()
    };
    tokio::select! {
        ended = authority.perform(gate, "e", tool("mail"), hang) => panic!("{ended:?}"),
        () = began.notified() => {}
    }
    let first = live.recv().await.unwrap();
    assert_eq!((first.state, &first.detail["result"]), (bundle::EffectState::Performed, &"tx-1".into()));
    let expected = ["performed pay a", "failed pay b", "unknown pay c", "denied never d", "unknown mail e"];
    assert_eq!(external(&attempt.finish(Outcome::Succeeded).await.unwrap()), expected);
}

#[tokio::test]
async fn the_end_of_an_external_action_is_kept_when_the_breaker_or_the_database_comes_between() {
    let (site, database) = (Site::new(), Database::sqlite());
    let authority = database.open().await;
    let attempt = site.run().governor(authority.clone()).start().await.unwrap();
    let work = async || {
        authority.trip(TripScope::Tenant, TripMode::End, "").await.unwrap();
        reaches(&authority, &attempt, RunState::Ended).await;
        database.tamper("DROP TABLE governance_receipts").await;
        Completion::Committed(1.into())
    };
    let result = authority.perform(attempt.gate(), "key", tool("pay"), work).await;
    assert!(matches!(result, Err(GovernanceError::Storage { .. })), "{result:?}");
    assert_eq!(external(&attempt.finish(Outcome::Succeeded).await.unwrap()), ["performed pay key"]);
}
