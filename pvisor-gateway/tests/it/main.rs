//! The Gateway as its clients and its host see it.

mod budgets;
mod driver;
mod folding;
mod harness;
mod keys;
mod recording;
mod relaying;
mod routing;
mod samples;
mod sdks;
mod upstreams;
