//! Deciding one destination.

use std::{fmt, net::IpAddr};

use super::{
    Host, NetworkPolicy, NetworkRule, reserved,
    rule::{Hosts, LOCALHOST},
};

/// What a [`NetworkPolicy`] says of a destination, and why. It prints as an Effect's `rule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NetworkDecision<'a> {
    /// This allow rule lets it through.
    Allowed(&'a NetworkRule),
    /// It is this forwarded port of the host's loopback.
    Forwarded(u16),
    /// This deny rule stops it.
    Denied(&'a NetworkRule),
    /// No rule allows it.
    Unlisted,
    /// It leads to an address that is not public, and that no rule or pin names.
    #[non_exhaustive]
    NotPublic {
        /// The address.
        address: IpAddr,
        /// What kind it is, such as `loopback`, `private` or `link-local`.
        kind: &'static str,
    },
}

impl NetworkDecision<'_> {
    /// Whether the connection may be made.
    pub fn is_allowed(&self) -> bool {
        matches!(self, Self::Allowed(_) | Self::Forwarded(_))
    }
}

impl fmt::Display for NetworkDecision<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allowed(rule) => write!(f, "allow {rule}"),
            Self::Forwarded(port) => write!(f, "forward {port}"),
            Self::Denied(rule) => write!(f, "deny {rule}"),
            Self::Unlisted => f.write_str("default deny"),
            Self::NotPublic { address, kind } => write!(f, "no rule or pin names the {kind} address {address}"),
        }
    }
}

impl NetworkPolicy {
    /// Decides a destination as the client named it. A name that is allowed may then be resolved,
    /// and each answer must pass [`decide_answer`](Self::decide_answer).
    pub fn decide(&self, host: &Host, port: u16) -> NetworkDecision<'_> {
        if let Some(address) = host.address() {
            return self.decide_address(address, port);
        }
        if host.name() == Some("localhost") {
            let [v4, v6] = LOCALHOST.map(|address| self.decide_address(address, port));
            return if v6.is_allowed() && !v4.is_allowed() { v6 } else { v4 };
        }
        match self.denial(host, port) {
            Some(rule) => NetworkDecision::Denied(rule),
            None => self
                .allow
                .iter()
                .find(|rule| rule.matches(host, port))
                .map_or(NetworkDecision::Unlisted, NetworkDecision::Allowed),
        }
    }

    /// Decides whether `address`, which `host` resolved to, may be dialled.
    pub fn decide_answer(&self, host: &Host, address: IpAddr, port: u16) -> NetworkDecision<'_> {
        let address = address.to_canonical();
        let by_name = self.decide(host, port);
        if !by_name.is_allowed() {
            return by_name;
        }
        match self.decide_address(address, port) {
            by_address if host.name().is_none_or(|name| name == "localhost") => by_address,
            denied @ NetworkDecision::Denied(_) => denied,
            by_address if by_address.is_allowed() || self.pinned(host).contains(&address) => by_name,
            _ => reserved::kind(address).map_or(by_name, |kind| NetworkDecision::NotPublic { address, kind }),
        }
    }

    /// Decides a name whose port is not yet known: it is allowed if some rule allows it on some
    /// port, and none denies it on all.
    pub fn decide_lookup(&self, host: &Host) -> NetworkDecision<'_> {
        match self.deny.iter().find(|rule| rule.ports().is_none() && rule.hosts.includes(host)) {
            Some(rule) => NetworkDecision::Denied(rule),
            None => self
                .allow
                .iter()
                .find(|rule| rule.hosts.includes(host))
                .map_or(NetworkDecision::Unlisted, NetworkDecision::Allowed),
        }
    }

    fn denial(&self, host: &Host, port: u16) -> Option<&NetworkRule> {
        self.deny.iter().find(|rule| rule.matches(host, port))
    }

    fn decide_address(&self, address: IpAddr, port: u16) -> NetworkDecision<'_> {
        let translated = || self.denial(&reserved::translated(address)?.into(), port);
        if let Some(rule) = self.denial(&address.into(), port).or_else(translated) {
            return NetworkDecision::Denied(rule);
        }
        if Hosts::Localhost.includes_address(address) && self.forward.iter().any(|own| own.get() == port) {
            return NetworkDecision::Forwarded(port);
        }
        let kind = reserved::kind(address);
        let mut decision = NetworkDecision::Unlisted;
        for rule in self.allow.iter().filter(|rule| rule.has_port(port) && rule.hosts.includes_address(address)) {
            match kind {
                Some(kind) if !rule.hosts.names_reserved() => decision = NetworkDecision::NotPublic { address, kind },
                _ => return NetworkDecision::Allowed(rule),
            }
        }
        decision
    }
}
