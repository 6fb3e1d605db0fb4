//! Governors without a database, and what the gate holds by itself.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use bundle::{BoxError, Bundle, EffectState, Identity, Lineage, Relation, Timestamp};
use pvisor_core::{
    Dimension, Outcome, Run,
    conformance::{self, Operator},
    driver::async_trait,
    governance::{
        Action, ActionKind, ActionRequest, Cause, Decided, Decision, Gate, Governor, Precedent, Tripwire, ask_with,
    },
    policy::{ActionRule, Limits, Policy},
};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use crate::fixture::{Site, refused};

fn asking() -> Policy {
    Policy::new().rule(ActionRule::ask(ActionKind::Tool, "deploy"))
}

fn deploy() -> Action {
    Action::tool("deploy", json!({"to": "production"})).tool_call("call_7")
}

/// Gives every request the same answer.
struct Always(Decision);

#[async_trait]
impl Governor for Always {
    async fn decide(&self, _: &ActionRequest) -> Result<Decision, BoxError> {
        Ok(self.0.clone())
    }
}

/// The open prompts, by their request's id.
#[derive(Clone, Default)]
struct Prompts(Arc<Mutex<HashMap<String, oneshot::Sender<bool>>>>);

#[async_trait]
impl Operator for Prompts {
    async fn rule_on(&self, approval_id: &str, approve: bool) {
        self.0.lock().unwrap().remove(approval_id).unwrap().send(approve).unwrap();
    }
}

#[tokio::test]
async fn a_closure_conforms() {
    let prompts = Prompts::default();
    let open = prompts.clone();
    let governor: Box<dyn Governor> = Box::new(ask_with(move |request| {
        let (sender, answer) = oneshot::channel();
        open.0.lock().unwrap().insert(request.approval_id.unwrap(), sender);
        async { if answer.await.unwrap() { Decision::allow("yes") } else { Decision::deny("no") } }
    }));
    conformance::governor(&governor, &prompts).await;
}

#[tokio::test]
async fn a_closure_may_take_longer_than_a_governor_may_be_silent() {
    let governor = ask_with(async |request| {
        tokio::time::sleep(Duration::from_millis(100)).await;
        Decision::deny(request.action.tool_call_id.unwrap())
    });
    let gate = Gate::new(&asking()).unwrap().governor(governor).timeout(Duration::from_millis(1));
    let denial = gate.check(deploy()).await.unwrap_err();
    assert_eq!((denial.cause(), denial.reason(), denial.ends_attempt()), (Cause::Approval, "call_7", false));
}

#[tokio::test]
async fn a_prompt_is_dropped_when_its_time_runs_out_and_when_its_attempt_ends() {
    let (site, (sender, mut prompts)) = (Site::new(), mpsc::unbounded_channel());
    let governor = Arc::new(ask_with(move |_| {
        let (answer, waiting) = oneshot::channel::<Decision>();
        sender.send(answer).unwrap();
        async { waiting.await.unwrap() }
    }));
    let brief = Gate::new(&asking().approval_timeout(Duration::from_millis(20))).unwrap();
    assert_eq!(brief.governor(Arc::clone(&governor)).check(deploy()).await.unwrap_err().cause(), Cause::Expired);
    let soon = Duration::from_secs(60);
    tokio::time::timeout(soon, prompts.recv().await.unwrap().closed()).await.unwrap();

    let attempt = site.run().policy(asking()).governor(Arc::clone(&governor)).start().await.unwrap();
    let gate = attempt.gate().clone();
    let (waited, ()) = tokio::join!(gate.check(deploy()), async {
        let mut prompt = prompts.recv().await.unwrap();
        attempt.finish(Outcome::Failed).await.unwrap();
        tokio::time::timeout(soon, prompt.closed()).await.unwrap();
    });
    assert!(waited.unwrap_err().ends_attempt());
}

#[tokio::test]
async fn the_gate_ends_a_wait_that_the_governor_would_not() {
    let (moment, pending) = (Duration::from_millis(20), Decision::pending("1", "somebody must look"));
    let [soon, late] =
        [moment, Duration::from_hours(1)].map(|time| pending.clone().expires_at(Timestamp::now() + time));
    let brief = asking().approval_timeout(moment);
    for (policy, answer) in [(&brief, pending), (&brief, late), (&asking(), soon)] {
        let gate = Gate::new(policy).unwrap().governor(Always(answer));
        let checked = tokio::time::timeout(Duration::from_secs(60), gate.check(deploy())).await;
        assert_eq!(checked.unwrap().unwrap_err().cause(), Cause::Expired);
    }
}

