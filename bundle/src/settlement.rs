//! What became of staged file Effects. It changes after the seal, so it lies beside the record.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bundle, Dimension, Effect, EffectState, Result};

const LEDGER: &str = "state/effects.json";

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    settlements: u64,
    targets: BTreeMap<String, EffectState>,
}

fn join_external(recorded: Vec<Effect>) -> Vec<Effect> {
    let (mut effects, mut begun) = (Vec::with_capacity(recorded.len()), BTreeMap::new());
    for effect in recorded {
        let is_performed = effect.dimension == Dimension::External && effect.state != EffectState::Denied;
        if let Some(key) = effect.detail.get("key").and_then(|key| key.as_str()).filter(|_| is_performed) {
            if effect.detail.get("ended") == Some(&false.into()) {
                begun.insert(key.to_owned(), effects.len());
            } else if let Some(at) = begun.remove(key) {
                effects[at] = effect;
                continue;
            }
        }
        effects.push(effect);
    }
    effects
}

impl Bundle {
    /// Every Effect, in the order of recording, with each file change in its present state.
    ///
    /// An external action is recorded when it begins, and its end takes the place of that.
    pub fn effects(&self) -> Result<Vec<Effect>> {
        let ledger: Ledger = self.layout.load(LEDGER)?.unwrap_or_default();
        let mut effects = join_external(self.records()?);
        for effect in effects.iter_mut().filter(|effect| effect.state == EffectState::Staged) {
            effect.state = ledger.targets.get(&effect.target).copied().unwrap_or(EffectState::Staged);
        }
        Ok(effects)
    }

    /// How often Effects were [settled](Self::settle). Of two copies of a Bundle, it tells the later one.
    #[doc(hidden)]
    pub fn settlements(&self) -> Result<u64> {
        Ok(self.layout.load::<Ledger>(LEDGER)?.map_or(0, |ledger| ledger.settlements))
    }

    /// Notes the present state of the staged Effects with these targets. This is for the driver that
    /// applies them, which keeps its callers from doing so at once.
    pub fn settle(&self, state: EffectState, targets: impl IntoIterator<Item = String>) -> Result<()> {
        let mut ledger: Ledger = self.layout.load(LEDGER)?.unwrap_or_default();
        ledger.settlements = ledger.settlements.saturating_add(1);
        ledger.targets.extend(targets.into_iter().map(|target| (target, state)));
        self.layout.store(LEDGER, &ledger)
    }
}
