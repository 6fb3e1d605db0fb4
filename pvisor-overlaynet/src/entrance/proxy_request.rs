//! What a client asks of the HTTP proxy.

use pvisor_core::policy::Host;

use crate::inspect::http::{MOST_HEADERS, split_port, split_url};

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) host: Host,
    pub(crate) port: u16,
    /// It is a CONNECT.
    pub(crate) tunnel: bool,
    /// What has come so far for the server.
    pub(crate) early: Vec<u8>,
}

/// Reads the start of what a client sent. It gives `None` until the head is complete.
///
/// A plain request is rewritten for its server, and to be the last of its connection, since a
/// client would send the next one there whatever its host.
pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Request>, String> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(length) = request.parse(bytes).map_err(|cause| cause.to_string())? else {
        return Ok(None);
    };
    let (method, target) = (request.method.unwrap_or_default(), request.path.unwrap_or_default());
    let tunnel = method == "CONNECT";
    let mut early = Vec::new();
    let authority = if tunnel {
        target
    } else {
        let url = split_url(target).filter(|(scheme, ..)| scheme.eq_ignore_ascii_case("http"));
        let (_, authority, path) = url.ok_or("expected CONNECT, or a request for an http:// URL")?;
        let (slash, version) = (if path.starts_with('/') { "" } else { "/" }, request.version.unwrap_or_default());
        early.extend(format!("{method} {slash}{path} HTTP/1.{version}\r\n").bytes());
        let upgrade = request.headers.iter().any(|header| header.name.eq_ignore_ascii_case("upgrade"));
        for header in &*request.headers {
            let name = header.name.to_ascii_lowercase();
            if !name.starts_with("proxy-") && name != "keep-alive" && (name != "connection" || upgrade) {
                early.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
        }
        early.extend(if upgrade { "\r\n" } else { "Connection: close\r\n\r\n" }.bytes());
        authority
    };
    early.extend(&bytes[length..]);
    let (host, port) = split_port(authority);
    let port = port.or((!tunnel).then_some("80")).and_then(|digits| digits.parse().ok()).filter(|port| *port != 0);
    let port = port.ok_or("expected a port from 1 to 65535")?;
    Ok(Some(Request { host: host.parse::<Host>().map_err(|cause| cause.to_string())?, port, tunnel, early }))
}
