//! Decides what a request may have the provider reach for: its own tools, links, and the data that it keeps.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use bundle::{Dimension, Effect, EffectState};
use pvisor_core::{driver::Context, policy::NetworkPolicy};

use crate::{
    api::{
        Edit, Request,
        reach::{Reach, is_searching_model},
    },
    lock,
    refusal::{Reason, Refusal},
    routing::Table,
};

/// How each refusal begins, by which a replay knows it in the record.
pub(crate) const REFUSED: &str = "requests must be self-contained";
const LINKS: &str = "links";
const STORED_DATA: &str = "stored_data";

pub(crate) struct ProviderAccess {
    allowed: Table<()>,
    /// Neither an open network nor the lack of a Run allows anything.
    is_strict: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The ids of the replies that this Gateway has served, and of their items.
    own_ids: HashSet<String>,
    /// The last request whose history reached for nothing.
    plain: Option<Arc<Request>>,
    /// The tools whose removal has been reported.
    removed: HashSet<String>,
}

/// Only a URL that every parser reads alike, to a name outside the host's machine.
fn allows_url(network: &NetworkPolicy, url: &str) -> Option<bool> {
    let uri: http::Uri = url.parse().ok().filter(|_| !url.contains('\\'))?;
    let default_port = [("https", 443), ("http", 80)].into_iter().find(|(name, _)| uri.scheme_str() == Some(name))?.1;
    let authority = uri.authority().filter(|authority| !authority.as_str().contains(['@', '%']))?;
    let host: pvisor_core::policy::Host = authority.host().parse().ok()?;
    let is_named = host.name().is_some_and(|name| name != "localhost");
    Some(is_named && network.decide(&host, authority.port_u16().unwrap_or(default_port)).is_allowed())
}

fn is_wide_open(network: &NetworkPolicy) -> bool {
    NetworkPolicy::deny_all().allow("*:443").is_ok_and(|everything| everything.is_within(network))
}

impl ProviderAccess {
    pub(crate) fn new(allowed: Table<()>, is_strict: bool) -> Self {
        Self { allowed, is_strict, state: Mutex::default() }
    }

    pub(crate) fn remember(&self, ids: impl IntoIterator<Item = String>) {
        lock(&self.state).own_ids.extend(ids);
    }

    /// For the Evidence.
    pub(crate) fn describe(&self) -> String {
        let patterns: Vec<_> = self.allowed.entries().map(|(pattern, ())| pattern).collect();
        let exception = if self.is_strict { "" } else { " unless the network policy allows as much" };
        let rule = format!("the provider's own tools, links and stored data are refused{exception}");
        if patterns.is_empty() { rule } else { format!("{rule}; the host allows {}", patterns.join(", ")) }
    }

    /// Refuses a request, or gives the edits that take a search out of the tools that it offers.
    /// Without a `run` there is no network policy to keep.
    pub(crate) fn check<'a>(
        &self,
        request: &Arc<Request>,
        models: impl Iterator<Item = &'a String>,
        run: Option<&Context>,
    ) -> Result<Vec<Edit>, Refusal> {
        if run.is_none() && !self.is_strict {
            return Ok(Vec::new());
        }
        let known = lock(&self.state).plain.clone();
        let mut reaches = request.reaches(known.as_deref()).map_err(|cause| Reason::Invalid.because(cause))?;
        if !reaches.in_history {
            lock(&self.state).plain = Some(Arc::clone(request));
        }
        if models.into_iter().any(|model| is_searching_model(model)) {
            reaches.found.push((Reach::Tool { name: "web_search_model".to_owned(), url: None }, None));
        }
        let network = run.filter(|_| !self.is_strict && !reaches.found.is_empty()).and_then(Context::unasked_network);
        let is_open = |url: &str| network.as_ref().is_some_and(|network| allows_url(network, url) == Some(true));
        let mut edits = Vec::new();
        for (reach, removal) in reaches.found {
            let (name, what, is_allowed) = match &reach {
                Reach::Link(url) => (LINKS, format!("the link `{url:.100}`"), is_open(url)),
                Reach::Stored(id) => (
                    STORED_DATA,
                    format!("`{id:.64}`, which the provider keeps"),
                    lock(&self.state).own_ids.contains(id),
                ),
                Reach::Tool { name, url } => {
                    let is_web = ["web_", "google_search", "url_context"].iter().any(|start| name.starts_with(start));
                    let is_reachable = url.as_deref().is_some_and(is_open);
                    let is_allowed = is_reachable || (is_web && network.as_deref().is_some_and(is_wide_open));
                    (name.as_str(), format!("the provider's tool `{name:.64}`"), is_allowed)
                }
            };
            if is_allowed || self.allowed.get(name).is_some() {
                continue;
            }
            let rule = format!("the host has not allowed `{name:.64}` at the provider");
            let Some(removal) = removal else {
                let message = format!("{REFUSED}, and this one uses {what}: {rule}");
                return Err(Reason::Reach.because(message));
            };
            edits.push(removal);
            let name = format!("{name:.64}");
            if let Some(run) = run.filter(|_| lock(&self.state).removed.insert(name.clone())) {
                let effect = Effect::new(Dimension::Model, "offer", name, EffectState::Denied).with("rule", rule);
                run.report(effect, &run.origin()).map_err(|cause| Reason::Unrecordable.because(cause.to_string()))?;
            }
        }
        Ok(edits)
    }
}
