//! The canonical event store, and Bundles.

use bundle::transcript::{Message, Part, Role};
use bundle::{
    AttemptId, Bundle, Dimension, Effect, EffectState, Event, EventSink, Identity, Outcome, Recorder, lifecycle,
};
use futures::{StreamExt, TryStreamExt};
use pchronicle_core::{Error, Missing, Obstacle, Recipe, RunFilter, Table};
use serde_json::json;

use crate::fixture::{Fixture, Script, noise, rows};

on_every_store!(
    events_are_stored_once_and_never_changed,
    a_run_has_one_terminal_result,
    many_runs_are_captured_at_once,
    a_run_in_progress_is_followed_to_its_end,
    the_tables_are_rebuilt_from_the_events,
    a_bundle_fills_effects_and_its_run_counts_once,
    the_sink_conforms,
);

async fn the_sink_conforms(it: Fixture) {
    let stored = async |run_id| {
        let snapshot = it.dataset.snapshot().await.unwrap();
        let count = snapshot.sql("SELECT count(*) FROM events WHERE run_id = $1").bind(run_id).rows().await.unwrap();
        it.dataset.follow(run_id).take(count[0]).try_collect().await.unwrap()
    };
    bundle::conformance::event_sink(&it.dataset.event_sink(), stored).await;
}

async fn events_are_stored_once_and_never_changed(it: Fixture) {
    let (sink, script) = (it.dataset.event_sink(), Script::new());
    let events = [script.created("Tidy up"), script.said(4, "Hello")];
    assert_eq!(sink.append(&events).await.unwrap(), []);
    let id = it.dataset.snapshot().await.unwrap().id();
    assert_eq!(it.reopen().await.event_sink().append(&[events[1].clone(), events[1].clone()]).await.unwrap(), []);
    assert_eq!(it.reopen().await.event_sink().name(), sink.name());

    let effect = Effect::new(Dimension::FileWrite, "added", "a.txt", EffectState::Staged);
    let refused = [script.said(4, "Goodbye"), Event::new(script.run, script.attempt, 5, &effect).unwrap()];
    let rejections = sink.append(&refused).await.unwrap();
    assert_eq!(rejections.iter().map(|rejection| rejection.seq).collect::<Vec<_>>(), [4, 5]);
    assert_eq!(it.dataset.snapshot().await.unwrap().id(), id);

    let stored = format!("SELECT seq, kind, payload FROM events WHERE run_id = '{}' ORDER BY seq", script.run);
    assert_eq!(it.rows(&stored).await, json!(events.map(|event| json!([event.seq, event.kind, event.payload.get()]))));
    let view = "SELECT source_run_id, status, task, outcome, message FROM runs JOIN sources USING (source_id) JOIN steps USING (run_key)";
    assert_eq!(it.rows(view).await, json!([[script.run, "in_progress", "Tidy up", null, "Hello"]]));
}

async fn a_run_has_one_terminal_result(it: Fixture) {
    let first = Script::new();
    it.dataset.event_sink().append(&[first.created("Retry"), first.finished(2, Outcome::Interrupted)]).await.unwrap();
    let race = [Outcome::Succeeded, Outcome::Failed].map(async |outcome| {
        let retry = Script { attempt: AttemptId::generate(), ..first };
        it.reopen().await.event_sink().append(&[retry.created("Retry"), retry.finished(2, outcome)]).await.unwrap()
    });
    let rejections = futures::future::join_all(race).await.concat();
    assert!(matches!(&rejections[..], [one] if one.reason.contains("terminal")), "{rejections:?}");
    assert_eq!(it.rows("SELECT count(*) FROM events WHERE json_get_bool(payload, 'terminal')").await, json!([[1]]));
}

async fn many_runs_are_captured_at_once(it: Fixture) {
    let sinks = [it.dataset.event_sink(), it.reopen().await.event_sink()];
    let runs = (0..60).map(async |n| {
        for event in Script::new().whole(&format!("task {n}")) {
            assert_eq!(sinks[n % 2].append(&[event]).await.unwrap(), []);
        }
    });
    futures::future::join_all(runs).await;
    assert_eq!(
        it.rows("SELECT count(*), count(DISTINCT task), min(outcome), sum(step_count) FROM runs").await,
        json!([[60, 60, "succeeded", 60]])
    );
    assert_eq!(it.rows("SELECT count(*) FROM events").await, json!([[180]]));
    assert!(it.dataset.history().await.unwrap().len() < 90, "batches that wait together should share a commit");
}

