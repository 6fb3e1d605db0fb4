//! What an earlier Run did outside, so that its replay does not do it again.

use std::{collections::HashMap, sync::Mutex};

use bundle::{Digest, Event, Record, RunId};
use serde::Deserialize;
use serde_json::Value;

use super::mandate::Governed;

/// The receipts in a Run's journal, for `Run::replay`.
#[derive(Clone, Debug, Default)]
pub struct Precedent {
    was_governed: bool,
    /// The Runs that it descends from.
    pub(super) parents: Vec<RunId>,
    /// The last record of each key, in the order of their first.
    receipts: Vec<Kept>,
    by_key: HashMap<String, usize>,
}

/// A receipt, also where the feature that has its type is off.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(not(feature = "governance"), expect(dead_code))]
pub(super) struct Kept {
    pub(super) key: String,
    digest: Digest,
    #[serde(skip)]
    pub(super) whole: Value,
}

impl Record for Kept {
    const KIND: &'static str = "receipt";
}

#[derive(Deserialize)]
struct Whole(Value);

impl Record for Whole {
    const KIND: &'static str = Kept::KIND;
}

impl Precedent {
    /// Takes in the journal's next event.
    pub fn note(&mut self, event: &Event) -> bundle::Result<()> {
        if let Some(Governed { parents }) = event.record()? {
            (self.was_governed, self.parents) = (true, parents);
        }
        if let Some((kept, Whole(whole))) = event.record::<Kept>()?.zip(event.record()?) {
            let (at, kept) =
                (*self.by_key.entry(kept.key.clone()).or_insert(self.receipts.len()), Kept { whole, ..kept });
            match self.receipts.get_mut(at) {
                Some(earlier) => *earlier = kept,
                None => self.receipts.push(kept),
            }
        }
        Ok(())
    }

    /// Whether the Run had a governor.
    pub fn was_governed(&self) -> bool {
        self.was_governed
    }
}

/// A precedent as one Attempt draws on it.
#[cfg_attr(not(feature = "governance"), expect(dead_code))]
pub(super) struct Drawn {
    precedent: Precedent,
    /// For each receipt, the key under which this Attempt has asked for it.
    asked: Mutex<Vec<Option<String>>>,
}

impl Drawn {
    pub(super) fn new(precedent: Precedent) -> Option<Self> {
        let count = precedent.receipts.len();
        (count > 0).then(|| Self { precedent, asked: vec![None; count].into() })
    }

    /// The key's receipt. A key may hold the Run's id or the time, so an unknown one gets the next receipt of the
    /// same action that no other key has had.
    #[cfg(feature = "governance")]
    pub(super) fn receipt(&self, key: &str, digest: Digest) -> Option<&Kept> {
        let (receipts, mut asked) = (&self.precedent.receipts, super::lock(&self.asked));
        let known = self.precedent.by_key.get(key).copied();
        let known = known.or_else(|| asked.iter().position(|earlier| earlier.as_deref() == Some(key)));
        let at =
            known.or_else(|| (0..receipts.len()).find(|&at| asked[at].is_none() && receipts[at].digest == digest))?;
        asked[at].get_or_insert_with(|| key.to_owned());
        Some(&receipts[at])
    }
}
