//! One rule: its syntax, and what it matches.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
    str::FromStr,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Host, host::Form, reserved};

pub(super) const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// A set of destinations: `host`, `*.host`, `*`, an IP address or a CIDR block, each with an
/// optional `:port` or `:first-last`. IPv6 takes brackets before a port: `[fd00::/8]:443`.
///
/// `*.host` is every name below `host`, and not `host` itself. `localhost` is 127.0.0.1 and ::1.
///
/// ```
/// use pvisor_core::policy::NetworkRule;
///
/// let rule: NetworkRule = "*.example.com:8000-8100".parse()?;
/// assert!(rule.matches(&"a.b.example.com".parse()?, 8080));
/// assert_eq!("a.*.com".parse::<NetworkRule>().unwrap_err().position(), 3);
/// # Ok::<(), pvisor_core::policy::NetworkRuleError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NetworkRule {
    pub(super) hosts: Hosts,
    first_port: u16,
    last_port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Hosts {
    Any,
    Name(String),
    /// With its leading dot.
    Suffix(String),
    /// A boundary answers this name itself, so the rule is about its two addresses.
    Localhost,
    Network(IpNet),
}

/// A rule, a name or a pin that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not valid at position {position}: {cause}")]
pub struct NetworkRuleError {
    text: String,
    position: usize,
    cause: &'static str,
}

impl NetworkRuleError {
    /// `at` is the slice of `whole` where the fault begins.
    pub(super) fn new(whole: &str, at: &str, cause: &'static str) -> Self {
        let offset = at.as_ptr().addr().saturating_sub(whole.as_ptr().addr());
        Self { text: whole.to_owned(), position: whole.get(..offset).map_or(0, |s| s.chars().count()) + 1, cause }
    }

    /// The text that was refused.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Where the fault begins, in characters, counted from 1.
    pub fn position(&self) -> usize {
        self.position
    }
}

impl NetworkRule {
    pub(super) fn localhost(port: u16) -> Self {
        Self { hosts: Hosts::Localhost, first_port: port, last_port: port }
    }

    /// The ports, unless the rule is for all of them.
    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        Some(self.first_port..=self.last_port).filter(|ports| *ports != (1..=u16::MAX))
    }

    /// Whether the rule is about `localhost`, which stands for 127.0.0.1 and ::1.
    #[doc(hidden)]
    pub fn is_localhost(&self) -> bool {
        self.hosts == Hosts::Localhost
    }

    /// Whether the rule includes this destination.
    pub fn matches(&self, host: &Host, port: u16) -> bool {
        self.has_port(port) && self.hosts.includes(host)
    }

    pub(super) fn has_port(&self, port: u16) -> bool {
        (self.first_port..=self.last_port).contains(&port)
    }

    /// Whether this rule matches all that `other` matches.
    pub(super) fn contains(&self, other: &Self) -> bool {
        self.has_port(other.first_port) && self.has_port(other.last_port) && self.hosts.contains(&other.hosts)
    }

    pub(super) fn shares_a_port_with(&self, other: &Self) -> bool {
        self.first_port <= other.last_port && other.first_port <= self.last_port
    }
}

impl Hosts {
    fn of(host: Host) -> Self {
        match host.0 {
            Form::Name(name) if name == "localhost" => Self::Localhost,
            Form::Name(name) => Self::Name(name),
            Form::Address(address) => Self::Network(address.into()),
        }
    }

    pub(super) fn includes(&self, host: &Host) -> bool {
        match &host.0 {
            Form::Name(name) => self.includes_name(name),
            Form::Address(address) => self.includes_address(*address),
        }
    }

