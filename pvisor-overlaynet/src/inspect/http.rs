//! The host of each HTTP/1 request on a connection.

use std::mem::MaybeUninit;

use super::{Asked, Inspector, LONGEST, Malformed, take};

pub(crate) const MOST_HEADERS: usize = 256;
const BROKEN: Malformed = Malformed("a malformed HTTP request");
const TOO_LONG: Malformed = Malformed("an HTTP request whose head is over 64 KiB");
const UNFRAMED: Malformed = Malformed("an HTTP request whose length is ambiguous");

#[derive(Debug, Default)]
pub(crate) struct Requests {
    /// Bytes of a body or a chunk that come before the next `part`.
    pub(super) body_left: u64,
    part: Part,
    text: Vec<u8>,
    line_start: usize,
    /// The last request asked for no other protocol, so only HTTP may follow.
    committed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Part {
    #[default]
    RequestLine,
    Headers,
    ChunkSize,
    ChunkEnd,
    Trailers,
    /// The end of a request that may have switched protocols.
    Switch,
}

impl Requests {
    /// Consumes some of `bytes`, and returns what takes over, if anything does.
    pub(super) fn step(&mut self, bytes: &mut &[u8], asked: &mut Vec<Asked>) -> Result<Option<Inspector>, Malformed> {
        if self.body_left > 0 {
            self.body_left -= take(bytes, usize::try_from(self.body_left).unwrap_or(usize::MAX)).len() as u64;
            return Ok(None);
        }
        if self.part == Part::Switch {
            return Ok(Some(Inspector::Undecided));
        }
        let line_end = bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |at| at + 1);
        self.text.extend_from_slice(take(bytes, line_end.min(LONGEST + 1 - self.text.len())));
        let line = &self.text[self.line_start..];
        let (complete, blank) = (line.ends_with(b"\n"), matches!(line, b"\n" | b"\r\n"));
        let too_long = self.text.len() > LONGEST;
        if self.part == Part::RequestLine && !blank && !may_be_request_line(line, complete, too_long) {
            return if self.committed { Err(BROKEN) } else { Ok(Some(Inspector::Opaque)) };
        }
        if too_long {
            return Err(TOO_LONG);
        }
        if !complete {
            return Ok(None);
        }
        self.part = match self.part {
            Part::RequestLine if blank => Part::RequestLine,
            Part::Headers if blank => self.head(asked)?,
            Part::RequestLine | Part::Headers => Part::Headers,
            Part::ChunkSize => match httparse::parse_chunk_size(line) {
                Ok(httparse::Status::Complete((_, 0))) => Part::Trailers,
                Ok(httparse::Status::Complete((_, size))) => {
                    self.body_left = size;
                    Part::ChunkEnd
                }
                _ => return Err(UNFRAMED),
            },
            Part::ChunkEnd if blank => Part::ChunkSize,
            Part::Trailers if blank => self.after_request(),
            Part::Trailers => Part::Trailers,
            Part::ChunkEnd | Part::Switch => return Err(UNFRAMED),
        };
        if self.part != Part::Headers {
            self.text = Vec::new();
        }
        self.line_start = self.text.len();
        Ok(None)
    }

    fn after_request(&self) -> Part {
        if self.committed { Part::RequestLine } else { Part::Switch }
    }

    /// Reads a complete head, and returns the part that follows it.
    fn head(&mut self, asked: &mut Vec<Asked>) -> Result<Part, Malformed> {
        let mut headers = [MaybeUninit::uninit(); MOST_HEADERS];
        let mut request = httparse::Request::new(&mut []);
        if !request.parse_with_uninit_headers(&self.text, &mut headers).is_ok_and(|status| status.is_complete()) {
            return Err(BROKEN);
        }
        let values = |name: &'static str| {
            request
                .headers
                .iter()
                .filter(move |header| header.name.eq_ignore_ascii_case(name))
                .map(|header| header.value)
        };
        let mut ask =
            |authority: &str| asked.push(Asked { field: "HTTP host", name: split_port(authority).0.to_owned() });
        let (tunnel, target) = (request.method == Some("CONNECT"), request.path.unwrap_or_default());
        match split_url(target) {
            Some((_, authority, _)) => ask(authority),
            None if tunnel => ask(target),
            None => {}
        }
        values("host").filter(|host| !host.is_empty()).for_each(|host| ask(&String::from_utf8_lossy(host)));
        self.committed = !tunnel && values("upgrade").next().is_none();

        let mut lengths = values("content-length");
        let length = lengths.next();
        if let Some(codings) = values("transfer-encoding").next_back() {
            let last = codings.rsplit(|byte| *byte == b',').next().unwrap_or_default().trim_ascii();
            let chunked = last.eq_ignore_ascii_case(b"chunked") && length.is_none() && request.version == Some(1);
            return if chunked { Ok(Part::ChunkSize) } else { Err(UNFRAMED) };
        }
        if let Some(digits) = length {
            let plain = digits.iter().all(u8::is_ascii_digit) && lengths.all(|other| other == digits);
            self.body_left =
                str::from_utf8(digits).ok().filter(|_| plain).and_then(|d| d.parse().ok()).ok_or(UNFRAMED)?;
        }
        Ok(self.after_request())
    }
}

/// Whether a lenient server might take `line`, or what it grows into, for an HTTP/1 request line.
fn may_be_request_line(line: &[u8], complete: bool, too_long: bool) -> bool {
    let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let Some(method) = words.next() else { return true };
    if !method.iter().all(is_token) {
        return false;
    }
    if too_long {
        return words.next().is_some_and(|target| target.starts_with(b"/") || target.windows(3).any(|w| w == b"://"));
    }
    let is_version = |word: &[u8]| word.get(..5).is_some_and(|start| start.eq_ignore_ascii_case(b"HTTP/"));
    !complete || (line != b"PRI * HTTP/2.0\r\n" && words.skip(1).any(is_version))
}

/// The scheme, the authority and the rest of an absolute URL.
pub(crate) fn split_url(target: &str) -> Option<(&str, &str, &str)> {
    let (scheme, rest) = target.split_once("://").filter(|_| !target.starts_with('/'))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    Some((scheme, authority, path))
}

/// The host and the port's digits.
pub(crate) fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => (host, Some(port)),
        _ => (authority, None),
    }
}
