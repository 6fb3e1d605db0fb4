//! Any reply is a response to its query that fits a plain datagram.
#![no_main]

#[path = "../../src/entrance/dns_message.rs"]
mod dns_message;

use std::net::{Ipv4Addr, Ipv6Addr};

libfuzzer_sys::fuzz_target!(|query: &[u8]| {
    let look_up = |name: &str| {
        name.parse::<pvisor_core::policy::Host>().ok()?;
        Some(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
    };
    if let Some(reply) = dns_message::reply(query, look_up) {
        assert!(reply.len() <= 512 && reply[..2] == query[..2]);
        assert!(hickory_proto::op::Message::from_vec(&reply).is_ok());
        assert_eq!(dns_message::reply(&reply, look_up), None);
    }
});
