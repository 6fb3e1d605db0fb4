//! Who governs a Run: settled before it starts, and handed down to what comes of it.

use std::sync::Arc;

use bundle::{Bundle, Identity, Record, RunId};
use serde::{Deserialize, Serialize};

use super::{Gate, Governor, Oversight, Precedent, Pulse, precedent::Drawn};
use crate::{Error, Result, driver::Context, policy::Policy};

/// Who governs a Run that has yet to start.
#[derive(Clone, Default)]
pub(crate) struct Mandate {
    pub(crate) governor: Option<Arc<dyn Governor>>,
    /// The Run that it comes from had a governor.
    needs_governor: bool,
    /// The Run that it replays had one.
    replays_governed: bool,
    /// The Runs that it descends from, whose trips cover it.
    parents: Vec<RunId>,
    precedent: Option<Arc<Drawn>>,
}

/// The journal's record that an Attempt has a governor.
#[derive(Serialize, Deserialize)]
pub(super) struct Governed {
    pub(super) parents: Vec<RunId>,
}

impl Record for Governed {
    const KIND: &'static str = "governed";
}

/// The policy that a Bundle's Attempt began with, and its mandate. Only the start of the journal is read.
fn recorded(bundle: &Bundle) -> bundle::Result<(Policy, Mandate)> {
    let (mut policy, mut mandate) = (Policy::new(), Mandate::default());
    for event in bundle.events()? {
        let event = event?;
        if event.kind == "attempt.started" {
            break;
        }
        policy = event.record()?.unwrap_or(policy);
        if let Some(Governed { parents }) = event.record()? {
            mandate = Mandate { needs_governor: true, parents, ..Mandate::default() };
        }
    }
    add_parent(&mut mandate.parents, &bundle.manifest().identity);
    Ok((policy, mandate))
}

/// A fork or a replay would otherwise go on with, and apply, the work of a Run that the breaker has stopped.
fn add_parent(parents: &mut Vec<RunId>, identity: &Identity) {
    let parent = identity.parent.as_ref().map(|lineage| lineage.run_id);
    parents.extend(parent.filter(|parent| !parents.contains(parent)));
}

impl Gate {
    /// The gate of a finished Attempt, for what is done in its name later, such as an apply.
    ///
    /// It has the Attempt's rules. If the Attempt had a governor, it denies everything until it is given one.
    /// It fails if the journal cannot be read.
    pub fn from_bundle(bundle: &Bundle) -> Result<Self> {
        let (policy, Mandate { needs_governor, parents, .. }) = recorded(bundle)?;
        Ok(Self { needs_governor, parents, ..Self::new(&policy)?.run_id(bundle.run_id()) })
    }
}

impl Mandate {
    /// Of a fork or a retry of this Attempt.
    pub(crate) fn after(earlier: &Bundle) -> Result<Self> {
        Ok(recorded(earlier)?.1)
    }

    /// Of a Run that the one with this gate delegates to.
    pub(crate) fn delegated(gate: &Gate) -> Self {
        let parents = gate.parents.iter().copied().chain(gate.run_id).collect();
        Self { governor: gate.governor.clone(), parents, precedent: gate.precedent.clone(), ..Self::default() }
    }

    /// Of a replay of the Run that left this precedent.
    pub(crate) fn replaying(precedent: Precedent) -> Self {
        let (replays_governed, parents) = (precedent.was_governed(), precedent.parents.clone());
        Self { replays_governed, parents, precedent: Drawn::new(precedent).map(Arc::new), ..Self::default() }
    }

    /// Notes that it starts from its parent's staged changes, which a plain apply of its own would write unasked.
    pub(crate) fn inherit_stage(&mut self) {
        self.needs_governor |= self.replays_governed;
    }

    /// Compiles the policy's rules, and refuses those that nothing would act on.
    pub(crate) fn oversee(self, policy: &Policy, context: &Context, identity: &Identity) -> Result<Oversight> {
        let recorder = context.recorder();
        let Self { governor, needs_governor, mut parents, precedent, .. } = self;
        add_parent(&mut parents, identity);
        if needs_governor && governor.is_none() {
            return Err(Error::refused("the Run that it comes from had a governor, and it has none", "give it one"));
        }
        if governor.is_none() && !policy.has_rules() {
            // It checks nothing, and is where the Run's external actions are recorded.
            let pulse = Pulse::new(recorder.run_id(), recorder.attempt_id());
            return Ok(Oversight::new(Gate { parents, precedent, ..Gate::default() }.attend(context.clone(), pulse)));
        }
        let mut gate = Gate { parents: parents.clone(), precedent, ..Gate::new(policy)? };
        let tripwires = gate.tripwires();
        if tripwires.iter().any(|tripwire| tripwire.whole_tenant) {
            return Err(Error::refused("a Run's tripwire cannot stop a tenant", "put it into the governor's policy"));
        }
        match governor {
            Some(governor) => {
                recorder.record(&Governed { parents: parents.clone() })?;
                gate = gate.governor(governor);
            }
            None if tripwires.is_empty() => {}
            None => {
                return Err(Error::refused(
                    "its policy has a tripwire, and no governor keeps a breaker",
                    "give it one",
                ));
            }
        }
        let start = |text: &Option<String>| text.as_ref().map(|text| format!("{text:.500}"));
        let (task, agent) = (start(&identity.task), start(&identity.agent));
        let pulse = Pulse { parents, task, agent, tripwires, ..Pulse::new(recorder.run_id(), recorder.attempt_id()) };
        Ok(Oversight::new(gate.attend(context.clone(), pulse)))
    }
}
