//! What the proxy passes on for a plain request is one complete request without proxy headers.
#![no_main]
#![allow(dead_code)]

#[path = "../../src"]
mod source {
    pub(crate) mod inspect;
    pub(crate) mod entrance {
        pub(crate) mod proxy_request;
    }
}

use source::{entrance::proxy_request::parse, inspect};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = |start: &str, end: &str| [start.as_bytes(), bytes, end.as_bytes()].concat();
    let end = " HTTP/1.1\r\n\r\n";
    for head in [
        whole("", ""),
        whole("CONNECT ", end),
        whole("GET http://", end),
        whole("GET http://a HTTP/1.1\r\n", "\r\n\r\n"),
    ] {
        let Ok(Some(request)) = parse(&head) else { continue };
        assert_ne!(request.port, 0);
        if !request.tunnel {
            let mut headers = [httparse::EMPTY_HEADER; 300];
            let mut passed = httparse::Request::new(&mut headers);
            assert!(passed.parse(&request.early).unwrap().is_complete() && passed.path.unwrap().starts_with('/'));
            assert!(passed.headers.iter().all(|header| !header.name.to_lowercase().starts_with("proxy-")));
        }
    }
});
