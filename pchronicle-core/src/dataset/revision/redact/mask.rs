//! Hides credentials in what a report shows, with no Revision made.

use super::Redactor;
use super::text::{Placeholders, Rules};
use crate::dataset::error::Result;
use crate::model::Trajectory;

/// Replaces keys, tokens and passwords with their kind, such as `[key]`. Addresses and paths stay.
pub(crate) struct Mask {
    rules: Rules,
    seen: Placeholders,
}

impl Mask {
    /// With `shows_secrets`, it leaves all text as it is.
    pub(crate) fn new(shows_secrets: bool) -> Self {
        let (mut rules, mut seen) = (Rules::default(), Placeholders::default());
        (rules.has_secrets, seen.is_mask) = (!shows_secrets, true);
        Self { rules, seen }
    }

    pub(crate) fn text(&mut self, text: &mut String) {
        Redactor::new(&self.rules, &mut self.seen).text(text);
    }

    pub(crate) fn masked(&mut self, text: &str) -> String {
        self.rules.replace(None, text, &mut self.seen).into_owned()
    }

    /// Masks a call's arguments and its result, with what one gives away hidden in the other too.
    pub(crate) fn call(&self, arguments: &mut String, result: &mut String) -> Result<()> {
        let mut mask = Self::new(!self.rules.has_secrets);
        let name = super::files::prints_secret(arguments).then_some(super::files::PRINTED);
        mask.text(arguments);
        *result = mask.rules.replace(name, result, &mut mask.seen).into_owned();
        if let Some(known) = mask.learn()? {
            [arguments, result].into_iter().for_each(|text| Redactor::new(&known, &mut mask.seen).text(text));
        }
        Ok(())
    }

    /// Masks runs. A value that one place gives away is hidden in the others, and in all later text.
    pub(crate) fn runs(&mut self, mut runs: Vec<&mut Trajectory>) -> Result<()> {
        if self.rules.has_secrets {
            runs.iter_mut().for_each(|run| Redactor::new(&self.rules, &mut self.seen).trajectory(run));
        }
        if let Some(known) = self.learn()? {
            runs.iter_mut().for_each(|run| Redactor::new(&known, &mut self.seen).trajectory(run));
        }
        Ok(())
    }

    /// Rules for the values seen so far and for nothing else, if there are any.
    fn learn(&mut self) -> Result<Option<Rules>> {
        if self.seen.given == 0 {
            return Ok(None);
        }
        let mut known = Rules::default();
        known.learn(&self.seen)?;
        self.rules.learn(&self.seen).map(|()| Some(known))
    }
}
