//! The list of models, as a client of this Gateway may use them.

use std::sync::Arc;

use bundle::exchange::Api;
use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use crate::{
    Body, Call, Gateway,
    api::Endpoint,
    coding::Decoder,
    headers,
    refusal::{Reason, Refusal},
};

/// Asks every upstream, keeps the models that are allowed and routed to it, and adds the aliases.
/// An upstream that has no list is passed over, unless none has one.
pub(crate) async fn list(gateway: &Gateway, endpoint: &Endpoint, head: Parts) -> Result<Response<Body>, Refusal> {
    let routing = &gateway.0.routing;
    let (list_key, name_key, prefix) =
        if endpoint.api == Api::Gemini { ("models", "name", "models/") } else { ("data", "id", "") };
    let (mut envelope, mut entries) = (None, Vec::new());
    let mut failure = Err(Reason::Unreachable.because("no upstream gave a list of models"));
    for (_, upstream) in routing.routes.entries() {
        let call = Call::new(endpoint, None, false, Request::from_parts(head.clone(), Bytes::new()));
        let reply = match gateway.send(upstream, call).await {
            Ok(reply) if reply.status().is_success() && !routing.is_plain() => reply,
            other => {
                failure = other;
                continue;
            }
        };
        let (reply_head, body) = reply.into_parts();
        let Some(mut document) = read(gateway, &reply_head.headers, body).await else {
            continue;
        };
        for entry in document.get_mut(list_key).and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default() {
            let Some(model) = entry[name_key].as_str().map(|name| name.strip_prefix(prefix).unwrap_or(name)) else {
                continue;
            };
            let aliases =
                routing.aliases.entries().map(|(alias, _)| alias).filter(|alias| !alias.contains(['*', '?', '[', '{']));
            for name in [model].into_iter().chain(aliases.filter(|alias| *alias != model)) {
                if routing.resolve(name).is_ok_and(|(target, route)| target == model && Arc::ptr_eq(route, upstream)) {
                    let mut listed = entry.clone();
                    listed[name_key] = format!("{prefix}{name}").into();
                    entries.push(listed);
                }
            }
        }
        envelope.get_or_insert((reply_head, document));
    }
    let Some((mut head, mut document)) = envelope else {
        return failure;
    };
    document[list_key] = entries.into();
    headers::for_client(&mut head.headers);
    Ok(Response::from_parts(head, document.to_string().into()))
}

async fn read(gateway: &Gateway, headers: &http::HeaderMap, body: Body) -> Option<Value> {
    let limits = gateway.0.limits;
    let collected = tokio::time::timeout(limits.idle_timeout, Limited::new(body, limits.reply).collect()).await;
    let mut bytes = collected.ok()?.ok()?.to_bytes();
    if let Some(mut decoder) = Decoder::of(headers, limits.reply).ok()? {
        bytes = decoder.push(&bytes, true).ok()?.into();
    }
    serde_json::from_slice(&bytes).ok().filter(Value::is_object)
}
