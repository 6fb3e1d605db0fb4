//! Comparing what follows a step with what did in the original.

use std::sync::Arc;

use bundle::{exchange::Api, transcript::Message};

use super::Progress;
use crate::{
    api::shape::portable,
    replay::{Prefix, Said, comparison::Seen, handle::Settings, volatile::Reading},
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
        let reading = Reading::of(&step.reply, user_agent);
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
