//! Bundles, their stages and an archive.

use std::{collections::BTreeSet, fs::File, path::Path};

use bundle::{
    Artifact, Attachment, Bundle, BundleCodec, Dimension, Effect, EffectState, Event, Evidence, Identity, Limit,
    Outcome, Recorder, Relation,
    archive::TarZstd,
    exchange::{Decoder, Exchange},
    lifecycle::{Finished, Scored, Started, Step},
};
use pvisor_core::{
    Run,
    governance::{Decided, authority::Receipt},
    policy::Policy,
};
use pvisor_gateway::replay::{Original, Warning};
use pvisor_overlayfs::{Selection, Stage};
use pvisor_overlaynet::PolicyChanged;
use serde_json::{Value, json};

use super::{
    Set, assert_holds,
    runs::{self, Picky, SCRIPTS, TASK, TORN, governor, shell, workspace},
};

/// The kinds without a public type. Staging and replay read them, or only people do.
const UNTYPED: [&str; 7] =
    ["breaker", "checkpoint", "command", "governed", "stage.layers", "stage.opened", "stage.sealed"];

/// An event's payload, read as its type and written again.
fn through_its_type(event: &Event) -> Option<Value> {
    macro_rules! first_of {
        ($($record:ty),*) => { None$(.or(event.record::<$record>().unwrap().map(|record| json!(record))))* };
    }
    first_of!(Identity, Started, Step, Scored, Finished, Exchange, Evidence, Effect, Artifact, Attachment)
        .or(first_of!(Policy, PolicyChanged, Decided, Receipt))
}

/// Verifies a Bundle, checks that its types lose nothing of what it holds, and gives its kinds of event.
pub(super) fn read_whole(bundle: &Bundle) -> BTreeSet<String> {
    assert_eq!(bundle.verify().unwrap().faults(), []);
    let events: Vec<_> = bundle.events().unwrap().map(Result::unwrap).collect();
    assert_eq!(events.len() as u64, bundle.manifest().events);
    for event in &events {
        match through_its_type(event) {
            Some(read) => assert_holds(&read, &serde_json::from_str(event.payload.get()).unwrap()),
            None => assert!(UNTYPED.contains(&&*event.kind), "{} has no type", event.kind),
        }
    }
    events.into_iter().map(|event| event.kind).collect()
}

pub(super) fn open(set: &Set, name: &str) -> Bundle {
    let bundle = Bundle::open(set.at(name)).unwrap();
    read_whole(&bundle);
    bundle
}

/// Every name, kind, executable bit, link target and byte.
pub(super) fn tree(folder: &Path) -> String {
    let list = "find . -printf '%p %y %l\\n' | sort; find . -type f -perm -100; find . -type f | sort | xargs cksum";
    shell(folder, list)
}

fn changes(stage: &Stage) -> Value {
    let review: Value = serde_json::from_str(&stage.review().unwrap().to_json()).unwrap();
    review["changes"].clone()
}

fn all_changes() -> Value {
    json!([
        {"path": "after", "kind": "renamed", "from": "before", "tool_call_id": "call_2", "conflict": false},
        {"path": "gone", "kind": "deleted", "tool_call_id": "call_1", "conflict": false},
        {"path": "image", "kind": "modified", "binary": true, "conflict": false},
        {"path": "link", "kind": "added", "after": {"target": "notes"}},
        {"path": "notes", "kind": "modified", "lines": {"added": 1, "removed": 0}, "conflict": false},
        {"path": "src/added", "kind": "added"},
        {"path": "tool", "kind": "modified", "before": {"mode": 0o644}, "after": {"mode": 0o755}},
    ])
}

