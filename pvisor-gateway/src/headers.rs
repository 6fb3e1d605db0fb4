//! Which headers pass, and where credentials can be.

use http::{HeaderMap, HeaderName, HeaderValue, Uri, header};

const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "x-goog-api-key", "api-key"];

fn is_credential(pair: &str) -> bool {
    matches!(pair.split('=').next(), Some("key" | "access_token" | "api-key"))
}

/// Whether the request carries the token in any of the places where a key can be.
pub(crate) fn has_token(headers: &HeaderMap, uri: &Uri, token: &str) -> bool {
    let in_headers = CREDENTIALS.iter().flat_map(|name| headers.get_all(*name)).filter_map(|value| value.to_str().ok());
    let in_query =
        uri.query().into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.strip_prefix("key="));
    in_headers.chain(in_query).any(|given| {
        let bearer = given.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        subtle::ConstantTimeEq::ct_eq(bearer.map_or(given, |(_, rest)| rest.trim()).as_bytes(), token.as_bytes()).into()
    })
}

/// The path and query, without credentials.
pub(crate) fn target(uri: &Uri) -> String {
    let mut target = uri.path().to_owned();
    let pairs = uri.query().into_iter().flat_map(|query| query.split('&')).filter(|pair| !is_credential(pair));
    for (at, pair) in pairs.enumerate() {
        target.push(if at == 0 { '?' } else { '&' });
        target.push_str(pair);
    }
    target
}

/// Removes the hop-by-hop headers, and those that `also` names.
fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> = listed.flat_map(|list| list.split(',')).map(str::trim).collect();
    let unwanted = |name: &&HeaderName| {
        let name = name.as_str();
        matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade")
            || name.starts_with("proxy-")
            || also(name)
            || listed.iter().any(|own| own.eq_ignore_ascii_case(name))
    };
    for name in headers.keys().filter(unwanted).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Makes a client's headers fit to be sent on, with a body that is not encoded.
pub(crate) fn for_upstream(headers: &mut HeaderMap) {
    strip(headers, |name| {
        CREDENTIALS.contains(&name)
            || matches!(name, "host" | "cookie" | "expect" | "content-length" | "content-encoding")
            // These could turn an allowed call into another one.
            || matches!(name, "x-http-method-override" | "x-http-method" | "x-method-override")
    });
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
}

/// Makes a provider's headers fit to be sent back, with a body that is not encoded.
pub(crate) fn for_client(headers: &mut HeaderMap) {
    strip(headers, |name| {
        CREDENTIALS.contains(&name) || matches!(name, "set-cookie" | "alt-svc" | "content-length" | "content-encoding")
    });
}

/// The first of these headers that is there, cut to a size that suits a record.
pub(crate) fn label(headers: &HeaderMap, names: &[&str]) -> Option<String> {
    let text = names.iter().find_map(|name| headers.get(*name)?.to_str().ok())?;
    Some(text[..text.len().min(256)].to_owned())
}
