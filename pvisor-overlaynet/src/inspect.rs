//! Finds the names that a client asks a server for: the TLS server name, and each HTTP request's host.
//!
//! Bytes are looked at as they pass, and never held back to wait for more, so no protocol stalls. A
//! server cannot act on a message before its last bytes, and those pass only once it has been checked.

pub(crate) mod http;
mod tls;

/// The most that a ClientHello or a request's head may take.
const LONGEST: usize = 64 * 1024;

/// A name that the client asked for, as it wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Asked {
    /// `TLS server name` or `HTTP host`.
    pub(crate) field: &'static str,
    pub(crate) name: String,
}

/// The client speaks TLS or HTTP, but in a way that a server might read differently from us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed(pub(crate) &'static str);

/// Follows what one client sends.
#[derive(Debug)]
pub(crate) enum Inspector {
    /// Any protocol may come next.
    Undecided,
    Tls(tls::Hello),
    Http(http::Requests),
    /// There is nothing more to see.
    Opaque,
}

impl Inspector {
    /// Takes the next bytes, and returns the names in the messages that they complete.
    pub(crate) fn feed(&mut self, mut bytes: &[u8]) -> Result<Vec<Asked>, Malformed> {
        let mut asked = Vec::new();
        while let Some(first) = bytes.first() {
            let next = match self {
                Self::Opaque => break,
                Self::Undecided if tls::is_record_type(*first) => Some(Self::Tls(tls::Hello::default())),
                Self::Undecided => Some(Self::Http(http::Requests::default())),
                Self::Tls(hello) => hello.step(&mut bytes, &mut asked)?,
                Self::Http(requests) => requests.step(&mut bytes, &mut asked)?,
            };
            if let Some(next) = next {
                *self = next;
            }
        }
        Ok(asked)
    }

    /// How many of the next bytes need no look.
    pub(crate) fn skippable(&self) -> u64 {
        match self {
            Self::Opaque => u64::MAX,
            Self::Http(requests) => requests.body_left,
            Self::Undecided | Self::Tls(_) => 0,
        }
    }

    /// Notes that `bytes`, no more than are [`skippable`](Self::skippable), went by.
    pub(crate) fn skip(&mut self, bytes: u64) {
        if let Self::Http(requests) = self {
            requests.body_left -= bytes;
        }
    }
}

/// Splits off up to `most` bytes.
fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let taken;
    (taken, *bytes) = bytes.split_at(most.min(bytes.len()));
    taken
}