#[tokio::test]
async fn an_ask_needs_an_approval_and_a_never_waits_for_none() {
    let check =
        async |policy: Policy, answer| Gate::new(&policy).unwrap().governor(Always(answer)).check(deploy()).await;
    check(asking(), Decision::approved("")).await.unwrap();
    let denial = check(asking(), Decision::allow("")).await.unwrap_err();
    assert_eq!(denial.reason(), "ask tool deploy, and the governor allowed it without an approval");
    let banning = Policy::new().rule(ActionRule::never(ActionKind::Tool, "deploy"));
    assert_eq!(check(banning, Decision::pending("1", "")).await.unwrap_err().reason(), "never tool deploy");
}

#[tokio::test]
async fn a_governor_without_a_breaker_refuses_a_run_with_a_tripwire() {
    let site = Site::new();
    let run = site.run().policy(Policy::new().tripwire(Tripwire::denials(1))).governor(Always(Decision::allow("")));
    let refusal = run.start().await.unwrap_err().to_string();
    assert!(refusal.contains("keeps no breaker"), "{refusal}");
}

/// What `Prefix::run` gives.
fn replay(site: &Site, original: &Bundle) -> Run {
    let mut precedent = Precedent::default();
    original.events().unwrap().for_each(|event| precedent.note(&event.unwrap()).unwrap());
    let lineage = Lineage::new(original.run_id(), original.manifest().attempt_id, Relation::Replay);
    let restrictions = Policy::from_bundle(original).unwrap().restrictions();
    Run::replay(Identity::new().parent(lineage), restrictions, precedent, site.bundle())
}

#[tokio::test]
async fn a_replay_needs_a_governor_if_it_starts_from_a_governed_runs_changes() {
    let (site, governor) = (Site::new(), || Always(Decision::allow("")));
    let original = site.run().governor(governor()).start().await.unwrap().finish(Outcome::Succeeded).await.unwrap();
    let forked = || replay(&site, &original).filesystem(site.forked(&original));
    refused(forked(), "had a governor").await;
    forked().governor(governor()).start().await.unwrap();
    replay(&site, &original).start().await.unwrap();
}

#[tokio::test]
async fn a_replay_that_starts_from_its_originals_changes_keeps_its_restrictions() {
    let (site, hiding) = (Site::new(), || Policy::new().hide("file"));
    let run = site.run().policy(hiding().rule(ActionRule::never(ActionKind::Tool, "deploy")));
    let original = run.start().await.unwrap().finish(Outcome::Succeeded).await.unwrap();
    let forked = |policy| replay(&site, &original).filesystem(site.forked(&original)).policy(policy);
    refused(forked(Policy::new()), "does not hide file").await;
    let attempt = forked(hiding().read(site.write("shown", ""))).start().await.unwrap();
    assert_eq!(attempt.gate().check(deploy()).await.unwrap_err().reason(), "never tool deploy");

    let afresh = replay(&site, &original).policy(Policy::new()).start().await.unwrap();
    afresh.gate().check(deploy()).await.unwrap();
}

#[tokio::test]
async fn a_replay_is_not_retried() {
    let site = Site::new();
    let original = site.start().await.finish(Outcome::Succeeded).await.unwrap();
    let replayed = replay(&site, &original).start().await.unwrap().finish(Outcome::Interrupted).await.unwrap();
    let refusal = Run::retry(&replayed, site.bundle()).unwrap_err().to_string();
    assert!(refusal.contains("Prefix::run"), "{refusal}");
}

#[tokio::test]
async fn the_denial_of_a_hosts_tool_is_an_effect_of_its_call() {
    let site = Site::new();
    let attempt = site.run().policy(asking()).governor(ask_with(async |_| Decision::deny("no"))).start().await.unwrap();
    let mut live = attempt.effects();
    attempt.gate().check(Action::tool("search", json!({}))).await.unwrap();
    attempt.gate().check(deploy()).await.unwrap_err();
    let effect = live.recv().await.unwrap();
    assert_eq!((effect.dimension, &*effect.target, effect.state), (Dimension::External, "deploy", EffectState::Denied));
    assert_eq!((effect.tool_call_id.as_deref(), &effect.detail["rule"]), (Some("call_7"), &json!("no")));

    let bundle = attempt.finish(Outcome::Succeeded).await.unwrap();
    assert_eq!(bundle.effects().unwrap(), [effect]);
    let decided = bundle.records::<Decided>().unwrap();
    assert_eq!(decided.iter().map(|one| &*one.decision.reason).collect::<Vec<_>>(), ["ask tool deploy", "no"]);
    assert!(decided.iter().all(|one| one.action == deploy()));
}

#[tokio::test]
async fn past_a_limit_the_gate_denies_and_names_it_with_or_without_a_governor() {
    let site = Site::new();
    let run =
        || Run::builder(site.bundle()).policy(Policy::new().limits(Limits::new().time(Duration::from_millis(50))));
    for run in [run(), run().governor(Always(Decision::allow("")))] {
        let attempt = run.start().await.unwrap();
        attempt.ended().await;
        let denial = attempt.gate().check(deploy()).await.unwrap_err();
        assert_eq!((denial.reason(), denial.ends_attempt()), ("the Run was ended by its time limit", true));
    }
}
