//! External actions, and hosts that die while they perform one.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::ExitStatusExt,
    path::Path,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use pvisor_core::{
    driver::async_trait,
    governance::{
        Action, ActionRequest, Cause, Decision, Gate, GovernanceError, Governor, TripMode, TripScope,
        authority::{
            AuditEvent, Authority, Completion, Receipt,
            ReceiptState::{self, Committed, Failed, Pending, Unknown},
        },
    },
};
use serde_json::json;

use super::{database::role, events, found, next_request, tool};

const LEASE: Duration = Duration::from_millis(100);

/// The outside world is a file, with a line for each payment. `step` is called between all the steps.
async fn pay(
    authority: &Authority,
    world: &Path,
    key: &str,
    step: impl Fn(&str) + Clone + Send + Sync + 'static,
) -> Receipt {
    let gate = Gate::default().governor(Stepping(authority.clone(), step.clone()));
    let work = async || {
        step("claimed");
        File::options()
            .append(true)
            .create(true)
            .open(world)
            .unwrap()
            .write_all(format!("{key}\n").as_bytes())
            .unwrap();
        step("paid");
        Completion::Committed(json!("transfer-1"))
    };
    let receipt = authority.perform(&gate, key, tool("pay"), work).await.unwrap();
    step("recorded");
    receipt
}

fn payments(world: &Path, key: &str) -> usize {
    fs::read_to_string(world).unwrap_or_default().lines().filter(|line| *line == key).count()
}

struct Stepping<F>(Authority, F);

#[async_trait]
impl<F: Fn(&str) + Send + Sync + 'static> Governor for Stepping<F> {
    async fn decide(&self, request: &ActionRequest) -> Result<Decision, bundle::BoxError> {
        self.1("asking");
        Ok(self.0.decide(request).await.inspect(|_| self.1("allowed"))?)
    }
}

/// The receipt's state once no lease holds it any more.
async fn settled(authority: &Authority, key: &str) -> Option<ReceiptState> {
    let state = async || authority.receipt(key).await.unwrap().map(|receipt| receipt.state);
    found(async || Some(state().await).filter(|state| *state != Some(Pending))).await
}

