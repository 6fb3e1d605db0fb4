//! Finds the values that must stay out of a Bundle, in the spellings that tools print, and overwrites them.
//!
//! A spelling gives way to the same spelling of as many asterisks, so no length changes and base64 stays base64.

use std::{
    borrow::Cow,
    fmt,
    io::{self, Read},
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use memchr::memmem::Finder;

/// A shorter value occurs in honest text too.
const SHORTEST: usize = 8;
/// The longest line break: a carriage return and a line feed, in JSON within JSON.
const LONGEST_BREAK: usize = 6;

#[derive(Clone, Default)]
pub(crate) struct Secrets(Vec<Spelling>);

#[derive(Clone)]
struct Spelling {
    text: Vec<u8>,
    cover: Vec<u8>,
    /// Its start and its end, each with its offset. A line break can fall into only one of them.
    anchors: [(usize, Finder<'static>); 2],
    may_wrap: bool,
}

fn in_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn in_url(text: &str, kept: &[u8]) -> String {
    let spell = |byte: u8| match byte.is_ascii_alphanumeric() || kept.contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(spell).collect()
}

fn as_text(secret: &str) -> [String; 12] {
    let json = in_json(secret);
    let in_ascii = json.encode_utf16().map(|unit| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    });
    let in_shell = secret.replace('\'', r"'\''");
    [
        secret.to_owned(),
        in_json(&json),
        in_ascii.collect(),
        json.replace('/', "\\/"),
        json.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e"),
        json,
        in_url(secret, b"-._~"),
        in_url(secret, b"-._~/"),
        in_url(secret, b"-._~!*'()"),
        in_url(secret, b"-._~").replace("%20", "+"),
        in_json(&in_shell),
        in_shell,
    ]
}

/// Hexadecimal in both cases, and the part of base64 that does not depend on what stands around the bytes.
fn as_code(bytes: &[u8]) -> Vec<String> {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut codes = vec![hex.to_uppercase(), hex];
    for shift in 0..3_usize {
        let shifted = [&[0; 2][..shift], bytes].concat();
        let own = (shift * 8).div_ceil(6)..shifted.len() * 8 / 6;
        let engines = [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD];
        codes.extend(engines.map(|engine| engine.encode(&shifted)[own.clone()].to_owned()));
    }
    codes
}

const BREAKS: [&[u8]; 9] = [br"\\r\\n", br"\r\n", b"\r\n", br"\\n", br"\n", b"\n", br"\\r", br"\r", b"\r"];

impl Spelling {
    fn new(text: Vec<u8>, cover: Vec<u8>) -> Self {
        let length = (text.len() / 2).min(12);
        let anchors = [0, text.len() - length].map(|at| (at, Finder::new(&text[at..at + length]).into_owned()));
        Self { may_wrap: !text.iter().any(|byte| b"\\\r\n".contains(byte)), text, cover, anchors }
    }

    /// Where each of its bytes stands, if the one at `offset` stands at `at`.
    fn places(&self, bytes: &[u8], at: usize, offset: usize) -> Option<Vec<usize>> {
        let breaks = || BREAKS.iter().filter(|_| self.may_wrap);
        let (mut places, mut back, mut next) = (Vec::new(), at, at);
        for wanted in self.text[..offset].iter().rev() {
            let gap = breaks().find(|gap| bytes[..back].ends_with(gap)).map_or(0, |gap| gap.len());
            back = back.checked_sub(gap + 1).filter(|&back| bytes[back] == *wanted)?;
            places.push(back);
        }
        places.reverse();
        for wanted in &self.text[offset..] {
            next += breaks().find(|gap| bytes[next..].starts_with(gap)).map_or(0, |gap| gap.len());
            places.push(bytes.get(next).filter(|byte| *byte == wanted).map(|_| next)?);
            next += 1;
        }
        Some(places)
    }
}

impl Secrets {
    /// False if it is too short.
    pub(crate) fn add(&mut self, secret: &str) -> bool {
        if secret.len() < SHORTEST {
            return false;
        }
        let stars = |length| vec![b'*'; length];
        let texts = as_text(secret).map(|text| (stars(text.len()), text));
        let covers = as_code(&stars(secret.len())).into_iter().map(String::into_bytes);
        for (cover, text) in texts.into_iter().chain(covers.zip(as_code(secret.as_bytes()))) {
            if self.0.iter().all(|known| known.text != text.as_bytes()) {
                self.0.push(Spelling::new(text.into_bytes(), cover));
            }
        }
        true
    }

    pub(crate) fn mask<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut masked = Cow::Borrowed(bytes);
        for spelling in &self.0 {
            for (offset, anchor) in &spelling.anchors {
                let mut from = 0;
                while let Some(at) = anchor.find(&bytes[from..]).map(|at| from + at) {
                    for (place, cover) in spelling.places(bytes, at, *offset).into_iter().flatten().zip(&spelling.cover)
                    {
                        masked.to_mut()[place] = *cover;
                    }
                    from = at + 1;
                }
            }
        }
        masked
    }

    /// Changes only what is in strings, and an escape only as a whole.
    pub(crate) fn mask_json<'a>(&self, json: &'a [u8]) -> Cow<'a, [u8]> {
        let Cow::Owned(mut masked) = self.mask(json) else { return Cow::Borrowed(json) };
        let (mut at, mut in_string) = (0, false);
        while let Some(&byte) = json.get(at) {
            let length = match (byte, json.get(at + 1)) {
                (b'\\', Some(b'u')) => 6,
                (b'\\', _) => 2,
                _ => 1,
            };
            let unit = at..json.len().min(at + length);
            in_string ^= byte == b'"';
            if !in_string || byte == b'"' || (length > 1 && masked[unit.clone()].iter().any(|&byte| byte != b'*')) {
                masked[unit.clone()].copy_from_slice(&json[unit.clone()]);
            }
            at = unit.end;
        }
        Cow::Owned(masked)
    }

    /// Masks a stream, in bounded memory.
    pub(crate) fn reader<R: Read>(self, source: R) -> Masked<R> {
        let reach = self.0.iter().map(|spelling| spelling.text.len() * (LONGEST_BREAK + 1)).max().unwrap_or(0);
        Masked { secrets: self, source, reach, buffer: Vec::new(), served: 0, ready: 0 }
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

pub(crate) struct Masked<R> {
    secrets: Secrets,
    source: R,
    /// How much of the buffer's end may be the start of a secret.
    reach: usize,
    buffer: Vec<u8>,
    served: usize,
    ready: usize,
}

impl<R: Read> Read for Masked<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.reach == 0 {
            return self.source.read(into);
        }
        if self.served == self.ready {
            self.buffer.drain(..std::mem::take(&mut self.served));
            let wanted = self.reach + (256 << 10);
            let is_last = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer)? < wanted;
            if let Cow::Owned(masked) = self.secrets.mask(&self.buffer) {
                self.buffer = masked;
            }
            self.ready = self.buffer.len() - if is_last { 0 } else { self.reach };
        }
        let length = (&self.buffer[self.served..self.ready]).read(into)?;
        self.served += length;
        Ok(length)
    }
}
