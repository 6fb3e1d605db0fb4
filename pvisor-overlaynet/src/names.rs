//! The made-up addresses that stand for names inside the boundary.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use pvisor_core::policy::Host;

/// 198.18.0.0/15 is set aside for benchmarks, so no real service is hidden by it.
const BASE_V4: u32 = Ipv4Addr::new(198, 18, 0, 0).to_bits();
const BASE_V6: u128 = Ipv6Addr::new(0xfd70, 0x7669, 0x736f, 0, 0, 0, 0, 0).to_bits();

/// The boundary's own addresses.
pub(crate) const OWN: (Ipv4Addr, Ipv6Addr) = addresses(1);

const RING: u32 = 65_000;

const fn addresses(index: u32) -> (Ipv4Addr, Ipv6Addr) {
    (Ipv4Addr::from_bits(BASE_V4 + index), Ipv6Addr::from_bits(BASE_V6 + index as u128))
}

/// Remembers which name each address stands for. An address grants nothing: its name is decided at each connection.
///
/// Allowed and denied names have a ring each, so that a flood of denied ones cannot take over an address in use.
#[derive(Debug, Default)]
pub(crate) struct Names {
    handed_out: [u32; 2],
    indexes: [HashMap<Host, u32>; 2],
    hosts: HashMap<u32, Host>,
}

impl Names {
    pub(crate) fn assign(&mut self, host: &Host, allowed: bool) -> (Ipv4Addr, Ipv6Addr) {
        let ring = usize::from(!allowed);
        if let Some(index) = self.indexes[ring].get(host) {
            return addresses(*index);
        }
        let index = (u32::from(!allowed) << 16) + 2 + self.handed_out[ring];
        self.handed_out[ring] = (self.handed_out[ring] + 1) % RING;
        if let Some(oldest) = self.hosts.insert(index, host.clone()) {
            self.indexes[ring].remove(&oldest);
        }
        self.indexes[ring].insert(host.clone(), index);
        addresses(index)
    }

    /// The name that `address` stands for, or else the address itself.
    pub(crate) fn host(&self, address: IpAddr) -> Host {
        let index = match address.to_canonical() {
            IpAddr::V4(address) => address.to_bits().checked_sub(BASE_V4),
            IpAddr::V6(address) => address.to_bits().checked_sub(BASE_V6).and_then(|index| index.try_into().ok()),
        };
        index.and_then(|index| self.hosts.get(&index)).cloned().unwrap_or_else(|| address.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_denied_names_takes_bounded_room_and_leaves_allowed_ones_alone() {
        let mut names = Names::default();
        let allowed: Host = "a.test".parse().unwrap();
        let (v4, v6) = names.assign(&allowed, true);
        for number in 0..RING + 10 {
            let denied: Host = format!("n{number}.test").parse().unwrap();
            let (address, _) = names.assign(&denied, false);
            assert_eq!(names.host(address.into()), denied);
        }
        assert_eq!(names.hosts.len(), RING as usize + 1);
        assert_eq!([names.host(v4.into()), names.host(v6.into())], [allowed.clone(), allowed]);
        assert_eq!(names.host(OWN.0.into()).address(), Some(OWN.0.into()));
    }
}
