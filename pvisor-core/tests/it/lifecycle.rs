use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bundle::{
    BoxError, Event, EventSink, Rejection, Relation, async_trait,
    transcript::{Message, Role},
};
use pvisor_core::{
    Dimension, Error, Level, Outcome, Run,
    executor::Landlocked,
    policy::{Limits, Policy},
};

use crate::fixture::{Plain, Site, eventually, fails, marker, sleepers, works};

#[tokio::test]
async fn a_run_that_cannot_start_says_why_and_changes_nothing() {
    let site = Site::new();
    let staging =
        |bundle, workspace: &str| Run::builder(bundle).filesystem(Plain(vec![site.top.join(workspace)])).start();
    for workspace in ["missing", "workspace/file"] {
        let error = staging(site.bundle(), workspace).await.unwrap_err();
        assert!(matches!(&error, Error::Workspace { path, .. } if path.ends_with(workspace)), "{error}");
    }
    std::os::unix::fs::symlink("workspace", site.top.join("link")).unwrap();
    for inside in ["workspace/new/bundle", "link/bundle", "workspace"] {
        let error = staging(site.top.join(inside), "workspace").await.unwrap_err();
        assert!(matches!(error, Error::BundleInsideWorkspace { .. }), "{error}");
    }
    let error = site.run().policy(Policy::new().require(Dimension::Model, Level::Enforced)).start().await.unwrap_err();
    assert!(error.to_string().contains("model must be enforced, and nothing is installed"), "{error}");
    assert!(!site.top.join("bundles").exists());
    assert_eq!(std::fs::read_dir(&site.workspace).unwrap().count(), 1);
}

#[tokio::test]
async fn a_bundle_folder_serves_one_attempt() {
    let site = Site::new();
    let folder = site.bundle();
    let attempt = Run::builder(&folder).start().await.unwrap();
    assert!(matches!(Run::builder(&folder).start().await, Err(Error::Bundle(bundle::Error::InUse { .. }))));
    assert!(matches!(Run::recover(&folder), Err(Error::Bundle(bundle::Error::InUse { .. }))));
    works(&attempt, "true").await;
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert!(matches!(Run::builder(&folder).start().await, Err(Error::Bundle(bundle::Error::NotEmpty { .. }))));
    assert!(bundle.verify().unwrap().is_intact());
}

