//! The nftables rules of transparent interception. In `nft`'s words:
//!
//! ```text
//! chain arriving { type filter hook prerouting priority mangle
//!     tcp flags & (syn | ack) == syn  goto opening }
//! chain opening {
//!     mark ADMITTED  tproxy to :LISTENER  accept
//!     mark REFUSED   reject with tcp reset
//!     mark OWN       accept
//!     daddr INSIDE   socket transparent 0  accept    # a server inside has that port
//!     queue }                                        # the verdict sets a mark and repeats the hook
//! chain leaving { type filter hook output priority mangle
//!     meta l4proto tcp  accept
//!     daddr INSIDE      accept
//!     meta l4proto udp  log group
//!     drop }                                         # the sender gets EPERM
//! ```
//!
//! The rules only make clients work. The policy holds without them, since there is no route out.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
    os::fd::AsFd,
};

use libc::{NF_ACCEPT, NF_DROP, NFT_GOTO};

use super::netlink::{ACK, APPEND, CREATE, Request, netfilter_header};

/// The marks. Commands lack the capability to set one.
pub(super) const ADMITTED: u32 = 1;
pub(super) const REFUSED: u32 = 2;
pub(super) const OWN: u32 = 3;

/// No service is assigned this port, and the kernel never picks it.
pub(super) const LISTENER_PORT: u16 = 4;
/// The number of both the queue and the log group.
pub(super) const CHANNEL: u16 = 0;

const TABLE: &str = "pvisor";
const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;

/// A kernel may be built with either way of queueing.
#[derive(Clone, Copy)]
enum Queueing {
    Xtables,
    Native,
}

/// One expression. Each load fills the one register that the next comparison reads.
#[derive(Clone, Copy)]
enum Step<'a> {
    Meta(i32),
    /// The header, the offset and the length.
    Payload(i32, u32, usize),
    Mask(u8),
    Is(&'a [u8]),
    /// Ends the rule if no socket would take the packet.
    SocketIsTransparent,
    ToListener,
    Reset,
    Queue(Queueing),
    Log,
    Verdict(i32),
    Goto(&'a str),
}

/// Installs the rules, all or none. `own` are the network's addresses besides loopback.
pub(super) fn install(socket: impl AsFd, own: &[IpAddr]) -> io::Result<()> {
    batch(own, Queueing::Xtables).perform(&socket).or_else(|_| batch(own, Queueing::Native).perform(&socket))
}

fn batch(own: &[IpAddr], queueing: Queueing) -> Request {
    use Step::*;
    let (protocol, mark, accept) = (Meta(libc::NFT_META_L4PROTO), Meta(libc::NFT_META_MARK), Verdict(NF_ACCEPT));
    let inside = |batch: &mut Request, chain: &str, then: &[Step]| {
        let mut to = |family: i32, offset: u32, prefix: &[u8]| {
            let (family, address) = ([family as u8], Payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, prefix.len()));
            rule(batch, chain, &[&[Meta(libc::NFT_META_NFPROTO), Is(&family), address, Is(prefix)], then].concat());
        };
        to(libc::NFPROTO_IPV4, 16, &[127]);
        for address in own.iter().chain(&[Ipv6Addr::LOCALHOST.into()]) {
            match address {
                IpAddr::V4(address) => to(libc::NFPROTO_IPV4, 16, &address.octets()),
                IpAddr::V6(address) => to(libc::NFPROTO_IPV6, 24, &address.octets()),
            }
        }
    };

    let mut request = Request::default();
    let batch = &mut request;
    let frame = netfilter_header(0, libc::NFNL_SUBSYS_NFTABLES as u16);
    batch.message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &frame, |_| {});
    add(batch, libc::NFT_MSG_NEWTABLE, |table| table);
    chain(batch, "opening", None);
    chain(batch, "arriving", Some(libc::NF_INET_PRE_ROUTING));
    chain(batch, "leaving", Some(libc::NF_INET_LOCAL_OUT));

    let flags = Payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1);
    rule(batch, "arriving", &[protocol, Is(&[TCP]), flags, Mask(0x12), Is(&[0x02]), Goto("opening")]);
    rule(batch, "opening", &[mark, Is(&ADMITTED.to_ne_bytes()), ToListener, accept]);
    rule(batch, "opening", &[mark, Is(&REFUSED.to_ne_bytes()), Reset]);
    rule(batch, "opening", &[mark, Is(&OWN.to_ne_bytes()), accept]);
    inside(batch, "opening", &[SocketIsTransparent, Is(&[0]), accept]);
    // A marked packet that no rule above took must not go round again.
    rule(batch, "opening", &[mark, Is(&[0; 4]), Queue(queueing)]);
    rule(batch, "opening", &[Reset]);

    rule(batch, "leaving", &[protocol, Is(&[TCP]), accept]);
    inside(batch, "leaving", &[accept]);
    rule(batch, "leaving", &[protocol, Is(&[UDP]), Log]);
    rule(batch, "leaving", &[Verdict(NF_DROP)]);
    batch.message(libc::NFNL_MSG_BATCH_END as u16, 0, &frame, |_| {});
    request
}

