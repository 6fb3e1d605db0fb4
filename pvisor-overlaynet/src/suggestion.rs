//! The policy that a finished Run needed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use bundle::{Bundle, Effect, EffectState};

use crate::{
    Host, NetworkPolicy, NetworkRule, Result,
    ledger::{INBOUND, OUTBOUND},
};

/// The smallest policy that would have served a Run: the hosts and ports that it reached and no
/// others, in as few rules as that takes. It prints as one line a rule.
///
/// Run a task once under a wide policy such as `*`, and keep what it needed:
///
/// ```
/// # fn keep(bundle: &pvisor_overlaynet::bundle::Bundle) -> pvisor_overlaynet::Result<()> {
/// use pvisor_overlaynet::{OverlayNet, Suggestion};
///
/// let suggestion = Suggestion::from_bundle(bundle)?;
/// print!("{suggestion}");
/// let next_time = OverlayNet::new(suggestion.policy().clone());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Suggestion {
    policy: NetworkPolicy,
    pins: BTreeSet<(Host, IpAddr)>,
    refused: Vec<NetworkRule>,
}

type Ports = BTreeMap<Host, BTreeSet<u16>>;

impl Suggestion {
    /// The suggestion for a finished Attempt.
    pub fn from_bundle(bundle: &Bundle) -> Result<Self> {
        Self::from_effects(&bundle.records::<Effect>()?)
    }

    /// The suggestion for any Effects, such as those of several Runs.
    pub fn from_effects<'a>(effects: impl IntoIterator<Item = &'a Effect>) -> Result<Self> {
        let (mut policy, mut pins) = (NetworkPolicy::deny_all(), BTreeSet::new());
        let (mut reached, mut refused, mut dialled) = (Ports::new(), Ports::new(), BTreeSet::new());
        for effect in effects {
            let Some(connection) = &effect.connection else { continue };
            let Some(port) = connection.port.filter(|port| *port != 0) else { continue };
            match (effect.action.as_str(), effect.state) {
                (INBOUND, EffectState::Performed) => policy = policy.expose(port, 0)?,
                (OUTBOUND, EffectState::Performed) if connection.rule.starts_with("forward ") => {
                    policy = policy.forward(port)?
                }
                (OUTBOUND, EffectState::Performed) => {
                    let address =
                        effect.detail.get("address").and_then(|address| address.as_str()?.parse::<IpAddr>().ok());
                    let mut host: Host = connection.host.parse()?;
                    // The client of one loopback address may have been served at the other.
                    if let Some(address) = host.address().and(address) {
                        host = address.into();
                    }
                    let pinned = effect.detail.contains_key("pinned");
                    dialled.extend(address.map(|address| (host.clone(), address, port, pinned)));
                    reached.entry(host).or_default().insert(port);
                }
                // What a client asked for need not be a name that a rule could allow.
                (OUTBOUND, EffectState::Denied) => {
                    if let Ok(host) = connection.host.parse() {
                        refused.entry(host).or_default().insert(port);
                    }
                }
                _ => {}
            }
        }
        policy = rules(&reached).try_fold(policy, NetworkPolicy::allow)?;
        for (host, address, port, pinned) in dialled {
            if host.name().is_some_and(|name| name != "localhost")
                && (pinned || !policy.decide_answer(&host, address, port).is_allowed())
                && !pins.contains(&(host.clone(), address))
            {
                policy = policy.resolve(host.to_string(), address)?;
                pins.insert((host, address));
            }
        }
        refused.iter_mut().for_each(|(host, ports)| ports.retain(|port| !policy.decide(host, *port).is_allowed()));
        let refused = rules(&refused).map(|rule| rule.parse()).collect::<Result<_, _>>()?;
        Ok(Self { policy, pins, refused })
    }

    /// Allows what the Run reached. A name that was pinned, or led to an address that is not public, is pinned.
    pub fn policy(&self) -> &NetworkPolicy {
        &self.policy
    }

    /// What the Run asked for and never got. Whether it should have is for a person to say.
    pub fn refused(&self) -> &[NetworkRule] {
        &self.refused
    }
}

/// One rule for each run of adjacent ports.
fn rules(hosts: &Ports) -> impl Iterator<Item = String> {
    hosts.iter().flat_map(|(host, ports)| {
        let ports = Vec::from_iter(ports.iter().copied());
        let runs = ports.chunk_by(|port, next| port + 1 == *next);
        Vec::from_iter(runs.map(|run| format!("{}-{}", host.with_port(run[0]), run[run.len() - 1])))
    })
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.policy.allowed().iter().try_for_each(|rule| writeln!(f, "allow {rule}"))?;
        self.pins.iter().try_for_each(|(name, address)| writeln!(f, "resolve {name}={address}"))?;
        self.policy.forwarded().try_for_each(|port| writeln!(f, "forward {port}"))?;
        self.policy.exposed().try_for_each(|port| writeln!(f, "expose {}", port.inside_port()))?;
        self.refused.iter().try_for_each(|rule| writeln!(f, "# refused: {rule}"))
    }
}
