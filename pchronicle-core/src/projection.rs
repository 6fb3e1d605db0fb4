//! From one Run's canonical events to its runs and steps.
//!
//! Each Attempt gives one run for its main conversation, which carries the outcome, the reward and
//! the Evidence, and one more for each other conversation that passed through the Gateway.
//! The Run's `task_id` goes to its main run, and so does its metadata, as `metadata` in `extra`.
//! `docs/events.md` has the rules.
//!
//! ```
//! use pchronicle_core::bundle::{self, AttemptId, Event, Identity, RunId, lifecycle, transcript::{Message, Role}};
//!
//! let (run, attempt) = (RunId::generate(), AttemptId::generate());
//! let step = lifecycle::Step::from(Message::text(Role::Assistant, "Hello."));
//! let events = [
//!     Event::new(run, attempt, 1, &Identity::new().task("Say hello"))?,
//!     Event::new(run, attempt, 2, &step)?,
//! ];
//! let projection = pchronicle_core::projection::project(&events);
//! assert_eq!(projection.trajectories[0].steps[0].message.text, "Hello.");
//! # Ok::<(), bundle::Error>(())
//! ```

mod attempt;
mod conversation;
mod fingerprint;
mod harness;
mod steps;
#[cfg(test)]
mod tests;
mod turns;

use std::{borrow::Borrow, collections::BTreeMap};

use bundle::{AttemptId, Event};

use crate::model::{Link, Relation, Target, Trajectory};
use attempt::Attempt;

/// What a Run's events say.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Projection {
    /// The runs, summarized, each at the position that is its index. The first is the first Attempt's main one.
    pub trajectories: Vec<Trajectory>,
    /// The events that could be used in part only, or not at all.
    pub problems: Vec<Problem>,
}

/// Something wrong with one event. The others are projected without it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("event {seq} of Attempt {attempt_id}: {message}")]
#[non_exhaustive]
pub struct Problem {
    /// The event's Attempt.
    pub attempt_id: AttemptId,
    /// The event's place in that Attempt's journal.
    pub seq: u64,
    /// What is wrong.
    pub message: String,
}

/// Projects the events of one Run, finished or not.
///
/// Their order does not matter, and repeats, events that are not canonical and unknown kinds are passed over.
pub fn project(events: impl IntoIterator<Item = impl Borrow<Event>>) -> Projection {
    let mut attempts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for event in events.into_iter().filter(|event| event.borrow().is_canonical()) {
        let Event { run_id, attempt_id, seq, .. } = *event.borrow();
        attempts.entry((run_id, attempt_id)).or_default().entry(seq).or_insert(event);
    }
    let mut projection = Projection::default();
    let mut mains = BTreeMap::new();
    for ((run_id, attempt_id), events) in attempts {
        let mut attempt = Attempt::new(run_id, attempt_id);
        for (seq, event) in events {
            if let Err(cause) = attempt.add(event.borrow()) {
                projection.problems.push(Problem { attempt_id, seq, message: cause.to_string() });
            }
        }
        let main = projection.trajectories.len();
        let retried = attempt.retry_of().and_then(|earlier| mains.get(&earlier)).copied();
        attempt.finish(&mut projection);
        if let Some(earlier) = retried {
            let link = Link::new(Target::Index(earlier), Relation::Continuation);
            projection.trajectories[main].run.links.parent = Some(link);
        }
        mains.insert(attempt_id, main);
    }
    projection
}
