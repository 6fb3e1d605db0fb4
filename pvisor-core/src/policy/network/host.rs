//! Names and addresses in the one spelling that decisions use.

use std::{fmt, net::IpAddr, str::FromStr};

use idna::AsciiDenyList;

use super::NetworkRuleError;

/// What a client asks to reach: a name or an address.
///
/// Parsing removes every difference of spelling. Names become lower-case ASCII without a trailing
/// dot, and an IPv4-mapped address becomes the IPv4 address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(pub(super) Form);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Form {
    Name(String),
    Address(IpAddr),
}

impl Host {
    /// The name, unless this is an address.
    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Form::Name(name) => Some(name),
            Form::Address(_) => None,
        }
    }

    /// The address, unless this is a name.
    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            Form::Name(_) => None,
            Form::Address(address) => Some(address),
        }
    }

    /// `host:port`, with an IPv6 address in brackets.
    #[doc(hidden)]
    pub fn with_port(&self, port: u16) -> String {
        match &self.0 {
            Form::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }

    /// Parses `part`, which is a slice of `whole`, so that an error can point into `whole`.
    pub(super) fn parse_within(whole: &str, part: &str) -> Result<Self, NetworkRuleError> {
        let refuse = |at: &str, cause: &'static str| NetworkRuleError::new(whole, at, cause);
        if let Some(inner) = part.strip_prefix('[') {
            let inner = inner.strip_suffix(']').ok_or_else(|| refuse(part, "this `[` is never closed"))?;
            let address = inner.parse().map_err(|_| refuse(inner, "expected an IPv6 address"))?;
            return Ok(IpAddr::V6(address).into());
        }
        if let Ok(address) = part.parse::<IpAddr>() {
            return Ok(address.into());
        }
        if part.contains(':') {
            return Err(refuse(part, "expected a name or an IP address"));
        }
        if let Some(at) = part.find(|c: char| c.is_ascii() && !is_name_byte(c as u8)) {
            return Err(refuse(&part[at..], "this character cannot be in a host name"));
        }
        let ascii = idna::domain_to_ascii_cow(part.as_bytes(), AsciiDenyList::URL)
            .ok()
            .filter(|ascii| ascii.bytes().all(is_name_byte))
            .ok_or_else(|| refuse(part, "this is not a valid international name"))?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if let Ok(address) = name.parse::<IpAddr>() {
            return Ok(address.into());
        }
        if name.is_empty() {
            return Err(refuse(part, "expected a name or an IP address"));
        }
        let typed = |index: usize| part.split('.').nth(index).unwrap_or(part);
        for (index, label) in name.split('.').enumerate() {
            match label.len() {
                0 if index == 0 => return Err(refuse(part, "a name cannot begin with a dot; subdomains are `*.name`")),
                0 => return Err(refuse(typed(index), "a name cannot have two dots in a row")),
                64.. => return Err(refuse(typed(index), "a label is longer than 63 characters")),
                _ => {}
            }
        }
        if name.len() > 253 {
            return Err(refuse(part, "the name is longer than 253 characters"));
        }
        // Resolvers read `127.1` and `0x7f000001` as addresses, so they must not pass as names.
        if name.rsplit('.').next().is_some_and(is_number) {
            return Err(refuse(part, "an IPv4 address is four numbers from 0 to 255, without leading zeros"));
        }
        Ok(Self(Form::Name(name.to_owned())))
    }
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.')
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self(Form::Address(address.to_canonical()))
    }
}

impl FromStr for Host {
    type Err = NetworkRuleError;

    fn from_str(text: &str) -> Result<Self, NetworkRuleError> {
        Self::parse_within(text, text)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Name(name) => name.fmt(f),
            Form::Address(address) => address.fmt(f),
        }
    }
}
