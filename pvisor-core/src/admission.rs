//! Composing an Attempt's Evidence, and deciding whether it is enough.

use bundle::{Claim, Dimension, Evidence, Level};

use crate::{Error, Result, driver::Abilities, policy::Policy, view::Env};

/// What the drivers of a Run claim.
#[derive(Default)]
pub(crate) struct DriverClaims {
    pub(crate) network: Option<Claim>,
    pub(crate) model: Option<Claim>,
}

/// Refuses what can be seen to fail before anything is created.
pub(crate) fn check_request(policy: &Policy, parent: Option<&Policy>, abilities: Abilities) -> Result<()> {
    if let Some(widening) = parent.and_then(|parent| policy.wider_than(parent)) {
        return Err(Error::refused(
            format!("a fork, a retry or a delegate can only narrow the policy that it inherits, and {widening}"),
            "start from `Policy::from_bundle` the earlier Bundle, or start a new Run",
        ));
    }
    if policy.require_real_paths && !abilities.real_paths {
        return Err(Error::refused(
            "it requires the workspace's real path and a private /tmp, which this executor cannot give",
            "use the `Namespaces` executor",
        ));
    }
    if let Some(cpus) = policy.limits.cpus.filter(|cpus| !(0.01..1e6).contains(cpus)) {
        return Err(Error::refused(format!("{cpus} is no share of processors"), "give a number from 0.01 up"));
    }
    Ok(())
}

/// Joins what the executor installed with what the drivers did, and notes each opening that the policy made.
pub(crate) fn compose(boundary: &Evidence, drivers: DriverClaims, policy: &Policy, env: &Env) -> Evidence {
    let mut evidence = Evidence::default();
    for (dimension, claim) in boundary.iter() {
        let mut claim = claim.clone();
        claim.notes.extend(notes(dimension, policy, env));
        evidence.add(dimension, claim);
    }
    let open = boundary.level(Dimension::Network) != Some(Level::Enforced);
    if let Some(claim) = drivers.model {
        evidence.add(Dimension::Model, claim);
        if open || policy.network.as_ref().is_some_and(|network| !network.is_closed()) {
            evidence.add(Dimension::Model, way_round_the_gateway());
        }
    }
    if let Some(mut claim) = drivers.network {
        // A driver only adds to a boundary. Where that is open, nothing makes a client use the driver.
        claim.level = claim.level.min(if open { Level::Mediated } else { Level::Enforced });
        evidence.add(Dimension::Network, claim);
    }
    evidence
}

/// What becomes of the claim on model calls once any connection can leave.
pub(crate) fn way_round_the_gateway() -> Claim {
    Claim::new(Level::Mediated, "a model on a host that the network allows would not pass through it")
}

fn notes(dimension: Dimension, policy: &Policy, env: &Env) -> Vec<String> {
    let each = |paths: &std::collections::BTreeSet<std::path::PathBuf>, what: &str| -> Vec<String> {
        paths.iter().map(|path| format!("{} {what}", path.display())).collect()
    };
    match dimension {
        Dimension::FileRead => [each(&policy.read, "is shown"), each(&policy.hide, "is to be hidden")].concat(),
        Dimension::FileWrite => {
            [each(&policy.write_through, "is written through, not staged"), each(&policy.read_only, "is read-only")]
                .concat()
        }
        Dimension::Process => {
            let time = policy.limits.time.map(|most| format!("limit on time of {most:?}: held by the host's timer"));
            let staged =
                policy.limits.staged_bytes.map(|most| format!("limit on a stage of {most} bytes: sampled only"));
            time.into_iter().chain(staged).collect()
        }
        Dimension::Credentials if !env.is_empty() => {
            let names: Vec<_> = env.keys().map(|name| name.to_string_lossy()).collect();
            vec![format!("the host passed in {}", names.join(", "))]
        }
        _ => Vec::new(),
    }
}

/// Refuses Evidence that is weaker than the policy requires.
pub(crate) fn check_evidence(policy: &Policy, evidence: &Evidence) -> Result<()> {
    for (dimension, required) in policy.requirements() {
        let claim = evidence.get(dimension);
        if claim.map_or(Level::Declared, |claim| claim.level) < required {
            let installed = claim.map_or("nothing is installed for it".to_owned(), |claim| {
                let notes: String = claim.notes.iter().map(|note| format!("; {note}")).collect();
                format!("it would be {} ({}{notes})", claim.level, claim.mechanism)
            });
            return Err(Error::refused(
                format!("{dimension} must be {required}, and {installed}"),
                "use an executor and drivers that can hold it, or accept less with `Policy::require`",
            ));
        }
    }
    Ok(())
}
