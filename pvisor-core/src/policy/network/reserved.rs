//! Addresses that are not on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const fn v4(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix))
}

const fn v6(a: u16, b: u16, c: u16, prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0), prefix))
}

/// Where one block lies inside another, the smaller comes first.
const BLOCKS: [(IpNet, &str); 20] = [
    (v4(127, 0, 0, 0, 8), "loopback"),
    (v4(10, 0, 0, 0, 8), "private"),
    (v4(172, 16, 0, 0, 12), "private"),
    (v4(192, 168, 0, 0, 16), "private"),
    (v4(100, 64, 0, 0, 10), "private"),
    (v4(169, 254, 0, 0, 16), "link-local"),
    // Azure's host agent has a public address, and is reachable only from the machine itself.
    (v4(168, 63, 129, 16, 32), "link-local"),
    (v4(0, 0, 0, 0, 8), "reserved"),
    (v4(192, 0, 0, 0, 24), "reserved"),
    (v4(198, 18, 0, 0, 15), "reserved"),
    (v4(224, 0, 0, 0, 4), "multicast"),
    (v4(240, 0, 0, 0, 4), "reserved"),
    (IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::LOCALHOST, 128)), "loopback"),
    (v6(0, 0, 0, 64), "reserved"),
    (v6(0x64, 0xff9b, 1, 48), "private"),
    (v6(0x2001, 0, 0, 32), "reserved"),
    (v6(0xfc00, 0, 0, 7), "private"),
    (v6(0xfe80, 0, 0, 10), "link-local"),
    (v6(0xfec0, 0, 0, 10), "private"),
    (v6(0xff00, 0, 0, 8), "multicast"),
];

const NAT64: IpNet = v6(0x64, 0xff9b, 0, 96);
const SIX_TO_FOUR: IpNet = v6(0x2002, 0, 0, 16);

/// The IPv4 address that a NAT64 or 6to4 address leads to.
pub(super) fn translated(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(bits) = address else { return None };
    let shift = [(NAT64, 0), (SIX_TO_FOUR, 80)].into_iter().find(|(block, _)| block.contains(&address))?.1;
    Some(Ipv4Addr::from_bits((bits.to_bits() >> shift) as u32).into())
}

/// Whether some address of `network` leads to an IPv4 address.
pub(super) fn translates(network: IpNet) -> bool {
    [NAT64, SIX_TO_FOUR].iter().any(|block| block.contains(&network) || network.contains(block))
}

/// What kind of address this is, unless it is public.
pub(super) fn kind(address: IpAddr) -> Option<&'static str> {
    let address = translated(address).unwrap_or(address);
    BLOCKS.iter().find(|(block, _)| block.contains(&address)).map(|(_, kind)| *kind)
}

/// Whether a rule for `network` names addresses that are not public. `10.0.0.0/8` does; `0.0.0.0/0` only includes them.
pub(super) fn is_named_by(network: IpNet) -> bool {
    BLOCKS.iter().map(|(block, _)| block).chain(&[NAT64, SIX_TO_FOUR]).any(|block| block.contains(&network))
}
