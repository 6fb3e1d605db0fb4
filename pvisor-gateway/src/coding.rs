//! Undoing a content coding, within a limit.

use std::io::{self, Write};

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, header::CONTENT_ENCODING};
use zstd::stream::{raw, zio};

#[derive(Debug, thiserror::Error)]
pub(crate) enum CodingError {
    #[error("the content coding `{0}` is not supported; use gzip, deflate or zstd")]
    Unknown(String),
    #[error("the body is over the limit of {0} bytes when decompressed")]
    TooLarge(usize),
    #[error("the body cannot be decompressed: {0}")]
    Broken(io::Error),
}

pub(crate) struct Bounded {
    bytes: Vec<u8>,
    room: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Coding {
    Gzip(MultiGzDecoder<Bounded>),
    Deflate(ZlibDecoder<Bounded>),
    Zstd(zio::Writer<Bounded, raw::Decoder<'static>>),
}

pub(crate) struct Decoder {
    coding: Box<Coding>,
    limit: usize,
}

impl Decoder {
    /// `None` if the body is not encoded.
    pub(crate) fn of(headers: &HeaderMap, limit: usize) -> Result<Option<Self>, CodingError> {
        let names = headers.get_all(CONTENT_ENCODING).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        let name = names.collect::<Vec<_>>().join(",").trim().to_ascii_lowercase();
        let output = Bounded { bytes: Vec::new(), room: limit };
        let coding = match name.as_str() {
            "" | "identity" => return Ok(None),
            "gzip" | "x-gzip" => Coding::Gzip(MultiGzDecoder::new(output)),
            "deflate" => Coding::Deflate(ZlibDecoder::new(output)),
            "zstd" => Coding::Zstd(zio::Writer::new(output, raw::Decoder::new().map_err(CodingError::Broken)?)),
            _ => return Err(CodingError::Unknown(name)),
        };
        Ok(Some(Self { coding: Box::new(coding), limit }))
    }

    /// All that can be decoded once `read` has come. After the `last` read, a body that is cut short is an error.
    pub(crate) fn push(&mut self, read: &[u8], last: bool) -> Result<Vec<u8>, CodingError> {
        fn feed<W: Write>(
            decoder: &mut W,
            read: &[u8],
            last: bool,
            finish: fn(&mut W) -> io::Result<()>,
        ) -> io::Result<()> {
            decoder.write_all(read)?;
            if last { finish(decoder) } else { decoder.flush() }
        }
        let (fed, output) = match &mut *self.coding {
            Coding::Gzip(decoder) => (feed(decoder, read, last, MultiGzDecoder::try_finish), decoder.get_mut()),
            Coding::Deflate(decoder) => (feed(decoder, read, last, ZlibDecoder::try_finish), decoder.get_mut()),
            Coding::Zstd(decoder) => (feed(decoder, read, last, zio::Writer::finish), decoder.writer_mut()),
        };
        match fed {
            Ok(()) => Ok(std::mem::take(&mut output.bytes)),
            Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => Err(CodingError::TooLarge(self.limit)),
            Err(cause) => Err(CodingError::Broken(cause)),
        }
    }
}