#[tokio::test]
async fn a_discarded_attempt_leaves_nothing() {
    let site = Site::new();
    let attempt = site.start().await;
    works(&attempt, "mkdir -p a/b; chmod 0 a").await;
    attempt.discard().await.unwrap();
    assert!(!site.top.join("bundles").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_retries_give_the_run_one_result() {
    let site = Site::new();
    let first = site.run().task("the task").start().await.unwrap().finish(Outcome::Interrupted).await.unwrap();
    assert_eq!(first.run_result().unwrap(), None);
    let retry = || Run::retry(&first, site.bundle()).unwrap().start();
    let (a, b) = (retry().await.unwrap(), retry().await.unwrap());
    assert_eq!((a.run_id(), b.run_id()), (first.run_id(), first.run_id()));
    assert_ne!(a.id(), b.id());

    let (a, b) = tokio::join!(tokio::spawn(a.finish(Outcome::Succeeded)), tokio::spawn(b.finish(Outcome::Failed)));
    let ((Ok(winner), Err(loss)) | (Err(loss), Ok(winner))) = (a.unwrap(), b.unwrap()) else { panic!("one must win") };
    let Error::Finish { bundle: loser, cause, .. } = loss else { panic!("the loser has no Bundle: {loss}") };
    assert!(loser.verify().unwrap().is_intact() && !loser.manifest().terminal);
    assert!(
        matches!(*cause, Error::Bundle(bundle::Error::AlreadyDecided { outcome, .. }) if outcome == winner.outcome())
    );
    assert_eq!(first.run_result().unwrap(), Some(winner.outcome()));
    assert_eq!(winner.manifest().identity.task.as_deref(), Some("the task"));
    let listed = bundle::Bundle::list(site.top.join("bundles")).unwrap();
    assert_eq!(listed.iter().filter(|listed| listed.manifest.as_ref().unwrap().terminal).count(), 1);
    assert!(matches!(retry().await, Err(Error::Bundle(bundle::Error::AlreadyDecided { .. }))));
}

#[tokio::test]
async fn a_fork_inherits_the_policy_and_may_only_narrow_it() {
    let site = Site::new();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let limits = Limits::new().time(Duration::from_secs(1000));
    let policy = Policy::new().hide("file").limits(limits);
    let parent = site.run().policy(policy.clone()).start().await.unwrap().finish(Outcome::Failed).await.unwrap();
    let fork = || Run::fork(&parent, site.bundle()).unwrap().filesystem(Plain(vec![site.workspace.clone()]));

    let child = fork().start().await.unwrap();
    fails(&child, "cat file").await;
    fails(&child, &format!("bash -c ': <>/dev/tcp/127.0.0.1/{}'", server.local_addr().unwrap().port())).await;
    let child = child.finish(Outcome::Succeeded).await.unwrap();
    let lineage = child.manifest().identity.parent.clone().unwrap();
    assert_eq!((lineage.run_id, lineage.relation), (parent.run_id(), Relation::Fork));
    assert_ne!(child.run_id(), parent.run_id());

    let wider = [
        Policy::new(),
        policy.clone().read(&site.top),
        Policy::new().hide("file"),
        policy.clone().limits(Limits::new().time(Duration::from_secs(1001))),
        policy.clone().require(Dimension::Network, Level::Declared),
    ];
    for wider in wider {
        assert!(matches!(fork().policy(wider).start().await, Err(Error::Refused { .. })));
    }
    fork().narrow(|policy| policy.hide("more")).start().await.unwrap();
}

#[derive(Default)]
struct Sink {
    events: Mutex<Vec<Event>>,
    hangs: AtomicBool,
    name: &'static str,
}

#[async_trait]
impl EventSink for Sink {
    fn name(&self) -> String {
        self.name.to_owned()
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        if self.hangs.load(Ordering::SeqCst) {
            std::future::pending::<()>().await;
        }
        self.events.lock().unwrap().extend_from_slice(events);
        Ok(Vec::new())
    }
}

#[tokio::test]
async fn capture_sends_lifecycle_records_as_they_happen_and_nothing_local() {
    let (site, sink) = (Site::new(), Arc::new(Sink::default()));
    let shown = site.write("LOCAL-path", "");
    let run =
        site.run().policy(Policy::new().read(shown)).env("LOCAL_VARIABLE", "x").capture_grace(Duration::from_secs(60));
    let attempt = run.capture(Arc::clone(&sink)).start().await.unwrap();
    works(&attempt, "echo LOCAL output").await;
    attempt.record_step(Message::text(Role::User, "the host's step")).unwrap();
    eventually("live delivery", || sink.events.lock().unwrap().len() == 3).await;
    attempt.record_reward(0.5).unwrap();
    assert!(attempt.record_reward(f64::NAN).is_err());
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();

    let events = sink.events.lock().unwrap();
    let kinds: Vec<_> = events.iter().map(|event| &*event.kind).collect();
    assert_eq!(kinds, ["attempt.created", "attempt.started", "attempt.step", "attempt.scored", "attempt.finished"]);
    let sent = serde_json::to_string(&*events).unwrap();
    assert!(sent.contains("enforced") && !sent.contains("LOCAL"), "{sent}");
    assert!(std::fs::read_to_string(bundle.path().join("events.jsonl")).unwrap().matches("LOCAL").count() >= 3);
}

#[tokio::test]
async fn captures_add_up_and_carry_the_task_id_and_metadata() {
    let site = Site::new();
    let [first, second] = ["first", "second"].map(|name| Arc::new(Sink { name, ..Sink::default() }));
    let run = || site.run().task_id("task-7").metadata("try", 2).capture(Arc::clone(&first));
    assert!(matches!(run().capture(Arc::clone(&first)).start().await, Err(Error::Refused { .. })));
    let attempt = run().capture(Arc::clone(&second)).capture_grace(Duration::from_secs(60)).start().await.unwrap();
    attempt.finish(Outcome::Succeeded).await.unwrap();
    for sink in [first, second] {
        let events = sink.events.lock().unwrap();
        let identity: bundle::Identity = events[0].record().unwrap().unwrap();
        assert_eq!((events.len(), identity.task_id.as_deref()), (3, Some("task-7")));
        assert_eq!(identity.metadata["try"], 2);
    }
}

#[tokio::test]
async fn a_sink_that_hangs_neither_stalls_the_run_nor_loses_events() {
    let (site, sink) = (Site::new(), Arc::new(Sink { hangs: true.into(), ..Sink::default() }));
    let attempt = site.run().capture(Arc::clone(&sink)).capture_grace(Duration::from_millis(50)).start().await.unwrap();
    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.delivery(&sink).unwrap().pending, 3);
    sink.hangs.store(false, Ordering::SeqCst);
    let delivery = bundle.deliver(&sink).await.unwrap();
    assert_eq!((delivery.delivered, delivery.pending, sink.events.lock().unwrap().len()), (3, 0, 3));
}

/// The test runs a copy of itself as the host that gets killed.
#[tokio::test]
async fn a_killed_host_leaves_no_process_and_its_attempt_can_be_recovered() {
    if let Ok(orders) = std::env::var("DOOMED_HOST") {
        let [top, name, marker] = orders.split('\n').collect::<Vec<_>>()[..] else { unreachable!() };
        let run = Run::builder(format!("{top}/{name}")).filesystem(Plain(vec![format!("{top}/workspace").into()]));
        let run = run.policy(Policy::new().limits(Limits::new().memory(1 << 30)));
        let attempt = if name == "landlocked" { run.executor(Landlocked::new()) } else { run }.start().await.unwrap();
        works(&attempt, &format!("echo staged > file; (setsid sleep {marker} &); sleep {marker}")).await;
        unreachable!("the host is killed first");
    }
    let site = Site::new();
    for name in ["namespaces", "landlocked"] {
        let marker = marker();
        let mut host = tokio::process::Command::new(std::env::current_exe().unwrap());
        host.arg("a_killed_host_leaves_no_process")
            .env("DOOMED_HOST", format!("{}\n{name}\n{marker}", site.top.display()));
        let mut host = host.stdout(std::process::Stdio::null()).kill_on_drop(true).spawn().unwrap();
        eventually("both sleeps start", || sleepers(&marker) == 2).await;
        assert_eq!(std::fs::read_dir(&site.workspace).unwrap().count(), 1);
        host.kill().await.unwrap();
        eventually("both sleeps end", || sleepers(&marker) == 0).await;

        assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(site.top.to_str().unwrap()));
        assert_eq!(site.read("workspace/file"), "base\n");
        let bundle = Run::recover(site.top.join(name)).unwrap();
        assert_eq!(bundle.outcome(), Outcome::Interrupted);
        assert!(bundle.verify().unwrap().is_intact() && !bundle.path().join("scratch").exists());
        assert_eq!(bundle.evidence().level(Dimension::FileWrite), Some(Level::Enforced));
        assert!(bundle.events().unwrap().any(|event| event.unwrap().payload.get().contains(&marker)));
        assert_eq!(site.read(&format!("{name}/stage/upper0/file")), "staged\n");
    }
}
