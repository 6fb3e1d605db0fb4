//! Comparing two policies.

use super::{NetworkPolicy, NetworkRule, reserved, rule::Hosts};

impl NetworkPolicy {
    /// Whether nothing at all can leave or enter.
    pub fn is_closed(&self) -> bool {
        self.grants().is_empty() && self.expose.is_empty()
    }

    /// Whether all that this policy lets through, `wider` lets through too, under limits no looser.
    ///
    /// A `true` is always right. A rule that only several of `wider`'s cover together gives `false`.
    pub fn is_within(&self, wider: &Self) -> bool {
        let (own, theirs) = (self.grants(), wider.grants());
        let granted = |rule: &NetworkRule| theirs.iter().any(|wide| grants_all_of(wide, rule));
        let upheld =
            |denial: &NetworkRule| self.denies_all_of(denial) || !own.iter().any(|rule| may_meet(denial, rule));
        let pinned_alike = |name: &String| {
            self.resolve.0.get(name) == wider.resolve.0.get(name)
                || !own.iter().any(|rule| rule.hosts.includes_name(name))
        };
        let exposed = |port: u16| wider.exposed().any(|theirs| theirs.inside_port() == port);
        own.iter().all(granted)
            && wider.deny.iter().all(upheld)
            && self.resolve.0.keys().chain(wider.resolve.0.keys()).all(pinned_alike)
            && self.exposed().all(|own| exposed(own.inside_port()))
            && (self.is_closed() || self.limits.is_within(&wider.limits))
    }

    /// The allow rules and forwards that no deny rule cancels.
    fn grants(&self) -> Vec<NetworkRule> {
        let forwards = self.forwarded().map(NetworkRule::localhost);
        self.allow.iter().cloned().chain(forwards).filter(|rule| !self.denies_all_of(rule)).collect()
    }

    fn denies_all_of(&self, rule: &NetworkRule) -> bool {
        self.deny.iter().any(|denial| denial.contains(rule))
    }
}

fn grants_all_of(wide: &NetworkRule, rule: &NetworkRule) -> bool {
    wide.contains(rule) && (wide.hosts.names_reserved() || !rule.hosts.names_reserved())
}

/// Whether `denial` could stop something that `rule` allows.
fn may_meet(denial: &NetworkRule, rule: &NetworkRule) -> bool {
    use Hosts::{Name, Network, Suffix};
    denial.shares_a_port_with(rule)
        && match (&denial.hosts, &rule.hosts) {
            (Network(_), Network(network)) if reserved::translates(*network) => true,
            (one @ (Name(_) | Suffix(_)), other @ (Name(_) | Suffix(_))) | (one @ Network(_), other @ Network(_)) => {
                one.contains(other) || other.contains(one)
            }
            // A name can resolve to any address, and a client of an address can ask for any name.
            _ => true,
        }
}