on_both_stores! {
    async fn a_kill_at_any_step_never_repeats_an_action_or_commits_a_pending_one(database) {
        let authority = database.open().await;
        if let Some(fatal) = role() {
            let key = fatal.clone();
            let die = move |step: &str| {
                if step == fatal {
                    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
                    std::thread::park();
                }
            };
            pay(&authority.receipt_lease(LEASE), &std::env::temp_dir().join("world"), &key, die).await;
            return;
        }
        const TEST: &str = "governance::receipts::a_kill_at_any_step_never_repeats_an_action_or_commits_a_pending_one::sqlite";
        let world = database.folder.path().join("world");
        // The step, the receipt after the crash, and the receipt and the payments after a second try.
        for (step, left, retried, paid) in [
            ("asking", None, Committed, 1),
            ("allowed", None, Committed, 1),
            ("claimed", Some(Unknown), Unknown, 0),
            ("paid", Some(Unknown), Unknown, 1),
            ("recorded", Some(Committed), Committed, 1),
        ] {
            assert_eq!(database.helper(TEST, step).status().unwrap().signal(), Some(9), "{step}");
            if left.is_some() {
                let at_once = pay(&authority, &world, step, |_| ()).await.state;
                assert!(at_once == retried || (at_once, retried) == (Pending, Unknown), "{step}: {at_once}");
            }
            assert_eq!(settled(&authority, step).await, left, "{step}");
            assert_eq!((pay(&authority, &world, step, |_| ()).await.state, payments(&world, step)), (retried, paid), "{step}");
        }
        let open: Vec<_> = authority.open_receipts().await.unwrap().into_iter().map(|receipt| receipt.key).collect();
        assert_eq!(open, ["claimed", "paid"]);
        assert!(authority.verify(None).await.unwrap().is_intact());
    }

    async fn kills_in_the_middle_of_the_writes_do_no_worse(database) {
        let authority = database.open().await.receipt_lease(LEASE);
        if role().is_some() {
            for key in 0..100_000 {
                pay(&authority, &std::env::temp_dir().join("world"), &key.to_string(), |_| ()).await;
            }
            return;
        }
        let world = database.folder.path().join("world");
        let lines = || fs::read_to_string(&world).unwrap_or_default().lines().count();
        for round in 0..12 {
            let (test, before) = ("governance::receipts::kills_in_the_middle_of_the_writes_do_no_worse::sqlite", lines());
            let mut host = database.helper(test, "host").spawn().unwrap();
            found(async || (lines() > before).then_some(())).await;
            std::thread::sleep(Duration::from_micros(round * 370));
            host.kill().unwrap();
            assert_eq!(host.wait().unwrap().signal(), Some(9));
        }
        for key in (0..lines() + 13).map(|key| key.to_string()) {
            let outcome = (settled(&authority, &key).await, payments(&world, &key));
            assert!(matches!(outcome, (Some(Committed), 1) | (Some(Unknown), 0 | 1) | (None, 0)), "{key}: {outcome:?}");
        }
        assert!(authority.verify(None).await.unwrap().is_intact());
    }

    async fn a_key_gives_its_first_receipt_to_any_run_of_its_tenant(database) {
        let authority = database.open().await;
        let ends = [Completion::Committed(json!(1)), Completion::Failed(json!(1)), Completion::Unknown(json!(1))];
        for (completion, state) in ends.into_iter().zip([Committed, Failed, Unknown]) {
            let [first, replay] = [(); 2].map(|()| authority.gate().run_id(bundle::RunId::generate()));
            let key = state.to_string();
            let receipt = authority.perform(&first, &key, tool("pay"), async || completion).await.unwrap();
            assert_eq!((receipt.state, &receipt.detail), (state, &json!(1)));
            assert_eq!(authority.perform(&replay, &key, tool("pay"), async || panic!("again")).await.unwrap(), receipt);
            let reused = authority.perform(&first, &key, Action::tool("pay", json!({"more": 1})), async || panic!("other"));
            assert!(matches!(reused.await, Err(GovernanceError::KeyReused { .. })));
            assert_eq!(authority.tenant("other").unwrap().receipt(&key).await.unwrap(), None);
        }
        let states = events(&authority).await.into_iter().filter_map(|event| match event {
            AuditEvent::Receipt { state, .. } => Some(state),
            _ => None,
        });
        assert_eq!(states.collect::<Vec<_>>(), [Pending, Committed, Pending, Failed, Pending, Unknown]);
    }

    async fn of_hosts_that_race_for_one_key_one_performs(database) {
        let (hosts, performed) = ([database.open().await, database.open().await], AtomicU32::new(0));
        let work = async || Completion::Committed(performed.fetch_add(1, Ordering::Relaxed).into());
        let perform = async |at: usize| {
            let host = &hosts[at % 2];
            host.perform(&host.gate(), &(at / 4).to_string(), tool("pay"), work).await
        };
        futures::future::try_join_all((0..40).map(perform)).await.unwrap();
        assert_eq!(performed.into_inner(), 10);
    }

    async fn a_denied_action_is_not_performed_and_leaves_its_key_unused(database) {
        let authority = database.open().await;
        let gate = authority.gate();
        let refused = async |name| {
            let result = authority.perform(&gate, "key", tool(name), async || panic!("performed")).await;
            assert!(matches!(result, Err(GovernanceError::Denied(_))), "{result:?}");
        };
        refused("never").await;
        tokio::join!(refused("ask"), async { authority.deny(&next_request(&authority).await.id, "").await.unwrap() });
        authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
        refused("plain").await;
        assert_eq!(authority.receipt("key").await.unwrap(), None);
    }

    async fn long_work_renews_its_lease_and_abandoned_work_waits_to_be_resolved(database) {
        let authority = database.open().await.receipt_lease(LEASE);
        let gate = authority.gate();
        let renewed = async {
            let first = found(async || authority.receipt("key").await.unwrap()).await.lease_ends_at;
            found(async || authority.receipt("key").await.unwrap().filter(|now| now.lease_ends_at > first)).await
        };
        tokio::select! {
            ended = authority.perform(&gate, "key", tool("pay"), std::future::pending) => panic!("{ended:?}"),
            _ = renewed => {}
        }
        assert_eq!(settled(&authority, "key").await, Some(Unknown));
        assert_eq!(authority.resolve("key", Completion::Failed(json!("not in the ledger"))).await.unwrap().state, Failed);
        assert!(matches!(authority.resolve("key", Completion::Committed(json!(1))).await, Err(GovernanceError::AlreadyDecided { .. })));
        assert!(matches!(authority.resolve("unused", Completion::Failed(json!(1))).await, Err(GovernanceError::NotFound { .. })));
    }

    async fn a_gate_without_a_governor_is_no_way_round_the_authoritys_rules(database) {
        let (authority, gate) = (database.open().await, Gate::default());
        let result = authority.perform(&gate, "key", tool("never"), async || panic!("performed")).await;
        assert!(matches!(result, Err(GovernanceError::Denied(_))), "{result:?}");
        assert!(matches!(events(&authority).await[..], [AuditEvent::Decision { .. }]));
    }

    async fn a_trip_between_the_decision_and_the_claim_stops_the_action_on_the_record(database) {
        let authority = database.open().await;
        // Its own tenant is not tripped, so it allows the action as one would have just before the trip.
        let gate = authority.tenant("other").unwrap().gate();
        authority.trip(TripScope::Tenant, TripMode::End, "").await.unwrap();
        let result = authority.perform(&gate, "key", tool("pay"), async || panic!("performed")).await;
        assert!(matches!(result, Err(GovernanceError::Denied(_))), "{result:?}");
        let last = events(&authority).await.pop().unwrap();
        assert!(matches!(last, AuditEvent::Decision { decision, .. } if decision.cause == Cause::Stopped));
    }
}
