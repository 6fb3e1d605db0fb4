use std::sync::Mutex;

use bundle::{
    BoxError, Bundle, Error, Event, EventSink, Identity, Outcome, Recorder, Rejection, async_trait,
    lifecycle::Step,
    transcript::{Message, Role},
};
use futures::executor::block_on;

use crate::fixture::command;

struct Sink {
    name: &'static str,
    broken: bool,
    taken: Mutex<Vec<u64>>,
}

fn sink(name: &'static str, broken: bool) -> Sink {
    Sink { name, broken, taken: Mutex::default() }
}

#[async_trait]
impl EventSink for Sink {
    fn name(&self) -> String {
        self.name.to_owned()
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        if self.broken {
            return Err("out of order".into());
        }
        let (refused, taken): (Vec<_>, Vec<_>) =
            events.iter().partition(|event| event.payload.get().contains("refuse me"));
        self.taken.lock().unwrap().extend(taken.iter().map(|event| event.seq));
        Ok(refused.iter().map(|event| Rejection::new(event.seq, "unwanted")).collect())
    }
}

#[test]
fn delivery_resumes_and_tells_delivered_pending_and_rejected_apart() {
    let folder = tempfile::tempdir().unwrap();
    let recorder = Recorder::create(folder.path(), Identity::new()).unwrap();
    let step = |text| recorder.record(&Step::from(Message::text(Role::User, text))).unwrap();
    recorder.record(&command(1)).unwrap();
    step("early");
    let early = sink("a", false);
    assert_eq!(block_on(recorder.deliver(&early)).unwrap().delivered, 2);
    assert_eq!(*early.taken.lock().unwrap(), [1, 3]);
    step("refuse me");
    recorder.seal(Outcome::Succeeded).unwrap();

    let bundle = Bundle::open(folder.path()).unwrap();
    assert!(matches!(block_on(bundle.deliver(&sink("a", true))), Err(Error::Sink { .. })));
    assert_eq!(bundle.delivery(&early).unwrap().pending, 2);

    let later = sink("a", false);
    let delivery = block_on(bundle.deliver(&later)).unwrap();
    assert_eq!((delivery.delivered, delivery.pending, delivery.rejected), (3, 0, vec![Rejection::new(4, "unwanted")]));
    assert_eq!(*later.taken.lock().unwrap(), [5]);
    assert_eq!(bundle.delivery(&sink("b", false)).unwrap().pending, 4);
    assert!(bundle.verify().unwrap().is_intact());
}

/// Keeps events in memory. A careless one takes a repeat for a new event.
#[derive(Default)]
struct Memory {
    careless: bool,
    events: Mutex<Vec<Event>>,
}

#[async_trait]
impl EventSink for Memory {
    fn name(&self) -> String {
        "memory".to_owned()
    }

    async fn append(&self, events: &[Event]) -> Result<Vec<Rejection>, BoxError> {
        let mut held = self.events.lock().unwrap();
        let new: Vec<_> = events.iter().filter(|event| self.careless || !held.contains(event)).cloned().collect();
        held.extend(new);
        Ok(Vec::new())
    }
}

fn check(sink: Memory) {
    let stored = async |run_id| sink.events.lock().unwrap().iter().filter(|it| it.run_id == run_id).cloned().collect();
    block_on(bundle::conformance::event_sink(&sink, stored));
}

#[test]
#[should_panic(expected = "after the same batch again")]
fn the_conformance_suite_finds_a_sink_that_stores_a_repeat() {
    check(Memory { careless: true, ..Memory::default() });
}

#[test]
fn the_conformance_suite_passes_a_sink_that_recognizes_repeats() {
    check(Memory::default());
}
