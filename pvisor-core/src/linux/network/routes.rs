//! Making every address local.

use std::{io, net::IpAddr, os::fd::AsFd};

use libc::{
    AF_INET, AF_INET6, IFA_F_NODAD, IFA_LOCAL, RT_SCOPE_HOST, RT_SCOPE_UNIVERSE, RT_TABLE_LOCAL, RTA_OIF, RTA_PREFSRC,
    RTM_NEWADDR, RTM_NEWROUTE, RTN_LOCAL, RTPROT_BOOT,
};

use super::netlink::{ACK, CREATE, Request};

/// The index of `lo` in every network namespace.
const LOOPBACK: u32 = 1;
const RTAX_CC_ALGO: u16 = 16;

/// Gives `lo` the address `own`, without which `AI_ADDRCONFIG` lookups fail, and a local default route.
pub(super) fn route_all(socket: impl AsFd, own: IpAddr) -> io::Result<()> {
    let (family, address) = match own {
        IpAddr::V4(own) => (AF_INET as u8, own.octets().to_vec()),
        IpAddr::V6(own) => (AF_INET6 as u8, own.octets().to_vec()),
    };
    let mut request = Request::default();
    let header = [[family, address.len() as u8 * 8, IFA_F_NODAD as u8, RT_SCOPE_UNIVERSE], LOOPBACK.to_ne_bytes()];
    request.message(RTM_NEWADDR, CREATE | ACK, header.as_flattened(), |new| _ = new.bytes(IFA_LOCAL, &address));
    let header = [[family, 0, 0, 0], [RT_TABLE_LOCAL, RTPROT_BOOT, RT_SCOPE_HOST, RTN_LOCAL], [0; 4]];
    request.message(RTM_NEWROUTE, CREATE | ACK, header.as_flattened(), |new| {
        new.bytes(RTA_OIF, &LOOPBACK.to_ne_bytes()).bytes(RTA_PREFSRC, &address);
        // Where BBR is the default, its pacing would only slow this leg down.
        new.nest(libc::RTA_METRICS, |metrics| metrics.text(RTAX_CC_ALGO, "reno"));
    });
    request.perform(socket)
}
