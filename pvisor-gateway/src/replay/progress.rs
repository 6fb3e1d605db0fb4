//! How far a replay has come, and which step each request is to get.

mod finding;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bundle::transcript::{Message, Role};

use super::{
    Prefix,
    handle::Settings,
    original::Step,
    place::{Place, Places, Print, Wording},
    volatile::Renamed,
};
pub(super) use finding::Finding;

/// How often one step is served again. An agent that asks the same thing for ever is not retrying.
const REPEATS: u32 = 16;
/// The fit of a request that the replay itself sent.
const OWN_REQUEST: u64 = u64::MAX;

/// What a request shows, apart from its history.
#[derive(Default)]
pub(super) struct Signs<'a> {
    pub(super) model: Option<&'a str>,
    pub(super) agent: Option<&'a str>,
    pub(super) continues: Option<&'a str>,
    pub(super) offers_tools: bool,
    pub(super) is_retry: bool,
    pub(super) may_go_live: bool,
}

pub(super) enum Decision {
    Serve(usize),
    /// It lies after the prefix, in the place of this step if the original went on.
    Beyond(Option<usize>),
    /// It has no place in the record.
    Unexpected,
    Diverged(usize),
}

#[derive(Clone, Default)]
pub(super) struct Mark {
    served: Option<Served>,
    pub(super) skipped: bool,
    pub(super) rebuilt: bool,
    pub(super) finding: Option<Finding>,
    /// How the prompt that it answers differs from the original's.
    pub(super) changed_task: Option<Finding>,
}

#[derive(Clone, Copy)]
struct Served {
    /// The request that it was served to, and how well that fitted.
    prompt: Print,
    fit: u64,
    repeats: u32,
    /// How many replies stood in that request's history.
    depth: usize,
    opening: Print,
}

impl Mark {
    pub(super) fn is_served(&self) -> bool {
        self.served.is_some()
    }
}

#[derive(Default)]
pub(super) struct Progress {
    places: Places,
    /// One for each step of the prefix.
    pub(super) marks: Vec<Mark>,
    /// How many of them the agent has yet to get or to finish acting on.
    unsettled: usize,
    /// How many of those can be finished without a live call.
    awaited: usize,
    wordings: HashMap<usize, Wording>,
    pub(super) renamed: Renamed,
    has_committed: bool,
    latest: Option<usize>,
    /// The step that the next request in its place is for, since the replay itself sends that request.
    pub(super) expected: Option<usize>,
    /// The first step that was found to differ.
    pub(super) divergence: Option<usize>,
    /// A call has come after the whole prefix. The network may be open, so nothing that is acted on is served.
    pub(super) is_over: bool,
    pub(super) unexpected_calls: u64,
    pub(super) live_calls: u64,
    pub(super) first_live: Option<(usize, Message)>,
    /// A call has waited in vain for the rest of the prefix.
    pub(super) is_impatient: bool,
    /// The recorded side calls that have been served.
    pub(super) side_calls: HashSet<usize>,
}

impl Progress {
    pub(super) fn new(prefix: &Prefix) -> Self {
        let work = prefix.steps().iter().filter(|step| step.is_acted_on());
        let (unsettled, awaited) = (work.clone().count(), work.count());
        Self { marks: vec![Mark::default(); prefix.length], unsettled, awaited, ..Self::default() }
    }

    /// Whether all the work of the prefix has been done again.
    pub(super) fn is_settled(&self) -> bool {
        self.unsettled == 0
    }

    pub(super) fn has_waited_enough(&self) -> bool {
        self.awaited == 0 || self.is_impatient
    }

    fn update(&mut self, prefix: &Prefix, index: usize, change: impl FnOnce(&mut Mark)) {
        let (step, mark) = (&prefix.steps()[index], &mut self.marks[index]);
        // The last reply of a conversation that is not the one to go on may never be answered.
        let is_answered = step.sequel.is_some() || prefix.last() == Some(index);
        // Calls that stand beside a subagent's may yet run, but only once that subagent has gone live.
        let states = |mark: &Mark| {
            let is_open = step.is_acted_on() && !mark.skipped && !(mark.is_served() && mark.finding.is_some());
            [prefix.hands_over(step), !prefix.cut_calls(step).is_empty()]
                .map(|is_cut| usize::from(is_open && (!mark.is_served() || (is_answered && !is_cut))))
        };
        let before = states(mark);
        change(mark);
        let after = states(mark);
        self.unsettled = self.unsettled + after[0] - before[0];
        self.awaited = self.awaited + after[1] - before[1];
    }

    /// Takes a step as done without serving it.
    pub(super) fn skip(&mut self, prefix: &Prefix, index: usize) {
        let step = &prefix.steps()[index];
        self.update(prefix, index, |mark| mark.skipped = true);
        self.places.add(index, &step.reply, step.landmarks);
        self.places.name(index, step.call.as_ref().and_then(|call| call.exchange.reply_id.as_deref()), None);
        step.parent.inspect(|&parent| self.places.go_on_from(parent));
    }

    /// Once the prefix is over nothing is compared, so a long continuation needs no memory.
    pub(super) fn note_live(&mut self, reply: &Message) {
        if !self.is_over {
            self.places.add_live(reply);
        }
    }

    /// Notes the id under which the client got a step.
    pub(super) fn name(&mut self, index: usize, reply_id: Option<&str>, continues: Option<&str>) {
        self.places.name(index, reply_id, continues);
    }