pub(super) async fn every_event_is_read_whole(set: Set) {
    let bundle = Bundle::open(set.at("finished")).unwrap();
    let kinds = read_whole(&bundle);
    let typed = "artifact attachment attempt.created attempt.finished attempt.scored attempt.started decision effect \
                 evidence model.exchange network.policy_changed policy receipt";
    for kind in typed.split(' ').chain(UNTYPED) {
        assert!(kinds.contains(kind), "{kind} is not among {kinds:?}");
    }
    let identity = json!({"task": TASK, "task_id": "tidy", "agent": "tidier", "metadata": {"seed": 7}});
    assert_holds(&json!(bundle.manifest().identity), &identity);
    assert_eq!((bundle.outcome(), bundle.run_result().unwrap()), (Outcome::Succeeded, Some(Outcome::Succeeded)));
    assert_eq!(bundle.records::<Scored>().unwrap()[0].reward, 0.75);
    assert_eq!(bundle.read_artifact(bundle.artifacts().unwrap().last().unwrap()).unwrap(), b"2 passed\n");
    assert_eq!(Policy::from_bundle(&bundle).unwrap().get_limits().get_staged_bytes(), Some(1 << 30));
    let receipt = json!(bundle.records::<Receipt>().unwrap().pop());
    assert_holds(&receipt, &json!({"key": "invoice-17", "state": "committed", "detail": "tx-1"}));

    let effects = bundle.effects().unwrap();
    for (dimension, state) in [
        (Dimension::Process, EffectState::Performed),
        (Dimension::Process, EffectState::Denied),
        (Dimension::Network, EffectState::Performed),
        (Dimension::Network, EffectState::Denied),
        (Dimension::Model, EffectState::Performed),
        (Dimension::External, EffectState::Performed),
        (Dimension::External, EffectState::Denied),
        (Dimension::FileWrite, EffectState::Staged),
    ] {
        let is_there = effects.iter().any(|effect| (effect.dimension, effect.state) == (dimension, state));
        assert!(is_there, "no {dimension:?} Effect is {state:?}");
    }
    let applied = effects.iter().filter(|effect| effect.state == EffectState::Applied);
    assert_eq!(applied.map(|effect| &effect.target).collect::<Vec<_>>(), runs::APPLIED);

    let (mut messages, mut requests, mut said) = (Decoder::new(), Decoder::new(), Vec::new());
    for exchange in bundle.records::<Exchange>().unwrap() {
        let request = requests.decode(exchange.wire.unwrap().request).unwrap();
        let request: String = request.iter().map(|piece| piece.as_str()).collect();
        assert_eq!(serde_json::from_str::<Value>(&request).unwrap()["messages"][1]["content"], TASK);
        said = messages.decode(exchange.dialogue.unwrap().messages).unwrap();
    }
    assert_eq!((said.len(), &*said[6].plain_text()), (7, "Done."));
    assert_holds(&json!(*said[3]), &json!({"parts": [{"tool_call_id": "call_1", "content": "1\n2\n3\n4\n"}]}));

    let delivery = bundle.delivery(&Picky).unwrap();
    assert_eq!((delivery.delivered + 1, delivery.pending), (bundle.manifest().canonical_events, 0));
    assert_eq!(delivery.rejected[0].reason, "not wanted");
    assert_eq!(bundle.deliver(&Picky).await.unwrap(), delivery);
}

/// The workspace as the set's apply left it. A batch names its folder, so the copy's is pointed at this one.
pub(super) fn half_applied(set: &Set) -> std::path::PathBuf {
    let project = workspace(set, "project", &[r"rm gone; printf 'b\0' > image"]);
    let name = "finished/state/staging/applied-1.json";
    let mut batch = set.json(name);
    batch["roots"][0] = json!(project);
    set.write(name, batch.to_string());
    project
}

pub(super) async fn a_half_applied_stage_is_undone_and_applied(set: Set) {
    let (project, bundle) = (half_applied(&set), open(&set, "finished"));
    let stage = Stage::open_at(&bundle, [&project]).unwrap();
    let calls: Vec<_> = stage.checkpoints().unwrap().into_iter().filter_map(|one| one.tool_call_id).collect();
    assert_eq!(calls, ["call_1", "call_2"]);
    assert_eq!(stage.review().unwrap().changes.len(), 5);

    stage.undo().unwrap();
    assert_eq!(tree(&project), tree(&workspace(&set, "untouched", &[])));
    assert_holds(&changes(&stage), &all_changes());
    stage.apply_governed(Selection::all().include_flagged(true), governor(&set).await).await.unwrap();
    assert_eq!(tree(&project), tree(&workspace(&set, "direct", &SCRIPTS)));
    read_whole(&bundle);
}

