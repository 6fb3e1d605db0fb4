//! The stored breaker. What it does to a live Run is in `oversight`.

use std::time::Duration;

use bundle::{AttemptId, RunId};
use pvisor_core::governance::{
    Answer, Cause, GovernanceError, Pulse, RunState, TripMode, TripScope, Tripwire, authority::Authority,
};

use super::{policy, request, tool};

fn pulse() -> Pulse {
    Pulse::new(RunId::generate(), AttemptId::generate())
}

async fn spend(authority: &Authority, pulse: &mut Pulse, tokens: u64, cost_usd: f64) -> Option<TripMode> {
    (pulse.tokens, pulse.cost_usd) = (pulse.tokens + tokens, pulse.cost_usd + cost_usd);
    authority.pulse(pulse).await.unwrap().map(|trip| trip.mode)
}

async fn denial(authority: &Authority, run: RunId, name: &str) -> Option<Cause> {
    authority.gate().run_id(run).check(tool(name)).await.err().map(|denial| denial.cause())
}

on_both_stores! {
    async fn a_trip_covers_a_run_a_tenant_or_everyone_and_survives_a_restart(database) {
        let (run, other_run) = (RunId::generate(), RunId::generate());
        for (scope, expected) in [
            (TripScope::Run(run), [true, false, false]),
            (TripScope::Tenant, [true, true, false]),
            (TripScope::Everyone, [true, true, true]),
        ] {
            database.open().await.trip(scope, TripMode::End, "drill").await.unwrap();
            let restarted = database.open().await;
            let stranger = restarted.tenant("other").unwrap();
            let causes =
                [denial(&restarted, run, "a").await, denial(&restarted, other_run, "a").await, denial(&stranger, run, "a").await];
            assert_eq!(causes, expected.map(|stopped| stopped.then_some(Cause::Stopped)), "{scope}");
            assert_eq!(stranger.trips().await.unwrap().len(), usize::from(expected[2]));
            assert!(restarted.reset(scope, "").await.unwrap() && !restarted.reset(scope, "").await.unwrap());
            assert_eq!(denial(&restarted, run, "a").await, None);
        }
    }

    async fn an_end_outranks_a_pause_and_a_reset_lifts_one_scope(database) {
        let (authority, run) = (database.open().await, RunId::generate());
        authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
        for (mode, standing) in [(TripMode::Pause, TripMode::Pause), (TripMode::End, TripMode::End), (TripMode::Pause, TripMode::End)] {
            assert_eq!(authority.trip(TripScope::Run(run), mode, "").await.unwrap().mode, standing);
        }
        assert_eq!(denial(&authority, run, "a").await, Some(Cause::Stopped));
        authority.reset(TripScope::Run(run), "").await.unwrap();
        assert_eq!(denial(&authority, run, "a").await, Some(Cause::Paused));
    }

    async fn an_approval_is_of_no_use_under_a_trip_and_is_kept_for_after_it(database) {
        let authority = database.open().await;
        let id = authority.decide(&request("ask")).await.unwrap().approval_id.unwrap();
        authority.approve(&id, "").await.unwrap();
        authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
        assert_eq!(authority.decide(&request("ask")).await.unwrap().answer, Answer::Deny);
        authority.reset(TripScope::Tenant, "").await.unwrap();
        assert_eq!(authority.decide(&request("ask")).await.unwrap().answer, Answer::Allow);
    }

    async fn it_trips_by_itself_on_repeated_denials_and_counts_afresh_after_a_reset(database) {
        let (authority, run) = (database.open().await, RunId::generate());
        let tripwires = policy().tripwire(Tripwire::denials(3)).tripwire(Tripwire::denials(4).mode(TripMode::End));
        authority.set_policy(&tripwires).unwrap();
        for _ in 0..2 {
            for _ in 0..3 {
                assert_eq!(denial(&authority, run, "plain").await, None);
                assert_eq!(denial(&authority, run, "never").await, Some(Cause::Rule));
            }
            assert_eq!(denial(&authority, run, "plain").await, Some(Cause::Paused));
            assert_eq!(denial(&authority, RunId::generate(), "plain").await, None);
            let trip = authority.trips().await.unwrap().remove(0);
            assert_eq!((trip.scope, &*trip.by, &*trip.reason), (TripScope::Run(run), "governor", "it reached 3 denials"));
            authority.reset(trip.scope, "").await.unwrap();
        }
    }

    async fn denials_outside_the_window_do_not_count(database) {
        let (authority, run) = (database.open().await, RunId::generate());
        authority.set_policy(&policy().tripwire(Tripwire::denials(2).within(Duration::from_millis(20)))).unwrap();
        for _ in 0..3 {
            assert_eq!(denial(&authority, run, "never").await, Some(Cause::Rule));
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
        assert!(authority.trips().await.unwrap().is_empty());
    }

    async fn it_trips_by_itself_on_the_spend_of_a_run_or_of_a_tenant(database) {
        let authority = database.open().await;
        let tripwires = [Tripwire::tokens(1000), Tripwire::cost_usd(1.0).whole_tenant().mode(TripMode::End)];
        authority.set_policy(&tripwires.into_iter().fold(policy(), |policy, one| policy.tripwire(one))).unwrap();
        let (mut first, mut other) = (pulse(), pulse());
        assert_eq!(spend(&authority, &mut first, 600, 0.25).await, None);
        assert_eq!(spend(&authority, &mut first, 0, 0.0).await, None, "the same totals count once");
        assert_eq!(spend(&authority, &mut other, 600, 0.25).await, None);
        let mut retry = Pulse::new(first.run_id, AttemptId::generate());
        assert_eq!(spend(&authority, &mut retry, 400, 0.25).await, Some(TripMode::Pause));
        assert_eq!(spend(&authority.tenant("other").unwrap(), &mut pulse(), 0, 0.5).await, None);
        assert_eq!(spend(&authority, &mut other, 0, 0.25).await, Some(TripMode::End));
        assert_eq!(spend(&authority, &mut pulse(), 0, 0.0).await, Some(TripMode::End));
    }

    async fn an_attempt_is_listed_until_it_ends_and_only_its_runner_speaks_for_it(database) {
        let (authority, mut pulse) = (database.open().await, pulse());
        spend(&authority, &mut pulse, 7, 0.0).await;
        let listed = authority.live_runs().await.unwrap().remove(0);
        assert_eq!((listed.run_id, listed.tokens, listed.state), (pulse.run_id, 7, RunState::Running));
        assert!(matches!(authority.actor("another").unwrap().pulse(&pulse).await, Err(GovernanceError::OtherRunner)));
        for state in [RunState::Ended, RunState::Running] {
            pulse.state = state;
            authority.pulse(&pulse).await.unwrap();
            assert!(authority.live_runs().await.unwrap().is_empty(), "a late pulse must not revive it");
        }
    }

    async fn a_delegate_that_leaves_out_its_parents_is_stopped_with_them(database) {
        let (authority, parent, mut delegate) = (database.open().await, RunId::generate(), pulse());
        delegate.parents.push(parent);
        authority.pulse(&delegate).await.unwrap();
        assert_eq!(denial(&authority, delegate.run_id, "plain").await, None);
        authority.trip(TripScope::Run(parent), TripMode::End, "").await.unwrap();
        assert_eq!(denial(&authority, delegate.run_id, "plain").await, Some(Cause::Stopped));
    }

    async fn of_two_tenants_who_trip_everyone_at_once_the_end_stands(database) {
        let (one, other) = (database.open().await, database.open().await.tenant("other").unwrap());
        for _ in 0..50 {
            tokio::try_join!(one.trip(TripScope::Everyone, TripMode::End, ""), other.trip(TripScope::Everyone, TripMode::Pause, "")).unwrap();
            assert_eq!(one.trips().await.unwrap()[0].mode, TripMode::End);
            one.reset(TripScope::Everyone, "").await.unwrap();
        }
    }

    async fn old_usage_shrinks_to_a_few_rows_and_counts_as_before(database) {
        let (authority, mut live) = (database.open().await, pulse());
        for _ in 0..70 {
            spend(&authority, &mut pulse(), 1000, 0.0).await;
        }
        authority.trip(TripScope::Tenant, TripMode::Pause, "").await.unwrap();
        authority.reset(TripScope::Tenant, "").await.unwrap();
        for _ in 0..50 {
            spend(&authority, &mut pulse(), 1, 0.0).await;
            spend(&authority, &mut live, 1, 0.0).await;
        }
        let month = 30 * 86_400_000_000_u64;
        database.tamper(&format!(
            "UPDATE governance_usage SET moment = moment - {month}; UPDATE governance_breakers SET reset = reset - {month};
            UPDATE governance_runs SET seen = seen - {month}"
        )).await;
        assert_eq!(database.rows("governance_usage").await, 170);

        let week = Duration::from_secs(7 * 86_400);
        let tripwires =
            [Tripwire::tokens(10).within(week).whole_tenant(), Tripwire::tokens(55), Tripwire::tokens(106).whole_tenant().mode(TripMode::End)];
        authority.set_policy(&tripwires.into_iter().fold(policy(), |policy, one| policy.tripwire(one))).unwrap();
        for expected in [None, None, None, None, Some(TripMode::Pause), Some(TripMode::End)] {
            // Its pulse is noted under a trip once it has obeyed.
            live.state = RunState::Paused;
            assert_eq!(spend(&authority, &mut live, 1, 0.0).await, expected, "at {} tokens", live.tokens);
        }
        // Six new rows, and three for the old: before the reset, after it, and the live Run's. Midnight can split two.
        assert!((9..=11).contains(&database.rows("governance_usage").await));
    }
}
