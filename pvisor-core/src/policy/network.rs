//! Which connections may cross the boundary.

mod decision;
mod host;
mod limits;
mod narrowing;
mod pins;
mod reserved;
mod rule;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    num::{NonZeroU16, NonZeroU64},
};

use serde::{Deserialize, Serialize};

pub use decision::NetworkDecision;
pub use host::Host;
pub use limits::NetworkLimits;
use pins::Pins;
pub use rule::{NetworkRule, NetworkRuleError};

/// Which connections may cross the boundary. Deny wins, and the default is deny.
///
/// ```
/// use pvisor_core::policy::NetworkPolicy;
///
/// let policy = NetworkPolicy::deny_all().allow("*.example.com:443")?.deny("admin.example.com")?;
/// assert!(policy.decide(&"API.example.com.".parse()?, 443).is_allowed());
/// assert_eq!(policy.decide(&"admin.example.com".parse()?, 443).to_string(), "deny admin.example.com");
/// # Ok::<(), pvisor_core::policy::NetworkRuleError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkPolicy {
    allow: Vec<NetworkRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny: Vec<NetworkRule>,
    #[serde(skip_serializing_if = "Pins::is_empty")]
    resolve: Pins,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    forward: BTreeSet<NonZeroU16>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    expose: BTreeSet<ExposedPort>,
    #[serde(skip_serializing_if = "NetworkLimits::is_unset")]
    limits: NetworkLimits,
}

/// A port of the boundary that the host can reach. See [`NetworkPolicy::expose`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExposedPort {
    inside_port: NonZeroU16,
    #[serde(default)]
    host_port: u16,
}

impl ExposedPort {
    /// The port on which the server inside listens.
    pub fn inside_port(&self) -> u16 {
        self.inside_port.get()
    }

    /// The port of the host's 127.0.0.1 that leads to it, or 0 if the driver picks one.
    pub fn host_port(&self) -> u16 {
        self.host_port
    }
}

fn push_new<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

fn port(number: u16) -> Result<NonZeroU16, NetworkRuleError> {
    let text = "0";
    NonZeroU16::new(number).ok_or_else(|| NetworkRuleError::new(text, text, "expected a port from 1 to 65535"))
}

impl NetworkPolicy {
    /// The same as [`deny_all`](Self::deny_all).
    pub fn new() -> Self {
        Self::default()
    }

    /// Nothing leaves.
    pub fn deny_all() -> Self {
        Self::default()
    }

    /// Allows what a [`NetworkRule`] matches. Loopback addresses and `localhost` mean the host's.
    pub fn allow(mut self, rule: impl AsRef<str>) -> Result<Self, NetworkRuleError> {
        push_new(&mut self.allow, rule.as_ref().parse()?);
        Ok(self)
    }

    /// Denies what a [`NetworkRule`] matches, whatever else allows it. A rule for addresses also stops
    /// the names that resolve to them.
    pub fn deny(mut self, rule: impl AsRef<str>) -> Result<Self, NetworkRuleError> {
        push_new(&mut self.deny, rule.as_ref().parse()?);
        Ok(self)
    }

    /// Removes every allow rule and forward that lies within a [`NetworkRule`], and fails if there is none.
    /// To cut a piece out of a wider rule, [`deny`](Self::deny) it.
    pub fn revoke(mut self, rule: impl AsRef<str>) -> Result<Self, NetworkRuleError> {
        let (text, before) = (rule.as_ref(), self.allow.len() + self.forward.len());
        let revoked: NetworkRule = text.parse()?;
        self.allow.retain(|rule| !revoked.contains(rule));
        self.forward.retain(|port| !revoked.contains(&NetworkRule::localhost(port.get())));
        if self.allow.len() + self.forward.len() == before {
            return Err(NetworkRuleError::new(
                text,
                text,
                "no allow rule lies within it; deny it to narrow a wider rule",
            ));
        }
        Ok(self)
    }

    /// Pins a name to an address, which may be loopback or private. The name is then never
    /// resolved, and still needs an allow rule. A second pin of one name adds an address.
    pub fn resolve(mut self, name: impl AsRef<str>, address: IpAddr) -> Result<Self, NetworkRuleError> {
        self.resolve.add(name.as_ref(), address)?;
        Ok(self)
    }

    /// Makes a port of the host's loopback reachable inside, as the same port of `localhost`.
    pub fn forward(mut self, host_port: u16) -> Result<Self, NetworkRuleError> {
        self.forward.insert(port(host_port)?);
        Ok(self)
    }

    /// Makes a port of the boundary's loopback reachable from the host, at 127.0.0.1 and
    /// `host_port`. A `host_port` of 0 picks a free one.
    pub fn expose(mut self, inside_port: u16, host_port: u16) -> Result<Self, NetworkRuleError> {
        self.expose.insert(ExposedPort { inside_port: port(inside_port)?, host_port });
        Ok(self)
    }

    /// Stops exposing a port of the boundary.
    #[must_use]
    pub fn unexpose(mut self, inside_port: u16) -> Self {
        self.expose.retain(|exposed| exposed.inside_port() != inside_port);
        self
    }

    /// Limits the bandwidth of all connections together, to at least one byte a second.
    #[must_use]
    pub fn max_bytes_per_second(mut self, bytes: u64) -> Self {
        self.limits.bytes_per_second = Some(NonZeroU64::new(bytes).unwrap_or(NonZeroU64::MIN));
        self
    }

    /// Limits the bytes that cross the boundary in the whole Attempt.
    #[must_use]
    pub fn max_total_bytes(mut self, bytes: u64) -> Self {
        self.limits.total_bytes = Some(bytes);
        self
    }

    /// Limits how many connections are open at once.
    #[must_use]
    pub fn max_open_connections(mut self, connections: u64) -> Self {
        self.limits.open_connections = Some(connections);
        self
    }

    /// The allow rules.
    pub fn allowed(&self) -> &[NetworkRule] {
        &self.allow
    }

    /// The deny rules.
    pub fn denied(&self) -> &[NetworkRule] {
        &self.deny
    }

    /// The addresses that a name is pinned to, if any.
    pub fn pinned(&self, host: &Host) -> &[IpAddr] {
        host.name().and_then(|name| self.resolve.0.get(name)).map_or(&[], Vec::as_slice)
    }

    /// The host's ports that are reachable inside.
    pub fn forwarded(&self) -> impl Iterator<Item = u16> {
        self.forward.iter().map(|port| port.get())
    }

    /// The boundary's ports that the host can reach.
    pub fn exposed(&self) -> impl Iterator<Item = ExposedPort> {
        self.expose.iter().copied()
    }

    /// The limits on bandwidth, bytes and open connections.
    pub fn get_limits(&self) -> NetworkLimits {
        self.limits
    }
}
