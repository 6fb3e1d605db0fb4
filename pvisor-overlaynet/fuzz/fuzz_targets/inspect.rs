//! How a stream is cut into pieces changes neither the names that are found nor whether it is refused.
#![no_main]
#![allow(dead_code)]

#[path = "../../src"]
mod source {
    pub(crate) mod inspect;
}

use source::inspect::{Asked, Inspector};

fn inspect(mut bytes: &[u8], piece: usize, skipping: bool) -> Option<Vec<Asked>> {
    let (mut inspector, mut asked) = (Inspector::Undecided, Vec::new());
    while !bytes.is_empty() {
        let mut length = inspector.skippable().min(bytes.len() as u64) as usize;
        if skipping && length > 0 {
            inspector.skip(length as u64);
        } else {
            length = piece.min(bytes.len());
            asked.extend(inspector.feed(&bytes[..length]).ok()?);
        }
        bytes = &bytes[length..];
    }
    Some(asked)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Each opening takes the fuzzer past the fixed start of a protocol.
    let length = |extra: usize| ((bytes.len() + extra) as u16).to_be_bytes();
    let hello = [&[22, 3, 1][..], &length(44), &[1, 0], &length(40), &[0; 38], &length(0)].concat();
    let chunked = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    for opening in [&b""[..], b"GET / HTTP/1.1\r\nHost: a\r\n", b"PUT / HTTP/1.1\r\nContent-Length: ", chunked, &hello]
    {
        let stream = [opening, bytes].concat();
        let whole = inspect(&stream, usize::MAX, false);
        assert_eq!(whole, inspect(&stream, 1, false));
        assert_eq!(whole, inspect(&stream, 7, true));
    }
});
