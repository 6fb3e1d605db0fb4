//! Comparing what follows a step with what did in the original.

use std::sync::Arc;

use bundle::{exchange::Api, harness::is_side_prompt, transcript::Message};

use super::Progress;
use crate::{
    api::shape::portable,
    replay::{Prefix, Said, comparison::Seen, handle::Settings, original::Step, volatile::Reading},
};

#[derive(Clone)]
pub(in crate::replay) enum Finding {
    Equal,
    EqualNormalized,
    Unrecorded,
    Differs {
        recorded: Seen,
        fresh: Seen,
    },
    /// They differ, as they also might without a divergence.
    Inconclusive {
        recorded: Seen,
        fresh: Seen,
    },
}

impl Progress {
    /// Compares two observations, first as they came, and then without what differs on every run.
    fn compare(&mut self, recorded: Seen, fresh: Seen, reading: Reading, settings: &Settings) -> Finding {
        if recorded.equals(&fresh) {
            // An id that is given out again, and alike in both, no longer stands for another.
            if !self.renamed.is_empty() {
                recorded.beside(&fresh).for_each(|(recorded, fresh)| self.renamed.learn(reading, recorded, fresh));
            }
            return Finding::Equal;
        }
        recorded.beside(&fresh).for_each(|(recorded, fresh)| self.renamed.learn(reading, recorded, fresh));
        let steady = |text: &str| {
            let own = settings.normalize.as_ref().map(|normalize| normalize(text));
            reading.blank(own.as_deref().unwrap_or(text))
        };
        let (recorded, fresh) = (recorded.map(|text| steady(&self.renamed.text(text))), fresh.map(steady));
        let is_same = recorded.equals_by(&fresh, |recorded, fresh| reading.is_same(recorded, fresh));
        if is_same { Finding::EqualNormalized } else { Finding::Differs { recorded, fresh } }
    }

    /// Compares what followed a step with what did in the original. A difference is never taken back.
    pub(in crate::replay) fn observe(
        &mut self,
        (prefix, settings): (&Prefix, &Settings),
        index: usize,
        recorded: Option<&[Arc<Message>]>,
        fresh: &[Arc<Message>],
    ) {
        if self.marks[index].skipped || matches!(self.marks[index].finding, Some(Finding::Differs { .. })) {
            return;
        }
        let step = &prefix.steps()[index];
        let cut = prefix.cut_calls(step);
        let original = recorded.unwrap_or_default();
        let seen = |said: &[Arc<Message>]| Seen::of(&step.reply, said, &cut).without_instructions_of(original);
        let words = |said: &[Arc<Message>]| {
            seen(&said.iter().map(|said| portable(Message::clone(said), None, Api::Chat).into()).collect::<Said>())
        };
        let recorded =
            recorded.map(seen).filter(|recorded| !(recorded.is_empty() && step.has_calls() && cut.is_empty()));
        let user_agent = step.call.as_ref().and_then(|call| call.exchange.user_agent.as_deref());
        let reading = Reading::of(&step.reply, user_agent, self.has_committed);
        self.has_committed = reading.has_committed;
        let finding = match recorded.map(|recorded| self.compare(recorded, seen(fresh), reading, settings)) {
            None => Finding::Unrecorded,
            // A trajectory has its images in a shape of its own, often as a path.
            Some(Finding::Differs { recorded, fresh: seen })
                if step.call.is_none() && words(original).equals(&words(fresh)) =>
            {
                Finding::Inconclusive { recorded, fresh: seen }
            }
            Some(finding) => finding,
        };
        if matches!(finding, Finding::Differs { .. }) {
            self.divergence.get_or_insert(index);
        }
        self.update(prefix, index, |mark| mark.finding = Some(finding));
    }

    /// Compares the prompt for step `index`, if that is where the original got its task. Other conversations open
    /// with what the harness or the model wrote.
    pub(super) fn observe_task(
        &mut self,
        (prefix, settings): (&Prefix, &Settings),
        index: usize,
        fresh: &[Arc<Message>],
        offers_tools: bool,
    ) {
        let record = &prefix.record;
        let is_side_call = |said: &[Arc<Message>]| said.last().is_some_and(|said| is_side_prompt(&said.plain_text()));
        let roots = || record.roots.iter().copied().filter(|&root| !is_side_call(&record.steps[root].request.fresh));
        let has_tools = |step: &Step| step.has_calls() || step.call.as_ref().is_some_and(|call| call.offered_tools);
        let first = roots().find(|&root| has_tools(&record.steps[root])).or_else(|| roots().next());
        let Some(step) = prefix.steps().get(index).filter(|_| first == Some(index) && !is_side_call(fresh)) else {
            return;
        };
        // A log holds its prompts in another shape than they were sent in.
        if step.call.as_ref().is_none_or(|call| call.offered_tools && !offers_tools) {
            return;
        }
        let finding =
            self.compare(Seen::of_task(&step.request.fresh), Seen::of_task(fresh), Reading::of_prompt(), settings);
        let changed = Some(finding).filter(|finding| matches!(finding, Finding::Differs { .. }));
        if changed.is_some() {
            self.divergence.get_or_insert(index);
        } else if self.marks[index].changed_task.is_some() {
            // A call that the record lacks had taken the step.
            self.divergence.take_if(|step| *step == index);
        }
        self.marks[index].changed_task = changed;
    }

    /// Compares the prompt for step `next`, if it stands for the observation of the step before.
    pub(super) fn observe_restated(
        &mut self,
        (prefix, settings): (&Prefix, &Settings),
        next: usize,
        fresh: &[Arc<Message>],
    ) {
        let is_restated = |&index: &usize| prefix.steps().get(index).is_some_and(|step| step.restated.is_some());
        let Some(index) = next.checked_sub(1).filter(is_restated) else { return };
        let recorded = Seen::of_prompt(&prefix.record.steps[next].request.fresh);
        let finding = match self.compare(recorded, Seen::of_prompt(fresh), Reading::default(), settings) {
            _ if matches!(self.marks[index].finding, Some(Finding::Inconclusive { .. })) => return,
            Finding::Differs { recorded, fresh } => Finding::Inconclusive { recorded, fresh },
            equal => equal,
        };
        self.update(prefix, index, |mark| mark.finding = Some(finding));
    }
}