pub(super) async fn an_archive_is_imported_and_applied(set: Set) {
    let archive = File::open(set.at("finished.tar.zst")).unwrap();
    let bundle = TarZstd::new().import(archive, set.at("imported"), 1 << 20).unwrap();
    read_whole(&bundle);
    assert_eq!(bundle.manifest().head, open(&set, "finished").manifest().head);
    let project = workspace(&set, "project", &[]);
    let stage = Stage::open_at(&bundle, [&project]).unwrap();
    assert_holds(&changes(&stage), &all_changes());
    stage.apply_governed(Selection::all().include_flagged(true), governor(&set).await).await.unwrap();
    assert_eq!(tree(&project), tree(&workspace(&set, "direct", &SCRIPTS)));
}

pub(super) async fn a_fork_keeps_its_lineage_and_its_files(set: Set) {
    let (bundle, project) = (open(&set, "fork"), workspace(&set, "project", &[]));
    let parent = bundle.manifest().identity.parent.as_ref().unwrap();
    assert_eq!((parent.run_id, parent.relation), (open(&set, "finished").run_id(), Relation::Fork));
    assert_eq!(bundle.outcome(), Outcome::LimitExceeded(Limit::Time));
    let stage = Stage::open_at(&bundle, [&project]).unwrap();
    stage.apply_governed(Selection::all().include_flagged(true), governor(&set).await).await.unwrap();
    assert_eq!(tree(&project), tree(&workspace(&set, "direct", &[SCRIPTS[0], SCRIPTS[1], "echo newer > src/added"])));
}

pub(super) async fn a_run_is_replayed_as_it_was_before(set: Set) {
    let (original, earlier) = (open(&set, "finished"), open(&set, "replay"));
    let parent = earlier.manifest().identity.parent.as_ref().unwrap();
    assert_eq!((parent.run_id, parent.relation, parent.step), (original.run_id(), Relation::Replay, Some(3)));
    let served: Vec<_> = earlier.records::<Exchange>().unwrap().iter().map(|exchange| exchange.replayed).collect();
    assert_eq!(served, [1, 2, 3].map(Some));
    let prefix = Original::from_bundle(&original).unwrap().prefix(1).unwrap();
    assert!(prefix.warnings().contains(&Warning::Governed));
    prefix.checkpoint().unwrap();

    let project = workspace(&set, "project", &[]);
    let fidelity = runs::replay(&original, &project, &set.at("again"), governor(&set).await).await;
    assert_holds(&fidelity, &json!({"version": 1, "verdict": "verified", "files": [], "files_must_agree": true}));
    assert_holds(&fidelity, &set.json("fidelity.json"));
}

pub(super) async fn an_unsealed_bundle_is_recovered_and_retried(set: Set) {
    assert!(matches!(Bundle::open(set.at("unsealed")), Err(bundle::Error::Unsealed { .. })));
    let bundle = Run::recover(set.at("unsealed")).unwrap();
    read_whole(&bundle);
    let identity = &bundle.manifest().identity;
    assert_eq!((bundle.outcome(), identity.retry_of.is_some()), (Outcome::Interrupted, true));
    assert_eq!(identity.imported_parent.as_ref().unwrap().path, "/elsewhere/run.json");
    assert_eq!(bundle.records::<Step>().unwrap()[0].message.plain_text(), "Halfway.");
    let tail = bundle.artifacts().unwrap().pop().unwrap();
    assert_eq!((&*tail.name, bundle.read_artifact(&tail).unwrap()), ("journal-tail", TORN.into()));

    Recorder::retry(set.at("retry"), &bundle).unwrap().seal(Outcome::Failed).unwrap();
    assert_eq!(bundle.run_result().unwrap(), Some(Outcome::Failed));
}