async fn a_run_in_progress_is_followed_to_its_end(it: Fixture) {
    let (sink, script) = (it.dataset.event_sink(), Script::new());
    let mut followed = it.reopen().await.follow(script.run);
    // Enough commits for the files to be merged under the follower.
    for seq in 1..12 {
        let event = if seq == 1 { script.created("Watch") } else { script.said(seq, "Working") };
        let (_, seen) = tokio::join!(sink.append(std::slice::from_ref(&event)), followed.try_next());
        assert_eq!(json!(seen.unwrap()), json!(event));
    }
    sink.append(&Script::new().whole("another")).await.unwrap();
    sink.append(&[script.finished(12, Outcome::Failed)]).await.unwrap();
    assert_eq!(followed.map(|event| event.unwrap().seq).collect::<Vec<_>>().await, [12]);
}

async fn the_tables_are_rebuilt_from_the_events(it: Fixture) {
    it.dataset.event_sink().append(&Script::new().whole("one")).await.unwrap();
    let sql = "SELECT task, outcome, message, timestamp FROM runs JOIN steps USING (run_key)";
    let expected = it.rows(sql).await;
    for file in it.files().await.iter().filter(|file| file.starts_with("data/steps") || file.starts_with("data/runs")) {
        it.replace_file(file, b"gone".to_vec()).await;
    }
    let rebuilt = it.reopen().await.rebuild().await.unwrap();
    assert_eq!(rows(&rebuilt, sql).await, expected);
    let run = rebuilt.runs(RunFilter::new()).await.unwrap().remove(0);
    assert_eq!(rebuilt.trajectory(&run.run_key).await.unwrap().steps[0].message.text, "Doing one");
}

/// Records a Run whose one tool call writes a file and is denied a connection.
pub(crate) fn record(it: &Fixture, name: &str) -> Recorder {
    let recorder = Recorder::create(it.inputs.join(name), Identity::new().task(name)).unwrap();
    let call = Message::new(Role::Assistant, vec![Part::tool_call("call_7", "shell", "{}")]);
    recorder.record(&lifecycle::Step::from(Message::text(Role::User, "Fix it"))).unwrap();
    recorder.record(&lifecycle::Step::from(call)).unwrap();
    for mut effect in [
        Effect::new(Dimension::FileWrite, "modified", "src/lib.rs", EffectState::Staged),
        Effect::new(Dimension::Network, "connect", "example.com:443", EffectState::Denied),
    ] {
        effect.tool_call_id = Some("call_7".into());
        recorder.record(&effect).unwrap();
    }
    recorder
}

async fn a_bundle_fills_effects_and_its_run_counts_once(it: Fixture) {
    let bundle = record(&it, "fix").seal(Outcome::Succeeded).unwrap();
    bundle.deliver(&it.dataset.event_sink()).await.unwrap();
    let counts = "SELECT count(*), (SELECT count(*) AS n FROM events), (SELECT count(*) AS m FROM effects) FROM runs";
    assert_eq!(it.rows(counts).await, json!([[1, 4, 0]]), "capture alone sends no Effects");

    assert_eq!(it.ingest().await.added, 1);
    assert_eq!(it.rows(counts).await, json!([[1, 4, 2]]));
    let blame = "SELECT step_id, function_name, target, state FROM effects JOIN tool_calls USING (attempt_id, tool_call_id) ORDER BY target";
    assert_eq!(
        it.rows(blame).await,
        json!([[2, "shell", "example.com:443", "denied"], [2, "shell", "src/lib.rs", "staged"]])
    );

    std::fs::rename(bundle.path(), it.inputs.join("moved")).unwrap();
    assert_eq!(it.ingest().await.unchanged, 1);
    Bundle::open(it.inputs.join("moved")).unwrap().settle(EffectState::Applied, ["src/lib.rs".to_owned()]).unwrap();
    assert_eq!(it.ingest().await.updated, 1);
    assert_eq!(it.rows(blame).await[1][3], "applied");
    assert_eq!(it.rows(counts).await, json!([[1, 4, 2]]));
}

