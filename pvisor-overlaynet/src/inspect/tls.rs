//! The server name of a ClientHello, however it is cut into records and segments.

use super::{Asked, Inspector, LONGEST, Malformed, take};

const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;
/// Some servers take any record version below this.
const NO_VERSION: u8 = 0x10;
const SERVER_NAME: &[u8] = &[0, 0];
const BROKEN: Malformed = Malformed("a malformed TLS ClientHello");

pub(super) fn is_record_type(byte: u8) -> bool {
    (20..=23).contains(&byte)
}

#[derive(Debug, Default)]
pub(crate) struct Hello {
    header: Vec<u8>,
    record_left: usize,
    in_handshake: bool,
    message: Vec<u8>,
    /// A record had the version that real clients use, so this is no other protocol's look-alike.
    is_certain: bool,
}

impl Hello {
    /// Consumes some of `bytes`, and returns what takes over, if anything does.
    pub(super) fn step(&mut self, bytes: &mut &[u8], asked: &mut Vec<Asked>) -> Result<Option<Inspector>, Malformed> {
        self.read(bytes, asked).or_else(|fault| if self.is_certain { Err(fault) } else { Ok(Some(Inspector::Opaque)) })
    }

    fn read(&mut self, bytes: &mut &[u8], asked: &mut Vec<Asked>) -> Result<Option<Inspector>, Malformed> {
        if self.record_left == 0 {
            self.header.extend_from_slice(take(bytes, 5 - self.header.len()));
            match self.header[..] {
                [kind, major, ..] if !is_record_type(kind) || major >= NO_VERSION => {
                    return if self.message.is_empty() { Ok(Some(Inspector::Opaque)) } else { Err(BROKEN) };
                }
                [kind, major, _, high, low] => {
                    self.is_certain |= major == 3;
                    self.record_left = u16::from_be_bytes([high, low]).into();
                    self.in_handshake = kind == HANDSHAKE;
                    self.header.clear();
                }
                _ => {}
            }
            return Ok(None);
        }
        let fragment = take(bytes, self.record_left);
        self.record_left -= fragment.len();
        if self.in_handshake {
            self.message.extend_from_slice(fragment);
        }
        match &self.message[..] {
            [kind, ..] if *kind != CLIENT_HELLO => Ok(Some(Inspector::Opaque)),
            [_, a, b, c, body @ ..] => {
                let length = u32::from_be_bytes([0, *a, *b, *c]) as usize;
                if length > LONGEST {
                    return Err(BROKEN);
                }
                let Some(body) = body.get(..length) else { return Ok(None) };
                server_names(body, asked).ok_or(BROKEN)?;
                Ok(Some(Inspector::Opaque))
            }
            _ => Ok(None),
        }
    }
}

/// Every name counts, since servers differ in which of several they use.
fn server_names(mut hello: &[u8], asked: &mut Vec<Asked>) -> Option<()> {
    let _version_and_random = hello.split_off(..34)?;
    let (_session, _ciphers, _compression) = (vector(&mut hello, 1)?, vector(&mut hello, 2)?, vector(&mut hello, 1)?);
    if hello.is_empty() {
        return Some(());
    }
    let mut extensions = vector(&mut hello, 2)?;
    while !extensions.is_empty() {
        let (kind, mut extension) = (extensions.split_off(..2)?, vector(&mut extensions, 2)?);
        if kind != SERVER_NAME {
            continue;
        }
        let mut names = vector(&mut extension, 2)?;
        while names.split_off_first().is_some() {
            let name = String::from_utf8_lossy(vector(&mut names, 2)?).into_owned();
            asked.push(Asked { field: "TLS server name", name });
        }
    }
    hello.is_empty().then_some(())
}

/// Splits off a field that begins with its length, in `width` bytes.
fn vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = bytes.split_off(..width)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
    bytes.split_off(..length)
}
