//! Requests to the kernel over netlink.

use std::{io, os::fd::AsFd};

use rustix::net::{RecvFlags, SendFlags, netlink::SocketAddrNetlink, recv, sendto};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const NESTED: u16 = 0x8000;

const REQUEST: u16 = 0x1;
/// Asks for an answer, which [`Request::perform`] then waits for.
pub(super) const ACK: u16 = 0x4;
pub(super) const CREATE: u16 = 0x400;
pub(super) const APPEND: u16 = 0x800;

/// Messages that are sent together.
#[derive(Default)]
pub(super) struct Request {
    bytes: Vec<u8>,
    answers: usize,
}

impl Request {
    /// Adds a message, which begins with its family's fixed `header`.
    pub(super) fn message(&mut self, kind: u16, flags: u16, header: &[u8], attributes: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        self.bytes.extend([0; 4].into_iter().chain(kind.to_ne_bytes()).chain((flags | REQUEST).to_ne_bytes()));
        self.bytes.extend([0; 8].iter().chain(header));
        attributes(self);
        let length = (self.bytes.len() - start) as u32;
        self.bytes[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        self.answers += usize::from(flags & ACK != 0);
    }

    pub(super) fn bytes(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.attribute(kind, |request| request.bytes.extend(value))
    }

    /// A number in network order, as netfilter wants it.
    pub(super) fn number(&mut self, kind: u16, value: u32) -> &mut Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(super) fn text(&mut self, kind: u16, value: &str) -> &mut Self {
        self.attribute(kind, |request| request.bytes.extend(value.bytes().chain([0])))
    }

    pub(super) fn nest(&mut self, kind: u16, attributes: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.attribute(kind | NESTED, |request| _ = attributes(request))
    }

    fn attribute(&mut self, kind: u16, value: impl FnOnce(&mut Self)) -> &mut Self {
        let start = self.bytes.len();
        self.bytes.extend([0; 2].into_iter().chain(kind.to_ne_bytes()));
        value(self);
        let length = (self.bytes.len() - start) as u16;
        self.bytes[start..start + 2].copy_from_slice(&length.to_ne_bytes());
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        self
    }

    pub(super) fn send(&self, socket: impl AsFd) -> io::Result<()> {
        sendto(socket, &self.bytes, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;
        Ok(())
    }

    /// Sends it, and gives the kernel's first complaint. The kernel has answered by the time the send returns.
    pub(super) fn perform(&self, socket: impl AsFd) -> io::Result<()> {
        self.send(&socket)?;
        let (mut answer, mut answered, mut outcome) = ([0; 4096], 0, Ok(()));
        while let Ok((length, _)) = recv(&socket, &mut answer, RecvFlags::DONTWAIT) {
            let Some((ERROR, [a, b, c, d, ..])) = message(&answer[..length]) else { continue };
            match i32::from_ne_bytes([*a, *b, *c, *d]) {
                0 => answered += 1,
                code => outcome = outcome.and(Err(io::Error::from_raw_os_error(code.saturating_neg()))),
            }
        }
        outcome?;
        if answered < self.answers { Err(io::Error::other("the kernel left a request unanswered")) } else { Ok(()) }
    }
}

/// The fixed header of a netfilter message.
pub(super) fn netfilter_header(family: u8, resource: u16) -> [u8; 4] {
    let [high, low] = resource.to_be_bytes();
    [family, 0, high, low]
}

/// The kind and the body of the message that `datagram` begins with.
pub(super) fn message(datagram: &[u8]) -> Option<(u16, &[u8])> {
    let [a, b, c, d, e, f, ..] = *datagram else { return None };
    let length = u32::from_ne_bytes([a, b, c, d]) as usize;
    Some((u16::from_ne_bytes([e, f]), datagram.get(HEADER..length.min(datagram.len()))?))
}

/// The value of the first attribute of this kind.
pub(super) fn attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let [a, b, c, d, ..] = *attributes else { return None };
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) & !NESTED == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
