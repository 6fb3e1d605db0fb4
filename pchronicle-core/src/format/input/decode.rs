//! From stored bytes to UTF-8 text.

use std::io::{self, Cursor, Read};

use encoding_rs::{Decoder, Encoding, UTF_16BE, UTF_16LE};

use crate::format::ReadErrorKind;

/// Marks a failure of the caller's reader, to tell it from one of a decompressor above it.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct ReaderFailed(io::Error);

struct Marked<R>(R);

impl<R: Read> Read for Marked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| io::Error::new(error.kind(), ReaderFailed(error)))
    }
}

pub(super) struct Text<'a> {
    bytes: Box<dyn Read + 'a>,
    /// Read, and not yet decoded.
    pub(super) raw: Vec<u8>,
    utf16: Option<Decoder>,
    /// For a compressed Source, the limit on what it expands to.
    limit: Option<u64>,
    total: u64,
    pub(super) ended: bool,
    /// The compressed stream stops before its end.
    pub(super) cut_short: bool,
}

impl<'a> Text<'a> {
    pub(super) fn open(reader: impl Read + 'a, limit: u64, raw: Vec<u8>) -> Result<Self, ReadErrorKind> {
        let bytes = Box::new(reader);
        let mut text = Self { bytes, raw, utf16: None, limit: None, total: 0, ended: false, cut_short: false };
        text.read(16 << 10)?;
        let zstd = matches!(text.raw[..], [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]);
        if zstd || text.raw.starts_with(&[0x1f, 0x8b]) {
            let stored = Cursor::new(text.raw.clone()).chain(Marked(text.bytes));
            text.raw.clear();
            text.bytes = match zstd {
                true => Box::new(zstd::Decoder::new(stored).map_err(ReadErrorKind::Io)?),
                false => Box::new(flate2::read::MultiGzDecoder::new(stored)),
            };
            (text.limit, text.total, text.ended) = (Some(limit), 0, false);
            text.read(16 << 10)?;
        }
        let refuse = |what: &str| Err(ReadErrorKind::Unsupported(what.to_owned()));
        let encoding: Option<&Encoding> = match text.raw[..] {
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => return refuse("UTF-32 text; save it as UTF-8"),
            [b'P', b'K', 3, 4, ..] => return refuse("a zip archive; unpack it first"),
            [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..] => {
                return refuse("xz or bzip2 compression; use gzip or zstd");
            }
            [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => Some(UTF_16LE),
            [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => Some(UTF_16BE),
            _ => None,
        };
        text.utf16 = encoding.map(Encoding::new_decoder_without_bom_handling);
        Ok(text)
    }

    fn read(&mut self, count: usize) -> Result<(), ReadErrorKind> {
        if self.ended {
            return Ok(());
        }
        let before = self.raw.len();
        self.raw.reserve(count);
        let outcome = self.bytes.by_ref().take(count as u64).read_to_end(&mut self.raw);
        self.total += (self.raw.len() - before) as u64;
        self.ended = self.raw.len() - before < count;
        match (outcome, self.limit) {
            (_, Some(limit)) if self.total > limit => {
                return Err(ReadErrorKind::Limit { what: "decompressed bytes", limit });
            }
            (Ok(_), _) => {}
            (Err(error), None) => return Err(ReadErrorKind::Io(error)),
            (Err(error), Some(_)) => match error.downcast::<ReaderFailed>() {
                Ok(failed) => return Err(ReadErrorKind::Io(failed.0)),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.cut_short = true,
                Err(error) => return Err(ReadErrorKind::Damaged(error)),
            },
        }
        Ok(())
    }

    /// Appends about `count` more bytes, calling `replaced` with the position in `out` of each
    /// U+FFFD that stands for bytes which are not text.
    pub(super) fn append(
        &mut self,
        count: usize,
        out: &mut String,
        mut replaced: impl FnMut(usize),
    ) -> Result<(), ReadErrorKind> {
        self.read(count)?;
        let mut rest = &self.raw[..];
        while let Some(decoder) = &mut self.utf16 {
            out.reserve(decoder.max_utf8_buffer_length_without_replacement(rest.len()).unwrap_or(0));
            let (result, used) = decoder.decode_to_string_without_replacement(rest, out, self.ended);
            rest = &rest[used..];
            match result {
                encoding_rs::DecoderResult::InputEmpty => break,
                encoding_rs::DecoderResult::OutputFull => {}
                encoding_rs::DecoderResult::Malformed(..) => {
                    replaced(out.len());
                    out.push(char::REPLACEMENT_CHARACTER);
                }
            }
        }
        // The last character may be cut in two: it waits for the next call.
        let tail = rest.iter().rev().take(3).position(|&byte| byte >= 0xc0).filter(|_| !self.ended);
        let (whole, waiting) = rest.split_at(rest.len() - tail.map_or(0, |tail| tail + 1));
        match simdutf8::basic::from_utf8(whole) {
            Ok(text) => out.push_str(text),
            Err(_) => {
                for chunk in whole.utf8_chunks() {
                    out.push_str(chunk.valid());
                    if !chunk.invalid().is_empty() {
                        replaced(out.len());
                        out.push(char::REPLACEMENT_CHARACTER);
                    }
                }
            }
        }
        self.raw.drain(..self.raw.len() - waiting.len());
        Ok(())
    }
}