    pub(super) fn includes_name(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Name(own) => own == name,
            Self::Suffix(suffix) => name.ends_with(suffix),
            Self::Localhost => name == "localhost",
            Self::Network(_) => false,
        }
    }

    pub(super) fn includes_address(&self, address: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Name(_) | Self::Suffix(_) => false,
            Self::Localhost => LOCALHOST.contains(&address),
            Self::Network(network) => network.contains(&address),
        }
    }

    /// Whether, in an allow rule, these hosts name addresses that are not public.
    pub(super) fn names_reserved(&self) -> bool {
        match self {
            Self::Localhost => true,
            Self::Network(network) => reserved::is_named_by(*network),
            Self::Any | Self::Name(_) | Self::Suffix(_) => false,
        }
    }

    pub(super) fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) | (Self::Localhost, Self::Localhost) => true,
            (_, Self::Name(name)) => self.includes_name(name),
            (Self::Suffix(own), Self::Suffix(suffix)) => suffix.ends_with(own),
            (Self::Network(own), Self::Network(network)) => own.contains(network),
            (Self::Localhost, Self::Network(network)) => LOCALHOST.map(IpNet::from).contains(network),
            _ => false,
        }
    }

    fn parse(whole: &str, part: &str) -> Result<Self, NetworkRuleError> {
        let refuse = |at: &str, cause| NetworkRuleError::new(whole, at, cause);
        if part == "*" {
            return Ok(Self::Any);
        }
        let parent = part.strip_prefix("*.");
        let plain = parent.unwrap_or(part);
        if let Some(at) = plain.find('*') {
            return Err(refuse(&plain[at..], "a wildcard stands alone or as the first label, as in `*.example.com`"));
        }
        if parent.is_some() {
            return match Host::parse_within(whole, plain)?.0 {
                Form::Name(name) => Ok(Self::Suffix(format!(".{name}"))),
                Form::Address(_) => Err(refuse(part, "a wildcard needs a name; a range of addresses is a CIDR block")),
            };
        }
        let Some((address, prefix)) = part.split_once('/') else {
            return Host::parse_within(whole, part).map(Self::of);
        };
        let slash = &part[address.len()..];
        let (address, prefix) = match address.strip_prefix('[') {
            Some(inner) => (inner, prefix.strip_suffix(']').ok_or_else(|| refuse(part, "this `[` is never closed"))?),
            None => (address, prefix),
        };
        let Ok(first) = address.parse::<IpAddr>() else {
            Host::parse_within(whole, address)?;
            return Err(refuse(slash, "a rule has no path, and only an IP address takes a prefix length"));
        };
        let network = number(prefix).and_then(|length| IpNet::new(first, length).ok());
        let network = network.ok_or_else(|| refuse(prefix, "expected a prefix length up to 32, or 128 for IPv6"))?;
        if network.network() != first {
            return Err(refuse(address, "the address has bits set beyond the prefix length"));
        }
        let mapped = network.prefix_len().checked_sub(96).filter(|_| first.to_canonical() != first);
        Ok(Self::Network(mapped.and_then(|length| IpNet::new(first.to_canonical(), length).ok()).unwrap_or(network)))
    }
}

/// Unlike `parse`, this takes no sign.
fn number<T: FromStr>(digits: &str) -> Option<T> {
    digits.bytes().all(|byte| byte.is_ascii_digit()).then(|| digits.parse().ok())?
}

impl FromStr for NetworkRule {
    type Err = NetworkRuleError;

    fn from_str(whole: &str) -> Result<Self, NetworkRuleError> {
        let text = whole.trim();
        if text.contains("://") {
            return Err(NetworkRuleError::new(whole, text, "a rule has no scheme; write `host:port`"));
        }
        let (hosts, ports) = match text.rsplit_once(':') {
            Some((hosts, ports)) if hosts.ends_with(']') || !hosts.contains([':', '[']) => (hosts, ports),
            Some((hosts, ports)) if hosts.contains('/') => (hosts, ports),
            _ => (text, "*"),
        };
        let hosts = Hosts::parse(whole, hosts)?;
        let port = |digits: &str| {
            let port = number::<u16>(digits).filter(|port| *port != 0);
            port.ok_or_else(|| NetworkRuleError::new(whole, digits, "expected a port from 1 to 65535"))
        };
        let (first_port, last_port) = match ports.split_once('-') {
            Some((first, last)) => (port(first)?, port(last)?),
            None if ports == "*" => (1, u16::MAX),
            None => (port(ports)?, port(ports)?),
        };
        if first_port > last_port {
            return Err(NetworkRuleError::new(whole, ports, "the range of ports runs backwards"));
        }
        Ok(Self { hosts, first_port, last_port })
    }
}

impl fmt::Display for NetworkRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*")?,
            Hosts::Name(name) => f.write_str(name)?,
            Hosts::Suffix(suffix) => write!(f, "*{suffix}")?,
            Hosts::Localhost => f.write_str("localhost")?,
            Hosts::Network(network) => {
                let bracket = matches!(network, IpNet::V6(_)) && self.ports().is_some();
                let (open, close) = if bracket { ("[", "]") } else { ("", "") };
                match network.prefix_len() == network.max_prefix_len() {
                    true => write!(f, "{open}{}{close}", network.addr())?,
                    false => write!(f, "{open}{network}{close}")?,
                }
            }
        }
        match self.ports() {
            None => Ok(()),
            Some(_) if self.first_port == self.last_port => write!(f, ":{}", self.first_port),
            Some(_) => write!(f, ":{}-{}", self.first_port, self.last_port),
        }
    }
}

impl TryFrom<String> for NetworkRule {
    type Error = NetworkRuleError;

    fn try_from(text: String) -> Result<Self, NetworkRuleError> {
        text.parse()
    }
}

impl From<NetworkRule> for String {
    fn from(rule: NetworkRule) -> Self {
        rule.to_string()
    }
}
