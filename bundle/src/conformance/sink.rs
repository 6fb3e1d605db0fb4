//! The checks that every [`EventSink`] must pass.

use crate::{
    AttemptId, Event, EventSink, Identity, Outcome, Result, RunId,
    lifecycle::{Finished, Step},
    transcript::{Message, Role},
};

/// Checks a sink with two new Runs. `stored` gives the events that the sink holds of a Run, in any order.
///
/// The sink must keep events unchanged, tell Attempts apart, and hold each event once, however the batches overlap.
///
/// # Panics
/// With the reason, if the sink does not conform.
pub async fn event_sink(sink: &dyn EventSink, stored: impl AsyncFn(RunId) -> Vec<Event>) {
    let name = sink.name();
    assert!(!name.is_empty(), "a sink must have a name");
    let [first, second] = [sample(), sample()].map(|events| events.expect("the sample events are made"));
    let deliveries = [
        (&first, 0..2, "a first batch"),
        (&second, 0..3, "another Attempt with the same numbers"),
        (&first, 0..2, "the same batch again"),
        (&first, 1..3, "a batch that overlaps an earlier one"),
        (&second, 0..3, "a repeat after the Attempt's end"),
    ];
    for (events, batch, case) in deliveries {
        let rejected = sink.append(&events[batch.clone()]).await;
        let rejected = rejected.unwrap_or_else(|cause| panic!("{case} must be taken: {cause}"));
        assert!(rejected.is_empty(), "{case} must not be rejected: {rejected:?}");
        let mut held = stored(events[0].run_id).await;
        held.sort_by_key(|event| event.seq);
        assert_eq!(held, events[..batch.end], "after {case}, the sink must hold each event once and unchanged");
    }
    assert_eq!(sink.name(), name, "a sink's name must not change");
}

/// The canonical events of one Attempt, with the gaps that other events leave.
fn sample() -> Result<[Event; 3]> {
    let (run_id, attempt_id) = (RunId::generate(), AttemptId::generate());
    Ok([
        Event::new(run_id, attempt_id, 1, &Identity::new().task("Conform"))?,
        Event::new(run_id, attempt_id, 4, &Step::from(Message::text(Role::User, "Zeile 1\n\"zwei\" \u{0} 三")))?,
        Event::new(run_id, attempt_id, 9, &Finished::new(Outcome::Succeeded, true))?,
    ])
}
