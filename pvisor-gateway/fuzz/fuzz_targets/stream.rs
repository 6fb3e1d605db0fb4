//! No stream panics the parser, and where it is split changes nothing.
#![no_main]

mod grammar;

use pvisor_gateway::{Api, Fold};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, size, rest @ ..] = data else { return };
    let (mut stream, mut bytes) = (Vec::new(), rest.iter().copied());
    if mode & 4 == 0 {
        stream.extend(rest);
    } else {
        while let Some(byte) = bytes.next() {
            let end = ["\n\n", "\r\n\r\n", "\r\r", "\n: ping\n\n"][usize::from(byte / 64)];
            stream.extend(format!("data: {}{end}", grammar::object(&mut bytes, byte % 5, 0)).bytes());
        }
    }
    let api = [Api::Chat, Api::Responses, Api::Anthropic, Api::Gemini][usize::from(mode % 4)];
    let fold = |size: usize| {
        let mut fold = if mode & 12 == 8 { Fold::json(api) } else { Fold::events(api) };
        stream.chunks(size).for_each(|read| fold.push(read).unwrap());
        fold.finish()
    };
    assert_eq!(fold(usize::MAX), fold(usize::from(*size) + 1));
});