// The attribute numbers below are those of linux/netfilter/nf_tables.h, in the order of its enums.

fn add(batch: &mut Request, kind: i32, attributes: impl FnOnce(&mut Request) -> &mut Request) {
    let (kind, header) =
        ((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16, netfilter_header(libc::NFPROTO_INET as u8, 0));
    batch.message(kind, CREATE | APPEND | ACK, &header, |new| _ = attributes(new.text(1, TABLE)));
}

fn chain(batch: &mut Request, name: &str, hook: Option<i32>) {
    add(batch, libc::NFT_MSG_NEWCHAIN, |chain| {
        if let Some(hook) = hook {
            let priority = libc::NF_IP_PRI_MANGLE as u32;
            chain.nest(4, |at| at.number(1, hook as u32).number(2, priority)).text(7, "filter");
        }
        chain.text(3, name)
    });
}

fn rule(batch: &mut Request, chain: &str, steps: &[Step]) {
    add(batch, libc::NFT_MSG_NEWRULE, |rule| {
        rule.text(2, chain).nest(4, |list| steps.iter().fold(list, |list, step| step.encode(list)))
    });
}

fn expression<'a>(
    list: &'a mut Request,
    name: &str,
    data: impl FnOnce(&mut Request) -> &mut Request,
) -> &'a mut Request {
    list.nest(1, |element| element.text(1, name).nest(2, data))
}

impl Step<'_> {
    fn encode(self, list: &mut Request) -> &mut Request {
        const REGISTER: u32 = libc::NFT_REG_1 as u32;
        let verdict = |list, code: i32, chain: Option<&str>| {
            expression(list, "immediate", |e| {
                e.number(1, libc::NFT_REG_VERDICT as u32).nest(2, |data| {
                    data.nest(2, |verdict| chain.iter().fold(verdict.number(1, code as u32), |v, name| v.text(2, name)))
                })
            })
        };
        match self {
            Self::Meta(key) => expression(list, "meta", |e| e.number(1, REGISTER).number(2, key as u32)),
            Self::Payload(header, offset, length) => expression(list, "payload", |e| {
                e.number(1, REGISTER).number(2, header as u32).number(3, offset).number(4, length as u32)
            }),
            Self::Mask(bits) => expression(list, "bitwise", |e| {
                e.number(1, REGISTER).number(2, REGISTER).number(3, 1);
                e.nest(4, |mask| mask.bytes(1, &[bits])).nest(5, |xor| xor.bytes(1, &[0]))
            }),
            Self::Is(value) => expression(list, "cmp", |e| {
                e.number(1, REGISTER).number(2, libc::NFT_CMP_EQ as u32).nest(3, |data| data.bytes(1, value))
            }),
            Self::SocketIsTransparent => expression(list, "socket", |e| e.number(1, 0).number(2, REGISTER)),
            Self::ToListener => {
                let port = LISTENER_PORT.to_be_bytes();
                expression(list, "immediate", |e| e.number(1, REGISTER).nest(2, |data| data.bytes(1, &port)));
                expression(list, "tproxy", |e| e.number(1, libc::NFPROTO_UNSPEC as u32).number(3, REGISTER))
            }
            Self::Reset => expression(list, "reject", |e| e.number(1, libc::NFT_REJECT_TCP_RST as u32)),
            Self::Queue(Queueing::Native) => expression(list, "queue", |e| e.bytes(1, &CHANNEL.to_be_bytes())),
            Self::Queue(Queueing::Xtables) => {
                expression(list, "target", |e| e.text(1, "NFQUEUE").number(2, 0).bytes(3, &CHANNEL.to_ne_bytes()))
            }
            Self::Log => expression(list, "log", |e| e.bytes(1, &CHANNEL.to_be_bytes())),
            Self::Verdict(code) => verdict(list, code, None),
            Self::Goto(chain) => verdict(list, NFT_GOTO, Some(chain)),
        }
    }
}