#[tokio::test]
async fn of_a_bundles_copies_the_latest_sound_one_stands() {
    let it = Fixture::folder().await;
    let original = record(&it, "b").seal(Outcome::Succeeded).unwrap();
    for name in ["a", "c"] {
        let copied = std::process::Command::new("cp").arg("-r").arg(original.path()).arg(it.inputs.join(name)).status();
        assert!(copied.unwrap().success());
    }
    let journal = it.inputs.join("a/events.jsonl");
    let text = std::fs::read_to_string(&journal).unwrap().replace("Fix it", "Fix me");
    std::fs::remove_file(&journal).unwrap();
    std::fs::write(&journal, text).unwrap();
    let report = it.ingest().await;
    assert_eq!((report.added, report.unchanged, report.set_aside.len()), (1, 1, 1));

    original.settle(EffectState::Applied, ["src/lib.rs".to_owned()]).unwrap();
    let applied = it.ingest().await.snapshot.id();
    assert_eq!(it.ingest().await.snapshot.id(), applied);
    it.dataset.ingest().path(it.inputs.join("c")).await.unwrap();
    assert_eq!(it.rows("SELECT state FROM effects WHERE target = 'src/lib.rs'").await, json!([["applied"]]));
}

#[tokio::test]
async fn a_live_or_altered_bundle_is_set_aside() {
    let it = Fixture::folder().await;
    let live = record(&it, "live");
    let journal = record(&it, "altered").seal(Outcome::Failed).unwrap().path().join("events.jsonl");
    let text = std::fs::read_to_string(&journal).unwrap().replace("Fix it", "Fix me");
    std::fs::remove_file(&journal).unwrap();
    std::fs::write(&journal, text).unwrap();
    let obstacles: Vec<_> = it.ingest().await.set_aside.iter().map(|source| source.obstacle).collect();
    assert_eq!(obstacles, [Obstacle::Malformed, Obstacle::Unsteady]);
    assert_eq!(it.rows("SELECT count(*) FROM events").await, json!([[0]]));

    live.seal(Outcome::Succeeded).unwrap();
    it.ingest().await;
    let sources = it.rows("SELECT format, status FROM sources ORDER BY 1").await;
    assert_eq!(sources, json!([["bundle", "ok"], ["events", "ok"], [null, "set_aside"]]));
}

#[tokio::test]
async fn hundreds_of_small_commits_leave_few_files() {
    let it = Fixture::memory().await;
    for n in 0..150 {
        it.dataset.event_sink().append(&Script::new().whole(&n.to_string())).await.unwrap();
    }
    let snapshot = it.dataset.snapshot().await.unwrap();
    assert!(
        [Table::Events, Table::Runs, Table::Steps, Table::Sources]
            .iter()
            .all(|table| snapshot.files(*table).len() < 16)
    );
    assert_eq!(rows(&snapshot, "SELECT count(DISTINCT message), count(*) FROM steps").await, json!([[150, 150]]));
}

#[tokio::test]
async fn a_very_long_runs_steps_may_lag_until_it_ends() {
    let it = Fixture::memory().await;
    let (sink, script) = (it.dataset.event_sink(), Script::new());
    sink.append(&[script.created("Long"), script.said(2, &noise("", 1 << 10).repeat(17 << 10))]).await.unwrap();
    sink.append(&[script.said(3, "More")]).await.unwrap();
    let counts = "SELECT step_count, (SELECT count(*) FROM events) FROM runs";
    assert_eq!(it.rows(counts).await, json!([[1, 3]]));
    sink.append(&[script.finished(4, Outcome::Interrupted)]).await.unwrap();
    assert_eq!(it.rows(counts).await, json!([[2, 4]]));
}

#[tokio::test]
async fn a_follower_can_stop_at_an_interruption_and_resume_with_the_retry() {
    let (it, first) = (Fixture::memory().await, Script::new());
    let sink = it.dataset.event_sink();
    sink.append(&[first.created("Retry"), first.finished(2, Outcome::Interrupted)]).await.unwrap();
    let place = |event: Event| (event.attempt_id, event.seq);
    let seen: Vec<_> = it.dataset.follow(first.run).until_attempt_ends().map_ok(place).try_collect().await.unwrap();
    assert_eq!(seen, [(first.attempt, 1), (first.attempt, 2)]);

    let retry = Script { attempt: AttemptId::generate(), ..first };
    let resumed = it.dataset.follow(first.run).until_attempt_ends().after(first.attempt, 2).after(retry.attempt, 1);
    let events = retry.whole("Retry");
    let (seen, _) = tokio::join!(resumed.map_ok(place).try_collect::<Vec<_>>(), sink.append(&events));
    assert_eq!(seen.unwrap(), [(retry.attempt, 2), (retry.attempt, 3)]);
}

