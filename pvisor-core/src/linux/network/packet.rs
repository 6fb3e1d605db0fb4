//! What the kernel says of a queued or a logged packet.

use std::net::{IpAddr, SocketAddr};

use super::netlink::{attribute, message};

const QUEUED: u16 = (libc::NFNL_SUBSYS_QUEUE << 8 | libc::NFQNL_MSG_PACKET) as u16;
const LOGGED: u16 = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_PACKET) as u16;

/// The source and the destination.
pub(super) type Ends = (SocketAddr, SocketAddr);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Notice {
    /// A SYN that waits under this id for a verdict.
    Queued(u32, Option<Ends>),
    /// A datagram that was dropped.
    Logged(Ends),
}

pub(super) fn notice(datagram: &[u8]) -> Option<Notice> {
    let (kind, body) = message(datagram)?;
    let value = |kind: i32| attribute(body.get(4..)?, kind as u16);
    match kind {
        QUEUED => {
            let id = u32::from_be_bytes(*value(libc::NFQA_PACKET_HDR)?.first_chunk()?);
            Some(Notice::Queued(id, value(libc::NFQA_PAYLOAD).and_then(ends)))
        }
        LOGGED => ends(value(libc::NFULA_PAYLOAD)?).map(Notice::Logged),
        _ => None,
    }
}

fn ends(packet: &[u8]) -> Option<Ends> {
    fn address<const N: usize>(packet: &[u8], at: usize) -> Option<IpAddr>
    where
        IpAddr: From<[u8; N]>,
    {
        Some(IpAddr::from(*packet.get(at..)?.first_chunk::<N>()?))
    }
    let (source, destination, ports) = match packet.first()? {
        first @ 0x45..=0x4f => (address::<4>(packet, 12)?, address::<4>(packet, 16)?, usize::from(first & 0xf) * 4),
        // Ordinary clients send no extension headers.
        0x60..=0x6f if matches!(i32::from(*packet.get(6)?), libc::IPPROTO_TCP | libc::IPPROTO_UDP) => {
            (address::<16>(packet, 8)?, address::<16>(packet, 24)?, 40)
        }
        _ => return None,
    };
    let [a, b, c, d] = *packet.get(ports..)?.first_chunk()?;
    Some(((source, u16::from_be_bytes([a, b])).into(), (destination, u16::from_be_bytes([c, d])).into()))
}
