//! Composing an Attempt's Evidence, and deciding whether it is enough.

use bundle::{Claim, Dimension, Evidence, Level};

use crate::{
    Error, Result,
    driver::{Abilities, Ability},
    executor::Plan,
    policy::{NetworkPolicy, Policy},
    view::Env,
};

/// What one driver of a Run claims.
pub(crate) struct DriverClaims {
    pub(crate) driver: String,
    /// The dimension that its slot in the Run serves.
    pub(crate) serves: Option<Dimension>,
    pub(crate) claims: Evidence,
}

fn check_narrower(policy: &Policy, parent: Option<&Policy>) -> Result<()> {
    parent.and_then(|parent| policy.wider_than(parent)).map_or(Ok(()), |widening| {
        Err(Error::refused(
            format!("a fork, a retry or a delegate can only narrow the policy that it inherits, and {widening}"),
            "add to that policy with `Run::narrow`, or start a new Run",
        ))
    })
}

/// Refuses a replay that drops one of its original's restrictions. What it opens is the host's choice.
pub(crate) fn check_replay(policy: &Policy, restrictions: &Policy) -> Result<()> {
    policy.clone().restrictions().wider_than(restrictions).map_or(Ok(()), |widening| {
        Err(Error::refused(
            format!("a replay that starts from its original's changes keeps its restrictions, and {widening}"),
            "add to its policy with `Run::narrow`",
        ))
    })
}

/// Puts the network driver's policy in place of the one that `policy` states, and returns the driver's ceiling.
pub(crate) fn settle_network(
    policy: &mut Policy,
    parent: Option<&Policy>,
    real: Option<NetworkPolicy>,
) -> Result<Option<NetworkPolicy>> {
    check_narrower(policy, parent)?;
    let stated = policy.get_network_ceiling().cloned();
    (policy.network, policy.network_ceiling) = (real, None);
    check_narrower(policy, parent)?;
    if let (Some(stated), Some(real)) = (&stated, &policy.network)
        && real != stated
        && !real.is_within(stated)
    {
        return Err(Error::refused(
            "its network driver reaches further than the network that its policy states",
            "build the driver from `Policy::get_network`",
        ));
    }
    let inherited = parent.and_then(Policy::get_network_ceiling);
    if policy.network.is_none()
        && stated.as_ref().is_some_and(|stated| !stated.is_closed() && Some(stated) != inherited)
    {
        return Err(Error::refused(
            "its policy states a network, and it has no network driver",
            "give it one, built from `Policy::get_network`",
        ));
    }
    let inherited = parent.map(|_| inherited.cloned().unwrap_or_else(NetworkPolicy::deny_all));
    // To open the network would take the Attempt below what it requires.
    let stays_closed = policy.requirements().get(&Dimension::Model) == Some(&Level::Enforced);
    let ceiling =
        stated.or(inherited).or_else(|| policy.network.clone().filter(|real| stays_closed && real.is_closed()));
    if policy.network.is_some() && policy.network != ceiling {
        policy.network_ceiling.clone_from(&ceiling);
    }
    Ok(ceiling)
}

fn check_ability(abilities: &Abilities, needed: Ability) -> Result<()> {
    if abilities.has(needed) {
        return Ok(());
    }
    Err(Error::refused(
        format!("it needs {needed}, which this executor does not declare"),
        format!("use one with `Ability::{needed:?}`, such as `Namespaces`"),
    ))
}

/// Refuses a plan with a part that the executor might overlook.
pub(crate) fn check_plan(plan: &Plan, abilities: &Abilities) -> Result<()> {
    plan.needs().iter().try_for_each(|needed| check_ability(abilities, needed))
}

/// Refuses what can be seen to fail before anything is created.
pub(crate) fn check_request(policy: &Policy, abilities: &Abilities) -> Result<()> {
    if policy.require_real_paths {
        check_ability(abilities, Ability::RealPaths)?;
    }
    if let Some(cpus) = policy.limits.cpus.filter(|cpus| !(0.01..1e6).contains(cpus)) {
        return Err(Error::refused(format!("{cpus} is no share of processors"), "give a number from 0.01 up"));
    }
    Ok(())
}

/// Joins what the executor installed with what the drivers did, and notes each opening that the policy made.
pub(crate) fn compose(
    boundary: &Evidence,
    drivers: &[DriverClaims],
    policy: &Policy,
    ceiling: Option<&NetworkPolicy>,
    env: &Env,
) -> Result<Evidence> {
    let mut evidence = Evidence::default();
    for (dimension, claim) in boundary.iter() {
        let mut claim = claim.clone();
        claim.notes.extend(notes(dimension, policy, env));
        evidence.add(dimension, claim);
    }
    let open = boundary.level(Dimension::Network) != Some(Level::Enforced);
    let mut has_route = open || policy.network.as_ref().is_some_and(|network| !network.is_closed());
    // It counts from the start, since a record that lowered the claim later could be lost in a crash.
    let can_open = policy.network.is_some() && ceiling.is_none_or(|ceiling| !ceiling.is_closed());
    for DriverClaims { driver, serves, claims } in drivers {
        if let Some(dimension) = serves.filter(|dimension| claims.get(*dimension).is_none()) {
            let cause = format!("its {driver} driver makes no claim on {dimension}");
            return Err(Error::refused(cause, "make one with `Attached::claim`"));
        }
        for (dimension, claim) in claims.iter() {
            let mut claim = claim.clone();
            if *serves != Some(dimension) {
                if evidence.get(dimension).is_none() {
                    let cause = format!("its {driver} driver claims {dimension}, for which nothing is installed");
                    return Err(Error::refused(cause, "leave that claim to the driver that serves the dimension"));
                }
                claim.mechanism = format!("{driver}: {}", claim.mechanism);
                has_route |= dimension == Dimension::Network;
            }
            // A driver only adds to a boundary. Where that is open, nothing makes a client use the driver.
            if dimension == Dimension::Network && open {
                claim.level = claim.level.min(Level::Mediated);
            }
            evidence.add(dimension, claim);
        }
    }
    if has_route && evidence.get(Dimension::Model).is_some() {
        evidence.add(Dimension::Model, way_round_the_gateway());
    } else if can_open && evidence.get(Dimension::Model).is_some() {
        let note =
            "the network starts closed and the host can open it; a policy that states a closed one rules that out";
        evidence.add(Dimension::Model, way_round_the_gateway().note(note));
    }
    Ok(evidence)
}

/// What held for two boundaries of one Attempt: the weaker claim on each dimension, and none where either has none.
pub(crate) fn weaker(earlier: &Evidence, later: &Evidence) -> Evidence {
    let mut evidence = Evidence::default();
    for (dimension, claim) in later.iter() {
        if let Some(before) = earlier.get(dimension) {
            evidence.add(dimension, if before.level < claim.level { before } else { claim }.clone());
        }
    }
    evidence
}

/// Adds to what the Evidence says of a dimension, if it says anything, and leaves the level.
pub(crate) fn qualify(evidence: &mut Evidence, dimension: Dimension, words: &str) {
    if let Some(level) = evidence.level(dimension) {
        evidence.add(dimension, Claim::new(level, words));
    }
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