    pub(super) fn decide(
        &mut self,
        (prefix, settings): (&Prefix, &Settings),
        backwards: impl ExactSizeIterator<Item = Arc<Message>>,
        signs: &Signs<'_>,
    ) -> Decision {
        let (steps, mut place) =
            (&prefix.record.steps, self.places.locate((backwards.len(), backwards), signs.continues));
        let depth = place
            .fresh
            .chunk_by(|one, next| one.role == next.role)
            .filter(|run| run[0].role == Role::Assistant)
            .count();
        let depth =
            depth + place.parent.and_then(|parent| self.marks[parent].served).map_or(0, |served| served.depth + 1);
        self.place_by_depth(steps, &mut place, depth);
        let prompt = Print::of_prompt(&place.fresh);
        let chosen = self.choose(prefix, &place, prompt, signs);
        if let Some(parent) = place.parent {
            self.places.go_on_from(parent);
            // Where requests branch, each is compared with its own.
            let own = chosen.map(|(step, _)| &steps[step].request).or(steps[parent].sequel.as_ref());
            // `re_execute` has compared its own request's observation, before that took the shape of Chat.
            if !self.is_over && chosen.is_none_or(|(_, fit)| fit != OWN_REQUEST) {
                self.observe((prefix, settings), parent, own.map(|own| &own.fresh[..]), &place.fresh);
            }
        } else if let Some((next, fit)) = chosen.filter(|_| !self.is_over) {
            if fit != OWN_REQUEST {
                self.observe_task((prefix, settings), next, &place.fresh, signs.offers_tools);
            }
            self.observe_restated((prefix, settings), next, &place.fresh);
        }
        match (self.divergence.filter(|_| settings.stop_on_divergence), chosen) {
            (Some(step), _) => Decision::Diverged(step),
            (_, Some((index, fit))) if index < prefix.length && !(self.is_over && steps[index].is_acted_on()) => {
                let repeats = self.marks[index].served.map_or(0, |served| served.repeats + 1);
                let opening = place.landmarks.opening;
                self.update(prefix, index, |mark| mark.served = Some(Served { prompt, fit, repeats, depth, opening }));
                self.places.add(index, &steps[index].reply, place.landmarks);
                self.latest = Some(index);
                Decision::Serve(index)
            }
            (_, Some((index, _))) => Decision::Beyond((index >= prefix.length).then_some(index)),
            (_, None) if self.is_over || self.awaited == 0 => {
                // The original ended here, and this agent begins another conversation.
                let overruns = place.parent.is_none() && prefix.length == steps.len() && !signs.may_go_live;
                self.unexpected_calls += u64::from(overruns);
                Decision::Beyond(None)
            }
            (_, None) if place.parent.is_some_and(|parent| steps[parent].children.is_empty()) => Decision::Beyond(None),
            (_, None) => {
                self.unexpected_calls += 1;
                Decision::Unexpected
            }
        }
    }

    /// An agent that rewrites the model's words beyond recognition still has one more reply in each request.
    fn place_by_depth(&self, steps: &[Step], place: &mut Place, depth: usize) {
        let awaits = |&latest: &usize| {
            let precedes = |served: Served| served.depth + 1 == depth && served.opening == place.landmarks.opening;
            let follows = self.marks[latest].served.is_some_and(precedes);
            follows && steps[latest].sequel.is_some() && !self.places.is_continued(latest)
        };
        if let (None, Some(latest)) = (place.parent, self.latest.filter(awaits)) {
            let replies = place.fresh.iter().rposition(|said| said.role == Role::Assistant);
            place.fresh.drain(..replies.map_or(0, |last| last + 1));
            place.parent = Some(latest);
        }
    }

    /// The best of the recorded requests in this place, and how well it fits.
    fn choose(&mut self, prefix: &Prefix, place: &Place, prompt: Print, signs: &Signs<'_>) -> Option<(usize, u64)> {
        let (record, wording) = (&prefix.record, Wording::of(&place.fresh));
        let candidates = place.parent.map_or(&record.roots, |parent| &record.steps[parent].children);
        if let Some(index) = self.expected.take_if(|index| candidates.contains(index)) {
            return Some((index, OWN_REQUEST));
        }
        let ranked = candidates.iter().filter_map(|&index| {
            let (step, mark) = (&record.steps[index], self.marks.get(index));
            if mark.is_some_and(|mark| mark.skipped) {
                return None;
            }
            let recorded = self.wordings.entry(index).or_insert_with(|| Wording::of(&step.request.fresh));
            let fit = wording.likeness(recorded) + bonus(step, signs);
            let served = mark.and_then(|mark| mark.served);
            if let Some(served) = served {
                let is_awaited = step.is_acted_on() && !self.places.is_continued(index);
                // A call that the record lacks, as for a title, may have taken a first step that was not its own.
                let is_rightful = is_awaited && (place.parent.is_some() || fit > served.fit);
                if served.repeats >= REPEATS || !(served.prompt == prompt || is_rightful) {
                    return None;
                }
            }
            // Equal requests get the recorded replies in turn, unless the client says that it retries.
            let order = if served.is_some() { index } else { usize::MAX - index };
            Some(((fit, served.is_some() == signs.is_retry, order), index))
        });
        ranked.max().map(|((fit, ..), index)| (index, fit))
    }
}

/// What else speaks for a step, on the scale of [`Wording::likeness`].
fn bonus(step: &Step, signs: &Signs<'_>) -> u64 {
    let Some(call) = &step.call else {
        return if step.has_calls() && signs.offers_tools { 3_000_000 } else { 0 };
    };
    let agreements = [
        (call.offered_tools == signs.offers_tools, 3_000_000),
        (signs.agent.is_some() && call.exchange.agent.as_deref() == signs.agent, 1_000_000),
        (call.exchange.model.as_deref() == signs.model, 500_000),
    ];
    agreements.into_iter().filter(|(agrees, _)| *agrees).map(|(_, weight)| weight).sum()
}
