//! Which models may be called, under which names, where, and at what price.

use std::sync::Arc;

use globset::{Glob, GlobMatcher};

use crate::{
    Error, Price, Result, Upstream,
    refusal::{Reason, Refusal},
};

/// Values by model pattern. The first pattern that matches decides.
pub(crate) struct Table<T>(Vec<(Option<GlobMatcher>, T)>);

impl<T> Table<T> {
    pub(crate) fn new(entries: impl IntoIterator<Item = (String, T)>) -> Result<Self> {
        let compiled = entries.into_iter().map(|(pattern, value)| {
            let glob = Glob::new(&pattern)
                .map_err(|cause| Error::setting(format!("the pattern `{pattern}`"), cause.kind()))?;
            Ok(((pattern != "*").then(|| glob.compile_matcher()), value))
        });
        compiled.collect::<Result<_>>().map(Self)
    }

    /// A table in which every model has this value.
    pub(crate) fn only(value: T) -> Self {
        Self(vec![(None, value)])
    }

    pub(crate) fn empty() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn position(&self, model: &str) -> Option<usize> {
        self.0.iter().position(|(glob, _)| glob.as_ref().is_none_or(|glob| glob.is_match(model)))
    }

    pub(crate) fn get(&self, model: &str) -> Option<&T> {
        self.position(model).map(|at| &self.0[at].1)
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(glob, value)| (glob.as_ref().map_or("*", |glob| glob.glob().glob()), value))
    }
}

pub(crate) struct Routing {
    pub(crate) routes: Table<Arc<dyn Upstream>>,
    pub(crate) aliases: Table<String>,
    /// `None` allows every model.
    pub(crate) allowed: Option<Table<()>>,
    pub(crate) prices: Table<Price>,
}

impl Routing {
    /// The model that a name stands for, and its upstream.
    pub(crate) fn resolve<'a>(&'a self, name: &'a str) -> Result<(&'a str, &'a Arc<dyn Upstream>), Refusal> {
        let model = self.aliases.get(name).map_or(name, String::as_str);
        if let Some(allowed) =
            self.allowed.as_ref().filter(|allowed| allowed.get(name).or(allowed.get(model)).is_none())
        {
            let patterns: Vec<_> = allowed.entries().map(|(pattern, ())| pattern).collect();
            let list = if patterns.is_empty() { "none".to_owned() } else { patterns.join(", ") };
            return Err(Reason::Model.because(format!("the model `{name}` is not allowed (allowed: {list})")));
        }
        let upstream = self.routes.get(model);
        Ok((model, upstream.ok_or_else(|| Reason::Model.because(format!("no route serves the model `{model}`")))?))
    }

    /// The price of a call that `replied` answered. Providers answer under a dated name, which a
    /// broader pattern may match than the name that was asked for: the earlier entry then decides.
    pub(crate) fn price<'a>(
        &self,
        called: Option<&'a String>,
        others: impl Iterator<Item = &'a String>,
        replied: Option<&'a String>,
    ) -> Option<&Price> {
        let stems = others.chain(called).filter(|name| replied.is_some_and(|replied| replied.starts_with(*name)));
        let names = replied.into_iter().chain(stems.max_by_key(|name| name.len()));
        let at = names.filter_map(|name| self.prices.position(name)).min();
        at.map(|at| &self.prices.0[at].1).or_else(|| self.prices.get(called?))
    }

    /// Whether every name goes as it is to one upstream.
    pub(crate) fn is_plain(&self) -> bool {
        self.allowed.is_none() && self.aliases.0.is_empty() && matches!(self.routes.0.as_slice(), [(None, _)])
    }
}
