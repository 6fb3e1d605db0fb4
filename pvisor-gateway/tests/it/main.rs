//! The Gateway as its clients and its host see it.

mod budgets;
mod chatting;
mod clients;
mod counting;
mod denials;
mod driver;
mod folding;
#[cfg(feature = "governance")]
mod governed;
mod harness;
mod keys;
mod provider_access;
mod recording;
mod relaying;
mod replay;
#[cfg(feature = "governance")]
mod routes;
mod routing;
mod samples;
mod sdks;
mod stops;
mod upstreams;
