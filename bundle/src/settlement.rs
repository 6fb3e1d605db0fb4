//! What became of staged file Effects. It changes after the seal, so it lies beside the record.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bundle, Effect, EffectState, Result};

const LEDGER: &str = "state/effects.json";

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    settlements: u64,
    targets: BTreeMap<String, EffectState>,
}

impl Bundle {
    /// Every Effect, in the order of recording, with each file change in its present state.
    pub fn effects(&self) -> Result<Vec<Effect>> {
        let ledger: Ledger = self.layout.load(LEDGER)?.unwrap_or_default();
        let mut effects: Vec<Effect> = self.records()?;
        for effect in effects.iter_mut().filter(|effect| effect.state == EffectState::Staged) {
            effect.state = ledger.targets.get(&effect.target).copied().unwrap_or(EffectState::Staged);
        }
        Ok(effects)
    }

    /// How often Effects were [settled](Self::settle). Of two copies of a Bundle, it tells the later one.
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