#[tokio::test]
async fn a_run_id_leads_to_the_main_run_of_the_latest_attempt() {
    let (it, first) = (Fixture::memory().await, Script::new());
    let (sink, retry) = (it.dataset.event_sink(), Script { attempt: AttemptId::generate(), ..first });
    sink.append(&retry.whole("Retry")).await.unwrap();
    sink.append(&[first.created("Retry"), first.finished(2, Outcome::Interrupted)]).await.unwrap();
    let snapshot = it.dataset.snapshot().await.unwrap();
    let main = snapshot.main_run(first.run).await.unwrap();
    assert_eq!((main.attempt_id, main.outcome.as_deref()), (Some(retry.attempt.to_string()), Some("succeeded")));
    assert_eq!(snapshot.runs(RunFilter::new().run_id(main.run_id.unwrap())).await.unwrap().len(), 2);

    let unknown = snapshot.main_run(Script::new().run).await;
    assert!(matches!(unknown, Err(Error::NotFound { kind: Missing::CapturedRun, .. })));
    let mistaken = snapshot.trajectory(&first.run.to_string()).await.unwrap_err().to_string();
    assert!(mistaken.contains("that is a Run id") && mistaken.contains("main_run"), "{mistaken}");
}

fn with_commands(it: &Fixture) -> Bundle {
    let recorder = Recorder::create(it.inputs.join("commands"), Identity::new()).unwrap();
    let say = |role, part| recorder.record(&lifecycle::Step::from(Message::new(role, vec![part]))).unwrap();
    for id in ["fine", "failed", "refused", "idle", "twin", "twin", "killed"] {
        say(Role::Assistant, Part::tool_call(id, "shell", "{}"));
        if id != "killed" {
            say(Role::Tool, Part::tool_result(id, "output"));
        }
    }
    let ran = || Effect::new(Dimension::Process, "execute", "make", EffectState::Performed).with("duration_ms", 5);
    for (id, mut effect) in [
        ("fine", ran().with("exit_code", 0)),
        ("failed", ran().with("exit_code", 2)),
        ("failed", ran().with("exit_code", 0)),
        ("refused", Effect::new(Dimension::Process, "execute", "make", EffectState::Denied)),
        ("twin", ran().with("exit_code", 1)),
        ("killed", ran().with("signal", 9)),
    ] {
        effect.tool_call_id = Some(id.into());
        recorder.record(&effect).unwrap();
    }
    recorder.seal(Outcome::Failed).unwrap()
}

#[tokio::test]
async fn a_bundles_commands_say_how_its_calls_ended_in_every_view() {
    let sql = "SELECT tool_call_id, is_error, duration_ms FROM tool_calls ORDER BY step_id";
    let expected = json!([
        ["fine", false, 5.0],
        ["failed", true, 10.0],
        ["refused", true, null],
        ["idle", null, null],
        ["twin", null, null],
        ["twin", null, null],
        ["killed", true, 5.0],
    ]);
    for was_captured in [false, true] {
        let it = Fixture::memory().await;
        let bundle = with_commands(&it);
        if was_captured {
            bundle.deliver(&it.dataset.event_sink()).await.unwrap();
            assert_eq!(it.rows("SELECT count(is_error), count(duration_ms) FROM tool_calls").await, json!([[0, 0]]));
        }
        let snapshot = it.ingest().await.snapshot;
        assert_eq!(rows(&snapshot, sql).await, expected);
        let revision = snapshot.revise(Recipe::new().redact_secrets()).await.unwrap();
        assert_eq!(rows(&revision.revise(Recipe::new()).await.unwrap(), sql).await, expected);
        assert_eq!(rows(&it.dataset.rebuild().await.unwrap(), sql).await, expected);
    }
}

#[tokio::test]
async fn a_large_event_is_stored_whole_among_small_ones() {
    let (it, run) = (Fixture::memory().await, Script::new());
    let text = "é".repeat(5 << 20);
    let events = [run.created("task"), run.said(2, &text), run.said(3, "done"), run.finished(4, Outcome::Succeeded)];
    for _ in 0..2 {
        assert!(it.dataset.event_sink().append(&events).await.unwrap().is_empty());
    }
    let stored = it.rows("SELECT payload FROM events ORDER BY seq").await;
    assert!(stored == json!(events.each_ref().map(|event| [event.payload.get()])));
    assert_eq!(it.rows("SELECT max(length(message)) FROM steps").await, json!([[5 << 20]]));
}
