//! A queued packet keeps its id whatever it holds, so that it always gets a verdict.
#![no_main]
#![allow(dead_code)]

#[path = "../../../pvisor-core/src/linux/network/netlink.rs"]
mod netlink;
#[path = "../../../pvisor-core/src/linux/network/packet.rs"]
mod packet;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    packet::notice(bytes);
    let attribute =
        |kind: u16, value: &[u8]| [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    let body = [vec![0; 4], attribute(1, &[0, 0, 0, 7]), attribute(10, &bytes[..bytes.len().min(64)])].concat();
    let queued = [&(body.len() as u32 + 16).to_ne_bytes()[..], &0x300u16.to_ne_bytes(), &[0; 10], &body].concat();
    assert!(matches!(packet::notice(&queued), Some(packet::Notice::Queued(7, _))));
});
