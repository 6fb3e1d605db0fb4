//! Decides which headers pass, and reads the credentials and the labels among them.

use bundle::exchange::Exchange;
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

/// Notes what a client says of itself: its program, its session, the subagent that calls, and which retry this is.
pub(crate) fn read_labels(headers: &HeaderMap, exchange: &mut Exchange) {
    let label = |names: &[&str]| label(headers, names);
    let session = label(&["x-claude-code-session-id", "session_id", "session-id"]);
    let (session, agent, parent) = if let Some(parent) = label(&["x-parent-session-id"]) {
        // opencode gives a subagent a session of its own.
        (Some(parent), label(&["x-session-id"]), None)
    } else if let Some(thread) = label(&["thread-id"]).filter(|_| headers.contains_key("x-openai-subagent")) {
        // Codex names its main thread as it does the session.
        let parent = label(&["x-codex-parent-thread-id"]).filter(|parent| Some(parent) != session.as_ref());
        let thread = Some(thread).filter(|thread| Some(thread) != session.as_ref());
        (session, thread, parent)
    } else {
        let session = session.or_else(|| label(&["x-session-id"]));
        (session, label(&["x-claude-code-agent-id"]), label(&["x-claude-code-parent-agent-id"]))
    };
    exchange.session = label(&["x-pvisor-session"]).or(session);
    exchange.agent = label(&["x-pvisor-agent"]).or(agent);
    exchange.parent_agent = label(&["x-pvisor-parent-agent"]).or(parent);
    exchange.user_agent = label(&["user-agent"]);
    exchange.retry =
        label(&["x-stainless-retry-count"]).and_then(|count| count.parse().ok()).filter(|&count| count > 0);
}
